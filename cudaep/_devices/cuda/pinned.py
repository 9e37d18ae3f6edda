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
        self.__array_interface__ = block.__array_interface__


class _Holder(weakref.ref[_Lease]):
    """A weak reference to a lease, which keeps its block beyond it."""

    __slots__ = ("block",)
    block: HostArray


class PinnedAllocator:
    """An allocator that hands a dropped block back only once the work queued before the drop has finished.

    CuPy's pool would reuse it at once, under a copy or a kernel that is still to run. Waiting on the drop rather than
    on each use also covers the blocks that a program reaches through raw addresses in its frame.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._holders: set[_Holder] = set()
        self._dropped: list[_Holder] = []
        self._batches: deque[tuple[Event, list[_Holder]]] = deque()
        # A session may be dropped straight after `run`, with uploads still queued.
        weakref.finalize(self, _close, runtime, self._holders, self._batches).atexit = False

    def allocate(self, shape: Sequence[int], dtype: DType) -> HostArray:
        """A pinned array with undefined contents."""
        self._collect()
        block = self._runtime.allocate_pinned(max(math.prod(shape) * dtype.itemsize, 1))
        # A finaliser written in Python could be cut short by Ctrl-C, and the block would be freed at once.
        holder = _Holder(lease := _Lease(self, block), self._dropped.append)
        holder.block = block
        self._holders.add(holder)
        return np.ndarray(shape, dtype, np.asarray(lease))

    def release(self) -> None:
        """Hand back every dropped block. The queue must be empty."""
        self._take(self._dropped[:])
        self._batches.clear()

    def _take(self, dropped: list[_Holder]) -> None:
        """Forget the first of the dropped blocks. The garbage collector may add more at any moment."""
        self._holders.difference_update(dropped)
        del self._dropped[: len(dropped)]

    def _collect(self) -> None:
        dropped = self._dropped[:]
        if len(dropped) >= _BATCH_BLOCKS or sum(x.block.nbytes for x in dropped) >= _BATCH_BYTES:
            self._batches.append((self._runtime.record(), dropped))
            self._take(dropped)
            while self._batches and self._batches[0][0].done:
                self._batches.popleft()


def _close(runtime: Runtime, *kept_alive: object) -> None:
    runtime.close()
