"""Concat and ConcatFromSequence skip a part that has no elements, as onnxruntime does."""

import numpy as np
import onnxruntime
import pytest

import cudaep
from tests.session.support import assert_fails, assert_same, parse, ramp

JOINS = """(float[] a, float[] b, float[] c) => (float[] y, float[] z) {{
  y = Concat<axis = {0}>(a, b, c)
  parts = SequenceConstruct(a, b, c)
  z = ConcatFromSequence<axis = {0}>(parts)
}}"""


def oracle(model):
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])


def parts(*shapes):
    return {name: ramp(*shape) * k for k, (name, shape) in enumerate(zip("abc", shapes, strict=True), 1)}


@pytest.mark.parametrize(
    ("axis", "shapes"),
    [
        (0, [(0, 0), (2, 3), (0, 5)]),
        (-1, [(2, 3), (7, 0), (2, 1)]),
        (-1, [(0, 0, 4), (2, 3), (2, 1)]),
        (0, [(0, 5), (0, 3), (0, 0)]),
        (1, [(0, 5), (0, 3), (2, 0)]),
    ],
)
def test_constant_shapes(load, axis, shapes):
    model, feeds = parse(JOINS.format(axis)), parts(*shapes)
    assert_same(load(model).run(None, feeds), oracle(model).run(None, feeds))


def test_shapes_that_change_from_run_to_run(load):
    model = parse(JOINS.format(0))
    session, expected = load(model), oracle(model)
    for shapes in (
        [(1, 2), (1, 2), (1, 2)],
        [(2, 3), (3, 3), (4, 3)],
        [(0, 0), (3, 4), (0, 9)],
        [(2, 5), (0, 1), (1, 5)],
        [(0, 2), (0, 3), (0, 4)],
        [(2, 0), (0, 3), (1, 0)],
    ):
        assert_same(session.run(None, parts(*shapes)), expected.run(None, parts(*shapes)))
    # onnxruntime leaves the rows of the second of these unwritten.
    for shapes in ([(1, 2), (1, 3), (0, 0)], [(2, 0), (1, 3), (1, 3)], [(1, 3), (0,), (1, 3)]):
        assert_fails(lambda: session.run(None, parts(*shapes)), "cannot concatenate", "axis 0")  # noqa: B023


@pytest.mark.parametrize(("axis", "operands"), [(0, "rows, row"), (1, "row, rows")])
def test_a_loop_adds_to_a_placeholder(load, axis, operands):
    model = parse(
        f"""(int64 n, float[A, B] x) => (float[] y) {{
          y = Loop(n, yes, nothing) <body = g (int64 i, bool c, float[] rows) => (bool d, float[] longer) {{
            d = Identity(c)  scale = Cast<to = 1>(i)  row = Add(x, scale)  longer = Concat<axis = {axis}>({operands})
          }}>
        }}""",
        yes=True,
        nothing=ramp(0, 0),
    )
    session, expected = load(model), oracle(model)
    for n, shape in ((0, (2, 3)), (1, (2, 3)), (40, (2, 3)), (5, (4, 7)), (3, (1, 2))):
        feeds = {"n": np.array(n), "x": ramp(*shape)}
        assert_same(session.run(None, feeds), expected.run(None, feeds))


def test_a_branch_gives_a_placeholder_or_a_row(load):
    model = parse(
        """(float[T, 3] x, float[1, 3] first) => (float[] y) {
          n = Shape<end = 1>(x)
          y = Loop(n, yes, first) <body = g (int64 i, bool c, float[] rows) => (bool d, float[] longer) {
            d = Identity(c)  at = Unsqueeze(i, front)  row = Gather(x, at)  top = ReduceMax<keepdims = 0>(row)
            keep = Greater(top, five)
            part = If(keep) <then_branch = t () => (float[] p) { p = Identity(row) },
                             else_branch = e () => (float[] q) { q = Reshape<allowzero = 1>(none, zeros) }>
            longer = Concat<axis = 0>(rows, part)
          }>
        }""",
        yes=True,
        front=[0],
        five=np.float32(5),
        none=ramp(0),
        zeros=[0, 0],
    )
    x = ramp(4, 3)[[2, 0, 3, 0]]
    assert_same(load(model).run(None, {"x": x, "first": ramp(1, 3)}), [ramp(4, 3)[[0, 2, 3]]])


def test_a_sequence_that_a_loop_fills_may_start_with_a_placeholder(device):
    model = parse(
        """(int64 n, float[1, 3] x) => (float[] y) {
          start = SequenceConstruct(nothing)
          all = Loop(n, , start) <body = g (i, c, s) => (c, t) { t = SequenceInsert(s, x) }>
          y = ConcatFromSequence<axis = 0>(all)
        }""",
        nothing=ramp(0, 0),
    )
    session = cudaep.InferenceSession(model, device)
    assert_same(session.run(None, {"n": 2, "x": ramp(1, 3)}), [np.tile(ramp(1, 3), (2, 1))])


def test_rows_are_added_to_a_placeholder_in_place():
    model = parse(
        """(int64 n, float[1, 3] x) => (float[] y) {
          y = Loop(n, , nothing) <body = g (i, c, rows) => (c, longer) { longer = Concat<axis = 0>(rows, x) }>
        }""",
        nothing=ramp(0, 0),
    )
    session = cudaep.InferenceSession(model, "cpu", "compiled")
    assert_same(session.run(None, {"n": 3, "x": ramp(1, 3)}), [np.tile(ramp(1, 3), (3, 1))])
    assert "growing buffer, updated in place" in session.explain()
