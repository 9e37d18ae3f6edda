"""Operators that make a tensor from a few numbers."""

from __future__ import annotations

from cudaep import _primitives as p
from cudaep._dtypes import FLOAT32, FLOAT64, FLOATS, INT64
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._ops.operands import (
    along,
    expect_one_type,
    expect_rank,
    expect_sizes,
    flattened,
    read_single,
    single,
    type_attribute,
)
from cudaep._ops.registry import operator
from cudaep._primitives import Tensor, dims


@operator("ConstantOfShape")
def constant_of_shape(node: Node, shape: Tensor) -> Tensor:
    wanted = p.to_dims(shape)
    expect_sizes(wanted, "dimension")
    value = node.attributes.get("value")
    if value is None:
        return p.full(wanted, 0, FLOAT32)
    if value.size != 1:
        raise OperandError(f"expected the attribute 'value' to have one element, found {value.size}")
    return p.broadcast_to(p.constant(value.reshape(())), wanted)


@operator("EyeLike")
def eye_like(node: Node, x: Tensor) -> Tensor:
    expect_rank(x, 2, "the input")
    diagonal = p.positions(x.shape, 1) - p.positions(x.shape, 0)
    return p.cast(p.equal(diagonal, node.attributes["k"]), type_attribute(node, "dtype", x.dtype))


@operator("Range")
def range_(node: Node, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    dtype = expect_one_type(start, limit, delta)
    bounds = single(start, "start"), single(limit, "limit"), single(delta, "delta")
    if dtype in FLOATS:
        return p.cast(_float_range(*(p.cast(x, FLOAT64) for x in bounds)), dtype)
    (first,), (end,), (step,) = p.read_dims(*bounds)
    p.require(dims.negate(dims.equal(step, 0)), "expected a delta other than 0")
    values = p.iota(dims.maximum(dims.ceil_divide(end - first, step), 0))
    if step != 1:
        values = values * step
    return p.cast(values if first == 0 else values + first, dtype)


def _float_range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    """A Range of floats, counted in float64, as onnxruntime and ONNX's reference count the steps."""
    steps = p.apply("ceil", (limit - start) / delta)
    countable = p.apply("absolute", steps) < 2.0**62
    (count,) = p.to_dims(p.cast(p.where(countable, p.maximum(steps, 0), -1), INT64))
    p.require(count >= 0, "expected finite bounds and a delta other than 0")
    return start + p.cast(p.iota(count), start.dtype) * delta


@operator("OneHot")
def one_hot(node: Node, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    classes = read_single(p.cast(depth, INT64), "depth")
    expect_sizes([classes], "depth")
    values = p.conform(flattened(values), [2], "values")
    axis = p.normalize_axis(node.attributes["axis"], indices.rank + 1)
    indices = p.cast(indices, INT64)
    if node.opset >= 11:
        indices = p.from_front(indices, classes)
    hot = p.equal(p.unsqueeze(indices, [axis]), along(p.iota(classes), axis, indices.rank + 1))
    return p.where(hot, p.pick(values, 0, 1), p.pick(values, 0, 0))
