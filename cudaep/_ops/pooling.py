"""Pooling operators, as reductions over a view of the input's windows."""

from __future__ import annotations

from collections.abc import Sequence

from cudaep import _primitives as p
from cudaep._dtypes import INT64, extremes
from cudaep._graph import Node
from cudaep._ops.operands import expect_count, expect_rank, expect_sizes, flattened, on_floats, wants, widen
from cudaep._ops.reductions import mean
from cudaep._ops.registry import operator
from cudaep._ops.sliding import Widths, Window, pad_last
from cudaep._primitives import Dim, Tensor, dims

_FEW_COMPARISONS = 2**18


class _Pool:
    """A node's windows over the spatial axes of `x`."""

    def __init__(self, node: Node, x: Tensor) -> None:
        expect_rank(x, 3, "the input", or_more=True)
        expect_count(node.attributes["kernel_shape"], x.rank - 2, "kernel_shape")
        self.window = Window(node, node.attributes["kernel_shape"])
        self.padding = self.window.padding(x.shape[2:])
        self.overhang: Widths = [(0, 0)] * self.window.rank
        if node.attributes.get("ceil_mode") and self.window.auto_pad == "NOTSET":
            self.overhang = [(0, self._overhang(axis, length)) for axis, length in enumerate(x.shape[2:])]
        self.axes = range(-self.window.rank, 0)

    def _overhang(self, axis: int, length: Dim) -> Dim:
        """How far the window that `ceil_mode` adds reaches past the padding. It may not start in the padding."""
        (before, after), stride, reach = self.padding[axis], self.window.strides[axis], self.window.reaches[axis]
        last = dims.ceil_divide(before + length + after - reach, stride) * stride
        last = dims.select(last >= before + length, last - stride, last)
        return dims.maximum(last + reach - (before + length + after), 0)

    def windows(self, x: Tensor, fill: float) -> Tensor:
        pairs = zip(self.padding, self.overhang, strict=True)
        return self.window.slide(pad_last(x, [(before, after + more) for (before, after), (_, more) in pairs], fill))

    def sum(self, x: Tensor) -> Tensor:
        return p.reduce("add", self.windows(x, 0), self.axes)


def window_maxima(node: Node, x: Tensor) -> Tensor:
    pool = _Pool(node, x)
    # The reduction would widen half precision once for each window that holds it.
    wide = widen(x)
    return p.cast(p.reduce("maximum", pool.windows(wide, extremes(wide.dtype)[0]), pool.axes), x.dtype)


def _first_maxima(pool: _Pool, x: Tensor, largest: Tensor) -> Tensor:
    """The lowest position in `x` that holds each window's maximum. Padding has none, so it wins no tie."""
    values, last = pool.windows(x, extremes(x.dtype)[0]), x.size - 1
    numbers = pool.windows(p.reshape(p.iota(x.size), x.shape), dims.INT64_MAX)
    target, sizes = p.unsqueeze(largest, pool.axes), pool.window.sizes

    def lowest(values: Tensor, numbers: Tensor) -> Tensor:
        return p.reduce("minimum", p.where(p.equal(values, target) | p.is_nan(values), numbers, last), pool.axes)

    # The comparisons of overlapping windows may far outnumber the input, so a loop takes some taps at a time.
    part = list(sizes)
    if dims.is_static(values.shape):
        room = max(_FEW_COMPARISONS, 4 * x.size) // max(largest.size, 1)
        for axis in reversed(range(len(sizes))):
            part[axis] = max(min(sizes[axis], room), 1)
            room //= sizes[axis]
    counts = list(map(dims.ceil_divide, sizes, part))

    def step(index: Dim, state: list[Tensor]) -> list[Tensor]:
        some = [values, numbers]
        for axis, size, width, count in zip(pool.axes, sizes, part, counts, strict=True):
            start, index = dims.minimum(index % count * width, size - width), index // count
            some = [p.narrow(taps, axis, start, width) for taps in some]
        return [p.minimum(state[0], lowest(*some))]

    return p.repeat(dims.product(counts), step, [p.full(largest.shape, dims.INT64_MAX, INT64)])[0]


@operator("MaxPool")
def max_pool(node: Node, x: Tensor) -> list[Tensor | None]:
    largest = window_maxima(node, x)
    if not wants(node, 1):
        return [largest, None]
    indices = _first_maxima(_Pool(node, x), x, largest)
    if node.attributes["storage_order"]:
        column_major = p.reshape(p.iota(x.size), [*x.shape[:2], *x.shape[:1:-1]])
        table = flattened(p.transpose(column_major, [0, 1, *range(x.rank - 1, 1, -1)]))
        indices = p.take(table, p.minimum(indices, x.size - 1), 0)
    return [largest, indices]


@operator("AveragePool")
@on_floats
def average_pool(node: Node, x: Tensor) -> Tensor:
    pool = _Pool(node, x)
    padding_counts = node.attributes.get("count_include_pad", 0)
    uncounted = pool.overhang if padding_counts else pool.overhang + pool.padding
    if all(pair == (0, 0) for pair in uncounted):
        return pool.sum(x) / dims.product(pool.window.sizes)
    counted = pad_last(pad_last(p.full(x.shape[2:], 1, x.dtype), pool.padding, bool(padding_counts)), pool.overhang)
    return pool.sum(x) / p.reduce("add", pool.window.slide(counted), pool.axes)


def _power(node: Node, x: Tensor) -> Tensor:
    order = node.attributes["p"]
    p.require(order > 0, "expected a positive p, found {}", order)
    return x * x if order == 2 else p.apply("power", p.apply("absolute", x), order)


def _root(node: Node, x: Tensor) -> Tensor:
    order = node.attributes["p"]
    return p.apply("sqrt", x) if order == 2 else p.apply("power", x, 1 / order)


@operator("LpPool", since=2)
@on_floats
def lp_pool(node: Node, x: Tensor) -> Tensor:
    return _root(node, _Pool(node, x).sum(_power(node, x)))


def _spatial_axes(x: Tensor) -> Sequence[int]:
    expect_rank(x, 2, "the input", or_more=True)
    return range(2, x.rank)


@operator("GlobalMaxPool")
def global_max_pool(node: Node, x: Tensor) -> Tensor:
    return p.reduce("maximum", x, _spatial_axes(x), keepdims=True)


@operator("GlobalAveragePool")
@on_floats
def global_average_pool(node: Node, x: Tensor) -> Tensor:
    return mean(x, _spatial_axes(x))


@operator("GlobalLpPool", since=2)
@on_floats
def global_lp_pool(node: Node, x: Tensor) -> Tensor:
    return _root(node, p.reduce("add", _power(node, x), _spatial_axes(x), keepdims=True))


@operator("MaxUnpool")
def max_unpool(node: Node, x: Tensor, indices: Tensor, output_shape: Tensor | None = None) -> Tensor:
    window = _Pool(node, x).window
    shape = list(x.shape[:2])
    for length, stride, size, pads in zip(x.shape[2:], window.strides, window.sizes, window.pads, strict=True):
        shape.append((length - 1) * stride + size - sum(pads))
    if output_shape is not None:
        shape = p.to_dims(output_shape)
        expect_count(shape, x.rank, "output_shape")
    expect_sizes(shape, "dimension")
    size = dims.product(shape)
    return p.reshape(p.scatter(p.full([size], 0, x.dtype), [p.check_indices(indices, size)], x, "last"), shape)
