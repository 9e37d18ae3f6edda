"""The cost model: rough running times in cycles, which choose a launch strategy and how long a launch goes on.

The GPU's constants are orders of magnitude from published reports. None has been measured with this code.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import magnitude
from cudaep._devices.meter import GPU_LIMIT
from cudaep._primitives import Dim, dims
from cudaep._primitives.elementwise import TRANSCENDENTAL

_CPU_OPERATIONS, _BLOCK_OPERATIONS = 16, 64
"""What a core, or one multiprocessor, does in a cycle."""
_BLOCK_BARRIER, _GRID_BARRIER, _LAUNCH, _WAIT = 50, 3_000, 12_000, 30_000
_BLAS_GAIN, _CYCLES_PER_KEY = 4, 8
_MOST_SINGLE_BLOCK_OPERATIONS = 1 << 12


class Machine(NamedTuple):
    """The device that a program is for.

    `strategies` are those to choose from: "c" alone, or some of "block", "grid" and "staged".
    """

    strategies: tuple[str, ...]
    multiprocessors: int = 1
    memory_limit: int = GPU_LIMIT
    shared_bytes: int = 227 * 1024
    """The most shared memory that a block may have."""

    @property
    def is_gpu(self) -> bool:
        return self.strategies != ("c",)


def operations(stage: s.Stage) -> int:
    """The cost of a stage at each of its points, in simple operations."""
    return 1 + sum(20 if node.op in TRANSCENDENTAL else 1 for node in stage.nodes if node.args or node.op == "load")


def suits_one_block(stage: s.Stage) -> bool:
    """Whether a stage is too small to repay a grid barrier."""
    return dims.bounds(dims.product(stage.extents))[1] * operations(stage) <= _MOST_SINGLE_BLOCK_OPERATIONS


def _rate(stage: s.Stage, strategy: str, machine: Machine) -> tuple[int, int]:
    """The cycles that a stage costs however small it is, and the operations that it does in a cycle."""
    if strategy == "c":
        return 0, _CPU_OPERATIONS
    if strategy == "block" or (strategy == "grid" and suits_one_block(stage)):
        return _BLOCK_BARRIER, _BLOCK_OPERATIONS
    return _GRID_BARRIER, _BLOCK_OPERATIONS * machine.multiprocessors


def _stage(stage: s.Stage, strategy: str, machine: Machine) -> float:
    fixed, rate = _rate(stage, strategy, machine)
    work = math.prod(map(magnitude, stage.extents)) * operations(stage) / rate
    if strategy != "staged":
        return fixed + work
    is_product = stage.reduction is not None and stage.reduction.value.op == "multiply" and len(stage.extents) > 2
    # Launches are queued, so a long stage hides the next one's.
    return max(_LAUNCH, work / _BLAS_GAIN if is_product else work)


def price(statement: s.Statement, strategy: str, machine: Machine) -> Dim:
    """The cycles of one statement at its true sizes, without the blocks in it. A launch has so many to spend."""
    match statement:
        case s.Call():
            return price(statement.fallback, strategy, machine)
        case s.Stage():
            fixed, rate = _rate(statement, strategy, machine)
            return fixed + 1 + dims.product(statement.extents) * operations(statement) // rate
        case s.Sort():
            return statement.rows * statement.length * _CYCLES_PER_KEY
        case s.Copy() if type(statement) is s.Copy:
            return dims.product(statement.shape) // _CPU_OPERATIONS
    return sum(20 if node.op in TRANSCENDENTAL else 1 for node in statement.nodes if node.args)


def cycles(block: s.Block, strategy: str, machine: Machine) -> float:
    """The estimated time of a block, at typical sizes and trip counts, without its rare branches."""
    total = 1.0
    for statement in block:
        wait = _WAIT if strategy == "staged" else 0
        if (stage := s.stage_of(statement)) is not None:
            total += _stage(stage, strategy, machine)
        elif isinstance(statement, s.If) and not statement.is_rare:
            total += wait + max(cycles(arm, strategy, machine) for arm in statement.arms)
        elif isinstance(statement, s.While):
            total += statement.passes * (_LAUNCH * bool(wait) + cycles(statement.body, strategy, machine))
    return total


def choose(program: s.Block, machine: Machine) -> str:
    """The quickest of the machine's strategies."""
    blocks = [program, *(x.arms[0] for x in s.every(program) if isinstance(x, s.If) and x.is_rare)]
    return min(machine.strategies, key=lambda strategy: sum(cycles(block, strategy, machine) for block in blocks))
