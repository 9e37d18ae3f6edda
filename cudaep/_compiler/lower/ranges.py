"""Selects on the index: deciding them from the ranges of a stage's axes, and finding the ranges that decide them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower.expressions import ATOMS, AXES, Access, Expr
from cudaep._compiler.lower.statements import Stage
from cudaep._primitives import Dim, dims

_NUMBERS = {atom: axis for axis, atom in enumerate(ATOMS)}


class Range(NamedTuple):
    """The positions from `start` to just before `end`. `sides` says of some bounds whether it lies below them."""

    start: Dim
    end: Dim
    sides: Mapping[Dim, bool] = {}

    def is_below(self, bound: Dim) -> bool | None:
        """Whether all its positions are below `bound`, or none is. None if that is not known."""
        if bound in self.sides:
            return self.sides[bound]
        return True if (self.end <= bound) is True else False if (bound <= self.start) is True else None

    @property
    def size(self) -> int:
        """Its length, or a guess at it."""
        return e.estimate(self.end - self.start)


Ranges = Mapping[int, Range]
"""By the number of a stage's axis."""


def axes_in(position: Dim) -> list[int]:
    return sorted(_NUMBERS[atom] for atom in dims.symbols(position) if atom in _NUMBERS)


def of_index(index: Sequence[Dim], shape: Sequence[Dim]) -> Ranges:
    """What is known of the axes from `index` being within `shape`."""
    return {k: Range(0, dim) for i, dim in zip(index, shape, strict=True) for k in axes_in(i) if i == AXES[k]}


class Comparison(NamedTuple):
    """`position < bound`, or its opposite if it `is_negated`."""

    position: Dim
    bound: Dim
    is_negated: bool = False

    def select(self, then: Expr, otherwise: Expr) -> Expr:
        return e.if_less(self.position, self.bound, *((otherwise, then) if self.is_negated else (then, otherwise)))


def less(position: Dim, bound: Dim, ranges: Ranges) -> Comparison | bool:
    """Whether `position < bound`, or the comparison that tells. That has a bare axis on the left if it can."""
    if isinstance(known := dims.less(position, bound), bool):
        return known
    axes = axes_in(position)
    if len(axes) != 1 or not isinstance(step := e.stride(position, axes[0]), int):
        return Comparison(position, bound)
    axis, room = AXES[axes[0]], bound - (position - step * AXES[axes[0]])
    cut = dims.ceil_divide(room, step) if step > 0 else -room // -step + 1
    is_below = ranges[axes[0]].is_below(cut) if axes[0] in ranges else None
    return Comparison(axis, cut, step < 0) if is_below is None else is_below == (step > 0)


def select(position: Dim, bound: Dim, below: Expr, otherwise: Expr, ranges: Ranges) -> Expr:
    """An `if_less`, or the arm that `ranges` decide on."""
    holds = less(position, bound, ranges)
    return holds.select(below, otherwise) if isinstance(holds, Comparison) else below if holds else otherwise


def restricted(stage: Stage, ranges: Ranges, moved: Mapping[int, Dim] = {}) -> Stage:
    """The stage with each of the `moved` axes replaced by a formula, and without the selects that `ranges` decide."""
    values = {ATOMS[axis]: formula for axis, formula in moved.items()}

    def move(access: Access) -> Access:
        return access._replace(offset=dims.substitute(access.offset, values))

    def change(node: Expr) -> Expr:
        if node.op == "if_less":
            position, bound, below, otherwise = node.args
            return select(position.data, bound.data, below, otherwise, ranges)
        return e.moved(values, node)

    return stage.rewritten(change, move)


def by_address(stage: Stage, along: int | None = None) -> Stage:
    """The stage with each select between two loads from one buffer made into one load, whose address selects.

    Addresses stay linear only `along` one axis, so this is for the last step before the source.
    """

    def change(node: Expr) -> Expr:
        if node.op != "if_less" or any(arm.op != "load" or arm.args for arm in node.args[2:]):
            return node
        (position, bound), (a, b) = (x.data for x in node.args[:2]), (x.access for x in node.args[2:])
        if a.buffer is not b.buffer or along in (*axes_in(position), *axes_in(a.offset - b.offset)):
            return node
        return e.load(b._replace(offset=b.offset + dims.less(position, bound) * (a.offset - b.offset)))

    return stage.rewritten(change)


def has_selects(stage: Stage) -> bool:
    return any(node.op == "if_less" for node in stage.nodes)


def cuts(stage: Stage) -> dict[int, list[Dim]]:
    """For each axis, the bounds that selects compare it with, in the order that they are expected to have."""
    found: defaultdict[int, dict[Dim, None]] = defaultdict(dict)
    for position, bound, *_ in (node.args for node in stage.nodes if node.op == "if_less"):
        for axis in (k for k in axes_in(position.data) if position.data == AXES[k]):
            found[axis][bound.data] = None
    return {axis: sorted(bounds, key=e.estimate) for axis, bounds in found.items()}


def segments(bounds: Sequence[Dim], extent: Dim) -> list[Range]:
    """The ranges between an axis's cuts, in each of which all are decided.

    They never overlap. If the cuts turn out to have another order, some are empty and leave gaps.
    """
    starts: list[Dim] = [0]
    ends = [extent]
    for early, late in zip(bounds, reversed(bounds), strict=True):
        starts.append(dims.maximum(starts[-1], early))
        ends.insert(0, dims.minimum(ends[0], late))
    pairs = enumerate(zip(starts, ends, strict=True))
    return [Range(*pair, {bound: k <= j for j, bound in enumerate(bounds)}) for k, pair in pairs]


def joined(stage: Stage) -> Stage:
    """The stage with the axes that continue each other joined, which a select on the outer one would prevent."""
    for outer in cuts(stage):
        while (found := _joined(stage, outer)) is not None:
            stage, outer = found
    return stage


def _joined(stage: Stage, outer: int) -> tuple[Stage, int] | None:
    """The stage with `outer` joined into an axis that has no selects, and that axis."""
    offsets = {access.offset for access in (*stage.targets, *stage.loads)}
    for inner, extent in enumerate(stage.extents):
        if inner in cuts(stage) or any(e.stride(x, outer) != e.stride(x, inner) * extent for x in offsets):
            continue

        def change(node: Expr, inner: int = inner, extent: Dim = extent) -> Expr:
            if node.op != "if_less" or node.args[0].data != AXES[outer]:
                return node
            return e.if_less(AXES[outer] * extent + AXES[inner], node.args[1].data * extent, *node.args[2:])

        scaled = stage.rewritten(change)
        indices = (node.data for node in scaled.nodes if node.op == "index")
        if extent != 1 and all(e.stride(x, outer) == e.stride(x, inner) * extent for x in indices):
            extents = list(stage.extents)
            extents[inner], extents[outer] = extent * extents[outer], 1
            return replace(restricted(scaled, {}, {outer: 0}), extents=tuple(extents)), inner
    return None
