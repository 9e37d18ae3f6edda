"""Work that is not written in primitives. The compiler cannot see into it, so a loop that holds it runs eagerly."""

from __future__ import annotations

from collections.abc import Sequence

from cudaep._primitives.backend import Foreign, Tensor, current


def foreign(reason: str, function: Foreign, inputs: Sequence[Tensor | None]) -> list[Tensor]:
    """`function(device, arrays)` on C-contiguous device arrays, which it must not change.

    `reason` completes "cannot be compiled because ...".
    """
    return current().foreign(reason, function, inputs)


def stay_eager(made: str) -> None:
    """To be called before making a value of the type `made`, which no device holds."""
    foreign(f"it makes a {made}, which only the host can hold", lambda device, arrays: [], [])
