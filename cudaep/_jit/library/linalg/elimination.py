"""Gaussian elimination with partial pivoting and Cholesky's method, on batches of float64 or complex128 matrices.

A small matrix is taken apart into its entries, and gets straight-line code. For a larger one a loop makes a row of each
factor in a trip, as the product of a vector and the earlier rows, so that no trip rewrites the whole matrix.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from cudaep._dtypes import BOOL, INT64
from cudaep._jit.control.flow import repeat
from cudaep._jit.tensors import indexing, matrices, shapes
from cudaep._jit.tensors.checks import require_all
from cudaep._jit.tensors.indexing import ALL, at, take
from cudaep._jit.tensors.matrices import conjugate, product, swapped, total
from cudaep._jit.tensors.shapes import Length, as_length
from cudaep._jit.tensors.tensor import Tensor, by_parts, cast, equal, minimum, one_for_zero, op, tensor, where

_MOST_UNROLLED = 6
"""The most rows of a matrix that gets straight-line code."""

_MOST_ENTRIES = 36
"""A right side with more entries than this is worked on in whole rows."""

_BLOCK = 32
"""So many rows of a large matrix's factors are taken from the rest of it at once."""

_SINGULAR = "LinAlgError: Singular matrix"
_NOT_POSITIVE = "LinAlgError: Matrix is not positive definite"

Tensors = tuple[Tensor, ...]
Entries = list[list[Tensor]]


class Pivots(NamedTuple):
    """The diagonal of U along the last axis, and whether the rows were permuted in an odd way."""

    diagonal: Tensor
    is_odd: Tensor


def solve(a: Tensor, b: Tensor) -> Tensor:
    """The solutions for matrices `b`. The two have the same type and the same axes before those of the matrices."""
    return _solve_small(a, b) if _is_small(a) else _solve_large(a, b)


def pivots(a: Tensor) -> Pivots:
    if not _is_small(a):
        upper, is_odd = _eliminate_large(a)
        return Pivots(matrices.diagonal(upper), is_odd)
    is_odd = _eliminate_small(rows := _entries(a))
    return Pivots(shapes.stack([row[k] for k, row in enumerate(rows)], -1), is_odd)


def cholesky(a: Tensor) -> Tensor:
    """The lower factor. It reads only the lower triangle."""
    return _cholesky_small(a) if _is_small(a) else _cholesky_large(a)


def _is_small(a: Tensor) -> bool:
    return a.shape[-1] is not None and a.shape[-1] == a.shape[-2] and 0 < a.shape[-1] <= _MOST_UNROLLED


def _size(x: Tensor) -> Tensor:
    """What a pivot is chosen by, as in LAPACK."""
    return abs(x.real) + abs(x.imag) if x.dtype.kind == "c" else abs(x)


def _slices(x: Tensor, axis: int) -> list[Tensor]:
    return [take(x, k, x.ndim + axis) for k in range(x.shape[axis] or 0)]


def _entries(x: Tensor) -> Entries:
    return [_slices(row, -1) for row in _slices(x, -2)]


def _matrix(rows: Entries) -> Tensor:
    flat = shapes.stack([x for row in rows for x in row], -1)
    return shapes.reshape(flat, [*shapes.lengths(flat)[:-1], len(rows), len(rows[0])])


def _like(x: Tensor, other: Tensor) -> Tensor:
    """An entry, ready to meet another entry or a whole row."""
    return shapes.unsqueeze(x, range(x.ndim, other.ndim))


def _eliminate_small(rows: Entries) -> Tensor:
    """Turn the rows into those of U, in place. It gives whether an odd number of them were swapped."""
    is_odd = cast(False, BOOL)
    for k, top in enumerate(rows):
        for row in rows[k + 1 :]:
            is_larger = _size(row[k]) > _size(top[k])
            is_odd ^= is_larger
            for j in range(k, len(top)):
                mask = _like(is_larger, top[j])
                top[j], row[j] = where(mask, row[j], top[j]), where(mask, top[j], row[j])
        for row in rows[k + 1 :]:
            factor = row[k] / one_for_zero(top[k])  # A pivot of 0 has only zeros below it.
            row[k + 1 :] = [x - _like(factor, x) * y for x, y in zip(row[k + 1 :], top[k + 1 :], strict=True)]
    return is_odd


def _solve_small(a: Tensor, b: Tensor) -> Tensor:
    n = len(rows := _entries(a))
    is_taken_apart = b.shape[-1] is not None and 0 < n * b.shape[-1] <= _MOST_ENTRIES
    for row, right in zip(rows, _slices(b, -2), strict=True):
        row += _slices(right, -1) if is_taken_apart else [right]
    _eliminate_small(rows)
    require_all(~functools.reduce(operator.or_, (equal(row[k], 0) for k, row in enumerate(rows))), _SINGULAR)
    for k, row in reversed(list(enumerate(rows))):
        for j in range(n, len(row)):
            for i in range(n - 1, k, -1):
                row[j] -= _like(row[i], row[j]) * rows[i][j]
            row[j] /= _like(row[k], row[j])
    return _matrix([row[n:] for row in rows]) if is_taken_apart else shapes.stack([row[n] for row in rows], -2)


def _cholesky_small(a: Tensor) -> Tensor:
    rows, failures = _entries(a), []
    zero = shapes.full(shapes.lengths(a)[:-2], 0, a.dtype)
    for k, top in enumerate(rows):
        for row in rows[k:]:
            for j in range(k):
                row[k] -= row[j] * conjugate(top[j])
        failures.append(top[k].real <= 0)
        root = op("Sqrt", top[k].real)
        top[k:] = [cast(root, a.dtype), *[zero] * (len(rows) - k - 1)]
        for row in rows[k + 1 :]:
            row[k] = _over(row[k], root)
    require_all(~functools.reduce(operator.or_, failures), _NOT_POSITIVE)
    return _matrix(rows)


def _over(x: Tensor, real: Tensor) -> Tensor:
    return by_parts(lambda part: part / real, x)


def _with_row(x: Tensor, k: Length, row: Tensor) -> Tensor:
    return indexing.assigned(x, [..., k, ALL], row)


def _combined(weights: Tensor, rows: Tensor) -> Tensor:
    """The sum of some rows, each times its weight."""
    return shapes.squeeze(product(shapes.unsqueeze(weights, [-2]), rows), [-2])


def _chosen(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """For each member of a batch, its own slice along an axis that is counted from the end."""
    if not index.ndim:
        return take(x, index, x.ndim + axis)
    x = swapped(x) if x.ndim + axis > index.ndim else x
    shape = (*index.shape, *x.shape[index.ndim + 1 :])
    return shapes.moved("GatherND", x, shapes.unsqueeze(index, [-1]).value, shape=shape, batch_dims=index.ndim)


def _by_blocks(a: Tensor, step: Callable[..., Tensors], taken: Callable[..., Tensor], *state: Tensor) -> Tensors:
    """The state after `step(k, start, rest, *state)` for each row `k`.

    `rest` is `a` less what the rows before `start` have `taken(rows, *state)` from it. That is a product of matrices,
    which is several times as fast as those of vectors. It keeps its finished columns: to drop them would save a CPU a
    third of the time, but a shape that varies doubles a GPU's barriers.
    """
    n = shapes.length(a, -2)
    if isinstance(n, int) and n <= 2 * _BLOCK:
        return repeat(n, lambda k, *own: step(k, 0, a, *own), *state)

    def block(index: Length, rest: Tensor, *state: Tensor) -> Tensors:
        start = as_length(tensor(index) * _BLOCK)
        stop = as_length(minimum(tensor(start) + _BLOCK, n))
        state = repeat(stop - start, lambda k, *own: step(as_length(tensor(start) + k), start, rest, *own), *state)
        return rest - taken(slice(start, stop), *state), *state

    return repeat((n + (_BLOCK - 1)) // _BLOCK, block, a, *state)[1:]


def _eliminate_large(a: Tensor) -> tuple[Tensor, Tensor]:
    """U for matrices that may have more columns than rows, and whether the pivots' rows are in an odd order.

    No row is moved. U has no meaning below its diagonal.
    """
    *batch, n, width = shapes.lengths(a)
    positions = shapes.arange(0, n)

    def step(
        k: Any, start: Any, rest: Tensor, columns: Tensor, upper: Tensor, is_free: Tensor, swaps: Tensor
    ) -> Tensors:
        earlier, above = at(columns, ..., slice(start, k), ALL), at(upper, ..., slice(start, k), ALL)
        column = at(rest, ..., k) - _combined(at(above, ..., k), earlier)
        sizes = where(is_free, _size(column), -1)
        best = op("ArgMax", sizes, dtype=INT64, shape=sizes.shape[:-1], axis=-1, keepdims=0)
        row = _chosen(rest, best, -2) - _combined(_chosen(earlier, best, -1), above)
        pivot, best = _like(_chosen(column, best, -1), column), _like(best, column)
        swaps += total(cast(is_free & (positions < best), INT64), [-1])
        is_free &= ~equal(positions, best)
        return _with_row(columns, k, column / one_for_zero(pivot)), _with_row(upper, k, row), is_free, swaps

    def taken(rows: slice, columns: Tensor, upper: Tensor, *_: Tensor) -> Tensor:
        return product(swapped(at(columns, ..., rows, ALL)), at(upper, ..., rows, ALL))

    columns, upper = shapes.full([*batch, n, n], 0, a.dtype), shapes.full([*batch, n, width], 0, a.dtype)
    is_free, swaps = shapes.full([*batch, n], True, BOOL), shapes.full(batch, 0, INT64)
    _, upper, _, swaps = _by_blocks(a, step, taken, columns, upper, is_free, swaps)
    return upper, equal(swaps & 1, 1)


def _solve_large(a: Tensor, b: Tensor) -> Tensor:
    n = shapes.length(a, -1)
    upper, _ = _eliminate_large(shapes.concatenate([a, b], -1))
    require_all(~equal(matrices.diagonal(upper), 0), _SINGULAR)

    def step(trip: Any, x: Tensor) -> tuple[Tensor]:
        k = as_length(tensor(n) - 1 - trip)
        row, later = at(upper, ..., k, ALL), slice(k + 1, n)
        rest = at(x, ..., k, ALL) - _combined(at(row, ..., later), at(x, ..., later, ALL))
        return (_with_row(x, k, rest / _like(at(row, ..., k), rest)),)

    return repeat(n, step, replace(at(upper, ..., slice(n, None)), shape=b.shape))[0]


def _cholesky_large(a: Tensor) -> Tensor:
    positions, sizes = shapes.arange(0, shapes.length(a, -1)), shapes.lengths(a)

    def step(k: Any, start: Any, rest: Tensor, columns: Tensor, has_failed: Tensor) -> Tensors:
        earlier = at(columns, ..., slice(start, k), ALL)
        column = at(rest, ..., k) - _combined(conjugate(at(earlier, ..., k)), earlier)
        square = at(column.real, ..., k)
        root = _like(op("Sqrt", square), column)
        column = where(positions > k, _over(column, root), where(equal(positions, k), root, 0))
        return _with_row(columns, k, column), has_failed | (square <= 0)

    def taken(rows: slice, columns: Tensor, _: Tensor) -> Tensor:
        return product(swapped(at(columns, ..., rows, ALL)), conjugate(at(columns, ..., rows, ALL)))

    columns, has_failed = _by_blocks(
        a, step, taken, shapes.full(sizes, 0, a.dtype), shapes.full(sizes[:-2], False, BOOL)
    )
    require_all(~has_failed, _NOT_POSITIVE)
    return swapped(columns)
