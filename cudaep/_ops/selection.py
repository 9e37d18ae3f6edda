"""Operators that search or sort. Most give a length that depends on the data."""

from __future__ import annotations

from collections.abc import Sequence

from cudaep import _primitives as p
from cudaep._dtypes import INT64
from cudaep._graph import Node
from cudaep._ops.indexing import coordinates
from cudaep._ops.operands import expect_rank, flattened, read_single
from cudaep._ops.registry import operator
from cudaep._primitives import Dim, Tensor, dims


@operator("TopK")
def top_k(node: Node, x: Tensor, k: Tensor | None = None) -> tuple[Tensor, Tensor]:
    count = node.attributes["k"] if k is None else read_single(k, "K")
    axis = p.normalize_axis(node.attributes["axis"], x.rank)
    largest = bool(node.attributes.get("largest", 1))
    if largest and count == 1:
        indices = p.unsqueeze(p.argreduce("maximum", x, axis), [axis])
    else:
        indices = p.move_axis(p.argsort(p.move_axis(x, axis, -1), count, largest), -1, axis)
    return p.gather(x, coordinates(indices, axis)), indices


@operator("NonZero")
def nonzero(node: Node, x: Tensor) -> Tensor:
    found = p.nonzero(flattened(x))
    return p.stack(unravel(found, x.shape), 0) if x.rank else p.full((0, *found.shape), 0, INT64)


def unravel(flat: Tensor, shape: Sequence[Dim]) -> list[Tensor]:
    """Row-major positions in `shape` as one index for each axis."""
    trailing = []
    for length in reversed(shape[1:]):
        # An empty axis leaves no positions, but dividing by its length would still be a fault.
        divisor = dims.maximum(length, 1)
        quotient = flat / divisor
        trailing.append(flat - quotient * divisor)
        flat = quotient
    return [flat, *reversed(trailing)]


@operator("Compress")
def compress(node: Node, x: Tensor, condition: Tensor) -> Tensor:
    expect_rank(condition, 1, "the condition")
    if "axis" not in node.attributes:
        x = flattened(x)
    axis = p.normalize_axis(node.attributes.get("axis", 0), x.rank)
    found = p.nonzero(condition)
    return p.gather(x, [found], axis) if p.assume(condition.shape[0] <= x.shape[axis]) else p.take(x, found, axis)


@operator("Unique")
def unique(node: Node, x: Tensor) -> tuple[Tensor, ...]:
    if "axis" not in node.attributes:
        x = flattened(x)
    axis = p.normalize_axis(node.attributes.get("axis", 0), x.rank)
    slices = p.move_axis(x, axis, 0)
    count = slices.shape[0]
    rows = p.reshape(slices, [count, dims.product(slices.shape[1:])])

    order, position = _lexicographic_order(rows), p.iota(count)
    ordered = p.gather(rows, [order])
    previous = p.gather(ordered, [p.maximum(position - 1, 0)])
    same = p.equal(ordered, previous) | (p.is_nan(ordered) & p.is_nan(previous))
    starts_group = p.equal(position, 0) | p.reduce("maximum", ~same, [1])
    first = p.gather(order, [p.nonzero(starts_group)])
    group = p.cumulative("add", p.cast(starts_group, INT64), 0) - 1
    if not node.attributes["sorted"]:
        by_occurrence = p.argsort(first, first.shape[0], descending=False)
        first = p.gather(first, [by_occurrence])
        group = p.gather(p.scatter(first, [by_occurrence], p.iota(first.shape[0])), [group])
    counts = p.scatter(p.full(first.shape, 0, INT64), [group], p.full([count], 1, INT64), "add")
    return p.gather(x, [first], axis), first, p.scatter(position, [order], group), counts


def _lexicographic_order(rows: Tensor) -> Tensor:
    """The order that sorts the rows, by stable sorts on each column from the last to the first."""
    count, width = rows.shape

    def step(index: Dim, state: list[Tensor]) -> list[Tensor]:
        column = p.gather(p.pick(rows, 1, width - 1 - index), state)
        return [p.gather(state[0], [p.argsort(column, count, descending=False)])]

    return p.repeat(width, step, [p.iota(count)])[0]
