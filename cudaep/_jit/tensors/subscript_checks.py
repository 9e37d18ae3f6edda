"""The checks of subscripts whose results nothing uses. Any other is checked by the node that reads or writes."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from cudaep._building import Region
from cudaep._building.dead_code import live_parts
from cudaep._jit.tensors.checks import require_all
from cudaep._jit.tensors.shapes import Length
from cudaep._jit.tensors.tensor import Tensor, tensor
from cudaep._jit.trace import Subscript, current


def note(index: Length, size: Length, result: Iterable[Tensor]) -> None:
    """Note an index into a list or an array's axis of some size, and the tensors whose nodes check it."""
    trace, x = current(), tensor(index)
    if not (isinstance(size, int) and x.constant is not None):
        key = trace.builder.region, x.value, size if isinstance(size, int) else size.value
        subscript = trace.subscripts.setdefault(key, Subscript(trace.builder.region, trace.place, x, size, []))
        subscript.results.extend(part for each in result for part in each.parts)


def check_unused(outputs: Iterable[ir.Value]) -> None:
    """Add a check for each subscript that would otherwise be dead code in a model with some outputs."""
    trace = current()
    graph, place = trace.builder.main.graph, trace.place
    live, graphs = live_parts(graph, [*outputs, *trace.builder.kept]), {graph, *graph.subgraphs()}
    for region, own_place, index, size, results in list(trace.subscripts.values()):
        if region.graph in graphs and live.isdisjoint(results):
            # A region of its own, since those around it now have nodes that come after it.
            end = Region()
            end.graph = region.graph
            trace.move_to(own_place)
            with trace.builder.inside(end):
                require_all((index < size) & (index >= -tensor(size)), "IndexError: the index is out of range")
    trace.move_to(place)
