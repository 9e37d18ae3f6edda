"""Stages with selects on the index, in C. Their ranges are split, so that the interior's loops have none."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace

from cudaep._compiler.emit.c.reductions import SIMD, Rows
from cudaep._compiler.emit.c.target import Target, WorkSharing
from cudaep._compiler.emit.nest import Axis, Lines, Nest, braced, counting
from cudaep._compiler.emit.scalars import stored_name
from cudaep._compiler.lower import ranges
from cudaep._compiler.lower.expressions import AXES, magnitude
from cudaep._compiler.lower.ranges import Range
from cudaep._compiler.lower.statements import Stage
from cudaep._primitives import Dim, dims

_MOST_INTERIORS, _FEWEST_LANES = 4, 4
_LEAST_SHARE = 1 / 8
"""A segment with less of an outer axis than this gets no code of its own."""


def row(nest: Nest, inner: Axis, sharing: WorkSharing, target: Target) -> Lines:
    """The loops along `inner`. All the rows at a border share one copy of them, however many axes there are."""
    if nest.stage.scatters:
        return [SIMD, *sharing.loop(inner, nest.point())]
    cuts = ranges.cuts(nest.stage)
    outer = [axis for axis in nest.kept if axis != inner and axis.number in cuts]
    choices = [_long_segments(cuts[axis.number], axis.extent, axis.size * _LEAST_SHARE) for axis in outer]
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
    return lines + braced("else", _split_row(nest, nest.stage, inner, sharing, target))


def _long_segments(cuts: list[Dim], extent: Dim, least: float) -> list[Range]:
    found = ranges.segments(cuts, extent)
    least = min(max(x.size for x in found), least)
    # Of a cut that moves, as a roll's by a run-time shift does, no guess says on which side most points lie.
    return [x for x in found if x.size >= least or (len(cuts) == 1 and not dims.is_static(cuts))]


def _split_row(nest: Nest, stage: Stage, inner: Axis, sharing: WorkSharing, target: Target) -> Lines:
    """One row: vector loops with no selects along it, and the few points between them one by one."""
    lanes = target.vector_bytes // min(access.buffer.dtype.itemsize for access in nest.accesses)
    first, last = sharing.bounds(inner, lanes)

    def loop(piece: Range, is_interior: bool) -> Lines:
        part = nest.doing(ranges.by_address(ranges.restricted(stage, {inner.number: piece}), inner.number))
        length = piece.end - piece.start
        start, end = nest.writer.dim(piece.start), nest.writer.dim(piece.end)
        if length == 0:
            return []
        if first != "0":
            start, end = f"maximum({start}, {first})", f"minimum({end}, {last})"
        elif isinstance(length, int) and length < _FEWEST_LANES:
            return [f"#pragma GCC unroll {_FEWEST_LANES}", *braced(counting(inner.name, end, start), part.point())]
        elif is_interior:
            return _vectors(part, inner, piece, lanes)
        return [*([SIMD] if is_interior else []), *braced(counting(inner.name, end, start), part.point())]

    lines: Lines = []
    done: Dim = 0
    for segment in _long_segments(ranges.cuts(stage).get(inner.number, []), inner.extent, _FEWEST_LANES):
        start = dims.maximum(done, dims.minimum(segment.start, inner.extent))
        end = dims.maximum(start, segment.end)
        lines += loop(Range(done, start), False) + loop(segment._replace(start=start, end=end), True)
        done = end
    return lines + loop(Range(done, inner.extent), False)


def _vectors(nest: Nest, inner: Axis, piece: Range, lanes: int) -> Lines:
    """A loop of whole vectors. Those at its ends overlap their neighbours, which is quicker than single points."""
    (start, end, _), length, text = piece, piece.end - piece.start, nest.writer.dim
    while lanes > _FEWEST_LANES and lanes > piece.size:
        lanes //= 2

    def vector(base: str, body: Lines) -> Lines:
        return [SIMD, *braced(counting("lane", str(lanes)), [f"const long long {inner.name} = {base} + lane;", *body])]

    target = nest.stage.targets[0].offset - AXES[inner.number]
    is_aligned = isinstance(length, int) and length > 2 * lanes and target % lanes == 0
    middle = dims.ceil_divide(start, lanes) * lanes if is_aligned else start
    rest = middle + (end - middle) // lanes * lanes
    ends = [base for base, is_needed in ((start, middle != start), (end - lanes, rest != end)) if is_needed]
    before: Lines = []
    after: Lines = []
    for k, base in enumerate(map(text, ends)):
        # The ends are computed first and stored last, since a stage may overwrite what it reads.
        writer, at = nest.at(), nest.at()
        stores = {f"end{k}_{j}": store for j, store in enumerate(nest.stage.stores)}
        kept = [f"{name}[lane] = {writer.value(store.value)};" for name, store in stores.items()]
        before += [f"{stored_name(store.value.dtype)} {name}[{lanes}];" for name, store in stores.items()]
        before += vector(base, writer.lines + kept)
        after += vector(base, [f"{at.element(store.access)} = {name}[lane];" for name, store in stores.items()])
    whole = braced(counting("base", text(rest), text(middle), lanes), vector("base", nest.point()))
    if isinstance(length, int):
        return braced("", before + whole + after)
    short = braced("else", braced(counting(inner.name, text(end), text(start)), nest.point()))
    return braced(f"if ({text(length)} >= {lanes})", before + whole + after) + short


class _Box(Nest):
    """Some of the points of a reduction to a variable, whose total goes into `whole`."""

    def deliver(self, total: str) -> str:
        return f"{{ const {self.total_type} part = {total}; {self.accumulate('whole', 'part')} }}"


def total(nest: Nest, target: Target) -> Lines:
    """A reduction to a variable, over the interior, over any other long part of an axis, and over the slabs between."""
    stage, boxes = nest.stage, []
    box = {axis: Range(0, extent) for axis, extent in enumerate(stage.extents)}
    for axis, cuts in sorted(ranges.cuts(stage).items()):
        extent, around = stage.extents[axis], dict(box)
        segments = _long_segments(cuts, extent, _LEAST_SHARE * magnitude(extent))
        longest = max(segments, key=lambda x: x.size)
        done: Dim = 0
        for segment in segments:
            start = dims.maximum(done, dims.minimum(segment.start, extent))
            boxes.append(around | {axis: Range(done, start)})
            done = dims.maximum(start, segment.end)
            if segment is longest:
                box[axis] = segment._replace(start=start, end=done)
            else:
                boxes.append(around | {axis: segment._replace(start=start, end=done)})
        boxes.append(around | {axis: Range(done, extent)})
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
