"""NumPy's functions that make arrays."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from cudaep._dtypes import INT64
from cudaep._jit.library.registry import NUMERIC, implements, method
from cudaep._jit.objects.arrays import Array, Buffer
from cudaep._jit.objects.conversion import as_constant, as_dtype, as_index, as_lengths, as_operand, as_tensor
from cudaep._jit.objects.unions import definite
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.tensor import Tensor, apply, cast, equal, maximum, require, tensor


def _is_c_ordered(like: Any) -> bool:
    return not isinstance(like, Array) or like.is_c_ordered


@implements(np.full, folds=False)
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Buffer:
    fill = as_tensor(fill_value, as_dtype(dtype))
    return Buffer(shapes.full(as_lengths(shape), fill, fill.dtype))


@implements(np.full_like, folds=False)
def full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Buffer:
    x = as_tensor(a)
    sizes = shapes.lengths(x) if shape is None else as_lengths(shape)
    return Buffer(
        shapes.full(sizes, as_operand(fill_value), x.dtype if dtype is None else as_dtype(dtype)), _is_c_ordered(a)
    )


def _filled(fill: int, shape: Any, dtype: Any = float) -> Buffer:
    return full(shape, fill, float if dtype is None else dtype)


def _filled_like(fill: int, a: Any, dtype: Any = None, *, shape: Any = None) -> Buffer:
    return full_like(a, fill, dtype, shape=shape)


implements(np.zeros, np.empty, folds=False)(functools.partial(_filled, 0))
implements(np.ones, folds=False)(functools.partial(_filled, 1))
implements(np.zeros_like, np.empty_like, folds=False)(functools.partial(_filled_like, 0))
implements(np.ones_like, folds=False)(functools.partial(_filled_like, 1))


@implements(np.asarray, np.asanyarray, folds=False)
def asarray(a: Any, dtype: Any = None) -> Array:
    if isinstance(a := definite(a), Array) and (dtype is None or as_dtype(dtype) == a.read().dtype):
        return a
    return Buffer(as_tensor(a, as_dtype(dtype)), _is_c_ordered(a))


@implements(np.array, folds=False)
def array(object: Any, dtype: Any = None, *, copy: Any = True, ndmin: Any = 0) -> Array:
    x, ndmin = as_tensor(object, as_dtype(dtype)), as_constant(ndmin, "ndmin")
    if not as_constant(copy, "copy") and x.ndim >= ndmin:
        return asarray(object, dtype)
    return Buffer(shapes.unsqueeze(x, range(ndmin - x.ndim)), _is_c_ordered(object))


implements(np.copy, folds=False)(lambda a: array(a))


@method(NUMERIC, "copy")
def copy(a: Any) -> Any:
    return Buffer(a.read()) if isinstance(a, Array) else a


@implements(np.astype, method="astype", folds=False)
def astype(x: Any, dtype: Any, *, copy: Any = True) -> Any:
    return array(x, dtype, copy=copy) if isinstance(x, Array) else as_tensor(as_tensor(x), as_dtype(dtype))


@implements(np.eye)
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Tensor:
    rows, columns = shapes.arange(0, as_index(N)), shapes.arange(0, as_index(N if M is None else M))
    return as_tensor(equal(shapes.unsqueeze(rows, [1]) + as_index(k), columns), as_dtype(dtype))


implements(np.identity)(lambda n, dtype=float: eye(n, dtype=dtype))


@implements(np.arange)
def arange(start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None) -> Tensor:
    start, stop = (None, start) if stop is None else (start, stop)
    first, end, stride = (
        tensor(as_operand(x)) for x in (0 if start is None else start, stop, 1 if step is None else step)
    )
    own = np.result_type(INT64, first.dtype, end.dtype, stride.dtype)
    dtype = own if dtype is None else as_dtype(dtype)
    require(~equal(stride, 0), "ZeroDivisionError: the step is 0")
    if own == INT64 and dtype.kind in "iu":
        return cast(shapes.arange(first, end, stride), dtype)
    count = apply(np.ceil, (end - first) / stride)
    require(abs(count) < 2.0**62, "ValueError: arange cannot compute the length")
    positions = cast(shapes.arange(0, cast(maximum(count, 0), INT64)), dtype)
    # NumPy steps by the difference of the first two elements, as rounded.
    return cast(first, dtype) + positions * (cast(first + stride, dtype) - cast(first, dtype))
