"""Sums of products in C, with a tile of the result in vector registers. Matrix products and convolutions are such."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from cudaep._compiler.emit import summation
from cudaep._compiler.emit.c.reductions import SIMD
from cudaep._compiler.emit.c.target import Sharing, Target
from cudaep._compiler.emit.contraction import Operand, contraction, gemm
from cudaep._compiler.emit.dialect import StageCode
from cudaep._compiler.emit.nest import Axis, Lines, Nest, braced, counting
from cudaep._compiler.lower.expressions import Access
from cudaep._compiler.program import Slot
from cudaep._dtypes import FLOAT32
from cudaep._primitives import dims

_IN_FLIGHT = 8
"""Independent totals that it takes to keep the multiply-add units busy."""
_MOST_ROWS = 8
_BLAS_SIDE, _BLAS_BYTES = 64, 1 << 21
"""A BLAS repacks its operands on each call. That pays if no side is short and they overflow the second-level cache."""

_STREAMED_BYTES, _STREAMS, _FEW_ROWS = 1 << 20, 8, 32
"""Weights beyond this come from memory. They arrive fastest as a few rows at a time, each read from end to end."""

_CYCLES_PER_STREAMED = 0.6

Make = Callable[[int, Sequence[int]], Lines]


def product(nest: Nest, target: Target) -> StageCode | None:
    if (found := contraction(nest)) is None:
        return None
    for axis in nest.kept:
        strides = {access.stride(axis.number) for access in (found.a, found.b)}
        if found.result.stride(axis.number) == 1 and strides in ({1}, {0, 1}):
            code = _Tiling(nest, target, [found.a, found.b], found.result, axis).code()
            return code._replace(shortcut=blas(nest, _BLAS_SIDE))
    return None


def blas(nest: Nest, least_rows: int) -> tuple[Slot, str, str] | None:
    """The host's `gemm`, if the stage is a product that may be large enough for it."""
    found = contraction(nest)
    if (call := found and gemm(found)) is None:
        return None
    sides, dtype, spell = (call.rows, call.columns, call.depth), call.result.buffer.dtype, nest.speller.dim
    overflows = (call.rows + call.columns) * call.depth * dtype.itemsize >= _BLAS_BYTES
    large = dims.all_of(call.is_valid, call.rows >= least_rows, *(x >= _BLAS_SIDE for x in sides[1:]), overflows)
    if large == 0:
        return None

    def matrix(x: Operand) -> str:
        start = f"&{nest.speller.element(Access(x.buffer, x.offset))} + item * {spell(x.batch_stride)}"
        return f"{start}, {spell(x.row_stride if x.column_stride == 1 else x.column_stride)}"

    slot = Slot.SGEMM if dtype == FLOAT32 else Slot.DGEMM
    forms = ", ".join("AS_IS" if x.column_stride == 1 else "TRANSPOSED" for x in (call.a, call.b))
    operands = f"1, {matrix(call.a)}, {matrix(call.b)}, 0, {matrix(call.result)}"
    arguments = f"ROW_MAJOR, {forms}, {', '.join(map(spell, sides))}, {operands}"
    once = f"((Gemm_{nest.total_type} *)frame[{slot.name}])({arguments});"
    return slot, f"{spell(large)} && frame[{slot.name}]", f"{counting('item', spell(call.batch))} {once}"


def _is_streamed(nest: Nest, factors: list[Access], columns: Axis) -> bool:
    """Whether a few rows meet one large matrix, so that the time goes into reading it."""
    depth, *more = nest.reduced
    weights = [x for x in factors if x.stride(columns.number) != 0]
    if more or len(weights) != 1 or not dims.is_static([depth.extent, columns.extent]):
        return False
    size = weights[0].buffer.dtype.itemsize
    rows = math.prod(axis.size for axis in nest.kept if axis != columns and isinstance(axis.extent, int))
    is_far = depth.size * columns.size * size > _STREAMED_BYTES or not weights[0].buffer.may_move
    return is_far and columns.size * size >= 1024 and rows < _FEW_ROWS


class _Tiling:
    """Vectors run along `columns`. Each is used for several `rows`, where the stage has another axis."""

    def __init__(self, nest: Nest, target: Target, factors: list[Access], result: Access, columns: Axis) -> None:
        self._nest, self._factors, self._result, self._columns = nest, factors, result, columns
        self._lanes = target.lanes(result.buffer.dtype)
        if isinstance(columns.extent, int):
            self._lanes = min(self._lanes, 1 << columns.extent.bit_length() - 1)
        others: list[Axis | None] = [axis for axis in nest.kept if axis != columns]
        self._streams = _is_streamed(nest, factors, columns)
        # Each pass over the result adds a few rows' total to it, so the passes must not be too many.
        self._rows_in_pass = max(_STREAMS, -(-nest.reduced[0].size // summation.LONGEST_UNBLOCKED))
        self._sharing = Sharing(nest, _CYCLES_PER_STREAMED if self._streams else 0.5 / self._lanes, self._streams)
        shapes = [
            (rows, height, width)
            for rows in others or [None]
            for height in range(1, min(_MOST_ROWS, self._length(rows)) + 1)
            for width in range(1, min(math.ceil(columns.size / self._lanes), 16) + 1)
            if height * width + (width if height > 1 else 0) + 2 <= target.registers
        ]
        self._rows, self._height, self._width = min(shapes, key=lambda shape: self._cycles(*shape))

    def _length(self, rows: Axis | None) -> int:
        """A decoder has one row on most trips, where any tile keeps up with memory, but many for its prompt."""
        if rows is None:
            return 1
        return max(rows.size, _FEW_ROWS) if self._streams and not isinstance(rows.extent, int) else rows.size

    def _cycles(self, rows: Axis | None, height: int, width: int) -> float:
        """For each output, in each step of the sum."""
        loads = 0.0
        for factor in self._factors:
            is_vector = factor.stride(self._columns.number) != 0
            count = (width if is_vector else 1) * (height if rows and factor.stride(rows.number) != 0 else 1)
            loads += count * (1 if is_vector else 0.5)
        length = self._length(rows)
        tiles = math.ceil(length / height) * math.ceil(self._columns.size / (width * self._lanes))
        return tiles / length * (max(height * width / 2, loads, _IN_FLIGHT / 2) + loads / 8)

    def code(self) -> StageCode:
        rows, columns, lanes = self._rows, self._columns, self._lanes
        outer = [axis for axis in self._nest.kept if axis not in (rows, columns)]
        self._sharing.choose([columns] if self._streams else [*outer, *([rows] if rows else []), columns])

        def tiles(width: int, starts: Sequence[int]) -> Lines:
            if rows is None:
                return self._tile([0], starts, width)
            return self._cover(rows, [(1, self._height), (1, 1)], lambda _, at: self._tile(at, starts, width))

        body = self._cover(columns, [(lanes, self._width), (lanes, 1), (1, 1)], tiles)
        if self._streams:
            body = braced(counting("top", self._nest.extent(self._nest.reduced[0]), step=self._rows_in_pass), body)
        for axis in reversed(outer):
            body = self._sharing.loop(axis, body)
        return StageCode(body, self._sharing.condition)

    def _cover(self, axis: Axis, sizes: list[tuple[int, int]], make: Make) -> Lines:
        """Tiles of (lanes, count) along `axis`. `make` gets the lanes, and where in the tile each vector starts."""
        lanes, count = sizes[0]
        start, end = self._sharing.bounds(axis, lanes * count)
        if isinstance(axis.extent, int) and not self._streams:
            return self._cover_constant(axis, axis.extent, lanes, count, make)
        lines = [f"long long {axis.name} = {start};"]
        for lanes, count in dict.fromkeys(sizes):
            head = f"for (; {axis.name} + {lanes * count} <= {end}; {axis.name} += {lanes * count})"
            lines += braced(head, make(lanes, range(0, lanes * count, lanes)))
        return braced("", lines)

    def _cover_constant(self, axis: Axis, extent: int, lanes: int, count: int, make: Make) -> Lines:
        """What does not divide steps back and computes some outputs twice, so that no scalar tail is needed."""
        span, at = lanes * count, f"at{axis.number}"
        start, end = self._sharing.bounds(axis, span)
        if lanes == 1:
            body = [f"const long long {axis.name} = minimum({at}, {extent - span});", *make(1, range(count))]
        else:
            # Only the very last vector steps back: the others stay aligned.
            body, rest = [f"const long long {axis.name} = {at};"], extent % span
            if extent >= span:
                body += braced(f"if ({at} < {extent - rest})", make(lanes, range(0, span, lanes)))
            if rest:
                last = [min(offset, rest - lanes) for offset in range(0, rest, lanes)]
                body += braced(f"if ({at} == {extent - rest})", make(lanes, last))
        return braced(counting(at, end, start, span), body)

    def _tile(self, rows: Sequence[int], columns: Sequence[int], lanes: int) -> Lines:
        nest, vector = self._nest, self._vector(lanes)
        *outer, last = nest.reduced
        cells = list(itertools.product(rows, columns))
        ways = 1
        can_split = isinstance(last.extent, int) and not self._streams
        while can_split and last.extent % (2 * ways) == 0 and len(cells) * ways < _IN_FLIGHT:
            ways *= 2

        def element(access: Access, row: int, column: int, way: int = 0) -> str:
            moved = [(self._rows, row), (self._columns, column), (last, way)]
            text = nest.at({axis.number: f"({axis.name} + {by})" for axis, by in moved if axis and by}).element(access)
            return f"*({vector} *)&{text}" if access.stride(self._columns.number) != 0 else text

        def factor(access: Access, cell: tuple[int, int], way: int) -> str:
            text = element(access, *cell, way)
            return text if lanes == 1 or access.stride(self._columns.number) != 0 else f"splat_{vector}({text})"

        totals = {(cell, way): f"sum{k}_{way}" for way in range(ways) for k, cell in enumerate(cells)}
        a, b = self._factors
        step = [nest.add_product(total, factor(a, *at), factor(b, *at), vector) for at, total in totals.items()]
        start = f"{vector} {', '.join(f'{total} = {{0}}' for total in totals.values())};"
        sums = [(element(self._result, *c), " + ".join(totals[c, way] for way in range(ways))) for c in cells]
        if self._streams:
            end = f"minimum(top + {self._rows_in_pass}, {nest.extent(last)})"
            earlier = braced("if (top)", [f"{total} += {result};" for result, total in sums])
            terms = braced(counting(last.name, end, "top"), step) + earlier
        elif summation.is_blocked(nest, ways):
            return self._blocked(lanes, ways, start, step, sums)
        else:
            terms = nest.within(outer, self._innermost(ways, step))
        return [start, *terms, *(f"{result} = {total};" for result, total in sums)]

    def _vector(self, lanes: int) -> str:
        return f"{self._nest.total_type}{lanes if lanes > 1 else ''}"

    def _innermost(self, ways: int, step: Lines) -> Lines:
        last = self._nest.reduced[-1]
        unroll = [f"#pragma GCC unroll {last.extent}"] if isinstance(last.extent, int) and last.extent <= 4 else []
        return unroll + braced(counting(last.name, self._nest.extent(last), step=ways), step)

    def _blocked(self, lanes: int, ways: int, start: str, step: Lines, sums: list[tuple[str, str]]) -> Lines:
        """`sums` has, for each vector of the tile, the result's element and a run's total."""
        nest, size = self._nest, len(sums) * lanes
        *outer, last = nest.reduced
        kept = [f"*({self._vector(lanes)} *)&some[{k}]" for k in range(0, size, lanes)]

        def each(statement: str) -> Lines:
            return [SIMD, f"{counting('k', str(size))} {statement}"]

        def run(loops: Lines) -> Lines:
            stores = [f"{place} = {total};" for place, (_, total) in zip(kept, sums, strict=True)]
            return [start, *loops, *stores, *each("wide[k] += some[k];")]

        if outer and (terms := summation.most_terms([last]) // ways) <= summation.RUN:
            runs = summation.in_runs(nest, outer, self._innermost(ways, step), run, terms)
        else:
            runs = summation.in_runs(nest, nest.reduced, step, run, step=ways)
        results = [f"{result} = {place};" for place, (result, _) in zip(kept, sums, strict=True)]
        arrays = [f"{nest.total_type} some[{size}];", f"double wide[{size}];"]
        return [*arrays, *each("wide[k] = 0;"), *runs, *each("some[k] = wide[k];"), *results]
