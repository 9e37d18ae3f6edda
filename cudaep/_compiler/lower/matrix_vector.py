"""Products of a matrix and a few vectors on a GPU: finding them, and dividing them among blocks and threads.

The vectors are the product's rows, and the matrix has its columns. A block takes some columns over the whole depth.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from cudaep._compiler.lower.expressions import ATOMS, Access, magnitude, walk
from cudaep._compiler.lower.statements import Stage
from cudaep._devices import WARP
from cudaep._dtypes import BOOL, FLOATS, INT8, INT32, UINT8
from cudaep._primitives import Dim, dims
from cudaep._primitives.elementwise import CONVERSIONS

WORD_BYTES, SECTOR_BYTES, _LINE_BYTES = 16, 32, 128
"""The most that a thread loads at once, the least that memory delivers, and what a cache serves in a cycle."""

JOIN_BYTES = 8192
"""The shared memory through which the warps of a block may join their totals."""

LONGEST_UNBLOCKED = 256
"""The most terms that one float total takes."""

IN_A_FACTOR = CONVERSIONS | {"load", "literal"}

_SHORTEST_DEPTH, _FEWEST_TERMS = 16, 1024
_FEW_ROWS, _FEW_ROWS_ON_A_GRID = 15, 64
"""More rows fill square tiles. Up to the second number those would be too few for a grid."""

_MOST_EACH, _MOST_BATCHED = 10, 8
_LOAD_CYCLES, _BARRIER_CYCLES, _BYTES_PER_CYCLE = 300, 50, 24


class MatrixVector(NamedTuple):
    """A stage that multiplies a `matrix` and a few vectors. Axes are given by their numbers in `extents`."""

    extents: dict[int, Dim]
    matrix: Access
    vector: Access
    batch: tuple[int, ...]
    rows: int | None
    columns: int
    depth: int
    total_bytes: int
    in_fours: bool
    """Whether its terms go through `dp4a`."""

    def extent(self, *axes: int | None) -> Dim:
        return dims.product(self.extents[axis] for axis in axes if axis is not None)

    def size(self, *axes: int | None) -> int:
        return max(magnitude(self.extent(*axes)), 1)

    @property
    def lies_along_depth(self) -> bool:
        return self.matrix.stride(self.depth) == 1


class Layout(NamedTuple):
    """How a block's threads share its columns.

    They stand in `row_lanes` by `column_lanes` by `depth_lanes`, with neighbours along the depth or else along the
    columns. In one step a thread multiplies `rows` by `columns` by `depth` terms, and it loads `steps` steps at once.

    Each item of the batch is cut into `tiles` runs of whole `grain`s of columns. With None, each is as wide as can be.
    """

    rows: int
    columns: int
    depth: int
    row_lanes: int
    column_lanes: int
    depth_lanes: int
    along_depth: bool
    steps: int = 1
    tiles: int | None = None
    grain: int = 1
    is_blocked: bool = False
    """Whether a thread's sums may be so long that it must set them aside in double."""
    cycles: float = 0

    @property
    def lanes_in_warp(self) -> int:
        """How many threads of one warp share an output."""
        return min(self.depth_lanes, WARP if self.along_depth else max(WARP // self.column_lanes, 1))


def find(stage: Stage, blocks: int) -> MatrixVector | None:
    """The stage as a matrix-vector product, if it is best done as one on so many blocks."""
    reduction = stage.reduction
    if reduction is None or stage.stores or (reduction.op, reduction.value.op) != ("add", "multiply"):
        return None
    dtype, extents = reduction.value.dtype, stage.collapsed()
    summed = [axis for axis in extents if axis in reduction.axes]
    is_plain = all(node.op in IN_A_FACTOR and node.dtype != BOOL for node in walk([reduction.value]))
    if not (isinstance(reduction.target, Access) and is_plain and len(summed) == 1):
        return None
    if not (dtype in FLOATS or (dtype == INT32 and reduction.is_product)) or any(x.indirect for x in stage.loads):
        return None
    factors = [[node.access for node in walk([x]) if node.op == "load"] for x in reduction.value.args]
    spans = [{axis for axis in extents for x in loads if x.stride(axis) != 0} for loads in factors]
    owns = [sorted(a - b - {*summed}, key=lambda axis: magnitude(extents[axis])) for a, b in (spans, spans[::-1])]
    small, large = sorted(range(2), key=lambda k: math.prod(magnitude(extents[axis]) for axis in owns[k]))
    if not owns[large]:
        return None
    (depth,), columns, rows = summed, owns[large][-1], owns[small][-1] if owns[small] else None
    matrix = next((x for x in factors[large] if 0 not in (x.stride(columns), x.stride(depth))), None)
    vector = next((x for x in factors[small] if x.stride(depth) != 0), None)
    if matrix is None or vector is None or 1 not in (matrix.stride(columns), matrix.stride(depth)):
        return None
    batch = tuple(axis for axis in extents if axis not in (rows, columns, depth))
    in_fours = byte_factors(stage) is not None and extents[depth] % 4 == 0
    found = MatrixVector(extents, matrix, vector, batch, rows, columns, depth, dtype.itemsize, in_fours)
    is_wide = blocks > 1 and found.size(*batch, columns) >= 2 * blocks
    has_few_rows = found.size(*owns[small]) <= (_FEW_ROWS_ON_A_GRID if is_wide else _FEW_ROWS)
    is_deep = found.size(depth) >= _SHORTEST_DEPTH or not isinstance(extents[depth], int)
    return found if has_few_rows and is_deep and found.size(*extents) >= _FEWEST_TERMS else None


def byte_factors(stage: Stage) -> tuple[Access, Access] | None:
    """The unsigned and the signed factor, if a product's terms are those that `dp4a` takes four at a time."""
    assert stage.reduction is not None
    casts = (x.args[0] for x in stage.reduction.value.args if x.op == "cast" and x.dtype == INT32)
    loads = {x.dtype: x.access for x in casts if x.op == "load"}
    return (loads[UINT8], loads[INT8]) if loads.keys() == {UINT8, INT8} else None


def dividing(most: int, *multiples: int) -> int:
    """The largest power of two, up to `most`, that divides all of some numbers."""
    return math.gcd(max(most, 1), *multiples)


def word(access: Access, axis: int, extent: Dim) -> int:
    """How many neighbours along an axis lie in one aligned word. A feed may start anywhere."""
    if access.stride(axis) != 1 or access.buffer.kind == "input":
        return 1
    others = (factor for monomial, factor in dims.terms(access.offset).items() if monomial != (ATOMS[axis],))
    return dividing(WORD_BYTES // access.buffer.dtype.itemsize, *others, *dims.terms(extent).values())


class _Problem(NamedTuple):
    """All that a layout depends on. Sizes that are known only at run time are typical ones."""

    batch: int
    rows: int
    columns: int
    depth: int
    most_depth: int
    has_constant_columns: bool
    along_depth: bool
    matrix_word: int
    vector_word: int
    matrix_bytes: int
    vector_bytes: int
    total_bytes: int
    threads: int
    blocks: int
    is_resident: bool
    in_fours: bool


def layout(found: MatrixVector, threads: int, blocks: int, is_resident: bool = False) -> Layout | None:
    """The quickest layout, if any fits. A resident matrix lies along the depth, with one tile in each block."""
    depth, itemsize = found.extents[found.depth], found.matrix.buffer.dtype.itemsize
    along = found.depth if found.lies_along_depth else found.columns
    problem = _Problem(
        found.size(*found.batch),
        found.size(found.rows),
        found.size(found.columns),
        found.size(found.depth),
        dims.bounds(depth)[1],
        dims.is_static([found.extents[found.columns]]),
        is_resident or found.lies_along_depth,
        dividing(WORD_BYTES // itemsize, int(depth)) if is_resident else word(found.matrix, along, found.extent(along)),
        word(found.vector, found.depth, depth),
        itemsize,
        found.vector.buffer.dtype.itemsize,
        found.total_bytes,
        threads,
        blocks,
        is_resident,
        found.in_fours,
    )
    return _quickest(problem)


def cycles(stage: Stage, threads: int, blocks: int, is_resident: bool = False) -> float | None:
    """The time of the busiest block, if the stage is a matrix-vector product."""
    found = find(stage, blocks)
    chosen = found and layout(found, threads, blocks, is_resident)
    if found is None or chosen is None:
        return None
    streamed = found.size(*found.batch, found.columns, found.depth) * found.matrix.buffer.dtype.itemsize / blocks
    return max(chosen.cycles, streamed / (_BYTES_PER_CYCLE if blocks > 1 and not is_resident else _LINE_BYTES))


@functools.lru_cache(maxsize=256)  # A model's layers ask alike.
def _quickest(problem: _Problem) -> Layout | None:
    priced = (_completed(problem, candidate) for candidate in _candidates(problem))
    return min(filter(None, priced), key=lambda x: x.cycles, default=None)


def _powers(most: int) -> list[int]:
    """The powers of two, up to the first that reaches `most`."""
    return [1 << k for k in range((most - 1).bit_length() + 1)]


def _candidates(problem: _Problem) -> Iterator[Layout]:
    threads, whole = problem.threads, problem.matrix_word
    words = [x for x in _powers(whole) if x >= min(whole, 4)]
    if problem.along_depth:
        shapes = list(itertools.product(range(1, min(_MOST_EACH, problem.columns) + 1), words))
    else:
        shapes = list(itertools.product(words, sorted({1, min(problem.vector_word, 4)})))
    if problem.in_fours:
        shapes = sorted({(columns, max(depth, 4)) for columns, depth in shapes})
    for row_lanes in _powers(min(problem.rows, threads // WARP)):
        for rows in sorted({min(-(-problem.rows // row_lanes), most) for most in (2, 4, 8)}):
            for columns, depth in shapes:
                for column_lanes in _powers(threads // row_lanes):
                    lanes = row_lanes, column_lanes, threads // row_lanes // column_lanes
                    yield Layout(rows, columns, depth, *lanes, problem.along_depth)


def _completed(problem: _Problem, x: Layout) -> Layout | None:
    """A layout with its tiles, its batches and its price, if it fits the registers and shared memory."""
    is_blocked = problem.most_depth > LONGEST_UNBLOCKED * x.depth_lanes
    totals = x.rows * x.columns * (problem.total_bytes // 4 + 2 * is_blocked)
    loaded = -(-x.depth * (x.columns * problem.matrix_bytes + x.rows * max(problem.vector_bytes, 4)) // 4)
    # Half of a thread's registers are left for addresses, and for the variables of the program around the stage.
    spare = (72 if problem.threads <= 512 else 28) - totals
    joined = problem.threads // x.lanes_in_warp * x.rows * x.columns * problem.total_bytes
    if loaded > spare or (x.depth_lanes > x.lanes_in_warp and joined > JOIN_BYTES):
        return None
    tiles, grain = _tiles(problem, x)
    rounds = -(-problem.batch * tiles // problem.blocks)
    if problem.is_resident and rounds > 1:
        return None
    steps = -(-problem.depth // (x.depth_lanes * x.depth))
    passes = -(-steps // min(spare // loaded, _MOST_BATCHED))
    cycles = rounds * -(-problem.rows // (x.rows * x.row_lanes)) * _tile_cycles(problem, x, steps, passes)
    constant_tiles = tiles if problem.has_constant_columns else None
    return x._replace(
        steps=-(-steps // passes), tiles=constant_tiles, grain=grain, is_blocked=is_blocked, cycles=cycles
    )


def _tiles(problem: _Problem, x: Layout) -> tuple[int, int]:
    """As many tiles as keep every block at work to the end, and the columns that no tile's edge may part."""
    width, sector = x.column_lanes * x.columns, SECTOR_BYTES // problem.matrix_bytes
    grain = 1 if x.along_depth else x.columns
    has_sectors = problem.columns % sector == 0 and problem.batch * problem.columns >= problem.blocks * sector
    if not x.along_depth and has_sectors and width >= sector:
        grain = sector
    least = -(-problem.columns // width)
    if not problem.has_constant_columns:
        return least, grain
    rounds = -(-problem.batch * least // problem.blocks)
    return min(problem.columns // grain, max(least, rounds * problem.blocks // problem.batch)), grain


def _tile_cycles(problem: _Problem, x: Layout, steps: int, passes: int) -> float:
    """What a tile takes: the wait for each batch of loads, and then instructions or cache lines, whichever are more."""
    neighbours = min(x.depth_lanes if x.along_depth else x.column_lanes, WARP)
    each = x.depth if x.along_depth else x.columns
    matrix_loads, vector_word = x.columns * x.depth // each, min(x.depth, problem.vector_word)
    vector_loads = x.rows * x.depth // vector_word
    lines = matrix_loads * (WARP // neighbours) * -(-neighbours * each * problem.matrix_bytes // _LINE_BYTES)
    lines += vector_loads * -(-x.lanes_in_warp * x.depth * problem.vector_bytes // _LINE_BYTES)
    outputs, warps = x.rows * x.columns, x.depth_lanes // x.lanes_in_warp
    joining = 4 * (outputs + x.lanes_in_warp.bit_length()) if x.lanes_in_warp > 1 else 0
    instructions = steps * (outputs * x.depth + 2 * (matrix_loads + vector_loads)) + joining + 2 * warps
    waits = passes * _LOAD_CYCLES + (2 * _BARRIER_CYCLES if warps > 1 else 0)
    return waits + instructions + problem.threads // WARP * max(instructions / 4, steps * lines)
