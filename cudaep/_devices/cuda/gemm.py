"""A product of strided matrices as a call of cuBLAS, which is column-major."""

from __future__ import annotations

import functools
from typing import NamedTuple

from cudaep._dtypes import FLOAT32, FLOAT64, HALVES, DType
from cudaep._errors import DeviceError

_LARGEST_INT = 2**31 - 1

_FEWEST_TERMS = 1 << 20
"""From this many multiplications on, a compiled program's product goes to cuBLAS."""

_MOST_DEPTH = 1 << 14
"""A deeper product is left to our own kernels, which sum in blocks. cuBLAS may keep one running total."""


class Matrix(NamedTuple):
    """A batch of matrices in device memory. Strides are in elements, and that of an axis of length 1 is ignored."""

    address: int
    dtype: DType
    batch: int
    rows: int
    columns: int
    batch_stride: int
    row_stride: int
    column_stride: int


class Operand(NamedTuple):
    """In the order in which cuBLAS takes them."""

    address: int
    leading_dimension: int
    batch_stride: int


class Gemm(NamedTuple):
    """A call of `gemmStridedBatched`: c[m, n] = op(a)[m, k] op(b)[k, n], all column-major.

    `dtype` is that of a and b. Halves are summed in float32, and c is of their type unless it `is_widened` to float32.
    """

    dtype: DType
    transpose_a: bool
    transpose_b: bool
    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    c: Operand
    batch: int
    is_widened: bool = False

    @property
    def result_type(self) -> DType:
        return FLOAT32 if self.is_widened else self.dtype


def is_for_cublas(batch: int, rows: int, columns: int, depth: int) -> bool:
    return batch * rows * columns * depth >= _FEWEST_TERMS and depth <= _MOST_DEPTH


@functools.lru_cache(maxsize=1024)  # A loop asks for the same few on every trip.
def as_gemm(a: Matrix, b: Matrix, out: Matrix) -> Gemm:
    """To cuBLAS a row-major matrix is its own transpose, so it is asked for out' = b' a'."""
    is_widened = a.dtype in HALVES and out.dtype == FLOAT32
    if a.dtype not in (FLOAT32, FLOAT64, *HALVES) or a.dtype != b.dtype or not (is_widened or out.dtype == a.dtype):
        types = f"{a.dtype}, {b.dtype} and {out.dtype}"
        raise DeviceError(f"matmul: all must be floats of one type, or halves that give float32, not {types}")
    fits = (a.rows, a.columns, b.columns) == (out.rows, b.rows, out.columns)
    if not fits or not {a.batch, b.batch} <= {1, out.batch}:
        raise DeviceError("matmul: {} times {} does not give {}".format(*map(_shape, (a, b, out))))
    (transpose_a, left), (transpose_b, right), (transpose_out, result) = map(_operand, (a, b, out))
    if out.dtype in HALVES and not a.columns:
        raise DeviceError("matmul: an empty sum must go to float32 or float64")
    if transpose_out:
        raise DeviceError(f"matmul: the output's column stride is {out.column_stride}, not 1")
    sizes = out.columns, out.rows, a.columns
    return Gemm(a.dtype, transpose_b, transpose_a, *sizes, right, left, result, out.batch, is_widened)


def _shape(x: Matrix) -> list[int]:
    return [x.batch, x.rows, x.columns]


def _operand(x: Matrix) -> tuple[bool, Operand]:
    """Whether cuBLAS must transpose what it finds in order to get x', and where it finds it."""
    by_rows = (False, x.columns, x.column_stride, x.rows, x.row_stride)
    by_columns = (True, x.rows, x.row_stride, x.columns, x.column_stride)
    for transpose, length, step, lines, line_stride in (by_rows, by_columns):
        if lines <= 1 or not length:
            line_stride = max(length, 1)
        if (step == 1 or length <= 1 or not lines) and line_stride >= length:
            if not all(0 <= number <= _LARGEST_INT for number in (*_shape(x), line_stride)):
                raise DeviceError(f"matmul: cuBLAS takes lengths and row strides below 2**31, not those of {x}")
            return transpose, Operand(x.address, line_stride, x.batch_stride if x.batch > 1 else 0)
    raise DeviceError(f"matmul: one stride must be 1 and the other at least that axis's length, unlike in {x}")
