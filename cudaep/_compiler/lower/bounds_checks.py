"""The pass that takes checks on indices, and the wrapping of negative ones, out of loops.

What follows from the loops' limits, the branches' conditions and the earlier checks is dropped. In a nest of scalar
loops, a check that is linear in the trip numbers is made once before the nest, for the trips where it would fail first.
There it is an assumption, so that the program that is compiled after it has failed reports the right trip.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.facts import Facts, comparisons, sides
from cudaep._compiler.lower.rows.dependence import accesses_of
from cudaep._devices import cancellation
from cudaep._dtypes import INT64
from cudaep._primitives import Dim, Sym, dims
from cudaep._primitives.dims import Atom, is_condition, of_atom

_WIDEST_FACTOR, _WIDEST_TERM = 2**31, 2**52
"""A number in a loop's limit or its indices is assumed to be small unless it stays within these. None can then wrap."""
_MOST_MULTIPLE = 2**8


def eliminate(program: s.Block, may_assume: Callable[[str], bool]) -> None:
    """Simplify the checks and the addresses in the loops of a program."""
    if s.has_loops(program):
        _Pass(program, may_assume).block(program, Facts(), ())


class _Level(NamedTuple):
    """A scalar loop that makes all its trips, each of which reaches the present statement.

    Assumptions that are added to `ahead` are made before it.
    """

    loop: s.While
    assigned: frozenset[e.Variable]
    ahead: s.Block


def _is_scalar_nest(loop: s.While) -> bool:
    """Whether a loop works on single elements. Its copies are those that memory planning has yet to remove."""
    inside = s.every(loop.body)
    return loop.makes_trips and all(s.is_scalar(x) or isinstance(x, s.While | s.Copy) for x in inside)


def _atoms(dim: Dim) -> Iterator[Atom]:
    for atom in (atom for monomial in dims.terms(dim) for atom in monomial):
        yield atom
        for arg in atom.args:
            yield from _atoms(arg)


def _wrapped_indices(statement: s.Statement) -> Iterator[Dim]:
    """The indices that a statement counts from the end if they are negative."""
    for offset in e.positions_in(statement.nodes):
        for atom in _atoms(offset):
            if atom.op == "select" and sides(atom.args[0]) == (atom.args[2], 0):
                yield atom.args[2]


def _widest(dim: Dim, alone: int) -> Iterator[tuple[Atom, int]]:
    """The atoms of a polynomial, with what each must stay within. That is `alone` for one that is hardly multiplied."""
    for term, count in dims.terms(dim).items():
        is_factor = len(term) > 1 or abs(count) > _MOST_MULTIPLE
        yield from ((atom, _WIDEST_FACTOR if is_factor else alone) for atom in term)


def _as_condition(value: e.Expr) -> Dim | None:
    if value.op == "cast" and value.args[0].op == "index" and is_condition(value.args[0].data):
        return value.args[0].data  # type: ignore[no-any-return]
    return None


class _Pass:
    """One walk over a program, with the facts that hold at each statement."""

    def __init__(self, program: s.Block, may_assume: Callable[[str], bool]) -> None:
        self._may_assume = may_assume
        self._assignments = Counter(s.assigned(program))
        self._indices = {index for x in s.every(program) for index in _wrapped_indices(x)}
        self._is_scalar = False
        """Whether the walk is in a nest of scalar loops."""

    def block(self, block: s.Block, facts: Facts, levels: Sequence[_Level]) -> None:
        done: s.Block = []
        for statement in block:
            cancellation.poll()
            if isinstance(statement, s.While):
                self._loop(statement, facts, levels, done)
            elif facts.trips and isinstance(statement, s.Guard):
                facts = self._guard(statement, facts, levels, done)
            elif isinstance(statement, s.If):
                condition = _as_condition(statement.condition)
                for arm, holds in zip(statement.arms, (True, False), strict=True):
                    self.block(arm, facts if condition is None else facts.given(condition, holds), ())
                done.append(statement)
            else:
                for index in dict.fromkeys(_wrapped_indices(statement)):
                    facts = self._assume_natural(index, statement.origins, facts, levels, done)
                done.append(_simplified(statement, facts) if facts.trips else statement)
                facts = self._after(done[-1], facts)
        block[:] = done

    def _after(self, statement: s.Statement, facts: Facts) -> Facts:
        if isinstance(statement, s.Guard):
            return facts.given(statement.check.condition)
        if isinstance(statement, s.Assign) and len(statement.targets) == 1:
            (target,), (value,) = statement.targets, statement.values
            if target.dtype != INT64 or self._assignments[target] > 1:
                return facts
            atom = target.as_atom()
            # A long formula has a variable so that it is not spelled out.
            if value.op == "index" and not any(x.args for x in _atoms(value.data)):
                return facts.with_value(atom, value.data)
            if value.op == "remainder" and value.args[1].op == "index":
                return facts.with_remainder(atom, value.args[1].data)
        return facts

    def _loop(self, loop: s.While, facts: Facts, levels: Sequence[_Level], done: s.Block) -> None:
        was_scalar, self._is_scalar = self._is_scalar, _is_scalar_nest(loop)
        inner: list[_Level] = []
        if self._is_scalar and loop.limit is not None and loop.trips is not None and self._may_assume(loop.path or ""):
            inner = [*levels, _Level(loop, frozenset(s.assigned(loop.body)), done)]
            facts = self._assume_small(facts.plain(loop.limit), facts, inner)
        self.block(loop.body, facts.in_loop(loop.trip.as_atom(), loop.limit), inner)
        self._is_scalar = was_scalar
        done.append(loop)

    def _assume_small(self, limit: Dim, facts: Facts, levels: Sequence[_Level]) -> Facts:
        """The facts once the unbounded numbers in a loop's limit are bounded, if its checks depend on the trip."""
        loop = levels[-1].loop
        checked = [facts.plain(x.check.condition) for x in s.every(loop.body) if isinstance(x, s.Guard)]
        if not (checked := [x for x in checked if loop.trip in e.variables_of([x])]):
            return facts
        compared = [x for condition in checked for part, _ in comparisons(condition) for x in sides(part)]
        widest = [pair for x in compared for pair in _widest(x, _WIDEST_TERM)]
        of_trip = min((most for atom, most in widest if atom == loop.trip.as_atom()), default=_WIDEST_TERM)
        # Any other number, such as a seed, may well be large.
        placing = [limit, *(facts.plain(y.offset) for x in s.every(loop.body) for y in accesses_of(x))]
        small = frozenset().union(*map(dims.unknowns, placing), *(x.atom.unknowns for x in facts.trips))
        for atom, most in (*widest, *_widest(limit, of_trip)):
            low, high = facts.bounds(number := of_atom(atom))
            outside = [x for x in levels if x.assigned.isdisjoint(e.variables_of([number]))]
            if outside and max(-low, high) > most and dims.unknowns(number) <= small:
                bound = most // 2  # This leaves room for a sum of such terms.
                outside[0].ahead.append(s.assumption(dims.all_of(number > -bound, number < bound), loop.path or ""))
                facts = replace(facts, limits={**facts.limits, atom: (max(low, -bound), bound)})
        return facts

    def _guard(self, guard: s.Guard, facts: Facts, levels: Sequence[_Level], done: s.Block) -> Facts:
        check, kept = guard.check, []
        for part, holds in comparisons(check.condition):
            for index in (x for x in sides(part) if x in self._indices):
                facts = self._assume_natural(index, [check.description.path], facts, levels, done)
            if not isinstance(part := facts.simplified(part), Sym) and bool(part) == holds:
                continue
            slack = facts.slack(part, holds) if levels else None
            path = levels[-1].loop.path if levels else None
            if slack is not None and (ahead := _hoisted(slack, facts, levels, path or "")) is not None:
                facts = ahead
            else:
                kept.append(part if holds else dims.negate(part))
        if kept:
            done.append(replace(guard, check=replace(check, condition=dims.all_of(*kept))))
        return facts.given(check.condition)

    def _assume_natural(
        self, index: Dim, origins: Iterable[str], facts: Facts, levels: Sequence[_Level], done: s.Block
    ) -> Facts:
        """The facts once an index that moves with the trips is assumed not to be negative, unless it is meant to be."""
        path = f"{min(origins, default='')} (sign)"
        if not self._is_scalar or facts.answer(index < 0) is not None or not self._may_assume(path):
            return facts
        slack = facts.slack(index < 0, False)
        if slack is None or dims.symbols(slack).isdisjoint(x.atom for x in facts.trips):
            return facts
        worst = [dims.substitute(slack, {x.atom: 0 for x in facts.trips}), slack]
        for trip in reversed(facts.trips):
            worst = [y for x in worst for y in facts.at_worst(x, trip) or [dims.substitute(x, {trip.atom: 0})]]
        if any(e.estimate(x) < 0 for x in worst):
            return facts
        if (ahead := _hoisted(slack, facts, levels, path)) is not None:
            return ahead
        done.append(s.assumption(index >= 0, path))
        return facts.with_slack(slack)


def _hoisted(slack: Dim, facts: Facts, levels: Sequence[_Level], path: str) -> Facts | None:
    """The facts once a slack is assumed before as many of the loops as it can be. None if that is none of them."""
    worst, lasts, home = [slack], list[Dim](), None
    for level, trip in zip(reversed(levels), reversed(facts.trips), strict=False):
        found = [facts.at_worst(x, trip) for x in worst]
        ends = [x for some in found for x in some or ()]
        if None in found or trip.last is None or not all(map(facts.is_exact, ends)):
            break
        if not level.assigned.isdisjoint(e.variables_of([*ends, *lasts])) or any(facts.bounds(x)[1] < 0 for x in ends):
            break
        worst, lasts, home = ends, [*lasts, trip.last], level
    if home is None:
        return None
    holds = dims.all_of(*(x >= 0 for x in worst))
    home.ahead.append(s.assumption(dims.any_of(holds, *(x < 0 for x in lasts)), path))
    for known in (*worst, slack):
        facts = facts.with_slack(known)
    return facts


def _simplified(statement: s.Statement, facts: Facts) -> s.Statement:
    """A statement without the selects that the facts decide in its addresses."""
    if not s.is_scalar(statement) and next(_wrapped_indices(statement), None) is None:
        return statement

    def move(access: e.Access) -> e.Access:
        return access._replace(offset=facts.simplified(access.offset))

    def change(node: e.Expr) -> e.Expr:
        if node.op == "index":
            return e.index(facts.simplified(node.data))
        return e.load(move(node.access)) if node.op == "load" else node

    if isinstance(statement, s.Assign):
        return statement.rewritten(change)
    return statement.rewritten(change, move) if type(statement) is s.Stage else statement
