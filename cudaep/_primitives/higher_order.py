"""Primitives that take a function: a loop inside an operator, and work that is not written in primitives."""

from __future__ import annotations

from collections.abc import Sequence

from cudaep._primitives.backend import Foreign, Step, Tensor, Until, current
from cudaep._primitives.dims import Dim
from cudaep._primitives.movement import full, stack


def repeat(count: Dim, step: Step, state: Sequence[Tensor], keep: int = 0, until: Until | None = None) -> list[Tensor]:
    """Run `state = step(index, state)` `count` times, as LSTM does over time. These are no trips of the model's.

    Types and shapes stay as they are. The result is the last state, then each of the first `keep` state values stacked
    over the steps.

    `until(state)` gives a boolean scalar that says that further steps would change nothing. A tier may stop on it or
    not, so it does not go with `keep`.
    """
    state = list(state)
    if count == 0:
        return state + [full((0, *x.shape), 0, x.dtype) for x in state[:keep]]
    if count == 1:
        state = step(0, state)
        return state + [stack([x], 0) for x in state[:keep]]
    return current().repeat(count, step, state, keep, until)


def foreign(reason: str, function: Foreign, inputs: Sequence[Tensor | None]) -> list[Tensor]:
    """Call `function(device, arrays)` on C-contiguous device arrays, which it must not change.

    The compiler cannot see into it, so a loop that holds it runs eagerly. `reason` completes "cannot be compiled
    because ...".
    """
    return current().foreign(reason, function, inputs)


def stay_eager(made: str) -> None:
    """Decline to be compiled, before making a value of the type `made`, which no device holds."""
    foreign(f"it makes a {made}, which only the host can hold", lambda device, arrays: [], [])
