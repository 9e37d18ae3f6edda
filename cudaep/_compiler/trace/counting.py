"""Sums over all pairs, by which exporters write what ONNX has no operator for.

Counting the elements that are less than each query is `searchsorted` or `bucketize`, and becomes a sort and a binary
search. Summing a one-hot matrix is `bincount` or `segment_sum`, and becomes a scatter.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cudaep import _primitives as p
from cudaep._compiler.trace import views
from cudaep._compiler.trace.builder import Builder
from cudaep._compiler.trace.folding import compact
from cudaep._compiler.trace.ir import Op
from cudaep._compiler.trace.rewrites import is_all
from cudaep._dtypes import BOOL, FLOAT64, FLOATS, INT32, INT64, INTEGERS, UINT64
from cudaep._primitives import Tensor, dims

_PAIRS_PER_KEY, _PAIRS_PER_PROBE = 128, 16
"""How many pairs are compared in the time that sorting takes for a key, and that a search takes for a probe."""

_FEWEST_TERMS, _FEWEST_BINS = 64, 64
_LONGEST_SPELLING = 6


class _Comparison(NamedTuple):
    """A tensor that is 1 where `op(left, right)` holds and 0 elsewhere, or if `is_negated` the other way round."""

    op: str
    left: Op
    right: Op
    is_negated: bool


def pair_sum(builder: Builder, x: Op, axes: tuple[int, ...]) -> Tensor | None:
    """The sum of `x` along `axes`, which are kept, if it is one of those that need not visit every pair."""
    if x.rank == len(axes) or not dims.is_static(x.shape) or dims.product(x.shape[k] for k in axes) < _FEWEST_TERMS:
        return None
    how, args = _operation(builder, x)
    if found := _comparison(builder, x):
        return _bin_sums(builder, found, None, axes, x) if found.op == "equal" else _counts(builder, found, axes, x)
    if how == "where" and is_all(args[2], 0) and (found := _comparison(builder, args[0])):
        return _bin_sums(builder, found, args[1], axes, x)
    for factor, weights in (args, args[::-1]) if how == "multiply" else ():
        if found := _comparison(builder, factor):
            return _bin_sums(builder, found, weights, axes, x, is_product=True)
    return None


def _operation(builder: Builder, x: Op) -> tuple[str | None, Sequence[Op]]:
    """The elementwise primitive that gives `x`, and its operands in `x`'s shape."""
    if x.base.kind != "map":
        return None, ()
    if x.kind != "view":
        return x.detail, x.args
    return x.base.detail, [views.view(builder, arg, x.shape, x.detail.axes, x.detail.offsets) for arg in x.base.args]


def _comparison(builder: Builder, x: Op) -> _Comparison | None:
    is_negated = False
    for _ in range(_LONGEST_SPELLING):
        how, args = _operation(builder, x)
        if how in ("less", "less_equal", "equal") and args[0].dtype != BOOL:
            return _Comparison(how, args[0], args[1], is_negated)
        if (how == "invert" and x.dtype == BOOL) or (how == "where" and is_all(args[1], 0) and is_all(args[2], 1)):
            is_negated = not is_negated
        elif how != "cast" and not (how == "where" and is_all(args[1], 1) and is_all(args[2], 0)):
            return None
        x = args[0]
    return None


def _once(builder: Builder, x: Op, axes: set[int]) -> Op:
    """The first element along `axes`, which are kept."""
    shape = tuple(1 if axis in axes else dim for axis, dim in enumerate(x.shape))
    return views.view(builder, x, shape, views.identity_axes(shape))


def _counts(builder: Builder, found: _Comparison, axes: tuple[int, ...], x: Op) -> Tensor | None:
    """For each query, how many keys compare so with it."""
    axis, *others = (axis for axis in axes if x.shape[axis] != 1)
    keys_are_left = axis in views.repeated_axes(found.right)
    keys, queries = (found.left, found.right) if keys_are_left else (found.right, found.left)
    shared = views.repeated_axes(keys)
    if others or axis in shared or axis not in views.repeated_axes(queries):
        return None
    length, searches = int(x.shape[axis]), math.prod(int(x.shape[k]) for k in shared)
    sorting = _PAIRS_PER_KEY * length if keys.value is None else 0
    if length * searches <= sorting + _PAIRS_PER_PROBE * searches * length.bit_length() or length >= 2**31:
        return None
    keys, queries = _once(builder, keys, shared), _once(builder, queries, {axis})
    counts: Tensor
    if keys_are_left:
        counts = _search(_sorted(keys, axis), axis, found.op, queries)
    else:
        # The keys beyond a query are those that are not before it, but no comparison with NaN holds.
        before = _search(_sorted(keys, axis), axis, "less" if found.op == "less_equal" else "less_equal", queries)
        numbers = p.reduce("add", p.cast(p.equal(keys, keys), INT32), [axis], keepdims=True)
        counts = p.where(p.is_nan(queries), 0, numbers - before) if keys.dtype in FLOATS else length - before
    return p.cast(length - counts if found.is_negated else counts, x.dtype)


def _along(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """The elements of `x` at `indices` along `axis`. Its other axes broadcast."""
    return p.gather(x, [indices if k == axis else p.positions(x.shape, k) for k in range(x.rank)])


def _sorted(keys: Op, axis: int) -> Tensor:
    """The keys in ascending order, with NaN last."""
    if keys.value is not None:
        return p.constant(np.sort(keys.value, axis))
    order = p.argsort(p.move_axis(keys, axis, -1), keys.shape[axis], descending=False)
    return _along(keys, axis, p.move_axis(order, -1, axis))


def _search(keys: Tensor, axis: int, op: str, queries: Tensor) -> Tensor:
    """How many of the sorted keys come before each query. All searches take the same steps, so they vectorise."""
    found, open_places = p.full(queries.shape, 0, INT32), int(keys.shape[axis]) + 1
    while (half := open_places // 2) > 0:
        is_before = p.apply(op, _along(keys, axis, p.cast(found + (half - 1), INT64)), queries)
        found, open_places = found + p.cast(is_before, INT32) * half, open_places - half
    return found


def _bins(x: Op) -> tuple[int, int] | None:
    """The axis along which `x` counts up while it repeats along all others, and its first value."""
    varying = [axis for axis, dim in enumerate(x.shape) if dim != 1 and axis not in views.repeated_axes(x)]
    if len(varying) != 1 or x.dtype not in INTEGERS - {UINT64}:
        return None
    if x.kind == "view" and x.base.kind == "iota" and isinstance(first := x.detail.offsets[0], int):
        return (varying[0], first) if x.detail.axes[varying[0]] == (0, 1) else None
    steps = None if x.value is None else views.affine_steps(compact(x.value).reshape(-1).astype(INT64))
    return (varying[0], steps[0]) if steps and steps[1] == [1] else None


def _bin_sums(
    builder: Builder, found: _Comparison, weights: Op | None, axes: tuple[int, ...], x: Op, is_product: bool = False
) -> Tensor | None:
    """For each bin, the sum of the weights whose label it is. With `is_product`, the others are multiplied by 0."""
    if found.op != "equal" or found.is_negated:
        return None
    labels, bins = (found.left, _bins(found.right)) if _bins(found.right) else (found.right, _bins(found.left))
    if bins is None:
        return None
    (axis, first), count = bins, x.shape[bins[0]]
    if axis in axes or count < _FEWEST_BINS or axis not in views.repeated_axes(labels):
        return None
    if weights is not None and axis not in views.repeated_axes(weights):
        return None
    label = p.cast(_once(builder, labels, {axis}), INT64)
    # Labels of no bin go to a spare one at the end.
    place = p.where((label >= first) & (label < first + count), label - first, count)
    kept = [k for k in range(x.rank) if k not in axes]
    indices = [place if k == axis else p.positions(label.shape, k) for k in kept]

    def sums(terms: Tensor) -> Tensor:
        zeros = p.full([count + 1 if k == axis else x.shape[k] for k in kept], 0, terms.dtype)
        return p.narrow(p.unsqueeze(p.scatter(zeros, indices, terms, "add"), axes), axis, 0, count)

    if weights is None:
        return p.cast(sums(p.full(label.shape, 1, INT64)), x.dtype)
    terms = _once(builder, weights, {axis})
    total = sums(p.cast(terms, FLOAT64 if x.dtype in FLOATS else INT64))
    if is_product and x.dtype in FLOATS:
        # An infinity or a NaN times 0 makes NaN of every bin but its own.
        spoils = p.cast(~(p.apply("absolute", terms) < math.inf), INT64)
        total = p.where(sums(spoils) < p.reduce("add", spoils, axes, keepdims=True), math.nan, total)
    return p.cast(total, x.dtype)
