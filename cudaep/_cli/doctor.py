"""Check the installation, say how to mend what is missing, and try each CUDA launch strategy."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import enum
import importlib
import importlib.metadata
import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple

import onnx.parser

from cudaep._devices import CudaDevice, NoCompilerError, cache, open_device, toolchain
from cudaep._devices.cuda import driver, nvrtc
from cudaep._devices.cuda.sources import kernel_source
from cudaep._errors import DeviceError, Error
from cudaep._execution import LAUNCHES
from cudaep._execution.compiled import self_test
from cudaep._session import InferenceSession

_INDENT = " " * 26
_SECONDS = 120.0
"""How long one check may take."""
_MARK = "cudaep-finding: "
"""What a child prints before its finding."""

_PIP_INSTALL = 'pip install "cudaep[{}]"'
_INSTALL_CUDA = (
    f'{_PIP_INSTALL.format("cuda13")}, or "cudaep[cuda12]" and a CUDA 12 toolkit if the driver is for CUDA 12; '
    "only a GPU needs it"
)
_NO_DEVICE = 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
"""Members of CUdevice_attribute."""

_DOUBLING = """<ir_version: 10, opset_import: ["": 21]>
doubling (int64 trips, float[3] first) => (float[3] last) {
  last = Loop(trips, , first) <body = step (int64 i, bool c, float[3] x) => (bool c1, float[3] x1) {
    c1 = Identity(c)
    x1 = Add(x, x)
  }>
}"""


class Status(enum.StrEnum):
    """How a check ended."""

    OK = "ok"
    MISSING = "missing"
    SKIPPED = "not run"
    FAILED = "FAILED"


class Finding(NamedTuple):
    """What a check found, and how to mend it."""

    status: Status
    detail: str
    remedy: str = ""

    def required(self, is_required: bool) -> Finding:
        return self._replace(status=Status.FAILED) if is_required and self.status is Status.MISSING else self


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        default="auto",
        help="the device that must work: cuda, cuda:N, cpu, sim, or auto (the default): a GPU if there is one",
    )


def run(arguments: argparse.Namespace) -> None:
    failed = []
    for subject, finding in _examine(arguments.device):
        text = finding.detail + f"\nTo mend: {finding.remedy}" * bool(finding.remedy)
        print(f"{finding.status:<8} {subject:<16} {text}".replace("\n", "\n" + _INDENT), flush=True)
        failed += [subject] * (finding.status is Status.FAILED)
    if failed:
        raise Error(f"these checks failed: {', '.join(failed)}")
    print("\nNo check failed.")


def _examine(device: str) -> Iterator[tuple[str, Finding]]:
    """Each check's subject and finding. What is absent is a failure only if the device needs it."""
    version = isolated(driver_version)
    listed = isolated(gpus) if version.status is Status.OK else Finding(Status.SKIPPED, "there is no working driver")
    has_gpu = listed.status is Status.OK
    if device == "auto":
        device = "cuda" if has_gpu else "cpu"
    on_gpu = device.startswith("cuda")
    yield "driver", version.required(on_gpu)
    yield "GPUs", listed.required(on_gpu)
    yield "CuPy", isolated(cupy).required(on_gpu)
    yield "NVRTC", isolated(compiler).required(on_gpu)
    yield "cuBLAS", isolated(cublas, device if on_gpu and has_gpu else "")
    yield "C compiler", isolated(c_compiler).required(device == "cpu")
    yield "onnxruntime", isolated(onnxruntime)
    yield "cache", isolated(code_cache)
    opened = isolated(open_named, device)
    yield "device", opened
    for strategy in LAUNCHES:
        if opened.status is not Status.OK:
            finding = Finding(Status.SKIPPED, "the device cannot be used")
        elif device == "cpu":
            finding = Finding(Status.SKIPPED, "it needs a GPU, or --device sim")
        else:
            finding = isolated(trial, device, strategy)
        yield f"launch={strategy}", finding


def isolated(check: Callable[..., Finding], *arguments: str) -> Finding:
    """Run a check in a process of its own.

    A broken native library can crash or hang its process, and a faulting kernel spoils the GPU's context for later
    checks.
    """
    # With -P and this process's path, the child imports what this process would.
    command = [sys.executable, "-P", "-c", f"import {__name__} as module; module.serve()"]
    try:
        child = subprocess.run(
            [*command, check.__module__, check.__name__, *arguments],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return Finding(Status.FAILED, f"the check did not finish in {_SECONDS:g} s")
    except OSError as error:
        return Finding(Status.FAILED, f"the check could not be started: {error}")
    _, marked, answer = child.stdout.rpartition(_MARK)
    if marked and not child.returncode:
        status, detail, remedy = json.loads(answer.partition("\n")[0])
        return Finding(Status(status), detail, remedy)
    how = f"signal {-child.returncode}" if child.returncode < 0 else f"status {child.returncode}"
    return Finding(
        Status.FAILED,
        "\n".join([f"the check crashed with {how}", *child.stderr.strip().splitlines()[-3:]]),
        "reinstall it, preferably in a fresh virtual environment",
    )


def serve() -> None:
    """The child's side of `isolated`."""
    module, name, *arguments = sys.argv[1:]
    try:
        finding = getattr(importlib.import_module(module), name)(*arguments)
    except Exception as error:
        finding = Finding(Status.FAILED, f"{type(error).__name__}: {error}")
    print(_MARK + json.dumps(finding))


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
    """A GPU's model and capability, by ctypes, so that it is listed even without CuPy and cuda-bindings."""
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
    return _examine_package("cupy", r"(amd-)?cupy(-(cuda|rocm).*)?", _INSTALL_CUDA)[0]


def compiler() -> Finding:
    try:
        version = nvrtc.version()
    except DeviceError as error:
        return Finding(Status.MISSING, f"it cannot be loaded: {_first_line(error.__cause__ or error)}", _INSTALL_CUDA)
    try:
        with _empty_cache():
            nvrtc.compile_image(kernel_source("copy.cu"), nvrtc.architecture_for(90))
    except DeviceError as error:
        return Finding(Status.FAILED, str(error), _INSTALL_CUDA)
    return Finding(Status.OK, f"{version} compiled a kernel")


def cublas(gpu: str) -> Finding:
    """Whether cuBLAS starts on `gpu`. Without one, the library is only loaded."""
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
        return Finding(Status.MISSING, detail, _INSTALL_CUDA)
    if not isinstance(device, CudaDevice):
        return Finding(Status.OK, "it loads, and was not tried on a GPU")
    if problem := device.runtime.blas_problem():
        return Finding(Status.FAILED, problem, _INSTALL_CUDA)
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
            self_test.require_pass(device, strategy, afresh=True)
    except Error as error:
        remedy = "mend what failed above; if nothing did, choose another launch= and report this output as a bug"
        return Finding(Status.FAILED, str(error), remedy)
    return Finding(Status.OK, f"a trial loop agrees with NumPy on {'the simulator' if name == 'sim' else name}")


def _first_line(error: BaseException) -> str:
    # The loader goes on with every directory that it searched.
    return str(error).strip().partition("\n")[0][:160]


def c_compiler() -> Finding:
    remedy = "install gcc or clang (apt install gcc, xcode-select --install), or name a working one in CC"
    try:
        command = shlex.join(toolchain.find_compiler(toolchain.C))
        with _empty_cache():
            session = InferenceSession(onnx.parser.parse_model(_DOUBLING), "cpu", "compiled")
            found = session.run(None, {"trips": 5, "first": [1, 2, 3]})[0].tolist()
    except NoCompilerError as error:
        return Finding(Status.MISSING, f"{error}\nWithout one, loops on 'cpu' run eagerly and slowly.", remedy)
    except Error as error:
        return Finding(Status.FAILED, str(error), remedy)
    if found != [32, 64, 96]:
        return Finding(Status.FAILED, f"a loop compiled by {command} gave {found}, not [32, 64, 96]", remedy)
    return Finding(Status.OK, f"{command} compiled a loop, which ran correctly")


def onnxruntime() -> Finding:
    remedy = f"{_PIP_INSTALL.format('ort')}; the cuda13 extra brings onnxruntime-gpu instead"
    names = r"onnxruntime(-(gpu|directml|openvino|rocm|migraphx|qnn|training))?"
    finding, module = _examine_package("onnxruntime", names, remedy)
    if module is None:
        return finding
    return Finding(Status.OK, f"{finding.detail}, with {', '.join(module.get_available_providers())}")


def code_cache() -> Finding:
    if problem := cache.exposure(cache.directory()):
        detail = f"{cache.directory()} is not used, because {problem}, so every process compiles afresh"
        return Finding(Status.FAILED, detail, "set CUDAEP_CACHE_DIR to a directory of your own")
    try:
        with _folder_in_cache():
            return Finding(Status.OK, f"{cache.directory()} is writable")
    except OSError as error:
        detail = f"{cache.directory()} cannot be written, so every process compiles afresh: {error}"
        return Finding(Status.FAILED, detail, "set CUDAEP_CACHE_DIR to a writable directory")


@contextlib.contextmanager
def _empty_cache() -> Iterator[None]:
    """An empty code cache, as a hit would say nothing about the compiler.

    It changes the environment for good, so it is for a child.
    """
    try:
        folder = _folder_in_cache()  # The same file system, which may forbid execution.
    except OSError:
        folder = tempfile.TemporaryDirectory(prefix="cudaep-", ignore_cleanup_errors=True)
    with folder as path:
        os.environ["CUDAEP_CACHE_DIR"] = path
        yield


def _folder_in_cache() -> tempfile.TemporaryDirectory[str]:
    cache.directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="doctor-", dir=cache.directory(), ignore_cleanup_errors=True)


def _examine_package(module: str, distributions: str, remedy: str) -> tuple[Finding, ModuleType | None]:
    """Whether a package is absent, broken or installed twice, and its module if it is none of these.

    `distributions` is a pattern for the packages that supply `module`, and so overwrite each other's files.
    """
    found = _installed(distributions)
    listed = ", ".join(f"{name} {version}" for name, version in sorted(found.items()))
    # Removing only one of two would take the other's files with it.
    reinstall = f"pip uninstall {' '.join(sorted(found)) or module}, then {remedy}"
    if len(found) > 1:
        return Finding(Status.FAILED, f"{listed} are installed at once, and overwrite each other", reinstall), None
    try:
        imported = importlib.import_module(module)
        version = imported.__version__  # An uninstall can leave a bare folder, which imports.
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == module and not found:
            return Finding(Status.MISSING, "not installed", remedy), None
        detail = f"{listed or module} cannot be imported: {type(error).__name__}: {str(error).strip()}"
        return Finding(Status.FAILED, detail, reinstall), None
    return Finding(Status.OK, listed or f"{module} {version}"), imported


def _installed(pattern: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        try:
            name = re.sub(r"[-_.]+", "-", distribution.name).lower()
        except Exception:  # Another package's damaged metadata is no concern of this check.
            continue
        if re.fullmatch(pattern, name):
            found.setdefault(name, distribution.version)
    return found
