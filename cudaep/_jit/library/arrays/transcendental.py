"""NumPy's exponentials, logarithms, roots and trigonometry, for real and for complex numbers.

Each case of a formula gets harmless operands for the elements of the others, or `check_finite` would stop there.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from cudaep._dtypes import FLOAT64
from cudaep._jit.library.arrays.elementwise import Rule, by_kind, copysign, in_float32, is_infinite, of, signbit
from cudaep._jit.tensors.tensor import (
    UFUNCS,
    Tensor,
    apply,
    by_parts,
    cast,
    clamp,
    complex_of,
    equal,
    maximum,
    minimum,
    one_for_zero,
    op,
    where,
)

exp, log, sqrt = of("Exp"), of("Log"), of("Sqrt")
_sin, _cos, _sinh, _cosh = of("Sin"), of("Cos"), of("Sinh"), of("Cosh")


def _expm1(x: Tensor) -> Tensor:
    """Kahan's formula, in which the logarithm cancels the rounding of the exponential."""
    rounded = exp(x)
    is_near = (abs(x) < 1) & ~equal(rounded, 1)
    near = where(is_near, rounded, 2)
    return where(is_near, (near - 1) * (where(is_near, x, 0) / log(near)), where(equal(rounded, 1), x, rounded - 1))


def log1p(x: Tensor) -> Tensor:
    rounded = 1 + x
    is_near = (x < 1) & ~equal(rounded, 1)
    return where(equal(rounded, 1), x, log(rounded) * (where(is_near, x, 1) / where(is_near, rounded - 1, 1)))


def _logarithm(base: int, x: Tensor) -> Tensor:
    """It is exact for the powers of the base, so that `int(np.log2(n))` is right."""
    most = int(-np.finfo(x.dtype).minexp / math.log2(base))
    whole = clamp(op("Round", log(x) * (1 / math.log(base))), -most, most)
    return whole + log(x / base**whole) * (1 / math.log(base))


def _cbrt(x: Tensor) -> Tensor:
    is_plain = equal(x, 0) | is_infinite(x)
    size = where(is_plain, 1, abs(x))
    root = size ** (1 / 3)
    root -= (root - size / (root * root)) / 3  # A third is not a float, and one of Newton's steps makes up for it.
    return where(is_plain, x, where(x < 0, -root, root))


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    # A power of two keeps the squares in range, and rounds nothing.
    large, most = 2.0 ** (np.finfo(a.dtype).maxexp * 25 // 64), maximum(abs(a), abs(b))
    scale = where(most > large, large**-2, where(most < 1 / large, large**2, cast(1, a.dtype)))
    return where(is_infinite(a) | is_infinite(b), math.inf, sqrt((a * scale) ** 2 + (b * scale) ** 2) / scale)


def _arctan2(y: Tensor, x: Tensor) -> Tensor:
    low, high = minimum(abs(x), abs(y)), maximum(abs(x), abs(y))
    is_tie = equal(low, high)
    angle = op("Atan", where(is_tie, cast(high > 0, x.dtype), low) / where(is_tie, 1, high))
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return copysign(where(signbit(x), math.pi - angle, angle), y)


def _log_of_sum(unit: float, a: Tensor, b: Tensor) -> Tensor:
    """`unit` is the natural logarithm of the base."""
    gap = where(equal(a, b), 0, a) - where(equal(a, b), 0, b)
    return maximum(a, b) + log1p(exp(abs(gap) * -unit)) / unit


def _ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    whole = clamp(cast(exponent, FLOAT64), -2200, 2200)
    third = apply(np.trunc, whole / 3)  # The whole power may be out of range where the result is not.
    return cast(cast(x, FLOAT64) * 2**third * 2**third * 2 ** (whole - 2 * third), x.dtype)


def _times(size: Tensor, factor: Tensor) -> Tensor:
    """A product in which a factor of 0 prevails over an infinite size."""
    return where(equal(factor, 0) & ~apply(np.isfinite, size), 1, size) * factor


def _complex_exp(z: Tensor) -> Tensor:
    angle = where(equal(z.real, -math.inf) & ~apply(np.isfinite, z.imag), 0, z.imag)
    return complex_of(exp(z.real) * _cos(angle), _times(exp(z.real), _sin(angle)))


def _complex_expm1(z: Tensor) -> Tensor:
    return complex_of(_expm1(z.real) * _cos(z.imag) - 2 * _sin(z.imag / 2) ** 2, _complex_exp(z).imag)


def _complex_log(z: Tensor) -> Tensor:
    low, high = minimum(abs(z.real), abs(z.imag)), maximum(abs(z.real), abs(z.imag))
    is_near = (high > 0.5) & (high < 2)
    low, high = where(is_near, low, 0), where(is_near, high, 1)
    size = where(is_near, log1p((high - 1) * (high + 1) + low * low) / 2, log(abs(z)))
    return complex_of(size, _arctan2(z.imag, z.real))


def _complex_sqrt(z: Tensor) -> Tensor:
    is_steep = is_infinite(z.imag)
    major = where(is_steep, math.inf, sqrt(abs(z.real) / 2 + abs(z) / 2))
    minor = where(is_steep, math.inf, abs(z.imag) / one_for_zero(2 * major))
    return complex_of(where(z.real < 0, minor, major), copysign(where(z.real < 0, major, minor), z.imag))


def _complex_sinh(z: Tensor) -> Tensor:
    return complex_of(_sinh(z.real) * _cos(z.imag), _times(_cosh(z.real), _sin(z.imag)))


def _complex_cosh(z: Tensor) -> Tensor:
    return complex_of(_cosh(z.real) * _cos(z.imag), _times(_sinh(z.real), _sin(z.imag)))


def _complex_tanh(z: Tensor) -> Tensor:
    # Divided through by the square of cosh, which would overflow.
    decay, flat = exp(-2 * abs(z.real)), op("Tanh", z.real)
    inverse_square = 4 * decay / (1 + decay) ** 2
    angle = where(is_infinite(z.real) & ~apply(np.isfinite, z.imag), 0, z.imag)
    scale = flat**2 + _cos(angle) ** 2 * inverse_square
    return complex_of(flat / scale, _sin(angle) * _cos(angle) * inverse_square / scale)


def _turned(rule: Rule) -> Rule:
    """The circular function for an odd hyperbolic one."""

    def swapped(z: Tensor) -> Tensor:
        return complex_of(z.imag, z.real)

    return lambda z: swapped(rule(swapped(z)))


def _scaled(z: Tensor, factor: float) -> Tensor:
    return by_parts(lambda part: part * factor, z)


_RULES: dict[np.ufunc, tuple[Rule, Rule | None]] = {
    np.sqrt: (sqrt, _complex_sqrt),
    np.exp: (exp, _complex_exp),
    np.log: (log, _complex_log),
    np.sin: (_sin, _turned(_complex_sinh)),
    np.cos: (_cos, lambda z: _complex_cosh(complex_of(-z.imag, z.real))),
    np.tan: (of("Tan"), _turned(_complex_tanh)),
    np.sinh: (_sinh, _complex_sinh),
    np.cosh: (_cosh, _complex_cosh),
    np.tanh: (of("Tanh"), _complex_tanh),
    np.exp2: (lambda x: 2**x, lambda z: _complex_exp(_scaled(z, math.log(2)))),
    np.expm1: (_expm1, _complex_expm1),
    np.log1p: (log1p, lambda z: complex_of(log(abs(z + 1)), _arctan2(z.imag, z.real + 1))),
    np.log2: (functools.partial(_logarithm, 2), lambda z: _scaled(_complex_log(z), 1 / math.log(2))),
    np.log10: (functools.partial(_logarithm, 10), lambda z: _scaled(_complex_log(z), 1 / math.log(10))),
    np.logaddexp: (functools.partial(_log_of_sum, 1), None),
    np.logaddexp2: (functools.partial(_log_of_sum, math.log(2)), None),
    np.cbrt: (_cbrt, None),
    np.hypot: (_hypot, None),
    np.arctan2: (_arctan2, None),
    np.ldexp: (_ldexp, None),
    **dict.fromkeys((np.deg2rad, np.radians), (lambda x: x * (math.pi / 180), None)),
    **dict.fromkeys((np.rad2deg, np.degrees), (lambda x: x * (180 / math.pi), None)),
    **{getattr(np, f"arc{x}{h}"): (of(f"A{x}{h}"), None) for x in ("sin", "cos", "tan") for h in ("", "h")},
}
UFUNCS.update({key: by_kind(in_float32(real), c=other or real) for key, (real, other) in _RULES.items()})
