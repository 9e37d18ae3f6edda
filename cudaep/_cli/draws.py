"""Which of a model's outputs depend on random draws."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cudaep._graph import Graph, Node, Value
from cudaep._ops import bodies
from cudaep._primitives.randomness import is_random


def random_outputs(graph: Graph, feeds: Mapping[str, Any]) -> dict[str, set[Node]]:
    """For each output that may depend on draws, the nodes that draw them. Loading has inlined the functions."""
    flow = _Dataflow(graph.all_constants() | {x: feeds[x.name] for x in graph.inputs if x.name in feeds})
    while flow.has_grown:  # A trip reads what the trip before it has drawn.
        flow.has_grown = False
        flow.visit(graph)
    return {x.name: nodes for x in graph.outputs if (nodes := flow.reaching([x]))}


class _Dataflow:
    """The random nodes that reach each value, through its operands or through the conditions that it lies under."""

    def __init__(self, known: Mapping[Any, Any]) -> None:
        self._known, self._sources = known, dict[Value | None, set[Node]]()
        self.has_grown = True

    def reaching(self, values: Iterable[Value | None]) -> set[Node]:
        return {node for value in values for node in self._sources.get(value, ())}

    def _add(self, values: Iterable[Value | None], nodes: set[Node]) -> None:
        for value in values:
            if value is not None and not nodes <= (sources := self._sources.setdefault(value, set())):
                sources |= nodes
                self.has_grown = True

    def _pass_on(self, sources: Sequence[Value | None], targets: Sequence[Value | None]) -> None:
        for source, target in zip(sources, targets, strict=False):
            self._add([target], self.reaching([source]))

    def visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            for inner in node.subgraphs:
                self.visit(inner)
            if bodies.is_branch(node):
                self._add(node.outputs, self.reaching(node.inputs))
                for branch in node.subgraphs:
                    self._pass_on(branch.outputs, node.outputs)
            elif bodies.is_loop(node):
                self._visit_loop(node)
            else:
                read = [*node.inputs, *(x for inner in node.subgraphs for x in inner.outputs)]
                self._add(node.outputs, self.reaching(read) | ({node} if self._draws(node) else set()))

    def _visit_loop(self, node: Node) -> None:
        loop = bodies.outline(node)
        body, state, results = loop.body, loop.carried_inputs, (*loop.carried_outputs, *loop.scan_outputs)
        # What may decide the number of trips.
        trips = node.inputs[len(state) :] if loop.is_scan else (*node.inputs[:2], body.outputs[0])
        self._pass_on(node.inputs, body.inputs)
        self._pass_on(results, state)
        self._pass_on(state, node.outputs)
        self._pass_on(results, node.outputs)
        self._add(node.outputs, self.reaching(trips))

    def _draws(self, node: Node) -> bool:
        """Whether a node may draw. The feeds or a constant may have turned a Dropout's training off."""
        if not is_random(node):
            return False
        return node.op_type != "Dropout" or bool(np.any(self._known.get(node.inputs[2], True)))
