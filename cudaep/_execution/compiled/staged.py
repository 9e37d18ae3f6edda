"""Running a program stage by stage. The host follows its steps, and waits only for what it must know."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cudaep._compiler import MOST_BLOCKS, WORKSPACE_SLOTS
from cudaep._compiler import program as p
from cudaep._devices import BLOCK_THREADS, Array, CudaDevice, Kernel, Matrix
from cudaep._devices.cuda.gemm import is_for_cublas
from cudaep._dtypes import HALVES, INT64, DType
from cudaep._execution.compiled import memory
from cudaep._execution.compiled.executable import Arguments, Executable, Instance, failure
from cudaep._execution.compiled.formulas import formulas_of
from cudaep._execution.run import Run
from cudaep._execution.values import Raw, Trips, Work

_TRIPS_PER_LOOK = 4096
"""A loop that has no other reason to wait looks this often for a check that has failed on the device."""

_TERMS_WORTH_A_WAIT = 1 << 26
"""cuBLAS gains more on such a product than it costs to learn that the checks before it have passed."""

_UNIT_LENGTH, _MOST_UNITS = 1 << 15, 16
"""Each unit reads the prelude again, which so many characters of kernels repay."""


def _gemm(
    device: CudaDevice, dtype: DType, addresses: Sequence[int], sizes: Sequence[int], half: DType | None = None
) -> bool:
    """A product whose result is of `dtype`. So are its factors, unless they are of the type `half`."""
    is_valid, batch, rows, columns, depth, *layouts = sizes
    if not (is_valid and is_for_cublas(batch, rows, columns, depth) and device.has_blas):
        return False
    matrices = []
    for k, shape in enumerate([(rows, depth), (depth, columns), (rows, columns)]):
        offset, *strides = layouts[4 * k : 4 * k + 4]
        own = dtype if half is None or k == 2 else half
        matrices.append(Matrix(addresses[k] + offset * own.itemsize, own, batch, *shape, *strides))
    device.matmul(*matrices)
    return True


LIBRARIES: dict[str, Callable[[CudaDevice, DType, Sequence[int], Sequence[int]], bool]] = {
    "gemm": _gemm,
    **{f"gemm_{half}": functools.partial(_gemm, half=half) for half in HALVES},
}
"""Each makes a call from its buffers' addresses and its sizes, or says that the fallback is to do the work."""


class _Prepared(NamedTuple):
    """A launch's kernel, what picks its arguments from the values, and the most blocks that it can use."""

    kernel: Kernel
    arguments: Callable[[list[Any]], tuple[Any, ...]]
    most_blocks: int


def _launches(steps: Sequence[p.Step]) -> Iterator[p.Launch]:
    for step in steps:
        if isinstance(step, p.Launch | p.Call):
            yield step if isinstance(step, p.Launch) else step.fallback
        for inner in [step.body] if isinstance(step, p.While) else step.arms if isinstance(step, p.If) else ():
            yield from _launches(inner)


def _units(program: p.Program) -> dict[str, list[str]]:
    """Sources of about one length, which can be compiled side by side, each with the names of its kernels."""
    texts = program.kernels
    groups: list[list[str]] = [[] for _ in range(min(sum(map(len, texts.values())) // _UNIT_LENGTH + 1, _MOST_UNITS))]
    for k, name in enumerate(texts):
        groups[k % len(groups)].append(name)
    return {"\n".join([program.prelude, *map(texts.__getitem__, names)]): names for names in groups if names}


class StagedExecutable(Executable):
    """The kernels of a staged program, and its expressions as functions."""

    device: CudaDevice

    def __init__(self, program: p.Program, code: p.Staged, device: CudaDevice, constants: Sequence[Array]) -> None:
        super().__init__(program, device, constants)
        self.code, units = code, _units(program)
        device.runtime.compile_ahead(list(units))
        kernels: dict[str, Kernel] = {}
        for source, names in units.items():
            kernels.update(zip(names, device.load_kernels(source, names), strict=True))
        self.launches = {x: self._prepare(x, kernels[x.kernel]) for x in _launches(code.steps)}
        self.on_device = {k: x for k, x in enumerate(code.values) if isinstance(x, p.Variable) and x.slot is not None}
        self.formulas = formulas_of(code.expressions)
        self.needs: list[frozenset[int]] = []
        """The device's variables that each expression reads."""
        for x in code.expressions:
            own = frozenset([x.data] if x.op == "value" and x.data in self.on_device else [])
            self.needs.append(own.union(*(self.needs[k] for k in x.args)))

    def _prepare(self, launch: p.Launch, kernel: Kernel) -> _Prepared:
        positions, given = launch.arguments, [self.code.values[k] for k in launch.arguments]
        take: Any = operator.itemgetter(*positions) if len(positions) > 1 else lambda v: (v[positions[0]],)
        if any(isinstance(x, p.Variable) and x.dtype in HALVES for x in given):
            take = functools.partial(_halves_as_bits, take)
        return _Prepared(kernel, take, max(min(kernel.resident_blocks, MOST_BLOCKS), 1))

    def instantiate(self) -> Instance:
        return StagedInstance(self)


def _halves_as_bits(take: Callable[[list[Any]], tuple[Any, ...]], values: list[Any]) -> tuple[Any, ...]:
    """A kernel's arguments with half-precision ones as it declares them."""
    return tuple(np.asarray(x).view(np.uint16)[()] if x.dtype in HALVES else x for x in take(values))


class StagedInstance(Instance):
    """The buffers of a staged program, its state on the device, and the host's values as kernels take them."""

    _device: CudaDevice

    def __init__(self, executable: StagedExecutable) -> None:
        super().__init__(executable)
        device, code = self._device, executable.code
        self._executable, self._code, self._formulas = executable, code, executable.formulas
        self._state = device.xp.full((code.state_size + WORKSPACE_SLOTS,), 0, dtype=INT64)
        self._mirror = device.pinned((code.state_size,), INT64)
        self._arena = memory.arena(device, self._program.arena_size)
        self._values: list[Any] = [np.uintp(0)] * len(code.values)
        self._arrays: dict[int, Array] = {}
        self._passed: dict[int, int] = {}
        """The inputs and the outputs among the values, with their positions among the arguments."""
        self._growing = [k for k, x in enumerate(code.values) if isinstance(x, p.Buffer) and x.kind == "growing"]
        self._elements = {k: x for k, x in enumerate(code.values) if isinstance(x, p.Element)}
        for k, x in enumerate(code.values):
            match x:
                case p.Variable():
                    self._values[k] = np.zeros((), x.dtype)[()]
                case p.StateAddress():
                    self._values[k] = np.uintp(device.address(self._state) + 8 * x.slot)
                case p.Buffer("constant"):
                    self._put(k, executable.constants[x.position])
                case p.Buffer("fixed"):
                    self._put(k, self._arena[x.position : x.position + x.size])
                case p.Buffer("input" | "output"):
                    self._passed[k] = x.position + (self._program.inputs.count if x.kind == "output" else 0)
        self._stale: set[int] = set()
        """The device's variables that have changed since the host last saw them."""
        self._is_unchecked = self._reads_pinned = False
        self._around: Trips = ()
        self._outermost: p.While | None = None

    def _put(self, position: int, array: Array) -> None:
        self._arrays[position], self._values[position] = array, np.uintp(self._device.address(array))

    def run(self, run: Run, inputs: Sequence[Raw], around: Trips, bound: Mapping[int, Array] | None) -> Work[list[Raw]]:
        if self._reads_pinned:  # The last run's kernels may have yet to read the feeds that are about to be replaced.
            self._device.synchronize()
        arguments = placed, outputs, numbers = self._arguments(run, inputs, bound)
        self._around = around
        self._pass(arguments)
        self._reads_pinned = any(isinstance(self._arrays[k], np.ndarray) for k in self._passed)
        parameters = numbers[len(placed) + len(outputs) :]
        for position, number in zip(self._code.parameters, parameters, strict=True):
            self._values[position] = np.int64(number)
        self._stale.update(self._executable.on_device)
        self._read_elements(placed)
        for position in self._arrays.keys() & self._growing:
            run.meter.charge(self._arrays[position])
        run.meter.charge(self._arena)
        results = yield from self._follow(self._code.steps, run, arguments, None)
        is_large = sum(self._arrays[k].size for k in self._growing if k in self._arrays) > memory.LARGE_BYTES
        for position in (*self._passed, *(self._growing if is_large else ())):
            self._arrays.pop(position, None)
        return results  # type: ignore[return-value]

    def _pass(self, arguments: Arguments) -> None:
        inputs, outputs, addresses = arguments
        arrays = inputs + outputs
        for position, k in self._passed.items():
            self._arrays[position], self._values[position] = arrays[k], np.uintp(addresses[k])

    def _read_elements(self, inputs: Sequence[Array]) -> None:
        """Learn M, the condition and their like. Those on the device come through pinned memory, with one wait."""
        copies = {k: inputs[element.position] for k, element in self._elements.items()}
        remote = {k: array for k, array in copies.items() if not isinstance(array, np.ndarray)}
        for k, array in remote.items():
            copies[k] = self._device.pinned((1,), array.dtype)
            self._device.download(array, copies[k])
        if remote:
            self._device.synchronize()
        for k, array in copies.items():
            self._values[k] = array[0]

    def _follow(
        self, steps: Sequence[p.Step], run: Run, arguments: Arguments, loop: str | None
    ) -> Work[list[Raw] | None]:
        """Do the steps inside the loop at the path `loop`. The program's last step gives the outputs."""
        for step in steps:
            if (action := _ACTIONS.get(type(step))) is not None:
                action(self, step) if run.profiler is None else self._timed(action, step, run, loop)
            elif isinstance(step, p.While):
                yield from self._loop(step, run, arguments, step.path or loop)
            elif isinstance(step, p.Spend):
                run.counters.trips += self._read(step.trips)
                self._reach(run)
                run.refuse_excess()
            elif isinstance(step, p.If):
                yield from self._follow(step.arms[not self._read(step.condition)], run, arguments, loop)
            elif isinstance(step, p.Deliver):
                if self._is_unchecked:
                    self._fetch()
                numbers = iter([int(self._read(k)) for k in step.numbers])
                if not step.delivery:
                    return self._results(run, arguments[1], numbers)
                snapshot = self._snapshot(step.delivery, arguments, numbers)
                self._pass(arguments)
                yield snapshot
        return None

    def _loop(self, step: p.While, run: Run, arguments: Arguments, path: str | None) -> Work[None]:
        trips, counters = 0, run.counters
        launches, host_syncs = counters.launches, counters.host_syncs
        while True:
            goes_on = self._read(step.condition)
            if step.position is not None:
                self._outermost = step
                self._reach(run)
            if not goes_on:
                break
            run.start_trip() if step.makes_trips else run.poll()
            if self._is_unchecked and step.makes_trips and counters.trips % _TRIPS_PER_LOOK == 0:
                self._fetch()
            yield from self._follow(step.body, run, arguments, path)
            trips += 1
        if step.makes_trips and step.path is not None:
            run.record(step.path, trips, launches, host_syncs)

    def _reach(self, run: Run) -> None:
        """Tell the run how far the outermost loop has come. The host has its position whenever it tests for a trip."""
        if (loop := self._outermost) and loop.path is not None and loop.position is not None and not self._around:
            run.reach(loop.path, *map(self._read, loop.position))

    def _timed(self, action: Callable[..., None], step: Any, run: Run, loop: str | None) -> None:
        """Do a step under a profiler, for which each launch and each copy is a section."""
        profiler, timed = run.profiler, step.fallback if isinstance(step, p.Call) else step
        if profiler is not None and isinstance(timed, p.Launch | p.Copy):
            section = p.Section(getattr(timed, "kind", "copy"), loop, timed.origins)
            action = profiler.once((self._executable, id(step)), lambda: profiler.timed(action, section, self._around))
        action(self, step)

    def _read(self, expression: int) -> Any:
        """An expression's value, after a wait if it needs news from the device."""
        if not self._stale.isdisjoint(self._executable.needs[expression]):
            self._fetch()
        return self._formulas[expression](self._values)

    def _fetch(self) -> None:
        """Wait for the device's state, and raise the first check that has failed there."""
        code, mirror = self._code, self._mirror
        self._device.download(self._state[: code.state_size], mirror)
        self._device.synchronize()
        self._is_unchecked = False
        if fault := int(mirror[0]):
            raise failure(self._program.checks[fault - 1], mirror[code.numbers :].tolist(), self._around)
        for position in self._stale:
            if (variable := self._executable.on_device[position]).is_wanted:
                self._values[position] = mirror[variable.slot :][:1].view(variable.dtype)[0]
        self._stale.clear()

    def _assign(self, step: p.Assign) -> None:
        for position, value in zip(step.targets, list(map(self._read, step.expressions)), strict=True):
            self._values[position] = value

    def _launch(self, step: p.Launch) -> None:
        (kernel, arguments, most), values, stale = self._executable.launches[step], self._values, self._stale
        # Every kernel strides over its points, so a size that only the device knows can do with a full grid.
        blocks = most if step.threads is None else -(-self._formulas[step.threads](values) // BLOCK_THREADS)
        kernel(max(min(blocks, most), 1), arguments(values))
        self._is_unchecked |= step.has_checks
        for changed, repeated in step.effects:
            pairs, needs = zip(*repeated, strict=True), self._executable.needs
            known = [(target, self._formulas[k](values)) for target, k in pairs if stale.isdisjoint(needs[k])]
            stale.update(changed)
            for target, value in known:
                values[target] = value
                stale.discard(target)

    def _call(self, step: p.Call) -> None:
        addresses, sizes = [int(self._values[k]) for k in step.buffers], list(map(self._read, step.sizes))
        if step.relies_on_checks and self._is_unchecked and self._repays_a_wait(sizes):
            self._fetch()
        is_safe = not (step.relies_on_checks and self._is_unchecked)
        if not (is_safe and LIBRARIES[step.library](self._device, step.dtype, addresses, sizes)):
            self._launch(step.fallback)

    def _repays_a_wait(self, sizes: Sequence[int]) -> bool:
        is_valid, *extents = sizes[:5]
        is_large = math.prod(extents) >= _TERMS_WORTH_A_WAIT and is_for_cublas(*extents)
        return bool(is_valid) and is_large and self._device.has_blas

    def _reserve(self, step: p.Reserve) -> None:
        size, old = self._read(step.size), self._arrays.get(step.buffer)
        if size > (0 if old is None else old.size):
            self._put(step.buffer, memory.grown(self._device, old, size, step.keeps_contents))

    def _copy(self, step: p.Copy) -> None:
        if (size := self._read(step.size)) and self._values[step.source] != self._values[step.buffer]:
            source, destination = self._arrays[step.source], self._bytes(step.buffer, 0, size)
            if isinstance(source, np.ndarray):  # A feed of one element, in pinned memory.
                self._device.runtime.copy_to_device(source, destination)
            else:
                self._device.helper.copy([self._bytes(step.source, 0, size)], [destination])

    def _swap(self, step: p.Swap) -> None:
        (a, b), values = step, self._values
        values[a], values[b] = values[b], values[a]
        arrays = {b: self._arrays.pop(a, None), a: self._arrays.pop(b, None)}
        self._arrays.update((position, array) for position, array in arrays.items() if array is not None)

    def _guard(self, step: p.Guard) -> None:
        if not self._read(step.condition):
            self._fetch()  # An earlier failure on the device may be the cause of this one.
            raise failure(self._program.checks[step.check], list(map(self._read, step.numbers)), self._around)

    def release(self) -> None:
        self._arena = None
        self._arrays.clear()

    def _bytes(self, buffer: int, start: int, size: int) -> Array:
        array = self._arrays[buffer]
        itemsize = array.dtype.itemsize
        return self._device.xp.reshape(array, (math.prod(array.shape),))[start // itemsize : (start + size) // itemsize]


_ACTIONS: dict[type, Callable[[StagedInstance, Any], None]] = {
    p.Assign: StagedInstance._assign,
    p.Launch: StagedInstance._launch,
    p.Call: StagedInstance._call,
    p.Reserve: StagedInstance._reserve,
    p.Copy: StagedInstance._copy,
    p.Swap: StagedInstance._swap,
    p.Guard: StagedInstance._guard,
}
"""The steps that have no steps inside them, and hand the host nothing."""
