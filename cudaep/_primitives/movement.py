"""Primitives that rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence

from cudaep._dtypes import DType
from cudaep._errors import OperandError
from cudaep._primitives import dims
from cudaep._primitives.backend import Tensor, current
from cudaep._primitives.creation import iota, scalar
from cudaep._primitives.dims import Dim, Shape, Sym
from cudaep._primitives.guards import (
    assume,
    conform,
    normalize_axes,
    normalize_axis,
    refine,
    require,
    require_rank,
    same_dim,
    simpler,
)


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """The same elements in row-major order. One dimension may be the constant -1."""
    wanted = list(shape)
    if tuple(wanted) == x.shape:
        return x
    require_rank(len(wanted))
    message, size = "cannot reshape {} to {}", x.size
    if -1 in wanted:
        hole = wanted.index(-1)
        rest = dims.product(wanted[:hole] + wanted[hole + 1 :])
        require(rest > 0, message, x.shape, tuple(shape))
        quotient = dims.exact_quotient(size, rest)
        wanted[hole] = size // rest if quotient is None else quotient
    valid = dims.all_of(*(dim >= 0 for dim in wanted), dims.equal(dims.product(wanted), size))
    require(valid, message, x.shape, tuple(shape))
    return current().reshape(x, tuple(wanted))


def squeeze(x: Tensor, axes: Sequence[Dim]) -> Tensor:
    gone = normalize_axes(axes, x.rank)
    for axis in gone:
        require(dims.equal(x.shape[axis], 1), "cannot squeeze axis {} of shape {}", axis, x.shape)
    x = refine(x, [1 if axis in gone else dim for axis, dim in enumerate(x.shape)])
    return current().reshape(x, tuple(dim for axis, dim in enumerate(x.shape) if axis not in gone))


def unsqueeze(x: Tensor, axes: Sequence[Dim]) -> Tensor:
    require_rank(rank := x.rank + len(axes))
    new, old = normalize_axes(axes, rank), iter(x.shape)
    return current().reshape(x, tuple(1 if axis in new else next(old) for axis in range(rank)))


def transpose(x: Tensor, permutation: Sequence[int]) -> Tensor:
    order = tuple(permutation)
    if sorted(order) != list(range(x.rank)):
        raise OperandError(f"{list(order)} is no permutation of the axes of {x}")
    return x if order == tuple(range(x.rank)) else current().transpose(x, order)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.rank))
    order.insert(normalize_axis(destination, x.rank), order.pop(normalize_axis(source, x.rank)))
    return transpose(x, order)


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    """The common shape, by NumPy's rule. A run-time dimension is assumed not to be a 1 that stretches."""
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, b in enumerate(shape, len(result) - len(shape)):
            a = result[axis]
            if a == 1:
                result[axis] = b
            elif b not in (a, 1):
                result[axis] = _broadcast_dims(a, b, shapes)
    return tuple(result)


def _broadcast_dims(a: Dim, b: Dim, shapes: Sequence[Sequence[Dim]]) -> Dim:
    if assume(dims.equal(a, b)):
        return simpler(a, b)
    fits = dims.any_of(dims.equal(a, b), dims.equal(a, 1), dims.equal(b, 1))
    require(fits, "cannot broadcast the shapes " + " and ".join(["{}"] * len(shapes)), *map(tuple, shapes))
    return a if isinstance(a, int) else b if isinstance(b, int) else dims.select(dims.equal(a, 1), b, a)


def broadcast_to(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """The tensor stretched to exactly `shape`."""
    wanted = tuple(shape)
    if x.shape == wanted:
        return x
    require_rank(len(wanted))
    message = "cannot broadcast the shape {} to {}"
    require(x.rank <= len(wanted) and dims.all_of(*(dim >= 0 for dim in wanted)), message, x.shape, wanted)
    for axis, (old, new) in enumerate(zip(x.shape, wanted[len(wanted) - x.rank :], strict=True)):
        if old in (new, 1):
            continue
        step: Dim = 1
        if not assume(dims.equal(old, new)):
            require(dims.any_of(dims.equal(old, new), dims.equal(old, 1)), message, x.shape, wanted)
            step = dims.equal(old, new)
        x = current().narrow(x, axis, 0, new, step)
    return x if x.shape == wanted else current().broadcast_to(x, wanted)


def full(shape: Sequence[Dim], value: Dim | float, dtype: DType) -> Tensor:
    return broadcast_to(scalar(value, dtype), shape)


def positions(shape: Sequence[Dim], axis: int) -> Tensor:
    """Each element's index along `axis`, as int64, with 1 for every other dimension of `shape`."""
    return current().reshape(iota(shape[axis]), tuple(d if k == axis % len(shape) else 1 for k, d in enumerate(shape)))


def narrow(x: Tensor, axis: int, start: Dim, count: Dim, step: Dim = 1) -> Tensor:
    """A view of `count` elements along `axis`. Nothing is checked: the caller has made sure that they exist."""
    axis = normalize_axis(axis, x.rank)
    if count == 1:
        step = 1
    return x if (start, count, step) == (0, x.shape[axis], 1) else current().narrow(x, axis, start, count, step)


def pick(x: Tensor, axis: int, index: Dim) -> Tensor:
    """The slice at position `index` of `axis`, without that axis. Unchecked, as `narrow` is."""
    return squeeze(narrow(x, axis, index, 1), [axis])


def flip(x: Tensor, axis: int) -> Tensor:
    length = x.shape[normalize_axis(axis, x.rank)]
    return narrow(x, axis, length - 1, length, -1)


def slice_axis(x: Tensor, axis: int, start: Dim, end: Dim, step: Dim) -> Tensor:
    """ONNX's Slice on one axis: negative bounds count from the end, and bounds are clamped."""
    length = x.shape[normalize_axis(axis, x.rank)]
    require(dims.negate(dims.equal(step, 0)), "a slice's step cannot be 0")
    if dims.is_static([start, end, step, length]) and step > 0:
        span = range(length)[start:end:step]
        return narrow(x, axis, span.start, len(span), step)
    start, end = (_from_front(bound, length) for bound in (start, end))
    if isinstance(step, int) and step > 0:
        is_endless = isinstance(end, int) and end >= _MEANT_AS_ENDLESS
        end = length if is_endless and assume(length <= end) else end
        # Without the clamps, x[i:i+1] keeps a constant length, and x[1:] has the very length of x[:-1].
        is_window = not is_endless and isinstance(end - start, int)
        is_border = current().is_fixed_in_loop(length) and all(_is_near_an_end(n, length) for n in (start, end))
        # Blocks of a computed size, as in x[k * size : (k + 1) * size], tend to end with a short one.
        is_block = all(any(len(monomial) > 1 for monomial in dims.terms(n)) for n in (start, end))
        if (is_window or (is_border and not is_block)) and assume(dims.all_of(start >= 0, start <= end, end <= length)):
            return narrow(x, axis, start, dims.ceil_divide(end - start, step), step)
    back = step < 0
    start = dims.minimum(dims.maximum(start, 0), length - back)
    end = dims.minimum(dims.maximum(end, 0 - back), length - back)
    count = dims.minimum(dims.maximum(dims.ceil_divide(end - start, step), 0), length)
    return narrow(x, axis, start, count, step)


_MEANT_AS_ENDLESS = 10**6
_WIDEST_BORDER = 8


def _is_near_an_end(bound: Dim, length: Dim) -> bool:
    """Whether a bound is computed, or leaves out only a border. Any other constant may be meant to be clamped."""
    distances = [abs(n) for n in (bound, length - bound) if isinstance(n, int)]
    return len(distances) != 1 or distances[0] <= _WIDEST_BORDER


def _from_front(bound: Dim, length: Dim) -> Dim:
    if isinstance(bound, Sym) and bound.low < 0 < bound.high and assume(bound >= 0):
        return bound
    if isinstance(bound, int) and isinstance(length, Sym) and bound <= -(2**60):
        return -1  # It is before the start of anything, and the sum could not be shown not to wrap.
    return dims.select(bound < 0, bound + length, bound)


def windows(x: Tensor, sizes: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int]) -> Tensor:
    """Sliding windows over the last `len(sizes)` axes, as a view of shape [leading..., positions..., sizes...]."""
    if not len(sizes) == len(strides) == len(dilations) <= x.rank or min(*strides, *dilations, 1) < 1:
        raise OperandError(f"windows {list(sizes)} with strides {strides} and dilations {dilations} do not fit {x}")
    require_rank(x.rank + len(sizes))
    leading = x.rank - len(sizes)
    counts = []
    for length, size, stride, dilation in zip(x.shape[leading:], sizes, strides, dilations, strict=True):
        reach = (size - 1) * dilation + 1
        require(dims.all_of(size > 0, reach <= length), "a window of {} does not fit a length of {}", reach, length)
        counts.append((length - reach) // stride + 1)
    return current().windows(x, (*x.shape[:leading], *counts, *sizes), strides, dilations)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    axis = normalize_axis(axis, first.rank)
    shape = list(first.shape)
    message = "cannot concatenate {} and {} on axis {}"
    for part in parts[1:]:
        require(part.rank == first.rank and part.dtype == first.dtype, message, first, part, axis)
        shape = [
            a if k == axis else same_dim(a, b, message, first, part, axis)
            for k, (a, b) in enumerate(zip(shape, part.shape, strict=True))
        ]
    lengths = [part.shape[axis] for part in parts]
    shape[axis] = sum(lengths) if dims.is_static(lengths) else dims.total(lengths)
    kept = [part for part in parts if part.shape[axis] != 0] or [first]
    kept = [refine(part, [*shape[:axis], part.shape[axis], *shape[axis + 1 :]]) for part in kept]
    return kept[0] if len(kept) == 1 else current().concat(kept, axis, tuple(shape))


def concat_skipping_empty(parts: Sequence[Tensor], axis: int) -> Tensor:
    """A concatenation in which a part with no elements may have another shape, and more axes, if that leaves no gap.

    The first part that has elements, or else the first of all, gives the other dimensions.
    """
    message = "cannot concatenate {} and {} on axis {}"
    lowest = min(parts, key=lambda part: part.rank)
    k = normalize_axis(axis, max(part.rank for part in parts))
    if len({(part.rank, part.shape[:k], part.shape[k + 1 :]) for part in parts}) == 1:
        return concat(parts, axis)
    for part in parts:
        may_fit = part.dtype == lowest.dtype and (part.rank == lowest.rank or dims.is_empty(part.shape))
        require(may_fit, message, lowest, part, axis)
    axis = normalize_axis(axis, lowest.rank)
    peers = [part for part in parts if part.rank == lowest.rank]
    if (leader := next((part for part in peers if dims.is_empty(part.shape) is False), None)) is not None:
        shape = leader.shape
    elif len(peers) == len(parts) and assume(dims.all_of(*(_agrees(part, lowest.shape, axis) for part in peers))):
        return concat(parts, axis)
    else:
        shape = lowest.shape
        for part in reversed(peers):
            is_empty = dims.is_empty(part.shape)
            shape = tuple(dims.select(is_empty, old, new) for old, new in zip(shape, part.shape, strict=True))
    fitted = []
    for part in parts:
        place, agrees = (*shape[:axis], part.shape[axis], *shape[axis + 1 :]), _agrees(part, shape, axis)
        fits = dims.any_of(agrees, dims.is_empty(place))
        require(fits, "cannot concatenate {}{} and {} on axis {}", part.dtype.name, shape, part, axis)
        fitted.append(_laid_out(part, place, axis) if isinstance(agrees, Sym) or agrees else full(place, 0, part.dtype))
    return concat(fitted, axis)


def _laid_out(part: Tensor, shape: Shape, axis: int) -> Tensor:
    """The part under a shape that is its own unless both are empty.

    A view would keep the strides of the old shape. A reshape has dense ones, so a loop can still append in place.
    """
    if part.shape == shape:
        return part
    rows = current().reshape(move_axis(part, axis, 0), (shape[axis], *shape[:axis], *shape[axis + 1 :]))
    return move_axis(rows, 0, axis)


def _agrees(part: Tensor, shape: Shape, axis: int) -> Dim:
    """Whether `part` has `shape` on every axis but one."""
    others = (k for k in range(len(shape)) if k != axis)
    return part.rank == len(shape) and dims.all_of(*(dims.equal(part.shape[k], shape[k]) for k in others))


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concat([unsqueeze(part, [axis]) for part in parts], axis)


def pad(x: Tensor, widths: Sequence[tuple[Dim, Dim]], value: Tensor | float = 0) -> Tensor:
    """Surround `x` with a scalar: for each axis, so many before and after. No width is negative."""
    fill = conform(value, (), "the padding value") if isinstance(value, Tensor) else scalar(value, x.dtype)
    for axis, pair in reversed(list(enumerate(widths))):
        if pair != (0, 0):
            before, after = (broadcast_to(fill, (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in pair)
            x = concat([before, x, after], axis)
    return x
