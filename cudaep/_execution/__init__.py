"""Running a model on a device: the executor chooses a tier for it, and the orchestrator drives the eager loops."""

from cudaep._execution.executor import TIERS, Executor, Tier, Worker
from cudaep._execution.partitioning import named_node
from cudaep._execution.profiler import Profiler
from cudaep._execution.program_cache import LAUNCHES, Decision
from cudaep._execution.run import EagerState, LoopRecord, Position, Run, RunLock, ValueInfo
from cudaep._execution.tiering import FIRST_RUN, TRIPS_BEFORE_PARTITIONS
from cudaep._execution.usage import Usage, recorders
from cudaep._execution.values import Growing, Raw, RawSequence, Snapshot, Work, for_caller

__all__ = [
    "FIRST_RUN",
    "LAUNCHES",
    "TIERS",
    "TRIPS_BEFORE_PARTITIONS",
    "Decision",
    "EagerState",
    "Executor",
    "Growing",
    "LoopRecord",
    "Position",
    "Profiler",
    "Raw",
    "RawSequence",
    "Run",
    "RunLock",
    "Snapshot",
    "Tier",
    "Usage",
    "ValueInfo",
    "Work",
    "Worker",
    "for_caller",
    "named_node",
    "recorders",
]
