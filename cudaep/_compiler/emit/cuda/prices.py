"""What CUDA code costs, from how its stages are mapped to threads and from the barriers that are placed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from cudaep._compiler.emit.dialect import Barrier, ThreadMapping
from cudaep._compiler.emit.stretches import Stretch
from cudaep._compiler.lower import costs, libraries, matrix_vector
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.costs import GPU, typical
from cudaep._compiler.lower.expressions import Variable
from cudaep._compiler.lower.residency import Resident
from cudaep._compiler.lower.rows.statement import Rows
from cudaep._compiler.program import Choice, Counts
from cudaep._devices import BLOCK_THREADS
from cudaep._dtypes import HALVES
from cudaep._primitives import Dim, dims

_RESIDENT_THREADS, _RESIDENT_BLOCKS = 512, 4
"""What the launch bounds make sure of on each multiprocessor. More may fit."""
_ISSUING_THREADS = 128
"""A multiprocessor starts an instruction for so many in a cycle, and every thread repeats the scalar work."""
_OPERATIONS_PER_STEP, _COPIED_BYTES, _TENSOR_CORE_GAIN = 8, 16, 8

_Size = Callable[[Dim], Dim]


class Chosen(NamedTuple):
    """A stretch as it will run. On a CPU it has no `pricer`."""

    strategy: str
    stretch: Stretch
    pricer: Pricer | None
    choice: Choice


class _Work(NamedTuple):
    """One stage or copy. Its cycles include the barriers inside."""

    steps: Dim
    block_barriers: Dim
    grid_barriers: Dim
    cycles: Dim


class Pricer:
    """The prices of a stretch's statements, when it is launched on at most so many `blocks` of `threads`.

    Under "staged", `on_host` are the variables that the host keeps.
    """

    def __init__(
        self,
        stretch: Stretch,
        strategy: str,
        blocks: int,
        threads: int,
        multiprocessors: int,
        on_host: Collection[Variable] = (),
    ) -> None:
        self._stretch, self._strategy, self._threads = stretch, strategy, threads
        self._multiprocessors, self._on_host = multiprocessors, on_host
        self._blocks = min(blocks, multiprocessors * min(max(_RESIDENT_THREADS // threads, 1), _RESIDENT_BLOCKS))
        self._block_barrier = GPU.block_barrier * (BLOCK_THREADS + threads) // (2 * BLOCK_THREADS)
        self._grid_barrier = GPU.grid_barrier + GPU.grid_barrier_per_block * self._blocks

    def price(self, statement: s.Statement) -> Dim:
        """A statement's cycles at its true sizes, with its barrier and without the blocks in it."""
        work = self._work(statement, lambda dim: dim)
        return self._around(statement).cycles + (0 if work is None else work.cycles)

    def counts(self, block: s.Block) -> Counts:
        """What a block does at typical sizes and trip counts."""
        parts, was_scalar = [], False
        for statement in block:
            parts.append(self._around(statement))
            if self._strategy == "staged" and self._is_device_scalar(statement):
                parts.append(Counts(cycles=0 if was_scalar else GPU.launch))
                was_scalar = True
            elif isinstance(statement, s.While):
                parts.append(_times(self.trip(statement), costs.passes(statement)))
            elif isinstance(statement, s.If):
                arms = [Counts()] if statement.is_rare else map(self.counts, statement.arms)
                parts += [self._wait(statement), Counts(*map(max, zip(*arms, strict=True)))]
            elif (work := self._work(statement, typical)) is not None:
                parts.append(self._counted(statement, work))
                was_scalar = False
        return _total(parts)

    def trip(self, loop: s.While) -> Counts:
        return _total([self.counts(loop.body), self._wait(loop)])

    def trip_of_row(self, rows: Rows, path: str | None) -> Counts:
        """What a trip of a loop costs each of some independent rows."""
        trips, whole = self._mapping(rows).trips or {}, self.counts([rows])
        return trips.get(path, trips[None])._replace(blocks=whole.blocks, threads=whole.threads)

    def total(self) -> int:
        """The cycles of the whole stretch, with its rare branches taken once."""
        rare = (x.arms[0] for x in s.every(self._stretch.block) if isinstance(x, s.If) and x.is_rare)
        # A grid meets at a stretch's end, and around the copies of state into and out of shared memory.
        shared = self._stretch.shared
        meetings = bool(self._stretch.stages) + bool(shared.loaded) + bool(shared.stored)
        around = meetings * self._grid_barrier if self._strategy == "grid" else 0
        return around + sum(self.counts(block).cycles for block in (self._stretch.block, *rare))

    def library_pays(self, call: s.Call) -> bool:
        """Whether a persistent kernel gains by stopping for the host to make a call."""
        return self._library(call, typical) < self._stage(call, typical).cycles  # type: ignore[return-value]

    def _around(self, statement: s.Statement) -> Counts:
        """The barriers and the scalar work that a statement brings."""
        if self._strategy == "staged":
            return Counts()
        barrier = self._stretch.barriers.get(statement, Barrier.NONE)
        grid = int(barrier == Barrier.GRID and self._strategy == "grid")
        block = int(barrier != Barrier.NONE) - grid + 2 * isinstance(statement, s.Swap)
        scalar = 0 if statement in self._stretch.stages else costs.operations(statement)
        cycles = scalar * max(self._threads // _ISSUING_THREADS, 4) + self._waiting(block, grid)
        return Counts(block_barriers=block, grid_barriers=grid, cycles=int(cycles))

    def _waiting(self, block_barriers: Dim, grid_barriers: Dim) -> Dim:
        return block_barriers * self._block_barrier + grid_barriers * self._grid_barrier

    def _is_device_scalar(self, statement: s.Statement) -> bool:
        if isinstance(statement, s.Stage):
            return s.is_scalar(statement)
        return isinstance(statement, s.Assign | s.Guard) and self._needs_device(statement.reads | statement.writes)

    def _needs_device(self, resources: Iterable[s.Resource]) -> bool:
        return any(isinstance(x, Variable) and x not in self._on_host for x in resources)

    def _wait(self, statement: s.While | s.If) -> Counts:
        return Counts(cycles=GPU.wait if self._strategy == "staged" and self._needs_device(statement.reads) else 0)

    def _counted(self, statement: s.Statement, work: _Work) -> Counts:
        steps, block_barriers, grid_barriers, cycles = map(int, work)
        # Launches are queued, so a long stage hides the next one's.
        cycles = max(cycles + GPU.kernel_gap, GPU.launch) if self._strategy == "staged" else cycles
        if _is_made(statement):
            return Counts(stages=1, library_calls=1, cycles=cycles)
        mapping = self._mapping(statement)
        blocks = self._at_work(mapping, typical)
        threads = min(typical(mapping.threads), blocks * self._threads)
        is_stage = statement in self._stretch.stages and bool(getattr(statement, "extents", True))
        return Counts(is_stage + 0, steps, block_barriers, grid_barriers, 0, cycles, blocks, threads)

    def _work(self, statement: s.Statement, size: _Size) -> _Work | None:
        if isinstance(statement, s.Call) and _is_made(statement):
            return _Work(0, 0, 0, self._library(statement, size))
        return self._stage(statement, size) if statement in self._stretch.stages or type(statement) is s.Copy else None

    def _library(self, call: s.Call, size: _Size) -> Dim:
        is_half = any(x.buffer.dtype in HALVES for x in call.operands)
        rate = GPU.operations_per_cycle * self._multiprocessors * GPU.blas_gain * (_TENSOR_CORE_GAIN if is_half else 1)
        stop = 0 if self._strategy == "staged" else GPU.wait + 2 * GPU.launch
        return stop + size(dims.product(call.fallback.extents)) * costs.operations(call.fallback) // rate

    def _mapping(self, statement: s.Statement) -> ThreadMapping:
        if isinstance(statement, s.Copy):
            size = dims.product(statement.shape) * statement.buffer.dtype.itemsize
            return ThreadMapping(dims.ceil_divide(size, _COPIED_BYTES), self._strategy == "block", steps=1)
        return self._stretch.mappings[statement]

    def _at_work(self, mapping: ThreadMapping, size: _Size) -> int:
        threads = dims.bounds(size(mapping.threads))[1]
        return 1 if mapping.single_block else max(min(-(-threads // self._threads), self._blocks), 1)

    def _stage(self, statement: s.Statement, size: _Size) -> _Work:
        mapping, stage = self._mapping(statement), s.stage_of(statement)
        threads, blocks = size(mapping.threads), self._at_work(mapping, size)
        rounds = dims.ceil_divide(threads, blocks * self._threads)
        if dims.bounds(rounds)[0] < 1 and mapping.ends_with != Barrier.NONE:
            rounds = dims.maximum(rounds, 1)
        each = size(_steps(statement, mapping, self._threads) if mapping.steps is None else mapping.steps)
        ending = int(mapping.ends_with == Barrier.BLOCK), int(mapping.ends_with == Barrier.GRID)
        block_barriers, grid_barriers = map(size, mapping.barriers or ending)
        if mapping.ends_with == Barrier.NONE:  # Otherwise they come after all the rounds.
            block_barriers *= rounds
        if self._strategy != "grid":
            grid_barriers = 0
        operations, loads = (_OPERATIONS_PER_STEP, []) if stage is None else (costs.operations(stage), stage.loads)
        points = threads * each if stage is None else size(dims.product(stage.extents))
        throughput = points * operations // (GPU.operations_per_cycle * min(blocks, self._multiprocessors))
        cycles = rounds * each * (GPU.step + operations) + throughput + self._waiting(block_barriers, grid_barriers)
        if self._strategy == "grid" and any(x.buffer not in self._stretch.shared.offsets for x in loads):
            cycles += GPU.load
        # A step of a matrix-vector product is many terms, whose loads are in flight together.
        if stage is not None and dims.is_static(map(size, stage.extents)):
            blocks = 1 if mapping.single_block else self._multiprocessors
            own = matrix_vector.cycles(stage, self._threads, blocks, isinstance(stage, Resident))
            cycles = cycles if own is None else rounds * each + int(own)
        return _Work(rounds * each, block_barriers, grid_barriers, cycles)


def _is_made(statement: s.Statement) -> bool:
    return isinstance(statement, s.Call) and libraries.suits_cublas(statement)


def _steps(statement: s.Statement, mapping: ThreadMapping, block_threads: int) -> Dim:
    """The steps of each thread, for a mapping that does not say: what the threads cannot share is serial."""
    if (stage := s.stage_of(statement)) is None:
        return statement.length if isinstance(statement, s.Sort) else 1
    points = dims.product(stage.extents)
    if mapping.owners is not None:
        return 1
    if stage.reduction is None:
        return 1 if mapping.threads == points else dims.product(stage.extents[axis] for axis in stage.serial)
    depth = dims.product(stage.extents[axis] for axis in stage.reduction.axes)
    threads = block_threads if mapping.ends_with == Barrier.BLOCK else typical(mapping.threads)
    return dims.ceil_divide(depth, max(threads * typical(depth) // max(typical(points), 1), 1))


def _total(parts: list[Counts]) -> Counts:
    *added, blocks, threads = zip(Counts(), *parts, strict=True)
    return Counts(*map(sum, added), max(blocks), max(threads))  # type: ignore[call-arg]


def _times(counts: Counts, factor: int) -> Counts:
    *added, blocks, threads = counts
    return Counts(*(x * factor for x in added), blocks, threads)  # type: ignore[call-arg]
