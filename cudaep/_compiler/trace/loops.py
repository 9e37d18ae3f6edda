"""Tracing a loop's body until what is assumed of the carried values holds for the next trip too."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cudaep import _primitives as p
from cudaep._compiler.trace import branches, forms, views
from cudaep._compiler.trace.builder import Builder
from cudaep._compiler.trace.ir import PACK_LIMIT, Carry, Held, Loop, Op, Region, TaggedUnion, Traced, sources, traced
from cudaep._dtypes import BOOL, INT32, INT64, DType
from cudaep._errors import UncompilableError
from cudaep._graph import MAP
from cudaep._ops.bodies import Iteration
from cudaep._ops.operands import flattened
from cudaep._primitives import Dim, Shape, Sym, Tensor, dims

_MOST_TRIPS = 2**48
"""Days of running. The bound keeps index arithmetic on the trip number provably free of overflow."""

_MOST_PASSES, _MOST_PASSES_IN_A_NEST = 12, 1000
"""Each pass over a loop traces the loops in it anew, so their passes multiply."""

_MOST_BYTES_AHEAD = 1 << 26
"""Scan outputs are sized from a constant trip count only up to this. M is often just the largest int64."""


Rows = Sequence[Tensor | TaggedUnion] | None


class Trip(NamedTuple):
    """The results of one trip of a body. `rows` is None if it always faults."""

    proceed: Tensor | None
    state: list[Traced]
    rows: Rows


Body = Callable[[Dim, list[Traced]], Trip]


@dataclass
class _Guess:
    """The assumptions about one carried value. Each pass can only weaken them, so the passes end.

    With a `step` it is no variable: it moves by so much on each trip, and 0 means that it never changes.
    """

    name: str
    first: Traced
    step: int | None = None
    may_have_step: bool = True
    varying: dict[tuple[int, int], int] = field(default_factory=dict)
    """(tensor, axis) to a group of dimensions that change together, across all the carried values."""
    in_memory: set[int] = field(default_factory=set)


def trace_loop(
    builder: Builder,
    loop: Loop,
    state: Sequence[Traced],
    body: Body,
    is_exact: bool = False,
    model: Iteration | None = None,
    invariant: Collection[int] = (),
) -> list[Traced]:
    """Record a loop, and give its final state followed by its scan outputs.

    The body is first traced as if every carried value kept its shape. If the next state shows that one changes its
    shape, or only counts, or never changes, the body is traced again on that assumption, until a pass confirms what it
    assumed. One that changes its rank, or fills an optional, becomes a union of all that it can be.

    `is_exact` says that the limit is the length of some tensor, so that the scan outputs may be sized from it. `model`
    is None for a loop inside an operator. `invariant` lists the carried values that are known never to change.
    """
    names = [value.name for value in model.carried_inputs] if model else [""] * len(state)
    guesses = [
        _Guess(f"the carried value '{name}'", first, 0 if k in invariant else None)
        for k, (name, first) in enumerate(zip(names, state, strict=True))
    ]
    first_rows: Rows = None
    start = dims.newest(dims.symbol(0, 0))
    if not builder.region.loop_depth:
        builder.passes = itertools.count()
    for number in range(_MOST_PASSES):
        if next(builder.passes) > _MOST_PASSES_IN_A_NEST:
            raise UncompilableError("its loops are nested too deeply for their carried values to settle")
        attempt = _Pass(builder, loop, guesses, start)
        with builder.inside(loop.body):
            try:
                trip = body(loop.trip.as_dim(), attempt.state)
                first_rows = first_rows if number else rows_of_first(builder, trip, body, attempt.state)
                following = [
                    forms.match(builder, new, old, guess.name)
                    for new, old, guess in zip(trip.state, attempt.state, guesses, strict=True)
                ]
                settled = attempt.holds(following)
                if settled:
                    attempt.close(following, trip, is_exact, model, first_rows)
            finally:
                loop.body.is_open = False
        if settled:
            return attempt.results()
        for guess, new in zip(guesses, following, strict=True):
            guess.first = forms.match(builder, guess.first, new, guess.name)
            loop.has_unions |= isinstance(new, TaggedUnion)
    raise UncompilableError(f"the shapes of its carried values do not settle in {_MOST_PASSES} passes")


def first_trip(builder: Builder, body: Body, state: Sequence[Traced]) -> Trip:
    """The results of trip 0, for their forms alone. It is traced into a region that is no part of the program."""
    with builder.inside(region := Region(builder.region)):
        try:
            return body(0, list(state))
        finally:
            region.is_open = False


def rows_of_first(builder: Builder, trip: Trip, body: Body, state: Sequence[Traced]) -> Rows:
    """The rows that the first trip would give, from a `trip` of any number. That number may settle their ranks."""
    has_unions = any(isinstance(row, TaggedUnion) for row in trip.rows or ())
    return first_trip(builder, body, state).rows if has_unions else trip.rows


class _Pass:
    """One trace of the body, under the current guesses."""

    def __init__(self, builder: Builder, loop: Loop, guesses: list[_Guess], start: int) -> None:
        self._start = start
        self._builder, self._loop, self._guesses = builder, loop, guesses
        self._outer = builder.region
        conditions = loop.enter.as_dim(), loop.limit is None or loop.limit > 0
        loop.body, loop.carries = Region(builder.region, loop, conditions), []
        most = _MOST_TRIPS if loop.limit is None else min(max(dims.bounds(loop.limit)[1], 1), _MOST_TRIPS)
        loop.trip = builder.declare(Op("carried", (), None, INT64, ()), loop.body)
        loop.trips = builder.declare(Op("result", (), None, INT64, ()), self._outer)
        loop.trip.as_dim((0, most - 1))
        self._trips = loop.trips.as_dim((0, most))
        self._groups: dict[int, Carry] = {}
        self._carries: dict[tuple[int, int], list[Carry]] = {}
        self._outputs: list[Callable[[], Traced]] = []
        self._last_tags: dict[int, int] = {}
        """The member that a union is in the end, if every trip makes it that one and there is sure to be a trip."""
        with builder.inside(loop.body):
            self.state = [self._enter(k, guess) for k, guess in enumerate(guesses)]

    def _carry(self, first: Op, inner: Shape = (), result: Shape = ()) -> Carry:
        ops = Op("carried", (), None, first.dtype, inner), Op("result", (), None, first.dtype, result)
        carry = Carry(self._builder.declare(ops[0], self._loop.body), first, ops[0], ops[1])
        ops[0].detail = self._builder.declare(ops[1], self._outer).detail = carry
        self._loop.carries.append(carry)
        return carry

    def _carry_dim(self, first: Dim, most: int = dims.MAX_EXTENT) -> Carry:
        with self._builder.inside(self._outer):
            _require_extent(first, most)
            carry = self._carry(self._builder.scalar(first, INT64))
        carry.inner.as_dim((0, most))
        carry.result.as_dim((0, most))
        return carry

    def _enter(self, k: int, guess: _Guess) -> Traced:
        if guess.step is not None:
            return _stepped(guess, self._loop.trip.as_dim())
        tensors = []
        for leaf, first in enumerate(forms.leaves(guess.first)):
            inner, result = list(first.shape), list(first.shape)
            for axis, dim in enumerate(first.shape):
                if (group := guess.varying.get((leaf, axis))) is not None:
                    if group not in self._groups:
                        self._groups[group] = self._carry_dim(dim)
                    inner[axis], result[axis] = self._groups[group].inner.as_dim(), self._groups[group].result.as_dim()
            if dims.is_static(inner) and 0 < first.count <= PACK_LIMIT and leaf not in guess.in_memory:
                with self._builder.inside(self._outer):
                    carries = [self._carry(x) for x in views.elements(self._builder, first)]
                tensors.append(views.pack(self._builder, [carry.inner for carry in carries], first.shape))
            else:
                carries = [self._carry(first, tuple(inner), tuple(result))]
                tensors.append(carries[0].inner)
            self._carries[k, leaf] = carries
        return forms.rebuild(guess.first, tensors)

    def holds(self, following: list[Traced]) -> bool:
        """Whether the guesses hold for the next trip. Those that do not are weakened."""
        held, groups = True, dict[Any, int]()
        for guess, old, new in zip(self._guesses, self.state, following, strict=True):
            step = self._step(guess, old, new)
            if guess.step is not None:
                if step != guess.step:
                    guess.step, guess.may_have_step, held = None, False, False
                continue
            if step is not None and guess.may_have_step:
                guess.step, guess.varying, held = step, {}, False
            elif forms.structure(old) != forms.structure(new):
                guess.varying, guess.in_memory, held = {}, set(), False
                if isinstance(new, TaggedUnion) and (tag := forms.tag_among(old, new)) != new.tag:
                    guess.varying[0, 0] = groups.setdefault((tag, new.tag), len(groups))
            else:
                held &= self._shapes_hold(guess, old, new, groups)
        return held and len(groups) == len(self._groups)

    def _shapes_hold(self, guess: _Guess, old: Traced, new: Traced, groups: dict[Any, int]) -> bool:
        held = True
        for leaf, (before, after) in enumerate(forms.paired(old, new)):
            for axis, pair in enumerate(zip(before.shape, after.shape, strict=True)):
                known = (leaf, axis) in guess.varying
                if known or pair[0] != pair[1]:
                    guess.varying[leaf, axis] = groups.setdefault(pair, len(groups))
                    held &= known
            if before.kind == "pack" and before.count > 4 and after.kind not in ("pack", "constant"):
                guess.in_memory.add(leaf)
                held = False
        return held

    def _step(self, guess: _Guess, old: Traced, new: Traced) -> int | None:
        if forms.same(old, new):
            return 0
        if not (isinstance(old, Op) and isinstance(new, Op) and old.dtype in (INT64, INT32)):
            return None
        if (old.dtype, old.shape) != (new.dtype, new.shape) or old.count != 1:
            return None
        (before,), (after,) = views.elements(self._builder, old), views.elements(self._builder, new)
        if after.kind == "map" and after.detail == "add" and after.args[0] is before:
            step = after.args[1].as_dim()
        else:
            step = after.as_dim() - before.as_dim()
        return step if isinstance(step, int) and abs(step) < 2**31 else None

    def close(
        self, following: list[Traced], trip: Trip, is_exact: bool, model: Iteration | None, first_rows: Rows
    ) -> None:
        """Complete the loop from a pass that has held: the next values, the condition and the scan outputs."""
        builder, loop = self._builder, self._loop
        loop.proceed = builder.scalar(1, BOOL) if trip.proceed is None else traced(trip.proceed)
        sizes = {carry.inner.as_dim(): carry for carry in self._groups.values()}
        leaves = list(map(forms.leaves, following))
        for (k, leaf), carries in self._carries.items():
            new = leaves[k][leaf]
            if carries[0].inner.shape:
                carries[0].next = new
                for inner, dim in zip(carries[0].inner.shape, new.shape, strict=True):
                    if inner in sizes:
                        _require_extent(dim, dims.MAX_EXTENT)
                        sizes[inner].next = builder.scalar(dim, INT64)
            else:
                for carry, element in zip(carries, views.elements(builder, new), strict=True):
                    carry.next = element
        counted = all(x.value is not None and x.value for x in (loop.enter, loop.proceed)) and loop.limit is not None
        if trip.rows is None and model is not None:
            rows = [model.row_after_no_trips(k, None) for k in range(len(model.scan_outputs))]
            self._outputs = [_deferred(self._outer_empty(dtype, (0, *shape))) for dtype, shape in rows]
        for index, given in enumerate(trip.rows or ()):
            row = given if isinstance(given, TaggedUnion) else traced(given)
            if isinstance(row, TaggedUnion):
                assert model is not None
                self._collect_union(row, model, index, first_rows)
            elif model is not None and not all(map(self._is_from_outside, row.shape)):
                self._collect_checked(row, model, index, first_rows)
            elif loop.path == MAP and not all(map(self._is_invariant, row.shape)):
                self._outputs.append(_deferred(self._collect_flat(row)))
            else:
                self._collect(row, counted, is_exact)
            loop.collected.append(Held(row, None, loop.carries[-1:]))
        loop.state = [Held(value, guess.step, []) for value, guess in zip(self.state, self._guesses, strict=True)]
        for (k, _), carries in self._carries.items():
            loop.state[k].carries.extend(carries)
        if counted and isinstance(loop.limit, int):
            self._trips = max(loop.limit, 0)
        if all(not isinstance(x, Sym) and x for x in loop.body.conditions):
            tags = {k: x.tag for k, x in enumerate(following) if isinstance(x, TaggedUnion)}
            self._last_tags = {k: tag for k, tag in tags.items() if isinstance(tag, int)}

    def _is_from_outside(self, dim: Dim) -> bool:
        """Whether `dim` is known after no trips as well. What the body computes is not, even if it is hoisted."""
        return dims.newest(dim) < self._start and self._builder.is_visible(dim, self._outer)

    def _is_invariant(self, dim: Dim) -> bool:
        is_outer = all(x.region.depth < self._loop.body.depth for x in sources([dim]))
        return is_outer and self._builder.is_visible(dim, self._outer)

    def _collect(self, row: Op, counted: bool, is_exact: bool) -> None:
        loop, trip = self._loop, self._loop.trip.as_dim()
        small = isinstance(loop.limit, int) and loop.limit * max(row.count, 1) * row.dtype.itemsize <= _MOST_BYTES_AHEAD
        if loop.limit is not None and (small or (counted and is_exact)):
            shape = (dims.maximum(loop.limit, 0), *row.shape)
            carry = self._carry(self._outer_empty(row.dtype, shape), shape, shape)
            carry.next = traced(p.scatter(carry.inner, [loop.trip], row))
            self._outputs.append(lambda: carry.result if counted else p.narrow(carry.result, 0, 0, self._trips))
        else:
            first = self._outer_empty(row.dtype, (0, *row.shape))
            carry = self._carry(first, (trip, *row.shape), (loop.trips.as_dim(), *row.shape))
            carry.next = traced(p.concat([carry.inner, p.unsqueeze(row, [0])], 0))
            self._outputs.append(_deferred(carry.result))

    def _after_no_trips(self, model: Iteration, index: int, inferred: Op | None) -> Shape:
        """The shape that a scan output's rows have if there are none."""
        known = model.row_after_no_trips(index, inferred)[1]
        pairs = zip(known if inferred is None else inferred.shape, known, strict=True)
        return tuple(dim if self._is_from_outside(dim) else fallback for dim, fallback in pairs)

    def _collect_checked(self, row: Op, model: Iteration, index: int, first_rows: Rows) -> None:
        """Collect a row whose shape the body computes, with a check that it is the same on every trip."""
        trip = self._loop.trip.as_dim()
        first = first_rows[index] if first_rows else None
        inferred = first if isinstance(first, Op) and first.rank == row.rank else row
        sizes = list(map(self._carry_dim, self._after_no_trips(model, index, inferred)))
        earlier = tuple(size.inner.as_dim() for size in sizes)
        same = dims.any_of(dims.equal(trip, 0), dims.all_of(*map(dims.equal, earlier, row.shape)))
        model.require_same_row(same, index, Op("empty", (), None, row.dtype, earlier), row)
        for size, dim in zip(sizes, row.shape, strict=True):
            _require_extent(dim, dims.MAX_EXTENT)
            size.next = self._builder.scalar(dim, INT64)
        flat, shape = self._collect_flat(row), [size.result.as_dim() for size in sizes]
        self._outputs.append(lambda: p.reshape(flat, (self._trips, *shape)))

    def _collect_union(self, row: TaggedUnion, model: Iteration, index: int, first_rows: Rows) -> None:
        """Collect a row whose rank shows only at run time, with a check that its shape is the same on every trip."""
        builder, members = self._builder, list(map(traced, row.members))
        if len({x.dtype for x in members}) > 1:
            raise UncompilableError(f"the scan output '{model.scan_outputs[index].name}' changes its type")
        sizes = [[self._carry_dim(0) for _ in x.shape] for x in forms.leaves(row)]
        for x, own in zip(forms.leaves(row), sizes, strict=True):
            for size, dim in zip(own, x.shape, strict=True):
                _require_extent(dim, dims.MAX_EXTENT)
                size.next = builder.scalar(dim, INT64)
        (tag, _), *shapes = sizes
        earlier = forms.union(tag.inner.as_dim(), members)
        for (j, before), (k, now) in itertools.product(enumerate(shapes), enumerate(members)):
            shape = tuple(size.inner.as_dim() for size in before)
            applies = dims.all_of(self._loop.trip.as_dim() > 0, earlier.holds(j), row.holds(k))
            same = j == k and dims.all_of(*map(dims.equal, shape, now.shape))
            model.require_same_row(
                dims.any_of(dims.negate(applies), same), index, Op("empty", (), None, now.dtype, shape), now
            )
        elements = branches.trace_value(builder, lambda: flattened(traced(forms.member(builder, row))))
        flat, first = self._collect_flat(traced(elements)), first_rows[index] if first_rows else None
        unmade = self._after_no_trips(model, index, first if isinstance(first, Op) else None)

        def rows() -> Tensor:
            if builder.decide(dims.equal(self._trips, 0)):
                return p.full((0, *unmade), 0, flat.dtype)
            last = forms.position(builder, forms.union(tag.result.as_dim(), members))
            return p.reshape(flat, (self._trips, *(size.result.as_dim() for size in shapes[last])))

        self._outputs.append(lambda: branches.trace_value(builder, rows))

    def _collect_flat(self, row: Op) -> Op:
        """The elements of all the trips' rows, one after another."""
        total = self._carry_dim(0, _MOST_TRIPS)
        carry = self._carry(self._outer_empty(row.dtype, (0,)), (total.inner.as_dim(),), (total.result.as_dim(),))
        carry.next = traced(p.concat([carry.inner, flattened(row)], 0))
        total.next = self._builder.scalar(carry.next.shape[0], INT64)
        return carry.result

    def _outer_empty(self, dtype: DType, shape: Shape) -> Op:
        with self._builder.inside(self._outer):
            return views.empty(self._builder, dtype, shape)

    def results(self) -> list[Traced]:
        """Record the completed loop, and give its final state and its scan outputs."""
        self._builder.append(
            Op("loop", (), self._loop, BOOL, (), [] if self._loop.limit is None else [self._loop.limit])
        )
        state = [self._leave(k, guess) for k, guess in enumerate(self._guesses)]
        return [*state, *(output() for output in self._outputs)]

    def _leave(self, k: int, guess: _Guess) -> Traced:
        if guess.step is not None:
            return _stepped(guess, self._trips)
        tensors = []
        for leaf, first in enumerate(forms.leaves(guess.first)):
            results = [carry.result for carry in self._carries[k, leaf]]
            tensors.append(results[0] if results[0].shape else views.pack(self._builder, results, first.shape))
        value = forms.rebuild(guess.first, tensors)
        return value.members[self._last_tags[k]] if isinstance(value, TaggedUnion) and k in self._last_tags else value


def _deferred(x: Tensor) -> Callable[[], Tensor]:
    return lambda: x


def _stepped(guess: _Guess, trips: Dim) -> Traced:
    if not guess.step:
        return guess.first
    first = traced(guess.first)
    return first + p.cast(p.scalar(trips * guess.step, INT64), first.dtype)


def _require_extent(dim: Dim, most: int) -> None:
    p.require(dim <= most, "a dimension that changes has reached {}, and compiled code allows {}", dim, most)
