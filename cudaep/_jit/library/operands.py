"""The kinds of argument that many of NumPy's functions take: axes, indices, and arrays to be changed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cudaep._dtypes import INT64, DType
from cudaep._jit.objects.arrays import Array
from cudaep._jit.objects.conversion import as_constant, as_index, as_operand, as_tensor, describe
from cudaep._jit.objects.unions import definite
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.indexing import ALL, at
from cudaep._jit.tensors.shapes import Length
from cudaep._jit.tensors.tensor import Operand, Tensor, cast, maximum
from cudaep._jit.tensors.variants import Variant
from cudaep._jit.trace import Raised, Refusal


def as_axes(axis: Any, rank: int) -> list[int]:
    """An axis or several, in the order given. None is all of them."""
    axis = as_constant(axis, "the axis")
    listed = range(rank) if axis is None else np.ravel(axis).tolist()
    return shapes.normalize_axes([as_constant(as_index(k), "") for k in listed], rank)


def as_axis(axis: Any, rank: int) -> int:
    return shapes.normalize_axis(as_constant(as_index(axis), "the axis"), rank)


def along(a: Any, axis: Any) -> tuple[Tensor, int]:
    """A tensor and one of its axes. For None, that is the one axis of the flattened tensor."""
    x = as_tensor(a)
    x = shapes.flatten(x) if axis is None or not x.ndim else x
    return x, as_axis(0 if axis is None else axis, x.ndim)


def as_indices(value: Any) -> Tensor:
    """Integers or bools as int64. An empty list counts as one of integers."""
    if (x := as_tensor(value)).dtype.kind not in "biu" and x.shape != (0,):
        raise Raised(f"TypeError: expected integers, found {x}")
    return cast(x, INT64)


def as_real(value: Any, dtype: DType | None = None) -> Tensor:
    if (x := as_tensor(value)).dtype.kind == "c":
        raise Refusal("this takes no complex numbers; work on .real and .imag")
    return x if dtype is None else cast(x, dtype)


def as_vector(value: Any) -> Tensor:
    if (x := as_tensor(value)).ndim != 1:
        raise Raised(f"ValueError: expected an array with one axis, found {x}")
    return x


def as_target(value: Any) -> Array:
    """The array that a function changes."""
    if not isinstance(value := definite(value), Array):
        raise Raised(f"TypeError: expected an array to change, found {describe(value)}")
    return value


def one_of(value: Any, what: str, *choices: Any) -> Any:
    if (found := as_constant(value, what)) not in choices:
        raise Refusal(f"jit does not know {found!r} as {what}; use {' or '.join(map(repr, choices))}")
    return found


def sliced(x: Tensor, axis: int, *bounds: Length | None) -> Tensor:
    """As `x[start:stop:step]` on one axis."""
    return at(x, *[ALL] * axis, slice(*bounds))


def kept(result: Tensor, axes: Sequence[int], keepdims: Any) -> Tensor:
    """A reduction's result, with a length of 1 for each reduced axis if `keepdims` asks for that."""
    return shapes.unsqueeze(result, axes) if as_constant(keepdims, "keepdims") else result


def count_from(x: Operand) -> Length:
    """An integer as a length, which is 0 for a negative one."""
    return shapes.as_length(maximum(x, 0))


def positions(x: Tensor, axis: int) -> Tensor:
    """The index on one axis of each element, in a shape that broadcasts to the tensor's."""
    return shapes.on_axis(shapes.arange(0, shapes.length(x, axis)), axis, x.ndim)


def integer_slice(part: slice) -> slice:
    """A slice whose bounds are integers or None."""
    return slice(*(n if n is None else as_index(n) for n in (part.start, part.stop, part.step)))


def index_items(index: Any) -> list[Any]:
    """The items of an array's subscript, with tensors for its arrays and lists."""

    def one(item: Any) -> Any:
        if isinstance(item, slice):
            return integer_slice(item)
        if item is None or item is Ellipsis:
            return item
        x = as_operand(item)
        if isinstance(x, Variant):
            return cast(x, INT64) if x.dtype.kind in "iu" else as_index(x)
        return cast(x, INT64) if isinstance(x, Tensor) and x.shape == (0,) and not isinstance(item, Array) else x

    return list(map(one, index if isinstance(index := definite(index), tuple) else [index]))
