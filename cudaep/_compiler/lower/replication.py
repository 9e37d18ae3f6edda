"""Small stages that every block of a grid does for itself, so that no block waits at a grid barrier for the result.

What they write lies in each block's shared memory. All copies stay alike, as the same code runs on the same values.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from cudaep._compiler.lower import costs
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import Buffer
from cudaep._compiler.lower.memory import Memory, pack
from cudaep._primitives import dims

_MOST_POINTS, _MOST_OPERATIONS = 1 << 12, 1 << 15
"""One block does so much in about the time of a grid barrier."""
_MOST_BYTES = 1 << 15
"""More would leave a multiprocessor room for fewer blocks, or for fewer weights."""


@dataclass(eq=False)
class Replicated(s.Stage):
    """A stage that each block does whole, into buffers of its own."""


def replicate(loop: s.Block, memory: Memory, room: int) -> list[Buffer]:
    """Replicate what can be in a loop, with at most `room` bytes, and give the buffers that each block must have."""
    statements = [x for x in s.every(loop) if not isinstance(x, s.Reserve)]
    small = [x for x in statements if type(x) is s.Stage and _is_small(x)]
    common: set[s.Resource] = {
        x for statement in statements if isinstance(statement, s.Deliver) for x in statement.buffers
    }
    swaps = [x for x in statements if isinstance(x, s.Swap)]
    pairs = [(x.buffer, x.source) for x in swaps]
    while True:
        stages = [x for x in small if all(y.buffer.size and y.buffer not in common for y in x.targets)]
        others = set(statements).difference(stages, swaps)
        targets = [*(x.buffer for stage in stages for x in stage.targets), *(x for pair in pairs for x in pair)]
        buffers = dict.fromkeys(x for x in targets if x.size and x not in common)
        # A buffer can have only one kind of writer, and two that swap lie in one kind of memory.
        lost = {x for statement in others for x in statement.writes if x in buffers}
        lost |= {x for pair in pairs if not set(pair) <= buffers.keys() for x in pair if x in buffers}
        if not buffers:
            return []
        if not lost and (excess := pack(list(buffers), memory.ranges)[1] - min(room, _MOST_BYTES)) <= 0:
            break
        common.update(lost or _largest(buffers, excess))
    made: dict[s.Statement, s.Statement] = {
        x: Replicated(x.extents, x.stores, x.reduction, origins=x.origins) for x in stages
    }
    s.edit(loop, lambda statement: made.get(statement, statement))
    return list(buffers)


def _largest(buffers: Iterable[Buffer], size: int) -> Iterator[Buffer]:
    """The fewest buffers that have so many bytes together."""
    for buffer in sorted(buffers, key=lambda x: -(x.size or 0)):
        yield buffer
        if (size := size - (buffer.size or 0)) <= 0:
            return


def _is_small(stage: s.Stage) -> bool:
    # Points that meet in one element could leave each block with another winner.
    is_ordered = not stage.serial and not stage.scatters
    points = dims.bounds(dims.product(stage.extents))[1]
    return is_ordered and points <= _MOST_POINTS and points * costs.operations(stage) <= _MOST_OPERATIONS
