"""Random operators. Each element is a hash of the node's draw and its own position, so every tier gives the same."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from cudaep import _primitives as p
from cudaep._dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT64, DType, widened
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._ops.operands import expect_floats, expect_rank, expect_sizes, scaled, single, type_attribute, widen
from cudaep._ops.registry import operator
from cudaep._primitives import Dim, Tensor, dims

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_SIGNIFICANT_BITS = {BFLOAT16: 8, FLOAT16: 11, FLOAT32: 24, FLOAT64: 53}

_FEW = 4
"""With more classes and more samples than this, a binary search replaces comparing each with each."""


def _mix(z: Tensor) -> Tensor:
    """SplitMix64's finaliser."""
    z = (z ^ p.apply("right_shift", z, 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ p.apply("right_shift", z, 27)) * 0x94D049BB133111EB
    return z ^ p.apply("right_shift", z, 31)


def _key(node: Node) -> Tensor:
    """The key of this draw's stream. Successive draws are neighbours, so mixing keeps their streams apart."""
    return _mix(p.draw(node.attributes.get("seed")))


def _uniform(key: Tensor, shape: Sequence[Dim], dtype: DType) -> Tensor:
    """Numbers in [0, 1) of the widened type, with so few bits that rounding them to `dtype` cannot give 1."""
    bits = _SIGNIFICANT_BITS[dtype]
    hashed = _mix(key + p.cast(p.reshape(p.iota(dims.product(shape)), shape), UINT64) * _GOLDEN_GAMMA)
    # Processors convert signed integers faster.
    whole = p.cast(p.apply("right_shift", hashed, 64 - bits), INT32 if bits < 32 else INT64)
    return p.cast(whole, widened(dtype)) * 2.0**-bits


def _requested(node: Node, like: Tensor | None) -> tuple[Sequence[Dim], DType]:
    shape = node.attributes["shape"] if like is None else like.shape
    dtype = type_attribute(node, "dtype", FLOAT32 if like is None else like.dtype)
    expect_sizes(shape, "dimension")
    if dtype not in _SIGNIFICANT_BITS:
        raise OperandError(f"expected a float type to draw, found {dtype}")
    return shape, dtype


def _stretched(x: Tensor, scale: float, offset: float) -> Tensor:
    x = scaled(x, scale)
    return x if offset == 0 else x + offset


@operator("RandomUniform", "RandomUniformLike")
def random_uniform(node: Node, like: Tensor | None = None) -> Tensor:
    shape, dtype = _requested(node, like)
    low, high = node.attributes["low"], node.attributes["high"]
    unit = _uniform(_key(node), shape, dtype)
    if (low, high) == (0, 1):
        return p.cast(unit, dtype)
    # The width of the interval may overflow, though both ends fit.
    is_wide = abs(high - low) > float(np.finfo(unit.dtype).max)
    drawn = _stretched(unit, high / 2 - low / 2, low / 2) * 2 if is_wide else _stretched(unit, high - low, low)
    if low < high:
        least, most = _inner_bounds(low, high, dtype)
        drawn = p.minimum(p.maximum(drawn, least), most)
    return p.cast(drawn, dtype)


def _inner_bounds(low: float, high: float, dtype: DType) -> tuple[float, float]:
    """The least and the greatest value of `dtype` in [low, high). Rounding could otherwise leave the interval."""
    with np.errstate(over="ignore"):
        ends = np.array([low, high]).astype(dtype)
        inwards = np.nextafter(ends, np.array([np.inf, -np.inf], dtype))
    least, most = map(float, ends)
    return least if least >= low else float(inwards[0]), most if most < high else float(inwards[1])


@operator("RandomNormal", "RandomNormalLike")
def random_normal(node: Node, like: Tensor | None = None) -> Tensor:
    """The Box-Muller transform."""
    shape, dtype = _requested(node, like)
    key, working = _key(node), widened(dtype)
    radius = p.apply("sqrt", p.apply("log", 1 - _uniform(key, shape, working)) * -2)
    normal = radius * p.apply("cos", _uniform(_mix(key), shape, working) * math.tau)
    return p.cast(_stretched(normal, node.attributes["scale"], node.attributes["mean"]), dtype)


@operator("Bernoulli")
def bernoulli(node: Node, x: Tensor) -> Tensor:
    expect_floats(x)
    success = _uniform(_key(node), x.shape, widened(x.dtype)) < widen(x)
    return p.cast(success, type_attribute(node, "dtype", x.dtype))


def _count_up_to(ascending: Tensor, targets: Tensor) -> Tensor:
    """How many elements of a row are no greater than each of that row's targets."""
    length = ascending.shape[1]
    longest = dims.bounds(length)[1]
    if min(longest, dims.bounds(targets.shape[1])[1]) <= _FEW:
        return p.reduce("add", p.cast(p.unsqueeze(ascending, [1]) <= p.unsqueeze(targets, [2]), INT64), [2])
    rows, bits = p.positions(targets.shape, 0), longest.bit_length()

    def step(index: Dim, state: list[Tensor]) -> list[Tensor]:
        tried = state[0] + p.apply("left_shift", p.scalar(1, INT64), bits - 1 - index)
        is_passed = (tried <= length) & (p.gather(ascending, [rows, p.minimum(tried, length) - 1]) <= targets)
        return [p.where(is_passed, tried, state[0])]

    return p.repeat(bits, step, [p.full(targets.shape, 0, INT64)])[0]


@operator("Multinomial")
def multinomial(node: Node, logits: Tensor) -> Tensor:
    expect_floats(logits)
    expect_rank(logits, 2, "the input")
    (batch, classes), samples = logits.shape, node.attributes["sample_size"]
    expect_sizes([samples], "sample_size")
    p.require(classes > 0, "expected at least one class, found {}", logits)
    wide = widen(logits)
    largest = p.reduce("maximum", wide, [1], keepdims=True)
    # Infinite logits share all the probability, though their difference from the largest is NaN.
    weights = p.where(p.equal(wide, largest), 1, p.apply("exp", wide - largest))
    running = p.cumulative("add", weights, 1)
    passed = _count_up_to(
        running, _uniform(_key(node), [batch, samples], wide.dtype) * p.narrow(running, 1, classes - 1, 1)
    )
    return p.cast(p.minimum(passed, classes - 1), type_attribute(node, "dtype"))


@operator("Dropout", since=7)
def dropout(
    node: Node, x: Tensor, ratio: Tensor | None = None, training_mode: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    everything = p.full(x.shape, 1, BOOL if node.opset >= 10 else x.dtype)
    if training_mode is None:
        return x, everything
    expect_floats(x)
    # Drawing before the shortcut keeps the series the same in tiers that cannot take it.
    key, training = _key(node), single(training_mode, "training_mode")
    if (value := p.known(training)) is not None and not value:
        return x, everything
    wide = widen(x)
    rate = p.scalar(0.5, wide.dtype) if ratio is None else p.cast(single(ratio, "ratio"), wide.dtype)
    rate = p.where(training, rate, 0)
    p.check_range(p.cast((rate >= 0) & (rate < 1), INT64), 1, 1, "expected a ratio in [0, 1)")
    kept = _uniform(key, x.shape, wide.dtype) >= rate
    return p.cast(wide * p.cast(kept, wide.dtype) * (1 / (1 - rate)), x.dtype), kept
