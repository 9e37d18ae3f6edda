"""NumPy's means, spreads and quantiles, and the reductions that skip NaN."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from cudaep._dtypes import FLOAT32, FLOAT64, INT64
from cudaep._jit.library.arrays import reductions
from cudaep._jit.library.arrays.reductions import all_, any_, axes_of, count_of, mask_for, sum_, with_axes_last
from cudaep._jit.library.arrays.sorting import arg_extreme, in_order, take_along_axis
from cudaep._jit.library.operands import count_from, kept, one_of
from cudaep._jit.library.registry import implements
from cudaep._jit.objects.conversion import as_constant, as_dtype, as_index, as_operand, as_tensor
from cudaep._jit.tensors import matrices, shapes
from cudaep._jit.tensors.checks import require_all
from cudaep._jit.tensors.indexing import ALL, at
from cudaep._jit.tensors.tensor import (
    Operand,
    Tensor,
    apply,
    by_parts,
    cast,
    clamp,
    equal,
    is_nan,
    maximum,
    minimum,
    require,
    result_type,
    tensor,
    type_from,
    where,
)
from cudaep._jit.trace import Raised, Refusal


def _divided(total: Tensor, count: Operand) -> Tensor:
    return by_parts(lambda part: part / cast(count, np.result_type(part.dtype, FLOAT32)), total)


def _count(x: Tensor, axis: Any, keepdims: Any, chosen: Any) -> Operand:
    if chosen is True:
        return count_of(shapes.lengths(x), axes_of(x, axis))
    return sum_(mask_for(chosen, x), axis, keepdims=keepdims)


@implements(np.mean, method="mean")
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False, where: Any = True) -> Tensor:
    x = as_tensor(a)
    dtype = type_from(np.mean, x, dtype=as_dtype(dtype))
    total = sum_(x, axis, FLOAT32 if dtype == np.float16 else dtype, keepdims=keepdims, where=where)
    return cast(_divided(total, _count(x, axis, keepdims, where)), dtype)


@implements(np.var, method="var")
def var(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False, where: Any = True
) -> Tensor:
    x = as_tensor(a)
    if (wanted := type_from(np.var, x, dtype=as_dtype(dtype))).kind != "f":
        raise Refusal("jit computes a variance in floats; leave out the dtype")
    require(not as_tensor(ddof).ndim, "ValueError: ddof must be one number")
    square = matrices.squared_magnitude(x - mean(x, axis, dtype, keepdims=True, where=where))
    freedom = maximum(tensor(_count(x, axis, keepdims, where)) - as_operand(ddof), 0)
    return cast(_divided(sum_(square, axis, dtype, keepdims=keepdims, where=where), freedom), wanted)


@implements(np.std, method="std")
def std(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False, where: Any = True
) -> Tensor:
    return apply(np.sqrt, var(a, axis, dtype, ddof=ddof, keepdims=keepdims, where=where))


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, returned: Any = False, *, keepdims: Any = False) -> Any:
    axes = axes_of(x := as_tensor(a), axis)
    if weights is None:
        result, total = mean(x, axis, keepdims=keepdims), tensor(_count(x, axis, keepdims, True))
    else:
        w = as_tensor(weights)
        if w.ndim == 1 < x.ndim and len(axes) == 1:
            w = shapes.on_axis(w, axes[0], x.ndim)
        elif w.ndim != x.ndim:
            raise Refusal(f"the weights {w} do not fit {x}; give them its shape, or that of one axis")
        for k in range(x.ndim) if as_tensor(weights).ndim == x.ndim else axes:
            shapes.require_equal(shapes.length(w, k), shapes.length(x, k), "ValueError: the weights differ in shape")
        dtype = type_from(np.average, x, None, w)
        total = sum_(w, axis, dtype, keepdims=keepdims)
        require(all_(total), "ZeroDivisionError: the weights sum to zero")
        result = sum_(cast(x, dtype) * cast(w, dtype), axis, keepdims=keepdims) / total
    if as_constant(returned, "returned"):
        return result, shapes.broadcast_to(cast(total, result.dtype), shapes.lengths(result))
    return result


@implements(np.cov)
def cov(m: Any, y: Any = None, rowvar: Any = True, bias: Any = False, ddof: Any = None) -> Tensor:
    def variables(given: Any) -> Tensor:
        if not 0 < (x := as_tensor(given)).ndim < 3:
            raise Raised(f"ValueError: expected one or two axes, found {x}")
        x = cast(x, np.result_type(x.dtype, FLOAT64))
        return at(x, None) if x.ndim == 1 else x if as_constant(rowvar, "rowvar") else shapes.transpose(x, [1, 0])

    x = shapes.concatenate([variables(each) for each in (m, y) if each is not None], 0)
    x -= mean(x, 1, keepdims=True)
    products = matrices.product(x, matrices.swapped(matrices.conjugate(x)))
    lost = as_index(not as_constant(bias, "bias") if ddof is None else ddof)
    result = _divided(products, count_from(shapes.length(x, 1) - lost))
    is_single = as_constant(shapes.length(x, 0), "the number of variables") == 1
    return shapes.squeeze(result, [0, 1]) if is_single else result


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: Any = True) -> Tensor:
    if not (c := cov(x, y, rowvar)).ndim:
        return c / c
    spread = apply(np.sqrt, matrices.diagonal(c).real)
    return by_parts(lambda part: clamp(part / at(spread, ALL, None) / spread, -1, 1), c)


def _ranked(a: Any, axis: Any, skips_nan: bool) -> tuple[Tensor, Tensor, list[int]]:
    """The elements to reduce in order on a last axis, the last position that counts, and the axes that they had.

    Where a NaN is not to be skipped, it fills its row.
    """
    axes = axes_of(x := as_tensor(a), axis)
    rows = with_axes_last(x, axes)
    require(tensor(shapes.length(rows, -1)) > 0, "an empty array has no median and no quantile; test its size first")
    rows = in_order(rows, rows.ndim - 1)[0]
    if skips_nan:
        return rows, maximum(sum_(~is_nan(rows), -1, keepdims=True) - 1, 0), axes
    last = at(rows, ..., slice(-1, None))
    return where(is_nan(last), last, rows), shapes.full([1] * rows.ndim, shapes.length(rows, -1) - 1, INT64), axes


def _median(skips_nan: bool, a: Any, axis: Any = None, *, keepdims: Any = False) -> Tensor:
    rows, last, axes = _ranked(a, axis, skips_nan)
    dtype = type_from(np.median, rows)
    low, high = (cast(take_along_axis(rows, k), np.result_type(dtype, FLOAT32)) for k in (last // 2, (last + 1) // 2))
    is_one = equal(last % 2, 0)
    result = shapes.squeeze(cast(where(is_one, low, (low + where(is_one, 0, high)) / 2), dtype), [-1])
    return kept(result, axes, keepdims)


_ROUNDINGS = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}


def _quantile(
    original: Any, a: Any, q: Any, axis: Any = None, *, method: Any = "linear", keepdims: Any = False
) -> Tensor:
    method, given = one_of(method, "the method", "linear", "midpoint", *_ROUNDINGS), tensor(as_operand(q))
    rows, last, axes = _ranked(a, axis, original.__name__.startswith("nan"))
    dtype = type_from(original, rows, given, method=method)
    share = cast(given, FLOAT64 if given.is_python else result_type(given, 1.0)) / (
        100 if "percentile" in original.__name__ else 1
    )
    require_all((share >= 0) & (share <= 1), "ValueError: a quantile must be in [0, 1], and a percentile in [0, 100]")
    position = minimum(cast(last, share.dtype) * shapes.flatten(share), last)

    def element(whole: Tensor) -> Tensor:
        return cast(take_along_axis(rows, minimum(cast(whole, INT64), last)), dtype)

    if method in _ROUNDINGS:
        result = element(apply(_ROUNDINGS[method], position))
    elif method == "linear" and given.dtype.kind in "iu" and "quantile" in original.__name__:
        result = element(position)
    else:
        below = apply(np.floor, position)
        low, high = element(below), element(below + 1)
        weight = cast(0.5 * (position > below) if method == "midpoint" else position - below, dtype)
        result = where(weight < 0.5, low + (high - low) * weight, high - (high - low) * (1 - weight))
    result = shapes.reshape(shapes.move_axis(result, -1, 0), [*shapes.lengths(share), *shapes.lengths(rows)[:-1]])
    return kept(result, [k + share.ndim for k in axes], keepdims)


implements(np.median)(functools.partial(_median, False))
implements(np.nanmedian)(functools.partial(_median, True))
for _original in (np.quantile, np.percentile, np.nanquantile, np.nanpercentile):
    implements(_original)(functools.partial(_quantile, _original))


def _filled(a: Any, fill: float) -> Tensor:
    """With a number in the place of each NaN."""
    return where(is_nan(x), fill, x) if (x := as_tensor(a)).dtype.kind in "fc" else x


def _nan_total(function: Any, fill: int, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    return function(_filled(a, fill), axis, dtype, keepdims=keepdims)


def _nan_extreme(function: Any, fill: float, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    x, result = as_tensor(a), function(_filled(a, fill), axis, keepdims=keepdims)
    return where(all_(is_nan(x), axis, keepdims=keepdims), math.nan, result) if x.dtype.kind in "fc" else result


def _nan_position(op_type: str, fill: float, a: Any, axis: Any = None, *, keepdims: Any = False) -> Tensor:
    require_all(any_(~is_nan(as_tensor(a)), axis), "ValueError: a slice is empty or all NaN")
    return arg_extreme(op_type, _filled(a, fill), axis, keepdims=keepdims)


@implements(np.nanmean)
def nanmean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Tensor:
    return mean(a, axis, dtype, keepdims=keepdims, where=~is_nan(as_tensor(a)))


@implements(np.nanvar)
def nanvar(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Tensor:
    is_there = ~is_nan(x := as_tensor(a))
    result = var(x, axis, dtype, ddof=ddof, keepdims=keepdims, where=is_there)
    is_defined = sum_(is_there, axis, keepdims=keepdims) > as_operand(ddof)
    return where(is_defined, result, math.nan) if x.dtype.kind in "fc" else result


@implements(np.nanstd)
def nanstd(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Tensor:
    return apply(np.sqrt, nanvar(a, axis, dtype, ddof=ddof, keepdims=keepdims))


implements(np.nansum)(functools.partial(_nan_total, sum_, 0))
implements(np.nanprod)(functools.partial(_nan_total, reductions.prod, 1))
implements(np.nanmax)(functools.partial(_nan_extreme, reductions.max_, -math.inf))
implements(np.nanmin)(functools.partial(_nan_extreme, reductions.min_, math.inf))
implements(np.nanargmax)(functools.partial(_nan_position, "ArgMax", -math.inf))
implements(np.nanargmin)(functools.partial(_nan_position, "ArgMin", math.inf))
implements(np.nancumsum)(lambda a, axis=None, dtype=None: reductions.cumsum(_filled(a, 0), axis, dtype))
implements(np.nancumprod)(lambda a, axis=None, dtype=None: reductions.cumprod(_filled(a, 1), axis, dtype))
