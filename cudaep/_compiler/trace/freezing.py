"""Loops that go on while any row is active, and leave the finished rows as they are, as `vmap` of a `while` does.

Each row of such a loop may stop by itself. The proof follows one finished row through the next trip.
"""

from __future__ import annotations

import functools

from cudaep._compiler.trace.ir import Carry, Loop, Op, flatten, sources
from cudaep._compiler.trace.rewrites import as_dimension, is_all
from cudaep._dtypes import BOOL, INT64, INTEGERS, DType
from cudaep._primitives import Dim, dims

_PURE = frozenset(
    {"map", "view", "reshape", "dense", "concat", "gather", "reduce", "cumulative", "argsort", "dot", "block_dot"}
)


def activity(loop: Loop) -> Op | None:
    """The reduction by which a loop asks whether any row is active, if a row that is not stays as it is for ever."""
    for op in loop.body.ops:
        if op.kind == "reduce" and not op.shape and (mask := _mask(op.args[0])) is not None:
            finished = op.detail[0] in ("minimum", "bitwise_and")
            if _asks_for_any(loop, op, finished) and _FinishedRow(loop, mask, finished).stays():
                return op
    return None


def _holds_counts(op: Op) -> bool:
    return op.dtype == BOOL or op.dtype.itemsize >= 4


def _mask(op: Op) -> Op | None:
    while op.kind == "reshape" or (op.kind == "map" and op.detail == "cast" and op.dtype != BOOL):
        op = op.args[0]
    return op if op.dtype == BOOL else None


def _asks_for_any(loop: Loop, reduction: Op, finished: bool) -> bool:
    """Whether the loop ends once all rows are `finished`, and otherwise does not care how many are."""

    def given(op: Op, result: Dim) -> Dim | None:
        if op is reduction:
            return result
        if reduction not in _ancestors(op, loop):
            is_whole = op.dtype == BOOL or op.dtype in INTEGERS
            return op.as_dim() if is_whole else next((x for x in (0, 1) if is_all(op, x)), None)
        if op.kind == "dim":
            found = {atom: given(atom.source, result) for atom in dims.symbols(op.detail)}
            known = {atom: value for atom, value in found.items() if value is not None}
            return dims.substitute(op.detail, known) if len(known) == len(found) else None
        args = [given(arg, result) for arg in op.args] if op.kind == "map" and _holds_counts(op) else [None]
        if any(arg is None for arg in args):
            return None
        stand_ins = [Op("dim", (), arg, _as_integer(x), ()) for arg, x in zip(args, op.args, strict=True)]
        return as_dimension(op.detail, stand_ins, _as_integer(op))

    how = reduction.detail[0]
    if how not in ("minimum", "bitwise_and", "maximum", "bitwise_or", "add") or not _holds_counts(reduction):
        return False
    count = dims.symbol(1, 2**31 - 1)
    otherwise = given(loop.proceed, count if how == "add" else int(not finished))
    ends = given(loop.proceed, int(finished)) == 0
    return ends and otherwise is not None and count.symbols.isdisjoint(dims.symbols(otherwise))


def _as_integer(op: Op) -> DType:
    """The type that stands for a scalar's here, where every number is a count."""
    return BOOL if op.dtype == BOOL else INT64


def _ancestors(op: Op, loop: Loop) -> set[Op]:
    """An operation, and all in the loop's body that it is computed from."""
    found, pending = set(), [op]
    while pending:
        if (x := pending.pop()) not in found and x.region is loop.body:
            found.add(x)
            pending += x.needs
    return found


def _repeated(op: Op) -> Op | None:
    """The tensor that `op` only repeats, or gives axes of length 1."""
    if op.kind != "view" or any(offset != 0 for offset in op.detail.offsets):
        return None
    source = op.args[0]
    taken = [(axis, dim) for axis, dim in zip(op.detail.axes, op.shape, strict=True) if axis is not None]
    return source if taken == [((k, 1), dim) for k, dim in enumerate(source.shape) if dim != 1] else None


class _FinishedRow:
    """What is known of a row on the trip after the one that left its `mask` at `value`."""

    def __init__(self, loop: Loop, mask: Op, value: bool) -> None:
        self._loop, self._mask, self._value = loop, mask, value
        self._before: dict[Op, bool] = {}
        """The masks whose values on that earlier trip are known."""
        self._learn(mask, value)
        self._known, self._follows = functools.cache(self._evaluate), functools.cache(self._compare)

    def _learn(self, op: Op, value: bool) -> None:
        self._before[op] = value
        if (source := _repeated(op)) is not None:
            self._learn(source, value)
        elif op.kind == "map" and op.detail in ("invert", "bitwise_and" if value else "bitwise_or"):
            for arg in op.args:
                self._learn(arg, value != (op.detail == "invert"))

    def stays(self) -> bool:
        """Whether the row keeps its state, and so its mask."""
        loop = self._loop
        tensors = [carry for carry in loop.carries if carry.inner.shape]
        unchanged = {carry.next for carry in tensors if self._keeps(carry)}
        inside = set(flatten(loop.body))

        @functools.cache
        def is_as_before(op: Op) -> bool:
            if op in unchanged or op.region.depth < loop.body.depth:
                return True
            return op in inside and op.kind in _PURE and all(map(is_as_before, op.needs))

        if not unchanged or not all(is_as_before(carry.next) for carry in tensors):
            return False
        return self._known(self._mask) == self._value or is_as_before(self._mask)

    def _keeps(self, carry: Carry) -> bool:
        known = self._known(carry.next)
        return self._source(carry.next) is carry.inner or (known is not None and known == self._known(carry.inner))

    def _source(self, op: Op) -> Op:
        """The operand that `op` passes on unchanged, as far back as that goes."""
        if op.kind != "map":
            return op
        if op.detail == "where" and (chosen := self._known(op.args[0])) is not None:
            return self._source(op.args[1 if chosen else 2])
        neutral = {"bitwise_or": False, "bitwise_xor": False, "bitwise_and": True} if op.dtype == BOOL else {}
        neutral |= {"add": False} if op.dtype in INTEGERS else {}
        if op.detail in neutral:
            for kept, other in (op.args, op.args[::-1]):
                if self._known(other) == neutral[op.detail]:
                    return self._source(kept)
        return op

    def _evaluate(self, op: Op) -> bool | None:
        """Whether all of the row's elements of `op` are 1, or all are 0, if either is known."""
        if is_all(op, 0) or is_all(op, 1):
            return is_all(op, 1)
        if (found := next((x for earlier, x in self._before.items() if self._follows(op, earlier)), None)) is not None:
            return found
        if (source := _repeated(op)) is not None or (source := self._source(op)) is not op:
            return self._known(source)
        if op.kind != "map" or not (op.dtype == BOOL or op.detail == "cast"):
            return None
        if op.detail in ("cast", "invert"):
            known = self._known(op.args[0])
            return None if known is None else known != (op.detail == "invert")
        deciding = {"bitwise_and": False, "bitwise_or": True}.get(op.detail)
        return deciding if deciding is not None and deciding in map(self._known, op.args) else None

    def _compare(self, op: Op, earlier: Op) -> bool:
        """Whether `op` has on this trip the value that `earlier` had on the one before."""
        if op.region.depth < self._loop.body.depth:
            return op is earlier
        if op.kind == "carried":
            return op.detail is not None and op.detail.next is earlier
        if op.kind not in _PURE or op.kind != earlier.kind or len(op.args) != len(earlier.args):
            return False
        is_alike = (op.detail, op.dtype, op.shape) == (earlier.detail, earlier.dtype, earlier.shape)
        is_alike &= all(x.region is not self._loop.body for x in sources(op.dims))
        return is_alike and all(map(self._follows, op.args, earlier.args))
