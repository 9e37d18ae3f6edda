"""Python's built-in functions, and those of `itertools` that loops use."""

from __future__ import annotations

import copy
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cudaep._dtypes import FLOAT64, INT64
from cudaep._jit.control.flow import branch, select
from cudaep._jit.control.iteration import Items, Iterator, for_each, items_of
from cudaep._jit.control.merging import Variable
from cudaep._jit.library.attributes import get_attribute
from cudaep._jit.library.operators import negation, operate
from cudaep._jit.library.random_streams import Generator, RandomState
from cudaep._jit.library.registry import call, implements
from cudaep._jit.objects.arrays import Array, Buffer, Object
from cudaep._jit.objects.containers import Dict, List
from cudaep._jit.objects.conversion import Opaque, Range, as_constant, as_index, as_operand, describe, truth
from cudaep._jit.objects.unions import definite
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.shapes import Length
from cudaep._jit.tensors.tensor import (
    COMPLEX128,
    Number,
    Operand,
    Tensor,
    apply,
    cast,
    complex_of,
    equal,
    python_number,
    require,
    tensor,
)
from cudaep._jit.trace import Raised, Refusal

_NO_DEFAULT: Any = object()
_MOST_UNROLLED = 8


@implements(range, folds=False)
def range_(first: Any, stop: Any = None, step: Any = 1, /) -> Range:
    require(~equal(as_index(step), 0), "ValueError: range() arg 3 must not be zero")
    return Range(0 if stop is None else as_index(first), as_index(first if stop is None else stop), as_index(step))


@implements(len, folds=False)
def len_(value: Any, /) -> Any:
    if isinstance(value, Opaque) and not isinstance(value, Range):
        return value.attribute("__len__").call([], {})
    return items_of(value).length


def _least(*counts: Length) -> Length:
    return functools.reduce(lambda a, b: select(tensor(b) < a, b, a), counts)  # type: ignore[arg-type,return-value]


@implements(zip, folds=False)
def zip_(*iterables: Any, strict: Any = False) -> Iterator:
    each = [items_of(x) for x in iterables]
    counts, bounds = [x.count for x in each if x.count is not None], [x.most for x in each if x.most is not None]
    for other in each[1:] if as_constant(strict, "strict") else ():
        shapes.require_equal(each[0].length, other.length, "ValueError: zip() arguments differ in length")
    count = _least(*counts) if counts else None if each else 0
    checks = tuple(check for x in each for check in x.checks)
    return Iterator(Items(count, lambda k: tuple(x.item(k) for x in each), min(bounds, default=None), checks))


@implements(itertools.count, folds=False)
def count(start: Any = 0, step: Any = 1) -> Iterator:
    def item(index: Length) -> Any:
        offset = index if type(step) is int and step == 1 else operate(operator.mul, index, as_index(step))
        return offset if type(start) is int and start == 0 else operate(operator.add, as_index(start), offset)

    return Iterator(Items(None, item))


@implements(enumerate, folds=False)
def enumerate_(iterable: Any, start: Any = 0) -> Iterator:
    return zip_(count(start), iterable)


@implements(reversed, folds=False)
def reversed_(sequence: Any, /) -> Iterator:
    items = items_of(sequence)
    positions = Range(operate(operator.sub, items.length, 1), -1, -1)
    return Iterator(Items(items.count, lambda k: items.item(positions.item(k)), items.most, items.checks))


@implements(map, folds=False)
def map_(function: Any, *iterables: Any) -> Iterator:
    items = zip_(*iterables).take()
    return Iterator(Items(items.count, lambda k: call(function, items.item(k), {}), items.most, items.checks))


@implements(itertools.product, folds=False)
def product(*iterables: Any, repeat: Any = 1) -> Iterator:
    each = [items_of(x) for x in iterables] * as_constant(repeat, "repeat")
    sizes = [x.length for x in each]

    def item(index: Length) -> tuple[Any, ...]:
        found = []
        for items, size in zip(each[::-1], sizes[::-1], strict=True):
            index, position = divmod_(index, size)
            found.append(items.item(position))
        return tuple(found[::-1])

    return Iterator(Items(shapes.product(sizes), item))


def _reduced(iterable: Any, first: Any, step: Callable[[Any, Any], Any], name: str) -> Any:
    total = Variable("", first)

    def body(item: Any) -> bool:
        total.set(step(definite(total.get()), item))
        return True

    for_each(iterable if isinstance(iterable, Items) else items_of(iterable), body, name, _MOST_UNROLLED)
    return definite(total.get())


@implements(sum, folds=False)
def sum_(iterable: Any, /, start: Any = 0) -> Any:
    return _reduced(iterable, start, functools.partial(operate, operator.add), "sum")


def _after_first(items: Items) -> Items:
    rest = Range(1, items.length, 1)
    return Items(rest.count, lambda k: items.item(rest.item(k)), items.most and items.most - 1)


def _extreme(beats: Callable[..., Any], *operands: Any, key: Any = None, default: Any = _NO_DEFAULT) -> Any:
    """As `min` and `max`, which keep the first of equals, and a NaN only if it comes first."""
    items = items_of(operands[0] if len(operands) == 1 else operands)

    def better(best: Any, item: Any) -> Any:
        if key is not None:
            entry = item, call(key, [item], {})
            return branch(operate(beats, entry[1], best[1]), lambda: entry, lambda: best)
        if isinstance(best, Tensor | Number) and isinstance(item, Tensor | Number):
            return select(operate(beats, item, best), item, best)
        return branch(operate(beats, item, best), lambda: item, lambda: best)

    def found() -> Any:
        first = items.item(0)
        best = _reduced(
            _after_first(items), first if key is None else (first, call(key, [first], {})), better, "extreme"
        )
        return best if key is None else best[0]

    def missing() -> Any:
        if default is _NO_DEFAULT:
            raise Raised("ValueError: min() or max() of an empty sequence")
        return default

    return branch(tensor(items.length) > 0, found, missing)


implements(min, folds=False)(functools.partial(_extreme, operator.lt))
implements(max, folds=False)(functools.partial(_extreme, operator.gt))


def _has(wanted: bool, iterable: Any) -> Any:
    is_found = Variable("", False)

    def look(item: Any) -> Any:
        is_found.set(truth(item) if wanted else negation(item))
        return negation(is_found.get())

    for_each(items_of(iterable), look, "any" if wanted else "all")
    return is_found.get()


implements(any, folds=False)(lambda iterable, /: _has(True, iterable))
implements(all, folds=False)(lambda iterable, /: negation(_has(False, iterable)))
implements(abs, folds=False)(lambda x, /: operate(operator.abs, x))
implements(pow)(lambda base, exp: operate(operator.pow, base, exp))
implements(bool, folds=False)(lambda x=False, /: truth(x))
implements(slice, folds=False)(lambda *bounds: slice(*bounds))


@implements(divmod, folds=False)
def divmod_(a: Any, b: Any, /) -> tuple[Any, Any]:
    return operate(operator.floordiv, a, b), operate(operator.mod, a, b)


def number(value: Any) -> Tensor:
    """The Python number that `float` and the `math` module take a value for."""
    x = tensor(as_operand(value))
    if x.ndim:
        raise Raised(f"TypeError: expected a number, found {describe(value)}; take .item(), or use NumPy's function")
    return tensor(python_number(x))


def real_number(value: Any) -> Tensor:
    if (x := number(value)).dtype.kind == "c":
        raise Raised("TypeError: expected a real number, found a complex one")
    return x


@implements(int)
def int_(value: Any, /) -> Operand:
    x = real_number(value)
    return x if x.dtype == INT64 else python_number(cast(x, INT64))


@implements(float)
def float_(value: Any, /) -> Operand:
    return python_number(cast(real_number(value), FLOAT64))


@implements(complex)
def complex_(real: Any, imag: Any = 0) -> Operand:
    a, b = cast(number(real), COMPLEX128), cast(number(imag), COMPLEX128)
    return python_number(complex_of(a.real - b.imag, a.imag + b.real))


@implements(round)
def round_(value: Any, ndigits: Any = None) -> Any:
    x = tensor(as_operand(value))
    if ndigits is None:
        return int_(apply(np.rint, real_number(x)) if x.dtype.kind == "f" else x)
    if x.is_python:
        raise Refusal("jit cannot round in decimal as Python does; use np.round(x, digits)")
    return call(np.round, [value, ndigits], {})


def _class_of(value: Any) -> type:
    if isinstance(value := definite(value), Tensor):
        return type(value.dtype.type().item()) if value.is_python else value.dtype.type
    classes = {Array: np.ndarray, List: list, Dict: dict, Range: range}
    classes |= {Generator: np.random.Generator, RandomState: np.random.RandomState}
    found = next((theirs for ours, theirs in classes.items() if isinstance(value, ours)), None)
    if found is None and isinstance(value, Opaque | Object):
        raise Refusal(f"jit cannot tell the class of {describe(value)}; pass a flag")
    return found or type(value)


implements(type, folds=False)(lambda value, /: _class_of(value))
implements(isinstance, folds=False)(lambda x, kinds, /: issubclass(_class_of(x), as_constant(kinds, "a class")))
implements(np.isscalar, folds=False)(lambda x: isinstance(definite(x), Tensor | Number | str))
implements(callable, folds=False)(lambda x, /: isinstance(x, Opaque) or callable(x))


@implements(print, folds=False)
def print_(*values: Any, **options: Any) -> None:
    raise Refusal("a jitted function cannot print; look at its variables with .steps(), or return them")


@implements(functools.reduce, folds=False)
def reduce(function: Any, iterable: Any, initial: Any = _NO_DEFAULT, /) -> Any:
    items = items_of(iterable)
    first, items = (items.item(0), _after_first(items)) if initial is _NO_DEFAULT else (initial, items)
    return _reduced(items, first, lambda total, item: call(function, [total, item], {}), "reduce")


@implements(copy.copy, folds=False)
def copy_(value: Any) -> Any:
    if isinstance(value := definite(value), Array):
        return Buffer(value.read(), value.is_c_ordered)
    if isinstance(value, Opaque | Object) and not isinstance(value, List | Dict):
        raise Refusal(f"jit cannot copy {describe(value)}; copy its arrays")
    return get_attribute(value, "copy").call([], {}) if isinstance(value, List | Dict) else value
