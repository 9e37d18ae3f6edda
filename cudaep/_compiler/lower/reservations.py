"""What each reservation of a growing buffer asks for.

One asks at once for what its slot will soon need, since outgrown memory is not used again. The later ones then have
nothing to ask. Each that asks is a point at which a program can stop, and a model's layers would make hundreds.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import variables_of
from cudaep._compiler.lower.memory import Memory
from cudaep._primitives import Dim, Shape, dims

_MOST_BYTES = 2**60

_Sizes = dict[int, list[Dim]]
"""Some sizes in bytes, for each slot."""


def requests(program: s.Block, memory: Memory) -> dict[s.Statement, Shape]:
    """The factors of the bytes to ask for, by each reservation or copy whose buffer may have to grow."""
    swaps = (x for x in s.every(program) if isinstance(x, s.Swap))
    traded = {memory.slots.get(buffer) for x in swaps for buffer in (x.buffer, x.source)}
    found: dict[s.Statement, Shape] = {}

    def visit(statements: Iterable[s.Statement], sizes: _Sizes) -> Iterator[tuple[s.Statement, int | None, Shape]]:
        """Each statement with the slot and the bytes that it needs. `sizes` loses what the statement outdates."""
        named = {x for some in sizes.values() for x in variables_of(some)}
        for statement in statements:
            if changed := named.intersection(s.assigned([statement])):
                sizes |= {k: [x for x in some if changed.isdisjoint(variables_of([x]))] for k, some in sizes.items()}
            if isinstance(statement, s.Reserve | s.Copy) and statement.buffer.size is None:
                named.update(variables_of(statement.shape))
                yield statement, memory.slots[statement.buffer], (statement.buffer.dtype.itemsize, *statement.shape)
            else:
                yield statement, None, ()

    def walk(block: s.Block, held: _Sizes) -> None:
        wanted: dict[s.Statement, Shape] = {}
        later: _Sizes = {}
        for statement, slot, factors in visit(reversed(block), later):
            if slot is not None and slot not in traded:
                size = dims.product(factors)
                most = _joined(size, later.get(slot, ()))
                wanted[statement] = factors if most == size else (most,)
                later[slot] = [most, *(x for x in later.get(slot, ()) if not _covers(most, x))]
        for statement, slot, factors in visit(block, held):
            for inner in statement.blocks:
                walk(inner, dict(held))
            if slot is not None and not any(_covers(x, dims.product(factors)) for x in held.get(slot, ())):
                found[statement] = wanted.get(statement, factors)
                held[slot] = [] if slot in traded else [*held.get(slot, ()), dims.product(found[statement])]

    walk(program, {})
    return found


def _joined(size: Dim, others: Iterable[Dim]) -> Dim:
    """A size that covers this one, and those of the others that have no other variables."""
    for other in (x for x in others if dims.symbols(x) <= dims.symbols(size)):
        own, theirs = dims.terms(size), dims.terms(other)
        most = dims.from_terms({key: max(own.get(key, 0), theirs.get(key, 0)) for key in own.keys() | theirs.keys()})
        is_alike = theirs.keys() <= {(), *own} and dims.bounds(most)[1] < _MOST_BYTES
        size = most if is_alike and _covers(most, size) and _covers(most, other) else size
    return size


def _covers(held: Dim, size: Dim) -> bool:
    """Whether one size is at least the other, term by term. Either might wrap, so bounds cannot tell."""
    spare = dims.terms(held - size)
    return all(factor > 0 and all(atom.low >= 0 for atom in monomial) for monomial, factor in spare.items())
