"""The runtime that stands in for CuPy and a GPU."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import math
import os
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast, get_args

import numpy as np

from cudaep._devices import toolchain
from cudaep._devices.base import Array
from cudaep._devices.cuda import nvrtc
from cudaep._devices.cuda.gemm import Gemm
from cudaep._devices.cuda.loans import Loans
from cudaep._devices.cuda.quarantine import Quarantine, Receipt
from cudaep._devices.cuda.runtime import BlockShape, Event, Function, Properties, Runtime
from cudaep._devices.cuda.streams import ForeignStream
from cudaep._devices.meter import OutOfMemoryError
from cudaep._devices.sim import arguments, library, limits, log, stream
from cudaep._devices.sim.array import SimArray, address_of, contents_of
from cudaep._devices.sim.engine import Compiled, engine, load_kernels, own_shared_bytes
from cudaep._devices.sim.memory import Borrowed, MemoryLimit, current_limit, poisoned_bytes
from cudaep._devices.sim.pinned import PinnedMemory
from cudaep._devices.sim.stream import Block, Order, Stream, current_stream
from cudaep._dtypes import UINT8, DType, HostArray, describe
from cudaep._errors import DeviceError

_EVENTS_IN_FLIGHT = 2
"""How far the simulated GPU lags. A real queue is finite too, so a host that never waits still sees progress."""

_DEVICE_BIT = 1 << 62
"""The mark of an exported pointer. No host address has it, so a library that reads one on the host crashes."""

_stream_handles = itertools.count(1 << 20, 16)


class _SimEvent:
    """A point in a simulated stream's work."""

    def __init__(self, runtime: SimRuntime, epoch: int) -> None:
        self._runtime = runtime
        self._epoch = epoch
        self.stream, self.position = runtime.stream, runtime.stream.queued

    @property
    def done(self) -> bool:
        return self._epoch <= self._runtime.finished_epoch

    def synchronize(self) -> None:
        self._runtime.synchronize()


def queue_read(array: SimArray) -> HostArray:
    """A caller's kernel that reads the array on the current stream. It keeps the array alive no more than CuPy's."""
    reader = current_stream.get()
    reader.queued += 1
    if block := array.base.block:
        reader.use(block)
    return contents_of(array).copy()


def _bytes_of(array: HostArray) -> HostArray:
    if not array.flags.c_contiguous:
        raise DeviceError(f"sim: a raw copy would ignore the strides of {describe(array.dtype, array.shape)}")
    return array.reshape(-1).view(UINT8)


class SimRuntime(Runtime):
    """A simulated GPU with one stream, which runs kernels on the host and refuses what would be a fault on CUDA."""

    array_type = SimArray

    def __init__(
        self,
        order: Order | None = None,
        multiprocessors: int = 3,
        memory_limit: int | None = None,
        has_blas: bool = True,
        given_stream: ForeignStream | None = None,
        clock: Callable[[], float] = lambda: math.nan,
    ) -> None:
        """Make a GPU whose blocks, and the threads in each, run in `order`. CUDAEP_SIM_ORDER gives the default.

        `memory_limit` is in bytes of device memory. `given_stream` is only kept, for a test to look at. `clock` gives
        the seconds that an event records, since no time of a GPU's passes here.
        """
        chosen = order or os.environ.get("CUDAEP_SIM_ORDER") or "ascending"
        if chosen not in get_args(Order):
            raise DeviceError(
                f"sim: the thread order (CUDAEP_SIM_ORDER) is {chosen!r}, not 'ascending' or 'descending'"
            )
        if not 1 <= multiprocessors <= limits.MOST_MULTIPROCESSORS:
            raise DeviceError(f"sim: 1 to {limits.MOST_MULTIPROCESSORS} multiprocessors, not {multiprocessors}")
        self._architecture = os.environ.get("CUDAEP_SIM_ARCH")
        if self._architecture and not re.fullmatch(r"sm_[0-9]+[a-z]?", self._architecture):
            raise DeviceError(f"sim: CUDAEP_SIM_ARCH is {self._architecture!r}, not an architecture such as 'sm_90'")
        self.order = cast(Order, chosen)
        self._multiprocessors = multiprocessors
        self._limit = None if memory_limit is None else MemoryLimit(memory_limit)
        self._has_blas, self._clock = has_blas, clock
        self.given_stream = given_stream
        self._stream_handle = given_stream.handle if given_stream else next(_stream_handles)
        self.on_adopt: Callable[[SimArray], None] | None = None
        """A check that sees each array that a caller hands in, and may refuse it."""
        self.library = library.SimLibrary()
        self.erf = library.erf
        self.kernels = library.SimKernels()
        self.finished_epoch = -1
        self._pinned = PinnedMemory()
        self.stream = own = Stream()
        self.quarantine = Quarantine(own.pool)
        self._loans = Loans(lambda: own.finished == own.queued, self.quarantine)
        self._adopted: list[weakref.ref[Block]] = []

    @property
    def stream_handle(self) -> int:
        return self._stream_handle

    def describe(self) -> Properties:
        registers = f", registers of {self._architecture} by NVRTC {nvrtc.version()}" if self._architecture else ""
        compiler = toolchain.compiler_identity(toolchain.CXX)
        identity = f"sim, {self._multiprocessors} multiprocessors, {self.order}, {compiler}{registers}"
        return Properties("simulator (no GPU)", identity, self._multiprocessors, True, limits.SHARED_BYTES)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        order, limit = stream.current_order.get(), current_limit.get()
        callers = current_stream.get()
        self.stream.wait_for(callers)
        try:
            stream.current_order.set(self.order)
            current_limit.set(self._limit)
            current_stream.set(self.stream)
            with np.errstate(all="ignore"):
                yield
        except MemoryError as error:
            raise OutOfMemoryError(f"sim: out of memory: {error}") from error
        finally:
            stream.current_order.set(order)
            current_limit.set(limit)
            current_stream.set(callers)
            callers.wait_for(self.stream)
            while self._adopted:
                if block := self._adopted.pop()():
                    self.stream.use(block)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        stream.require_active("an allocation")
        nbytes = math.prod(shape) * dtype.itemsize
        try:
            if self._limit:
                self._limit.require(nbytes)  # Before the host fills that much.
            return SimArray(poisoned_bytes(nbytes).view(dtype).reshape(shape))
        except (MemoryError, ValueError) as error:
            raise OutOfMemoryError(f"sim: cannot allocate {describe(dtype, shape)}: {error}") from error

    def address(self, array: Array) -> int:
        return address_of(array)

    def adopt(self, value: object) -> Array | None:
        if not isinstance(value, SimArray):
            return None
        if self.on_adopt:
            self.on_adopt(value)
        if block := (allocation := value.base).block:
            self._adopted.append(weakref.ref(block))
            if not allocation.receipt:
                self._loans.watch(allocation, block, allocation.memory.nbytes)
        return value

    def hand_out(self, array: Array) -> Array:
        allocation = array.base
        allocation.receipt = allocation.receipt or Receipt(self.quarantine, allocation.block, allocation.memory.nbytes)
        return array

    def export(self, array: Array) -> int:
        return address_of(array) | _DEVICE_BIT

    def view(self, pointer: int, shape: tuple[int, ...], dtype: DType) -> Array:
        address, nbytes = pointer & ~_DEVICE_BIT, math.prod(shape) * dtype.itemsize
        if engine().room_at(address, address == pointer) < nbytes:
            raise DeviceError(
                f"sim: {describe(dtype, shape)} at {pointer:#x} does not lie in live device memory, or pinned memory"
            )
        memory: Any = (ctypes.c_char * nbytes).from_address(address)
        return SimArray(contents := np.ndarray(shape, dtype, memory), Borrowed(contents))

    def allocate_pinned(self, nbytes: int) -> HostArray:
        try:
            return self._pinned.allocate(nbytes)
        except (MemoryError, ValueError) as error:
            raise OutOfMemoryError(f"sim: cannot pin {nbytes} bytes: {error}") from error

    def copy_to_device(self, host: HostArray, array: Array) -> None:
        stream.require_active("a copy")
        pinned = self._pinned.holds(host)
        log.note(log.LoggedCopy("to_device", host.nbytes, pinned))
        _bytes_of(contents_of(array))[:] = self._pinned.read(_bytes_of(host)) if pinned else _bytes_of(host)

    def copy_to_host(self, array: Array, host: HostArray) -> None:
        stream.require_active("a copy")
        if not self._pinned.holds(host):
            raise DeviceError("sim: a queued copy to host memory that is not pinned would hide a wait")
        log.note(log.LoggedCopy("to_host", host.nbytes, pinned=True))
        self._pinned.write(_bytes_of(host), _bytes_of(contents_of(array)))

    def load(self, source: str, names: Sequence[str]) -> list[Function]:
        log.note(log.LoggedCompilation(source))
        kernels = zip(names, load_kernels(source, names), strict=True)
        return [self._function(source, name, kernel) for name, kernel in kernels]

    def _function(self, source: str, name: str, kernel: Compiled) -> Function:
        allowed = 0

        def allow_shared(nbytes: int) -> None:
            nonlocal allowed
            total = nbytes + kernel.shared_bytes
            if total > limits.SHARED_BYTES and (total := nbytes + own_shared_bytes(source, name)) > limits.SHARED_BYTES:
                raise DeviceError(f"sim: {name} has {total} bytes of shared memory, of at most {limits.SHARED_BYTES}")
            allowed = nbytes

        def launch(blocks: int, shape: BlockShape, values: tuple[Any, ...], cooperative: bool) -> None:
            limits.check_shape(name, shape, kernel.shared_bytes, allowed)
            self._launch(name, kernel, blocks, shape, values, cooperative)

        return Function(launch, functools.partial(self._count_resident_blocks, source, name, kernel), allow_shared)

    def _count_resident_blocks(self, source: str, name: str, kernel: Compiled, shape: BlockShape) -> int:
        registers, static_bytes = limits.MOST_REGISTERS, kernel.shared_bytes
        if self._architecture:
            used = nvrtc.resources(source, self._architecture)[name]
            registers, static_bytes = used.registers, used.shared_bytes
        each = limits.blocks_per_multiprocessor(registers, static_bytes + shape.shared_bytes, shape.threads)
        return self._multiprocessors * each

    def _launch(
        self, name: str, kernel: Compiled, blocks: int, shape: BlockShape, values: tuple[Any, ...], cooperative: bool
    ) -> None:
        if not 0 < blocks < 2**31:
            raise DeviceError(f"sim: {name} was launched with {blocks} blocks; CuPy would run one rather than none")
        packed = arguments.pack(name, kernel.entry, values)
        stream.launch(name)
        fault = None

        def run() -> dict[int, bytes]:
            nonlocal fault
            fault, touched = engine().launch(kernel, packed, blocks, shape, self.order == "descending", cooperative)
            return touched

        self._pinned.launch(run)
        if fault:
            self._finish()
            raise DeviceError(f"sim: {name}, {fault}")
        self._raise_hazard()

    def blas_problem(self) -> str | None:
        return None if self._has_blas else "this simulator was made without it"

    def gemm(self, call: Gemm) -> None:
        library.gemm(call)

    def stamp(self) -> object:
        return self._clock()

    def seconds_between(self, start: Any, end: Any) -> float:
        self._finish()
        self._raise_hazard()
        return float(end - start)

    def push_range(self, label: str) -> None:
        log.note(log.LoggedRange(label))

    def pop_range(self) -> None:
        log.note(log.LoggedRange(None))

    def record(self) -> Event:
        event = _SimEvent(self, self._pinned.epoch)
        self.finished_epoch = max(self.finished_epoch, self._pinned.epoch - _EVENTS_IN_FLIGHT)
        self._pinned.finish(self.finished_epoch)
        self._pinned.epoch += 1
        return event

    def wait_event(self, event: Event) -> None:
        assert isinstance(event, _SimEvent)
        self.stream.wait_for(event.stream, event.position)

    def synchronize(self) -> None:
        log.note(log.LoggedSynchronization("synchronize"))
        self._finish()
        self._raise_hazard()

    def close(self) -> None:
        self._finish()
        self._loans.close()
        self.quarantine.close()

    def _finish(self) -> None:
        self.stream.synchronize()
        self._pinned.synchronize()
        self.finished_epoch = self._pinned.epoch - 1

    def _raise_hazard(self) -> None:
        hazard, self._pinned.hazard = self._pinned.hazard, None
        if hazard:
            raise DeviceError(f"sim: {hazard}")
