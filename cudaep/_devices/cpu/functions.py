"""The functions that stand in for NumPy's where those do not follow cudaep's arithmetic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from cudaep._dtypes import FLOAT16, FLOAT32, FLOAT64, HostArray

_RUN = 128


def _sum(x: HostArray, axis: tuple[int, ...] | None = None) -> HostArray:
    """NumPy's own is pairwise along a contiguous axis, but keeps one running total along any other."""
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


def _extreme(ufunc: np.ufunc, a: HostArray, b: HostArray) -> HostArray:
    """Of 0 and -0 the second wins. In NumPy's float16 loops alone it is the first."""
    result: HostArray = ufunc(b, a) if a.dtype == FLOAT16 else ufunc(a, b)
    return result


HOST_FUNCTIONS: dict[str, Callable[..., HostArray]] = {
    "sum": _sum,
    "minimum": functools.partial(_extreme, np.minimum),
    "maximum": functools.partial(_extreme, np.maximum),
}
