"""NumPy's functions that find, count and bin elements."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from cudaep._dtypes import FLOAT64, INT64
from cudaep._jit.control.iteration import unpacked
from cudaep._jit.library.arrays.creation import linspace
from cudaep._jit.library.arrays.reductions import all_, any_, max_, min_, sum_
from cudaep._jit.library.arrays.sorting import in_order, searchsorted
from cudaep._jit.library.operands import along, as_indices, as_real, as_vector, one_of, sliced
from cudaep._jit.library.registry import implements
from cudaep._jit.objects.arrays import Array, Buffer
from cudaep._jit.objects.conversion import as_constant, as_index, as_lengths, as_operand, as_tensor, truth
from cudaep._jit.tensors import indexing, shapes
from cudaep._jit.tensors.checks import require_all
from cudaep._jit.tensors.indexing import take
from cudaep._jit.tensors.shapes import Length
from cudaep._jit.tensors.tensor import Tensor, apply, cast, clamp, equal, is_nan, require, result_type, tensor, where
from cudaep._jit.trace import Raised, Refusal, current


@implements(np.nonzero, method="nonzero")
def nonzero(a: Any) -> tuple[Tensor, ...]:
    if not (x := as_tensor(a)).ndim:
        raise Raised("ValueError: a scalar has no indices; use np.atleast_1d")
    return indexing.nonzero(x)


implements(np.flatnonzero)(lambda a: nonzero(shapes.flatten(as_tensor(a)))[0])
implements(np.argwhere)(lambda a: Buffer(shapes.stack(nonzero(a), 1), is_c_ordered=False))


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any) -> tuple[Tensor, ...]:
    rest, sizes, found = as_indices(indices), shapes.checked(as_lengths(shape)), []
    require_all((rest >= 0) & (rest < shapes.product(sizes)), "ValueError: an index is out of bounds for the shape")
    for size in sizes[::-1]:
        found.append(rest % size)
        rest //= size
    return tuple(found[::-1])


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise") -> Tensor:
    flat, sizes, mode = cast(0, INT64), as_lengths(dims), one_of(mode, "the mode", "raise", "wrap", "clip")
    count = math.prod((cast(size, FLOAT64) for size in sizes), start=cast(1, FLOAT64))
    require(count < 2.0**63, "ValueError: the shape has more elements than an int64 can count")
    for index, size in zip(map(as_indices, unpacked(multi_index, len(sizes))), sizes, strict=True):
        require(tensor(size) > 0, "ValueError: each length must be positive")
        if mode == "raise":
            require_all((index >= 0) & (index < size), "ValueError: an index is out of bounds for the shape")
        flat = flat * size + (index % size if mode == "wrap" else clamp(index, 0, size - 1))
    return flat


@implements(np.unique)
def unique(
    ar: Any, return_index: Any = False, return_inverse: Any = False, return_counts: Any = False, axis: Any = None
) -> Any:
    x, k = along(ar, axis)
    if x.ndim > 1 and x.dtype.kind == "f":
        require(~any_(is_nan(x)), "jit cannot tell unique rows that hold NaN; replace it with np.nan_to_num")
    values, *others = current().builder.node("Unique", [x.value], 4, axis=k).outputs
    first, inverse, counts = (Tensor(INT64, (None,), (each,)) for each in others)
    inverse = shapes.reshape(inverse, shapes.lengths(as_tensor(ar)) if axis is None else [shapes.length(x, k)])
    wanted = as_constant((return_index, return_inverse, return_counts), "what unique returns")
    more = list(itertools.compress([first, inverse, counts], wanted))
    result = Buffer(Tensor(x.dtype, (*x.shape[:k], None, *x.shape[k + 1 :]), (values,)), is_c_ordered=not k)
    return (result, *more) if more else result


@implements(np.isin)
def isin(element: Any, test_elements: Any, assume_unique: Any = False, invert: Any = False) -> Tensor:
    x, table = as_tensor(element), shapes.flatten(as_tensor(test_elements))
    may_match = ~is_nan(x)
    if {x.dtype.kind, table.dtype.kind} == {"i", "u"} and result_type(x, table).kind == "f":
        # No type holds both, but what they can share has the same bits in int64.
        x, table = cast(x, INT64), cast(table, INT64)
        may_match = x >= 0
    table = in_order(table, 0)[0]
    return ((searchsorted(table, x, "right") > searchsorted(table, x)) & may_match) ^ truth(invert)


def _tallied(count: Length, bins: Tensor, weights: Tensor) -> Tensor:
    zeros = shapes.full([count], 0, weights.dtype)
    return indexing.put(zeros, indexing.parse([bins], zeros), weights, "add")


def _weights(weights: Any, x: Tensor) -> Tensor:
    """One for each element, flattened."""
    if weights is None:
        return cast(1, INT64)
    w = as_tensor(weights)
    shapes.require_shape(w, shapes.lengths(x), "ValueError: the weights differ in shape from the array")
    return shapes.flatten(w)


@implements(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Tensor:
    bins, least = as_indices(as_vector(x)), as_index(minlength)
    require(all_(bins >= 0) & (least >= 0), "ValueError: bincount takes no negative numbers")
    count = shapes.as_length(max_(bins, initial=least - 1) + 1)
    return _tallied(count, bins, as_real(_weights(weights, bins), INT64 if weights is None else FLOAT64))


def _edges(x: Tensor, bins: Any, limits: Any) -> Tensor:
    if isinstance(bins, str):
        raise Refusal("jit cannot estimate the number of bins; give a number, or their edges")
    if (edges := as_tensor(bins)).ndim:
        edges = as_vector(edges)
        require(~any_(sliced(edges, 0, -1) > sliced(edges, 0, 1, None)), "ValueError: the bins must increase")
        return edges
    require(edges > 0, "ValueError: the number of bins must be positive")
    if limits is None:
        # For no elements NumPy takes 0 and 1.
        filled = shapes.concatenate([x, cast(shapes.arange(0, where(equal(shapes.size(x), 0), 2, 0)), x.dtype)], 0)
        low, high = min_(filled), max_(filled)
    else:
        low, high = (tensor(as_operand(each)) for each in unpacked(limits, 2))
    is_range = (low <= high) & apply(np.isfinite, low) & apply(np.isfinite, high)
    require(is_range, "ValueError: the range of the bins must be finite, and must increase")
    dtype, own = result_type(low, high, x), result_type(low, high, 1.0)
    margin = cast(where(equal(low, high), 0.5, 0), own)
    dtype = dtype if dtype.kind == "f" else FLOAT64
    edges = as_tensor(linspace(low - margin, high + margin, as_index(bins) + 1, dtype=dtype))
    require_all(sliced(edges, 0, -1) < sliced(edges, 0, 1, None), "ValueError: too many bins for the range")
    return edges


@implements(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> tuple[Any, Any]:
    x = shapes.flatten(given := as_real(a))
    edges = _edges(x, bins, range)
    # The last bin has both its edges. What is outside goes to two more bins.
    found = searchsorted(edges, x, "right") - equal(x, take(edges, -1, 0))
    if range is not None and not as_tensor(bins).ndim:
        low, high = map(as_operand, unpacked(range, 2))
        found = where(((x >= low) & (x <= high)) | equal(low, high), found, 0)
    counts = sliced(_tallied(shapes.as_length(shapes.length(edges, 0) + 1), found, _weights(weights, given)), 0, 1, -1)
    if as_constant(density, "density"):
        counts = counts / cast(sliced(edges, 0, 1, None) - sliced(edges, 0, -1), FLOAT64) / sum_(counts)
    return counts, bins if isinstance(bins, Array) and bins.read().ndim else edges


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: Any = False) -> Tensor:
    edges, side = as_vector(bins), "left" if as_constant(right, "right") else "right"
    before, after = sliced(edges, 0, -1), sliced(edges, 0, 1, None)
    is_rising = all_(before <= after)
    require(is_rising | all_(before >= after), "ValueError: the bins must increase or decrease")
    found = searchsorted(where(is_rising, edges, sliced(edges, 0, None, None, -1)), as_real(x), side)
    return where(is_rising, found, shapes.length(edges, 0) - found)
