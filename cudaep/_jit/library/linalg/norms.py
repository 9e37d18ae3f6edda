"""The norms of vectors and of matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cudaep._dtypes import FLOAT64
from cudaep._jit.control.flow import branch
from cudaep._jit.library.arrays.reductions import max_, min_
from cudaep._jit.library.operands import as_axes, kept
from cudaep._jit.library.registry import implements
from cudaep._jit.objects.conversion import as_constant, as_tensor, as_value
from cudaep._jit.tensors.matrices import squared_magnitude, total
from cudaep._jit.tensors.tensor import Tensor, cast, equal, op
from cudaep._jit.trace import Raised, Refusal


def _extreme(x: Tensor, axes: Sequence[int], is_largest: bool) -> Tensor:
    return max_(x, tuple(axes), initial=0) if is_largest else min_(x, tuple(axes))


def _of_vectors(x: Tensor, order: Any, axes: Sequence[int]) -> Tensor:
    if isinstance(order, Tensor):
        return _of_varying_order(x, order, axes)
    if order is None or order == 2:
        return op("Sqrt", total(squared_magnitude(x), axes))
    if isinstance(order, str):
        raise Raised(f"ValueError: vectors have no norm of the order {order!r}")
    if order in (math.inf, -math.inf):
        return _extreme(abs(x), axes, order > 0)
    if order == 0:
        return total(cast(~equal(x, 0), x.real.dtype), axes)
    return total(abs(x) ** float(order), axes) ** (1 / float(order))


def _of_varying_order(x: Tensor, order: Tensor, axes: Sequence[int]) -> Tensor:
    def among(*special: float) -> Any:
        if not special:
            power = cast(order, x.real.dtype)
            return as_value(total(abs(x) ** power, axes) ** (1 / power))
        first, *rest = special
        return branch(equal(order, first), lambda: as_value(_of_vectors(x, first, axes)), lambda: among(*rest))

    return as_tensor(among(math.inf, -math.inf, 0))


def _of_matrices(x: Tensor, order: Any, rows: int, columns: int) -> Tensor:
    if isinstance(order, Tensor):
        raise Refusal("the order of a matrix's norm cannot be a float that varies; write the number itself")
    if order in (None, "fro", "f"):
        return _of_vectors(x, 2, [rows, columns])
    if order in (2, -2, "nuc"):
        raise Refusal("this norm needs singular values, which jit lacks; use 'fro', 1 or np.inf, or a power iteration")
    if order not in (1, -1, math.inf, -math.inf):
        raise Raised(f"ValueError: matrices have no norm of the order {order!r}")
    summed, other = (rows, columns) if abs(order) == 1 else (columns, rows)
    return _extreme(total(abs(x), [summed]), [other - (other > summed)], order > 0)


def _operands(value: Any, axis: Any) -> tuple[Tensor, list[int]]:
    axes = as_axes(axis, (x := as_tensor(value)).ndim)
    return x if x.dtype.kind in "fc" else cast(x, FLOAT64), axes


def _order(value: Any) -> Any:
    """A constant, or a float that shows only at run time."""
    is_varying = isinstance(value, Tensor) and value.constant is None and value.dtype.kind == "f"
    return value if is_varying else as_constant(value, "the order of a norm")


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Tensor:
    (x, axes), order = _operands(x, axis), _order(ord)
    if len(axes) == 1 or (order is None and axis is None):
        return kept(_of_vectors(x, order, axes), axes, keepdims)
    if len(axes) != 2:
        raise Raised("ValueError: a norm is over one axis or over two")
    return kept(_of_matrices(x, order, *axes), axes, keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Tensor:
    x, axes = _operands(x, axis)
    return kept(_of_vectors(x, _order(ord), axes), axes, keepdims)


implements(np.linalg.matrix_norm)(lambda x, /, *, keepdims=False, ord="fro": norm(x, ord, (-2, -1), keepdims))
