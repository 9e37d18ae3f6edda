"""Stages with selects on the index, in C. Their ranges are split, so that the interior's loops have none."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace

from cudaep._compiler.emit.c.reductions import SIMD, Rows
from cudaep._compiler.emit.c.target import Target, WorkSharing
from cudaep._compiler.emit.nest import Axis, Lines, Nest, braced, counting
from cudaep._compiler.lower import ranges
from cudaep._compiler.lower.expressions import AXES
from cudaep._compiler.lower.ranges import Range
from cudaep._compiler.lower.statements import Stage
from cudaep._primitives import Dim, Sym, dims

_MOST_INTERIORS = 4
_LEAST_SHARE = 1 / 8
"""A segment with less of its axis than this gets no code of its own."""


def row(nest: Nest, inner: Axis, sharing: WorkSharing, target: Target) -> Lines:
    """The loops along `inner`. All the rows at a border share one copy of them, however many axes there are."""
    cuts = ranges.cuts(nest.stage)
    outer = [axis for axis in nest.kept if axis != inner and axis.number in cuts]
    choices = [_long_segments(cuts[axis.number], axis.extent) for axis in outer]
    if math.prod(map(len, choices)) > _MOST_INTERIORS:
        choices = [[max(found, key=lambda x: x.size)] for found in choices]
    lines: Lines = []
    for interior in itertools.product(*choices):
        chosen = dict(zip(outer, interior, strict=True))
        stage = ranges.restricted(nest.stage, {axis.number: x for axis, x in chosen.items()})
        loops = _split_row(nest, stage, inner, sharing, target)
        if not outer:
            return loops
        tests = (
            f"{nest.writer.dim(x.start)} <= {k.name} && {k.name} < {nest.writer.dim(x.end)}" for k, x in chosen.items()
        )
        lines += braced(f"{'else ' * bool(lines)}if ({' && '.join(tests)})", loops)
    lengths = [sum(x.end - x.start for x in found) for found in choices]
    if all(isinstance(n, int) and n == axis.extent for n, axis in zip(lengths, outer, strict=True)):
        return lines
    return lines + braced("else", _loop(nest, nest.stage, inner, Range(0, inner.extent), sharing, 1))


def _long_segments(cuts: list[Dim], extent: Dim) -> list[Range]:
    found = ranges.segments(cuts, extent)
    least = min(max(x.size for x in found), Range(0, extent).size * _LEAST_SHARE)
    # Of a cut that moves, as a roll's by a run-time shift does, no guess says on which side most points lie.
    return [x for x in found if x.size >= least or (isinstance(x.end - x.start, Sym) and len(cuts) == 1)]


def _split_row(nest: Nest, stage: Stage, inner: Axis, sharing: WorkSharing, target: Target) -> Lines:
    """One row: loops with no selects, and between them whole vectors whose loads are masked."""
    cuts, extent = ranges.cuts(stage).get(inner.number, []), inner.extent
    narrowest = min(access.buffer.dtype.itemsize for access in nest.accesses)
    lanes = target.vector_bytes // narrowest
    has_masks = target.vector_bytes >= (32 if narrowest >= 4 else 64)
    while lanes > target.vector_bytes // 4 and inner.size < 2 * lanes:
        lanes //= 2
    is_short = isinstance(extent, int) and extent < 2 * lanes
    grain = lanes if has_masks and cuts and not is_short else 1
    pieces: list[Range] = []
    done: Dim = 0
    for segment in _long_segments(cuts, extent):
        start = dims.minimum(dims.maximum(done, dims.ceil_divide(segment.start, grain) * grain), extent)
        end = dims.maximum(start, segment.end // grain * grain)
        if start != end:
            pieces += [Range(done, start), segment._replace(start=start, end=end)]
            done = end
    if stage.writes.isdisjoint(stage.reads):
        # Doing some points twice is quicker than doing the last few one by one.
        done = dims.maximum(extent - dims.ceil_divide(extent - done, grain) * grain, 0)
    return [
        line
        for piece in (*pieces, Range(done, extent))
        if piece.start != piece.end
        for line in _loop(nest, ranges.restricted(stage, {inner.number: piece}), inner, piece, sharing, lanes)
    ]


def _loop(nest: Nest, stage: Stage, inner: Axis, piece: Range, sharing: WorkSharing, grain: int) -> Lines:
    start, end = nest.writer.dim(piece.start), nest.writer.dim(piece.end)
    if (part := sharing.bounds(inner, grain))[0] != "0":
        start, end = f"maximum({start}, {part[0]})", f"minimum({end}, {part[1]})"
    return [SIMD, *braced(counting(inner.name, end, start), nest.doing(stage).point())]


class _Box(Nest):
    """Some of the points of a reduction to a variable, whose total goes into `whole`."""

    def deliver(self, total: str) -> str:
        return f"{{ const {self.total_type} part = {total}; {self.accumulate('whole', 'part')} }}"


def total(nest: Nest, target: Target) -> Lines:
    """A reduction to a variable, over the interior and over two slabs for each axis that has a border."""
    stage, boxes = nest.stage, []
    box = {axis: Range(0, extent) for axis, extent in enumerate(stage.extents)}
    for axis, cuts in sorted(ranges.cuts(stage).items()):
        extent = stage.extents[axis]
        longest = max(ranges.segments(cuts, extent), key=lambda x: x.size)
        start = dims.minimum(longest.start, extent)
        end = dims.maximum(start, longest.end)
        boxes += [box | {axis: Range(0, start)}, box | {axis: Range(end, extent)}]
        box[axis] = longest._replace(start=start, end=end)
    lines = [f"{nest.total_type} whole = {nest.identity};"]
    for found in (box, *boxes):
        if all(x.start != x.end for x in found.values()):
            part = _Box(_within(stage, found), nest.writer)
            long = [axis for axis in part.reduced if axis.size >= 4] or part.reduced
            lines += braced("", Rows(part, long[-1] if long else None, target).one())
    return [*lines, nest.deliver("whole")]


def _within(stage: Stage, box: Mapping[int, Range]) -> Stage:
    moved = ranges.restricted(ranges.restricted(stage, box), {}, {k: AXES[k] + x.start for k, x in box.items()})
    return replace(moved, extents=tuple(x.end - x.start for x in box.values()))
