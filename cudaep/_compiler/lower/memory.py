"""Giving buffers memory. As in register allocation, copies are coalesced and then lifetimes decide who shares."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import ALIGNMENT, Buffer
from cudaep._compiler.lower.liveness import Liveness, LiveRange, live_ranges


@dataclass
class Memory:
    """A temporary of constant size has an offset in the arena. One that grows has a slot, which others may share.

    `swapped` buffers trade memory, so their offsets hold only at the start. The offsets of the `near` ones are in a
    block's shared memory instead: state first, then copies of constants. The arena ends with room to stow that state.
    """

    arena_size: int = 0
    offsets: dict[Buffer, int] = field(default_factory=dict)
    slots: dict[Buffer, int] = field(default_factory=dict)
    swapped: list[Buffer] = field(default_factory=list)
    near: set[Buffer] = field(default_factory=set)
    near_state_size: int = 0
    near_size: int = 0
    merged: dict[Buffer, Buffer] = field(default_factory=dict)

    def final(self, buffer: Buffer) -> Buffer:
        """The buffer that has taken this one's place."""
        path = []
        while buffer in self.merged:
            path.append(buffer)
            buffer = self.merged[buffer]
        self.merged.update(dict.fromkeys(path, buffer))
        return buffer


def plan(program: s.Block, near_bytes: int = 0) -> Memory:
    memory = Memory()
    _coalesce(program, memory, lambda a, b: a.kind == b.kind == "temporary")
    swapped = _swap(program)

    def becomes_output(a: Buffer, b: Buffer) -> bool:
        stays_near = 2 * (a.size or 0) <= near_bytes
        return {a.kind, b.kind} == {"temporary", "output"} and swapped.keys().isdisjoint((a, b)) and not stays_near

    _coalesce(program, memory, becomes_output)
    ranges = live_ranges(Liveness(program), may_overlap=False)
    born = (x.buffer for x in s.every(program) if isinstance(x, s.Reserve | s.Copy) and x.buffer.kind == "temporary")
    buffers = list(dict.fromkeys([*swapped, *born]))
    for buffer in swapped:
        # Two that swap hand their memory back and forth, so neither is ever free for a third.
        ranges[buffer] = LiveRange(-1, -1)
    memory.swapped = [buffer for buffer in swapped if buffer.size is not None]
    memory.slots = _first_fit({buffer: 1 for buffer in buffers if buffer.size is None}, ranges)
    fixed = [buffer for buffer in buffers if buffer.size is not None]
    if near_bytes > 0:
        _bring_near(memory, program, fixed, ranges, near_bytes)
    offsets, size = _pack([buffer for buffer in fixed if buffer not in memory.near], ranges)
    memory.offsets |= offsets
    memory.arena_size = size + memory.near_state_size
    return memory


def _bring_near(
    memory: Memory, program: s.Block, fixed: list[Buffer], ranges: Mapping[Buffer, LiveRange], room: int
) -> None:
    """What the loops use, smallest first. Equal sizes go together, so two that swap lie in one kind of memory."""
    inside = [x for loop in s.every(program) if isinstance(loop, s.While) for x in s.every(loop.body)]
    used = set().union(*(x.reads | x.writes for x in inside))
    for largest in sorted({x.size for x in fixed if x in used and x.size and x.size <= room}, reverse=True):
        offsets, size = _pack([x for x in fixed if x in used and (x.size or 0) <= largest], ranges)
        if size <= room:
            memory.offsets, memory.near_state_size, memory.near_size = offsets, size, size
            break
    weights = dict.fromkeys(node.data[0] for x in inside for node in x.nodes if node.op == "load")
    for buffer in sorted((x for x in weights if x.kind == "constant"), key=lambda x: x.size):
        if memory.near_size + buffer.size <= room:
            memory.offsets[buffer], memory.near_size = memory.near_size, _aligned(memory.near_size + buffer.size)
    memory.near = set(memory.offsets)


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _pack(buffers: list[Buffer], ranges: Mapping[Buffer, LiveRange]) -> tuple[dict[Buffer, int], int]:
    """An aligned offset for each buffer, and the bytes that they take together."""
    lines = _first_fit({buffer: _aligned(buffer.size or 0) // ALIGNMENT for buffer in buffers}, ranges)
    offsets = {buffer: line * ALIGNMENT for buffer, line in lines.items()}
    return offsets, _aligned(max((offset + (x.size or 0) for x, offset in offsets.items()), default=0))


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
    """When the offsets from `start` to `end` are in use. A search passes over many live buffers in one step."""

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
        return statement if merged.keys().isdisjoint(statement.reads | statement.writes) else _renamed(statement, find)

    s.edit(program, renamed)


def _renamed(statement: s.Statement, find: Callable[[Buffer], Buffer]) -> s.Statement | None:
    def move(access: e.Access) -> e.Access:
        return access._replace(buffer=find(access.buffer))

    def change(node: e.Expr) -> e.Expr:
        return e.load(move(node.access)) if node.op == "load" else node

    match statement:
        case s.Stage():
            return statement.rewritten(change, move)
        case s.Assign():
            new = e.rewrite(statement.values, change)
            return replace(statement, values=[new[value] for value in statement.values])
        case s.Copy() | s.Sort():
            buffer, source = find(statement.buffer), find(statement.source)
            return None if buffer is source else replace(statement, buffer=buffer, source=source)
        case s.Deliver():
            return replace(statement, buffers=list(map(find, statement.buffers)))
    return statement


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
