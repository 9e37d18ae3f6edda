"""What generated C borrows from the process: helper threads, and the libraries of matrix products."""

from __future__ import annotations

import ctypes
import functools
import os
from importlib import resources
from typing import Any

from cudaep._devices import toolchain
from cudaep._devices.base import MOST_CPU_THREADS

GEMM_FLAGS = (
    "-O2",
    "-ftree-vectorize",
    "-march=native",
    "-ffp-contract=fast",
    "-fno-strict-aliasing",
    "-shared",
    "-fPIC",
)

_GEMMS = {
    "gemm_float32": ("float", "float", "float", ""),
    "gemm_float64": ("double", "double", "double", ""),
    "gemm_float16": ("float", "unsigned short", "float", "OF_FLOAT16"),
    "gemm_bfloat16": ("float", "unsigned short", "float", "OF_BFLOAT16"),
    "gemm_int8": ("unsigned char", "signed char", "unsigned", "OF_BYTES"),
    "gemm_uint8": ("signed char", "unsigned char", "unsigned", "OF_BYTES"),
    "gemm_blocks": ("float", "unsigned char", "float", "IN_BLOCKS"),
}
"""Each library's types of A, B and the sums, and the macro that says what B holds."""


def _thread_count() -> int:
    usable = toolchain.usable_cores()
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(max(int(asked), 1), usable) if asked.isdecimal() else min(usable, MOST_CPU_THREADS)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _text(name: str) -> str:
    return (resources.files(__package__) / name).read_text(encoding="utf-8")


@functools.cache
def _workers() -> ctypes.CDLL:
    library = toolchain.load_library(toolchain.C, _text("workers.c"), ("-O2", "-pthread", "-shared", "-fPIC"))
    library.cudaep_set_up(_thread_count())
    return library


def gemm_source(library: str) -> str:
    """The C of one library of products."""
    a, b, total, macro = _GEMMS[library]
    files = ("words", "operands", "tiles", "blocks" if macro == "IN_BLOCKS" else "streams", "entry")
    head = [f"typedef {a} A;", f"typedef {b} B;", f"typedef {total} Sum;", f"#define {macro}" if macro else ""]
    return "\n".join([*head, *(_text(f"gemm/{name}.h") for name in files)])


@functools.cache
def address(library: str) -> int:
    """A function that programs call. "share" runs a stage's parts on the process's one set of threads."""
    if library == "share":
        return _address(_workers().cudaep_share)
    return _address(toolchain.load_library(toolchain.C, gemm_source(library), GEMM_FLAGS).cudaep_gemm)
