"""A program in stretches: each outermost loop, and the work between them. Each can have a strategy of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from cudaep._compiler.emit.dialect import Barrier, Dialect
from cudaep._compiler.emit.functions import Functions, StageFunction
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.memory import Memory
from cudaep._compiler.lower.shared_memory import SharedMemory
from cudaep._devices.forking import cached_property


def divide(program: s.Block) -> list[s.Block]:
    """The stretches of a program. Every second one is one loop, or one branch with loops. Others may be empty."""
    parts: list[s.Block] = [[]]
    for statement in program:
        if s.has_loops([statement]):
            parts += [[statement], []]
        else:
            parts[-1].append(statement)
    return parts


class Stretch:
    """Top-level statements as one dialect has them: the functions of their stages, and the barriers between.

    `fills` are stages that prepare shared memory on every launch.
    """

    def __init__(
        self, block: s.Block, dialect: Dialect, memory: Memory, shared: SharedMemory, fills: Sequence[s.Stage] = ()
    ) -> None:
        self.block, self.dialect, self.shared, self.fills = block, dialect, shared, fills
        self.memory = replace(memory, offsets=memory.offsets | shared.offsets, shared=set(shared.offsets))
        self.functions = Functions(dialect)
        self.stages: dict[s.Statement, StageFunction] = {
            x: self.functions.stage(work)
            for x in s.every([*block, *fills])
            if isinstance(work := s.stage_of(x) or x, s.Parallel)
            and not (isinstance(x, s.Call) and dialect.always_makes(x))
        }
        """A call has the function of its fallback, if it may need that."""
        self.mappings = {x: made.code.mapping for x, made in self.stages.items() if made.code.mapping}

    @cached_property
    def barriers(self) -> Mapping[s.Statement, Barrier]:
        return self.dialect.barriers(self.block, self.memory, self.mappings)


class Kernel(NamedTuple):
    """Stretches of one strategy and block size, which are launched together on at most so many blocks."""

    strategy: str
    blocks: int
    threads: int
    stretches: list[Stretch]
