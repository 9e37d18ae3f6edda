"""Operations that change part of a tensor: scatter, and concatenation that appends.

Each is lowered as a copy of the whole and a store into the copy. Memory planning drops the copy where the old value
turns out to be dead, which makes the update happen in place.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower.places import Order, Place, dense, domain, leading, order_of, stage_axes, temporary
from cudaep._compiler.lower.statements import Copy, Reserve, Stage, Store
from cudaep._compiler.lower.values import Values, indexed
from cudaep._compiler.trace.ir import Op
from cudaep._compiler.trace.views import lies_outside, scattered_box
from cudaep._primitives import Shape, Sym, dims


def _set_aside(values: Values, parts: list[Op], old: e.Buffer) -> None:
    """Give memory to the parts that are computed from `old`, since the update would change it underneath."""
    for part in parts:
        if part.shape and values.reads_buffer(part, old):
            values.places[part] = values.copy(part, values.order(part))


def scatter(values: Values, op: Op) -> Place:
    """Emit a scatter, and give the place of its result."""
    source, updates, *indices = op.args
    old = values.peek(source)
    order = order_of(old.strides) if old and old.is_dense(op.shape, order_of(old.strides)) else values.order(source)
    before = values.whole(source, order)
    place = dense(temporary(op.dtype, op.shape), op.shape, order)
    if updates.shape and (stage := _in_place(values, op, before, place)) is not None:
        values.emit(Copy(place.buffer, before, op.shape))
        values.emit(stage, updates)
        return place
    _set_aside(values, [updates, *indices], before)
    values.emit(Copy(place.buffer, before, op.shape))
    extents, index = domain(updates.shape)
    selecting = indices[0].rank
    chosen = [values.read(x, index[:selecting]) for x in indices]
    target = indexed(place, chosen, index[selecting:])
    clashing = _may_repeat(chosen, stage_axes(updates.shape, range(selecting)))
    if not clashing and op.detail is None and not target.indirect:
        strides = tuple(target.stride(e.AXES.index(i)) if isinstance(i, Sym) else 0 for i in index)
        start = target.offset - sum(i * stride for i, stride in zip(index, strides, strict=True))
        values.store(updates, Place(place.buffer, start, strides))
    else:
        store = Store(target, values.read(updates, index), op.detail)
        values.emit(Stage(extents, [store], serial=clashing))
    return place


def _in_place(values: Values, op: Op, old: e.Buffer, place: Place) -> Stage | None:
    """The store into a box, if its updates read of `old` only the elements that they replace and those outside it."""
    source, updates, *indices = op.args
    if (
        updates.kind not in ("map", "view")
        or (box := scattered_box(op)) is None
        or not values.reads_buffer(updates, old)
    ):
        return None
    found = [updates]
    for x in found:
        found += [arg for arg in x.args if arg not in found and x.kind in ("map", "view") and x not in values.places]
    views = (x for x in found if x.kind == "view" and x.shape and x.base is source and x not in values.places)
    outside = {x: place.viewed(x.detail) for x in views if lies_outside(x, box)}
    extents, index = domain(updates.shape)
    own = [side.start + (0 if side.axis is None else index[side.axis]) for side in box]
    target = place.at([*own, *index[indices[0].rank :]])
    values.places.update(outside)
    value = values.read(updates, index)
    for x in outside:
        del values.places[x]
    stage = Stage(extents, [Store(target, value)])
    if any(x.buffer is old and x != target._replace(buffer=old) for x in stage.loads):
        return None
    return stage.renamed(lambda buffer: place.buffer if buffer is old else buffer)


def _may_repeat(chosen: list[e.Expr], axes: tuple[int, ...]) -> tuple[int, ...]:
    """The axes that do not move an index of their own by a constant step, so that two points may meet along them."""
    chosen = [x for x in chosen if x.op == "index"]
    moved = [[axis for axis in axes if e.stride(x.data, axis) != 0] for x in chosen]
    alone = {
        by[0]
        for by, x in zip(moved, chosen, strict=True)
        if len(by) == 1 and dims.equal(e.stride(x.data, by[0]), 0) is False
    }
    return tuple(axis for axis in axes if axis not in alone)


def append(values: Values, op: Op) -> Place | None:
    """Emit a concatenation whose first part is a buffer that can simply go on. None if it is no such one."""
    parts, axis = op.args, op.detail
    # Several appends in a row are one, unless something needs what lies between them in memory.
    while parts[0].kind == "concat" and parts[0].detail == axis and parts[0] not in values.places:
        parts = (*parts[0].args, *parts[1:])
    head = parts[0]
    old = values.peek(head)
    if old is None or old.buffer.size is not None or op in values.schedule.selected:
        return None
    order = leading([axis], order_of(old.strides))
    if not old.is_dense(head.shape, order):
        return None
    _set_aside(values, list(parts[1:]), old.buffer)
    place = _extend(values, head, old, op.shape, order)
    _store_tail(values, parts, axis, place)
    return place


def _extend(values: Values, head: Op, old: Place, shape: Shape, order: Order) -> Place:
    buffer = e.Buffer("temporary", head.dtype, None)
    values.emit(Copy(buffer, old.buffer, head.shape))
    values.emit(Reserve(buffer, shape, fresh=False))
    # Later readers find the old value at the start of the new one, so the old buffer is dead.
    values.places[head] = old._replace(buffer=buffer)
    return dense(buffer, shape, order)


def _store_tail(values: Values, parts: Sequence[Op], axis: int, place: Place) -> None:
    for before, part in itertools.pairwise(parts):
        place = place.shifted(axis, before.shape[axis])
        values.store(part, place)


class Restack:
    """A tensor that is taken apart, appended to piece by piece, and stacked again: a cache of all layers in one.

    Appending to each piece where it lies gives the stacked result with no copy.
    """

    def __init__(self, stacked: Op, pieces: list[Op]) -> None:
        self.stacked, self.pieces = stacked, pieces
        self._place: Place | None = None
        self._homes: dict[Op, Place] = {}

    @staticmethod
    def find(op: Op) -> Restack | None:
        if not _stacks_appends(op):
            return None
        probe = dense(temporary(op.dtype, op.shape), op.shape, tuple(range(op.rank)))
        pieces = [piece for piece, _ in _tiles(op, probe)]
        first = pieces[0]
        if len(set(pieces)) != len(pieces) or len(pieces) < 2 or not all(_is_append(x) for x in pieces):
            return None
        alike = all((x.shape, x.detail, x.region) == (first.shape, first.detail, op.region) for x in pieces)
        return Restack(op, pieces) if alike and len({x.args[0].args[0] for x in pieces}) == 1 else None

    def lower(self, values: Values, op: Op) -> Place | None:
        """The place of a piece or of the whole. None if the pieces do not go back where they came from."""
        if op is self.stacked:
            return self._place
        if not self._homes and not self._start(values):
            return None
        _store_tail(values, op.args, op.detail, self._homes[op])
        return self._homes[op]

    def _start(self, values: Values) -> bool:
        whole = self.pieces[0].args[0].args[0]
        old, shape = values.peek(whole), self.stacked.shape
        if old is None or whole.rank != len(shape) or any(piece in values.places for piece in self.pieces):
            return False
        grown = [axis for axis in range(whole.rank) if whole.shape[axis] != shape[axis]]
        order = leading(grown, order_of(old.strides))
        if len(grown) != 1 or old.buffer.size is not None or not old.is_dense(whole.shape, order):
            return False
        for piece, home in _tiles(self.stacked, dense(old.buffer, shape, order)):
            head = piece.args[0]
            if head.shape[piece.detail] != whole.shape[grown[0]] or not old.viewed(head.detail).agrees(
                home, head.shape
            ):
                return False
        self._place = _extend(values, whole, old, shape, order)
        self._homes = dict(_tiles(self.stacked, self._place))
        return True


def _is_append(op: Op) -> bool:
    return op.kind == "concat" and isinstance(op.shape[op.detail], Sym) and op.args[0].kind == "view"


def _stacks_appends(op: Op) -> bool:
    """Whether only appends may lie below `op`'s stacking. Breadth first, so a long chain is refused near its end."""
    parts = [op]
    for part in parts:
        if part.kind == "view" or (part.kind == "concat" and isinstance(part.shape[part.detail], int)):
            parts += part.args
        elif not _is_append(part):
            return False
    return True


def _tiles(op: Op, place: Place) -> list[tuple[Op, Place]]:
    """What is left of `op` below its stacking, which is concatenations and new axes, and where each lies in it."""
    if op.kind == "concat" and isinstance(op.shape[op.detail], int):
        found = []
        for part in op.args:
            found += _tiles(part, place)
            place = place.shifted(op.detail, part.shape[op.detail])
        return found
    if op.kind == "view" and all(offset == 0 for offset in op.detail.offsets):
        (source,), kept = op.args, [axis for axis, dim in enumerate(op.shape) if dim != 1]
        own = [axis for axis, dim in enumerate(source.shape) if dim != 1]
        if [(op.detail.axes[k], op.shape[k]) for k in kept] == [((k, 1), source.shape[k]) for k in own]:
            strides = dict(zip(own, (place.strides[k] for k in kept), strict=True))
            return _tiles(source, place._replace(strides=tuple(strides.get(k, 0) for k in range(source.rank))))
    return [(op, place)]
