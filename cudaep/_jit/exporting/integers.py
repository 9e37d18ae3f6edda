"""The rules for operators of integers that onnxruntime computes in float64, saturates, or gets wrong."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from cudaep._dtypes import BOOL, FLOAT64, INT32, INT64, UINT64
from cudaep._jit.control.flow import repeat
from cudaep._jit.exporting.operation import Operation, replaces
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.indexing import take
from cudaep._jit.tensors.tensor import Tensor, cast, equal, maximum, op, where


def _along_axes(operation: Operation, neutral: int, reduce: Callable[[Tensor, int], Tensor]) -> Tensor | None:
    """A reduction's result, one axis at a time. `reduce` never gets an empty one."""
    x, *given = (x for x in operation.inputs if x is not None)
    if not operation.has_ranks or not given or given[0].constant is None or not given[0].constant.size:
        return None
    axes = sorted(given[0].constant.tolist())
    for axis in axes[::-1]:
        if not x.shape[axis]:
            front = shapes.full([1 if k == axis else n for k, n in enumerate(shapes.lengths(x))], neutral, x.dtype)
            x = op("Concat", front, x, shape=(*x.shape[:axis], None, *x.shape[axis + 1 :]), axis=axis)
        x = reduce(x, axis)
    return shapes.unsqueeze(x, axes) if operation.attributes.get("keepdims", 1) else x


@replaces("ReduceSum", "i4 i8")
def _sum(operation: Operation, x: Tensor, *_: Tensor) -> Tensor | None:
    def total(x: Tensor, axis: int) -> Tensor:
        return take(op("CumSum", x, cast(axis, INT64), dtype=x.dtype), -1, axis)

    return None if _is_count(x) else _along_axes(operation, 0, total)


def _is_count(x: Tensor) -> bool:
    """Whether it is made of a comparison's bools, so that its sum is small."""
    node = x.value.producer()
    source = node and node.op_type == "Cast" and node.inputs[0] and node.inputs[0].producer()
    return bool(source and source.op_type.startswith(("Less", "Greater", "Equal", "Not", "And", "Or", "Xor", "Is")))


@replaces("ReduceProd", "i4 i8")
def _product(operation: Operation, *_: Tensor) -> Tensor | None:
    def product(x: Tensor, axis: int) -> Tensor:
        others = shapes.length(x, axis) - 1
        return repeat(others, lambda k, so_far: (so_far * take(x, k, axis),), take(x, -1, axis))[0]

    return _along_axes(operation, 1, product)


@replaces("Pow", "i4 i8")
def _power(operation: Operation, base: Tensor, exponent: Tensor) -> Tensor | None:
    """By squaring. A negative exponent is a uint64 with its top bit set."""
    if exponent.dtype.kind == "f" or not operation.has_ranks:
        return None
    if exponent.constant is not None and not exponent.ndim and (number := int(exponent.constant)) > 0:
        return functools.reduce(lambda x, digit: x * x * base if digit == "1" else x * x, f"{number:b}"[1:], base)
    exponent = cast(exponent, UINT64)
    highest = op("ReduceMax", cast(exponent, FLOAT64), shape=(), keepdims=0)
    digits = cast(op("Log", maximum(highest, 1)) / math.log(2) + 1.5, INT64)

    def step(_: object, result: Tensor, square: Tensor, rest: Tensor) -> tuple[Tensor, ...]:
        return (
            where(cast(rest & 1, BOOL), result * square, result),
            square * square,
            op("Div", rest, cast(2, rest.dtype)),
        )

    return repeat(digits, step, base * 0 + cast(exponent, base.dtype) * 0 + 1, base, exponent)[0]


@replaces("Mod", "i8 u8")
def _remainder(operation: Operation, a: Tensor, b: Tensor) -> Tensor | None:
    return a - op("Div", a, b) * b if operation.attributes.get("fmod") else None


@replaces("Range", "i8")
def _range(operation: Operation, start: Tensor, stop: Tensor, step: Tensor) -> Tensor | None:
    if (shapes.known(start), shapes.known(step)) == (0, 1):
        return None
    if shapes.known(step) == 1:
        return operation.emit(cast(0, INT64), stop - start)[0] + start
    return operation.emit(cast(0, INT64), -((start - stop) // step), cast(1, INT64))[0] * step + start


# The vector code of onnxruntime 1.30 compares the low halves of two int64 as if they had signs.


@replaces("Max Min", "i8")
def _extreme(operation: Operation, *operands: Tensor) -> Tensor | None:
    if not operation.outputs[0].shape:
        return None
    return functools.reduce(lambda a, b: where(a > b if operation.op_type == "Max" else a < b, a, b), operands)


@replaces("Sign", "i8")
def _sign(_: Operation, x: Tensor) -> Tensor:
    return cast(x > 0, INT64) - cast(x < 0, INT64)


@replaces("ReduceMax ReduceMin", "i8")
def _reduced_extreme(operation: Operation, x: Tensor, *axes: Tensor) -> Tensor:
    def reduced(half: Tensor, **attributes: int) -> Tensor:
        attributes = {**operation.attributes, **attributes}
        return op(operation.op_type, half, *axes, dtype=INT32, shape=(None,), **attributes)

    rest = x & (2**32 - 1)
    high, low = cast(op("Div", x - rest, cast(2**32, INT64)), INT32), cast(rest - 2**31, INT32)
    low = where(
        equal(high, reduced(high, keepdims=1)), low, -(2**31) if operation.op_type == "ReduceMax" else 2**31 - 1
    )
    return cast(reduced(high), INT64) * 2**32 + (cast(reduced(low), INT64) + 2**31)


@replaces("Cast", "f2 f4 f8")
def _truncated(operation: Operation, x: Tensor) -> Tensor | None:
    """By way of a wide integer, whose low bits are kept. A direct cast of what does not fit is up to the machine."""
    dtype = operation.outputs[0].dtype
    if dtype.kind not in "iu" or dtype.itemsize == 8 or dtype == INT32:
        return None
    return cast(cast(x, INT64 if dtype.itemsize == 4 else INT32), dtype)
