"""The schedule: which operations are needed, and which get memory rather than being computed where they are read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cudaep._compiler.lower.places import Order, leading, row_major
from cudaep._compiler.trace.folding import is_converted
from cudaep._compiler.trace.ir import Carry, Merge, Op, Region, flatten, live_ops
from cudaep._compiler.trace.views import Side, scattered_box
from cudaep._devices import cancellation
from cudaep._primitives import Dim, Shape, Sym, dims

_CHEAP = frozenset({"add", "subtract", "multiply", "negative", "absolute", "cast", "invert", "less", "equal"})
_PER_ROW = _CHEAP | {"divide", "sqrt", "where", "minimum", "maximum"}
"""What is better done again along a row than in a stage of its own."""
_SHORTEST_ROW = 16
_MOST_COPIES = 4
_DEEPEST = 40

_MOST_PARTS, _MOST_NESTED_SELECTS = 4, 6
_MOST_NEIGHBOURS = 32
"""A concatenation that is read more often than this is worth its copy."""
_LARGE = 1000
_THIN = 8
"""The longest border. Parts are selected only along a longer axis, since a short one is better unrolled."""


@dataclass
class _Demand:
    """How a value is read: by how many expressions, and how often each element on average."""

    copies: int = 0
    passes: float = 0
    depth: int = 0
    last: int = 0
    needs_memory: bool = False
    only_stored: bool = True
    may_select: bool = True
    """Whether all the readers are stages that keep a select on the index out of their interior."""
    only_copied: bool = True
    """Whether all the readers are `dense` copies, which can afford any select."""
    is_per_row: bool = False
    """Whether a reader repeats each element along a row. A C compiler takes its work out of the row's loop."""
    selects: int = 0
    """How many selects the expressions lie under."""
    regions: set[tuple[Region, Region | None]] = field(default_factory=set)
    """Those of the readers, each with its `invariant_in`."""

    def add(self, other: _Demand) -> None:
        self.copies += other.copies
        self.passes += other.passes
        self.depth, self.last = max(self.depth, other.depth), max(self.last, other.last)
        self.needs_memory |= other.needs_memory
        self.only_stored &= other.only_stored
        self.may_select &= other.may_select
        self.only_copied &= other.only_copied
        self.is_per_row |= other.is_per_row
        self.selects = max(self.selects, other.selects)
        self.regions |= other.regions


class Schedule:
    """The `live` operations, those of them that are `inlined` into their readers, and the wanted layouts."""

    def __init__(self, root: Region, outputs: Sequence[Op]) -> None:
        ops = list(flatten(root))
        self.live = live_ops(root, outputs)
        self.inlined: set[Op] = set()
        self.selected: set[Op] = set()
        """The concatenations and scatters of which each element is a select on the index, and so one expression."""
        self.orders: dict[Op, Order] = {}
        """The layout that a value's reader wants."""
        self._demands = {op: _Demand() for op in self.live}
        self._readers = Counter(arg for op in self.live for arg in set(op.args))
        self._overwritten: dict[Op, int] = {}
        for op in outputs:
            self._handed_on(op, row_major(op.rank), root, len(ops))
        for position, op in reversed(list(enumerate(ops))):
            cancellation.poll()
            if op in self.live:
                self._visit(op, position)
        for op in ops:
            self._save_from_update(op)

    def order(self, link: Carry | Merge) -> Order:
        """The layout of a carried or merged tensor.

        The axes that change go outermost, so that growing along one is appending to the buffer.
        """
        if isinstance(link, Carry):
            return _changing_first(link.inner.shape, link.next.shape)
        shapes = [value.shape for value in link.values.values()]
        return self.orders.get(link.result) or _changing_first(shapes[0], shapes[-1])

    def _handed_on(self, op: Op, order: Order, region: Region, position: int) -> None:
        self.orders.setdefault(op, order)
        demand = _Demand(1, 1, 0, position, op.kind != "view", False, only_copied=False, regions={(region, None)})
        self._demands[op].add(demand)

    def _visit(self, op: Op, position: int) -> None:
        if op.kind == "loop":
            for carry in (carry for carry in op.detail.carries if carry.inner in self.live):
                self._handed_on(carry.next, self.order(carry), op.detail.body, position)
                self._handed_on(carry.first, self.order(carry), op.region, position)
        elif op.kind == "if":
            for merge in (merge for merge in op.detail.merges if merge.result in self.live):
                for side, value in merge.values.items():
                    self._handed_on(value, self.order(merge), op.detail.regions[side], position)
        elif op.kind == "scatter" and self._is_better_selected(op):
            self.selected.add(op)
        elif op.kind == "scatter":
            self._overwritten[op.args[0].base] = position
        elif op.kind == "reshape":
            self.orders.setdefault(op.args[0], row_major(op.args[0].rank))
        demand = self._demands[op]
        if op.kind == "concat" and _has_few_parts(op):
            is_read = not demand.only_stored and _is_local(op, demand) and _can_select(demand)
            self.selected.update([op] if is_read or _is_bordered(op) else [])
        if op.shape and self._can_inline(op, demand):
            self.inlined.add(op)
        else:
            demand = _Demand(
                1, 1, 0, position, may_select=self._may_select(op), only_copied=False, regions={_where(op)}
            )
        for arg in dict.fromkeys(op.args):
            self._demands[arg].add(_through(op, arg, demand, op in self.selected))

    def _may_select(self, op: Op) -> bool:
        """Whether the stage that computes `op` deals well with selects on the index."""
        if op.kind == "reduce":
            return not op.shape
        return bool(op.shape) and (op.kind in ("map", "view", "dense", "concat") or op in self.selected)

    def _is_better_selected(self, scatter: Op) -> bool:
        """Whether a scatter into a box can be part of a pass over the whole tensor that is needed anyway."""
        for _ in range(_MOST_NESTED_SELECTS):
            source, updates = scatter.args[:2]
            box, size = scattered_box(scatter), _when_large(scatter.size)
            if (
                box is None
                or size <= _THIN**2
                or not all(_stays(side, n) for side, n in zip(box, scatter.shape, strict=False))
            ):
                return False
            if 2 * _when_large(updates.size) > size and _is_computed_from(updates, source):
                return True  # The updates would have to be set aside.
            if self._readers[source] > 1 or self._demands[source].needs_memory or _where(source) != _where(scatter):
                return False
            if source.kind != "scatter":
                return source.kind == "map" or (source.kind == "concat" and _has_few_parts(source))
            scatter = source
        return False

    def _can_inline(self, op: Op, demand: _Demand) -> bool:
        if op.kind in ("view", "empty") or is_converted(op) or (op.kind == "iota" and not demand.needs_memory):
            return True
        if op.kind == "pack" and len(op.args) == 1:
            return not demand.needs_memory
        if not _is_local(op, demand):
            return False
        if demand.is_per_row and not (op.kind == "map" and op.detail in _PER_ROW):
            return False
        if op.kind in ("concat", "pack") and demand.only_stored and demand.copies == 1:
            return True
        if op in self.selected:
            return _can_select(demand)
        if op.kind not in ("map", "gather") or demand.copies > _MOST_COPIES:
            return False
        return demand.passes <= 1 or (demand.passes <= 2 and _is_as_cheap_as_a_load(op))

    def _save_from_update(self, op: Op) -> None:
        """Set aside a part of a tensor that is read after a scatter into it, or the whole would be copied."""
        if op in self.inlined and op.kind in ("view", "gather"):
            whole = op.args[0].base
            is_part = op.kind == "gather" or op.count < whole.count
            if is_part and self._demands[op].last > self._overwritten.get(whole, self._demands[op].last):
                self.inlined.discard(op)


def _where(op: Op) -> tuple[Region, Region | None]:
    """What two operations share if they are computed equally often."""
    return op.region, op.invariant_in


def _is_local(op: Op, demand: _Demand) -> bool:
    """Whether `op` is read only by expressions, and where it would be computed anyway."""
    # Index arithmetic is quicker done again than kept from an earlier trip.
    is_index = op.kind == "map" and op.dtype.kind in "iub" and op.detail in (*_CHEAP, "where")
    is_local = demand.regions <= {_where(op), *([(op.region, None)] if is_index else [])}
    return is_local and not demand.needs_memory and demand.depth <= _DEEPEST


def _has_few_parts(concat: Op) -> bool:
    return len(concat.args) <= _MOST_PARTS and dims.bounds(concat.shape[concat.detail])[1] > _THIN


def _stays(side: Side, length: Dim) -> bool:
    """Whether a box's side is at constant distances from the ends of its axis."""
    return all(isinstance(x, int) or isinstance(length - x, int) for x in (side.start, side.end))


def _is_bordered(concat: Op) -> bool:
    """Whether all of a concatenation's parts but one are thin, and not worth stages of their own."""
    *thin, longest = sorted(_when_large(part.shape[concat.detail]) for part in concat.args)
    head = concat.args[0]
    may_append = (
        isinstance(head.shape[concat.detail], Sym)
        and head.base.kind != "map"
        and _when_large(head.shape[concat.detail]) == longest
    )
    return thin[-1] <= min(_THIN, longest // 4) and not may_append


def _when_large(length: Dim) -> int:
    """A length if each size that is known only at run time is large. So `x[-1:]` has 1, whatever its formula."""
    return int(dims.substitute(length, {atom: max(min(_LARGE, atom.high), atom.low) for atom in dims.symbols(length)}))


def _can_select(demand: _Demand) -> bool:
    # A border that repeats the tensor's own elements reads it three times, of which few points need more than one.
    few = demand.copies <= _MOST_NEIGHBOURS * 3 ** min(demand.selects, 2)
    return demand.may_select and few and demand.selects < _MOST_NESTED_SELECTS


def _repeats_along_rows(view: Op) -> bool:
    """Whether a view only makes each element of a short tensor into a long row."""
    kept = [k for k, axis in enumerate(view.detail.axes) if axis]
    rows, row = (
        dims.product(part) for part in (view.shape[: max(kept, default=0) + 1], view.shape[max(kept, default=0) + 1 :])
    )
    return bool(kept) and rows == view.args[0].size and _when_large(row) >= _SHORTEST_ROW


def _keeps_cuts_simple(view: Op) -> bool:
    """Whether a select under a view changes sides at a position of one axis, which no run-time division finds."""
    moved = [axis for axis in view.detail.axes if axis]
    is_windows = len({source for source, _ in moved}) < len(moved)
    return not is_windows and (not view.dims or all(step in (1, -1) for _, step in moved))


def _is_computed_from(op: Op, source: Op) -> bool:
    """Whether `source` is among what the elementwise operations and views under `op` read."""
    pending, seen = [op], {op}
    for found in pending:
        new = set(found.args) - seen if found.kind in ("map", "view") else set()
        pending += new
        seen |= new
    return source in seen


def _through(op: Op, arg: Op, demand: _Demand, is_selected: bool) -> _Demand:
    """What `op`, so read, demands of an operand."""
    result = replace(demand, depth=demand.depth + 1, needs_memory=False, only_stored=False)
    result.only_copied = op.kind == "dense" or (op.kind == "view" and demand.only_copied)
    if op.kind == "view" and arg.kind == "map" and _repeats_along_rows(op):
        result.needs_memory, result.is_per_row = demand.needs_memory, True
    elif op.kind == "view":
        repeats = any(dim != 1 and axis is None for dim, axis in zip(op.shape, op.detail.axes, strict=True))
        result.passes *= op.count / arg.count if not (op.dims or arg.dims) else 1
        is_border = arg.kind == "concat" and demand.selects > 0
        result.needs_memory = demand.needs_memory or (
            repeats and arg.kind != "iota" and arg.count != 1 and not is_border
        )
        result.may_select &= demand.only_copied or _keeps_cuts_simple(op)
    elif is_selected:
        result.selects += 1
    else:
        result.needs_memory = arg in op.addressed
        result.only_stored = op.kind == "concat" or (op.kind == "scatter" and arg is op.args[1])
    return result


def _is_as_cheap_as_a_load(op: Op) -> bool:
    whole = [arg for arg in set(op.args) if not arg.base.count < op.count]
    return op.kind == "map" and op.detail in _CHEAP and len(whole) <= 1 and all(_is_stored(arg, op) for arg in whole)


def _is_stored(op: Op, reader: Op) -> bool:
    return op.base.kind not in ("map", "gather") or _where(op.base) != _where(reader)


def _changing_first(a: Shape, b: Shape) -> Order:
    changed = [axis for axis in range(len(a)) if a[axis] != b[axis]]
    # An axis that is appended to goes before one that is only replaced, as an empty placeholder's are.
    changed.sort(key=lambda k: len(dims.terms(b[k] - a[k])) >= len(dims.terms(b[k])))
    return leading(changed, row_major(len(a)))
