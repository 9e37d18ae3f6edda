"""Lists from outside whose items are alike, which are read as columns so that one model serves for any length."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from cudaep._jit.control.iteration import MOST_LISTED
from cudaep._jit.objects import containers
from cudaep._jit.objects.containers import Column, Columns, ItemType, List, Row
from cudaep._jit.python.guards import ITSELF, Inline, Step, has_class

_MOST_LISTED_INTEGERS = 8
"""A list of up to so many integers may be a shape or some axes, so each is read on its own."""

_NUMBERS = (bool, int, float, np.bool_, np.int32, np.int64, np.float32, np.float64)


def packed(outside: Any, origin: Any) -> List | None:
    """The value for a list that an `Outside` reads, unless its items are to be read one by one."""
    items = origin.object
    if len(kinds := set(map(type, items))) != 1:
        return None
    (kind,) = kinds
    if kind in _NUMBERS:
        if len(items) <= _MOST_LISTED_INTEGERS and not issubclass(kind, float):
            return None
        return _guarded(outside, origin, _column(outside, origin, kind, ITSELF), lambda x: set(map(type, x)) == kinds)
    if len(items) <= MOST_LISTED or (key := f"the items of {origin.name}") in outside.history.fixed:
        return None
    if issubclass(kind, tuple) or kind is list:
        result = _rows(outside, origin, kind)
    else:
        result = _arrays(outside, origin) if kind is np.ndarray and origin.is_argument else None
    if result is not None:
        outside.packed[result] = key
    return result


def _guarded(outside: Any, origin: Any, tree: Any, guard: Step) -> List:
    count = next(containers.leaves(tree)).count
    outside.guard(origin, has_class(list, "{0} in (None, len({x})) and {1}({x})", count, guard))
    return List(Columns(tree), born=0)


def _column(outside: Any, origin: Any, kind: type, feed: Step, part: str = "") -> Column:
    vector = outside.input(origin, np.dtype(kind), outside.shape(origin.name, (len(origin.object),)), feed, part=part)
    return containers.of_vector(vector, not issubclass(kind, np.generic))


def _row_types(rows: list[Any]) -> set[tuple[type, ...]]:
    return {(type(row), *map(type, row)) for row in rows}


def _rows(outside: Any, origin: Any, kind: type) -> List | None:
    """Short tuples or lists of numbers."""
    first, types = origin.object[0], _row_types(origin.object)
    if len(types) > 1 or not 0 < len(first) <= MOST_LISTED or not all(type(x) in _NUMBERS for x in first):
        return None
    columns = [
        _column(outside, origin, type(x), Inline("[row[{0}] for row in {x}]", k), f"[:][{k}]")
        for k, x in enumerate(first)
    ]
    tree = Row(columns) if kind is list else containers.rebuilt(first, columns)
    return _guarded(outside, origin, tree, lambda rows: _row_types(rows) == types)


def _arrays(outside: Any, origin: Any) -> List | None:
    """Real arrays of one type and rank, as a sequence."""
    dtype, rank = origin.object[0].dtype, origin.object[0].ndim

    def shapes(arrays: list[Any]) -> set[Any]:
        return {x.shape if type(x) is np.ndarray and x.dtype == dtype and x.ndim == rank else None for x in arrays}

    if None in (found := shapes(origin.object)) or not rank or dtype.type not in _NUMBERS or not dtype.isnative:
        return None
    shape = outside.shape(f"{origin.name}[:]", functools.reduce(containers.common_shape, found))

    def fit(arrays: list[Any]) -> bool:
        return all(x is not None and containers.common_shape(x, shape) == shape for x in shapes(arrays))

    return _guarded(outside, origin, Column(ItemType(dtype, shape), (outside.sequence(origin, dtype, shape),)), fit)
