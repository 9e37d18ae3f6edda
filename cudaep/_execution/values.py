"""Values as they pass between the session and the tiers."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from cudaep._compiler.program import Known, SequenceSpec, Spec, TensorSpec, Watched
from cudaep._devices import Array
from cudaep._dtypes import DType
from cudaep._errors import UncompilableError
from cudaep._graph import Watch
from cudaep._primitives import HostValue


class RawSequence(list[Array]):
    """A sequence's arrays, and its type, which an empty one would lose."""

    def __init__(self, dtype: DType, items: Iterable[Array]) -> None:
        super().__init__(items)
        self.dtype = dtype


Raw: TypeAlias = Array | RawSequence | HostValue | Known | None
"""A value outside a tier. An array is the device's or NumPy's, and None is an empty optional."""

Trips: TypeAlias = tuple[tuple[str, int], ...]
"""The path and the trip of each loop around a node, outermost first."""


def for_caller(values: list[Raw]) -> list[Any]:
    """The same list, with each sequence made a plain list."""
    for k, x in enumerate(values):
        if type(x) is RawSequence:
            values[k] = list(x)
    return values


def spec_of(raw: Raw) -> Spec:
    """A value's exact type, as the compiler takes it."""
    if raw is None or isinstance(raw, Known):
        return raw
    if isinstance(raw, HostValue):
        raise UncompilableError(f"it reads a {raw}, which only the host can hold")
    if isinstance(raw, RawSequence):
        return SequenceSpec(raw.dtype, tuple(TensorSpec(x.dtype, x.shape) for x in raw))
    return TensorSpec(raw.dtype, raw.shape)


@dataclass(frozen=True, slots=True)
class Growing:
    """A watched sequence or tensor that its loop only appends to, and so need not be copied whole on every trip."""

    length: int
    tail: Callable[[int], Raw]
    """Copies the items or the rows from a position on. It may be called only until the run goes on."""


class Snapshot(NamedTuple):
    """What a watch shows after so many `trips`. But for `Growing` ones, nothing else refers to the values' memory."""

    watch: Watch | Watched
    trips: int
    values: list[Raw | Growing]


Result = TypeVar("Result")

Work: TypeAlias = Generator[Snapshot, None, Result]
"""A run in progress: a generator that yields at each watch, and returns the run's result."""


def finish(work: Work[Result]) -> Result:
    """The result of work on a graph that has no watches."""
    try:
        next(work)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("a watch in a graph without watches")
