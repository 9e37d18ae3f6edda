"""NumPy's functions that copy elements into a new arrangement: joining, repeating, rolling, padding and picking."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from cudaep._dtypes import BOOL, UINT64
from cudaep._jit.control.iteration import MOST_LISTED, for_all, items_of, unpacked
from cudaep._jit.control.writes import append
from cudaep._jit.library.arrays.movement import at_least
from cudaep._jit.library.arrays.reductions import cumsum, sum_
from cudaep._jit.library.arrays.sorting import argsort, searchsorted
from cudaep._jit.library.operands import (
    along,
    as_axis,
    as_indices,
    as_vector,
    count_from,
    integer_slice,
    one_of,
    sliced,
)
from cudaep._jit.library.registry import NUMERIC, implements, method
from cudaep._jit.objects.arrays import Array, Buffer
from cudaep._jit.objects.containers import Column, Columns, List, Vector, of_vector
from cudaep._jit.objects.conversion import as_constant, as_dtype, as_index, as_lengths, as_operand, as_tensor, joined
from cudaep._jit.objects.dtypes import alternatives_of
from cudaep._jit.tensors import indexing, shapes
from cudaep._jit.tensors.checks import require_all
from cudaep._jit.tensors.indexing import at, take
from cudaep._jit.tensors.shapes import Length, known
from cudaep._jit.tensors.tensor import (
    INT64_RANGE,
    Operand,
    Tensor,
    by_parts,
    cast,
    clamp,
    equal,
    minimum,
    op,
    python_number,
    require,
    result_type,
    tensor,
    where,
)
from cudaep._jit.tensors.variants import Variant, dispatch
from cudaep._jit.trace import Raised, Refusal

_NOTHING = "ValueError: need at least one array to join"


def _column(arrays: Any) -> Column | None:
    """The one column of a list of arrays, or of lists that have grown, whose length shows at run time."""
    if not (isinstance(arrays, List) and isinstance(items := arrays.contents(), Columns)):
        return None
    tree = items.tree[0] if isinstance(items.tree, Vector) else items.tree
    return tree if isinstance(tree, Column) and tree.type.shape else None


def _is_grown(arrays: Any) -> bool:
    """Whether it is a list whose length shows at run time, checked not to be empty."""
    if is_grown := isinstance(arrays, List) and isinstance(items := arrays.contents(), Columns):
        require(tensor(items.length) > 0, _NOTHING)
    return is_grown


def _tensors(arrays: Any) -> list[Tensor]:
    if not (tensors := [as_tensor(x) for x in unpacked(arrays)]):
        raise Raised(_NOTHING)
    return tensors


def _typed(x: Tensor, dtype: Any) -> Tensor:
    if (wanted := as_dtype(dtype)) is not None and not np.can_cast(x.dtype, wanted, "same_kind"):
        raise Raised(f"TypeError: cannot cast {x.dtype} to {wanted} while joining")
    return as_tensor(x, wanted)


@implements(np.stack)
def stack(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Tensor:
    axis = as_constant(as_index(axis), "the axis")
    if isinstance(arrays, Array):
        require(tensor(items_of(arrays).length) > 0, _NOTHING)
    if _is_grown(arrays) or isinstance(arrays, Array):
        column = _column(arrays)
        return _typed(joined(column, axis, True) if column else shapes.move_axis(as_tensor(arrays), 0, axis), dtype)
    return _typed(shapes.stack(_tensors(arrays), axis), dtype)


def _end_to_end(rows: Tensor, axis: int) -> Tensor:
    """The items of a first axis, joined along one of their own."""
    count, *sizes = shapes.lengths(rows)
    sizes[axis] = shapes.product([count, sizes[axis]])
    return shapes.reshape(shapes.move_axis(rows, 0, axis), sizes)


@implements(np.concatenate)
def concatenate(arrays: Any, /, axis: Any = 0, *, dtype: Any = None) -> Tensor:
    axis = as_constant(axis, "the axis")
    if (is_grown := _is_grown(arrays)) and (column := _column(arrays)):
        if axis is None and len(column.type.shape) > 1 and None in column.type.shape[1:]:
            raise Refusal("jit cannot flatten the arrays of a list that grows; append them with .ravel()")
        whole = joined(column, axis or 0, is_new_axis=False)
        return _typed(shapes.flatten(whole) if axis is None else whole, dtype)
    if is_grown or isinstance(arrays, Array):
        rows = stack(arrays, dtype=dtype)
        return shapes.flatten(rows) if axis is None else _end_to_end(rows, as_axis(axis, rows.ndim - 1))
    if not (operands := [as_operand(x) for x in unpacked(arrays)]):
        raise Raised(_NOTHING)
    # Python's numbers can be joined only without an axis, and then take the arrays' type.
    tensors = [cast(x, result_type(*operands)) if dtype is None else _typed(as_tensor(x), dtype) for x in operands]
    return shapes.concatenate(tensors if axis is not None else list(map(shapes.flatten, tensors)), axis or 0)


def _stacked(rank: int, axis: int, is_by_columns: bool, tup: Any, *, dtype: Any = None) -> Tensor:
    """Arrays that are given at least a `rank`, joined on an `axis`, or on their one axis."""

    def raised(x: Tensor) -> Tensor:
        if is_by_columns and x.ndim == 1:
            return shapes.unsqueeze(x, [1])
        return at_least(rank, x).read()

    if _is_grown(tup):
        column = _column(tup)
        if column and (own := len(column.type.shape)) >= rank:
            return concatenate(tup, min(axis, own - 1), dtype=dtype)
        rows = stack(tup, dtype=dtype)
        sizes = shapes.lengths(raised(take(rows, 0, 0)))
        return _end_to_end(shapes.reshape(rows, [shapes.length(rows, 0), *sizes]), min(axis, len(sizes) - 1))
    tensors = list(map(raised, _tensors(tup)))
    return _typed(shapes.concatenate(tensors, min(axis, tensors[0].ndim - 1)), dtype)


hstack = implements(np.hstack)(functools.partial(_stacked, 1, 1, False))
implements(np.vstack)(functools.partial(_stacked, 2, 0, False))
implements(np.dstack)(functools.partial(_stacked, 3, 2, False))
column_stack = implements(np.column_stack)(functools.partial(_stacked, 2, 1, True))
implements(np.append)(lambda arr, values, axis=None: concatenate((as_tensor(arr), as_tensor(values)), axis))


def _positions_in(index: Tensor, count: Length, last: Length) -> Tensor:
    """Indices that count from the front, checked to be at most `last`."""
    require_all((index >= -tensor(count)) & (index <= last), "IndexError: an index is out of bounds")
    return where(index < 0, index + count, index)


def _picked(obj: Any, count: Length) -> Tensor:
    """The indices that `insert` and `delete` are given."""
    if isinstance(obj, slice):
        return at(shapes.arange(0, count), integer_slice(obj))
    if (x := as_tensor(obj)).dtype != BOOL:
        return as_indices(x)
    shapes.require_equal(shapes.length(as_vector(x), 0), count, "ValueError: the mask must have the axis's length")
    return indexing.nonzero(x)[0]


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Buffer:
    x, k = along(arr, axis)
    index = _positions_in(_picked(obj, count := shapes.length(x, k)), count, count - 1)
    if index.ndim:
        kept = indexing.nonzero(indexing.assigned(shapes.full([count], True, BOOL), [index], cast(False, BOOL)))[0]
    else:
        kept = shapes.arange(0, count_from(count - 1))
        kept += kept >= index
    return Buffer(take(x, kept, k), is_c_ordered=False)


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Tensor:
    x, k = along(arr, axis)
    index = _positions_in(_picked(obj, count := shapes.length(x, k)), count, count)
    new, sizes = as_tensor(values, x.dtype), list(shapes.lengths(x))
    if index.ndim > 1:
        raise Raised("ValueError: the indices to insert at must have one axis at most")
    if index.shape == (None,) and new.ndim:
        # One index takes any number of values.
        index = replace(
            index, shape=(as_constant(shapes.length(index, 0), "the number of places to insert arrays at"),)
        )
    if index.shape in ((), (1,)):
        new = shapes.unsqueeze(new, range(x.ndim - new.ndim))
        new = new if index.ndim else shapes.move_axis(new, 0, k)
        index = shapes.broadcast_to(index, [shapes.length(new, k)])
    sizes[k] = shapes.length(index, 0)
    # The new elements come first, so a stable sort leaves each before the old one at its index.
    order = argsort(shapes.concatenate([index, shapes.arange(0, count)], 0))
    return take(shapes.concatenate([indexing.fit(new, sizes), x], k), order, k)


@implements(np.tile)
def tile(A: Any, reps: Any) -> Tensor:
    x, counts = as_tensor(A), as_lengths(reps)
    x, counts = shapes.unsqueeze(x, range(len(counts) - x.ndim)), [1] * (x.ndim - len(counts)) + counts
    pairs = list(zip(counts, shapes.lengths(x), strict=True))
    copies = shapes.full([n for pair in pairs for n in pair], shapes.unsqueeze(x, range(0, 2 * x.ndim, 2)), x.dtype)
    return shapes.reshape(copies, [shapes.product(pair) for pair in pairs])


@implements(np.repeat, method="repeat")
def repeat_(a: Any, repeats: Any, axis: Any = None) -> Tensor:
    (x, k), counts = along(a, axis), as_indices(repeats)
    require_all(counts >= 0, "ValueError: the repeats must not be negative")
    sizes = shapes.lengths(x)
    if counts.ndim:
        counts = shapes.broadcast_to(counts, [sizes[k]])
        return take(x, searchsorted(cumsum(counts), shapes.arange(0, sum_(counts)), "right"), k)
    count = shapes.as_length(counts)
    copies = shapes.broadcast_to(shapes.unsqueeze(x, [k + 1]), [*sizes[: k + 1], count, *sizes[k + 1 :]])
    return shapes.reshape(copies, [*sizes[:k], shapes.product([sizes[k], count]), *sizes[k + 1 :]])


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Tensor:
    x = as_tensor(a)
    if axis is None:
        return (
            roll(x, shift, 0) if x.ndim == 1 else shapes.reshape(roll(shapes.flatten(x), shift, 0), shapes.lengths(x))
        )
    axes = [as_axis(k, x.ndim) for k in np.ravel(as_constant(axis, "the axis")).tolist()]
    amounts = [as_index(n) for n in (unpacked(shift) if as_tensor(shift).ndim else [shift])]
    axes, amounts = axes * (len(amounts) if len(axes) == 1 else 1), amounts * (len(axes) if len(amounts) == 1 else 1)
    if len(axes) != len(amounts):
        raise Raised("ValueError: expected one shift, or one for each axis")
    for k, amount in zip(axes, amounts, strict=True):
        x = replace(_rolled(x, k, amount), shape=x.shape)
    return x


def _rolled(x: Tensor, axis: int, amount: Length) -> Tensor:
    count = shapes.length(x, axis)
    # Slices are right for a shift of up to the length, and for one of 1 even if that is 0.
    if isinstance(amount, int) and (isinstance(count, int) or abs(amount) <= 1):
        cut = -amount % max(count, 1) if isinstance(count, int) else -amount
        return shapes.concatenate([sliced(x, axis, cut, None), sliced(x, axis, cut)], axis) if cut else x
    index = shapes.arange(0, count) - tensor(amount) % count
    return take(x, where(index < 0, index + count, index), axis)


def padded(x: Tensor, axis: int, before: Length, after: Length, mode: str = "constant", fill: Operand = 0) -> Tensor:
    """With more elements at the ends of one axis, as ONNX's Pad makes them."""
    if before == after == 0:
        return x
    sizes = shapes.all_known([x.shape[axis], before, after])
    shape = (*x.shape[:axis], None if sizes is None else sum(sizes), *x.shape[axis + 1 :])
    widths = shapes.vector([n if k == axis else 0 for n in (before, after) for k in range(x.ndim)])
    return by_parts(lambda part, value: op("Pad", part, widths, value, shape=shape, mode=mode), x, cast(fill, x.dtype))


def _pairs(given: Any, rank: int) -> list[tuple[Tensor, Tensor]]:
    """What `pad` takes for the two ends of each axis."""

    def items(value: Any, count: int) -> list[Any]:
        found = list(unpacked(value)) if as_tensor(value).ndim else [value]
        if len(found) not in (1, count):
            raise Raised(f"ValueError: expected one number, a pair, or a pair for each of {rank} axes")
        return found * (count // len(found))

    rows = items(given, rank) if as_tensor(given).ndim > 1 else [given] * rank
    return [(as_tensor(before), as_tensor(after)) for before, after in (items(row, 2) for row in rows)]


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = None) -> Tensor:
    x, mode = as_tensor(array), one_of(mode, "the mode", "constant", "edge", "wrap", "reflect", "symmetric")
    require(mode == "constant" or constant_values is None, f"ValueError: the mode {mode!r} takes no constant_values")
    ends = _pairs(0 if constant_values is None else constant_values, x.ndim)
    for k, (widths, fills) in enumerate(zip(_pairs(pad_width, x.ndim), ends, strict=True)):
        before, after = map(as_index, widths)
        require((tensor(before) >= 0) & (after >= 0), "ValueError: the widths must not be negative")
        if mode != "constant":
            x = _extended(x, k, before, after, mode)
        elif fills[0].parts == fills[1].parts:
            x = padded(x, k, before, after, fill=fills[0])
        else:
            x = padded(padded(x, k, before, 0, fill=fills[0]), k, 0, after, fill=fills[1])
    return x


def _extended(x: Tensor, axis: int, before: Length, after: Length, mode: str) -> Tensor:
    """Padded with its own elements."""
    count = shapes.length(x, axis)
    require((tensor(count) > 0) | equal(before + after, 0), "ValueError: only a constant can pad an empty axis")
    widths = shapes.all_known([before, after])
    mode = "edge" if mode == "symmetric" and widths and max(widths) <= 1 else mode
    # ONNX does not say what lies beyond one copy or one reflection.
    if mode == "edge" or (mode != "symmetric" and widths and max(widths) <= (known(count) or 1) - (mode == "reflect")):
        return padded(x, axis, before, after, mode)
    index = shapes.arange(-before, count + after)
    if mode == "wrap":
        return take(x, index % count, axis)
    period = 2 * count - 2 * (mode == "reflect")
    return take(x, minimum(index % period, (-index - (mode == "symmetric")) % period), axis)


@implements(np.take, method="take")
def take_(a: Any, indices: Any, axis: Any = None, *, mode: Any = "raise") -> Tensor:
    (x, k), index, mode = along(a, axis), as_indices(indices), one_of(mode, "the mode", "raise", "wrap", "clip")
    count = shapes.length(x, k)
    return take(x, index if mode == "raise" else index % count if mode == "wrap" else clamp(index, 0, count - 1), k)


@method(NUMERIC, "tolist")
def tolist(a: Any) -> Any:
    if isinstance(a, Array) and alternatives_of(a) and a.read().ndim:
        items = List(())
        for_all(items_of(a), lambda x: append(items, tolist(x)), "tolist", MOST_LISTED)
        return items
    if isinstance(a, Variant):
        return dispatch(tolist, a)
    if not (x := as_tensor(a)).ndim:
        return python_number(x)
    if x.ndim > 1 or (x.shape[0] is not None and x.shape[0] <= MOST_LISTED):
        return [tolist(take(x, k, 0)) for k in range(as_constant(shapes.length(x, 0), "the length of a list of lists"))]
    if x.dtype == UINT64:
        require_all(x <= INT64_RANGE[1], "an integer does not fit 64 bits with a sign; keep the array")
    return List(Columns(of_vector(cast(x, np.dtype(type(x.dtype.type().item()))), is_python=True)))
