"""What a plot keeps of one value over a loop's trips: its elements if they are few, and a summary."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cudaep._devices import asnumpy
from cudaep._dtypes import FLOAT64, HostArray, describe
from cudaep._watch.steps import Prefix

_MOST_ELEMENTS = 8
"""Up to so many, each element has a line."""


class Summary(NamedTuple):
    """Of some numbers: figures of those that are `finite`, and how many are not."""

    least: float = np.nan
    mean: float = np.nan
    greatest: float = np.nan
    mean_size: float = np.nan
    largest_size: float = np.nan
    finite: int = 0
    nans: int = 0
    positive_infinities: int = 0
    negative_infinities: int = 0

    def extended(self, numbers: HostArray) -> Summary:
        """The summary of these numbers and some more."""
        finite = numbers[np.isfinite(numbers)]
        flaws = self.nans, self.positive_infinities, self.negative_infinities
        if finite.size < numbers.size:
            more = (int(test(numbers).sum()) for test in (np.isnan, np.isposinf, np.isneginf))
            flaws = tuple(a + b for a, b in zip(flaws, more, strict=True))  # type: ignore[assignment]
        if not finite.size:
            return Summary(*self[:6], *flaws)
        count = self.finite + finite.size
        shares, weight = finite / count, self.finite / count  # Dividing first keeps the sum of huge values finite.
        mean, mean_size = (self.mean * weight, self.mean_size * weight) if self.finite else (0, 0)
        least, greatest = np.fmin(self.least, finite.min()), np.fmax(self.greatest, finite.max())
        sizes = mean_size + np.abs(shares).sum(), max(-least, greatest)
        return Summary(least, mean + shares.sum(), greatest, *sizes, count, *flaws)


class Series:
    """One value of one loop. The lists have an item for each step."""

    def __init__(self, name: str, loop: str) -> None:
        self.name, self.loop = name, loop
        self.trips: list[int] = []
        self.summaries: list[Summary] = []
        self.elements: list[HostArray] | None = []
        """None once the value is seen to be large, or to change its shape."""
        self.shape: tuple[int, ...] = ()
        self.first_type = self.last_type = ""
        self.earlier_trips = 0
        """An inner loop starts again and again. Its trips are laid end to end."""

    def add(self, trip: int, value: Any) -> None:
        if self.trips and self.earlier_trips + trip <= self.trips[-1]:
            self.earlier_trips = self.trips[-1]
        earlier = Summary()
        if isinstance(value, Prefix):
            array, self.elements = _numbers(asnumpy(value.new))[0], None
            earlier = self.summaries[-1] if value.start else earlier
            if value.history.is_sequence:
                self.last_type = f"a sequence of {value.length}"
            elif value.new:
                self.last_type = describe(value.new[0].dtype, (value.length, *value.new[0].shape[1:]))
        else:
            array, self.last_type = _numbers(asnumpy(value))
        if not self.trips:
            self.shape, self.first_type = array.shape, self.last_type
        self.summaries.append(earlier.extended(flat := array.reshape(-1)))
        if self.elements is not None and array.shape == self.shape and 0 < flat.size <= _MOST_ELEMENTS:
            self.elements.append(flat)
        else:
            self.elements = None
        self.trips.append(self.earlier_trips + trip)

    def flaws(self) -> dict[str, HostArray]:
        """At each step, how many elements are NaN, and how many are each infinity."""
        return dict(zip(("NaN", "+inf", "-inf"), np.array(self.summaries)[:, -3:].T, strict=True))

    def diverged(self) -> HostArray:
        """The steps at which a summary of the finite elements would mislead, since they are only what is left.

        An infinity that is there from the start is a mask, and NaN that only gets less is a buffer being filled.
        """
        nans, *infinities = self.flaws().values()
        is_filling = nans[-1] < nans[0] and (np.diff(nans) <= 0).all()
        return np.asarray(np.any([(nans > 0) & ~is_filling, *((x > 0) & (x[0] == 0) for x in infinities)], axis=0))


def _numbers(value: Any) -> tuple[HostArray, str]:
    if value is None:
        return np.empty(0), "an empty optional"
    if any(not hasattr(x, "dtype") or x.dtype.kind in "OUS" for x in (value if isinstance(value, list) else [value])):
        return np.empty(0), "no numbers"
    if isinstance(value, list):
        joined = np.concatenate([np.empty(0), *(x.reshape(-1).astype(FLOAT64) for x in value)])
        return joined, f"a sequence of {len(value)}"
    return value.astype(FLOAT64), describe(value.dtype, value.shape)
