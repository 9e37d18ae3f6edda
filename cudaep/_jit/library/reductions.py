"""NumPy's reductions."""

from __future__ import annotations

from typing import Any

import numpy as np

from cudaep._dtypes import BOOL, INT32
from cudaep._jit.library.registry import implements
from cudaep._jit.library.sorting import along
from cudaep._jit.objects.conversion import as_constant, as_dtype, as_tensor
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.tensor import Tensor, by_parts, cast, op, require, tensor


def axes_of(x: Tensor, axis: Any) -> list[int]:
    axis = as_constant(axis, "the axis")
    listed = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
    return sorted(shapes.normalize_axis(int(k), x.ndim) for k in listed)


def reduce(op_type: str, x: Tensor, axes: list[int], keepdims: Any = False) -> Tensor:
    if not axes:
        return x
    keeps = bool(as_constant(keepdims, "keepdims"))
    shape = tuple(1 if k in axes else n for k, n in enumerate(x.shape) if keeps or k not in axes)
    return op(op_type, x, shapes.integers(axes), shape=shape, keepdims=int(keeps))


@implements(np.sum, method="sum")
def sum_(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Tensor:
    x = as_tensor(a)
    x = cast(x, np.zeros(0, x.dtype).sum(dtype=as_dtype(dtype)).dtype)
    return by_parts(lambda part: reduce("ReduceSum", part, axes_of(x, axis), keepdims), x)


def _extreme(op_type: str, a: Any, axis: Any, keepdims: Any) -> Tensor:
    axes = axes_of(x := as_tensor(a), axis)
    for k in axes:
        require(tensor(shapes.length(x, k)) > 0, "ValueError: an empty array has no minimum and no maximum")
    return reduce(op_type, x, axes, keepdims)


implements(np.max, np.amax, method="max")(
    lambda a, axis=None, *, keepdims=False: _extreme("ReduceMax", a, axis, keepdims)
)
implements(np.min, np.amin, method="min")(
    lambda a, axis=None, *, keepdims=False: _extreme("ReduceMin", a, axis, keepdims)
)


@implements(np.any, method="any")
def any_(a: Any, axis: Any = None, *, keepdims: Any = False) -> Tensor:
    x = cast(as_tensor(a, BOOL), INT32)
    return reduce("ReduceMax", x, axes_of(x, axis), keepdims) > 0


@implements(np.all, method="all")
def all_(a: Any, axis: Any = None, *, keepdims: Any = False) -> Tensor:
    return ~any_(~as_tensor(a, BOOL), axis, keepdims=keepdims)


@implements(np.cumsum, method="cumsum")
def cumsum(a: Any, axis: Any = None, dtype: Any = None) -> Tensor:
    x, k = along(a, axis)
    x = cast(x, np.zeros(0, x.dtype).sum(dtype=as_dtype(dtype)).dtype)
    return shapes.moved("CumSum", x, tensor(k).value, shape=x.shape)
