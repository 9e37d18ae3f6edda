"""Barrier placement: threads wait for each other only before touching memory that another has touched since."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from cudaep._compiler.emit.dialect import Barrier, ThreadMapping
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import Access, Buffer, Variable, variables_of
from cudaep._compiler.lower.liveness import BitVectors
from cudaep._compiler.lower.memory import Memory
from cudaep._compiler.lower.replication import Replicated
from cudaep._compiler.lower.rows.statement import Rows
from cudaep._devices import cancellation


class _Span(NamedTuple):
    """Bytes of the arena or of shared memory, or all of a buffer that is a `space` of its own."""

    space: Hashable
    start: int = 0
    end: int = 1


class _Touch(NamedTuple):
    """A read or a write of a span that no barrier has yet made visible to all threads.

    Touches with one `owner` have each element in one thread. That holds while the `variables` keep their values.
    A `single_block` touch is the first block's, or one of shared memory. A block barrier makes it `fenced`.
    """

    span: _Span
    is_write: bool
    single_block: bool
    owner: Hashable = None
    variables: frozenset[Variable] = frozenset()
    fenced: bool = False


class _Touches(BitVectors[_Touch]):
    """Sets of touches, with the masks by which a statement finds the few that concern it."""

    def __init__(self) -> None:
        super().__init__()
        self.of_span: defaultdict[_Span, int] = defaultdict(int)
        self.of_variable: defaultdict[s.Resource, int] = defaultdict(int)
        self._unfenced = 0

    def mask(self, items: Iterable[_Touch]) -> int:
        mask = 0
        for touch in items:
            # The next bit is the same touch when it is fenced, so a barrier is one shift.
            forms = [touch._replace(fenced=x) for x in (False, True)] if touch.single_block else [touch]
            bits = super().mask(forms)
            mask |= super().mask([touch])
            self.of_span[touch.span] |= bits
            self._unfenced |= bits & -bits if touch.single_block else 0
            for variable in touch.variables:
                self.of_variable[variable] |= bits
        return mask

    def fenced(self, pending: int) -> int:
        """The set `pending` after a block barrier."""
        return pending & ~self._unfenced | (pending & self._unfenced) << 1

    def changed(self, pending: int, chosen: int, change: Callable[[_Touch], _Touch]) -> int:
        """The set `pending`, with `change` applied to those of its touches that are `chosen`."""
        return pending & ~chosen | self.mask(map(change, self.members(pending & chosen)))


def place(
    program: s.Block, memory: Memory, mappings: Mapping[s.Statement, ThreadMapping], one_block: bool
) -> dict[s.Statement, Barrier]:
    """The barrier that must come before each statement."""
    placer = _Placer(program, memory, mappings, one_block)
    placer.block(program, 0)
    return placer.before


class _Placer:
    """A forward pass over the program, whose state is the set of the touches that are `pending`."""

    def __init__(
        self, program: s.Block, memory: Memory, mappings: Mapping[s.Statement, ThreadMapping], one_block: bool
    ) -> None:
        self._memory, self._mappings, self._one_block = memory, mappings, one_block
        self.before: dict[s.Statement, Barrier] = {}
        self._at_top: dict[s.While, int] = {}
        self._sets = _Touches()
        self._touches = {statement: self._sets.mask(self._touches_of(statement)) for statement in s.every(program)}
        self._overlapping = _overlaps(set(self._sets.of_span))

    def block(self, block: s.Block, pending: int) -> int:
        for statement in block:
            cancellation.poll()
            if isinstance(statement, s.While):
                pending = self._loop(statement, pending)
            elif isinstance(statement, s.If):
                then, otherwise = (self.block(arm, pending) for arm in statement.arms)
                pending = then | otherwise
            elif isinstance(statement, s.Swap):
                pending = self._passed(self._swap(statement, pending), Barrier.BLOCK)
            elif not isinstance(statement, s.Finish):
                pending = self._statement(statement, pending)
        return pending

    def _swap(self, swap: s.Swap, pending: int) -> int:
        a, b = self._span(swap.buffer), self._span(swap.source)
        either = self._sets.of_span[a] | self._sets.of_span[b]
        return self._sets.changed(pending, either, lambda x: x._replace(span=b if x.span == a else a))

    def _loop(self, loop: s.While, pending: int) -> int:
        """What is pending after a loop, as a fixed point.

        Barriers are only ever added, and what may be pending at the top only grows, so this ends.
        """
        # What came before the loop is waited for once, not on every trip.
        inside = functools.reduce(operator.or_, (self._touches[x] for x in s.every(loop.body)), 0)
        top = self._wait(loop, pending, inside) | self._at_top.get(loop, 0)
        while (end := self.block(loop.body, top)) & ~top:
            top |= end
        self._at_top[loop] = top
        # The next time that the loop is reached, its rows may lie elsewhere, or its buffers have been swapped.
        owned = (self._touches[x] for x in loop.body if isinstance(x, Rows))
        return self._sets.changed(top, functools.reduce(operator.or_, owned, 0), _disowned)

    def _statement(self, statement: s.Statement, pending: int) -> int:
        sets, touches = self._sets, self._touches[statement]
        pending = self._wait(statement, pending, touches) | touches
        if (mapping := self._mappings.get(statement)) is not None:
            pending = self._passed(pending, mapping.ends_with)
        for variable in statement.kills:
            pending = sets.changed(pending, sets.of_variable[variable], _disowned)
        return pending

    def _wait(self, statement: s.Statement, pending: int, touches: int) -> int:
        needs = (
            _needed(old, new)
            for new in self._sets.members(touches)
            for span in self._overlapping[new.span]
            for old in self._sets.members(pending & self._sets.of_span[span])
        )
        self.before[statement] = max([self.before.get(statement, Barrier.NONE), *needs])
        return self._passed(pending, self.before[statement])

    def _passed(self, pending: int, barrier: Barrier) -> int:
        if barrier == Barrier.NONE:
            return pending
        if barrier == Barrier.GRID or self._one_block:
            return 0
        return self._sets.fenced(pending)

    def _span(self, buffer: Buffer) -> _Span:
        memory = self._memory
        if buffer in memory.slots:
            return _Span(memory.slots[buffer])
        if buffer in memory.offsets and buffer not in memory.swapped:
            start = memory.offsets[buffer]
            return _Span("shared" if buffer in memory.shared else "arena", start, start + (buffer.size or 0))
        return _Span(buffer)

    def _touches_of(self, statement: s.Statement) -> list[_Touch]:
        mapping = self._mappings.get(statement)
        if (stage := s.stage_of(statement)) is not None and mapping is not None:
            accesses = [*((x, False) for x in stage.loads), *((x, True) for x in stage.targets)]
            return [self._touch(x, is_write, mapping, stage) for x, is_write in accesses if x.buffer.is_writable]
        written = set() if isinstance(statement, s.Reserve) else statement.writes
        buffers = (x for x in statement.reads | written if isinstance(x, Buffer) and x.is_writable)
        single_block = self._one_block or (mapping is not None and mapping.single_block)
        # A group of rows has the same threads in every slice.
        owner = statement if isinstance(statement, Rows) else None
        return [_Touch(self._span(x), x in written, single_block or x in self._memory.shared, owner) for x in buffers]

    def _touch(self, access: Access, is_write: bool, mapping: ThreadMapping, stage: s.Stage) -> _Touch:
        span, is_shared = self._span(access.buffer), access.buffer in self._memory.shared
        single_block = is_shared or (mapping.single_block and not isinstance(stage, Replicated))
        if mapping.owners is None or single_block != mapping.single_block:
            return _Touch(span, is_write, single_block)
        if not mapping.owners[0] and mapping.threads == 1:
            return _Touch(span, is_write, single_block, "the first thread")
        if access.indirect:
            return _Touch(span, is_write, single_block)
        axes, width = mapping.owners
        steps = tuple((axis.extent, access.stride(axis.number)) for axis in axes)
        variables = frozenset(variables_of([access.offset, *(axis.extent for axis in axes)]))
        owner = steps, access.start, width, access.buffer.dtype.itemsize
        return _Touch(span, is_write, mapping.single_block, owner, variables)


def _disowned(touch: _Touch) -> _Touch:
    return touch._replace(owner=None, variables=frozenset())


def _overlaps(spans: set[_Span]) -> dict[_Span, list[_Span]]:
    """For each span, those that share a byte with it, found in one sweep by their starts."""
    found: dict[_Span, list[_Span]] = {span: [] for span in spans}
    reaching: defaultdict[Hashable, list[_Span]] = defaultdict(list)
    for span in sorted((x for x in spans if x.start < x.end), key=lambda x: x.start):
        earlier = [x for x in reaching[span.space] if x.end > span.start]
        for other in earlier:
            found[other].append(span)
        reaching[span.space] = [*earlier, span]
        found[span] += reaching[span.space]
    return found


def _needed(old: _Touch, new: _Touch) -> Barrier:
    """The barrier between two touches of spans that overlap."""
    if not (old.is_write or new.is_write):
        return Barrier.NONE
    if old.owner is not None and (old.owner, old.single_block, old.span.start) == (
        new.owner,
        new.single_block,
        new.span.start,
    ):
        return Barrier.NONE
    if old.single_block and new.single_block:
        return Barrier.NONE if old.fenced else Barrier.BLOCK
    return Barrier.GRID
