"""Models that nest or expand without bound are refused, and those at the limits run."""

import numpy as np
import onnx
import pytest

import cudaep
from cudaep._errors import UnsupportedError
from cudaep._graph import builder
from tests.graph.models import FUNCTION, assert_refused, parse

IF = "b = If(k) <then_branch = t () => (p) {{ p = local.f{0}(k, n, a) }}, else_branch = e () => (a) {{}}>"
LOOP = "b = Loop(n, , a) <body = g (i, c, v) => (c, w) {{ w = local.f{0}(k, n, v) }}>"
CALL = "b = local.f{0}(k, n, a)"
TWICE = "t = local.f{0}(k, n, a)  b = local.f{0}(k, n, t)"


def chain(*bodies):
    """Each body is a function's, and calls the next. The last negates."""
    texts = [body.format(k + 1) for k, body in enumerate([*bodies, "b = Neg(a)"])]
    functions = " ".join(f"{FUNCTION} f{k} (k, n, a) => (b) {{ {text} }}" for k, text in enumerate(texts))
    return parse("y = local.f0(k, n, x)", "(bool k, int64 n, float[2] x) => (float[2] y)", functions)


@pytest.mark.parametrize("tier", ["eager", "compiled"])
@pytest.mark.parametrize("body", [IF, LOOP], ids=["If", "Loop"])
def test_a_model_at_both_limits_runs(body, tier):
    calls = builder.MAX_DEPTH - 2 * builder.MAX_BODY_DEPTH - 2
    session = cudaep.InferenceSession(chain(*[CALL] * calls, *[body] * builder.MAX_BODY_DEPTH), "cpu", tier)
    np.testing.assert_array_equal(session.run(None, {"k": True, "n": 1, "x": [1, 2]}), [[-1, -2]])


@pytest.mark.parametrize(
    ("bodies", "words"),
    [
        ([LOOP] * (builder.MAX_BODY_DEPTH + 1), "bodies nest more than 32 deep"),
        ([CALL] * (builder.MAX_DEPTH - 1), "function calls nest more than 100 deep"),
        ([CALL] * 3000, "function calls nest more than 100 deep"),
    ],
)
def test_deeper_nesting_is_refused(bodies, words):
    assert_refused(chain(*bodies), words, error=UnsupportedError)


def test_bodies_nested_in_memory_beyond_what_a_file_can_hold_are_refused():
    model = parse("", "(bool k) => (k)")
    graph = model.graph
    for _ in range(2000):
        graph = (
            graph.node.add(op_type="If", input=["k"])
            .attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH)
            .g
        )
    assert_refused(model, "nest more than", error=UnsupportedError)


def passing_a_graph_twice(levels):
    """Each function hands the next a graph that holds two copies of the one that it was given."""
    copy = "If(k) <then_branch: graph = @inner, else_branch: graph = @inner>"
    bodies = [f"b = local.f{k + 1} <inner = g () => (r) {{ r = {copy} }}> (k)" for k in range(levels)] + [f"b = {copy}"]
    functions = " ".join(f"{FUNCTION} f{k} <inner> (k) => (b) {{ {text} }}" for k, text in enumerate(bodies))
    return parse("y = local.f0 <inner = g () => (r) { r = Not(k) }> (k)", "(bool k) => (y)", functions)


@pytest.mark.parametrize("model", [chain(*[TWICE] * 60), passing_a_graph_twice(25)], ids=["calls", "graphs"])
def test_an_exponential_expansion_is_refused_before_any_node_is_built(model, monkeypatch):
    monkeypatch.delattr(builder.GraphBuilder, "_add_nodes")
    assert_refused(model, "limit of 1,000,000 nodes", error=UnsupportedError)


@pytest.mark.parametrize(("model", "nodes"), [(chain(*[TWICE] * 3), 23), (passing_a_graph_twice(2), 18)])
def test_the_count_is_exact(model, nodes, monkeypatch):
    monkeypatch.setattr(builder, "MAX_NODES", nodes)
    cudaep.InferenceSession(model)
    monkeypatch.setattr(builder, "MAX_NODES", nodes - 1)
    monkeypatch.delattr(builder.GraphBuilder, "_add_nodes")
    assert_refused(model, "limit of", error=UnsupportedError)
