"""Python's `sorted`, and the `sort` of lists."""

from __future__ import annotations

from typing import Any

from cudaep._jit.control.iteration import Items, Iterator, item_of
from cudaep._jit.library.arrays.reductions import any_
from cudaep._jit.library.arrays.sorting import lexsort
from cudaep._jit.library.language import lists
from cudaep._jit.library.operands import sliced
from cudaep._jit.library.registry import call, implements, method
from cudaep._jit.objects import containers
from cudaep._jit.objects.containers import Columns, List, leaves, mapped
from cudaep._jit.objects.conversion import as_constant
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.indexing import take
from cudaep._jit.tensors.tensor import is_nan, require
from cudaep._jit.trace import Raised


@implements(sorted)
def sorted_(iterable: Any, /, *, key: Any = None, reverse: Any = False) -> List:
    items, step = lists.list_(iterable), -1 if as_constant(reverse, "reverse") else 1
    if items.contents() == ():
        return items
    keys = (items if key is None else lists.list_(call(map, [key, items], {}))).contents()
    columns = list(leaves(tree := containers.in_columns(keys, containers.type_of(keys)).tree))
    if any(column.type.shape or column.type.dtype.kind == "c" for column in columns):
        raise Raised("TypeError: only real numbers and tuples of them have an order")
    for column in columns:
        require(~any_(is_nan(column.vector)), "Python has no order for NaN; use np.sort, which puts it last")
    # Equal items keep their order in reverse too.
    order = lexsort(tuple(sliced(column.vector, 0, None, None, step) for column in columns[::-1]))
    order = sliced(order if step == 1 else shapes.size(order) - 1 - order, 0, None, None, step)
    if key is not None:
        return lists.list_(Iterator(Items(shapes.size(order), lambda k: item_of(items, take(order, k, 0)))))
    return List(Columns(mapped(lambda x: x.rearranged(lambda y: take(y, order, 0)), tree)))


@method(List, "sort")
def sort_list(owner: List, *, key: Any = None, reverse: Any = False) -> None:
    result = sorted_(owner, key=key, reverse=reverse)
    lists.clear(owner)
    lists.extend(owner, result)
