"""Arrays whose dtype depends on the path, as that of `np.full(3, y)` does if `y` is a `Variant`.

The model holds such an array in the promoted dtype, and its buffer has the others as `alternatives`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from cudaep._dtypes import INT64, DType
from cudaep._jit.objects.arrays import Array
from cudaep._jit.tensors.checks import any_of, exact_range
from cudaep._jit.tensors.tensor import Operand, Tensor, cast, python_number, require, tensor, where
from cudaep._jit.tensors.variants import tag_for, variant

_SUMS = -(2**40), 2**40
"""The bounds of a sum of small integers."""


def alternatives_of(array: Array) -> dict[DType, Tensor]:
    """The other dtypes that an array may have in NumPy, each with the condition for it."""
    return array.buffer.alternatives


def with_alternatives(
    result: Array | Tensor, held: Tensor, alternatives: dict[DType, Tensor], is_small: bool = False
) -> Array | Tensor:
    """A function's new array or number, with the values `held` and some other dtypes.

    With `is_small`, its integers are known to fit a float. Nothing then needs to know the dtype in order to check that.
    """
    if isinstance(result, Tensor):
        return _number(replace(held, is_python=result.is_python), alternatives, is_small) if alternatives else held
    if held.parts != result.read().parts:
        result.buffer.set(result.buffer_with(held))
    result.buffer.small_contents = result.buffer.get() if is_small else None
    result.buffer.alternatives = {dtype: tensor(python_number(x)) for dtype, x in alternatives.items()}
    return result


def _number(held: Tensor, alternatives: dict[DType, Tensor], is_small: bool) -> Tensor:
    tag: Operand = tag_for(held.dtype, held.is_python)
    values = {tag_for(held.dtype, held.is_python): held}
    for dtype, condition in alternatives.items():
        own = cast(replace(held, is_python=False), dtype)
        own = tensor(python_number(own)) if held.is_python else own
        own = replace(own, bounds=_SUMS) if is_small and own.dtype == INT64 else own
        values[key := tag_for(own.dtype, own.is_python)] = own
        tag = python_number(where(condition, key, tag))
    return variant(held, tag, dict(sorted(values.items())))


def taken_from(array: Array, part: Any) -> Any:
    """An element of an array, or a copy of some, with the array's alternatives."""
    if not (alternatives := alternatives_of(array)):
        return part
    return with_alternatives(part, part if isinstance(part, Tensor) else part.read(), alternatives)


def as_result(array: Array) -> Tensor:
    """An array's contents, checked to be no integers that its floats have rounded."""
    x, is_small = array.read(), array.buffer.get() is array.buffer.small_contents
    if x.dtype.kind == "f" and not is_small and (condition := alternatives_of(array).get(INT64)) is not None:
        is_lost = any_of(abs(x) > float(exact_range(x.dtype)[1]))
        require(~(is_lost & condition), f"an integer is held as {x.dtype} and does not fit; give all paths one type")
    return x


def as_stored(array: Array, x: Tensor) -> Tensor:
    """Values in the dtype that an array is held in, after the conversion to the one that it has in NumPy."""
    result = x
    for dtype, condition in alternatives_of(array).items():
        result = where(condition, cast(cast(x, dtype), x.dtype), result)
    return result
