"""A copy of a graph with a check of each sink.

A plain check fails at any NaN or infinity. It reads little but its sink, so the compiler treats the rest as in an
ordinary run. An explained check instead shows the host all the values that its sink was computed from, and the host
decides. So that this is rare, each of those values has a flag. It is false if the value holds nothing worse than the
infinities that were given and the NaN that a loop's state has started with. An excused check lets those pass unseen.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cudaep._dtypes import FLOATS
from cudaep._graph import Graph, Node, Value, Watch
from cudaep._ops import bodies
from cudaep._watch.finite import operators
from cudaep._watch.finite.dataflow import Dataflow, Sink, elementwise_operands, may_make_infinity
from cudaep._watch.names import values_of


class Report(NamedTuple):
    """The `values` that a watch shows: for a `sink`, or else of a branch that may be on the way to one.

    For a sink, the last of them are its flag and the trip numbers of its loops.
    """

    values: tuple[Value, ...]
    sink: Sink | None = None


class Instrumented:
    """A `graph` with checks, which are plain unless their sinks are `explained` or `excused`.

    It has one more input for each of the `shown_trips`: the trip in which that sink is shown even without its flag.
    `is_one_trip` says that the outermost loop around an explained sink is to make only one.
    """

    def __init__(
        self,
        flow: Dataflow,
        explained: Collection[Sink] = (),
        excused: Collection[Sink] = (),
        is_one_trip: bool = False,
    ) -> None:
        self.checks: dict[str, tuple[Sink, str]] = {}
        """The sink of each check that can fail, and what it fails at."""
        self.reports: dict[str, Report] = {}
        """Like the checks, they are by the paths of their nodes."""
        self.shown_trips = {x: Value(f"check_finite trip {k}") for x, k in flow.numbers.items() if x in explained}
        # The code cache tells one copy of a model from another by the paths of their nodes.
        numbers = (sorted(flow.numbers[x] for x in some) for some in (explained, excused))
        self._prefix = f"check_finite{(*numbers, is_one_trip)}"
        self._flow, self._excused, self._count = flow, excused, 0
        self._upstream = flow.upstream((sink.value for sink in explained), into_branches=True)
        self._repeated = flow.upstream((x.value for x in explained if len(x.loops) > is_one_trip), into_branches=True)
        self._counted = {loop for sink in explained for loop in sink.loops}
        self._flags: dict[Value, Value | None] = {}
        """None stands for false. A value that is left out is shown only once, and so is always flagged."""
        self._trips: dict[Node, Value] = {}
        nodes = self._nodes(flow.graph)
        self.graph = replace(flow.graph, inputs=(*flow.graph.inputs, *self.shown_trips.values()), nodes=tuple(nodes))

    def _path(self) -> str:
        self._count += 1
        return f"{self._prefix}#{self._count}"

    def _add(
        self, nodes: list[Node], function: Callable[..., Any], inputs: Iterable[Value | None], **attributes: Any
    ) -> Value:
        return operators.add(nodes, self._path(), function, inputs, **attributes)

    def _nodes(self, graph: Graph) -> list[Node]:
        nodes: list[Node] = []
        for value in (x for x in (*graph.constants, *graph.inputs) if x in self._repeated):
            self._flags[value] = self._flag_of_given(nodes, value)
        # A trip that fails its check is no step.
        last = [node for node in graph.nodes[-1:] if isinstance(node, Watch)]
        for node in graph.nodes[: len(graph.nodes) - len(last)]:
            nodes.append(self._with_subgraphs(node, nodes) if node.subgraphs else node)
            for value in (x for x in node.outputs if x and x in self._repeated and not bodies.is_branch(node)):
                self._flags[value] = self._flag_of_result(nodes, node, value)
            for sink in self._flow.sinks.get(node, ()):
                self._check(nodes, sink)
        for sink in self._flow.sinks.get(graph, ()):
            self._check(nodes, sink)
        return nodes + last

    def _flag(self, nodes: list[Node], value: Value) -> Value:
        if value not in self._flags:
            return self._add(nodes, operators.always, ())
        return self._flags[value] or self._add(nodes, operators.never, ())

    def _flag_of_given(self, nodes: list[Node], value: Value) -> Value | None:
        """The flag of a constant, or of an input or an output of a loop or a graph."""
        if handover := self._flow.handovers.get(value):
            flag = self._flags[handover.source]
            return self._add(nodes, operators.carried_flag, (value, flag)) if value in self._flow.changing else flag
        if (x := self._flow.constants.get(value)) is not None and not (x.dtype in FLOATS and np.isnan(x).any()):
            return None
        return self._add(nodes, operators.has_nan, [value])

    def _flag_of_result(self, nodes: list[Node], node: Node, value: Value) -> Value | None:
        if bodies.is_loop(node):
            return self._flag_of_given(nodes, value)
        operands = elementwise_operands(node)
        reads = node.reads if operands is None else node.inputs if node.op_type == "Where" else operands
        kind = "any" if operands is None else "where" if node.op_type == "Where" else "elementwise"
        inputs = (value, *reads, *(x and self._flags[x] for x in reads))
        return self._add(nodes, operators.flag, inputs, kind=kind, may_make_infinity=may_make_infinity(node))

    def _with_subgraphs(self, node: Node, before: list[Node]) -> Node:
        is_counted_scan = node in self._counted and node.op_type == "Scan"
        if node in self._counted:
            self._trips[node] = Value(self._path()) if is_counted_scan else node.attributes["body"].inputs[0]
        flagged = [x for x in node.outputs if x and x in self._upstream] if bodies.is_branch(node) else []
        attributes = dict(node.attributes)
        for name, graph in node.attributes.items():
            if isinstance(graph, Graph):
                nodes, inputs, outputs = self._nodes(graph), graph.inputs, graph.outputs
                if is_counted_scan:  # Its body is not told the trip number, so that becomes its first state.
                    outputs = self._add(counting := list[Node](), operators.successor, [self._trips[node]]), *outputs
                    inputs, nodes = (self._trips[node], *inputs), counting + nodes
                if flagged:
                    outputs += self._end_branch(nodes, graph, [outputs[node.outputs.index(x)] for x in flagged])
                attributes[name] = replace(graph, inputs=inputs, outputs=outputs, nodes=tuple(nodes)).with_captures()
        flags = {x: Value(self._path()) for x in flagged}
        self._flags |= flags
        node = replace(node, attributes=attributes, outputs=(*node.outputs, *flags.values()))
        if is_counted_scan:
            zero = self._add(before, operators.zero, ())
            return replace(node, inputs=(zero, *node.inputs), outputs=(None, *node.outputs))
        return node

    def _end_branch(self, nodes: list[Node], arm: Graph, results: Sequence[Value]) -> tuple[Value, ...]:
        """The flags of some results. If those may matter later, the branch shows its values now, while they exist."""
        flags = tuple(self._flag(nodes, x) for x in results)
        shown = self._flow.upstream(results, into_branches=False).intersection(values_of(arm, with_captures=False))
        self._report(nodes, self._add(nodes, operators.any_tainted, (*results, *flags)), shown)
        return flags

    def _check(self, nodes: list[Node], sink: Sink) -> None:
        if sink in self.shown_trips:
            self._explain(nodes, sink)
        elif sink in self._excused:
            self._require_none(nodes, sink, operators.NAN, sink.value, sink.before)
        else:
            for value in sink.updates or [sink.value]:
                for flaw in operators.FLAWS[: 1 if sink.takes_infinity else None]:
                    self._require_none(nodes, sink, flaw, value)

    def _require_none(
        self, nodes: list[Node], sink: Sink, flaw: str, value: Value, before: Value | None = None
    ) -> None:
        check = self._add(nodes, operators.require_none, (value, before, sink.result), flaw=flaw)
        self.checks[check.name] = sink, flaw

    def _explain(self, nodes: list[Node], sink: Sink) -> None:
        flag = self._flag(nodes, sink.value)
        trips = [self._trips[loop] for loop in sink.loops]
        inputs = flag, self.shown_trips[sink], trips[-1] if trips else None, sink.before, sink.result, sink.value
        is_due = self._add(nodes, operators.is_suspect, (*inputs, *sink.updates), takes_infinity=sink.takes_infinity)
        shown = self._flow.upstream(filter(None, (sink.value, sink.before)), into_branches=False)
        self._report(nodes, is_due, shown, (flag, *trips), sink)

    def _report(
        self, nodes: list[Node], is_due: Value, shown: set[Value], more: Sequence[Value] = (), sink: Sink | None = None
    ) -> None:
        values = (*(x for x in self._flow.loops if x in shown and x not in self._flow.constants), *more)
        self.reports[path := self._path()] = Report(values, sink)
        names = tuple(map(str, range(len(values))))
        watch = Watch("Watch", "", 0, path, values, (), names=names, every=0, ends_trip=False)
        arms = {"then_branch": Graph((), (), (watch,)).with_captures(), "else_branch": Graph((), (), ())}
        nodes.append(Node("If", "", 1, self._path(), (is_due,), (), arms))
