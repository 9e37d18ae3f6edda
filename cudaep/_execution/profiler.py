"""Collecting the times and the calls of one profiled run."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from cudaep._compiler import Section
from cudaep._devices import Array, Device, Total, stopwatch
from cudaep._dtypes import INT64
from cudaep._graph import Node, printable

Result = TypeVar("Result")


class Profiler:
    """Its memory does not grow with the trips."""

    def __init__(self, device: Device) -> None:
        self._device, self._stopwatch = device, stopwatch(device)
        self.totals: dict[Total, Section] = {}
        self.compiling_seconds = 0.0
        self._tallies: dict[object, tuple[list[Total], Array]] = {}
        self._made: dict[object, Any] = {}

    def once(self, key: object, make: Callable[[], Result]) -> Result:
        """What `make` gave when this run first asked for `key`."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]  # type: ignore[no-any-return]

    def _total(self, section: Section, around: Sequence[tuple[str, int]]) -> Total:
        total = Total(printable(", ".join(sorted(section.origins))) or section.kind)
        self.totals[total] = section._replace(loop=around[-1][0]) if around and section.loop is None else section
        return total

    def timed(
        self, call: Callable[..., Result], section: Section, around: Sequence[tuple[str, int]]
    ) -> Callable[..., Result]:
        """`call` as a section of its own. `around` are the trips of the eager loops that it runs in."""
        return self.spanned(call, self._total(section, around))

    def node(
        self, kind: str, node: Node, around: Sequence[tuple[str, int]], call: Callable[..., Result]
    ) -> Callable[..., Result]:
        """`call` as the section of one node."""
        return self.once((kind, node), lambda: self.timed(call, Section(kind, None, frozenset([node.path])), around))

    def spanned(self, call: Callable[..., Result], total: Total) -> Callable[..., Result]:
        start, stop = self._stopwatch.start, self._stopwatch.stop

        def run(*arguments: Any) -> Result:
            started = start(total)
            try:
                return call(*arguments)
            finally:
                stop(total, started)

        return run

    def tallies(self, program: object, sections: list[Section], around: Sequence[tuple[str, int]]) -> int:
        """The address at which a program that times itself adds up its sections, laid out as in timer.h."""
        if program not in self._tallies:
            totals = [self._total(section, around) for section in sections]
            self._tallies[program] = totals, self._device.xp.full((4 + 2 * len(totals),), 0, dtype=INT64)
        return self._device.address(self._tallies[program][1])

    def compiling(self, call: Callable[..., Result], *arguments: Any) -> Result:
        """A call whose time is no part of the run's."""
        start = time.perf_counter()
        try:
            return call(*arguments)
        finally:
            self.compiling_seconds += time.perf_counter() - start

    def settle(self) -> None:
        """Wait for the device, and bring the totals up to date."""
        copies = [self._device.pinned(array.shape, INT64) for _, array in self._tallies.values()]
        for (_, array), copy in zip(self._tallies.values(), copies, strict=True):
            self._device.download(array, copy)
        self._device.synchronize()
        self._stopwatch.settle()
        for (totals, _), copy in zip(self._tallies.values(), copies, strict=True):
            nanoseconds, _, *counts = copy.tolist()
            ticks, calls = counts[::2], counts[1::2]
            # The first pair is for the start of the program, which is in no section.
            for total, own, count in zip(totals, ticks[1:], calls[1:], strict=True):
                total.calls, total.seconds = count, own / (sum(ticks) or math.inf) * nanoseconds / 1e9
