"""Elementwise stages on CUDA. Neighbouring threads take neighbouring elements, 16 bytes each where they can."""

from __future__ import annotations

from cudaep._compiler.emit.cuda.threads import ThreadGroup, count, positions, strided
from cudaep._compiler.emit.dialect import StageCode, ThreadMapping
from cudaep._compiler.emit.nest import Axis, Nest, braced, counting
from cudaep._compiler.emit.scalars import stored_name
from cudaep._compiler.lower.expressions import ATOMS, Access, magnitude
from cudaep._devices import BLOCK_THREADS
from cudaep._primitives import dims

_WORD_LENGTH = 4
"""The neighbouring elements that a thread loads and stores at once, where it can."""


def elementwise(nest: Nest, group: ThreadGroup, single_block: bool) -> StageCode:
    """A stage whose points are independent, without a reduction."""
    if _is_wide(nest):
        return _wide(nest, group, single_block)
    return StageCode(
        strided(nest, "point", nest.kept, group.thread, group.threads, nest.point()),
        mapping=ThreadMapping(count(nest.kept), single_block, (tuple(nest.kept), 1)),
    )


def _is_aligned(access: Access, inner: Axis) -> bool:
    """Whether four neighbours from a multiple of four lie in one aligned word. A feed may start anywhere."""
    if access.indirect or access.stride(inner.number) != 1 or access.buffer.kind == "input":
        return False
    others = (factor for monomial, factor in dims.terms(access.offset).items() if monomial != (ATOMS[inner.number],))
    return access.buffer.dtype.itemsize <= 4 and all(factor % _WORD_LENGTH == 0 for factor in others)


def _is_wide(nest: Nest) -> bool:
    if any(store.combine for store in nest.stage.stores) or not nest.kept:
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
