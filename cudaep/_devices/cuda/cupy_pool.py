"""One stream's share of CuPy's memory. Importing this module imports CuPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cupy

from cudaep._devices.cuda import background


class GuardedMemory(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    """Memory whose owner waits for every stream before it lets go."""

    __slots__ = ()


class CupyPool:
    """One stream's memory: on the device from the caller's allocator, and pinned from a pool of its own.

    CuPy's pools keep their unused blocks by stream, so those of our own stream can be freed and the caller's spared.
    """

    def __init__(self, gpu: Any, own_stream: Any) -> None:
        """Serve `own_stream`, which is None if the stream is the caller's, whose work goes on to use its blocks."""
        self._gpu, self._stream = gpu, own_stream
        self.capacity: int = gpu.mem_info[1]
        self.pinned = cupy.cuda.PinnedMemoryPool()
        self._pools = {cupy.get_default_memory_pool()}

    def allocator(self) -> Callable[[int], Any]:
        """The current allocator, whose pool is remembered."""
        allocator: Callable[[int], Any] = cupy.cuda.get_allocator()
        if isinstance(pool := getattr(allocator, "__self__", None), cupy.cuda.MemoryPool):
            self._pools.add(pool)
        return allocator

    def wait_for_all_streams(self) -> None:
        with self._gpu:
            self._gpu.synchronize()

    def trim(self) -> None:
        with self._gpu:
            self.pinned.free_all_blocks()
            for pool in self._pools if self._stream else ():
                pool.free_all_blocks(self._stream)

    def aside(self, job: Callable[[], None], seconds: float) -> None:
        background.start(job, seconds)
