"""Matrix products and convolutions on CUDA: tiles of both factors in shared memory, and of the result in registers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cudaep._compiler.emit import summation
from cudaep._compiler.emit.contraction import Contraction, Factor
from cudaep._compiler.emit.cuda.threads import ONE_BLOCK, ThreadGroup, count, positions
from cudaep._compiler.emit.dialect import StageCode, ThreadMapping
from cudaep._compiler.emit.nest import Axis, Lines, Nest, braced, counting
from cudaep._devices import BLOCK_THREADS
from cudaep._primitives import dims

_SIDE = math.isqrt(BLOCK_THREADS)
"""The threads stand in a square, and each keeps up to `_MOST_EACH` by `_MOST_EACH` outputs."""
_MOST_EACH = 4
_STEP_BYTES = 64
_TILES_TO_FILL_A_GRID = 128

STAGING_BYTES = 2 * _STEP_BYTES * (_SIDE * _MOST_EACH + 1)


def _size(axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def pays(found: Contraction) -> bool:
    """Whether a product is large enough on every side to fill a tile."""
    return min(_size(found.rows), _size(found.columns)) >= _SIDE and _size(found.depth) >= _SIDE // 2


def _outputs_each(found: Contraction, group: ThreadGroup) -> tuple[int, int]:
    sizes = _size(found.rows), _size(found.columns)
    each = [min(size // _SIDE, _MOST_EACH) for size in sizes]
    # Smaller tiles make more of them, for the blocks that would otherwise be idle.
    while group is not ONE_BLOCK and max(each) > 2:
        if _size(found.batch) * math.prod(sizes) >= _TILES_TO_FILL_A_GRID * math.prod(each) * BLOCK_THREADS:
            break
        each[each.index(max(each))] -= 1
    return each[0], each[1]


def tiled(nest: Nest, found: Contraction, group: ThreadGroup, single_block: bool) -> StageCode:
    """The code in which each block computes whole tiles of the result."""
    kind, step, write = nest.total_type, _STEP_BYTES // found.result.buffer.dtype.itemsize, nest.writer.dim
    high, wide = _outputs_each(found, group)
    height, width = high * _SIDE, wide * _SIDE
    down, across = dims.ceil_divide(count(found.rows), height), dims.ceil_divide(count(found.columns), width)
    tiles = count(found.batch) * down * across
    rows, columns, depth = (write(count(axes)) for axes in (found.rows, found.columns, found.depth))

    def fill(name: str, factor: Factor, axes: list[Axis], start: str, side: int) -> Lines:
        """The loop that loads a factor's tile.

        Neighbours load along whichever way the factor is contiguous. An odd pitch spreads the banks.
        """
        along_depth = factor.stride(found.depth[-1]) == 1
        k, j = (f"n % {step}", f"n / {step}") if along_depth else (f"n / {side}", f"n % {side}")
        at, value = nest.at(), factor.value
        text = at.element(factor.access) if value.op == "load" else at.value(value)
        load = [
            *positions(nest, "own", axes),
            *positions(nest, "term", found.depth),
            *at.lines,
            f"factor = {text};",
        ]
        body = [
            f"const long long own = {start} + {j}, term = base + {k};",
            f"{kind} factor = 0;",
            *braced(f"if (own < {write(count(axes))} && term < {depth})", load),
            f"{name}[{k} * {side + 1} + {j}] = factor;",
        ]
        return braced(f"for (int n = threadIdx.x; n < {step * side}; n += THREADS)", body)

    def unrolled(name: str, times: int, body: Lines) -> Lines:
        return ["#pragma unroll", *braced(f"for (int {name} = 0; {name} < {times}; {name}++)", body)]

    def each_output(*body: str) -> Lines:
        return unrolled("r", high, unrolled("c", wide, list(body)))

    factors = f"a[k * {height + 1} + y + r * {_SIDE}]", f"b[k * {width + 1} + x + c * {_SIDE}]"
    sweep = [
        *fill("a", found.a, found.rows, "top", height),
        *fill("b", found.b, found.columns, "left", width),
        "BARRIER;",
        "#pragma unroll 4",
        *braced(f"for (int k = 0; k < {step}; k++)", each_output(nest.add_product("totals[r][c]", *factors, kind))),
        "BARRIER;",
    ]
    terms, total = braced(counting("base", depth, step=step), sweep), "totals[r][c]"
    if summation.is_blocked(nest):
        run = braced(counting("base", f"minimum({depth}, run + {summation.RUN})", "run", step), sweep)
        run += each_output("sums[r][c] += totals[r][c], totals[r][c] = 0;")
        terms = [f"double sums[{high}][{wide}] = {{}};", *braced(counting("run", depth, step=summation.RUN), run)]
        total = "sums[r][c]"
    at = [*positions(nest, "row", found.rows), *positions(nest, "column", found.columns)]
    store = [
        f"const long long row = top + y + r * {_SIDE}, column = left + x + c * {_SIDE};",
        *braced(f"if (row < {rows} && column < {columns})", [*at, nest.deliver(total)]),
    ]
    tile = [
        f"const long long line = quotient(tile, {write(across)}), item = quotient(line, {write(down)});",
        f"const long long top = (line - item * {write(down)}) * {height};",
        f"const long long left = (tile - line * {write(across)}) * {width};",
        *positions(nest, "item", found.batch),
        f"{kind} totals[{high}][{wide}] = {{}};",
        *terms,
        *each_output(*store),
    ]
    body = [
        f"{kind} *const a = ({kind} *)staging, *const b = a + {step * (height + 1)};",
        f"const int y = threadIdx.x / {_SIDE}, x = threadIdx.x % {_SIDE};",
        *braced(counting("tile", write(tiles), group.block, group.blocks), tile),
    ]
    return StageCode(body, mapping=ThreadMapping(tiles * BLOCK_THREADS, single_block))
