"""The interface between the emitter and a dialect."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from enum import IntEnum
from importlib import resources
from typing import NamedTuple

from cudaep._compiler.emit.nest import Axis, Lines, Nest
from cudaep._compiler.emit.scalars import ExpressionWriter, stored_name
from cudaep._compiler.lower.expressions import Buffer, Variable
from cudaep._compiler.lower.memory import Memory
from cudaep._compiler.lower.rows.statement import Rows
from cudaep._compiler.lower.statements import Block, Call, Parallel, Sort, Statement
from cudaep._compiler.program import Counts, Slot
from cudaep._devices import BLOCK_THREADS
from cudaep._primitives import Dim


class Barrier(IntEnum):
    """Which threads wait for each other: none, those of a block, or those of the grid."""

    NONE = 0
    BLOCK = 1
    GRID = 2


class ThreadMapping(NamedTuple):
    """How a stage's points are mapped to a GPU's threads.

    A `single_block` stage is the first block's alone. `owners` are the axes, and how many neighbours a thread takes, if
    each point belongs to one thread by its position alone. `ends_with` is a barrier that the stage has inside.
    """

    threads: Dim
    single_block: bool
    owners: tuple[tuple[Axis, ...], int] | None = None
    ends_with: Barrier = Barrier.NONE
    block: int | None = BLOCK_THREADS
    """The threads in a block that the code is written for, or None if it goes by `THREADS` alone."""
    steps: Dim | None = None
    """The loop iterations of the busiest of the `threads`, if all run at once. By default they share the points."""
    barriers: tuple[Dim, Dim] | None = None
    """The block barriers and the grid barriers that such a thread passes. By default, the one that it `ends_with`."""
    preferred: int | None = None
    """A block size that would suit it better, if all the kernel's stages allow that."""
    trips: Mapping[str | None, Counts] | None = None
    """For independent rows, what a trip of each loop inside costs a row, by path. None stands for their whole body."""


class StageCode(NamedTuple):
    """The body of a stage's function. With `parallel_if`, it does part `part` of `parts`, on threads if that holds."""

    body: Lines
    parallel_if: str | None = None
    mapping: ThreadMapping | None = None
    headers: tuple[str, ...] = ()
    """The files in include/ that it needs, beyond the dialect's own."""


class Parameters:
    """Names for what a function's body uses, in the order of first use, so that like bodies read alike."""

    def __init__(self, dialect: Dialect) -> None:
        self.buffers: dict[Buffer, str] = {}
        self.scalars: dict[Variable, str] = {}
        self._restrict = dialect.restrict
        self.own_functions = dialect.own_functions
        self.writer = ExpressionWriter(self.variable, self.pointer, self.own_functions)

    def variable(self, scalar: Variable) -> str:
        return self.scalars.setdefault(scalar, f"s{len(self.scalars)}")

    def pointer(self, buffer: Buffer) -> str:
        return self.buffers.setdefault(buffer, f"p{len(self.buffers)}")

    @property
    def pointers(self) -> list[str]:
        return [f"{stored_name(x.dtype)} *{self._restrict}{name}" for x, name in self.buffers.items()]


Define = Callable[[Parallel], tuple[str, Parameters]]
"""Makes the function in which one of the host's threads does a statement alone, and gives its name and parameters."""


class Dialect(ABC):
    """What differs between C and CUDA: the prelude, the loops of a stage, the entry point and the barriers."""

    restrict = ""
    computes_sizes_ahead = False
    """Whether a stage starts with the formulas of its sizes. Their branches would keep a loop from being vectorised."""
    own_functions: frozenset[str] = frozenset()
    """The float functions that the prelude has as `vector_...`. Those for double start with `wide_`."""

    @abstractmethod
    def prelude(self, frame_size: int) -> Lines: ...

    @abstractmethod
    def stage(self, nest: Nest) -> StageCode: ...

    @abstractmethod
    def sort(self, sort: Sort, writer: ExpressionWriter) -> StageCode: ...

    @abstractmethod
    def rows(self, statement: Rows, used: Parameters, define: Define) -> StageCode: ...

    @abstractmethod
    def entry(self, body: Lines) -> Lines:
        """The exported function, around a body that uses `frame`."""

    def definitions(self, source: str) -> dict[str, str]:
        """What a function's source calls that the prelude lacks, by name."""
        return {}

    def always_makes(self, call: Call) -> bool:
        """Whether a call's library is sure to take it."""
        return False

    def barriers(
        self, program: Block, memory: Memory, mappings: Mapping[Statement, ThreadMapping]
    ) -> Mapping[Statement, Barrier]:
        """The barrier that must come before each statement."""
        return {}


@functools.cache
def headers(name: str) -> str:
    """A dialect's own header, and the one that both share."""
    return "\n".join([*(f"#define {slot.name} {slot.value}" for slot in Slot), included(name), included("common.h")])


def included(name: str) -> str:
    """The text of a header in include/."""
    return (resources.files(__package__) / "include" / name).read_text(encoding="utf-8")
