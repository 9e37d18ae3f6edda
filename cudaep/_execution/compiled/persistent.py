"""Running a persistent program: launch it for some trips, see why it has stopped, and let it go on."""

from __future__ import annotations

import bisect
import functools
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cudaep._compiler import WORKSPACE_SLOTS, translation_units
from cudaep._compiler.program import Entry, HostCall, Persistent, Program, Slot, Stop
from cudaep._devices import PROGRAM_ENTRY, Array, CudaDevice, Device, Kernel, OutOfMemoryError, Total
from cudaep._devices.cpu import services
from cudaep._devices.cpu.device import CpuDevice
from cudaep._devices.meter import LEAST_METERED_BYTES
from cudaep._dtypes import INT64
from cudaep._execution.compiled import memory
from cudaep._execution.compiled.executable import Executable, Instance, failure
from cudaep._execution.compiled.foreseen import Foreseen
from cudaep._execution.compiled.staged import LIBRARIES
from cudaep._execution.run import Run
from cudaep._execution.values import Raw, Trips, Work

_STATUS = struct.Struct(f"5q{8 * (Slot.LOOP - Slot.NEEDED - 1)}x3q")
"""The slots from BUDGET to NEEDED, and from LOOP to LIMIT."""

# Looking up a member of an enumeration would be a good part of a short run's time.
_BUDGET, _CYCLES, _FIRST_ARGUMENT = int(Slot.BUDGET), int(Slot.CYCLES), 8 * len(Slot)
_STOP, _HEAP, _HEAP_END = int(Slot.STOP), int(Slot.HEAP), int(Slot.HEAP_END)
_FINISHED, _REPORTED, _BEFORE_TRIP = int(Stop.FINISHED), int(Stop.REPORT), int(Stop.BUDGET_USED)
_MOST = 2**60

_AIMED_SECONDS = 0.025
"""A launch cannot be interrupted, so this is about how long Ctrl-C, a timeout or a display has to wait."""

_CPU_CAUTION = 10
"""On a CPU stopping costs next to nothing, so the first launch allows for an estimate that is far too low."""


class PersistentExecutable(Executable):
    """A C function or persistent kernels, and the frame that each of its runs starts from."""

    def __init__(
        self,
        program: Program,
        code: Persistent,
        device: Device,
        constants: Sequence[Array],
        limits: memory.LaunchLimits,
    ) -> None:
        super().__init__(program, device, constants)
        self.code, self.limits = code, limits
        self.launch = (
            device.load_program(*translation_units(program)) if isinstance(device, CpuDevice) else self._load_kernels()
        )
        self.foreseen = Foreseen(program, code, device) or None
        self.slots: dict[int, int] = {
            **code.presets,
            **dict(zip(code.constant_slots, map(device.address, constants), strict=True)),
            **{slot: services.address(name) for name, slot in code.libraries.items()},
        }

    def _load_kernels(self) -> Callable[[Any], None]:
        """What queues the kernel that has the frame's point, and the later ones that it may hand over to."""
        assert isinstance(self.device, CudaDevice)
        entries = self.code.entries
        kernels = self.device.load_kernels(
            self.program.source, [x.name for x in entries], {x.name: x.shape for x in entries}
        )
        launches = list(map(_launcher, entries, kernels))
        if len(launches) == 1:
            return launches[0]
        starts, calls = [x.first_point for x in entries], sorted(self.code.calls)

        def launch(frame: Any) -> None:
            point = int(frame[Slot.POINT])
            # Those behind a call of a library would only find that it is not their turn.
            last = next((bisect.bisect(starts, call) for call in calls if call > point), None)
            for each in launches[bisect.bisect(starts, point) - 1 : last]:
                each(frame)

        return launch

    def instantiate(self) -> Instance:
        return PersistentInstance(self)


def _launcher(entry: Entry, kernel: Kernel) -> Callable[[Any], None]:
    is_grid = entry.strategy == "grid"
    blocks = max(min(entry.blocks, kernel.resident_blocks), 1) if is_grid else 1
    return lambda frame: kernel(blocks, (np.uintp(frame.ctypes.data),), is_grid)


class PersistentInstance(Instance):
    """The frame, the arena and the heap of a persistent program."""

    def __init__(self, executable: PersistentExecutable) -> None:
        super().__init__(executable)
        device, program, code, limits = self._device, self._program, executable.code, executable.limits
        self._executable, self._code = executable, code
        self._frame: Any = device.pinned((code.frame_size,), INT64)
        self._slots = self._frame.data
        """The frame again. This is quicker to index."""
        self._scratch = self._slots[code.scratch :]
        self._arena = memory.arena(device, program.arena_size)
        self._heap = memory.Heap(device, limits) if code.has_heap else None
        blank = np.zeros(code.frame_size, INT64)
        blank[list(executable.slots)] = list(executable.slots.values())
        blank[Slot.ARENA] = device.address(self._arena) if program.arena_size else 0
        if "grid" in program.strategies:
            self._workspace = device.xp.full((WORKSPACE_SLOTS + len(code.entries),), 0, dtype=INT64)
            blank[Slot.WORKSPACE] = device.address(self._workspace)
        self._blank = blank.data
        self._pack = struct.Struct(f"{code.argument_count}q").pack_into
        self._first_grant = limits.first_trips, limits.first_cycles // (1 if device.is_gpu else _CPU_CAUTION)
        blank[Slot.BUDGET], blank[Slot.CYCLES] = self._first_grant
        is_static = self._outputs_are_ready and not (self._has_parameters or code.has_heap)
        self.is_plain = is_static and not (code.loops or device.is_gpu)

    def run(self, run: Run, inputs: Sequence[Raw], around: Trips, bound: Mapping[int, Array] | None) -> Work[list[Raw]]:
        code, slots, heap, counters = self._code, self._slots, self._heap, run.counters
        arguments = _, outputs, numbers = self._arguments(run, inputs, bound)
        launch = self._executable.launch
        slots[:] = self._blank
        self._pack(slots, _FIRST_ARGUMENT, *numbers)
        lent = None if (foreseen := self._executable.foreseen) is None else foreseen.lend(numbers, slots, outputs)
        if self._program.arena_size >= LEAST_METERED_BYTES:
            run.meter.charge(self._arena)
        if heap is not None:
            slots[_HEAP], slots[_HEAP_END] = heap.start()
        if run.profiler is not None and code.timer_slot is not None:
            slots[code.timer_slot] = run.profiler.timer_address(self._executable, code.sections, around)
            launch = run.profiler.spanned(launch, Total(PROGRAM_ENTRY))
        trips, cycles = self._first_grant
        while True:
            allowed = run.max_trips - counters.trips
            granted = slots[_BUDGET] = trips if trips < allowed else allowed
            slots[_CYCLES] = cycles
            start = time.perf_counter()
            launch(self._frame)
            self._device.synchronize()
            left, stop, point, unspent, needed, loop, made, limit = _STATUS.unpack_from(slots)
            counters.trips += granted - left
            if loop and not around:
                run.reach(code.loops[loop - 1], made, limit)
            if stop == _FINISHED:
                results = outputs if lent else self._results(run, outputs, self._scratch)
                # A buffer that held something larger on the way has moved to the heap.
                for array, slot, address in lent or ():
                    if slots[slot] != address and array.size:
                        self._device.helper.copy([self._bytes(slot, 0, array.nbytes)], [array])
                if heap is not None:
                    heap.consolidate()
                return results
            if stop == _REPORTED:
                snapshot = self._snapshot(code.reports[point], arguments, iter(self._scratch))
                self._pack(slots, _FIRST_ARGUMENT, *numbers)
                yield snapshot
            elif stop == Stop.FAULT:
                raise failure(self._program.checks[point], self._scratch.tolist(), around)
            elif stop == Stop.OUT_OF_ROOM and heap is not None:
                slots[_HEAP], slots[_HEAP_END] = heap.extend(needed)
            elif stop == Stop.CALL:
                slots[Slot.NEEDED] = not self._call_library(code.calls[point], run, around)
            elif stop != Stop.HANDED_OVER:
                run.refuse_excess()
                growth = self._executable.limits.growth
                affordable = (cycles - unspent) * _AIMED_SECONDS / max(time.perf_counter() - start, 1e-9)
                trips, cycles = min(trips * growth, _MOST), int(min(affordable, cycles * growth, _MOST))
            run.poll(wants_trip=stop == _BEFORE_TRIP)

    def call(self, run: Run, arrays: list[Array]) -> list[Array] | None:
        device, slots, outputs = self._device, self._slots, []
        assert type(device) is CpuDevice
        if self._program.arena_size >= LEAST_METERED_BYTES:
            run.meter.charge(self._arena)
        try:
            numbers = device.upload_all(arrays)
            for allocate in filter(None, self._outputs.allocators):
                outputs.append(array := allocate())
                numbers.append(device.address(array))
        except OutOfMemoryError:
            return None
        slots[:] = self._blank
        self._pack(slots, _FIRST_ARGUMENT, *numbers)
        self._executable.launch(self._frame)
        if (stop := slots[_STOP]) == _FINISHED:
            return outputs
        self.is_plain = stop == Stop.FAULT
        return None

    def _call_library(self, call: HostCall, run: Run, around: Trips) -> bool:
        """Queue the call that the program has stopped for, unless the library declines it."""
        assert isinstance(self._device, CudaDevice)
        numbers, function = self._scratch[: call.buffers + call.sizes].tolist(), LIBRARIES[call.library]
        if (profiler := run.profiler) is not None:
            function = profiler.once(id(call), functools.partial(profiler.timed, function, call.section, around))
        return function(self._device, call.dtype, numbers[: call.buffers], numbers[call.buffers :])

    def release(self) -> None:
        self._arena = None
        if self._heap is not None:
            self._heap.release()

    def _bytes(self, buffer: int, start: int, size: int) -> Array:
        assert self._heap is not None
        return self._heap.bytes_at(self._slots[buffer] + start, size)
