"""DynamicQuantizeLinear, and com.microsoft's products of 8-bit weights that give floats."""

from __future__ import annotations

from cudaep import _primitives as p
from cudaep._dtypes import UINT8, widened
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._ops.operands import expect_floats, expect_rank, saturating_cast, widen, with_bias
from cudaep._ops.quantization import matmul_integer, saturated
from cudaep._ops.recurrent import run_lstm
from cudaep._ops.registry import MICROSOFT, operator
from cudaep._ops.signatures import NoDefault
from cudaep._primitives import Tensor


@operator("DynamicQuantizeLinear", since=11)
def dynamic_quantize(node: Node, x: Tensor) -> list[Tensor]:
    """The bytes, their scale and their zero point. As in onnxruntime, a tensor of zeros has the scale 1."""
    expect_floats(x)
    x = widen(x)
    low, high = p.minimum(p.reduce("minimum", x), 0), p.maximum(p.reduce("maximum", x), 0)
    scale = p.where(p.equal(high, low), 1, (high - low) / 255)
    zero = p.minimum(p.apply("rint", -low / scale), 255)
    return [p.cast(saturated(x / scale, zero, UINT8), UINT8), scale, saturating_cast(zero, UINT8)]


@operator("MatMulIntegerToFloat", domain=MICROSOFT, attributes={})
def scaled_product(
    node: Node,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """The product of 8-bit tensors, in the type of their scales."""
    expect_floats(a_scale)
    working = widened(a_scale.dtype)
    total = p.cast(matmul_integer(node, a, b, a_zero, b_zero), working)
    y = total * p.broadcast_to(_lean(widen(a_scale) * p.cast(b_scale, working)), total.shape)
    return p.cast(with_bias(y, bias), a_scale.dtype)


def _lean(scale: Tensor) -> Tensor:
    return p.reshape(scale, ()) if scale.size == 1 else scale


@operator("DynamicQuantizeMatMul", domain=MICROSOFT, attributes={})
def dynamic_matmul(
    node: Node, a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, a_scale, a_zero = dynamic_quantize(node, a)
    return p.cast(scaled_product(node, codes, b, a_scale, b_scale, a_zero, b_zero, bias), a.dtype)


@operator(
    "DynamicQuantizeLSTM",
    domain=MICROSOFT,
    attributes={
        "hidden_size": int,
        "direction": "forward",
        "input_forget": 0,
        "clip": NoDefault(float),
        "activations": [str],
        "activation_alpha": [float],
        "activation_beta": [float],
    },
)
def dynamic_lstm(
    node: Node,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    w_scale: Tensor | None = None,
    w_zero: Tensor | None = None,
    r_scale: Tensor | None = None,
    r_zero: Tensor | None = None,
) -> list[Tensor | None]:
    """LSTM on 8-bit weights, which lie transposed. X is quantised as a whole, and the hidden state at each step."""
    expect_floats(x)
    expect_rank(w, 3, "W")
    expect_rank(r, 3, "R")
    parameters = {}
    for name, scale, zero in (("W", w_scale, w_zero), ("R", r_scale, r_zero)):
        if scale is None or zero is None:
            raise OperandError(f"expected {name}_scale and {name}_zero_point")
        shape = [w.shape[0], w.shape[2]][: max(scale.rank, 1)]
        parameters[name] = p.conform(scale, shape, f"{name}_scale"), p.conform(zero, shape, f"{name}_zero_point")

    def multiply(rows: Tensor, weights: Tensor, name: str, direction: int) -> Tensor:
        return dynamic_matmul(node, rows, weights, *(p.pick(values, 0, direction) for values in parameters[name]))

    w, r = p.transpose(w, [0, 2, 1]), p.transpose(r, [0, 2, 1])
    return run_lstm(node, multiply, x, w, r, b, sequence_lens, initial_h, initial_c, peepholes)
