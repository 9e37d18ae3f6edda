"""The checks of the driver, of CUDA's libraries, and of the launch strategies."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util

from cudaep._cli.doctor import packages
from cudaep._cli.doctor.findings import Finding, Status
from cudaep._cli.doctor.host import empty_cache
from cudaep._devices import CudaDevice, open_device
from cudaep._devices.cuda import driver, nvrtc
from cudaep._devices.cuda.sources import kernel_source
from cudaep._errors import DeviceError, Error
from cudaep._execution.compiled.strategies import Strategies

_INSTALL = (
    f'{packages.install("cuda13")}, or ".[cuda12]" and a CUDA 12 toolkit if the driver is for CUDA 12; '
    "only a GPU needs it"
)
_NO_DEVICE = 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
"""Members of CUdevice_attribute."""


def driver_version() -> Finding:
    try:
        library = ctypes.CDLL(driver.LIBRARY)
    except OSError as error:
        remedy = "if there is an NVIDIA GPU, install its driver, or start the container with access to it"
        return Finding(Status.MISSING, f"no NVIDIA driver was found ({error})", remedy)
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    detail = f"for CUDA {version.value // 1000}.{version.value % 1000 // 10}\n{driver.build()}".strip()
    if (status := library.cuInit(0)) not in (0, _NO_DEVICE):
        remedy = "see what nvidia-smi says; after an update of the driver, reboot"
        return Finding(Status.FAILED, f"it failed to start (CUDA error {status}); it is {detail}", remedy)
    return Finding(Status.OK, detail)


def gpus() -> Finding:
    try:
        count = driver.count_gpus()
    except DeviceError as error:
        return Finding(Status.MISSING, str(error))
    library = ctypes.CDLL(driver.LIBRARY)
    return Finding(Status.OK, "\n".join(_describe_gpu(library, index) for index in range(count)))


def _describe_gpu(library: ctypes.CDLL, index: int) -> str:
    """From the driver alone, so that the GPUs are listed even without CuPy."""
    gpu, major, minor, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    status = (
        library.cuDeviceGet(ctypes.byref(gpu), index)
        or library.cuDeviceGetName(name, len(name), gpu)
        or library.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, gpu)
        or library.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, gpu)
    )
    if status:
        raise DeviceError(f"the driver cannot describe cuda:{index} (CUDA error {status})")
    return f"cuda:{index} is {name.value.decode(errors='replace')}, compute capability {major.value}.{minor.value}"


def cupy() -> Finding:
    return packages.examine("cupy", r"(amd-)?cupy(-(cuda|rocm).*)?", _INSTALL)[0]


def compiler() -> Finding:
    try:
        version = nvrtc.version()
    except DeviceError as error:
        return Finding(Status.MISSING, f"it cannot be loaded: {_first_line(error.__cause__ or error)}", _INSTALL)
    try:
        with empty_cache():
            nvrtc.compile_image(kernel_source("copy.cu"), nvrtc.architecture_for(90))
    except DeviceError as error:
        return Finding(Status.FAILED, str(error), _INSTALL)
    return Finding(Status.OK, f"{version} compiled a kernel")


def cublas(gpu: str) -> Finding:
    """Without a `gpu` the library can only be loaded."""
    if importlib.util.find_spec("cupy") is None:
        return Finding(Status.SKIPPED, "it is reached through CuPy")
    try:
        libraries = importlib.import_module("cupy.cuda")
        device = open_device(gpu) if gpu else None
    except Exception:  # The checks of CuPy and of the device say why.
        return Finding(Status.SKIPPED, "it is reached through CuPy, which does not work here")
    try:
        _ = libraries.cublas  # A direct import would skip the search for the library in NVIDIA's wheels.
    except ImportError as error:
        detail = f"large products will use cudaep's own kernel: {_first_line(error.__cause__ or error)}"
        return Finding(Status.MISSING, detail, _INSTALL)
    if not isinstance(device, CudaDevice):
        return Finding(Status.OK, "it loads, and was not tried on a GPU")
    if problem := device.runtime.blas_problem():
        return Finding(Status.FAILED, problem, _INSTALL)
    return Finding(Status.OK, f"it starts on {gpu}")


def open_named(name: str) -> Finding:
    try:
        device = open_device(name)
        if not isinstance(device, CudaDevice):
            return Finding(Status.OK, name)
        model = device.properties.model
    except Error as error:
        return Finding(Status.FAILED, str(error))
    return Finding(Status.OK, f"{name}: {model}")


def trial(name: str, strategy: str) -> Finding:
    device = open_device(name)
    assert isinstance(device, CudaDevice)
    if strategy == "grid" and not device.properties.supports_cooperative:
        return Finding(Status.SKIPPED, f"{device.properties.model} has no cooperative launches")
    try:
        with device.activate(), device.failures():
            Strategies(device, "auto").try_out(strategy, afresh=True)
    except Error as error:
        remedy = "mend what failed above; if nothing did, choose another launch= and report this output as a bug"
        return Finding(Status.FAILED, str(error), remedy)
    return Finding(Status.OK, f"a trial loop agrees with NumPy on {'the simulator' if name == 'sim' else name}")


def _first_line(error: BaseException) -> str:
    # The loader goes on with every directory that it searched.
    return str(error).strip().partition("\n")[0][:160]
