"""Operators that cut, join and rearrange tensors."""

from __future__ import annotations

from collections.abc import Sequence

from cudaep import _primitives as p
from cudaep._dtypes import INT64
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._ops.operands import (
    along,
    choice,
    exact_division,
    expect_count,
    expect_rank,
    expect_sizes,
    listed,
    read_optional,
    single,
)
from cudaep._ops.registry import operator
from cudaep._primitives import Dim, Tensor, dims


@operator("Transpose")
def transpose(node: Node, x: Tensor) -> Tensor:
    return p.transpose(x, node.attributes.get("perm", range(x.rank)[::-1]))


@operator("Concat", since=4)
def concat(node: Node, *parts: Tensor) -> Tensor:
    return p.concat_skipping_empty(parts, node.attributes["axis"])


@operator("Slice")
def slice_by_attributes(node: Node, x: Tensor) -> Tensor:
    return _slice(x, node.attributes["starts"], node.attributes["ends"], node.attributes.get("axes"), None)


@operator("Slice", since=10)
def slice_by_inputs(
    node: Node, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    first, last, chosen, by = read_optional(starts, ends, axes, steps)
    return _slice(x, first or (), last or (), chosen, by)


def _slice(
    x: Tensor, starts: Sequence[Dim], ends: Sequence[Dim], axes: Sequence[Dim] | None, steps: Sequence[Dim] | None
) -> Tensor:
    chosen = p.normalize_axes(axes or range(len(starts)), x.rank)
    steps = steps or [1] * len(starts)
    for name, values in (("ends", ends), ("axes", chosen), ("steps", steps)):
        expect_count(values, len(starts), name)
    for axis, start, end, step in zip(chosen, starts, ends, steps, strict=True):
        x = p.slice_axis(x, axis, start, end, step)
    return x


@operator("Split", since=2)
def split(node: Node, x: Tensor, lengths: Tensor | None = None) -> list[Tensor]:
    axis = p.normalize_axis(node.attributes["axis"], x.rank)
    length, count = x.shape[axis], len(node.outputs)
    sizes = listed(node, "split", lengths)
    if sizes:
        expect_count(sizes, count, "split")
    elif "num_outputs" in node.attributes:
        if node.attributes["num_outputs"] != count:
            raise OperandError(f"num_outputs is {node.attributes['num_outputs']}, but the node has {count} outputs")
        chunk = dims.ceil_divide(length, count)
        sizes = [*[chunk] * (count - 1), length - chunk * (count - 1)]
    else:
        sizes = [exact_division(length, count, f"the length of axis {axis}")] * count
    return cut(x, axis, sizes)


def cut(x: Tensor, axis: int, sizes: Sequence[Dim]) -> list[Tensor]:
    """Consecutive parts of the given sizes, which must cover the axis."""
    fits = dims.all_of(dims.equal(sum(sizes), x.shape[axis]), *(size >= 0 for size in sizes))
    p.require(fits, "cannot split a length of {} into {}", x.shape[axis], tuple(sizes))
    parts = []
    start: Dim = 0
    for size in sizes:
        parts.append(p.narrow(x, axis, start, size))
        start += size
    return parts


@operator("Tile", since=6)
def tile(node: Node, x: Tensor, repeats: Tensor) -> Tensor:
    counts = p.to_dims(repeats)
    expect_count(counts, x.rank, "repeats")
    expect_sizes(counts, "repeats")
    return replicate(x, counts, each=False)


def replicate(x: Tensor, counts: Sequence[Dim], each: bool) -> Tensor:
    """The tensor repeated so many times along every axis: the whole axis, or `each` element in turn."""
    new: list[int] = []
    stretched: list[Dim] = []
    for length, count in zip(x.shape, counts, strict=True):
        if count == 1 or length == 1:
            stretched.append(length * count)
        else:
            new.append(len(stretched) + each)
            stretched += [length, count] if each else [count, length]
    shape = [length * count for length, count in zip(x.shape, counts, strict=True)]
    return p.reshape(p.broadcast_to(p.unsqueeze(x, new), stretched), shape)


def _blocks(node: Node, x: Tensor) -> tuple[int, bool]:
    """The block size, and whether the position in a block varies more slowly than the channel."""
    expect_rank(x, 4, "the input")
    block: int = node.attributes["blocksize"]
    p.require(block > 0, "expected a positive blocksize, found {}", block)
    return block, choice(node, "mode", ("DCR", "CRD"), "DCR") == "DCR"


@operator("DepthToSpace")
def depth_to_space(node: Node, x: Tensor) -> Tensor:
    block, block_first = _blocks(node, x)
    batch, depth, height, width = x.shape
    channels = exact_division(depth, block * block, "the number of channels")
    if block_first:
        x = p.transpose(p.reshape(x, [batch, block, block, channels, height, width]), [0, 3, 4, 1, 5, 2])
    else:
        x = p.transpose(p.reshape(x, [batch, channels, block, block, height, width]), [0, 1, 4, 2, 5, 3])
    return p.reshape(x, [batch, channels, height * block, width * block])


@operator("SpaceToDepth")
def space_to_depth(node: Node, x: Tensor) -> Tensor:
    block, block_first = _blocks(node, x)
    batch, channels = x.shape[:2]
    height, width = exact_division(x.shape[2], block, "the height"), exact_division(x.shape[3], block, "the width")
    x = p.reshape(x, [batch, channels, height, block, width, block])
    x = p.transpose(x, [0, 3, 5, 1, 2, 4] if block_first else [0, 1, 3, 5, 2, 4])
    return p.reshape(x, [batch, channels * block * block, height, width])


@operator("Trilu")
def trilu(node: Node, x: Tensor, k: Tensor | None = None) -> Tensor:
    expect_rank(x, 2, "the input", or_more=True)
    diagonal = p.positions(x.shape[-2:], 1) - p.positions(x.shape[-2:], 0)
    edge = 0 if k is None else single(k, "k")
    return p.where(diagonal >= edge if node.attributes["upper"] else diagonal <= edge, x, 0)


@operator("ReverseSequence")
def reverse_sequence(node: Node, x: Tensor, sequence_lens: Tensor) -> Tensor:
    expect_rank(x, 2, "the input", or_more=True)
    time_axis, batch_axis = node.attributes["time_axis"], node.attributes["batch_axis"]
    if {time_axis, batch_axis} != {0, 1}:
        raise OperandError(f"expected time_axis and batch_axis to be 0 and 1, found {time_axis} and {batch_axis}")
    lengths = along(sequence_lengths(sequence_lens, x.shape[batch_axis], x.shape[time_axis]), batch_axis, 2)
    time, batch = p.positions(x.shape[:2], time_axis), p.positions(x.shape[:2], batch_axis)
    # The range check reports later, so the clamp is what keeps the read inside the tensor.
    source = p.where(time < lengths, p.minimum(lengths, x.shape[time_axis]) - 1 - time, time)
    return p.gather(x, [batch, source] if time_axis else [source, batch])


def sequence_lengths(sequence_lens: Tensor, batch: Dim, longest: Dim) -> Tensor:
    lengths = p.cast(p.conform(sequence_lens, [batch], "sequence_lens"), INT64)
    p.check_range(lengths, 0, longest, "expected sequence lengths in [{1}, {2}], found {0}")
    return lengths
