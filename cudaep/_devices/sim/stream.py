"""Simulated streams, each with a pool that reuses a freed block at once, as CuPy's does.

The simulator does queued work at once. So a stream only counts its work, and remembers who has waited for how much.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Literal, TypeAlias

from cudaep._devices.sim import log
from cudaep._errors import DeviceError

_CAPACITY = 1 << 33

Order: TypeAlias = Literal["ascending", "descending"]


class Stream:
    """A simulated stream. A GPU is always late: work is over only when the host has waited for it."""

    def __init__(self) -> None:
        self.queued = self.finished = 0
        self.pool = SimPool(self)
        self._followers: weakref.WeakKeyDictionary[Stream, int] = weakref.WeakKeyDictionary()
        _streams[id(self)] = self

    def wait_for(self, other: Stream, position: int | None = None) -> None:
        """Put later work after the other's work up to `position`, which by default is all that it has."""
        other._followers[self] = max(other.queued if position is None else position, other._followers.get(self, 0))

    def is_after(self, other: Stream, position: int) -> bool:
        is_over = position <= other.finished
        return other is self or is_over or position <= other._followers.get(self, 0)

    def use(self, block: Block) -> None:
        """Note that the work queued so far reads or writes the block."""
        block.uses[self] = self.queued

    def synchronize(self) -> None:
        self.finished = self.queued

    @contextlib.contextmanager
    def current(self) -> Iterator[Stream]:
        """Make this the current stream, as `with stream:` does in CuPy."""
        earlier = current_stream.get()
        current_stream.set(self)
        try:
            yield self
        finally:
            current_stream.set(earlier)


class Block:
    """An allocation's claim on its pool, to which it returns by dying."""

    __slots__ = ("__weakref__", "uses")

    def __init__(self) -> None:
        self.uses: dict[Stream, int] = {}


class _BlockReference(weakref.ref[Block]):
    __slots__ = ("nbytes", "uses")
    nbytes: int
    uses: dict[Stream, int]


class SimPool:
    """One stream's memory pool, which fails if a block is reused while another stream may read it."""

    capacity = _CAPACITY

    def __init__(self, stream: Stream) -> None:
        self._stream = weakref.ref(stream)
        self._live: set[_BlockReference] = set()
        self._freed: deque[_BlockReference] = deque()
        self._unused_bytes = 0

    @property
    def unused_bytes(self) -> int:
        """What the pool has taken from the driver, and no array uses."""
        return self._unused_bytes + sum(entry.nbytes for entry in list(self._freed))

    def allocate(self, nbytes: int) -> Block:
        """A new block. It fails if any freed block is still in use, as any may be the one that is given out."""
        stream = self._stream()
        assert stream is not None
        for entry in self._take_freed():
            self._unused_bytes += entry.nbytes
            if not all(stream.is_after(*use) for use in entry.uses.items()):
                raise DeviceError(f"sim: a block of {entry.nbytes} bytes is reused while another stream may read it")
        self._unused_bytes = max(self._unused_bytes - nbytes, 0)
        block = Block()
        entry = _BlockReference(block, self._freed.append)
        entry.nbytes, entry.uses = nbytes, block.uses
        self._live.add(entry)
        return block

    def _take_freed(self) -> Iterator[_BlockReference]:
        with contextlib.suppress(IndexError):  # Threads share the default stream.
            while self._freed:
                self._live.discard(entry := self._freed.popleft())
                yield entry

    def wait_for_all_streams(self) -> None:
        for reference in _streams.valuerefs():
            if stream := reference():
                stream.synchronize()

    def trim(self) -> None:
        list(self._take_freed())
        self._unused_bytes = 0

    def aside(self, job: Callable[[], None], seconds: float) -> None:
        """Run the job at once, as nothing blocks here."""
        job()


_streams: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()

current_stream: ContextVar[Stream] = ContextVar("current_stream", default=Stream())  # noqa: B039 - All threads share it.

current_order: ContextVar[Order | None] = ContextVar("current_order", default=None)
"""The thread order of the active device, and None outside `activate`."""


def require_active(what: str) -> Order:
    """Count a piece of work on the active device's stream."""
    order = current_order.get()
    if order is None:
        raise DeviceError(f"sim: {what} outside `activate`, where a GPU would use the caller's device and stream")
    current_stream.get().queued += 1
    return order


def launch(kernel: str) -> Order:
    order = require_active(kernel)
    log.note(log.LoggedLaunch(kernel))
    return order
