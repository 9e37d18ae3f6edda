"""Memory planning: where each buffer lies, and which outputs may lie on inputs.

As in register allocation, copies are coalesced, and then live ranges decide which buffers share memory.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import ALIGNMENT, Buffer, magnitude
from cudaep._compiler.lower.liveness import Liveness, LiveRange, live_ranges
from cudaep._compiler.program import Shareable
from cudaep._primitives import dims

_MOST_SET_ASIDE, _LEAST_DEFERRED = 1 << 28, 1 << 16
"""The most bytes that a run takes ahead for branches that it may not reach, and the least that are worth a pause."""
_MOST_APART = 1 << 20


@dataclass
class Memory:
    """The places of a program's buffers.

    A temporary of constant size has an offset in the arena. One that grows has a slot, which others may share.
    Those of the `lent` outputs are their own, so that the host can provide their memory.

    `swapped` buffers trade memory, so their offsets hold only at the start. As a loop on one block sees it, the
    offsets of the `shared` ones are in shared memory instead.
    """

    arena_size: int = 0
    offsets: dict[Buffer, int] = field(default_factory=dict)
    slots: dict[Buffer, int] = field(default_factory=dict)
    swapped: list[Buffer] = field(default_factory=list)
    lent: list[Buffer] = field(default_factory=list)
    shared: set[Buffer] = field(default_factory=set)
    merged: dict[Buffer, Buffer] = field(default_factory=dict)
    ranges: Mapping[Buffer, LiveRange] = field(default_factory=dict)

    def final(self, buffer: Buffer) -> Buffer:
        """The buffer that has taken this one's place."""
        path = []
        while buffer in self.merged:
            path.append(buffer)
            buffer = self.merged[buffer]
        self.merged.update(dict.fromkeys(path, buffer))
        return buffer


def plan(program: s.Block, memory_limit: int, has_grid: bool = False) -> Memory:
    """Coalesce the program's copies, and place its temporaries, for strategies that may include a grid."""
    memory = Memory()
    _coalesce(program, memory, lambda a, b: a.kind == b.kind == "temporary")
    swapped = _swap(program)

    def becomes_output(a: Buffer, b: Buffer) -> bool:
        return {a.kind, b.kind} == {"temporary", "output"} and swapped.keys().isdisjoint((a, b))

    _coalesce(program, memory, becomes_output)
    memory.ranges = ranges = live_ranges(Liveness(program), may_overlap=False)
    reserved = (x for x in s.every(program) if isinstance(x, s.Reserve | s.Copy) and x.buffer.kind == "temporary")
    born = {x.buffer: magnitude(dims.product(x.shape)) * x.buffer.dtype.itemsize for x in reserved}
    buffers = list(dict.fromkeys([*swapped, *born]))
    for buffer in swapped:
        # Two that swap hand their memory back and forth, so neither is ever free for a third.
        ranges[buffer] = LiveRange(-1, -1)
    for buffer in _deferred(program, [x for x in buffers if x.size], ranges, memory_limit) - swapped.keys():
        buffer.size = None  # Like one that grows, it then gets its memory when it is reserved.
    memory.swapped = [buffer for buffer in swapped if buffer.size is not None]
    # A slot grows to the largest of its buffers, so the large ones go first, and share a few.
    growing = sorted((buffer for buffer in buffers if buffer.size is None), key=lambda buffer: -born.get(buffer, 0))
    memory.lent = _foreseen(program, swapped)
    memory.slots = _first_fit({buffer: 1 for buffer in growing if buffer not in memory.lent}, ranges)
    memory.slots |= {buffer: k for k, buffer in enumerate(memory.lent, max(memory.slots.values(), default=-1) + 1)}
    fixed = [buffer for buffer in buffers if buffer.size is not None]
    apart = _kept_apart(program, fixed, min(_MOST_APART, memory_limit // 64)) if has_grid else {}
    memory.offsets, memory.arena_size = pack([x for x in fixed if x not in apart], ranges)
    for buffer, size in apart.items():
        memory.offsets[buffer], memory.arena_size = memory.arena_size, memory.arena_size + size
    return memory


def _foreseen(program: s.Block, swapped: Container[Buffer]) -> list[Buffer]:
    """The outputs that grow, if all their shapes follow from the inputs' and each keeps its memory to the end."""
    *reports, finish = (x for x in s.every(program) if isinstance(x, s.Deliver))
    growing = [buffer for buffer in finish.buffers if buffer.size is None]
    are_apart = len(set(growing)) == len(growing) and not any(buffer in swapped for buffer in growing)
    return growing if are_apart and not reports and finish.reads.isdisjoint(s.assigned(program)) else []


def _kept_apart(program: s.Block, fixed: list[Buffer], room: int) -> dict[Buffer, int]:
    """The smallest buffers that loops write, with their room. To reuse another's memory may cost a grid barrier."""
    loops = (x for x in s.every(program) if isinstance(x, s.While))
    written = {buffer for loop in loops for x in s.every(loop.body) for buffer in x.writes}
    sizes = {x: aligned(x.size or 0) for x in sorted(fixed, key=lambda x: x.size or 0) if x in written}
    totals = itertools.accumulate(sizes.values())
    return {x: size for (x, size), total in zip(sizes.items(), totals, strict=True) if total <= room}


def coalesced(program: s.Block) -> s.Block:
    """A copy of a program in which the temporaries that can be one are."""
    memory, program = Memory(), s.copied(program)
    _coalesce(program, memory, lambda a, b: a.kind == b.kind == "temporary")

    def moved(value: s.LoopValue) -> s.LoopValue:
        return value._replace(homes=[memory.final(x) if isinstance(x, Buffer) else x for x in value.homes])

    for loop in (x for x in s.every(program) if isinstance(x, s.While)):
        loop.state, loop.rows = list(map(moved, loop.state)), list(map(moved, loop.rows))
    return program


def _deferred(program: s.Block, fixed: list[Buffer], ranges: Mapping[Buffer, LiveRange], limit: int) -> set[Buffer]:
    """The large buffers that only branches write, if they had better stay out of the arena.

    That costs a pause for each, and they cannot reuse what is dead in the arena. So it is for a program that would not
    fit otherwise, or that saves much and fits even so.
    """

    def always(block: s.Block) -> Iterator[s.Statement]:
        for statement in block:
            yield from () if isinstance(statement, s.Reserve) else [statement]
            yield from always(statement.body) if isinstance(statement, s.While) else ()

    needed = {buffer for statement in always(program) for buffer in statement.writes}
    optional = {x: x.size for x in fixed if x not in needed and x.size and x.size >= _LEAST_DEFERRED}
    if not optional:
        return set()
    room = limit - sum(x.size or 0 for x in program[-1].whole_reads if x.kind == "output")
    whole, least = pack(fixed, ranges)[1], pack([x for x in fixed if x not in optional], ranges)[1]
    saves_much = whole - least > _MOST_SET_ASIDE and least + sum(optional.values()) <= room
    return set(optional) if whole > room or saves_much else set()


def aligned(size: int) -> int:
    """The room that a buffer of this size takes."""
    return -(-size // ALIGNMENT) * ALIGNMENT


def pack(buffers: list[Buffer], ranges: Mapping[Buffer, LiveRange]) -> tuple[dict[Buffer, int], int]:
    """An aligned offset for each buffer, and the bytes that they take together."""
    lines = _first_fit({buffer: aligned(buffer.size or 0) // ALIGNMENT for buffer in buffers}, ranges)
    offsets = {buffer: line * ALIGNMENT for buffer, line in lines.items()}
    return offsets, aligned(max((offset + (x.size or 0) for x, offset in offsets.items()), default=0))


def _first_fit(sizes: Mapping[Buffer, int], ranges: Mapping[Buffer, LiveRange]) -> dict[Buffer, int]:
    """For each buffer in turn, the lowest offset at which it overlaps none that it interferes with."""
    taken, offsets = _SegmentTree(0, 1), {}
    for buffer, size in sizes.items():
        offset = offsets[buffer] = _first_gap(taken.blocked(ranges[buffer]), size)
        while taken.end < offset + size:
            taken = taken.doubled()
        taken.add(offset, offset + size, ranges[buffer])
    return offsets


def _first_gap(blocked: Iterable[_SegmentTree], size: int) -> int:
    offset = 0
    for segment in blocked:
        if offset + size <= segment.start:
            break
        offset = segment.end
    return offset


@dataclass(slots=True)
class _SegmentTree:
    """A range of offsets, and when they are in use. A search passes over many live buffers in one step."""

    start: int
    end: int
    halves: tuple[_SegmentTree, ...] = ()
    anywhere: LiveRange = field(default_factory=LiveRange)
    """Of the buffers that overlap the segment."""
    covering: LiveRange = field(default_factory=LiveRange)
    """Of those that cover it."""
    full: int = 0
    """The points at which every offset in it is needed."""

    def doubled(self) -> _SegmentTree:
        return _SegmentTree(0, 2 * self.end, (self, _SegmentTree(self.end, 2 * self.end)), self.anywhere)

    def add(self, start: int, end: int, live: LiveRange) -> None:
        if end <= self.start or self.end <= start:
            return
        self.anywhere = self.anywhere.joined(live)
        if start <= self.start and self.end <= end:
            self.covering = self.covering.joined(live)
            self.full |= live.needed
            return
        middle = (self.start + self.end) // 2
        low, high = self.halves = self.halves or (_SegmentTree(self.start, middle), _SegmentTree(middle, self.end))
        low.add(start, end, live)
        high.add(start, end, live)
        self.full |= low.full & high.full

    def blocked(self, live: LiveRange) -> Iterator[_SegmentTree]:
        """The segments that a buffer with this live range cannot use, in order."""
        pending = [self]
        while pending:
            segment = pending.pop()
            if segment.full & live.written or segment.covering.interferes(live):
                yield segment
            elif segment.anywhere.interferes(live):
                pending += reversed(segment.halves)


def _copies(block: s.Block, depth: int = 0) -> Iterator[tuple[int, s.Copy]]:
    for statement in block:
        if type(statement) is s.Copy:
            yield depth, statement
        for inner in statement.blocks:
            yield from _copies(inner, depth + isinstance(statement, s.While))


def _coalesce(program: s.Block, memory: Memory, allowed: Callable[[Buffer, Buffer], bool]) -> None:
    """Merge the two ends of each copy that are `allowed` to be one and do not interfere, innermost loops first."""
    liveness = Liveness(program)
    ranges = live_ranges(liveness, may_overlap=True)
    merged, find = memory.merged, memory.final
    members: dict[Buffer, int] = {}
    for _, copy in sorted(_copies(program), key=lambda found: -found[0]):
        kept, gone = find(copy.buffer), find(copy.source)
        is_wanted = kept is not gone and allowed(kept, gone) and kept.size == gone.size
        if is_wanted and not ranges[kept].interferes(ranges[gone]):
            kept, gone = (gone, kept) if gone.kind == "output" else (kept, gone)
            merged[gone] = kept
            ranges[kept] = ranges[kept].joined(ranges.pop(gone))
            members[kept] = members.get(kept, 0) | members.pop(gone, 0) | liveness.mask([kept, gone])

    def renamed(statement: s.Statement) -> s.Statement | None:
        if isinstance(statement, s.Reserve):
            # A buffer that takes over from a live one does not start afresh.
            buffer = find(statement.buffer)
            others = members.get(buffer, 0) & ~liveness.mask([statement.buffer])
            return s.Reserve(buffer, statement.shape, statement.fresh and not others & liveness.after[statement])
        return statement if merged.keys().isdisjoint(statement.reads | statement.writes) else statement.renamed(find)

    s.edit(program, renamed)


def _swap(program: s.Block) -> dict[Buffer, None]:
    """Turn the copies in loops whose source is dead into swaps, and give the buffers that take part."""
    liveness, chosen = Liveness(program), {}
    for depth, copy in _copies(program):
        a, b = copy.buffer, copy.source
        is_dead = not liveness.after[copy] & liveness.mask([b])
        if depth and a.kind == b.kind == "temporary" and a.size == b.size and is_dead:
            chosen[copy] = s.Swap(a, b, copy.shape)
    s.edit(program, lambda statement: chosen.get(statement, statement) if isinstance(statement, s.Copy) else statement)
    return dict.fromkeys(buffer for copy in chosen for buffer in (copy.buffer, copy.source))


def shareable(program: s.Block) -> Shareable:
    """The outputs that a caller may bind to the very memory of an input.

    An input may be an output's memory if it is done with before that output is first written.

    A program that may yet find an assumption broken is not done with any input, since it would have to start again.
    """
    last_reads: dict[Buffer, int] = {}
    writers: defaultdict[s.Resource, list[int]] = defaultdict(list)
    last_assumption, end = -1, len(program) - 1
    for step, top in enumerate(program):
        for x in s.every([top]):
            last_reads.update((read, step) for read in x.reads if isinstance(read, Buffer) and read.kind == "input")
            for written in () if isinstance(x, s.Reserve) else x.writes:
                writers[written].append(step)
            if isinstance(x, s.Guard) and x.check.description.problem is None:
                last_assumption = step
    found, earliest = Shareable(), {}
    for source, step in sorted(last_reads.items(), key=lambda item: -item[1]):
        found.last_reads[source.position] = source.size, max(step, last_assumption)
        earliest[source.size] = max(step, last_assumption)
    for output in (x for x in program[-1].whole_reads if x.kind == "output"):
        steps = [*writers[output], end]
        found.first_writes[output.position] = output.size, steps[0]
        if earliest.get(output.size, end) < steps[0]:
            found.overwrites.add(steps[0])
        # A copy onto itself is skipped.
        if (origin := _copied_input(program[steps[0]])) is not None and origin.size == output.size:
            step = next(k for k in steps if _copied_input(program[k]) is not origin)
            if found.last_reads[origin.position][1] < step:
                found.copied.add((origin.position, output.position))
                found.overwrites.add(step)
    found.overwrites.discard(end)
    return found


def _copied_input(statement: s.Statement) -> Buffer | None:
    return statement.source if type(statement) is s.Copy and statement.source.kind == "input" else None
