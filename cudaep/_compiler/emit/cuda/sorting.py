"""Sorting on CUDA."""

from __future__ import annotations

from cudaep._compiler.emit.cuda.threads import WHOLE_GRID
from cudaep._compiler.emit.dialect import StageCode, ThreadMapping
from cudaep._compiler.emit.nest import braced, counting
from cudaep._compiler.emit.scalars import ExpressionWriter
from cudaep._compiler.lower.expressions import Access
from cudaep._compiler.lower.statements import Sort


def sort(sort: Sort, writer: ExpressionWriter, strategy: str) -> StageCode:
    """A heap sort of each row."""
    rows, length, count = map(writer.dim, (sort.rows, sort.length, sort.count))
    positions, keys = (writer.element(Access(x, 0)) for x in (sort.buffer, sort.source))
    call = f"sort_{sort.source.dtype}(&{positions} + row * {count}, &{keys} + row * {length}, {length}, {count});"
    loop = braced(counting("row", rows, WHOLE_GRID.thread, WHOLE_GRID.threads), [call])
    return StageCode(loop, mapping=ThreadMapping(sort.rows, strategy == "block"), headers=("heap_sort.h",))
