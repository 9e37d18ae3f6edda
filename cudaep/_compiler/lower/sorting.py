"""Lowering of sorts."""

from __future__ import annotations

from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.places import Place, row_major
from cudaep._compiler.lower.values import Values
from cudaep._compiler.trace.ir import Op
from cudaep._primitives import dims


def argsort(values: Values, op: Op) -> Place:
    """Emit a sort, and give the place of the positions."""
    (keys,) = op.args
    source = values.whole(keys, row_major(op.rank))
    place = values.allocate(op.dtype, op.shape, row_major(op.rank))
    values.emit(s.Sort(place.buffer, source, dims.product(op.shape[:-1]), keys.shape[-1], op.shape[-1]))
    return place
