"""Operators that read a shape, or change it and leave the elements in their order."""

from __future__ import annotations

from cudaep import _primitives as p
from cudaep._dtypes import INT64, ON_HOST
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._ops.operands import expect_sizes, listed
from cudaep._ops.registry import operator
from cudaep._primitives import Datum, Dim, Tensor, dims


@operator("Identity", tensors_only=False, host_types=ON_HOST)
def identity(node: Node, x: Datum) -> Datum:
    return x


@operator("Shape")
def shape(node: Node, x: Tensor) -> Tensor:
    return p.from_dims(x.shape[node.attributes.get("start") : node.attributes.get("end")])


@operator("Size")
def size(node: Node, x: Tensor) -> Tensor:
    return p.scalar(x.size, INT64)


@operator("Reshape", since=5)
def reshape(node: Node, x: Tensor, target: Tensor) -> Tensor:
    given = p.to_dims(target)
    wanted = list(given)
    if not node.attributes.get("allowzero"):
        wanted = [_copy_zero(x, axis, dim) for axis, dim in enumerate(given)]
    if -1 in wanted or p.assume(dims.all_of(*(dim >= 0 for dim in wanted))):
        return p.reshape(x, wanted)
    # Which entry is the -1, if any, shows only at run time.
    holes = [dims.equal(dim, -1) for dim in wanted]
    rest = dims.product(dims.select(hole, 1, dim) for hole, dim in zip(holes, wanted, strict=True))
    valid = dims.all_of(sum(holes) <= dims.select(rest > 0, 1, 0), *(dim >= -1 for dim in wanted))
    p.require(valid, "cannot reshape {} to {}", x.shape, tuple(given))
    inferred = x.size // dims.maximum(rest, 1)
    return p.reshape(x, [dims.select(hole, inferred, dim) for hole, dim in zip(holes, wanted, strict=True)])


def _copy_zero(x: Tensor, axis: int, dim: Dim) -> Dim:
    """One entry of a Reshape's shape, in which 0 stands for the input's dimension on that axis."""
    if axis >= x.rank:
        p.require(dims.negate(dims.equal(dim, 0)), "entry {} of the shape is 0, but {} has no such axis", axis, x)
        return dim
    if dim == x.shape[axis] or p.assume(dim > 0):
        return dim
    return dims.select(dims.equal(dim, 0), x.shape[axis], dim)


@operator("Flatten")
def flatten(node: Node, x: Tensor) -> Tensor:
    axis = node.attributes["axis"]
    if not -x.rank <= axis <= x.rank:
        raise OperandError(f"axis {axis} is out of range for rank {x.rank}")
    return p.reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


@operator("Squeeze")
def squeeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return p.squeeze(x, listed(node, "axes", axes) or [axis for axis, dim in enumerate(x.shape) if _is_one(dim)])


def _is_one(dim: Dim) -> bool:
    return not p.assume(dims.negate(dims.equal(dim, 1))) and p.decide(dims.equal(dim, 1))


@operator("Unsqueeze")
def unsqueeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return p.unsqueeze(x, listed(node, "axes", axes) or ())


@operator("Expand")
def expand(node: Node, x: Tensor, target: Tensor) -> Tensor:
    wanted = p.to_dims(target)
    expect_sizes(wanted, "dimension")
    return p.broadcast_to(x, p.broadcast_shapes(x.shape, wanted))
