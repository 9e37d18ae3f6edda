"""One watched value over the trips. A large value is summed up at once, so that a long run takes little memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from cudaep._devices import asnumpy
from cudaep._dtypes import FLOAT64, HostArray, describe

_MOST_ELEMENTS = 8
"""Up to so many, each element has a line."""

_FLAWS: dict[str, Any] = {"NaN": np.isnan, "+inf": np.isposinf, "-inf": np.isneginf}


class Series:
    """The lists have an item for each step."""

    def __init__(self, name: str, loop: str) -> None:
        self.name, self.loop = name, loop
        self.trips: list[int] = []
        self.summaries: list[tuple[float, ...]] = []
        self.flaws: dict[str, list[bool]] = {flaw: [] for flaw in _FLAWS}
        self.elements: list[HostArray] | None = []
        """None once the value is seen to be large, or to change its shape."""
        self.shape: tuple[int, ...] = ()
        self.first_type = self.last_type = ""
        self.earlier_trips = 0
        """An inner loop starts again and again. Its trips are laid end to end."""

    def add(self, trip: int, value: Any) -> None:
        if self.trips and self.earlier_trips + trip <= self.trips[-1]:
            self.earlier_trips = self.trips[-1]
        array, self.last_type = _numbers(asnumpy(value) if value is not None else None)
        if not self.trips:
            self.shape, self.first_type = array.shape, self.last_type
        flat = array.reshape(-1)
        finite = flat[np.isfinite(flat)]
        is_flawed = finite.size < flat.size
        for flaw, test in _FLAWS.items():
            self.flaws[flaw].append(is_flawed and bool(test(flat).any()))
        self.summaries.append(_summary(finite))
        if self.elements is not None and array.shape == self.shape and 0 < flat.size <= _MOST_ELEMENTS:
            self.elements.append(flat)
        else:
            self.elements = None
        self.trips.append(self.earlier_trips + trip)


def _summary(finite: HostArray) -> tuple[float, ...]:
    """The least, the mean and the greatest element, then the mean and the largest absolute value."""
    if not finite.size:
        return (np.nan,) * 5
    shares = finite / finite.size  # Dividing first keeps the sum of huge values finite.
    least, greatest = finite.min(), finite.max()
    return least, shares.sum(), greatest, np.abs(shares).sum(), max(-least, greatest)


def _numbers(value: Any) -> tuple[HostArray, str]:
    if value is None:
        return np.empty(0), "an empty optional"
    if isinstance(value, list):
        joined = np.concatenate([np.empty(0), *(x.reshape(-1).astype(FLOAT64) for x in value)])
        return joined, f"a sequence of {len(value)}"
    return value.astype(FLOAT64), describe(value.dtype, value.shape)


def outermost(by_loop: Mapping[str, Series]) -> list[Series]:
    """A loop also sees the values of the loops around it, which would only repeat theirs."""
    return [x for path, x in by_loop.items() if not any(path.startswith(f"{other}/") for other in by_loop)]
