"""The functions of `numpy.linalg` for square matrices: solves, inverses, determinants, factors and powers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from cudaep._dtypes import FLOAT16, FLOAT64, INT64, DType
from cudaep._jit.control.flow import branch, loop
from cudaep._jit.library.arrays.elementwise import by_squaring
from cudaep._jit.library.arrays.reductions import prod
from cudaep._jit.library.linalg import elimination
from cudaep._jit.library.registry import implements
from cudaep._jit.objects.arrays import Array, Buffer, overlapping
from cudaep._jit.objects.conversion import as_constant, as_index, as_tensor
from cudaep._jit.objects.unions import definite
from cudaep._jit.tensors import matrices, shapes
from cudaep._jit.tensors.matrices import swapped, total
from cudaep._jit.tensors.tensor import Tensor, apply, cast, equal, op, part_type, require, where
from cudaep._jit.trace import Raised

_SlogdetResult = type(np.linalg.slogdet(np.empty((0, 0))))


def _square(value: Any) -> Tensor:
    x = as_tensor(value)
    problem = f"LinAlgError: expected square matrices, found {x}"
    if x.ndim < 2:
        raise Raised(problem)
    shapes.require_equal(shapes.length(x, -2), shapes.length(x, -1), problem)
    size = x.shape[-2] if x.shape[-1] is None else x.shape[-1]
    return replace(x, shape=(*x.shape[:-2], size, size))


def types_for(*tensors: Tensor) -> tuple[DType, DType]:
    """The type in which NumPy computes, which has double precision, and that of its result."""
    if any(x.dtype == FLOAT16 for x in tensors):
        raise Raised("TypeError: numpy.linalg does not take float16")
    result = np.result_type(*(x.dtype if x.dtype.kind in "fc" else FLOAT64 for x in tensors))
    return np.result_type(result, FLOAT64), result


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Tensor:
    matrix, given = _square(a), as_tensor(b)
    (working, result), problem = types_for(matrix, given), f"ValueError: solve cannot divide {given} by {matrix}"
    if not given.ndim:
        raise Raised(problem)
    right, n = shapes.unsqueeze(given, [1] * (given.ndim == 1)), shapes.length(matrix, -1)
    shapes.require_equal(n, shapes.length(right, -2), problem)
    right = replace(right, shape=(*right.shape[:-2], matrix.shape[-1], right.shape[-1]))
    if matrix.ndim > 2 or right.ndim > 2:
        corners = (shapes.full(shapes.lengths(x)[:-2], 0, FLOAT64) for x in (matrix, right))
        batch = shapes.lengths(shapes.broadcast(*corners)[0])
        matrix, right = (shapes.broadcast_to(x, [*batch, n, shapes.length(x, -1)]) for x in (matrix, right))
    x = cast(elimination.solve(cast(matrix, working), cast(right, working)), result)
    return shapes.squeeze(x, [-1] * (given.ndim == 1))


@implements(np.linalg.inv)
def inv(a: Any) -> Tensor:
    (working, result), sizes = types_for(x := _square(a)), shapes.lengths(x)
    unit = shapes.broadcast_to(matrices.identity(sizes[-1], sizes[-1], working), sizes)
    return cast(elimination.solve(cast(x, working), unit), result)


@implements(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: Any = False) -> Tensor:
    working, result = types_for(x := _square(a))
    if as_constant(upper, "upper"):
        return swapped(cholesky(swapped(x)))
    return cast(elimination.cholesky(cast(x, working)), result)


def _sign_and_factors(x: Tensor) -> tuple[Tensor, Tensor]:
    """A determinant's sign, and along a last axis the numbers whose product is its size."""
    diagonal, is_odd = elimination.pivots(x)
    signs = apply(np.sign, diagonal) if x.dtype.kind == "c" else where(diagonal < 0, -1.0, ~equal(diagonal, 0))
    sign = prod(signs, -1)
    return where(equal(sign, 0), 0, where(is_odd, -sign, sign)), abs(diagonal)


@implements(np.linalg.det)
def det(a: Any) -> Tensor:
    """By logarithms, as in NumPy, since a running product could overflow where the whole does not."""
    working, result = types_for(x := _square(a))
    sign, factors = _sign_and_factors(cast(x, working))
    factors = where(shapes.unsqueeze(equal(sign, 0), [-1]), 1, factors)
    return cast(sign * op("Exp", total(op("Log", factors), [-1])), result)


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    working, result = types_for(x := _square(a))
    sign, factors = _sign_and_factors(cast(x, working))
    return _SlogdetResult(cast(sign, result), cast(total(op("Log", factors), [-1]), part_type(result)))


@implements(np.linalg.matrix_power, folds=False)
def matrix_power(a: Any, n: Any) -> Any:
    sizes, n = shapes.lengths(x := _square(a)), as_index(n)
    unit = shapes.broadcast_to(matrices.identity(sizes[-1], sizes[-1], x.dtype), sizes)
    if isinstance(n, int):
        if n == 1 and isinstance(a := definite(a), Array):
            return a
        return by_squaring(inv(x) if n < 0 else x, abs(n), matrices.product) if n else unit
    if x.dtype.kind in "fc":
        x = branch(n < 0, lambda: Buffer(inv(x)), lambda: Buffer(x)).read()
    else:
        require(n >= 0, "a negative power of a matrix of integers has another type; convert it with astype(float)")
    power, square, rest = Buffer(where(equal(n & 1, 1), x, unit)), Buffer(x), Buffer(cast(abs(n), INT64) // 2)

    def step(_: Any) -> Tensor:
        square.set(matrices.product(square.read(), square.read()))
        power.set(where(equal(rest.read() & 1, 1), matrices.product(power.read(), square.read()), power.read()))
        rest.set(rest.read() // 2)
        return rest.read() > 0

    loop(None, rest.read() > 0, step)
    # For the power 1, NumPy gives the array itself.
    return overlapping(power.read(), a.buffer, a.is_c_ordered) if isinstance(a := definite(a), Array) else power.read()
