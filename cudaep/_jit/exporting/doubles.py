"""The maths functions that onnxruntime has only in float32, from those that it has in float64 too."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from cudaep._dtypes import FLOAT32, FLOAT64, INT64, HostArray
from cudaep._jit.exporting.operation import replaces
from cudaep._jit.tensors.tensor import Tensor, cast, constant, equal, minimum, op, where

Function = Callable[[Tensor], Tensor]

_TINY, _HUGE = 2.0**-28, 2.0**28
"""Beyond these, 1 + x * x rounds to one of its terms."""

_HALF_PI = (float(np.float32(math.pi / 2)), math.pi / 2 - float(np.float32(math.pi / 2)), math.cos(math.pi / 2))
"""Three terms of pi / 2. The first two are short enough for exact multiples, and the cosine is what a float lacks."""


def _rule(op_type: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        replaces(op_type, "f8")(lambda _, x: function(x))
        return function

    return register


def _odd(function: Function) -> Function:
    """An odd function with the slope 1 at 0, from its values for positive numbers."""
    return lambda x: where(abs(x) > _TINY, function(abs(x)) * op("Sign", x), x)


def _log1p(x: Tensor) -> Tensor:
    """The quotient makes up for the rounding of the sum."""
    total = 1 + x
    return where(equal(total, 1) | equal(x, math.inf), x, op("Log", total) * (x / (total - 1)))


@_rule("Tan")
@_odd
def _tan(x: Tensor) -> Tensor:
    # Below 15, onnxruntime's Sin and Cos have no correct digits near their zeros, but for that at 0.
    quarters = where(x < 16, op("Round", x * (2 / math.pi)), 0)
    for term in _HALF_PI:
        x = x - quarters * term
    sine, cosine = op("Sin", x), op("Cos", x)
    return where(op("Floor", quarters / 2) < quarters / 2, -cosine / sine, sine / cosine)


@_rule("Atan")
@_odd
def _atan(x: Tensor) -> Tensor:
    # What float32 leaves of the angle is so small that it equals its tangent.
    x = minimum(x, 1e30)
    rough = cast(op("Atan", cast(x, FLOAT32)), FLOAT64)
    sine, cosine = op("Sin", rough), op("Cos", rough)
    return rough + (x * cosine - sine) / (cosine + x * sine)


@_rule("Asin")
def _asin(x: Tensor) -> Tensor:
    return _atan(x / op("Sqrt", (1 - x) * (1 + x)))


@_rule("Acos")
def _acos(x: Tensor) -> Tensor:
    return 2 * _atan(op("Sqrt", (1 - x) / (1 + x)))


def _half_exponentials(x: Tensor) -> tuple[Tensor, Tensor]:
    """Half of exp(x) and of exp(-x). The first is finite for a little longer than exp(x) is."""
    root = op("Exp", x / 2)
    return root / 2 * root, 0.5 / root / root


@_rule("Sinh")
@_odd
def _sinh(x: Tensor) -> Tensor:
    (rising, falling), tangent = _half_exponentials(x), op("Tanh", x)
    return where(x < 1, tangent * (rising + falling), rising - falling)


@_rule("Cosh")
def _cosh(x: Tensor) -> Tensor:
    rising, falling = _half_exponentials(abs(x))
    return rising + falling


@_rule("Asinh")
@_odd
def _asinh(x: Tensor) -> Tensor:
    return where(x > _HUGE, op("Log", x) + math.log(2), _log1p(x + x * x / (1 + op("Sqrt", 1 + x * x))))


@_rule("Acosh")
def _acosh(x: Tensor) -> Tensor:
    return where(x > _HUGE, op("Log", x) + math.log(2), _log1p(x - 1 + op("Sqrt", x - 1) * op("Sqrt", x + 1)))


@_rule("Atanh")
@_odd
def _atanh(x: Tensor) -> Tensor:
    return _log1p(2 * x / (1 - x)) / 2


@_rule("Erf")
def _erf(x: Tensor) -> Tensor:
    # A Taylor series about the nearest sixteenth. From 6 on it rounds to 1.
    size = where(abs(x) < 6, abs(x), 6)
    nearest = op("Round", size * 16)
    row, offset = cast(nearest, INT64), size - nearest / 16
    terms = [op("Gather", constant(column), row, dtype=FLOAT64, shape=x.shape) for column in _erf_series()[::-1]]
    total = functools.reduce(lambda total, term: total * offset + term, terms)
    return where(abs(x) > 0, total * op("Sign", x), x)


def _erf_series() -> list[HostArray]:
    """The coefficients of each power, for the sixteenths up to 6."""
    at = np.arange(97) / 16
    series = [np.array([math.erf(x) for x in at]), 2 / math.sqrt(math.pi) * np.exp(-at * at)]
    for n in range(9):
        # From its differential equation, y'' = -2xy'.
        series.append(-2 * ((n + 1) * at * series[n + 1] + n * series[n]) / ((n + 1) * (n + 2)))
    return series
