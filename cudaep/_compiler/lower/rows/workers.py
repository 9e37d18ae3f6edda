"""The workers that rows are given to, and what a row's statements cost on each, in cycles."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeGuard

from cudaep._compiler.lower import costs
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.costs import GPU, Machine
from cudaep._compiler.lower.expressions import magnitude
from cudaep._compiler.lower.rows.statement import Worker
from cudaep._primitives import Dim, dims

LANES = 16
CYCLES_PER_CALL = 10
_CYCLES_PER_OPERATION = 4
"""Of a GPU's thread, whose instructions wait for each other."""
_MOST_NESTED_TRIPS = 1 << 16


class Plan(NamedTuple):
    """A worker, the rows in a group along the last of the row axes, and on a GPU the threads in a block."""

    worker: Worker
    tile: int
    threads: int = 1

    @property
    def is_scalar(self) -> bool:
        return self.worker in ("thread", "lane")

    def price(self, statement: s.Statement) -> Dim:
        """What a statement of its body costs a group, without the blocks in it."""
        points, work = points_of(statement), costs.operations(statement)
        if self.worker == "lane":
            return points * work * -(-self.tile // LANES)
        is_inline = not isinstance(statement, s.Parallel) or (self.worker == "core" and s.is_scalar(statement))
        if self.worker == "thread" or is_inline:
            return points * work * (1 if self.worker == "core" else _CYCLES_PER_OPERATION)
        if self.worker == "block":
            return GPU.block_barrier + (points // self.threads + 1) * work * _CYCLES_PER_OPERATION
        return CYCLES_PER_CALL + points * (1 if _is_in_register_tiles(statement) else work) // _vector_length(statement)

    def at_once(self, machine: Machine) -> int:
        """How many groups run side by side at full speed. A CPU counts as one core."""
        blocks = 1 if machine.strategies == ("block",) else machine.multiprocessors
        threads = blocks * GPU.operations_per_cycle * _CYCLES_PER_OPERATION
        return threads if self.worker == "thread" else max(threads // self.threads, 1) if self.worker == "block" else 1


def points_of(statement: s.Statement) -> Dim:
    if isinstance(statement, s.Sort):
        return statement.rows * statement.length * magnitude(statement.length).bit_length() * 4
    if isinstance(statement, s.Copy):
        return dims.product(statement.shape)
    return dims.product(statement.extents) if isinstance(statement, s.Stage) else 1


def is_product(statement: s.Statement) -> TypeGuard[s.Stage]:
    return isinstance(statement, s.Stage) and statement.reduction is not None and statement.reduction.is_product


def _is_in_register_tiles(statement: s.Statement) -> bool:
    """Whether it is a product that uses each element of both factors several times, so that its loads cost nothing."""
    if not is_product(statement):
        return False
    sizes = list(map(magnitude, statement.extents))
    uses = (math.prod(n for axis, n in enumerate(sizes) if load.stride(axis) == 0) for load in statement.loads)
    return min(uses, default=0) >= LANES // 2


def _vector_length(statement: s.Statement) -> int:
    if not isinstance(statement, s.Stage):
        return 1
    lengths = (magnitude(x) for axis, x in statement.collapsed().items() if axis not in statement.serial)
    return min(max(lengths, default=1), LANES) or 1


def total(block: s.Block, price: Callable[[s.Statement], Dim]) -> Dim:
    """The price of a block with both arms of each branch, and its loops at their known or typical trips."""
    prices = [price(x) for x in block]
    for x in block:
        passes = (x.trips if is_short(x) else costs.passes(x)) if isinstance(x, s.While) else 1
        prices += [total(inner, price) * (passes or 0) for inner in x.blocks]
    return dims.total(prices)


def is_short(loop: s.While) -> bool:
    """Whether a loop inside a row ends soon enough to need no place to stop."""
    return isinstance(loop.trips, int) and loop.trips <= _MOST_NESTED_TRIPS
