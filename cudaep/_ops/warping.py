"""Operators that read an image between its pixels, or in regions of interest."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from cudaep import _primitives as p
from cudaep._dtypes import FLOAT64, FLOATS, INT64, INTEGERS, widened
from cudaep._graph import Node
from cudaep._ops.convolution import biased, kernel_window
from cudaep._ops.operands import (
    along,
    choice,
    exact_division,
    expect_count,
    expect_floats,
    expect_one_type,
    expect_rank,
    expect_sizes,
    flattened,
    on_floats,
    replaced,
    saturating_cast,
    widen,
)
from cudaep._ops.padding import fold
from cudaep._ops.registry import operator
from cudaep._ops.resize import cubic_pieces
from cudaep._primitives import Dim, Tensor, dims

_FARTHEST = 2.0**30
"""Coordinates are held within this, so that they fit an integer."""

_CUBIC = -0.75

_FEWEST_LANES = 32


def _taps(coordinate: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """The pixels that a coordinate reads and their weights, along a new last axis."""
    coordinate = p.unsqueeze(coordinate, [-1])
    base = p.apply("rint" if mode == "nearest" else "floor", coordinate)
    offsets = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[mode]
    steps = p.iota(len(offsets)) + offsets[0]
    index = p.cast(p.where(base > -_FARTHEST, p.minimum(base, _FARTHEST), -_FARTHEST), INT64) + steps
    if mode == "nearest":
        return index, p.full(index.shape, 1, coordinate.dtype)
    d = p.apply("absolute", coordinate - base - p.cast(steps, coordinate.dtype))
    if mode == "linear":
        return index, 1 - d
    return index, p.where(d <= 1, *cubic_pieces(d, _CUBIC))


def _inside(index: Tensor, length: Dim, padding: str) -> Tensor:
    if padding != "symmetric":
        return fold(index, length, "reflect" if padding == "reflect" else "edge")
    phase = p.apply("remainder", index, dims.maximum(2 * length, 1))
    return p.minimum(phase, 2 * length - 1 - phase)


def _weighted(x: Tensor, leading: Sequence[Tensor], coordinates: Sequence[Tensor], mode: str, padding: str) -> Tensor:
    """The weighted pixels around some points, as [points..., taps for each spatial axis..., channel].

    `x` is [leading..., spatial..., channel]. The `leading` indices and the coordinates have one rank, and broadcast.
    """
    rank, lengths = len(coordinates), x.shape[len(leading) : -1]
    p.require(dims.all_of(*(length > 0 for length in lengths)), "expected an image with pixels, found {}", lengths)
    indices, weights, within = [along(index, 0, index.rank + rank) for index in leading], [], []
    for axis, (coordinate, length) in enumerate(zip(coordinates, lengths, strict=True)):
        others = [coordinate.rank + k for k in range(rank) if k != axis]
        index, weight = (p.unsqueeze(taps, others) for taps in _taps(coordinate, mode))
        indices.append(_inside(index, length, padding))
        weights.append(weight)
        within.append((index >= 0) & (index < length))
    values = p.gather(x, indices)
    if mode != "nearest":
        values = values * p.unsqueeze(functools.reduce(Tensor.__mul__, weights), [-1])
    if padding != "zeros":
        return values
    return p.where(p.unsqueeze(functools.reduce(Tensor.__and__, within), [-1]), values, 0)


def _interpolated(x: Tensor, leading: Sequence[Tensor], points: Sequence[Tensor], mode: str, padding: str) -> Tensor:
    return p.reduce("add", _weighted(x, leading, points, mode, padding), range(-1 - len(points), -1))


@operator("GridSample")
def grid_sample(node: Node, x: Tensor, grid: Tensor) -> Tensor:
    expect_rank(x, 3, "X", or_more=True)
    expect_rank(grid, x.rank, "the grid")
    expect_floats(grid)
    grid = p.conform(grid, [x.shape[0], *grid.shape[1:-1], x.rank - 2], "the grid")
    # Before opset 20 the modes were named for two dimensions.
    mode = choice(node, "mode", ("linear", "nearest", "cubic", "bilinear", "bicubic")).removeprefix("bi")
    padding, aligned = choice(node, "padding_mode", ("zeros", "border", "reflection")), node.attributes["align_corners"]
    if padding == "reflection":
        padding = "reflect" if aligned else "symmetric"
    working, points = widened(x.dtype) if x.dtype in FLOATS else FLOAT64, []
    for axis, length in enumerate(x.shape[2:]):
        shifted = widen(p.pick(grid, -1, x.rank - 3 - axis)) + 1
        points.append(p.cast(shifted / 2 * (length - 1) if aligned else (shifted * length - 1) / 2, working))
    # The nearest pixel is only copied, and float64 would round a 64-bit integer.
    image = x if mode == "nearest" and x.dtype in INTEGERS else p.cast(x, working)
    y = _interpolated(p.move_axis(image, 1, -1), [p.positions(grid.shape[:-1], 0)], points, mode, padding)
    return saturating_cast(p.move_axis(y, -1, 1), x.dtype)


@operator("AffineGrid")
@on_floats
def affine_grid(node: Node, theta: Tensor, size: Tensor) -> Tensor:
    """AffineGrid, in primitives.

    ONNX's function body fails on a batch of one, and counts positions in the type of `theta`.
    """
    sizes = p.to_dims(size)
    p.require(len(sizes) in (4, 5), "expected size to have length 4 or 5, found {}", len(sizes))
    expect_sizes(sizes, "dimension")
    (batch, _, *lengths), rank = sizes, len(sizes) - 2
    matrices = p.unsqueeze(p.conform(theta, [batch, rank, rank + 1], "theta"), range(1, rank + 1))
    grid = p.pick(matrices, -1, rank)
    for axis, length in enumerate(lengths):
        position = along(p.iota(length), axis, rank + 1) * 2
        span = dims.maximum(length - 1, 1) if node.attributes["align_corners"] else length
        coordinate = p.cast(position - span if node.attributes["align_corners"] else position + 1 - span, theta.dtype)
        grid = grid + coordinate / span * p.pick(matrices, -1, rank - 1 - axis)
    return grid


@operator("DeformConv")
@on_floats
def deform_conv(
    node: Node, x: Tensor, weights: Tensor, offset: Tensor, bias: Tensor | None = None, mask: Tensor | None = None
) -> Tensor:
    window, groups, shifts = kernel_window(node, x, weights), node.attributes["group"], node.attributes["offset_group"]
    (batch, channels, *lengths), (filters, _, *kernel), rank = x.shape, weights.shape, window.rank
    counts = window.counts(lengths)
    image = p.reshape(x, replaced(x.shape, 1, shifts, exact_division(channels, shifts, "the number of channels")))
    shape, taps = [batch, shifts, *kernel, *counts], dims.product(kernel)
    offset = p.conform(offset, [batch, shifts * taps * rank, *counts], "offset")
    offset = p.reshape(offset, [batch, shifts, *kernel, rank, *counts])
    points = []
    for axis, (stride, dilation, (before, _)) in enumerate(
        zip(window.strides, window.dilations, window.pads, strict=True)
    ):
        regular = p.positions(shape, 2 + axis) * dilation + p.positions(shape, 2 + rank + axis) * stride - before
        points.append(p.cast(regular, offset.dtype) + p.pick(offset, 2 + rank, axis))
    leading = [p.positions(shape, 0), p.positions(shape, 1)]
    patches = p.move_axis(_interpolated(p.move_axis(image, 2, -1), leading, points, "linear", "zeros"), -1, 2)
    if mask is not None:
        mask = p.conform(mask, [batch, shifts * taps, *counts], "mask")
        patches = patches * p.reshape(mask, replaced(shape, 1, shifts, 1))
    depth = exact_division(channels, groups, "the number of channels")
    weights = p.conform(weights, [filters, depth, *kernel], "W")
    weights = p.reshape(weights, [groups, exact_division(filters, groups, "the number of filters"), depth * taps])
    y = p.matmul(weights, p.reshape(patches, [batch, groups, depth * taps, dims.product(counts)]))
    return biased(p.reshape(y, [batch, filters, *counts]), bias)


@operator("RoiAlign")
@on_floats
def roi_align(node: Node, x: Tensor, rois: Tensor, batch_indices: Tensor) -> Tensor:
    """RoiAlign, as a loop over the samples of a bin.

    Regions differ in their number of samples, so a large one is dealt out to several lanes. Each step takes one sample
    of every bin of every lane.
    """
    expect_rank(x, 4, "X")
    expect_one_type(x, rois)
    image = along(p.check_indices(flattened(batch_indices), x.shape[0]), 0, 3)
    shape = [image.shape[0], node.attributes["output_height"], node.attributes["output_width"]]
    p.require(min(shape[1:]) > 0, "expected a positive output_height and output_width, found {}", shape[1:])
    is_mean = choice(node, "mode", ("avg", "max")) == "avg"
    modes = ("half_pixel", "output_half_pixel")
    centred = choice(node, "coordinate_transformation_mode", modes, "output_half_pixel") == "half_pixel"
    corners = p.conform(rois, [shape[0], 4], "rois") * node.attributes["spatial_scale"] - 0.5 * centred
    starts, sizes, counts, ratio = [], [], [], node.attributes["sampling_ratio"]
    for axis in (1, 2):
        start, end = (along(p.pick(corners, 1, k - axis), 0, 3) for k in (2, 4))
        size = (end - start if centred else p.maximum(end - start, 1)) / shape[axis]
        starts.append(start + p.cast(p.positions(shape, axis), x.dtype) * size)
        sizes.append(size)
        counts.append(p.full(size.shape, ratio, x.dtype) if ratio > 0 else p.maximum(p.apply("ceil", size), 0))
    samples = counts[0] * counts[1]
    steps: Dim = ratio * ratio
    limits, firsts, owners = samples, p.scalar(0, x.dtype), None
    if ratio <= 0 and shape[0] != 0:
        steps, owners, skipped = _lanes(flattened(samples))
        firsts, limits, image = (
            along(p.cast(skipped, x.dtype), 0, 3),
            p.gather(samples, [owners]),
            p.gather(image, [owners]),
        )
        starts, sizes, counts = ([p.gather(values, [owners]) for values in pair] for pair in (starts, sizes, counts))
    # An eager gather from a transposed view would copy the images at every step.
    moved = p.move_axis(x, 1, -1)
    images = p.reshape(flattened(moved), moved.shape)

    def step(index: Dim, state: list[Tensor]) -> list[Tensor]:
        number = firsts + p.scalar(index, x.dtype)
        row = p.apply("floor", number / counts[1])
        within = zip(starts, (row, number - row * counts[1]), sizes, counts, strict=True)
        points = [start + (k + 0.5) * size / count for start, k, size, count in within]
        held = [p.minimum(p.maximum(at, 0), length - 1) for at, length in zip(points, x.shape[2:], strict=True)]
        pixels = _weighted(images, [image], held, "linear", "border")
        near = [(at >= -1) & (at <= length) for at, length in zip(points, x.shape[2:], strict=True)]
        value = p.where(p.unsqueeze(near[0] & near[1], [3]), p.reduce(combine, pixels, [3, 4]), 0)
        return [p.where(p.unsqueeze(number < limits, [3]), p.apply(combine, state[0], value), state[0])]

    combine, nothing = ("add", 0.0) if is_mean else ("maximum", -math.inf)
    (y,) = p.repeat(steps, step, [p.full([image.shape[0], *shape[1:], x.shape[1]], nothing, x.dtype)])
    if owners is not None:
        y = p.scatter(p.full([*shape, x.shape[1]], nothing, x.dtype), [owners], y, combine)
    samples = p.unsqueeze(samples, [3])
    return p.move_axis(y / p.maximum(samples, 1) if is_mean else p.where(samples > 0, y, 0), -1, 1)


def _lanes(samples: Tensor) -> tuple[Dim, Tensor, Tensor]:
    """The number of steps, and each lane's region and first sample. Steps times lanes is about the samples' total."""
    regions, is_valid = samples.shape[0], samples < 2**24
    whole = p.cast(p.where(is_valid, samples, 0), INT64)
    mean = p.maximum((p.reduce("add", whole) - 1) / dims.maximum(regions, _FEWEST_LANES) + 1, 1)
    shares = p.maximum((whole + mean - 1) / mean, 1)
    found = p.read_dims(p.reduce("minimum", is_valid), mean, p.reduce("add", shares))
    are_valid, steps, lanes = (dims.as_extent(value) for (value,) in found)
    p.require(are_valid, "expected regions of a finite size, with fewer than 2**24 samples in a bin")
    leaders = p.cumulative("add", shares, 0) - shares
    owners = p.cumulative("add", p.scatter(p.full([lanes], 0, INT64), [leaders], p.full([regions], 1, INT64)), 0) - 1
    return steps, owners, (p.iota(lanes) - p.gather(leaders, [owners])) * mean


@operator("MaxRoiPool")
@on_floats
def max_roi_pool(node: Node, x: Tensor, rois: Tensor) -> Tensor:
    expect_rank(x, 4, "X")
    expect_rank(rois, 2, "rois")
    expect_count(pooled := node.attributes["pooled_shape"], 2, "pooled_shape")
    p.require(min(pooled) > 0, "expected a positive pooled_shape, found {}", pooled)
    rois = p.conform(rois, [rois.shape[0], 5], "rois")
    images = p.check_indices(p.cast(p.pick(rois, 1, 0), INT64), x.shape[0])
    images = p.from_front(images, x.shape[0])
    # Halves round away from zero.
    scaled = rois * node.attributes["spatial_scale"]
    corners = p.where(scaled < 0, p.apply("ceil", scaled - 0.5), p.apply("floor", scaled + 0.5))

    # Rounding may give the last bin one pixel more than its region has.
    lows, highs = (
        p.minimum(p.cast(p.where(edge > 0, p.minimum(edge, _FARTHEST), 0), INT64), p.from_dims(x.shape[:1:-1]))
        for edge in (p.narrow(corners, 1, 1, 2), p.maximum(p.narrow(corners, 1, 1, 2), p.narrow(corners, 1, 3, 2)) + 2)
    )

    def step(index: Dim, state: list[Tensor]) -> list[Tensor]:
        (image,), low, high = p.read_dims(*(p.pick(values, 0, index) for values in (images, lows, highs)))
        y, region, filled = p.pick(x, 0, image), p.pick(corners, 0, index), []
        firsts = [dims.as_extent(first) for first in reversed(low)]
        spans = [dims.as_extent(last - first) for first, last in zip(firsts, reversed(high), strict=True)]
        y = p.narrow(p.narrow(y, 1, firsts[0], spans[0]), 2, firsts[1], spans[1])
        for axis, bins in enumerate(pooled):
            start, end = p.pick(region, 0, 2 - axis), p.pick(region, 0, 4 - axis)
            pixel, k = p.cast(along(p.iota(spans[axis]) + firsts[axis], 0, 2), x.dtype), p.cast(p.iota(bins), x.dtype)
            size = p.maximum(end - start + 1, 1) / bins
            covers = (pixel - start >= p.apply("floor", k * size)) & (pixel - start < p.apply("ceil", (k + 1) * size))
            # The axis that is pooled leaves second place, and its bins go last.
            y = p.reduce("maximum", p.where(p.unsqueeze(covers, [1]), p.unsqueeze(y, [3]), -math.inf), [1])
            filled.append(p.reduce("maximum", covers, [0]))
        return [p.where(p.unsqueeze(filled[0], [1]) & filled[1], y, 0)]

    return p.repeat(rois.shape[0], step, [p.full([x.shape[1], *pooled], 0, x.dtype)], keep=1)[1]
