"""Tracing makes a number of Python calls that is proportional to the model."""

import cProfile
import pstats

import pytest

from cudaep._compiler.trace.graphs import GraphTracer
from cudaep._compiler.trace.ir import Op
from cudaep._compiler.trace.tracer import Tracer
from cudaep._dtypes import FLOAT32, INT64
from cudaep._graph import load
from cudaep._primitives.backend import using
from tests.session.support import parse


def _each(text, count, separator="  "):
    return separator.join(text.replace("#", str(k)).replace("@", str(k + 1)) for k in range(count))


def _with_items(count, rest):
    return f"{_each('x@ = Cos(x#)', count)}  {rest.replace('ITEMS', _each('x@', count, ', '))}  y = Identity(r0)"


def _at_every_position(call):
    return lambda n: _with_items(n, "q = SequenceConstruct(ITEMS)  " + _each(f"p@ = Add(p#, p0)  r# = {call}", n))


def _carried(count):
    old, new, body = _each("a#", count, ", "), _each("b#", count, ", "), _each("b# = Sub(a#, a0)", count)
    loop = f"Loop(p0, , ITEMS) <body = g (int64 i, bool c, {old}) => (c, {new}) {{ {body} }}>"
    return _with_items(count, f"{_each('r#', count, ', ')} = {loop}")


GRAPHS = {
    "carried_values": _carried,
    "loops": lambda n: (
        _each("x@ = Loop(p0, , x#) <body = g (int64 i#, bool c#, a#) => (c#, b#) { b# = Cos(a#) }>", 3 * n)
        + f"  y = Identity(x{3 * n})"
    ),
    "sequence_at": _at_every_position("SequenceAt(q, p#)"),
    "sequence_insert": _at_every_position("SequenceInsert(q, x0, p#)"),
    "sequence_erase": _at_every_position("SequenceErase(q, p#)"),
    "split_of_concat": lambda n: _with_items(
        n, f"all = Concat<axis = 0>(ITEMS)  {_each('r#', n, ', ')} = Split<num_outputs = {n}>(all)"
    ),
    "concat_of_run_time_sizes": lambda n: _with_items(
        n, f"{_each('z# = NonZero(x#)', n)}  r0 = Concat<axis = 1>({_each('z#', n, ', ')})"
    ),
    "crops": lambda n: (
        "at = NonZero(x0)  t0 = Transpose(at)  " + _each("t@ = Slice(t#, one, last)", n) + f" y = Neg(t{n})"
    ),
}


def _calls(text):
    graph = load(parse(f"(float[64] x0, int64 p0) => (y) {{ {text} }}", one=[1], last=[-1])).graph
    tracer, profile = Tracer(lambda _: True, 2**40), cProfile.Profile()
    inputs = [tracer.builder.append(Op("input", (), k, *x)) for k, x in enumerate([(FLOAT32, (64,)), (INT64, ())])]
    with using(tracer):
        assert profile.runcall(GraphTracer(tracer).graph, graph, inputs)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("kind", GRAPHS)
def test_four_times_the_model_takes_four_times_the_calls(kind):
    assert _calls(GRAPHS[kind](200)) < 4.4 * _calls(GRAPHS[kind](50))
