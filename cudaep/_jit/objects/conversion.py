"""Converting what variables hold: to tensors, to truth, to integers and to Python's own constants."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cudaep._building import Region, new_value
from cudaep._dtypes import BOOL, DType
from cudaep._jit.objects import containers
from cudaep._jit.objects.arrays import Array, Buffer, Object
from cudaep._jit.objects.containers import Column, Columns, Dict, List, Record, Row, Vector
from cudaep._jit.objects.unions import UNUSED, Union, definite
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.shapes import Length
from cudaep._jit.tensors.tensor import (
    Number,
    Operand,
    Tensor,
    by_parts,
    cast,
    check_type,
    constant,
    equal,
    op,
    python_number,
    require,
    tensor,
)
from cudaep._jit.tensors.variants import Variant, dispatch
from cudaep._jit.trace import Raised, Refusal, current

CONSTANTS = (
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    type(None),
    type(...),
    type,
    np.dtype,
    enum.Enum,
    np.finfo,
    np.iinfo,
)
"""The immutable objects that variables hold as they are."""


class Opaque:
    """The base of the interpreter's other values: functions, ranges, and objects from outside."""

    description = "an object"

    def attribute(self, name: str) -> Any:
        raise Refusal(
            f"jit does not know the attribute `{name}` of {self.description}; compute it outside the function"
        )

    def has(self, name: str) -> bool:
        raise Refusal(f"jit cannot tell the attributes of {self.description}; pass a flag")

    def call(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        raise Raised(f"TypeError: {self.description} is not callable")

    def truth(self) -> Tensor | bool:
        return True


@dataclass(frozen=True)
class Range(Opaque):
    start: Length
    stop: Length
    step: Length
    description = "a range"

    @property
    def count(self) -> Length:
        """Its length, or a negative number if that is 0."""
        start, stop, step = self.start, self.stop, self.step
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
            return len(range(start, stop, step))
        if step == 1:
            return stop if start == 0 else python_number(tensor(stop) - start)  # type: ignore[return-value]
        return python_number(-((tensor(start) - stop) // step))  # type: ignore[return-value]

    def item(self, index: Length) -> Length:
        (low, high), ends = tensor(self.start).bounds, tensor(self.stop).bounds
        is_up, is_down = tensor(self.step).bounds[0] > 0, tensor(self.step).bounds[1] < 0
        offset = tensor(index) if self.step == 1 else tensor(index) * self.step
        bounds = low if is_up else min(low, ends[0] + 1), high if is_down else max(high, ends[1] - 1)
        bounds = (bounds[0], ends[1] - 1) if is_up else (ends[0] + 1, bounds[1]) if is_down else bounds
        return python_number(offset if self.start == 0 else offset + self.start, bounds)  # type: ignore[return-value]

    def truth(self) -> Tensor | bool:
        return truth(tensor(self.count) > 0)


def describe(value: Any) -> str:
    """What messages call a value."""
    if isinstance(value, Array):
        return f"an array {value.read()}"
    if isinstance(value, Tensor):
        return str(value)
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    if isinstance(value, Record):
        return f"a {value.python_class.__name__}"
    return value.description if isinstance(value, Opaque) else type(value).__name__


def as_operand(value: Any) -> Operand:
    """A value as a ufunc takes it. Python's numbers stay so."""
    value = definite(value)
    if isinstance(value, Tensor | Number):
        return value
    if isinstance(value, Array):
        return value.read()
    if isinstance(value, Range):
        return shapes.arange(value.start, value.stop, value.step)
    items = value.contents() if isinstance(value, List) else value
    if isinstance(items, Columns):
        return _stacked(items.tree)
    if not isinstance(items, tuple):
        raise Refusal(f"expected a number or an array, found {describe(value)}; pass its numbers or arrays themselves")
    return shapes.stack([as_tensor(item) for item in items]) if items else constant([])


def as_tensor(value: Any, dtype: DType | None = None) -> Tensor:
    """As `numpy.asarray`."""
    items = value.contents() if isinstance(value, List) else value
    if dtype is not None and isinstance(items, tuple) and items:
        return shapes.stack([as_element(item, dtype) for item in items])
    operand = as_operand(value)
    is_complex = isinstance(operand, Tensor) and operand.operand_type is complex and not isinstance(operand, Variant)
    if is_complex and dtype is not None and dtype.kind in "iuf":
        raise Raised(f"TypeError: Python's complex number cannot become {dtype}; take its .real")
    if dtype is None and not isinstance(operand, Tensor):
        return constant(operand)
    return cast(operand, tensor(operand).dtype if dtype is None else dtype)


def as_element(value: Any, dtype: DType) -> Tensor:
    """As `as_tensor`, for what NumPy stores as one element. Even its own scalars must then fit a signed integer."""
    x = definite(value)
    is_scalar = isinstance(x, Tensor) and not x.ndim and x.dtype.kind in "iuf"
    if is_scalar and dtype.kind == "i" and not np.can_cast(x.dtype, dtype):
        return tensor(dispatch(lambda y: cast(python_number(tensor(y)), dtype), x))
    return as_tensor(x, dtype)


def _stacked(tree: Any) -> Tensor:
    if isinstance(tree, Row) and tree.keys is not None:
        raise Refusal("jit has no arrays of dicts; make a list of one key's values")
    if isinstance(tree, Vector):
        return _stacked(tree[0])
    if not isinstance(tree, Column):
        return shapes.stack([_stacked(branch) for branch in tree], 1)
    return joined(tree, 0, is_new_axis=True) if tree.type.shape else tree.vector


def joined(column: Column, axis: int, is_new_axis: bool) -> Tensor:
    """A column's arrays, stacked or concatenated. An empty list gives an array without rows."""
    kind, builder = column.type, current().builder
    axis = shapes.normalize_axis(axis, len(kind.shape) + is_new_axis)
    shape = (*kind.shape[:axis], None, *kind.shape[axis + (not is_new_axis) :])
    nothing = constant(np.zeros([n or 0 for n in shape], kind.dtype))
    has_items = tensor(Columns(column).length) > 0

    def one(sequence: Tensor, empty: Tensor) -> Tensor:
        # ConcatFromSequence refuses an empty sequence.
        regions = [Region(builder.region), Region(builder.region)]
        with builder.inside(regions[0]):
            whole = op("ConcatFromSequence", sequence, shape=shape, axis=axis, new_axis=int(is_new_axis))
        builder.branch(has_items.value, regions, [(whole.value, empty.value, result := new_value(empty.dtype, shape))])
        return Tensor(empty.dtype, shape, (result,))

    return by_parts(one, Tensor(kind.dtype, (), column.parts), nothing)


def as_array(value: Any) -> Array:
    """As `numpy.asarray`: an array itself, or a new one."""
    value = definite(value)
    return value if isinstance(value, Array) else Buffer(as_tensor(value))


def as_new_array(result: Tensor) -> Any:
    """For `as_value`, the result of a function that gives an array even if that has no axes."""
    return result if result.ndim else Buffer(result)


def as_value(result: Any, is_c_ordered: bool = True) -> Any:
    """A result of tensors, or of NumPy itself, as a variable holds it: a tensor with axes becomes a new array."""
    if isinstance(result, np.ndarray):
        return Buffer(constant(result), result.flags.c_contiguous)
    if isinstance(result, np.generic):
        return constant(result)
    if isinstance(result, Tensor):
        is_known = result.is_python and result.constant is not None
        return Buffer(result, is_c_ordered) if result.ndim else python_number(result) if is_known else result
    if isinstance(result, tuple):
        return containers.rebuilt(result, [as_value(item, is_c_ordered) for item in result])
    if isinstance(result, list):
        return List(tuple(as_value(item, is_c_ordered) for item in result))
    return Range(result.start, result.stop, result.step) if isinstance(result, range) else result


def as_index(value: Any) -> Length:
    """As `operator.index`."""
    x = as_operand(value)
    if isinstance(x, int):
        return int(x)
    if isinstance(x, Variant) and x.dtype.kind not in "iu":
        return dispatch(as_index, x)  # type: ignore[return-value]
    if not isinstance(x, Tensor) or x.ndim or x.dtype.kind not in ("bi" if x.is_python else "iu"):
        raise Raised(f"TypeError: expected an integer, found {describe(x)}")
    return x if x.is_python and x.dtype != BOOL else python_number(cast(x, np.result_type(x.dtype, np.uint8)))  # type: ignore[return-value]


def as_lengths(value: Any) -> list[Length]:
    """A shape, as NumPy takes one: an integer, or several."""
    value = definite(value)
    if isinstance(value, Array) and value.read().ndim:
        value = as_constant(value, "a shape that is given as an array").tolist()
        return [as_index(x) for x in value]
    return [as_index(x) for x in (fixed_items(value) if isinstance(value, tuple | List) else [value])]


def as_dtype(value: Any) -> DType | None:
    try:
        return None if value is None else check_type(np.dtype(as_constant(value, "a dtype")))
    except TypeError as error:
        raise Raised.like(error) from None


def fixed_items(value: tuple[Any, ...] | List) -> tuple[Any, ...]:
    """The items of a tuple or a list, whose length must be a constant."""
    items = value if isinstance(value, tuple) else value.contents()
    if not isinstance(items, Columns):
        return items
    assert isinstance(value, List)
    return tuple(items.item(k, value) for k in range(as_constant(items.length, "the length of this list")))


def as_constant(value: Any, what: str) -> Any:
    """Python's or NumPy's own object for a value that must be known while tracing, such as an axis."""
    if isinstance(value, Union):
        value = value.tag
    x = value.read() if isinstance(value, Array) else value
    if isinstance(x, Tensor):
        if x.constant is None:
            problem = f"{what} must be known before the function runs; write a constant, or take it as an argument"
            raise Refusal(problem, x.parts[0])
        return x.constant.copy() if x is not value else x.constant.item() if x.is_python else x.constant[()]
    if isinstance(x, tuple):
        return containers.rebuilt(x, [as_constant(item, what) for item in x])
    if isinstance(x, List):
        return [as_constant(item, what) for item in fixed_items(x)]
    if isinstance(x, Dict):
        return {key: as_constant(item, what) for key, item in x.contents().items()}
    if isinstance(x, slice | Range):
        return (slice if isinstance(x, slice) else range)(*as_constant((x.start, x.stop, x.step), what))
    if isinstance(x, Opaque | Object):
        raise Refusal(f"{what} cannot be {describe(x)}; write a constant")
    return definite(x)


def truth(value: Any) -> Tensor | bool:
    """As `bool`."""
    if isinstance(value, Union):
        result = equal(value.tag, 0) & (value.other is not UNUSED and _is_true_if_there(value))
        for text in sorted(filter(None, value.constants)):
            result |= value.holds(text)
        return python_number(result)  # type: ignore[return-value]
    if isinstance(value := definite(value), Array | Tensor):
        problem = "ValueError: the truth value of an array is ambiguous; use .any() or .all()"
        return python_number(cast(shapes.scalar(tensor(as_operand(value)), problem), BOOL))  # type: ignore[return-value]
    if isinstance(value, List | Dict):
        items = value.contents()
        return truth(items.length) if isinstance(items, Columns) else bool(items)
    return value.truth() if isinstance(value, Opaque) else bool(value)


def _is_true_if_there(union: Union) -> Tensor | bool:
    if isinstance(union.other, Array) and union.other.read().ndim:
        require(~equal(union.tag, 0), "ValueError: the truth value of an array is ambiguous; write `is not None`")
        return False
    return truth(union.other)
