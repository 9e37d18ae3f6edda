"""What generated C borrows from the process: helper threads, and the BLAS that NumPy brought."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
from importlib import resources
from typing import Any

from cudaep._devices import toolchain
from cudaep._devices.base import MOST_CPU_THREADS

# Only builds with 64-bit integers carry these names, so the signature is certain.
_GEMM_NAMES = ("scipy_cblas_{}gemm64_", "cblas_{}gemm64_", "cblas_{}gemm$NEWLAPACK$ILP64")


def _thread_count() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(max(int(asked), 1), usable) if asked.isdecimal() else min(usable, MOST_CPU_THREADS)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _workers() -> ctypes.CDLL:
    source = (resources.files(__package__) / "workers.c").read_text(encoding="utf-8")
    library = toolchain.load_library(toolchain.C, source, ("-O2", "-pthread", "-shared", "-fPIC"))
    library.cudaep_set_up(_thread_count())
    return library


def share_address() -> int:
    """The function that runs a stage's parts on the process's one set of threads."""
    return _address(_workers().cudaep_share)


@functools.cache
def gemm_address(letter: str) -> int:
    """CBLAS's `sgemm` or `dgemm`, or 0 if NumPy has none."""
    library = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
    found = (getattr(library, name.format(letter), None) for name in _GEMM_NAMES)
    return next((_address(function) for function in found if function is not None), 0)
