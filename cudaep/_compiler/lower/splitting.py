"""The pass that splits long scans and sorts for a GPU. Barriers or launches then come between the parts as usual.

A scan first totals its chunks, and then scans them side by side. A sort first sorts tiles, and then each pass merges a
few neighbouring runs into one. No run keeps more keys than are asked for, so a selection has less to merge each time.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.parts import (
    ROWS_TO_FILL_A_GRID,
    TERMS_PER_THREAD,
    TILE,
    ChunkedScan,
    Recurrence,
    Runs,
    SortPass,
    room,
)
from cudaep._compiler.lower.places import dense, row_major, temporary
from cudaep._devices import BLOCK_THREADS
from cudaep._dtypes import INT64
from cudaep._primitives import dims

_SHORTEST_CHUNK, _MOST_CHUNKS = TERMS_PER_THREAD * BLOCK_THREADS, 1024
_LONG_ROW = 4 * _SHORTEST_CHUNK

_FEW_WAYS, _MANY_WAYS = 4, 8
_FEW_KEYS = 1 << 16
"""With so few keys a pass costs more than its searches do, so each pass merges more runs."""


def split(program: s.Block) -> None:
    """Rewrite a fused program, before its memory is planned."""
    for statement in program:
        for inner in statement.blocks:
            split(inner)
    program[:] = [part for statement in program for part in _parts(statement)]


def _parts(statement: s.Statement) -> s.Block:
    if isinstance(statement, s.Sort):
        return _in_passes(statement)
    recurrence = Recurrence.find(statement) if isinstance(statement, s.Stage) else None
    return [statement] if recurrence is None else _in_chunks(recurrence)


def _in_chunks(found: Recurrence) -> s.Block:
    """Statements that spread a few long rows over the blocks of a grid. Any other rows are left as they are."""
    stage = found.stage
    if dims.bounds(found.length)[1] <= _LONG_ROW or e.magnitude(found.rows) >= ROWS_TO_FILL_A_GRID:
        return [stage]
    chunk = dims.maximum(dims.ceil_divide(found.length, _MOST_CHUNKS * _SHORTEST_CHUNK), 1) * _SHORTEST_CHUNK
    whole = dims.maximum(found.length - 1, 0) // chunk
    kept = [axis for axis in range(len(stage.extents)) if axis != found.axis]
    shape, number = (*(stage.extents[axis] for axis in kept), whole), e.AXES[len(stage.extents)]
    totals = dense(temporary(found.term.dtype, shape), shape, row_major(len(shape)))
    row = [e.AXES[axis] for axis in kept]
    in_chunk = {e.ATOMS[found.axis]: e.AXES[found.axis] + number * chunk}
    term = e.rewrite([found.term], functools.partial(e.moved, in_chunk))[found.term]
    extents = (*stage.extents[: found.axis], chunk, *stage.extents[found.axis + 1 :], whole)
    total = s.Reduction(found.op, (found.axis,), term, totals.at([*row, number]))
    first, origins = totals.at([*row, 0]), stage.origins
    return [
        s.Reserve(totals.buffer, shape),
        s.Stage(extents, reduction=total, origins=origins),
        ChunkedScan(stage.extents, stage.stores, serial=stage.serial, chunk=chunk, totals=first, origins=origins),
    ]


def _in_passes(sort: s.Sort) -> s.Block:
    """The statements by which a GPU sorts. Rows that fit in a tile need no others."""
    if dims.bounds(sort.length)[1] <= TILE:
        return [sort]
    tiles = SortPass(sort.buffer, sort.source, sort.rows, sort.length, sort.count, origins=sort.origins)
    block: s.Block = []
    runs = _leave_runs(tiles, block)
    if not isinstance(sort.length, int):
        return block + _merge_until_sorted(tiles, runs)
    left = math.ceil(sort.length / TILE)
    most = _MANY_WAYS if dims.bounds(room(sort, TILE))[1] <= _FEW_KEYS else _FEW_WAYS
    while left > most:
        passes = next(n for n in range(2, 64) if most**n >= left)
        ways = next(n for n in range(2, most + 1) if n**passes >= left)
        runs, left = _leave_runs(replace(tiles, given=runs, ways=ways), block), math.ceil(left / ways)
    return [*block, replace(tiles, given=runs, ways=left)]


def _leave_runs(sort: SortPass, block: s.Block) -> Runs:
    """Add to `block` a pass that writes new buffers."""
    shape = (room(sort, sort.span),)
    runs = Runs(sort.span, temporary(sort.source.dtype, shape), temporary(INT64, shape))
    block += [s.Reserve(runs.keys, shape), s.Reserve(runs.positions, shape)]
    block.append(replace(sort, buffer=runs.positions, keys=runs.keys))
    return runs


def _merge_until_sorted(tiles: SortPass, first: Runs) -> s.Block:
    """A loop of passes, for rows whose length is known only at run time."""
    span = e.Variable(INT64, TILE)
    span.symbol = dims.symbol(TILE, _FEW_WAYS * dims.MAX_EXTENT, span)
    body: s.Block = []
    merged = _leave_runs(replace(tiles, given=first._replace(span=span.symbol), ways=_FEW_WAYS), body)
    shape = (room(tiles, merged.span),)
    body += [s.Copy(first.keys, merged.keys, shape), s.Copy(first.positions, merged.positions, shape)]
    body.append(s.Assign([span], [e.index(merged.span)]))
    passes = (math.ceil(e.magnitude(tiles.length) / TILE) - 1).bit_length() // 2 + 1
    return [
        s.Assign([span], [e.index(TILE)]),
        s.While(e.index(span.symbol < tiles.length), body, None, span, None, passes, (), ()),
        s.Copy(tiles.buffer, first.positions, (tiles.rows, tiles.count), origins=tiles.origins),
    ]
