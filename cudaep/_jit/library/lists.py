"""The methods and the operators of lists, tuples and dicts."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from cudaep._dtypes import INT64
from cudaep._jit.control.iteration import for_each, item_of, items_of, length_of, unpacked
from cudaep._jit.control.writes import write
from cudaep._jit.library.registry import implements, method
from cudaep._jit.objects import containers
from cudaep._jit.objects.arrays import Buffer, overlapping
from cudaep._jit.objects.containers import Column, Columns, Dict, List, of_vector
from cudaep._jit.objects.conversion import as_constant, as_index, as_operand, describe, fixed_items
from cudaep._jit.objects.unions import definite
from cudaep._jit.tensors import indexing, shapes
from cudaep._jit.tensors.shapes import Length, known
from cudaep._jit.tensors.tensor import Number, Tensor, cast, constant, maximum, python_number, require, tensor, where
from cudaep._jit.trace import Raised, Refusal

MOST_LISTED = 16
"""A list of up to so many items is made item by item, so that they can differ and be unpacked at no cost."""


def _hold(owner: List, item: Any) -> None:
    """Note that a list's columns have a copy of what Python's list would refer to."""
    for array in containers.arrays_in(item):
        owner.may_overlap(array.buffer)


def _share_items(owner: List, source: List) -> None:
    """Note that a list has the arrays in another's columns."""
    if isinstance(items := source.contents(), Columns) and any(column.type.shape for column in items):
        # Through an array that stands for them all, since a change to one of the lists itself leaves the other alone.
        owner.may_overlap(overlapping(constant(False), source))


def _columns(owner: List) -> Columns:
    if isinstance(items := owner.contents(), Columns):
        return items
    if not items:
        raise Raised("IndexError: the list is empty")
    _hold(owner, items)
    return containers.in_columns(items, containers.type_of(items))


@method(List, "append")
def append(owner: List, item: Any) -> None:
    if isinstance(items := owner.contents(), Columns):
        write(owner, items.appended(item := containers.mapped(definite, item)))
        _hold(owner, item)
    else:
        write(owner, (*items, item))


@method(List, "extend")
def extend(owner: List, iterable: Any) -> None:
    iterable = copy(iterable) if iterable is owner else iterable
    for_each(items_of(iterable), lambda item: append(owner, item) is None, "extend", MOST_LISTED)


@implements(list, folds=False)
def list_(iterable: Any = (), /) -> List:
    if isinstance(iterable, List):
        return copy(iterable)
    extend(result := List(()), iterable)
    return result


@implements(tuple, folds=False)
def tuple_(iterable: Any = (), /) -> tuple[Any, ...]:
    return unpacked(iterable)


@method(List, "copy")
def copy(owner: List) -> List:
    _share_items(result := List(owner.contents()), owner)
    return result


@method(List, "clear")
def clear(owner: List) -> None:
    write(owner, ())


@method(List, "pop")
def pop(owner: List, index: Any = -1, /) -> Any:
    items, index = owner.contents(), as_index(index)
    item = item_of(owner, index)
    if isinstance(items, tuple) and isinstance(index, int):
        write(owner, (*items[:index], *items[index:][1:]))
        return item
    columns = _columns(owner)
    require(
        (tensor(index) < columns.length) & (tensor(index) + columns.length >= 0), "IndexError: pop index out of range"
    )

    def without(column: Column) -> Column:
        if column.type.shape:
            return Column(column.type, column.each_part("SequenceErase", cast(index, INT64).value))
        rest = [] if index == -1 else [indexing.at(indexing.at(column.vector, slice(index, None)), slice(1, None))]
        before = indexing.at(column.vector, slice(index))
        return of_vector(shapes.concatenate([before, *rest], 0) if rest else before, column.type.is_python)

    write(owner, Columns(containers.mapped(without, columns.tree)))
    return item


@method(List, "insert")
def insert(owner: List, index: Any, item: Any, /) -> None:
    result = sliced(owner, slice(index))
    append(result, item)
    extend(result, sliced(owner, slice(index, None)))
    _become(owner, result)


@method(List, "reverse")
def reverse(owner: List) -> None:
    _become(owner, sliced(owner, slice(None, None, -1)))


def _become(owner: List, other: List) -> None:
    write(owner, other.contents())
    _share_items(owner, other)


def sliced(sequence: Any, part: slice) -> Any:
    """As `sequence[part]`."""
    if isinstance(sequence, tuple):
        return sequence[as_constant(part, "a slice of a tuple")]
    part = slice(*(n if n is None else as_index(n) for n in (part.start, part.stop, part.step)))
    items = sequence.contents()
    if isinstance(items, tuple) and not (
        items and any(isinstance(n, Tensor) for n in (part.start, part.stop, part.step))
    ):
        return List(items[part] if items else ())
    columns = _columns(sequence)
    if not any(column.type.shape for column in columns):
        tree = containers.mapped(lambda x: of_vector(indexing.at(x.vector, part), x.type.is_python), columns.tree)
        return List(Columns(tree))
    positions, result = Buffer(indexing.at(shapes.arange(0, columns.length), part)), List(())
    for_each(items_of(positions), lambda k: append(result, item_of(sequence, k)) is None, "slice")
    return result


def set_item(owner: List, index: Length, item: Any) -> None:
    """As `owner[index] = item`."""
    items = owner.contents()
    if isinstance(items, tuple) and (position := known(index)) is not None:
        item_of(owner, position)
        return write(owner, (*items[:position], item, *items[position:][1:]))
    columns, item = _columns(owner), containers.mapped(definite, item)
    wanted = containers.common_type(columns.type, containers.item_type(item))

    def changed(column: Column, new: Any) -> Column:
        new = cast(as_operand(new), column.type.dtype)
        if not column.type.shape:
            return of_vector(indexing.assigned(column.vector, [index], new), column.type.is_python)
        position = where(tensor(index) < 0, tensor(index) + columns.length, index).value
        rest = Column(column.type, column.each_part("SequenceErase", position))
        return Column(column.type, rest.each_part("SequenceInsert", new, position))

    write(owner, Columns(containers.mapped(changed, containers.in_columns(columns, wanted).tree, item)))
    return _hold(owner, item)


def operate(function: Callable[..., Any], *operands: Any) -> Any:
    """The sum of two lists or tuples, or a multiple of one."""
    a, b = operands[0], operands[-1]
    if function is operator.add and isinstance(a, tuple) and isinstance(b, tuple):
        return (*a, *b)
    if function is operator.add and isinstance(a, List) and isinstance(b, List):
        extend(result := copy(a), b)
        return result
    if function is operator.mul:
        return _repeated(a, as_index(b)) if isinstance(a, tuple | List) else _repeated(b, as_index(a))
    found = " and ".join(map(describe, operands))
    raise Refusal(f"jit has no `{function.__name__}` for {found}; make arrays of them, or compare their items")


def _repeated(sequence: tuple[Any, ...] | List, count: Length) -> Any:
    if isinstance(sequence, tuple):
        return sequence * as_constant(count, "the length of a tuple")
    items = fixed_items(sequence)
    if (
        not items
        or not all(isinstance(x, Tensor | Number) for x in items)
        or (isinstance(count, int) and count <= MOST_LISTED)
    ):
        return List(items * as_constant(count, "the length of a list of arrays or lists"))
    column, count = _columns(sequence).tree, python_number(maximum(count, 0), shapes.LENGTH_RANGE)  # type: ignore[assignment]
    rows = shapes.broadcast_to(column.vector, [count, length_of(sequence)])
    return List(Columns(of_vector(shapes.flatten(rows), column.type.is_python)))


def key_of(value: Any) -> Any:
    key = as_constant(value, "a dict's key")
    try:
        hash(key)
    except TypeError as error:
        raise Raised.like(error) from None
    return key


def get_entry(owner: Dict, key: Any) -> Any:
    if (key := key_of(key)) not in owner.contents():
        raise Raised(f"KeyError: {key!r}")
    return owner.contents()[key]


@implements(dict, folds=False)
def dict_(entries: Any = (), /, **more: Any) -> Dict:
    if isinstance(entries := definite(entries), Dict):
        return Dict(entries.contents() | more)
    return Dict({key_of(key): value for key, value in (unpacked(pair, 2) for pair in unpacked(entries))} | more)


@method(Dict, "update")
def update(owner: Dict, entries: Any = (), /, **more: Any) -> None:
    write(owner, owner.contents() | dict_(entries, **more).contents())


@method(Dict, "get")
def get(owner: Dict, key: Any, default: Any = None, /) -> Any:
    return owner.contents().get(key_of(key), default)


method(Dict, "copy")(lambda owner: dict_(owner))
method(Dict, "keys")(lambda owner: tuple(owner.contents()))
method(Dict, "values")(lambda owner: tuple(owner.contents().values()))
method(Dict, "items")(lambda owner: tuple(owner.contents().items()))
