"""Linear quantisation, and the products of quantised tensors."""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from cudaep import _primitives as p
from cudaep._dtypes import (
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT8,
    INT32,
    INTEGERS,
    NARROW,
    NARROW_INTEGERS,
    UINT8,
    DType,
    widened,
)
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._ops.casts import computable, convert
from cudaep._ops.convolution import biased, convolve, kernel_window
from cudaep._ops.operands import along, expect_floats, expect_rank, flattened, replaced, single, type_attribute, widen
from cudaep._ops.registry import operator
from cudaep._primitives import Dim, HostValue, Tensor, dims

Stored = Tensor | HostValue

_INT16 = np.dtype(np.int16)


def _spread(node: Node, parameter: Tensor, x: Tensor, what: str) -> Tensor:
    """A scale or a zero point, for the whole tensor, an axis or blocks, so that it broadcasts against `x`."""
    block = node.attributes.get("block_size", 0)
    p.require(block >= 0, "expected no negative block_size, found {}", block)
    if not parameter.rank or "axis" not in node.attributes or (parameter.size == 1 and not block) or not x.rank:
        return single(parameter, what)
    axis = p.normalize_axis(node.attributes["axis"] if x.rank > 1 else 0, x.rank)
    length = x.shape[axis]
    if not block:
        expect_rank(parameter, 1, what)
        return along(p.broadcast_to(parameter, [length]), axis, x.rank)
    parameter = p.conform(parameter, replaced(x.shape, axis, dims.ceil_divide(length, block)), what)
    return p.gather(parameter, [p.iota(length) / block], axis)


def _saturated(x: Tensor, dtype: DType) -> Tensor:
    """The values clamped to the range of `dtype`. NaN, whose cast C leaves open, becomes the lowest value."""
    limits = ml_dtypes.iinfo(dtype)
    return p.minimum(p.where(x > int(limits.min), x, int(limits.min)), int(limits.max))


@operator("QuantizeLinear", host_types=NARROW)
def quantize(node: Node, x: Stored, y_scale: Stored, y_zero_point: Stored | None = None) -> Stored:
    dtype = type_attribute(node, "output_dtype", UINT8 if y_zero_point is None else y_zero_point.dtype, NARROW)
    if dtype not in NARROW and (dtype not in INTEGERS or dtype.itemsize > 2):
        raise OperandError(f"expected to quantise to a type of at most 16 bits that is no half, found {dtype}")
    x, scale = computable(x), computable(y_scale)
    usual = scale.dtype if scale.dtype in FLOATS else FLOAT64
    # Opset 23 ties the division to the scale's type. Before it, onnxruntime divides half precision in float32.
    precision = type_attribute(node, "precision", usual if node.opset >= 23 else widened(usual))
    y = widen(p.cast(x, precision) / _spread(node, p.cast(scale, precision), x, "y_scale"))
    expect_floats(y)
    is_integer = dtype in INTEGERS or dtype in NARROW_INTEGERS
    if is_integer:
        y = p.apply("rint", y)
    if y_zero_point is not None:
        y = y + _spread(node, p.cast(computable(y_zero_point), y.dtype), x, "y_zero_point")
    return convert(node, _saturated(y, dtype) if is_integer else y, dtype)


@operator("DequantizeLinear", host_types=NARROW)
def dequantize(node: Node, x: Stored, x_scale: Stored, x_zero_point: Stored | None = None) -> Tensor:
    scale = computable(x_scale)
    expect_floats(scale)
    dtype = type_attribute(node, "output_dtype", scale.dtype)
    y = p.cast(computable(x), working := widened(dtype))
    expect_floats(y)
    if x_zero_point is not None:
        y = y - _spread(node, p.cast(computable(x_zero_point), working), y, "x_zero_point")
    return p.cast(y * _spread(node, p.cast(scale, working), y, "x_scale"), dtype)


def _expect_bytes(*tensors: Tensor) -> None:
    for x in tensors:
        if x.dtype not in (INT8, UINT8):
            raise OperandError(f"expected a tensor of int8 or uint8, found {x}")


def _zero(zero_point: Tensor | None, x: Tensor, axis: int, shape: Sequence[Dim]) -> Tensor | None:
    """A zero point in int32 that broadcasts to `shape`, or None if it is known to be 0."""
    if zero_point is None:
        return None
    p.broadcast_to(spread := _per_line(p.cast(zero_point, INT32), x, axis), shape)
    return None if (known := p.known(zero_point)) is not None and not known.any() else spread


def _unlike(x: Tensor, zero: Tensor | None, weights: Tensor) -> tuple[Tensor, Tensor | None]:
    """An 8-bit tensor and its zero point, moved by 128 if need be so that just one of two factors is signed."""
    if x.dtype != weights.dtype:
        return x, zero
    shift = p.scalar(128 if x.dtype == INT8 else -128, INT32)
    flipped = p.bit_cast(p.bit_cast(x, UINT8) ^ 128, UINT8 if x.dtype == INT8 else INT8)
    return flipped, shift if zero is None else zero + shift


def _is_exact(terms: Sequence[Dim]) -> bool:
    """Whether int32 holds any sum of so many products of 8-bit values less their zero points."""
    return dims.bounds(dims.product(terms))[1] * 255**2 < 2**31


def _centred(x: Tensor, zero_point: Tensor, axis: int) -> Tensor:
    return p.cast(x, _INT16) - p.broadcast_to(_per_line(p.cast(zero_point, _INT16), x, axis), x.shape)


def _per_line(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """A parameter that broadcasts against `x`. A vector has an element for each position on `axis`."""
    if parameter.size == 1:
        return single(parameter, "a scale or a zero point")
    return along(parameter, axis % max(x.rank, 1), x.rank) if parameter.rank == 1 else parameter


def _requantized(total: Tensor, a_scale: Tensor, b_scale: Tensor, y_scale: Tensor, y_zero_point: Tensor) -> Tensor:
    if y_zero_point.dtype not in INTEGERS:
        raise OperandError(f"expected an integer y_zero_point, found {y_zero_point}")
    factor = p.cast(a_scale, FLOAT32) * p.cast(b_scale, FLOAT32) / single(p.cast(y_scale, FLOAT32), "y_scale")
    y = p.apply("rint", p.cast(total, FLOAT64) * p.broadcast_to(p.cast(factor, FLOAT64), total.shape))
    y = y + single(p.cast(y_zero_point, FLOAT64), "y_zero_point")
    return p.cast(_saturated(y, y_zero_point.dtype), y_zero_point.dtype)


@operator("MatMulInteger")
def matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    """MatMulInteger. The bytes are multiplied as they are, and the zero points come in through the factors' sums."""
    _expect_bytes(a, b)
    if 1 in (a.rank, b.rank) and a.rank and b.rank:
        matrices = p.unsqueeze(a, [0] * (a.rank == 1)), p.unsqueeze(b, [1] * (b.rank == 1))
        return p.squeeze(matmul_integer(node, *matrices, a_zero, b_zero), [-2] * (a.rank == 1) + [-1] * (b.rank == 1))
    a, a_zero = _unlike(a, _zero(a_zero, a, -2, [*a.shape[:-1], 1]), b)
    total = p.matmul(a, b, INT32)
    if a_zero is not None:
        total = total - a_zero * p.matmul(p.full([1, b.shape[-2]], 1, a.dtype), b, INT32)
    if (b_zero := _zero(b_zero, b, -1, replaced(b.shape, b.rank - 2, 1))) is not None:
        sums = p.reduce("add", p.cast(a, INT32), [-1], keepdims=True)
        total = total - b_zero * (sums if a_zero is None else sums - a_zero * a.shape[-1])
    return total


@operator("QLinearMatMul")
def qlinear_matmul(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    _expect_bytes(a, b)
    if _is_exact(a.shape[-1:]) or _is_exact(b.shape[-2:][:1]):
        total = matmul_integer(node, a, b, a_zero, b_zero)
    else:
        total = p.matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1), FLOAT64)
    return _requantized(total, _per_line(a_scale, a, -2), _per_line(b_scale, b, -1), y_scale, y_zero)


@operator("ConvInteger")
def conv_integer(
    node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    """ConvInteger, as MatMulInteger is done. The padding is the zero point."""
    _expect_bytes(x, w)
    kernel_window(node, x, w)
    x, x_zero = _unlike(x, _zero(None if x_zero is None else single(x_zero, "x_zero_point"), x, 1, []), w)
    fill = 0 if x_zero is None else p.cast(x_zero, x.dtype)
    total, depth = convolve(node, x, w, INT32, fill), dims.product(w.shape[1:])
    if x_zero is not None:
        sums = p.matmul(p.reshape(w, [w.shape[0], depth]), p.full([depth], 1, x.dtype), INT32)
        total = total - x_zero * along(sums, 1, x.rank)
    if (w_zero := _zero(w_zero, w, 0, [w.shape[0], *[1] * (w.rank - 1)])) is None:
        return total
    groups = node.attributes["group"]
    sums = convolve(node, x, p.full([groups, *w.shape[1:]], 1, w.dtype), INT32, fill)
    sums = p.unsqueeze(sums if x_zero is None else sums - x_zero * depth, [2])
    each = w.shape[0] // groups
    zeros = p.reshape(p.broadcast_to(flattened(w_zero), w.shape[:1]), [groups, each, *[1] * (x.rank - 2)])
    return total - p.reshape(zeros * sums, total.shape)


@operator("QLinearConv")
def qlinear_conv(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    _expect_bytes(x, w)
    if _is_exact(w.shape[1:]):
        total = conv_integer(node, x, w, x_zero, w_zero)
    else:
        total = convolve(node, _centred(x, x_zero, 1), _centred(w, w_zero, 0), FLOAT64)
    total = biased(p.cast(total, FLOAT64), None if bias is None else p.cast(bias, FLOAT64))
    return _requantized(total, single(x_scale, "x_scale"), _per_line(w_scale, total, 1), y_scale, y_zero)
