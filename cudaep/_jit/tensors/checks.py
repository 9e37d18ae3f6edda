"""Conditions on all the elements of a tensor."""

from __future__ import annotations

from cudaep._dtypes import INT32
from cudaep._jit.tensors.tensor import Tensor, cast, constant, op, require


def any_of(mask: Tensor) -> Tensor:
    """Whether some element of a tensor of bools is true."""
    if mask.constant is not None:
        return constant(mask.constant.any())
    return op("ReduceMax", cast(mask, INT32), shape=(), keepdims=0) > 0 if mask.ndim else mask


def require_all(condition: Tensor, problem: str) -> None:
    """End the run with an error unless every element is true."""
    require(~any_of(~condition) if condition.ndim else condition, problem)
