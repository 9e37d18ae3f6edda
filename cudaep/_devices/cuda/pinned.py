"""Pinned memory that is safe to drop at any time."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np

from cudaep._devices.cuda.runtime import Event, Runtime
from cudaep._dtypes import DType, HostArray

# An event costs about as much as a launch, so one covers a batch of blocks.
_BATCH_BLOCKS = 64
_BATCH_BYTES = 1 << 24


class _Lease:
    """The base of the arrays over one block, which therefore dies with the last of them."""

    def __init__(self, allocator: PinnedAllocator, block: HostArray) -> None:
        self._allocator = allocator
        self._block = block
        self.__array_interface__ = block.__array_interface__

    def __del__(self) -> None:
        self._allocator.retire(self._block)


class PinnedAllocator:
    """An allocator that hands a dropped block back only once the work queued before the drop has finished.

    CuPy's pool would reuse it at once, under a copy or a kernel that is still to run. Waiting on the drop rather than
    on each use also covers the blocks that a program reaches through raw addresses in its frame.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._dropped: deque[HostArray] = deque()
        self._dropped_bytes = 0
        self._batches: deque[tuple[Event, list[HostArray]]] = deque()
        # A session may be dropped straight after `run`, with uploads still queued.
        weakref.finalize(self, _close, runtime, self._dropped, self._batches).atexit = False

    def allocate(self, shape: Sequence[int], dtype: DType) -> HostArray:
        """A pinned array with undefined contents."""
        self._collect()
        nbytes = math.prod(shape) * dtype.itemsize
        block = self._runtime.allocate_pinned(max(nbytes, 1))
        return np.ndarray(shape, dtype, np.asarray(_Lease(self, block)))

    def retire(self, block: HostArray) -> None:
        self._dropped.append(block)
        self._dropped_bytes += block.nbytes

    def release(self) -> None:
        """Hand back every dropped block. The queue must be empty."""
        self._dropped.clear()
        self._dropped_bytes = 0
        self._batches.clear()

    def _collect(self) -> None:
        if len(self._dropped) >= _BATCH_BLOCKS or self._dropped_bytes >= _BATCH_BYTES:
            event = self._runtime.record()
            # One by one, because the garbage collector may retire a block at any moment.
            self._batches.append((event, [self._dropped.popleft() for _ in range(len(self._dropped))]))
            self._dropped_bytes = 0
            while self._batches and self._batches[0][0].done:
                self._batches.popleft()


def _close(runtime: Runtime, *kept_alive: object) -> None:
    runtime.close()
