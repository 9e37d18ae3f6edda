"""Sums, means and products keep their accuracy at any length, along any axis and in any layout.

Equal terms are the worst case, since they all round the same way. One running total of as many as these would be
wrong by hundreds or thousands of units in the last place.
"""

import numpy as np
import pytest

import cudaep
from tests.compiler.support import by_onnxruntime
from tests.session.support import parse, run

LENGTH = 30_011
FLOATS = [np.float32, np.float64]


def units(found, exact):
    """The largest relative error, in units of the type's precision."""
    return float(np.max(np.abs(found.astype(np.longdouble) / exact - 1)) / np.finfo(found.dtype).eps)


@pytest.mark.parametrize("dtype", FLOATS)
def test_sums_along_every_axis(load, dtype):
    model = parse(
        """(tall, wide, slabs) => (down, across, whole, middle, sides, turned, skipping) {
          down = ReduceSum(tall, first)  across = ReduceSum(wide, second)  whole = ReduceSum(wide)
          middle = ReduceSum(slabs, second)  sides = ReduceSum(slabs, both)
          t = Transpose(tall)  turned = ReduceMean(t, second)
          s = Slice(tall, first, second, second)  skipping = ReduceSum(s)
        }""",
        first=[0],
        second=[1],
        both=[0, 2],
    )
    shapes = {"tall": (LENGTH, 9), "wide": (2, LENGTH), "slabs": (1500, 20, 9)}
    feeds = {name: np.full(shape, 0.1, dtype) for name, shape in shapes.items()}
    counts = [LENGTH, LENGTH, 2 * LENGTH, 20, 1500 * 9, 1, LENGTH]
    found = run(load(model), **feeds)
    errors = [units(y, count * np.longdouble(dtype(0.1))) for y, count in zip(found, counts, strict=True)]
    assert max(errors) < 25, errors


@pytest.mark.parametrize("dtype", FLOATS)
def test_products_of_every_shape(load, dtype):
    model = parse(
        """(x, v, square, image, kernel) => (gram, inner, vx, xv, tiled, convolved) {
          t = Transpose(x)  gram = MatMul(t, x)  inner = MatMul(v, v)  vx = MatMul(v, x)  xv = MatMul(t, v)
          s = Transpose(square)  tiled = MatMul(s, square)  convolved = Conv(image, kernel)
        }"""
    )
    shapes = {"x": (LENGTH, 4), "v": (LENGTH,), "square": (3001, 16), "image": (1, 1001, 10), "kernel": (2, 1001, 3)}
    feeds = {name: np.full(shape, 0.1, dtype) for name, shape in shapes.items()}
    counts = [LENGTH] * 4 + [3001, 3003]
    found = run(load(model), **feeds)
    errors = [units(y, count * np.longdouble(dtype(0.1)) ** 2) for y, count in zip(found, counts, strict=True)]
    assert max(errors) < 40, errors


@pytest.mark.parametrize("rows", [1, 3])
def test_a_product_whose_weights_come_from_memory(tier, rows):
    model = parse(f"(float[{rows},{LENGTH}] x) => (y) {{ y = MatMul(x, w) }}", w=np.full((LENGTH, 256), 0.1, "f"))
    feeds, exact = {"x": np.full((rows, LENGTH), 0.1, np.float32)}, LENGTH * float(np.float32(0.1)) ** 2
    (found,) = cudaep.InferenceSession(model, "cpu", tier).run(None, feeds)
    assert units(found, exact) < 40


def test_random_terms_are_summed_as_well_as_by_onnxruntime(tier):
    model = parse(
        "(float[N,4] x) => (total, gram) { total = ReduceSum(x, first)  t = Transpose(x)  gram = MatMul(t, x) }",
        first=[0],
    )
    x = np.random.default_rng(0).random((1_000_000, 4), np.float32)
    exact = [x.sum(0, np.float64), x.T.astype(np.float64) @ x]
    found = cudaep.InferenceSession(model, "cpu", tier).run(None, {"x": x})
    for ours, theirs, true in zip(found, by_onnxruntime(model, {"x": x}), exact, strict=True):
        assert units(ours, true) <= units(theirs, true)


def test_running_sums_and_products(load):
    model = parse(
        "(x, near_one) => (running, product) { running = CumSum(x, zero)  product = ReduceProd(near_one) }", zero=0
    )
    x, near_one = np.full(LENGTH, 0.1, np.float32), np.full(LENGTH, 1.0001, np.float32)
    running, product = run(load(model), x=x, near_one=near_one)
    assert units(running, np.cumsum(x, dtype=np.float64)) <= 1
    assert units(product, float(near_one[0]) ** LENGTH) <= 1


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_product_overflows_only_if_its_result_does(load, dtype):
    x = np.tile(dtype([2**40, 2**-40]), (7, 2048))
    x[1, :3], x[2, 9], x[3, 9], x[4, :2], x[5] = [-3, 1, 2**40], 0, np.inf, [0, np.inf], np.sort(x[5])
    x[6, 1::2] = 1
    (found,) = run(load(parse("(x) => (y) { y = ReduceProd<keepdims = 0>(x, last) }", last=[1])), x=x)
    # The logarithms' own sum is wrong by its terms' total size, 1e5, times float64's precision.
    np.testing.assert_allclose(found, [1, -3, 0, np.inf, np.nan, 1, np.inf], rtol=1e5 * np.finfo(np.float64).eps)


def test_a_scattered_sum(load):
    model = parse('(bins, at, x) => (y) { y = ScatterElements<reduction = "add">(bins, at, x) }')
    x, at = np.full(LENGTH, 0.1, np.float32), np.arange(LENGTH) % 2
    (found,) = run(load(model), bins=np.zeros(2, np.float32), at=at, x=x)
    assert units(found, np.bincount(at, x)) <= 1


def test_a_long_sum_keeps_infinity_and_nan(load):
    x = np.ones((3, 1000))
    x[0, 5], x[1, 700], x[1, 2], x[2, 9] = np.inf, np.inf, -np.inf, np.nan
    (found,) = run(load(parse("(x) => (y) { y = ReduceSum<keepdims = 0>(x, last) }", last=[1])), x=x)
    np.testing.assert_array_equal(found, [np.inf, np.nan, np.nan])
