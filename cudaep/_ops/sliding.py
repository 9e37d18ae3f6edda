"""The geometry of a window that slides over the spatial axes, which convolutions and pools share."""

from __future__ import annotations

from collections.abc import Sequence

from cudaep import _primitives as p
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._ops.operands import choice, expect_count, expect_rank
from cudaep._primitives import Dim, Tensor, dims

Widths = list[tuple[Dim, Dim]]

WINDOW_ATTRIBUTES = {"auto_pad": "NOTSET", "kernel_shape": [int], "strides": [int], "dilations": [int], "pads": [int]}
"""What an operator without a schema declares in order to have a `Window`."""


def channels_first(x: Tensor) -> Tensor:
    expect_rank(x, 3, "a tensor with its channels last", or_more=True)
    return p.move_axis(x, -1, 1)


def channels_last(x: Tensor) -> Tensor:
    return p.move_axis(x, 1, -1)


def from_layout(node: Node, x: Tensor) -> Tensor:
    """An image with its channels first, from one that lies as the node's attribute `channels_last` says."""
    return channels_first(x) if node.attributes["channels_last"] else x


def to_layout(node: Node, y: Tensor) -> Tensor:
    return channels_last(y) if node.attributes["channels_last"] else y


def per_axis(node: Node, name: str, count: int, least: int) -> Sequence[int]:
    """An attribute of `count` integers, for which `least` is both the lowest value allowed and the default."""
    values: Sequence[int] = node.attributes.get(name) or (least,) * count
    expect_count(values, count, name)
    if any(value < least for value in values):
        raise OperandError(f"expected {name} of at least {least}, found {list(values)}")
    return values


class Window:
    """A node's strides, dilations and padding, for a kernel of the given sizes."""

    def __init__(self, node: Node, sizes: Sequence[Dim]) -> None:
        self.sizes, self.rank = sizes, len(sizes)
        self.strides = per_axis(node, "strides", self.rank, 1)
        self.dilations = per_axis(node, "dilations", self.rank, 1)
        self.reaches = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, self.dilations, strict=True)]
        self.auto_pad = choice(node, "auto_pad", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), "NOTSET")
        pads = per_axis(node, "pads", 2 * self.rank, 0) if self.auto_pad == "NOTSET" else (0,) * 2 * self.rank
        self.pads: Widths = list(zip(pads[: self.rank], pads[self.rank :], strict=True))

    def padding(self, lengths: Sequence[Dim]) -> Widths:
        if not self.auto_pad.startswith("SAME"):
            return self.pads
        totals = (
            (dims.ceil_divide(length, stride) - 1) * stride + reach - length
            for length, stride, reach in zip(lengths, self.strides, self.reaches, strict=True)
        )
        return [self.halves(dims.maximum(total, 0)) for total in totals]

    def halves(self, total: Dim) -> tuple[Dim, Dim]:
        """Padding shared between the two ends. The odd element goes last for SAME_UPPER, and otherwise first."""
        half = total // 2
        return (half, total - half) if self.auto_pad == "SAME_UPPER" else (total - half, half)

    def counts(self, lengths: Sequence[Dim]) -> list[Dim]:
        """How many positions the window has on each axis."""
        geometry = zip(lengths, self.padding(lengths), self.reaches, self.strides, strict=True)
        return [(length + sum(pair) - reach) // stride + 1 for length, pair, reach, stride in geometry]

    def slide(self, x: Tensor) -> Tensor:
        return p.windows(x, self.sizes, self.strides, self.dilations)


def pad_last(x: Tensor, widths: Widths, value: Tensor | float = 0) -> Tensor:
    return p.pad(x, [*[(0, 0)] * (x.rank - len(widths)), *widths], value)
