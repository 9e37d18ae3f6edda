"""Running a program that is one function: launch it with a budget, see why it stopped, and let it go on."""

from __future__ import annotations

import struct
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from cudaep._compiler import MEETING_SLOTS, MOST_BLOCKS, Buffer, Persistent, Program, Slot, Stop
from cudaep._devices import BLOCK_THREADS, PROGRAM_ENTRY, Array, CudaDevice, Device, Total
from cudaep._devices.cpu import services
from cudaep._devices.meter import LEAST_METERED_BYTES
from cudaep._dtypes import INT64, UINT8
from cudaep._execution.budget import Limits
from cudaep._execution.compiled.constants import Constants
from cudaep._execution.compiled.executable import Executable, Operands, failure
from cudaep._execution.compiled.heap import FIXED, Heap
from cudaep._execution.values import Raw, Run, Trips, Work
from cudaep._primitives.randomness import Draws

_REPORT = struct.Struct(f"5q{8 * (Slot.LOOP - Slot.NEEDED - 1)}x3q")
"""The slots from BUDGET to NEEDED, and from LOOP to LIMIT."""

# Looking up a member of an enumeration would be a good part of a short run's time.
_BUDGET, _STOP, _CYCLES, _FIRST_ARGUMENT = int(Slot.BUDGET), int(Slot.STOP), int(Slot.CYCLES), 8 * len(Slot)
_FINISHED, _REPORTED, _BEFORE_TRIP = int(Stop.FINISHED), int(Stop.REPORT), int(Stop.BUDGET_USED)
_MOST = 2**60

_SERVICES: dict[Slot, Callable[[], int]] = {
    Slot.SHARE: services.share_address,
    Slot.SGEMM: lambda: services.gemm_address("s"),
    Slot.DGEMM: lambda: services.gemm_address("d"),
}

_AIMED_SECONDS = 0.025
"""A launch cannot be interrupted, so this is about how long Ctrl-C, a timeout or a display has to wait."""

_CPU_CAUTION = 10
"""On a CPU stopping costs next to nothing, so the first launch allows for an estimate that is far too low."""


class PersistentExecutable(Executable):
    def __init__(
        self, program: Program, code: Persistent, device: Device, constants: Constants, limits: Limits
    ) -> None:
        super().__init__(program, device)
        self._code, layout, memory = code, code.layout, program.memory
        self._blank = np.zeros(layout.size, INT64)
        self._launch = self._load_grid() if program.strategy == "grid" else device.load_program(code.source)
        self._frame: Any = device.pinned((layout.size,), INT64)
        self._slots = self._frame.data
        """The frame again. This is quicker to index."""
        self._arena = device.empty((memory.arena_size,), UINT8, FIXED)
        self._heap = Heap(device, limits) if memory.slots else None
        self._blank[Slot.ARENA] = device.address(self._arena)
        for buffer in memory.swapped:
            self._blank[layout.moving[buffer]] = memory.offsets[buffer]
        for buffer, slot in layout.constants.items():
            self._blank[slot] = device.address(constants.on_device(buffer))
        for slot in code.services:
            self._blank[slot] = _SERVICES[slot]()
        self._arguments = struct.Struct(f"{layout.argument_count}q")
        self._first_grant = limits.first_trips, limits.first_cycles // (_CPU_CAUTION if program.strategy == "c" else 1)
        self._growth = limits.growth

    def _load_grid(self) -> Callable[[Any], None]:
        device = self._device
        assert isinstance(device, CudaDevice)
        (kernel,) = device.load_kernels(self._code.source, [PROGRAM_ENTRY])
        blocks = max(min(-(-self._code.threads // BLOCK_THREADS), kernel.resident_blocks, MOST_BLOCKS), 1)
        self._meeting = device.xp.full((MEETING_SLOTS,), 0, dtype=INT64)
        self._blank[Slot.MEETING] = device.address(self._meeting)
        return lambda frame: kernel(blocks, (np.uintp(frame.ctypes.data),), cooperative=True)

    def _start(self, inputs: Sequence[Raw], draws: Draws, bound: Any) -> Operands:
        frame = self._frame
        operands = self._bind(inputs, draws, bound)
        frame[:] = self._blank
        self._arguments.pack_into(self._slots, _FIRST_ARGUMENT, *operands.arguments)
        if self._heap is not None:
            self._slots[Slot.HEAP], self._slots[Slot.HEAP_END] = self._heap.start()
        return operands

    def dash(self, inputs: Sequence[Raw], draws: Draws) -> list[Raw] | None:
        operands, slots = self._start(inputs, draws, None), self._slots
        slots[_BUDGET], slots[_CYCLES] = self._first_grant
        self._launch(self._frame)
        if slots[_STOP] != _FINISHED:
            return None
        self._device.counters.trips = self._first_grant[0] - slots[_BUDGET]
        return self._results(operands, self._numbers(), draws)

    def run(self, inputs: Sequence[Raw], run: Run, around: Trips = (), bound: Any = None) -> Work[list[Raw]]:
        frame, device, heap, budget = self._frame, self._device, self._heap, run.budget
        self._settle()
        operands, self.may_dash = self._start(inputs, run.draws, bound), False
        is_short = self.program.strategy == "c" and not self.program.lowered.draws
        if self._arena.size >= LEAST_METERED_BYTES:
            budget.meter.charge(self._arena)
        launch = self._launch
        if run.profiler is not None:
            frame[self._code.layout.tallies] = run.profiler.tallies(self, self._code.sections, around)
            launch = run.profiler.spanned(launch, Total(PROGRAM_ENTRY))
        (trips, cycles), slots = self._first_grant, self._slots
        while True:
            granted = slots[_BUDGET] = min(budget.trips_left, trips)
            slots[_CYCLES] = cycles
            start, self._is_running = time.perf_counter(), True
            launch(frame)
            device.synchronize()
            self._is_running = False
            left, stop, point, unspent, needed, loop, made, limit = _REPORT.unpack_from(slots)
            budget.counters.trips += granted - left
            if loop and not around:
                budget.reach(self._code.loops[loop - 1], made, limit)
            if stop == _FINISHED:
                results = self._results(operands, self._numbers(), run.draws)
                if heap is not None:
                    heap.tidy()
                self.may_dash = is_short
                return results
            is_short = False
            if stop == _REPORTED:
                sighting = self._sighting(self._code.reports[point], operands, self._numbers())
                self._arguments.pack_into(slots, _FIRST_ARGUMENT, *operands.arguments)
                yield sighting
            elif stop == Stop.FAULT:
                raise failure(self._code.checks[point], self._numbers(), around)
            elif stop == Stop.OUT_OF_ROOM and heap is not None:
                frame[Slot.HEAP], frame[Slot.HEAP_END] = heap.extend(needed)
            else:
                affordable = (cycles - unspent) * _AIMED_SECONDS / max(time.perf_counter() - start, 1e-9)
                trips, cycles = min(trips * self._growth, _MOST), int(min(affordable, cycles * self._growth, _MOST))
            budget.poll(wants_trip=stop == _BEFORE_TRIP)

    def _numbers(self) -> Iterator[int]:
        return iter(self._slots[self._code.layout.scratch :])

    def _head(self, buffer: Buffer, size: int) -> Array:
        assert self._heap is not None
        return self._heap.bytes_at(int(self._frame[self._code.layout.moving[buffer]]), size)

    def release(self) -> None:
        if self._heap is not None:
            self._heap.release()
