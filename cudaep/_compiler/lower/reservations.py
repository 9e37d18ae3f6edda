"""Finding the reservations that are sure to have room, because an earlier one asked as much of the same memory.

Each of the others is a point at which a program can stop, and a model's layers would make hundreds of them.
"""

from __future__ import annotations

from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import variables_of
from cudaep._compiler.lower.memory import Memory
from cudaep._primitives import Dim, dims


def satisfied(program: s.Block, memory: Memory) -> set[s.Statement]:
    """The reservations and the copies whose buffer need not grow."""
    swaps = (x for x in s.every(program) if isinstance(x, s.Swap))
    traded = {memory.slots.get(buffer) for x in swaps for buffer in (x.buffer, x.source)}
    found: set[s.Statement] = set()

    def walk(block: s.Block, held: dict[int, list[Dim]]) -> None:
        """`held` has the sizes that each slot is known to hold."""
        needed = {x for sizes in held.values() for x in variables_of(sizes)}
        for statement in block:
            if changed := needed.intersection(s.assigned([statement])):
                held = {k: [x for x in sizes if changed.isdisjoint(variables_of([x]))] for k, sizes in held.items()}
            for inner in statement.blocks:
                walk(inner, dict(held))
            if isinstance(statement, s.Reserve | s.Copy) and statement.buffer.size is None:
                slot, size = (
                    memory.slots[statement.buffer],
                    dims.product(statement.shape) * statement.buffer.dtype.itemsize,
                )
                if any(_covers(other, size) for other in held.get(slot, ())):
                    found.add(statement)
                elif slot not in traded:
                    held[slot] = [*held.get(slot, ()), size]
                    needed.update(variables_of([size]))

    walk(program, {})
    return found


def _covers(held: Dim, size: Dim) -> bool:
    """Whether one size is at least the other, term by term. Either might wrap, so bounds cannot tell."""
    spare = dims.terms(held - size)
    return all(factor > 0 and all(atom.low >= 0 for atom in monomial) for monomial, factor in spare.items())
