"""The choice of a launch strategy, a block size and a grid for each stretch of a program.

Each candidate is emitted as far as its stages' functions and its barriers, and priced by those.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from cudaep._compiler.emit.cuda.dialect import MOST_BLOCKS, STATIC_BYTES, CudaDialect
from cudaep._compiler.emit.cuda.prices import Chosen, Pricer
from cudaep._compiler.emit.cuda.staged import host_variables
from cudaep._compiler.emit.dialect import Dialect, ThreadMapping
from cudaep._compiler.emit.stretches import Kernel, Stretch, divide
from cudaep._compiler.lower import costs, libraries, memory, partial_sums, replication, residency, shared_memory
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.costs import GPU, Machine
from cudaep._compiler.lower.expressions import ALIGNMENT, Variable
from cudaep._compiler.lower.liveness import Liveness
from cudaep._compiler.lower.memory import Memory
from cudaep._compiler.lower.rows.statement import Rows
from cudaep._compiler.lower.shared_memory import SharedMemory
from cudaep._compiler.program import Choice
from cudaep._devices import BLOCK_THREADS
from cudaep._devices.forking import cached_property
from cudaep._primitives import Dim, dims

_TOO_CLOSE = 3
"""Prices within this factor of each other decide nothing that a measurement can."""

_LONGEST_SOURCE = 200_000
"""So many characters of different stages take NVRTC over 15 s as one kernel. Staged kernels compile side by side."""

_MOST_REGISTERS = {512: 128, 1024: 64}
"""What each thread of a large block can have."""
_LARGE_BLOCK_GAIN = 1.25
_COPIED_AT_ONCE = 4


class Schedule(NamedTuple):
    """A program's memory, its stretches, and the persistent kernels that they make up, unless it is staged."""

    strategy: str
    memory: Memory
    chosen: list[Chosen]
    kernels: list[Kernel]

    @property
    def memory_in_loops(self) -> Memory:
        """The memory, with each buffer that some loop has in shared memory at its place there."""
        shared = {buffer: offset for x in self.chosen for buffer, offset in x.stretch.shared.offsets.items()}
        return replace(self.memory, offsets=self.memory.offsets | shared, shared=set(shared))

    def price(self, stretch: Stretch, statement: s.Statement) -> Dim:
        """The cycles of one statement at its true sizes, without the blocks in it. A launch has so many to spend."""
        if isinstance(statement, Rows):
            return statement.cycles
        pricer = next(x.pricer for x in self.chosen if x.stretch is stretch)
        return costs.on_cpu(statement) if pricer is None else pricer.price(statement)


class _Shape(NamedTuple):
    """How a kernel is launched."""

    strategy: str
    blocks: int
    threads: int


def choose(lowered: s.Lowered, machine: Machine, inputs: int, measured: Mapping[str, str]) -> Schedule:
    """Plan a GPU program's memory and launches, and leave its final statements in `lowered`.

    A loop whose path is among the `measured` gets that strategy, whatever its price.
    """
    return _Chooser(lowered, machine, inputs, measured).schedule()


def on_cpu(lowered: s.Lowered, machine: Machine, dialect: Dialect) -> Schedule:
    """Plan the memory of a program that is one C function."""
    plan = memory.plan(lowered.block, machine.memory_limit)
    whole = Stretch(lowered.block, dialect, plan, SharedMemory())
    return Schedule("c", plan, [Chosen("c", whole, None, Choice(None, {}, (), False))], [Kernel("c", 1, 1, [whole])])


class _Plan:
    """The stretches of a program after memory planning."""

    def __init__(self, parts: Sequence[s.Block], machine: Machine) -> None:
        self._program = s.copied([statement for part in parts for statement in part])
        self.memory = memory.plan(self._program, machine.memory_limit, "grid" in machine.strategies)
        self.parts = divide(self._program)

    @cached_property
    def _liveness(self) -> Liveness:
        return Liveness(self._program)

    def live_around(self, position: int) -> tuple[set[s.Resource], set[s.Resource]]:
        """What is live before the loop at `position`, and after it."""
        (loop,), liveness = self.parts[position], self._liveness
        step = self._program.index(loop)
        before = liveness.after[self._program[step - 1]] if step else 0
        return set(liveness.members(before)), set(liveness.members(liveness.after[loop]))

    @property
    def is_current(self) -> bool:
        """False once another plan has left one of this arena's buffers to be allocated when it is reached."""
        return all(buffer.size is not None for buffer in self.memory.offsets)


class _Chooser:
    """One program's candidates, each made when it is first needed."""

    def __init__(self, lowered: s.Lowered, machine: Machine, inputs: int, measured: Mapping[str, str]) -> None:
        self._lowered, self._machine, self._parts = lowered, machine, divide(lowered.block)
        self._positions = range(len(self._parts))
        self._paths = [_path(part) for part in self._parts]
        self._measured = {k: measured[x] for k, x in enumerate(self._paths) if x is not None and x in measured}
        self._room = machine.shared_bytes - _static_bytes(lowered, inputs)
        self._plans: dict[tuple[str | None, ...], _Plan] = {}
        self._variants: dict[tuple[int, str], s.Block] = {}
        self._stretches: dict[tuple[_Plan, int, _Shape], Stretch] = {}
        self._prices: dict[tuple[int, _Shape], float] = {}
        self._shapes: dict[int, dict[str, _Shape]] = {}

    def schedule(self) -> Schedule:
        offered, forced = self._machine.strategies, set(self._measured.values())
        staged = [_Shape("staged", MOST_BLOCKS, BLOCK_THREADS)] * len(self._parts)
        if offered == ("staged",):
            return self._finished(staged, [Choice(path, {}, (), False) for path in self._paths])
        persistent, total = self._persistent()
        has_loops = len(self._parts) > 1
        handicap = _TOO_CLOSE if not has_loops and self._source_length(persistent[0]) > _LONGEST_SOURCE else 1
        margin = _TOO_CLOSE if has_loops else handicap  # Only loops have rivals.
        is_open = "staged" in offered and ("staged" in forced or margin * total >= self._least_staged())
        staged_total = sum(self._price(k, staged[k]) for k in self._positions) if is_open else math.inf
        is_staged = "staged" in forced or (not forced and staged_total < handicap * total)
        choices = []
        for k, (shape, path) in enumerate(zip(persistent, self._paths, strict=True)):
            shapes = self._best(k) | {shape.strategy: shape} | ({"staged": staged[k]} if is_open else {})
            prices = {x: int(self._price(k, shapes[x])) for x in shapes}
            close = [x for x, best in self._best(k).items() if x != shape.strategy and self._is_rival(k, best, shape)]
            # A program is staged as a whole, or not at all.
            if is_staged:
                close = [shape.strategy, *close] if total <= _TOO_CLOSE * staged_total else []
            elif staged_total <= _TOO_CLOSE * total:
                close.append("staged")
            # A slice is a number of trips, and independent rows cannot be cut off after so many.
            can_be_timed = path is not None and not _has_rows(self._parts[k])
            choices.append(Choice(path, prices, tuple(close) if can_be_timed else (), k in self._measured))
        return self._finished(staged if is_staged else persistent, choices)

    def _source_length(self, shape: _Shape) -> int:
        return sum(map(len, self._candidate(0, shape).functions.sources.values()))

    def _is_rival(self, position: int, other: _Shape, chosen: _Shape) -> bool:
        """Whether two shapes are close in price, and differ by more than blocks that only wait."""
        grid = other if other.strategy == "grid" else chosen
        stretch = self._candidate(position, grid)
        is_close = self._price(position, other) <= _TOO_CLOSE * self._price(position, chosen)
        return is_close and self._pricer(stretch, grid).counts(stretch.block).blocks > 1

    def _least_staged(self) -> float:
        """A bound below the price of a staged program, which spares a small one being emitted for that too."""

        def launches(block: s.Block) -> int:
            loops = (x for x in block if isinstance(x, s.While))
            own = sum(isinstance(x, s.Call | s.Parallel) and bool(getattr(x, "extents", True)) for x in block)
            return own + sum(costs.passes(x) * max(launches(x.body), 1) for x in loops)

        return GPU.launch * launches(self._lowered.block)

    def _persistent(self) -> tuple[list[_Shape], float]:
        """The cheapest shapes for all stretches, with a launch for every change of shape, and their price."""
        wishes = [
            min(self._allowed(k, self._best(k).values()), key=lambda x: self._price(k, x)) for k in self._positions
        ]
        candidates = list(dict.fromkeys([*wishes, *(x._replace(threads=BLOCK_THREADS) for x in wishes)]))
        ways: dict[_Shape | None, tuple[float, list[_Shape]]] = {None: (0, [])}
        for k in self._positions:
            earlier, ways = ways, {}
            for shape in self._allowed(k, candidates):
                joined = ((price + GPU.launch * (last != shape), way) for last, (price, way) in earlier.items())
                price, way = min(joined, key=lambda x: x[0])
                ways[shape] = price + self._price(k, shape), [*way, shape]
        total, shapes = min(ways.values(), key=lambda x: x[0])
        return shapes, total

    def _allowed(self, position: int, shapes: Iterable[_Shape]) -> list[_Shape]:
        forced = self._measured.get(position, "staged")
        return [x for x in shapes if forced in ("staged", x.strategy)]

    def _best(self, position: int) -> dict[str, _Shape]:
        """The best shape for a stretch under each persistent strategy that is worth a look."""
        if position not in self._shapes:
            strategies = [x for x in self._machine.strategies if x != "staged"]
            if "block" in strategies and _is_small(self._parts[position]) and self._measured.get(position) != "grid":
                strategies = ["block"]
            elif "grid" in strategies and self._overwhelms_a_block(position):
                strategies = ["grid"]
            self._shapes[position] = {x: self._cheapest(position, x) for x in strategies}
        return self._shapes[position]

    def _cheapest(self, position: int, strategy: str) -> _Shape:
        return min(self._candidates(position, strategy), key=lambda shape: self._price(position, shape))

    def _overwhelms_a_block(self, position: int) -> bool:
        """Whether the arithmetic alone rules one block out, which spares emitting a model's layers for it."""
        if position % 2:
            return False

        def operations(block: s.Block) -> int:
            stages, branches = filter(None, map(s.stage_of, block)), (x for x in block if isinstance(x, s.If))
            own = sum(costs.typical(dims.product(x.extents)) * costs.operations(x) for x in stages)
            return own + sum(min(map(operations, x.arms)) for x in branches)

        cycles = operations(self._parts[position]) // GPU.operations_per_cycle
        return cycles > _TOO_CLOSE * self._price(position, self._cheapest(position, "grid"))

    def _candidates(self, position: int, strategy: str) -> Iterator[_Shape]:
        shape = _Shape(strategy, 1 if strategy == "block" else MOST_BLOCKS, BLOCK_THREADS)
        stretch = self._candidate(position, shape)
        if asked := {x.block for x in stretch.mappings.values() if x.block not in (None, BLOCK_THREADS)}:
            stretch = self._candidate(position, shape := shape._replace(threads=min(x for x in asked if x)))
        elif strategy == "grid":
            liked = max((x.preferred for x in stretch.mappings.values() if x.preferred), default=BLOCK_THREADS)
            if self._price(position, shape._replace(threads=liked)) < math.inf:
                stretch = self._candidate(position, shape := shape._replace(threads=liked))
        if strategy == "grid":
            wanted = (dims.bounds(x.threads)[1] for x in stretch.mappings.values() if not x.single_block)
            blocks = max(min(-(-max(wanted, default=1) // shape.threads), MOST_BLOCKS), 1)
            # Fewer blocks make a cheaper barrier, and weights that stay on the chip leave room for no more.
            each = self._machine.multiprocessors
            counts = [each] if stretch.fills else dict.fromkeys([blocks, min(blocks, each)])
            yield from (shape._replace(blocks=count) for count in counts)
            return
        yield shape
        if position % 2 and not asked and any(_could_use_more(x) for x in stretch.mappings.values()):
            registers, price = _registers(stretch.block), self._price(position, shape)
            larger = (shape._replace(threads=x) for x, most in _MOST_REGISTERS.items() if registers <= most)
            yield from (x for x in larger if _LARGE_BLOCK_GAIN * self._price(position, x) < price)

    def _price(self, position: int, shape: _Shape) -> float:
        """A stretch's cycles, or infinity if it cannot be launched so."""
        if (position, shape) not in self._prices:
            stretch = self._candidate(position, shape)
            fits = shape.strategy == "staged" or all(
                x.block in (None, shape.threads) for x in stretch.mappings.values()
            )
            fits &= not stretch.fills or shape.blocks == self._machine.multiprocessors
            fits &= shape.threads <= BLOCK_THREADS or _registers(stretch.block) <= _MOST_REGISTERS[shape.threads]
            self._prices[position, shape] = self._pricer(stretch, shape).total() if fits else math.inf
        return self._prices[position, shape]

    def _pricer(self, stretch: Stretch, shape: _Shape) -> Pricer:
        on_host = self._on_host if shape.strategy == "staged" else ()
        return Pricer(stretch, *shape, self._machine.multiprocessors, on_host)

    @cached_property
    def _on_host(self) -> set[Variable]:
        return host_variables(self._lowered)

    def _candidate(self, position: int, shape: _Shape) -> Stretch:
        return self._stretch(self._plan([shape.strategy] * len(self._parts)), position, shape)

    def _plan(self, strategies: Sequence[str]) -> _Plan:
        """The memory plan for a strategy of each stretch. Most stretches are lowered alike for all."""
        parts = [self._variant(k, strategy) for k, strategy in enumerate(strategies)]
        key = tuple(None if new is old else x for x, new, old in zip(strategies, parts, self._parts, strict=True))
        if key not in self._plans or not self._plans[key].is_current:
            self._plans[key] = _Plan(parts, self._machine)
        return self._plans[key]

    def _variant(self, position: int, strategy: str) -> s.Block:
        if (position, strategy) not in self._variants:
            part = self._parts[position]
            changed = s.copied(part)
            partial_sums.split_products(changed, strategy, self._machine.multiprocessors)
            self._variants[position, strategy] = part if _leaves(changed) == _leaves(part) else changed
        return self._variants[position, strategy]

    def _stretch(self, plan: _Plan, position: int, shape: _Shape) -> Stretch:
        key = plan, position, shape._replace(blocks=0)
        if key not in self._stretches:
            self._stretches[key] = self._emitted(plan, position, shape)
        return self._stretches[key]

    def _emitted(self, plan: _Plan, position: int, shape: _Shape) -> Stretch:
        multiprocessors, strategy = self._machine.multiprocessors, shape.strategy
        block, dialect = s.copied(plan.parts[position]), CudaDialect(strategy, shape.threads, multiprocessors)
        if strategy == "staged":
            return Stretch(block, dialect, plan.memory, SharedMemory())
        is_loop = bool(position % 2)
        calls: s.Block = [x for x in s.every(block) if isinstance(x, s.Call) and libraries.suits_cublas(x)]
        # A library cannot reach shared memory, and a strategy that is asked for by name is to do all the work itself.
        if "staged" not in self._machine.strategies or (is_loop and strategy == "block"):
            calls = []
        pricer = self._pricer(Stretch(calls, dialect, plan.memory, SharedMemory()), shape._replace(blocks=MOST_BLOCKS))
        made = {x for x in calls if isinstance(x, s.Call) and pricer.library_pays(x)}
        s.edit(block, lambda x: x if x in made else s.stage_of(x) or x)
        # Every stop would cost the filling of shared memory again.
        if not is_loop or made:
            return Stretch(block, dialect, plan.memory, SharedMemory())
        live = plan.live_around(position)
        if strategy == "block":
            return Stretch(block, dialect, plan.memory, shared_memory.place(block, plan.memory, self._room, *live))

        def on_grid(loop: s.Block, replicated_bytes: int) -> Stretch:
            room = self._room - replicated_bytes - ALIGNMENT if shape.threads == BLOCK_THREADS else 0
            resident = residency.keep_on_chip(loop, room, multiprocessors)
            state = replication.replicate(loop, plan.memory, replicated_bytes) if replicated_bytes else []
            shared = SharedMemory(resident.whole, size=resident.size, weights=tuple(resident.whole))
            return Stretch(loop, dialect, plan.memory, shared.with_state(state, plan.memory, *live), resident.fills)

        wanted = [] if _has_rows(block) else replication.replicate(s.copied(block), plan.memory, self._room - ALIGNMENT)
        ways = [on_grid(s.copied(block), size) for size in sorted({0, memory.pack(wanted, plan.memory.ranges)[1]})]
        return min(ways, key=lambda x: self._pricer(x, shape._replace(blocks=MOST_BLOCKS)).total())

    def _finished(self, shapes: Sequence[_Shape], choices: Sequence[Choice]) -> Schedule:
        plan = self._plan([shape.strategy for shape in shapes])
        chosen: list[Chosen] = []
        kernels: list[Kernel] = []
        for k, (shape, choice) in enumerate(zip(shapes, choices, strict=True)):
            stretch = self._stretch(plan, k, shape)
            chosen.append(Chosen(shape.strategy, stretch, self._pricer(stretch, shape), choice))
            if stretch.block and shape.strategy != "staged":
                if not kernels or kernels[-1][:3] != shape:
                    kernels.append(Kernel(*shape, []))
                kernels[-1].stretches.append(stretch)
        self._lowered.block = [statement for x in chosen for statement in x.stretch.block]
        dearest = max(chosen[1::2] or chosen, key=lambda x: x.choice.prices.get(x.strategy, 0))
        stowed = max(x.stretch.shared.state_size for x in chosen)
        return Schedule(
            dearest.strategy, replace(plan.memory, arena_size=plan.memory.arena_size + stowed), chosen, kernels
        )


def _path(part: s.Block) -> str | None:
    return next((x.path for x in s.every(part) if isinstance(x, s.While) and x.path is not None), None)


def _has_rows(block: s.Block) -> bool:
    return any(isinstance(x, s.While) and x.by_rows is not None for x in s.every(block))


def _leaves(block: s.Block) -> list[s.Statement]:
    return [x for x in s.every(block) if not isinstance(x, s.While | s.If)]


def _is_small(block: s.Block) -> bool:
    """Whether a grid would leave all the work to its first block."""

    def is_small(statement: s.Statement) -> bool:
        if type(statement) is s.Copy:
            return costs.suits_one_block(s.Stage((dims.product(statement.shape) // _COPIED_AT_ONCE,)))
        stage = s.stage_of(statement)
        return not isinstance(statement, s.Parallel) if stage is None else costs.suits_one_block(stage)

    return all(map(is_small, s.every(block)))


def _could_use_more(mapping: ThreadMapping) -> bool:
    steps = 1 if mapping.steps is None else mapping.steps
    return costs.typical(mapping.threads * steps) > 4 * BLOCK_THREADS


def _registers(block: s.Block) -> int:
    """About the most that ptxas will want: for the variables that outlast a call, and for the largest stage."""
    statements = list(s.every(block))
    statements += [x for rows in statements if isinstance(rows, Rows) for x in s.every(rows.body)]
    variables = {x for statement in statements for x in statement.reads if isinstance(x, Variable)}
    largest = max((sum(-(-node.dtype.itemsize // 4) for node in x.nodes) for x in statements), default=0)
    return 40 + 2 * len(variables) + largest // 2


def _static_bytes(lowered: s.Lowered, inputs: int) -> int:
    """A bound on a kernel's static shared memory, in which every buffer and variable takes slots of the frame."""
    statements = list(s.every(lowered.block))
    resources = set().union(*(x.reads | x.writes for x in statements))
    slots = 2 * (len(resources) + inputs + sum(len(x.numbers) for x in lowered.deliveries) + 64)
    # Each may yet bring two buffers with slots of their own: a pair that swaps in shared memory, or partial sums.
    stages = (x for x in map(s.stage_of, statements) if x and x.reduction and not dims.is_static(x.extents))
    slots += 4 * (sum(isinstance(x, s.Copy) for x in statements) + len(list(stages)))
    return STATIC_BYTES + 8 * slots + sum(x.local_bytes for x in statements if isinstance(x, Rows))
