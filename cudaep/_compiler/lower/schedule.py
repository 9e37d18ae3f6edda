"""The schedule: which operations are needed, and which get memory rather than being computed where they are read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from cudaep._compiler.lower.places import Order, leading, row_major
from cudaep._compiler.trace.folding import is_converted
from cudaep._compiler.trace.ir import Carry, Merge, Op, Region, flatten, live_ops
from cudaep._devices import cancellation
from cudaep._primitives import Shape, dims

_CHEAP = frozenset({"add", "subtract", "multiply", "negative", "absolute", "cast", "invert", "less", "equal"})
_MOST_COPIES = 4
_DEEPEST = 40


@dataclass
class _Demand:
    """How a value is read: by how many expressions, and how often each element on average."""

    copies: int = 0
    passes: float = 0
    depth: int = 0
    last: int = 0
    needs_memory: bool = False
    only_stored: bool = True
    regions: set[tuple[Region, Region | None]] = field(default_factory=set)
    """Those of the readers, each with its `invariant_in`."""

    def add(self, other: _Demand) -> None:
        self.copies += other.copies
        self.passes += other.passes
        self.depth, self.last = max(self.depth, other.depth), max(self.last, other.last)
        self.needs_memory |= other.needs_memory
        self.only_stored &= other.only_stored
        self.regions |= other.regions


class Schedule:
    """The `live` operations, those of them that are `inlined` into their readers, and the wanted layouts."""

    def __init__(self, root: Region, outputs: Sequence[Op]) -> None:
        ops = list(flatten(root))
        self.live = live_ops(root, outputs)
        self.inlined: set[Op] = set()
        self.orders: dict[Op, Order] = {}
        """The layout that a value's reader wants."""
        self._demands = {op: _Demand() for op in self.live}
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
        self._demands[op].add(_Demand(1, 1, 0, position, op.kind != "view", False, {(region, None)}))

    def _visit(self, op: Op, position: int) -> None:
        if op.kind == "loop":
            for carry in (carry for carry in op.detail.carries if carry.inner in self.live):
                self._handed_on(carry.next, self.order(carry), op.detail.body, position)
                self._handed_on(carry.first, self.order(carry), op.region, position)
        elif op.kind == "if":
            for merge in (merge for merge in op.detail.merges if merge.result in self.live):
                for side, value in merge.values.items():
                    self._handed_on(value, self.order(merge), op.detail.regions[side], position)
        elif op.kind == "scatter":
            self._overwritten[op.args[0].base] = position
        elif op.kind == "reshape":
            self.orders.setdefault(op.args[0], row_major(op.args[0].rank))
        demand = self._demands[op]
        if op.shape and self._can_inline(op, demand):
            self.inlined.add(op)
        else:
            demand = _Demand(1, 1, 0, position, regions={_where(op)})
        for arg in dict.fromkeys(op.args):
            self._demands[arg].add(_through(op, arg, demand))

    @staticmethod
    def _can_inline(op: Op, demand: _Demand) -> bool:
        if op.kind in ("view", "empty") or is_converted(op) or (op.kind == "iota" and not demand.needs_memory):
            return True
        if op.kind == "pack" and len(op.args) == 1:
            return not demand.needs_memory
        # Index arithmetic is quicker done again than kept from an earlier trip.
        is_index = op.kind == "map" and op.dtype.kind in "iub" and op.detail in (*_CHEAP, "where")
        is_local = demand.regions <= {_where(op), *([(op.region, None)] if is_index else [])}
        if demand.needs_memory or not is_local or demand.depth > _DEEPEST:
            return False
        if op.kind in ("concat", "pack"):
            return demand.only_stored and demand.copies == 1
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


def _through(op: Op, arg: Op, demand: _Demand) -> _Demand:
    """What `op`, so read, demands of an operand."""
    result = _Demand(demand.copies, demand.passes, demand.depth + 1, demand.last, False, False, demand.regions)
    if op.kind == "view":
        repeats = any(dim != 1 and axis is None for dim, axis in zip(op.shape, op.detail.axes, strict=True))
        result.passes *= op.count / arg.count if not (op.dims or arg.dims) else 1
        result.needs_memory = demand.needs_memory or (repeats and arg.kind != "iota" and arg.count != 1)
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
