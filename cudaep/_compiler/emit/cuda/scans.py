"""Prefix scans on CUDA. A warp or a block goes along a row in tiles, of which each thread has a few neighbours."""

from __future__ import annotations

from cudaep._compiler.emit.cuda.threads import ONE_BLOCK, ThreadGroup, count, positions
from cudaep._compiler.emit.dialect import StageCode, ThreadMapping
from cudaep._compiler.emit.nest import Axis, Lines, Nest, braced, counting
from cudaep._compiler.emit.scalars import literal, operation, type_name
from cudaep._compiler.lower.expressions import magnitude
from cudaep._compiler.lower.parts import ROWS_TO_FILL_A_GRID, TERMS_PER_THREAD, ChunkedScan, Recurrence
from cudaep._devices import BLOCK_THREADS, WARP
from cudaep._dtypes import FLOATS
from cudaep._primitives import dims

_SHORT_ROW = 16


def group_size(found: Recurrence, group: ThreadGroup) -> int:
    """How many threads share a row or a chunk: one, a warp or a block."""
    longest, rows = dims.bounds(found.chunk)[1], magnitude(found.rows)
    threads = BLOCK_THREADS * (1 if group is ONE_BLOCK else ROWS_TO_FILL_A_GRID)
    # Threads that each go down a column read neighbouring elements.
    if longest <= _SHORT_ROW or (2 * rows >= threads and found.previous.stride(found.axis) != 1):
        return 1
    return WARP if longest <= 2 * TERMS_PER_THREAD * WARP or rows * WARP >= threads else BLOCK_THREADS


def scan(nest: Nest, found: Recurrence, width: int, group: ThreadGroup, single_block: bool) -> StageCode:
    """A recurrence, each of whose rows or chunks `width` threads share."""
    dtype, kind, write = found.term.dtype, type_name(found.term.dtype), nest.writer.dim
    (along,), rows = ([axis for axis in nest.kept if nest.is_serial(axis) == wanted] for wanted in (True, False))
    # Adding -0 changes no float, not even -0.
    identity = literal(1 if found.op == "multiply" else -0.0 if dtype in FLOATS else 0, dtype)
    chunks = Axis(along.number, found.chunks)
    units = count([*rows, chunks])
    if dims.bounds(units * width)[1] <= BLOCK_THREADS:
        group, single_block = ONE_BLOCK, True
    first = nest.at({along.number: "0"}).element(found.previous)
    if dims.bounds(found.length)[0] == 0:
        first = f"start < end ? {first} : {identity}"  # An empty row has no first element.
    body = [
        *positions(nest, "unit", [*rows, chunks]),
        f"const long long start = {along.name} * {write(found.chunk)};",
        f"const long long end = minimum(start + {write(found.chunk)}, {write(found.length)});",
        f"{kind} carry = {first};",
    ]
    if isinstance(found.stage, ChunkedScan):
        take = f"earlier = join(earlier, (&{nest.at().element(found.stage.totals)})[chunk]);"
        body += [f"{kind} earlier = {identity};", *braced(counting("chunk", along.name, "lane", width), [take])]
        body.append(
            f"carry = join(carry, {'block_total' if width == BLOCK_THREADS else 'group_total<32>'}(earlier, join));"
        )
    tile = [
        f"{kind} running[{TERMS_PER_THREAD}], total = {identity};",
        *_each(_term(nest, found, along), "running[k] = total;"),
        f"total = exclusive_scan<{width}>(total, carry, join);",
        *_each([f"{nest.at({along.number: 'at'}).element(nest.stage.targets[0])} = join(total, running[k]);"]),
    ]
    body += braced(counting("tile", "end", "start", width * TERMS_PER_THREAD), tile)
    lines = [
        f"const auto join = []({kind} a, {kind} b) {{ return {operation(found.op, dtype, ['a', 'b'])}; }};",
        f"const int lane = threadIdx.x % {width};",
        *braced(counting("unit", write(units), f"{group.thread} / {width}", f"{group.threads} / {width}"), body),
    ]
    tiles = dims.ceil_divide(found.chunk, width * TERMS_PER_THREAD)
    steps = tiles * (2 * TERMS_PER_THREAD + width.bit_length()) + dims.ceil_divide(found.chunks - 1, width)
    mapping = ThreadMapping(units * width, single_block, block=None, steps=steps)
    if width == BLOCK_THREADS:
        mapping = mapping._replace(block=width, barriers=(2 * (tiles + isinstance(found.stage, ChunkedScan)), 0))
    return StageCode(lines, mapping=mapping, headers=("cuda_scan.h",))


def _term(nest: Nest, found: Recurrence, along: Axis) -> Lines:
    writer = nest.at({along.number: "at"})
    value = writer.value(found.term)
    return [*writer.lines, f"total = join(total, {value});"]


def _each(body: Lines, *after: str) -> Lines:
    """A loop over a thread's places in a tile. It does `body` at those that lie in the row."""
    at = f"const long long at = tile + lane * {TERMS_PER_THREAD} + k;"
    loop = f"for (int k = 0; k < {TERMS_PER_THREAD}; k++)"
    return ["#pragma unroll", *braced(loop, [at, *braced("if (at < end)", body), *after])]
