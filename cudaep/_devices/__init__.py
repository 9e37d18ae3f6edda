"""The devices: `cpu`, `cuda`, and `sim`, which is `cuda` over a simulated runtime."""

from cudaep._devices.base import (
    BLOCK_THREADS,
    MOST_CPU_THREADS,
    PROGRAM_ENTRY,
    STATIC_SHARED_BYTES,
    WARP,
    Array,
    Counters,
    Device,
    Helper,
)
from cudaep._devices.cuda.device import CudaDevice
from cudaep._devices.cuda.gemm import Matrix
from cudaep._devices.cuda.kernel import Kernel
from cudaep._devices.cuda.runtime import BlockShape, Properties
from cudaep._devices.host import asnumpy
from cudaep._devices.meter import Meter, OutOfMemoryError
from cudaep._devices.selection import host_namespace, open_device
from cudaep._devices.stopwatch import Total, stopwatch
from cudaep._devices.toolchain import NoCompilerError

__all__ = [
    "BLOCK_THREADS",
    "MOST_CPU_THREADS",
    "PROGRAM_ENTRY",
    "STATIC_SHARED_BYTES",
    "WARP",
    "Array",
    "BlockShape",
    "Counters",
    "CudaDevice",
    "Device",
    "Helper",
    "Kernel",
    "Matrix",
    "Meter",
    "NoCompilerError",
    "OutOfMemoryError",
    "Properties",
    "Total",
    "asnumpy",
    "host_namespace",
    "open_device",
    "stopwatch",
]
