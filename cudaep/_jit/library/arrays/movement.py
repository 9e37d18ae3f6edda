"""NumPy's functions that give views of an array."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cudaep._jit.control.iteration import unpacked
from cudaep._jit.library.operands import as_axes, as_axis, count_from, one_of
from cudaep._jit.library.registry import NUMERIC, attribute, implements, method
from cudaep._jit.objects.arrays import Array, Buffer, Indexed, Transposed, View, reshaped
from cudaep._jit.objects.conversion import as_array, as_constant, as_index, as_lengths, as_tensor
from cudaep._jit.tensors import indexing, shapes
from cudaep._jit.tensors.indexing import ALL, at, take
from cudaep._jit.tensors.tensor import Tensor, equal, maximum, minimum, require, tensor
from cudaep._jit.trace import Raised


class Derived(View):
    """The view that `rule` makes of an array's contents. It is read-only unless it has an `inverse`."""

    def __init__(
        self, base: Array, rule: Callable[[Tensor], Tensor], inverse: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        super().__init__(base, inverse is not None, inverse is not None)
        self._rule, self._inverse = rule, inverse
        self.read()  # Its errors belong to this line.

    def read(self) -> Tensor:
        return self._rule(self.base.read())

    def buffer_with(self, contents: Tensor) -> Tensor:
        if self._inverse is None:
            raise Raised("ValueError: the view is read-only; change a .copy(), or the array itself")
        return self.base.buffer_with(self._inverse(contents))


@implements(np.transpose, np.permute_dims, folds=False)
def transpose(a: Any, axes: Any = None) -> Array:
    rank = (array := as_array(a)).read().ndim
    if len(order := list(range(rank))[::-1] if axes is None else as_axes(axes, rank)) != rank:
        raise Raised("ValueError: the axes do not match the array")
    return Transposed(array, order)


attribute(NUMERIC, "T")(lambda a: transpose(a) if isinstance(a, Array) else a)
method(NUMERIC, "transpose")(lambda a, *axes: transpose(a, axes[0] if len(axes) == 1 else axes or None))


@implements(np.swapaxes, method="swapaxes", folds=False)
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Array:
    order = list(range(as_tensor(a).ndim))
    first, second = as_axis(axis1, len(order)), as_axis(axis2, len(order))
    order[first], order[second] = second, first
    return Transposed(as_array(a), order)


attribute(NUMERIC, "mT")(lambda a: swapaxes(a, -1, -2))


@implements(np.moveaxis, folds=False)
def moveaxis(a: Any, source: Any, destination: Any) -> Array:
    rank = as_tensor(a).ndim
    sources, places = as_axes(source, rank), as_axes(destination, rank)
    require(len(sources) == len(places), "ValueError: expected as many sources as destinations")
    others = (k for k in range(rank) if k not in sources)
    return Transposed(as_array(a), [sources[places.index(k)] if k in places else next(others) for k in range(rank)])


@implements(np.reshape, folds=False)
def reshape(a: Any, /, shape: Any, order: Any = "C") -> Array:
    if one_of(order, "the order", "C", "F") == "F":
        return transpose(reshaped(transpose(a), as_lengths(shape)[::-1]))
    return reshaped(as_array(a), as_lengths(shape))


method(NUMERIC, "reshape")(lambda a, *shape, order="C": reshape(a, shape[0] if len(shape) == 1 else shape, order))


@implements(np.ravel, method="ravel", folds=False)
def ravel(a: Any, order: Any = "C") -> Array:
    return reshape(a, shapes.size(as_tensor(a)), order)


@method(NUMERIC, "flatten")
def flatten(a: Any, order: Any = "C") -> Array:
    return Buffer(shapes.flatten(as_tensor(transpose(a) if one_of(order, "the order", "C", "F") == "F" else a)))


def _with_axes(array: Array, axes: Sequence[int]) -> Array:
    return Derived(array, lambda x: shapes.unsqueeze(x, axes), lambda x: shapes.squeeze(x, axes)) if axes else array


@implements(np.expand_dims, folds=False)
def expand_dims(a: Any, axis: Any) -> Array:
    return _with_axes(as_array(a), as_axes(axis, as_tensor(a).ndim + np.size(as_constant(axis, "the axis"))))


@implements(np.squeeze, method="squeeze", folds=False)
def squeeze(a: Any, axis: Any = None) -> Any:
    x = as_tensor(a)
    if isinstance(a, Tensor) and not (a.is_python or a.ndim):
        return a
    sizes = as_constant(shapes.lengths(x), "the shape, for a squeeze without an axis,") if axis is None else ()
    axes = [k for k, size in enumerate(sizes) if size == 1] if axis is None else as_axes(axis, x.ndim)
    for k in axes:
        shapes.require_equal(shapes.length(x, k), 1, "ValueError: only an axis of length 1 can be squeezed out")
    return Derived(as_array(a), lambda y: shapes.squeeze(y, axes), lambda y: shapes.unsqueeze(y, axes))


def at_least(rank: int, a: Any) -> Array:
    """As `np.atleast_2d` and its like."""
    own = as_tensor(a).ndim
    return _with_axes(as_array(a), {1: [0, 2], 2: [2]}[own] if rank == 3 and own in (1, 2) else range(rank - own))


def _each_at_least(rank: int, *arys: Any) -> Any:
    return at_least(rank, arys[0]) if len(arys) == 1 else tuple(at_least(rank, x) for x in arys)


for _rank, _original in enumerate((np.atleast_1d, np.atleast_2d, np.atleast_3d), 1):
    implements(_original, folds=False)(functools.partial(_each_at_least, _rank))


def _indexed(a: Any, given: Sequence[Any]) -> Array:
    return Indexed(array := as_array(a), indexing.parse(given, array.read()))


@implements(np.flip, folds=False)
def flip(m: Any, axis: Any = None) -> Any:
    axes = as_axes(axis, (x := as_tensor(m)).ndim)
    return _indexed(m, [slice(None, None, -1) if k in axes else ALL for k in range(x.ndim)]) if x.ndim else x


implements(np.flipud, folds=False)(lambda m: flip(m, 0))
implements(np.fliplr, folds=False)(lambda m: flip(m, 1))


@implements(np.rot90, folds=False)
def rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    first, second = as_axes(unpacked(axes, 2), as_tensor(m).ndim)
    array = _indexed(m, [])
    for _ in range(as_constant(as_index(k), "the number of turns") % 4):
        array = swapaxes(flip(array, second), first, second)
    return array


def _split(must_be_even: bool, ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Array]:
    array = as_array(ary)
    count = shapes.length(array.read(), k := as_axis(axis, array.read().ndim))
    if as_tensor(indices_or_sections).ndim:
        cuts = [as_index(x) for x in unpacked(indices_or_sections)]
    else:
        parts = as_constant(as_index(indices_or_sections), "the number of sections")
        require(parts > 0, "ValueError: the number of sections must be positive")
        if must_be_even:
            require(equal(count % parts, 0), "ValueError: the sections would not be equal; use np.array_split")
        cuts = [shapes.as_length(count // parts * n + minimum(count % parts, n)) for n in range(1, parts)]
    return [_indexed(array, [*[ALL] * k, slice(*ends)]) for ends in itertools.pairwise([None, *cuts, None])]


implements(np.split, folds=False)(functools.partial(_split, True))
implements(np.array_split, folds=False)(functools.partial(_split, False))
implements(np.hsplit, folds=False)(lambda ary, parts, /: _split(True, ary, parts, int(as_tensor(ary).ndim > 1)))
implements(np.vsplit, folds=False)(lambda ary, parts, /: _split(True, ary, parts, -max(as_tensor(ary).ndim, 2)))


@implements(np.broadcast_to, folds=False)
def broadcast_to(array: Any, shape: Any) -> Array:
    sizes = as_lengths(shape)
    return Derived(as_array(array), lambda x: shapes.full(sizes, x, x.dtype))


@implements(np.diagonal, method="diagonal", folds=False)
def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Array:
    array, shift = moveaxis(a, (axis1, axis2), (-2, -1)), tensor(as_index(offset))
    row, column = maximum(-shift, 0), maximum(shift, 0)
    rows, columns = shapes.lengths(array.read())[-2:]
    index = shapes.arange(0, count_from(minimum(rows - row, columns - column)))
    return Derived(array, lambda x: at(x, ..., index + row, index + column))


@implements(np.lib.stride_tricks.sliding_window_view, folds=False)
def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Array:
    widths, axes = as_lengths(window_shape), as_axes(axis, as_tensor(x).ndim)
    require(len(widths) == len(axes), "ValueError: expected a window's length for each axis")

    def windows(y: Tensor) -> Tensor:
        for k, width in zip(axes, widths, strict=True):
            count = shapes.length(y, k)
            require((tensor(width) >= 0) & (width <= count), "ValueError: the window does not fit the array")
            index = at(shapes.arange(0, count - width + 1), ALL, None) + shapes.arange(0, width)
            y = shapes.move_axis(take(y, index, k), k + 1, -1)
        return y

    return Derived(as_array(x), windows)
