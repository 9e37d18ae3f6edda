"""The functions that make iterators: Python's built-in ones, and those of `itertools`."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cudaep._jit.control.flow import Condition, branch, select
from cudaep._jit.control.iteration import Body, Items, Iterator, Stream, for_each, items_of, source_of
from cudaep._jit.control.merging import Variable
from cudaep._jit.library.language import lists
from cudaep._jit.library.language.operators import operate
from cudaep._jit.library.operands import integer_slice
from cudaep._jit.library.registry import call, implements
from cudaep._jit.objects.arrays import Array, Buffer
from cudaep._jit.objects.conversion import Range, as_constant, as_index, describe, truth
from cudaep._jit.objects.unions import UNUSED, bound, definite
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.shapes import Length
from cudaep._jit.tensors.tensor import INT64_RANGE, python_number, require, tensor
from cudaep._jit.trace import Raised, Refusal


def _through(source: Items | Stream, step: Callable[[Any, Body], Condition]) -> Iterator:
    """An iterator that gives what `step` hands to a body for each item of another."""
    return Iterator(Stream(lambda body, name, most: for_each(source, lambda item: step(item, body), name, most)))


def _mapped(source: Items | Stream, function: Callable[[Any], Any]) -> Iterator:
    if isinstance(source, Stream):
        return _through(source, lambda item, body: body(function(item)))
    return Iterator(replace(source, item=lambda k: function(source.item(k))))


@implements(iter, folds=False)
def iter_(iterable: Any, /) -> Iterator:
    return iterable if isinstance(iterable, Iterator) else Iterator(source_of(iterable))


@implements(next, folds=False)
def next_(iterator: Any, default: Any = UNUSED, /) -> Any:
    def otherwise() -> Any:
        if default is UNUSED:
            raise Raised("StopIteration: the iterator has no item left")
        return default

    if not isinstance(iterator := definite(iterator), Iterator):
        raise Raised(f"TypeError: {describe(iterator)} is not an iterator")
    return iterator.next(otherwise)


def _least(*counts: Length) -> Length:
    return functools.reduce(lambda a, b: select(tensor(b) < a, b, a), counts)  # type: ignore[arg-type,return-value]


def _zipped(each: list[Items]) -> Items:
    counts, bounds = [x.count for x in each if x.count is not None], [x.most for x in each if x.most is not None]
    count = _least(*counts) if counts else None if each else 0
    checks = tuple(check for x in each for check in x.checks)
    return Items(count, lambda k: tuple(x.item(k) for x in each), min(bounds, default=None), checks)


@implements(zip, folds=False)
def zip_(*iterables: Any, strict: Any = False) -> Iterator:
    sources, is_strict = [source_of(x) for x in iterables], as_constant(strict, "strict")
    each, streams = [x for x in sources if isinstance(x, Items)], [x for x in sources if isinstance(x, Stream)]
    if not streams:
        for other in each[1:] if is_strict else ():
            shapes.require_equal(each[0].length, other.length, "ValueError: zip() arguments differ in length")
        return Iterator(_zipped(each))
    if len(streams) > 1 or is_strict:
        raise Refusal("zip takes only one generator that skips items, and then no `strict`; make a list of it")
    rest, position, place = _zipped([*each, Items(None, lambda k: k)]), Variable("", 0), sources.index(streams[0])

    def has_more() -> Condition:
        return rest.count is None or truth(tensor(position.get()) < rest.count)

    def run(body: Body, name: str, most_unrolled: int) -> None:
        def trip(item: Any) -> Condition:
            *others, index = rest.item(position.get())
            position.set(python_number(tensor(index) + 1))
            going = body((*others[:place], item, *others[place:]))
            branch(going, rest.check, lambda: None)
            return truth(tensor(going) & has_more())

        rest.check()
        branch(has_more(), lambda: for_each(streams[0], trip, name, most_unrolled), lambda: None)

    return Iterator(Stream(run))


@implements(itertools.count, folds=False)
def count(start: Any = 0, step: Any = 1) -> Iterator:
    def item(index: Length) -> Any:
        offset = index if type(step) is int and step == 1 else operate(operator.mul, index, as_index(step))
        return offset if type(start) is int and start == 0 else operate(operator.add, as_index(start), offset)

    return Iterator(Items(None, item))


@implements(itertools.repeat, folds=False)
def repeat_(item: Any, times: Any = None) -> Iterator:
    return Iterator(Items(None if times is None else as_index(times), lambda _: item))


@implements(enumerate, folds=False)
def enumerate_(iterable: Any, start: Any = 0) -> Iterator:
    return zip_(count(start), iterable)


@implements(reversed, folds=False)
def reversed_(sequence: Any, /) -> Iterator:
    if isinstance(sequence, Iterator):
        raise Raised("TypeError: an iterator is not reversible")
    items = items_of(sequence)
    positions = Range(operate(operator.sub, items.length, 1), -1, -1)
    return Iterator(replace(items, item=lambda k: items.item(positions.item(k))))


@implements(map, folds=False)
def map_(function: Any, *iterables: Any) -> Iterator:
    return _mapped(zip_(*iterables).take(), lambda items: call(function, items, {}))


@implements(filter, folds=False)
def filter_(function: Any, iterable: Any, /) -> Iterator:
    def step(item: Any, body: Body) -> Any:
        return branch(item if function is None else call(function, [item], {}), lambda: body(item), lambda: True)

    return _through(source_of(iterable), step)


@implements(itertools.islice, folds=False)
def islice(iterable: Any, *bounds: Any) -> Iterator:
    part = integer_slice(slice(*bounds))
    for n, least in ((part.start, 0), (part.stop, 0), (part.step, 1)):
        require(n is None or tensor(n) >= least, "ValueError: islice() takes no negative bound, and no step of 0")
    start, step = 0 if part.start is None else part.start, 1 if part.step is None else part.step
    numbered = zip_(count() if part.stop is None else Range(0, part.stop, 1), iterable).take()
    if part.start is None and part.step is None:
        return _mapped(numbered, operator.itemgetter(1))

    def chosen(pair: Any, body: Body) -> Any:
        offset = tensor(pair[0]) - start
        return branch((offset >= 0) & (offset % step < 1), lambda: body(pair[1]), lambda: True)

    return _through(numbered, chosen)


@implements(itertools.chain, folds=False)
def chain(*iterables: Any) -> Iterator:
    def run(body: Body, name: str, most_unrolled: int) -> None:
        going = Variable("", True)

        def trip(item: Any) -> Any:
            going.set(body(item))
            return going.get()

        def part(iterable: Any) -> Any:
            for_each(source_of(iterable), trip, name, most_unrolled)
            return going.get()

        for_each(items_of(iterables), part, name)

    return Iterator(Stream(run))


@implements(itertools.pairwise, folds=False)
def pairwise(iterable: Any, /) -> Iterator:
    last, has_begun = Variable("", UNUSED), Variable("", False)

    def step(item: Any, body: Body) -> Any:
        going = branch(has_begun.get(), lambda: body((bound(last.get(), "an item"), item)), lambda: True)
        last.set(item)
        has_begun.set(True)
        return going

    return _through(source_of(iterable), step)


def _as_it_is_now(iterable: Any) -> Items:
    """Items that do not see later changes, and that are made only once."""
    if isinstance(iterable := definite(iterable), Array):
        return items_of(Buffer(iterable.read()) if iterable.read().ndim == 1 else iterable)
    return items_of(iterable if isinstance(iterable, Range | tuple) else lists.list_(iterable))


@implements(itertools.product, folds=False)
def product(*iterables: Any, repeat: Any = 1) -> Iterator:
    each = [_as_it_is_now(x) for x in iterables] * as_constant(repeat, "repeat")
    sizes = [x.length for x in each]

    def item(index: Length) -> tuple[Any, ...]:
        found = []
        for items, size in zip(each[::-1], sizes[::-1], strict=True):
            index, position = (operate(x, index, size) for x in (operator.floordiv, operator.mod))
            found.append(items.item(position))
        return tuple(found[::-1])

    return Iterator(Items(shapes.product(sizes), item))


@implements(itertools.combinations, folds=False)
def combinations(iterable: Any, r: Any) -> Iterator:
    items, size = _as_it_is_now(iterable), as_constant(as_index(r), "the size of a combination")
    require(size >= 0, "ValueError: r must be non-negative")

    def run(body: Body, name: str, most_unrolled: int) -> None:
        going = Variable("", True)

        def extended(chosen: tuple[Any, ...], start: Length) -> Any:
            if len(chosen) == size:
                going.set(body(chosen))
            else:
                rest = _zipped([items_of(Range(1, INT64_RANGE[1], 1)), items]).after(start)
                for_each(rest, lambda pair: extended((*chosen, pair[1]), pair[0]), name, most_unrolled)
            return going.get()

        extended((), 0)

    return Iterator(Stream(run))
