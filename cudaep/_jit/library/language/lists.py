"""The methods and the operators of lists, tuples and dicts."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from cudaep._dtypes import INT64
from cudaep._jit.control.flow import branch
from cudaep._jit.control.iteration import (
    MOST_LISTED,
    MOST_UNROLLED,
    Items,
    Iterable,
    for_all,
    item_of,
    items_of,
    length_of,
    source_of,
    unpacked,
)
from cudaep._jit.control.merging import Variable
from cudaep._jit.control.writes import append, hold, write
from cudaep._jit.library.operands import count_from, integer_slice
from cudaep._jit.library.registry import implements, method
from cudaep._jit.objects import containers
from cudaep._jit.objects.arrays import Buffer, overlapping
from cudaep._jit.objects.containers import Column, Columns, Dict, List, LongTuple, Vector
from cudaep._jit.objects.conversion import as_constant, as_index, as_operand, describe, fixed_items
from cudaep._jit.objects.unions import UNUSED, Union, bound, definite
from cudaep._jit.tensors import indexing, shapes
from cudaep._jit.tensors.checks import promoted
from cudaep._jit.tensors.shapes import Length, known
from cudaep._jit.tensors.tensor import (
    Number,
    Tensor,
    cast,
    constant,
    equal,
    require,
    tensor,
    where,
)
from cudaep._jit.trace import Raised, Refusal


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
    hold(owner, items)
    return containers.in_columns(items, containers.type_of(items))


method(List, "append")(append)


@method(List, "extend")
def extend(owner: List, iterable: Any) -> None:
    iterable = copy(iterable) if iterable is owner else iterable
    for_all(source_of(iterable), functools.partial(append, owner), "extend", MOST_LISTED)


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


def as_long_tuple(items: List) -> Any:
    if isinstance(contents := items.contents(), tuple):
        return contents
    _share_items(result := LongTuple(contents), items)
    return result


def transposed(rows: Any) -> Items | None:
    """As `zip(*rows)`, if that is a list of tuples or lists in columns."""
    if not isinstance(rows, List) or not isinstance(items := rows.contents(), Columns):
        return None
    if not isinstance(items.tree, tuple) or isinstance(items.tree, Vector) or getattr(items.tree, "keys", None):
        return None
    columns = tuple(LongTuple(Columns(x)) for x in items.tree)
    for column in columns:
        _share_items(column, rows)
    require(tensor(items.length) > 0, "zip(*rows) has no columns, since the list is empty; test it first")
    return Items(len(columns), lambda k: columns[as_constant(k, "a position in zip(*rows)")], len(columns))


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
        return column.rearranged(functools.partial(_without, index))

    write(owner, Columns(containers.mapped(without, columns.tree)))
    return item


def _without(index: Length, x: Tensor) -> Tensor:
    before = indexing.at(x, slice(index))
    if index == -1:
        return before
    return shapes.concatenate([before, indexing.at(indexing.at(x, slice(index, None)), slice(1, None))], 0)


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
    if isinstance(sequence, LongTuple):
        return as_long_tuple(sliced(copy(sequence), part))
    part = integer_slice(part)
    items = sequence.contents()
    if isinstance(items, tuple) and not (
        items and any(isinstance(n, Tensor) for n in (part.start, part.stop, part.step))
    ):
        return List(items[part] if items else ())
    columns = _columns(sequence)
    if not any(column.type.shape for column in columns):
        tree = containers.mapped(lambda x: x.rearranged(lambda y: indexing.at(y, part)), columns.tree)
        return List(Columns(tree))
    positions, result = Buffer(indexing.at(shapes.arange(0, columns.length), part)), List(())
    for_all(items_of(positions), lambda k: append(result, item_of(sequence, k)), "slice")
    return result


def set_item(owner: List, index: Length, item: Any) -> None:
    """As `owner[index] = item`."""
    items = owner.contents()
    if isinstance(items, tuple) and (position := known(index)) is not None:
        item_of(owner, position)
        return write(owner, (*items[:position], item, *items[position:][1:]))
    columns, item = _columns(owner), containers.mapped(definite, containers.as_tree(item, is_kept=True))
    wanted = containers.common_type(columns.type, containers.item_type(item))

    def changed(column: Column, new: Any) -> Column:
        if not column.type.shape:
            return column.rearranged(lambda old, x: indexing.assigned(old, [index], x), as_operand(new))
        position = where(tensor(index) < 0, tensor(index) + columns.length, index).value
        rest = Column(column.type, column.each_part("SequenceErase", position))
        array = promoted(as_operand(new), column.type.dtype)
        return Column(column.type, rest.each_part("SequenceInsert", array, position))

    write(owner, Columns(containers.mapped(changed, containers.in_columns(columns, wanted).tree, item)))
    return hold(owner, item)


def operate(function: Callable[..., Any], *operands: Any) -> Any:
    """The sum of two lists or tuples, or a multiple of one."""
    a, b = (fixed_items(x) if isinstance(x, LongTuple) else x for x in (operands[0], operands[-1]))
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
    sizes = [count_from(count), length_of(sequence)]
    return List(Columns(_columns(sequence).tree.rearranged(lambda x: shapes.flatten(shapes.broadcast_to(x, sizes)))))


def key_of(value: Any) -> Any:
    key = as_constant(value, "a dict's key")
    try:
        hash(key)
    except TypeError as error:
        raise Raised.like(error) from None
    return key


def _looked_up(owner: Dict, key: Any, missing: Callable[[], Any]) -> Any:
    """The value for a key, which may be computed if it is one of some strings, or if the dict is a table of numbers."""
    entries = owner.contents()
    if isinstance(key, Union) and key.other is UNUSED:
        tests = [(key.holds(x), value) for x, value in entries.items()]
    elif (
        isinstance(key, Tensor)
        and key.constant is None
        and len(entries) <= MOST_UNROLLED
        and all(isinstance(x, Tensor | Number) for entry in entries.items() for x in entry)
    ):
        tests = [(equal(key, x), value) for x, value in entries.items()]
    else:
        return entries[key] if (key := key_of(key)) in entries else missing()
    found, is_found = Variable("", UNUSED), tensor(False)
    for test, value in tests:
        branch(test, functools.partial(found.set, value), lambda: None)
        is_found |= test
    return branch(is_found, lambda: bound(found.get(), "the value"), missing)


def get_entry(owner: Dict, key: Any) -> Any:
    def missing() -> None:
        raise Raised("KeyError: the dict has no such key" if isinstance(key, Tensor | Union) else f"KeyError: {key!r}")

    return _looked_up(owner, key, missing)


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
    return _looked_up(owner, key, lambda: default)


@method(Dict, "setdefault")
def set_default(owner: Dict, key: Any, default: Any = None, /) -> Any:
    if (key := key_of(key)) not in owner.contents():
        write(owner, owner.contents() | {key: default})
    return owner.contents()[key]


@method(Dict, "pop")
def pop_entry(owner: Dict, key: Any, default: Any = UNUSED, /) -> Any:
    if (key := key_of(key)) not in owner.contents() and default is not UNUSED:
        return default
    value = get_entry(owner, key)
    write(owner, {x: y for x, y in owner.contents().items() if x != key})
    return value


@dataclass(frozen=True)
class _DictView(Iterable):
    """A dict's keys, values or items, which see what is assigned later."""

    owner: Dict
    of_entry: Callable[[Any, Any], Any]
    description = "a view of a dict"

    def take(self) -> Items:
        keys = items_of(self.owner)
        return replace(keys, item=lambda k: self.of_entry(key := keys.item(k), get_entry(self.owner, key)))


method(Dict, "copy")(lambda owner: dict_(owner))
method(Dict, "keys")(lambda owner: _DictView(owner, lambda key, _: key))
method(Dict, "values")(lambda owner: _DictView(owner, lambda _, value: value))
method(Dict, "items")(lambda owner: _DictView(owner, lambda *entry: entry))
