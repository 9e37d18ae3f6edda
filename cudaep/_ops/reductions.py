"""Reductions, and their running forms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from cudaep import _primitives as p
from cudaep._dtypes import FLOAT64, FLOATS, INT64
from cudaep._graph import Node
from cudaep._ops.operands import listed, on_floats, read_single, saturating_cast, widen
from cudaep._ops.registry import operator
from cudaep._primitives import Tensor, dims

_SAFE_FACTORS = 6
"""The product of so many float32 values is a normal float64."""


def mean(x: Tensor, axes: Sequence[int], keepdims: bool = True) -> Tensor:
    """The mean over `axes`. That of nothing is 0, as in onnxruntime, and that of integers is exact and truncated."""
    count = dims.maximum(dims.product(x.shape[axis] for axis in axes), 1)
    if x.dtype in FLOATS:
        return p.reduce("add", x, axes, keepdims) / count
    if x.dtype.itemsize < 8:
        return p.cast(p.reduce("add", p.cast(x, INT64), axes, keepdims) / count, x.dtype)
    # No type is wider, but neither the quotients' sum nor the remainders' can overflow.
    quotients = x / count
    whole, rest = (p.reduce("add", part, axes, keepdims) for part in (quotients, x - quotients * count))
    whole, rest = whole + rest / count, p.apply("fmod", rest, count)
    return whole - p.cast((whole > 0) & (rest < 0), x.dtype) + p.cast((whole < 0) & (rest > 0), x.dtype)


def finite_maximum(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The shift before `exp`: the maximum, or 0 where subtracting that would turn an infinity into NaN."""
    largest = p.reduce("maximum", x, axes, keepdims=True)
    return p.where(p.apply("absolute", largest) < math.inf, largest, 0)


def _real(x: Tensor) -> Tensor:
    return x if x.dtype in FLOATS else p.cast(x, FLOAT64)


def _log_sum_exp(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    x = _real(x)
    shift = finite_maximum(x, axes)
    total = p.reduce("add", p.apply("exp", x - shift), axes, keepdims)
    return p.apply("log", total) + (shift if keepdims else p.squeeze(shift, axes))


def _product(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    if x.dtype not in FLOATS:
        return p.reduce("multiply", x, axes, keepdims)
    wide = p.cast(x, FLOAT64)
    direct = p.reduce("multiply", wide, axes, keepdims)
    if math.prod(dims.bounds(x.shape[axis])[1] for axis in axes) <= (2 if x.dtype == FLOAT64 else _SAFE_FACTORS):
        return direct
    return p.mended_product(direct, wide, lambda terms: p.reduce("add", terms, axes, keepdims), INT64)


def _sum_square(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    return p.reduce("add", x * x, axes, keepdims)


_PLAIN = {"ReduceSum": "add", "ReduceMax": "maximum", "ReduceMin": "minimum"}
_COMPOSITE: dict[str, Callable[[Tensor, Sequence[int], bool], Tensor]] = {
    "ReduceMean": mean,
    "ReduceProd": _product,
    "ReduceSumSquare": _sum_square,
    "ReduceL1": lambda x, axes, keepdims: p.reduce("add", p.apply("absolute", x), axes, keepdims),
    "ReduceL2": lambda x, axes, keepdims: p.apply("sqrt", _sum_square(_real(x), axes, keepdims)),
    "ReduceLogSum": lambda x, axes, keepdims: p.apply("log", p.reduce("add", _real(x), axes, keepdims)),
    "ReduceLogSumExp": _log_sum_exp,
}


@operator(*_PLAIN, *_COMPOSITE)
def reduce(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = sorted({p.normalize_axis(axis, x.rank) for axis in listed(node, "axes", axes) or ()})
    if not chosen and not node.attributes.get("noop_with_empty_axes"):
        chosen = list(range(x.rank))
    keepdims = bool(node.attributes["keepdims"])
    if node.op_type in _PLAIN:
        return p.reduce(_PLAIN[node.op_type], x, chosen, keepdims)
    return saturating_cast(_COMPOSITE[node.op_type](widen(x), chosen, keepdims), x.dtype)


@operator("ArgMax", "ArgMin")
def arg_extreme(node: Node, x: Tensor) -> Tensor:
    op = "maximum" if node.op_type == "ArgMax" else "minimum"
    axis = p.normalize_axis(node.attributes["axis"], x.rank)
    if node.attributes.get("select_last_index"):
        result = (x.shape[axis] - 1) - p.argreduce(op, p.flip(x, axis), axis)
    else:
        result = p.argreduce(op, x, axis)
    return p.unsqueeze(result, [axis]) if node.attributes["keepdims"] else result


@operator("CumSum", "CumProd")
def cumulative(node: Node, x: Tensor, axis_input: Tensor) -> Tensor:
    op, identity = ("add", 0) if node.op_type == "CumSum" else ("multiply", 1)
    axis = p.normalize_axis(read_single(axis_input, "axis"), x.rank)
    if node.attributes["reverse"]:
        x = p.flip(x, axis)
    if node.attributes["exclusive"]:
        x = _delayed(x, axis, 1, identity)
    result = p.cumulative(op, x, axis)
    return p.flip(result, axis) if node.attributes["reverse"] else result


def _delayed(x: Tensor, axis: int, by: int, fill: float) -> Tensor:
    return p.narrow(p.pad(x, [(by if k == axis else 0, 0) for k in range(x.rank)], fill), axis, 0, x.shape[axis])


@operator("LogCumSumExp")
@on_floats
def log_cum_sum_exp(node: Node, x: Tensor) -> Tensor:
    # One shift for the whole axis would underflow the early prefixes, so each step has its own.
    axis = p.normalize_axis(node.attributes["axis"], x.rank)
    rows = p.move_axis(x, axis, 0)

    def step(index: p.Dim, state: list[Tensor]) -> list[Tensor]:
        row = p.pick(rows, 0, index)
        high, low = p.maximum(state[0], row), p.minimum(state[0], row)
        gap = p.where(p.equal(low, high), 0, low - high)
        return [high + p.apply("log1p", p.apply("exp", gap))]

    _, result = p.repeat(rows.shape[0], step, [p.full(rows.shape[1:], -math.inf, x.dtype)], keep=1)
    return p.move_axis(result, 0, axis)
