"""Python's statements and expressions under jit. Each function is held against itself, run by Python."""

import collections
import dataclasses
import functools
import itertools
import math

import numpy as np
import pytest

import cudaep
from tests.jit.support import check, check_exported

X = np.array([3.0, -1.0, 4.0, 1.5, -9.0, 2.5])
A = np.arange(12.0).reshape(3, 4)
CASES = {}


def case(*calls):
    """Register a function, with the arguments of each call. One model must serve them all."""

    def register(function):
        CASES[function.__name__] = function, [x if isinstance(x, tuple) else (x,) for x in calls]
        return function

    return register


@case((0, 5, 1), (7, -3, -2), (4, 4, 1), (5, 0, 1), (-3, 8, 3))
def ranges(start, stop, step):
    total, last = 0, -100
    for last in range(start, stop, step):
        total = total * 2 + last
    return total, last, len(range(start, stop, step))


@case((X, A))
def iterators(x, a):
    total = 0.0
    for k, (value, row) in enumerate(zip(x, reversed(a), strict=False), start=1):
        total += k * value * row[k]
    for i, j in itertools.product(range(2), range(len(a))):
        total += a[j, i] * (i + 1)
    for k in itertools.count():
        if x[k] < 0:
            break
    return total, k, list(map(abs, x))


@case(0, 1, 2, 9, 25, 97)
def jumps(n):
    skipped = 0
    for d in range(2, n):
        if d * d > n:
            break
        if n % d:
            skipped += 1
            continue
        for times in range(1, n):
            if d**times > n:
                return d, times, skipped
    else:
        skipped = -1
    return n, 0, skipped


@case(2.0, 1e6)
def newton(a):
    x = a
    while True:
        better = (x + a / x) / 2
        if abs(better - x) < 1e-9:
            return better
        x = better


@case((X, 4.0), (X, 7.0))  # noqa: RET503
def search(x, wanted):
    k = 0
    while k < len(x) and x[k] != wanted:
        k += 1
    if k < len(x):
        return k


@case((1.0, 50), (1.0, 2))
def status(x, most):
    outcome = "too slow"
    while (most := most - 1) >= 0:
        x /= 3
        if x < 1e-3:
            outcome = "converged"
            break
    return outcome, outcome == "converged", x


@case((X, 1), (X, 4))
def none_at_first(x, n):
    previous, change = None, 0.0
    for _ in range(n):
        x = x / 2
        if previous is not None:
            change = np.abs(x - previous).max()
        previous = x
    return previous, np.float64(change)


@case((X, 1), (X, 4))
def number_becomes_array(x, n):
    velocity = 0.0
    for _ in range(n):
        velocity = 0.9 * velocity - x
        x = x + velocity
    return x, velocity


@case((np.arange(3, dtype=np.int8) + 100, 1), (np.arange(3, dtype=np.int8), 3))
def first_trip_wraps(x, n):
    for _ in range(n):
        x = (x + x) / 4
    return x


@case(X.astype(np.float32))
def python_numbers_are_weak(x):
    total, best, count = 0, math.inf, 0
    for value in x:
        total += value * 0.1
        count += value > 0
        if value < best:
            best = value
    return total, best, count, x * 2.5 + len(x), x * np.float64(2), x.astype(np.uint8) + 3


@case((7, 2), (-7, 2), (7, -2), (-7, -2), (6, 3))
def integer_division(a, b):
    return a // b, a % b, divmod(a, b), a / b, a // 4, a % 4, -a, a**2, abs(a), a & b, ~a, (a > b) + (a < 9)


@case((7.5, 2.0), (-7.5, 2.0), (7.5, -2.0), (1.0, 0.1), (0.0, 3.0))
def float_division(a, b):
    return a // b, a % b, int(a), round(a), math.floor(a), math.ceil(a), math.sqrt(abs(a)), float(int(b)), bool(a)


@case((0, 3), (2, 3), (2, 0))
def short_circuits(a, b):
    return a or b, a and b, not a, a and 6 // a, 0 < a <= b, a in (1, 2), b not in [0, a], a if b else -a


@case((X, 3))
def closures(x, n):
    calls = 0

    def scaled(y, by=2.0, *, shift=0.0):
        nonlocal calls
        calls += 1
        return y * by + shift * rate

    def twice(f, *arguments, **keywords):
        return f(f(*arguments, **keywords))

    rate = 1.0
    for _ in range(n):
        rate /= 2
        x = twice(lambda y, **more: scaled(y, **more), x, shift=1.0)
        x = functools.partial(scaled, by=0.2)(x)
    return x, calls


def power(x, n):
    return 1.0 if n == 0 else x * power(x, n - 1)


@case(1.5)
def constant_recursion(x):
    return power(x, 5)


@case((X, 5))
def unpacking(x, n):
    (a, b), c, *rest = (1, 1), x[0], *x[1:3]
    for _ in range(n):
        a, b = b, a + b
    p, q, r = x[:3]
    return a, b, c, rest, (p, (q, r))


@case((X, 0), (X, 1), (X, 4))
def lists(x, n):
    states, norms, pairs = [x], [], []
    for k in range(n):
        states.append(states[-1] / 2)
        norms.append(np.abs(states[-1]).sum())
        pairs += [(k, norms[k])]
    return states, np.array(states), np.concatenate(states), norms, pairs, norms[1:], sum(norms) + 0.0 * x[0]


@case(1, 6, 30)
def list_as_table(n):
    table = [0] * (n + 2)
    table[1] = 1
    for k in range(2, n + 2):
        table[k] = table[k - 1] + table[k - 2]
    return table, max(table), min(table[1:]), table[::-1]


@case(1, 9)
def list_as_stack(n):
    waiting, seen = [n], []
    while waiting:
        k = waiting.pop()
        seen.insert(0, k)
        if k > 1:
            waiting.extend([k // 2, k // 3])
    return seen


@case((X, 2), (X, 6))
def comprehensions(x, n):
    return (
        [x[k] * 2 for k in range(n) if x[k] > 0],
        np.array([[i * j for j in range(3)] for i in range(2)]),
        sum(k * k for k in range(n)),
        any(value < -5 for value in x[:n]),
        all(value < 5 for value in x),
        max(range(n), key=lambda k: abs(x[k])),
    )


@case((X, 3))
def dicts(x, n):
    state = {"x": x, "count": 0}
    history = {name: [] for name in state}
    for _ in range(n):
        state["x"] = state["x"] * 0.5
        state["count"] += 1
        for name, value in state.items():
            history[name].append(value)
    return state, history


Point = collections.namedtuple("Point", "x v")


@case((Point(1.0, 0.0), 4))
def named_tuples(p, n):
    for _ in range(n):
        p = Point(p.x + 0.1 * p.v, v=p.v - 0.1 * p.x)
    return p._replace(v=-p.v)


@case(([A.T, A, A[:2, :3]], X[:3]))
def layers(weights, x):
    for _ in range(2):
        h = x
        for k in range(len(weights)):
            h = np.tanh(weights[k] @ h / 10)
    for w in weights:
        w = w * 2
    return h


@dataclasses.dataclass
class Spring:
    stiffness: float
    rest: np.ndarray

    @property
    def doubled(self):
        return 2 * self.stiffness

    def force(self, x):
        return self.doubled * (self.rest - x)

    def __call__(self, x):
        return x + 0.1 * self.force(x)


@case((Spring(1.0, X), X * 0), (Spring(2.0, -X), X))
def objects(spring, x):
    for _ in range(3):
        x = spring(x)
    return x


@case((0.1 + 0.2j, 20), (1 + 1j, 20))
def complex_numbers(c, n):
    z = 0
    for k in range(n):  # noqa: B007
        z = z * z + c
        if z.real**2 + z.imag**2 > 4:
            break
    return z, k


@case((A, 2))
def views(a, n):
    row, column = a[1], a[:, 0]
    for k in range(n):
        row += 1
        column[k] = -row[0]
        a.T[2][::-1][0] *= 2
        a.reshape(-1)[k + 9] = k
    for each in a:
        each[3] = each[:3].sum()
    return row, column


@case((X, 0), (X, 1), (X, 2), (X, 5))
def swapped_buffers(u, n):
    v = u.copy()
    for _ in range(n):
        v[1:-1] = (u[2:] + u[:-2]) / 2
        u, v = v, u
    return u


@case((X, 0), (X, 1), (X, 3))
def alias_for_one_trip(x, n):
    y = x
    for _ in range(n):
        y[0] += 1
        y = y * 2
    return x.sum(), y


@case((X, 3))
def kept_row(x, n):
    rows = np.zeros((n + 1, len(x)))
    rows[0] = x
    u = rows[0]
    for k in range(n):
        rows[k + 1] = u * 2
        u = u + 1
    return rows, u


@case((X, 5.0))
def error_in_no_trip(x, least):
    k, total = 5, x[0]
    while x[k] > least:
        k -= 1
        total += x[2 * k]
    return total


@case((X, 2))
def statements(x, n):
    """A docstring."""
    import numpy

    total: float = 0.0
    assert n >= 0, f"{n} is negative"
    with np.errstate(divide="ignore"):
        for k in range(n):
            total += numpy.log(x[0] + k)
    del k
    if isinstance(x, np.ndarray) and x.ndim == 1 and x.shape == (len(x),) and x.dtype == float:
        pass
    else:
        raise ValueError("expected a vector")
    return total


@pytest.mark.parametrize("name", CASES)
def test_function_gives_pythons_result(name):
    function, calls = CASES[name]
    jitted = cudaep.jit(function, "cpu", "eager")
    for arguments in calls:
        check(jitted, *arguments)
    assert len(jitted._specializations) == 1


@pytest.mark.parametrize("name", CASES)
def test_compiled_function_gives_pythons_result(name):
    function, calls = CASES[name]
    jitted = cudaep.jit(function, "cpu", "compiled")
    for arguments in calls:
        check(jitted, *arguments)


@pytest.mark.parametrize("name", CASES)
def test_model_runs_on_onnxruntime(name):
    function, calls = CASES[name]
    if not all(isinstance(x, int | float | np.ndarray) for x in calls[0]):
        pytest.skip("its inputs are not its parameters")
    jitted = cudaep.jit(function, "cpu", "eager")
    for arguments in calls:
        check_exported(jitted, *arguments)


@pytest.mark.parametrize("name", [name for name, (_, calls) in CASES.items() if calls[0][0] is X])
def test_lengths_at_run_time(name):
    function, calls = CASES[name]
    jitted = cudaep.jit(function, "cpu", "eager")
    for extra in range(3):
        check(jitted, np.append(X, [1.0] * extra), *calls[-1][1:])
