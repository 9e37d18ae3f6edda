"""Expressions of quantised values: floats that have been rounded and clamped to the range of an integer type.

Such a float needs no guard before its cast, and is itself what a cast back would give. Leaving the bytes out of a chain
of QuantizeLinear and DequantizeLinear also keeps all of a loop's vectors at one width.
"""

from __future__ import annotations

import numpy as np

from cudaep._compiler.lower.expressions import Expr
from cudaep._dtypes import FLOAT32, INTEGERS


def simplified(node: Expr) -> Expr:
    """An expression, or its operand where that is clamped and so has the same value."""
    if node.dtype != FLOAT32:
        return node
    if node.op == "where" and node.args[0].op == "less" and node.args[0].args[0].op == "absolute":
        (magnitude, limit), x = node.args[0].args, node.args[1]
        if magnitude.args[0] is x and (clamp := _clamp(x)) and max(map(abs, clamp[1:])) < _number(limit):
            return x
    if node.op == "cast":
        x, types = node.args[0], []
        while x.op == "cast" and x.dtype in INTEGERS:
            types.append(np.iinfo(x.dtype))
            x = x.args[0]
        if types and x.dtype == FLOAT32 and (clamp := _clamp(x)):
            inner, low, high = clamp
            fits = all(limits.min <= low and high <= limits.max for limits in types)
            if fits and low.is_integer() and high.is_integer() and _is_whole(inner):
                return x
    return node


def _number(node: Expr) -> float:
    """A literal's value, and NaN for anything else or for -0, which no integer gives back."""
    value = float(node.number) if node.op == "literal" else np.nan
    return np.nan if value == 0 and np.signbit(value) else value


def _clamp(node: Expr) -> tuple[Expr, float, float] | None:
    """`x`, `low` and `high`, for `y if y < high else high` of `y = x if low < x else low`. That is never NaN."""
    if node.op != "where" or node.args[0].op != "less" or node.args[0].args != node.args[1:]:
        return None
    raised, high = node.args[1:]
    if raised.op != "where" or raised.args[0].op != "less" or raised.args[0].args[::-1] != raised.args[1:]:
        return None
    bounds = _number(raised.args[2]), _number(high)
    return (raised.args[1], *bounds) if bounds[0] <= bounds[1] else None


def _is_whole(node: Expr) -> bool:
    """Whether it is a rounded value plus an integer. The sum is never -0, as the rounded value alone may be."""
    if node.op != "add" or node.args[0].op != "rint":
        return False
    offset = node.args[1]
    return _number(offset).is_integer() or (offset.op == "cast" and offset.args[0].dtype in INTEGERS)
