"""The lengths of tensors, and the operations that only move their elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from cudaep._building import Shape
from cudaep._dtypes import INT64, DType
from cudaep._jit.tensors.tensor import (
    MOST_FOLDED,
    Operand,
    Tensor,
    broadcast_shapes,
    by_parts,
    cast,
    constant,
    equal,
    op,
    python_number,
    require,
    tensor,
    where,
)
from cudaep._jit.trace import Raised, current

Length = int | Tensor
"""An integer scalar that is known, or shows at run time."""

LENGTH_RANGE = (0, 2**48)


def known(length: Length) -> int | None:
    if isinstance(length, Tensor):
        return None if length.constant is None else int(length.constant)
    return length


def integers(numbers: Sequence[int]) -> ir.Value:
    return current().builder.integers(numbers)


def length(x: Tensor, axis: int) -> Length:
    if (size := x.shape[axis]) is not None:
        return size
    builder = current().builder
    value = builder.op("Gather", builder.op("Shape", x.parts[0]), builder.integers(axis % x.ndim))
    return Tensor(INT64, (), (value,), is_python=True, bounds=LENGTH_RANGE)


def lengths(x: Tensor) -> tuple[Length, ...]:
    return tuple(length(x, axis) for axis in range(x.ndim))


def product(factors: Sequence[Length]) -> Length:
    """The number of elements for some lengths."""
    fixed = math.prod(x for x in factors if isinstance(x, int))
    varying = [x for x in factors if isinstance(x, Tensor)]
    if not varying:
        return fixed
    total = functools.reduce(lambda a, b: a * b, varying)
    return as_length(total if fixed == 1 else total * fixed)


def size(x: Tensor) -> Length:
    return product(lengths(x))


def require_equal(a: Length, b: Length, problem: str) -> None:
    if a is not b:
        require(equal(a, b), problem)


def require_shape(x: Tensor, sizes: Sequence[Length], problem: str) -> None:
    require(x.ndim == len(sizes), problem)
    for own, wanted in zip(lengths(x), sizes, strict=True):
        require_equal(own, wanted, problem)


def common_length(a: Length, b: Length) -> Length:
    """What two lengths broadcast to, if they can."""
    for first, second in ((a, b), (b, a)):
        if isinstance(first, int):
            return second if first == 1 else first
    return as_length(where(equal(a, 1), b, a))


def as_length(x: Operand) -> Length:
    """An integer scalar that cannot be negative."""
    return python_number(tensor(x), LENGTH_RANGE)  # type: ignore[return-value]


def all_known(numbers: Sequence[Length | None]) -> list[int] | None:
    """Some integers, if each is known."""
    found = [n for x in numbers if x is not None and (n := known(x)) is not None]
    return found if len(found) == len(numbers) else None


def vector(numbers: Sequence[Length]) -> ir.Value:
    """Some integers as the one tensor that ONNX takes for a shape."""
    if (fixed := all_known(numbers)) is not None:
        return integers(fixed)
    return concatenate([unsqueeze(cast(x, INT64), [0]) for x in numbers], 0).value


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Raised(f"AxisError: axis {axis} is out of bounds for an array of dimension {rank}")
    return axis % rank


def normalize_axes(axes: Sequence[int], rank: int) -> list[int]:
    if len(set(found := [normalize_axis(axis, rank) for axis in axes])) < len(found):
        raise Raised("ValueError: an axis is repeated")
    return found


def moved(op_type: str, x: Tensor, *inputs: ir.Value, shape: Shape, **attributes: Any) -> Tensor:
    """The output of an operator that takes its elements from `x`."""
    return by_parts(lambda part: op(op_type, part, *inputs, shape=shape, **attributes), x)


def reshape(x: Tensor, sizes: Sequence[Length]) -> Tensor:
    if (have := all_known(x.shape)) is not None and (wanted := all_known(sizes)) is not None:
        try:
            sizes = np.broadcast_to(False, have).reshape(wanted).shape
        except ValueError as error:
            raise Raised.like(error) from None
        if x.constant is not None:
            return constant(x.constant.reshape(wanted))
        if sizes == x.shape:
            return cast(x, x.dtype)
    shape = tuple(None if n == -1 else n for n in map(known, sizes))
    return moved("Reshape", x, vector(sizes), shape=shape, allowzero=1)


def flatten(x: Tensor) -> Tensor:
    return x if x.ndim == 1 else reshape(x, [size(x)])


def unsqueeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    """With axes of length 1 at these positions of the result."""
    if not axes:
        return x
    rank, rest = x.ndim + len(axes), iter(x.shape)
    axes = sorted(normalize_axes(axes, rank))
    if x.constant is not None:
        return constant(np.expand_dims(x.constant, axes))
    return moved("Unsqueeze", x, integers(axes), shape=tuple(1 if k in axes else next(rest) for k in range(rank)))


def squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    if not axes:
        return x
    axes = sorted(normalize_axes(axes, x.ndim))
    if any(x.shape[axis] not in (1, None) for axis in axes):
        raise Raised(f"ValueError: expected the length 1 on the axes {axes} of {x}")
    if x.constant is not None:
        return constant(np.squeeze(x.constant, tuple(axes)))
    return moved("Squeeze", x, integers(axes), shape=tuple(n for k, n in enumerate(x.shape) if k not in axes))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == list(range(x.ndim)):
        return x
    if x.constant is not None:
        return constant(x.constant.transpose(order))
    return moved("Transpose", x, shape=tuple(x.shape[k] for k in order), perm=list(order))


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.ndim))
    moving = order.pop(normalize_axis(source, x.ndim))
    order.insert(normalize_axis(destination, x.ndim), moving)
    return transpose(x, order)


def on_axis(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector with more axes of length 1, so that it broadcasts along one `axis` of `rank`."""
    return unsqueeze(x, [k for k in range(rank) if k != axis])


def broadcast_to(x: Tensor, sizes: Sequence[Length]) -> Tensor:
    shape = tuple(known(size) for size in sizes)
    pairs = list(zip(range(-1, -x.ndim - 1, -1), x.shape[::-1], shape[::-1], strict=False))
    problem = f"ValueError: could not broadcast {x} into the shape {shape}".replace("None", "?")
    if x.ndim > len(shape) or any(None not in (have, want) and have not in (1, want) for _, have, want in pairs):
        raise Raised(problem)
    for axis, have, want in pairs:
        # Expand would also stretch a wanted length of 1.
        if have != 1 and (want is None or (want == 1 and have is None)):
            require(equal(length(x, axis), sizes[axis]) | equal(length(x, axis), 1), problem)
    if None not in shape and x.shape == shape:
        return cast(x, x.dtype)
    if x.constant is not None and (fixed := all_known(shape)) is not None and math.prod(fixed) <= MOST_FOLDED:
        return constant(np.broadcast_to(x.constant, fixed))
    return moved("Expand", x, vector(sizes), shape=shape)


def broadcast(*tensors: Tensor) -> list[Tensor]:
    """The tensors, all in one shape."""
    shape = broadcast_shapes(*(x.shape for x in tensors))
    if (fixed := all_known(shape)) is not None:
        return [broadcast_to(x, fixed) for x in tensors]
    first = tensors[0]
    for other in tensors[1:]:
        first = moved("Expand", first, vector(lengths(other)), shape=broadcast_shapes(first.shape, other.shape))
    return [first, *(moved("Expand", x, vector(lengths(first)), shape=shape) for x in tensors[1:])]


def checked(sizes: Sequence[Length]) -> Sequence[Length]:
    """Some lengths, checked not to be negative."""
    for size in sizes:
        if tensor(size).bounds[0] < 0:
            require(tensor(size) >= 0, "ValueError: negative dimensions are not allowed")
    return sizes


def full(sizes: Sequence[Length], fill: Operand, dtype: DType) -> Tensor:
    return broadcast_to(cast(fill, dtype), checked(sizes))


def arange(start: Length, stop: Length, step: Length = 1) -> Tensor:
    """The int64 of a `range`."""
    fixed = all_known([start, stop, step])
    count = None if fixed is None else len(range(*fixed))
    if fixed is not None and len(range(*fixed)) <= MOST_FOLDED:
        return constant(range(*fixed), INT64)
    return op("Range", *(cast(x, INT64) for x in (start, stop, step)), shape=(count,))


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    dtype, rank = np.result_type(*(x.dtype for x in tensors)), tensors[0].ndim
    axis, tensors = normalize_axis(axis, rank), [cast(x, dtype) for x in tensors]
    problem = (
        f"ValueError: arrays to be joined must agree but for the axis {axis}, found {', '.join(map(str, tensors))}"
    )
    if any(x.ndim != rank for x in tensors):
        raise Raised(problem)
    shape: list[int | None] = []
    for k, sizes in enumerate(zip(*(x.shape for x in tensors), strict=True)):
        if k == axis:
            shape.append(None if None in sizes else sum(sizes))
            continue
        # Concat itself would skip an empty input of another shape.
        for x in tensors[1:]:
            require_equal(length(tensors[0], k), length(x, k), problem)
        shape.append(next((n for n in sizes if n is not None), None))
    if all(x.constant is not None for x in tensors):
        return constant(np.concatenate([x.constant for x in tensors], axis))
    return by_parts(lambda *parts: op("Concat", *parts, shape=tuple(shape), axis=axis), *tensors)


def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concatenate([unsqueeze(cast(x, x.dtype), [axis]) for x in tensors], axis)


def scalar(x: Tensor, problem: str) -> Tensor:
    """The one element of a tensor."""
    if not x.shape:
        return x
    require_equal(size(x), 1, problem)
    return reshape(replace(x, shape=(1,) * x.ndim), ())
