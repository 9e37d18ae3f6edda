"""The layout of the frame, the int64 array in which a persistent program gets its arguments and rests when stopped."""

from __future__ import annotations

from dataclasses import dataclass, field

from cudaep._compiler.lower.expressions import Buffer


@dataclass
class Layout:
    """After the `Slot`s come the arguments: the addresses of the inputs and the deliveries, then the parameters."""

    argument_count: int
    size: int
    constants: dict[Buffer, int] = field(default_factory=dict)
    moving: dict[Buffer, int] = field(default_factory=dict)
    """A buffer that grows has its address there, and its capacity in the next slot. One that only swaps, its offset."""
    tallies: int | None = None
    """In a profiled program, the address at which it adds up its sections."""
    scratch: int = 0
    """Saved variables, a fault's details, or the numbers that the program delivers."""

    def take(self, count: int) -> int:
        self.size += count
        return self.size - count
