"""What `for` can go through, and the loop over it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cudaep._jit.control.flow import Condition, branch, loop
from cudaep._jit.control.merging import Variable
from cudaep._jit.objects import containers
from cudaep._jit.objects.arrays import Array, Indexed
from cudaep._jit.objects.containers import Columns, Dict, List
from cudaep._jit.objects.conversion import Opaque, Range, as_constant, describe, truth
from cudaep._jit.objects.unions import definite
from cudaep._jit.tensors import indexing, shapes
from cudaep._jit.tensors.shapes import Length, known
from cudaep._jit.tensors.tensor import Number, Tensor, maximum, python_number, tensor
from cudaep._jit.trace import Raised, Refusal, current

MOST_UNROLLED = 64
"""The most trips of a loop that is unrolled because its body needs a constant index."""

_MOST_UNROLLED_NUMBERS = 8


@dataclass(frozen=True)
class Items:
    """The items of an iterable by their positions. A `count` of None has no end, and a negative one is 0.

    With `most`, a bound on the count, the items differ in their types or identities, so a loop over them is unrolled.
    """

    count: Length | None
    item: Callable[[Length], Any]
    most: int | None = None
    checks: tuple[Callable[[], None], ...] = ()
    """What must hold after each trip, for the count to be still right."""

    @property
    def length(self) -> Length:
        if self.count is None:
            raise Refusal("this iterator has no end; take its items in a `for` loop with a `break`")
        if tensor(self.count).bounds[0] >= 0:
            return self.count
        return python_number(maximum(self.count, 0), (0, max(tensor(self.count).bounds[1], 0)))  # type: ignore[return-value]


class Iterator(Opaque):
    """What `zip`, `enumerate` and their like give. As in Python, it serves one loop."""

    description = "an iterator"

    def __init__(self, items: Items) -> None:
        self._items, self._is_used = items, Variable("", False)

    def take(self) -> Items:
        if self._is_used.get() is not False:
            raise Refusal("an iterator is gone through a second time; make it again, in the `for` statement itself")
        self._is_used.set(True)
        return self._items


def row(array: Array, index: Length) -> Any:
    """As `array[index]`."""
    key = indexing.parse([index], contents := array.read())
    return Indexed(array, key) if contents.ndim > 1 else indexing.get(contents, key)


def item_of(sequence: tuple[Any, ...] | List, index: Length) -> Any:
    """As `sequence[index]`."""
    items = sequence if isinstance(sequence, tuple) else sequence.contents()
    if isinstance(items, tuple):
        if (position := known(index)) is not None or not items:
            if position is None or not -len(items) <= position < len(items):
                raise Raised("IndexError: the index is out of range")
            return items[position]
        try:
            columns = containers.in_columns(items, containers.type_of(items))
        except Refusal:
            return items[as_constant(index, "an index into items of different kinds")]
        sequence = List(columns)
        for array in containers.arrays_in(items):
            sequence.may_overlap(array.buffer)
        items = columns
    assert isinstance(sequence, List)
    return items.item(index, sequence)


def length_of(sequence: tuple[Any, ...] | List) -> Length:
    items = sequence if isinstance(sequence, tuple) else sequence.contents()
    return items.length if isinstance(items, Columns) else len(items)


def items_of(value: Any) -> Items:
    value = definite(value)
    if isinstance(value, Iterator):
        return value.take()
    if isinstance(value, Range):
        return Items(value.count, value.item)
    if isinstance(value, Array) and value.read().ndim:
        return Items(shapes.length(value.read(), 0), functools.partial(row, value))
    if isinstance(value, Dict | str):
        value = tuple(value.contents() if isinstance(value, Dict) else value)
    if isinstance(value, Array | Tensor | Number) or value is None:
        raise Raised(f"TypeError: {describe(value)} is not iterable")
    if not isinstance(value, tuple | List):
        raise Refusal(f"jit cannot go through {describe(value)}; use a range, an array, a list or a tuple")
    first, count = value if isinstance(value, tuple) else value.contents(), length_of(value)

    def check() -> None:
        if isinstance(value, List) and value.contents() is not first:
            problem = "the list changes its length while a `for` goes through it; write `while k < len(...)`"
            shapes.require_equal(length_of(value), count, problem)

    is_loop = isinstance(first, Columns) or (len(first) > _MOST_UNROLLED_NUMBERS and _are_like_numbers(first))
    return Items(count, functools.partial(item_of, value), None if is_loop else len(first), (check,))


def _are_like_numbers(items: tuple[Any, ...]) -> bool:
    return all(isinstance(x, Tensor | Number) for x in items) and len({str(tensor(x)) for x in items}) == 1


def for_each(items: Items, body: Callable[[Any], Condition], name: str = "for", most_unrolled: int = 0) -> None:
    """Call `body` with each item, while it gives true. A constant count of up to `most_unrolled` makes no Loop."""
    trace, count = current(), None if items.count is None else known(items.count)

    def trip(index: Length) -> Condition:
        going = body(items.item(index))
        for check in items.checks:
            branch(going, check, lambda: None)
        return going

    if items.most is None and (count is None or count > most_unrolled):
        state, place = trace.state.copy(), trace.place
        try:
            return loop(items.count, True, trip, name)
        except Refusal as refusal:
            if count is None or count > MOST_UNROLLED or isinstance(refusal, Raised):
                raise
            trace.state = state
            trace.move_to(place)
    going: Condition = True
    for index in range(items.most if count is None else count):  # type: ignore[arg-type]
        going = going if count is not None else truth((tensor(items.count) > index) & going)  # type: ignore[arg-type]
        if going is False:
            break
        going = truth(branch(going, functools.partial(trip, index), lambda: False))
    return None


def unpacked(value: Any, count: int | None = None) -> tuple[Any, ...]:
    """All the items of an iterable, which must be a `count` or a constant number of them."""
    items = items_of(value)
    if count is None:
        count = as_constant(items.length, "the number of items here")
    else:
        shapes.require_equal(items.length, count, f"ValueError: expected {count} values to unpack")
    return tuple(map(items.item, range(count)))
