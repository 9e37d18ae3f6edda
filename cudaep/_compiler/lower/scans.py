"""Lowering of prefix scans. A GPU finds the serial stage as a `parts.Recurrence`, and shares it among threads."""

from __future__ import annotations

from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.places import Place, domain, row_major, stage_axes
from cudaep._compiler.lower.values import Values
from cudaep._compiler.trace.ir import Op
from cudaep._primitives import Shape, dims


def cumulative(values: Values, op: Op) -> Place:
    """Emit a running total, and give the place of its result."""
    (source,), (how, axis) = op.args, op.detail
    place = values.allocate(op.dtype, op.shape, row_major(op.rank))

    def along(length: dims.Dim) -> Shape:
        return (*op.shape[:axis], length, *op.shape[axis + 1 :])

    extents, index = domain(along(dims.minimum(op.shape[axis], 1)))
    values.emit(s.Stage(extents, [s.Store(place.at(index), values.read(source, index))]))
    rest = along(dims.maximum(op.shape[axis] - 1, 0))
    extents, index = domain(rest)
    following = [i + 1 if k == axis else i for k, i in enumerate(index)]
    value = e.apply(how, op.dtype, e.load(place.at(index)), values.read(source, following))
    values.emit(s.Stage(extents, [s.Store(place.at(following), value)], serial=stage_axes(rest, [axis])))
    return place
