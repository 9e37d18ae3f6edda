"""NumPy's indexing of tensors: integers, slices, new axes, arrays of indices and masks."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cudaep._dtypes import BOOL, INT64, UINT64
from cudaep._jit.tensors import masks, shapes
from cudaep._jit.tensors.shapes import Length, known
from cudaep._jit.tensors.tensor import (
    INT64_RANGE,
    MOST_FOLDED,
    Tensor,
    by_parts,
    cast,
    constant,
    equal,
    maximum,
    minimum,
    op,
    require,
    tensor,
    where,
)
from cudaep._jit.trace import Raised, Refusal

MAY_REPEAT = "may_repeat"
"""In the `meta` of a ScatterND that may give one element different updates, the dtypes and shapes of its inputs."""

ALL = slice(None)


@dataclass(frozen=True)
class Key:
    """An index with an item for each of the tensor's axes, and a None for each new one.

    An item is an integer, a slice of integers, or an int64 tensor.
    """

    items: tuple[Any, ...]
    are_arrays_adjacent: bool = True
    """Whether nothing stood between the arrays and the integers. Otherwise the arrays' axes come first."""
    may_repeat: bool = False
    """Whether it can name an element twice."""

    @property
    def is_basic(self) -> bool:
        """Whether it selects a view."""
        return not any(map(_is_array, self.items))


def _is_array(item: Any) -> bool:
    return isinstance(item, Tensor) and item.ndim > 0


def _is_whole(item: Any) -> bool:
    return isinstance(item, slice) and item.start is None and item.stop is None and item.step is None


def parse(given: Sequence[Any], x: Tensor) -> Key:
    """The key for some integers, slices, tensors, Nones and at most one Ellipsis."""
    indexed = [item for item in given if item is not None and item is not Ellipsis]
    used = sum(item.ndim if isinstance(item, Tensor) and item.dtype == BOOL else 1 for item in indexed)
    ellipses = sum(item is Ellipsis for item in given)
    if used > x.ndim or ellipses > 1:
        raise Raised(f"IndexError: too many indices for {x}")
    items: list[Any] = []
    for item in given if ellipses else [*given, Ellipsis]:
        axis = sum(earlier is not None for earlier in items)
        items += [ALL] * (x.ndim - used) if item is Ellipsis else _items(item, x, axis)
    picks = [k for k, item in enumerate(given) if isinstance(item, int | Tensor)]
    may_repeat = any(_is_array(item) and item.dtype != BOOL for item in given)
    return Key(tuple(items), not picks or picks[-1] - picks[0] < len(picks), may_repeat)


def _items(item: Any, x: Tensor, axis: int) -> list[Any]:
    if item is None:
        return [None]
    if isinstance(item, slice):
        start, stop, step = (n if n is None else _integer(n) for n in (item.start, item.stop, item.step))
        if step is not None and tensor(step).bounds[0] <= 0:
            require(~equal(step, 0), "ValueError: slice step cannot be zero")
        return [slice(start, stop, None if step is not None and known(step) == 1 else step)]
    if isinstance(item, bool) or (isinstance(item, Tensor) and item.dtype == BOOL and not item.ndim):
        raise Refusal("jit cannot index with a single bool; use `if`, or int() for the position 0 or 1")
    if isinstance(item, Tensor) and item.dtype == BOOL:
        for k in range(item.ndim):
            problem = f"IndexError: the mask {item} does not match {x} along the axis {axis + k}"
            shapes.require_equal(shapes.length(item, k), shapes.length(x, axis + k), problem)
        return list(nonzero(item))
    index, size = _integer(item), x.shape[axis]
    if isinstance(index, int) and size is not None and not -size <= index < size:
        raise Raised(f"IndexError: index {index} is out of bounds for axis {axis} with size {size}")
    return [index]


def _integer(item: Any) -> Length:
    if isinstance(item, int):
        return max(INT64_RANGE[0], min(int(item), INT64_RANGE[1]))
    if not isinstance(item, Tensor) or item.dtype.kind not in "biu":
        raise Raised(f"IndexError: expected integers, slices, None, `...` or a mask as an index, found {item!r}")
    if item.constant is not None and not item.ndim:
        return _integer(int(item.constant))
    if item.dtype == UINT64 and not item.ndim:
        item = minimum(item, INT64_RANGE[1])  # It must not wrap around, and count from the end.
    return item if item.dtype == INT64 else cast(item, INT64)


def nonzero(x: Tensor) -> tuple[Tensor, ...]:
    mask = cast(x, BOOL)
    if mask.constant is not None:
        return tuple(map(constant, mask.constant.nonzero()))
    found = op("NonZero", mask, dtype=INT64, shape=(x.ndim, None))
    return tuple(take(found, k, 0) for k in range(x.ndim))


def take(x: Tensor, index: Length, axis: int) -> Tensor:
    """The elements at an integer, or at a tensor of them, along one axis."""
    index = cast(index, INT64)
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    if x.constant is not None and index.constant is not None:
        try:
            return constant(x.constant.take(index.constant, axis))
        except IndexError as error:
            raise Raised.like(error) from None
    return shapes.moved("Gather", x, index.value, shape=shape, axis=axis)


def at(x: Tensor, *given: Any) -> Tensor:
    """As `x[given]`."""
    return get(x, parse(given, x))


def get(x: Tensor, key: Key) -> Tensor:
    items = [item for item in key.items if item is not None]
    # Integers come first, since they leave less to slice.
    for done, (axis, item) in enumerate(
        (k, y) for k, y in enumerate(items) if not (isinstance(y, slice) or _is_array(y))
    ):
        x = take(x, item, axis - done)
    items = [item for item in items if isinstance(item, slice) or _is_array(item)]
    x = _sliced(x, {k: item for k, item in enumerate(items) if isinstance(item, slice) and not _is_whole(item)})
    arrays = {axis: item for axis, item in enumerate(items) if _is_array(item)}
    rank = max((item.ndim for item in arrays.values()), default=0)
    layout = _layout(key, rank)
    if arrays:
        first = min(arrays)
        if len(arrays) == 1:
            x = take(x, arrays[first], first)
        else:
            first, tuples = 0, shapes.stack(shapes.broadcast(*arrays.values()), -1)
            x = shapes.transpose(x, [*arrays, *(k for k in range(x.ndim) if k not in arrays)])
            x = shapes.moved("GatherND", x, tuples.value, shape=(*tuples.shape[:-1], *x.shape[len(arrays) :]))
        others = (k for k in range(x.ndim) if not first <= k < first + rank)
        own = itertools.count(first)
        x = shapes.transpose(x, [next(own if k is None else others) for k in layout if k is None or key.items[k]])
    return shapes.unsqueeze(x, [n for n, k in enumerate(layout) if k is not None and key.items[k] is None])


def _layout(key: Key, rank: int) -> list[int | None]:
    """For each axis of a key's result, the position of the item that makes it. None stands for the arrays' axes."""
    own = [k for k, item in enumerate(key.items) if item is None or isinstance(item, slice)]
    first = next((k for k in range(len(key.items)) if k not in own), 0) if key.are_arrays_adjacent else 0
    return [*own[:first], *[None] * rank, *own[first:]]


def _sliced(x: Tensor, slices: dict[int, slice]) -> Tensor:
    if not slices:
        return x
    if x.constant is not None and all(map(_is_known, slices.values())):
        return constant(x.constant[tuple(slices.get(axis, ALL) for axis in range(x.ndim))])
    shape, starts, stops, steps = list(x.shape), [], [], []
    for axis, item in slices.items():
        size = x.shape[axis]
        shape[axis] = len(range(size)[item]) if size is not None and _is_known(item) else None
        start, stop, step = item.start, item.stop, 1 if item.step is None else item.step
        if tensor(step).bounds[0] > 0:
            start, stop = 0 if start is None else start, INT64_RANGE[1] if stop is None else stop
        else:
            # Going backwards, Slice clamps a start before the front to 0, where Python takes nothing.
            start, stop, step = _indices(item, shapes.length(x, axis))
            is_empty = tensor(start) < 0
            start, stop = where(is_empty, 0, start), where(is_empty, 0, where(tensor(stop) < 0, INT64_RANGE[0], stop))
        starts.append(start), stops.append(stop), steps.append(step)  # type: ignore[func-returns-value]
    operands = shapes.vector(starts), shapes.vector(stops), shapes.integers(list(slices)), shapes.vector(steps)
    return shapes.moved("Slice", x, *operands, shape=tuple(shape))


def _is_known(item: slice) -> bool:
    return not any(isinstance(n, Tensor) for n in (item.start, item.stop, item.step))


def _indices(item: slice, size: Length) -> tuple[Length, Length, Length]:
    """As `slice.indices`."""
    if isinstance(size, int) and _is_known(item):
        return item.indices(size)
    step = 1 if item.step is None else item.step
    is_backward = tensor(step) < 0
    low, high = where(is_backward, -1, 0), where(is_backward, tensor(size) - 1, size)

    def bound(given: Length | None, default: Tensor) -> Tensor:
        if given is None:
            return default
        given = tensor(given)
        return (
            minimum(given, high)
            if given.bounds[0] >= 0
            else where(given < 0, maximum(given + size, low), minimum(given, high))
        )

    return bound(item.start, where(is_backward, high, low)), bound(item.stop, where(is_backward, low, high)), step


def _positions(item: slice, size: Length) -> Tensor:
    """The positions that a slice names. As a slice themselves, they have the very length of what `get` reads there."""
    if isinstance(size, int) and _is_known(item) and len(range(size)[item]) <= MOST_FOLDED:
        return shapes.arange(*item.indices(size))
    return _sliced(shapes.arange(0, size), {} if _is_whole(item) else {0: item})


def fit(update: Tensor, sizes: Sequence[Length]) -> Tensor:
    """An assignment's right side in the target's shape. It may have more axes, of length 1."""
    return shapes.broadcast_to(shapes.squeeze(update, range(update.ndim - len(sizes))), sizes)


def put(x: Tensor, key: Key, update: Tensor, reduction: str = "none") -> Tensor:
    """`x` after `x[key] = update`, which has its type. With one of ScatterND's `reduction`s, as after `ufunc.at`."""
    items = list(key.items)
    arrays = [k for k, item in enumerate(items) if _is_array(item)]
    for k, array in zip(arrays, shapes.broadcast(*(items[k] for k in arrays)) if arrays else (), strict=True):
        items[k] = array
    indexed = [k for k, item in enumerate(items) if item is not None]
    # The axes at the end that are taken whole need no indices.
    last = max((k for k in indexed if not _is_whole(items[k])), default=-1)
    layout = _layout(key, items[arrays[0]].ndim if arrays else 0)
    array_sizes, sizes = iter(shapes.lengths(items[arrays[0]]) if arrays else ()), list[Length]()
    for place in layout:
        if place is None or items[place] is None:
            sizes.append(next(array_sizes) if place is None else 1)
        elif place > last:
            sizes.append(shapes.length(x, indexed.index(place)))
        else:
            items[place] = _positions(items[place], shapes.length(x, indexed.index(place)))
            sizes.append(shapes.length(items[place], 0))
    may_differ = key.may_repeat and reduction == "none" and any(n != 1 for n in update.shape)
    update = shapes.squeeze(fit(update, sizes), [n for n, k in enumerate(layout) if k is not None and items[k] is None])
    if last < 0:
        return update if reduction == "none" else at(put(at(x, None), parse([0], at(x, None)), update, reduction), 0)
    outer = [(k, size) for k, size in zip(layout, sizes, strict=True) if k is None or (k <= last and k in indexed)]
    columns = []
    if not all(known(size) for _, size in outer):
        # With nothing to store, ScatterND would not see an integer that is out of range.
        for k in (k for k in indexed if not isinstance(key.items[k], slice) and k not in arrays):
            index, size = tensor(items[k]), tensor(shapes.length(x, indexed.index(k)))
            require(
                (index < size) & (index >= -size), f"IndexError: the index is out of bounds for axis {indexed.index(k)}"
            )
    for k in (k for k in indexed if k <= last):
        column, own = cast(items[k], INT64), None if k in arrays else k
        column = shapes.unsqueeze(column, [n for n, (other, _) in enumerate(outer) if other != own] * bool(column.ndim))
        columns.append(shapes.broadcast_to(column, [size for _, size in outer]))
    tuples = shapes.stack(columns, -1)

    def scattered(old: Tensor, new: Tensor) -> Tensor:
        result = op("ScatterND", old, tuples, new, shape=x.shape, reduction=reduction)
        if may_differ and (node := result.value.producer()) is not None:
            node.meta[MAY_REPEAT] = [(y.dtype, y.shape) for y in (old, tuples, new)]
        return result

    return by_parts(scattered, x, update)


def whole_mask(given: Sequence[Any], x: Tensor) -> Tensor | None:
    """The subscript, if it is one mask for all the axes of `x`."""
    mask = given[0] if len(given) == 1 else None
    return mask if isinstance(mask, Tensor) and mask.dtype == BOOL and 0 < mask.ndim == x.ndim else None


def assigned(x: Tensor, given: Sequence[Any], update: Tensor) -> Tensor:
    """`x` after `x[given] = update`, which has its type."""
    if (mask := whole_mask(given, x)) is not None and (whole := masks.unmasked(update, mask)) is not None:
        parse(given, x)
        return replace(where(mask, whole, x), shape=x.shape)
    mask = given[0] if len(given) == 1 else None
    if isinstance(mask, Tensor) and mask.dtype == BOOL and 0 < mask.ndim <= x.ndim - update.ndim:
        # All the chosen get the same, so there is no need to find them.
        parse(given, x)
        mask = shapes.unsqueeze(mask, range(mask.ndim, x.ndim))
        return replace(where(mask, fit(update, shapes.lengths(x)[x.ndim - update.ndim :]), x), shape=x.shape)
    return put(x, parse(given, x), update)
