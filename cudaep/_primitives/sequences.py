"""ONNX's values other than tensors on a device: sequences, and what only the host can hold.

They never change: each operation gives a new one. An empty optional is None.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from cudaep._dtypes import INT64, OBJECT, DType
from cudaep._errors import OperandError
from cudaep._primitives import dims, segments
from cudaep._primitives.backend import Tensor, current
from cudaep._primitives.creation import from_dims, iota
from cudaep._primitives.dims import Dim, Shape, Sym
from cudaep._primitives.elementwise import equal, minimum, where
from cudaep._primitives.guards import check_range, decide, normalize_axis, require
from cudaep._primitives.indexing import OUT_OF_RANGE
from cudaep._primitives.movement import (
    broadcast_to,
    concat,
    concat_skipping_empty,
    full,
    move_axis,
    narrow,
    pad,
    pick,
    reshape,
    stack,
    unsqueeze,
)
from cudaep._primitives.reduction import cumulative, reduce

_EMPTY = "cannot concatenate an empty sequence"

PartialShape: TypeAlias = tuple[int | None, ...]
"""What some tensors of one rank have in common. None is a dimension that is not one constant in all of them."""


@dataclass(frozen=True, eq=False)
class HostValue:
    """Strings, maps, or numbers of a narrow type, in the form that onnxruntime gives them. Nothing writes to `value`.

    `type` is spelled like `seq(tensor(string))`. Only the eager tier has these.
    """

    value: Any
    type: str

    @property
    def dtype(self) -> DType:
        return getattr(self.value, "dtype", OBJECT)

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.value, np.ndarray)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, if this is a tensor."""
        return tuple(self.value.shape)

    def __repr__(self) -> str:
        return self.type


class TensorSequence(ABC):
    """A sequence of tensors of one type. Positions are the model's: they may be negative, and are checked here."""

    dtype: DType

    @property
    @abstractmethod
    def length(self) -> Dim: ...
    @abstractmethod
    def items(self) -> list[Tensor]: ...
    @abstractmethod
    def at(self, position: Dim) -> Tensor: ...
    @abstractmethod
    def insert(self, item: Tensor, position: Dim | None = None) -> TensorSequence: ...
    @abstractmethod
    def erase(self, position: Dim) -> TensorSequence: ...
    @abstractmethod
    def concat(self, axis: int, new_axis: bool) -> Tensor: ...
    @abstractmethod
    def item_shapes(self) -> Sequence[Sequence[Dim | None]]:
        """The shapes that its items can have, each once."""

    @abstractmethod
    def ragged(self, shapes: Iterable[Sequence[Dim | None]] = ()) -> RaggedSequence:
        """The same items in a sequence that can hold items of these `shapes` too."""

    def __repr__(self) -> str:
        return f"a sequence of {self.dtype}"

    def _index(self, position: Dim, last: Dim) -> Dim:
        return _index(position, self.length, last)

    def _check_type(self, item: Tensor) -> None:
        if item.dtype != self.dtype:
            raise OperandError(f"cannot put {item} into {self}")


Datum: TypeAlias = Tensor | TensorSequence | HostValue | None
"""Whatever an ONNX value can hold."""


class ListSequence(TensorSequence):
    """A sequence of known length, whose tensors may have any shapes."""

    def __init__(self, dtype: DType, items: Iterable[Tensor] = ()) -> None:
        self.dtype = dtype
        # Appending shares this list, so that a loop of appends takes linear time.
        self._shared = list(items)
        self._length = len(self._shared)
        for item in self._shared:
            self._check_type(item)

    @property
    def length(self) -> int:
        return self._length

    def items(self) -> list[Tensor]:
        return self._shared[: self._length]

    def item_shapes(self) -> list[Shape]:
        return list(dict.fromkeys(item.shape for item in self.items()))

    def stacked(self) -> StackedSequence:
        """The same items, which have one shape, as the rows of one tensor."""
        return StackedSequence(current().cached(self, lambda: stack(self.items(), 0)))

    def ragged(self, shapes: Iterable[Sequence[Dim | None]] = ()) -> RaggedSequence:
        items, common = self.items(), common_shapes([*self.item_shapes(), *shapes])
        width = table_width(common)

        def elements() -> Tensor:
            return concat([full((0,), 0, self.dtype), *map(segments.flattened, items)], 0)

        def table() -> Tensor:
            ends = itertools.accumulate(item.size for item in items)
            rows = [_row(end, item.shape, width) for end, item in zip(ends, items, strict=True)]
            return reshape(from_dims([*[0] * width, *itertools.chain(*rows)]), (len(items) + 1, width))

        cached = current().cached
        return RaggedSequence(cached((self, None), elements), cached((self, width), table), common)

    def _indexable(self, position: Dim) -> TensorSequence:
        """The same items in a form that a position known only at run time can index."""
        if not self._length:
            self._index(position, -1)  # This check always fails, and has the position for its message.
            raise OperandError("the sequence is empty")
        return self.stacked() if len(self.item_shapes()) == 1 else self.ragged()

    def at(self, position: Dim) -> Tensor:
        if isinstance(position, Sym):
            return self._indexable(position).at(position)
        return self._shared[self._index(position, self._length - 1)]

    def insert(self, item: Tensor, position: Dim | None = None) -> TensorSequence:
        self._check_type(item)
        if isinstance(position, Sym) and self._length:
            return self._indexable(position).insert(item, position)
        index = self._length if position is None else self._index(position, self._length)
        result = ListSequence(self.dtype)
        at_end = index == self._length == len(self._shared) > 0
        result._shared, result._length = self._shared if at_end else self.items(), self._length + 1
        result._shared.insert(index if self._length else 0, item)
        return result

    def erase(self, position: Dim) -> TensorSequence:
        if isinstance(position, Sym):
            return self._indexable(position).erase(position)
        result = ListSequence(self.dtype)
        result._shared, result._length = self.items(), self._length - 1
        del result._shared[self._index(position, self._length - 1)]
        return result

    def concat(self, axis: int, new_axis: bool) -> Tensor:
        require(self._length > 0, _EMPTY)
        return concat_skipping_empty([unsqueeze(x, [axis]) if new_axis else x for x in self.items()], axis)


class StackedSequence(TensorSequence):
    """A sequence held as the rows of one tensor. Compiled code holds it so if its length changes, but no shape."""

    def __init__(self, rows: Tensor) -> None:
        self.dtype, self.rows = rows.dtype, rows

    @property
    def length(self) -> Dim:
        return self.rows.shape[0]

    def items(self) -> list[Tensor]:
        return [pick(self.rows, 0, index) for index in range(self.length)]

    def item_shapes(self) -> list[Shape]:
        return [self.rows.shape[1:]]

    def ragged(self, shapes: Iterable[Sequence[Dim | None]] = ()) -> RaggedSequence:
        shape, count = self.rows.shape[1:], self.length + 1
        common = common_shapes([shape, *shapes])
        _require_extent(self.rows.size)
        rest = from_dims(_row(0, shape, table_width(common))[1:])
        ends = unsqueeze(iota(count) * dims.product(shape), [1])
        table = concat([ends, broadcast_to(rest, (count, *rest.shape))], 1)
        return RaggedSequence(segments.flattened(self.rows), table, common)

    def at(self, position: Dim) -> Tensor:
        return pick(self.rows, 0, self._index(position, self.length - 1))

    def insert(self, item: Tensor, position: Dim | None = None) -> TensorSequence:
        self._check_type(item)
        if item.shape != self.rows.shape[1:]:
            return self.ragged([item.shape]).insert(item, position)
        index = self.length if position is None else self._index(position, self.length)
        return self._splice(index, [unsqueeze(item, [0])], index)

    def erase(self, position: Dim) -> TensorSequence:
        index = self._index(position, self.length - 1)
        return self._splice(index, [], index + 1)

    def _splice(self, end: Dim, middle: list[Tensor], start: Dim) -> TensorSequence:
        before, after = narrow(self.rows, 0, 0, end), narrow(self.rows, 0, start, self.length - start)
        return StackedSequence(concat([before, *middle, after], 0))

    def concat(self, axis: int, new_axis: bool) -> Tensor:
        require(self.length > 0, _EMPTY)
        if new_axis:
            return move_axis(self.rows, 0, axis)
        shape = list(self.rows.shape[1:])
        axis = normalize_axis(axis, len(shape))
        shape[axis] *= self.length
        return reshape(move_axis(self.rows, 0, axis), shape)


class RaggedSequence(TensorSequence):
    """A sequence whose items differ in shape, as compiled code holds it.

    The items lie end to end in the vector `elements`, each in row-major order. Row k + 1 of the int64 `table` has where
    item k ends, its rank, and its dimensions padded with zeros. Row 0 starts with 0. An append extends both in place.

    `shapes` has what is known of the items of each rank, lowest first.
    """

    def __init__(self, elements: Tensor, table: Tensor, shapes: tuple[PartialShape, ...]) -> None:
        self.dtype, self.elements, self.table, self.shapes = elements.dtype, elements, table, shapes

    @staticmethod
    def split(x: Tensor, axis: int, lengths: Tensor) -> RaggedSequence:
        """Consecutive parts of `x`, whose int64 `lengths` must cover the axis."""
        length, others = x.shape[axis], (*x.shape[:axis], *x.shape[axis + 1 :])
        check_range(lengths, 0, length, "cannot split a length of {2} into parts of which one has {0}")
        (total,) = current().read_dims([reduce("add", lengths)])[0]
        require(dims.equal(total, length), "cannot split a length of {} into parts that add up to {}", length, total)
        row = _row(x.size, x.shape, _DIMENSIONS + x.rank)
        column = unsqueeze(pad(lengths, [(1, 0)]), [1])
        before, after = (
            broadcast_to(from_dims(part), (column.shape[0], len(part)))
            for part in (row[_RANK : _DIMENSIONS + axis], row[_DIMENSIONS + axis + 1 :])
        )
        table = concat([cumulative("add", column, 0) * dims.product(others), before, column, after], 1)
        shapes = common_shapes([(*others[:axis], None, *others[axis:])])
        return RaggedSequence(segments.split(x, axis, lengths), table, shapes)

    @property
    def length(self) -> Dim:
        return dims.maximum(self.table.shape[0] - 1, 0)

    def items(self) -> list[Tensor]:
        return [self.at(index) for index in range(self.length)]

    def item_shapes(self) -> tuple[PartialShape, ...]:
        return self.shapes

    def ragged(self, shapes: Iterable[Sequence[Dim | None]] = ()) -> RaggedSequence:
        common = common_shapes([*self.shapes, *shapes])
        if common == self.shapes:
            return self
        return RaggedSequence(
            self.elements, pad(self.table, [(0, 0), (0, table_width(common) - table_width(self.shapes))]), common
        )

    def at(self, position: Dim) -> Tensor:
        index = self._index(position, self.length - 1)
        shape = self._shape(index)
        return current().reshape(narrow(self.elements, 0, self._start(index), dims.product(shape)), shape)

    def insert(self, item: Tensor, position: Dim | None = None) -> TensorSequence:
        self._check_type(item)
        index = self.length if position is None else self._index(position, self.length)
        return self.ragged([item.shape])._splice(index, [item], index)

    def erase(self, position: Dim) -> TensorSequence:
        index = self._index(position, self.length - 1)
        return self._splice(index, [], index + 1)

    def _splice(self, first: Dim, new: list[Tensor], last: Dim) -> RaggedSequence:
        """The sequence with one item or none in place of those from `first` up to `last`."""
        start, stop, width = self._start(first), self._start(last), table_width(self.shapes)
        end = start + sum(item.size for item in new)
        elements = [narrow(self.elements, 0, 0, start), *map(segments.flattened, new)]
        table = [self.table if first == self.length else narrow(self.table, 0, 0, first + 1)]
        table += [unsqueeze(from_dims(_row(end, item.shape, width)), [0]) for item in new]
        if last != self.length:
            elements.append(narrow(self.elements, 0, stop, self.elements.shape[0] - stop))
            table.append(
                narrow(self.table, 0, last + 1, self.length - last) + from_dims([end - stop] + [0] * (width - 1))
            )
        return RaggedSequence(concat(elements, 0), concat(table, 0), self.shapes)

    def concat(self, axis: int, new_axis: bool) -> Tensor:
        """What `concat_skipping_empty` gives for the items."""
        require(self.length > 0, _EMPTY)
        ranks = self._column(_RANK)
        partial = self._of_rank(self._least(ranks)) if len(self.shapes) > 1 else self.shapes[0]
        rank = len(partial)
        k = normalize_axis(axis, rank + new_axis)
        others = [j for j in range(rank) if new_axis or j != k]
        lengths = full(ranks.shape, 1, INT64) if new_axis else self._column(_DIMENSIONS + k)
        shape: list[Dim] = [dim or 0 for dim in partial]
        if len(self.shapes) > 1 or any(partial[j] is None for j in others):
            shape = list(self._agreed_shape(partial, others, lengths, k))
        if new_axis:
            stacked = (self.length, *shape)
            return StackedSequence(segments.join(self.elements, lengths, stacked, 0)).concat(axis, new_axis)
        each = dims.product(shape[j] for j in others)
        if isinstance(each, int) and each:
            shape[k] = self.elements.shape[0] // each
        else:
            (total,) = current().read_dims([reduce("add", lengths)])[0]
            _require_extent(total)
            shape[k] = dims.as_extent(total)
        return segments.join(self.elements, lengths, tuple(shape), k)

    def _agreed_shape(self, partial: PartialShape, axes: Sequence[int], lengths: Tensor, axis: int) -> Shape:
        """The shape of the item of this rank that a concatenation goes by. Those that count must share its `axes`."""
        is_peer = equal(self._column(_RANK), len(partial))
        is_empty = equal(self._column(_END), narrow(pick(self.table, 1, _END), 0, 0, self.length))
        leader = self._first(is_peer & ~is_empty)
        shape = self._filled(partial, dims.select(leader < self.length, leader, self._first(is_peer)))
        agrees = is_peer
        for j in axes:
            agrees = agrees & equal(self._column(_DIMENSIONS + j), shape[j])
        leaves_no_gap = equal(lengths * dims.all_of(1, *(shape[j] > 0 for j in axes)), 0)
        misfit = self._first(~(agrees | (is_empty & leaves_no_gap)))
        index, name = dims.minimum(misfit, self.length - 1), self.dtype.name
        for other in self.shapes:
            is_other = len(self.shapes) == 1 or dims.equal(self._read(index + 1, _RANK), len(other))
            fits = dims.any_of(misfit >= self.length, dims.negate(is_other))
            message = "cannot concatenate {}{} and {}{} on axis {}"
            require(fits, message, name, shape, name, self._filled(other, index), axis)
        return shape

    def _read(self, row: Dim, column: int) -> Dim:
        return current().read_extents(pick(pick(self.table, 0, row), 0, column))[0]

    def _column(self, column: int) -> Tensor:
        """One number for each item."""
        return narrow(pick(self.table, 1, column), 0, 1, self.length)

    def _least(self, x: Tensor) -> Dim:
        return current().read_extents(minimum(reduce("minimum", x), dims.MAX_EXTENT))[0]

    def _first(self, mask: Tensor) -> Dim:
        """The first item for which a mask is set, or else the length."""
        return self._least(where(mask, iota(self.length), self.length))

    def _start(self, index: Dim) -> Dim:
        return self.elements.shape[0] if index == self.length else 0 if index == 0 else self._read(index, _END)

    def _shape(self, index: Dim) -> Shape:
        partial = self._of_rank(self._read(index + 1, _RANK)) if len(self.shapes) > 1 else self.shapes[0]
        return self._filled(partial, index)

    def _of_rank(self, rank: Dim) -> PartialShape:
        return next((x for x in self.shapes[:-1] if decide(dims.equal(rank, len(x)))), self.shapes[-1])

    def _filled(self, partial: PartialShape, index: Dim) -> Shape:
        return tuple(self._read(index + 1, _DIMENSIONS + j) if dim is None else dim for j, dim in enumerate(partial))


_END, _RANK, _DIMENSIONS = range(3)
"""The columns of a ragged sequence's table."""


def common_shapes(shapes: Iterable[Sequence[Dim | None]]) -> tuple[PartialShape, ...]:
    """What the shapes of each rank have in common, lowest rank first."""
    found: dict[int, PartialShape] = {}
    for shape in shapes:
        pairs = zip(shape, found.get(len(shape), shape), strict=True)
        found[len(shape)] = tuple(a if isinstance(a, int) and a == b else None for a, b in pairs)
    return tuple(found[rank] for rank in sorted(found))


def table_width(shapes: Sequence[PartialShape]) -> int:
    """The columns in the table of a ragged sequence."""
    return _DIMENSIONS + max(map(len, shapes), default=0)


def _row(end: Dim, shape: Shape, width: int) -> list[Dim]:
    """An item's row of a table."""
    for dim in (end, *shape):
        _require_extent(dim)
    return [end, len(shape), *shape, *[0] * (width - _DIMENSIONS - len(shape))]


def _require_extent(dim: Dim) -> None:
    message = "a size in a sequence has reached {}, and compiled code allows {}"
    require(dim <= dims.MAX_EXTENT, message, dim, dims.MAX_EXTENT)


class HostSequence:
    """The operations of a `TensorSequence` on a sequence that no device holds, such as one of strings."""

    def __init__(self, sequence: HostValue) -> None:
        self._items, self._type = sequence.value, sequence.type
        self._item_type = sequence.type.removeprefix("seq(").removesuffix(")")
        self.length = len(self._items)

    def at(self, position: Dim) -> HostValue:
        return HostValue(self._items[_index(position, self.length, self.length - 1)], self._item_type)

    def insert(self, item: Datum, position: Dim | None = None) -> HostValue:
        if not isinstance(item, HostValue) or item.type != self._item_type:
            raise OperandError(f"cannot put {item} into {self._type}")
        items = list(self._items)
        items.insert(self.length if position is None else _index(position, self.length, self.length), item.value)
        return HostValue(items, self._type)

    def erase(self, position: Dim) -> HostValue:
        items = list(self._items)
        del items[_index(position, self.length, self.length - 1)]
        return HostValue(items, self._type)


def _index(position: Dim, length: Dim, last: Dim) -> Dim:
    require(dims.all_of(position >= -length, position <= last), OUT_OF_RANGE, position, -length, last)
    return dims.select(position < 0, position + length, position)
