"""Where a scatter has an index twice, the last update wins. Indices that are seen to be distinct cost nothing."""

import numpy as np
import onnx
import pytest

import cudaep
from cudaep._compiler.lower.statements import Stage
from cudaep._compiler.trace.duplicates import Duplicates
from cudaep._primitives import dims
from tests.compiler.support import assert_agrees, in_loops, noise, planned
from tests.jit.support import check_exported
from tests.session.support import parse

rng = np.random.default_rng(0)


@pytest.mark.parametrize("tier", ["eager", "compiled"])
def test_the_last_update_wins(device, tier, monkeypatch):
    monkeypatch.setenv("CUDAEP_SIM_ORDER", "descending")
    text = """(float[5,3] x, int64[700,1] i, float[700,3] u, int64[20,2,2] pairs, float[20,2] v, int64[9,3] j,
               float[9,3] w, int64 start) => (rows, points, few, fixed, wrapped) {
      rows = ScatterND(x, i, u)  points = ScatterND(x, pairs, v)  few = ScatterElements(x, j, w)
      fixed = ScatterND(x, twice, w)
      range = Add(steps, start)  wrapped = ScatterND(x, range, w)
    }"""
    twice, steps = np.arange(9)[:, None] % 4 - 1, np.arange(9)[:, None]
    feeds = {"x": noise(5, 3), "u": noise(700, 3), "v": noise(20, 2), "w": noise(9, 3), "start": np.array(-5)}
    feeds |= {"i": rng.integers(-5, 5, (700, 1)), "pairs": rng.integers(-3, 3, (20, 2, 2))}
    feeds["j"] = rng.integers(-5, 5, (9, 3))
    keys = feeds["i"][:, 0], tuple(np.moveaxis(feeds["pairs"], -1, 0)), (feeds["j"], np.arange(3))
    wanted = [feeds["x"].copy() for _ in range(5)]
    for x, key, name in zip(wanted, (*keys, twice[:, 0], steps[:, 0] - 5), "uvwww", strict=True):
        x[key] = feeds[name]
    found = cudaep.InferenceSession(parse(text, twice=twice, steps=steps), device, tier).run(None, feeds)
    np.testing.assert_array_equal(cudaep.asnumpy(found), wanted)


INDICES = {
    "one": "at = Reshape(start, column)",
    "constants": "at = Identity(shuffled)",
    "a range": "end = Add(start, forty)  r = Range(start, end, two)  at = Reshape(r, column)",
    "a short range": "r = Add(three, start)  at = Reshape(r, column)",
    "a sort": "top, order = TopK(keys, many)  at = Reshape(order, column)",
    "the best few": "top, order = TopK(keys, few)  at = Reshape(order, column)",
    "a mask": "found = NonZero(keys)  at = Transpose(found)",
}


@pytest.fixture
def resolutions(monkeypatch):
    made, last = [], Duplicates._last
    monkeypatch.setattr(Duplicates, "_last", lambda *arguments: made.append(1) or last(*arguments))
    return made


@pytest.mark.parametrize("kind", INDICES)
def test_distinct_indices_cost_nothing(kind, resolutions):
    text = f"""(float[100] x, float[100] keys, int64 start) => (y) {{
      {INDICES[kind]}  count = Shape<end = 1>(at)  u = Slice(keys, zero, count)  y = ScatterND(x, at, u)
    }}"""
    lists = {"column": [-1, 1], "zero": [0], "many": [30], "few": [3], "three": [0, 1, 2]}
    model = parse(text, shuffled=rng.permutation(100)[:, None], forty=np.int64(40), two=np.int64(2), **lists)
    planned(model, {"x": noise(100), "keys": noise(100), "start": np.array(3)}, "block")
    assert not resolutions


def test_nor_do_a_jitted_functions_assignments(resolutions):
    def assign(a, b, i, k):
        a[k, k:] = b[0, k:]
        a[1:-1:2, k : k + 3] = b[1:-1:2, :3]
        a[b > 0] = np.cumsum(b[b > 0])
        a[i] = 0
        a[i] += 1
        return a

    feeds = {"a": noise(30, 30), "b": noise(30, 30), "i": np.arange(30) % 7, "k": 2}
    cudaep.jit(assign, "sim", "compiled").explain(**feeds)
    assert not resolutions


def test_an_update_in_place_takes_no_pass_over_the_buffer():
    text = """(int64 n, float[100000] x, int64[40,1] i, float[40] u) => (y) {
      y = Loop(n, , x) <body = g (int64 k, bool c, float[100000] s) => (c, t) { j = Add(i, k)  t = ScatterND(s, j, u) }>
    }"""
    model, feeds = parse(text), {"n": np.array(3), "x": noise(100000), "i": np.arange(40)[:, None] % 9, "u": noise(40)}
    assert max(dims.product(x.extents) for x in in_loops(planned(model, feeds, "block"), Stage)) == 40
    assert_agrees(cudaep.InferenceSession(model, "sim", "compiled"), model, feeds)


def test_an_exported_model_does_not_rely_on_the_order():
    def assign(i, u):
        x = np.zeros(3, complex)
        for k in range(len(u) // 100):
            x[i] = u * 1j + k
        return x.real, x.imag

    arguments = np.arange(300) % 3, noise(300)
    jitted = cudaep.jit(assign, "cpu", "eager")
    check_exported(jitted, *arguments)
    assert 'reduction: string = "max"' in onnx.printer.to_text(jitted.onnx(*arguments))
