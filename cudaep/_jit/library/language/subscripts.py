"""Subscripts of arrays, lists, tuples and dicts: reading them, and assigning to them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from cudaep._dtypes import BOOL
from cudaep._jit.control.iteration import item_of, length_of
from cudaep._jit.control.writes import store, write
from cudaep._jit.library.language import lists, operators
from cudaep._jit.library.operands import index_items
from cudaep._jit.objects.arrays import Array, Buffer, Indexed
from cudaep._jit.objects.containers import Dict, List, as_tree, leaves
from cudaep._jit.objects.conversion import (
    Opaque,
    Range,
    as_constant,
    as_element,
    as_index,
    as_tensor,
    as_value,
    describe,
)
from cudaep._jit.objects.dtypes import alternatives_of, as_stored, taken_from
from cudaep._jit.objects.unions import definite
from cudaep._jit.tensors import indexing, masks, shapes, subscript_checks
from cudaep._jit.tensors.shapes import Length
from cudaep._jit.tensors.tensor import Number, Tensor, where
from cudaep._jit.trace import Raised, Refusal


def _joined(array: Array, given: list[Any]) -> tuple[Array, list[Any]]:
    """`a[i][j]` as `a[i, j]`, so that to assign an element does not assign its row."""
    if isinstance(array, Indexed) and not any(isinstance(x, Tensor) and x.ndim for x in given):
        picks = [x for x in array.key.items if isinstance(x, int | Tensor)]
        if all(x == indexing.ALL for x in array.key.items[len(picks) :]):
            return array.base, [*picks, *given]
    return array, given


def _note(array: Array, given: list[Any], key: indexing.Key, result: Tensor) -> None:
    """Have a subscript's indices checked even if nothing uses its result. Those from a mask are in range."""
    if not any(isinstance(x, Tensor) and x.dtype == BOOL for x in given):
        for axis, item in enumerate(x for x in key.items if x is not None):
            if not isinstance(item, slice):
                subscript_checks.note(item, shapes.length(array.read(), axis), [result])


def _item_of(sequence: tuple[Any, ...] | List, index: Length) -> Any:
    item = item_of(sequence, index)
    if shapes.known(index) is None or isinstance(length_of(sequence), Tensor):
        found = (x.read() if isinstance(x, Array) else x for x in leaves(as_tree(item)))
        subscript_checks.note(index, length_of(sequence), (x for x in found if isinstance(x, Tensor)))
    return item


def get_item(container: Any, index: Any) -> Any:
    container = definite(container)
    if isinstance(container, Array) or (isinstance(container, Tensor) and not container.is_python):
        array, given = _joined(container if isinstance(container, Array) else Buffer(container), index_items(index))
        key = indexing.parse(given, contents := array.read())
        result = indexing.get(contents, key)
        _note(array, given, key, result)
        if (mask := indexing.whole_mask(given, contents)) is not None:
            masks.note(result, contents, mask)
        if key.is_basic and (result.ndim or any(x is Ellipsis for x in given)):
            return Indexed(array, key)
        return taken_from(array, as_value(result, is_c_ordered=False))
    if isinstance(container, Dict):
        return lists.get_entry(container, index)
    if isinstance(container, tuple | List):
        return lists.sliced(container, index) if isinstance(index, slice) else _item_of(container, as_index(index))
    if isinstance(container, Tensor | Number) or container is None:
        raise Raised(f"TypeError: {describe(container)} is not subscriptable")
    if isinstance(container, Opaque) and not isinstance(container, Range):
        return container.attribute("__getitem__").call([index], {})
    try:
        return as_value(as_constant(container, "a range with a subscript")[as_constant(index, "this subscript")])
    except (LookupError, TypeError) as error:
        raise Raised.like(error) from None


def set_item(container: Any, index: Any, value: Any) -> None:
    if isinstance(container := definite(container), Array):
        array, given = _joined(container, index_items(index))
        contents = array.read()
        is_basic = not any(isinstance(x, Tensor) and x.ndim for x in given)
        update = as_stored(array, (as_element if is_basic else as_tensor)(value, contents.dtype))
        result = indexing.assigned(contents, given, update)
        _note(array, given, indexing.parse(given, contents), result)
        store(array, result)
    elif isinstance(container, Dict):
        write(container, container.contents() | {lists.key_of(index): value})
    elif isinstance(container, List) and not isinstance(index, slice):
        lists.set_item(container, as_index(index), value)
    else:
        raise Refusal(f"jit cannot assign to this subscript of {describe(container)}; use an array")


def _for_all(value: Any, mask: Tensor) -> Any:
    """An operand for the elements that a mask chooses, as one for all the elements. None if there is no such one."""
    if isinstance(value, Tensor | Number):
        return value
    whole = masks.unmasked(value.read(), mask) if isinstance(value, Array) else None
    return None if whole is None else Buffer(whole)


def operate_on_item(function: Callable[..., Any], container: Any, index: Any, operand: Callable[[], Any]) -> None:
    """As `container[index] += operand()`."""
    item, mask = get_item(container, index), None
    if (
        isinstance(container, Array)
        and isinstance(index, Array)
        and function is not operator.pow
        and not alternatives_of(container)
    ):
        mask = indexing.whole_mask([index.read()], old := container.read())
    value = operand()  # It may change the array or the mask.
    if mask is not None and index.read().value is mask.value and (whole := _for_all(value, mask)) is not None:
        # It costs less to work on all the elements than to find the chosen ones.
        new = operators.operate_in_place(function, Buffer(old), whole).read()
        return store(container, where(mask, new, container.read()))
    result = operators.operate_in_place(function, item, value)
    is_done = result is item and (isinstance(container, List | Dict) or isinstance(item, Indexed))
    return None if is_done else set_item(container, index, result)
