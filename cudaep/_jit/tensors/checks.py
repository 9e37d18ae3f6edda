"""Checks on all the elements of a tensor."""

from __future__ import annotations

from cudaep._dtypes import BOOL, FLOAT64, INT32, DType
from cudaep._jit.tensors.tensor import Operand, Tensor, cast, constant, op, part_type, require, where
from cudaep._jit.trace import current


def any_of(mask: Tensor) -> Tensor:
    """Whether some element of a tensor of bools is true."""
    if mask.constant is not None:
        return constant(mask.constant.any())
    return op("ReduceMax", cast(mask, INT32), shape=(), keepdims=0) > 0 if mask.ndim else mask


def require_all(condition: Tensor, problem: str) -> None:
    """End the run with an error unless every element is true."""
    require(~any_of(~condition) if condition.ndim else condition, problem)


def promoted(x: Operand, dtype: DType) -> Tensor:
    """A value in the type that it shares with another path's. If it is used, no integer may have been rounded."""
    result = cast(x, dtype)
    if not isinstance(x, Tensor) or x.constant is not None or x.dtype.kind not in "iu" or part_type(dtype) != FLOAT64:
        return result
    if x.dtype.itemsize < 8 or max(map(abs, x.bounds)) <= 2**53:
        return result
    trace, problem = current(), "an integer beyond 2**53 is held where floats are too; make all of them integers"
    node = trace.builder.fail_if(any_of((x > 2**53) | (x < -(2**53))).value)
    trace.checks.setdefault(node, (trace.place, problem))
    return where(Tensor(BOOL, (), tuple(node.outputs)), 0, result)
