"""The seam under the CUDA device. CuPy stands behind it on a GPU, and the simulator elsewhere."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from cudaep._devices.base import BLOCK_THREADS, Array
from cudaep._devices.cuda.gemm import Gemm
from cudaep._devices.cuda.namespace import EagerKernels
from cudaep._devices.cuda.quarantine import Quarantine
from cudaep._dtypes import DType, HostArray


@dataclass(frozen=True)
class Properties:
    """What the compiler needs to know of a GPU."""

    model: str
    identity: str
    """Tells this GPU model, architecture, driver and compiler from others, for use as a cache key."""
    multiprocessors: int
    supports_cooperative: bool
    shared_bytes: int
    """The most shared memory that a block may have, static and dynamic together."""


class BlockShape(NamedTuple):
    """The threads of each block of a launch, and its bytes of dynamic shared memory."""

    threads: int = BLOCK_THREADS
    shared_bytes: int = 0


class Function(NamedTuple):
    """A loaded kernel."""

    launch: Callable[[int, BlockShape, tuple[Any, ...], bool], None]
    """Queues so many blocks, cooperatively or not. The arguments follow CuPy's rules."""
    count_resident_blocks: Callable[[BlockShape], int]
    allow_shared: Callable[[int], None]
    """Lets launches have so many bytes of dynamic shared memory. Unasked, CUDA stops at 48 KiB with the static."""


class Event(Protocol):
    """A point in a stream's queue."""

    @property
    def done(self) -> bool:
        """Whether the work queued before it has finished. Asking does not wait."""

    def synchronize(self) -> None:
        """Wait for that work."""


class Runtime(ABC):
    """One stream on one GPU. Nothing here counts or checks sizes: the device does that."""

    library: Any
    """CuPy's namespace, as far as `Namespace` uses it."""
    erf: Callable[[Array], Array]
    kernels: EagerKernels
    array_type: Any
    quarantine: Quarantine
    gpu_index: int | None = None
    """CUDA's number for the GPU, if it is a real one."""

    @property
    @abstractmethod
    def stream_handle(self) -> int:
        """The stream as other libraries know it."""

    @abstractmethod
    def describe(self) -> Properties:
        """What the GPU is."""

    @abstractmethod
    def activate(self) -> AbstractContextManager[None]:
        """The stretch in which the GPU and the stream are current, as `Device.activate` says."""

    def selected(self) -> AbstractContextManager[None]:
        """A stretch in which the GPU is the current one, but the stream need not be."""
        return nullcontext()

    def failures(self) -> AbstractContextManager[None]:
        """A stretch in which the libraries' failures become `DeviceError`."""
        return nullcontext()

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Device memory. It may be dropped while queued work uses it, because its next user queues behind."""

    @abstractmethod
    def address(self, array: Array) -> int:
        """Where an array's first element lies."""

    @abstractmethod
    def adopt(self, value: object) -> Array | None:
        """A caller's value as an array of this GPU without a copy, or None if it lies elsewhere."""

    @abstractmethod
    def hand_out(self, array: Array) -> Array:
        """A C-contiguous array, not empty, as one whose memory goes to the quarantine when it is dropped."""

    def export(self, array: Array) -> int:
        """The pointer that another library is given for an array, which the caller keeps alive."""
        return self.address(array)

    @abstractmethod
    def view(self, pointer: int, shape: tuple[int, ...], dtype: DType) -> Array:
        """A C-contiguous array, not empty, over device or pinned memory that another library holds a pointer to."""

    @abstractmethod
    def allocate_pinned(self, nbytes: int) -> HostArray:
        """Page-locked bytes, which must outlive the queued work that uses them."""

    @abstractmethod
    def copy_to_device(self, host: HostArray, array: Array) -> None:
        """Queue a copy between contiguous arrays of one byte size."""

    @abstractmethod
    def copy_to_host(self, array: Array, host: HostArray) -> None:
        """Queue a copy between contiguous arrays of one byte size."""

    @abstractmethod
    def load(self, source: str, names: Sequence[str]) -> list[Function]:
        """The named kernels of CUDA source, compiled through the code cache."""

    def compile_ahead(self, sources: Sequence[str]) -> None:  # noqa: B027
        """Put sources that are about to be loaded into the code cache, side by side if the runtime can."""

    @abstractmethod
    def blas_problem(self) -> str | None:
        """Why cuBLAS cannot be used, or None if it can."""

    @abstractmethod
    def gemm(self, call: Gemm) -> None:
        """Queue a product, none of whose lengths is 0, at its type's full precision."""

    @abstractmethod
    def stamp(self) -> object:
        """Queue an event that keeps the time. The GPU is `selected`."""

    @abstractmethod
    def seconds_between(self, start: Any, end: Any) -> float:
        """Wait for the later of two stamps. The simulator has no time to give, and gives NaN."""

    @abstractmethod
    def push_range(self, label: str) -> None:
        """Open an NVTX range on this thread."""

    @abstractmethod
    def pop_range(self) -> None:
        """Close the innermost one."""

    @abstractmethod
    def record(self) -> Event:
        """Mark the present end of the queue."""

    @abstractmethod
    def wait_event(self, event: Event) -> None:
        """Hold later work back until an event of any stream has passed. The host does not wait."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the queue to empty."""

    @abstractmethod
    def close(self) -> None:
        """Let queued work finish, and give its memory back. A finaliser calls this, so it never raises."""
