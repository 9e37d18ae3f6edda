"""What a loop keeps in a block's shared memory. Each such buffer has its home too, for before and after."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from cudaep._compiler.lower import costs
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import Buffer
from cudaep._compiler.lower.memory import Memory, aligned, pack

_SPARSE = 4
"""Of a sparse buffer, such as a scanned input, a trip reads less than one element in so many."""


class SharedMemory(NamedTuple):
    """A block's dynamic shared memory during one loop: the `weights`, and `state_size` bytes that the loop writes.

    The `loaded` state is copied in before the loop, and the `stored` state out after it. Weights are copied in on every
    launch.
    """

    offsets: dict[Buffer, int] = {}  # noqa: RUF012
    state_size: int = 0
    size: int = 0
    weights: tuple[Buffer, ...] = ()
    loaded: tuple[Buffer, ...] = ()
    stored: tuple[Buffer, ...] = ()
    state_start: int = 0

    def with_state(
        self,
        state: Sequence[Buffer],
        memory: Memory,
        live_before: Collection[s.Resource],
        live_after: Collection[s.Resource],
    ) -> SharedMemory:
        """This, which has no state yet, with some behind what it has."""
        (offsets, size), start = pack(list(state), memory.ranges), aligned(self.size)
        offsets = self.offsets | {buffer: start + offset for buffer, offset in offsets.items()}
        loaded, stored = (tuple(x for x in state if x in live) for live in (live_before, live_after))
        return SharedMemory(offsets, size, start + size, self.weights, loaded, stored, start)


def place(
    loop: s.Block, memory: Memory, room: int, live_before: Collection[s.Resource], live_after: Collection[s.Resource]
) -> SharedMemory:
    """Fill `room` bytes: what a trip reads densely first, state before weights, and the small before the large."""
    statements = list(s.every(loop))
    written = set().union(*(x.writes for x in statements))
    delivered = {buffer for x in statements if isinstance(x, s.Deliver) for buffer in x.buffers}
    read: Counter[Buffer] = Counter()
    for buffer, elements in _reads(loop, 0):
        read[buffer] += elements
    # Equal sizes go together, so two that swap lie in one kind of memory.
    groups: defaultdict[tuple[bool, bool, int, int], list[Buffer]] = defaultdict(list)
    swapped = [x for swap in statements if isinstance(swap, s.Swap) for x in (swap.buffer, swap.source)]
    held_back = {x.size for x in swapped if x in delivered}
    for k, buffer in enumerate(dict.fromkeys([*swapped, *read])):
        if buffer.size and buffer not in delivered and not (buffer in swapped and buffer.size in held_back):
            is_sparse = buffer not in swapped and _SPARSE * read[buffer] * buffer.dtype.itemsize < buffer.size
            is_weight = buffer not in written and buffer not in swapped
            groups[is_sparse, is_weight, buffer.size, k if is_weight else 0].append(buffer)
    state: list[Buffer] = []
    weights: list[Buffer] = []
    state_size = weights_size = 0
    for (_, is_weight, size, _), group in sorted(groups.items(), key=lambda item: item[0]):
        more = len(group) * aligned(size)
        if is_weight:
            if state_size + weights_size + more > room:
                state_size = pack(state, memory.ranges)[1]
            if state_size + weights_size + more <= room:
                weights, weights_size = weights + group, weights_size + more
        elif size <= room:
            # Packing is slow, and until room is short the sum of the sizes will do.
            is_short = state_size + weights_size + more > room
            total = pack(state + group, memory.ranges)[1] if is_short else state_size + more
            if total + weights_size <= room:
                state, state_size = state + group, total
    ends = list(itertools.accumulate((aligned(x.size or 0) for x in weights), initial=0))
    placed = SharedMemory(dict(zip(weights, ends, strict=False)), size=ends[-1], weights=tuple(weights))
    return placed.with_state(state, memory, live_before, live_after)


def _reads(block: s.Block, times: int) -> Iterator[tuple[Buffer, int]]:
    """The buffers that loops read, with about how many elements in each trip of the outermost."""
    for statement in block:
        if isinstance(statement, s.While):
            if statement.by_rows is None:
                yield from _reads(statement.body, times * max(costs.passes(statement), 1) or 1)
        elif isinstance(statement, s.If):
            for arm in statement.arms:
                yield from _reads(arm, times)
        elif times:
            work = s.stage_of(statement) or statement
            extents = work.extents if isinstance(work, s.Stage) else ()
            for access in (node.access for node in work.nodes if node.op == "load"):
                along = (x for axis, x in enumerate(extents) if access.indirect or access.stride(axis) != 0)
                yield access.buffer, times * math.prod(map(costs.typical, along))
            yield from ((x, times * (x.size or 0) // x.dtype.itemsize) for x in work.whole_reads)
