"""Values as they pass between the session and the tiers."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from cudaep._devices import Array
from cudaep._dtypes import DType
from cudaep._execution.budget import Budget
from cudaep._execution.profiler import Profiler
from cudaep._graph import Watch
from cudaep._primitives.randomness import Draws


class RawSequence(list[Array]):
    """A sequence's arrays, and its type, which an empty one would lose."""

    def __init__(self, dtype: DType, items: Iterable[Array]) -> None:
        super().__init__(items)
        self.dtype = dtype


Trips: TypeAlias = tuple[tuple[str, int], ...]
"""The path and the trip of each loop around a place, outermost first."""

Raw: TypeAlias = Any
"""A device array, a NumPy array, a `RawSequence`, or None for an empty optional. As an input also a `Known`."""


def for_caller(values: list[Raw]) -> list[Any]:
    return [list(x) if type(x) is RawSequence else x for x in values]


class Run(NamedTuple):
    """What belongs to one run alone. Runs that are stepped through can be in progress side by side."""

    budget: Budget
    draws: Draws
    profiler: Profiler | None = None


class Sighting(NamedTuple):
    """What a watch has seen on the trip that makes `trips`, in memory that nothing else refers to."""

    watch: Watch
    trips: int
    values: list[Raw]


Result = TypeVar("Result")

Work: TypeAlias = Generator[Sighting, None, Result]
"""A run in progress. It is suspended only at a watch."""


def finish(work: Work[Result]) -> Result:
    """Do the work of a graph that has no watches."""
    try:
        next(work)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("a watch in a graph without watches")
