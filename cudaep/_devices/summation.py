"""Long sums for NumPy, whose own are pairwise along a contiguous axis and keep one running total along any other."""

from __future__ import annotations

import math

import numpy as np

from cudaep._dtypes import FLOAT32, FLOAT64, HostArray

_RUN = 128


def total(x: HostArray, axis: tuple[int, ...] | None = None) -> HostArray:
    """`numpy.sum`, within a few units in the last place at any length and in any layout."""
    axes = tuple(range(x.ndim)) if axis is None else axis
    if x.dtype not in (FLOAT32, FLOAT64) or math.prod(x.shape[k] for k in axes) <= _RUN:
        return np.asarray(x.sum(axes))
    if x.dtype == FLOAT32:
        return np.asarray(x.sum(axes, FLOAT64), FLOAT32)
    for k in sorted(axes, reverse=True):
        x = _blocked(np.moveaxis(x, k, 0))
    return x


def _blocked(x: HostArray) -> HostArray:
    """The sum along the first axis, as the sum of the sums of short runs."""
    runs = len(x) // _RUN
    rest = x[runs * _RUN :].sum(0)
    return np.asarray(_blocked(x[: runs * _RUN].reshape(runs, _RUN, *x.shape[1:]).sum(1)) + rest if runs else rest)
