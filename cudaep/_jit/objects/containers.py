"""Lists and dicts, and the columns in which a model holds a list whose length shows only at run time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from cudaep._building import Shape
from cudaep._dtypes import INT64, DType
from cudaep._jit.objects.arrays import Array, Object, buffer_of, overlapping
from cudaep._jit.tensors import indexing, shapes
from cudaep._jit.tensors.checks import exact_range, promoted
from cudaep._jit.tensors.shapes import Length
from cudaep._jit.tensors.tensor import (
    INT64_RANGE,
    Number,
    Tensor,
    cast,
    constant,
    part_type,
    python_number,
    require,
    tensor,
)
from cudaep._jit.tensors.variants import Variant, coarse_bounds, tag_for, type_tag, variant
from cudaep._jit.trace import Unsettled, current


class List(Object):
    """A list. It holds a tuple of its items, or `Columns`."""


class Dict(Object):
    """A dict whose keys are constants. It holds a dict, which is never changed."""


class LongTuple(List):
    """A tuple whose length shows only at run time. It holds `Columns`."""


class Record(Object):
    """An instance that the function makes. It holds a dict of its attributes, and has a subclass for each class."""

    python_class: type


class Row(tuple[Any, ...]):
    """In a tree of columns, the items of a list, or the values of a dict that has `keys`."""

    keys: tuple[Any, ...] | None = None

    @classmethod
    def _make(cls, items: Any) -> Row:
        return cls(items)

    @classmethod
    def in_python(cls, items: Any) -> list[Any] | dict[Any, Any]:
        return list(items) if cls.keys is None else dict(zip(cls.keys, items, strict=True))


class Vector(Row):
    """A row whose items are the vector and the `_Tags` of a list of NumPy's numbers, which may have any length."""

    is_python = False

    @classmethod
    def in_python(cls, items: Any) -> list[Any]:
        vector = items[0] if isinstance(items[0], np.ndarray) else items[0].get()
        return vector.tolist() if cls.is_python else list(vector)


class _PythonVector(Vector):
    is_python = True


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Tags(Tensor):
    """The tag of each number in a list, and the types that the tags may stand for."""

    types: tuple[ItemType, ...]


@functools.cache
def _row_class(keys: tuple[Any, ...]) -> type[Row]:
    return type("Row", (Row,), {"keys": keys})


def as_tree(item: Any, is_kept: bool = False) -> Any:
    """An item with a `Row` for each list and dict in it. If that `is_kept`, they must not change from now on."""
    if is_kept and isinstance(item, Array):
        # A column has one dtype. Floats serve for int64, but not for a type that wraps around.
        for dtype, condition in item.buffer.alternatives.items():
            require(dtype == INT64 or ~condition, f"a list would hold this {dtype} array in another type; use astype")
    if type(item) in (List, Dict):
        if is_kept:
            _mark_listed(item)
        if isinstance(own := item.contents(), Columns):
            if not isinstance(column := own.tree, Column) or column.type.shape:
                return item
            tags = _Tags(INT64, (column.count,), column.all_tags().parts, types=column.type.mixed or (column.type,))
            return (_PythonVector if column.type.is_python else Vector)([column.vector, tags])
        item = _row_class(tuple(own))(own.values()) if isinstance(own, dict) else Row(own)
    return rebuilt(item, [as_tree(x, is_kept) for x in item]) if isinstance(item, tuple) else item


def _from_tree(tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return tree
    items = [_from_tree(x) for x in tree]
    if not isinstance(tree, Row):
        return rebuilt(tree, items)
    contents: Any = tuple(items)
    if isinstance(tree, Vector):
        column, tags = of_vector(items[0].read(), tree.is_python), items[1]
        is_mixed = len(tags.types) > 1
        contents = Columns(
            replace(column, type=replace(column.type, mixed=tags.types), tags=tags) if is_mixed else column
        )
    _mark_listed(made := List(contents) if tree.keys is None else Dict(tree.in_python(items)))
    return made


def _mark_listed(item: Object) -> None:
    if item.born:  # One from outside cannot change anyway.
        trace = current()
        trace.listed = trace.listed or Object(None, born=0)
        for each in (item, *(x for x, are_same in trace.state.aliases.get(item, {}).items() if are_same is not None)):
            trace.state.relate(trace.listed, each, None)


@dataclass(frozen=True)
class ItemType:
    """The type of a list's numbers or arrays."""

    dtype: DType
    shape: Shape = ()
    is_python: bool = False
    constant: bytes | None = None
    """The number that all the items are."""
    bounds: tuple[int, int] = INT64_RANGE
    mixed: tuple[ItemType, ...] = ()
    """The types that the numbers have in Python, if those are several. For `_Tags`, their `types`."""

    @property
    def tag(self) -> int:
        return tag_for(self.dtype, self.is_python)

    def number(self, held: Tensor) -> Tensor:
        """A number of this type, from a column of a type that covers it."""
        if self.constant is not None:
            number = np.frombuffer(self.constant, self.dtype)[0]
            return tensor(number.item() if self.is_python else number)
        bounds = min(self.bounds, exact_range(held.dtype), key=max) if self.dtype == INT64 else self.bounds
        return replace(cast(held, self.dtype), is_python=self.is_python, bounds=bounds)


@dataclass(frozen=True, eq=False)
class Column:
    """Numbers as a vector, or arrays as a sequence. A complex column has two `parts`."""

    type: ItemType
    parts: tuple[ir.Value, ...]
    count: int | None = None
    tags: Tensor | None = None
    """For numbers of mixed types, the tag of each, as a `Variant` has."""

    @property
    def vector(self) -> Tensor:
        return Tensor(self.type.dtype, (self.count,), self.parts)

    def all_tags(self) -> Tensor:
        """The tag of each number, even if they are all the same."""
        return shapes.full(shapes.lengths(self.vector), self.type.tag, INT64) if self.tags is None else self.tags

    def rearranged(self, rule: Callable[..., Tensor], *items: Any) -> Column:
        """The column that a rule makes of the vector and of some new numbers, whose types it covers."""
        vector = rule(self.vector, *(promoted(x, self.type.dtype) for x in items))
        tags = None if self.tags is None else rule(self.tags, *(cast(type_tag(tensor(x)), INT64) for x in items))
        return Column(self.type, vector.parts, vector.shape[0], tags)

    def number(self, index: Length) -> Tensor:
        held = indexing.take(self.vector, index, 0)
        own = replace(held, is_python=self.type.is_python)
        if self.tags is None:
            return own
        tag = python_number(indexing.take(self.tags, index, 0))
        return variant(own, tag, {x.tag: x.number(held) for x in self.type.mixed})

    def each_part(self, op_type: str, *others: Tensor | ir.Value) -> tuple[ir.Value, ...]:
        """An operator of sequences, applied to each part."""
        operands = [x.parts if isinstance(x, Tensor) else (x, x) for x in others]
        return tuple(current().builder.op(op_type, *own) for own in zip(self.parts, *operands, strict=False))


@dataclass(frozen=True, eq=False)
class Columns:
    """A list's items. `tree` is a column, or if the items are tuples, a tuple of trees."""

    tree: Any

    def __iter__(self) -> Iterator[Column]:
        return leaves(self.tree)

    @property
    def type(self) -> Any:
        return mapped(lambda column: column.type, self.tree)

    @property
    def length(self) -> Length:
        column = next(iter(self))
        if not column.type.shape:
            return shapes.length(column.vector, 0)
        return Tensor(INT64, (), column.each_part("SequenceLength")[:1], is_python=True, bounds=shapes.LENGTH_RANGE)

    def item(self, index: Length, owner: List) -> Any:
        def one(column: Column) -> Any:
            kind = column.type
            if not kind.shape:
                return column.number(index)
            parts = column.each_part("SequenceAt", cast(index, INT64).value)
            if kind.mixed:
                return _Tags(INT64, kind.shape, parts, types=kind.mixed)
            return overlapping(Tensor(kind.dtype, kind.shape, parts), owner)

        return _from_tree(mapped(one, self.tree))

    def appended(self, item: Any) -> Columns:
        def one(column: Column, new: Any) -> Column:
            new = new.read() if isinstance(new, Array) else new
            if column.type.shape:
                return Column(column.type, column.each_part("SequenceInsert", promoted(new, column.type.dtype)))
            return column.rearranged(lambda old, x: shapes.concatenate([old, shapes.unsqueeze(x, [0])], 0), new)

        item = as_tree(item, is_kept=True)
        return Columns(mapped(one, in_columns(self, common_type(self.type, item_type(item))).tree, item))


def of_vector(vector: Tensor, is_python: bool) -> Column:
    return Column(ItemType(vector.dtype, (), is_python), vector.parts, vector.shape[0])


def rebuilt(like: tuple[Any, ...], items: Any) -> tuple[Any, ...]:
    """A tuple of the class of another, which may be a named one."""
    return like._make(items) if hasattr(like, "_make") else tuple(items)


def mapped(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A function's results for the leaves of nested tuples."""
    if not isinstance(tree, tuple):
        return function(tree, *others)
    return rebuilt(tree, [mapped(function, *own) for own in zip(tree, *others, strict=True)])


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple):
        for branch in tree:
            yield from leaves(branch)
    else:
        yield tree


def item_type(item: Any) -> Any:
    """An `ItemType`, or a tuple of such trees."""
    if isinstance(item := as_tree(item), tuple) and item:
        return rebuilt(item, map(item_type, item))
    if not isinstance(item, Array | Tensor | Number):
        raise Unsettled(
            "a list that grows in a loop, or is indexed by a variable, can hold only numbers, arrays, lists of "
            "numbers, and short tuples, lists and dicts of those; use arrays for the inner lists, and no strings"
        )
    x = item.read() if isinstance(item, Array) else tensor(item)
    if isinstance(x, _Tags):
        return ItemType(INT64, x.shape, mixed=x.types)
    if isinstance(x, Variant):
        return ItemType(x.dtype, (), x.is_python, mixed=tuple(map(item_type, x.alternatives.values())))
    number = None if x.constant is None or x.ndim else x.constant.tobytes()
    return ItemType(x.dtype, x.shape, x.is_python, number, coarse_bounds(x))


def common_type(a: Any, b: Any) -> Any:
    """The type of a list that has items of two types. It is that of `numpy.array(the_list)`."""
    if isinstance(a, tuple) and type(a) is type(b) and len(a) == len(b):
        return rebuilt(a, map(common_type, a, b))
    if isinstance(a, tuple) or isinstance(b, tuple) or len(a.shape) != len(b.shape):
        raise Unsettled("the items of a list that grows differ in their rank or structure; keep a list for each kind")
    dtype = np.result_type(a.dtype, b.dtype)
    # A NumPy scalar that Python's numbers have widened must not widen others in turn.
    is_python = all(x.is_python or x.dtype != dtype for x in (a, b)) and (a.is_python or b.is_python)
    if a.shape:
        both = a.mixed and functools.reduce(common_type, (*a.mixed, *b.mixed))
        return ItemType(dtype, common_shape(a.shape, b.shape), mixed=(both.mixed or (both,)) if both else ())
    own: dict[int, ItemType] = {}
    for x in (*(a.mixed or [a]), *(b.mixed or [b])):
        same = own.get(x.tag, x)
        own[x.tag] = x if same == x else replace(x, constant=None, bounds=max(x.bounds, same.bounds, key=max))
    return ItemType(dtype, (), is_python, mixed=tuple(own[k] for k in sorted(own))) if len(own) > 1 else own[a.tag]


def common_shape(a: Shape, b: Shape) -> Shape:
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))


def type_of(*lists: Sequence[Any] | Columns) -> Any:
    """The common type of the items of some lists, of which one must have some."""
    types = [x for items in lists for x in ([items.type] if isinstance(items, Columns) else map(item_type, items))]
    return functools.reduce(common_type, types)


def in_columns(items: Sequence[Any] | Columns, wanted: Any) -> Columns:
    """A list's items in columns of the `wanted` type, which covers theirs."""

    def converted(kind: ItemType, column: Column) -> Column:
        if not kind.shape:
            tags = column.all_tags() if kind.mixed else column.tags
            return Column(kind, promoted(column.vector, kind.dtype).parts, column.count, tags)
        if kind.dtype != column.type.dtype:
            raise Unsettled(f"a list of {column.type.dtype} arrays gets one of {kind.dtype}; convert them with astype")
        return Column(kind, column.parts)

    def made(kind: ItemType, *own: Any) -> Column:
        given = [x.read() if isinstance(x, Array) else x for x in own]
        if not kind.shape:
            none = Column(kind, constant([], kind.dtype).parts, 0, constant([], INT64) if kind.mixed else None)
            return none.rearranged(lambda _, *numbers: shapes.stack(numbers), *given) if own else none
        tensors = [promoted(x, kind.dtype) for x in given]
        builder = current().builder
        if not own:
            empty = builder.op("SequenceEmpty", dtype=ir.DataType.from_numpy(part_type(kind.dtype)))
            return Column(kind, (empty,) * (1 + (kind.dtype.kind == "c")))
        return Column(
            kind, tuple(builder.op("SequenceConstruct", *x) for x in zip(*(y.parts for y in tensors), strict=True))
        )

    if isinstance(items, Columns):
        return Columns(mapped(converted, wanted, items.tree))
    current().listings.append(1)
    return Columns(mapped(made, wanted, *(as_tree(x, is_kept=True) for x in items)))


def arrays_in(items: Any) -> list[Array]:
    """The arrays among some items, and in tuples, lists and dicts there."""
    found = (x if isinstance(x, Array) else buffer_of(x) for x in leaves(as_tree(items)))
    return [x for x in found if x is not None]
