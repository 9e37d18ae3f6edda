"""Calls of the host's libraries from C: when each pays, and the frame's slot that has its address.

A call of `library` on numbers of a type is one of `call_<library>_<type>` in c.h. That takes the address, the sizes,
and each operand's start and strides.
"""

from __future__ import annotations

from collections.abc import Callable

from cudaep._compiler.lower.statements import Call
from cudaep._compiler.program import Slot
from cudaep._dtypes import FLOAT32
from cudaep._primitives import Dim, dims

_BLAS_SIDE, _BLAS_BYTES = 64, 1 << 21
"""A BLAS repacks its operands on each call. That pays if no side is short and they overflow the second-level cache."""

_ROWS_WORTH_REPACKING = 4
"""A product that is done as one sum after another reads its weights again for each row. A BLAS does not."""


def _gemm(call: Call) -> tuple[Slot, Dim]:
    _, rows, columns, depth = call.sizes
    has_tiles = call.operands[1].strides[-1] == 1
    is_long = [rows >= (_BLAS_SIDE if has_tiles else _ROWS_WORTH_REPACKING), columns >= _BLAS_SIDE, depth >= _BLAS_SIDE]
    overflows = (rows + columns) * depth * call.dtype.itemsize >= _BLAS_BYTES
    return Slot.SGEMM if call.dtype == FLOAT32 else Slot.DGEMM, dims.all_of(call.is_valid, *is_long, overflows)


def _never(call: Call) -> tuple[Slot, Dim]:
    return Slot.SGEMM, 0


LIBRARIES: dict[str, Callable[[Call], tuple[Slot, Dim]]] = {
    "gemm": _gemm,
    "gemm_float16": _never,
    "gemm_bfloat16": _never,
}
"""Each gives the slot of its function, and the condition on which to call that instead of the fallback."""
