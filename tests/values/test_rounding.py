"""A node's result is rounded before the next node reads it. Only one operator's own steps are fused."""

import re

import numpy as np
import pytest

from cudaep._devices.cuda import nvrtc
from tests.compiler.support import noise, translated
from tests.session.support import parse, run

_DIFFERENCES = """(x, y, signed) => (vector, scalar, summed) {
  xx = Mul(x, x)  yy = Mul(y, y)  d = Sub(xx, yy)  vector = Sqrt(d)
  a = Gather(x, zero)  b = Gather(y, zero)  aa = Mul(a, a)  bb = Mul(b, b)  scalar = Sub(aa, bb)
  terms = Mul(x, signed)  summed = ReduceSum<keepdims = 0>(terms, first)
}"""


def differences(dtype):
    """Each output is 0 if products are rounded, and else the error of rounding them."""
    x = np.repeat(noise(1, 100, dtype=dtype), 6, axis=0)
    feeds = {"x": x, "y": x.copy(), "signed": x * np.resize(dtype([1, -1]), (6, 1))}
    return parse(_DIFFERENCES, zero=0, first=[0]), feeds


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_equal_products_cancel(load, dtype):
    model, feeds = differences(dtype)
    assert [np.count_nonzero(y) for y in run(load(model), **feeds)] == [0, 0, 0]


def float_instructions(model, feeds):
    ptx = nvrtc.compile_image(translated(model, feeds, "block").source, "compute_80").decode()
    return set(re.findall(r"\b((?:fma|mul|add|sub)(?:\.\w+)*)\.f32", ptx))


def test_a_gpu_fuses_inside_a_product_and_not_between_nodes():
    # ptxas may fuse any multiply and add that name no rounding.
    assert float_instructions(*differences(np.float32)) == {"mul.rn", "add.rn", "sub.rn"}
    for rows in (2, 40):
        feeds = {"a": noise(rows, 30), "b": noise(30, 20)}
        assert "fma.rn" in float_instructions(parse("(a, b) => (y) { y = MatMul(a, b) }"), feeds)
