"""Views, and the small tensors that are kept as scalars. Shape arithmetic dissolves into the latter.

Constant indices with a regular pattern are views too: a gather or a scatter with them is a strided access.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cudaep._compiler.trace.builder import Builder
from cudaep._compiler.trace.folding import compact, is_converted, is_repetitive, strided
from cudaep._compiler.trace.ir import PACK_LIMIT, Op, View
from cudaep._dtypes import INT64, DType, HostArray
from cudaep._primitives import Dim, Shape, assume, dims

Axes = Sequence[tuple[int, Dim] | None]

_Run = tuple[Dim, Dim, int]
"""Indices with equal steps: the first, how many there are, and the step."""

_MOST_STORES_SEARCHED = 48
"""What is found stays in a register until it is read."""

_LEAST_GATHERED, _MOST_RUNS = 16, 3


def view(builder: Builder, x: Op, shape: Sequence[Dim], axes: Axes, offsets: Sequence[Dim] | None = None) -> Op:
    """A strided view of `x`, composed with any view that `x` is. See `View` for `axes` and `offsets`."""
    shape = tuple(shape)
    axes = tuple(
        None if dim == 1 or axis is None or axis[1] == 0 else axis for dim, axis in zip(shape, axes, strict=True)
    )
    mapping = View((0,) * x.rank if offsets is None else tuple(offsets), axes)
    if shape == x.shape and mapping == View((0,) * x.rank, identity_axes(shape)):
        return x
    if 0 in shape:
        return empty(builder, x.dtype, shape)
    if x.kind == "view":
        inner: View = x.detail
        through = [a and inner.axes[a[0]] for a in axes]
        composed = [(b[0], b[1] * a[1]) if a and b else None for a, b in zip(axes, through, strict=True)]
        return view(builder, x.args[0], shape, composed, inner.source_index(mapping.offsets))
    if x.kind == "reshape" and (source := x.args[0]).shape == shape and mapping == _undoing(x.shape, shape):
        return source
    used = [*mapping.offsets, *(axis[1] for axis in axes if axis)]
    if (simple := _simplify(builder, x, shape, mapping, dims.is_static(used))) is not None:
        return simple
    if shape and all(dim == 1 for dim in shape):
        return pack(builder, [view(builder, x, (), (), mapping.offsets)], shape)
    return builder.add("view", [x], mapping, x.dtype, shape, used)


def _undoing(merged: Shape, shape: Shape) -> View | None:
    """The view that gives a reshaped tensor its `shape` back."""
    axes = _split_axes(merged, shape)
    return None if axes is None else View((0,) * len(merged), tuple(axes))


def _simplify(builder: Builder, x: Op, shape: Any, mapping: View, is_fixed: bool) -> Op | None:
    if not (is_fixed and dims.is_static(shape)):
        is_pick = x.kind == "concat" and isinstance(mapping.offsets[x.detail], int)
        is_pick = is_pick and all(axis[0] != x.detail for axis in mapping.axes if axis)
        return _view_of_part(builder, x, shape, mapping) if is_pick else None
    if x.kind == "constant":
        return builder.constant(strided(x.detail, shape, mapping))
    if x.kind == "pack":
        chosen = strided(np.arange(len(x.args)).reshape(x.shape), shape, mapping)
        if chosen.size <= PACK_LIMIT and (len(x.args) > 1 or chosen.size == 1 or x.dtype.kind in "ib"):
            return pack(builder, [x.args[k] for k in chosen.flat], shape)
        return view(builder, x.args[0], shape, [None] * len(shape)) if len(x.args) == 1 else None
    if (
        x.kind == "scatter"
        and not any(mapping.axes)
        and (stored := _stored_at(builder, x, mapping.offsets)) is not None
    ):
        return broadcast(builder, stored, shape)
    return _view_of_part(builder, x, shape, mapping) if x.kind == "concat" else None


def _stored_at(builder: Builder, x: Op, index: Shape) -> Op | None:
    """The scalar that a recent scatter of one element has put at `index`. Exporters unroll Cholesky into such."""
    for _ in range(_MOST_STORES_SEARCHED):
        if x.kind != "scatter" or x.detail or x.args[1].count != 1 or any(i.value is None for i in x.args[2:]):
            break
        x, update, *indices = x.args
        place = tuple(i.detail.item() for i in indices)
        if place + (0,) * (x.rank - len(place)) == index:
            return elements(builder, update)[0]
    return None


def _view_of_part(builder: Builder, x: Op, shape: Any, mapping: Any) -> Op | None:
    """The view taken from one part of a concatenation, if it stays inside that part."""
    if x not in builder.part_starts:
        lengths = [part.shape[x.detail] for part in x.args]
        builder.part_starts[x] = [0, *itertools.accumulate(map(int, lengths))] if dims.is_static(lengths) else []
    reaches = [
        axis[1] * (dim - 1) for dim, axis in zip(shape, mapping.axes, strict=True) if axis and axis[0] == x.detail
    ]
    starts, offsets = builder.part_starts[x], list(mapping.offsets)
    low, high = (offsets[x.detail] + sum(side(reach, 0) for reach in reaches) for side in (min, max))
    following = bisect.bisect_right(starts, low)
    if not (0 < following < len(starts) and high < starts[following]):
        return None
    offsets[x.detail] -= starts[following - 1]
    return view(builder, x.args[following - 1], shape, mapping.axes, offsets)


def identity_axes(shape: Shape) -> tuple[tuple[int, Dim] | None, ...]:
    return tuple(None if dim == 1 else (axis, 1) for axis, dim in enumerate(shape))


def repeated_axes(x: Op) -> set[int]:
    """The axes along which `x` is one element again and again."""
    steps = x.detail.axes if x.kind == "view" else x.detail.strides if x.kind == "constant" else [1] * x.rank
    return {axis for axis, (dim, step) in enumerate(zip(x.shape, steps, strict=True)) if dim != 1 and not step}


def broadcast(builder: Builder, x: Op, shape: Shape) -> Op:
    return view(builder, x, shape, (None,) * (len(shape) - x.rank) + identity_axes(x.shape))


def empty(builder: Builder, dtype: DType, shape: Shape) -> Op:
    """A tensor whose contents do not matter."""
    if 0 in shape and dims.is_static(shape) and math.prod(int(dim) or 1 for dim in shape) < 2**60:
        return builder.constant(np.empty(shape, dtype))
    return builder.add("empty", (), None, dtype, shape)


def pack(builder: Builder, scalars: Sequence[Op], shape: Shape) -> Op:
    """A small tensor made of scalars, in row-major order."""
    if not shape:
        return scalars[0]
    if all(x.kind == "constant" for x in scalars):
        return builder.constant(np.array([x.detail for x in scalars]).reshape(shape))
    return builder.add("pack", scalars, None, scalars[0].dtype, shape)


def elements(builder: Builder, x: Op) -> list[Op]:
    """The scalars of a tensor of constant shape, in row-major order."""
    if x.kind == "pack":
        return list(x.args)
    return [view(builder, x, (), (), index) for index in itertools.product(*map(range, x.shape))]


def grid(builder: Builder, x: Op) -> HostArray:
    """The scalars of `x`, in an array of its shape."""
    result = np.empty(int(x.count), object)
    result[:] = elements(builder, x)
    return result.reshape(x.shape)


def reshape(builder: Builder, x: Op, shape: Shape) -> Op:
    """The elements of `x` under another shape: a view wherever one can do."""
    if x.shape == shape:
        return x
    if 0 in shape or 0 in x.shape:
        return empty(builder, x.dtype, shape)
    if (axes := _split_axes(x.shape, shape)) is not None:
        return view(builder, x, shape, axes)
    if x.kind == "reshape":
        return reshape(builder, x.args[0], shape)
    if dims.is_static(shape) and x.kind == "pack":
        return pack(builder, x.args, shape)
    if x.kind == "view" and not any(x.detail.axes):
        return view(builder, x.args[0], shape, [None] * len(shape), x.detail.offsets)
    if dims.is_static(shape) and x.kind == "constant" and not is_repetitive(x.detail):
        return builder.constant(x.detail.reshape(shape))
    return builder.add("reshape", [x], None, x.dtype, shape)


def merges_axes(old: Shape, new: Shape) -> bool:
    return _split_axes(old, new) is None


def _split_axes(old: Shape, new: Shape) -> Axes | None:
    """The axes of a view that does this reshape. There are some, whatever the strides, if it merges no axes."""
    axes: list[tuple[int, Dim] | None] = [None] * len(new)
    pending = [k for k, dim in enumerate(new) if dim != 1]
    for axis in reversed(range(len(old))):
        covered: Dim = 1
        while covered != old[axis]:
            if not pending:
                return None
            k = pending.pop()
            axes[k], covered = (axis, covered), covered * new[k]
    return None if pending else axes


def unshaped(x: Op) -> Op:
    """The tensor that `x` is a reshape of, or else itself."""
    while x.kind == "reshape" or (x.kind == "view" and _only_reshapes(x)):
        x = x.args[0]
    return x


def _only_reshapes(x: Op) -> bool:
    axes = _split_axes(x.args[0].shape, x.shape)
    return axes is not None and tuple(axes) == tuple(x.detail.axes) and all(at == 0 for at in x.detail.offsets)


def affine_steps(values: HostArray) -> tuple[int, list[int]] | None:
    """The first value and a step for each axis, if these give every value."""
    if not values.size:
        return None
    first = int(values.flat[0])
    steps = [int(np.take(values, 1, axis).flat[0]) - first if n > 1 else 0 for axis, n in enumerate(values.shape)]
    if abs(first) + sum(abs(step) * n for step, n in zip(steps, values.shape, strict=True)) >= 2**62:
        return None
    grids: Sequence[HostArray] = np.indices(values.shape, sparse=True)
    expected = first + sum(step * grid for step, grid in zip(steps, grids, strict=True))
    return (first, steps) if np.array_equal(np.broadcast_to(expected, values.shape), values) else None


def as_lattice(indices: Sequence[HostArray]) -> list[HostArray] | None:
    """Equally shaped indices under a shape in which all are affine. Exporters flatten the grid of a slice.

    Each is broadcast along the axes on which it does not change.
    """
    columns = [index.reshape(-1) for index in indices]
    shape: tuple[int, ...] = ()
    while (count := len(columns[0])) > 1:
        jumps = np.logical_or.reduce([np.diff(x) != x[1] - x[0] for x in columns])
        run = int(jumps.argmax()) + 1 if jumps.any() else count
        if count % run:
            return None
        shape, columns = (run, *shape), [x[::run] for x in columns]
    if not shape:
        return None
    lattice = []
    for index in (x.reshape(shape) for x in indices):
        if (affine := affine_steps(index)) is None:
            return None
        once = index[tuple(slice(None if step else 1) for step in affine[1])]
        lattice.append(np.broadcast_to(once.copy(), shape))
    return lattice


class Side(NamedTuple):
    """The positions of a box along one axis, and the axis of the indices that runs through them if they are several."""

    start: Dim
    end: Dim
    axis: int | None


def _affine(x: Op) -> tuple[Dim, Sequence[Dim]] | None:
    """The first of some indices and a step for each axis, if these give them all."""
    if x.value is not None:
        return affine_steps(x.value)
    if x.kind == "iota":
        return 0, [1]
    if not x.shape or (x.kind == "pack" and len(x.args) == 1):
        # Lowering asks too, and by then it is too late for a scalar to get a symbol.
        scalar = x.args[0] if x.shape else x
        return (scalar.as_dim(), [0] * x.rank) if scalar.kind == "dim" or scalar.symbol is not None else None
    if x.kind != "view" or (inner := _affine(x.base)) is None:
        return None
    start, steps = inner
    start += dims.total(at * step for at, step in zip(x.detail.offsets, steps, strict=True))
    return start, [steps[axis[0]] * axis[1] if axis else 0 for axis in x.detail.axes]


def lies_outside(x: Op, box: Sequence[Side]) -> bool:
    """Whether a view is sure to have no element in a box of its source."""
    for k, (offset, side) in enumerate(zip(x.detail.offsets, box, strict=False)):
        moving = [(axis[1], dim) for axis, dim in zip(x.detail.axes, x.shape, strict=True) if axis and axis[0] == k]
        if all(isinstance(step, int) and step > 0 for step, _ in moving):
            last = offset + dims.total(step * (dim - 1) for step, dim in moving)
            if (last < side.start) is True or (offset >= side.end) is True:
                return True
    return False


def scattered_box(scatter: Op) -> list[Side] | None:
    """The box that a scatter replaces, along the axes that it indexes. None if its indices are anything else."""
    indices, sides = scatter.args[2:], []
    if scatter.detail is not None:
        return None
    for index in indices:
        if (affine := _affine(index)) is None:
            return None
        start, steps = affine
        axis = steps.index(1) if 1 in steps else None
        if any(step != 0 for k, step in enumerate(steps) if k != axis):
            return None
        sides.append(Side(start, start + (1 if axis is None else index.shape[axis]), axis))
    running = sorted(side.axis for side in sides if side.axis is not None)
    return sides if running == [axis for axis, dim in enumerate(indices[0].shape) if dim != 1] else None


def gather_runs(builder: Builder, x: Op, index: Op, axis: int, shape: Shape) -> Op | None:
    """A gather as a concatenation of views, if its indices are a few runs of equal steps, as those of a roll are."""
    if x.value is not None or is_converted(x) or index.rank != 1 or index.count < _LEAST_GATHERED:
        return None
    runs = _rolled_runs(index, x.shape[axis]) if index.value is None else _constant_runs(index.value)
    if runs is None:
        return None
    parts = []
    for start, length, step in (run for run in runs if run[1] != 0):
        axes = [(k, step if k == axis else 1) for k in range(x.rank)]
        offsets = [start if k == axis else 0 for k in range(x.rank)]
        parts.append(view(builder, x, (*shape[:axis], length, *shape[axis + 1 :]), axes, offsets))
    return parts[0] if len(parts) == 1 else builder.add("concat", parts, axis, x.dtype, shape)


def _constant_runs(values: HostArray) -> list[_Run] | None:
    runs: list[_Run] = []
    while len(values) and len(runs) < _MOST_RUNS:
        steps = np.diff(values)
        length = 1 + int(np.argmin(np.append(steps == steps[:1], False)))
        # A jump is no step: the element before it is a run by itself.
        length = 1 if length == 2 and abs(steps[0]) > 1 else length
        runs.append((int(values[0]), length, int(steps[0]) if length > 1 else 0))
        values = values[length:]
    return None if len(values) else runs


def _rolled_runs(index: Op, length: Dim) -> list[_Run] | None:
    """The two runs of `(iota + shift) % length`."""
    if is_map(index, "where") and uniform(index.args[0]) == 0:
        index = index.args[2]
    if not is_map(index, "remainder") or (index.dtype, index.shape) != (INT64, (length,)):
        return None
    moved, divisor = index.args
    if not (is_map(moved, "add") or is_map(moved, "subtract")) or uniform(divisor) != length:
        return None
    positions, by = moved.args[::-1] if moved.detail == "add" and _is_iota(moved.args[1]) else moved.args
    if not _is_iota(positions) or (shift := uniform(by)) is None:
        return None
    if not assume(dims.all_of(shift > -(2**62), shift < 2**62)):
        return None  # The sum could wrap.
    start = (shift if moved.detail == "add" else -shift) % length
    return [(start, length - start, 1), (0, start, 1)]


def is_map(op: Op, primitive: str) -> bool:
    return op.kind == "map" and op.detail == primitive


def _is_iota(op: Op) -> bool:
    return op.kind == "iota" or (op.value is not None and affine_steps(op.value) == (0, [1]))


def uniform(op: Op) -> Dim | None:
    """The value of all of a tensor's integers or booleans, if it repeats a scalar. It may not be empty."""
    if op.value is not None:
        return int(op.value.flat[0]) if (compact(op.value) == op.value.flat[0]).all() else None
    return op.base.as_dim() if op.kind == "view" and not op.base.shape else None
