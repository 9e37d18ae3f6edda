"""What a run notes of each loop that the host drives, so that it can be explained afterwards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cudaep._devices import Counters
from cudaep._dtypes import DType
from cudaep._execution.eager.backend import EagerTensor
from cudaep._primitives import Datum, HostValue


class Seen(NamedTuple):
    """A value of the eager tier, without its memory. `shape` is None for a sequence."""

    dtype: DType
    shape: tuple[int, ...] | None
    is_on_host: bool


def seen(datum: Datum) -> Seen | None:
    if isinstance(datum, EagerTensor):
        return Seen(datum.dtype, datum.shape, datum.array is None)
    if isinstance(datum, HostValue) and datum.is_tensor:
        return Seen(datum.dtype, datum.shape, True)
    return None if datum is None else Seen(datum.dtype, None, False)


class EagerState(NamedTuple):
    """From a run's first time through an eager loop."""

    first: Sequence[Seen | None]
    last: Sequence[Seen | None]
    rows: Sequence[Seen | None]
    condition: Seen | None


class LoopRecord:
    """Sums over every time that one run went through the loop. They include the loops inside it."""

    __slots__ = ("host_syncs", "launches", "state", "trips")

    def __init__(self) -> None:
        self.trips = self.launches = self.host_syncs = 0
        self.state: EagerState | None = None


class Records(dict[str, LoopRecord]):
    """By the loop's path."""

    def add(self, path: str, trips: int, counters: Counters, launches: int, host_syncs: int) -> LoopRecord:
        """`launches` and `host_syncs` are what the counters had before the first trip."""
        record = self.get(path) or self.setdefault(path, LoopRecord())
        record.trips += trips
        record.launches += counters.launches - launches
        record.host_syncs += counters.host_syncs - host_syncs
        return record
