"""Assignments at repeated indices. The last wins in NumPy and in cudaep, but ONNX leaves that open."""

from __future__ import annotations

from cudaep._building import Region
from cudaep._building.dead_code import subgraphs
from cudaep._dtypes import INT64
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.indexing import MAY_REPEAT, take
from cudaep._jit.tensors.tensor import Tensor, op
from cudaep._jit.trace import current


def resolve_duplicates(region: Region) -> None:
    """Make each ScatterND whose indices may repeat give the same in any order."""
    builder = current().builder
    for node in list(region.graph):
        if MAY_REPEAT in node.meta:
            builder.label = (node.name or "").partition(" ")[0]
            pairs = zip(node.meta[MAY_REPEAT], filter(None, node.inputs), strict=True)
            operands = (Tensor(dtype, shape, (value,)) for (dtype, shape), value in pairs)
            with builder.inside(region):
                node.replace_input_with(2, _last_of_each(*operands).value)
        region.graph.append(node)  # After the nodes that were made for it.
        for graph in subgraphs(node):
            inner = Region(region)
            inner.graph = graph
            resolve_duplicates(inner)


def _last_of_each(x: Tensor, tuples: Tensor, update: Tensor) -> Tensor:
    """The updates, where all for one element are the last of them."""
    outer, width = shapes.lengths(tuples)[:-1], tuples.shape[-1]
    assert width is not None
    count = shapes.product(outer)
    order = shapes.reshape(shapes.arange(0, count), outer)
    zeros = shapes.full(shapes.lengths(x)[:width], 0, INT64)
    latest = op("ScatterND", zeros, tuples, order, shape=zeros.shape, reduction="max")
    rows = shapes.reshape(update, [count, *shapes.lengths(update)[len(outer) :]])
    return take(rows, shapes.moved("GatherND", latest, tuples.value, shape=order.shape), 0)
