"""A copy of a graph with watches in its loops. Both tiers run it like any other graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from cudaep._devices.forking import cached_property
from cudaep._execution import Executor, Raw, Run, Work
from cudaep._graph import Fused, Graph, Node, Value, Watch
from cudaep._ops import bodies
from cudaep._watch.finite import CheckedGraph
from cudaep._watch.names import carried, resolve, values_of


class WatchedGraph:
    """A graph `with_watches`, and the two ways to run it."""

    def __init__(self, graph: Graph, every: int, names: Collection[str], only: Collection[str] | None = None) -> None:
        self._graph = with_watches(graph, every, names, only)

    def work(self, executor: Executor, run: Run, inputs: Sequence[Raw]) -> Work[list[Raw]]:
        return executor.work(run, self._graph, inputs)

    @cached_property
    def checked(self) -> CheckedGraph:
        return CheckedGraph(self._graph)


def with_watches(graph: Graph, every: int, names: Collection[str], only: Collection[str] | None = None) -> Graph:
    """A copy in which each loop shows its carried values, and those of its body's values that have these `names`.

    With `only`, no other carried values are shown, and a loop that has none of these does not pause.
    """
    appended, meant = _appended(graph), resolve(graph, names)

    def watch(loop: Node, values: dict[str, Value], ends_trip: bool) -> Watch:
        inputs = tuple(values.values())
        growing = {
            name: appended[loop.path, x] for name, x in values.items() if ends_trip and (loop.path, x) in appended
        }
        fields: Any = {"names": tuple(values), "every": every, "ends_trip": ends_trip, "appended": growing}
        return Watch("Watch", "", 0, loop.path, inputs, (), **fields)

    def rewritten(inner: Graph, loop: Node | None, is_body: bool) -> Graph:
        nodes = [
            _with_subgraphs(node, lambda g, n: rewritten(g, n if bodies.is_loop(n) else loop, bodies.is_loop(n)))
            for node in inner.nodes
        ]
        if loop is not None:
            own = {value.name: value for value in values_of(inner, with_captures=is_body)}
            # What was fused into its readers is computed only if it is asked for.
            for step in (step for node in inner.nodes if isinstance(node, Fused) for step in node.converting_nodes()):
                for value in filter(None, step.outputs):
                    if value.name in meant.values() and own.setdefault(value.name, value) is value:
                        nodes.append(step)
            state = carried(loop) if is_body else {}
            values = {name: x for name, x in state.items() if only is None or name in only}
            values |= {name: state.get(real, own[real]) for name, real in meant.items() if real in own}
            nodes += [watch(loop, values, is_body)] if values or (is_body and only is None) else []
        return replace(inner, nodes=tuple(nodes))

    return rewritten(graph, None, is_body=False)


def _appended(graph: Graph) -> dict[tuple[str, Value], bool]:
    """The values of each loop's body that change from trip to trip only by appending items, or rows along axis 0.

    With each comes whether that holds from one time through its loop to the next as well.
    """
    starts, found = _starts(graph, {}, _appends_by_position(graph)), dict[tuple[str, Value], bool]()

    def visit(inner: Graph, lasting: Collection[Value] | None) -> None:
        """Note a graph's loops. Later trips go on from the `lasting` values, which are None outside all loops."""
        for node in inner.nodes:
            kept: list[Value] | None = None if lasting is None and bodies.is_branch(node) else []
            if bodies.is_loop(node):
                model, kept = bodies.outline(node), []
                unchanged = model.passed_through
                for k, (first, last) in enumerate(zip(model.carried_inputs, model.carried_outputs, strict=True)):
                    if k not in unchanged and first in (chain := _prefixes(last, starts)):
                        lasts = lasting is None or any(x in lasting for x in node.outputs[k : k + 1])
                        found.update(((node.path, x), lasts) for x in chain)
                        kept += chain if lasts else ()
            for subgraph in node.subgraphs:
                visit(subgraph, kept)

    visit(graph, None)
    return found


def _appends_by_position(graph: Graph) -> set[Node]:
    """The `SequenceInsert` nodes whose position is plainly the end.

    That is the sequence's length, or the trip number in a loop that adds one item a trip to an empty sequence.
    """
    nodes = [node for node in graph.walk() if not node.domain]
    makers = {value: node for node in nodes for value in node.outputs}

    def made_by(value: Value | None, op_type: str) -> Node | None:
        while (node := makers.get(value)) is not None and node.op_type == "Identity":
            value = node.inputs[0]
        return node if value and node and node.op_type == op_type else None

    found = set()
    for node in nodes:
        if node.op_type == "SequenceInsert" and (length := made_by([*node.inputs, None][2], "SequenceLength")):
            found |= {node} if length.inputs[0] is node.inputs[0] else set()
        elif node.op_type == "Loop":
            model = bodies.outline(node)
            for given, first, last in zip(node.inputs[2:], model.carried_inputs, model.carried_outputs, strict=True):
                insert = made_by(last, "SequenceInsert")
                if insert and made_by(given, "SequenceEmpty") and insert.inputs[::2] == (first, model.body.inputs[0]):
                    found.add(insert)
    return found


def _starts(graph: Graph, found: dict[Value, Value], at_end: Collection[Node]) -> dict[Value, Value]:
    """For the values at every depth that certainly start with all of an earlier value, that value."""
    for node in (node for node in graph.nodes if not node.domain):
        for inner in node.subgraphs:
            _starts(inner, found, at_end)
        starts: Sequence[Value | None] = ()
        is_append = node.op_type == "SequenceInsert" and (node in at_end or not any(node.inputs[2:]))
        if is_append or node.op_type == "Identity" or (node.op_type == "Concat" and node.attributes.get("axis") == 0):
            starts = node.inputs[:1]
        elif bodies.is_branch(node):
            arms = ([_prefixes(x, found) for x in arm.outputs] for arm in node.subgraphs)
            starts = [next((x for x in a if x in b), None) for a, b in zip(*arms, strict=True)]
        elif node.op_type == "Loop":
            model = bodies.outline(node)
            carried = zip(node.inputs[2:], model.carried_inputs, model.carried_outputs, strict=True)
            starts = [given if first in _prefixes(last, found) else None for given, first, last in carried]
        found.update((x, start) for x, start in zip(node.outputs, starts, strict=False) if x and start)
    return found


def _prefixes(value: Value, starts: Mapping[Value, Value]) -> list[Value]:
    """A value and those that it starts with, longest first."""
    chain = [value]
    while chain[-1] in starts:
        chain.append(starts[chain[-1]])
    return chain


def _with_subgraphs(node: Node, change: Callable[[Graph, Node], Graph]) -> Node:
    changed = {name: change(value, node) for name, value in node.attributes.items() if isinstance(value, Graph)}
    return replace(node, attributes={**node.attributes, **changed}) if changed else node
