"""The error function for NumPy, which has none."""

from __future__ import annotations

import functools
import math

import numpy as np

from cudaep._dtypes import FLOAT64, HostArray

_NODES_PER_UNIT = 256
_SATURATION = 6  # erf(6) rounds to 1 in float64.
# No argument is farther than 2**-9 from a node, so each further term is worth about nine bits.
_FLOAT64_TERMS = 7
_FLOAT32_TERMS = 4


@functools.cache
def _taylor_coefficients() -> list[HostArray]:
    """For each order, the coefficient at every node. The derivatives of erf are Hermite polynomials times a bell."""
    nodes = np.arange(_SATURATION * _NODES_PER_UNIT + 1) / _NODES_PER_UNIT
    derivatives = [np.array([math.erf(node) for node in nodes]), 2 / math.sqrt(math.pi) * np.exp(-nodes * nodes)]
    for order in range(2, _FLOAT64_TERMS):
        derivatives.append(-2 * nodes * derivatives[-1] - 2 * (order - 2) * derivatives[-2])
    return [derivative / math.factorial(order) for order, derivative in enumerate(derivatives)]


def erf(x: HostArray) -> HostArray:
    """erf of a floating-point array, in its type, by a Taylor series about the nearest tabulated point."""
    magnitude = np.minimum(np.abs(x, dtype=FLOAT64), _SATURATION)
    # fmin gives a NaN a valid node, and the offset carries the NaN to the result.
    nearest = np.rint(np.fmin(magnitude, _SATURATION) * _NODES_PER_UNIT)
    offset = magnitude - nearest / _NODES_PER_UNIT
    index = nearest.astype(np.intp)
    *lower, highest = _taylor_coefficients()[: _FLOAT64_TERMS if x.dtype == FLOAT64 else _FLOAT32_TERMS]
    total = highest.take(index)
    for coefficients in reversed(lower):
        total *= offset
        total += coefficients.take(index)
    return np.asarray(np.copysign(total, x), dtype=x.dtype)
