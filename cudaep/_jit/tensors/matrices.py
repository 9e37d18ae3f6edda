"""Tensors as batches of matrices: their products, transposes and diagonals."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cudaep._dtypes import BOOL, INT32, DType
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.indexing import take
from cudaep._jit.tensors.shapes import Length
from cudaep._jit.tensors.tensor import (
    Tensor,
    broadcast_shapes,
    by_parts,
    cast,
    complex_of,
    equal,
    op,
    part_type,
    result_type,
    tensor,
)


def conjugate(x: Tensor) -> Tensor:
    return complex_of(x.real, -x.imag) if x.dtype.kind == "c" else x


def swapped(x: Tensor) -> Tensor:
    """The transpose of each matrix."""
    return shapes.transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def squared_magnitude(x: Tensor) -> Tensor:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x


def summed_type(dtype: DType) -> DType:
    """The real type in which ONNX sums products of a type. Its sums of integers start at 32 bits."""
    return INT32 if dtype.kind in "biu" and dtype.itemsize < 4 else part_type(dtype)


def total(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The sums over some axes, in the tensor's own type."""
    axes = sorted(axis % x.ndim for axis in axes)
    shape = tuple(n for k, n in enumerate(x.shape) if k not in axes)

    def one(part: Tensor) -> Tensor:
        return op("ReduceSum", cast(part, summed_type(x.dtype)), shapes.integers(axes), shape=shape, keepdims=0)

    return cast(by_parts(one, x), x.dtype) if axes else x


def bilinear(rule: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """A sum of products, for tensors of any types. The `rule` takes real ones of a type that ONNX multiplies."""
    dtype = result_type(a, b)

    def real(x: Tensor, y: Tensor) -> Tensor:
        return rule(*(cast(cast(each, part_type(dtype)), summed_type(dtype)) for each in (x, y)))

    if a.dtype.kind == b.dtype.kind == "c":
        return complex_of(real(a.real, b.real) - real(a.imag, b.imag), real(a.real, b.imag) + real(a.imag, b.real))
    if a.dtype.kind == "c":
        return by_parts(lambda part: real(part, b), a)
    return cast(by_parts(lambda part: real(a, part), b), dtype)


def product(a: Tensor, b: Tensor) -> Tensor:
    """As `a @ b`, for operands that are known to fit."""
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:])
    return bilinear(lambda x, y: op("MatMul", x, y, shape=shape), a, b)


def identity(rows: Length, columns: Length, dtype: DType = BOOL) -> Tensor:
    return cast(equal(shapes.unsqueeze(shapes.arange(0, rows), [1]), shapes.arange(0, columns)), dtype)


def diagonal(x: Tensor) -> Tensor:
    """The main diagonal of each matrix, which has at least as many columns as rows."""
    *batch, rows, columns = shapes.lengths(x)
    flat = shapes.reshape(x, [*batch, shapes.product([rows, columns])])
    return take(flat, shapes.arange(0, rows) * (tensor(columns) + 1), len(batch))
