"""The parts of a scan and of a sort, as `splitting` makes them and a GPU's emitters take them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower import statements as s
from cudaep._devices import BLOCK_THREADS
from cudaep._primitives import Dim, dims

TERMS_PER_THREAD = 4
"""The neighbouring terms of a scan that a thread adds up by itself, before it asks the other threads for theirs."""

ROWS_TO_FILL_A_GRID = 128

TILE = BLOCK_THREADS
"""The keys that a block sorts."""


@dataclass(eq=False)
class ChunkedScan(s.Stage):
    """A recurrence whose rows are scanned in chunks, side by side.

    An earlier stage has stored the total of each of a row's chunks but the last, from `totals` on.
    """

    chunk: Dim = field(kw_only=True)
    totals: e.Access = field(kw_only=True)

    @property
    def values(self) -> list[e.Expr]:
        return [*super().values, e.load(self.totals)]


class Recurrence(NamedTuple):
    """A stage that stores `op(previous, term)` in the element after `previous`, in order along `axis`."""

    stage: s.Stage
    axis: int
    op: str
    previous: e.Access
    term: e.Expr

    @staticmethod
    def find(stage: s.Stage) -> Recurrence | None:
        if len(stage.serial) != 1 or len(stage.stores) != 1:
            return None
        (axis,), ((target, value, combine),) = stage.serial, stage.stores
        if combine or target.indirect or value.op not in ("add", "multiply"):
            return None
        previous = target._replace(offset=target.offset - target.stride(axis))
        if value.args[0] is not e.load(previous) or target.buffer in s.read_by(e.walk(value.args[1:])):
            return None
        return Recurrence(stage, axis, value.op, previous, value.args[1])

    @property
    def length(self) -> Dim:
        return self.stage.extents[self.axis]

    @property
    def rows(self) -> Dim:
        return dims.product(extent for axis, extent in enumerate(self.stage.extents) if axis != self.axis)

    @property
    def chunk(self) -> Dim:
        """The terms that one group of threads goes through."""
        return self.stage.chunk if isinstance(self.stage, ChunkedScan) else self.length

    @property
    def chunks(self) -> Dim:
        return dims.ceil_divide(self.length, self.chunk) if isinstance(self.stage, ChunkedScan) else 1


class Runs(NamedTuple):
    """Rows that are cut into runs of `span` keys: the `count` largest of each, in order, and their positions."""

    span: Dim
    keys: e.Buffer
    positions: e.Buffer


@dataclass(eq=False)
class SortPass(s.Sort):
    """A pass of a sort. It merges every `ways` of the `given` runs, or if there are none sorts tiles.

    `buffer` takes the positions. Only the last pass, which leaves one run in each row, has no use for `keys`.
    """

    keys: e.Buffer | None = None
    given: Runs | None = None
    ways: int = 1

    @property
    def span(self) -> Dim:
        return TILE if self.given is None else self.given.span * self.ways

    @property
    def expressions(self) -> list[e.Expr]:
        return [*super().expressions, e.index(self.span)]

    @property
    def whole_reads(self) -> list[e.Buffer]:
        return [self.source] if self.given is None else [self.given.keys, self.given.positions]

    @property
    def writes(self) -> set[s.Resource]:
        return {self.buffer, self.keys or self.buffer}

    def renamed(self, find: Callable[[e.Buffer], e.Buffer]) -> SortPass:
        given = self.given and Runs(self.given.span, find(self.given.keys), find(self.given.positions))
        keys = self.keys and find(self.keys)
        return replace(self, buffer=find(self.buffer), source=find(self.source), keys=keys, given=given)


def room(sort: s.Sort, span: Dim) -> Dim:
    """The elements that a sort's runs of `span` keys take up."""
    return sort.rows * dims.ceil_divide(sort.length, span) * dims.minimum(sort.count, span)
