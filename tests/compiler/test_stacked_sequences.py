"""Every sequence operator on a sequence whose length is known only at run time."""

import numpy as np
import pytest

import cudaep
from cudaep._compiler import Machine, Request, TensorSpec, translate
from cudaep._dtypes import FLOAT32, INT64
from cudaep._graph import load
from tests.compiler.support import assert_close, by_onnxruntime, noise
from tests.session.support import parse

JOINED = " y = ConcatFromSequence<axis = 0, new_axis = 1>(r)"
USES = {
    "length": "count = SequenceLength(q)  y = Cast<to = 1>(count)",
    "at": "y = SequenceAt(q, at)",
    "insert": "r = SequenceInsert(q, x, at)" + JOINED,
    "append": "r = SequenceInsert(q, x)" + JOINED,
    "erase": "r = SequenceErase(q, at)" + JOINED,
    "pop": "r = SequenceErase(q)" + JOINED,
    "concat": "y = ConcatFromSequence<axis = -1>(q)",
    "stack": "y = ConcatFromSequence<axis = -1, new_axis = 1>(q)",
    "optional": "maybe = Optional(q)  same = OptionalGetElement(maybe)  r = Identity(same)" + JOINED,
    "map": "r = SequenceMap(q, x) <body = g (float[2,3] a, float[2,3] b) => (float[2,3] c) { c = Mul(a, b) }>" + JOINED,
    "map_of_two": "r = SequenceMap(q, q) <body = g (float[2,3] a, float[2,3] b) => (float[2,3] c) { c = Add(a, b) }>"
    + JOINED,
    "branch": """zero = Sub(at, at)  back = Less(at, zero)
        r = If(back) <then_branch = t () => (u) { u = Identity(q) },
                      else_branch = e () => (v) { v = SequenceConstruct(x, x) }>"""
    + JOINED,
    "carried": """count = SequenceLength(q)
        r = Loop(count, , q) <body = g (int64 i, bool c, old) => (c, new) {
          item = SequenceAt(old, i)  rest = SequenceErase(old, i)  changed = Cos(item)
          new = SequenceInsert(rest, changed, i)
        }>"""
    + JOINED,
}
SPECS = (TensorSpec(FLOAT32, ("N", 2, 3)), TensorSpec(FLOAT32, (2, 3)), TensorSpec(INT64, ()))


def _model(use):
    return parse(
        f"(float[N,2,3] rows, float[2,3] x, int64 at) => (y) {{ q = SplitToSequence<keepdims = 0>(rows)  {use} }}"
    )


def _translate(model):
    return translate(load(model).graph, Request(SPECS, Machine(("c",)), (("N", 5),)))


@pytest.mark.parametrize("use", USES)
def test_one_program_serves_every_length(device, use):
    model = _model(USES[use])
    _translate(model)
    session = cudaep.InferenceSession(model, device=device, tier="compiled")
    for length, at in ((2, 0), (3, -1), (5, 2), (4, -4)):
        feeds = {"rows": noise(length, 2, 3), "x": noise(2, 3), "at": np.array(at)}
        assert_close(session.run(None, feeds), by_onnxruntime(model, feeds))


@pytest.mark.parametrize(("use", "message"), [("at", "out of range"), ("pop", "out of range"), ("concat", "empty")])
def test_an_empty_sequence_is_an_error_where_an_item_is_needed(device, use, message):
    session = cudaep.InferenceSession(_model(USES[use]), device=device, tier="compiled")
    session.run(None, {"rows": noise(2, 2, 3), "x": noise(2, 3), "at": 0})
    with pytest.raises(cudaep.Error, match=message):
        session.run(None, {"rows": noise(0, 2, 3), "x": noise(2, 3), "at": 0})


def test_an_item_of_another_shape_makes_it_ragged():
    model = _model("turned = Transpose(x)  r = SequenceInsert(q, turned)  y = SequenceAt(r, at)")
    _translate(model)
    session = cudaep.InferenceSession(model, device="cpu", tier="compiled")
    for length, at in ((2, 0), (3, -1), (5, 4), (0, 0)):
        feeds = {"rows": noise(length, 2, 3), "x": noise(2, 3), "at": np.array(at)}
        assert_close(session.run(None, feeds), by_onnxruntime(model, feeds))
