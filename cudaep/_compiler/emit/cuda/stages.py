"""Elementwise stages and reductions on CUDA, as loops strided over a group of threads.

Neighbouring threads take neighbouring elements, 16 bytes each where they can. In a reduction threads gather terms, warp
shuffles join them, and shared memory joins the warps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cudaep._compiler.emit import summation
from cudaep._compiler.emit.dialect import Barrier, StageCode, ThreadMapping
from cudaep._compiler.emit.nest import Axis, Lines, Nest, braced, counting
from cudaep._compiler.emit.scalars import stored_name
from cudaep._compiler.lower.expressions import ATOMS, Access, magnitude
from cudaep._devices import BLOCK_THREADS
from cudaep._primitives import Dim, dims

_HAVE_ATOMIC_ADD = frozenset(map(np.dtype, ["float32", "float64", "int32", "uint32", "int64", "uint64"]))
_WORD_LENGTH = 4
"""The neighbouring elements that a thread loads and stores at once, where it can."""
_WARP = 32
_TERMS_PER_THREAD = 4
_THREADS_TO_FILL_A_GRID = 1 << 14


class ThreadGroup(NamedTuple):
    """The threads that do a stage, as expressions: one block, or the grid."""

    thread: str
    threads: str
    block: str
    blocks: str


ONE_BLOCK = ThreadGroup("threadIdx.x", "THREADS", "0", "1")
WHOLE_GRID = ThreadGroup("GRID_THREAD", "GRID_THREADS", "blockIdx.x", "gridDim.x")


def count(axes: Sequence[Axis]) -> Dim:
    """The number of points on some axes."""
    return dims.product(axis.extent for axis in axes)


def positions(nest: Nest, flat: str, axes: Sequence[Axis]) -> Lines:
    """The position along each of `axes` of the point that is `flat` in row-major order."""
    # A GPU has no 64-bit division.
    narrow = "(unsigned)" if dims.bounds(count(axes))[1] < 2**32 else ""
    lines = []
    for k, axis in enumerate(axes):
        rest = count(axes[k + 1 :])
        if narrow or (rest == 1 and not k):
            inner = f" / {narrow}{nest.writer.dim(rest)}" if rest != 1 else ""
            text = f"{narrow}{flat}{inner}" + (f" % {narrow}{nest.extent(axis)}" if k else "")
        else:
            text = f"quotient({flat}, {nest.writer.dim(rest)})" if rest != 1 else flat
            text = f"{text} - quotient({text}, {nest.extent(axis)}) * {nest.extent(axis)}" if k else text
        lines.append(f"const long long {axis.name} = {text};")
    return lines


def strided(nest: Nest, name: str, axes: Sequence[Axis], start: str, step: object, body: Lines) -> Lines:
    """A loop over the flattened `axes`."""
    return braced(counting(name, nest.writer.dim(count(axes)), start, step), positions(nest, name, axes) + body)


def elementwise(nest: Nest, group: ThreadGroup, single_block: bool) -> StageCode:
    """A stage without a reduction."""
    stores = nest.stage.stores
    if _is_wide(nest):
        return _wide(nest, group, single_block)
    atomic = all(store.combine == "add" and store.value.dtype in _HAVE_ATOMIC_ADD for store in stores)
    # Which duplicate of a plain scatter wins is not specified.
    unordered = atomic or all(store.access.indirect and not store.combine for store in stores)
    serial = [] if unordered else [axis for axis in nest.kept if nest.is_serial(axis)]
    parallel = [axis for axis in nest.kept if axis not in serial]
    body = nest.within(serial, nest.point(atomic=atomic and bool(nest.stage.serial)))
    owners = None if nest.stage.serial else (tuple(parallel), 1)
    return StageCode(
        strided(nest, "point", parallel, group.thread, group.threads, body),
        mapping=ThreadMapping(count(parallel), single_block, owners),
    )


def _is_aligned(access: Access, inner: Axis) -> bool:
    """Whether four neighbours from a multiple of four lie in one aligned word. A feed may start anywhere."""
    if access.indirect or access.stride(inner.number) != 1 or access.buffer.kind == "input":
        return False
    others = (factor for monomial, factor in dims.terms(access.offset).items() if monomial != (ATOMS[inner.number],))
    return access.buffer.dtype.itemsize <= 4 and all(factor % _WORD_LENGTH == 0 for factor in others)


def _is_wide(nest: Nest) -> bool:
    if nest.stage.serial or any(store.combine for store in nest.stage.stores) or not nest.kept:
        return False
    inner = nest.kept[-1]
    divides = all(factor % _WORD_LENGTH == 0 for factor in dims.terms(inner.extent).values())
    keeps_all_busy = magnitude(count(nest.kept)) >= _WORD_LENGTH * BLOCK_THREADS
    return divides and keeps_all_busy and all(_is_aligned(target, inner) for target in nest.stage.targets)


def _wide(nest: Nest, group: ThreadGroup, single_block: bool) -> StageCode:
    """A stage in which each thread takes a word of neighbouring elements."""
    inner = nest.kept[-1]
    words = [*nest.kept[:-1], Axis(inner.number, inner.extent // _WORD_LENGTH)]
    first = nest.at({inner.number: f"({inner.name} * {_WORD_LENGTH})"})
    loads = {x: f"in{k}" for k, x in enumerate(nest.stage.loads) if _is_aligned(x, inner)}
    stores = {x: f"out{k}" for k, x in enumerate(nest.stage.targets)}

    def kind(access: Access) -> str:
        return f"Four<{stored_name(access.buffer.dtype)}>"

    each = nest.at({inner.number: f"({inner.name} * {_WORD_LENGTH} + lane)"})
    each.held = {x: f"{name}.at[lane]" for x, name in loads.items()}
    results = [f"{stores[store.access]}.at[lane] = {each.value(store.value)};" for store in nest.stage.stores]
    body = [
        *positions(nest, "point", words),
        *(f"const {kind(x)} {name} = *({kind(x)} *)&{first.element(x)};" for x, name in loads.items()),
        *(f"{kind(x)} {name};" for x, name in stores.items()),
        "#pragma unroll",
        *braced(f"for (int lane = 0; lane < {_WORD_LENGTH}; lane++)", each.lines + results),
        *(f"*({kind(x)} *)&{first.element(x)} = {name};" for x, name in stores.items()),
    ]
    loop = braced(counting("point", nest.writer.dim(count(words)), group.thread, group.threads), body)
    return StageCode(loop, mapping=ThreadMapping(count(words), single_block, (tuple(nest.kept), _WORD_LENGTH)))


def _start(nest: Nest) -> Lines:
    kind = nest.total_type
    return [f"const auto join = []({kind} a, {kind} b) {{ {nest.accumulate('a', 'b')} return a; }};"]


def _group_size(nest: Nest, group: ThreadGroup) -> int:
    """How many threads share an output: a warp if they then read neighbours, else enough to keep all busy."""
    outputs, depth = (max(math.prod(axis.size for axis in axes), 1) for axes in (nest.kept, nest.reduced))
    contiguous = nest.reduced and not any(nest.is_scattered(load, nest.reduced[-1]) for load in nest.stage.loads)
    available = BLOCK_THREADS if group is ONE_BLOCK else _THREADS_TO_FILL_A_GRID
    if group is not ONE_BLOCK and depth >= _TERMS_PER_THREAD * BLOCK_THREADS and outputs * _WARP < available:
        return BLOCK_THREADS
    # Eight neighbouring outputs in a warp still use whole 32-byte sectors.
    wanted = max(available // outputs, depth // _TERMS_PER_THREAD) if contiguous else available // outputs
    most = _WARP if contiguous or outputs < 8 or group is ONE_BLOCK else _WARP // 8
    return 1 << max(min(wanted, depth, most), 1).bit_length() - 1


def _terms(nest: Nest, first: str, step: object, least_step: int) -> Lines:
    """The loop in which one thread takes every `step`th term into `total`."""
    if not summation.is_blocked(nest, least_step):
        return strided(nest, "term", nest.reduced, first, step, nest.add_term("total"))
    depth, span = nest.writer.dim(count(nest.reduced)), f"{summation.RUN}LL * {step}"
    term = positions(nest, "term", nest.reduced) + nest.add_term("total")
    run = [*braced(counting("term", f"minimum({depth}, run + {span})", "run", step), term), "wide += total, total = 0;"]
    return ["double wide = 0;", *braced(counting("run", depth, first, span), run), "total = wide;"]


def to_tensor(nest: Nest, group: ThreadGroup, single_block: bool) -> StageCode:
    """A reduction with many outputs, each of which a few neighbouring threads share."""
    width, outputs = _group_size(nest, group), nest.writer.dim(count(nest.kept))
    at, exists = positions(nest, "output", nest.kept), f"output < {outputs}"
    terms = _terms(nest, f"threadIdx.x % {width}", width, width)
    # Every thread must reach the shuffles, also those without an output.
    body = [
        f"const long long output = first + threadIdx.x / {width};",
        f"{nest.total_type} total = {nest.identity};",
        *braced(f"if ({exists})", at + terms),
        f"total = {'block_total' if width == BLOCK_THREADS else f'group_total<{width}>'}(total, join);",
        *braced(f"if ({exists} && threadIdx.x % {width} == 0)", [*at, nest.deliver("total")]),
    ]
    per_block = BLOCK_THREADS // width
    loop = counting("first", outputs, f"{group.block} * {per_block}LL", f"{group.blocks} * {per_block}LL")
    return StageCode(
        [*_start(nest), *braced(loop, body)], mapping=ThreadMapping(count(nest.kept) * width, single_block)
    )


def to_scalar(nest: Nest, group: ThreadGroup, single_block: bool, is_kernel: bool = False) -> StageCode:
    """A reduction to one variable.

    Every thread gets the same bits, and so goes on to take the same path. A kernel stores them in `*result`.
    """
    body = [
        *_start(nest),
        f"{nest.total_type} total = {nest.identity};",
        *_terms(nest, group.thread, group.threads, BLOCK_THREADS),
        "total = block_total(total, join);",
    ]
    if group is ONE_BLOCK:
        body.append("if (IS_LEADER) *result = total;" if is_kernel else "return total;")
        return StageCode(body, mapping=ThreadMapping(1, single_block, ends_with=Barrier.BLOCK))
    arguments = f"total, {nest.identity}, join"
    body.append(f"last_total(workspace, result, {arguments});" if is_kernel else f"return grid_total({arguments});")
    return StageCode(
        body, mapping=ThreadMapping(count(nest.reduced) // _TERMS_PER_THREAD, single_block, ends_with=Barrier.GRID)
    )
