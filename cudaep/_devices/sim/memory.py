"""Simulated allocations: host memory that kernels are allowed to touch."""

from __future__ import annotations

import gc
import weakref
from contextvars import ContextVar

import numpy as np

from cudaep._devices.sim import log
from cudaep._devices.sim.engine import POISON, engine
from cudaep._devices.sim.stream import Block, current_stream
from cudaep._dtypes import UINT8, HostArray

_ALIGNMENT = 256


def poisoned_bytes(nbytes: int) -> HostArray:
    """Fresh memory, aligned as CUDA's is, with a gap on both sides so that an overrun lands in no neighbour."""
    padded = np.empty(nbytes + 3 * _ALIGNMENT, UINT8)
    start = _ALIGNMENT + -padded.ctypes.data % _ALIGNMENT
    block = padded[start : start + nbytes]
    block.fill(POISON)
    return block


class MemoryLimit:
    """How much device memory a runtime may hold at once."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held: weakref.WeakSet[Allocation] = weakref.WeakSet()

    def require(self, nbytes: int) -> None:
        if nbytes > self._left():
            gc.collect()  # As CuPy does before it gives up.
            if nbytes > (left := self._left()):
                raise MemoryError(f"{nbytes} bytes are wanted, and {left} of {self._limit} are left")

    def charge(self, allocation: Allocation) -> None:
        self.require(allocation.memory.nbytes)
        self._held.add(allocation)

    def _left(self) -> int:
        return self._limit - sum(allocation.memory.nbytes for allocation in self._held)


current_limit: ContextVar[MemoryLimit | None] = ContextVar("current_limit", default=None)
"""The active device's, if it has a limit."""


class Allocation:
    """The dense memory under one or more arrays.

    The engine hears of it only when its address is first taken. No kernel can reach it earlier, and most of the eager
    tier's temporaries never get that far.
    """

    __slots__ = ("__weakref__", "_exposed", "_pinned", "block", "memory", "receipt")
    block: Block | None
    receipt: object

    def __init__(self, memory: HostArray, pinned: bool = False) -> None:
        self.memory = memory
        self._pinned = pinned
        self._exposed = False
        if not pinned and (limit := current_limit.get()):
            limit.charge(self)
        self.block = current_stream.get().pool.allocate(memory.nbytes) if memory.size and not pinned else None
        self.receipt = None
        if memory.size:
            log.note(log.LoggedAllocation(memory.nbytes, pinned))

    def expose(self) -> None:
        if self._exposed or not self.memory.size:
            return
        self._exposed = True
        native, start = engine(), self.memory.ctypes.data
        native.add_allocation(start, self.memory.nbytes, self._pinned)
        weakref.finalize(self, native.remove_allocation, start).atexit = False


class Borrowed(Allocation):
    """Part of an allocation that the engine knows, and that someone else keeps alive."""

    __slots__ = ()

    def __init__(self, memory: HostArray) -> None:
        self.memory, self._pinned, self._exposed = memory, False, True
        self.block = self.receipt = None
