"""The choice among the ways to give a loop's rows to workers, and the loop as it is."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from cudaep._compiler.lower import costs
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.costs import GPU, Machine
from cudaep._compiler.lower.expressions import Access, Buffer, Variable, magnitude, variables_of
from cudaep._compiler.lower.rows import scalarising, tiling
from cudaep._compiler.lower.rows.dependence import Body, RowAxis, accesses_of, is_map
from cudaep._compiler.lower.rows.workers import CYCLES_PER_CALL, LANES, Plan, is_product, points_of, total
from cudaep._devices import BLOCK_THREADS, WARP
from cudaep._primitives import Dim, dims

_FEWEST_ROWS = 32
"""A narrower loop is as quick in one block, or in a vector or two."""
_MOST_LANES, _MOST_STREAMED_LANES = 64, 256
"""Several vectors hide each other's latency, but wait for their slowest row. Scanned values want long runs."""
_CYCLES_PER_STRIDED_ACCESS, _CACHE_MISS_FACTOR = 3, 4
_FEW_BYTES, _MOST_REPEATED_BYTES = 256, 1 << 24
_CACHED_BYTES = 1 << 18
_MOST_SHARED_WEIGHTS = 1 << 20
"""In bytes. On a CPU each group reads all the weights, which must then stay in the second-level cache."""


def _typical(block: s.Block, price: Callable[[s.Statement], Dim]) -> int:
    return costs.typical(total(block, lambda x: costs.typical(price(x))))


def _undivided(body: Body, machine: Machine, are_rows_cached: bool = True) -> float:
    """Roughly what a trip costs as it is."""

    def on_cores(statement: s.Statement) -> Dim:
        # A large stage is shared among the cores too, though less well than rows that stay in one core's cache.
        cycles = costs.typical(Plan("core", 1).price(statement))
        is_divisible = isinstance(statement, s.Stage) and len(statement.serial) < len(statement.extents)
        return cycles * (8 + are_rows_cached) // 16 if is_divisible and cycles >= costs.CYCLES_WORTH_THREADS else cycles

    if not machine.is_gpu:
        return _typical(body.block, on_cores)
    one_block = Plan("block", 1, BLOCK_THREADS)

    def on_grid(statement: s.Statement) -> Dim:
        alone = costs.typical(one_block.price(statement))
        # Tiles and cuBLAS load a weight once for many rows, whereas each row's block loads all of them.
        gain = GPU.blas_gain if is_product(statement) else 1
        return min(alone, GPU.grid_barrier + alone // (machine.multiprocessors * gain))

    return _typical(body.block, one_block.price if machine.strategies == ("block",) else on_grid)


def _row(plan: Plan, block: s.Block, counts: Mapping[Buffer, Dim]) -> int:
    """What a body costs a group. A scalar worker saves the loads and stores of what becomes variables."""
    if not plan.is_scalar:
        return _typical(block, plan.price)
    slow = set(scalarising.in_memory(block, counts))

    def price(x: s.Statement) -> Dim:
        is_slow = not slow.isdisjoint(x.reads | x.writes)
        return plan.price(x) * 2 if is_slow else plan.price(x) // 2 if isinstance(x, s.Stage) else plan.price(x)

    return _typical(block, price)


def _lanes_apart(block: s.Block, position: Variable, around: Body | None = None) -> int:
    """What a lane pays for its loads and stores that are not beside the next lane's, and so are made one by one.

    Some loads are hoisted out of a loop that is `around` the block.
    """
    row, own = position.as_atom(), _varying(block, position) - {position}

    def apart(x: s.Statement) -> list[Access]:
        return [
            access
            for access in accesses_of(x)
            if dims.coefficient(access.offset, row) not in (0, 1) or not own.isdisjoint(variables_of([access.offset]))
        ]

    def hoisted(x: s.Statement) -> Dim:
        if around is None or (isinstance(x, s.Stage) and not scalarising.is_unrolled(x)):
            return 0
        return points_of(x) * sum(around.is_invariant([access.offset]) for access in apart(x))

    saved = min(_typical(block, hoisted), scalarising.MOST_HOISTED)
    return _CYCLES_PER_STRIDED_ACCESS * (_typical(block, lambda x: points_of(x) * len(apart(x))) - saved)


def _varying(block: s.Block, position: Variable) -> set[s.Resource]:
    """The variables and the buffers whose contents differ from row to row, roughly."""
    varying: set[s.Resource] = {position}
    known = 0
    while len(varying) > known:
        known = len(varying)
        for x in (x for x in s.every(block) if not varying.isdisjoint(x.reads)):
            if isinstance(x, s.Assign):
                varying |= x.derived_from(varying)
            else:
                varying |= set(s.assigned([x])) if isinstance(x, s.While) else x.writes
    return varying


def _bytes(counts: Mapping[Buffer, Dim]) -> int:
    return sum(magnitude(count) * x.dtype.itemsize for x, count in counts.items())


def _is_cached(size: int, machine: Machine) -> bool:
    """Whether so many bytes of a group stay in its core's cache. On a GPU no plan depends on that."""
    return machine.is_gpu or size <= 2 * _CACHED_BYTES


def _can_repeat(size: int, times: int) -> bool:
    """Whether there is room for so many copies of the bytes that a loop computes for all rows alike."""
    return size <= _FEW_BYTES or size * times <= _MOST_REPEATED_BYTES


def _rounds(plan: Plan, groups: int, machine: Machine) -> float:
    return max(groups / plan.at_once(machine), 1)


def _power_of_two(least: int, wanted: int, most: int) -> int:
    return min(max(1 << max(wanted - 1, 0).bit_length(), least), most)


def _scalar_plan(rows: int, last: Dim, is_streamed: bool, machine: Machine) -> Plan:
    if machine.is_gpu:
        return Plan("thread", 1, _power_of_two(WARP, rows // machine.multiprocessors // 2, BLOCK_THREADS))
    most = min(_MOST_STREAMED_LANES if is_streamed else _MOST_LANES, math.ceil(magnitude(last) / LANES) * LANES)
    most = min(most, math.ceil(rows / 4 / LANES) * LANES) if isinstance(last, int) else _MOST_LANES
    whole = (x for x in range(most, most // 2, -LANES) if isinstance(last, int) and last % x == 0)
    return Plan("lane", next(whole, most))


def _widest(block: s.Block) -> int:
    return max((magnitude(points_of(x)) for x in s.every(block)), default=1)


def _weights(body: Body, axis: RowAxis | None) -> int:
    """The bytes that products read for every row alike."""
    found = {
        load.buffer: load.buffer.size or _MOST_SHARED_WEIGHTS + 1
        for x in filter(is_product, body.stages)
        for load in x.loads
        if load.buffer not in body.written and body.is_invariant([load.offset])
        if axis is None or x not in axis.axes or load.stride(axis.axes[x]) == 0
    }
    return sum(found.values())


def _tiled_plan(body: Body, axes: Sequence[RowAxis], row: tiling.Tile, rows: int, machine: Machine) -> Plan | None:
    last, checks = magnitude(axes[-1].extent), bool(body.guards)
    if machine.is_gpu:
        width = _widest(row.block)
        # A fault names its row, so a body with checks has a group for each.
        tile = 1 if checks else min(max(BLOCK_THREADS // width, 1), math.ceil(rows / machine.multiprocessors), last)
        return None if machine.strategies == ("block",) else Plan("block", tile, _block_size(width * tile))
    weights = _weights(body, axes[-1])
    if weights > _MOST_SHARED_WEIGHTS or (weights and (checks or rows < 2 * LANES)):
        return None
    tile = max(min(_CACHED_BYTES // max(_bytes(row.counts), 1), math.ceil(rows / 4)), 1)
    # Rows that share weights, or that lie side by side in memory, fill whole vectors.
    largest = max(row.own, key=lambda x: magnitude(body.known_count(x)), default=None)
    if weights or tile > LANES or (largest is not None and axes[-1].strides.get(largest) == 1):
        tile = max(tile // LANES, 1) * LANES
    return Plan("core", 1 if checks else min(tile, last))


def _block_size(points: int) -> int:
    return _power_of_two(WARP, points, BLOCK_THREADS)


def _has_only_stages(body: Body) -> bool:
    return all(isinstance(x, s.Stage) for x in body.statements if isinstance(x, s.Parallel))


def for_rows(body: Body, found: Sequence[RowAxis], machine: Machine) -> tuple[Plan, Sequence[RowAxis]] | None:
    """The best plan for a wide loop and the row axes that it uses, unless the loop is better as it is."""
    last = max((k for k, axis in enumerate(found) if magnitude(axis.extent) >= LANES), default=0)
    axes = found[: last + 1]
    if not tiling.can_tile(body, axes):
        return None
    row, rows = tiling.Tile(body, axes, 1), math.prod(magnitude(axis.extent) for axis in axes)
    trips, plain = costs.passes(body.loop), _undivided(body, machine)
    if rows < 2 or (rows < _FEWEST_ROWS and _widest(row.block) < BLOCK_THREADS):
        return None

    common = _bytes({own: row.counts[own] for buffer, own in row.own.items() if row.is_common(buffer)})

    def options() -> Iterator[tuple[float, Plan]]:
        if rows >= _FEWEST_ROWS and scalarising.can_scalarise(row.block):
            is_streamed = not body.is_invariant(x.offset for stage in body.stages for x in stage.loads + stage.targets)
            plan = _scalar_plan(rows, axes[-1].extent, is_streamed, machine)
            groups = rows // magnitude(axes[-1].extent) * math.ceil(magnitude(axes[-1].extent) / plan.tile)
            apart = 0 if machine.is_gpu else plan.tile * _lanes_apart(row.block, row.positions[-1], body)
            fits = _is_cached(_bytes(row.counts) * plan.tile + _weights(body, axes[-1]), machine)
            if fits and _can_repeat(common, rows):
                yield (_row(plan, row.block, row.counts) + apart) * _rounds(plan, groups, machine), plan
        if (tiled := _tiled_plan(body, axes, row, rows, machine)) is not None:
            tile, groups = tiling.Tile(body, axes, tiled.tile), math.ceil(rows / tiled.tile)
            if _can_repeat(common, groups):
                yield _row(tiled, tile.block, tile.counts) * _rounds(tiled, groups, machine), tiled

    # A row that stops by itself saves its later trips, and a reduction on each.
    plain *= 2 if body.loop.activity is not None else 1
    best = _cheapest([(price * trips, plan) for price, plan in options()], plain * trips, machine)
    return None if best is None else (best, axes)


def for_trips(body: Body, counts: Mapping[Buffer, Dim], machine: Machine) -> Plan | None:
    """The best plan for a loop whose trips are independent, unless it is better as it is."""
    loop = body.loop
    assert loop.limit is not None
    rows, options = max(costs.passes(loop), 1), []
    is_cached = _is_cached(_bytes(counts), machine)
    # After a fault the earlier lanes start again, to see if they fail too, and must then find what they found before.
    reads_its_results = not body.loaded.isdisjoint(body.carried_buffers)
    may_be_scalar = machine.is_gpu or not (reads_its_results and body.guards)
    if rows >= LANES and may_be_scalar and scalarising.can_scalarise(body.block):
        plan = _scalar_plan(rows, loop.limit, False, machine)
        apart = 0 if machine.is_gpu else plan.tile * _lanes_apart(body.block, loop.trip)
        if _is_cached(_bytes(counts) * plan.tile + _weights(body, None), machine):
            price = _row(plan, body.block, counts) + apart
            options.append((price * _rounds(plan, math.ceil(rows / plan.tile), machine), plan))
    if not machine.is_gpu:
        tiled = Plan("core", 1) if _weights(body, None) <= _MOST_SHARED_WEIGHTS else None
    else:
        is_possible = machine.strategies != ("block",) and _has_only_stages(body)
        tiled = Plan("block", 1, _block_size(_widest(body.block))) if is_possible else None
    if tiled is not None and rows > 1:

        def copying(x: s.Statement) -> Dim:
            """A row copies the buffers that the loop as it is would swap."""
            if not isinstance(x, s.Copy):
                return 0
            stage = tiling.copy_stage(x.buffer, x.source, points_of(x), x.origins)
            return tiled.price(stage) * (1 if is_cached else _CACHE_MISS_FACTOR)

        price = _row(tiled, body.block, counts) + _typical(body.block, copying)
        options.append((price * _rounds(tiled, rows, machine), tiled))
    return _cheapest(options, _undivided(body, machine, is_cached) * rows, machine)


def is_wider(inner: Body, outer: Body, plan: Plan, machine: Machine) -> bool:
    """Whether the rows of an inner loop keep the device as busy as the trips around it would, under their `plan`."""
    if not machine.is_gpu:
        return _undivided(inner, machine) * costs.passes(inner.loop) >= 4 * costs.CYCLES_WORTH_THREADS
    width = _widest(inner.block) * (costs.passes(inner.loop) if is_map(inner) else 1)
    return min(width, machine.multiprocessors * BLOCK_THREADS) > costs.passes(outer.loop) * plan.threads


def _cheapest(options: Sequence[tuple[float, Plan]], plain: float, machine: Machine) -> Plan | None:
    def time(option: tuple[float, Plan]) -> float:
        cycles = option[0]
        if machine.is_gpu:
            return cycles + 2 * GPU.grid_barrier
        # There are at least two cores, or else little is lost.
        return (cycles / 2 if cycles >= 2 * costs.CYCLES_WORTH_THREADS else cycles) + 20 * CYCLES_PER_CALL

    best = min(options, key=time, default=None)
    return None if best is None or time(best) >= plain else best[1]
