"""Normalisations."""

from __future__ import annotations

from collections.abc import Sequence

from cudaep import _primitives as p
from cudaep._dtypes import FLOAT64
from cudaep._errors import OperandError, UnsupportedError
from cudaep._graph import Node
from cudaep._ops.operands import (
    along,
    exact_division,
    expect_floats,
    expect_rank,
    on_floats,
    per_channel,
    replaced,
    type_attribute,
    wants,
    widen,
)
from cudaep._ops.reductions import mean
from cudaep._ops.registry import operator
from cudaep._ops.sliding import pad_last
from cudaep._primitives import Tensor


def _centre(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The mean, which is exact for equal elements: normalising would blow a rounding error up to 1."""
    centre = p.cast(mean(p.cast(x, FLOAT64), axes), x.dtype)
    return centre + mean(x - centre, axes) if x.dtype == FLOAT64 else centre


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the deviations from it, and the variance. Two passes, because E[x^2] - E[x]^2 cancels."""
    centre = _centre(x, axes)
    deviation = x - centre
    return centre, deviation, mean(deviation * deviation, axes)


def inverse_root(node: Node, variance: Tensor) -> Tensor:
    epsilon: float = node.attributes["epsilon"]
    return 1 / p.apply("sqrt", variance + epsilon)


def inverse_root_mean_square(node: Node, x: Tensor, axes: Sequence[int]) -> Tensor:
    return inverse_root(node, mean(x * x, axes))


def trailing_axes(node: Node, x: Tensor) -> Sequence[int]:
    expect_floats(x)
    return range(p.normalize_axis(node.attributes["axis"], x.rank), x.rank)


@operator("LayerNormalization")
def layer_normalization(node: Node, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    centre, deviation, variance = moments(widen(x), trailing_axes(node, x))
    inverse = inverse_root(node, variance)
    y = deviation * inverse * p.broadcast_to(widen(scale), x.shape)
    if bias is not None:
        y = y + p.broadcast_to(widen(bias), x.shape)
    statistics = [centre, inverse][: len(node.outputs) - 1]
    return [p.cast(y, x.dtype), *(p.cast(value, type_attribute(node, "stash_type")) for value in statistics)]


@operator("RMSNormalization")
def rms_normalization(node: Node, x: Tensor, scale: Tensor) -> Tensor:
    axes, wide = trailing_axes(node, x), widen(x)
    normalized = wide * inverse_root_mean_square(node, wide, axes)
    factor = p.broadcast_to(widen(scale), x.shape)
    return p.cast(p.cast(normalized, factor.dtype) * factor, scale.dtype)


@operator("InstanceNormalization")
@on_floats
def instance_normalization(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    expect_rank(x, 3, "the input", or_more=True)
    _, deviation, variance = moments(x, range(2, x.rank))
    return deviation * (inverse_root(node, variance) * per_channel(scale, x, "scale")) + per_channel(bias, x, "B")


@operator("GroupNormalization")
@on_floats
def group_normalization(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    # Opset 18 has a scale and a bias for each group, and opset 21 for each channel.
    return normalized_groups(node, x, scale, bias, node.attributes["num_groups"], by_channel=node.opset >= 21)


def normalized_groups(
    node: Node, x: Tensor, scale: Tensor, bias: Tensor, groups: int, by_channel: bool = True
) -> Tensor:
    expect_rank(x, 2, "the input", or_more=True)
    channels = exact_division(x.shape[1], groups, "the number of channels")
    grouped = p.reshape(x, replaced(x.shape, 1, groups, channels))
    each = channels if by_channel else 1
    scale, bias = (
        along(p.reshape(p.conform(values, [groups * each], what), [groups, each]), 1, grouped.rank)
        for values, what in ((scale, "scale"), (bias, "bias"))
    )
    _, deviation, variance = moments(grouped, range(2, grouped.rank))
    return p.reshape(deviation * (inverse_root(node, variance) * scale) + bias, x.shape)


@operator("BatchNormalization", since=7)
def batch_normalization(
    node: Node, x: Tensor, scale: Tensor, bias: Tensor, input_mean: Tensor, input_var: Tensor
) -> list[Tensor | None]:
    expect_floats(x)
    expect_rank(x, 1, "the input", or_more=True)
    wide = widen(x) if x.rank > 1 else p.unsqueeze(widen(x), [1])
    shape = wide.shape[1:2] if node.attributes.get("spatial", 1) else wide.shape[1:]
    factor, offset, centre, variance = (
        along(p.cast(p.conform(values, shape, what), wide.dtype), 1, wide.rank)
        for values, what in ((scale, "scale"), (bias, "B"), (input_mean, "the mean"), (input_var, "the variance"))
    )
    running: list[Tensor | None] = [None] * 4
    if node.attributes.get("training_mode"):
        momentum, before = node.attributes["momentum"], (centre, variance)
        centre, deviation, variance = moments(wide, [0, *range(2, wide.rank)])
        running = [
            p.cast(p.reshape(old * momentum + new * (1 - momentum), shape), input_mean.dtype)
            for old, new in zip(before, (centre, variance), strict=True)
        ]
    elif not any(wants(node, position) for position in range(1, 5)):
        deviation = wide - centre
    elif node.opset < 14:
        raise UnsupportedError("BatchNormalization's training outputs are supported from opset 14 on")
    else:
        raise OperandError("expected one output where training_mode is 0")
    y = deviation * (inverse_root(node, variance) * factor) + offset
    return [p.cast(p.reshape(y, x.shape), x.dtype), *running]


@operator("MeanVarianceNormalization")
@on_floats
def mean_variance_normalization(node: Node, x: Tensor) -> Tensor:
    _, deviation, variance = moments(x, p.normalize_axes(node.attributes["axes"] or range(x.rank), x.rank))
    epsilon: float = node.attributes.get("epsilon", 1e-9)
    return deviation / (p.apply("sqrt", variance) + epsilon)


@operator("LpNormalization")
@on_floats
def lp_normalization(node: Node, x: Tensor) -> Tensor:
    order, axes = node.attributes["p"], [node.attributes["axis"]]
    p.require(order in (1, 2), "expected p to be 1 or 2, found {}", order)
    if order == 1:
        norm = p.reduce("add", p.apply("absolute", x), axes, keepdims=True)
    else:
        norm = p.apply("sqrt", p.reduce("add", x * x, axes, keepdims=True))
    return p.where(p.equal(norm, 0), 0, x / norm)


@operator("LRN")
@on_floats
def local_response_normalization(node: Node, x: Tensor) -> Tensor:
    expect_rank(x, 2, "the input", or_more=True)
    size, alpha, beta, bias = (node.attributes[name] for name in ("size", "alpha", "beta", "bias"))
    p.require(size > 0, "expected a positive size, found {}", size)
    squares = pad_last(p.move_axis(x * x, 1, -1), [((size - 1) // 2, size // 2)])
    total = p.move_axis(p.reduce("add", p.windows(squares, [size], [1], [1]), [-1]), -1, 1)
    return x * p.apply("power", total * (alpha / size) + bias, -beta)
