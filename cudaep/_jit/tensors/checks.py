"""Checks on all the elements of a tensor, and on what a conversion to a common type loses."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cudaep._dtypes import BOOL, INT32, INT64, DType
from cudaep._jit.tensors.tensor import Operand, Tensor, cast, check, constant, op, require, tensor, where


def any_of(mask: Tensor) -> Tensor:
    """Whether some element of a tensor of bools is true."""
    if mask.constant is not None:
        return constant(mask.constant.any())
    return op("ReduceMax", cast(mask, INT32), shape=(), keepdims=0) > 0 if mask.ndim else mask


def require_all(condition: Tensor, problem: str) -> None:
    """End the run with an error unless every element is true."""
    require(~any_of(~condition) if condition.ndim else condition, problem)


def exact_range(dtype: DType) -> tuple[int, int]:
    """The least and the greatest integer between which a type tells every one from all others."""
    if dtype.kind in "fc":
        most = 2 ** (np.finfo(dtype).nmant + 1) - 1  # The next is exact too, but the one after it is rounded to it.
        return -most, most
    return (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def is_exact(x: Tensor, dtype: DType) -> bool:
    """Whether a type is sure to hold a tensor's numbers as they are."""
    if x.dtype == dtype or (x.dtype.kind == "c" and dtype.kind != "c"):
        return x.dtype == dtype
    if x.constant is not None:
        with np.errstate(all="ignore"):
            # Python compares an integer with a float exactly.
            same = x.constant.astype(dtype).astype(object) == x.constant.astype(object)
        return bool(np.all(same | (np.isnan(x.constant) & (dtype.kind in "fc"))))
    if x.dtype.kind in "fc":
        return bool(np.can_cast(x.dtype, dtype))
    (low, high), (least, most) = exact_range(x.dtype), exact_range(dtype)
    low, high = x.bounds if x.dtype == INT64 else (low, high)
    return least <= low and high <= most


def unless_lost(held: Tensor, x: Tensor, condition: Tensor | bool = True) -> Tensor:
    """`held`, which is `x` in another type under a condition. If it is used, only a float may have been rounded."""
    if is_exact(x, held.dtype):
        return held
    if x.dtype.kind in "iu":
        (low, high), (least, most) = exact_range(x.dtype), exact_range(held.dtype)
        is_lost = (x < max(low, least)) | (x > min(high, most))
        problem = f"an integer is held as {held.dtype}, as on another path, and does not fit; give all paths one type"
    else:
        limits, size = np.finfo(held.dtype), abs(x)
        is_lost = (size > float(limits.max)) & (size < np.inf)
        if x.constant is not None:
            is_lost |= (size > 0) & (size < float(limits.smallest_subnormal))
        problem = f"a number is held as {held.dtype}, as on another path, and does not fit; give all paths one type"
    if is_lost.constant is not None and not is_lost.constant.any():
        return held
    checked = where(check(any_of(is_lost) & condition, problem), 0, cast(held, held.dtype))
    return replace(checked, is_python=held.is_python)


def promoted(x: Operand, dtype: DType, condition: Tensor | bool = True) -> Tensor:
    """A value in the type that it shares with other items or paths, checked as by `unless_lost`."""
    return unless_lost(cast(x, dtype), tensor(x), condition)
