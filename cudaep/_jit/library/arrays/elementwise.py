"""NumPy's ufuncs of arithmetic, comparison and logic."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cudaep._dtypes import BOOL, FLOAT32, INT32, UINT64
from cudaep._jit.control.flow import loop
from cudaep._jit.library.registry import ufunc
from cudaep._jit.objects.arrays import Buffer
from cudaep._jit.tensors import matrices, shapes
from cudaep._jit.tensors.checks import any_of
from cudaep._jit.tensors.shapes import Length
from cudaep._jit.tensors.tensor import (
    UFUNCS,
    Tensor,
    apply,
    by_parts,
    cast,
    complex_of,
    equal,
    is_nan,
    one_for_zero,
    op,
    require,
    where,
)

Rule = Callable[..., Tensor]


def of(op_type: str, **attributes: Any) -> Rule:
    return lambda *operands: op(op_type, *operands, **attributes)


def by_kind(default: Rule, **rules: Rule) -> Rule:
    """A rule that goes by the `kind` of its operands' type."""
    return lambda *operands: rules.get(operands[0].dtype.kind, default)(*operands)


def in_float32(rule: Rule) -> Rule:
    """A rule of several steps, which for float16 rounds only its result, as NumPy does."""

    def widened(*operands: Tensor) -> Tensor:
        if (dtype := operands[0].dtype) != np.float16:
            return rule(*operands)
        return cast(rule(*(cast(x, FLOAT32) for x in operands)), dtype)

    return widened


def is_infinite(x: Tensor) -> Tensor:
    return apply(np.isinf, x)


def _identity(x: Tensor) -> Tensor:
    return x


def _complex_product(a: Tensor, b: Tensor) -> Tensor:
    return complex_of(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _complex_quotient(a: Tensor, b: Tensor) -> Tensor:
    """Smith's division, which squares neither part of the divisor."""
    is_flat = abs(b.real) >= abs(b.imag)
    major, minor = where(is_flat, b.real, b.imag), where(is_flat, b.imag, b.real)
    first, second = where(is_flat, a.real, a.imag), where(is_flat, a.imag, a.real)
    ratio = minor / one_for_zero(major)
    scale = major + minor * ratio
    imag = where(is_flat, second - first * ratio, first * ratio - second)
    return complex_of((first + second * ratio) / scale, imag / scale)


def _lexicographic(compare: np.ufunc) -> Rule:
    def rule(a: Tensor, b: Tensor) -> Tensor:
        is_tie = equal(a.real, b.real)
        return where(is_tie, apply(compare, a.imag, b.imag), apply(compare, a.real, b.real)) & equal(a, a) & equal(b, b)

    return rule


def _compare(rule: Rule, a: Tensor, b: Tensor) -> Tensor:
    """A comparison. NumPy has one of int64 with uint64, which no type holds both of."""
    if a.dtype == b.dtype:
        return rule(a, b)
    signs = [cast(x >= 0, INT32) for x in (a, b)]
    return where(equal(*signs), rule(cast(a, UINT64), cast(b, UINT64)), rule(*signs))


_AND, _OR, _XOR = of("And"), of("Or"), of("Xor")
_EQUAL = by_kind(of("Equal", dtype=BOOL), c=lambda a, b: equal(a.real, b.real) & equal(a.imag, b.imag))
_LESS = by_kind(of("Less", dtype=BOOL), b=lambda a, b: ~a & b, c=_lexicographic(np.less))
_AT_MOST = by_kind(of("LessOrEqual", dtype=BOOL), b=lambda a, b: ~a | b, c=_lexicographic(np.less_equal))
UFUNCS.update(
    {
        np.add: by_kind(functools.partial(by_parts, of("Add")), b=_OR),
        np.subtract: functools.partial(by_parts, of("Sub")),
        np.multiply: by_kind(of("Mul"), b=_AND, c=_complex_product),
        np.true_divide: by_kind(of("Div"), c=_complex_quotient),
        np.reciprocal: by_kind(lambda x: where(equal(x, 1) | equal(x, -1), x, 0), f=lambda x: 1 / x, c=lambda x: 1 / x),
        np.divmod: lambda a, b: (a // b, a % b),
        np.float_power: lambda a, b: a**b,
        np.negative: by_kind(functools.partial(by_parts, of("Neg")), u=lambda x: 0 - x),
        np.positive: _identity,
        np.conjugate: matrices.conjugate,
        np.absolute: by_kind(of("Abs"), b=_identity, u=_identity, c=lambda x: apply(np.hypot, x.real, x.imag)),
        np.fabs: of("Abs"),
        np.square: lambda x: x * x,
        np.maximum: by_kind(of("Max"), b=_OR, c=lambda a, b: where((a >= b) | is_nan(a), a, b)),
        np.minimum: by_kind(of("Min"), b=_AND, c=lambda a, b: where((a <= b) | is_nan(a), a, b)),
        np.fmax: lambda a, b: where((a >= b) | is_nan(b), a, b),
        np.fmin: lambda a, b: where((a <= b) | is_nan(b), a, b),
        np.heaviside: lambda x, at_zero: where(equal(x, 0), at_zero, where(is_nan(x), x, cast(x > 0, x.dtype))),
        np.rint: functools.partial(by_parts, of("Round")),
        np.floor: by_kind(_identity, f=of("Floor")),
        np.ceil: by_kind(_identity, f=of("Ceil")),
        np.trunc: by_kind(_identity, f=lambda x: where(x < 0, op("Ceil", x), op("Floor", x))),
        np.bitwise_and: by_kind(of("BitwiseAnd"), b=_AND),
        np.bitwise_or: by_kind(of("BitwiseOr"), b=_OR),
        np.bitwise_xor: by_kind(of("BitwiseXor"), b=_XOR),
        np.invert: by_kind(of("BitwiseNot"), b=of("Not")),
        np.logical_and: lambda a, b: cast(a, BOOL) & cast(b, BOOL),
        np.logical_or: lambda a, b: cast(a, BOOL) | cast(b, BOOL),
        np.logical_xor: lambda a, b: cast(a, BOOL) ^ cast(b, BOOL),
        np.logical_not: lambda x: ~cast(x, BOOL),
        np.equal: functools.partial(_compare, _EQUAL),
        np.not_equal: lambda a, b: ~equal(a, b),
        np.less: functools.partial(_compare, _LESS),
        np.less_equal: functools.partial(_compare, _AT_MOST),
        np.greater: lambda a, b: _compare(_LESS, b, a),
        np.greater_equal: lambda a, b: _compare(_AT_MOST, b, a),
        np.isnan: is_nan,
        np.isinf: by_kind(is_nan, f=of("IsInf", dtype=BOOL), c=lambda x: is_infinite(x.real) | is_infinite(x.imag)),
        np.isfinite: by_kind(lambda x: equal(x, x) & ~is_infinite(x), f=lambda x: abs(x) < math.inf),
    }
)


@ufunc(np.sign)
def sign(x: Tensor) -> Tensor:
    if x.dtype.kind == "c":
        size, are_both = one_for_zero(abs(x)), is_infinite(x.real) & is_infinite(x.imag)
        along_axis = by_parts(lambda part: where(is_infinite(part), op("Sign", part), 0), x)
        return where(is_infinite(x) & ~are_both, along_axis, by_parts(lambda part: part / size, x))
    return where(equal(x, 0), 0, op("Sign", x))  # NumPy's sign of -0 is +0.


@ufunc(np.signbit)
def signbit(x: Tensor) -> Tensor:
    # Only a division tells -0 from 0. check_finite lets an infinity pass if the dividend is one.
    return (x < 0) | (math.inf / where(equal(x, 0), x, 1) < 0)


@ufunc(np.copysign)
def copysign(a: Tensor, b: Tensor) -> Tensor:
    return where(signbit(b), -abs(a), abs(a))


@ufunc(np.modf)
def modf(x: Tensor) -> tuple[Tensor, Tensor]:
    finite = where(is_infinite(x), 0, x)
    return copysign(finite - apply(np.trunc, finite), x), apply(np.trunc, x)


def _safe_divisor(b: Tensor) -> Tensor:
    """1 for the integers by which a division can trap: 0, and -1."""
    return where(equal(b, 0) | equal(b, -1), 1, b)


@ufunc(np.fmod)
def fmod(a: Tensor, b: Tensor) -> Tensor:
    return op("Mod", a, b, fmod=1) if a.dtype.kind == "f" else a - op("Div", a, _safe_divisor(b)) * _safe_divisor(b)


@ufunc(np.remainder)
def remainder(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind != "f":
        is_power_of_two = (n := b.number) is not None and n > 0 and not n & (n - 1)
        return a & (n - 1) if is_power_of_two else op("Mod", a, _safe_divisor(b))
    rest = fmod(a, b)
    return where(equal(rest, 0), where(b < 0, cast(-0.0, a.dtype), 0), where((b < 0) ^ (rest < 0), rest + b, rest))


@ufunc(np.floor_divide)
def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind == "f":
        return _floored_quotient(a, b)
    divisor = _safe_divisor(b)
    quotient = op("Div", a, divisor)
    if (n := b.number) is not None and n > 0:
        return quotient if a.dtype.kind == "u" else quotient - (quotient * b > a)
    quotient -= ~equal(quotient * divisor, a) & ((a < 0) ^ (divisor < 0))
    return where(equal(b, divisor), quotient, a * b)


@in_float32
def _floored_quotient(a: Tensor, b: Tensor) -> Tensor:
    rest = fmod(a, b)
    exact = (a - rest) / b - (~equal(rest, 0) & ((b < 0) ^ (rest < 0)))
    whole = op("Floor", exact)
    return where(equal(b, 0), a / b, where(equal(exact, 0), 0 * (a / b), whole + (exact - whole > 0.5)))


def by_squaring(x: Tensor, exponent: int, multiply: Rule = operator.mul) -> Tensor:
    """A positive power, in few products."""
    if exponent == 1:
        return x
    even = by_squaring(multiply(x, x), exponent // 2, multiply)
    return multiply(even, x) if exponent % 2 else even


@ufunc(np.power)
@in_float32
def power(a: Tensor, b: Tensor) -> Tensor:
    n, kind = b.number, a.dtype.kind
    # Each product of floats adds to the error. NumPy multiplies complex numbers out too.
    if n in range(1, 5 if kind == "f" else 100):
        return by_squaring(a, int(n.real))
    if kind in "fc" and (n == 0.5 or n in range(-1 if kind == "f" else -99, 0)):
        return apply(np.sqrt, a) if n == 0.5 else 1 / by_squaring(a, -int(n.real))
    if kind == "c":
        at_zero = where(equal(b, 0), 1, where(b.real > 0, cast(0, a.dtype), complex(math.nan, math.nan)))
        result = apply(np.exp, b * apply(np.log, one_for_zero(a)))
        return where(equal(a, 0) | equal(b, 0), at_zero, result)
    if kind == "i" and (n is None or n < 0):
        lowest = op("ReduceMin", b, shape=(), keepdims=0) if b.ndim else b
        require(lowest >= 0, "ValueError: integers to negative integer powers are not allowed")
    return op("Pow", a, b)


def _bits(x: Tensor) -> Tensor:
    return cast(x, np.dtype(f"u{x.dtype.itemsize}"))


def _shifted(a: Tensor, count: Tensor, direction: str) -> Tensor:
    """A shift that fills with zeros. ONNX has it only for unsigned types, and for counts below their width."""
    is_inside = _bits(count) < 8 * a.dtype.itemsize
    shifted = op("BitShift", _bits(a), where(is_inside, _bits(count), 0), direction=direction)
    return cast(shifted if is_inside.number else where(is_inside, shifted, 0), a.dtype)


ufunc(np.left_shift)(functools.partial(_shifted, direction="LEFT"))


@ufunc(np.right_shift)
def right_shift(a: Tensor, count: Tensor) -> Tensor:
    if a.dtype.kind == "u":
        return _shifted(a, count, "RIGHT")
    fill = -cast(a < 0, a.dtype)
    return _shifted(a ^ fill, count, "RIGHT") ^ fill


@ufunc(np.bitwise_count)
def bitwise_count(x: Tensor) -> Tensor:
    bits, ones = cast(_bits(abs(x)), UINT64), 2**64 // 255
    bits -= (bits >> 1) & 0x55 * ones
    bits = (bits & 0x33 * ones) + ((bits >> 2) & 0x33 * ones)
    return cast(((bits + (bits >> 4)) & 0x0F * ones) * ones >> 56, np.dtype(np.uint8))


@ufunc(np.gcd)
def gcd(a: Tensor, b: Tensor) -> Tensor:
    first, second = (Buffer(_bits(abs(x))) for x in shapes.broadcast(a, b))

    def divide(_: Length) -> Tensor:
        x, y = first.read(), second.read()
        first.set(where(y > 0, y, x))
        second.set(x % y)
        return any_of(second.read() > 0)

    loop(None, any_of(second.read() > 0), divide, "gcd")
    return cast(first.read(), a.dtype)


ufunc(np.lcm)(lambda a, b: cast(_bits(abs(a)) // _bits(gcd(a, b)) * _bits(abs(b)), a.dtype))
