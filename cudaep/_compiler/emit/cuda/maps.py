"""Elementwise stages on CUDA. Neighbouring threads take neighbouring elements, 16 bytes each where they can.

A thread with several turns loads for a batch of them before it stores, since no compiler moves a load past a store
that may alias it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from cudaep._compiler.emit.cuda.threads import ONE_BLOCK, ThreadGroup, count, positions, turns_of_batch
from cudaep._compiler.emit.dialect import StageCode, ThreadMapping
from cudaep._compiler.emit.nest import Axis, Lines, Nest, braced, counting
from cudaep._compiler.emit.scalars import ExpressionWriter, stored_name
from cudaep._compiler.lower import costs, ranges
from cudaep._compiler.lower.expressions import ATOMS, AXES, Access, Expr, magnitude, walk
from cudaep._devices import BLOCK_THREADS
from cudaep._primitives import Dim, dims

_WORD_LENGTH = 4
"""The neighbouring elements that a thread loads and stores at once, where it can."""

_LARGEST_BATCH, _MOST_LOADED, _MOST_BATCHED_OPERATIONS = 4, 40, 40
"""The turns in a batch, the elements that they hold in registers, and the work at a point that hides its loads."""

_THREADS_OF_A_GRID = 1 << 16

_Guard: TypeAlias = frozenset[tuple[Dim, Dim, bool]]
"""The selects on the way to an expression: the position and the bound of each, and whether the first is less."""


class _Turn(NamedTuple):
    """What a thread does at once: `lines` that load so many elements and compute, and what it then stores."""

    lines: Lines
    loaded: int
    stores: list[tuple[str, Access, str]]
    """The type, the address and the value of each."""


def elementwise(nest: Nest, group: ThreadGroup, single_block: bool) -> StageCode:
    """A stage whose points are independent, without a reduction."""
    axes, width = nest.kept, _WORD_LENGTH if _is_wide(nest) else 1
    if width > 1:
        axes = [*axes[:-1], Axis(axes[-1].number, axes[-1].extent // width)]
    turn = _word(nest, axes) if width > 1 else _point(nest)
    turns = magnitude(count(axes)) // (BLOCK_THREADS if group is ONE_BLOCK else _THREADS_OF_A_GRID)
    is_light = turn.loaded and costs.operations(nest.stage) <= _MOST_BATCHED_OPERATIONS
    batch = min(_LARGEST_BATCH, turns, _MOST_LOADED // turn.loaded) if is_light else 1
    mapping = ThreadMapping(count(axes), single_block, (tuple(nest.kept), width), block=None)
    return StageCode(_loops(nest, axes, group, turn, batch), mapping=mapping)


def _loops(nest: Nest, axes: Sequence[Axis], group: ThreadGroup, turn: _Turn, batch: int) -> Lines:
    end, at = nest.writer.dim(count(axes)), nest.at()

    def stores(values: Iterable[str]) -> Lines:
        pairs = zip(turn.stores, values, strict=True)
        return [
            f"{'' if kind == stored_name(x.buffer.dtype) else f'*({kind} *)&'}{at.element(x)} = {value};"
            for (kind, x, _), value in pairs
        ]

    def each(body: Lines) -> Lines:
        return turns_of_batch(batch, group, [*positions(nest, "point", axes), *body])

    single = [*positions(nest, "point", axes), *turn.lines, *stores(value for _, _, value in turn.stores)]
    if batch <= 1:
        return braced(counting("point", end, group.thread, group.threads), single)
    kept = [f"out{k}[turn]" for k in range(len(turn.stores))]
    body = [
        *(f"{kind} out{k}[{batch}];" for k, (kind, _, _) in enumerate(turn.stores)),
        *each([*turn.lines, *(f"{name} = {value};" for name, (_, _, value) in zip(kept, turn.stores, strict=True))]),
        *each(stores(kept)),
    ]
    return [
        f"long long first = {group.thread};",
        "#pragma unroll 1",
        *braced(f"for (; first + {batch - 1}LL * {group.threads} < {end}; first += {batch}LL * {group.threads})", body),
        "#pragma unroll 1",
        *braced(counting("point", end, "first", group.threads), single),
    ]


def _point(nest: Nest) -> _Turn:
    if nest.stage.scatters:
        return _Turn(nest.point(), _MOST_LOADED, [])
    writer, stage = nest.at(), ranges.by_address(nest.stage) if nest.has_selects else nest.stage
    stores = [(stored_name(x.buffer.dtype), x, writer.value(value)) for x, value, _ in stage.stores]
    return _Turn(writer.lines, _registers(stage.loads), stores)


def _registers(loads: Iterable[Access]) -> int:
    return sum(-(-x.buffer.dtype.itemsize // 4) for x in loads)


def _is_wide(nest: Nest) -> bool:
    if any(store.combine for store in nest.stage.stores) or not nest.kept:
        return False
    inner = nest.kept[-1]
    divides = all(factor % _WORD_LENGTH == 0 for factor in dims.terms(inner.extent).values())
    keeps_all_busy = magnitude(count(nest.kept)) >= _WORD_LENGTH * BLOCK_THREADS
    if not (divides and keeps_all_busy and all(x.stride(inner.number) == 1 for x in nest.stage.targets)):
        return False
    values = {ATOMS[axis]: formula for axis, formula in _lane(nest, 0).items()}
    firsts = (x._replace(offset=dims.substitute(x.offset, values)) for x in nest.stage.targets)
    return all(_word_of(x) == x for x in firsts)


def _lane(nest: Nest, lane: int) -> dict[int, Dim]:
    """A stage's axes at one element of a word, once the innermost counts words. The joined ones stand at 0."""
    inner, kept = nest.kept[-1].number, {axis.number for axis in nest.kept}
    joined: dict[int, Dim] = {axis: 0 for axis in range(len(nest.stage.extents)) if axis not in kept}
    return joined | {inner: AXES[inner] * _WORD_LENGTH + lane}


def _word_of(access: Access) -> Access | None:
    """The start of an element's aligned word, if its place in that is fixed. A feed may start anywhere."""
    terms = dims.terms(access.offset)
    if access.indirect or access.buffer.kind == "input" or access.buffer.dtype.itemsize > 4:
        return None
    if any(factor % _WORD_LENGTH for monomial, factor in terms.items() if monomial):
        return None
    return access._replace(offset=access.offset - terms.get((), 0) % _WORD_LENGTH)


def _word(nest: Nest, axes: Sequence[Axis]) -> _Turn:
    """The work on a word of neighbouring points. Each has an expression of its own, with only the selects it needs."""
    known = {axis.number: ranges.Range(0, axis.extent) for axis in axes}
    lanes = [ranges.by_address(ranges.restricted(nest.stage, known, _lane(nest, k))) for k in range(_WORD_LENGTH)]
    guards = _guards([store.value for lane in lanes for store in lane.stores])
    writer, lines = nest.at(), []
    held: dict[Access, str] = {}
    for k, (start, wanted) in enumerate(_whole_words(guards).items()):
        kind = _word_type(start)
        load, condition = f"*({kind} *)&{writer.element(start)}", _condition(wanted, writer)
        lines += (
            [f"{kind} in{k} = {{}};", f"if ({condition}) in{k} = {load};"]
            if condition
            else [f"const {kind} in{k} = {load};"]
        )
        held |= {x: f"in{k}.at[{lane}]" for lane, x in enumerate(_elements(start))}
    writer.held = held
    stores = []
    for each in zip(*(lane.stores for lane in lanes), strict=True):
        kind, element = _word_type(each[0].access), stored_name(each[0].access.buffer.dtype)
        values = ", ".join(f"({element}){writer.value(store.value)}" for store in each)
        stores.append((kind, each[0].access, f"{kind}{{{{{values}}}}}"))
    return _Turn(lines + writer.lines, _registers(guards), stores)


def _word_type(access: Access) -> str:
    return f"Four<{stored_name(access.buffer.dtype)}>"


def _elements(start: Access) -> list[Access]:
    return [start._replace(offset=start.offset + lane) for lane in range(_WORD_LENGTH)]


def _guards(roots: Sequence[Expr]) -> dict[Access, list[_Guard]]:
    """For each element that is loaded, the guards of which one holds when it is."""
    found: defaultdict[Expr, list[_Guard]] = defaultdict(list, {root: [frozenset()] for root in roots})
    nodes = walk(roots)
    for node in reversed(nodes):
        found[node] = _weakest(found[node])
        for k, arg in enumerate(node.args):
            side = {(node.args[0].data, node.args[1].data, k == 2)} if node.op == "if_less" and k >= 2 else set()
            found[arg] += [guard | side for guard in found[node]]
    return {node.access: found[node] for node in nodes if node.op == "load"}


def _weakest(guards: Iterable[_Guard]) -> list[_Guard]:
    distinct = list(dict.fromkeys(guards))
    return [guard for guard in distinct if not any(other < guard for other in distinct)]


def _whole_words(guards: dict[Access, list[_Guard]]) -> dict[Access, list[_Guard]]:
    """The words of which all the elements are loaded whenever one is, so that none of them is out of bounds."""
    words = {}
    for start in dict.fromkeys(filter(None, map(_word_of, guards))):
        each = [guards.get(x, []) for x in _elements(start)]
        wanted = _weakest(guard for own in each for guard in own)
        if all(guard in own for guard in wanted for own in each):
            words[start] = wanted
    return words


def _condition(guards: Sequence[_Guard], writer: ExpressionWriter) -> str:
    """The test that one of `guards` holds. It is empty if one always does."""
    tests = [
        sorted(f"{writer.dim(a)} {'<' if is_below else '>='} {writer.dim(b)}" for a, b, is_below in x) for x in guards
    ]
    return " || ".join(f"({' && '.join(test)})" if len(tests) > 1 else " && ".join(test) for test in tests)
