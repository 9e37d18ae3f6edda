"""The eager tier's float32 products.

`cupy.matmul` rounds float32 operands to TF32 if CUPY_TF32 is set, or if the caller has asked that of CuPy or of its
cuBLAS handle. These go the way of the compiled tier's, which no setting reaches.
"""

from __future__ import annotations

import math
from typing import Protocol

from cudaep._devices.base import Array
from cudaep._devices.cuda.gemm import Matrix
from cudaep._devices.cuda.runtime import Runtime
from cudaep._devices.namespace import Namespace


class _GemmDevice(Protocol):
    """What a product needs of the CUDA device."""

    @property
    def runtime(self) -> Runtime: ...

    @property
    def xp(self) -> Namespace: ...

    def address(self, array: Array) -> int: ...

    def matmul(self, a: Matrix, b: Matrix, out: Matrix) -> None: ...


def product(device: _GemmDevice, a: Array, b: Array) -> Array:
    """The product `a @ b` of stacks of matrices with the same leading axes."""
    out = device.runtime.empty((*a.shape[:-1], b.shape[-1]), a.dtype)
    a, b = _stack(device, a), _stack(device, b)
    device.matmul(_matrix(device, a), _matrix(device, b), _matrix(device, _stack(device, out)))
    return out


def _stack(device: _GemmDevice, x: Array) -> Array:
    """The array with three axes, in a layout that cuBLAS reads. A transposed weight needs no copy."""
    x = device.xp.reshape(x, (math.prod(x.shape[:-2]), *x.shape[-2:]))
    (_, rows, columns), (batch_stride, row_stride, column_stride), size = x.shape, x.strides, x.dtype.itemsize
    by_rows = column_stride == size and row_stride >= columns * size
    by_columns = row_stride == size and column_stride >= rows * size
    is_whole = all(stride % size == 0 for stride in x.strides)
    if x.flags.c_contiguous or (is_whole and batch_stride >= 0 and (by_rows or by_columns)):
        return x
    return device.xp.copy(x, order="C")


def _matrix(device: _GemmDevice, x: Array) -> Matrix:
    return Matrix(device.address(x), x.dtype, *x.shape, *(stride // x.dtype.itemsize for stride in x.strides))
