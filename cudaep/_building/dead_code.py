"""Removing what no output needs: nodes, initializers, the outputs of an If, and the carried values of a Loop."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

FOREIGN = "foreign"
"""The key in `meta` of a node from another model. Its subgraphs stay as they are."""


def remove_dead_code(graph: ir.Graph, kept: Iterable[ir.Value]) -> None:
    """Leave what the graph's outputs and the `kept` values depend on. Kept values of other graphs are ignored."""
    _sweep(graph, live := live_parts(graph, kept))
    for name, value in list(graph.initializers.items()):
        if value not in live and not value.is_graph_input():
            del graph.initializers[name]


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [x.as_graph() for x in node.attributes.values() if x.type == ir.AttributeType.GRAPH]


def _is_control_flow(node: ir.Node) -> bool:
    return node.op_type in ("If", "Loop") and FOREIGN not in node.meta


def live_parts(graph: ir.Graph, kept: Iterable[ir.Value]) -> set[ir.Value | ir.Node]:
    """The values and the nodes that the graph's outputs and the `kept` values depend on."""
    owners = {inner: node for node in graph.all_nodes() for inner in subgraphs(node)}

    def needs(item: ir.Value | ir.Node) -> Iterator[ir.Value | ir.Node | None]:
        if isinstance(item, ir.Node):
            yield owners.get(item.graph)  # type: ignore[arg-type]
            if not _is_control_flow(item):
                yield from item.inputs
                for inner in subgraphs(item):
                    yield from (*inner.outputs, *inner)
            elif item.op_type == "If":
                yield item.inputs[0]
            else:
                yield from (*item.inputs[:2], subgraphs(item)[0].outputs[0])
        elif (node := item.producer()) is not None:
            yield node
            if _is_control_flow(node):
                position = node.outputs.index(item)
                for inner in subgraphs(node):
                    yield inner.outputs[position] if node.op_type == "If" else inner.inputs[position + 2]
        elif (node := owners.get(item.graph)) and _is_control_flow(node):  # type: ignore[arg-type]
            yield node
            if (position := (body := subgraphs(node)[0]).inputs.index(item)) >= 2:
                yield from (node.inputs[position], body.outputs[position - 1], node.outputs[position - 2])

    live: set[ir.Value | ir.Node] = set()
    waiting: list[ir.Value | ir.Node | None] = [*graph.outputs]
    waiting += [value for value in kept if value.graph is graph or value.graph in owners]
    while True:
        while waiting:
            if (item := waiting.pop()) is not None and item not in live:
                live.add(item)
                waiting += needs(item)
        # A node that is there for its checks keeps its last output, which costs nothing.
        bare = (x for x in owners.values() if x in live and _is_control_flow(x) and live.isdisjoint(x.outputs))
        if not (waiting := [node.outputs[-1] for node in bare]):
            return live


def _sweep(graph: ir.Graph, live: set[ir.Value | ir.Node]) -> None:
    graph.remove([node for node in graph if node not in live])
    for node in [node for node in graph if _is_control_flow(node)]:
        used = [k for k, value in enumerate(node.outputs) if value in live]
        is_loop = node.op_type == "Loop"
        for inner in subgraphs(node):
            inner.outputs[:] = [*inner.outputs[:is_loop], *(inner.outputs[k + is_loop] for k in used)]
            if is_loop:
                inner.inputs[:] = [*inner.inputs[:2], *(inner.inputs[k + 2] for k in used)]
            _sweep(inner, live)
        inputs = [*node.inputs[:2], *(node.inputs[k + 2] for k in used)] if is_loop else node.inputs
        smaller = ir.Node("", node.op_type, inputs, node.attributes.values(), num_outputs=len(used), name=node.name)
        graph.insert_after(node, smaller)
        for old, new in zip((node.outputs[k] for k in used), smaller.outputs, strict=True):
            new.type, new.shape = old.type, old.shape
            new.meta.update(old.meta)
            old.replace_all_uses_with(new)
        graph.remove(node)
