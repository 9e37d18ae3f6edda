"""Sorting in C."""

from __future__ import annotations

from cudaep._compiler.emit.dialect import StageCode
from cudaep._compiler.emit.nest import braced, counting
from cudaep._compiler.emit.scalars import ExpressionWriter
from cudaep._compiler.lower.expressions import Access
from cudaep._compiler.lower.statements import Sort


def sort(sort: Sort, writer: ExpressionWriter) -> StageCode:
    """A sort of each row."""
    rows, length, count = map(writer.dim, (sort.rows, sort.length, sort.count))
    positions, keys = (writer.element(Access(x, 0)) for x in (sort.buffer, sort.source))
    call = f"sort_{sort.source.dtype}(&{positions} + row * {count}, &{keys} + row * {length}, {length}, {count});"
    return StageCode(braced(counting("row", rows), [call]), headers=("c_sort.h",))
