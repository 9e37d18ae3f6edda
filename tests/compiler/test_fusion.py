"""Work that needs no stage of its own."""

import numpy as np

import cudaep
from cudaep._compiler.lower import statements
from tests.compiler.support import assert_agrees, in_loops, noise, planned
from tests.session.support import parse


def _loop(body, rows="float[12,40]"):
    text = f"""(int64 n, float[12,40] first) => (float[12,40] last, all) {{
      last, all = Loop(n, , first) <body = g (int64 i, bool c, float[12,40] x)
          => (bool more, float[12,40] y, {rows} row) {{
        more = Identity(c)  {body}
      }}>
    }}"""
    return parse(text, across=[1], down=[0], w=noise(40, 40) / 6), {"n": np.array(3), "first": noise(12, 40)}


def _check(device, stages, model, feeds):
    assert len(in_loops(planned(model, feeds), statements.Stage)) == stages
    assert_agrees(cudaep.InferenceSession(model, device, "compiled"), model, feeds)


def test_a_factor_for_each_row_is_computed_where_it_is_used(device):
    body = """squares = ReduceSumSquare(x, across)  norm = Sqrt(squares)  scale = Reciprocal(norm)
      scaled = Mul(x, scale)  t = Transpose(scaled)  row = ReduceMax<keepdims = 0>(t)  y = Add(x, row)"""
    _check(device, 4, *_loop(body, "float"))


def test_a_reduction_delivers_to_its_scan_output(device):
    _check(device, 2, *_loop("row = ReduceSum<keepdims = 0>(x, down)  y = MatMul(x, w)", "float[40]"))


def test_a_result_that_is_read_again_is_not_forwarded(device):
    body = "row = ReduceSum<keepdims = 0>(x, down)  less = Sub(x, row)  y = MatMul(less, w)"
    _check(device, 4, *_loop(body, "float[40]"))
