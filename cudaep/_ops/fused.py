"""The activations, products and convolutions that onnxruntime's optimiser fuses into com.microsoft operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from cudaep import _primitives as p
from cudaep._dtypes import widened
from cudaep._errors import UnsupportedError
from cudaep._graph import Node
from cudaep._ops.activations import FUNCTIONS, NAMED, exact_gelu, softplus, swish, tanh_gelu
from cudaep._ops.convolution import conv
from cudaep._ops.linear_algebra import gemm
from cudaep._ops.movement import cut
from cudaep._ops.operands import (
    exact_division,
    expect_floats,
    expect_one_type,
    expect_rank,
    on_floats,
    scaled,
    transposed,
    widen,
    with_bias,
)
from cudaep._ops.registry import MICROSOFT, operator
from cudaep._ops.signatures import NoDefault
from cudaep._ops.sliding import WINDOW_ATTRIBUTES, channels_first, channels_last
from cudaep._primitives import Tensor

_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], dict[str, float]]] = NAMED | {
    "": (lambda x: x, {}),
    "Clip": (lambda x, low, high: p.minimum(p.maximum(x, low), high), {"low": -math.inf, "high": math.inf}),
    "HardSwish": (FUNCTIONS["HardSwish"], {}),
    "ParametricSoftplus": (lambda x, alpha, beta: softplus(x * beta) * alpha, {"alpha": 1.0, "beta": 1.0}),
    "Selu": (FUNCTIONS["Selu"], {"alpha": 1.6732632, "gamma": 1.050701}),
}
"""Each function, and the defaults of its parameters."""


def _activated(node: Node, x: Tensor, given: Sequence[float | None]) -> Tensor:
    if (name := node.attributes["activation"]) not in _ACTIVATIONS:
        raise UnsupportedError(f"cudaep lacks it with the activation {name!r}")
    function, defaults = _ACTIVATIONS[name]
    values = (usual if k >= len(given) or given[k] is None else given[k] for k, usual in enumerate(defaults.values()))
    return p.cast(function(widen(x), *values), x.dtype)


@operator("Gelu", "BiasGelu", domain=MICROSOFT, attributes={})
@on_floats
def bias_gelu(node: Node, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return exact_gelu(with_bias(x, bias))


@operator("FastGelu", domain=MICROSOFT, attributes={})
@on_floats
def fast_gelu(node: Node, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return tanh_gelu(with_bias(x, bias))


@operator("QuickGelu", domain=MICROSOFT, attributes={"alpha": 1.702})
@on_floats
def quick_gelu(node: Node, x: Tensor) -> Tensor:
    return swish(x, node.attributes["alpha"])


@operator("BiasSplitGelu", domain=MICROSOFT, attributes={})
@on_floats
def bias_split_gelu(node: Node, x: Tensor, bias: Tensor) -> Tensor:
    total = with_bias(x, bias)
    value, gate = cut(total, x.rank - 1, [exact_division(total.shape[-1], 2, "the hidden size")] * 2)
    return value * exact_gelu(gate)


@operator("BiasAdd", domain=MICROSOFT, attributes={})
@on_floats
def bias_add(node: Node, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return with_bias(x, bias) + p.conform(skip, x.shape, "skip")


def _arranged(node: Node, x: Tensor, name: str) -> Tensor:
    if node.attributes[f"transBatch{name}"]:
        expect_rank(x, 3, f"{name}, under transBatch{name},", or_more=True)
        x = p.move_axis(x, 0, -2)
    return transposed(x, node.attributes[f"trans{name}"])


@operator(
    "FusedMatMul",
    "TransposeMatMul",
    domain=MICROSOFT,
    attributes={"alpha": 1.0, "transA": 0, "transB": 0, "transBatchA": 0, "transBatchB": 0},
)
def fused_matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    expect_floats(a)
    y = p.matmul(_arranged(node, a, "A"), _arranged(node, b, "B"), widened(a.dtype))
    return p.cast(scaled(y, node.attributes["alpha"]), a.dtype)


@operator(
    "FusedGemm",
    domain=MICROSOFT,
    attributes={"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0, "activation": ""}
    | {f"activation_{name}": NoDefault(float) for name in ("alpha", "beta", "gamma")},
)
def fused_gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    expect_floats(a)
    names = "alpha", "gamma" if node.attributes["activation"] == "Selu" else "beta"
    return _activated(node, gemm(node, a, b, c), [node.attributes.get(f"activation_{name}") for name in names])


@operator(
    "FusedConv",
    domain=MICROSOFT,
    attributes={**WINDOW_ATTRIBUTES, "group": 1, "activation": "", "activation_params": [float]},
)
def fused_conv(node: Node, x: Tensor, weights: Tensor, bias: Tensor | None = None, z: Tensor | None = None) -> Tensor:
    """Conv, then the sum with `z`, then the activation."""
    expect_one_type(x, weights, bias, z)
    y = conv(node, x, weights, bias)
    return _activated(node, y if z is None else y + p.conform(z, y.shape, "Z"), node.attributes["activation_params"])


@operator("NhwcConv", domain=MICROSOFT, attributes={**WINDOW_ATTRIBUTES, "group": 1})
def nhwc_conv(node: Node, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return channels_last(conv(node, channels_first(x), channels_first(weights), bias))
