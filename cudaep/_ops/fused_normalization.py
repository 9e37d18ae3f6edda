"""onnxruntime's layer and group normalisations, most of them fused with the sum before them."""

from __future__ import annotations

from cudaep import _primitives as p
from cudaep._dtypes import FLOAT32
from cudaep._graph import Node
from cudaep._ops.activations import swish
from cudaep._ops.normalization import inverse_root, inverse_root_mean_square, moments, normalized_groups, trailing_axes
from cudaep._ops.operands import expect_floats, expect_rank, on_floats, type_attribute, wants, widen, with_bias
from cudaep._ops.registry import MICROSOFT, operator
from cudaep._ops.signatures import Only
from cudaep._ops.sliding import from_layout, to_layout
from cudaep._primitives import Tensor

_EPSILON = {"epsilon": 1e-12}
_GROUPS = {"groups": int, "activation": int, "epsilon": 1e-5, "channels_last": 1}


@operator("SimplifiedLayerNormalization", attributes={"axis": -1, "epsilon": 1e-5, "stash_type": 1})
def simplified_layer_normalization(node: Node, x: Tensor, scale: Tensor) -> list[Tensor | None]:
    """RMSNormalization, from before ONNX had it. onnxruntime puts it in ONNX's domain."""
    expect_floats(scale)
    wide = widen(x)
    inverse = inverse_root_mean_square(node, wide, trailing_axes(node, x))
    y = wide * inverse * p.broadcast_to(p.cast(scale, wide.dtype), x.shape)
    return [p.cast(y, scale.dtype), p.cast(inverse, type_attribute(node, "stash_type")) if wants(node, 1) else None]


def _per_feature(values: Tensor, x: Tensor, what: str) -> Tensor:
    return widen(p.conform(values, x.shape[-1:], what))


def _residual(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    expect_floats(x)
    expect_rank(x, 2, "the input", or_more=True)
    return with_bias(widen(x) + p.broadcast_to(widen(skip), x.shape), bias)


def normalized(node: Node, x: Tensor, gamma: Tensor, beta: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The layer normalisation of the last axis, its mean, and the inverse of its standard deviation."""
    centre, deviation, variance = moments(x, [x.rank - 1])
    inverse = inverse_root(node, variance)
    y = deviation * inverse * _per_feature(gamma, x, "gamma")
    return y if beta is None else y + _per_feature(beta, x, "beta"), centre, inverse


@operator("SkipLayerNormalization", domain=MICROSOFT, attributes=_EPSILON)
def skip_layer_normalization(
    node: Node, x: Tensor, skip: Tensor, gamma: Tensor, beta: Tensor | None = None, bias: Tensor | None = None
) -> list[Tensor]:
    total = _residual(x, skip, bias)
    y, centre, inverse = normalized(node, total, gamma, beta)
    return [p.cast(y, x.dtype), p.cast(centre, FLOAT32), p.cast(inverse, FLOAT32), p.cast(total, x.dtype)]


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT, attributes=_EPSILON)
def skip_simplified_layer_normalization(
    node: Node, x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None
) -> list[Tensor]:
    total = _residual(x, skip, bias)
    inverse = inverse_root_mean_square(node, total, [x.rank - 1])
    y = total * inverse * _per_feature(gamma, x, "gamma")
    return [p.cast(y, x.dtype), p.full(inverse.shape, 0, FLOAT32), p.cast(inverse, FLOAT32), p.cast(total, x.dtype)]


def _group_norm(node: Node, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    y = normalized_groups(node, from_layout(node, x), gamma, beta, node.attributes["groups"])
    return to_layout(node, swish(y, 1) if node.attributes["activation"] else y)


@operator("GroupNorm", domain=MICROSOFT, attributes=_GROUPS)
@on_floats
def group_norm(node: Node, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    return _group_norm(node, x, gamma, beta)


@operator("SkipGroupNorm", domain=MICROSOFT, attributes={**_GROUPS, "channels_last": Only(1)})
@on_floats
def skip_group_norm(
    node: Node, x: Tensor, gamma: Tensor, beta: Tensor, skip: Tensor, bias: Tensor | None = None
) -> list[Tensor]:
    expect_rank(x, 4, "X")
    total = _residual(x, p.unsqueeze(skip, [1, 2]) if skip.rank == 2 else skip, bias)
    return [_group_norm(node, total, gamma, beta), total]
