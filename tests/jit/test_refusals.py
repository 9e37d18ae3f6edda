"""What jit cannot express, and what Python would raise, is an error with the file and the line."""

import textwrap

import numpy as np
import pytest

import cudaep
from tests.jit.programs import define

# The line at fault ends with a comment of what the message says.
BODIES = """
print(x[0])  # .steps()

try:  # test the condition with `if`
    pass
finally:
    pass

return random.random()  # draw from a numpy.random.Generator

yield x  # append to a list

return {n}  # a set; use a tuple

return np.polyfit(x, x, 1)  # jit does not know numpy.polyfit; call it outside

return np.unique(x, equal_nan=False)  # unexpected keyword argument 'equal_nan'; jit takes (ar,

return x.strides  # does not know the attribute `strides` of an array float64[3]

return x.sum(int(x[0]))  # the axis must be known before the function runs

global seen
seen = n  # return the new value

np.last = n  # keep the value in a variable

outer.append(n)  # change a copy, and return that

return f(x, n - 1) if x[0] > n else 0  # write a loop

y = x
if x[0] > 0:
    y = x.astype(np.float32)
return y  # `y` is an array float64[3] on one path

y = x
for _ in range(n):
    y = y[None]  # give it one type and rank

kept = []
for _ in range(n):
    kept.append(x)  # take a .copy()
    x += 1

best = x[:2].copy()
for k in range(n):
    if x[k] > 0:
        best = x[1:]
x[1] = 0
return best  # `x` and `best` may share elements, which line

rows = []
for _ in range(n):
    rows.append("label")  # and no strings

rows, row = [], [1, 2]
for k in range(n):
    row[0] = k  # append a .copy()
    rows.append(row)

rows = [[1, 2]]
for k in range(n):
    rows.append([k, k])
rows[-1][0] = 5  # an item of a list that grows

items = [1]
later = (k for k in items)
items.append(2)
return list(later)  # the list changes its length

return next(v for v in x if v > n)  # StopIteration

return {1: 2.0}[n]  # KeyError

return [1, 2].index(n)  # the item is not there

return [1, 2][::0]  # slice step cannot be zero

return complex(n) < 1  # have no order

return dict(a=1, **{"a": 2})  # given twice

x.imag[0] = 1  # read-only

name = "a" if x[0] > 0 else "b"
return name + "c"  # test it with ==

return (np.sin if x[0] > 0 else np.cos)(x)  # use each on its own path

if n > 0:
    y = np.sume(x)
return y  # has no attribute 'sume'

total = 0
for k in range(n):
    if x[k] > 5:
        total += x
return total  # no trip has made it an array

pairs = zip(x, x)
for _ in range(n):
    for a, b in pairs:  # make it again
        pass

return x is x + 1  # use ==

with open("file") as file:  # move it out of the function
    pass

return lambda: x  # cannot return a function

return x + np.ones(2)  # could not be broadcast together with shapes (3,) (2,)

x[:2] = x  # could not broadcast float64[3] into the shape (2,)

x[:n - 2] = x[:n]  # could not broadcast

return x[n]  # index 3 is out of range

return x[np.array([True, False])]  # the mask bool[2] does not match

if x > 0:  # use .any() or .all()
    pass

k = np.arange(3)
k += 0.5  # cannot cast the result from float64 to int64 in place

return x.astype(np.uint8) + 100 * n  # out of bounds for uint8

return int(x[0] * np.inf)  # NaN or does not fit int64

return 1 / (n - 3)  # ZeroDivisionError

return n % (n - 3)  # ZeroDivisionError

return math.sqrt(-n)  # math domain error

return (-1.0 * n) ** 0.5  # write complex(x) ** y

return 2 ** (1 - n)  # write the base as a float

return n**40  # grows beyond 64 bits

return n << 62  # grows beyond 64 bits

total = 1
for k in range(1, 10 * n):
    total *= k  # trip 20 of

total = 2**61
for k in range(n):
    total += total  # grows beyond 64 bits

for k in range(n - 3):
    y = x
return y  # `y` has no value yet

y = 0.0
for k in range(n - 3):
    y = y + x
return y  # the loop made no trip, and `y` is float before

y = None
if n > 5:
    y = x
return y + 1  # an operand is None

a, b = x  # expected 2 values to unpack

items = [1.0]
for item in items:  # the list changes its length
    items.append(item)

for k in range(n):
    assert x[k] > 0, "a negative one"  # trip 1 of

if x[1] < 0:
    raise ValueError("negative")  # the function raises ValueError('negative')

return [][n - 3]  # IndexError

return undefined  # name 'undefined' is not defined
""".strip().split("\n\n")


@pytest.mark.parametrize("body", BODIES, ids=lambda body: body.partition("# ")[2].partition("\n")[0])
def test_the_error_has_the_line(body):
    source = f"import math, random\nouter = [1]\ndef f(x, n):\n{textwrap.indent(body, '    ')}\n"
    ((line, text),) = ((k, x) for k, x in enumerate(source.splitlines(), 1) if "#" in x)
    function = define(source)
    with pytest.raises(cudaep.Error) as caught:
        cudaep.jit(function, "cpu", "eager")(np.array([1.0, -2.0, 3.0]), 3)
    place, _, problem = str(caught.value).partition(f", in `{text.strip()}`: ")
    assert place == f"{function.__code__.co_filename}, line {line}"
    assert text.partition("# ")[2] in problem


def test_checks_on_one_line_keep_their_own_messages():
    def sums(n, by):
        total = 0
        for _ in range(n):
            total = total // by + 2**61 * n
        return total

    jitted = cudaep.jit(sums, "cpu", "eager")
    for arguments, message in [((1, 0), "ZeroDivisionError"), ((4, 1), "beyond 64 bits"), ((2, 1), "beyond 64 bits")]:
        with pytest.raises(cudaep.Error, match=message):
            jitted(*arguments)


def test_a_helpers_error_names_its_callers():
    function = define("def g(x):\n    print(x)\ndef f(x):\n    return g(x)\n")
    with pytest.raises(cudaep.Error, match=r"line 2, in `print\(x\)`: .*; called from <cell .*>, line 4$"):
        cudaep.jit(function, "cpu")(1)


def test_compiled_checks_fail_like_eager_ones(device):
    def factorial(x, n):
        total = 1
        for k in range(1, n + 1):
            total *= k
        return total + x[n]

    jitted, first = cudaep.jit(factorial, device, "compiled"), factorial.__code__.co_firstlineno
    assert jitted(np.zeros(21, int), 20) == 2432902008176640000
    with pytest.raises(cudaep.Error, match=f"line {first + 3}, .* trip 20 of .* grows beyond 64 bits"):
        jitted(np.zeros(21, int), 21)
    with pytest.raises(cudaep.Error, match=f"line {first + 4}, .* index -22 is out of range"):
        jitted(np.zeros(21, int), -22)
