"""Casts, means, ranges and draws at the ends of their types."""

import math
from fractions import Fraction

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from cudaep._dtypes import BFLOAT16, INTEGERS
from tests.compiler.support import by_onnxruntime
from tests.session.support import parse, run

TARGETS = sorted(INTEGERS, key=str)


def truncated(value, dtype):
    """The documented rule, in Python's integers."""
    if dtype == np.uint64 and value >= 2**63:
        return int(value) if value < 2**64 else 0
    bits = 32 if np.can_cast(dtype, np.int32) else 64
    whole = int(value) if abs(value) < 2 ** (bits - 1) else -(2 ** (bits - 1))
    least = int(np.iinfo(dtype).min)
    return (whole - least) % 2 ** (8 * dtype.itemsize) + least


@pytest.mark.parametrize("source", [np.float16, np.float32, np.float64])
def test_a_cast_beyond_an_integers_range(load, source):
    sizes = [0.9, 1.5, 128, 300, 40000, 70000, 2**31, 3e9, 2**32 + 512, 2**63, 1e19, 2**64, 1e30, math.inf, math.nan]
    with np.errstate(over="ignore"):
        x = np.array([*sizes, *(-size for size in sizes), 0, 1], source)
    nodes = [f"{to}s = Cast<to = {onnx.helper.np_dtype_to_tensor_dtype(to)}>(x)" for to in TARGETS]
    model = parse(f"(x) => ({', '.join(f'{to}s' for to in TARGETS)}) {{ {'  '.join(nodes)} }}")
    for to, found in zip(TARGETS, run(load(model), x=x), strict=True):
        assert (found.dtype, found.tolist()) == (to, [truncated(value, to) for value in x.tolist()])


def test_float64_is_rounded_to_float16_once(load):
    x = np.array([1 + 2**-11 + 2**-40, 1 + 3 * 2**-11 - 2**-40, 2**-25 + 2**-60] * 3)
    (found,) = run(load(parse("(x) => (y) { y = Cast<to = 10>(x) }")), x=x)
    assert found.tolist() == [1 + 2**-10, 1 + 2**-10, 2**-24] * 3


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_an_integer_mean_is_exact(load, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [[high] * 7, [low] * 7, [high] * 6 + [5], [low] * 6 + [1], [high, low] * 3 + [low + 9], [1, 2] * 3 + [1]]
    rows += [[14, 0, 0, 0, 0, 0, -1], [-14, 0, 0, 0, 0, 0, 1]] if low else []
    (found,) = run(load(parse("(x) => (y) { y = ReduceMean<keepdims = 0>(x, last) }", last=[1])), x=dtype(rows))
    assert (found.dtype, found.tolist()) == (dtype, [int(Fraction(sum(row), 7)) for row in rows])


def test_the_mean_of_nothing_is_zero(load):
    session = load(
        parse(
            "(float[N,2] x, int64[N] k) => (a, b) { a = ReduceMean<keepdims = 0>(x, first)  b = ReduceMean(k) }",
            first=[0],
        )
    )
    # The later lengths are variables of a compiled program.
    for length, mean in [(0, 0), (3, 5), (0, 0)]:
        a, b = run(session, x=np.full((length, 2), 5, np.float32), k=np.full(length, 5))
        assert (a.tolist(), b.tolist()) == ([mean, mean], [mean])


def test_a_float_range_has_onnxruntimes_length(load):
    model = parse("(float a, float b, float d) => (float[N] y) { y = Range(a, b, d) }")
    session = load(model)
    for bounds in [(-1, 0.1, 0.1), (-0.9, 0.3, 0.2), (0.1, 1, 0.01), (1, -0.1, -0.1), (-3e38, 3e38, 2.5e38), (1, 0, 1)]:
        feeds = dict(zip("abd", np.float32(bounds), strict=True))
        (found,) = run(session, **feeds)
        assert len(found) == len(by_onnxruntime(model, feeds)[0])
        np.testing.assert_array_equal(found, np.arange(*map(float, feeds.values())).astype(np.float32))


def test_uniform_draws_stay_inside_their_interval(load):
    intervals = [
        (TensorProto.FLOAT16, 1, 2),
        (TensorProto.FLOAT16, 0.1, 0.103),
        (TensorProto.FLOAT16, -1e5, 1e5),
        (TensorProto.BFLOAT16, -3, -1),
        (TensorProto.FLOAT, 1e7, 1e7 + 4),
        (TensorProto.FLOAT, -3e38, 3e38),
        (TensorProto.DOUBLE, 1, 2),
    ]
    nodes = [
        f"y{k} = RandomUniform<shape = [8000], seed = 1.0, dtype = {code}, low = {low:e}, high = {high:.9e}>()"
        for k, (code, low, high) in enumerate(intervals)
    ]
    found = run(load(parse(f"() => ({', '.join(node[:2] for node in nodes)}) {{ {'  '.join(nodes)} }}", opset=22)))
    assert found[3].dtype == BFLOAT16
    for y, (_, *ends) in zip(found, intervals, strict=True):
        (low, high), y = map(float, np.float32(ends)), y.astype(np.float64)
        assert low <= y.min() < y.max() < high
        assert abs(y.mean() - (low + high) / 2) < (high - low) / 20
