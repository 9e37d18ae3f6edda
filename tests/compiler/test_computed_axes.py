"""Axes that are known only at run time."""

import pytest

import cudaep
from tests.compiler.support import noise
from tests.compiler.untidy import assert_compiles, loop, model_of

X = noise(2, 1, 3)

ONE_AXIS = {
    "reduction": "y = ReduceSum(x, axes)",
    "reduction that drops it": "y = ReduceMax<keepdims = 0>(x, axes)",
    "running sum": "axis = Squeeze(axes)  y = CumSum<reverse = 1>(x, axis)",
    "squeeze": "y = Squeeze(x, axes)",
    "unsqueeze": "y = Unsqueeze(x, axes)",
    "slice": "y = Slice(x, front, across, axes)",
    "pad": "pads = Concat<axis = 0>(across, across)  y = Pad(x, pads, , axes)",
}


def _assert_one_program(model, runs, device="cpu", **options):
    assert_compiles(cudaep.InferenceSession(model, device, "compiled"), model, runs, **options)


@pytest.mark.parametrize("name", ONE_AXIS)
def test_one_program_serves_every_axis_and_refuses_the_others(name):
    model = model_of(f"(float[2,1,3] x, int64[1] axes) => (float[] y) {{ {ONE_AXIS[name]} }}")
    _assert_one_program(model, [{"x": X, "axes": (axis,)} for axis in range(-5, 5)])


def test_several_axes_in_any_order():
    text = "(float[2,1,3] x, int64[2] axes) => (float[] y) { y = ReduceSum<keepdims = 0>(x, axes) }"
    _assert_one_program(model_of(text), [{"x": X, "axes": axes} for axes in ((0, 2), (-1, 1), (1, 0), (0, 3))])


def test_an_axis_that_changes_from_trip_to_trip(device):
    body = "k = Mod(i, k2)  axes = Unsqueeze(k, front)  mean = ReduceMean(v, axes)  s = Sub(v, mean)  w = CumSum(s, k)"
    model = model_of(f"(int64 n, float[2,3] x) => (float[] y) {{ y = {loop('x', 'float[] v', 'float[] w', body)} }}")
    _assert_one_program(model, [{"n": n, "x": noise(2, 3)} for n in (5, 0, 2)], device)
