"""NumPy's functions that rearrange elements: views, and copies."""

from __future__ import annotations

from typing import Any

import numpy as np

from cudaep._jit.control.iteration import unpacked
from cudaep._jit.library.registry import NUMERIC, attribute, implements, method
from cudaep._jit.objects.arrays import Array, Buffer, Transposed, reshaped
from cudaep._jit.objects.containers import Column, Columns, List
from cudaep._jit.objects.conversion import as_array, as_constant, as_lengths, as_tensor, joined
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.tensor import Tensor
from cudaep._jit.trace import Raised


@implements(np.transpose, np.permute_dims, folds=False)
def transpose(a: Any, axes: Any = None) -> Array:
    rank = (array := as_array(a)).read().ndim
    order = [shapes.normalize_axis(k, rank) for k in (range(rank)[::-1] if axes is None else as_constant(axes, "axes"))]
    if sorted(order) != list(range(rank)):
        raise Raised("ValueError: the axes do not match the array")
    return Transposed(array, order)


attribute(NUMERIC, "T")(lambda a: transpose(a) if isinstance(a, Array) else a)
method(NUMERIC, "transpose")(
    lambda a, *axes: transpose(a, (axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes) or None)
)


@implements(np.reshape, folds=False)
def reshape(a: Any, /, shape: Any) -> Array:
    return reshaped(as_array(a), as_lengths(shape))


method(NUMERIC, "reshape")(lambda a, *shape: reshape(a, shape[0] if len(shape) == 1 else shape))


@implements(np.ravel, method="ravel", folds=False)
def ravel(a: Any) -> Array:
    return reshaped(array := as_array(a), [shapes.size(array.read())])


method(NUMERIC, "flatten")(lambda a: Buffer(shapes.flatten(as_tensor(a))))


def _column(arrays: Any) -> Column | None:
    """The one column of a list of arrays whose length shows at run time."""
    items = arrays.contents() if isinstance(arrays, List) else None
    return (
        items.tree if isinstance(items, Columns) and isinstance(items.tree, Column) and items.tree.type.shape else None
    )


@implements(np.stack)
def stack(arrays: Any, axis: Any = 0) -> Tensor:
    axis = as_constant(axis, "the axis")
    if column := _column(arrays):
        return joined(column, axis, is_new_axis=True)
    if isinstance(arrays, List) and isinstance(arrays.contents(), Columns) and axis == 0:
        return as_tensor(arrays)
    return shapes.stack([as_tensor(x) for x in unpacked(arrays)], axis)


@implements(np.concatenate)
def concatenate(arrays: Any, /, axis: Any = 0) -> Tensor:
    axis = as_constant(axis, "the axis")
    if column := _column(arrays):
        return joined(column, axis, is_new_axis=False)
    tensors = [as_tensor(x) for x in unpacked(arrays)]
    return shapes.concatenate(tensors if axis is not None else list(map(shapes.flatten, tensors)), axis or 0)
