"""NumPy's functions and methods that change an array in place."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from cudaep._dtypes import BOOL, HostArray
from cudaep._jit.control.writes import store
from cudaep._jit.library.arrays.sorting import sort
from cudaep._jit.library.operands import as_axis, as_indices, as_target, positions
from cudaep._jit.library.registry import NUMERIC, implements, into, method
from cudaep._jit.objects.arrays import Array
from cudaep._jit.objects.conversion import as_constant, as_element, as_operand, as_tensor
from cudaep._jit.objects.dtypes import as_stored
from cudaep._jit.tensors import indexing, shapes
from cudaep._jit.tensors.indexing import take
from cudaep._jit.tensors.tensor import cast, minimum, require, type_from
from cudaep._jit.trace import Refusal


@method(NUMERIC, "fill")
def fill(a: Any, value: Any) -> None:
    x = (array := as_target(a)).read()
    require(not as_tensor(value).ndim, "ValueError: fill takes one number")
    store(array, shapes.broadcast_to(as_stored(array, as_element(value, x.dtype)), shapes.lengths(x)))


@method(NUMERIC, "sort")
def sort_in_place(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> None:
    store(array := as_target(a), sort(array, as_axis(axis, array.read().ndim), kind, stable=stable))


def _copied(target: HostArray, source: Any, casting: Any) -> HostArray:
    np.copyto(target, source, casting)
    return target


@implements(np.copyto, folds=False)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    old, new = (array := as_target(dst)).read(), as_operand(src)
    type_from(_copied, old, new, as_constant(casting, "casting"))  # It raises if the casting is not allowed.
    new = indexing.fit(as_stored(array, cast(new, old.dtype)), shapes.lengths(old))
    into(array, new, True if where is True else as_tensor(where))


@implements(np.fill_diagonal, folds=False)
def fill_diagonal(a: Any, val: Any) -> None:
    x = (array := as_target(a)).read()
    require(x.ndim >= 2, "ValueError: the array must have two axes at least")
    sizes, values = shapes.lengths(x), as_stored(array, as_tensor(val, x.dtype))
    if isinstance(val, Array) and val.buffer is array.buffer and values.ndim:
        raise Refusal("NumPy would read some of these values after it has changed them; pass a .copy()")
    for size in sizes[1:] if x.ndim > 2 else ():
        shapes.require_equal(size, sizes[0], "ValueError: all the axes must have one length")
    index = shapes.arange(0, shapes.as_length(minimum(*sizes[:2])))
    values = take(shapes.flatten(values), index % shapes.size(values), 0) if values.ndim else values
    store(array, indexing.put(x, replace(indexing.parse([index] * x.ndim, x), may_repeat=False), values))


@implements(np.put_along_axis, folds=False)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    x, index = (array := as_target(arr)).read(), as_indices(indices)
    if axis is None:
        raise Refusal("jit needs an axis here; assign to arr.reshape(-1)[indices]")
    require(as_tensor(indices).dtype != BOOL, "IndexError: the indices must be integers")
    require(index.ndim == x.ndim, "ValueError: the indices must have as many axes as the array")
    given = [index if k == as_axis(axis, x.ndim) else positions(x, k) for k in range(x.ndim)]
    store(array, indexing.assigned(x, given, as_stored(array, as_tensor(values, x.dtype))))
