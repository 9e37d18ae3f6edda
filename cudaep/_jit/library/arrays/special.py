"""The error and gamma functions, and the functions of `scipy.special` that loops use most."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from cudaep._dtypes import FLOAT64
from cudaep._jit.library.arrays.elementwise import Rule, of
from cudaep._jit.library.arrays.reductions import axes_of, max_, sum_
from cudaep._jit.library.operands import as_real
from cudaep._jit.library.registry import in_scipy
from cudaep._jit.objects.conversion import as_constant, as_tensor
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.indexing import take
from cudaep._jit.tensors.tensor import (
    SCIPY_UFUNCS,
    Tensor,
    apply,
    cast,
    clamp,
    constant,
    equal,
    is_nan,
    minimum,
    op,
    result_type,
    where,
)

_FRACTION_FROM, _FRACTION_DEPTH = 1.5, 48


def erfc(x: Tensor) -> Tensor:
    """For large numbers `1 - erf(x)` has no digits left, so there it is Laplace's continued fraction."""
    wide = cast(x, FLOAT64)
    far = clamp(wide, _FRACTION_FROM, 30)
    # Two levels of it at a time, which makes it a fraction in the square.
    base = 2 * far * far + 1
    fraction = base + 4 * _FRACTION_DEPTH
    for k in range(_FRACTION_DEPTH, 0, -1):
        fraction = base + (4 * k - 4) - (2 * k - 1) * 2 * k / fraction
    # The square of the leading bits is exact, so the exponential does not magnify its rounding.
    head = apply(np.floor, far * 2**16) / 2**16
    tail = apply(np.exp, (head - far) * (head + far)) * far * (2 / math.sqrt(math.pi)) / fraction
    near = 1 - op("Erf", wide)
    return cast(where(wide > _FRACTION_FROM, tail * apply(np.exp, -head * head), near), x.dtype)


_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_STIRLING_FROM = 10


def is_pole(x: Tensor) -> Tensor:
    """Whether the gamma function has no value there."""
    return (x <= 0) & equal(apply(np.floor, x), x)


def log_gamma(x: Tensor) -> Tensor:
    """The logarithm of the gamma function's size, by Stirling's series, a recurrence and a reflection."""
    wide = cast(x, FLOAT64)
    is_huge, is_zero = is_pole(wide) | equal(wide, math.inf), equal(wide, 1) | equal(wide, 2)
    size = where(is_huge, 1, abs(wide))
    is_small = size < _STIRLING_FROM
    z, small = where(is_small, size + _STIRLING_FROM, size), where(is_small, size, 1)
    rising = functools.reduce(operator.mul, (small + k for k in range(1, _STIRLING_FROM)), small)
    series = functools.reduce(lambda total, term: total * (1 / z) ** 2 + term, _STIRLING[::-1], cast(0, FLOAT64)) / z
    result = (z - 0.5) * (apply(np.log, z) - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    result -= apply(np.log, where(is_small, rising, 1))
    negative = where((wide < 0) & ~is_huge, size, 0.5)
    sine = abs(apply(np.sin, math.pi * (negative - apply(np.rint, negative))))
    result = where(wide < 0, math.log(math.pi) - apply(np.log, negative) - apply(np.log, sine) - result, result)
    return cast(where(is_huge, math.inf, where(is_zero, 0, result)), x.dtype)


def gamma(x: Tensor) -> Tensor:
    """The gamma function of a float64 that is no pole. For a whole number it is the factorial, as rounded."""
    factorials = constant([float(math.factorial(k)) for k in range(171)])
    is_listed = equal(apply(np.floor, x), x) & (x >= 1) & (x <= 171)
    size = where(is_listed, take(factorials, where(is_listed, x - 1, 0), 0), apply(np.exp, log_gamma(x)))
    return where((x < 0) & equal(apply(np.floor, minimum(x, 0)) % 2, 1), -size, size)


def _real(rule: Rule) -> Rule:
    return lambda *operands: rule(*map(as_real, operands))


def _expit(x: Tensor) -> Tensor:
    small = apply(np.exp, -abs(x))
    return where(x < 0, small, 1) / (1 + small)


def _logit(x: Tensor) -> Tensor:
    is_middle = (x > 0.3) & (x < 0.7)
    return where(is_middle, 2 * apply(np.arctanh, where(is_middle, 2 * x - 1, 0)), apply(np.log, x / (1 - x)))


def _xlogy(x: Tensor, y: Tensor) -> Tensor:
    return x * apply(np.log, where(equal(x, 0) & ~is_nan(y), 1, y))


_RULES: dict[str, Rule] = {
    "erf": of("Erf"),
    "erfc": erfc,
    "ndtr": lambda x: erfc(x * -math.sqrt(0.5)) / 2,
    "gammaln": log_gamma,
    "expit": _expit,
    "logit": _logit,
    "log_expit": lambda x: minimum(x, 0) - apply(np.log1p, apply(np.exp, -abs(x))),
    "xlogy": _xlogy,
}
SCIPY_UFUNCS.update({name: _real(rule) for name, rule in _RULES.items()})


def _shifted(a: Any, axis: Any) -> tuple[Tensor, Tensor]:
    """Real numbers as floats less their greatest, and that. An infinite one is not subtracted."""
    x = as_real(a, result_type(as_tensor(a), 1.0))
    most = max_(x, axis, keepdims=True, initial=-math.inf)
    most = where(apply(np.isfinite, most), most, 0)
    return x - most, most


@in_scipy("logsumexp")
def logsumexp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Tensor:
    x, most = _shifted(a, axis)
    result = apply(np.log, sum_(apply(np.exp, x), axis, keepdims=True)) + most
    return result if as_constant(keepdims, "keepdims") else shapes.squeeze(result, axes_of(x, axis))


@in_scipy("softmax")
def softmax(x: Any, axis: Any = None) -> Tensor:
    y = _shifted(x, axis)[0]
    weights = apply(np.exp, y - max_(y, axis, keepdims=True))
    return weights / sum_(weights, axis, keepdims=True)


@in_scipy("log_softmax")
def log_softmax(x: Any, axis: Any = None) -> Tensor:
    y = _shifted(x, axis)[0]
    return y - apply(np.log, sum_(apply(np.exp, y), axis, keepdims=True))
