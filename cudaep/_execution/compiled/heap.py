"""The memory that a program's growing buffers come from."""

from __future__ import annotations

from cudaep._devices import Array, Device, OutOfMemoryError
from cudaep._dtypes import UINT8
from cudaep._execution.budget import Limits

FIXED, GROWN = "the compiled program's working memory", "a value whose size changes"
_LARGE_BYTES = 1 << 28
"""Beyond this the heap grows only by what is asked for, and is not kept for the next run."""


class Heap:
    """Chunks that a program hands out from front to back. Nothing is freed during a run, so no address goes stale.

    Buffers double, so what they have outgrown is less than what they hold.
    """

    def __init__(self, device: Device, limits: Limits) -> None:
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
        return self._add_up_to(min(max(self._size, needed) * self._limits.heap_growth, _LARGE_BYTES), needed)

    def _add_up_to(self, wanted: int, needed: int) -> tuple[int, int]:
        """Spare room takes little of what the limit leaves, which the outputs will need."""
        try:
            return self._add(max(needed, int(min(wanted, self._device.meter.left / 8))))
        except OutOfMemoryError:
            return self._add(needed)

    def _add(self, size: int) -> tuple[int, int]:
        chunk = self._device.empty((size,), UINT8, GROWN)
        address = self._device.address(chunk)
        self._chunks.append((address, chunk))
        return address, address + size

    @property
    def _size(self) -> int:
        return sum(chunk.size for _, chunk in self._chunks)

    def bytes_at(self, address: int, size: int) -> Array:
        start, chunk = next((a, chunk) for a, chunk in self._chunks if a <= address < a + chunk.size)
        return chunk[address - start : address - start + size]

    def release(self) -> None:
        self._chunks, self._next_size = [], self._limits.first_heap_bytes

    def tidy(self) -> None:
        """The next run gets all this room in one piece, so it need not stop."""
        if len(self._chunks) > 1:
            self._next_size = min(self._size, _LARGE_BYTES) if self._limits.heap_growth else 0
            self._chunks = []
