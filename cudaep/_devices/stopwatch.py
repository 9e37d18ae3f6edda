"""Timing stretches of a device's work without waiting for each."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from cudaep._devices.base import Device
from cudaep._devices.cuda.device import CudaDevice
from cudaep._devices.cuda.runtime import Runtime

_MOST_PENDING = 256
"""A GPU has nearly always passed an event this far back, so reading it is no wait."""


@dataclass(eq=False, slots=True)
class Total:
    """The calls and the seconds of one timed stretch. The seconds are NaN on `sim`."""

    label: str
    calls: int = 0
    seconds: float = 0.0


class Stopwatch:
    """By the host's clock, for a device whose work is done when its call returns."""

    def start(self, total: Total) -> Any:
        return time.perf_counter()

    def stop(self, total: Total, started: Any) -> None:
        total.seconds += time.perf_counter() - started
        total.calls += 1

    def settle(self) -> None:
        """Bring every total up to date. No counter sees a wait in here."""


class _EventStopwatch(Stopwatch):
    """Each stretch lies between two events on the stream, and is an NVTX range."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._pending: deque[tuple[Total, Any, Any]] = deque()

    def start(self, total: Total) -> Any:
        self._runtime.push_range(total.label)
        return self._runtime.stamp()

    def stop(self, total: Total, started: Any) -> None:
        self._runtime.pop_range()
        self._pending.append((total, started, self._runtime.stamp()))
        total.calls += 1
        self._read(keep=_MOST_PENDING)

    def settle(self) -> None:
        self._read(keep=0)

    def _read(self, keep: int) -> None:
        while len(self._pending) > keep:
            total, start, end = self._pending.popleft()
            total.seconds += self._runtime.seconds_between(start, end)


def stopwatch(device: Device) -> Stopwatch:
    return _EventStopwatch(device.runtime) if isinstance(device, CudaDevice) else Stopwatch()
