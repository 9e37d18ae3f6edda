"""Linear quantisation, and the products of quantised tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from cudaep import _primitives as p
from cudaep._dtypes import (
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT8,
    INT32,
    INT64,
    INTEGERS,
    MAX_RANK,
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
from cudaep._ops.registry import MICROSOFT, operator
from cudaep._primitives import Dim, HostValue, Shape, Tensor, dims

Stored = Tensor | HostValue

_LONGEST_EXACT_SUM = (2**31 - 1) // 255**2
"""int32 holds any sum of so many products of 8-bit values less their zero points."""

_INT16 = np.dtype(np.int16)


class Gathered(NamedTuple):
    """The part of a tensor of `shape` at checked `indices` along `axis`."""

    shape: Shape
    axis: int
    indices: Tensor


def _spread(node: Node, parameter: Tensor, shape: Shape, what: str, part: Gathered | None = None) -> Tensor:
    """A scale or a zero point, for the whole tensor, an axis or blocks, made to broadcast against that or a part."""
    block, rank = node.attributes.get("block_size", 0), len(shape)
    p.require(block >= 0, "expected no negative block_size, found {}", block)
    if not parameter.rank or "axis" not in node.attributes or (parameter.size == 1 and not block) or not rank:
        return single(parameter, what)
    axis = p.normalize_axis(node.attributes["axis"] if rank > 1 else 0, rank)
    length = shape[axis]
    if not block:
        expect_rank(parameter, 1, what)
        parameter = p.broadcast_to(parameter, [length])
        if part is None:
            return along(parameter, axis, rank)
        more = part.indices.rank - 1
        parameter = p.gather(parameter, [part.indices]) if axis == part.axis else parameter
        return along(parameter, axis + more * (axis > part.axis), rank + more)
    parameter = p.conform(parameter, replaced(shape, axis, dims.ceil_divide(length, block)), what)
    if part is not None and axis == part.axis:
        return p.gather(parameter, [p.from_front(part.indices, length) / block], axis)
    if part is not None:
        parameter = p.gather(parameter, [part.indices], part.axis)
        axis += (part.indices.rank - 1) * (axis > part.axis)
    return p.gather(parameter, [p.iota(length) / block], axis)


def _in_whole_blocks(node: Node, x: Tensor, parameters: Sequence[Tensor]) -> int | None:
    """The blocked axis, if it can be split in two, against which the parameters broadcast as they are."""
    block, axis = node.attributes.get("block_size", 0), node.attributes.get("axis", x.rank)
    if block <= 0 or not -x.rank <= axis < x.rank or x.rank == MAX_RANK or not dims.is_static(x.shape):
        return None
    blocks, rest = divmod(int(x.shape[axis := axis % x.rank]), block)
    return None if rest or any(list(y.shape) != replaced(x.shape, axis, blocks) for y in parameters) else int(axis)


def saturated(steps: Tensor, zero: Tensor | int, dtype: DType) -> Tensor:
    """Floats rounded, moved by a zero point, and clamped to the range of `dtype`. NaN becomes the lowest value."""
    limits = ml_dtypes.iinfo(dtype)
    # `lower/saturation.py` knows this form.
    y = p.apply("rint", steps) + zero
    y = p.where(y > int(limits.min), y, int(limits.min))
    return p.where(y < int(limits.max), y, int(limits.max))


@operator("QuantizeLinear", host_types=NARROW)
@operator("QuantizeLinear", domain=MICROSOFT, host_types=NARROW, attributes={"axis": 1})
def quantize(node: Node, x: Stored, y_scale: Stored, y_zero_point: Stored | None = None) -> Stored:
    dtype = type_attribute(node, "output_dtype", UINT8 if y_zero_point is None else y_zero_point.dtype, NARROW)
    if dtype not in NARROW and (dtype not in INTEGERS or dtype.itemsize > 2):
        raise OperandError(f"expected to quantise to a type of at most 16 bits that is no half, found {dtype}")
    x, scale = computable(x), computable(y_scale)
    usual = scale.dtype if scale.dtype in FLOATS else FLOAT64
    # Opset 23 ties the division to the scale's type. Before it, onnxruntime divides half precision in float32.
    precision = type_attribute(node, "precision", usual if node.opset >= 23 else widened(usual))
    y = widen(p.cast(x, precision) / _spread(node, p.cast(scale, precision), x.shape, "y_scale"))
    expect_floats(y)
    zero = None
    if y_zero_point is not None:
        zero = _spread(node, p.cast(computable(y_zero_point), y.dtype), x.shape, "y_zero_point")
    if dtype in INTEGERS or dtype in NARROW_INTEGERS:
        return convert(node, saturated(y, 0 if zero is None else zero, dtype), dtype)
    return convert(node, y if zero is None else y + zero, dtype)


@operator("DequantizeLinear", host_types=NARROW)
@operator("DequantizeLinear", domain=MICROSOFT, host_types=NARROW, attributes={"axis": 1})
def dequantize_linear(node: Node, x: Stored, x_scale: Stored, x_zero_point: Stored | None = None) -> Tensor:
    return dequantize(node, x, x_scale, x_zero_point)


def dequantize(node: Node, x: Stored, scale: Stored, zero: Stored | None, part: Gathered | None = None) -> Tensor:
    """DequantizeLinear. With `part`, `x` is only that part of the tensor that the parameters are for."""
    x, scale = computable(x), computable(scale)
    expect_floats(scale)
    dtype = type_attribute(node, "output_dtype", scale.dtype)
    working, shape = widened(dtype), x.shape
    parameters = [p.cast(computable(y), working) for y in (scale, zero) if y is not None]
    if part is None and (axis := _in_whole_blocks(node, x, parameters)) is not None:
        x = p.reshape(x, replaced(shape, axis, parameters[0].shape[axis], node.attributes["block_size"]))
        scale, *zeros = (p.unsqueeze(y, [axis + 1]) for y in parameters)
    else:
        named = zip(parameters, ("x_scale", "x_zero_point"), strict=False)
        scale, *zeros = (_spread(node, y, shape if part is None else part.shape, what, part) for y, what in named)
    expect_floats(y := p.cast(x, working))
    y = y - zeros[0] if zeros and not _is_zero(zeros[0]) else y
    return p.reshape(p.cast(y * scale, dtype), shape)


def _is_zero(x: Tensor) -> bool:
    return (known := p.known(x)) is not None and not known.any()


def _expect_bytes(*tensors: Tensor) -> None:
    for x in tensors:
        if x.dtype not in (INT8, UINT8):
            raise OperandError(f"expected a tensor of int8 or uint8, found {x}")


def _zero(zero_point: Tensor | None, x: Tensor, axis: int, shape: Sequence[Dim]) -> Tensor | None:
    """A zero point in int32 that broadcasts to `shape`, or None if it is known to be 0."""
    if zero_point is None:
        return None
    p.broadcast_to(spread := _per_line(p.cast(zero_point, INT32), x, axis), shape)
    return None if _is_zero(zero_point) else spread


def _unlike(x: Tensor, zero: Tensor | None, weights: Tensor) -> tuple[Tensor, Tensor | None]:
    """An 8-bit tensor and its zero point, moved by 128 if need be so that just one of two factors is signed."""
    if x.dtype != weights.dtype:
        return x, zero
    shift = p.scalar(128 if x.dtype == INT8 else -128, INT32)
    flipped = p.bit_cast(p.bit_cast(x, UINT8) ^ 128, UINT8 if x.dtype == INT8 else INT8)
    return flipped, shift if zero is None else zero + shift


def is_exact(terms: Sequence[Dim]) -> bool:
    """Whether int32 holds any sum of so many products of 8-bit values less their zero points."""
    return p.assume(dims.product(terms) <= _LONGEST_EXACT_SUM)


def sum_type(total: Tensor, terms: Sequence[Dim], bias: Tensor) -> DType:
    """A type that holds a product of bytes plus its bias: the product's own, unless that could overflow."""
    known, largest = p.known(bias), dims.bounds(dims.product(terms))[1] * 255**2
    fits = (
        known is not None and bias.dtype == INT32 and largest + int(np.abs(known.astype(INT64)).max(initial=0)) < 2**31
    )
    return total.dtype if fits else FLOAT64


def _centred(x: Tensor, zero_point: Tensor | None, axis: int, dtype: DType = _INT16) -> Tensor:
    if zero_point is None:
        return p.cast(x, dtype)
    return p.cast(x, dtype) - p.broadcast_to(_per_line(p.cast(zero_point, dtype), x, axis), x.shape)


def _per_line(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """A parameter that broadcasts against `x`. A vector has an element for each position on `axis`."""
    if parameter.size == 1:
        return single(parameter, "a scale or a zero point")
    return along(parameter, axis % max(x.rank, 1), x.rank) if parameter.rank == 1 else parameter


def _requantized(total: Tensor, a_scale: Tensor, b_scale: Tensor, y_scale: Tensor, y_zero_point: Tensor) -> Tensor:
    if y_zero_point.dtype not in INTEGERS:
        raise OperandError(f"expected an integer y_zero_point, found {y_zero_point}")
    factor = p.cast(a_scale, FLOAT32) * p.cast(b_scale, FLOAT32) / single(p.cast(y_scale, FLOAT32), "y_scale")
    # Bytes are requantised in float32, as onnxruntime does it.
    working = FLOAT32 if y_zero_point.dtype.itemsize == 1 else FLOAT64
    steps = p.cast(total, working) * p.broadcast_to(p.cast(factor, working), total.shape)
    zero = single(p.cast(y_zero_point, working), "y_zero_point")
    return p.cast(saturated(steps, zero, y_zero_point.dtype), y_zero_point.dtype)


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
        sums = p.matmul(a, p.full([a.shape[-1], 1], 1, b.dtype), INT32)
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
    if is_exact(b.shape[-2:][:1]):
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
    if w.shape[1] == 1 and node.attributes["group"] > 1 and dims.bounds(dims.product(w.shape[2:]))[1] * 255**2 < 2**24:
        # A depthwise filter has no channels for a byte product to run along. Its short sums are exact in float32.
        x_zero = None if x_zero is None else single(x_zero, "x_zero_point")
        return p.cast(convolve(node, _centred(x, x_zero, 1, FLOAT32), _centred(w, w_zero, 0, FLOAT32)), INT32)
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
    if is_exact(w.shape[1:]):
        total = conv_integer(node, x, w, x_zero, w_zero)
    else:
        total = convolve(node, _centred(x, x_zero, 1), _centred(w, w_zero, 0), FLOAT64)
    if bias is not None:
        total = p.cast(total, sum_type(total, w.shape[1:], bias))
        total = biased(total, p.cast(bias, total.dtype))
    return _requantized(total, single(x_scale, "x_scale"), _per_line(w_scale, total, 1), y_scale, y_zero)
