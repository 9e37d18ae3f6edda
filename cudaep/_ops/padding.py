"""Padding and cropping."""

from __future__ import annotations

from collections.abc import Sequence

from cudaep import _primitives as p
from cudaep._graph import Node
from cudaep._ops.operands import choice, expect_count, expect_one_type, expect_sizes, read_optional, replaced, single
from cudaep._ops.registry import operator
from cudaep._primitives import Dim, Tensor, dims

_TOO_MUCH = "cannot pad a length of {} by {} and {}"


@operator("Pad", since=2)
def pad_by_attributes(node: Node, x: Tensor) -> Tensor:
    return _pad(node, x, node.attributes["pads"], range(x.rank), p.cast(p.constant(node.attributes["value"]), x.dtype))


@operator("Pad", since=11)
def pad(node: Node, x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None) -> Tensor:
    amounts, chosen = read_optional(pads, axes)
    expect_one_type(x, value)
    fill = 0 if value is None or value.size == 0 else single(value, "constant_value")
    return _pad(node, x, amounts or (), range(x.rank) if chosen is None else p.normalize_axes(chosen, x.rank), fill)


def _pad(node: Node, x: Tensor, pads: Sequence[Dim], axes: Sequence[int], fill: Tensor | float) -> Tensor:
    mode = choice(node, "mode", ("constant", "reflect", "edge", "wrap"))
    expect_count(pads, 2 * len(axes), "pads")
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for k, axis in enumerate(axes):
        widths[axis] = pads[k], pads[k + len(axes)]
    if mode == "constant":
        return pad_or_crop(x, widths, fill)
    for axis, (before, after) in enumerate(widths):
        (before, cut_before), (after, cut_after) = _added_and_cut(before), _added_and_cut(after)
        x = _crop(x, axis, cut_before, cut_after)
        if (before, after) != (0, 0):
            x = _extend(x, axis, before, after, mode)
    return x


def pad_or_crop(x: Tensor, widths: Sequence[tuple[Dim, Dim]], fill: Tensor | float = 0) -> Tensor:
    """The tensor with constant padding, where a negative width removes elements."""
    parts = [(_added_and_cut(before), _added_and_cut(after)) for before, after in widths]
    x = p.pad(x, [(before[0], after[0]) for before, after in parts], fill)
    for axis, (before, after) in enumerate(parts):
        x = _crop(x, axis, before[1], after[1])
    return x


def _added_and_cut(width: Dim) -> tuple[Dim, Dim]:
    # Assuming the sign lets a length of n padded by 50 - n be the constant 50.
    return (width, 0) if p.assume(width >= 0) else (dims.maximum(width, 0), dims.maximum(-width, 0))


def _crop(x: Tensor, axis: int, before: Dim, after: Dim) -> Tensor:
    if (before, after) == (0, 0):
        return x
    length = x.shape[axis]
    fits = dims.all_of(before >= 0, after >= 0, before <= length, after <= length - before)
    p.require(fits, _TOO_MUCH, length, -before, -after)
    return p.narrow(x, axis, before, length - before - after)


def _extend(x: Tensor, axis: int, before: Dim, after: Dim, mode: str) -> Tensor:
    """Pad one axis with its own elements."""
    length = x.shape[axis]
    p.require(dims.any_of(length > 0, dims.equal(before + after, 0)), _TOO_MUCH, length, before, after)
    widest = dims.maximum(before, after)
    if mode == "edge" and p.assume(length > 0):
        head = p.broadcast_to(p.narrow(x, axis, 0, 1), replaced(x.shape, axis, before))
        tail = p.broadcast_to(p.narrow(x, axis, length - 1, 1), replaced(x.shape, axis, after))
    elif mode == "wrap" and p.assume(widest <= length):
        head, tail = p.narrow(x, axis, length - before, before), p.narrow(x, axis, 0, after)
    elif mode == "reflect" and p.assume(widest < length):
        head, tail = p.narrow(x, axis, before, before, -1), p.narrow(x, axis, length - 2, after, -1)
    else:
        return p.gather(x, [fold(p.iota(before + length + after) - before, length, mode)], axis)
    return p.concat([head, x, tail], axis)


def fold(position: Tensor, length: Dim, mode: str) -> Tensor:
    """The element that a position outside [0, length) repeats."""
    if mode == "edge":
        return p.maximum(p.minimum(position, length - 1), 0)
    if mode == "wrap":
        return p.apply("remainder", position, dims.maximum(length, 1))
    period = dims.maximum(2 * length - 2, 1)
    phase = p.apply("remainder", position, period)
    return p.minimum(phase, period - phase)


@operator("CenterCropPad")
def center_crop_pad(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    axes = p.normalize_axes(node.attributes.get("axes", range(x.rank)), x.rank)
    wanted = p.to_dims(shape)
    expect_count(wanted, len(axes), "shape")
    expect_sizes(wanted, "dimension")
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for axis, length in zip(axes, wanted, strict=True):
        change = length - x.shape[axis]
        before = dims.select(change < 0, -(-change // 2), change // 2)
        widths[axis] = before, change - before
    return pad_or_crop(x, widths)
