"""Convolutions, each as one product with a view of the input's windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from cudaep import _primitives as p
from cudaep._dtypes import BOOL, DType, widened
from cudaep._graph import Node
from cudaep._ops.operands import (
    exact_division,
    expect_count,
    expect_floats,
    expect_rank,
    expect_sizes,
    on_floats,
    per_channel,
    replaced,
    widen,
)
from cudaep._ops.padding import pad_or_crop
from cudaep._ops.registry import operator
from cudaep._ops.sliding import Widths, Window, pad_last, per_axis
from cudaep._primitives import Dim, Tensor, dims


@operator("Conv")
def conv(node: Node, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """Conv. Halves reach the product as they lie, and its float32 sums are rounded once, after the bias."""
    expect_floats(x)
    total = convolve(node, x, weights, widened(x.dtype))
    return p.cast(biased(total, None if bias is None else widen(bias)), x.dtype)


def convolve(
    node: Node, x: Tensor, weights: Tensor, accumulator: DType | None = None, fill: Tensor | float = 0
) -> Tensor:
    """A convolution under the node's attributes, padded with `fill`. The types and `accumulator` are those of `dot`."""
    window = kernel_window(node, x, weights)
    x = pad_last(x, window.padding(x.shape[2:]), fill)
    return _correlate(x, weights, node.attributes["group"], window.strides, window.dilations, accumulator)


@operator("ConvTranspose")
@on_floats
def conv_transpose(node: Node, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """ConvTranspose, as plain convolutions.

    Every `stride`th output reads every `stride`th weight, so each such phase is a filter of a plain convolution.
    """
    window, groups = kernel_window(node, x, weights), node.attributes["group"]
    rank, strides = window.rank, window.strides
    p.require(
        dims.all_of(*(size > 0 for size in window.sizes)), "expected a kernel that is not empty, found {}", weights
    )
    phases = [_phases(*geometry) for geometry in zip(window.sizes, strides, window.dilations, strict=True)]
    margins = [(reach - 1) // stride for reach, stride in zip(window.reaches, strides, strict=True)]
    counts = [length + margin for length, margin in zip(x.shape[2:], margins, strict=True)]
    padded = pad_or_crop(x, [(0, 0), (0, 0), *((margin, margin) for margin in margins)])

    def joined(chosen: list[_Phases]) -> Tensor:
        if len(chosen) == rank:
            return _correlate_phases(padded, weights, groups, chosen, counts)
        return p.concat([joined([*chosen, some]) for some in phases[len(chosen)]], 2 + len(chosen))

    y = p.transpose(joined([]), [0, 1, *(axis for k in range(2, 2 + rank) for axis in (k + rank, k))])
    y = p.reshape(y, [*y.shape[:2], *(count * stride for count, stride in zip(counts, strides, strict=True))])
    widths: Widths = [(0, 0), (0, 0)]
    for axis, (before, after) in enumerate(_trimmed(node, window, x.shape[2:])):
        full = (x.shape[axis + 2] - 1) * strides[axis] + window.reaches[axis]
        widths.append((-before, full - after - y.shape[axis + 2]))
    return biased(pad_or_crop(y, widths), bias)


class _Phases(NamedTuple):
    """Neighbouring phases of one axis that read the same inputs.

    Tap t of the k-th has the weight `first + k + t * step`, and reads the input `delay + t * spacing` places back.
    """

    width: int
    taps: Dim
    first: int = 0
    step: int = 1
    delay: int = 0
    spacing: int = 1


def _phases(size: Dim, stride: int, dilation: int) -> list[_Phases]:
    """The phases of one axis, grouped by the inputs that they read.

    Zeros would give all phases one shape, but would turn an infinite input into NaNs that it never reaches.
    """
    if stride == 1:
        return [_Phases(1, size, spacing=dilation)]
    common = math.gcd(stride, dilation)
    step = stride // common
    if dilation == 1 and isinstance(size, int):
        taps, longer = divmod(size, stride)
        both = _Phases(longer, taps + 1, 0, step), _Phases(stride - longer, taps, longer, step)
        return [some for some in both if some.width]
    phases = [_Phases(1, 0)] * stride
    for first in range(step):
        delay, phase = divmod(first * dilation, stride)
        phases[phase] = _Phases(1, dims.ceil_divide(size - first, step), first, step, delay, dilation // common)
    return phases


def _correlate_phases(
    x: Tensor, weights: Tensor, groups: int, phases: Sequence[_Phases], counts: Sequence[Dim]
) -> Tensor:
    """The outputs of some phases of each axis, as [batch, channel, phases..., positions...]. `x` has margins."""
    inputs, outputs = exact_division(weights.shape[0], groups, "the number of input channels"), weights.shape[1]
    widths, taps = [some.width for some in phases], [dims.maximum(some.taps, 1) for some in phases]
    shape = [x.shape[0], groups * outputs, *widths, *counts]
    has_weights = dims.all_of(*(some.taps > 0 for some in phases))
    if has_weights == 0:
        return p.full(shape, 0, x.dtype)
    for axis, (some, depth, count) in reversed(list(enumerate(zip(phases, taps, counts, strict=True), 2))):
        length = count + (depth - 1) * some.spacing
        x = p.narrow(x, axis, x.shape[axis] - dims.select(has_weights, some.delay, 0) - length, length)
        # Filling the kernel up to whole rows of `step` weights lets a view pick each phase's.
        ends = (-some.first, some.first + depth * some.step - weights.shape[axis])
        rows = pad_or_crop(weights, [ends if k == axis else (0, 0) for k in range(weights.rank)])
        rows = p.reshape(rows, replaced(rows.shape, axis, depth, some.step))
        weights = p.flip(p.narrow(rows, axis + 1, 0, some.width), axis)
    # [group, input, output, (tap, phase)...] becomes [(group, output, phases...), input, taps...].
    weights = p.reshape(weights, replaced(weights.shape, 0, groups, inputs))
    weights = p.transpose(weights, [0, 2, *range(4, weights.rank, 2), 1, *range(3, weights.rank, 2)])
    weights = p.reshape(weights, [groups * outputs * math.prod(widths), inputs, *taps])
    y = p.reshape(_correlate(x, weights, groups, [1] * len(phases), [some.spacing for some in phases]), shape)
    return y if isinstance(has_weights, int) else p.where(p.scalar(has_weights, BOOL), y, 0)


def kernel_window(node: Node, x: Tensor, weights: Tensor) -> Window:
    expect_rank(x, 3, "X", or_more=True)
    expect_rank(weights, x.rank, "W")
    if declared := node.attributes.get("kernel_shape"):
        p.conform(weights, [*weights.shape[:2], *declared], "W")
    return Window(node, weights.shape[2:])


def _correlate(
    x: Tensor,
    weights: Tensor,
    groups: int,
    strides: Sequence[int],
    dilations: Sequence[int],
    accumulator: DType | None = None,
) -> Tensor:
    filters, channels, *kernel = weights.shape
    per_group = exact_division(filters, groups, "the number of filters")
    fits = dims.equal(x.shape[1], channels * groups)
    p.require(fits, "expected {} input channels, found {}", channels * groups, x.shape[1])
    x = p.conform(x, replaced(x.shape, 1, channels * groups), "X")
    grouped = int(groups > 1)
    if grouped:
        x = p.reshape(x, replaced(x.shape, 1, groups, channels))
        weights = p.reshape(weights, replaced(weights.shape, 0, groups, per_group))
    # [batch, group, channel, positions..., kernel...] becomes [group, channel, kernel..., batch, positions...].
    patches, first = p.windows(x, kernel, strides, dilations), 2 + grouped
    patches = p.transpose(patches, [*range(1, first), *range(x.rank, patches.rank), 0, *range(first, x.rank)])
    result = p.move_axis(p.dot(weights, patches, grouped, 1 + len(kernel), accumulator), 1 + grouped, 0)
    return p.reshape(result, [x.shape[0], filters, *result.shape[first:]])


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + per_channel(bias, x, "B")


def _trimmed(node: Node, window: Window, lengths: Sequence[Dim]) -> Widths:
    """What a transposed convolution drops from each end of its full result. A negative amount adds zeros."""
    extras = per_axis(node, "output_padding", window.rank, 0)
    wanted = node.attributes.get("output_shape", ())[-window.rank :]
    if not wanted and window.auto_pad.startswith("SAME"):
        wanted = [length * stride for length, stride in zip(lengths, window.strides, strict=True)]
    if not wanted:
        return [(before, after - extra) for (before, after), extra in zip(window.pads, extras, strict=True)]
    expect_count(wanted, window.rank, "output_shape")
    expect_sizes(wanted, "dimension")
    widths = []
    for length, stride, reach, extra, goal in zip(lengths, window.strides, window.reaches, extras, wanted, strict=True):
        excess = (length - 1) * stride + reach - goal
        before, _ = window.halves(dims.maximum(excess + extra, 0))
        widths.append((before, excess - before))
    return widths


@operator("Col2Im")
def col2im(node: Node, x: Tensor, image_shape: Tensor, block_shape: Tensor) -> Tensor:
    """Col2Im, as a scatter: each element is added where the windows, slid over the image's positions, find it."""
    expect_rank(x, 3, "the input")
    lengths, block = p.read_dims(image_shape, block_shape)
    expect_count(block, len(lengths), "block_shape")
    expect_sizes(lengths, "dimension")
    window = Window(node, block)
    padded = [before + length + after for length, (before, after) in zip(lengths, window.pads, strict=True)]
    targets = window.slide(p.reshape(p.iota(dims.product(padded)), padded))
    blocks, size = dims.product(targets.shape[: window.rank]), dims.product(block)
    batch, channels = x.shape[0], exact_division(x.shape[1], size, "the length of axis 1")
    columns = p.reshape(p.conform(x, [*x.shape[:2], blocks], "the input"), [batch, channels, size, blocks])
    image = p.full([dims.product(padded), batch, channels], 0, widened(x.dtype))
    image = p.scatter(image, [p.reshape(targets, [blocks, size])], p.transpose(widen(columns), [3, 2, 0, 1]), "add")
    image = p.cast(p.reshape(p.move_axis(image, 0, 2), [batch, channels, *padded]), x.dtype)
    return pad_or_crop(image, [(0, 0), (0, 0), *((-before, -after) for before, after in window.pads)])
