"""Loading a graph under the best launch strategy that works on this device."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from cudaep._compiler import Machine, Program, Staged, with_timers
from cudaep._devices import CudaDevice, Device, NoCompilerError, OutOfMemoryError
from cudaep._devices.meter import GPU_LIMIT
from cudaep._errors import DeviceError, FeedError
from cudaep._execution.budget import Limits
from cudaep._execution.compiled import trial
from cudaep._execution.compiled.constants import Constants
from cudaep._execution.compiled.executable import Executable
from cudaep._execution.compiled.persistent import PersistentExecutable
from cudaep._execution.compiled.staged import StagedExecutable
from cudaep._execution.warning import warn_once

LAUNCHES = ("block", "grid", "staged")


class Strategies:
    """`launch` is "auto", or one of `LAUNCHES`."""

    def __init__(self, device: Device, launch: str) -> None:
        self._device, self._constants = device, Constants(device)
        self._profiled: weakref.WeakKeyDictionary[Executable, Executable] = weakref.WeakKeyDictionary()
        self._is_forced = launch != "auto"
        self._usable = [launch] if self._is_forced else list(LAUNCHES)
        if not isinstance(device, CudaDevice):
            if self._is_forced:
                raise FeedError(f"launch={launch!r} chooses among CUDA's strategies, but the device is {device.name}")
            self._usable = ["c"]
        elif "grid" in self._usable and not device.properties.supports_cooperative:
            if self._is_forced:
                raise DeviceError(f"launch='grid' needs cooperative launches, which {device.properties.model} lacks")
            self._usable.remove("grid")

    def _machine(self, *strategies: str) -> Machine:
        device = self._device
        multiprocessors = device.properties.multiprocessors if isinstance(device, CudaDevice) else 1
        return Machine(strategies, multiprocessors, int(min(device.meter.limit, GPU_LIMIT)))

    def load(self, translate: Callable[[Machine], Program], limits: Limits) -> Executable:
        """Raises `DeviceError` if no strategy is left."""
        while True:
            program = translate(self._machine(*self._usable))
            try:
                with self._device.failures():
                    self.try_out(program.strategy)
                    return self._start(program, limits)
            except DeviceError as error:
                self.give_up(program.strategy, error)

    def profiled(self, executable: Executable, limits: Limits) -> Executable:
        """What runs in its place under a profiler. A staged program stays as it is, since the host times it."""
        if isinstance(executable.program.code, Staged):
            return executable
        if executable not in self._profiled:
            with self._device.failures():
                self._profiled[executable] = self._start(with_timers(executable.program, self._machine()), limits)
        return self._profiled[executable]

    def try_out(self, strategy: str, afresh: bool = False) -> None:
        if isinstance(self._device, CudaDevice):
            trial.require_trust(self._device, self._machine(strategy), self._start, afresh)

    def _start(self, program: Program, limits: Limits) -> Executable:
        if isinstance(program.code, Staged):
            assert isinstance(self._device, CudaDevice)
            return StagedExecutable(program, program.code, self._device, self._constants)
        return PersistentExecutable(program, program.code, self._device, self._constants, limits)

    def give_up(self, strategy: str, error: DeviceError) -> None:
        """Leave a strategy that has failed to the others, or raise if there are none or they would fare no better."""
        if isinstance(error, OutOfMemoryError | NoCompilerError) or strategy == "c":
            raise error
        if self._usable == [strategy]:
            raise DeviceError(f"launch strategy '{strategy}' cannot be used: {error}") from error
        if strategy in self._usable:
            self._usable.remove(strategy)
            warn_once(f"cudaep will not use the launch strategy '{strategy}', and tries the next: {error}")
