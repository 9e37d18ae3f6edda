"""com.microsoft's operators from 8-bit tensors to 8-bit tensors, which onnxruntime's static quantiser emits."""

from __future__ import annotations

import itertools

from cudaep import _primitives as p
from cudaep._dtypes import FLOAT32, INT64, INTEGERS, DType
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._ops.activations import FUNCTIONS, sigmoid
from cudaep._ops.operands import expect_one_type, expect_rank, single, transposed
from cudaep._ops.pooling import average_pool, window_maxima
from cudaep._ops.quantization import matmul_integer, qlinear_conv, saturated, sum_type
from cudaep._ops.registry import MICROSOFT, operator
from cudaep._ops.sliding import WINDOW_ATTRIBUTES, channels_first, channels_last, from_layout, to_layout
from cudaep._primitives import Tensor, dims


def _scale(scale: Tensor | None) -> Tensor:
    if scale is None:
        raise OperandError("expected a scale, but it is omitted")
    return p.cast(single(scale, "a scale"), FLOAT32)


def _zero(zero: Tensor | None, dtype: DType) -> Tensor:
    """The zero point of a tensor of `dtype`, as a float."""
    if dtype not in INTEGERS or dtype.itemsize != 1:
        raise OperandError(f"expected a tensor of int8 or uint8, found one of {dtype}")
    if zero is not None and zero.dtype != dtype:
        raise OperandError(f"expected a zero point of {dtype}, found {zero}")
    return p.scalar(0, FLOAT32) if zero is None else p.cast(single(zero, "a zero point"), FLOAT32)


def _real(x: Tensor, scale: Tensor | None, zero: Tensor | None) -> Tensor:
    return (p.cast(x, FLOAT32) - _zero(zero, x.dtype)) * _scale(scale)


def _coded(steps: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """So many steps of the scale from the zero point, rounded and saturated."""
    return p.cast(saturated(steps, _zero(zero, dtype), dtype), dtype)


def _coded_with_zero(steps: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """The same where onnxruntime rounds after adding the zero point, which breaks ties the other way if that is odd."""
    return _coded(steps + _zero(zero, dtype), None, dtype)


@operator("QLinearAdd", "QLinearMul", domain=MICROSOFT, attributes={})
def qlinear_binary(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None = None,
    b: Tensor | None = None,
    b_scale: Tensor | None = None,
    b_zero: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
) -> Tensor:
    if b is None:
        raise OperandError("expected the input B, but it is omitted")
    dtype, unit = expect_one_type(a, b), _scale(y_scale)
    if node.op_type == "QLinearMul":
        product = _real(a, _scale(a_scale) / unit, a_zero) * _real(b, b_scale, b_zero)
        return _coded_with_zero(product, y_zero, dtype)
    # These are the steps of onnxruntime's kernel for AVX2, so ties break alike. It adds a repeated operand first.
    terms = [
        (x, _scale(scale) / unit, _zero(zero, dtype)) for x, scale, zero in ((a, a_scale, a_zero), (b, b_scale, b_zero))
    ]
    (a, a_ratio, a_offset), (b, b_ratio, b_offset) = terms[:: -1 if _is_repeated(a, b) else 1]
    fixed = _zero(y_zero, dtype) - p.fma(a_ratio, a_offset, b_ratio * b_offset)
    return _coded(p.fma(p.cast(a, FLOAT32), a_ratio, p.fma(p.cast(b, FLOAT32), b_ratio, fixed)), None, dtype)


def _is_repeated(a: Tensor, b: Tensor) -> bool:
    """Whether it is `a` that is broadcast along the last axis of the result that is longer than 1."""
    pairs = itertools.zip_longest(reversed(a.shape), reversed(b.shape), fillvalue=1)
    return next((ours == 1 for ours, theirs in pairs if (ours, theirs) != (1, 1)), False)


@operator("QLinearSigmoid", domain=MICROSOFT, attributes={})
@operator("QLinearLeakyRelu", domain=MICROSOFT, attributes={"alpha": 0.01})
def qlinear_activation(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
) -> Tensor:
    real = _real(x, x_scale, x_zero)
    y = sigmoid(real) if node.op_type == "QLinearSigmoid" else FUNCTIONS["LeakyRelu"](real, node.attributes["alpha"])
    return _coded(y / _scale(y_scale), y_zero, x.dtype)


@operator("QLinearSoftmax", domain=MICROSOFT, attributes={"axis": -1, "opset": int})
def qlinear_softmax(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
) -> Tensor:
    axis = p.normalize_axis(node.attributes["axis"], x.rank)
    axes = [axis] if node.attributes["opset"] >= 13 else range(axis, x.rank)
    codes = p.cast(x, FLOAT32)
    weights = p.apply("exp", (codes - p.reduce("maximum", codes, axes, keepdims=True)) * _scale(x_scale))
    # onnxruntime gives a probability of 1 a whole number of steps.
    steps = weights * p.apply("floor", 1 / _scale(y_scale)) / p.reduce("add", weights, axes, keepdims=True)
    return _coded(steps, y_zero, x.dtype)


@operator("QLinearConcat", domain=MICROSOFT, attributes={"axis": int})
def qlinear_concat(node: Node, y_scale: Tensor, y_zero: Tensor, *triples: Tensor | None) -> Tensor:
    given = [x for x in triples if x is not None]
    if not given or len(given) < len(triples) or len(given) % 3:
        raise OperandError(f"expected a tensor, a scale and a zero point for each part, found {len(given)} inputs")
    parts = [_real(*given[k : k + 3]) for k in range(0, len(given), 3)]
    return p.concat([_coded(x / _scale(y_scale), y_zero, y_zero.dtype) for x in parts], node.attributes["axis"])


@operator("QLinearWhere", domain=MICROSOFT, attributes={})
def qlinear_where(
    node: Node,
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    chosen = p.where(condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return _coded(chosen / _scale(y_scale), y_zero, expect_one_type(a, b))


@operator(
    "QLinearAveragePool",
    domain=MICROSOFT,
    attributes={**WINDOW_ATTRIBUTES, "ceil_mode": 0, "count_include_pad": 0, "channels_last": 0},
)
def qlinear_average_pool(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
) -> Tensor:
    y = average_pool(node, _real(from_layout(node, x), x_scale, x_zero))
    return to_layout(node, _coded_with_zero(y / _scale(y_scale), y_zero, x.dtype))


@operator("QLinearGlobalAveragePool", domain=MICROSOFT, attributes={"channels_last": 0})
def qlinear_global_average_pool(
    node: Node, x: Tensor, x_scale: Tensor, x_zero: Tensor, y_scale: Tensor, y_zero: Tensor
) -> Tensor:
    expect_rank(x, 3, "X", or_more=True)
    image = from_layout(node, x)
    count = dims.product(image.shape[2:])
    total = p.reduce("add", p.cast(image, INT64), range(2, x.rank), keepdims=True)
    centred = p.cast(total - p.cast(_zero(x_zero, x.dtype), INT64) * count, FLOAT32)
    return to_layout(node, _coded(centred * (_scale(x_scale) / (_scale(y_scale) * count)), y_zero, x.dtype))


@operator("NhwcMaxPool", domain=MICROSOFT, attributes={**WINDOW_ATTRIBUTES, "ceil_mode": 0})
def nhwc_max_pool(node: Node, x: Tensor) -> Tensor:
    return channels_last(window_maxima(node, channels_first(x)))


@operator("QLinearConv", domain=MICROSOFT, attributes={**WINDOW_ATTRIBUTES, "group": 1, "channels_last": 0})
def qlinear_conv_in_layout(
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
    image = from_layout(node, x)
    return to_layout(node, qlinear_conv(node, image, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias))


@operator("QGemm", domain=MICROSOFT, attributes={"alpha": 1.0, "transA": 0, "transB": 0})
def quantized_gemm(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
) -> Tensor:
    """Gemm with an int32 `c` on the scale of the product. Without `y_scale` the result is float32."""
    expect_rank(a, 2, "A")
    expect_rank(b, 2, "B")
    a, b = transposed(a, node.attributes["transA"]), transposed(b, node.attributes["transB"])
    total = matmul_integer(node, a, b, single(a_zero, "a_zero_point"), b_zero)
    if c is not None:
        total = p.cast(total, sum_type(total, b.shape[:1], c))
        total = total + p.broadcast_to(p.cast(c, total.dtype), total.shape)
    factor: Tensor = (
        _scale(a_scale) * node.attributes["alpha"] * p.broadcast_to(p.cast(b_scale, FLOAT32), total.shape[1:])
    )
    if y_scale is None:
        return p.cast(total, FLOAT32) * factor
    if y_zero is None:
        raise OperandError("expected y_zero_point with y_scale")
    return _coded(p.cast(total, FLOAT32) * (factor / _scale(y_scale)), y_zero, y_zero.dtype)
