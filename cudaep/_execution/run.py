"""`Run`, which holds all the state of one run, and `RunLock`, which lets one run at a time use a device."""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from cudaep._devices import Counters, Device, Meter, OutOfMemoryError, cancellation, forking
from cudaep._devices.forking import cached_property
from cudaep._devices.meter import default_limit
from cudaep._dtypes import DType
from cudaep._errors import Error, RunError, StoppedError
from cudaep._execution.profiler import Profiler
from cudaep._execution.usage import recorders
from cudaep._graph import MAP, SourceLines
from cudaep._primitives.randomness import Draws

Result = TypeVar("Result")

_UNLIMITED = 2**62


class Position(NamedTuple):
    """How many trips an outermost loop has made, and the most that it may make."""

    path: str
    trips: int
    limit: float

    def __str__(self) -> str:
        return f"instance {self.trips}" if self.path == MAP else f"trip {self.trips} of '{self.path}'"


class ValueInfo(NamedTuple):
    """A value of the eager tier, without its memory. `shape` is None for a sequence."""

    dtype: DType
    shape: tuple[int, ...] | None
    is_on_host: bool


class EagerState(NamedTuple):
    """The values of an eager loop, from a run's first time through it."""

    first: Sequence[ValueInfo | None]
    last: Sequence[ValueInfo | None]
    rows: Sequence[ValueInfo | None]
    condition: ValueInfo | None


@dataclass(slots=True)
class LoopRecord:
    """What a loop that the host drives has cost in one run, the loops inside it included."""

    trips: int = 0
    launches: int = 0
    host_syncs: int = 0
    state: EagerState | None = None


class Run:
    """One run of a model: its limits, what it has cost, its memory, its random draws and its observers.

    The tiers come back to `poll` many times a second, and that is where a run is stopped. Its time starts now.
    """

    compiling_seconds = 0.0
    profiler: Profiler | None = None
    on_progress: Callable[[Position], None] | None = None
    instances: dict[Any, Any]
    """The idle instances of programs, by their executables. A run takes one out for as long as it uses it."""
    is_counted = True
    """False for a turn on the device that does not run the model, and so is nobody's `last_run`."""
    snapshots = 0
    """How many trips its watches have shown. A program that starts again takes its own back."""
    is_first = False
    """Whether it is a graph's eager first run, in which a loop is compiled only if it makes many trips."""
    is_in_instance = False
    """Whether it is in one instance of a map, whose loops are then not the outermost."""
    earlier_trips = 0
    """Those of a map's earlier instances, which an instance that starts again does not take back."""
    _position: tuple[str, int, float] | None = None
    _interrupts: _DeferredInterrupts | None = None
    _set_aside = 0.0
    """The seconds spent in `half_of_time`."""

    def __init__(
        self, lock: RunLock, max_trips: int | None = None, timeout: float | None = None, seed: int | None = None
    ) -> None:
        self.seed = seed
        """The caller's, for this run alone."""
        self.counters, self.meter = Counters(), Meter(lock.memory_limit, lock.minds_host)
        self.records: dict[str, LoopRecord] = {}
        self.max_trips = _UNLIMITED if max_trips is None else max_trips
        self._lock, self._epoch, self.timeout = lock, lock.epoch, timeout
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout

    @cached_property
    def draws(self) -> Draws:
        """The executor sets them, unless nothing depends on them."""
        return Draws()

    @property
    def position(self) -> Position | None:
        return self._position and Position(*self._position)

    def reach(self, path: str, trips: int, limit: float) -> None:
        """Note how far an outermost loop has come."""
        if self.is_in_instance:
            return
        self._position = path, trips, limit
        if self.on_progress is not None:
            self.on_progress(Position(path, trips, limit))

    def record(self, path: str, trips: int, launches: int, host_syncs: int) -> LoopRecord:
        """Note one time through a loop. `launches` and `host_syncs` are what the counters had before it."""
        record = self.records.get(path) or self.records.setdefault(path, LoopRecord())
        record.trips += trips
        record.launches += self.counters.launches - launches
        record.host_syncs += self.counters.host_syncs - host_syncs
        return record

    def poll(self, wants_trip: bool = False, is_compiling: bool = False) -> None:
        """Raise `StoppedError`, or a deferred `KeyboardInterrupt`, if the run is not to go on."""
        if self._interrupts is not None and self._interrupts.is_pending:
            self.allow_interrupts()
        if wants_trip and self.counters.trips >= self.max_trips:
            why = f"it needs more than max_trips={self.max_trips} trips"
        elif self.timeout is not None and time.monotonic() > self._deadline:
            why = f"it took longer than timeout={self.timeout:g} s"
            if is_compiling:
                why += "; one run with more time leaves the code in the cache for later ones"
            elif self.compiling_seconds:
                why += f", of which compiling took {self.compiling_seconds:.2g} s; the next run finds that code ready"
        elif self._lock.epoch is not self._epoch:
            why = "it was cancelled"
        else:
            return
        where = "" if self.position is None else f" at {self.position}"
        message = f"the run was stopped{' while compiling' * is_compiling}{where}, because {why}"
        raise self.located(StoppedError(message))

    def located(self, error: Error) -> Error:
        """An error, with the outermost loop that the run is in and its trip."""
        if (at := self.position) is not None and at.path != MAP:
            error.loop, error.trip = at.path, at.trips
        return error

    def extend_deadline(self, seconds: float) -> None:
        """Leave time out of the timeout, or with a negative number count time that has passed before the run."""
        self._deadline += seconds

    @contextmanager
    def half_of_time(self) -> Iterator[None]:
        """A block in which `poll` raises after half of the remaining time. All such blocks share half the timeout."""
        deadline, start = self._deadline, time.monotonic()
        self._deadline = start + min(deadline - start, (self.timeout or math.inf) - 2 * self._set_aside) / 2
        try:
            yield
        finally:
            self._deadline = deadline
            self._set_aside += time.monotonic() - start

    def refuse_excess(self) -> None:
        """Stop a run that is past `max_trips`. Independent rows count their trips after they have made them."""
        if self.counters.trips > self.max_trips:
            self.counters.trips = self.max_trips
            if (at := self.position) is not None and at.path != MAP:
                self._position = at.path, min(at.trips, self.max_trips), at.limit
            elif at is not None and at.trips >= at.limit:
                self._position = None  # The instances have spent the trips together, and none is unfinished.
            self.poll(wants_trip=True)

    def start_trip(self) -> None:
        """Count a trip that the host drives, unless the run is to stop."""
        if self._interrupts is None:
            self._interrupts = _DeferredInterrupts()
        self.poll(wants_trip=True)
        self.counters.trips += 1

    def allow_interrupts(self) -> None:
        """Stop deferring Ctrl-C, and raise one that was deferred."""
        if (deferred := self._interrupts) is not None:
            self._interrupts = None
            deferred.release()


class _DeferredInterrupts:
    """Ctrl-C, put off until a trip ends. A second one is not, and a handler that the program has set is left alone.

    A trip that the host drives frees memory all the time, and Python drops an exception that lands in a finaliser.
    """

    def __init__(self) -> None:
        self.is_pending = False
        self._is_installed = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if self._is_installed:
            signal.signal(signal.SIGINT, self._defer)

    def _defer(self, *_: object) -> None:
        self.is_pending = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def release(self) -> None:
        if self._is_installed:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.is_pending:
            raise KeyboardInterrupt


class RunLock:
    """A device that runs use one at a time. Threads wait for their turn, and a run inside a run is refused."""

    def __init__(
        self, device: Device, memory_limit: int | None = None, source_lines: SourceLines | None = None
    ) -> None:
        """`source_lines` are the model's, for the errors of its runs."""
        self._source_lines = source_lines
        is_on_host = device.name in ("cpu", "sim")
        self.device = device
        self.memory_limit = default_limit(is_on_host) if memory_limit is None else memory_limit
        self.minds_host = is_on_host and memory_limit is None
        self.epoch = object()
        """A run that began in another epoch has been cancelled."""
        self.mutex = forking.Lock()
        self.last_run = Counters()
        """What the latest run of the model has cost."""

    def cancel(self) -> None:
        """Stop every run that has begun, from any thread."""
        self.epoch = object()

    def aside(self, action: Callable[..., Result], *arguments: Any) -> Result:
        """Call `action` in a turn of its own, for work on the device that is no run of the model."""
        run = Run(self)
        run.is_counted = False
        return self.hold(run, action, *arguments)

    def hold(self, run: Run, action: Callable[..., Result], *arguments: Any) -> Result:
        """Call `action` in the run's turn, with the device active and charging its work to that run."""
        thread, mutex, device = threading.get_ident(), self.mutex, self.device
        if mutex.holder == thread:
            raise Error(
                "the session is in the middle of a run on this thread, so a signal handler, a kernel or a callback "
                "cannot start another; use a second session"
            )
        try:
            while not mutex.rlock.acquire(True, cancellation.SECONDS_PER_POLL):
                run.poll()
            outer = cancellation.current_run.get()
            try:
                cancellation.current_run.set(run)
                mutex.holder = thread
                if device.host_waits:
                    device.do_host_waits(run.poll)
                device.charge_to(run.counters, run.meter)
                for usage in recorders:
                    usage.devices.add(device)
                with device.activate():
                    return action(*arguments)
            except OutOfMemoryError as error:  # Outside all nodes, as for a feed or an output.
                raise RunError(*error.args) from error.__cause__
            except Error as error:
                if self._source_lines is not None:
                    self._source_lines.add_to(error)
                raise
            finally:
                mutex.holder = None
                if run.is_counted:
                    self.last_run = run.counters
                cancellation.current_run.set(outer)
                if run._interrupts is not None:
                    run.allow_interrupts()
        finally:
            # Ctrl-C can come between any two lines, so only the lock knows whether this thread has it.
            try:  # noqa: SIM105
                mutex.rlock.release()
            except RuntimeError:
                pass
