"""Calling one of NumPy's functions with numbers or arrays whose dtypes depend on the path.

The call is made with the dtypes that the model holds them in, and then tried with each other dtype. That shows which
dtype the result has in NumPy. Its values are computed a second time only where they may differ.
"""

from __future__ import annotations

import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from cudaep._building import Region
from cudaep._dtypes import INT64, DType
from cudaep._jit.objects.arrays import Array, Buffer, overlapping
from cudaep._jit.objects.containers import Column, Columns, List, item_type, leaves, mapped, of_vector
from cudaep._jit.objects.dtypes import alternatives_of, with_alternatives
from cudaep._jit.objects.unions import Union
from cudaep._jit.tensors.checks import any_of, promoted
from cudaep._jit.tensors.tensor import Number, Operand, Tensor, cast, equal, tensor, where
from cudaep._jit.tensors.variants import Variant
from cudaep._jit.trace import Path, Refusal, current

_DIVISIONS = frozenset({"remainder", "fmod", "floor_divide", "divmod", "astype"})
"""The functions that show it when a float has rounded an integer, or that take a divisor of 0 differently."""

_PRODUCTS = re.compile("multiply|negative|square|.*power|.*prod|v?dot|matmul|inner|outer|einsum|left_shift")
"""The functions whose integers soon outgrow a float, or that give -0.0 for 0."""

_SMALL = 1024

_MOST_COMBINED = 3
"""If more operands have alternatives, as the items of a list may, they are tried only with one dtype for all."""

Compute = Callable[[Sequence[Any], dict[str, Any]], Any]


class _Alternative(NamedTuple):
    """What an operand is in NumPy under a condition."""

    dtype: DType
    condition: Tensor
    make: Callable[[], Any]


@dataclass
class _Result:
    """One of a call's numbers or arrays, with the values and the other dtypes that have been found for it."""

    value: Array | Tensor
    held: Tensor
    is_new: bool
    """Whether it is no operand, nor a view of one."""
    alternatives: dict[DType, Tensor] = field(default_factory=dict)
    is_converted: bool = False

    def add(self, dtype: DType, condition: Tensor, exact: Callable[[], Tensor], may_differ: bool) -> None:
        """Note its dtype under a condition. `exact` computes its values there, for int64 only if they `may_differ`."""
        own = self.held.dtype
        self.is_converted |= dtype == own
        if not self.is_new or dtype.kind == own.kind in "fc":
            return
        if not (dtype == own or (dtype == INT64 and own.kind == "f")) or (may_differ and dtype.kind in "iu"):
            self.held = replace(where(condition, promoted(exact(), own, condition), self.held), shape=self.held.shape)
        if dtype != own:
            self.alternatives[dtype] = condition | self.alternatives.get(dtype, False)

    def finished(self, is_small: bool) -> Array | Tensor:
        if self.is_new or isinstance(self.value, Tensor):
            return with_alternatives(self.value, self.held, self.alternatives, is_small)
        # `np.asarray(a, float)` is `a` itself only if that has floats.
        is_copy = self.is_converted and alternatives_of(self.value)
        return overlapping(self.held, self.value.buffer, self.value.is_c_ordered) if is_copy else self.value


def call_by_dtypes(name: str, compute: Compute, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """The result of `compute(arguments, keywords)`, with the dtypes that it has in NumPy as its alternatives."""
    given = (*arguments, *keywords.values())
    if not (operands := {x: own for x in _operands(given) if (own := list(_alternatives(x)))}):
        return compute(arguments, keywords)
    trace = current()
    before, since = trace.state.copy(), trace.tick()
    whole = compute(arguments, keywords)
    results = {
        k: _Result(x, _contents(x), isinstance(x, Tensor) or x.buffer.born > since)
        for k, x in enumerate(leaves(whole))
        if isinstance(x, Array) or type(x) is Tensor
    }

    def again(chosen: dict[Any, _Alternative], condition: Tensor | bool) -> list[Tensor]:
        with trace.checking_if(condition):
            values = _replaced(given, chosen)
            found = compute(values[: len(arguments)], dict(zip(keywords, values[len(arguments) :], strict=True)))
            return [_contents(x) for k, x in enumerate(leaves(found)) if k in results]

    is_scaling = name == "multiply" and any(type(x) is int and 0 < x <= _SMALL for x in given)
    is_product = bool(_PRODUCTS.fullmatch(name)) and not is_scaling
    for chosen, condition in _combinations(operands) if results else ():
        try:
            with trace.on(Path(Region(trace.builder.region), before.copy())):
                dtypes = [x.dtype for x in again(chosen, False)]
        except Refusal:
            continue  # NumPy raises, so there is no value to agree with.
        exact = functools.cache(functools.partial(again, chosen, condition))
        # An integer result has truncated any operand that is a float, as that of `np.pad` does.
        has_floats = any(_is_float(x) for x in _operands(given) if x not in chosen)
        for k, (result, dtype) in enumerate(zip(results.values(), dtypes, strict=False)):
            may_differ = name in _DIVISIONS or ((has_floats or is_product) and dtype != result.held.dtype)
            result.add(dtype, condition, lambda: exact()[k], may_differ)  # noqa: B023
    is_small = not is_product and all(map(_has_small_integers, _operands(given)))
    final = (results[k].finished(is_small) if k in results else x for k, x in enumerate(leaves(whole)))
    return mapped(lambda _: next(final), whole)


def _contents(value: Array | Operand) -> Tensor:
    return value.read() if isinstance(value, Array) else tensor(value)


def _items(value: Any) -> tuple[Any, ...] | None:
    items = value.get() if isinstance(value, List) else value
    return items if isinstance(items, tuple) else None


def _operands(value: Any) -> Iterator[Any]:
    value = value.other if isinstance(value, Union) else value
    if (items := _items(value)) is not None:
        yield from itertools.chain.from_iterable(map(_operands, items))
    elif isinstance(value, Tensor | Array | List | Number):
        yield value


def _is_float(value: Tensor | Array | List | Number) -> bool:
    if isinstance(value, List):
        return any(x.type.dtype.kind == "f" for x in value.contents())
    return isinstance(value, float) if isinstance(value, Number) else _contents(value).dtype.kind == "f"


def _has_small_integers(value: Tensor | Array | List | Number) -> bool:
    """Whether any integers in an operand are like the 0 in `max(0, x)`, so that a float holds any sum of them."""
    if isinstance(value, Number):
        return not isinstance(value, int) or abs(value) <= _SMALL
    if isinstance(value, Array):
        return value.read().dtype.kind in "bf" and not alternatives_of(value)
    kinds = leaves(value.contents().type if isinstance(value, List) else item_type(value))
    return all(x.dtype.kind in "bf" or x.bounds[1] <= _SMALL for kind in kinds for x in kind.mixed or [kind])


def _replaced(value: Any, chosen: dict[Any, _Alternative]) -> Any:
    if isinstance(value, Union):
        return replace(value, other=_replaced(value.other, chosen))
    if (items := _items(value)) is not None:
        items = tuple(_replaced(x, chosen) for x in items)
        return List(items) if isinstance(value, List) else items
    return chosen[value].make() if isinstance(value, Variant | Array | List) and value in chosen else value


def _alternatives(value: Tensor | Array | List | Number) -> Iterator[_Alternative]:
    if isinstance(value, Variant):
        for tag, x in value.alternatives.items():
            if x.dtype != value.dtype and not x.dtype.kind == value.dtype.kind in "fc":
                yield _Alternative(x.dtype, equal(value.tag, tag), functools.partial(tensor, x))
    elif isinstance(value, Array):
        for dtype, condition in alternatives_of(value).items():
            yield _Alternative(dtype, condition, functools.partial(_array_as, value, dtype, condition))
    elif isinstance(value, List) and isinstance(items := value.get(), Columns) and not any(x.type.shape for x in items):
        held = np.result_type(*(x.type.dtype for x in items))
        for dtype in dict.fromkeys(kind.dtype for x in items for kind in x.type.mixed):
            if dtype != held and not dtype.kind == held.kind in "fc":
                yield _Alternative(dtype, _has_dtype(items, dtype), functools.partial(_list_as, items, dtype))


def _array_as(array: Array, dtype: DType, condition: Tensor) -> Buffer:
    held = array.read()
    return Buffer(cast(promoted(cast(held, dtype), held.dtype, condition), dtype), array.is_c_ordered)


def _list_as(items: Columns, dtype: DType) -> List:
    return List(Columns(mapped(lambda x: of_vector(cast(x.vector, dtype), is_python=False), items.tree)))


def _has_dtype(items: Columns, dtype: DType) -> Tensor:
    """Whether that is the dtype of an array that is made from a list."""

    def has(column: Column, test: Callable[[DType], bool]) -> Tensor:
        if column.tags is None:
            return (tensor(items.length) > 0) & test(column.type.dtype)
        matches = [any_of(equal(column.tags, x.tag)) for x in column.type.mixed if test(x.dtype)]
        return functools.reduce(operator.or_, matches, tensor(False))

    def some(test: Callable[[DType], bool]) -> Tensor:
        return functools.reduce(operator.or_, (has(column, test) for column in items))

    return some(lambda x: x == dtype) & ~some(lambda x: not np.can_cast(x, dtype))


def _combinations(operands: dict[Any, list[_Alternative]]) -> Iterator[tuple[dict[Any, _Alternative], Tensor]]:
    """Each way in which some operands differ from what the model holds, with the condition for it."""
    choices: Iterable[Sequence[_Alternative | None]] = itertools.product(*([*own, None] for own in operands.values()))
    if len(operands) > _MOST_COMBINED:
        dtypes = dict.fromkeys(x.dtype for own in operands.values() for x in own)
        choices = [[next((x for x in own if x.dtype == dtype), None) for own in operands.values()] for dtype in dtypes]
    for choice in filter(any, choices):
        conditions = (
            x.condition if x else ~functools.reduce(operator.or_, (y.condition for y in own))
            for x, own in zip(choice, operands.values(), strict=True)
        )
        yield (
            {key: x for key, x in zip(operands, choice, strict=True) if x},
            functools.reduce(operator.and_, conditions),
        )
