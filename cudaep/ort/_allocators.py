"""onnxruntime's allocators, over a device's memory."""

from __future__ import annotations

import functools
import threading
from collections import defaultdict

from cudaep._devices import Array, Device, open_device
from cudaep._devices.cuda.quarantine import BATCH_BLOCKS, BATCH_BYTES
from cudaep._dtypes import UINT8
from cudaep.ort._abi import HOST_ACCESSIBLE, STRUCTS, api
from cudaep.ort._objects import Native, implements
from cudaep.ort._shim import Kind
from cudaep.ort._targets import GpuTarget, runtime_of

_SMALLEST_BLOCK = 1 << 9
_LARGEST_POOLED_BLOCK = 1 << 18


class _Run(threading.local):
    token: object = None
    """Stands for the run that this thread is in."""


_run = _Run()


def begin_run() -> None:
    _run.token = object()


def end_run() -> None:
    _run.token = None


class _Freed:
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
    """A Loop's body allocates on every trip, so small blocks are kept here. The rest return to CuPy's pool.

    A block that is freed by the run that took it is reused at once. The application may have seen any other, and still
    read it on a stream of its own.
    """

    layout = STRUCTS["OrtAllocator"]
    identity_member = "Info"

    def __init__(self, target: GpuTarget, pinned: bool) -> None:
        self._target, self._pinned = target, pinned
        self._lock = threading.RLock()
        self._held: dict[int, tuple[Array, object]] = {}
        self._spare: defaultdict[int, list[tuple[int, Array]]] = defaultdict(list)
        super().__init__(target.pinned_info if pinned else target.memory_info)

    @functools.cached_property
    def _device(self) -> Device:
        # Not the shared one: onnxruntime may hold a lock of its own here, which that one's user is waiting for.
        return open_device(self._target.name, self._target.stream)

    @implements("Alloc", Kind.PLAIN)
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

    @implements("Free", Kind.PLAIN)
    def free(self, pointer: int) -> None:
        block, token = self._held.pop(pointer, (None, None))
        if block is None:
            return
        # The host could write to a pinned block at once, ahead of the queued work that still reads it.
        is_pooled = not self._pinned and block.size <= _LARGEST_POOLED_BLOCK
        if token is None or token is not _run.token:
            quarantine = runtime_of(self._device).quarantine
            quarantine.add(_Freed(self._spare[block.size], pointer, block) if is_pooled else block, block.size)
            del block
            quarantine.attend()
        elif is_pooled:
            _keep(self._spare[block.size], pointer, block)


def allocator_for(target: GpuTarget, memory_info: int) -> Allocator:
    return Allocator(
        target, api.MemoryDevice_GetMemoryType(api.MemoryInfo_GetMemoryDevice(memory_info)) == HOST_ACCESSIBLE
    )
