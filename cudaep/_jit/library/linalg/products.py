"""Products of vectors, matrices and tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cudaep._jit.control.iteration import unpacked
from cudaep._jit.library.arrays.movement import diagonal
from cudaep._jit.library.arrays.reductions import sum_
from cudaep._jit.library.operands import as_axis
from cudaep._jit.library.registry import implements
from cudaep._jit.objects.arrays import Buffer
from cudaep._jit.objects.conversion import as_constant, as_new_array, as_tensor
from cudaep._jit.tensors import matrices, shapes
from cudaep._jit.tensors.indexing import take
from cudaep._jit.tensors.matrices import conjugate
from cudaep._jit.tensors.tensor import Tensor
from cudaep._jit.trace import Raised, Refusal


def _moved(x: Tensor, axis: Any) -> Tensor:
    """With an axis as the last."""
    return shapes.move_axis(x, as_axis(axis, x.ndim), -1)


@implements(np.matmul, np.linalg.matmul)
def matmul(x1: Any, x2: Any, /) -> Tensor:
    a, b = as_tensor(x1), as_tensor(x2)
    problem = f"ValueError: matmul cannot multiply {a} by {b}"
    if not (a.ndim and b.ndim):
        raise Raised(problem)
    shapes.require_equal(shapes.length(a, -1), shapes.length(b, max(-2, -b.ndim)), problem)
    return matrices.product(a, b)


def _contracted(a: Tensor, b: Tensor, a_axes: Sequence[int], b_axes: Sequence[int]) -> Tensor:
    """The sums of products over some pairs of axes. The other axes of `a` come first."""
    problem = f"ValueError: the axes {list(a_axes)} of {a} do not match the axes {list(b_axes)} of {b}"
    a_axes, b_axes = ([shapes.normalize_axis(k, x.ndim) for k in axes] for x, axes in ((a, a_axes), (b, b_axes)))
    if not len(a_axes) == len(b_axes) == len(set(a_axes)) == len(set(b_axes)):
        raise Raised(problem)
    for i, j in zip(a_axes, b_axes, strict=True):
        shapes.require_equal(shapes.length(a, i), shapes.length(b, j), problem)
    a_rest, b_rest = ([k for k in range(x.ndim) if k not in axes] for x, axes in ((a, a_axes), (b, b_axes)))
    rows, columns = [shapes.length(a, k) for k in a_rest], [shapes.length(b, k) for k in b_rest]
    depth = shapes.product([shapes.length(a, k) for k in a_axes])
    left = shapes.reshape(shapes.transpose(a, [*a_rest, *a_axes]), [shapes.product(rows), depth])
    right = shapes.reshape(shapes.transpose(b, [*b_axes, *b_rest]), [depth, shapes.product(columns)])
    return shapes.reshape(matrices.product(left, right), [*rows, *columns])


@implements(np.dot, method="dot")
def dot(a: Any, b: Any) -> Tensor:
    x, y = as_tensor(a), as_tensor(b)
    if not (x.ndim and y.ndim):
        return x * y
    return matmul(x, y) if y.ndim <= 2 or x.ndim == 1 else _contracted(x, y, [-1], [-2])


@implements(np.vdot)
def vdot(a: Any, b: Any, /) -> Tensor:
    return matmul(conjugate(shapes.flatten(as_tensor(a))), shapes.flatten(as_tensor(b)))


@implements(np.inner)
def inner(a: Any, b: Any, /) -> Tensor:
    x, y = as_tensor(a), as_tensor(b)
    return _contracted(x, y, [-1], [-1]) if x.ndim and y.ndim > 1 else dot(x, y)


@implements(np.outer)
def outer(a: Any, b: Any) -> Tensor:
    return shapes.unsqueeze(shapes.flatten(as_tensor(a)), [1]) * shapes.flatten(as_tensor(b))


@implements(np.linalg.outer)
def outer_of_vectors(x1: Any, x2: Any, /) -> Tensor:
    if as_tensor(x1).ndim != 1 or as_tensor(x2).ndim != 1:
        raise Raised("ValueError: the arrays must be one-dimensional")
    return outer(x1, x2)


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, /, *, axis: Any = -1) -> Tensor:
    a, b = conjugate(_moved(as_tensor(x1), axis)), _moved(as_tensor(x2), axis)
    return shapes.squeeze(matmul(shapes.unsqueeze(a, [-2]), shapes.unsqueeze(b, [-1])), [-2, -1])


def matvec(x1: Any, x2: Any, /) -> Tensor:
    if as_tensor(x1).ndim < 2 or not as_tensor(x2).ndim:
        raise Raised("ValueError: expected a matrix and a vector")
    return shapes.squeeze(matmul(x1, shapes.unsqueeze(as_tensor(x2), [-1])), [-1])


def vecmat(x1: Any, x2: Any, /) -> Tensor:
    if as_tensor(x2).ndim < 2 or not as_tensor(x1).ndim:
        raise Raised("ValueError: expected a vector and a matrix")
    return shapes.squeeze(matmul(shapes.unsqueeze(conjugate(as_tensor(x1)), [-2]), x2), [-2])


for _function in (matvec, vecmat):
    if hasattr(np, _function.__name__):  # From NumPy 2.2 on.
        implements(getattr(np, _function.__name__))(_function)


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    axes = as_constant(axes, "axes")
    pair = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    if len(pair) != 2:
        raise Raised("ValueError: expected `axes` as a number, or as the axes of each of the two arrays")
    return as_new_array(_contracted(as_tensor(a), as_tensor(b), *(np.ravel(x).tolist() for x in pair)))


@implements(np.trace, method="trace")
def trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Tensor:
    return sum_(diagonal(a, offset, axis1, axis2), -1, dtype)


implements(np.linalg.trace)(lambda x, /, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype))


@implements(np.cross)
def cross(a: Any, b: Any, axisa: Any = -1, axisb: Any = -1, axisc: Any = -1, axis: Any = None) -> Any:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    x, y = _moved(as_tensor(a), axisa), _moved(as_tensor(b), axisb)
    counts = [as_constant(shapes.length(each, -1), "the length of a cross product's vectors") for each in (x, y)]
    if not set(counts) <= {2, 3}:
        raise Raised("ValueError: the vectors of a cross product must have 2 or 3 elements")
    if counts != [3, 3] and counts != [2, 2]:
        raise Refusal("jit takes vectors of one length for a cross product; give the shorter one a third element, 0")
    u, v = ([take(each, k, each.ndim - 1) for k in range(counts[0])] for each in (x, y))
    if counts == [2, 2]:
        return u[0] * v[1] - u[1] * v[0]
    parts = [u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))]
    axisc = as_axis(axisc, parts[0].ndim + 1)
    return Buffer(shapes.stack(parts, axisc), is_c_ordered=axisc == parts[0].ndim)


@implements(np.linalg.cross)
def cross_in_space(x1: Any, x2: Any, /, *, axis: Any = -1) -> Any:
    for x in (x1, x2):
        shapes.require_equal(shapes.length(_moved(as_tensor(x), axis), -1), 3, "ValueError: expected vectors of 3")
    return cross(x1, x2, axis=axis)


@implements(np.kron)
def kron(a: Any, b: Any) -> Tensor:
    rank = max(as_tensor(a).ndim, as_tensor(b).ndim)
    x, y = (shapes.unsqueeze(each, range(rank - each.ndim)) for each in (as_tensor(a), as_tensor(b)))
    sizes = [shapes.product(pair) for pair in zip(shapes.lengths(x), shapes.lengths(y), strict=True)]
    return shapes.reshape(
        shapes.unsqueeze(x, range(1, 2 * rank, 2)) * shapes.unsqueeze(y, range(0, 2 * rank, 2)), sizes
    )


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Tensor:
    factors = [as_tensor(x) for x in unpacked(arrays)]
    if len(factors) == 2:
        return dot(*factors)
    if len(factors) < 2 or any(x.ndim != 2 for x in factors[1:-1]) or {factors[0].ndim, factors[-1].ndim} - {1, 2}:
        raise Raised("LinAlgError: expected two or more matrices, of which the first and the last may be vectors")
    # The order needs only a guess for a length that shows at run time.
    sizes = [*(1, *factors[0].shape)[-2:], *((*x.shape, 1)[1] for x in factors[1:])]
    return _chain(factors, [256 if n is None else n for n in sizes])


def _chain(factors: list[Tensor], sizes: list[int]) -> Tensor:
    """A product in the order with the fewest multiplications. Factor k is `sizes[k]` by `sizes[k + 1]`."""
    best = {(k, k + 1): (0, k) for k in range(len(factors))}
    for start, stop in ((k, k + n) for n in range(2, len(sizes)) for k in range(len(sizes) - n)):
        best[start, stop] = min(
            (best[start, k][0] + best[k, stop][0] + math.prod(sizes[n] for n in (start, k, stop)), k)
            for k in range(start + 1, stop)
        )

    def part(start: int, stop: int) -> Tensor:
        middle = best[start, stop][1]
        return factors[start] if stop == start + 1 else matmul(part(start, middle), part(middle, stop))

    return part(0, len(factors))
