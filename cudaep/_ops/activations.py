"""Activation functions, and the softmax family."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from cudaep import _primitives as p
from cudaep._dtypes import FLOAT64, FLOATS, INT64
from cudaep._graph import Node
from cudaep._ops.operands import choice, expect_floats, on_floats, scaled, widen
from cudaep._ops.registry import operator
from cudaep._primitives import Tensor, dims


def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + p.apply("exp", -x))


def tanh(x: Tensor) -> Tensor:
    return p.apply("tanh", x)


def softplus(x: Tensor) -> Tensor:
    # The textbook form overflows for a large x.
    return p.maximum(x, 0) + p.apply("log1p", p.apply("exp", -p.apply("absolute", x)))


def hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return p.minimum(p.maximum(x * alpha + beta, 0), 1)


def elu(x: Tensor, alpha: float) -> Tensor:
    return p.where(x < 0, p.apply("expm1", x) * alpha, x)


def swish(x: Tensor, alpha: float) -> Tensor:
    return x * sigmoid(scaled(x, alpha))


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "Celu": lambda x, alpha: p.where(x < 0, p.apply("expm1", x / alpha) * alpha, x),
    "Elu": elu,
    "HardSigmoid": hard_sigmoid,
    "HardSwish": lambda x: x * hard_sigmoid(x, 1 / 6, 0.5),
    "LeakyRelu": lambda x, alpha: p.where(x < 0, x * alpha, x),
    "Mish": lambda x: x * tanh(softplus(x)),
    "Selu": lambda x, alpha, gamma: elu(x, alpha) * gamma,
    "Sigmoid": sigmoid,
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + p.apply("absolute", x)),
    "Swish": swish,
    "ThresholdedRelu": lambda x, alpha: p.where(x > alpha, x, 0),
}
"""Each takes its operator's attributes by name."""

NAMED: dict[str, tuple[Callable[..., Tensor], dict[str, float]]] = {
    "Relu": (lambda x: p.maximum(x, 0), {}),
    "Tanh": (tanh, {}),
    "Sigmoid": (sigmoid, {}),
    "LeakyRelu": (FUNCTIONS["LeakyRelu"], {"alpha": 0.01}),
    "ThresholdedRelu": (FUNCTIONS["ThresholdedRelu"], {"alpha": 1.0}),
    "ScaledTanh": (lambda x, alpha, beta: tanh(x * beta) * alpha, {"alpha": 1.0, "beta": 1.0}),
    "HardSigmoid": (hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "Elu": (elu, {"alpha": 1.0}),
    "Softsign": (FUNCTIONS["Softsign"], {}),
    "Softplus": (softplus, {}),
}
"""Those that both a recurrent operator and a fused one can name, each with the defaults of its parameters."""


@operator(*FUNCTIONS)
@on_floats
def activation(node: Node, x: Tensor) -> Tensor:
    parameters = {name: value for name, value in node.attributes.items() if name in ("alpha", "beta", "gamma")}
    return FUNCTIONS[node.op_type](x, **parameters)


@operator("Relu")
def relu(node: Node, x: Tensor) -> Tensor:
    return p.maximum(x, 0)


@operator("PRelu", since=7)
def prelu(node: Node, x: Tensor, slope: Tensor) -> Tensor:
    return p.where(x < 0, x * slope, x)


@operator("Shrink")
def shrink(node: Node, x: Tensor) -> Tensor:
    bias, limit = node.attributes["bias"], node.attributes["lambd"]
    wide = widen(x) if x.dtype in FLOATS else p.cast(x, FLOAT64)
    y = p.cast(p.where(wide < -limit, wide + bias, p.where(wide > limit, wide - bias, 0)), x.dtype)
    if x.dtype in FLOATS or x.dtype.itemsize < 8 or not abs(bias) < 2**51:
        return y
    # float64 would round these. They keep their sign, so truncating the result is rounding the bias up.
    whole = p.cast(p.scalar(math.ceil(bias), INT64), x.dtype)
    return p.where(p.apply("absolute", wide) > max(limit, 2**52), p.where(wide < 0, x + whole, x - whole), y)


def exact_gelu(x: Tensor) -> Tensor:
    return x * 0.5 * (1 + p.apply("erf", x * math.sqrt(0.5)))


def tanh_gelu(x: Tensor) -> Tensor:
    return x * 0.5 * (1 + tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))


def _gelu(node: Node, x: Tensor) -> Tensor:
    return tanh_gelu(x) if choice(node, "approximate", ("none", "tanh")) == "tanh" else exact_gelu(x)


@operator("Gelu")
@on_floats
def gelu(node: Node, x: Tensor) -> Tensor:
    return _gelu(node, x)


@operator("GeGLU", "SwiGLU")
@on_floats
def gated_linear_unit(node: Node, gate: Tensor, value: Tensor) -> Tensor:
    opened = _gelu(node, gate) if node.op_type == "GeGLU" else swish(gate, node.attributes["alpha"])
    return opened * p.conform(value, gate.shape, "B")


def _softmax_axes(node: Node, x: Tensor) -> Sequence[int]:
    """The axes to normalise over: `axis`, and before opset 13 all that follow it too."""
    axis = p.normalize_axis(node.attributes["axis"], x.rank)
    return [axis] if node.opset >= 13 else range(axis, x.rank)


@operator("Softmax", "LogSoftmax")
@on_floats
def softmax(node: Node, x: Tensor) -> Tensor:
    axes = _softmax_axes(node, x)
    if node.op_type == "LogSoftmax":
        return log_softmax(x, axes)
    weights = p.apply("exp", x - p.reduce("maximum", x, axes, keepdims=True))
    return weights * (1 / p.reduce("add", weights, axes, keepdims=True))


def log_softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    shifted = x - p.reduce("maximum", x, axes, keepdims=True)
    weights = p.apply("exp", shifted)
    # The maximum's own weight of 1 would swamp the small ones, and round its log-probability to 0.
    is_maximum = p.cast(p.equal(shifted, 0), x.dtype)
    ties = p.reduce("add", is_maximum, axes, keepdims=True) - 1
    return shifted - p.apply("log1p", p.reduce("add", weights - is_maximum, axes, keepdims=True) + ties)


@operator("Hardmax")
def hardmax(node: Node, x: Tensor) -> Tensor:
    expect_floats(x)
    axes = _softmax_axes(node, x)
    if 0 in x.shape:
        return x
    axis, end = axes[0], axes[-1] + 1
    rows = p.reshape(x, [*x.shape[:axis], dims.product(x.shape[axis:end]), *x.shape[end:]])
    best = p.unsqueeze(p.argreduce("maximum", rows, axis), [axis])
    return p.reshape(p.cast(p.equal(p.positions(rows.shape, axis), best), x.dtype), x.shape)
