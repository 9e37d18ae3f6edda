"""Repeated indices in a scatter on a GPU, whose threads store in no order, though the last update must win.

All the updates for one element are replaced by the last of them, unless the indices are seen to be distinct.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from cudaep import _primitives as p
from cudaep._compiler.trace import rewrites, views
from cudaep._compiler.trace.builder import Builder
from cudaep._compiler.trace.folding import Folder, compact
from cudaep._compiler.trace.ir import PACK_LIMIT, Op, traced
from cudaep._compiler.trace.ranges import Ranges
from cudaep._dtypes import INT32, INT64, INTEGERS, HostArray, extremes
from cudaep._primitives import Tensor, dims

_Axes = frozenset[int]

_DEEPEST = 12


class Duplicates:
    """The analysis of which indices may be equal, and the rewrite for those that may."""

    def __init__(self, builder: Builder, folder: Folder, ranges: Ranges) -> None:
        self._builder, self._folder, self._ranges = builder, folder, ranges
        self._distinct: set[Op] = set()

    def declare_distinct(self, op: Op) -> None:
        """Note that the elements of each row of `op` differ."""
        self._distinct.add(op)

    def resolved(self, x: Op, given: Sequence[Op], indices: Sequence[Op], updates: Op) -> Op:
        """Updates that give the same in any order. `indices` are those `given`, broadcast and not negative."""
        shape = indices[0].shape
        axes = _long_axes(indices[0])
        if not axes or _follows(updates, indices, axes) or not (axes := self._racing(given, indices)):
            return updates
        if len(axes) == 1:
            return traced(self._last(x, indices, updates, *axes))
        rows = p.reshape(updates, (count := dims.product(shape), *x.shape[len(indices) :]))
        return traced(p.reshape(self._last(x, [p.reshape(i, [count]) for i in indices], rows, 0), updates.shape))

    def _last(self, x: Op, indices: Sequence[Tensor], updates: Tensor, axis: int) -> Tensor:
        """Each update's replacement, if only those along one axis may meet."""
        shape = indices[0].shape
        count = shape[axis]
        if dims.bounds(count)[1] <= PACK_LIMIT:
            last = p.positions(pairs := (*shape[: axis + 1], *shape[axis:]), axis + 1)
            for index in indices:
                last = p.where(p.equal(p.unsqueeze(index, [axis + 1]), p.unsqueeze(index, [axis])), last, 0)
            last = p.reduce("maximum", p.broadcast_to(last, pairs), [axis + 1])
        else:
            dtype = INT32 if dims.bounds(count)[1] < 2**31 or p.assume(count < 2**31) else INT64
            # Only the entries that are read get cleared, so the work does not grow with `x`.
            table = p.scatter(
                views.empty(self._builder, dtype, x.shape[: len(indices)]), indices, p.full(shape, 0, dtype)
            )
            order = p.broadcast_to(p.cast(p.positions(shape, axis), dtype), shape)
            last = p.cast(p.gather(p.scatter(table, indices, order, "maximum"), indices), INT64)
        return p.gather(updates, [last if k == axis else p.positions(shape, k) for k in range(len(shape))])

    def _racing(self, given: Sequence[Op], indices: Sequence[Op]) -> _Axes:
        """The axes along which two points with the same indices may differ."""
        axes = _long_axes(indices[0])
        constants = [found[0] for x in indices if (found := self._folder.values([x]))]
        # The indices as they were given show more, but -1 may be the same as a positive one.
        signed = _raveled([traced(p.broadcast_to(x, indices[0].shape)) for x in given], self._ranges)
        before = None
        while axes and axes != before:
            before, axes = axes, _among_constants(constants, axes) if constants else axes
            for x in signed:
                if (fewer := self._among(x, axes)) != axes and self._has_one_sign(x):
                    axes = fewer
        return axes

    def _has_one_sign(self, x: Op) -> bool:
        if (known := self._ranges.of(x)).low >= 0 or known.high < 0:
            return True
        # The check of the indices' range has found the same extremes.
        ends = p.to_dims(x) if x.kind == "pack" else rewrites.least_and_most(x)
        return p.assume(dims.any_of(dims.all_of(*(n >= 0 for n in ends)), dims.all_of(*(n < 0 for n in ends))))

    def _among(self, x: Op, axes: _Axes, depth: int = 0) -> _Axes:
        """Those of `axes` along which two equal elements may differ, if they differ along no others."""
        if not (axes := axes & _long_axes(x)) or depth == _DEEPEST or x.dtype not in INTEGERS:
            return axes
        if x.kind == "iota" or (x in self._distinct and axes == {x.rank - 1}):
            return frozenset()
        if x.value is not None:
            return _among_constants([x.value], axes)
        if x.kind == "pack":
            return frozenset() if self._are_apart(x.args) else axes
        if x.kind == "view":
            steps = {k: axis for k in axes if (axis := x.detail.axes[k]) and dims.equal(axis[1], 0) is False}
            sources = [axis[0] for k in axes if (axis := x.detail.axes[k])]
            if len(set(sources)) < len(sources) or len(steps) < len(sources):
                return axes
            inner = self._among(x.args[0], frozenset(sources), depth + 1)
            return frozenset(k for k in axes if k not in steps or steps[k][0] in inner)
        if x.kind in ("reshape", "dense"):
            return axes if self._among(x.args[0], _long_axes(x.args[0]), depth + 1) else frozenset()
        if x.kind == "gather" and x.args[0].rank == 1 and not self._among(x.args[0], frozenset({0}), depth + 1):
            return self._among(x.args[1], axes, depth + 1)
        varying = [arg for arg in x.args if not _is_same_along(arg, axes)] if x.kind == "map" else []
        return self._among(varying[0], axes, depth + 1) if len(varying) == 1 and self._is_one_to_one(x) else axes

    def _is_one_to_one(self, x: Op) -> bool:
        """Whether an elementwise operation keeps the elements of one operand apart, while the other stays the same."""
        if x.detail in ("add", "subtract", "negative"):
            return True
        if x.detail not in ("cast", "multiply") or x.args[0].dtype not in INTEGERS:
            return False
        found = [self._ranges.of(arg) for arg in x.args]
        reach = np.prod([max(-r.low, r.high) for r in found], dtype=object)
        has_factor = x.detail == "cast" or any(r.low == r.high != 0 for r in found)
        return has_factor and (reach <= extremes(x.dtype)[1] or (x.detail == "cast" and x.dtype == INT64))

    def _are_apart(self, scalars: Sequence[Op]) -> bool:
        rows = (
            set(x.args) for x in self._distinct if x.kind == "pack" and len(_long_axes(x)) == 1 and x.shape[-1] != 1
        )
        if len(set(scalars)) == len(scalars) and any(row.issuperset(scalars) for row in rows):
            return True
        return all(
            isinstance(d := a.as_dim() - b.as_dim(), int) and d != 0 for a, b in itertools.combinations(scalars, 2)
        )


def _long_axes(x: Op) -> _Axes:
    return frozenset(k for k, dim in enumerate(x.shape) if dims.bounds(dim)[1] > 1)


def _is_same_along(x: Op, axes: _Axes) -> bool:
    if x.value is None:
        return axes <= views.repeated_axes(x)
    bits = compact(x.value).view(f"u{x.dtype.itemsize}")
    return not any(np.diff(bits, axis=k).any() for k in axes)


def _among_constants(columns: Sequence[HostArray], axes: _Axes) -> _Axes:
    """As `Duplicates._among`, for tuples of constants."""
    columns = np.broadcast_arrays(*map(compact, columns))
    own = [k for k in axes if any(np.diff(x, axis=k).any() for x in columns)]
    first = tuple(slice(1 if k in axes and k not in own else None) for k in range(columns[0].ndim))
    grid = np.indices(columns[0][first].shape)
    keys = np.stack([*(x[first] for x in columns), *np.delete(grid, own, 0)]).reshape(-1, grid[0].size)
    keys = keys[:, np.lexsort(keys)]
    return axes.difference(own) if np.diff(keys).any(axis=0).all() else axes


def _raveled(indices: list[Op], ranges: Ranges) -> list[Op]:
    """Some indices, with a number in place of its quotient and its remainder, as those of NonZero are."""
    for quotient, rest in itertools.permutations(indices, 2):
        if views.is_map(quotient, "divide") and views.is_map(rest, "subtract"):
            (flat, divisor), product = quotient.args, rest.args[1]
            is_pair = rest.args[0] is flat and views.is_map(product, "multiply") and product.args == (quotient, divisor)
            if is_pair and ranges.of(divisor).low > 0:
                return _raveled([flat, *(x for x in indices if x is not quotient and x is not rest)], ranges)
    return indices


def _follows(x: Op, indices: Sequence[Op], axes: _Axes, depth: int = 0) -> bool:
    """Whether the indices decide a tensor's elements, as in `x[i] = 0` or `x[i] = 2 * y[i]`."""
    if x in indices or _is_same_along(x, axes):
        return True
    if x.kind == "gather" and x.detail == 0 and x.args[1].shape == indices[0].shape:
        operands = x.args[1:]
    else:
        operands = x.args if x.kind == "map" else ()
    return depth < _DEEPEST // 2 and bool(operands) and all(_follows(y, indices, axes, depth + 1) for y in operands)
