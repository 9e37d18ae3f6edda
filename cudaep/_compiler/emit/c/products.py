"""Matrix products and convolutions in C, with a tile of the result in vector registers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from cudaep._compiler.emit import summation
from cudaep._compiler.emit.c.reductions import SIMD
from cudaep._compiler.emit.c.target import Target, WorkSharing
from cudaep._compiler.emit.contraction import Contraction, Factor, contraction
from cudaep._compiler.emit.dialect import StageCode
from cudaep._compiler.emit.nest import Axis, Lines, Nest, braced, counting
from cudaep._compiler.emit.scalars import ExpressionWriter, stored_name
from cudaep._compiler.lower.expressions import Access, Expr, walk
from cudaep._compiler.lower.matrix_vector import LONGEST_UNBLOCKED
from cudaep._dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS, HALVES, INT32, DType
from cudaep._primitives import dims

_IN_FLIGHT = 8
"""Independent totals that it takes to keep the multiply-add units busy."""
_MOST_ROWS = 8
_SHORTEST_INNER_PRODUCT = 32
_WIDE_TILE, _NARROW_TILE = (5, 4), (4, 2)
"""The sides of a tile of inner products, with 32 vector registers and with 16."""

_STREAMED_BYTES, _STREAMS, _FEW_ROWS = 1 << 20, 8, 32
"""Weights beyond this come from memory. They arrive fastest as a few rows at a time, each read from end to end."""

_CYCLES_PER_STREAMED = 0.6

_SIGNS = {"add": "+", "subtract": "-", "multiply": "*"}

Make = Callable[[int, Sequence[int]], Lines]


def product(nest: Nest, target: Target) -> StageCode | None:
    """The tiled code of a stage, if it is a sum of products whose operands lie to suit."""
    if (found := contraction(nest)) is None:
        return None
    for axis in nest.kept:
        strides = {access.stride(axis.number) for access in nest.stage.loads}
        if found.result.stride(axis.number) == 1 and strides in ({1}, {0, 1}):
            return _Tiling(nest, target, [found.a, found.b], found.result, axis).code()
    is_narrow = any(x.value.op != "load" for x in (found.a, found.b))
    depth, *more = found.depth
    runs_along = found.a.stride(depth) == found.b.stride(depth) == 1 and depth.size >= _SHORTEST_INNER_PRODUCT
    if is_narrow and runs_along and not more and all(x.stride(depth.number) in (0, 1) for x in nest.stage.loads):
        return _inner_products(nest, found, target)
    return None


def _inner_products(nest: Nest, found: Contraction, target: Target) -> StageCode:
    """Tiles with vectors along the sum, for narrow weights that lie so. A tile's rows share each conversion."""
    (depth,), lanes, kind = found.depth, target.lanes(found.result.buffer.dtype), nest.total_type
    vector, extent = f"{kind}{lanes}", nest.extent(depth)
    # The larger factor is read once: its axis goes outside, and is the one that threads divide.
    sides = sorted((group[-1] for group in (found.rows, found.columns) if group), key=lambda axis: -axis.size)
    outer = [axis for axis in nest.kept if axis not in sides]
    sharing = WorkSharing(nest, target, 1 / lanes)
    sharing.choose(outer + sides[:1])

    def tile(counts: Sequence[int]) -> Lines:
        cells, converted = list(itertools.product(*map(range, counts))), dict[str, str]()

        def at(cell: Sequence[int], factor: Factor | None = None) -> ExpressionWriter:
            moved = ((x, by) for x, by in zip(sides, cell, strict=True) if factor is None or factor.stride(x) != 0)
            return nest.at({axis.number: f"({axis.name} + {by})" for axis, by in moved})

        def factors(cell: Sequence[int], width: int) -> list[str]:
            texts = (_converted(x.value, at(cell, x), depth, width) for x in (found.a, found.b))
            return [converted.setdefault(text, f"factor{len(converted)}") for text in texts]

        def step(total: str, width: int) -> Lines:
            converted.clear()
            name = vector if width > 1 else kind
            pairs = enumerate(factors(cell, width) for cell in cells)
            terms = [nest.add_product(f"{total}{k}", a, b, name) for k, (a, b) in pairs]
            return [*(f"const {name} {factor} = ({name}){text};" for text, factor in converted.items()), *terms]

        def each(statement: str) -> Lines:
            return [statement.replace("@", str(k)) for k in range(len(cells))]

        whole, span = nest.writer.dim(depth.extent // lanes * lanes), summation.RUN * lanes
        vectors = braced(counting(depth.name, f"minimum({whole}, run + {span})", "run", lanes), step("sum", lanes))
        run = [*each(f"{vector} sum@ = {{0}};"), *vectors, *each(f"wide@ += sum_{vector}(({kind} *)&sum@);")]
        return [
            *each(f"{'double' if nest.is_float_sum else 'unsigned'} wide@ = 0;"),
            *braced(counting("run", whole, step=span), run),
            *each(f"{kind} rest@ = 0;"),
            *braced(counting(depth.name, extent, whole), step("rest", 1)),
            *(f"{at(x).element(found.result)} = wide{k} + rest{k};" for k, x in enumerate(cells)),
        ]

    def cover(counts: list[int]) -> Lines:
        if len(counts) == len(sides):
            return tile(counts)
        axis, most = sides[len(counts)], (_WIDE_TILE if target.registers >= 32 else _NARROW_TILE)[len(counts)]
        start, end = sharing.bounds(axis, most)
        lines = [f"long long {axis.name} = {start};"]
        for count in [most, 1] if axis.extent % most != 0 else [most]:
            lines += braced(f"for (; {axis.name} + {count} <= {end}; {axis.name} += {count})", cover([*counts, count]))
        return braced("", lines)

    body = cover([])
    for axis in reversed(outer):
        body = sharing.loop(axis, body)
    return StageCode(body, sharing.condition)


def _is_streamed(nest: Nest, factors: list[Factor], columns: Axis) -> bool:
    """Whether a few rows meet one large matrix, so that the time goes into reading it."""
    depth, *more = nest.reduced
    weights = [x.access for x in factors if x.stride(columns) != 0]
    if more or len(weights) != 1 or not dims.is_static([depth.extent, columns.extent]):
        return False
    size = weights[0].buffer.dtype.itemsize
    rows = math.prod(axis.size for axis in nest.kept if axis != columns and isinstance(axis.extent, int))
    is_far = depth.size * columns.size * size > _STREAMED_BYTES or not weights[0].buffer.may_move
    return is_far and columns.size * size >= 1024 and rows < _FEW_ROWS


def _converted(value: Expr, writer: ExpressionWriter, columns: Axis, lanes: int) -> str:
    """A C expression for a converted factor: a vector of its neighbours along `columns`, if it varies along them."""
    if lanes == 1 or all(x.op != "load" or x.access.stride(columns.number) == 0 for x in walk([value])):
        text, lines = writer.value(value), list(writer.lines)
        return f"({{ {' '.join(lines)} {text}; }})"
    kind = f"LANES({stored_name(value.dtype)}, {lanes})"
    if value.op == "load":
        return f"(*({kind} *)&{writer.element(value.access)})"
    args = [_converted(arg, writer, columns, lanes) for arg in value.args]
    if value.op == "cast":
        return _vector_cast(args[0], value.args[0].dtype, value.dtype, lanes)
    # Integer arithmetic is done unsigned, where overflow wraps.
    if value.dtype not in FLOATS:
        unsigned = f"LANES({stored_name(np.dtype(f'u{value.dtype.itemsize}'))}, {lanes})"
        args = [f"({unsigned})(({kind}){{0}} + {arg})" for arg in args]
    return f"({kind})({args[0]} {_SIGNS[value.op]} {args[1]})"


def _vector_cast(text: str, source: DType, target: DType, lanes: int) -> str:
    """A C expression for a vector in another type."""
    if FLOAT16 in (source, target) and FLOAT32 in (source, target):
        return f"{'from' if source == FLOAT16 else 'to'}_float16x{lanes}({text})"
    if source == BFLOAT16:
        return f"(float{lanes})({_vector_cast(text, np.dtype(np.uint16), np.dtype(np.uint32), lanes)} << 16)"
    if target in HALVES:
        wide = text if source == FLOAT32 else _vector_cast(text, source, FLOAT32, lanes)
        return f"TO_BFLOAT16({lanes}, {wide})" if target == BFLOAT16 else _vector_cast(wide, FLOAT32, target, lanes)
    if target in FLOATS and source.itemsize < 4:
        return f"__builtin_convertvector({_vector_cast(text, source, INT32, lanes)}, {stored_name(target)}{lanes})"
    return f"EACH_LANE({stored_name(target)}, {lanes}, ({stored_name(target)}), {text})"


class _Tiling:
    """The tiles of one product.

    Vectors run along `columns`. Each is used for several `rows`, where the stage has another axis.
    """

    def __init__(self, nest: Nest, target: Target, factors: list[Factor], result: Access, columns: Axis) -> None:
        self._nest, self._factors, self._result, self._columns = nest, factors, result, columns
        self._lanes = target.lanes(result.buffer.dtype)
        if isinstance(columns.extent, int):
            self._lanes = min(self._lanes, 1 << columns.extent.bit_length() - 1)
        others: list[Axis | None] = [axis for axis in nest.kept if axis != columns]
        self._streams = _is_streamed(nest, factors, columns)
        # Narrow weights that may be repacked come from the last-level cache, which serves more rows at a time.
        is_cached = any(x.value.op != "load" and x.access.buffer.may_move for x in factors)
        # Each pass over the result adds a few rows' total to it, so the passes must not be too many.
        self._rows_in_pass = max(_STREAMS * (1 + is_cached), -(-nest.reduced[0].size // LONGEST_UNBLOCKED))
        self._sharing = WorkSharing(
            nest, target, _CYCLES_PER_STREAMED if self._streams else 0.5 / self._lanes, self._streams
        )
        shapes = [
            (rows, height, width)
            for rows in others or [None]
            for height in range(1, min(_MOST_ROWS, self._length(rows)) + 1)
            for width in range(1, min(math.ceil(columns.size / self._lanes), 16) + 1)
            if height * width + (width if height > 1 else 0) + 2 <= target.registers
        ]
        self._rows, self._height, self._width = min(shapes, key=lambda shape: self._cycles(*shape))

    def _length(self, rows: Axis | None) -> int:
        """The number of rows to choose a tile for.

        A decoder has one row on most trips, where any tile keeps up with memory, but many for its prompt.
        """
        if rows is None:
            return 1
        return max(rows.size, _FEW_ROWS) if self._streams and not isinstance(rows.extent, int) else rows.size

    def _cycles(self, rows: Axis | None, height: int, width: int) -> float:
        """A tile's cost for each output, in each step of the sum."""
        loads, conversions = 0.0, 0
        for factor in self._factors:
            is_vector = factor.stride(self._columns) != 0
            count = (width if is_vector else 1) * (height if rows and factor.stride(rows) != 0 else 1)
            loads += count * (1 if is_vector else 0.5)
            conversions += count * sum(bool(node.args) for node in walk([factor.value]))
        length = self._length(rows)
        tiles = math.ceil(length / height) * math.ceil(self._columns.size / (width * self._lanes))
        return tiles / length * (max((height * width + conversions) / 2, loads, _IN_FLIGHT / 2) + loads / 8)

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
        """Tiles along an axis of constant extent.

        What does not divide steps back and computes some outputs twice, so that no scalar tail is needed.
        """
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

        def at(row: int, column: int, way: int = 0) -> ExpressionWriter:
            moved = [(self._rows, row), (self._columns, column), (last, way)]
            return nest.at({axis.number: f"({axis.name} + {by})" for axis, by in moved if axis and by})

        def element(access: Access, row: int, column: int, way: int = 0) -> str:
            text = at(row, column, way).element(access)
            return f"*({vector} *)&{text}" if access.stride(self._columns.number) != 0 else text

        converted: dict[str, str] = {}

        def factor(x: Factor, cell: tuple[int, int], way: int) -> str:
            if x.value.op == "load":
                text = element(x.access, *cell, way)
            else:
                # Rows share each converted vector, and columns each converted scalar.
                shared = (
                    cell[0] if self._rows and x.stride(self._rows) != 0 else 0,
                    cell[1] if x.stride(self._columns) != 0 else 0,
                )
                text = _converted(x.value, at(*shared, way), self._columns, lanes)
                text = converted.setdefault(
                    f"({vector}){text}" if lanes > 1 and x.stride(self._columns) != 0 else text,
                    f"factor{len(converted)}",
                )
            return text if lanes == 1 or x.stride(self._columns) != 0 else f"splat_{vector}({text})"

        totals = {(cell, way): f"sum{k}_{way}" for way in range(ways) for k, cell in enumerate(cells)}
        a, b = self._factors
        step = [nest.add_product(total, factor(a, *key), factor(b, *key), vector) for key, total in totals.items()]
        step = [*(f"const __auto_type {name} = {text};" for text, name in converted.items()), *step]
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
        """A tile whose sum is cut into runs.

        `sums` has, for each vector of the tile, the result's element and a run's total.
        """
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
