"""The element types that cudaep computes with."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
HostArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT32, FLOAT64}
INTEGERS = frozenset(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
NUMBERS = FLOATS | INTEGERS
SUPPORTED = NUMBERS | {BOOL}

OBJECT: DType = np.dtype(object)
NARROW_INTEGERS = frozenset(np.dtype(getattr(ml_dtypes, name)) for name in ("int2", "uint2", "int4", "uint4"))
E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
NARROW = (
    NARROW_INTEGERS
    | {E8M0}
    | {
        np.dtype(getattr(ml_dtypes, f"float{name}"))
        for name in ("8_e4m3fn", "8_e4m3fnuz", "8_e5m2", "8_e5m2fnuz", "6_e2m3fn", "6_e3m2fn", "4_e2m1fn")
    }
)
"""The types that quantised values are stored in. Nothing computes with them."""
ON_HOST = NARROW | {OBJECT}
"""The types that no device holds. Strings are objects."""


def unpacked(dtype: DType) -> DType:
    """A supported type that holds every value of a narrow one."""
    return INT8 if dtype in NARROW_INTEGERS else FLOAT32 if dtype == E8M0 else FLOAT16


MAX_RANK = 32
"""The most axes of a tensor. Parts of NumPy stop here."""


def widened(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in, before the result is rounded back."""
    return FLOAT32 if dtype in HALVES else dtype


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The lowest and the highest value, infinities included."""
    if dtype in FLOATS:
        return -np.inf, np.inf
    if dtype == BOOL:
        return False, True
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def describe(dtype: object, shape: Iterable[object]) -> str:
    """A tensor type as messages spell it: `float32[2,64]`."""
    return f"{dtype}[{','.join(map(str, shape))}]"
