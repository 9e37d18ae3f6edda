"""The traced program as text."""

import numpy as np

from cudaep._compiler.trace import forms
from cudaep._compiler.trace.graphs import GraphTracer
from cudaep._compiler.trace.ir import Op
from cudaep._compiler.trace.printer import format_trace
from cudaep._compiler.trace.tracer import Tracer
from cudaep._dtypes import FLOAT32, INT64
from cudaep._graph import load
from cudaep._primitives.backend import using
from tests.session.support import parse

MODEL = """(int64 n, float[40] x) => (y, rows) {
  [walk] y, rows = Loop(n, , x) <body = g (int64 i, bool c, old) => (c, new, row) {
    unused = Sin(old)  [pick] row = Gather(short, i)  top = ReduceMax<keepdims = 0>(old)  high = Less(row, top)
    new = If(high) <then_branch = t () => (u) { u = Mul(old, long) }, else_branch = e () => (v) { v = Neg(old) }>
  }>
}"""
EXPECTED = """\
%0: float32[2] = constant [1.0 2.5]
%1: float32[40] = constant
%2: float32[0] = constant
%3: int64[] = input 0
%4: float32[40] = input 1
%5: float32[40], %6: float32[%7], trips %7 = loop 'walk' (trip %8 < %3, %9: float32[40] = %4, %10: float32[%8] = %2) {
  check 1 - (1 < %8) in 'walk/body/pick' else 'index {0} is out of range: expected one in [{1}, {2}]'
  %11: float32[] = %0[%8]
  %12: float32[] = reduce(%9, maximum, axes=[0])
  %13: bool[] = less(%11, %12)
  %14: float32[40] = if %13 {
    %15: float32[40] = multiply(%9, %1)
    yield %15
  } else {
    %16: float32[40] = negative(%9)
    yield %16
  }
  %17: float32[1] = pack(%11)
  %18: float32[%8 + 1] = concat(%10, %17, axis=0)
  yield %14, %18
}
return %5, %6
"""


def _model():
    return parse(MODEL, short=np.float32([1, 2.5]), long=np.arange(40, dtype=np.float32))


def _text(model):
    tracer = Tracer(lambda _: True, 2**40)
    inputs = [tracer.builder.append(Op("input", (), k, *x)) for k, x in enumerate([(INT64, ()), (FLOAT32, (40,))])]
    with using(tracer):
        results = GraphTracer(tracer).graph(load(model).graph, inputs)
    return format_trace(tracer.builder.root, forms.all_leaves(results))


def test_a_loop_with_a_check_and_a_branch():
    assert _text(_model()) == EXPECTED


def test_a_name_cannot_steer_the_terminal():
    model = _model()
    model.graph.node[0].name = "a\x1b[2J\nb"
    assert _text(model) == EXPECTED.replace("walk", r"a\x1b[2J\nb")
