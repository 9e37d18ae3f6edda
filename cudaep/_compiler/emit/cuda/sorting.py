"""Sorting on CUDA: each pass is a call of a function in cuda_sort.h."""

from __future__ import annotations

from cudaep._compiler.emit.cuda.threads import ONE_BLOCK, WHOLE_GRID
from cudaep._compiler.emit.dialect import StageCode, ThreadMapping
from cudaep._compiler.emit.scalars import ExpressionWriter, type_name
from cudaep._compiler.lower import parts
from cudaep._compiler.lower.expressions import Access, Buffer, magnitude
from cudaep._compiler.lower.statements import Sort
from cudaep._devices import WARP
from cudaep._primitives import dims


def sort(sort: Sort, writer: ExpressionWriter, strategy: str) -> StageCode:
    """One pass of a sort, or all of one whose rows each fit in a tile."""

    def address(buffer: Buffer | None) -> str:
        return "nullptr" if buffer is None else f"&{writer.element(Access(buffer, 0))}"

    group, kind = ONE_BLOCK if strategy == "block" else WHOLE_GRID, type_name(sort.source.dtype)
    keys, given, ways = (sort.keys, sort.given, sort.ways) if isinstance(sort, parts.SortPass) else (None, None, 1)
    arguments = [group.block, group.blocks, *map(writer.dim, (sort.rows, sort.length, sort.count))]
    arguments += [address(keys), address(sort.buffer)]
    if given is None:
        assert keys is not None or dims.bounds(sort.length)[1] <= parts.TILE, "a long sort must be split first"
        call = f"sort_tiles<{kind}>({', '.join(arguments)}, {address(sort.source)});"
        mapping = _of_tiles(sort, group is ONE_BLOCK)
    else:
        arguments += [address(given.keys), address(given.positions), writer.dim(given.span)]
        call = f"merge_runs<{kind}, {ways}>({', '.join(arguments)});"
        probes = ways * magnitude(dims.minimum(sort.count, given.span)).bit_length()
        mapping = ThreadMapping(parts.room(sort, given.span), group is ONE_BLOCK, block=None, steps=probes)
    return StageCode([call], mapping=mapping, headers=("cuda_sort.h",))


def _of_tiles(sort: Sort, single_block: bool) -> ThreadMapping:
    """The threads of a bitonic network, whose steps are its exchanges. Those between warps take two barriers."""
    levels = (min(dims.bounds(sort.length)[1], parts.TILE) - 1).bit_length()
    lanes = 1 << levels if isinstance(sort.length, int) else dims.minimum(2 * sort.length, parts.TILE)
    threads = sort.rows * dims.ceil_divide(sort.length, parts.TILE) * lanes
    across = max(levels - (WARP - 1).bit_length(), 0)
    return ThreadMapping(threads, single_block, steps=levels * (levels + 1) // 2, barriers=(across * (across + 1), 0))
