"""Cutting and joining a number of tensors that is known only at run time.

The parts lie end to end in one vector, each in row-major order, and a vector has their lengths along the axis.
"""

from __future__ import annotations

from cudaep._dtypes import INT64
from cudaep._primitives import dims
from cudaep._primitives.backend import Tensor, current
from cudaep._primitives.creation import iota
from cudaep._primitives.dims import Dim, Shape
from cudaep._primitives.elementwise import apply
from cudaep._primitives.indexing import gather, scatter
from cudaep._primitives.movement import full, narrow, positions, unsqueeze
from cudaep._primitives.reduction import cumulative


def flattened(x: Tensor) -> Tensor:
    return current().reshape(x, (x.size,))


def split(x: Tensor, axis: int, lengths: Tensor) -> Tensor:
    """The elements of the parts of `x`. The `lengths` are not negative, and add up to that of `axis`."""
    outer, length, inner = _around(x.shape, axis)
    if outer == 1 or 0 in x.shape:
        return flattened(x)
    # A part that starts at `first` along the axis has its elements from `first * outer * inner` on.
    first, count = (unsqueeze(column, [1]) for column in _parts(lengths, length))
    row = (positions((length, outer), 0) - first) * outer + positions((length, outer), 1)
    rows = current().reshape(x, (outer, length, inner))
    return flattened(gather(rows, [apply("divide", row, count), first + apply("remainder", row, count)]))


def join(elements: Tensor, lengths: Tensor, shape: Shape, axis: int) -> Tensor:
    """The concatenation of the parts, which has this `shape`."""
    outer, length, inner = _around(shape, axis)
    if outer == 1 or 0 in shape:
        return current().reshape(narrow(elements, 0, 0, dims.product(shape)), shape)
    first, count = _parts(lengths, length)
    row = first * (outer - 1) + iota(length) + positions((outer, length), 0) * count
    rows = current().reshape(narrow(elements, 0, 0, dims.product(shape)), (outer * length, inner))
    return current().reshape(gather(rows, [row]), shape)


def _around(shape: Shape, axis: int) -> tuple[Dim, Dim, Dim]:
    return dims.product(shape[:axis]), shape[axis], dims.product(shape[axis + 1 :])


def _parts(lengths: Tensor, total: Dim) -> tuple[Tensor, Tensor]:
    """For each position along the axis, where its part starts and how long that is."""
    ends = cumulative("add", lengths, 0)
    # The running count of the parts that have ended is the number of the current one.
    ended = scatter(full((total + 1,), 0, INT64), [ends], full(ends.shape, 1, INT64), "add")
    part = cumulative("add", narrow(ended, 0, 0, total), 0)
    count = gather(lengths, [part])
    return gather(ends, [part]) - count, count
