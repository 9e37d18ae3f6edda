"""Reductions on CUDA: threads gather terms, warp shuffles join them, and shared memory joins the warps."""

from __future__ import annotations

import math

from cudaep._compiler.emit import summation
from cudaep._compiler.emit.cuda.threads import ONE_BLOCK, Team, count, positions, strided
from cudaep._compiler.emit.dialect import Barrier, Spread, StageCode
from cudaep._compiler.emit.nest import Lines, Nest, braced, counting
from cudaep._devices import BLOCK_THREADS

_WARP = 32
_TERMS_PER_THREAD = 4
_THREADS_TO_FILL_A_GRID = 1 << 14


def _start(nest: Nest) -> Lines:
    kind = nest.total_type
    return [f"const auto join = []({kind} a, {kind} b) {{ {nest.accumulate('a', 'b')} return a; }};"]


def _group_size(nest: Nest, team: Team) -> int:
    """How many threads share an output: a warp if they then read neighbours, else enough to keep all busy."""
    outputs, depth = (max(math.prod(axis.size for axis in axes), 1) for axes in (nest.kept, nest.reduced))
    contiguous = nest.reduced and not any(nest.is_scattered(load, nest.reduced[-1]) for load in nest.stage.loads)
    available = BLOCK_THREADS if team is ONE_BLOCK else _THREADS_TO_FILL_A_GRID
    if team is not ONE_BLOCK and depth >= _TERMS_PER_THREAD * BLOCK_THREADS and outputs * _WARP < available:
        return BLOCK_THREADS
    # Eight neighbouring outputs in a warp still use whole 32-byte sectors.
    wanted = max(available // outputs, depth // _TERMS_PER_THREAD) if contiguous else available // outputs
    most = _WARP if contiguous or outputs < 8 or team is ONE_BLOCK else _WARP // 8
    return 1 << max(min(wanted, depth, most), 1).bit_length() - 1


def _terms(nest: Nest, first: str, step: object, least_step: int) -> Lines:
    """One thread takes every `step`th term into `total`."""
    if not summation.is_blocked(nest, least_step):
        return strided(nest, "term", nest.reduced, first, step, nest.add_term("total"))
    depth, span = nest.writer.dim(count(nest.reduced)), f"{summation.RUN}LL * {step}"
    term = positions(nest, "term", nest.reduced) + nest.add_term("total")
    run = [*braced(counting("term", f"minimum({depth}, run + {span})", "run", step), term), "wide += total, total = 0;"]
    return ["double wide = 0;", *braced(counting("run", depth, first, span), run), "total = wide;"]


def to_tensor(nest: Nest, team: Team, solo: bool) -> StageCode:
    group, outputs = _group_size(nest, team), nest.writer.dim(count(nest.kept))
    at, exists = positions(nest, "output", nest.kept), f"output < {outputs}"
    terms = _terms(nest, f"threadIdx.x % {group}", group, group)
    # Every thread must reach the shuffles, also those without an output.
    body = [
        f"const long long output = first + threadIdx.x / {group};",
        f"{nest.total_type} total = {nest.identity};",
        *braced(f"if ({exists})", at + terms),
        f"total = {'block_total' if group == BLOCK_THREADS else f'group_total<{group}>'}(total, join);",
        *braced(f"if ({exists} && threadIdx.x % {group} == 0)", [*at, nest.deliver("total")]),
    ]
    per_block = BLOCK_THREADS // group
    loop = counting("first", outputs, f"{team.block} * {per_block}LL", f"{team.blocks} * {per_block}LL")
    return StageCode([*_start(nest), *braced(loop, body)], spread=Spread(count(nest.kept) * group, solo))


def to_scalar(nest: Nest, team: Team, solo: bool, is_kernel: bool = False) -> StageCode:
    """Every thread gets the same bits, and so goes on to take the same path. A kernel stores them in `*result`."""
    body = [
        *_start(nest),
        f"{nest.total_type} total = {nest.identity};",
        *_terms(nest, team.thread, team.threads, BLOCK_THREADS),
        "total = block_total(total, join);",
    ]
    if team is ONE_BLOCK:
        body.append("if (IS_LEADER) *result = total;" if is_kernel else "return total;")
        return StageCode(body, spread=Spread(1, solo, ends_with=Barrier.BLOCK))
    arguments = f"total, {nest.identity}, join"
    body.append(f"last_total(meeting, result, {arguments});" if is_kernel else f"return grid_total({arguments});")
    return StageCode(body, spread=Spread(count(nest.reduced) // _TERMS_PER_THREAD, solo, ends_with=Barrier.GRID))
