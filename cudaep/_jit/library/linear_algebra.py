"""Products of matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from cudaep._dtypes import INT64
from cudaep._jit.control.flow import repeat
from cudaep._jit.library.registry import implements
from cudaep._jit.objects.conversion import as_tensor
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.indexing import at, take
from cudaep._jit.tensors.tensor import Tensor, broadcast_shapes, cast, equal, op, require, result_type, where
from cudaep._jit.trace import Raised


@implements(np.matmul)
def matmul(x1: Any, x2: Any, /) -> Tensor:
    a, b = as_tensor(x1), as_tensor(x2)
    problem = f"ValueError: matmul cannot multiply {a} by {b}"
    if not (a.ndim and b.ndim):
        raise Raised(problem)
    shapes.require_equal(shapes.length(a, -1), shapes.length(b, max(-2, -b.ndim)), problem)
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:])
    return op("MatMul", cast(a, result_type(a, b)), cast(b, result_type(a, b)), shape=shape)


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Tensor:
    matrix, right = as_tensor(a), as_tensor(b)
    n, is_vector = shapes.length(matrix, 0), right.ndim == 1
    rows = shapes.unsqueeze(shapes.arange(0, n), [1])

    def eliminate(k: Any, m: Tensor) -> tuple[Tensor]:
        best = op("ArgMax", where(shapes.arange(0, n) >= k, abs(take(m, k, 1)), -1), dtype=INT64, shape=(), keepdims=0)
        pivot = take(m, best, 0)
        require(~equal(take(pivot, k, 0), 0), "LinAlgError: Singular matrix")
        m, pivot = where(equal(rows, best), take(m, k, 0), m), pivot / take(pivot, k, 0)
        return (where(equal(rows, k), pivot, m - shapes.unsqueeze(take(m, k, 1), [1]) * pivot),)

    (m,) = repeat(n, eliminate, shapes.concatenate([matrix, shapes.unsqueeze(right, [1] * is_vector)], 1))
    return at(m, slice(None), n if is_vector else slice(n, None))
