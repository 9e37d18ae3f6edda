"""Resize and Upsample, one axis at a time. Coordinates are float32 tensors, so lengths may vary at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from cudaep import _primitives as p
from cudaep._dtypes import FLOAT32, FLOAT64, FLOATS, INT64
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._ops.movement import replicate
from cudaep._ops.operands import along, choice, expect_count, expect_floats, expect_sizes, saturating_cast, widen
from cudaep._ops.registry import operator
from cudaep._primitives import Dim, Tensor, dims

_CROP = "tf_crop_and_resize"
_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", _CROP),
)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_REPEATING = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    *((transform, rounding) for transform in _TRANSFORMS[:3] for rounding in _ROUNDINGS[:2]),
}
"""With these, the nearest neighbours at a whole factor are each element that many times."""

_Scale: TypeAlias = float | Tensor
"""A number, or a float32 scalar that is known only at run time."""


@dataclass(frozen=True)
class _ResizedAxis:
    """One axis of a Resize, with its length before and after.

    `ratio` is the scale as a numerator and a denominator. Only compiled code has a tensor there. `region` is the part
    to crop, as fractions.
    """

    index: int
    length: Dim
    resized: Dim
    ratio: tuple[Dim | _Scale, Dim]
    region: tuple[Tensor, Tensor] | None = None

    @property
    def scale(self) -> Tensor:
        return _real(self.ratio[0]) / _real(self.ratio[1])

    @property
    def whole_factor(self) -> int | None:
        numerator, denominator = self.ratio
        if isinstance(numerator, Tensor):
            return None
        if isinstance(numerator, float):
            return int(numerator) if numerator.is_integer() else None
        factor = dims.exact_quotient(numerator, denominator)
        return factor if isinstance(factor, int) and self.resized == self.length * factor else None

    @property
    def is_unchanged(self) -> Tensor | None:
        """For a scale that is known only at run time, whether the axis is to be left alone."""
        return None if self.region or not isinstance(self.ratio[0], Tensor) else p.equal(self.ratio[0], 1)


def _real(value: Dim | _Scale) -> Tensor:
    return value if isinstance(value, Tensor) else p.scalar(value, FLOAT32)


@operator("Upsample", since=7)
@operator("Resize", since=10)
def upsample(node: Node, x: Tensor, scales: Tensor | None = None) -> Tensor:
    mode = choice(node, "mode", ("nearest", "linear"))
    factors = node.attributes["scales"] if scales is None else _read_scales(scales, range(x.rank), x.rank)
    axes = _by_scales(x, range(x.rank), factors)
    if mode == "linear":
        return _interpolate(node, x, axes, "asymmetric")
    for axis, factor in zip(axes, factors, strict=True):
        # These opsets leave the rounding open. onnxruntime rounds up where it shrinks.
        if isinstance(factor, Tensor):
            source = _coordinates(axis, "asymmetric")
            x = _read(x, axis, p.where(factor < 1, p.apply("ceil", source), p.apply("floor", source)))
        else:
            x = _nearest(x, [axis], "asymmetric", "ceil" if factor < 1 else "floor")
    return x


@operator("Resize", since=11)
def resize(
    node: Node, x: Tensor, roi: Tensor | None = None, scales: Tensor | None = None, sizes: Tensor | None = None
) -> Tensor:
    transform = choice(node, "coordinate_transformation_mode", _TRANSFORMS)
    chosen = p.normalize_axes(node.attributes.get("axes") or range(x.rank), x.rank)
    # Opset 11 cannot omit an input that another follows, so an empty tensor stands in.
    scales, sizes = (None if given is None or given.size == 0 else given for given in (scales, sizes))
    if scales is not None and sizes is None:
        axes = _by_scales(x, chosen, _read_scales(scales, chosen, x.rank))
    elif sizes is not None and scales is None:
        axes = _by_sizes(node, x, chosen, p.to_dims(sizes))
    else:
        raise OperandError(f"expected either scales or sizes, found {'neither' if scales is None else 'both'}")
    if transform == _CROP:
        axes = _cropped(axes, roi)

    if choice(node, "mode", ("nearest", "linear", "cubic")) == "nearest":
        y = _nearest(x, axes, transform, choice(node, "nearest_mode", _ROUNDINGS))
    else:
        y = _interpolate(node, x, axes, transform)
    for axis in axes if transform == _CROP else ():
        source = along(_coordinates(axis, transform), axis.index, x.rank)
        outside = p.cast(_real(node.attributes["extrapolation_value"]), x.dtype)
        y = p.where((source < 0) | (source > _real(axis.length - 1)), outside, y)
    return y


def _read_scales(scales: Tensor, chosen: Sequence[int], rank: int) -> list[_Scale]:
    expect_floats(scales)
    if not p.is_tracing() or p.known(scales) is not None:
        return [float(scale) for scale in p.to_numpy(scales).flat]
    message = "expected scales to have length {}, found {}"
    p.require(dims.equal(scales.size, len(chosen)), message, len(chosen), scales.size)
    row = p.reshape(scales, [len(chosen)])
    # An image's batch and channels are hardly ever resized, and what follows gains by keeping their lengths.
    return [_read_scale(p.pick(row, 0, k), axis < 2 < rank) for k, axis in enumerate(chosen)]


def _read_scale(scale: Tensor, is_likely_one: bool) -> _Scale:
    if (known := p.known(scale)) is not None:
        return float(known)
    return 1.0 if is_likely_one and p.assume(p.to_dims(p.equal(scale, 1))[0]) else p.cast(scale, FLOAT32)


def _by_scales(x: Tensor, chosen: Sequence[int], scales: Sequence[_Scale]) -> list[_ResizedAxis]:
    expect_count(scales, len(chosen), "scales")
    for axis, scale in zip(chosen, scales, strict=True):
        if isinstance(scale, Tensor):
            (is_valid,) = p.to_dims((scale > 0) & (scale < dims.MAX_EXTENT))
            p.require(is_valid, "expected positive, finite scales, found another for axis {}", axis)
        elif not 0 < scale < dims.MAX_EXTENT:
            raise OperandError(f"expected positive, finite scales, found {list(scales)}")
    pairs = zip(chosen, scales, strict=True)
    return [_ResizedAxis(axis, x.shape[axis], _scaled(x.shape[axis], scale), (scale, 1)) for axis, scale in pairs]


def _scaled(length: Dim, scale: _Scale) -> Dim:
    """A length times a scale, rounded to float32 first, as in onnxruntime, so that 0.7 of 10 is 7."""
    if not isinstance(scale, Tensor):
        numerator, denominator = scale.as_integer_ratio()
        if denominator <= 16:
            return length * numerator // denominator
        if isinstance(length, int):
            return int(np.float32(length) * np.float32(scale))
    return _whole(_real(length) * scale)


def _whole(x: Tensor) -> Dim:
    """A float that is not negative, truncated."""
    return dims.maximum(p.to_dims(p.cast(x, INT64))[0], 0)


def _by_sizes(node: Node, x: Tensor, chosen: Sequence[int], sizes: Sequence[Dim]) -> list[_ResizedAxis]:
    expect_count(sizes, len(chosen), "sizes")
    expect_sizes(sizes, "sizes")
    ratios = [(size, x.shape[axis]) for axis, size in zip(chosen, sizes, strict=True)]
    for size, length in ratios:
        p.require(dims.any_of(length > 0, dims.equal(size, 0)), "cannot resize an empty axis to {}", size)
    policy = choice(node, "keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"), "stretch")
    if policy == "stretch":
        return [_ResizedAxis(axis, ratio[1], ratio[0], ratio) for axis, ratio in zip(chosen, ratios, strict=True)]
    top, bottom = ratios[0]
    for size, length in ratios[1:]:
        better = size * bottom < top * length if policy == "not_larger" else size * bottom > top * length
        top, bottom = dims.select(better, size, top), dims.select(better, length, bottom)
    bottom = dims.maximum(bottom, 1)
    return [_ResizedAxis(k, x.shape[k], (2 * x.shape[k] * top + bottom) // (2 * bottom), (top, bottom)) for k in chosen]


def _cropped(axes: list[_ResizedAxis], roi: Tensor | None) -> list[_ResizedAxis]:
    if roi is None:
        raise OperandError(f"expected a roi for {_CROP}, found none")
    bounds = p.cast(p.conform(roi, [2 * len(axes)], "roi"), FLOAT32)
    regions = [(p.pick(bounds, 0, k), p.pick(bounds, 0, k + len(axes))) for k in range(len(axes))]
    return [replace(axis, region=region) for axis, region in zip(axes, regions, strict=True)]


def _changed(axes: Sequence[_ResizedAxis]) -> list[_ResizedAxis]:
    return [axis for axis in axes if axis.region or (axis.resized != axis.length or axis.whole_factor != 1)]


def _coordinates(axis: _ResizedAxis, transform: str) -> Tensor:
    """The place in the input of each output position."""
    position, scale = p.cast(p.iota(axis.resized), FLOAT32), axis.scale
    last, gaps = _real(axis.length - 1), _real(dims.maximum(axis.resized - 1, 1))
    if axis.region:
        start, end = axis.region
        spread = start * last + position * (end - start) * last / gaps
        return p.where(_real(axis.resized) > 1, spread, (start + end) * 0.5 * last)
    if transform == "align_corners":
        return position * last / gaps
    if transform == "asymmetric":
        return position / scale
    if transform == "tf_half_pixel_for_nn":
        return (position + 0.5) / scale
    centred = (position + 0.5) / scale - 0.5
    if transform == "pytorch_half_pixel":
        return p.where(_real(axis.resized) > 1, centred, 0)
    if transform == "half_pixel_symmetric":
        length = _real(axis.length)
        return centred + length * 0.5 * (1 - _real(axis.resized) / (scale * length))
    return centred


def _read(x: Tensor, axis: _ResizedAxis, positions: Tensor) -> Tensor:
    """The elements at whole positions, with the edges repeated."""
    return p.gather(x, [p.maximum(p.minimum(p.cast(positions, INT64), axis.length - 1), 0)], axis.index)


def _nearest(x: Tensor, axes: Sequence[_ResizedAxis], transform: str, rounding: str) -> Tensor:
    repeats = [1] * x.rank
    for axis in _changed(axes):
        if (transform, rounding) in _REPEATING and axis.whole_factor:
            repeats[axis.index] = axis.whole_factor
            continue
        source = _coordinates(axis, transform)
        if rounding == "round_prefer_floor":
            source = p.apply("ceil", source - 0.5)
        elif rounding == "round_prefer_ceil":
            source = p.apply("floor", source + 0.5)
        else:
            source = p.apply(rounding, source)
        if axis.is_unchanged is not None:
            source = p.where(axis.is_unchanged, p.iota(axis.resized), p.cast(source, INT64))
        x = _read(x, axis, source)
    return replicate(x, repeats, each=True)


def _interpolate(node: Node, x: Tensor, axes: Sequence[_ResizedAxis], transform: str) -> Tensor:
    y = widen(x) if x.dtype in FLOATS else p.cast(x, FLOAT32 if x.dtype.itemsize < 4 else FLOAT64)
    for axis in _changed(axes):
        positions, weights = _taps(node, axis, _coordinates(axis, transform))
        before, weights = y, p.cast(weights, y.dtype)
        if isinstance(positions.shape[0], int) and positions.shape[0] <= 4:
            # A short sum that is written out fuses with its neighbours.
            first, *rest = (
                _read(y, axis, p.pick(positions, 0, k)) * along(p.pick(weights, 0, k), axis.index, x.rank)
                for k in range(positions.shape[0])
            )
            y = sum(rest, first)
        else:
            y = p.reduce("add", _read(y, axis, positions) * along(weights, axis.index, x.rank + 1), [axis.index])
        if axis.is_unchanged is not None:
            # A weight of 0 would turn a neighbour's infinity into NaN.
            y = p.where(axis.is_unchanged, _read(before, axis, p.iota(axis.resized)), y)
    return saturating_cast(y if x.dtype in FLOATS else p.apply("rint", y), x.dtype)


def _taps(node: Node, axis: _ResizedAxis, source: Tensor) -> tuple[Tensor, Tensor]:
    """The positions that each output reads, and their weights, both [taps, outputs]."""
    cubic, antialias = node.attributes["mode"] == "cubic", node.attributes.get("antialias")
    radius = _widened_radius(axis, 1 + cubic) if antialias else 1 + cubic
    positions = p.apply("floor", source) + p.unsqueeze(p.cast(p.iota(2 * radius) + (1 - radius), FLOAT32), [1])
    distance = p.apply("absolute", positions - source)
    if antialias:
        distance = distance * p.minimum(axis.scale, 1)
    weights = _cubic(distance, node.attributes["cubic_coeff_a"]) if cubic else p.maximum(1 - distance, 0)
    if node.attributes.get("exclude_outside"):
        weights = p.where((positions < 0) | (positions > _real(axis.length - 1)), 0, weights)
    if antialias or node.attributes.get("exclude_outside"):
        weights = weights / p.reduce("add", weights, [0])
    return positions, weights


def _widened_radius(axis: _ResizedAxis, radius: int) -> Dim:
    """The filter's radius under antialiasing, which stretches it by as much as the axis shrinks."""
    numerator, denominator = axis.ratio
    if isinstance(numerator, Tensor):
        stretched = _whole(p.apply("ceil", radius / p.minimum(p.cast(numerator, FLOAT64), 1)))
        return dims.select(axis.resized > 0, dims.maximum(stretched, radius), radius)
    if isinstance(numerator, float):
        return math.ceil(radius / min(numerator, 1)) if axis.resized != 0 else radius
    return dims.maximum(dims.ceil_divide(radius * denominator, dims.maximum(numerator, 1)), radius)


def cubic_pieces(distance: Tensor, a: float) -> tuple[Tensor, Tensor]:
    """Keys's kernel as it is up to a distance of 1, and as it is from there to 2."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    return near, (((distance - 5) * distance + 8) * distance - 4) * a


def _cubic(distance: Tensor, a: float) -> Tensor:
    near, far = cubic_pieces(distance, a)
    return p.where(distance <= 1, near, p.where(distance < 2, far, 0))
