"""Timing a loop's strategies on the device, where their prices are too close to decide.

A trial is a run of its own on the caller's inputs, with its own outputs, draws and counters, so it changes nothing.
"""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cudaep._compiler import Program, Request
from cudaep._devices import CudaDevice, cache, cancellation
from cudaep._devices.meter import GPU_LIMIT
from cudaep._errors import DeviceError, RunError, StoppedError, UncompilableError
from cudaep._execution.compiled import BrokenAssumption, Executable
from cudaep._execution.run import Run, RunLock
from cudaep._execution.values import Raw, finish

Verdict = tuple[tuple[str, str], ...]
"""The paths of some outermost loops, each with its quickest strategy."""

_SHORTEST_RUN, _SLICE, _LONGEST_TRIAL = 250e-6, 2.5e-3, 0.25
"""In seconds. A shorter run would hardly ever repay the compiling of a rival."""
_FAILURES = BrokenAssumption, DeviceError, RunError, UncompilableError
_GROWTH, _REPEATS = 4, 3
_MARGIN = 0.9
"""A rival must take less than this much of the time, so that noise does not decide between equals."""


def has_rivals(program: Program) -> bool:
    """Whether a measurement could change a loop's strategy."""
    return any(x.choice.rivals and not x.choice.is_measured for x in program.loops.values())


def stored(device: CudaDevice, program: Program, request: Request) -> Verdict:
    """What an earlier measurement of a priced program has found on this kind of GPU, if anything."""
    entry = cache.find(_key(device, program, request), ".timing")
    return () if entry is None else _parsed(entry.content)


def measure(
    priced: Executable, request: Request, inputs: Sequence[Raw], load: Callable[[Verdict], Executable]
) -> Verdict:
    """Time a priced program against its rivals, which `load` gives, and store the verdict.

    There is none if the device keeps no time, if the run is too short, or if it fails.
    """
    device = priced.device
    assert isinstance(device, CudaDevice)
    if math.isnan(idle := device.timed(lambda: None)):
        return ()
    try:
        verdict = _Trials(device, inputs, idle).verdict(priced, load)
    except _FAILURES:
        return ()  # The run itself will meet this, and knows what to do.
    if not verdict:
        return ()
    # If another process has been quicker, its verdict holds for both.
    return _parsed(cache.fetch(_key(device, priced.program, request), ".timing", json.dumps(verdict).encode).content)


def _key(device: CudaDevice, program: Program, request: Request) -> list[str]:
    return [
        device.properties.identity,
        cache.build_id(),
        repr((request.machine, request.sizes)),
        program.source,
        str(program),
    ]


def _parsed(content: bytes) -> Verdict:
    return tuple((path, strategy) for path, strategy in json.loads(content))


class _Trial(Run):
    """A run that also stops when the one that waits for it must."""

    def poll(self, wants_trip: bool = False, is_compiling: bool = False) -> None:
        cancellation.poll()
        super().poll(wants_trip, is_compiling)


class _Timing(NamedTuple):
    """One trial: its seconds, and the outermost loop in which it was cut off, unless it has finished."""

    seconds: float
    loop: str | None


class _Slice(NamedTuple):
    """The trips of a run from `start` up to `end`, which lie in one `loop`. With no loop, the whole run."""

    start: int
    end: int
    loop: str | None


class _Trials:
    """The trials on one set of inputs. `idle` is what the device's clock gives for no work at all."""

    def __init__(self, device: CudaDevice, inputs: Sequence[Raw], idle: float) -> None:
        self._device, self._idle, self._lock = device, idle, RunLock(device, int(min(device.meter.limit, GPU_LIMIT)))
        run = Run(self._lock)
        with device.charging(run.counters, run.meter):
            self._inputs = [device.upload(x) if isinstance(x, np.ndarray) and x.size > 1 else x for x in inputs]

    def verdict(self, priced: Executable, load: Callable[[Verdict], Executable]) -> Verdict:
        """The best that changing one loop at a time can find."""
        if (part := self._slice(priced)) is None:
            return ()
        choices = {x.choice.loop: x.choice.rivals for x in priced.program.loops.values() if x.choice.loop is not None}
        rivals = {loop: found for loop, found in choices.items() if found and part.loop in (None, loop)}
        best = {loop: priced.program.loops[loop].strategy for loop in rivals}
        least, tried = self._seconds(priced, part) if rivals else 0, [best]
        if least <= 0:
            return ()
        for loop, strategy in ((loop, strategy) for loop, found in rivals.items() for strategy in found):
            # A program is staged as a whole, or not at all.
            others = {
                x: "staged" if strategy == "staged" else rivals[x][0] if y == "staged" else y for x, y in best.items()
            }
            if (candidate := others | {loop: strategy}) not in tried:
                tried.append(candidate)
                with contextlib.suppress(*_FAILURES):  # A rival that fails has lost.
                    if 0 < (seconds := self._seconds(load(tuple(candidate.items())), part)) < _MARGIN * least:
                        best, least = candidate, seconds
        return tuple(best.items())

    def _slice(self, executable: Executable) -> _Slice | None:
        """Enough of the run to time, found by cutting it off later and later."""
        self._time(executable, 1)  # The first launch of a kernel loads it.
        start, earlier = 1, self._time(executable, 1)
        while self._idle < earlier.seconds < _LONGEST_TRIAL and earlier.loop is not None:
            later = self._time(executable, end := start * _GROWTH)
            if later.loop == earlier.loop and later.seconds - earlier.seconds >= _SLICE:
                return _Slice(start, end, later.loop)
            start, earlier = end, later
        is_worthwhile = earlier.loop is None and max(_SHORTEST_RUN, self._idle) < earlier.seconds < _LONGEST_TRIAL
        # A rival's rounding may cost it a few more trips.
        return _Slice(0, 2 * start, None) if is_worthwhile else None

    def _seconds(self, executable: Executable, part: _Slice) -> float:
        def least(trips: int) -> float:
            return min(self._time(executable, trips).seconds for _ in range(_REPEATS))

        return least(part.end) - (least(part.start) if part.start else 0)

    def _time(self, executable: Executable, trips: int) -> _Timing:
        cancellation.poll()
        run, device, loop = _Trial(self._lock, max_trips=trips), self._device, None

        def go() -> None:
            nonlocal loop
            try:
                finish(instance.run(run, self._inputs, (), None))
            except StoppedError:
                cancellation.poll()  # It may be the run that waits for the verdict that was stopped.
                loop = "" if run.position is None else run.position.path

        with device.charging(run.counters, run.meter), device.failures():
            instance = executable.instantiate()
            try:
                return _Timing(device.timed(go), loop)
            finally:
                instance.release()
                run.allow_interrupts()
