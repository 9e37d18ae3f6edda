"""Reading and checking a node's operands, in the ways that several families share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar, cast

from cudaep import _primitives as p
from cudaep._dtypes import FLOATS, HALVES, INT64, INTEGERS, DType, extremes, widened
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._graph.declared import element_type
from cudaep._primitives import Dim, Tensor, dims

Function = TypeVar("Function", bound=Callable[..., Any])


def widen(x: Tensor) -> Tensor:
    return p.cast(x, widened(x.dtype))


def on_floats(function: Function) -> Function:
    """Decorate an operator of several steps so that it does half precision in float32, and rounds once."""

    @functools.wraps(function)
    def wrapper(node: Node, x: Tensor, *others: Tensor | None) -> Any:
        expect_floats(x)
        if x.dtype not in HALVES:
            return function(node, x, *others)
        result = function(node, widen(x), *(None if other is None else widen(other) for other in others))
        if isinstance(result, Tensor):
            return p.cast(result, x.dtype)
        return [None if y is None else p.cast(y, x.dtype) for y in result]

    return cast(Function, wrapper)


def expect_floats(x: Tensor) -> None:
    if x.dtype not in FLOATS:
        raise OperandError(f"expected a tensor of floats, found {x}")


def expect_one_type(*tensors: Tensor | None) -> DType:
    first, *others = (x for x in tensors if x is not None)
    for x in others:
        if x.dtype != first.dtype:
            raise OperandError(f"expected operands of one type, found {first} and {x}")
    return first.dtype


def expect_rank(x: Tensor, rank: int, what: str, or_more: bool = False) -> None:
    if x.rank < rank or (x.rank > rank and not or_more):
        raise OperandError(f"expected {what} to have rank {rank}{' or more' if or_more else ''}, found {x}")


def expect_count(values: Sequence[object], count: int, what: str) -> None:
    if len(values) != count:
        raise OperandError(f"expected {what} to have length {count}, found {len(values)}")


def expect_sizes(sizes: Sequence[Dim], what: str) -> None:
    p.require(dims.all_of(*(size >= 0 for size in sizes)), "expected no negative {}, found {}", what, tuple(sizes))


def single(x: Tensor, what: str) -> Tensor:
    """A scalar operand as rank 0. Exporters often give it the shape [1]."""
    if not x.rank:
        return x
    p.require(dims.equal(x.size, 1), "expected {} to have one element, found {}", what, x)
    return p.squeeze(x, range(x.rank))


def as_integers(x: Tensor, what: str) -> Tensor:
    if x.dtype not in INTEGERS:
        raise OperandError(f"expected integers for {what}, found {x}")
    return p.cast(x, INT64)


def with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    """The tensor plus a vector along its last axis, if there is one."""
    if bias is None:
        return x
    expect_rank(x, 1, "the input", or_more=True)
    return x + p.cast(p.conform(bias, x.shape[-1:], "the bias"), x.dtype)


def read_single(x: Tensor, what: str) -> Dim:
    return p.to_dims(single(x, what))[0]


def read_optional(*tensors: Tensor | None) -> list[list[Dim] | None]:
    """The elements of small integer inputs as dimensions, with None for an omitted input."""
    values = iter(p.read_dims(*(x for x in tensors if x is not None)))
    return [None if x is None else next(values) for x in tensors]


def listed(node: Node, name: str, x: Tensor | None) -> Sequence[Dim] | None:
    """Integers that early opsets hold in the attribute `name`, and later ones in the input `x`."""
    return node.attributes.get(name) if x is None else p.to_dims(x)


def choice(node: Node, name: str, options: Collection[str], default: str | None = None) -> str:
    """A string attribute. `default` serves the opsets from before it was added."""
    value: str = node.attributes.get(name, default)
    if value not in options:
        raise OperandError(f"expected the attribute '{name}' to be one of {', '.join(options)}, found {value!r}")
    return value


def type_attribute(node: Node, name: str, default: DType | None = None, others: Collection[DType] = ()) -> DType:
    """An attribute that names an element type. Several operators spell "not given" as 0."""
    if default is not None and not node.attributes.get(name):
        return default
    return element_type(node.attributes[name], f"{node.path}: attribute '{name}'", others)


def wants(node: Node, position: int) -> bool:
    """Whether the node names an optional output."""
    return position < len(node.outputs) and node.outputs[position] is not None


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """The tensor with its first axis at `axis` and 1s after its last, to broadcast against one of `rank`."""
    return p.unsqueeze(x, range(x.rank, rank - axis))


def per_channel(values: Tensor, x: Tensor, what: str) -> Tensor:
    """A vector with an element for each channel of `x`, to broadcast against that."""
    return along(p.conform(values, [x.shape[1]], what), 1, x.rank)


def scaled(x: Tensor, factor: float) -> Tensor:
    """The product with an attribute, which costs nothing if that is 1."""
    return x if factor == 1 else x * factor


def transposed(x: Tensor, is_due: object) -> Tensor:
    """A factor of a product, with its last two axes exchanged if an attribute such as `transA` asks for that."""
    return p.move_axis(x, -1, -2) if is_due and x.rank > 1 else x


def flattened(x: Tensor) -> Tensor:
    return p.reshape(x, [x.size])


def replaced(shape: Sequence[Dim], axis: int, *sizes: Dim) -> list[Dim]:
    return [*shape[:axis], *sizes, *shape[axis + 1 :]]


def exact_division(length: Dim, parts: Dim, what: str) -> Dim:
    message = "expected {} to be a multiple of {}, found {}"
    p.require(parts > 0, "cannot divide {} into {} parts", what, parts)
    quotient = dims.exact_quotient(length, parts)
    if quotient is not None:
        return quotient
    p.require(dims.equal(length % parts, 0), message, what, parts, length)
    return length // parts


def saturating_cast(x: Tensor, dtype: DType) -> Tensor:
    """A cast for a result that was computed in floats. One beyond an integer type's range is that range's end."""
    if x.dtype not in FLOATS or dtype not in INTEGERS:
        return p.cast(x, dtype)
    low, high = extremes(dtype)
    # As a float, `high` may round up to a value that the type lacks.
    return p.where(x >= high, high, p.cast(p.where(x > low, x, low), dtype))
