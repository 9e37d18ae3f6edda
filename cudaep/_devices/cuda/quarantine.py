"""Memory that the caller has dropped, and that any stream may still read."""

from __future__ import annotations

import functools
import gc
from collections import deque
from collections.abc import Callable
from typing import Protocol

from cudaep._devices import forking

# Waiting for the GPU takes a thread, so one wait covers a batch of blocks.
BATCH_BLOCKS = 256
BATCH_BYTES = 1 << 24

_PATIENCE = 2.0
"""The seconds for which a drop waits at most. The GPU may be waiting for something that this thread has yet to do."""


class StreamPool(Protocol):
    """Where one stream's memory comes from. It reuses a block at once, in that stream's order alone."""

    capacity: int
    """The GPU's memory in bytes."""

    def wait_for_all_streams(self) -> None:
        """Block until the work that is queued anywhere on the GPU has finished."""

    def trim(self) -> None:
        """Give the stream's unused blocks back to the driver."""

    def aside(self, job: Callable[[], None], seconds: float) -> None:
        """Start a job that may block, and wait for it at most so long."""


class Quarantine:
    """Dropped blocks, kept from their pool until all the work that was queued before the drop has finished.

    Nothing tells which streams have read an array: the caller may have moved on to another, or exported it. So the
    whole GPU is waited for, off the caller's thread.
    """

    def __init__(self, pool: StreamPool) -> None:
        self._pool = pool
        self._blocks: deque[tuple[object, int]] = deque()
        self._lock = forking.Lock()
        self._is_catching_up = self._is_closed = False
        self._most_bytes = pool.capacity // 32
        self.nbytes = 0

    def add(self, block: object, nbytes: int) -> None:
        """Take a block, from any thread. Call `attend` next, once no other reference to the block is left."""
        self._blocks.append((block, nbytes))
        self.nbytes += nbytes

    def attend(self) -> None:
        """Start to release a full batch. Wait for it if much is held, or the host could fill the GPU with drops."""
        if not self._is_due():
            return
        if self._is_closed or self.nbytes > self._most_bytes:
            self.hurry()
        elif not self._is_catching_up:
            self._is_catching_up = True
            self._pool.aside(self._catch_up, 0)

    def release(self, trim: bool = False) -> None:
        """Wait for the GPU, and let go of all that was added before. With `trim`, the pool's free blocks go too."""
        with self._lock:
            if count := len(self._blocks):
                self._pool.wait_for_all_streams()
            while count and self._blocks:
                count, nbytes = count - 1, self._blocks.popleft()[1]
                self.nbytes -= nbytes
            if trim or self._is_closed:
                self._pool.trim()

    def close(self) -> None:
        """Give the pool's memory back, now and after each release, as nothing more is allocated on the stream."""
        self._is_closed = True
        # A finaliser runs before the collector takes the rest of the session apart.
        _closed.append(self)
        if _after_collection not in gc.callbacks:  # It stays: one that left in a collection would hide the next.
            gc.callbacks.append(_after_collection)

    def hurry(self, trim: bool = False) -> None:
        """Release on another thread, and wait only briefly. This is for a finaliser, which must not hang."""
        self._pool.aside(functools.partial(self.release, trim), _PATIENCE)

    def __del__(self) -> None:
        if self._blocks:  # The last output of a session that is gone.
            self.hurry()

    def _is_due(self) -> bool:
        return len(self._blocks) >= BATCH_BLOCKS or self.nbytes >= BATCH_BYTES

    def _catch_up(self) -> None:
        try:
            while self._is_due():
                self.release()
        finally:
            self._is_catching_up = False


class Receipt:
    """The owner of an output's memory, which therefore dies with the last array over it."""

    __slots__ = ("_array", "_block", "_nbytes", "_quarantine")

    def __init__(self, quarantine: Quarantine, block: object, nbytes: int, array: object = None) -> None:
        """Own `block`, and `array`, which the run's meter follows and which is to die at the drop."""
        self._quarantine, self._block, self._nbytes, self._array = quarantine, block, nbytes, array

    def __del__(self) -> None:
        self._quarantine.add(self._block, self._nbytes)
        self._block = self._array = None
        self._quarantine.attend()


_closed: list[Quarantine] = []


def _after_collection(phase: str, _: object) -> None:
    while phase == "stop" and _closed:
        _closed.pop().hurry()
