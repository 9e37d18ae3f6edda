"""A copy of a graph with a check of each sink.

A plain check reads its sink alone, so the compiler treats the rest as in an ordinary run. It fails at any NaN or
infinity. An explained check instead shows the host all the values that its sink was computed from. So that it does that
rarely, a flag for each of those values says whether it may hold an infinity that some node has made.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cudaep import _primitives as p
from cudaep._dtypes import BOOL, FLOATS, INT32, INT64, ON_HOST
from cudaep._graph import Graph, Node, Value, Watch
from cudaep._ops import bodies
from cudaep._ops.registry import Instrument, Operator
from cudaep._primitives import Datum, Tensor, TensorSequence
from cudaep._watch.finite.dataflow import Dataflow, Sink, elementwise_operands
from cudaep._watch.names import values_of

NAN, INFINITY = "NaN", "an infinity"
"""The messages of a plain check."""


class Report(NamedTuple):
    """The `values` that a watch shows: for a `sink`, or else of a branch that may be on the way to one.

    A sink's end with its flag, and the trip numbers of its loops.
    """

    values: tuple[Value, ...]
    sink: Sink | None = None


class Instrumented:
    """A `graph` with checks. It has one more input for each `explained` sink: a trip in which to show any infinity."""

    def __init__(self, flow: Dataflow, explained: Sequence[Sink]) -> None:
        self.checks: dict[str, Sink] = {}
        self.reports: dict[str, Report] = {}
        """Both are by the paths of their nodes."""
        self._flow, self._count = flow, 0
        self._shown_trips = {sink: Value(f"check_finite trip {k}") for k, sink in enumerate(explained)}
        self._upstream = flow.upstream((sink.value for sink in explained), into_branches=True)
        self._counted = {loop for sink in explained for loop in sink.loops}
        self._flags: dict[Value, Value] = {}
        self._trips: dict[Node, Value] = {}
        nodes = self._nodes(flow.graph)
        self.graph = replace(flow.graph, inputs=(*flow.graph.inputs, *self._shown_trips.values()), nodes=tuple(nodes))

    def _path(self) -> str:
        self._count += 1
        return f"check_finite#{self._count}"

    def _add(
        self, nodes: list[Node], function: Callable[..., Any], inputs: Iterable[Value | None], **attributes: Any
    ) -> Value:
        """Append a node that computes one value by primitives."""
        result, operator = Value(path := self._path()), _operator(function)
        nodes.append(Instrument("check_finite", "", 0, path, tuple(inputs), (result,), attributes, operator=operator))
        return result

    def _nodes(self, graph: Graph) -> list[Node]:
        nodes: list[Node] = []
        for value in graph.inputs:
            self._inherit_flag(value)
        # A trip that fails its check is no step.
        last = [node for node in graph.nodes[-1:] if isinstance(node, Watch)]
        for node in graph.nodes[: len(graph.nodes) - len(last)]:
            nodes.append(self._with_subgraphs(node, nodes) if node.subgraphs else node)
            for value in self._upstream.intersection(node.outputs) if not bodies.is_branch(node) else ():
                self._add_flag(nodes, node, value)
            for sink in self._flow.sinks.get(node, ()):
                self._check(nodes, sink)
        for sink in self._flow.sinks.get(graph, ()):
            self._check(nodes, sink)
        return nodes + last

    def _inherit_flag(self, value: Value) -> None:
        if (handover := self._flow.handovers.get(value)) and handover.source in self._flags:
            self._flags[value] = self._flags[handover.source]

    def _add_flag(self, nodes: list[Node], node: Node, value: Value) -> None:
        if bodies.is_loop(node):
            return self._inherit_flag(value)
        operands = elementwise_operands(node)
        reads = node.reads if operands is None else operands
        inputs = (value, *reads, *map(self._flags.get, reads))
        self._flags[value] = self._add(nodes, _flag, inputs, op_type=node.op_type, is_elementwise=operands is not None)
        return None

    def _with_subgraphs(self, node: Node, before: list[Node]) -> Node:
        is_counted_scan = node in self._counted and node.op_type == "Scan"
        if node in self._counted:
            self._trips[node] = Value(self._path()) if is_counted_scan else node.attributes["body"].inputs[0]
        flagged = [x for x in node.outputs if x in self._upstream] if bodies.is_branch(node) else []
        attributes = dict(node.attributes)
        for name, graph in node.attributes.items():
            if isinstance(graph, Graph):
                nodes, inputs, outputs = self._nodes(graph), graph.inputs, graph.outputs
                if is_counted_scan:  # Its body is not told the trip number, so that becomes its first state.
                    outputs = self._add(counting := list[Node](), _successor, [self._trips[node]]), *outputs
                    inputs, nodes = (self._trips[node], *inputs), counting + nodes
                if flagged:
                    outputs += self._end_branch(nodes, graph, [outputs[node.outputs.index(x)] for x in flagged])
                attributes[name] = _closed(replace(graph, inputs=inputs, outputs=outputs, nodes=tuple(nodes)))
        flags = {x: Value(self._path()) for x in flagged if x is not None}
        self._flags |= flags
        node = replace(node, attributes=attributes, outputs=(*node.outputs, *flags.values()))
        if is_counted_scan:
            return replace(node, inputs=(self._add(before, _zero, ()), *node.inputs), outputs=(None, *node.outputs))
        return node

    def _end_branch(self, nodes: list[Node], arm: Graph, results: Sequence[Value]) -> tuple[Value, ...]:
        """The flags of some results. If those may matter later, the branch shows its values now, while they exist."""
        flags = tuple(self._flags.get(x) or self._add(nodes, _never, ()) for x in results)
        shown = self._flow.upstream(results, into_branches=False).intersection(values_of(arm, with_captures=False))
        self._report(nodes, self._add(nodes, _any_tainted, (*results, *flags)), shown)
        return flags

    def _check(self, nodes: list[Node], sink: Sink) -> None:
        operands = sink.value, sink.before, sink.result
        if sink not in self._shown_trips:
            self.checks[self._add(nodes, _require_finite, operands, sink=sink).name] = sink
            return
        flag = self._flags.get(sink.value) or self._add(nodes, _never, ())
        trips = [self._trips[loop] for loop in sink.loops]
        is_due = self._add(nodes, _is_suspect, (*operands, flag, self._shown_trips[sink], *trips[-1:]), sink=sink)
        shown = self._flow.upstream(filter(None, (sink.value, sink.before)), into_branches=False)
        self._report(nodes, is_due, shown, (flag, *trips), sink)

    def _report(
        self, nodes: list[Node], is_due: Value, shown: set[Value], more: Sequence[Value] = (), sink: Sink | None = None
    ) -> None:
        values = (*(x for x in self._flow.loops if x in shown and x not in self._flow.constants), *more)
        self.reports[path := self._path()] = Report(values, sink)
        names = tuple(map(str, range(len(values))))
        watch = Watch("Watch", "", 0, path, values, (), names=names, every=0, ends_trip=False)
        arms = {"then_branch": _closed(Graph((), (), (watch,))), "else_branch": Graph((), (), ())}
        nodes.append(Node("If", "", 1, self._path(), (is_due,), (), arms))


def _closed(graph: Graph) -> Graph:
    """A subgraph that captures all that it reads and does not define."""
    own = set(values_of(graph, with_captures=False))
    used = dict.fromkeys((*(value for node in graph.nodes for value in node.reads), *graph.outputs))
    return replace(graph, captures=tuple(value for value in used if value not in own))


@functools.cache
def _operator(function: Callable[..., Any]) -> Operator:
    return Operator(function, tensors_only=False, host_types=ON_HOST)


def _zero(node: Node) -> Tensor:
    return p.scalar(0, INT64)


def _successor(node: Node, trip: Tensor) -> Tensor:
    return trip + 1


def _never(node: Node | None = None) -> Tensor:
    return p.constant(False)


def _is_float(datum: Datum) -> bool:
    return isinstance(datum, Tensor) and datum.dtype in FLOATS


def _is_infinite(x: Tensor) -> Tensor:
    return p.equal(p.apply("absolute", x), np.inf)


def _any(x: Tensor) -> Tensor:
    return p.reduce("maximum", p.cast(x, INT32)) > 0


def _either(conditions: Iterable[Tensor | None]) -> Tensor:
    return functools.reduce(Tensor.__or__, (x for x in conditions if x is not None), _never())


def _flaws(sink: Sink, x: Any, before: Any, result: Datum) -> dict[str, Tensor]:
    """The elements of a sink that are NaN, and those that are infinite, as far as it minds them."""
    if not _is_float(x) or _is_float(result):
        return {}
    nans = p.is_nan(x)
    if _is_float(before) and before.shape == x.shape:
        nans &= ~p.is_nan(before)
    is_lost = result is None or result.dtype != BOOL
    return {NAN: nans, INFINITY: _is_infinite(x)} if is_lost and not sink.takes_infinity else {NAN: nans}


def _require_finite(node: Node, x: Datum, before: Datum, result: Datum) -> Tensor:
    for message, found in _flaws(node.attributes["sink"], x, before, result).items():
        p.check_range(p.cast(found, INT32), 0, 0, message)
    return _never()


def _is_suspect(
    node: Node, x: Datum, before: Datum, result: Datum, flag: Tensor, shown_trip: Tensor, trip: Tensor | None = None
) -> Tensor:
    flaws = _flaws(node.attributes["sink"], x, before, result)
    is_shown = ~_never() if trip is None else p.equal(p.reshape(trip, ()), shown_trip)
    return _either(_any(found) if kind == NAN else _any(found) & (flag | is_shown) for kind, found in flaws.items())


def _any_tainted(node: Node, *data: Any) -> Tensor:
    results, flags = data[: len(data) // 2], data[len(data) // 2 :]
    return _either([*flags, *(_any(p.is_nan(x)) for x in filter(_is_float, results))])


def _flag(node: Node, result: Any, *data: Any) -> Tensor:
    """Whether a result may hold an infinity that was made from finite numbers, by its node or an earlier one."""
    operands, flags = data[: len(data) // 2], data[len(data) // 2 :]
    op_type = node.attributes["op_type"]
    if not _is_float(result) or op_type == "ConstantOfShape" or any(isinstance(x, TensorSequence) for x in operands):
        return _never()
    given = map(_is_infinite, filter(_is_float, operands))
    if op_type == "Where" and node.attributes["is_elementwise"]:
        is_tainted = p.where(operands[0], _either(flags[1:2]), _either(flags[2:]))
    else:
        is_tainted = _either(flags) | ~_either(given if node.attributes["is_elementwise"] else map(_any, given))
    return _any(_is_infinite(result) & is_tainted)
