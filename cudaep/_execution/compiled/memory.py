"""The memory of an instance that grows. A buffer's capacity doubles, and what a run has needed is kept for the next."""

from __future__ import annotations

from dataclasses import dataclass

from cudaep._devices import Array, Device, OutOfMemoryError
from cudaep._dtypes import UINT8

_GROWN = "a value whose size changes"

LARGE_BYTES = 1 << 28
"""Beyond this, memory grows only by what is asked for, and is not kept for the next run."""

_FIRST_BUFFER_BYTES = 1 << 12


@dataclass(frozen=True)
class LaunchLimits:
    """What a persistent program's first launch may use, and how fast that grows. Tests make it stop often."""

    first_trips: int = 4096
    first_cycles: int = 2 * 10**8
    growth: int = 8
    first_heap_bytes: int = 1 << 22
    heap_growth: int = 4


def arena(device: Device, size: int) -> Array:
    """The memory of a program's temporaries of constant size."""
    return device.empty((size,), UINT8, "the compiled program's working memory")


def grown(device: Device, old: Array | None, size: int, keeps_contents: bool) -> Array:
    """A staged program's buffer, with room for `size` bytes. The host moves it, so the old one can be freed at once."""
    capacity = 0 if old is None else old.size
    new = device.empty((max(size, 2 * capacity, _FIRST_BUFFER_BYTES),), UINT8, _GROWN)
    if keeps_contents and capacity:
        device.helper.copy([old], [new[:capacity]])
    return new


class Heap:
    """The chunks from which a persistent program moves its own buffers, handing them out from front to back.

    Nothing is freed during a run, so no address goes stale. What the buffers have outgrown is less than they hold.
    """

    def __init__(self, device: Device, limits: LaunchLimits) -> None:
        self._device, self._limits = device, limits
        self._chunks: list[tuple[int, Array]] = []
        self._next_size = limits.first_heap_bytes

    def start(self) -> tuple[int, int]:
        """The first chunk's bounds."""
        if not self._chunks:
            return self._add_up_to(self._next_size, 0)
        address, chunk = self._chunks[0]
        self._device.meter.charge(chunk)
        return address, address + chunk.size

    def extend(self, needed: int) -> tuple[int, int]:
        """The bounds of a new chunk."""
        return self._add_up_to(min(max(self._size, needed) * self._limits.heap_growth, LARGE_BYTES), needed)

    def _add_up_to(self, wanted: int, needed: int) -> tuple[int, int]:
        """Spare room takes little of what the limit leaves, which the outputs will need."""
        try:
            return self._add(max(needed, int(min(wanted, self._device.meter.left / 8))))
        except OutOfMemoryError:
            return self._add(needed)

    def _add(self, size: int) -> tuple[int, int]:
        chunk = self._device.empty((size,), UINT8, _GROWN)
        address = self._device.address(chunk)
        self._chunks.append((address, chunk))
        return address, address + size

    @property
    def _size(self) -> int:
        return sum(chunk.size for _, chunk in self._chunks)

    def bytes_at(self, address: int, size: int) -> Array:
        for start, chunk in self._chunks:
            if start <= address < start + chunk.size:
                return chunk[address - start : address - start + size]
        raise AssertionError(address)

    def consolidate(self) -> None:
        """Let the next run have all this room in one piece, so that it need not stop."""
        if len(self._chunks) > 1:
            self._next_size = min(self._size, LARGE_BYTES) if self._limits.heap_growth else 0
            self._chunks = []

    def release(self) -> None:
        self._chunks = []
