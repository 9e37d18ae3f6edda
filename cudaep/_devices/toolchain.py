"""The host's C and C++ compilers."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cudaep._devices import cache, cancellation
from cudaep._errors import DeviceError

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")

LONGEST_LOG = 4000
"""The characters of a compiler's messages that an error shows."""


class NoCompilerError(DeviceError):
    """The host has no compiler, so nothing can be built, whatever the source."""


@dataclass(frozen=True)
class Language:
    """A language's file suffix, the variable that names its compiler, and the compilers to look for."""

    name: str
    suffix: str
    variable: str
    compilers: tuple[str, ...]


C = Language("C", ".c", "CC", ("cc", "gcc", "clang"))
CXX = Language("C++", ".cpp", "CXX", ("c++", "g++", "clang++"))


def find_compiler(language: Language) -> list[str]:
    """The command that compiles `language`. The environment's choice may hold arguments."""
    if chosen := os.environ.get(language.variable, "").strip():
        try:
            program, *arguments = shlex.split(chosen)
        except ValueError as error:
            raise NoCompilerError(f"{language.variable}={chosen!r} is not a command: {error}") from None
        if path := shutil.which(program):
            return [path, *arguments]
        raise NoCompilerError(f"no {language.name} compiler: {language.variable} names {program!r}, which is not found")
    for program in language.compilers:
        if path := shutil.which(program):
            return [path]
    raise NoCompilerError(
        f"no {language.name} compiler: none of {', '.join(language.compilers)} is on PATH; "
        f"install one, or name it in {language.variable}"
    )


def load_library(language: Language, source: str | Sequence[str], flags: Sequence[str]) -> ctypes.CDLL:
    """The loaded library of some source, or of several translation units, built through the cache."""
    command, units = find_compiler(language), [source] if isinstance(source, str) else source
    key = (*units, *_identity(command), shlex.join(flags), _processor())
    entry = cache.fetch(
        key, ".so", lambda: cancellation.in_thread(functools.partial(_build, language, command, units, flags))
    )
    try:
        return ctypes.CDLL(str(entry.path))
    except OSError as error:
        raise DeviceError(
            f"cannot load compiled code: {error}; if that file system forbids execution, set CUDAEP_CACHE_DIR"
        ) from error


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compiler_identity(language: Language) -> str:
    return " ".join(_identity(find_compiler(language)))


def _identity(command: Sequence[str]) -> list[str]:
    """Tells compilers apart without running them. Any word may be a program, as in `ccache gcc`."""
    identity = list(command)
    for path in filter(None, map(shutil.which, command)):
        status = os.stat(path)
        identity.append(f"{os.path.realpath(path)} {status.st_size} {status.st_mtime_ns}")
    return identity


@functools.cache
def _processor() -> str:
    """What `-march=native` depends on: a home directory may be shared by unlike machines."""
    wanted = ("model name", "flags", "Features", "CPU implementer", "CPU part", "isa")
    lines = []
    try:
        with open("/proc/cpuinfo", encoding="ascii", errors="replace") as processors:
            for line in processors:
                if not line.strip():
                    break
                if line.startswith(wanted):
                    lines.append(line)
    except OSError:
        pass
    return f"{platform.system()} {platform.machine()} {''.join(lines) or platform.node()}"


def _build(
    language: Language, command: Sequence[str], units: Sequence[str], flags: Sequence[str], stop: threading.Event
) -> bytes:
    try:
        with tempfile.TemporaryDirectory(prefix="cudaep-") as scratch:
            paths = [Path(scratch, f"source{k or ''}{language.suffix}") for k in range(len(units))]
            for path, unit in zip(paths, units, strict=True):
                path.write_text(unit, encoding="utf-8")

            def run(output: Path, *arguments: object) -> tuple[int, bytes]:
                # The flags follow the sources because libraries among them must.
                return _run([*command, *map(str, arguments), "-o", str(output), *flags], scratch, stop)

            results, library = [], Path(scratch, "library.so")
            if len(paths) > 1:
                with ThreadPoolExecutor(usable_cores()) as pool:
                    results = list(pool.map(lambda path: run(path.with_suffix(".o"), "-c", path), paths))
                paths = [path.with_suffix(".o") for path in paths]
            status, log = next((x for x in results if x[0]), None) or run(library, *paths)
            if status == 0:
                return library.read_bytes()
            complaint = log.decode(errors="replace").replace(scratch + os.sep, "").strip() or f"exit status {status}"
    except OSError as error:
        complaint = str(error)
    raise DeviceError(f"the {language.name} compiler ({shlex.join(command)}) failed:\n{complaint[:LONGEST_LOG]}")


def _run(arguments: Sequence[str], scratch: str, stop: threading.Event) -> tuple[int, bytes]:
    """A compiler's exit status and its messages. On `stop` the compiler is killed, with all that it started."""
    if stop.is_set():  # Other units may still be waiting for their turn.
        return -1, b""
    # In a session of its own it does not hear a terminal's Ctrl-C, which may be meant for another thread.
    options: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        arguments, env={**os.environ, "TMPDIR": scratch}, start_new_session=True, **options
    ) as process:
        while not stop.is_set():
            with contextlib.suppress(subprocess.TimeoutExpired):
                log = process.communicate(timeout=cancellation.SECONDS_PER_POLL)[1]
                return process.returncode, log
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
    return -1, b""
