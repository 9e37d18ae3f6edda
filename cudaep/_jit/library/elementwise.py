"""NumPy's ufuncs, and the functions that work element by element."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cudaep._dtypes import BOOL
from cudaep._jit.library.registry import implements, ufunc
from cudaep._jit.objects.conversion import as_operand, as_tensor
from cudaep._jit.tensors import indexing
from cudaep._jit.tensors.tensor import (
    UFUNCS,
    Tensor,
    by_parts,
    cast,
    complex_of,
    equal,
    maximum,
    minimum,
    op,
    require,
    where,
)

Rule = Callable[..., Tensor]


def _of(op_type: str, **attributes: Any) -> Rule:
    return lambda *operands: op(op_type, *operands, **attributes)


def _by_kind(default: Rule, **rules: Rule) -> Rule:
    """A rule that goes by the `kind` of its operands' type."""
    return lambda *operands: rules.get(operands[0].dtype.kind, default)(*operands)


def _uniform(x: Tensor) -> Any:
    """The number that a constant scalar is, or None."""
    return None if x.constant is None or x.ndim else x.constant.item()


_SAME = {"sqrt": "Sqrt", "log": "Log", "sin": "Sin", "cos": "Cos", "tan": "Tan", "tanh": "Tanh", "sinh": "Sinh"}
_SAME |= {"cosh": "Cosh", "arcsin": "Asin", "arccos": "Acos", "arctan": "Atan", "arcsinh": "Asinh", "arccosh": "Acosh"}
_SAME |= {"arctanh": "Atanh", "exp": "Exp", "rint": "Round"}
UFUNCS.update({getattr(np, name): _of(op_type) for name, op_type in _SAME.items()})


def _identity(x: Tensor) -> Tensor:
    return x


def _complex_product(a: Tensor, b: Tensor) -> Tensor:
    return complex_of(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


_AND, _OR, _XOR = _of("And"), _of("Or"), _of("Xor")
UFUNCS.update(
    {
        np.add: _by_kind(functools.partial(by_parts, _of("Add")), b=_OR),
        np.subtract: functools.partial(by_parts, _of("Sub")),
        np.multiply: _by_kind(_of("Mul"), b=_AND, c=_complex_product),
        np.true_divide: _of("Div"),
        np.negative: _by_kind(functools.partial(by_parts, _of("Neg")), u=lambda x: 0 - x),
        np.positive: _identity,
        np.absolute: _by_kind(_of("Abs"), b=_identity, u=_identity),
        np.square: lambda x: x * x,
        np.maximum: _by_kind(_of("Max"), b=_OR),
        np.minimum: _by_kind(_of("Min"), b=_AND),
        np.floor: _by_kind(_identity, f=_of("Floor")),
        np.ceil: _by_kind(_identity, f=_of("Ceil")),
        np.trunc: _by_kind(_identity, f=lambda x: where(x < 0, op("Ceil", x), op("Floor", x))),
        np.bitwise_and: _by_kind(_of("BitwiseAnd"), b=_AND),
        np.bitwise_or: _by_kind(_of("BitwiseOr"), b=_OR),
        np.bitwise_xor: _by_kind(_of("BitwiseXor"), b=_XOR),
        np.invert: _by_kind(_of("BitwiseNot"), b=_of("Not")),
        np.logical_and: lambda a, b: cast(a, BOOL) & cast(b, BOOL),
        np.logical_or: lambda a, b: cast(a, BOOL) | cast(b, BOOL),
        np.logical_xor: lambda a, b: cast(a, BOOL) ^ cast(b, BOOL),
        np.logical_not: lambda x: ~cast(x, BOOL),
        np.equal: _by_kind(_of("Equal", dtype=BOOL), c=lambda a, b: equal(a.real, b.real) & equal(a.imag, b.imag)),
        np.not_equal: lambda a, b: ~equal(a, b),
        np.less: _by_kind(_of("Less", dtype=BOOL), b=lambda a, b: ~a & b),
        np.less_equal: _by_kind(_of("LessOrEqual", dtype=BOOL), b=lambda a, b: ~a | b),
        np.greater: _by_kind(_of("Greater", dtype=BOOL), b=lambda a, b: a & ~b),
        np.greater_equal: _by_kind(_of("GreaterOrEqual", dtype=BOOL), b=lambda a, b: a | ~b),
        np.isnan: lambda x: ~equal(x, x),
        np.isinf: _by_kind(lambda x: ~equal(x, x), f=_of("IsInf", dtype=BOOL)),
        np.isfinite: _by_kind(lambda x: equal(x, x), f=lambda x: abs(x) < math.inf),
    }
)


def _safe_divisor(b: Tensor) -> Tensor:
    """1 for the integers by which a division can trap: 0, and -1."""
    return where(equal(b, 0) | equal(b, -1), 1, b)


@ufunc(np.remainder)
def remainder(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind != "f":
        is_power_of_two = (n := _uniform(b)) is not None and n > 0 and not n & (n - 1)
        return a & (n - 1) if is_power_of_two else op("Mod", a, _safe_divisor(b))
    rest = op("Mod", a, b, fmod=1)
    return where(equal(rest, 0), where(b < 0, cast(-0.0, a.dtype), 0), where((b < 0) ^ (rest < 0), rest + b, rest))


@ufunc(np.floor_divide)
def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind == "f":
        rest = op("Mod", a, b, fmod=1)
        exact = (a - rest) / b - (~equal(rest, 0) & ((b < 0) ^ (rest < 0)))
        whole = op("Floor", exact)
        return where(
            equal(b, 0) | equal(exact, 0), where(equal(b, 0), a / b, whole * (a / b)), whole + (exact - whole > 0.5)
        )
    divisor = _safe_divisor(b)
    quotient = op("Div", a, divisor)
    if (n := _uniform(b)) is not None and n > 0:
        return quotient if a.dtype.kind == "u" else quotient - (quotient * b > a)
    quotient -= ~equal(quotient * divisor, a) & ((a < 0) ^ (divisor < 0))
    return where(equal(b, divisor), quotient, a * b)


@ufunc(np.power)
def power(a: Tensor, b: Tensor) -> Tensor:
    exponent = _uniform(b)
    if exponent in (1, 2, 3, 4):
        return (
            a
            if exponent == 1
            else power(a * a, cast(2, a.dtype))
            if exponent == 4
            else a * power(a, cast(exponent - 1, a.dtype))
        )
    if a.dtype.kind == "f" and exponent in (0.5, -1):
        return op("Sqrt", a) if exponent == 0.5 else 1 / a
    if a.dtype.kind == "i" and (exponent is None or exponent < 0):
        lowest = op("ReduceMin", b, shape=(), keepdims=0) if b.ndim else b
        require(lowest >= 0, "ValueError: integers to negative integer powers are not allowed")
    return op("Pow", a, b)


@implements(np.where)
def where_(condition: Any, x: Any = None, y: Any = None, /) -> Any:
    if x is None and y is None:
        return indexing.nonzero(as_tensor(condition))
    return where(as_operand(condition), as_operand(x), as_operand(y))


@implements(np.clip, method="clip")
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Tensor:
    x, low, high = as_tensor(a), min if a_min is None else a_min, max if a_max is None else a_max
    x = x if low is None else maximum(x, as_operand(low))
    return x if high is None else minimum(x, as_operand(high))
