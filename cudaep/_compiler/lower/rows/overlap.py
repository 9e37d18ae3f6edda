"""The conditions under which no trip of a loop touches an element that another trip stores.

They compare the ranges of addresses that a trip covers, and so suit loops that index their arrays element by element.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import ATOMS, Buffer
from cudaep._compiler.lower.facts import Facts, Trip
from cudaep._compiler.lower.rows.dependence import Body, accesses_of, split
from cudaep._primitives import Dim, Sym, dims
from cudaep._primitives.dims import of_atom

_MOST_PAIRS = 256


class _Reach(NamedTuple):
    """An address, and the inner trips and the axes that it varies with, from the outermost on."""

    offset: Dim
    inner: tuple[Trip, ...]


def apart(body: Body) -> Dim | None:
    """What must hold of a counted loop's sizes for its trips not to meet. None if that is not to be expected."""
    reaches: defaultdict[Buffer, dict[_Reach, bool]] = defaultdict(dict)
    for statement, inner in _nested(body.block, ()):
        stored = statement.targets if isinstance(statement, s.Stage) else []
        for access in (x for x in accesses_of(statement) if x.buffer in body.carried_buffers):
            if access.indirect:
                return None
            found, reach = reaches[access.buffer], _Reach(access.offset, inner)
            found[reach] = found.get(reach, False) or access in stored
    pairs = [(a, b) for found in reaches.values() for a in found if found[a] for b in found]
    if len(pairs) > _MOST_PAIRS:
        return None
    conditions: dict[Dim, None] = {}
    for pair in pairs:
        expected = (x for x in _Pair(body, *pair).slacks() if all(e.estimate(slack) >= 0 for slack in x))
        if (slacks := next(expected, None)) is None:
            return None
        conditions |= dict.fromkeys(y for x in slacks for y in _not_negative(x))
    holds, limit = dims.all_of(*conditions), body.loop.limit
    # Sizes at which there is hardly a trip say nothing of those at which there are many.
    is_vacuous = isinstance(holds, Sym) and limit is not None and e.estimate(limit) < 2
    return None if holds == 0 or is_vacuous else holds


def _not_negative(slack: Dim) -> Iterator[Dim]:
    """The conditions under which a slack is not negative. A limit that stands for none could make it wrap."""
    yield slack >= 0
    if isinstance(slack, Sym) and slack.wraps:
        for number in (of_atom(atom) for monomial in slack.terms for atom in monomial):
            yield from (number >= -dims.MAX_EXTENT, number <= dims.MAX_EXTENT)


def _nested(block: s.Block, inner: tuple[Trip, ...]) -> Iterator[tuple[s.Statement, tuple[Trip, ...]]]:
    for x in block:
        extents = x.extents if isinstance(x, s.Stage) else ()
        yield x, (*inner, *(Trip(atom, n - 1) for atom, n in zip(ATOMS, extents, strict=False)))
        own = [_trip(x)] if isinstance(x, s.While) else []
        for within in x.blocks:
            yield from _nested(within, (*inner, *own))


def _trip(loop: s.While) -> Trip:
    return Trip(loop.trip.as_atom(), None if loop.limit is None else loop.limit - 1)


def _size(step: Dim) -> Dim | None:
    """A step without its sign, if that is known."""
    low, high = dims.bounds(step)
    return step if low >= 0 else -step if high <= 0 else None


class _Pair:
    """A store, and an access of the same buffer on another trip."""

    def __init__(self, body: Body, a: _Reach, b: _Reach) -> None:
        self._body, self._trip, self._reaches = body, _trip(body.loop), (a, b)

    def slacks(self) -> Iterator[list[Dim]]:
        """Lists of polynomials. The two never meet if there is a list in which none is negative."""
        (a, b), trip = self._reaches, self._trip
        step = dims.coefficient(a.offset, trip.atom)
        size, rests = _size(step), [x.offset - step * of_atom(trip.atom) for x in (a, b)]
        if size is not None and trip.last is not None and self._is_fixed([step]):
            # Each trip keeps to its row of the array, or else to its column.
            if (gaps := self._gaps(rests)) is not None:
                yield [size - 1 - gap for gap in gaps]
            steps = (_size(dims.coefficient(x.offset, inner.atom)) for x in (a, b) for inner in x.inner)
            for period in dict.fromkeys(x for x in steps if x is not None and self._is_fixed([x])):
                if (gaps := self._gaps([split(rest, period)[1] for rest in rests])) is not None:
                    yield [period - size * (trip.last + 1), *(size - 1 - gap for gap in gaps)]
        for first, second in ((a, b), (b, a)):
            ends, starts = self._least(-first.offset, first.inner), self._least(second.offset, second.inner)
            if ends is not None and starts is not None:
                yield [start + end - 1 for start, end in itertools.product(starts, ends)]

    def _gaps(self, offsets: Sequence[Dim]) -> list[Dim] | None:
        """Bounds on how far either of two offsets can lie beyond the other."""
        gaps = []
        for (x, own), (y, other) in itertools.permutations(zip(offsets, self._reaches, strict=True)):
            ends, starts = self._least(-x, own.inner), self._least(y, other.inner)
            if ends is None or starts is None:
                return None
            gaps += [-end - start for end, start in itertools.product(ends, starts)]
        return gaps

    def _least(self, offset: Dim, inner: Sequence[Trip]) -> list[Dim] | None:
        """Values that the loop does not change, of which the least is at most the offset."""
        found = [offset]
        for trip in reversed([self._trip, *inner]):
            worst = [Facts().at_worst(x, trip) for x in found]
            if None in worst:
                return None
            found = [x for some in worst for x in some or ()]
        return found if self._is_fixed(found) else None

    def _is_fixed(self, given: Sequence[Dim]) -> bool:
        return self._body.is_invariant(given) and all(dims.symbols(x).isdisjoint(ATOMS) for x in given)
