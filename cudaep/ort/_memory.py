"""Device memory for onnxruntime: its allocators, and the copies that it asks for directly and through Memcpy nodes."""

from __future__ import annotations

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from cudaep._devices import Array, Device, open_device
from cudaep._devices.cuda.quarantine import BATCH_BLOCKS, BATCH_BYTES
from cudaep._devices.forking import cached_property
from cudaep._dtypes import UINT8, DType
from cudaep._errors import DeviceError
from cudaep.ort._abi import HOST_ACCESSIBLE, STRUCTS, api, host_view, words
from cudaep.ort._shim import CallbackKind, Native, Releasable, implements
from cudaep.ort._targets import GpuTarget, Targets, is_pageable, runtime_of

_SMALLEST_BLOCK = 1 << 9
_LARGEST_POOLED_BLOCK = 1 << 18


class _CurrentRun(threading.local):
    token: object = None
    """An object that stands for the run that this thread is in."""


_run = _CurrentRun()


def begin_run() -> None:
    _run.token = object()


def end_run() -> None:
    _run.token = None


class _FreedBlock:
    """A small block in the quarantine, which joins the spare ones on leaving it."""

    __slots__ = ("_entry", "_spare")

    def __init__(self, spare: list[tuple[int, Array]], pointer: int, block: Array) -> None:
        self._spare, self._entry = spare, (pointer, block)

    def __del__(self) -> None:
        _keep(self._spare, *self._entry)


def _keep(spare: list[tuple[int, Array]], pointer: int, block: Array) -> None:
    if len(spare) < min(2 * BATCH_BLOCKS, BATCH_BYTES // block.size):
        spare.append((pointer, block))


class Allocator(Native):
    """An OrtAllocator of device or pinned memory.

    A Loop's body allocates on every trip, so small blocks are kept here. The rest return to CuPy's pool. A block that
    is freed by the run that took it is reused at once. The application may have seen any other, and still read it on a
    stream of its own.
    """

    layout = STRUCTS["OrtAllocator"]
    identity_member = "Info"

    def __init__(self, target: GpuTarget, pinned: bool) -> None:
        self._target, self._pinned = target, pinned
        self._lock = threading.RLock()
        self._held: dict[int, tuple[Array, object]] = {}
        self._spare: defaultdict[int, list[tuple[int, Array]]] = defaultdict(list)
        super().__init__(target.pinned_info if pinned else target.memory_info)

    @cached_property
    def _device(self) -> Device:
        # Not the shared one: onnxruntime may hold a lock of its own here, which that one's user is waiting for.
        return open_device(self._target.name, self._target.stream)

    @implements("Alloc", CallbackKind.PLAIN)
    def allocate(self, size: int) -> int:
        if not size:
            return 0
        if size <= _LARGEST_POOLED_BLOCK:
            size = max(1 << (size - 1).bit_length(), _SMALLEST_BLOCK)
        with self._lock:
            pointer, block = spare.pop() if (spare := self._spare.get(size)) else self._fresh(size)
        self._held[pointer] = block, _run.token
        return pointer

    def _fresh(self, size: int) -> tuple[int, Array]:
        with self._device.activate():
            if self._pinned:
                block = self._device.pinned((size,), UINT8)
                return block.ctypes.data, block
            block = self._device.empty((size,), UINT8)
            return self._target.runtime.export(block), block

    @implements("Free", CallbackKind.PLAIN)
    def free(self, pointer: int) -> None:
        block, token = self._held.pop(pointer, (None, None))
        if block is None:
            return
        # The host could write to a pinned block at once, ahead of the queued work that still reads it.
        is_pooled = not self._pinned and block.size <= _LARGEST_POOLED_BLOCK
        if token is None or token is not _run.token:
            quarantine = runtime_of(self._device).quarantine
            quarantine.add(_FreedBlock(self._spare[block.size], pointer, block) if is_pooled else block, block.size)
            del block
            quarantine.attend()
        elif is_pooled:
            _keep(self._spare[block.size], pointer, block)


def allocator_for(target: GpuTarget, memory_info: int) -> Allocator:
    return Allocator(
        target, api.MemoryDevice_GetMemoryType(api.MemoryInfo_GetMemoryDevice(memory_info)) == HOST_ACCESSIBLE
    )


class DataTransfer(Releasable):
    """An OrtDataTransferImpl, which copies between the host and a GPU, or within one."""

    layout = STRUCTS["OrtDataTransferImpl"]

    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        super().__init__()

    def _mover(self, *memory_devices: int) -> GpuTarget | None:
        """The one target that the memory belongs to, leaving pageable memory aside."""
        owners = {self._targets.owning(x) for x in memory_devices if not is_pageable(x)}
        return owners.pop() if len(owners) == 1 else None

    @implements("CanCopy", CallbackKind.PLAIN)
    def can_copy(self, source: int, destination: int) -> bool:
        return self._mover(source, destination) is not None

    @implements("CopyTensors", CallbackKind.WORK)
    def copy_tensors(self, sources: int, destinations: int, streams: int, count: int) -> None:
        pairs = zip(words(sources, count), words(destinations, count), strict=True)
        handles = [x and api.SyncStream_GetHandle(x) for x in words(streams, count)] if streams else [0] * count
        copies = [
            (self._mover(*map(api.Value_GetMemoryDevice, pair)), handle, pair)
            for pair, handle in zip(pairs, handles, strict=True)
        ]
        for (target, stream), batch in itertools.groupby(copies, key=lambda copy: copy[:2]):
            if target is None:
                raise DeviceError("a tensor cannot be copied between two GPUs; copy it through the host")
            copy_values(target, [pair for *_, pair in batch], stream)


def copy_values(target: GpuTarget, pairs: Sequence[tuple[int, int]], stream: int) -> None:
    """Copy OrtValues as bytes. The host's side is finished with on return, and most batches wait at most once."""
    sources, destinations, arrivals, must_wait = [], [], [], False
    with target.working(stream) as device:
        for pair in pairs:
            places = list(map(api.Value_GetMemoryDevice, pair))
            is_pinned = HOST_ACCESSIBLE in map(api.MemoryDevice_GetMemoryType, places)
            through_host = any(map(is_pageable, places))
            source, destination = (
                _bytes_of(value, host_view if is_pageable(x) or (through_host and is_pinned) else target.view)
                for value, x in zip(pair, places, strict=True)
            )
            if source.size != destination.size:
                raise DeviceError(f"{source.size} bytes cannot be copied to a tensor of {destination.size}")
            if not source.size:
                continue
            if not through_host:
                sources.append(source)
                destinations.append(destination)
                must_wait |= is_pinned
            elif not isinstance(source, np.ndarray):
                arrivals.append((staged := device.pinned(source.shape, UINT8), destination))
                device.download(source, staged)
            elif not isinstance(destination, np.ndarray):
                staged = device.pinned(source.shape, UINT8)
                staged[:] = source
                target.runtime.copy_to_device(staged, destination)
            else:
                device.synchronize()  # Queued work may still use the pinned side.
                destination[:] = source
        device.helper.copy(sources, destinations)
        if arrivals or must_wait:
            device.synchronize()
    for staged, destination in arrivals:
        destination[:] = staged


def _bytes_of(value: int, view: Callable[[int, tuple[int, ...], DType], Array]) -> Array:
    return view(api.GetTensorData(value), (api.GetTensorSizeInBytes(value),), UINT8)
