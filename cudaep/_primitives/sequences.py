"""ONNX's values other than tensors on a device: sequences, and what only the host can hold.

They never change: each operation gives a new one. An empty optional is None.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from cudaep._dtypes import OBJECT, DType
from cudaep._errors import OperandError, UncompilableError
from cudaep._primitives import dims
from cudaep._primitives.backend import Tensor, current
from cudaep._primitives.dims import Dim, Sym
from cudaep._primitives.guards import assume, normalize_axis, refine, require
from cudaep._primitives.indexing import OUT_OF_RANGE
from cudaep._primitives.movement import (
    concat,
    concat_skipping_empty,
    move_axis,
    narrow,
    pick,
    reshape,
    stack,
    unsqueeze,
)

_EMPTY = "cannot concatenate an empty sequence"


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
    def erase(self, position: Dim = -1) -> TensorSequence: ...
    @abstractmethod
    def concat(self, axis: int, new_axis: bool) -> Tensor: ...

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

    def stacked(self) -> StackedSequence:
        """The same items as the rows of one tensor, which a position known only at run time can index."""
        return StackedSequence(current().cached(self, self._rows))

    def _rows(self) -> Tensor:
        first, *rest = self.items()
        return stack([first, *(_as_element(item, first.shape) for item in rest)], 0)

    def at(self, position: Dim) -> Tensor:
        if isinstance(position, Sym) and self._length:
            return self.stacked().at(position)
        return self._shared[self._index(position, self._length - 1)]

    def insert(self, item: Tensor, position: Dim | None = None) -> TensorSequence:
        self._check_type(item)
        if isinstance(position, Sym) and self._length:
            return self.stacked().insert(item, position)
        index = self._length if position is None else self._index(position, self._length)
        result = ListSequence(self.dtype)
        at_end = index == self._length == len(self._shared) > 0
        result._shared, result._length = self._shared if at_end else self.items(), self._length + 1
        result._shared.insert(index if self._length else 0, item)
        return result

    def erase(self, position: Dim = -1) -> TensorSequence:
        if isinstance(position, Sym) and self._length:
            return self.stacked().erase(position)
        result = ListSequence(self.dtype)
        result._shared, result._length = self.items(), self._length - 1
        del result._shared[self._index(position, self._length - 1)]
        return result

    def concat(self, axis: int, new_axis: bool) -> Tensor:
        require(self._length > 0, _EMPTY)
        return concat_skipping_empty([unsqueeze(x, [axis]) if new_axis else x for x in self.items()], axis)


class StackedSequence(TensorSequence):
    """A sequence held as the rows of one tensor. It is how compiled code holds one whose length changes."""

    def __init__(self, rows: Tensor) -> None:
        self.dtype, self.rows = rows.dtype, rows

    @property
    def length(self) -> Dim:
        return self.rows.shape[0]

    def items(self) -> list[Tensor]:
        return [pick(self.rows, 0, index) for index in range(self.length)]

    def at(self, position: Dim) -> Tensor:
        return pick(self.rows, 0, self._index(position, self.length - 1))

    def insert(self, item: Tensor, position: Dim | None = None) -> TensorSequence:
        self._check_type(item)
        index = self.length if position is None else self._index(position, self.length)
        return self._splice(index, [unsqueeze(_as_element(item, self.rows.shape[1:]), [0])], index)

    def erase(self, position: Dim = -1) -> TensorSequence:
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

    def erase(self, position: Dim = -1) -> HostValue:
        items = list(self._items)
        del items[_index(position, self.length, self.length - 1)]
        return HostValue(items, self._type)


def _index(position: Dim, length: Dim, last: Dim) -> Dim:
    require(dims.all_of(position >= -length, position <= last), OUT_OF_RANGE, position, -length, last)
    return dims.select(position < 0, position + length, position)


def _as_element(item: Tensor, shape: dims.Shape) -> Tensor:
    if item.rank != len(shape) or not assume(dims.all_of(*map(dims.equal, item.shape, shape))):
        raise UncompilableError("it keeps tensors of different shapes in a sequence that changes at run time")
    return refine(item, shape)
