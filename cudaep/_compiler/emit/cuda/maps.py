"""Stages without a reduction on CUDA. Neighbouring threads take neighbouring elements, 16 bytes each where they can."""

from __future__ import annotations

import numpy as np

from cudaep._compiler.emit.cuda.threads import Team, count, positions, strided
from cudaep._compiler.emit.dialect import Spread, StageCode
from cudaep._compiler.emit.nest import Axis, Nest, braced, counting
from cudaep._compiler.emit.scalars import stored_name
from cudaep._compiler.lower.expressions import ATOMS, Access, magnitude
from cudaep._devices import BLOCK_THREADS
from cudaep._primitives import dims

_HAVE_ATOMIC_ADD = frozenset(map(np.dtype, ["float32", "float64", "int32", "uint32", "int64", "uint64"]))
_WIDTH = 4


def plain(nest: Nest, team: Team, solo: bool) -> StageCode:
    stores = nest.stage.stores
    if _is_wide(nest):
        return _wide(nest, team, solo)
    atomic = all(store.combine == "add" and store.value.dtype in _HAVE_ATOMIC_ADD for store in stores)
    # Which duplicate of a plain scatter wins is not specified.
    unordered = atomic or all(store.access.indirect and not store.combine for store in stores)
    serial = [] if unordered else [axis for axis in nest.kept if nest.is_serial(axis)]
    spread = [axis for axis in nest.kept if axis not in serial]
    body = nest.within(serial, nest.point(atomic=atomic and bool(nest.stage.serial)))
    owners = None if nest.stage.serial else (tuple(spread), 1)
    return StageCode(
        strided(nest, "point", spread, team.thread, team.threads, body), spread=Spread(count(spread), solo, owners)
    )


def _is_aligned(access: Access, inner: Axis) -> bool:
    """Whether four neighbours from a multiple of four lie in one aligned word. A feed may start anywhere."""
    if access.indirect or access.stride(inner.number) != 1 or access.buffer.kind == "input":
        return False
    others = (factor for monomial, factor in dims.terms(access.offset).items() if monomial != (ATOMS[inner.number],))
    return access.buffer.dtype.itemsize <= 4 and all(factor % _WIDTH == 0 for factor in others)


def _is_wide(nest: Nest) -> bool:
    if nest.stage.serial or any(store.combine for store in nest.stage.stores) or not nest.kept:
        return False
    inner = nest.kept[-1]
    divides = all(factor % _WIDTH == 0 for factor in dims.terms(inner.extent).values())
    keeps_all_busy = magnitude(count(nest.kept)) >= _WIDTH * BLOCK_THREADS
    return divides and keeps_all_busy and all(_is_aligned(target, inner) for target in nest.stage.targets)


def _wide(nest: Nest, team: Team, solo: bool) -> StageCode:
    inner = nest.kept[-1]
    words = [*nest.kept[:-1], Axis(inner.number, inner.extent // _WIDTH)]
    first = nest.at({inner.number: f"({inner.name} * {_WIDTH})"})
    loads = {x: f"in{k}" for k, x in enumerate(nest.stage.loads) if _is_aligned(x, inner)}
    stores = {x: f"out{k}" for k, x in enumerate(nest.stage.targets)}

    def kind(access: Access) -> str:
        return f"Four<{stored_name(access.buffer.dtype)}>"

    each = nest.at({inner.number: f"({inner.name} * {_WIDTH} + lane)"})
    each.held = {x: f"{name}.at[lane]" for x, name in loads.items()}
    results = [f"{stores[store.access]}.at[lane] = {each.value(store.value)};" for store in nest.stage.stores]
    body = [
        *positions(nest, "point", words),
        *(f"const {kind(x)} {name} = *({kind(x)} *)&{first.element(x)};" for x, name in loads.items()),
        *(f"{kind(x)} {name};" for x, name in stores.items()),
        "#pragma unroll",
        *braced(f"for (int lane = 0; lane < {_WIDTH}; lane++)", each.lines + results),
        *(f"*({kind(x)} *)&{first.element(x)} = {name};" for x, name in stores.items()),
    ]
    loop = braced(counting("point", nest.writer.dim(count(words)), team.thread, team.threads), body)
    return StageCode(loop, spread=Spread(count(words), solo, (tuple(nest.kept), _WIDTH)))
