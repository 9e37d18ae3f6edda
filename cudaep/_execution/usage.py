"""`Usage`, which tells a benchmark what a function of the user's has run on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from cudaep._devices import Counters, Device

recorders: list[Usage] = []
"""Those that are recording, which is none outside a benchmark."""


class Partitions(Protocol):
    """An executor's `PartitionedGraphs`, which tell whether it has more to compile."""

    waiting_passes: int


class Usage:
    """The runs that have started and the devices that were used while it was `recording`, on any thread."""

    def __init__(self) -> None:
        self.runs: list[tuple[Counters, Partitions]] = []
        self.devices: set[Device] = set()

    @contextmanager
    def recording(self) -> Iterator[None]:
        recorders.append(self)
        try:
            yield
        finally:
            recorders.remove(self)

    def clear(self) -> None:
        self.runs.clear()
        self.devices.clear()
