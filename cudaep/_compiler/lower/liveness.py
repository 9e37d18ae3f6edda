"""Liveness: which buffers and variables may still be read after each statement, and which buffers interfere.

Sets are bit vectors in Python integers, so a statement costs a few operations however much is live across it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import Buffer
from cudaep._devices import cancellation

T = TypeVar("T", bound=Hashable)


class BitVectors(Generic[T]):
    """Sets of items as integers. Each item gets a bit when it is first seen."""

    def __init__(self) -> None:
        self._items: list[T] = []
        self._bits: dict[T, int] = {}

    def mask(self, items: Iterable[T]) -> int:
        mask = 0
        for item in items:
            if item not in self._bits:
                self._bits[item] = len(self._items)
                self._items.append(item)
            mask |= 1 << self._bits[item]
        return mask

    def members(self, mask: int) -> Iterator[T]:
        while mask:
            bit = mask.bit_length() - 1
            mask ^= 1 << bit
            yield self._items[bit]


class Liveness(BitVectors[s.Resource]):
    """The live sets of a program. Constants and inputs are left out: nothing writes them."""

    def __init__(self, program: s.Block) -> None:
        super().__init__()
        self.after: dict[s.Statement, int] = {}
        self.at_top: dict[s.While, int] = {}
        """What is live at the start of a pass through the body."""
        self._entering: dict[s.Statement, int] = {}
        """What is live before each loop and each branch."""
        self._exposed: dict[s.While, int] = {}
        self._block(program, 0)

    def mask(self, items: Iterable[s.Resource]) -> int:
        return super().mask(x for x in items if not isinstance(x, Buffer) or x.is_writable)

    def before(self, statement: s.Statement) -> int:
        if statement.blocks:
            return self._entering[statement]
        return self.after[statement] & ~self.mask(statement.kills) | self.mask(statement.reads)

    def _block(self, block: s.Block, live: int) -> int:
        for statement in reversed(block):
            cancellation.poll()
            self.after[statement] = live
            if isinstance(statement, s.While):
                if statement not in self._exposed:
                    self._exposed[statement] = self._block(statement.body, 0)
                live |= self._exposed[statement] | self.mask(statement.reads)
                self._entering[statement], self.at_top[statement] = live, self._block(statement.body, live)
            elif isinstance(statement, s.If):
                then, otherwise = (self._block(arm, live) for arm in statement.arms)
                live = self._entering[statement] = self.mask(statement.reads) | then | otherwise
            else:
                live = self.before(statement)
        return live


class LiveRange(NamedTuple):
    """The points at which a buffer is written, and those at which it is needed. A point is one write of one buffer."""

    written: int = 0
    needed: int = 0

    def interferes(self, other: LiveRange) -> bool:
        return bool(self.written & other.needed or other.written & self.needed)

    def joined(self, other: LiveRange) -> LiveRange:
        return LiveRange(self.written | other.written, self.needed | other.needed)


def live_ranges(liveness: Liveness, may_overlap: bool) -> defaultdict[Buffer, LiveRange]:
    """Each buffer's live range.

    With `may_overlap` the question is whether two can be one buffer: a copy's ends can, and so can a stage's input
    and output if each point reads only the element that it writes.
    """
    written: defaultdict[s.Resource, int] = defaultdict(int)
    needed: defaultdict[s.Resource, int] = defaultdict(int)
    previous, point = 0, 1
    for statement, after in liveness.after.items():
        targets = [x for x in statement.writes if isinstance(x, Buffer)]
        if not targets or (may_overlap and isinstance(statement, s.Reserve)):
            continue
        kept, read = after | liveness.mask(targets), liveness.mask(statement.reads)
        in_step = _read_in_step(statement, liveness) if may_overlap and isinstance(statement, s.Stage) else {}
        for buffer in targets:
            now = kept | read & ~in_step.get(buffer, 0)
            if may_overlap and isinstance(statement, s.Copy):
                now &= ~liveness.mask([statement.source])
            # Only what changes is visited: all its bits from this point on are flipped.
            for resource in liveness.members(now ^ previous):
                needed[resource] ^= -point
            written[buffer] |= point
            previous, point = now, point << 1
    return defaultdict(
        LiveRange, {x: LiveRange(written[x], bits) for x, bits in needed.items() if isinstance(x, Buffer)}
    )


def _read_in_step(stage: s.Stage, liveness: Liveness) -> dict[Buffer, int]:
    """For a buffer that `stage` stores into, those that each point reads only at the offset at which it stores."""
    offsets: defaultdict[Buffer, set[Hashable]] = defaultdict(set)
    for access in stage.loads:
        offsets[access.buffer].add(access[1:])
    only_at: defaultdict[Hashable, int] = defaultdict(int)
    for buffer, (offset, *others) in offsets.items():
        only_at[offset] |= 0 if others else liveness.mask([buffer])
    counts = Counter(target.buffer for target in stage.targets)
    stored = () if stage.serial else (store.access for store in stage.stores)
    return {x.buffer: only_at[x[1:]] for x in stored if counts[x.buffer] == 1 and not x.indirect}
