"""Iterators, nested lists, dicts and instances under jit. Each body is held against itself, run by Python."""

import dataclasses
import textwrap
import types

import numpy as np
import pytest

import cudaep
from tests.jit.programs import define
from tests.jit.support import check

X = np.array([1.0, -2.0, 3.0, 0.5])

START = """
import copy, dataclasses, itertools, operator, types, typing

class Point(typing.NamedTuple):
    a: float
    b: float = 2.0
    def total(self): return self.a + self.b
    @property
    def twice(self): return 2 * self.a

@dataclasses.dataclass
class State:
    u: np.ndarray
    rate: float = 0.5
    log: list = dataclasses.field(default_factory=list)
    def __post_init__(self): self.size = len(self.u)

class Counter:
    def __init__(self, count): self.count = count
    def add(self, by): self.count += by

class Doubler(Counter):
    def __init__(self): super().__init__(1)
    def add(self, by): super().add(2 * by)

settings = State(np.ones(2))
TABLE = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0], [7.0, 8.0], [9.0, 0.0]]

def f(x, n):
"""

# Each starts with a comment that names it. One model must serve for every n.
BODIES = """
# a generator sees what the loop changes
for v in (x[k] for k in range(n)):
    x[1:] += v

# a generator with a condition does too
total = 0.0
for k, v in enumerate(v for v in x if v > 0):
    x[2] = -1
    total += k * v + 1
    if k == n:
        break
else:
    total += 100
return total

# a generator reads variables late
later = (v * n for v in x)
n += 10
return list(later)

# a generator stops early
return any(x[k] > 2 for k in range(n + 10)), 3.0 in (x[k] for k in range(100))

# jumps out of two clauses
total = 0
for i, j in ((i, j) for i in range(n) for j in range(i + 1) if j != 1):
    if i == 1:
        continue
    if i == 2:
        return total
    total += 1
return -total

# next
values = iter(x)
total = next(values)
for _ in range(n):
    total += next(values, 10.0)
return total, list(values), next((k for k, v in enumerate(x) if v > n), None)

# product takes its items first
total = 0.0
for a, b in itertools.product(x, x):
    x[1] += n
    total += a * b
return total

# itertools
chosen = itertools.islice((k for k in itertools.count() if k % 3), n), itertools.islice(x, 1, n + 1, 2)
joined = itertools.chain(range(n), [7], itertools.repeat(2, n))
pairs = itertools.combinations(range(n), 2), itertools.pairwise(x), filter(None, range(n))
return [list(each) for each in (*chosen, joined, *pairs)]

# views of a dict
d, total = {"a": 1, "b": 2}, 0
for key, value in d.items():
    d["b"] = n
    total += value
return total, len(d.keys()), sum(d.values())

# methods of a dict
d = {"a": n, "c": 0}
d.setdefault("b", 2)
del d["c"]
return d.pop("a"), d.pop("z", 1), d, d == {"b": n}

# computed keys
return {0: 1.0, 3: 5.0}.get(n, 0.5), {"a": x, "b": -x}["a" if n else "b"], n in {1, 2}

# methods of a list
items = [3, n, 2, 3]
items.remove(n)
return items, items.index(2), items.count(3)

# the order of tuples
least = min(enumerate(x), key=operator.itemgetter(1))
return (n, 1) < (1, 2), [n] >= [1, 0], max((v, k) for k, v in enumerate(x)), least

# lists in a list that grows
rows = [[0.0, 1.0]]
for _ in range(n):
    rows.append([rows[-1][1], rows[-1][0] + 1])
return rows, np.array(rows), [row[0] for row in rows]

# dicts in a list that grows
log = []
for k in range(n):
    log.append({"u": x.copy(), "k": k})
    x += 1
return log, [entry["k"] for entry in log]

# nested comprehensions
return np.array([[i * x[j] for j in range(n + 1)] for i in range(n + 1)]), [list(range(k)) for k in range(n)]

# columns
rows = []
for k in range(n + 1):
    rows.append((x * k, k))
arrays, counts = zip(*rows)
return np.stack(arrays), counts, counts[1:]

# a table
return TABLE[n][1]

# a change through a computed index
buffers, groups = [x, x.copy()], [[], []]
for k in range(n):
    buffers[(k + 1) % 2][:] = buffers[k % 2] * 2
    groups[k % 2].append(k)
return buffers, groups

# a change to what a short loop has listed
arrays, grid = [], []
for k in range(3):
    arrays.append(np.zeros(2))
    grid.append([k, n])
arrays[0] += n
grid[1][0] = 7
return arrays, grid

# arrays of two types
arrays = [np.float32([1]), np.float64([2])]
found = []
for k in range(2):
    found.append(np.float64(arrays[k].itemsize))
return found

# a deep copy
items = [x, [x, n], {"k": x}]
other = copy.deepcopy(items)
other[0] += 1
return items, other

# a sum from 0 in nested loops
total = 0
for i in range(n + 2):
    for j in range(i):
        total += x * j
return total

# momentum from 0 in nested loops
speed = 0.0
for _ in range(n + 1):
    for _ in range(n + 1):
        speed = 0.9 * speed + x
return speed

# a sum from 0 under a condition
total = 0
for k in range(n + 1):
    if x[k] > 0:
        total = total + x
return total / 2

# integers that become floats in nested loops
y = np.arange(4)
for _ in range(n + 1):
    for _ in range(n + 1):
        y = y * 0.5
return y

# instances
counter, state = Doubler(), State(x)
same = state
for k in range(n):
    counter.add(k)
    state.u = state.u * state.rate
    same.log.append(state.u[0])
return counter.count, same.u, state.log, state.size, dataclasses.replace(settings, rate=n).rate, State(x).log

# a named tuple's methods, and a namespace
space = types.SimpleNamespace(t=0)
for _ in range(n):
    space.t += 1
return Point(n).total() + Point(1.0).twice, space.t

# questions about objects
return getattr(settings, "rate", 1), getattr(settings, "other", n), hasattr(n, "shape"), isinstance(settings, State)

# operators
items = [1.0]
items += x
return items, x == None, x != None, n < 10**30, n / 2 + 10**30, 10 ** -(n + 1), callable(range(n))

# rounding in decimal
return [round(v + n, 2) for v in (2.675, 0.125, 0.375, -1.005, 0.285)], round(n, 1), round(1e300 * n, 2)
""".strip().split("\n\n")


@pytest.mark.parametrize("body", BODIES, ids=lambda body: body.partition("\n")[0][2:])
def test_function_gives_pythons_result(body):
    jitted = cudaep.jit(define(START + textwrap.indent(body, "    ")), "cpu", "eager")
    for n in (3, 0, 1):
        check(jitted, X, n)
    assert len(jitted._specializations) == 1


def test_an_instance_is_returned():
    @dataclasses.dataclass(frozen=True)
    class Result:
        total: float
        count: int

    assert cudaep.jit(lambda x: Result(x.sum(), count=len(x)), "cpu", "eager")(X) == Result(2.5, 4)


def test_an_integer_chooses_a_function():
    jitted = cudaep.jit(lambda x, order: (np.sin if order == 1 else np.cos)(x), "cpu", "eager")
    for order in (1, 2):
        check(jitted, X, order)


def test_an_attribute_that_appears_is_seen():
    settings = types.SimpleNamespace()
    jitted = check(lambda x: x * getattr(settings, "rate", 1.0), X)
    settings.rate = 3.0
    check(jitted, X)


def test_another_instances_method_is_seen():
    class Adder:
        def __init__(self, by):
            self.by = by

        def add(self, x):
            return x + self.by

    adder = Adder(1.0)
    jitted = check(lambda x: adder.add(x), X)
    adder.add = Adder(2.0).add
    check(jitted, X)


def test_a_dict_may_hold_what_is_not_used():
    class Attributes(dict):
        __getattr__ = dict.__getitem__

    plain, other = {"rate": 2.0, "names": np.array(["a"])}, Attributes(rate=3.0)
    check(lambda x: x * plain["rate"] * other.rate + other["rate"] + len(other), X)


def weighted(items):
    total = 0.0
    for item in items:
        total = total / 2 + np.sum(item)
    return total


@pytest.mark.parametrize("item", [np.int64, lambda k: (k, 0.5), lambda k: [k, 2], lambda k: np.ones(k), None])
def test_a_long_list_may_have_any_length(item):
    jitted = cudaep.jit(weighted, "cpu", "eager")
    for count in range(20, 24):
        check(jitted, range(count) if item is None else list(map(item, range(count))))
    assert len(jitted._specializations) <= 2


def test_the_arrays_of_a_long_list_can_be_changed():
    def bump(arrays):
        for array in arrays:
            array += 1

    cudaep.jit(bump, "cpu", "eager")(arrays := [np.zeros(1) for _ in range(20)])
    assert np.array(arrays).tolist() == [[1]] * 20


def test_a_table_is_gathered_before_the_loop():
    graph = cudaep.jit(weighted, "cpu", "eager").onnx(tuple(map(float, range(12)))).graph
    assert "Concat" in [node.op_type for node in graph.node]


def test_a_strided_vector_is_not_changed_through_ravel():
    def first_changed(x):
        x.ravel()[0] = 5

    jitted, x = check(first_changed, X), np.zeros(6)[::2]
    with pytest.raises(cudaep.Error, match="may share elements"):
        jitted(x)


def test_map_over_long_lists_of_arrays():
    instances = [[np.full(2, float(k))] * 20 for k in range(2)]
    found = cudaep.jit(weighted, "cpu", "eager").map(instances, over="items")
    np.testing.assert_allclose(found, list(map(weighted, instances)))
