"""A session's runs take turns on its device."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

from cudaep._devices import Counters, Device, Meter
from cudaep._devices.meter import default_limit
from cudaep._execution import Budget

Result = TypeVar("Result")

_SECONDS_PER_POLL = 0.02


class Turns:
    def __init__(self, device: Device, memory_limit: int | None) -> None:
        is_on_host = device.name in ("cpu", "sim")
        self._memory_limit = default_limit(is_on_host) if memory_limit is None else memory_limit
        self._minds_host = is_on_host and memory_limit is None
        self._device, self._lock = device, threading.RLock()
        self.latest = Counters()
        self.era = object()
        """Each `cancel` replaces it, in one step, so that two at once cannot leave a run out of reach."""

    def budget(self, max_trips: int | None = None, timeout: float | None = None, began_in: object = None) -> Budget:
        """For a run that begins now, or that `began_in` an `era` read earlier."""
        era = began_in or self.era
        return Budget(max_trips, timeout, lambda: self.era is not era, Meter(self._memory_limit, self._minds_host))

    def cancel(self) -> None:
        self.era = object()

    def dash(self, action: Callable[[], Result | None]) -> Result | None:
        """`action()`, for a short launch on the CPU that nothing could stop. None if it needs a proper turn."""
        device = self._device
        if not self._minds_host:  # A limit that was asked for has to be metered.
            return None
        try:
            if not self._lock.acquire(False) or device.host_waits:
                return None
            device.counters, device.meter = Counters(), Device.meter
            self.latest = device.counters
            return action()
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:
                pass

    def take(self, budget: Budget, action: Callable[[], Result], is_run: bool = True) -> Result:
        """`action()`, with the device active and counting for this run."""
        try:
            while not self._lock.acquire(True, _SECONDS_PER_POLL):
                budget.poll()
            if self._device.host_waits:
                self._device.do_host_waits(budget.poll)
            self._device.counters, self._device.meter, budget.may_hold_interrupts = budget.counters, budget.meter, True
            try:
                with self._device.activate():
                    return action()
            finally:
                self.latest = budget.counters if is_run else self.latest
                budget.rest()
        finally:
            # Ctrl-C can come between any two lines, so only the lock knows whether this thread has it.
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:
                pass
