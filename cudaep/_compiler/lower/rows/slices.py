"""The loop around a `Rows`. Each of its passes is a slice of the work, short enough for a run to be stopped after it.

A wide loop's slice takes all rows some trips on. A slice of independent trips is some of the trips, or if their own
loops may be long, as much of them as fits: the groups are then suspended, and go on in the next slice.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from cudaep._compiler.lower import costs, speculation
from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.costs import Machine
from cudaep._compiler.lower.expressions import ALIGNMENT, Access, Buffer, Expr, Variable
from cudaep._compiler.lower.places import domain, temporary
from cudaep._compiler.lower.rows import scalarising, tiling, workers
from cudaep._compiler.lower.rows.dependence import Body, RowAxis
from cudaep._compiler.lower.rows.statement import CHECK, DETAILS, FINISHED, Private, Records, Rows, Suspension
from cudaep._compiler.lower.rows.workers import Plan
from cudaep._devices import MOST_CPU_THREADS
from cudaep._dtypes import BOOL, INT64
from cudaep._primitives import Dim, Shape, Sym, dims

_GPU_SLICE, _CPU_SLICE = 1 << 22, 1 << 25
"""In cycles: a few milliseconds."""

LOCAL_BYTES = 24 * 1024
"""The shared memory that a program's groups may declare, and the stack that each may take on a CPU."""

_MOST_PRIVATE_BYTES = 1 << 26
_MOST_ROUNDS = {"thread": 8, "block": 8, "lane": 256, "core": 64}
"""In a slice of suspended groups, how many follow each other on one worker."""

_WORKERS = {"thread": "a thread", "block": "a block", "lane": "a vector lane", "core": "a core"}


def _nested_trips(block: s.Block) -> int | None:
    """The trips that a block's loops make, if all are short and that number is always the same."""
    count = 0
    for x in block:
        inside = [_nested_trips(inner) for inner in x.blocks]
        if None in inside or (isinstance(x, s.If) and any(inside)):
            return None
        if isinstance(x, s.While):
            if not workers.is_short(x):
                return None
            count += int(x.trips or 0) * (x.makes_trips + (inside[0] or 0))
    return count


def _is_bounded(body: Body, plan: Plan, block: s.Block, machine: Machine) -> bool:
    """Whether a group's time for a block is known before the loop, and its inner loops fit a slice."""
    extents = (extent for stage in body.stages for extent in stage.extents)
    if _nested_trips(block) is None or not body.is_invariant(extents):
        return False
    loops: s.Block = [x for x in block if s.has_loops([x])]
    return costs.typical(workers.total(loops, plan.price)) <= _slice(machine)


def _slice(machine: Machine) -> int:
    return _GPU_SLICE if machine.is_gpu else _CPU_SLICE


class _Builder:
    """The statements that take a loop's place: those `before`, and those of a `slice`."""

    def __init__(self, body: Body, plan: Plan, machine: Machine, local_bytes: int) -> None:
        self.body, self.loop, self.plan, self.machine = body, body.loop, plan, machine
        self.local_bytes = local_bytes
        self.before: s.Block = []
        self.slice: s.Block = []
        self.places: dict[Buffer, str] = {}
        self.given = {x for x in body.at_top | body.loop.reads if isinstance(x, Variable)}

    def named(self, dim: Dim, block: s.Block, typical: int | None = None) -> Dim:
        """A variable for a size that is not negative, so that formulas stay short."""
        if not isinstance(dim, Sym):
            return dim
        scalar = tiling.counter(min(dim.high, 2**48), costs.typical(dim) if typical is None else typical)
        block.append(s.Assign([scalar], [e.index(dim)]))
        self.given.add(scalar)
        return scalar.as_dim()

    def reserve(self, buffer: Buffer, shape: Shape) -> Buffer:
        self.before.append(s.Reserve(buffer, shape))
        return buffer

    def private(self, counts: Mapping[Buffer, Dim], groups: Dim, is_suspended: bool) -> dict[Buffer, Private]:
        """Places for the groups' own buffers. The smallest are local."""
        placed = {}
        for buffer, count in sorted(counts.items(), key=lambda item: e.magnitude(item[1]) * item[0].dtype.itemsize):
            line = ALIGNMENT // buffer.dtype.itemsize
            length = (count + line - 1) // line * line
            is_local = isinstance(length, int) and 0 < length * buffer.dtype.itemsize <= self.local_bytes
            self.local_bytes -= int(length) * buffer.dtype.itemsize if is_local else 0
            needs_backing = is_suspended or not is_local
            backing = (
                self.reserve(temporary(buffer.dtype, (groups, length)), (groups, length)) if needs_backing else None
            )
            placed[buffer] = Private(length, backing, is_local)
            local = "shared memory" if self.machine.is_gpu else "the stack"
            self.places[buffer] = local if is_local else "a buffer for each group of rows"
        return placed

    def scalarised(self, block: s.Block, counts: Mapping[Buffer, Dim], row: Dim, rows: Dim) -> s.Block:
        scalars = scalarising.Scalariser(_without_cheap_branches(block), counts, row, rows)
        self.before += scalars.reservations
        self.places |= dict.fromkeys(counts, "registers")
        self.places |= dict.fromkeys(scalarising.in_memory(block, counts), "a buffer for each row")
        return scalars.block

    def extend_outputs(self, trips: Dim) -> None:
        for buffer in self.body.carried_buffers:
            if (row := self.body.appended(buffer)) is not None:
                self.slice.append(s.Reserve(buffer, (trips, *row), fresh=False))

    def run(self, rows: Rows, most_groups: Dim, order: Expr | None, tally: Expr | None, has_tally: bool) -> Rows:
        """Add the `Rows` to the slice, with records if anything is to be read from them."""
        rows = replace(rows, given=frozenset(self.given - set(rows.positions)), threads=self.plan.threads)
        rows.places = self.places
        rows.origins = s.origins_of(self.body.statements)
        if rows.guards or has_tally:
            slots = DETAILS + rows.details if rows.guards or rows.suspension else 0
            if rows.suspension is not None:
                # On lanes each loop and each arm has a mask and a count, and the group has its number of rows.
                masks = 2 * sum(len(x.blocks) for x in s.every(rows.body))
                slots += (len(rows.lasting) + masks + 2) * rows.tile
            shape = (most_groups, 2 + slots)
            rows = replace(rows, records=Records(self.reserve(temporary(INT64, shape), shape), slots, order, tally))
        self.slice.append(rows)
        return rows

    def reduced(self, rows: Rows, how: str, field: int) -> Sym:
        """The least, the largest or the sum of the groups' keys or tallies."""
        assert rows.records is not None
        extents, (at,) = domain((rows.groups,))
        result, value = tiling.counter(FINISHED), e.load(Access(rows.records.buffer, rows.groups * field + at))
        self.slice.append(s.Stage(extents, reduction=s.Reduction(how, tuple(range(len(extents))), value, result)))
        return result.as_dim()

    def raise_fault(self, rows: Rows, key: Dim) -> None:
        """Make the check that the least key's group has failed, on the numbers that it has left."""
        if not rows.guards or rows.records is None:
            return
        start = 2 * rows.groups + key // 2 % rows.groups * rows.records.slots
        numbers = [Variable(INT64) for _ in range(CHECK, DETAILS + rows.details)]
        loads = [e.load(Access(rows.records.buffer, start + CHECK + k)) for k in range(len(numbers))]
        failed, *details = (x.as_dim() for x in numbers)
        block: s.Block = [s.Assign(numbers, loads)]
        for number, check in enumerate((x.check for x in rows.guards), 1):
            holds = dims.negate(dims.equal(failed, number))
            block.append(s.Guard(s.Check(holds, details[: len(check.reported)], check.description)))
        self.slice.append(s.If(e.index(_is_fault(key)), [block, []], is_rare=True))

    def finish(self, rows: Rows, passes: int) -> s.Block:
        each = f"{rows.tile} rows" if rows.tile > 1 and not self.plan.is_scalar else "row"
        words = f"{_WORKERS[rows.worker]} for each {each}"
        return [*self.before, replace(self.loop, body=self.slice, passes=max(passes, 1), trips=None, by_rows=words)]


def _is_fault(key: Dim) -> Dim:
    return dims.all_of(dims.equal(key % 2, 1), key < FINISHED)


def _rounds(groups: Dim, plan: Plan, machine: Machine) -> Dim:
    return (groups + plan.at_once(machine) - 1) // plan.at_once(machine)


def _advance(scalar: Variable, by: Dim) -> Expr:
    return e.index(scalar.as_dim() + by)


def of_rows(body: Body, axes: Sequence[RowAxis], plan: Plan, machine: Machine, local_bytes: int) -> s.Block | None:
    """The statements that run a wide loop by groups of rows, unless one trip could be too long for a slice."""
    build, loop = _Builder(body, plan, machine, local_bytes), body.loop
    tile = tiling.Tile(body, axes, 1 if plan.is_scalar else plan.tile)
    if not _is_bounded(body, plan, tile.block, machine):
        return None
    extents, trip = tuple(axis.extent for axis in axes), loop.trip.as_dim()
    shell = Rows(plan.worker, extents, tile.positions, plan.tile, 0, [], frozenset(), 0, 0)
    whole = {atom: 0 for x in tile.positions for atom in x.as_dim().symbols}
    per_group = build.named(dims.substitute(workers.total(tile.block, plan.price), whole), build.before)
    per_trip = build.named(dims.maximum(per_group * _rounds(shell.groups, plan, machine), 1), build.before)
    most = dims.maximum(_slice(machine) // per_trip, 1)
    count = most if loop.limit is None else dims.minimum(most, loop.limit - trip)
    count = build.named(count, build.slice, min(costs.typical(most), costs.passes(loop)))
    start, end = Variable(INT64), Variable(INT64)
    build.slice.append(s.Assign([start, end], [e.index(trip), e.index(trip + count)]))
    build.given |= {start, end, loop.trip}
    build.extend_outputs(end.as_dim())

    block, kept = _group_of_rows(build, tile, axes, end)
    if plan.is_scalar:
        row: Dim = 0
        for scalar, extent in zip(tile.positions, extents, strict=True):
            row = row * extent + scalar.as_dim()
        block = build.scalarised(block, tile.counts, row, dims.product(extents))
        block = scalarising.hoist_loads(block, loop.trip, tile.positions)
    private = {} if plan.is_scalar else build.private(tile.counts, shell.groups, False)
    build.places = {buffer: build.places[own] for buffer, own in tile.own.items()}
    expected = dims.minimum(count, loop.passes) if loop.going is not None else count
    rows = replace(shell, body=block, private=private, cycles=per_trip * count, expected=per_group * expected)
    made = e.index(trip - start.as_dim())
    tally = None
    if loop.going is not None:
        tally = e.apply("add", INT64, e.index(2 * made.data), e.apply("cast", INT64, e.variable(loop.going)))
    rows = build.run(rows, shell.groups, made, tally or e.index(0), has_tally=tally is not None)

    if loop.going is not None:
        furthest = build.reduced(rows, "maximum", 1)
        build.slice.append(s.Assign([loop.going], [e.apply("cast", BOOL, e.index(furthest % 2))]))
        count = furthest // 2
    if rows.guards:
        key = build.reduced(rows, "minimum", 0)
        count = dims.select(_is_fault(key), key // 2 // rows.groups // len(rows.guards) + 1, count)
    count = build.named(count, build.slice)
    counters = {loop.trip: 1, **body.steps}
    build.slice.append(s.Assign(list(counters), [_advance(x, count * step) for x, step in counters.items()]))
    build.slice.append(s.Spend(count * (loop.makes_trips + (_nested_trips(body.block) or 0))))
    if rows.guards:
        build.raise_fault(rows, key)
    build.slice += [s.Assign(list(kept), [e.load(Access(x, 0)) for x in kept.values()])] if kept else []
    return build.finish(rows, costs.passes(loop) // max(costs.typical(most), 1))


def _group_of_rows(
    build: _Builder, tile: tiling.Tile, axes: Sequence[RowAxis], end: Variable
) -> tuple[s.Block, dict[Variable, Buffer]]:
    """A group's part of a slice, and the buffers in which the first leaves the carried variables."""
    body, loop = build.body, build.loop
    fetch: s.Block = []
    stow: s.Block = []
    for buffer in tile.state:
        source, count = buffer, body.known_count(buffer)
        if buffer in body.at_top and tile.is_common(buffer):
            # One group would write it back while another has yet to read it.
            source = temporary(buffer.dtype, (count,))
            build.slice += [s.Reserve(source, (count,)), tiling.copy_stage(source, buffer, count, frozenset())]
        elif buffer not in body.at_top:
            build.slice.append(s.Reserve(buffer, (count,)))
        fetch += [tile.transfer(buffer, source, is_fetch=True)] if buffer in body.at_top else []
        stow += tile.if_first([tile.transfer(buffer, buffer, is_fetch=False)], buffer)
    kept = {x: build.reserve(temporary(x.dtype, (1,)), (1,)) for x in body.carried}
    stow += tile.if_first([s.Stage((), [s.Store(Access(kept[x], 0), e.variable(x))]) for x in kept])
    condition = e.apply("less", BOOL, e.variable(loop.trip), e.variable(end))
    if loop.going is not None:
        condition = e.apply("bitwise_and", BOOL, e.variable(loop.going), condition)
    trips = replace(loop, condition=condition, body=_naming_rows(tile.block, tile, axes), trips=None)
    return [*fetch, trips, *stow], kept


def _naming_rows(block: s.Block, tile: tiling.Tile, axes: Sequence[RowAxis]) -> s.Block:
    """A block whose checks on a row's values say which row it is."""

    def named(statement: s.Statement) -> s.Statement:
        if statement.blocks:
            return s.with_blocks(statement, lambda inner: list(map(named, inner)))
        if not isinstance(statement, s.Guard) or (problem := (check := statement.check).description.problem) is None:
            return statement
        at = [x.as_dim() for x, axis in zip(tile.positions, axes, strict=True) if axis.decides(statement)]
        if not at:
            return statement
        first = len(check.reported) - len(check.description.loops)
        numbers = [piece for k in range(len(at)) for piece in (",", first + k)][1:]
        where = (" (in row ", *numbers, ")") if len(at) == 1 else (" (in row [", *numbers, "])")
        description = check.description._replace(problem=(*problem, *where))
        return s.Guard(s.Check(check.condition, [*check.reported, *at], description))

    return list(map(named, block))


def own_buffers(body: Body) -> dict[Buffer, Dim]:
    """The buffers that each of a loop's independent trips has for itself, with their numbers of elements."""
    return {x: body.known_count(x) for x in body.buffers if x not in body.carried_buffers}


def of_trips(body: Body, plan: Plan, machine: Machine, local_bytes: int) -> s.Block:
    """The statements that run a loop's independent trips as rows."""
    build, loop, counts = _Builder(body, plan, machine, local_bytes), body.loop, own_buffers(body)
    assert loop.limit is not None
    bounded, at_once = _is_bounded(body, plan, body.block, machine), plan.at_once(machine)
    per_group = workers.total(body.block, plan.price if bounded else lambda x: costs.typical(plan.price(x)))
    per_group = build.named(dims.maximum(per_group, 1), build.before)
    rounds = dims.maximum(_slice(machine) // per_group, 1) if bounded else _MOST_ROUNDS[plan.worker]
    if not machine.is_gpu:  # Each core has a slice's time for its groups.
        rounds = dims.maximum(rounds, dims.minimum(MOST_CPU_THREADS * _CPU_SLICE // per_group, MOST_CPU_THREADS))
    in_memory = scalarising.in_memory(body.block, counts) if plan.is_scalar else counts
    row_bytes = dims.maximum(dims.total(counts[x] * x.dtype.itemsize for x in in_memory), 8)
    fitting = dims.maximum(min(_MOST_PRIVATE_BYTES, machine.memory_limit // 8) // row_bytes, 1)
    room = dims.minimum(rounds * at_once * plan.tile, fitting)
    most = dims.minimum(room, dims.maximum(loop.limit, 0))
    most = build.named(most, build.before, min(costs.typical(room), costs.passes(loop)))
    most_groups = (most + plan.tile - 1) // plan.tile

    first, is_first = tiling.counter(2**48, typical=0), Variable(BOOL)
    build.before.append(s.Assign([first, is_first], [e.index(0), e.literal(1, BOOL)]))
    build.given.add(first)
    start = 0 if most == loop.limit else first.as_dim()
    count = build.named(dims.minimum(most, loop.limit - start), build.slice, costs.typical(most))
    build.extend_outputs(start + count)
    trip = loop.trip.as_dim()
    counted = s.Assign(list(body.steps), [_advance(x, trip * step) for x, step in body.steps.items()])
    block = [*([counted] if body.steps else []), *_without_copies(body.block[:-1])]  # The last counts the trip.
    block = build.scalarised(block, counts, trip - start, most) if plan.is_scalar else block
    private = {} if plan.is_scalar else build.private(counts, most_groups, not bounded)
    rows = Rows(plan.worker, (count,), [loop.trip], plan.tile, start, block, frozenset(), 0, 0, private=private)
    waves = _rounds(rows.groups, plan, machine)
    rows = replace(rows, cycles=per_group * waves if bounded else _slice(machine), expected=per_group)
    if not bounded:
        rows = replace(rows, suspension=Suspension(_slice(machine) // dims.maximum(waves, 1), is_first))
    rows = build.run(rows, most_groups, None, None, has_tally=not bounded)

    key = build.reduced(rows, "minimum", 0) if rows.records else FINISHED
    is_done = dims.equal(key, FINISHED)
    finished = build.named(dims.select(is_done, count, key // 2 * plan.tile), build.slice)
    trips = dims.select(is_done, count, 0) * loop.makes_trips
    trips += finished * (_nested_trips(body.block) or 0) if bounded else build.reduced(rows, "add", 1)
    following = [e.index(start + finished), e.index(start + dims.select(is_done, count, 0))]
    spent = build.named(trips, build.slice)
    build.slice.append(s.Assign([loop.trip, first, is_first], [*following, e.apply("cast", BOOL, e.index(is_done))]))
    build.slice.append(s.Spend(spent))
    build.raise_fault(rows, key)
    passes = costs.passes(loop) // max(costs.typical(most), 1)
    return [*build.finish(rows, passes), *([replace(counted)] if body.steps else [])]


def _without_cheap_branches(block: s.Block) -> s.Block:
    flat = (y for x in block for y in speculation.flattened(x))
    return [s.with_blocks(x, _without_cheap_branches) if x.blocks else x for x in flat]


def _without_copies(block: s.Block) -> s.Block:
    def changed(x: s.Statement) -> s.Statement:
        if isinstance(x, s.Copy):
            return tiling.copy_stage(x.buffer, x.source, dims.product(x.shape), x.origins)
        return s.with_blocks(x, _without_copies) if x.blocks else x

    return list(map(changed, block))
