"""NumPy's functions that sort and search."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cudaep._dtypes import BOOL, FLOAT64, INT32, INT64
from cudaep._jit.control.flow import repeat
from cudaep._jit.control.iteration import unpacked
from cudaep._jit.library.operands import along, as_axis, as_indices, as_vector, kept, one_of, sliced
from cudaep._jit.library.registry import implements
from cudaep._jit.objects.conversion import as_constant, as_tensor
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.checks import require_all
from cudaep._jit.tensors.indexing import take
from cudaep._jit.tensors.shapes import Length
from cudaep._jit.tensors.tensor import Tensor, cast, equal, is_nan, op, require, tensor, type_from, where
from cudaep._jit.trace import Raised, current


def _as_numbers(x: Tensor) -> Tensor:
    return cast(x, INT32) if x.dtype == BOOL else x


def in_order(x: Tensor, axis: int, count: Length | None = None) -> tuple[Tensor, Tensor]:
    """The elements in rising order, or the first `count`, and where they were. It is stable, and NaN comes last."""
    count = shapes.length(x, axis) if count is None else count
    if shapes.known(count) == 0:  # TopK takes no count of 0.
        return (nothing := sliced(x, axis, 0)), cast(nothing, INT64)
    numbers, shape = _as_numbers(x), (*x.shape[:axis], shapes.known(count), *x.shape[axis + 1 :])
    node = current().builder.node("TopK", [numbers.value, shapes.vector([count])], 2, axis=axis, largest=0)
    values, positions = node.outputs
    return cast(Tensor(numbers.dtype, shape, (values,)), x.dtype), Tensor(INT64, shape, (positions,))


def _require_kind(kind: Any, stable: Any) -> None:
    """Every sort is stable, but NumPy must know the options."""
    type_from(np.sort, [0], kind=as_constant(kind, "the kind"), stable=as_constant(stable, "stable"))


@implements(np.sort)
def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    _require_kind(kind, stable)
    return in_order(*along(a, axis if axis is None else as_axis(axis, as_tensor(a).ndim)))[0]


@implements(np.argsort, method="argsort")
def argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    _require_kind(kind, stable)
    return in_order(*along(a, axis))[1]


def _partition(ordered: Callable[[Any, Any], Tensor], a: Any, kth: Any, axis: Any = -1) -> Tensor:
    count, places = tensor(shapes.length(*along(a, axis))), as_indices(kth)
    require(places.ndim < 2 and as_tensor(kth).dtype != BOOL, "ValueError: kth must be an integer, or a list of them")
    require_all(((places >= -count) & (places < count)) | equal(count, 0), "ValueError: kth is out of bounds")
    return ordered(a, axis)


implements(np.partition, folds=False)(functools.partial(_partition, sort))
implements(np.argpartition, method="argpartition", folds=False)(functools.partial(_partition, argsort))


@implements(np.lexsort)
def lexsort(keys: Any, axis: Any = -1) -> Tensor:
    if not (columns := [as_tensor(key) for key in unpacked(keys)]) or not columns[0].ndim:
        raise Raised("TypeError: expected some arrays as the keys")
    order = argsort(columns[0], axis)
    for key in columns[1:]:
        shapes.require_shape(key, shapes.lengths(order), "ValueError: the keys must have one shape")
        order = take_along_axis(order, argsort(take_along_axis(key, order, axis), axis), axis)
    return order


def arg_extreme(op_type: str, a: Any, axis: Any = None, *, keepdims: Any = False) -> Tensor:
    x, k = along(a, axis)
    require(tensor(shapes.length(x, k)) > 0, "ValueError: an empty array has no minimum and no maximum")
    found = op(op_type, _as_numbers(x), dtype=INT64, shape=x.shape[:k] + x.shape[k + 1 :], axis=k, keepdims=0)
    return kept(found, range(as_tensor(a).ndim) if axis is None else [k], keepdims)


argmax = implements(np.argmax, method="argmax")(functools.partial(arg_extreme, "ArgMax"))
argmin = implements(np.argmin, method="argmin")(functools.partial(arg_extreme, "ArgMin"))


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Tensor:
    (x, k), chosen = along(arr, axis), as_tensor(indices)
    if chosen.dtype.kind not in "iu" or chosen.ndim != x.ndim:
        raise Raised(f"ValueError: expected integers with {x.ndim} axes as the indices, found {chosen}")
    pairs = zip(shapes.lengths(x), shapes.lengths(chosen), strict=True)
    sizes = [b if n == k else shapes.common_length(a, b) for n, (a, b) in enumerate(pairs)]
    x = shapes.broadcast_to(x, [*sizes[:k], shapes.length(x, k), *sizes[k + 1 :]])
    chosen = shapes.broadcast_to(cast(chosen, INT64), sizes)
    return shapes.moved("GatherElements", x, chosen.value, shape=chosen.shape, axis=k)


def _precedes(a: Tensor, b: Tensor) -> Tensor:
    return (a < b) | (~is_nan(a) & is_nan(b)) if a.dtype.kind in "fc" else a < b


@implements(np.searchsorted, method="searchsorted")
def searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Tensor:
    table, x, side = as_vector(a), as_tensor(v), one_of(side, "the side", "left", "right")
    if sorter is not None:
        shapes.require_shape(order := as_indices(sorter), shapes.lengths(table), "ValueError: the sorter must fit `a`")
        require_all(order >= 0, "ValueError: an index of the sorter is out of range")
        table = take(table, order, 0)
    table, x = (cast(each, np.result_type(table.dtype, x.dtype)) for each in (table, x))

    def halve(_: Length, low: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
        """Narrow down a position that is from `low` to `low + width`."""
        middle = low + (width - width // 2)
        found = take(table, middle - 1, 0)
        return where(_precedes(found, x) if side == "left" else ~_precedes(x, found), middle, low), width // 2

    count = shapes.length(table, 0)
    state: tuple[Tensor, ...] = shapes.full(shapes.lengths(x), 0, INT64), cast(count, INT64)
    if isinstance(count, Tensor):
        bits = cast(op("Log", cast(2 * count + 1, FLOAT64)) / math.log(2), INT64)
        return repeat(bits, halve, *state)[0]
    for trip in range(count.bit_length()):
        state = halve(trip, *state)
    return state[0]
