"""Python's built-in functions, and those of `functools` and `copy`."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cudaep._dtypes import FLOAT32, FLOAT64, INT64
from cudaep._jit.control.flow import branch, select
from cudaep._jit.control.iteration import Items, Iterable, Iterator, for_all, items_of, source_of
from cudaep._jit.control.merging import Variable
from cudaep._jit.library.language.attributes import get_attribute
from cudaep._jit.library.language.operators import has_item, negation, operate
from cudaep._jit.library.language.subscripts import get_item
from cudaep._jit.library.random.streams import Generator, RandomState
from cudaep._jit.library.registry import call, implements
from cudaep._jit.objects.arrays import Array, Buffer, Object
from cudaep._jit.objects.containers import Columns, Dict, List, LongTuple, Record, rebuilt
from cudaep._jit.objects.conversion import Opaque, Range, as_constant, as_index, as_operand, describe, truth
from cudaep._jit.objects.dtypes import taken_from
from cudaep._jit.objects.unions import Union, definite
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
    where,
)
from cudaep._jit.tensors.variants import Variant, dispatch
from cudaep._jit.trace import Raised, Refusal, current

_NO_DEFAULT: Any = object()
_MOST_UNROLLED = 8
_MOST_EXACT_DIGITS = 20
"""Up to this one, a power of ten is the sum of two float32."""


@implements(range, folds=False)
def range_(first: Any, stop: Any = None, step: Any = 1, /) -> Range:
    require(~equal(as_index(step), 0), "ValueError: range() arg 3 must not be zero")
    return Range(0 if stop is None else as_index(first), as_index(first if stop is None else stop), as_index(step))


@implements(len, folds=False)
def len_(value: Any, /) -> Any:
    if isinstance(value, Iterator):
        raise Raised("TypeError: an iterator has no len()")
    if isinstance(value, Opaque) and not isinstance(value, Range | Iterable):
        return value.attribute("__len__").call([], {})
    return items_of(value).length


def _reduced(iterable: Any, first: Any, step: Callable[[Any, Any], Any], name: str) -> Any:
    total = Variable("", first)

    def body(item: Any) -> None:
        total.set(step(definite(total.get()), item))

    for_all(iterable if isinstance(iterable, Items) else source_of(iterable), body, name, _MOST_UNROLLED)
    return definite(total.get())


@implements(sum, folds=False)
def sum_(iterable: Any, /, start: Any = 0) -> Any:
    return _reduced(iterable, start, functools.partial(operate, operator.add), "sum")


def _extreme(beats: Callable[..., Any], *operands: Any, key: Any = None, default: Any = _NO_DEFAULT) -> Any:
    """As `min` and `max`, which keep the first of equals, and a NaN only if it comes first."""
    require(len(operands) == 1 or default is _NO_DEFAULT, "TypeError: min() or max() of several numbers has no default")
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
        best = _reduced(items.after(1), first if key is None else (first, call(key, [first], {})), better, "extreme")
        return best if key is None else best[0]

    def missing() -> Any:
        if default is _NO_DEFAULT:
            raise Raised("ValueError: min() or max() of an empty sequence")
        return default

    return branch(tensor(items.length) > 0, found, missing)


implements(min, folds=False)(functools.partial(_extreme, operator.lt))
implements(max, folds=False)(functools.partial(_extreme, operator.gt))


implements(any, folds=False)(lambda iterable, /: has_item(iterable, truth, "any"))
implements(all, folds=False)(lambda iterable, /: negation(has_item(iterable, negation, "all")))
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
    if isinstance(value := definite(value), Variant):
        return dispatch(int_, value)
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
    if not x.is_python:
        return call(np.round, [value, ndigits], {})
    if not 0 <= (digits := as_constant(as_index(ndigits), "the number of digits")) <= _MOST_EXACT_DIGITS:
        raise Refusal(f"jit rounds as Python does only to 0 to {_MOST_EXACT_DIGITS} digits; use np.round(x, digits)")
    return python_number(_rounded(x, 10.0**digits)) if real_number(x).dtype == FLOAT64 else int_(x)


def _rounded(x: Tensor, scale: float) -> Tensor:
    """Python rounds the exact product, so a half that only the product's own rounding has made is no tie."""

    # The parts are so short that their products are exact, whether or not a multiply-add is fused.
    a, c, scaled = cast(cast(x, FLOAT32), FLOAT64), float(np.float32(scale)), x * scale
    b, d, below = x - a, scale - c, apply(np.floor, scaled)
    excess = (a * c - (below + 0.5)) + a * d + b * c + b * d
    whole = where(equal(excess, 0), apply(np.rint, scaled), below + cast(excess > 0, FLOAT64))
    whole = where(abs(scaled) < 2.0**52, whole, scaled)
    return where(abs(scaled) < 2.0**53, apply(np.copysign, whole / scale, x), x)


def _class_of(value: Any) -> type:
    if isinstance(value := definite(value), Tensor):
        return type(value.dtype.type().item()) if value.is_python else value.dtype.type
    classes = {Array: np.ndarray, LongTuple: tuple, List: list, Dict: dict, Range: range}
    classes |= {Generator: np.random.Generator, RandomState: np.random.RandomState}
    found = next((theirs for ours, theirs in classes.items() if isinstance(value, ours)), None)
    found = found or getattr(value, "python_class", None)
    if found is None and isinstance(value, Opaque | Object):
        raise Refusal(f"jit cannot tell the class of {describe(value)}; pass a flag")
    return found or type(value)


@implements(type, folds=False)
def type_(value: Any, /) -> type:
    if isinstance(value := definite(value), Variant):
        raise Refusal("this number's type depends on the path to here; use isinstance, or give all paths one type")
    return _class_of(value)


@implements(isinstance, folds=False)
def is_instance(value: Any, kinds: Any, /) -> Operand:
    return dispatch(lambda x: issubclass(_class_of(x), as_constant(kinds, "a class")), definite(value))


implements(np.isscalar, folds=False)(lambda x: isinstance(definite(x), Tensor | Number | str))
implements(str)(lambda x="", /: str(as_constant(x, "a value in a string")))


@implements(callable, folds=False)
def callable_(value: Any, /) -> bool:
    if kind := getattr(value := definite(value), "python_class", None):
        return issubclass(kind, Callable)  # type: ignore[arg-type]
    return type(value).call is not Opaque.call if isinstance(value, Opaque) else callable(value)


@implements(hasattr, folds=False)
def has_attribute(value: Any, name: Any, /) -> Any:
    value, name = definite(value), as_constant(name, "an attribute's name")
    if isinstance(value, Opaque) and not isinstance(value, Range):
        return value.has(name)
    if isinstance(value, Record):
        return name in value.contents() or has_attribute(value.python_class, name)
    if isinstance(value, type):
        return current().outside.has(value, name)
    return hasattr(_class_of(value) if isinstance(value, Array | Tensor | Object | Range) else value, name)


@implements(getattr, folds=False)
def get_attribute_(value: Any, name: Any, default: Any = _NO_DEFAULT, /) -> Any:
    is_there = default is _NO_DEFAULT or has_attribute(value, name)
    return get_attribute(value, as_constant(name, "an attribute's name")) if is_there else default


@implements(print, folds=False)
def print_(*values: Any, **options: Any) -> None:
    raise Refusal("a jitted function cannot print; look at its variables with .steps(), or return them")


@implements(functools.reduce, folds=False)
def reduce(function: Any, iterable: Any, initial: Any = _NO_DEFAULT, /) -> Any:
    items = items_of(iterable)
    require(initial is not _NO_DEFAULT or tensor(items.length) > 0, "TypeError: reduce() of an empty iterable")
    first, items = (items.item(0), items.after(1)) if initial is _NO_DEFAULT else (initial, items)
    return _reduced(items, first, lambda total, item: call(function, [total, item], {}), "reduce")


@dataclass(frozen=True)
class _ItemGetter(Opaque):
    keys: tuple[Any, ...]
    description = "a function"

    def call(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        (container,) = arguments
        found = tuple(get_item(container, key) for key in self.keys)
        return found[0] if len(found) == 1 else found


implements(operator.itemgetter, folds=False)(lambda key, /, *more: _ItemGetter((key, *more)))


@implements(copy.copy, folds=False)
def copy_(value: Any) -> Any:
    if isinstance(value := definite(value), Array):
        return taken_from(value, Buffer(value.read(), value.is_c_ordered))
    if isinstance(value, Record):
        return type(value)(value.contents())
    if isinstance(value, Opaque | Object) and not isinstance(value, List | Dict):
        raise Refusal(f"jit cannot copy {describe(value)}; copy its arrays")
    return get_attribute(value, "copy").call([], {}) if type(value) in (List, Dict) else value


@implements(copy.deepcopy, folds=False)
def deep_copy(value: Any) -> Any:
    copies: dict[Any, Any] = {}

    def copied(x: Any) -> Any:
        if isinstance(x, tuple):
            return rebuilt(x, map(copied, x))
        if not isinstance(x, Array | List | Dict | Record):
            return x if isinstance(x, Union) and not isinstance(x.other, Array | Object | tuple) else copy_(x)
        if x not in copies:
            if any(y in copies and flag is not None for y, flag in current().state.aliases.get(x, {}).items()):
                raise Refusal("jit cannot tell whether two of these items are one object; copy each on its own")
            if isinstance(x, Array):
                copies[x] = copy_(x)
            elif isinstance(own := x.contents(), dict):
                copies[x] = type(x)({key: copied(y) for key, y in own.items()})
            else:
                copies[x] = type(x)(own if isinstance(own, Columns) else copied(own))
        return copies[x]

    return copied(value)
