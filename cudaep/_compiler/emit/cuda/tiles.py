"""Matrix products and convolutions on CUDA: tiles of both factors in shared memory, and of the result in registers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cudaep._compiler.emit import summation
from cudaep._compiler.emit.contraction import Contraction, Factor
from cudaep._compiler.emit.cuda.threads import ThreadGroup, count, positions, unrolled
from cudaep._compiler.emit.dialect import StageCode, ThreadMapping
from cudaep._compiler.emit.nest import Axis, Lines, Nest, braced, counting
from cudaep._compiler.lower.matrix_vector import JOIN_BYTES, WORD_BYTES, byte_factors
from cudaep._primitives import dims

_LEAST_SIDE, _MOST_SIDE = 16, 64
_MOST_EACH = 4
"""The threads stand in a rectangle, and each keeps up to so many by so many outputs."""
_STEP_BYTES = 64
_SPARE = 4
"""The elements at the end of each row of a tile, which spread the banks and keep the words aligned."""

STAGING_BYTES = max(2 * _STEP_BYTES * (_MOST_SIDE + _SPARE), JOIN_BYTES)


def _size(axes: Sequence[Axis], expected: int = 0) -> int:
    return math.prod(max(axis.size, min(expected, dims.bounds(axis.extent)[1])) for axis in axes)


def pays(found: Contraction, expected: int = 0) -> bool:
    """Whether a product fills a tile on every side, if its run-time sizes are at least as large as `expected`."""
    rows, columns, depth = (_size(axes, expected) for axes in (found.rows, found.columns, found.depth))
    return min(rows, columns) >= _LEAST_SIDE and depth >= _LEAST_SIDE // 2


def _outputs_each(found: Contraction, lanes: Sequence[int], blocks: int, expected: int) -> list[int]:
    """How many rows and columns a thread keeps, if the threads stand in `lanes`."""
    sizes = _size(found.rows, expected), _size(found.columns, expected)
    each = [max(min(size // n, _MOST_SIDE // n, _MOST_EACH), 1) for size, n in zip(sizes, lanes, strict=True)]
    # Smaller tiles make more of them, for the blocks that would otherwise be idle.
    while max(each) > 2 and _size(found.batch) * math.prod(sizes) < blocks * math.prod([*each, *lanes]):
        each[each.index(max(each))] -= 1
    return each


def tiled(
    nest: Nest, found: Contraction, group: ThreadGroup, single_block: bool, threads: int, blocks: int, expected: int = 0
) -> StageCode:
    """The code in which each block computes whole tiles of the result.

    While it multiplies one step of the depth, the next is on its way into registers. Of 8-bit factors, an element of
    a tile holds four terms.
    """
    kind, itemsize, write = nest.total_type, found.a.value.dtype.itemsize, nest.writer.dim
    step, wide_lanes = _STEP_BYTES // itemsize, 1 << threads.bit_length() // 2
    high, wide = _outputs_each(found, (threads // wide_lanes, wide_lanes), blocks, expected)
    height, width = high * threads // wide_lanes, wide * wide_lanes
    down, across = dims.ceil_divide(count(found.rows), height), dims.ceil_divide(count(found.columns), width)
    tiles = count(found.batch) * down * across
    rows, columns, depth = (write(count(axes)) for axes in (found.rows, found.columns, found.depth))
    in_fours = byte_factors(nest.stage)
    elements = dims.ceil_divide(count(found.depth), 4 if in_fours else 1)

    def moves(name: str, factor: Factor, axes: list[Axis], start: str, side: int) -> tuple[str, Lines, Lines]:
        """A thread's registers for a factor's tile, the loads of the step at `next` into them, and their stores.

        Neighbours load along whichever way the factor is contiguous.
        """
        along_depth, each = factor.stride(found.depth[-1]) == 1, -(-step * side // threads)
        k, j = (f"n % {step}", f"n / {step}") if along_depth else (f"n / {side}", f"n % {side}")
        at, value = nest.at(), factor.value
        text = at.element(factor.access) if value.op == "load" else at.value(value)
        load = [*positions(nest, "own", axes), *positions(nest, "term", found.depth), *at.lines]
        is_inside = "" if step * side % threads == 0 else f"n < {step * side} && "
        which = f"const unsigned n = threadIdx.x % {threads} + u * {threads};"
        is_there = f"if ({is_inside}own < {write(count(axes))} && term < {depth})"
        if in_fours:
            gather = f"next_{name}[u] |= (unsigned)(unsigned char){text} << 8 * byte;"
            one = [f"const long long term = (next + {k}) * 4 + byte;", *braced(is_there, [*load, gather])]
            loads = [which, f"const long long own = {start} + {j};", f"next_{name}[u] = 0;", *unrolled("byte", 4, one)]
        else:
            place = f"const long long own = {start} + {j}, term = next + {k};"
            loads = [which, place, f"next_{name}[u] = 0;", *braced(is_there, [*load, f"next_{name}[u] = {text};"])]
        store = f"if (n < {step * side}) {name}[{k} * {side + _SPARE} + {j}] = next_{name}[u];"
        return f"{kind} next_{name}[{each}];", unrolled("u", each, loads), unrolled("u", each, [which, store])

    def each_output(*body: str) -> Lines:
        return unrolled("r", high, unrolled("c", wide, list(body)))

    def fetch(name: str, each: int, lane: str, side: int) -> tuple[Lines, str]:
        """The lines that take a thread's neighbouring elements of a tile, and the one that `counter` picks."""
        length = math.gcd(each, WORD_BYTES // itemsize)
        word, source = f"Word<{kind}, {length}>", f"{name}[k * {side + _SPARE} + {lane} * {each} + n]"
        load = unrolled("n", each, [f"own_{name}[n / {length}] = *({word} *)&{source};"], length)
        return [f"{word} own_{name}[{each // length}];", *load], f"own_{name}[@ / {length}].at[@ % {length}]"

    a, b = moves("a", found.a, found.rows, "top", height), moves("b", found.b, found.columns, "left", width)
    (fetch_a, own_a), (fetch_b, own_b) = fetch("a", high, "y", height), fetch("b", wide, "x", width)
    own_a, own_b = own_a.replace("@", "r"), own_b.replace("@", "c")
    if in_fours:
        words = (own_a, own_b) if in_fours[0] == found.a.access else (own_b, own_a)
        term = f"totals[r][c] = dot_of_four({', '.join(words)}, totals[r][c]);"
    else:
        term = nest.add_product("totals[r][c]", own_a, own_b, kind)
    # The sums in double leave fewer registers for operands that are fetched ahead.
    unroll = f"#pragma unroll {2 if summation.is_blocked(nest) else 4}"
    multiply = [unroll, *braced(f"for (int k = 0; k < {step}; k++)", fetch_a + fetch_b + each_output(term))]
    sums, total = [], "totals[r][c]"
    if summation.is_blocked(nest):
        aside = each_output("sums[r][c] += totals[r][c], totals[r][c] = 0;")
        multiply += braced(f"if (next % {summation.RUN} == 0)", aside)
        sums, total = [f"double sums[{high}][{wide}] = {{}};"], "sums[r][c] + totals[r][c]"
    sweep = [
        *braced("if (next)", [*a[2], *b[2], "BARRIER;"]),
        *a[1],
        *b[1],
        *braced("if (next)", [*multiply, "BARRIER;"]),
    ]
    at = [*positions(nest, "row", found.rows), *positions(nest, "column", found.columns)]
    store = [
        f"const long long row = top + y * {high} + r, column = left + x * {wide} + c;",
        *braced(f"if (row < {rows} && column < {columns})", [*at, nest.deliver(total)]),
    ]
    tile = [
        f"const long long line = quotient(tile, {write(across)}), item = quotient(line, {write(down)});",
        f"const long long top = (line - item * {write(down)}) * {height};",
        f"const long long left = (tile - line * {write(across)}) * {width};",
        *positions(nest, "item", found.batch),
        f"{kind} totals[{high}][{wide}] = {{}};",
        *sums,
        a[0],
        b[0],
        "#pragma unroll 1",
        *braced(counting("next", f"{write(elements)} + {step}", step=step), sweep),
        *each_output(*store),
    ]
    body = [
        f"{kind} *const a = ({kind} *)staging, *const b = a + {step * (height + _SPARE)};",
        f"const int y = threadIdx.x / {wide_lanes}, x = threadIdx.x % {wide_lanes};",
        *braced(counting("tile", write(tiles), group.block, group.blocks), tile),
    ]
    steps = dims.ceil_divide(elements, step)
    mapping = ThreadMapping(
        tiles * threads, single_block, block=threads, steps=steps * step + 1, barriers=(2 * steps, 0)
    )
    return StageCode(body, mapping=mapping, headers=("products.h",))
