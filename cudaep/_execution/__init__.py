"""The orchestrator: it owns every loop, and has a tier advance it within a budget of trips."""

from cudaep._execution.budget import Budget, Position
from cudaep._execution.compiled.strategies import LAUNCHES
from cudaep._execution.orchestrator import Orchestrator
from cudaep._execution.profiler import Profiler
from cudaep._execution.records import EagerState, LoopRecord, Seen
from cudaep._execution.tiers import Decision
from cudaep._execution.values import Raw, RawSequence, Work, for_caller

__all__ = [
    "LAUNCHES",
    "Budget",
    "Decision",
    "EagerState",
    "LoopRecord",
    "Orchestrator",
    "Position",
    "Profiler",
    "Raw",
    "RawSequence",
    "Seen",
    "Work",
    "for_caller",
]
