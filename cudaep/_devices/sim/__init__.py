"""A simulated CUDA runtime, for checking the CUDA device where there is no GPU. Its speed means nothing."""

from cudaep._devices.sim.array import SimArray, asarray
from cudaep._devices.sim.log import Allocation, Compilation, Copy, Launch, Log, Synchronization, record
from cudaep._devices.sim.pool import Stream
from cudaep._devices.sim.runtime import SimRuntime, queue_read

__all__ = [
    "Allocation",
    "Compilation",
    "Copy",
    "Launch",
    "Log",
    "SimArray",
    "SimRuntime",
    "Stream",
    "Synchronization",
    "asarray",
    "queue_read",
    "record",
]
