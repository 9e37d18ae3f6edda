"""From a device's name to a device."""

from __future__ import annotations

import functools
import logging
import re
import warnings
from typing import Any

from cudaep._devices.base import Device
from cudaep._devices.cpu.device import CpuDevice
from cudaep._devices.cuda import driver
from cudaep._devices.cuda.device import CudaDevice
from cudaep._devices.cuda.streams import ForeignStream, foreign_stream
from cudaep._errors import DeviceError

logger = logging.getLogger(__name__)


def open_device(name: str, stream: object = None) -> Device:
    """A fresh handle on "cuda", "cuda:N", "cpu", "sim" or "auto" (a GPU if one can be used, else the CPU).

    It works on `stream`, if one is given, instead of a stream of its own. "auto" then means "cuda".
    """
    if name == "cpu":
        if stream is not None:
            raise DeviceError("device 'cpu' has no streams; leave the stream out, or ask for 'cuda'")
        return CpuDevice()
    given = None if stream is None else foreign_stream(stream)
    if name == "auto":
        return _open_best() if given is None else open_device("cuda", stream)
    if name == "sim":
        from cudaep._devices.sim import SimRuntime

        return CudaDevice(name, SimRuntime(given_stream=given))
    if isinstance(name, str) and (match := re.fullmatch(r"cuda(?::([0-9]+))?", name)):
        try:
            return _open_gpu(name, int(match[1]) if match[1] else None, given)
        except DeviceError as error:
            raise type(error)(f"device {name!r} cannot be used: {error}") from error
    raise DeviceError(f"unknown device {name!r}; expected 'auto', 'cpu', 'cuda', 'cuda:N' or 'sim'")


def _open_best() -> Device:
    try:
        driver.count_gpus()
    except DeviceError as error:
        logger.info("running on the CPU: %s", error)
        return CpuDevice()
    try:
        return _open_gpu("cuda", None)
    except DeviceError as error:
        warnings.warn(f"cudaep runs on the CPU although there is a GPU: {error}", RuntimeWarning, stacklevel=3)
        return CpuDevice()


def _open_gpu(name: str, index: int | None, stream: ForeignStream | None = None) -> Device:
    count = driver.count_gpus()
    if index is not None and index >= count:
        raise DeviceError(f"the last GPU that the driver sees is cuda:{count - 1}")
    try:
        from cudaep._devices.cuda.cupy_runtime import CupyRuntime
    except ImportError as error:
        raise DeviceError(f"CuPy cannot be imported ({error}); install the cuda13 or cuda12 extra") from error
    runtime = CupyRuntime(index, stream)
    return CudaDevice(f"{name}:{runtime.gpu_index}" if index is None else name, runtime)


@functools.cache
def host_namespace() -> Any:
    """NumPy as a device's `xp`, for small values that are computed on the host and charged to no run."""
    return CpuDevice().xp
