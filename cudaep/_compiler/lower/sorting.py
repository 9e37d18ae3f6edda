"""Lowering of sorts."""

from __future__ import annotations

from collections import defaultdict

from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.places import Place, domain, row_major
from cudaep._compiler.lower.schedule import Schedule
from cudaep._compiler.lower.values import Values
from cudaep._compiler.trace.ir import Op
from cudaep._dtypes import INT64
from cudaep._primitives import Dim, dims


def argsort(values: Values, op: Op) -> Place:
    """Emit a sort, and give the place of the positions. Of those, only an end that is read is found."""
    (keys,), count = op.args, op.shape[-1]
    first, last = _part_read(values.schedule, op)
    length = keys.shape[-1]
    if isinstance(count, int) and count == length and length - first < last + 1:
        return _last_positions(values, keys, count - first)
    return _first_positions(values, keys, values.whole(keys, row_major(op.rank)), dims.minimum(count, last + 1))


def _first_positions(values: Values, keys: Op, source: e.Buffer, count: Dim) -> Place:
    *rows, length = keys.shape
    place = values.allocate(INT64, (*rows, count), row_major(keys.rank))
    values.emit(s.Sort(place.buffer, source, dims.product(rows), length, count))
    return place


def _last_positions(values: Values, keys: Op, count: int) -> Place:
    """The end of a sort. Keys that are inverted and mirrored come in just the opposite order, ties included."""
    *rows, length = keys.shape
    mirrored = values.allocate(keys.dtype, keys.shape, row_major(keys.rank))
    extents, index = domain(keys.shape)
    key = e.apply("invert", keys.dtype, values.read(keys, (*index[:-1], length - 1 - index[-1])))
    values.emit(s.Stage(extents, [s.Store(mirrored.at(index), key)]))
    place = _first_positions(values, keys, mirrored.buffer, count)
    extents, index = domain((*rows, count))
    position = e.apply("subtract", INT64, e.index(length - 1), e.load(place.at(index)))
    values.emit(s.Stage(extents, [s.Store(place.at(index), position)]))
    return Place(place.buffer, length - 1, (*place.strides[:-1], -1))


def _part_read(schedule: Schedule, sort: Op) -> tuple[int, int]:
    """The first and the last position on the sorted axis that anything reads.

    An inlined operation reads its operands only where it is read itself, so the search goes on to its readers.
    """
    readers: defaultdict[Op, set[Op]] = defaultdict(set)
    for op in schedule.live:
        for arg in op.args:
            readers[arg].add(op)
    whole, parts = (0, dims.bounds(sort.shape[-1])[1] - 1), []
    pending, seen = [(sort, sort.rank - 1)], set()
    while pending:
        op, axis = pending.pop()
        if op in schedule.orders:  # It is handed on, or reshaped.
            return whole
        for reader in readers[op]:
            along = _axis_in(reader, op, axis) if reader in schedule.inlined else None
            if along is None and reader.kind != "view":
                return whole
            if along is None:
                parts.append(_part_viewed(reader, axis))
            elif (reader, along) not in seen:
                seen.add((reader, along))
                pending.append((reader, along))
    if not parts:
        return whole
    return max(min(first for first, _ in parts), 0), min(max(last for _, last in parts), whole[1])


def _axis_in(reader: Op, op: Op, axis: int) -> int | None:
    """The axis of `reader` that is all of an axis of its operand, in the same order."""
    if reader.kind == "view":
        along = [k for k, source in enumerate(reader.detail.axes) if source and source[0] == axis]
        is_whole = len(along) == 1 and (reader.shape[along[0]], reader.detail.axes[along[0]]) == (
            op.shape[axis],
            (axis, 1),
        )
        return along[0] if is_whole and reader.detail.offsets[axis] == 0 else None
    if reader.kind == "gather" and op is not reader.args[0]:
        return int(reader.detail + axis)
    return axis if reader.kind == "map" else None


def _part_viewed(view: Op, axis: int) -> tuple[int, int]:
    """Bounds of the positions that a view takes on an axis of its source."""
    index = [dims.symbol(0, max(dims.bounds(dim)[1] - 1, 0)) for dim in view.shape]
    return dims.bounds(view.detail.source_index(index)[axis])
