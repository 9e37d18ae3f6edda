"""The walk that turns each scheduled operation into statements."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from cudaep._compiler.lower import block_products, formulas, products, scans, sorting, updates
from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.descriptions import describe_check, spec_of
from cudaep._compiler.lower.expressions import Buffer, Variable
from cudaep._compiler.lower.places import Order, Place, dense, domain, row_major, stage_axes, temporary
from cudaep._compiler.lower.schedule import Schedule
from cudaep._compiler.lower.values import Values, natural_order
from cudaep._compiler.program import Spec, Watched
from cudaep._compiler.trace import forms, freezing
from cudaep._compiler.trace.ir import Branch, Held, Loop, Op, Region, Traced, flatten
from cudaep._devices import cancellation
from cudaep._dtypes import BOOL, INT64
from cudaep._graph import MAP
from cudaep._primitives import dims
from cudaep._primitives.randomness import INSTANCE_DISTANCE, LAST_START

_TYPICAL_TRIPS = 100


def lower(
    root: Region, parameters: Sequence[Op], results: Sequence[Traced], is_gpu: bool, typical: Mapping[Op, int]
) -> s.Lowered:
    """The statements of a traced program, which is used up: its symbols come to stand for the new variables."""
    outputs = forms.all_leaves(results)
    for loop in (op.detail for op in flatten(root) if op.kind == "loop"):
        loop.activity = freezing.activity(loop)
    return _Lowering(Schedule(root, outputs), is_gpu, typical).program(
        root, parameters, outputs, tuple(map(spec_of, results))
    )


class _Lowering:
    """One walk over a traced program, in its order."""

    def __init__(self, schedule: Schedule, is_gpu: bool, typical: Mapping[Op, int]) -> None:
        self._schedule, self._values = schedule, Values(schedule, is_gpu, typical)
        self._emit, self._read, self._variable = self._values.emit, self._values.read, self._values.variable
        self._draws: dict[tuple[str, float | None], Variable] = {}
        self._restacks: dict[Op, updates.Restack] = {}
        self._delivered = 0
        self._resets: defaultdict[Region, s.Block] = defaultdict(list)
        """For a body, what must precede its loop so that its invariant work is done again."""

    def program(
        self, root: Region, parameters: Sequence[Op], outputs: Sequence[Op], specs: tuple[Spec, ...]
    ) -> s.Lowered:
        self._delivered = len(outputs)
        self._region(root)
        numbers, buffers = self._deliver(outputs, 0)
        self._emit(s.Finish([*numbers, *map(e.variable, self._draws.values())], buffers, 0, specs))
        given = [*map(self._variable, parameters), *self._draws.values()]
        return s.Lowered(self._values.block, given, list(self._draws), self._values.contents)

    def _deliver(self, tensors: Sequence[Op], first: int) -> tuple[list[e.Expr], list[Buffer]]:
        """The shapes that are known only at run time, and row-major buffers."""
        buffers: list[Buffer] = []
        numbers: list[e.Expr] = []
        for position, op in enumerate(tensors, first):
            buffer = temporary(op.dtype, op.shape)
            if buffer.size is None:
                numbers += map(e.index, op.shape)
            else:
                buffer.kind, buffer.position = "output", position
            self._hand_over([(buffer, op, row_major(op.rank))])
            buffers.append(buffer)
        return numbers, buffers

    def _report(self, op: Op) -> None:
        watch, values, trips = op.detail
        numbers, buffers = self._deliver(op.args, self._delivered)
        watched = Watched(watch.path, watch.names, watch.ends_trip, watch.among, watch.appended)
        self._emit(
            s.WatchReport([e.index(trips), *numbers], buffers, self._delivered, tuple(map(spec_of, values)), watched)
        )
        self._delivered += len(buffers)

    def _region(self, region: Region) -> None:
        ops = [op for op in region.ops if op in self._schedule.live]
        for op in ops:
            if op.kind == "concat" and op not in self._schedule.inlined and (found := updates.Restack.find(op)):
                self._restacks.update(dict.fromkeys([op, *found.pieces], found))
        computed = (op for op in ops if op in self._restacks or not self._costs_nothing(op))
        for body, run in itertools.groupby(computed, lambda op: None if op in self._restacks else op.invariant_in):
            if body is None:
                self._ops(run)
            else:
                self._on_first_arrival(list(run), body)

    def _costs_nothing(self, op: Op) -> bool:
        return op in self._schedule.inlined or op.kind in ("dim", "empty")

    def _on_first_arrival(self, ops: Sequence[Op], body: Region) -> None:
        """Compute `ops` under a flag. Later trips of the loop find their results where they were left."""
        values, outer, is_first = self._values, self._values.block, Variable(BOOL)
        values.block = []
        self._ops(ops)
        block, values.block = values.block, outer
        if not block:
            return
        self._emit(s.If(e.variable(is_first), [[*block, s.Assign([is_first], [e.literal(0, BOOL)])], []], is_rare=True))
        # Without these the results would be live from the start of the program.
        written = dict.fromkeys(x for statement in s.every(block) for x in statement.kills)
        scalars = [x for x in written if isinstance(x, Variable)]
        self._resets[body] += [s.Reserve(x, (0,)) for x in written if isinstance(x, Buffer)]
        zeros = [e.literal(0, x.dtype) for x in scalars]
        self._resets[body].append(s.Assign([is_first, *scalars], [e.literal(1, BOOL), *zeros]))

    def _ops(self, ops: Iterable[Op]) -> None:
        for op in ops:
            cancellation.poll()
            self._values.current = None if op.kind in ("loop", "if") else op
            if op in self._restacks and (place := self._restacks[op].lower(self._values, op)):
                self._values.places[op] = place
            elif not self._costs_nothing(op):
                self._op(op)
        self._values.current = None

    def _op(self, op: Op) -> None:
        match op.kind:
            case "check":
                self._emit(s.Guard(s.Check(op.detail.condition, op.detail.reported, describe_check(op.detail))))
            case "report":
                self._report(op)
            case "loop":
                self._loop(op.detail)
            case "if":
                self._branch(op.args[0], op.detail, op.origin)
            case "draw":
                counter = self._draws.setdefault(op.detail, Variable(INT64))
                now = e.variable(counter)
                self._emit(s.Assign([self._variable(op), counter], [e.apply("cast", op.dtype, now), _plus_one(now)]))
            case "reduce":
                self._reduce(op)
            case "input":
                self._input(op)
            case _ if not op.shape:
                self._emit(s.Assign([self._variable(op)], [self._values.compute(op)]))
            case _:
                self._values.places[op] = self._tensor(op)

    def _input(self, op: Op) -> None:
        size = temporary(op.dtype, op.shape).size or 0
        place = dense(Buffer("input", op.dtype, size, op.detail), op.shape, row_major(op.rank))
        if op.shape:
            self._values.places[op] = place
        else:
            self._emit(s.Assign([self._variable(op)], [e.load(place.at(()))]))

    def _tensor(self, op: Op) -> Place:
        values = self._values
        match op.kind:
            case "pointwise":
                return formulas.pointwise(values, op)
            case "dot":
                return products.dot(values, op)
            case "block_dot":
                return block_products.block_dot(values, op)
            case "scatter" if op not in self._schedule.selected:
                return updates.scatter(values, op)
            case "concat" if place := updates.append(values, op):
                return place
            case "cumulative":
                return scans.cumulative(values, op)
            case "reshape":
                (source,) = op.args
                reused = values.place(source).reshaped(source.shape, op.shape)
                return reused or dense(values.whole(source, row_major(source.rank)), op.shape, row_major(op.rank))
            case "argsort":
                return sorting.argsort(values, op)
        return values.copy(op, row_major(op.rank) if op.kind == "dense" else values.order(op))

    def _reduce(self, op: Op) -> None:
        (source,), (how, axes) = op.args, op.detail
        extents, index = domain(source.shape)
        value = self._read(source, index)
        target: e.Access | Variable
        if not op.shape:
            target = self._variable(op)
        else:
            kept = [axis for axis in range(source.rank) if axis not in axes]
            order = tuple(kept.index(axis) for axis in natural_order(value, source.shape) if axis in kept)
            self._values.places[op] = self._values.allocate(op.dtype, op.shape, self._schedule.orders.get(op, order))
            target = self._values.places[op].at([index[axis] for axis in kept])
        self._emit(s.Stage(extents, reduction=s.Reduction(how, stage_axes(source.shape, axes), value, target)))

    def _hand_over(self, moves: Sequence[tuple[Buffer, Op, Order]]) -> None:
        """Give buffers new contents, all at once: one's old contents may be another's new."""
        homes = {buffer for buffer, _, _ in moves}
        copies: list[s.Statement] = []
        for buffer, op, order in moves:
            if op.kind == "empty" or op.count == 0:
                copies.append(s.Reserve(buffer, op.shape))
            elif (source := self._values.whole(op, order)) is not buffer:
                if source in homes:
                    self._emit(s.Copy(spare := Buffer("temporary", op.dtype, source.size), source, op.shape))
                    source = spare
                copies.append(s.Copy(buffer, source, op.shape))
        for copy in copies:
            self._emit(copy)

    def _assign(self, pairs: Sequence[tuple[Op | Variable, e.Expr]]) -> None:
        if pairs:
            targets = [self._variable(x) if isinstance(x, Op) else x for x, _ in pairs]
            self._emit(s.Assign(targets, [value for _, value in pairs]))

    def _loop(self, loop: Loop) -> None:
        live = [carry for carry in loop.carries if carry.inner in self._schedule.live]
        scalars = [carry for carry in live if not carry.inner.shape]
        tensors = [(c, temporary(c.inner.dtype, c.inner.shape), self._schedule.order(c)) for c in live if c.inner.shape]
        going, trip = Variable(BOOL), e.variable(self._variable(loop.trip))
        self._hand_over([(home, carry.first, order) for carry, home, order in tensors])
        self._assign([(loop.trip, e.index(0)), (going, self._read(loop.enter))])
        self._assign([(carry.inner, self._read(carry.first)) for carry in scalars])
        with self._values.nested() as body:
            for carry, home, order in tensors:
                self._values.places[carry.inner] = dense(home, carry.inner.shape, order)
            self._instance(loop) if loop.path == MAP else self._region(loop.body)
            self._hand_over([(home, carry.next, order) for carry, home, order in tensors])
            control: list[tuple[Op | Variable, e.Expr]] = [
                (loop.trip, _plus_one(trip)),
                (going, self._read(loop.proceed)),
            ]
            self._assign(control + [(carry.inner, self._read(carry.next)) for carry in scalars])
        self._values.block += self._resets.pop(loop.body, [])
        condition = e.variable(going)
        passes = _TYPICAL_TRIPS if loop.limit is None else max(min(dims.bounds(loop.limit)[1], _TYPICAL_TRIPS), 0)
        if loop.limit is not None:
            condition = e.apply("bitwise_and", BOOL, condition, e.apply("less", BOOL, trip, e.index(loop.limit)))
        homes: dict[Op, s.Resource] = {carry.inner: self._variable(carry.inner) for carry in scalars}
        homes |= {carry.inner: home for carry, home, _ in tensors}
        state, rows = ([_loop_value(x, homes) for x in values] for values in (loop.state, loop.collected))
        lowered = s.While(condition, body, loop.path, self._variable(loop.trip), loop.limit, passes, state, rows)
        lowered.activity = None if loop.activity is None else self._variable(loop.activity)
        if not loop.proceed.value:
            lowered.going = going
        elif loop.enter.value and loop.limit is not None:
            lowered.trips = dims.maximum(loop.limit, 0)
        self._emit(lowered)
        self._assign([(loop.trips, trip), *((carry.result, self._read(carry.inner)) for carry in scalars)])
        for carry, home, order in tensors:
            self._values.places[carry.result] = dense(home, carry.result.shape, order)

    def _instance(self, loop: Loop) -> None:
        """The body of a `Map`, in which each random node starts a series of the instance's own."""
        outer, self._draws = self._draws, {}
        self._region(loop.body)
        own, self._draws = self._draws, outer
        distance = e.expr("multiply", INT64, [e.variable(self._variable(loop.trip)), e.index(INSTANCE_DISTANCE)])
        for node, counter in own.items():
            start = e.expr("add", INT64, [e.variable(outer.setdefault(node, Variable(INT64))), distance])
            self._values.block.insert(
                0, s.Assign([counter], [e.apply("bitwise_and", INT64, start, e.index(LAST_START))])
            )

    def _branch(self, condition: Op, branch: Branch, origin: str | None) -> None:
        live = [merge for merge in branch.merges if merge.result in self._schedule.live]
        tensors = [
            (m, temporary(m.result.dtype, m.result.shape), self._schedule.order(m)) for m in live if m.result.shape
        ]
        arms = []
        for side, region in enumerate(branch.regions):
            with self._values.nested() as block:
                self._region(region)
                # An arm that always faults gives nothing. Its results would be live from the start of the program.
                block += [s.Reserve(home, (0,)) for m, home, _ in tensors if side not in m.values]
                self._hand_over([(home, m.values[side], order) for m, home, order in tensors if side in m.values])
                self._assign(
                    [(m.result, self._read(m.values[side])) for m in live if side in m.values and not m.result.shape]
                )
            arms.append(block)
        self._emit(s.If(self._read(condition), arms, origins=frozenset([origin] if origin else [])))
        for merge, home, order in tensors:
            self._values.places[merge.result] = dense(home, merge.result.shape, order)


def _loop_value(held: Held, homes: dict[Op, s.Resource]) -> s.LoopValue:
    return s.LoopValue(spec_of(held.value), held.step, [homes[x.inner] for x in held.carries if x.inner in homes])


def _plus_one(value: e.Expr) -> e.Expr:
    return e.apply("add", INT64, value, e.index(1))
