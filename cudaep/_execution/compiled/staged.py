"""Running a program stage by stage. The host follows the control flow, and waits only for what it must know."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cudaep._compiler import MEETING_SLOTS, MOST_BLOCKS, Buffer, Expr, Gemm, Launch, Op, Program, Section, Staged
from cudaep._compiler import statements as s
from cudaep._compiler.emit.cuda.residence import variables_in, wanted_on_host
from cudaep._compiler.lower.expressions import index, walk
from cudaep._devices import BLOCK_THREADS, Array, CudaDevice, Matrix
from cudaep._dtypes import HALVES, INT64
from cudaep._execution.budget import Budget
from cudaep._execution.compiled.constants import Constants
from cudaep._execution.compiled.evaluation import Formulas
from cudaep._execution.compiled.executable import Executable, Operands, failure
from cudaep._execution.compiled.storage import Storage
from cudaep._execution.profiler import Profiler
from cudaep._execution.values import Raw, Run, Trips, Work
from cudaep._primitives import Dim, dims

_BLAS_TERMS = 1 << 20
"""From this many multiplications on, a product goes to cuBLAS."""

_BLAS_DEPTH = 1 << 14
"""A deeper product is left to our own kernel, which sums in blocks. cuBLAS may keep one running total."""

_TRIPS_PER_LOOK = 4096
"""A loop that has no other reason to wait looks this often for a check that has failed on the device."""


class _Loop(NamedTuple):
    test: Callable[[], Any]
    body: list[_Step]
    path: str | None
    position: Callable[[], list[int]] | None
    """The trips made and the limit, unless another loop is around this one."""


class _Branch(NamedTuple):
    test: Callable[[], Any]
    arms: list[list[_Step]]


class _Report(NamedTuple):
    statement: s.Report
    read: Callable[[], None]


_Step = Callable[[], None] | _Loop | _Branch | _Report
_Take = Callable[[list[Any]], tuple[Any, ...]]


def _halves_as_bits(take: _Take, values: list[Any]) -> tuple[Any, ...]:
    """As kernels declare them."""
    return tuple(np.asarray(x).view(np.uint16)[()] if x.dtype in HALVES else x for x in take(values))


class StagedExecutable(Executable):
    """All that a kernel takes lies ready in `_values`: each variable, each buffer's address, each slot's address."""

    def __init__(self, program: Program, code: Staged, device: CudaDevice, constants: Constants) -> None:
        super().__init__(program, device)
        self._code, self._cuda = code, device
        self._kernels = (
            dict(zip(code.kernels, device.load_kernels(code.source, code.kernels), strict=True)) if code.kernels else {}
        )
        self._state = device.xp.full((code.state_size + MEETING_SLOTS,), 0, dtype=INT64)
        self._mirror = device.pinned((code.state_size,), INT64)
        self._positions = {op: k for k, op in enumerate(program.lowered.variables())}
        self._values: list[Any] = [np.zeros((), op.dtype)[()] for op in self._positions]
        self._slot_address = functools.cache(lambda slot: self._add(np.uintp(device.address(self._state) + 8 * slot)))
        self._elements: dict[Buffer, int] = {}
        self._storage = Storage(program, device, constants, self._values)
        self._formulas = Formulas(self._positions, self._element)
        self._wanted = wanted_on_host(code.steps)
        self._stale: set[Op] = set()
        """The device's variables that have changed since the host last saw them."""
        self._is_unchecked = self._has_faulted = False
        self._around: Trips = ()
        self._numbers: list[int] = []
        self._depth = 0
        self._steps = self._prepare(code.steps)

    def _add(self, value: Any) -> int:
        self._values.append(value)
        return len(self._values) - 1

    def _element(self, buffer: Buffer) -> int:
        if buffer not in self._elements:
            self._elements[buffer] = self._add(None)
        return self._elements[buffer]

    def run(self, inputs: Sequence[Raw], run: Run, around: Trips = (), bound: Any = None) -> Work[list[Raw]]:
        self._settle()
        if self._has_faulted or self._is_unchecked:
            self._device.helper.copy([self._device.xp.full((1,), 0, dtype=INT64)], [self._state[:1]])
        self._is_unchecked, self._has_faulted, self._around = False, False, around
        self._stale.update(self._code.slots)
        arrays, outputs, arguments = operands = self._bind(inputs, run.draws, bound)
        self._storage.start([*arrays, *outputs], arguments)
        for op, value in zip(self.program.lowered.parameters, arguments[len(arrays) + len(outputs) :], strict=True):
            self._values[self._positions[op]] = np.int64(value)
        self._read_elements(arrays)
        # Kernels read a feed of one element from pinned memory, which the next run must not change under them.
        self._is_running = any(isinstance(arrays[x.position], np.ndarray) for x in self._storage.inputs)
        steps = self._steps
        if (profiler := run.profiler) is not None:
            steps = profiler.once(self, lambda: self._timed(self._steps, self._code.steps, profiler, None))
        yield from self._follow(steps, run.budget, operands)
        results = self._results(operands, iter(self._numbers), run.draws)
        self._storage.end(keep=True)
        return results

    def _timed(self, steps: list[_Step], block: s.Block, profiler: Profiler, loop: str | None) -> list[_Step]:
        """`steps`, which were prepared from `block`, with each launch and each copy as a section."""

        def timed(step: _Step, statement: s.Statement) -> _Step:
            if isinstance(step, _Loop):
                return step._replace(body=self._timed(step.body, statement.blocks[0], profiler, step.path or loop))
            if isinstance(step, _Branch):
                arms = zip(step.arms, statement.blocks, strict=True)
                return step._replace(arms=[self._timed(*arm, profiler, loop) for arm in arms])
            kind = statement.kind if isinstance(statement, Launch) else "copy" if type(statement) is s.Copy else None
            if kind is None or isinstance(step, _Report):
                return step
            return profiler.timed(step, Section(kind, loop, statement.origins), self._around)

        return list(map(timed, steps, block))

    def _read_elements(self, arrays: Sequence[Array]) -> None:
        """M, the condition and their like. Those on the device come through pinned memory, with one wait."""
        copies = {buffer: arrays[buffer.position] for buffer in self._elements}
        remote = [buffer for buffer, array in copies.items() if not isinstance(array, np.ndarray)]
        for buffer in remote:
            copies[buffer] = self._device.pinned((1,), buffer.dtype)
            self._device.download(arrays[buffer.position], copies[buffer])
        if remote:
            self._device.synchronize()
        for buffer, array in copies.items():
            self._values[self._elements[buffer]] = array[0]

    def _follow(self, steps: list[_Step], budget: Budget, operands: Operands) -> Work[None]:
        for step in steps:
            if isinstance(step, _Loop):
                trips, counters = 0, budget.counters
                launches, host_syncs = counters.launches, counters.host_syncs
                while True:
                    goes_on = step.test()
                    if step.path is not None and step.position is not None and not self._around:
                        budget.reach(step.path, *step.position())
                    if not goes_on:
                        break
                    budget.poll() if step.path is None else budget.spend_trip()
                    if self._is_unchecked and step.path is not None and counters.trips % _TRIPS_PER_LOOK == 0:
                        self._fetch()
                    yield from self._follow(step.body, budget, operands)
                    trips += 1
                if step.path is not None:
                    budget.records.add(step.path, trips, counters, launches, host_syncs)
            elif isinstance(step, _Branch):
                yield from self._follow(step.arms[not step.test()], budget, operands)
            elif isinstance(step, _Report):
                step.read()
                sighting = self._sighting(step.statement, operands, iter(self._numbers))
                self._storage.start([*operands.inputs, *operands.outputs], operands.arguments)
                yield sighting
            else:
                step()

    def _fetch(self) -> None:
        code = self._code
        self._device.download(self._state[: code.state_size], self._mirror)
        self._device.synchronize()
        self._is_unchecked = False
        if fault := int(self._mirror[0]):
            self._has_faulted = True
            raise failure(code.checks[fault - 1], iter(self._mirror[1 + len(code.slots) :].tolist()), self._around)
        for op in self._wanted & self._stale:
            self._values[self._positions[op]] = self._mirror[code.slots[op] :][:1].view(op.dtype)[0]
        self._stale.clear()

    def _reader(self, values: Sequence[Expr]) -> Callable[[], list[Any]]:
        """A function that computes `values` on the host, after a wait if they need news from the device."""
        needed, formulas = variables_in(values) - self._code.on_host, list(map(self._formulas.value, values))

        def read() -> list[Any]:
            if needed and not needed.isdisjoint(self._stale):
                self._fetch()
            return [formula(self._values) for formula in formulas]

        return read

    def _dims(self, given: Iterable[Dim]) -> Callable[[], list[int]]:
        read = self._reader(list(map(index, given)))
        return lambda: list(map(int, read()))

    def _prepare(self, block: s.Block) -> list[_Step]:
        return list(map(self._step, block))

    def _step(self, statement: s.Statement) -> _Step:
        match statement:
            case Launch():
                launch = self._launch(statement)
                return self._product(statement.gemm, launch) if statement.gemm else launch
            case s.Assign():
                return self._assign(statement.targets, statement.values)
            case s.While():
                return self._loop(statement)
            case s.If():
                return _Branch(self._test(statement.condition), list(map(self._prepare, statement.arms)))
            case s.Swap():
                return functools.partial(
                    self._storage.swap, *map(self._storage.position, (statement.buffer, statement.source))
                )
            case s.Reserve() | s.Copy():
                return self._room(statement)
            case s.Guard():
                return self._guard(statement)
            case s.Report():
                return _Report(statement, self._deliver(statement))
            case s.Finish():
                return self._deliver(statement)
        raise AssertionError(statement)

    def _test(self, condition: Expr) -> Callable[[], Any]:
        read = self._reader([condition])
        return lambda: read()[0]

    def _loop(self, loop: s.While) -> _Loop:
        # The condition reads both, so the host has them whenever it has tested that.
        given = [loop.trip.as_dim(), dims.INT64_MAX if loop.limit is None else loop.limit]
        formulas = [] if self._depth else list(map(self._formulas.dim, given))
        self._depth += 1
        body = self._prepare(loop.body)
        self._depth -= 1
        position = (lambda: [formula(self._values) for formula in formulas]) if formulas else None
        return _Loop(self._test(loop.condition), body, loop.path, position)

    def _assign(self, targets: Sequence[Op], values: Sequence[Expr]) -> Callable[[], None]:
        read, positions = self._reader(values), [self._positions[op] for op in targets]

        def assign() -> None:
            for position, value in zip(positions, read(), strict=True):
                self._values[position] = value

        return assign

    def _echo(self, assignment: s.Assign) -> Callable[[], None]:
        """Keep track of what a kernel assigns. What the host wants and can work out itself needs no wait."""
        pairs = zip(assignment.targets, assignment.values, strict=True)
        known = [
            (op, variables_in([value]), self._formulas.value(value))
            for op, value in pairs
            if op in self._wanted and not any(node.op == "load" for node in walk([value]))
        ]

        def echo() -> None:
            results = [(op, formula(self._values)) for op, needed, formula in known if needed.isdisjoint(self._stale)]
            self._stale.update(assignment.targets)
            for op, value in results:
                self._values[self._positions[op]] = value
                self._stale.discard(op)

        return echo

    def _launch(self, launch: Launch) -> Callable[[], None]:
        code, kernel, values = self._code, self._kernels[launch.kernel], self._values

        def position(x: Buffer | Op) -> int:
            if isinstance(x, Buffer):
                return self._storage.position(x)
            return self._slot_address(code.slots[x]) if x in code.slots else self._positions[x]

        start = [self._slot_address(0), *([self._slot_address(code.state_size)] if launch.meets else [])]
        positions = [*start, *map(position, launch.arguments)]
        take: _Take = operator.itemgetter(*positions) if len(positions) > 1 else lambda v: (v[positions[0]],)
        if any(isinstance(x, Op) and x.dtype in HALVES and x in code.on_host for x in launch.arguments):
            take = functools.partial(_halves_as_bits, take)
        most = max(min(kernel.resident_blocks, MOST_BLOCKS), 1)
        # Every kernel strides over its points, so a size that only the device knows can do with a full grid.
        is_known = variables_in([index(launch.threads)]) <= code.on_host
        threads = self._formulas.dim(launch.threads if is_known else most * BLOCK_THREADS)
        echoes = list(map(self._echo, launch.echoes))

        def run() -> None:
            kernel(max(min(-(-threads(values) // BLOCK_THREADS), most), 1), take(values))
            self._stale.update(launch.results)
            self._is_unchecked |= launch.has_checks
            for echo in echoes:
                echo()

        return run

    def _product(self, gemm: Gemm, own_kernel: Callable[[], None]) -> Callable[[], None]:
        operands, sizes = (gemm.a, gemm.b, gemm.result), (gemm.batch, gemm.rows, gemm.columns, gemm.depth)
        given = [gemm.is_valid, *sizes, *(dim for operand in operands for dim in operand[1:])]
        variables = variables_in(map(index, given))
        if not variables <= self._code.on_host:
            return own_kernel
        read, dtype = self._dims(given), gemm.result.buffer.dtype
        positions = [self._storage.position(operand.buffer) for operand in operands]
        is_at_risk = not variables.isdisjoint(self._code.checked_on_device)
        if not variables:
            read = functools.cache(read)

        def run() -> None:
            is_valid, batch, rows, columns, depth, *layouts = read()
            # cuBLAS would not heed a check on these sizes that has failed on the device.
            is_safe = is_valid and not (is_at_risk and self._is_unchecked)
            suits = batch * rows * columns * depth >= _BLAS_TERMS and depth <= _BLAS_DEPTH
            if not (is_safe and suits and self._cuda.has_blas):
                return own_kernel()
            shapes, matrices = ((rows, depth), (depth, columns), (rows, columns)), []
            for k, (position, shape) in enumerate(zip(positions, shapes, strict=True)):
                offset, *strides = layouts[4 * k : 4 * k + 4]
                matrices.append(
                    Matrix(int(self._values[position]) + offset * dtype.itemsize, dtype, batch, *shape, *strides)
                )
            return self._cuda.matmul(*matrices)

        return run

    def _room(self, statement: s.Reserve | s.Copy) -> Callable[[], None]:
        storage, buffer, shape = self._storage, statement.buffer, self._dims(statement.shape)
        position = storage.position(buffer)
        source = storage.position(statement.source) if isinstance(statement, s.Copy) else None
        keep = isinstance(statement, s.Reserve) and not statement.fresh

        def run() -> None:
            size = math.prod(shape()) * buffer.dtype.itemsize
            if buffer.size is None:
                storage.reserve(position, size, keep)
            if source is not None and size and self._values[source] != self._values[position]:
                self._device.helper.copy([storage.head(source, size)], [storage.head(position, size)])

        return run

    def _guard(self, guard: s.Guard) -> Callable[[], None]:
        holds, details = self._dims([guard.check.condition]), self._dims(guard.check.reported)

        def run() -> None:
            if not holds()[0]:
                self._fetch()  # An earlier failure on the device may be the cause of this one.
                raise failure(guard.check, iter(details()), self._around)

        return run

    def _deliver(self, delivery: s.Deliver) -> Callable[[], None]:
        read = self._reader(delivery.numbers)

        def run() -> None:
            if self._is_unchecked:
                self._fetch()
            self._numbers = list(map(int, read()))

        return run

    def _head(self, buffer: Buffer, size: int) -> Array:
        return self._storage.head(self._storage.position(buffer), size)

    def release(self) -> None:
        self._storage.end(keep=False)
