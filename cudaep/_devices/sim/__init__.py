"""A simulated CUDA runtime, for checking the CUDA device where there is no GPU. Its speed means nothing."""

from cudaep._devices.sim.array import SimArray, asarray
from cudaep._devices.sim.log import (
    Log,
    LoggedAllocation,
    LoggedCompilation,
    LoggedCopy,
    LoggedLaunch,
    LoggedSynchronization,
    record,
)
from cudaep._devices.sim.runtime import SimRuntime, queue_read
from cudaep._devices.sim.stream import Stream

__all__ = [
    "Log",
    "LoggedAllocation",
    "LoggedCompilation",
    "LoggedCopy",
    "LoggedLaunch",
    "LoggedSynchronization",
    "SimArray",
    "SimRuntime",
    "Stream",
    "asarray",
    "queue_read",
    "record",
]
