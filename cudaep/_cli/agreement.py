"""Whether an output agrees with onnxruntime's: exactly, within the spread of a sampler, or within that of chaos.

An output is a tensor, a sequence, a map or an empty optional. Its layout is the names and shapes of its arrays.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cudaep._cli import tensor_files
from cudaep._dtypes import FLOAT64, FLOATS, HostArray, describe

TRIALS = 24
"""So many runs of each of two equal samplers are wholly apart in an element with a probability of 2 / C(48, 24)."""

_MARGIN, _MARGIN_OF_ELEMENT = 4, 64
"""Rounding moves a result about as far as a perturbation does, but some elements happen to feel the latter little."""


class Tolerance(NamedTuple):
    rtol: float
    atol: float


@dataclass(frozen=True)
class Difference:
    """How two outputs differ, in words. Rounding or draws can explain anything but another type."""

    text: str
    is_in_type: bool = False
    is_in_floats: bool = False


class Output:
    """One output of one run."""

    def __init__(self, name: str, value: Any) -> None:
        self.arrays = dict(tensor_files.flattened({name: value}))
        self.layout = {key: x.shape for key, x in self.arrays.items()}

    @property
    def is_numeric(self) -> bool:
        return all(x.dtype.kind not in "OUS" for x in self.arrays.values())

    def elements(self) -> HostArray:
        return np.concatenate([np.empty(0), *(x.astype(FLOAT64).ravel() for x in self.arrays.values())])

    def slack(self, tolerance: Tolerance) -> HostArray:
        """How far each element may be off. Integers have no tolerance."""
        is_float = np.repeat([x.dtype in FLOATS for x in self.arrays.values()], [x.size for x in self.arrays.values()])
        sizes = np.abs(np.nan_to_num(self.elements(), nan=0, posinf=0, neginf=0))
        return np.where(is_float, tolerance.atol + tolerance.rtol * sizes, 0)


def difference(ours: Output, theirs: Output, tolerance: Tolerance) -> Difference | None:
    """The first difference, or None if there is none."""
    for name in {**ours.arrays, **theirs.arrays}:
        found, wanted = ours.arrays.get(name), theirs.arrays.get(name)
        differs = f"the output '{name}' differs from onnxruntime's"
        if found is None or wanted is None or (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            one, other = ("absent" if x is None else describe(x.dtype, x.shape) for x in (found, wanted))
            is_in_type = found is not None and wanted is not None and found.dtype != wanted.dtype
            return Difference(f"{differs}: it is {one} in cudaep and {other} there", is_in_type)
        is_float = found.dtype in FLOATS
        wrong = ~(np.isclose(found, wanted, *tolerance, equal_nan=True) if is_float else np.asarray(found == wanted))
        if wrong.any():
            text = (
                f"{differs} in {wrong.sum()} of {wrong.size} elements; at {np.argwhere(wrong)[0].tolist()} it is "
                f"{found[wrong][0]!s} in cudaep and {wanted[wrong][0]!s} there"
            )
            return Difference(text, is_in_floats=is_float)
    return None


class Range:
    """The least and the greatest that each element of an output has been in some runs. NaN counts as infinity."""

    def __init__(self, first: Output) -> None:
        self.first, self.has_one_layout = first, True
        self.low = self.high = _ordered(first)

    def add(self, output: Output) -> None:
        if output.layout != self.first.layout:
            self.has_one_layout = False
        else:
            self.low, self.high = np.minimum(self.low, found := _ordered(output)), np.maximum(self.high, found)

    @property
    def has_varied(self) -> bool:
        return not self.has_one_layout or bool((self.low != self.high).any())

    def meets(self, theirs: Range, tolerance: Tolerance) -> bool:
        """Whether the two overlap in every element. Where draws decide the layout, elements cannot be matched."""
        if not (self.has_one_layout and theirs.has_one_layout):
            return True
        if self.first.layout != theirs.first.layout:
            return False
        slack = theirs.first.slack(tolerance)
        return bool(((self.low <= theirs.high + slack) & (theirs.low <= self.high + slack)).all())


def _ordered(output: Output) -> HostArray:
    return np.where(np.isnan(elements := output.elements()), np.inf, elements)


def is_chaos(ours: Output, theirs: Output, perturbed: Iterable[Output], tolerance: Tolerance) -> bool:
    """Whether onnxruntime's own output moves as far as ours lies from it, in some runs on `perturbed` inputs.

    That must hold element by element, so the start of a trajectory is still checked. But no few runs reach every
    element of a sparse output, such as spikes. So as many may be left over as those runs leave over of each other.
    """
    if ours.layout != theirs.layout:
        return any(x.layout != theirs.layout for x in perturbed)
    base, slack = theirs.elements(), theirs.slack(tolerance)
    distance, is_special = _distances(ours.elements(), base)
    if not (is_special.any() or (distance > slack).any()):  # Float64 hides a difference between large integers.
        return False
    farthest, second, mover = np.zeros_like(base), np.zeros_like(base), np.zeros(base.shape, int)

    def is_within_reach(most_left_over: float) -> bool:
        if is_special.any() or (distance > _MARGIN * farthest.max() + slack).any():
            return False
        return bool(np.count_nonzero(distance > _MARGIN_OF_ELEMENT * farthest + slack) <= most_left_over)

    for trial, output in enumerate(x for x in perturbed if x.layout == theirs.layout):
        moved, has_become_special = _distances(output.elements(), base)
        is_special[has_become_special] = False
        second, mover = np.maximum(second, np.minimum(farthest, moved)), np.where(moved > farthest, trial, mover)
        farthest = np.maximum(farthest, moved)
        if is_within_reach(0):
            return True
    left_over = np.bincount(mover[farthest > _MARGIN_OF_ELEMENT * second + slack], minlength=TRIALS)
    return is_within_reach(_MARGIN * float(np.median(left_over)))


def _distances(found: HostArray, base: HostArray) -> tuple[HostArray, HostArray]:
    """How far apart the finite elements are, and where the two differ by a NaN or an infinity."""
    is_finite = np.isfinite(found) & np.isfinite(base)
    with np.errstate(all="ignore"):
        distance = np.where(is_finite, np.abs(found - base), 0)
    return distance, ~(is_finite | (found == base) | (np.isnan(found) & np.isnan(base)))
