"""`Facts`: the inequalities that hold at a place in a lowered program, and what follows from them.

An inequality is kept as its *slack*, a polynomial that is not negative. Slacks are over the integers, so a comparison
has one only if neither of its sides can have wrapped.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cudaep._primitives import Dim, Sym, dims
from cudaep._primitives.dims import Atom, is_condition, of_atom

_MOST_SLACKS = 48
"""Only the latest are kept, since each question is held against all of them."""


class Trip(NamedTuple):
    """The trip number of an enclosing loop, and its last value if the loop has a limit."""

    atom: Atom
    last: Dim | None


def comparisons(condition: Dim, holds: bool = True) -> Iterator[tuple[Dim, bool]]:
    """The conditions that all have their answers just if `condition` has the answer `holds`."""
    if isinstance(opposite := dims.negate(condition), Sym) and opposite.atom is not None:
        condition, holds = opposite, not holds
    atom = condition.atom if isinstance(condition, Sym) else None
    if atom and atom.op == ("minimum" if holds else "maximum") and all(map(is_condition, atom.args)):
        for part in atom.args:
            yield from comparisons(part, holds)
    else:
        yield condition, holds


def sides(condition: Dim) -> tuple[Dim, ...]:
    """The `a` and the `b` of a condition `a < b`. Any other has none."""
    atom = condition.atom if isinstance(condition, Sym) else None
    return atom.args if atom and atom.op == "less" else ()


@dataclass(frozen=True)
class Facts:
    """What is known in a block. Its variables keep their values until the block ends."""

    trips: tuple[Trip, ...] = ()
    """From the outermost loop on."""
    slacks: tuple[Dim, ...] = ()
    values: Mapping[Atom, Dim] = field(default_factory=dict)
    """The variables that equal a formula of others."""
    limits: Mapping[Atom, tuple[int, int]] = field(default_factory=dict)
    """Bounds that are closer than the atoms' own."""

    def bounds(self, dim: Dim) -> tuple[int, int]:
        """The extremes of a polynomial over the integers."""
        return dims.interval(dims.terms(dim), self.limits)

    def is_exact(self, dim: Dim) -> bool:
        low, high = self.bounds(dim)
        return low >= dims.INT64_MIN and high <= dims.INT64_MAX

    def plain(self, dim: Dim) -> Dim:
        """A dimension in the fewest variables."""
        return dims.substitute(dim, self.values)

    def slack(self, condition: Dim, holds: bool) -> Dim | None:
        """What is not negative just if a comparison has this answer."""
        found = list(map(self.plain, sides(condition)))
        if not found or not all(map(self.is_exact, found)):
            return None
        return found[1] - found[0] - 1 if holds else found[0] - found[1]

    def with_slack(self, slack: Dim) -> Facts:
        return replace(self, slacks=(*self.slacks[1 - _MOST_SLACKS :], slack))

    def given(self, condition: Dim, holds: bool = True) -> Facts:
        """These facts, once a condition is known to have an answer."""
        for part in comparisons(condition, holds):
            if (slack := self.slack(*part)) is not None:
                self = self.with_slack(slack)
        return self

    def with_value(self, atom: Atom, value: Dim) -> Facts:
        """These facts, once a variable has been given a value."""
        value = self.plain(value)
        free = [x for x in dims.symbols(value) if isinstance(value - of_atom(x), int) and x.high > atom.high]
        if free and self.is_exact(other := of_atom(atom) - (value - of_atom(free[0]))):
            # A size that has been checked has closer bounds than the number that it was made of.
            atom, value = free[0], other
        elif not self.is_exact(value):
            return self
        new = {atom: value}

        def moved(dim: Dim) -> Dim:
            return dims.substitute(dim, new)

        if any(trip.atom == atom for trip in self.trips):
            return self
        trips = tuple(Trip(x.atom, None if x.last is None else moved(x.last)) for x in self.trips)
        values = {x: moved(y) for x, y in self.values.items()} | new
        return Facts(trips, tuple(map(moved, self.slacks)), values, self.limits)

    def with_remainder(self, atom: Atom, divisor: Dim) -> Facts:
        """These facts, once a variable holds a remainder that has its divisor's sign."""
        if not (self.is_exact(divisor := self.plain(divisor)) and self.proves(divisor - 1)):
            return self
        bounded = replace(self, limits={**self.limits, atom: (0, max(self.bounds(divisor)[1] - 1, 0))})
        return bounded.with_slack(divisor - 1 - of_atom(atom))

    def in_loop(self, atom: Atom, limit: Dim | None) -> Facts:
        """The facts in the body of a loop with this trip number."""
        if limit is None or not self.is_exact(limit := self.plain(limit)):
            return replace(self, trips=(*self.trips, Trip(atom, None)))
        most = max(min(atom.high, self.bounds(limit)[1] - 1), 0)
        inside = replace(self, trips=(*self.trips, Trip(atom, limit - 1)), limits={**self.limits, atom: (0, most)})
        return inside.with_slack(limit - 1)

    def at_worst(self, slack: Dim, trip: Trip) -> list[Dim] | None:
        """A slack on the trips where it may be least: the first, the last or both. None if that is not known."""
        if trip.atom not in dims.symbols(slack):
            return [slack]
        step = dims.coefficient(slack, trip.atom)
        first = slack - step * of_atom(trip.atom)
        if trip.atom in dims.symbols(first) | dims.symbols(step):
            return None
        low, high = self.bounds(step)
        if low >= 0:
            return [first]
        return None if trip.last is None else [first + step * trip.last, *[first] * (high > 0)]

    def _is_at_least(self, a: Dim, b: Dim) -> bool:
        # Making a `Sym` of each difference would take most of the pass's time.
        terms = dict(dims.terms(a))
        for monomial, count in dims.terms(b).items():
            terms[monomial] = terms.get(monomial, 0) - count
        return dims.interval(terms, self.limits)[0] >= 0

    def proves(self, slack: Dim) -> bool:
        """Whether a polynomial is sure not to be negative."""
        if self.bounds(slack)[0] >= 0:
            return True
        own = dims.symbols(slack)
        if any(self._is_at_least(slack, x) for x in self.slacks if not own.isdisjoint(dims.symbols(x))):
            return True
        trip = next((x for x in reversed(self.trips) if x.atom in own), None)
        worst = trip and self.at_worst(slack, trip)
        return bool(worst) and all(map(self.proves, worst or ()))

    def answer(self, condition: Dim) -> bool | None:
        """Whether a comparison holds, or None if that is not known."""
        atom = condition.atom if isinstance(condition, Sym) else None
        if atom and atom.op == "equal":
            a, b = map(self.plain, atom.args)
            differ = self.is_exact(a) and self.is_exact(b) and (self.proves(a - b - 1) or self.proves(b - a - 1))
            return True if a == b else False if differ else None
        slacks = ((holds, self.slack(condition, holds)) for holds in (False, True))
        return next((holds for holds, slack in slacks if slack is not None and self.proves(slack)), None)

    def simplified(self, dim: Dim) -> Dim:
        """A dimension without the comparisons that are decided."""
        if not isinstance(dim, Sym) or not any(atom.args for monomial in dim.terms for atom in monomial):
            return dim

        def factor(atom: Atom) -> Dim:
            args = tuple(map(self.simplified, atom.args))
            new = of_atom(atom) if args == atom.args else dims.BUILDERS[atom.op](*args)
            answer = self.answer(new) if atom.op in ("less", "equal") else None
            return new if answer is None else int(answer)

        return dims.total(dims.product(map(factor, monomial)) * count for monomial, count in dim.terms.items())
