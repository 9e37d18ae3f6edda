"""What the tiers need from a device."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from cudaep._devices.meter import LEAST_METERED_BYTES, Meter
from cudaep._dtypes import DType, HostArray
from cudaep._errors import DeviceError

Array: TypeAlias = Any
"""An array in a device's memory: CuPy's, NumPy's or the simulator's."""

MOST_CPU_THREADS = 8
"""By default. A stage is short, so more would spend their gain on waiting for each other."""

WARP = 32

BLOCK_THREADS = 256
"""The block size of a CUDA launch that asks for no other."""

STATIC_SHARED_BYTES = 48 * 1024
"""The most shared memory that a kernel may declare with a size. Any GPU gives a block this much."""

PROGRAM_ENTRY = "cudaep_program"
"""The function that a generated program exports. Its one parameter is the frame, a `long long *`."""

_NOTHING_TO_TURN = nullcontext()


@dataclass
class Counters:
    """What a run cost, and its seed. On `cpu` nothing crosses a bus and the host never waits."""

    trips: int = 0
    launches: int = 0
    host_syncs: int = 0
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    seed: int | None = field(default=None, compare=False)
    """The `seed=` that repeats the run. It is None if none was given and the model has no random operator."""


class Helper(ABC):
    """The only way in which the orchestrator moves device memory. Destinations are C-contiguous."""

    @abstractmethod
    def concat_output(self, parts: Sequence[Array], output: Array) -> None:
        """Lay equally shaped, C-contiguous per-trip values end to end in `output`, in one launch."""

    @abstractmethod
    def copy(self, sources: Sequence[Array], destinations: Sequence[Array]) -> None:
        """Copy each C-contiguous source to its destination of the same byte size, all in one launch."""

    @abstractmethod
    def transpose(self, source: Array, permutation: Sequence[int], output: Array) -> None:
        """Write the C-contiguous `source` to `output` with its axes permuted, in one launch."""


class Device(ABC):
    """One session's handle on a device: one stream, used by one thread at a time, inside `activate`."""

    name: str
    is_gpu: bool
    """Whether its memory is apart from the host's and it runs CUDA, as the simulator does too."""
    helper: Helper
    counters: Counters
    meter = Meter()
    """These two are those of the run that the device is charging to, so never keep a reference to them."""
    xp: Any
    """The array functions that eager primitives may call. Each call that computes counts as a launch."""
    host_waits: list[Callable[[], bool]]
    """Queued waits that only the host can do, such as for another API's semaphore. `activate` does them first.

    Each blocks briefly and says whether it is over, or raises if it never can be.
    """

    def do_host_waits(self, poll: Callable[[], object] = bool) -> None:
        """Do the `host_waits`. If `poll` raises they still stand, as they do after Ctrl-C."""
        for wait in self.host_waits[:]:
            try:
                while not wait():
                    poll()
            except DeviceError:
                self._forget(wait)
                raise
            self._forget(wait)

    def _forget(self, wait: Callable[[], bool]) -> None:
        with suppress(ValueError):  # Another thread has done it too.
            self.host_waits.remove(wait)

    @abstractmethod
    def activate(self) -> AbstractContextManager[None]:
        """Make this device and its stream current, and turn its runtime's failures into `DeviceError`.

        Work inside comes after what the caller has queued, and what the caller queues later comes after it.
        """

    def failures(self) -> AbstractContextManager[None]:
        """Turn the runtime's failures into `DeviceError` here, for a caller inside `activate` that can recover."""
        return _NOTHING_TO_TURN

    def charge_to(self, counters: Counters, meter: Meter) -> None:
        """Count the work and the memory from now on as those of one run."""
        self.counters, self.meter = counters, meter

    @contextmanager
    def charging(self, counters: Counters, meter: Meter) -> Iterator[None]:
        """The same for a stretch inside another run."""
        outer = self.counters, self.meter
        self.charge_to(counters, meter)
        try:
            yield
        finally:
            self.charge_to(*outer)

    def unmetered(self) -> AbstractContextManager[None]:
        """A stretch with no memory limit, for the model's weights, which belong to the session and to no run."""
        return self.charging(self.counters, Device.meter)

    def trim(self) -> None:  # noqa: B027
        """Give the memory that nothing uses any more back to the driver. A finaliser calls this, so it never raises."""

    def empty(self, shape: Sequence[int], dtype: DType, what: str | None = None) -> Array:
        """Fresh C-contiguous memory, or an `OutOfMemoryError` that says `what` it was for."""
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < LEAST_METERED_BYTES:
            return self._allocate(shape, dtype, nbytes)
        self.meter.require(nbytes, what or (dtype, shape))
        self.meter.charge(array := self._allocate(shape, dtype, nbytes))
        return array

    def allocator(self, shape: Sequence[int], dtype: DType) -> Callable[[], Array]:
        """A function that gives fresh memory of one type, for a caller that needs such memory in every run."""
        return functools.partial(self.empty, shape, dtype)

    @abstractmethod
    def _allocate(self, shape: Sequence[int], dtype: DType, nbytes: int) -> Array: ...

    @abstractmethod
    def address(self, array: Array) -> int:
        """Where the first element lies."""

    @abstractmethod
    def adopt(self, value: object) -> Array | None:
        """A value as an array of this device without a copy, or None if it does not lie in this device's memory.

        Its owner may drop it while queued work uses it.
        """

    def hand_out(self, values: list[Any]) -> list[Any]:
        """Outputs as the caller gets them, who may drop one while any stream reads it. A sequence is a list."""
        return values

    @abstractmethod
    def upload(self, host: HostArray) -> Array:
        """A C-contiguous array on the device. It does not wait, and on `cpu` it may be `host` itself."""

    @abstractmethod
    def pinned(self, shape: Sequence[int], dtype: DType) -> HostArray:
        """Zeroed, page-locked host memory, which kernels can reach at its host address.

        It may be dropped while queued work uses it, but not written to until `synchronize`.
        """

    @abstractmethod
    def download(self, array: Array, pinned: HostArray) -> None:
        """Queue a copy into pinned memory of the same byte size. It has arrived after `synchronize`."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all queued work."""

    def read(self, array: Array) -> HostArray:
        """A copy of a C-contiguous array in pinned memory, which is waited for."""
        self.download(array, host := self.pinned(array.shape, array.dtype))
        self.synchronize()
        return host

    @abstractmethod
    def check_range(self, values: Array, low: int, high: int, ticket: int, status: HostArray) -> None:
        """Queue a check that the C-contiguous int64 `values` lie in [low, high], in one launch.

        `status` is a pinned int64[2]. If `status[0]` is still 0 and a value lies outside, it becomes the positive
        `ticket`, and `status[1]` the first such value.
        """
