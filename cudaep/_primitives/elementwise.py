"""Elementwise primitives, under NumPy's names."""

from __future__ import annotations

import numpy as np

from cudaep._dtypes import BOOL, FLOAT32, FLOATS, INT32, INT64, INTEGERS, NUMBERS, SUPPORTED, UINT64, DType, widened
from cudaep._errors import OperandError
from cudaep._primitives import dims
from cudaep._primitives.backend import Operand, Tensor, current
from cudaep._primitives.creation import check_supported, known, scalar
from cudaep._primitives.guards import check_range
from cudaep._primitives.movement import broadcast_shapes

CONVERSIONS = frozenset({"cast", "add", "subtract", "multiply"})
"""The steps by which a narrow weight is widened and dequantised, which a product can take as it loads."""

TRANSCENDENTAL = frozenset(
    {"exp", "expm1", "log", "log1p", "erf"}
    | {arc + name + h for arc in ("", "arc") for name in ("sin", "cos", "tan") for h in ("", "h")}
)
COMPARISONS = frozenset({"equal", "less", "less_equal"})

ACCEPTS: dict[str, frozenset[DType]] = {
    **dict.fromkeys([*TRANSCENDENTAL, "sqrt", "floor", "ceil", "rint"], FLOATS),
    **dict.fromkeys(["negative", "absolute", "add", "subtract", "multiply"], NUMBERS),
    # On integers `divide` truncates, and a negative power is truncated too. `remainder` has the divisor's sign.
    **dict.fromkeys(["divide", "remainder", "fmod", "power"], NUMBERS),
    # `minimum` and `maximum` pass NaN on.
    **dict.fromkeys([*COMPARISONS, "minimum", "maximum", "where"], SUPPORTED),
    **dict.fromkeys(["invert", "bitwise_and", "bitwise_or", "bitwise_xor"], INTEGERS | {BOOL}),
    # The count must lie in [0, bits).
    **dict.fromkeys(["left_shift", "right_shift"], INTEGERS),
}
DIVISIONS = frozenset({"divide", "remainder", "fmod"})


def apply(op: str, *operands: Operand) -> Tensor:
    """The elementwise primitive `op`, one of `ACCEPTS`, with broadcasting.

    The operands share one type, and at least one is a tensor.
    """
    tensors = _promote(op, operands)
    dtype = tensors[0].dtype
    shape = broadcast_shapes(*(x.shape for x in tensors))
    if op in DIVISIONS and dtype in INTEGERS and 0 not in shape:
        divisor = known(tensors[1])
        if divisor is None or not divisor.all():
            is_empty = dims.is_empty(shape)
            check_range(cast(equal(tensors[1], 0), INT64), 0, dims.select(is_empty, 1, 0), "integer division by zero")
    return current().apply(op, tensors, BOOL if op in COMPARISONS else dtype, shape)


Tensor.elementwise = staticmethod(apply)


def _promote(op: str, operands: tuple[Operand, ...]) -> list[Tensor]:
    types = [x.dtype for x in operands if isinstance(x, Tensor)]
    dtype = types[0]
    if types[-1] != dtype:
        raise OperandError(f"expected operands of one type, found {' and '.join(map(repr, operands))}")
    if dtype not in ACCEPTS[op]:
        raise OperandError(f"{op} is not defined on {dtype}")
    return [x if isinstance(x, Tensor) else scalar(x, dtype) for x in operands]


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    if condition.dtype != BOOL:
        raise OperandError(f"expected a boolean condition, found {condition}")
    tensors = [condition, *_promote("where", (a, b))]
    return current().apply("where", tensors, tensors[1].dtype, broadcast_shapes(*(x.shape for x in tensors)))


def fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """`a * b + c` in float32, with no rounding of the product, except on a processor that lacks the instruction."""
    if any(x.dtype != FLOAT32 for x in (a, b, c)):
        raise OperandError(f"expected operands of float32, found {a}, {b} and {c}")
    return current().apply("fma", [a, b, c], FLOAT32, broadcast_shapes(a.shape, b.shape, c.shape))


def cast(x: Tensor, dtype: DType) -> Tensor:
    """The tensor in another type, as C converts. Where C leaves the value open, see `_truncate`."""
    if x.dtype == dtype:
        return x
    check_supported(dtype)
    return _truncate(x, dtype) if x.dtype in FLOATS and dtype in INTEGERS else current().cast(x, dtype)


def _truncate(x: Tensor, dtype: DType) -> Tensor:
    """A float as an integer: the low bits of an int32, or of an int64 for a type whose range needs that.

    NaN, and what does not fit those, gives their lowest value. No backend sees it, since each has its own answer.
    """
    x = cast(x, widened(x.dtype))
    if dtype == UINT64:
        is_high = x >= 2.0**63
        low_bits = cast(_truncate(where(is_high, x - 2.0**63, x), INT64), dtype)
        return where(is_high, low_bits ^ 2**63, low_bits)
    signed = INT32 if np.can_cast(dtype, INT32) else INT64
    limit = 2.0 ** (8 * signed.itemsize - 1)
    return cast(current().cast(where(apply("absolute", x) < limit, x, -limit), signed), dtype)


def bit_cast(x: Tensor, dtype: DType) -> Tensor:
    """The same bits as another type of the same width. Any byte but 0 is True."""
    if dtype.itemsize != x.dtype.itemsize:
        raise OperandError(f"expected a type as wide as that of {x}, found {dtype}")
    return current().bit_cast(x, dtype) if x.dtype != dtype and FLOATS & {x.dtype, dtype} else cast(x, dtype)


def equal(a: Operand, b: Operand) -> Tensor:
    return apply("equal", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return apply("minimum", a, b)


def maximum(a: Operand, b: Operand) -> Tensor:
    return apply("maximum", a, b)


def is_nan(x: Tensor) -> Tensor:
    return ~equal(x, x)
