"""The simulated GPU's size, and the limits that CUDA puts on a kernel."""

from __future__ import annotations

from cudaep._devices.base import BLOCK_THREADS, STATIC_SHARED_BYTES, WARP
from cudaep._devices.cuda.runtime import BlockShape
from cudaep._errors import DeviceError

SHARED_BYTES = 227 * 1024
"""What a block may have in all, as on an H100."""
MOST_THREADS = 1024
PARAMETER_BYTES = 4096
"""What every GPU and driver takes. CUDA 12.1 raised it to 32,764, from Volta on."""
MOST_REGISTERS = 255

MOST_MULTIPROCESSORS = 32
"""The largest GPU. Each resident thread has a stack and a guard, and a process may hold only so many mappings."""

# One multiprocessor. It has few threads and little shared memory, so that a full grid stays cheap. A block that needs
# more of either has it to itself.
_THREADS = 2 * BLOCK_THREADS
_REGISTERS = 64 * 1024
_SHARED_BYTES = 64 * 1024
_REGISTER_GRANULE = 8

HARMLESS_SHARED_BYTES = _SHARED_BYTES // (_THREADS // BLOCK_THREADS)
"""The most shared memory that neither breaks a limit nor lowers the occupancy."""


def check_kernel(name: str, shared_bytes: int, parameter_bytes: int) -> None:
    for what, used, limit in (
        ("static shared memory", shared_bytes, STATIC_SHARED_BYTES),
        ("parameters", parameter_bytes, PARAMETER_BYTES),
    ):
        if used > limit:
            raise DeviceError(f"sim: {name} has {used} bytes of {what}, and CUDA allows {limit}")


def check_shape(name: str, shape: BlockShape, static_bytes: int, allowed_bytes: int) -> None:
    """Refuse a launch as CUDA would. `allowed_bytes` is the dynamic shared memory that has been asked for."""
    if not 0 < shape.threads <= MOST_THREADS or shape.threads % WARP:
        raise DeviceError(f"sim: {name} has blocks of {shape.threads} threads, not whole warps up to {MOST_THREADS}")
    if shape.shared_bytes > (limit := allowed_bytes or STATIC_SHARED_BYTES - static_bytes):
        raise DeviceError(f"sim: {name} has {shape.shared_bytes} bytes of dynamic shared memory, but may have {limit}")


def blocks_per_multiprocessor(registers: int, shared_bytes: int, threads: int = BLOCK_THREADS) -> int:
    allotted = max(registers + -registers % _REGISTER_GRANULE, _REGISTER_GRANULE) * threads
    return max(min(_THREADS // threads, _REGISTERS // allotted, _SHARED_BYTES // max(shared_bytes, 1)), 1)
