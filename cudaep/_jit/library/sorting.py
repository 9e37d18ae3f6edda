"""NumPy's functions that sort and search."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from cudaep._dtypes import BOOL, FLOAT64, INT32, INT64
from cudaep._jit.control.flow import repeat
from cudaep._jit.library.registry import implements
from cudaep._jit.objects.conversion import as_constant, as_tensor
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.indexing import take
from cudaep._jit.tensors.shapes import Length
from cudaep._jit.tensors.tensor import Tensor, cast, equal, op, require, tensor, where
from cudaep._jit.trace import Raised, current


def along(a: Any, axis: Any) -> tuple[Tensor, int]:
    """A tensor and one of its axes. For None, that is the one axis of the flattened tensor."""
    x, axis = as_tensor(a), as_constant(axis, "the axis")
    x = shapes.flatten(x) if axis is None or not x.ndim else x
    return x, shapes.normalize_axis(axis or 0, x.ndim)


def _as_numbers(x: Tensor) -> Tensor:
    return cast(x, INT32) if x.dtype == BOOL else x


def in_order(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The elements in rising order, and where they were. Equal ones keep their order, and NaN comes last."""
    inputs = [_as_numbers(x).value, shapes.vector([shapes.length(x, axis)])]
    values, positions = current().builder.node("TopK", inputs, 2, axis=axis, largest=0).outputs
    return cast(Tensor(_as_numbers(x).dtype, x.shape, (values,)), x.dtype), Tensor(INT64, x.shape, (positions,))


@implements(np.sort)
def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    return in_order(*along(a, axis))[0]


@implements(np.argsort, method="argsort")
def argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    return in_order(*along(a, axis))[1]


def arg_extreme(op_type: str, a: Any, axis: Any = None, *, keepdims: Any = False) -> Tensor:
    x, k = along(a, axis)
    require(tensor(shapes.length(x, k)) > 0, "ValueError: an empty array has no minimum and no maximum")
    found = op(op_type, _as_numbers(x), dtype=INT64, shape=x.shape[:k] + x.shape[k + 1 :], axis=k, keepdims=0)
    kept = range(as_tensor(a).ndim) if axis is None else [k]
    return shapes.unsqueeze(found, kept) if as_constant(keepdims, "keepdims") else found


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
    return (a < b) | (equal(a, a) & ~equal(b, b)) if a.dtype.kind == "f" else a < b


@implements(np.searchsorted, method="searchsorted")
def searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Tensor:
    table, x, side = as_tensor(a), as_tensor(v), as_constant(side, "the side")
    if table.ndim != 1 or side not in ("left", "right"):
        raise Raised(f"ValueError: expected one axis and the side 'left' or 'right', found {table} and {side!r}")
    table = table if sorter is None else take(table, as_tensor(sorter), 0)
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
