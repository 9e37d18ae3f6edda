"""A run that is followed trip by trip."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cudaep._devices import Device
from cudaep._errors import Error
from cudaep._execution import Budget, Raw, Work, for_caller
from cudaep._execution.turns import Turns


@dataclass(slots=True)
class Step:
    """The `values` of the loop at the path `loop`, as they stand after `trip` trips.

    They are the caller's to keep. Steps may share the array of a value that never changes.
    """

    loop: str
    trip: int
    values: dict[str, Any]


class Steps:
    """An iterator of `Step`s. The run advances only inside `next`, so it can be left, and taken up again."""

    def __init__(self, work: Work[list[Raw]], budget: Budget, turns: Turns, device: Device) -> None:
        self._work, self._budget, self._turns, self._hand_out = work, budget, turns, device.hand_out
        self._outputs: list[Any] | None = None
        self._shown = 0
        self._steady: dict[str, dict[str, Any]] = {}
        self._from_branches: dict[str, dict[str, Any]] = {}

    @property
    def outputs(self) -> list[Any]:
        """What `run(None, feeds)` gives, once the last step has been taken."""
        if self._outputs is None:
            raise Error("the run has not reached its end, so it has no outputs; take the remaining steps first")
        return self._outputs

    def __iter__(self) -> Steps:
        return self

    def __next__(self) -> Step:
        step = self._turns.take(self._budget, self._advance)
        if step is None:
            raise StopIteration
        return step

    def _advance(self) -> Step | None:
        while True:
            try:
                watch, trips, seen = next(self._work)
            except StopIteration as end:
                self._outputs = self._outputs if end.value is None else self._hand_out(for_caller(end.value))
                return None
            values = dict(zip(watch.names, self._hand_out(for_caller(seen)), strict=True))
            if watch.among:
                self._steady[watch.path] = dict.fromkeys(watch.among) | values
            elif not watch.ends_trip:
                self._from_branches.setdefault(watch.path, {}).update(values)
            else:
                values = {**self._from_branches.pop(watch.path, {}), **self._steady.get(watch.path, {}), **values}
                # A program that starts again, after a broken assumption, passes the same watches again.
                self._budget.sightings += 1
                if self._budget.sightings > self._shown:
                    self._shown += 1
                    return Step(watch.path, trips, values)

    def close(self) -> None:
        """Give up the run and its memory now. Dropping the iterator does the same."""
        self._work.close()
