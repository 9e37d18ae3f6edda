"""Numbers that have no element type of their own, as arrays of an input's type. Only a float type rounds them."""

from __future__ import annotations

import functools
import math
from decimal import Decimal
from typing import Any

import ml_dtypes
import numpy as np

from cudaep._dtypes import (
    BOOL,
    FLOAT64,
    INT64,
    INTEGERS,
    NARROW,
    NARROW_INTEGERS,
    OBJECT,
    SUPPORTED,
    UINT64,
    DType,
    HostArray,
)

NUMBER_FEEDS = (int, float, np.generic, list, tuple, range)
"""The feeds that take their input's type. An array keeps its own."""

WHOLE = INTEGERS | NARROW_INTEGERS | {BOOL}


def from_numbers(numbers: Any, dtype: DType | None, *, may_overflow: bool = False) -> HostArray:
    """A number or nested lists of numbers as an array. What is no number keeps NumPy's type, for the caller to report.

    Raises ValueError for a number that does not fit. With `may_overflow`, a float type makes it infinite instead.
    """
    array = np.asarray(numbers)
    if not array.size:
        return array if dtype is None else np.empty(array.shape, dtype)
    if not (is_numeric(array.dtype) or array.dtype == OBJECT):
        return array
    # NumPy rounds integers to float64 if they are mixed with floats, or lie on both sides of 2**63.
    if array.dtype == OBJECT or (array.dtype not in WHOLE and (dtype is None or dtype in WHOLE)):
        items = [x.item() if hasattr(x, "item") else x for x in np.array(numbers, OBJECT).ravel()]
        if not all(isinstance(x, int | float | Decimal | np.floating) for x in items):
            return array
        if dtype is None and all(isinstance(x, int) for x in items):
            dtype = UINT64 if max(items) >= 2**63 else INT64
        if dtype is not None and dtype in WHOLE:
            return np.array([_integer(x, dtype) for x in items], dtype).reshape(array.shape)
        if dtype is not None:
            array = np.array([_float(x, dtype) for x in items]).reshape(array.shape)
    return array if dtype is None else converted(array, dtype, may_overflow=may_overflow)


def is_numeric(dtype: DType) -> bool:
    return dtype.kind in "biuf" or dtype in SUPPORTED or dtype in NARROW


def converted(array: HostArray, dtype: DType, *, may_overflow: bool = False) -> HostArray:
    """A numeric array in another type. Raises ValueError as `from_numbers` does."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "iu":
        # Not every pair of narrow types has a cast, and bounds would be rounded to a narrow type.
        array = array.astype(np.longdouble if array.dtype.itemsize > 8 else FLOAT64, copy=False)
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if dtype in WHOLE:
            low, end = _bounds(dtype)
            fits = (array >= low) & (array < end) & (np.trunc(array) == array)
        elif may_overflow:
            return result
        else:
            fits = np.isfinite(result) == np.isfinite(array)
    if not fits.all():
        raise _misfit(array[~fits][0], dtype)
    return result


@functools.cache
def _bounds(dtype: DType) -> tuple[int, int]:
    """The lowest value, and one more than the highest: unlike the highest, that is exact as a float."""
    if dtype == BOOL:
        return 0, 2
    limits = ml_dtypes.iinfo(dtype)
    return int(limits.min), int(limits.max) + 1


def _integer(number: Any, dtype: DType) -> int:
    low, end = _bounds(dtype)
    if math.isnan(_float(number, dtype)) or not low <= number < end or number != int(number):
        raise _misfit(number, dtype)
    return int(number)


def _float(number: Any, dtype: DType) -> float:
    try:
        return float(number)
    except OverflowError:
        raise _misfit(f"an integer of {number.bit_length()} bits", dtype) from None


def _misfit(number: object, dtype: DType) -> ValueError:
    return ValueError(f"expected values that {'are 0 or 1' if dtype == BOOL else f'fit {dtype}'}, found {number}")
