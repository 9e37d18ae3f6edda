"""NumPy's functions that make arrays, and those that tell their shapes and types."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from cudaep._dtypes import FLOAT64, INT64, DType
from cudaep._jit.library.arrays.movement import at_least, diagonal, expand_dims
from cudaep._jit.library.operands import as_axes, as_axis, as_vector, one_of
from cudaep._jit.library.registry import NUMERIC, attribute, implements, method
from cudaep._jit.objects.arrays import Array, Buffer, OnHost, overlapping
from cudaep._jit.objects.conversion import (
    as_array,
    as_constant,
    as_dtype,
    as_index,
    as_lengths,
    as_operand,
    as_tensor,
    truth,
)
from cudaep._jit.objects.unions import definite
from cudaep._jit.tensors import indexing, shapes
from cudaep._jit.tensors.shapes import Length
from cudaep._jit.tensors.tensor import (
    Number,
    Tensor,
    apply,
    cast,
    equal,
    maximum,
    python_number,
    require,
    result_type,
    tensor,
    where,
)
from cudaep._jit.trace import Raised, Refusal


def _is_c_ordered(like: Any, order: Any = "K") -> bool:
    order = one_of(order, "the order", "C", "F", "K")
    return bool(order == "C" or (order == "K" and (not isinstance(like, Array) or like.is_c_ordered)))


def _or(dtype: Any, default: DType) -> DType:
    return default if (given := as_dtype(dtype)) is None else given


@implements(np.full, folds=False)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Buffer:
    fill = as_tensor(fill_value, as_dtype(dtype))
    return Buffer(shapes.full(as_lengths(shape), fill, fill.dtype), one_of(order, "the order", "C", "F") == "C")


@implements(np.full_like, folds=False)
def full_like(a: Any, fill_value: Any, dtype: Any = None, order: Any = "K", *, shape: Any = None) -> Buffer:
    x = as_tensor(a)
    sizes = shapes.lengths(x) if shape is None else as_lengths(shape)
    return Buffer(shapes.full(sizes, as_operand(fill_value), _or(dtype, x.dtype)), _is_c_ordered(a, order))


def _filled(fill: int, shape: Any, dtype: Any = None, order: Any = "C") -> Buffer:
    return full(shape, fill, _or(dtype, FLOAT64), order)


def _filled_like(fill: int, a: Any, dtype: Any = None, order: Any = "K", *, shape: Any = None) -> Buffer:
    return full_like(a, fill, dtype, order, shape=shape)


implements(np.zeros, np.empty, folds=False)(functools.partial(_filled, 0))
implements(np.ones, folds=False)(functools.partial(_filled, 1))
implements(np.zeros_like, np.empty_like, folds=False)(functools.partial(_filled_like, 0))
implements(np.ones_like, folds=False)(functools.partial(_filled_like, 1))


def _serves(a: Any, dtype: Any) -> bool:
    """Whether a value is an array that needs no conversion."""
    return isinstance(a, Array) and _or(dtype, a.read().dtype) == a.read().dtype


@implements(np.asarray, np.asanyarray, folds=False)
def asarray(a: Any, dtype: Any = None) -> Array:
    return as_array(a) if _serves(a := definite(a), dtype) else Buffer(as_tensor(a, as_dtype(dtype)), _is_c_ordered(a))


@implements(np.ascontiguousarray, folds=False)
def ascontiguousarray(a: Any, dtype: Any = None) -> Array:
    if not _serves(a := definite(a), dtype):
        return at_least(1, Buffer(as_tensor(a, as_dtype(dtype))))
    return at_least(1, a if a.is_contiguous else overlapping(a.read(), a.buffer, is_c_ordered=True))


@implements(np.array, folds=False)
def array(object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", ndmin: Any = 0) -> Array:
    copy, ndmin = as_constant(copy, "copy"), as_constant(ndmin, "ndmin")
    require(not isinstance(copy, str), "ValueError: copy must be True, False or None")
    if not copy and _serves(object := definite(object), dtype):
        one_of(order, "the order without a copy", "K")
        result = object
    else:
        require(copy is not False, "ValueError: this needs a copy; use np.asarray")
        result = Buffer(as_tensor(object, as_dtype(dtype)), _is_c_ordered(object, order))
    return expand_dims(result, tuple(range(ndmin - result.read().ndim)))


implements(np.copy, folds=False)(lambda a, order="K": array(a, order=order))
method(NUMERIC, "copy")(lambda a, order="C": array(a, order=order) if isinstance(a, Array) else a)


@method(NUMERIC, "get")
def copy_to_host(a: Any) -> Array:
    """CuPy's `get` and `asnumpy`."""
    return OnHost(array(a, order="C"))


implements(copy_to_host, folds=False)(copy_to_host)


@implements(np.astype, method="astype", folds=False)
def astype(x: Any, dtype: Any, *, copy: Any = True) -> Any:
    if isinstance(x, Array):
        return array(x, _or(dtype, FLOAT64), copy=as_constant(copy, "copy") or None)
    return cast(as_tensor(x), _or(dtype, FLOAT64))


implements(np.shape, folds=False)(lambda a: shapes.lengths(as_tensor(a)))
implements(np.ndim, folds=False)(lambda a: as_tensor(a).ndim)
implements(np.iscomplexobj, folds=False)(lambda x: as_tensor(x).dtype.kind == "c")
implements(np.isrealobj, folds=False)(lambda x: as_tensor(x).dtype.kind != "c")
attribute(NUMERIC, "nbytes")(lambda a: shapes.product([*shapes.lengths(x := as_tensor(a)), x.dtype.itemsize]))


@implements(np.size, folds=False)
def size(a: Any, axis: Any = None) -> Length:
    x = as_tensor(a)
    return shapes.product([shapes.length(x, k) for k in as_axes(axis, x.ndim)])


@implements(np.result_type)
def result_type_(*given: Any) -> DType:
    return result_type(
        *(as_operand(x) if isinstance(x, Array | Tensor | Number) else cast(0, _or(x, FLOAT64)) for x in given)
    )


def _limits(kind: Callable[[Any], Any], given: Any, /) -> Any:
    try:
        return kind(result_type_(given))
    except ValueError as error:
        raise Raised.like(error) from None


for _kind in (np.finfo, np.iinfo):
    implements(_kind)(functools.partial(_limits, _kind))


def _offsets(rows: Any, columns: Any) -> Tensor:
    """How far each element of a matrix is above the diagonal."""
    height, width = shapes.checked([as_index(rows), as_index(rows if columns is None else columns)])
    return shapes.arange(0, width) - shapes.unsqueeze(shapes.arange(0, height), [1])


@implements(np.eye, folds=False)
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Tensor:
    return cast(equal(_offsets(N, M), as_index(k)), _or(dtype, FLOAT64))


implements(np.identity, folds=False)(lambda n, dtype=None: eye(n, dtype=dtype))


@implements(np.tri, folds=False)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Tensor:
    return cast(_offsets(N, M) <= as_index(k), _or(dtype, FLOAT64))


def _triangle(compare: np.ufunc, m: Any, k: Any = 0) -> Tensor:
    require((x := as_tensor(m)).ndim > 0, "TypeError: a scalar has no triangle")
    offsets = _offsets(shapes.length(x, max(-2, -x.ndim)), shapes.length(x, -1))
    return where(apply(compare, offsets, as_index(k)), x, cast(0, x.dtype))


implements(np.tril)(functools.partial(_triangle, np.less_equal))
implements(np.triu)(functools.partial(_triangle, np.greater_equal))


@implements(np.diag, folds=False)
def diag(v: Any, k: Any = 0) -> Any:
    if (x := as_tensor(v)).ndim == 2:
        return diagonal(v, k)
    index, shift = shapes.arange(0, shapes.length(as_vector(x), 0)), tensor(as_index(k))
    zeros = shapes.full([shapes.as_length(shapes.length(x, 0) + abs(shift))] * 2, 0, x.dtype)
    key = indexing.parse([index + maximum(-shift, 0), index + maximum(shift, 0)], zeros)
    return indexing.put(zeros, replace(key, may_repeat=False), x)


@implements(np.arange)
def arange(start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None) -> Tensor:
    start, stop = (None, start) if stop is None else (start, stop)
    given = (0 if start is None else start, stop, 1 if step is None else step)
    first, end, stride = (shapes.scalar(tensor(as_operand(x)), "ValueError: arange takes scalars") for x in given)
    own = np.result_type(INT64, first.dtype, end.dtype, stride.dtype)
    if (dtype := _or(dtype, own)).kind == "b" or own.kind == "c":
        raise Refusal("jit has no range of bools or of complex numbers; convert one of real numbers")
    require(~equal(stride, 0), "ZeroDivisionError: the step is 0")
    # The difference of unsigned ends wraps around in NumPy too.
    if own == INT64 and dtype.kind in "iu" and result_type(first, end).kind != "u":
        return cast(shapes.arange(first, end, stride), dtype)
    span = python_number(end - first) if end.is_python and first.is_python else end - first
    count = cast(apply(np.ceil, span / stride), FLOAT64)
    require(abs(count) < 2.0**62, "ValueError: arange cannot compute the length")
    numbers = cast(shapes.arange(0, cast(maximum(count, 0), INT64)), dtype)
    # NumPy steps by the difference of the first two elements, as rounded.
    return cast(first, dtype) + numbers * (cast(first + stride, dtype) - cast(first, dtype))


@implements(np.linspace)
def linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: Any = True, retstep: Any = False, dtype: Any = None, axis: Any = 0
) -> Any:
    own, count = result_type(as_operand(start), as_operand(stop), 1.0), as_index(num)
    require(tensor(count) >= 0, "ValueError: the number of samples must not be negative")
    first, last, parts = as_tensor(start, own), as_tensor(stop, own), count - cast(truth(endpoint), INT64)
    step = (last - first) / cast(maximum(parts, 1), own)
    index = shapes.on_axis(shapes.arange(0, count), 0, step.ndim + 1)
    result = where(equal(index, parts) & (parts > 0), last, cast(index, own) * step + first)
    result = apply(np.floor, result) if _or(dtype, own).kind in "iu" else result
    k = as_axis(axis, result.ndim)
    made = Buffer(shapes.move_axis(cast(result, _or(dtype, own)), 0, k), is_c_ordered=not k)
    return (made, where(parts > 0, step, math.nan)) if as_constant(retstep, "retstep") else made


@implements(np.logspace)
def logspace(start: Any, stop: Any, num: Any = 50, endpoint: Any = True, base: Any = 10.0, dtype: Any = None) -> Tensor:
    if as_tensor(base).ndim:
        raise Refusal("jit takes one base; write base ** np.linspace(...)")
    return as_tensor(as_operand(base) ** as_tensor(linspace(start, stop, num, endpoint)), as_dtype(dtype))
