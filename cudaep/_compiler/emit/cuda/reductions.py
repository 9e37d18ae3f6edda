"""Reductions on CUDA: threads gather terms, warp shuffles join them, and shared memory joins the warps."""

from __future__ import annotations

import math

from cudaep._compiler.emit import summation
from cudaep._compiler.emit.cuda.threads import ONE_BLOCK, ThreadGroup, count, positions, strided
from cudaep._compiler.emit.dialect import Barrier, StageCode, ThreadMapping
from cudaep._compiler.emit.nest import Lines, Nest, braced, counting
from cudaep._compiler.lower.expressions import Access
from cudaep._devices import WARP
from cudaep._primitives import dims

_TERMS_PER_THREAD = 4

_MOST_TERMS_PER_WORD = 16


def join(nest: Nest) -> str:
    """The definition of the function that combines two totals."""
    kind = nest.total_type
    return f"const auto join = []({kind} a, {kind} b) {{ {nest.accumulate('a', 'b')} return a; }};"


def _is_read_along(nest: Nest, load: Access) -> bool:
    """Whether threads with neighbouring terms read neighbours. With packed weights, each reads a few of the factors."""
    last = nest.reduced[-1]
    if not nest.is_scattered(load, last):
        return True
    stride, read = load.stride(last.number), {x.offset for x in nest.stage.loads if x.buffer is load.buffer}
    return not load.indirect and stride in range(2, _MOST_TERMS_PER_WORD + 1) and len(read) == stride


def _group_size(nest: Nest, group: ThreadGroup, threads: int, blocks: int) -> int:
    """How many threads share an output: a warp if they then read neighbours, else enough to keep all busy."""
    outputs, depth = (max(math.prod(axis.size for axis in axes), 1) for axes in (nest.kept, nest.reduced))
    contiguous = nest.reduced and all(_is_read_along(nest, load) for load in nest.stage.loads)
    available = threads * blocks
    if group is not ONE_BLOCK and depth >= _TERMS_PER_THREAD * threads and 2 * outputs * WARP < available:
        return threads
    # Eight neighbouring outputs in a warp still use whole 32-byte sectors.
    wanted = max(available // outputs, depth // _TERMS_PER_THREAD) if contiguous else available // outputs
    most = WARP if contiguous or outputs < 8 or group is ONE_BLOCK else WARP // 8
    return 1 << max(min(wanted, depth, most), 1).bit_length() - 1


def _terms(nest: Nest, first: str, step: object, least_step: int) -> Lines:
    """The loop in which one thread takes every `step`th term into `total`."""
    if not summation.is_blocked(nest, least_step):
        return strided(nest, "term", nest.reduced, first, step, nest.add_term("total"))
    depth, span = nest.writer.dim(count(nest.reduced)), f"{summation.RUN}LL * {step}"
    term = positions(nest, "term", nest.reduced) + nest.add_term("total")
    run = [*braced(counting("term", f"minimum({depth}, run + {span})", "run", step), term), "wide += total, total = 0;"]
    return ["double wide = 0;", *braced(counting("run", depth, first, span), run), "total = wide;"]


def to_tensor(nest: Nest, group: ThreadGroup, single_block: bool, threads: int, blocks: int) -> StageCode:
    """A reduction with many outputs, each of which a few neighbouring threads share."""
    width, outputs = _group_size(nest, group, threads, blocks), nest.writer.dim(count(nest.kept))
    at, exists = positions(nest, "output", nest.kept), f"output < {outputs}"
    terms = _terms(nest, f"threadIdx.x % {width}", width, width)
    # Every thread must reach the shuffles, also those without an output.
    body = [
        f"const long long output = first + threadIdx.x / {width};",
        f"{nest.total_type} total = {nest.identity};",
        *braced(f"if ({exists})", at + terms),
        f"total = {'block_total' if width > WARP else f'group_total<{width}>'}(total, join);",
        *braced(f"if ({exists} && threadIdx.x % {width} == 0)", [*at, nest.deliver("total")]),
    ]
    per_block = threads // width
    loop = counting("first", outputs, f"{group.block} * {per_block}LL", f"{group.blocks} * {per_block}LL")
    steps, barriers = dims.ceil_divide(count(nest.reduced), width), (2 if width > WARP else 0, 0)
    mapping = ThreadMapping(count(nest.kept) * width, single_block, block=threads, steps=steps, barriers=barriers)
    return StageCode([join(nest), *braced(loop, body)], mapping=mapping)


def to_scalar(nest: Nest, group: ThreadGroup, single_block: bool, threads: int, is_kernel: bool = False) -> StageCode:
    """A reduction to one variable.

    Every thread gets the same bits, and so goes on to take the same path. A kernel stores them in `*result`.
    """
    body = [
        join(nest),
        f"{nest.total_type} total = {nest.identity};",
        *_terms(nest, group.thread, group.threads, threads),
        "total = block_total(total, join);",
    ]
    terms = count(nest.reduced)
    if group is ONE_BLOCK:
        body.append("if (IS_LEADER) *result = total;" if is_kernel else "return total;")
        return StageCode(
            body,
            mapping=ThreadMapping(
                1, single_block, None, Barrier.BLOCK, threads, dims.ceil_divide(terms, threads), (2, 0)
            ),
        )
    arguments = f"total, {nest.identity}, join"
    body.append(f"last_total(workspace, result, {arguments});" if is_kernel else f"return grid_total({arguments});")
    at_work, barriers = terms // _TERMS_PER_THREAD, (5, 0) if is_kernel else (4, 1)
    return StageCode(
        body, mapping=ThreadMapping(at_work, single_block, None, Barrier.GRID, threads, _TERMS_PER_THREAD, barriers)
    )
