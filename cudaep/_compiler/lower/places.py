"""Where a tensor's elements lie in a buffer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cudaep._compiler.lower.expressions import AXES, Access, Buffer, magnitude
from cudaep._compiler.trace.ir import View
from cudaep._dtypes import DType
from cudaep._primitives import Dim, Shape, dims

Order = tuple[int, ...]
"""A tensor's axes from the outermost in memory to the innermost."""


class Place(NamedTuple):
    """A tensor in a buffer: the offset of its first element and its strides, in elements."""

    buffer: Buffer
    offset: Dim
    strides: Shape

    def at(self, index: Sequence[Dim]) -> Access:
        return Access(self.buffer, sum((i * s for i, s in zip(index, self.strides, strict=True)), self.offset))

    def viewed(self, view: View) -> Place:
        strides = tuple(self.strides[axis[0]] * axis[1] if axis else 0 for axis in view.axes)
        return Place(self.buffer, self.at(view.offsets).offset, strides)

    def shifted(self, axis: int, by: Dim) -> Place:
        return self._replace(offset=self.offset + by * self.strides[axis])

    def agrees(self, other: Place, shape: Shape) -> bool:
        """Whether both put each element at the same offset, whatever their buffers."""
        pairs = zip(shape, self.strides, other.strides, strict=True)
        return self.offset == other.offset and all(dim == 1 or a == b for dim, a, b in pairs)

    def is_dense(self, shape: Shape, order: Order) -> bool:
        return self.agrees(dense(self.buffer, shape, order), shape)

    def reshaped(self, old: Shape, new: Shape) -> Place | None:
        """The same memory under another shape, if the axes that merge are contiguous."""
        runs: list[tuple[Dim, Dim]] = []
        for dim, stride in zip(reversed(old), reversed(self.strides), strict=True):
            if runs and runs[-1][0] * runs[-1][1] == stride:
                runs[-1] = runs[-1][0] * dim, runs[-1][1]
            elif dim != 1:
                runs.append((dim, stride))
        strides: list[Dim] = []
        covered: Dim = 1
        for dim in reversed(new):
            if len(runs) > 1 and covered == runs[0][0]:
                runs, covered = runs[1:], 1
            strides.insert(0, covered * runs[0][1] if runs else 0)
            covered = covered * dim
        return self._replace(strides=tuple(strides)) if len(runs) <= 1 else None


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def order_of(strides: Sequence[Dim]) -> Order:
    """The order in memory of axes with these strides."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -magnitude(strides[axis])))


def leading(axes: Sequence[int], rest: Order) -> Order:
    """The order `rest`, with `axes` moved to the outside."""
    return (*axes, *(axis for axis in rest if axis not in axes))


def dense(buffer: Buffer, shape: Shape, order: Order) -> Place:
    """The place of a tensor that fills the start of a buffer, in `order` and without gaps."""
    strides: list[Dim] = [0] * len(shape)
    covered: Dim = 1
    for axis in reversed(order):
        strides[axis], covered = covered, covered * shape[axis]
    return Place(buffer, 0, tuple(strides))


def temporary(dtype: DType, shape: Shape) -> Buffer:
    """A new buffer for a tensor. It grows if the shape is known only at run time."""
    return Buffer("temporary", dtype, int(dims.product(shape)) * dtype.itemsize if dims.is_static(shape) else None)


def domain(shape: Shape) -> tuple[Shape, Shape]:
    """A stage's extents, which leave out the axes of length 1, and the index into `shape` at one of its points."""
    axes = iter(AXES)
    return tuple(dim for dim in shape if dim != 1), tuple(0 if dim == 1 else next(axes) for dim in shape)


def stage_axes(shape: Shape, axes: Sequence[int]) -> tuple[int, ...]:
    """Some axes of `shape` as axes of its `domain`."""
    kept = [axis for axis, dim in enumerate(shape) if dim != 1]
    return tuple(k for k, axis in enumerate(kept) if axis in axes)
