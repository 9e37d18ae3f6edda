"""Random choices from an array, and random orders of it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cudaep._dtypes import FLOAT64, INT64, UINT64
from cudaep._jit.control.writes import store
from cudaep._jit.library.arrays.reductions import cumsum
from cudaep._jit.library.arrays.sorting import argsort, in_order, searchsorted, take_along_axis
from cudaep._jit.library.arrays.transcendental import log
from cudaep._jit.library.operands import as_axis
from cudaep._jit.library.random.distributions import Sizes, as_drawn, as_parameter, exponentials, sizes_for, up_to
from cudaep._jit.library.random.streams import Stream, draws
from cudaep._jit.library.registry import into
from cudaep._jit.objects.arrays import Array, Buffer
from cudaep._jit.objects.conversion import as_constant, as_index, as_tensor, describe
from cudaep._jit.objects.unions import definite
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.checks import require_all
from cudaep._jit.tensors.indexing import take
from cudaep._jit.tensors.matrices import total
from cudaep._jit.tensors.shapes import Length
from cudaep._jit.tensors.tensor import Tensor, cast, equal, maximum, one_for_zero, require, tensor, where
from cudaep._jit.trace import Raised, Refusal

_MOST_COMPARED = 32
"""With up to so many weights, it costs less to compare a number with each of their sums than to bisect."""


def _order(stream: Stream, count: Length) -> Tensor:
    return argsort(stream.uniform([count]))


def _weighted(stream: Stream, sizes: Sizes, p: Tensor) -> Tensor:
    """Positions in `p`, each with its probability."""
    sums, count = cumsum(p), shapes.length(p, 0)
    target = stream.uniform(sizes) * take(sums, -1, 0)
    if not sizes or (isinstance(count, int) and count <= _MOST_COMPARED):
        return total(cast(sums <= shapes.unsqueeze(target, [-1]), INT64), [-1])
    return searchsorted(sums, target, "right")


def _probabilities(given: Any, count: Length) -> Tensor:
    p, dtype = as_parameter(given), as_tensor(given).dtype
    if p.ndim != 1:
        raise Raised("ValueError: p must be 1-dimensional")
    shapes.require_equal(shapes.length(p, 0), count, "ValueError: a and p must have the same size")
    require_all(p >= 0, "ValueError: the probabilities are negative or NaN")
    slack = float(np.finfo(dtype if dtype.kind == "f" else FLOAT64).eps) ** 0.5
    require(abs(total(p, [0]) - 1) <= slack, "ValueError: the probabilities do not sum to 1")
    return p


@draws("choice")
def choice(
    stream: Stream, a: Any, size: Any = None, replace: Any = True, p: Any = None, axis: Any = 0, shuffle: Any = True
) -> Any:
    items, sizes = as_tensor(a), sizes_for(size)
    axis = as_axis(axis, items.ndim) if items.ndim else 0
    count, taken = shapes.length(items, axis) if items.ndim else as_index(a), shapes.product(sizes)
    require((tensor(count) > 0) | equal(taken, 0), "ValueError: there is nothing to choose from")
    p = None if p is None else _probabilities(p, count)
    if as_constant(replace, "replace") or not sizes:
        last = cast(maximum(tensor(count) - 1, 0), UINT64)
        chosen = cast(up_to(stream, sizes, last), INT64) if p is None else _weighted(stream, sizes, p)
    else:
        most = count if p is None else total(cast(p > 0, INT64), [0])
        require(tensor(taken) <= most, "ValueError: the sample is larger than the population, and replace is False")
        # Those that win a race of exponential waiting times are as if drawn one after another.
        if p is None:
            keys = stream.uniform([count])
        else:
            keys = log(exponentials(stream, [count])) - where(p > 0, log(one_for_zero(p)), -math.inf)
        chosen = shapes.reshape(in_order(keys, 0, taken)[1], sizes)
    if not items.ndim:
        return as_drawn(chosen, size)
    return take(items, chosen, axis) if size is None else Buffer(take(items, chosen, axis))


@draws("permutation")
def permutation(stream: Stream, x: Any, axis: Any = 0) -> Tensor:
    if not (items := as_tensor(x)).ndim:
        count: Length = maximum(as_index(x), 0)
        return _order(stream, count)
    count = shapes.length(items, axis := as_axis(axis, items.ndim))
    return take(items, _order(stream, count), axis)


@draws("shuffle")
def shuffle(stream: Stream, x: Any, axis: Any = 0) -> None:
    if not (isinstance(x := definite(x), Array) and x.read().ndim):
        raise Refusal(f"jit cannot shuffle {describe(x)}; use an array")
    store(x, permutation(stream, x, axis))


@draws("permuted")
def permuted(stream: Stream, x: Any, *, axis: Any = None, out: Any = None) -> Any:
    items, axis = as_tensor(x), as_constant(axis, "the axis")
    if axis is None:
        result = shapes.reshape(permutation(stream, shapes.flatten(items)), shapes.lengths(items))
    else:
        result = take_along_axis(items, argsort(stream.uniform(shapes.lengths(items)), axis), axis)
    return result if out is None else into(out, result)
