"""`numpy.linalg.qr`, by Householder's reflections with LAPACK's signs."""

from __future__ import annotations

from typing import Any

import numpy as np

from cudaep._jit.control.flow import repeat
from cudaep._jit.library.linalg.systems import types_for
from cudaep._jit.library.operands import one_of
from cudaep._jit.library.registry import implements
from cudaep._jit.objects.conversion import as_tensor
from cudaep._jit.tensors import indexing, matrices, shapes
from cudaep._jit.tensors.indexing import ALL, at
from cudaep._jit.tensors.matrices import conjugate, product, squared_magnitude, total
from cudaep._jit.tensors.tensor import Tensor, apply, by_parts, cast, equal, minimum, one_for_zero, op, tensor, where
from cudaep._jit.trace import Raised

_QRResult: Any = type(np.linalg.qr(np.empty((0, 0))))


def _reflected(x: Tensor, vector: Tensor, weight: Tensor) -> Tensor:
    """`x` less `weight * outer(vector, conj(vector)) @ x`."""
    row = product(shapes.unsqueeze(conjugate(vector), [-2]), x)
    return x - shapes.unsqueeze(weight * vector, [-1]) * row


def _reflection(column: Tensor, k: Any, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The vector and the weight that clear a column below its element `k`, and make that real."""
    column = where(positions < k, 0, column)
    # Scaled, its squares neither overflow nor vanish.
    most = op("ReduceMax", abs(column), shapes.integers([-1]), shape=(*column.shape[:-1], 1))
    column = by_parts(lambda part: part / one_for_zero(most), column)
    head, tail = shapes.unsqueeze(at(column, ..., k), [-1]), where(positions > k, column, 0)
    is_clear = equal(shapes.unsqueeze(total(abs(tail), [-1]), [-1]), 0) & equal(head, head.real)
    length = op("Sqrt", shapes.unsqueeze(total(squared_magnitude(column), [-1]), [-1]))
    target = where(apply(np.signbit, head.real), length, -length)
    vector = where(equal(positions, k), 1, tail / where(is_clear, 1, head - target))
    return vector, where(is_clear, 0, (target - head) / one_for_zero(target))


@implements(np.linalg.qr)
def qr(a: Any, mode: Any = "reduced") -> Any:
    x, mode = as_tensor(a), one_of(mode, "the mode", "reduced", "complete", "r")
    if x.ndim < 2:
        raise Raised(f"LinAlgError: expected matrices, found {x}")
    (working, result), (*batch, rows, columns) = types_for(x), shapes.lengths(x)
    positions, count = shapes.arange(0, rows), minimum(rows, columns)

    def clear(k: Any, r: Tensor, vectors: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        vector, weight = _reflection(at(r, ..., k), k, positions)
        vectors, weights = (indexing.assigned(y, [..., k, ALL], z) for y, z in ((vectors, vector), (weights, weight)))
        return _reflected(r, vector, conjugate(weight)), vectors, weights

    def gather(trip: Any, q: Tensor) -> tuple[Tensor]:
        k = count - 1 - trip
        return (_reflected(q, at(vectors, ..., k, ALL), at(weights, ..., k, ALL)),)

    empty = (shapes.full([*batch, count, n], 0, working) for n in (rows, 1))
    r, vectors, weights = repeat(count, clear, cast(x, working), *empty)
    kept = tensor(rows) if mode == "complete" else count
    is_upper = shapes.unsqueeze(shapes.arange(0, kept), [1]) <= shapes.arange(0, columns)
    r = cast(where(is_upper, at(r, ..., slice(kept), ALL), 0), result)
    if mode == "r":
        return r
    (q,) = repeat(count, gather, shapes.broadcast_to(matrices.identity(rows, kept, working), [*batch, rows, kept]))
    return _QRResult(cast(q, result), r)
