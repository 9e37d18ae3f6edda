"""Loading a program onto a device."""

from __future__ import annotations

from collections.abc import Sequence

from cudaep._compiler import Machine
from cudaep._compiler.program import Persistent, Program
from cudaep._devices import Array, CudaDevice, Device
from cudaep._devices.meter import GPU_LIMIT
from cudaep._execution.compiled.executable import Executable
from cudaep._execution.compiled.memory import LaunchLimits
from cudaep._execution.compiled.persistent import PersistentExecutable
from cudaep._execution.compiled.staged import StagedExecutable


def load(program: Program, device: Device, constants: Sequence[Array], limits: LaunchLimits) -> Executable:
    """A program's executable. Its source is built through the code cache, and its `constants` are on the device."""
    if isinstance(program.code, Persistent):
        return PersistentExecutable(program, program.code, device, constants, limits)
    assert isinstance(device, CudaDevice)
    return StagedExecutable(program, program.code, device, constants)


def machine_of(device: Device, strategies: tuple[str, ...]) -> Machine:
    """A device as the compiler takes it, under the memory limit of the present run."""
    limit = int(min(device.meter.limit, GPU_LIMIT))
    if not isinstance(device, CudaDevice):
        return Machine(strategies, memory_limit=limit)
    return Machine(strategies, device.properties.multiprocessors, limit, device.properties.shared_bytes)
