"""Giving every node and every value of a model a name of its own."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import onnx_ir as ir

from cudaep._building.dead_code import subgraphs

WISH = "name"
"""The key in a value's `meta` of the name that it should have. A number is added if that is taken."""


def assign_names(graph: ir.Graph) -> None:
    """Name all but the graph's inputs and outputs. Bodies' inputs choose first, since `steps` shows them."""
    nodes = list(graph.all_nodes())
    graphs = [graph, *(inner for node in nodes for inner in subgraphs(node))]
    fixed = {*graph.inputs, *graph.outputs}
    values, node_names = _Names(*(x.name or "" for x in fixed)), _Names()
    for node in nodes:
        node.name = node_names.fresh(node.name or node.op_type, " #")
        for name, attribute in node.attributes.items():
            if attribute.type == ir.AttributeType.GRAPH:
                attribute.as_graph().name = name
    # A graph refuses to rename an initializer to a name that another still has.
    constants = {
        x: [x.initializers.pop(name) for name, y in list(x.initializers.items()) if y not in fixed] for x in graphs
    }
    for value, default in _definitions(graphs, nodes, constants):
        if value not in fixed:
            fixed.add(value)
            value.name = values.fresh(value.meta.get(WISH, default), ".") if value.name != "" else ""
    for inner, own in constants.items():
        for value in own:
            inner.register_initializer(value)


def _definitions(
    graphs: list[ir.Graph], nodes: list[ir.Node], constants: dict[ir.Graph, list[ir.Value]]
) -> Iterator[tuple[ir.Value, str]]:
    yield from ((value, "%input") for inner in graphs for value in inner.inputs)
    yield from ((value, f"%{node.op_type}") for node in nodes for value in node.outputs)
    yield from ((value, "%constant") for own in constants.values() for value in own)


class _Names:
    """The names that are taken."""

    def __init__(self, *taken: str) -> None:
        self._taken = set(taken)
        self._numbers: dict[str, Iterator[int]] = {}

    def fresh(self, wish: str, separator: str) -> str:
        name, numbers = wish, self._numbers.setdefault(wish, itertools.count(1))
        while name in self._taken:
            name = f"{wish}{separator}{next(numbers)}"
        self._taken.add(name)
        return name
