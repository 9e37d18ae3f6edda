"""What `for` can go through, and the loop over it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cudaep._building import Region
from cudaep._jit.control.flow import Condition, branch, loop
from cudaep._jit.control.merging import Variable
from cudaep._jit.control.writes import append, hold
from cudaep._jit.objects import containers
from cudaep._jit.objects.arrays import Array, Buffer, Indexed
from cudaep._jit.objects.containers import Columns, Dict, List
from cudaep._jit.objects.conversion import Opaque, Range, as_constant, describe, truth
from cudaep._jit.objects.dtypes import taken_from
from cudaep._jit.objects.unions import UNUSED, bound, definite
from cudaep._jit.tensors import indexing, shapes
from cudaep._jit.tensors.shapes import Length, known
from cudaep._jit.tensors.tensor import (
    INT64_RANGE,
    Number,
    Tensor,
    equal,
    maximum,
    python_number,
    require,
    tensor,
    where,
)
from cudaep._jit.trace import Raised, Refusal, current

MOST_UNROLLED = 64
"""The most trips of a loop that is unrolled because its body needs a constant index."""

MOST_LISTED = 16
"""A list of up to so many items is made item by item, so that they can differ and be unpacked at no cost."""

_MOST_UNROLLED_NUMBERS = 8
_MOST_UNROLLED_NESTED = 256
_MOST_CHOSEN = 4
"""Among so many arrays or lists a computed index chooses by branches, so that the item can be changed."""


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

    def after(self, skipped: Length) -> Items:
        """Those from a position on."""
        rest = Range(skipped, INT64_RANGE[1] if self.count is None else self.length, 1)
        most = self.most and max(self.most - (known(skipped) or 0), 0)
        return Items(None if self.count is None else rest.count, lambda k: self.item(rest.item(k)), most, self.checks)

    def check(self) -> None:
        for check in self.checks:
            check()


Body = Callable[[Any], Condition]
"""What is done with an item. It says whether to go on."""


@dataclass(frozen=True)
class Stream:
    """Items that have no positions until they are made, as those of a generator with an `if`."""

    run: Callable[[Body, str, int], None]
    """It takes what `for_each` does."""


class Iterable(Opaque):
    """An object that is only there to be gone through."""

    def take(self) -> Items | Stream:
        raise NotImplementedError


class Iterator(Iterable):
    """What `zip`, `enumerate`, a generator expression and their like give. As in Python, it serves one loop."""

    description = "an iterator"

    def __init__(self, source: Items | Stream) -> None:
        self._source, self._is_used, self._position = source, Variable("", False), Variable("", 0)

    def _require_unused(self) -> None:
        if self._is_used.get() is not False:
            raise Refusal("an iterator is gone through a second time; make it again, in the `for` statement itself")

    def take(self) -> Items | Stream:
        self._require_unused()
        self._is_used.set(True)
        source, position = self._source, self._position.get()
        return source if isinstance(source, Stream) or known(position) == 0 else source.after(position)

    def next(self, otherwise: Callable[[], Any]) -> Any:
        """The next item, or what a function gives if there is none."""
        self._require_unused()
        if isinstance(source := self._source, Stream):
            found, is_found = Variable("", UNUSED), Variable("", False)

            def keep(item: Any) -> bool:
                found.set(item)
                is_found.set(True)
                return False

            for_each(self.take(), keep, "next")
            return branch(is_found.get(), lambda: bound(found.get(), "the item"), otherwise)
        source.check()
        position = self._position.get()
        self._position.set(python_number(tensor(position) + 1))
        return branch(source.count is None or tensor(position) < source.count, lambda: source.item(position), otherwise)


def row(array: Array, index: Length) -> Any:
    """As `array[index]`."""
    key = indexing.parse([index], contents := array.read())
    return Indexed(array, key) if contents.ndim > 1 else taken_from(array, indexing.get(contents, key))


def item_of(sequence: tuple[Any, ...] | List, index: Length) -> Any:
    """As `sequence[index]`."""
    items = sequence if isinstance(sequence, tuple) else sequence.contents()
    if isinstance(items, tuple):
        if (position := known(index)) is not None or not items:
            if position is None or not -len(items) <= position < len(items):
                raise Raised("IndexError: the index is out of range")
            return items[position]
        are_growing = all(type(x) is List and not (isinstance(own := x.contents(), tuple) and own) for x in items)
        if not (_are_alike(items) or (are_growing and len(items) <= _MOST_CHOSEN)):
            return items[as_constant(index, "an index into items of different kinds")]
        if len(items) <= _MOST_CHOSEN and isinstance(items[0], Array | List | Dict):
            return _chosen(items, tensor(index))
        with current().builder.inside(_outermost(items)):
            sequence = List(columns := containers.in_columns(items, containers.type_of(items)))
        hold(sequence, items)
        items = columns
    assert isinstance(sequence, List)
    return items.item(index, sequence)


def _outermost(items: tuple[Any, ...]) -> Region:
    """Where to gather some items, so that a loop in which they stay the same does not do so on every trip."""
    leaves = (x.read() if isinstance(x, Array) else x for x in containers.leaves(containers.as_tree(items)))
    values, region = [part for x in leaves if isinstance(x, Tensor) for part in x.parts], current().builder.region
    # To read a view may check its index, which must not happen on another path.
    has_view = any(not isinstance(x, Buffer) for x in containers.arrays_in(items))
    while not has_view and region.parent is not None and all(map(region.parent.sees, values)):
        region = region.parent
    return region


def _are_alike(items: tuple[Any, ...]) -> bool:
    """Whether columns can hold some items without converting an array."""
    try:
        containers.type_of(items)
    except Refusal:
        return False
    columns = zip(*(containers.leaves(containers.item_type(x)) for x in items), strict=True)
    return all(len({x.dtype for x in own if x.shape}) < 2 for own in columns)


def _chosen(items: tuple[Any, ...], index: Tensor) -> Any:
    require((index >= -len(items)) & (index < len(items)), "IndexError: the index is out of range")
    position = where(index < 0, index + len(items), index)

    def from_(k: int) -> Any:
        return branch(k == len(items) - 1 or equal(position, k), lambda: items[k], lambda: from_(k + 1))

    return from_(0)


def length_of(sequence: tuple[Any, ...] | List) -> Length:
    items = sequence if isinstance(sequence, tuple) else sequence.contents()
    return items.length if isinstance(items, Columns) else len(items)


def source_of(value: Any) -> Items | Stream:
    """What an iterable gives, for those who take one item after another."""
    return value.take() if isinstance(value := definite(value), Iterable) else items_of(value)


def items_of(value: Any) -> Items:
    value = definite(value)
    if isinstance(value, Iterable):
        if isinstance(source := value.take(), Items):
            return source
        value = List(())
        for_all(source, functools.partial(append, value), "for", MOST_LISTED)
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
    """Whether some items are numbers of one type, or tuples whose items are so."""
    if all(isinstance(x, tuple) and x for x in items) and len({(type(x), len(x)) for x in items}) == 1:
        return all(map(_are_like_numbers, zip(*items, strict=True)))
    return all(isinstance(x, Tensor | Number) for x in items) and len({str(tensor(x)) for x in items}) == 1


def for_each(items: Items | Stream, body: Body, name: str = "for", most_unrolled: int = 0) -> None:
    """Call `body` with each item, while it gives true. A constant count of up to `most_unrolled` makes no Loop."""
    if isinstance(items, Stream):
        return items.run(body, name, most_unrolled)
    items.check()
    trace, count = current(), None if items.count is None else known(items.count)
    key = f"the loop at {trace.builder.label}"
    most_unrolled = MOST_UNROLLED if key in trace.unrolled else most_unrolled

    def trip(index: Length) -> Condition:
        going = body(items.item(index))
        for check in items.checks:
            branch(going, check, lambda: None)
        return going

    if items.most is None and (count is None or count > most_unrolled):
        state, place, seen = trace.state.copy(), trace.place, len(trace.listings)
        try:
            loop(items.count, True, trip, name)
            if count is not None and count <= MOST_UNROLLED and (inner := trace.listings[seen:]):
                trace.listings.append(trips := count * max(inner))
                trace.unrollable |= {key} if trips <= _MOST_UNROLLED_NESTED else set()
            return None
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


def for_all(items: Items | Stream, action: Callable[[Any], Any], name: str, most_unrolled: int = 0) -> None:
    """As `for_each`, with a body that never stops it."""
    for_each(items, lambda item: (action(item), True)[1], name, most_unrolled)


def unpacked(value: Any, count: int | None = None) -> tuple[Any, ...]:
    """All the items of an iterable, which must be a `count` or a constant number of them."""
    (items := items_of(value)).check()
    if count is None:
        count = as_constant(items.length, "the number of items here")
    else:
        shapes.require_equal(items.length, count, f"ValueError: expected {count} values to unpack")
    return tuple(map(items.item, range(count)))
