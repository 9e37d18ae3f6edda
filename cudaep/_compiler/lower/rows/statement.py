"""`Rows`, the statement in which each group of independent rows runs a program of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import Buffer, Expr, Variable, index, walk
from cudaep._compiler.lower.liveness import Liveness
from cudaep._devices.forking import cached_property
from cudaep._primitives import Dim, Shape, dims

Worker = Literal["thread", "block", "lane", "core"]
"""What a row is given to: on a GPU a thread or a block, and on a CPU a vector lane or a core."""

FINISHED = dims.INT64_MAX
"""The key of a group that has nothing left to do."""

POINT, CHECK, DETAILS = range(3)
"""The head of a group's slots: where it resumes, the check that it has failed, and what that reports."""


class Private(NamedTuple):
    """A buffer of `length` elements that each group has for itself.

    The groups' copies follow each other in `backing`. One that `is_local`, in shared memory or on the stack, goes there
    only while its group is suspended.
    """

    length: Dim
    backing: Buffer | None
    is_local: bool


class Records(NamedTuple):
    """What the groups leave in an int64 buffer: a key for each, a tally for each, and then `slots` for each.

    The least key tells what comes first. It is even for a suspended group and odd for one that has failed a check, and
    half of it is the group, modulo their number. Faults go by `order` and then by check, or else by row alone.

    The tally is the largest `tally` of the group's rows. Without one, it is the trips that they have just made.
    """

    buffer: Buffer
    slots: int
    order: Expr | None
    tally: Expr | None


class Suspension(NamedTuple):
    """When the groups stop: after so many `cycles`. They go on from their records unless `is_first`."""

    cycles: Dim
    is_first: Variable


@dataclass(eq=False)
class Rows(s.Parallel):
    """A body that runs once for each group of rows, with no barrier between groups.

    The rows are the points of `extents`, and a group has `tile` neighbours along the last axis. The `positions` tell
    the body its first row, with `start` added to the last. On lanes the body is that of one row.

    The variables that the body assigns are each group's own, and those that are `given` start at their outer values.
    """

    worker: Worker
    extents: Shape
    positions: Sequence[Variable]
    tile: int
    start: Dim
    body: s.Block
    given: frozenset[Variable]
    cycles: Dim
    """The estimated time of all the groups together, at most."""
    expected: Dim
    """The time of one group, if the loops that data ends make their typical trips."""
    threads: int = 1
    """The size of a block on a GPU."""
    private: Mapping[Buffer, Private] = field(default_factory=dict)
    records: Records | None = None
    suspension: Suspension | None = None
    places: Mapping[Buffer, str] = field(default_factory=dict)
    """Where the groups keep their parts of the loop's buffers, in words."""

    @property
    def tiles(self) -> Shape:
        """The number of groups along each axis."""
        return (*self.extents[:-1], (self.extents[-1] + self.tile - 1) // self.tile)

    @property
    def groups(self) -> Dim:
        return dims.product(self.tiles)

    @property
    def local_bytes(self) -> int:
        return sum(int(place.length) * x.dtype.itemsize for x, place in self.private.items() if place.is_local)

    @cached_property
    def guards(self) -> list[s.Guard]:
        return [x for x in s.every(self.body) if isinstance(x, s.Guard)]

    @property
    def details(self) -> int:
        """The most numbers that a check reports."""
        return max((len(x.check.reported) for x in self.guards), default=0)

    @cached_property
    def own_variables(self) -> list[Variable]:
        """The variables that each group has for itself, in an order that depends on the program alone."""
        return list(dict.fromkeys([*self.positions, *s.assigned(self.body)]))

    @property
    def results(self) -> list[Expr]:
        """What the records take from the body's variables."""
        return [x for x in (self.records[2:] if self.records else ()) if x is not None]

    def liveness(self) -> Liveness:
        return Liveness([*self.body, s.Assign([], self.results)])

    @cached_property
    def lasting(self) -> list[Variable]:
        """The own variables that are live at the start, or where control branches or joins."""
        liveness = self.liveness()
        live = liveness.mask(s.read_by(walk(self.results))) | liveness.before(self.body[0])
        for statement in (x for x in s.every(self.body) if x.blocks or isinstance(x, s.Guard)):
            live |= liveness.after[statement] | liveness.before(statement)
        found = set(liveness.members(live))
        return [x for x in self.own_variables if x in found]

    def _buffers(self) -> Iterator[Buffer]:
        yield from (x.backing for x in self.private.values() if x.backing)
        yield from [self.records.buffer] if self.records else []

    @property
    def expressions(self) -> Sequence[Expr]:
        sizes = [*self.extents, self.start, self.cycles, self.expected, *(x.length for x in self.private.values())]
        return list(map(index, [*sizes, *([self.suspension.cycles] if self.suspension else [])]))

    @cached_property
    def reads(self) -> set[s.Resource]:
        inside = s.read_by(walk(self.results)).union(*(x.reads for x in s.every(self.body)))
        shared = {x for x in inside if x in self.given or (isinstance(x, Buffer) and x not in self.private)}
        resumed: list[s.Resource] = [self.suspension.is_first, *self._buffers()] if self.suspension else []
        return s.read_by(self.nodes) | shared | set(resumed)

    @cached_property
    def writes(self) -> set[s.Resource]:
        written = (x for statement in s.every(self.body) for x in statement.writes)
        return {*(x for x in written if isinstance(x, Buffer) and x not in self.private), *self._buffers()}

    def renamed(self, find: Callable[[Buffer], Buffer]) -> Rows:
        def renamed(block: s.Block) -> s.Block:
            return [s.with_blocks(x, renamed) if x.blocks else x.renamed(find) or x for x in block]

        return replace(self, body=renamed(self.body))
