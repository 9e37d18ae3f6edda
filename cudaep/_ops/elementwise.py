"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math

import ml_dtypes
import numpy as np

from cudaep import _primitives as p
from cudaep._dtypes import BOOL, FLOAT64, FLOATS, INT64, INTEGERS, NUMBERS, DType, widened
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._ops.operands import choice, expect_floats, expect_one_type, on_floats, single, widen
from cudaep._ops.registry import operator
from cudaep._primitives import Tensor

_UNARY = {
    "Abs": "absolute",
    "Neg": "negative",
    "Round": "rint",
    "Not": "invert",
    "BitwiseNot": "invert",
    **{name: name.lower() for name in ("Ceil", "Floor", "Sqrt", "Exp", "Expm1", "Log", "Log1p")},
    **{name + h: name.lower() + h for name in ("Sin", "Cos", "Tan") for h in ("", "h")},
    **{f"A{name}{h}": f"arc{name}{h}" for name in ("sin", "cos", "tan") for h in ("", "h")},
}
_BINARY = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    **{prefix + name: f"bitwise_{name.lower()}" for prefix in ("", "Bitwise") for name in ("And", "Or", "Xor")},
}


@operator(*_UNARY)
def unary(node: Node, x: Tensor) -> Tensor:
    _check_logic(node, x)
    return p.apply(_UNARY[node.op_type], x)


# Before opset 7, these broadcast by attributes.
@operator(*_BINARY, since=7)
def binary(node: Node, a: Tensor, b: Tensor) -> Tensor:
    _check_logic(node, a)
    return p.apply(_BINARY[node.op_type], a, b)


def _check_logic(node: Node, x: Tensor) -> None:
    if x.dtype != BOOL and node.op_type in ("Not", "And", "Or", "Xor"):
        raise OperandError(f"expected a boolean tensor, found {x}")


@operator("Greater", since=7)
def greater(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return a > b


@operator("GreaterOrEqual")
def greater_or_equal(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return a >= b


@operator("Max", "Min")
def extreme(node: Node, *inputs: Tensor) -> Tensor:
    return functools.reduce(p.maximum if node.op_type == "Max" else p.minimum, inputs)


@operator("Sum", "Mean")
def sum_or_mean(node: Node, *inputs: Tensor) -> Tensor:
    dtype = expect_one_type(*inputs)
    total = functools.reduce(Tensor.__add__, map(widen, inputs))
    return p.cast(total / len(inputs) if node.op_type == "Mean" else total, dtype)


@operator("Mod")
def mod(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return p.apply("fmod" if node.attributes["fmod"] else "remainder", a, b)


@operator("Reciprocal")
def reciprocal(node: Node, x: Tensor) -> Tensor:
    expect_floats(x)
    return 1 / x


@operator("Erf")
def erf(node: Node, x: Tensor) -> Tensor:
    return p.cast(p.apply("erf", p.cast(x, FLOAT64) if x.dtype in INTEGERS else x), x.dtype)


@operator("Sign")
def sign(node: Node, x: Tensor) -> Tensor:
    # Zero and NaN are their own signs.
    return p.where(x > 0, 1, x if x.dtype.kind == "u" else p.where(x < 0, -1, x))


@operator("Pow", since=7)
def power(node: Node, base: Tensor, exponent: Tensor) -> Tensor:
    if base.dtype not in NUMBERS or exponent.dtype not in NUMBERS:
        raise OperandError(f"expected numbers, found {base} and {exponent}")
    if base.dtype in INTEGERS and exponent.dtype in FLOATS:
        # float64 would round a result beyond 2**53, so whole exponents stay with the integers.
        wide = p.cast(exponent, FLOAT64)
        is_whole = p.equal(p.apply("floor", wide), wide) & (wide >= 0) & (wide <= 64)
        exact = p.apply("power", base, p.cast(p.where(is_whole, wide, 0), base.dtype))
        return p.where(is_whole, exact, p.cast(p.apply("power", p.cast(base, FLOAT64), wide), base.dtype))
    x = p.cast(base, _power_type(base.dtype, exponent.dtype))
    value = p.known(exponent) if exponent.size == 1 and exponent.rank <= base.rank else None
    result = None if value is None else _simple_power(x, float(value.flat[0]))
    return p.cast(_general_power(x, exponent) if result is None else result, base.dtype)


def _power_type(base: DType, exponent: DType) -> DType:
    if base in FLOATS:
        return FLOAT64 if exponent == FLOAT64 else widened(base)
    return base if exponent == base else INT64


def _general_power(x: Tensor, exponent: Tensor) -> Tensor:
    converted = p.cast(exponent, x.dtype)
    result = p.apply("power", x, converted)
    if x.dtype not in FLOATS or exponent.dtype in FLOATS:
        return result
    # A large integer is rounded to an even float, but whether it was odd decides the sign.
    is_rounded = p.apply("absolute", converted) >= 2.0 ** (np.finfo(x.dtype).nmant + 1)
    return p.where(is_rounded & (x < 0) & p.equal(exponent & 1, 1), -result, result)


def _simple_power(x: Tensor, exponent: float) -> Tensor | None:
    if exponent in (1, 2, 3):
        return functools.reduce(Tensor.__mul__, [x] * int(exponent))
    if x.dtype not in FLOATS:
        return None
    if exponent in (0.5, 1.5):
        # Unlike a square root, a power of -0 or of minus infinity is positive.
        root = p.where(p.equal(x, -math.inf), math.inf, p.apply("sqrt", x + 0))
        return root if exponent == 0.5 else root * p.apply("absolute", x)
    if exponent in (-0.5, -1, -1.5, -2, -3):
        base = _simple_power(x, 0.5) if exponent % 1 else x
        assert base is not None
        return _simple_power(1 / base, -exponent * (2 if exponent % 1 else 1))
    return None


@operator("BitShift")
def bit_shift(node: Node, x: Tensor, count: Tensor) -> Tensor:
    if expect_one_type(x, count) not in INTEGERS:
        raise OperandError(f"expected a tensor of integers, found {x}")
    last = 8 * x.dtype.itemsize - 1
    inside = (count >= 0) & (count <= last)
    count = p.where(inside, count, last)
    if choice(node, "direction", ("LEFT", "RIGHT")) == "LEFT":
        return p.where(inside, p.apply("left_shift", x, count), 0)
    # A signed shift by `last` leaves the sign's extension, which is what a count outside the range gives.
    shifted = p.apply("right_shift", x, count)
    return shifted if x.dtype.kind == "i" else p.where(inside, shifted, 0)


@operator("IsNaN")
def is_nan(node: Node, x: Tensor) -> Tensor:
    return p.is_nan(x)


@operator("IsInf")
def is_inf(node: Node, x: Tensor) -> Tensor:
    expect_floats(x)
    negative, positive = node.attributes["detect_negative"], node.attributes["detect_positive"]
    if negative and positive:
        return p.equal(p.apply("absolute", x), math.inf)
    return p.equal(x, math.inf if positive else -math.inf) if negative or positive else p.full(x.shape, False, BOOL)


@operator("Where")
def where(node: Node, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return p.where(condition, x, y)


@operator("Clip", since=6)
@on_floats
def clip_by_attributes(node: Node, x: Tensor) -> Tensor:
    return p.minimum(p.maximum(x, node.attributes["min"]), node.attributes["max"])


@operator("Clip", since=11)
def clip(node: Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    # An omitted bound is the type's last finite value, so it still clips an infinity.
    limits = ml_dtypes.finfo(x.dtype) if x.dtype in FLOATS else None
    for op, bound, name in (("maximum", low, "min"), ("minimum", high, "max")):
        if bound is not None:
            x = p.apply(op, x, single(bound, name))
        elif limits is not None:
            x = p.apply(op, x, float(getattr(limits, name)))
    return x
