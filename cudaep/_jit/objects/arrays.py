"""Arrays: the mutable objects that hold tensors, and the views of them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from cudaep._dtypes import DType
from cudaep._jit.tensors import indexing, shapes
from cudaep._jit.tensors.indexing import Key
from cudaep._jit.tensors.shapes import Length
from cudaep._jit.tensors.tensor import Tensor, complex_of
from cudaep._jit.trace import Cell, Unsettled, current


@dataclass(frozen=True)
class Unknown:
    """What a variable or an object holds where the model cannot tell. To read it is to be refused."""

    problem: str
    causes: tuple[Any, ...] = field(default=(), kw_only=True, compare=False)
    """The condition that chose between the paths."""

    def refusal(self) -> Unsettled:
        return Unsettled(self.problem, *self.causes)


class Object(Cell):
    """A mutable object. The function's arguments and what it captures were born at 0."""

    name = ""
    """The first variable that held it."""

    def contents(self) -> Any:
        if isinstance(found := self.get(), Unknown):
            raise found.refusal()
        return found

    def may_overlap(self, other: Object) -> None:
        """Note that in Python it may share elements with another object, and so with what that may be."""
        state = current().state
        for each in (other, *state.aliases.get(other, ())):
            if each is not self:
                state.relate(self, each, None)


class Array:
    """One of NumPy's arrays: a `Buffer`, or a view of another array."""

    buffer: Buffer
    is_c_ordered: bool
    """Whether its strides are known to fall from axis to axis. NumPy gives a result the order of its operands."""
    is_contiguous: bool
    """Whether it is known to be C-contiguous, so that to reshape it gives a view."""

    def read(self) -> Tensor:
        raise NotImplementedError

    def buffer_with(self, contents: Tensor) -> Tensor:
        """What its buffer holds once it has these contents."""
        raise NotImplementedError


class Buffer(Object, Array):
    """An array that owns its memory."""

    def __init__(self, contents: Tensor | Unknown, is_c_ordered: bool = True, born: int | None = None) -> None:
        super().__init__(contents, born)
        self.buffer = self
        self.alternatives: dict[DType, Tensor] = {}
        """The other dtypes that it may have in NumPy. See `objects.dtypes`."""
        self.small_contents: Tensor | None = None
        """Contents that need no check of whether an alternative's integers fit."""
        self.is_c_ordered = self.is_contiguous = is_c_ordered or (isinstance(contents, Tensor) and contents.ndim < 2)

    def read(self) -> Tensor:
        return self.contents()  # type: ignore[no-any-return]

    def buffer_with(self, contents: Tensor) -> Tensor:
        return replace(contents, shape=self.read().shape)


class View(Array):
    """Some elements of `base`, in some arrangement."""

    def __init__(self, base: Array, is_c_ordered: bool, is_contiguous: bool) -> None:
        self.base, self.buffer = base, base.buffer
        self.is_c_ordered, self.is_contiguous = base.is_c_ordered and is_c_ordered, base.is_contiguous and is_contiguous


class Indexed(View):
    """The view that integers, slices and new axes select."""

    def __init__(self, base: Array, key: Key) -> None:
        slices = [k for k, item in enumerate(key.items) if isinstance(item, slice)]
        rest = [item for item in key.items[slices[0] + 1 :] if item is not None] if slices else []
        is_dense = all(item == indexing.ALL for item in rest) and all(key.items[k].step is None for k in slices)
        super().__init__(base, True, is_dense)
        self.key = key

    def read(self) -> Tensor:
        return indexing.get(self.base.read(), self.key)

    def buffer_with(self, contents: Tensor) -> Tensor:
        return self.base.buffer_with(indexing.put(self.base.read(), self.key, contents))


class Transposed(View):
    def __init__(self, base: Array, order: list[int]) -> None:
        super().__init__(base, order == sorted(order), order == sorted(order))
        self.order = order

    def read(self) -> Tensor:
        return shapes.transpose(self.base.read(), self.order)

    def buffer_with(self, contents: Tensor) -> Tensor:
        return self.base.buffer_with(shapes.transpose(contents, list(map(self.order.index, sorted(self.order)))))


class Reshaped(View):
    def __init__(self, base: Array, sizes: list[Length]) -> None:
        super().__init__(base, True, True)
        self.sizes = sizes

    def read(self) -> Tensor:
        return shapes.reshape(self.base.read(), self.sizes)

    def buffer_with(self, contents: Tensor) -> Tensor:
        return self.base.buffer_with(shapes.reshape(contents, shapes.lengths(self.base.read())))


class Part(View):
    """The real or the imaginary part of a complex array."""

    def __init__(self, base: Array, is_real: bool) -> None:
        super().__init__(base, True, False)
        self.is_real = is_real

    def read(self) -> Tensor:
        return self.base.read().real if self.is_real else self.base.read().imag

    def buffer_with(self, contents: Tensor) -> Tensor:
        old = self.base.read()
        return self.base.buffer_with(complex_of(contents, old.imag) if self.is_real else complex_of(old.real, contents))


class OnHost(View):
    """An array that is NumPy's if the function returns it, as one from `asnumpy` is."""

    def __init__(self, base: Array) -> None:
        super().__init__(base, True, True)

    def read(self) -> Tensor:
        return self.base.read()

    def buffer_with(self, contents: Tensor) -> Tensor:
        return self.base.buffer_with(contents)


def overlapping(contents: Tensor, source: Object, is_c_ordered: bool = False) -> Buffer:
    """A copy that stands for a view of `source`. Once either is changed, the other cannot be read."""
    buffer = Buffer(contents, is_c_ordered)
    buffer.may_overlap(source)
    return buffer


def buffer_of(value: Any) -> Buffer | None:
    """An array's buffer, or the one that stands for the array without axes that a number is on some paths."""
    if isinstance(value, Tensor):
        return current().stand_ins.get(value)
    return value.buffer if isinstance(value, Array) else None


def standing_for(number: Any, buffers: Iterable[Buffer] = ()) -> Any:
    """A number that in Python may be an array without axes: one of its own, or one in some buffers."""
    if isinstance(number, Tensor):
        number = replace(number)
        stand_in = current().stand_ins[number] = Buffer(number)
        for buffer in buffers:
            stand_in.may_overlap(buffer)
    return number


def reshaped(array: Array, sizes: list[Length]) -> Array:
    """As `array.reshape(sizes)`, which is a view or a copy by the array's strides."""
    contents = shapes.reshape(array.read(), sizes)
    return Reshaped(array, sizes) if array.is_contiguous else overlapping(contents, array.buffer)
