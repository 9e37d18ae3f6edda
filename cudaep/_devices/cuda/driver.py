"""Questions for NVIDIA's driver, which spare a machine without a GPU the second that it takes to import CuPy."""

from __future__ import annotations

import ctypes
import sys
from pathlib import Path

from cudaep._errors import DeviceError

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

_NO_DEVICE = 100


def build() -> str:
    """The driver's exact version where Linux gives it. CUDA itself reports only the toolkit that it supports."""
    try:
        return Path("/proc/driver/nvidia/version").read_text(encoding="ascii", errors="replace").partition("\n")[0]
    except OSError:
        return ""


def count_gpus() -> int:
    """How many GPUs the process can see, which is at least one: otherwise the error says what is missing."""
    # By ctypes, as this is also asked where neither cuda-bindings nor CuPy is installed.
    try:
        driver = ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise DeviceError(f"no NVIDIA driver was found ({error})") from error
    count = ctypes.c_int(0)
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, _NO_DEVICE):
        raise DeviceError(f"the NVIDIA driver failed to start (CUDA error {status})")
    if not count.value:
        raise DeviceError("the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    return count.value


def gpu_of_stream(handle: int) -> int:
    """The GPU of a stream that is no default stream. Drivers before CUDA 12.8 cannot answer this in one call."""
    from cuda.bindings import driver

    status, context = driver.cuStreamGetCtx(handle)
    if not status:
        (status,) = driver.cuCtxPushCurrent(context)
    if not status:
        status, gpu = driver.cuCtxGetDevice()
        driver.cuCtxPopCurrent()
    if status:
        raise DeviceError(f"the driver does not know the stream {handle:#x} (CUDA error {int(status)})")
    return int(gpu)
