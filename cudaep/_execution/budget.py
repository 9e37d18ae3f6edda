"""How far a run may go. The tiers come back to its budget many times a second, and that is where it is stopped."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from cudaep._devices import Counters, Device, Meter
from cudaep._errors import StoppedError
from cudaep._execution.interrupts import HeldInterrupts
from cudaep._execution.records import Records

_UNLIMITED = 2**62


@dataclass(frozen=True)
class Limits:
    """What a program's first launch is granted, and how fast that grows. Tests shrink these, so that it stops often."""

    first_trips: int = 4096
    first_cycles: int = 2 * 10**8
    growth: int = 8
    first_heap_bytes: int = 1 << 22
    heap_growth: int = 4


class Position(NamedTuple):
    """How many trips an outermost loop has made, and the most that it may make."""

    path: str
    trips: int
    limit: float


class Budget:
    """Trips are counted at every depth, in `counters`. The time runs from now."""

    def __init__(
        self,
        max_trips: int | None = None,
        timeout: float | None = None,
        is_cancelled: Callable[[], bool] = bool,
        meter: Meter = Device.meter,
    ) -> None:
        self.counters, self.records, self.meter = Counters(), Records(), meter
        self._most_trips = _UNLIMITED if max_trips is None else min(max_trips, _UNLIMITED)
        self._timeout, self._is_cancelled = timeout, is_cancelled
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._interrupts: HeldInterrupts | None = None
        self.may_hold_interrupts = False
        """Whoever sets this must call `rest` before the caller has control again."""
        self.sightings = 0
        self.position: Position | None = None
        self.observer: Callable[[Position], None] | None = None

    @property
    def trips_left(self) -> int:
        return self._most_trips - self.counters.trips

    def reach(self, path: str, trips: int, limit: float) -> None:
        self.position = Position(path, trips, limit)
        if self.observer is not None:
            self.observer(self.position)

    def poll(self, wants_trip: bool = False) -> None:
        """Raises `StoppedError` if the run is not to go on."""
        if self._interrupts is not None and self._interrupts.is_pending:
            self.rest()
        if wants_trip and self.counters.trips >= self._most_trips:
            raise self._stopped(f"it needs more than max_trips={self._most_trips} trips")
        if self._timeout is not None and time.monotonic() > self._deadline:
            raise self._stopped(f"it took longer than timeout={self._timeout:g} s")
        if self._is_cancelled():
            raise self._stopped("it was cancelled")

    def spend_trip(self) -> None:
        """For a trip that the host drives."""
        if self._interrupts is None and self.may_hold_interrupts:
            self._interrupts = HeldInterrupts()
        self.poll(wants_trip=True)
        self.counters.trips += 1

    def rest(self) -> None:
        """Stop holding Ctrl-C, and raise one that was held."""
        if (held := self._interrupts) is not None:
            self._interrupts = None
            held.release()

    def _stopped(self, why: str) -> StoppedError:
        where = "" if self.position is None else f" at trip {self.position.trips} of '{self.position.path}'"
        return StoppedError(f"the run was stopped{where}, because {why}")
