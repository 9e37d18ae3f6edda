"""Draws from the multivariate normal distribution."""

from __future__ import annotations

from typing import Any

from cudaep._dtypes import FLOAT64, INT64
from cudaep._jit.control.flow import repeat
from cudaep._jit.library.arrays.transcendental import sqrt
from cudaep._jit.library.linalg import elimination
from cudaep._jit.library.operands import one_of
from cudaep._jit.library.random.distributions import as_parameter, normals, sizes_for
from cudaep._jit.library.random.streams import Stream, draws
from cudaep._jit.tensors import indexing, matrices, shapes
from cudaep._jit.tensors.checks import require_all
from cudaep._jit.tensors.indexing import take
from cudaep._jit.tensors.tensor import Tensor, one_for_zero, op, where
from cudaep._jit.trace import Raised

_NOISE = 2.0**-48
"""A variable is taken for a combination of the others once so little of its variance is left."""


def _root(cov: Tensor) -> Tensor:
    """A matrix `r` for which `r.T @ r` is `cov`, by Cholesky's method with pivoting, which takes a singular one too."""
    variances = matrices.diagonal(cov)

    def step(k: Any, rest: Tensor, root: Tensor) -> tuple[Tensor, Tensor]:
        shares = where(variances > 0, matrices.diagonal(rest) / one_for_zero(variances), 0)
        best = op("ArgMax", shares, dtype=INT64, shape=(), keepdims=0)
        row, is_left = take(rest, best, 0), take(shares, best, 0) > _NOISE
        row = where(is_left, row / sqrt(where(is_left, take(row, best, 0), 1)), 0)
        return rest - shapes.unsqueeze(row, [1]) * row, indexing.assigned(root, [k], row)

    return repeat(shapes.length(cov, 0), step, cov, shapes.full(shapes.lengths(cov), 0, FLOAT64))[1]


@draws("multivariate_normal")
def multivariate_normal(
    stream: Stream,
    mean: Any,
    cov: Any,
    size: Any = None,
    check_valid: Any = "warn",
    tol: Any = 1e-8,
    *,
    method: Any = "svd",
) -> Tensor:
    centre, matrix = as_parameter(mean), as_parameter(cov)
    method = one_of(method, "the method", "svd", "eigh", "cholesky")
    one_of(check_valid, "check_valid", "warn", "raise", "ignore")
    problem = f"ValueError: expected a vector and a square matrix of its length, found {centre} and {matrix}"
    if (centre.ndim, matrix.ndim) != (1, 2):
        raise Raised(problem)
    for axis in range(2):
        shapes.require_equal(shapes.length(centre, 0), shapes.length(matrix, axis), problem)
    if method == "cholesky":
        root = matrices.swapped(elimination.cholesky(matrix))
    else:
        # NumPy only warns by default, and then draws with another covariance.
        root, scales = _root(matrix), sqrt(abs(matrices.diagonal(matrix)))
        error = abs(matrices.product(matrices.swapped(root), root) - matrix)
        slack = as_parameter(tol) * (1 + shapes.unsqueeze(scales, [1]) * scales)
        require_all(error <= slack, "ValueError: the covariance is not symmetric and positive semidefinite")
    return centre + matrices.product(normals(stream, [*sizes_for(size), shapes.length(centre, 0)]), root)
