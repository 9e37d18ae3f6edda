"""NVRTC, called directly: it needs no GPU, and CuPy's own route would add `-ftz=true` and lose denormals."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from cudaep._devices import cache
from cudaep._devices.toolchain import LONGEST_LOG, usable_cores
from cudaep._errors import DeviceError

# A product is rounded before the next node adds to it. Generated code asks for each fused multiply-add by name.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ptxas-options=-v")


@dataclass(frozen=True)
class Resources:
    """What ptxas gave one kernel. Registers and stack are per thread; spills are bytes of stores and loads."""

    registers: int
    shared_bytes: int
    stack_bytes: int
    spill_bytes: int


@functools.cache
def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise DeviceError(f"cuda-bindings is missing ({error}); install the cuda13 or cuda12 extra") from error
    try:
        nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise DeviceError(f"NVRTC cannot be loaded; install the cuda13 extra or a CUDA toolkit: {error}") from error
    return nvrtc


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_bindings(), name)(*arguments)
    if status:
        raise DeviceError(f"{name} failed: {status.name}")
    return results[0] if len(results) == 1 else tuple(results)


def version() -> str:
    return "{}.{}".format(*_call("nvrtcVersion"))


def architecture_for(capability: int) -> str:
    """What to compile for a GPU of this compute capability (90 for 9.0)."""
    supported = _call("nvrtcGetSupportedArchs")
    if capability in supported:
        return f"sm_{capability}"
    if capability < min(supported):
        raise DeviceError(
            f"the GPU has compute capability {capability / 10}, and this NVRTC starts at {min(supported) / 10}; "
            "an older CUDA (the cuda12 extra) may support it"
        )
    # The GPU is newer than NVRTC, so the driver must finish the job from PTX.
    return f"compute_{max(known for known in supported if known < capability)}"


def compile_image(source: str, architecture: str) -> bytes:
    """A cubin for `sm_NN`, or PTX for `compute_NN`."""
    return cache.fetch(_key(source, architecture, "image"), ".cubin", lambda: _compile(source, architecture)[0]).content


def compile_all(sources: Sequence[str], architecture: str, stop: threading.Event) -> None:
    """Put the images of some sources into the code cache, side by side. None is begun after `stop`."""
    with ThreadPoolExecutor(usable_cores(), "cudaep compiler") as pool:
        list(pool.map(lambda source: stop.is_set() or compile_image(source, architecture), sources))


def resources(source: str, architecture: str) -> dict[str, Resources]:
    """What each kernel in `source` takes on an `sm_NN` architecture."""
    entry = cache.fetch(_key(source, architecture, "log"), ".log", lambda: _compile(source, architecture)[1])
    _, *sections = re.split(r"Compiling entry function '(\w+)'", entry.content.decode(errors="replace"))
    return {name: _parse(report) for name, report in zip(sections[::2], sections[1::2], strict=True)}


def _parse(report: str) -> Resources:
    def numbers(pattern: str) -> list[int]:
        return [int(number) for number in re.findall(pattern, report)]

    # The report goes on with the functions that the kernel calls, whose spills count too.
    return Resources(
        registers=numbers(r"Used (\d+) registers")[0],
        shared_bytes=sum(numbers(r"(\d+) bytes smem")),
        stack_bytes=max(numbers(r"(\d+) bytes (?:stack frame|cumulative stack size)"), default=0),
        spill_bytes=sum(numbers(r"(\d+) bytes spill")),
    )


def _options(architecture: str) -> list[str]:
    # NVRTC's own cache would duplicate ours, and a hit in it prints no report.
    uncached = ["--no-cache"] if _call("nvrtcVersion") >= (12, 9) else []
    return [f"--gpu-architecture={architecture}", *_OPTIONS, *uncached]


def _key(source: str, architecture: str, product: str) -> Sequence[str]:
    return (source, f"NVRTC {_call('nvrtcVersion')}", *_options(architecture), product)


def _compile(source: str, architecture: str) -> tuple[bytes, bytes]:
    options = [option.encode() for option in _options(architecture)]
    program = _call("nvrtcCreateProgram", source.encode(), b"cudaep.cu", 0, [], [])
    try:
        (status,) = _bindings().nvrtcCompileProgram(program, len(options), options)
        log = _output("nvrtcGetProgramLog", program).rstrip(b"\0")
        if status:
            details = log.decode(errors="replace")[:LONGEST_LOG]
            raise DeviceError(f"NVRTC failed for {architecture} ({status.name}):\n{details}")
        return _output("nvrtcGetCUBIN" if architecture.startswith("sm_") else "nvrtcGetPTX", program), log
    finally:
        _call("nvrtcDestroyProgram", program)


def _output(getter: str, program: Any) -> bytes:
    buffer = bytearray(_call(getter + "Size", program))
    _call(getter, program, buffer)
    return bytes(buffer)
