"""The cost model's constants, the machine, and the prices that need no generated code. Prices are in cycles."""

from __future__ import annotations

from typing import NamedTuple

from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import estimate
from cudaep._devices.meter import GPU_LIMIT
from cudaep._primitives import Dim, dims
from cudaep._primitives.elementwise import TRANSCENDENTAL


class GpuCosts(NamedTuple):
    """What things cost on a GPU. These are orders of magnitude from published reports, and none has been measured."""

    step: int = 20
    """One iteration of a thread's loop, which waits for the one before."""
    load: int = 250
    """A stage's first load on a grid, whose barriers empty L1."""
    block_barrier: int = 50
    grid_barrier: int = 2_500
    grid_barrier_per_block: int = 4
    launch: int = 12_000
    """The host queues a kernel."""
    kernel_gap: int = 6_000
    """The device idles between two queued kernels."""
    wait: int = 30_000
    """The host waits for the device, and reads what it has written."""
    operations_per_cycle: int = 64
    """Of one multiprocessor."""
    blas_gain: int = 4
    """How many times quicker cuBLAS is than that."""


GPU = GpuCosts()

CYCLES_WORTH_THREADS = 300_000
"""On a CPU. Below this, moving the data between the cores' caches costs more than the help gives."""

CYCLES_WORTH_BUSY_THREADS = 30_000
"""The same among large products, which keep the threads awake and spread the data over their caches anyway."""

_CPU_OPERATIONS, _CYCLES_PER_KEY = 16, 8
_MOST_SINGLE_BLOCK_OPERATIONS = 1 << 12
_MOST_KNOWN_TRIPS = 1 << 20
"""In a loop that has a condition too, a larger limit stands for none."""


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


def operations(statement: s.Statement) -> int:
    """The cost of a stage at each of its points, or of any other statement's scalar work, in simple operations."""
    if isinstance(statement, s.Stage):
        nodes = [node for node in statement.nodes if node.args or node.op == "load"]
    else:
        nodes = [node for node in statement.nodes if node.args]
    return isinstance(statement, s.Stage) + sum(20 if node.op in TRANSCENDENTAL else 1 for node in nodes)


def suits_one_block(stage: s.Stage) -> bool:
    """Whether a stage is too small to repay a grid barrier."""
    return dims.bounds(dims.product(stage.extents))[1] * operations(stage) <= _MOST_SINGLE_BLOCK_OPERATIONS


def typical(dim: Dim) -> int:
    """A size's value when every variable has its typical one."""
    guesses = {x: 1 if x.source is None else estimate(x.source.as_dim()) for x in dims.symbols(dim)}
    return max(estimate(dims.substitute(dim, guesses)), 0)


def passes(loop: s.While) -> int:
    """How often a loop's body is expected to run."""
    if loop.limit is None or loop.by_rows is not None:
        return loop.passes
    most = _MOST_KNOWN_TRIPS if loop.trips is None else dims.MAX_EXTENT
    return loop.passes if (limit := typical(loop.limit)) > most else max(limit, loop.passes)


def on_cpu(statement: s.Statement) -> Dim:
    """The price of one statement at its true sizes, without the blocks in it. A launch has so many cycles to spend."""
    match statement:
        case s.Call():
            return on_cpu(statement.fallback)
        case s.Stage():
            chain = dims.product(statement.extents[axis] for axis in statement.serial)
            work = dims.product(statement.extents) * operations(statement) // _CPU_OPERATIONS
            return work + chain * (operations(statement) if statement.serial else 1)
        case s.Sort():
            return statement.rows * statement.length * _CYCLES_PER_KEY
        case s.Copy() if type(statement) is s.Copy:
            return dims.product(statement.shape) // _CPU_OPERATIONS
    return operations(statement)
