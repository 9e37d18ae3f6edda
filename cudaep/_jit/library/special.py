"""The error function, and the functions of `scipy.special` that loops use most."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cudaep._dtypes import FLOAT64
from cudaep._jit.library.reductions import axes_of, max_, sum_
from cudaep._jit.library.registry import in_scipy
from cudaep._jit.objects.conversion import as_constant, as_tensor
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.tensor import (
    SCIPY_UFUNCS,
    Tensor,
    apply,
    cast,
    clamp,
    equal,
    is_nan,
    minimum,
    op,
    result_type,
    where,
)
from cudaep._jit.trace import Refusal

_FRACTION_FROM, _FRACTION_DEPTH = 1.5, 96


def erfc(x: Tensor) -> Tensor:
    """For large numbers `1 - erf(x)` has no digits left, so there it is Laplace's continued fraction."""
    wide = cast(x, FLOAT64)
    far = clamp(wide, _FRACTION_FROM, 30)
    # Two levels at a time, so it is a fraction in the square.
    fraction = shifted = 2 * far * far + 1
    for k in range(_FRACTION_DEPTH // 2, 0, -1):
        fraction = shifted + (4 * k - 4) - (2 * k - 1) * 2 * k / (fraction + 4 * k * (fraction is shifted))
    # The square of the leading bits is exact, so the exponential does not magnify its rounding.
    head = apply(np.floor, far * 2**16) / 2**16
    tail = apply(np.exp, (head - far) * (head + far)) * far * (2 / math.sqrt(math.pi)) / fraction
    near = 1 - op("Erf", wide)
    return cast(where(wide > _FRACTION_FROM, tail * apply(np.exp, -head * head), near), x.dtype)


def _expit(x: Tensor) -> Tensor:
    small = apply(np.exp, -abs(x))
    return where(x < 0, small, 1) / (1 + small)


def _logit(x: Tensor) -> Tensor:
    is_middle = (x > 0.3) & (x < 0.7)
    return where(is_middle, 2 * apply(np.arctanh, where(is_middle, 2 * x - 1, 0)), apply(np.log, x / (1 - x)))


SCIPY_UFUNCS.update(
    erf=lambda x: op("Erf", x),
    erfc=lambda x: erfc(x) if x.value else x,
    ndtr=lambda x: SCIPY_UFUNCS["erfc"](x * -math.sqrt(0.5)) / 2,
    expit=_expit,
    logit=_logit,
    log_expit=lambda x: minimum(x, 0) - apply(np.log1p, apply(np.exp, -abs(x))),
    xlogy=lambda x, y: where(equal(x, 0) & ~is_nan(y), 0, x * apply(np.log, where(equal(x, 0) & ~is_nan(y), 1, y))),
)


def _shifted(a: Any, axis: Any) -> tuple[Tensor, Tensor]:
    """Real numbers as floats less their greatest, and that. An infinite one is not subtracted."""
    if (x := as_tensor(a)).dtype.kind == "c":
        raise Refusal("jit cannot do this with complex numbers; write it with np.exp and np.sum")
    x = cast(x, result_type(x, 1.0))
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
