"""Products on CUDA: the choice of their code, and that of a matrix times a few vectors."""

from __future__ import annotations

from cudaep._compiler.emit import summation
from cudaep._compiler.emit.contraction import contraction
from cudaep._compiler.emit.cuda import reductions, tiles
from cudaep._compiler.emit.cuda.threads import ONE_BLOCK, WHOLE_GRID, ThreadGroup, count, positions, unrolled
from cudaep._compiler.emit.dialect import StageCode, ThreadMapping
from cudaep._compiler.emit.nest import Axis, Lines, Nest, braced, counting
from cudaep._compiler.emit.scalars import stored_name
from cudaep._compiler.lower import matrix_vector
from cudaep._compiler.lower.expressions import Access
from cudaep._compiler.lower.matrix_vector import Layout, MatrixVector
from cudaep._compiler.lower.residency import Fill, Resident, Slice
from cudaep._devices import BLOCK_THREADS
from cudaep._primitives import Dim, Sym, dims

_FILLED_AT_ONCE = 8

_MOST_ROWS_OF_STEP, _PASSES_WORTH_TILES, _ROWS_OF_PROMPT = 16, 16, 128
"""A product that is laid out for a step's rows passes over its matrix again and again when it is given a prompt."""


def to_tensor(nest: Nest, group: ThreadGroup, single_block: bool, threads: int, multiprocessors: int) -> StageCode:
    """A reduction with many outputs: as a matrix-vector product, in tiles, or else a term at a time."""
    resident = nest.stage.slice if isinstance(nest.stage, Resident) else None
    if resident is not None:
        group, single_block, multiprocessors = WHOLE_GRID, False, resident.multiprocessors
    blocks = 1 if group is ONE_BLOCK else multiprocessors
    found = matrix_vector.find(nest.stage, blocks)
    layout = found and matrix_vector.layout(found, threads, blocks, resident is not None)
    if found is not None and layout is not None:
        assert resident is None or resident.tiles == layout.tiles
        product = _Product(nest, found, layout, resident)
        code = product.code(group)
        is_long = blocks > 1 and resident is None and _is_long(found, layout)
        if isinstance(is_long, Sym) and (square := contraction(nest)) and tiles.pays(square, _ROWS_OF_PROMPT):
            tiled = tiles.tiled(nest, square, group, single_block, threads, blocks, _ROWS_OF_PROMPT)
            code = [*braced(f"if ({nest.writer.dim(is_long)})", tiled.body), *braced("else", code)]
        return StageCode(code, mapping=product.mapping(single_block, threads), headers=("products.h",))
    if (square := contraction(nest)) is not None and tiles.pays(square):
        return tiles.tiled(nest, square, group, single_block, threads, blocks)
    return reductions.to_tensor(nest, group, single_block, threads, blocks)


def _is_long(found: MatrixVector, layout: Layout) -> Dim:
    """Whether a product that typically has a step's rows has so many that tiles are quicker."""
    enough = min(_PASSES_WORTH_TILES * layout.rows * layout.row_lanes, _ROWS_OF_PROMPT)
    return found.size(found.rows) <= _MOST_ROWS_OF_STEP and found.extent(found.rows) >= enough


def _batch(found: MatrixVector) -> list[Axis]:
    return [Axis(number, found.extents[number]) for number in found.batch]


def _tile(nest: Nest, found: MatrixVector, across: int, grain: int) -> Lines:
    """The item of the batch that `tile` belongs to, and its columns from `left` up to `right`."""
    grains = int(found.extents[found.columns]) // grain
    kind = "unsigned" if grains * (across + 1) < 2**32 else "long long"
    return [
        f"const long long item = {f'quotient(tile, {across})' if found.batch else 0};",
        *positions(nest, "item", _batch(found)),
        f"const {kind} part = tile - item * {across};",
        f"const long long left = part * {grains} / {across} * {grain}LL;",
        f"const long long right = (part + 1) * {grains} / {across} * {grain}LL;",
    ]


def _slice(found: MatrixVector, place: Slice) -> str:
    kind = stored_name(found.matrix.buffer.dtype)
    return f"{kind} *const slice = ({kind} *)(shared + {place.offset});"


def fill(nest: Nest) -> StageCode:
    """The code in which each block copies its columns of a matrix into shared memory."""
    assert isinstance(nest.stage, Fill)
    found, place = nest.stage.product, nest.stage.slice
    depth, width = found.size(found.depth), -(-found.size(found.columns) // place.tiles)
    column, term = (f"n / {depth}", f"n % {depth}") if found.lies_along_depth else (f"n % {width}", f"n / {width}")
    axes = {number: f"i{number}" for number in found.batch} | {found.columns: "(left + column)", found.depth: "term"}

    def each(statement: str) -> Lines:
        lines = [
            f"const long long n = first + u * THREADS, column = (unsigned){column}, term = (unsigned){term};",
            f"if (n < {width * depth} && left + column < right) {statement}",
        ]
        return unrolled("u", _FILLED_AT_ONCE, lines)

    batch = [
        f"{stored_name(found.matrix.buffer.dtype)} held[{_FILLED_AT_ONCE}];",
        *each(f"held[u] = {nest.writer.at(axes).element(found.matrix)};"),
        *each(f"slice[column * {depth} + term] = held[u];"),
    ]
    loop = counting("first", str(width * depth), "threadIdx.x", f"{_FILLED_AT_ONCE} * THREADS")
    body = ["const long long tile = blockIdx.x;", _slice(found, place), *_tile(nest, found, place.tiles, 1)]
    blocks = found.size(*found.batch) * place.tiles
    mapping = ThreadMapping(blocks * BLOCK_THREADS, False, block=None, steps=-(-width * depth // BLOCK_THREADS))
    return StageCode(braced(f"if (blockIdx.x < {blocks})", body + braced(loop, batch)), mapping=mapping)


class _Product:
    """The code of a matrix-vector product.

    A thread's terms are counted by `u` for the step, and by `r`, `c` and `d` for the row, the column and the depth.
    """

    def __init__(self, nest: Nest, found: MatrixVector, layout: Layout, resident: Slice | None) -> None:
        self._nest, self._found, self._layout, self._resident = nest, found, layout, resident
        self._rows, self._columns, self._depth = (found.extent(x) for x in (found.rows, found.columns, found.depth))
        self._across = layout.tiles or dims.ceil_divide(self._columns, layout.column_lanes * layout.columns)
        self._tiles: Dim = count(_batch(found)) * self._across
        self._outputs, self._stride = layout.rows * layout.columns, layout.depth_lanes * layout.depth

    def mapping(self, single_block: bool, threads: int) -> ThreadMapping:
        x = self._layout
        passes = dims.ceil_divide(self._rows, x.rows * x.row_lanes)
        steps = passes * (dims.ceil_divide(self._depth, self._stride) + 1)
        barriers = 2 * passes if x.depth_lanes > x.lanes_in_warp else 0
        return ThreadMapping(self._tiles * threads, single_block, block=threads, steps=steps, barriers=(barriers, 0))

    def code(self, group: ThreadGroup) -> Lines:
        nest, x, write = self._nest, self._layout, self._nest.writer.dim
        near, far = ("depth", "column") if x.along_depth else ("column", "depth")
        nearest = x.depth_lanes if x.along_depth else x.column_lanes
        rows = [
            f"const long long row = top + row_lane * {x.rows}, column = left + column_lane * {x.columns};",
            f"{nest.total_type} totals[{self._outputs}] = {{}};",
            *braced(f"if (row < {write(self._rows)} && column < right)", self._sums()),
            *self._joined(),
        ]
        tile = [*self._edges(), *braced(counting("top", write(self._rows), step=x.rows * x.row_lanes), rows)]
        return [
            reductions.join(nest),
            *([] if self._resident is None else [_slice(self._found, self._resident)]),
            f"const int {near}_lane = threadIdx.x % {nearest};",
            f"const int {far}_lane = threadIdx.x / {nearest} % {x.depth_lanes * x.column_lanes // nearest};",
            f"const int row_lane = {f'threadIdx.x / {x.depth_lanes * x.column_lanes}' if x.row_lanes > 1 else 0};",
            *braced(counting("tile", write(self._tiles), group.block, group.blocks), tile),
        ]

    def _edges(self) -> Lines:
        nest, x, write = self._nest, self._layout, self._nest.writer.dim
        if x.tiles is not None:
            return _tile(nest, self._found, x.tiles, x.grain)
        width = x.column_lanes * x.columns
        return [
            f"const long long item = quotient(tile, {write(self._across)});",
            *positions(nest, "item", _batch(self._found)),
            f"const long long left = (tile - item * {write(self._across)}) * {width};",
            f"const long long right = minimum(left + {width}, {write(self._columns)});",
        ]

    def _sums(self) -> Lines:
        """The loop over a thread's share of the depth."""
        x, depth = self._layout, self._nest.writer.dim(self._depth)
        first, step = f"depth_lane * {x.depth}", self._stride * x.steps
        if not (x.is_blocked and self._nest.is_float_sum):
            return ["#pragma unroll 1", *braced(counting("term", depth, first, step), self._pass())]
        span = max(summation.RUN // (x.steps * x.depth), 1) * step
        run = [
            "#pragma unroll 1",
            *braced(counting("term", f"minimum({depth}, run + {span})", "run", step), self._pass()),
            *unrolled("n", self._outputs, ["wide[n] += totals[n], totals[n] = 0;"]),
        ]
        return [
            f"double wide[{self._outputs}] = {{}};",
            *braced(counting("run", depth, first, span), run),
            *unrolled("n", self._outputs, ["totals[n] = wide[n];"]),
        ]

    def _pass(self) -> Lines:
        """A batch of steps. All its loads come first, so that they are in flight together."""
        nest, x, reduction = self._nest, self._layout, self._nest.stage.reduction
        assert reduction is not None
        is_whole = x.steps == 1 or self._depth % (self._stride * x.steps) == 0
        exists = "true" if is_whole else f"u == 0 || term + u * {self._stride} < {nest.writer.dim(self._depth)}"
        at, held, arrays, loads = nest.at(), {}, [], []
        for k, access in enumerate(nest.stage.loads):
            array, load, held[access] = self._loaded(access, f"in{k}")
            arrays.append(array)
            loads += load
        at.held, total = held, f"totals[r * {x.columns} + c]"
        if self._found.in_fours and (factors := matrix_vector.byte_factors(nest.stage)):
            gather = [f"word{k} |= (unsigned)(unsigned char){held[x]} << 8 * j;" for k, x in enumerate(factors)]
            words = ["unsigned word0 = 0, word1 = 0;", *unrolled("j", 4, ["const int d = four + j;", *gather])]
            term, counter, step = [*words, f"{total} = dot_of_four(word0, word1, {total});"], "four", 4
        else:
            a, b = map(at.value, reduction.value.args)
            term, counter, step = [*at.lines, nest.add_product(total, a, b, nest.total_type)], "d", 1
        terms = unrolled(counter, x.depth, unrolled("r", x.rows, unrolled("c", x.columns, term)), step)
        # A step beyond the depth loads the first one again, which takes no branch.
        loads.insert(
            0, f"const long long start = {'' if is_whole else f'!({exists}) ? term : '}term + u * {self._stride};"
        )
        return [
            *arrays,
            *unrolled("u", x.steps, loads),
            *unrolled("u", x.steps, terms if is_whole else braced(f"if ({exists})", terms)),
        ]

    def _loaded(self, access: Access, name: str) -> tuple[str, Lines, str]:
        """The array that holds a load's elements, the lines that fill it in one step, and its element in a term."""
        nest, found, x = self._nest, self._found, self._layout
        is_resident = self._resident is not None and access == found.matrix
        # What lies beyond an edge is computed as the last row or column, and not stored.
        last_row = nest.writer.dim(self._rows - 1)
        row = "(row + r)" if self._rows % x.rows == 0 else f"minimum(row + r, {last_row})"
        column = "minimum(column + c, right - 1)" if x.along_depth and x.columns > 1 else "(column + c)"
        sides = [("r", found.rows, x.rows, row), ("c", found.columns, x.columns, column)]
        sides.append(("d", found.depth, x.depth, "(start + d)"))
        places, loops, length, lane = {}, [], 1, "0"
        for counter, axis, each, place in sides:
            if axis is not None and access.stride(axis) != 0:
                if is_resident:
                    width = each if counter == "d" else 1
                else:
                    may_join = length == 1 and counter in ("d" if x.along_depth else "cd")
                    width = min(each, matrix_vector.word(access, axis, found.extents[axis])) if may_join else 1
                places[axis] = place
                loops.append((counter, each, width))
                length, lane = (width, f"{counter} % {width}") if width > 1 else (length, lane)
        kind = f"Word<{stored_name(access.buffer.dtype)}, {length}>"
        source = (
            f"slice[({column} - left) * {self._depth} + start + d]" if is_resident else nest.at(places).element(access)
        )
        element = f"{name}[u]" + "".join(f"[{n} / {width}]" if width > 1 else f"[{n}]" for n, _, width in loops)
        lines = [f"{element} = *({kind} *)&{source};"]
        for counter, each, width in reversed(loops):
            lines = unrolled(counter, each, lines, width)
        lengths = "".join(f"[{each // width}]" for _, each, width in loops)
        return f"{kind} {name}[{x.steps}]{lengths};", lines, f"{element}.at[{lane}]"

    def _joined(self) -> Lines:
        """The lines that join the totals along the depth, within each warp and then between them, and store them."""
        x, outputs, kind = self._layout, self._outputs, self._nest.total_type
        nearest, warps = 1 if x.along_depth else x.column_lanes, x.depth_lanes // x.lanes_in_warp
        lines = [
            f"int first = 0, count = {outputs};",
            f"scatter_totals<{outputs}, {nearest * x.lanes_in_warp // 2}, {nearest}>(totals, first, count, join);",
        ]

        def each(body: Lines) -> Lines:
            return unrolled("n", -(-outputs // x.lanes_in_warp), braced("if (n < count)", body))

        if warps == 1:
            return lines + each(self._stored("row", "column", "(first + n)", "totals[n]"))
        size, lane = x.row_lanes * x.column_lanes * outputs, f"(row_lane * {x.column_lanes} + column_lane)"
        row = f"top + n / {x.column_lanes * outputs} * {x.rows}"
        column = f"left + n / {outputs} % {x.column_lanes} * {x.columns}"
        total = [
            f"{kind} total = parts[n];",
            *unrolled("warp", warps - 1, [f"total = join(total, parts[(warp + 1) * {size} + n]);"]),
            *self._stored(row, column, f"(n % {outputs})", "total"),
        ]
        return [
            *lines,
            f"{kind} *const parts = ({kind} *)staging;",
            *each([f"parts[depth_lane / {x.lanes_in_warp} * {size} + {lane} * {outputs} + first + n] = totals[n];"]),
            "BARRIER;",
            *braced(f"for (unsigned n = threadIdx.x; n < {size}; n += THREADS)", total),
            "BARRIER;",
        ]

    def _stored(self, row: str, column: str, cell: str, total: str) -> Lines:
        """The store of one of the outputs of the thread whose first is at a row and a column."""
        found, x = self._found, self._layout
        down, across = "down" if found.rows is None else f"i{found.rows}", f"i{found.columns}"
        return [
            f"const long long {down} = {row} + {cell} / {x.columns}, {across} = {column} + {cell} % {x.columns};",
            f"if ({down} < {self._nest.writer.dim(self._rows)} && {across} < right) {self._nest.deliver(total)}",
        ]
