"""Pinned memory as the host sees it beside a GPU that is always late.

The simulator does queued work at once. So what that work writes to the host is held back until the stream is
synchronised, and what it reads is watched until a real GPU would certainly have read it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

import numpy as np

from cudaep._devices.sim.memory import Allocation, poisoned_bytes
from cudaep._dtypes import BOOL, UINT8, HostArray


class _PinnedBlock:
    """One pinned allocation, in the host's version and in the device's."""

    def __init__(self, nbytes: int) -> None:
        self.bytes = poisoned_bytes(nbytes)
        self.start: int = self.bytes.ctypes.data
        self.allocation = Allocation(self.bytes, pinned=True)
        self.allocation.expose()
        # Where `written` is set, `other` holds the version that is not in `bytes`: the device's, or during a launch
        # the host's.
        self.written = np.zeros(nbytes, BOOL)
        self.other = np.empty(nbytes, UINT8)
        self.claims: dict[tuple[int, int], tuple[int, bytes]] = {}
        """For each range that queued work uses: the epoch of the last use, and what the host saw there."""

    def swap(self) -> None:
        visible = self.bytes[self.written]
        self.bytes[self.written] = self.other[self.written]
        self.other[self.written] = visible


class _ArrayBase:
    """The base of the arrays over a block, whose death is the block's release."""

    def __init__(self, block: _PinnedBlock) -> None:
        self.block = block
        self.__array_interface__ = block.bytes.__array_interface__


class PinnedMemory:
    """One stream's pinned blocks. An epoch is the time between two events."""

    def __init__(self) -> None:
        self.epoch = 0
        self.hazard: str | None = None
        self._blocks: dict[int, _PinnedBlock] = {}
        self._claimed: set[_PinnedBlock] = set()
        self._unarrived: set[_PinnedBlock] = set()

    def allocate(self, nbytes: int) -> HostArray:
        block = _PinnedBlock(nbytes)
        self._blocks[block.start] = block
        owner = _ArrayBase(block)
        weakref.finalize(owner, self._free, block).atexit = False
        return np.asarray(owner)

    def _free(self, block: _PinnedBlock) -> None:
        if block.claims:
            self.hazard = "pinned memory was freed while queued work may still use it"
        del self._blocks[block.start]
        self._claimed.discard(block)
        self._unarrived.discard(block)

    def holds(self, host: HostArray) -> bool:
        return self._locate(host) is not None

    def _locate(self, host: HostArray) -> tuple[_PinnedBlock, slice] | None:
        address = host.ctypes.data
        for block in [self._blocks[address]] if address in self._blocks else list(self._blocks.values()):
            offset = address - block.start
            if 0 <= offset <= block.bytes.size - host.nbytes:
                return block, slice(offset, offset + host.nbytes)
        return None

    def read(self, host: HostArray) -> HostArray:
        """The bytes that a queued copy finds in `host`."""
        block, span = self._claim_for_copy(host)
        return np.where(block.written[span], block.other[span], block.bytes[span])

    def write(self, host: HostArray, content: HostArray) -> None:
        block, span = self._claim_for_copy(host)
        block.other[span] = content
        block.written[span] = True
        self._unarrived.add(block)

    def _claim_for_copy(self, host: HostArray) -> tuple[_PinnedBlock, slice]:
        located = self._locate(host)
        assert located is not None
        block, span = located
        self._claim(block, span.start, span.stop)
        return located

    def launch(self, run: Callable[[], dict[int, bytes]]) -> None:
        """Call `run`, which returns what the blocks it touched held before, with the device's versions in place."""
        for block in list(self._unarrived):
            block.swap()
        touched = []
        try:
            for start, content in run().items():
                if start not in self._blocks:  # Another stream's, of whose order nothing is known here.
                    continue
                block, before = self._blocks[start], np.frombuffer(content, UINT8)
                touched.append(block)
                fresh = (block.bytes != before) & ~block.written
                if fresh.any():
                    block.other[fresh] = before[fresh]
                    block.written |= fresh
                    self._unarrived.add(block)
        finally:
            for block in list(self._unarrived):
                block.swap()
        for block in touched:
            self._claim(block, 0, block.bytes.size)

    def _claim(self, block: _PinnedBlock, start: int, stop: int) -> None:
        if (start, stop) in block.claims:
            self._verify(block, start, stop)
        block.claims[start, stop] = (self.epoch, block.bytes[start:stop].tobytes())
        self._claimed.add(block)

    def _verify(self, block: _PinnedBlock, start: int, stop: int) -> None:
        if block.claims.pop((start, stop))[1] != block.bytes[start:stop].tobytes():
            self.hazard = "the host wrote to pinned memory that queued work may still use; synchronise first"

    def finish(self, epoch: int) -> None:
        """The work queued up to the end of `epoch` has finished."""
        for block in list(self._claimed):
            for (start, stop), (claimed_in, _) in list(block.claims.items()):
                if claimed_in <= epoch:
                    self._verify(block, start, stop)
            if not block.claims:
                self._claimed.discard(block)

    def synchronize(self) -> None:
        self.finish(self.epoch)
        while self._unarrived:
            block = self._unarrived.pop()
            block.swap()
            block.written.fill(False)
