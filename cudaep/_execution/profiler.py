"""Collecting the times and the calls of one profiled run."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from cudaep._compiler.program import Section
from cudaep._devices import Array, Device, Total, stopwatch
from cudaep._dtypes import INT64
from cudaep._graph import Node, printable

Result = TypeVar("Result")


class Profiler:
    """The totals of a profiled run, by section. Its memory does not grow with the trips."""

    def __init__(self, device: Device) -> None:
        self._device, self._stopwatch = device, stopwatch(device)
        self.totals: dict[Total, Section] = {}
        self.compiling_seconds = 0.0
        self._timers: dict[object, tuple[list[Total], Array]] = {}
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
        """A call, timed as a section of its own. `around` are the trips of the eager loops that it runs in."""
        return self.spanned(call, self._total(section, around))

    def node(
        self, kind: str, node: Node, around: Sequence[tuple[str, int]], call: Callable[..., Result]
    ) -> Callable[..., Result]:
        """A call, timed as the section of one node."""
        return self.once((kind, node), lambda: self.timed(call, Section(kind, None, frozenset([node.path])), around))

    def spanned(self, call: Callable[..., Result], total: Total) -> Callable[..., Result]:
        """A call whose time is added to `total`."""
        start, stop = self._stopwatch.start, self._stopwatch.stop

        def run(*arguments: Any) -> Result:
            started = start(total)
            try:
                return call(*arguments)
            finally:
                stop(total, started)

        return run

    def timer_address(self, program: object, sections: Sequence[Section], around: Sequence[tuple[str, int]]) -> int:
        """The address at which a program that times itself adds up its sections, laid out as in timer.h."""
        if program not in self._timers:
            totals = [self._total(section, around) for section in sections]
            self._timers[program] = totals, self._device.xp.full((4 + 2 * len(totals),), 0, dtype=INT64)
        return self._device.address(self._timers[program][1])

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """A stretch whose time is no part of the run's."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.compiling_seconds += time.perf_counter() - start

    def settle(self) -> None:
        """Wait for the device, and bring the totals up to date."""
        copies = [self._device.pinned(array.shape, INT64) for _, array in self._timers.values()]
        for (_, array), copy in zip(self._timers.values(), copies, strict=True):
            self._device.download(array, copy)
        self._device.synchronize()
        self._stopwatch.settle()
        for (totals, _), copy in zip(self._timers.values(), copies, strict=True):
            nanoseconds, _, *counts = copy.tolist()
            ticks, calls = counts[::2], counts[1::2]
            # The first pair is for the start of the program, which is in no section.
            for total, own, count in zip(totals, ticks[1:], calls[1:], strict=True):
                total.calls, total.seconds = count, own / (sum(ticks) or math.inf) * nanoseconds / 1e9
