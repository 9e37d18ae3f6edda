"""Range analysis of integer and boolean tensors.

Exporters guard every index: they clip it, wrap it round if it is negative, and mask it if it is out of bounds. Where
the ranges decide such a test it costs nothing, and an index that cannot be out of bounds needs no check.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cudaep._compiler.trace.folding import compact
from cudaep._compiler.trace.ir import Op, sources
from cudaep._dtypes import BOOL, INTEGERS, DType, extremes
from cudaep._primitives import Dim, dims


class Range(NamedTuple):
    """The least and the greatest value that an element may have. Positions are also less than their axis's `length`."""

    low: int
    high: int
    length: Dim | None = None


_MOVES = ("view", "reshape", "dense", "gather")
_JOINS = ("concat", "pack")


class Ranges:
    """The range of each traced tensor, found when it is first asked for."""

    def __init__(self) -> None:
        self._known: dict[Op, Range] = {}

    def declare_positions(self, op: Op, length: Dim) -> None:
        """Note that whatever is read of `op` is a position on an axis of this length."""
        self._known[op] = _positions(length)

    def of(self, op: Op) -> Range:
        # A chain of operations may be longer than Python's stack is deep.
        pending = [op]
        while pending:
            if (last := pending[-1]) in self._known:
                pending.pop()
            elif missing := [x for x in _operands(last) if x not in self._known]:
                pending += missing
            else:
                self._known[last] = _fitted(_find(last, [self._known[x] for x in _operands(last)]), last.dtype)
        return self._known[op]

    def is_within(self, op: Op, low: Dim, high: Dim) -> bool:
        """Whether every element is sure to lie in [low, high]."""
        found = self.of(op)
        is_below = found.high <= dims.bounds(high)[0] or found.length == high + 1
        return found.low >= dims.bounds(low)[1] and is_below

    def outcome(self, op: str, args: Sequence[Op]) -> bool | None:
        """What a comparison gives for all the elements, if their ranges decide that."""
        if op not in _COMPARISONS or args[0].dtype not in INTEGERS:
            return None
        low, high, _ = _COMPARISONS[op](*map(self.of, args))
        return bool(low) if low == high else None

    def winner(self, op: str, args: Sequence[Op]) -> Op | None:
        """The operand that a minimum or a maximum always gives."""
        if op not in ("minimum", "maximum") or args[0].dtype not in INTEGERS:
            return None
        for lesser, greater in (args, args[::-1]):
            if self.of(lesser).high <= self.of(greater).low:
                return lesser if op == "minimum" else greater
        return None


def _is_whole(dtype: DType) -> bool:
    return dtype in INTEGERS or dtype == BOOL


def _operands(op: Op) -> Sequence[Op]:
    """The operands whose ranges bound that of `op`."""
    if op.kind in _MOVES:
        return op.args[:1]
    if op.kind == "dim":
        return sources([op.detail]) if op.detail.atom is not None and not op.detail.atom.args else ()
    follows = op.kind in (*_JOINS, "map", "reduce", "cumulative") or (op.kind == "scatter" and op.detail is None)
    args = op.args[:2] if op.kind == "scatter" else op.args
    return args if follows and all(_is_whole(x.dtype) for x in args) else ()


def _fitted(found: Range | None, dtype: DType) -> Range:
    """The range itself, unless it is unknown or the arithmetic may have wrapped."""
    least, most = map(int, extremes(dtype))
    return found if found is not None and least <= found.low and found.high <= most else Range(least, most)


def _positions(length: Dim) -> Range:
    return Range(0, max(dims.bounds(length)[1] - 1, 0), length)


def _find(op: Op, given: list[Range]) -> Range | None:
    match op.kind:
        case "constant":
            value = compact(op.detail)
            return Range(int(value.min()), int(value.max())) if value.size else None
        case "dim" if not given:
            return Range(*dims.bounds(op.detail))
        case "iota":
            return _positions(op.shape[0])
        case "argsort":
            return _positions(op.args[0].shape[-1])
        case _ if not given:
            return None if op.symbol is None else Range(*dims.bounds(op.symbol))
        case "map" if op.detail == "remainder" and given[1].low >= 0 and _is_size(divisor := op.args[1].base):
            return _positions(divisor.as_dim())
        case "map":
            return _elementwise(op.detail, given)
        case "reduce" | "cumulative":
            how, axes = op.detail
            terms = dims.product(op.args[0].shape[axis] for axis in (axes if op.kind == "reduce" else [axes]))
            return _combined(how, given[0], *dims.bounds(terms))
    return _union(given)


def _is_size(op: Op) -> bool:
    return op.kind == "dim" or op.symbol is not None


def _union(given: Sequence[Range]) -> Range:
    lengths = {x.length for x in given}
    return Range(min(x.low for x in given), max(x.high for x in given), lengths.pop() if len(lengths) == 1 else None)


def _combined(how: str, term: Range, fewest: int, most: int) -> Range | None:
    if how == "add":
        return Range(min(term.low, 0) * most, max(term.high, 0) * most)
    return term if how in ("minimum", "maximum") and fewest > 0 else None


def _less(a: Range, b: Range) -> Range:
    return Range(int(a.high < b.low), int(a.low < b.high))


def _equal(a: Range, b: Range) -> Range:
    return Range(int(a.low == a.high == b.low == b.high), int(a.low <= b.high and b.low <= a.high))


_COMPARISONS: dict[str, Callable[[Range, Range], Range]] = {
    "less": _less,
    "less_equal": lambda a, b: _less(a, Range(b.low + 1, b.high + 1)),
    "equal": _equal,
}
_EXTREME_AT_CORNERS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "minimum": min,
    "maximum": max,
}


def _elementwise(op: str, given: list[Range]) -> Range | None:
    a, b = given[0], given[-1]
    if op in _EXTREME_AT_CORNERS:
        corners = [_EXTREME_AT_CORNERS[op](x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
        return Range(min(corners), max(corners))
    match op:
        case "cast":
            return a
        case "where":
            return _union(given[1:])
        case "negative":
            return Range(-a.high, -a.low)
        case "absolute":
            return Range(max(a.low, -a.high, 0), max(-a.low, a.high))
        case "bitwise_and" if naturals := [x.high for x in given if x.low >= 0]:
            return Range(0, min(naturals))
        case "remainder" if b.low > 0:
            return Range(0, b.high - 1)
        case "fmod" if b.low > 0:
            return Range(max(min(a.low, 0), 1 - b.high), b.high - 1)
        case "divide" if a.low >= 0 and b.low > 0:
            return Range(a.low // b.high, a.high // b.low)
        case "right_shift" if a.low >= 0:
            return Range(0, a.high >> b.low if b.low == b.high and 0 <= b.low < a.high.bit_length() else a.high)
    return None
