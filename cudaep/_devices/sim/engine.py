"""The simulator's native half: the engine that runs kernels, and the modules compiled for it from CUDA source."""

from __future__ import annotations

import ctypes
import functools
import re
import struct
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cudaep._devices import forking, toolchain
from cudaep._devices.cuda.runtime import BlockShape
from cudaep._devices.cuda.sources import kernel_names
from cudaep._devices.sim import limits
from cudaep._errors import DeviceError, Error

POISON = 0xFF
"""The byte that fills fresh memory: NaN as any float, -1 as an integer, and no valid bool or address."""

_COMMON_FLAGS = (
    "-std=c++17",
    "-fno-exceptions",
    "-fno-stack-protector",
    "-shared",
    "-fPIC",
    f"-DSIM_POISON={POISON}",
)
# Both kinds of hardening take a jump between stacks for an attack.
ENGINE_FLAGS = (
    *_COMMON_FLAGS,
    f"-DSIM_SHARED_BYTES={limits.SHARED_BYTES}",
    "-O1",
    "-U_FORTIFY_SOURCE",
    *(("-fcf-protection=none",) if toolchain.IS_X86 else ()),
)
_HOOK_FLAGS = (*_COMMON_FLAGS, "-O2")
_ACCESSES = [f"{kind}{access}" for kind in ("", "unaligned_", "volatile_") for access in ("read", "write")]
_HOOKS = (
    *(f"__tsan_{access}{size}" for access in _ACCESSES for size in (1, 2, 4, 8, 16)),
    *(
        f"__tsan_{name}"
        for name in ("read_range", "write_range", "init", "func_entry", "func_exit", "memset", "memcpy")
    ),
    "__ubsan_handle_out_of_bounds",
    "__ubsan_handle_type_mismatch_v1_abort",
)
_MODULE_FLAGS = (
    *_COMMON_FLAGS,
    # Half the compile time of -O1, and no slower to run: the checks on loads and stores dominate.
    "-Og",
    "-w",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-fno-threadsafe-statics",
    "-fvisibility=hidden",
    "-fsanitize=thread,bounds",
    "--param=tsan-distinguish-volatile=1",
    "--param=tsan-instrument-func-entry-exit=0",
    # Drops the shared memory that no exported kernel reaches.
    "-ffunction-sections",
    "-fdata-sections",
    "-Wl,--gc-sections",
    # The hooks stand in for the sanitisers' libraries.
    "-Wl" + "".join(f",--wrap={name}" for name in _HOOKS),
    "-fno-plt",
    # Every process has the C library, and reading it takes the linker a tenth of the build.
    "-nostdlib",
    "-lm",
    "-lgcc",
)
_ALIGNMENT_FLAGS = (
    "-fsanitize=alignment",
    # The hook never returns. A compiler that knows this drops repeated checks, and builds sooner.
    "-fno-sanitize-recover=alignment",
)

_DYNAMIC_SHARED = re.compile(r"\bextern\s+(?:__align__\(\d+\)\s+)?__shared__\b([^;\[]*\[\s*\])")
"""C++ takes no `static` after `extern`, so such an array is declared anew, as another name for this one:"""
_DYNAMIC_ARRAY = f"""extern "C" {{
__attribute__((used, aligned(16))) char sim_dynamic_shared[{limits.SHARED_BYTES}];
__attribute__((visibility("default"), section(".data"))) char *sim_dynamic_start = sim_dynamic_shared;
}}"""

# ELF64, in the host's byte order.
_ELF_HEADER = struct.Struct("=40xQ12xH")  # Where the section headers are, and how many.
_ELF_SECTION = struct.Struct("=4xI16xQQ24x")  # Type, offset, size.
_ELF_SYMBOL = struct.Struct("=6xH8xQ")  # Section, size.
_SYMBOL_TABLE, _NO_BITS = 2, 8


class Parameter(ctypes.Structure):
    """A kernel parameter's type, in NumPy's letters. That of a pointer is "P", with its target's beside it."""

    _fields_ = tuple((name, ctypes.c_int) for name in ("kind", "size", "target_kind", "target_size"))


class KernelEntry(ctypes.Structure):
    """The head of `sim::Kernel`."""

    _fields_ = (
        ("parameter_count", ctypes.c_int),
        ("parameter_bytes", ctypes.c_int),
        ("parameters", ctypes.POINTER(Parameter)),
    )


class Compiled(NamedTuple):
    """A kernel that is ready to launch."""

    entry: KernelEntry
    shared_bytes: int
    """Static shared memory: the kernel's own above `limits.HARMLESS_SHARED_BYTES`, and else perhaps its module's."""
    dynamic_start: int | None
    """The address of its module's dynamic shared memory, if that has any."""


@functools.cache
def _text(*files: str) -> str:
    return "".join(Path(__file__).with_name(file).read_text(encoding="utf-8") for file in files)


@functools.cache
def _load_hooks() -> ctypes.CDLL:
    """Globally, so that modules find the hooks without a path, which would tie them to one cache."""
    library = toolchain.load_library(toolchain.CXX, _text("abi.h", "hooks.cpp"), _HOOK_FLAGS)
    return ctypes.CDLL(library._name, ctypes.RTLD_GLOBAL)


def load_kernels(source: str, names: Sequence[str]) -> list[Compiled]:
    defined = kernel_names(source)
    if missing := [name for name in names if name not in defined]:
        raise DeviceError(f'sim: the source defines no extern "C" kernel named {missing[0]}')
    # A GPU's compiler refuses the whole module for one kernel's excess.
    compiled = _compile(source, defined)
    for name, kernel in compiled.items():
        limits.check_kernel(name, kernel.shared_bytes, kernel.entry.parameter_bytes)
    return [compiled[name] for name in names]


def own_shared_bytes(source: str, name: str) -> int:
    """The static shared memory of one kernel, without that of the others in its module."""
    return _compile(source, [name])[name].shared_bytes


def _compile(source: str, names: Sequence[str]) -> dict[str, Compiled]:
    exports = "".join(f"SIM_EXPORT({name})\n" for name in names)
    text, has_dynamic = _DYNAMIC_SHARED.subn(r'extern \1 __asm__("sim_dynamic_shared")', source)
    dynamic = _DYNAMIC_ARRAY if has_dynamic else ""
    unit = f'{_text("abi.h", "prelude.h")}#line 1 "kernel.cu"\n{text}\n{exports}{dynamic}'
    # This check slows the build, and only a type of the source's own needs it.
    alignment = _ALIGNMENT_FLAGS if "alignas" in source or "__align__" in source else ()
    _load_hooks()
    library = toolchain.load_library(toolchain.CXX, unit, [*_MODULE_FLAGS, *alignment])
    shared_bytes = _shared_bytes(Path(library._name)) - (limits.SHARED_BYTES if has_dynamic else 0)
    if shared_bytes > limits.HARMLESS_SHARED_BYTES and (half := len(names) // 2):
        # Limits hold for each kernel, and only linking them apart tells whose memory is whose.
        return _compile(source, names[:half]) | _compile(source, names[half:])
    start = ctypes.c_void_p.in_dll(library, "sim_dynamic_start").value if has_dynamic else None
    return {name: Compiled(KernelEntry.in_dll(library, f"sim_kernel_{name}"), shared_bytes, start) for name in names}


class Engine:
    """The native library that runs kernels and checks their accesses.

    The process has one, as it has one address space.
    """

    def __init__(self) -> None:
        library = toolchain.load_library(toolchain.CXX, _text("abi.h", "fibers.h", "engine.cpp"), ENGINE_FLAGS)
        address = ctypes.c_size_t
        self.add_allocation = ctypes.CFUNCTYPE(None, address, address, ctypes.c_bool)(("sim_add_allocation", library))
        self.remove_allocation = ctypes.CFUNCTYPE(None, address)(("sim_remove_allocation", library))
        self.room_at = ctypes.CFUNCTYPE(address, address, ctypes.c_bool)(("sim_room_at", library))
        self._launch = library.sim_launch
        self._launch.argtypes = (
            ctypes.POINTER(KernelEntry),
            *[ctypes.c_void_p] * 2,
            *[ctypes.c_uint] * 3,
            *[ctypes.c_bool] * 2,
        )
        self._launch.restype = ctypes.c_char_p
        self._touched = library.sim_touched
        self._touched.argtypes = (ctypes.c_uint, ctypes.POINTER(address), ctypes.POINTER(address))
        self._touched.restype = ctypes.c_void_p
        self._lock = forking.Lock()

    def launch(
        self,
        kernel: Compiled,
        arguments: Sequence[bytes],
        blocks: int,
        shape: BlockShape,
        descending: bool,
        cooperative: bool,
    ) -> tuple[str | None, dict[int, bytes]]:
        """Run a kernel. Gives its fault, if any, and what each pinned allocation that it touched held before."""
        pointers = (ctypes.c_char_p * len(arguments))(*arguments)
        start, size = ctypes.c_size_t(), ctypes.c_size_t()
        touched: dict[int, bytes] = {}
        if self._lock.holder == threading.get_ident():
            raise Error("sim: a signal handler cannot launch a kernel in the middle of another launch")
        with self._lock:
            try:
                self._lock.holder = threading.get_ident()
                fault = self._launch(
                    kernel.entry, pointers, kernel.dynamic_start, blocks, *shape, descending, cooperative
                )
                while before := self._touched(len(touched), start, size):
                    touched[start.value] = ctypes.string_at(before, size.value)
            finally:
                self._lock.holder = None
        return fault.decode() if fault else None, touched


_creation_lock = forking.Lock()
_create_engine = functools.cache(Engine)


def engine() -> Engine:
    with _creation_lock:
        return _create_engine()


def _shared_bytes(library: Path) -> int:
    """The size of a compiled module's `__shared__` variables, which are those that start as zero.

    It sums the symbols' sizes, because the section's own would include the host's generous padding.
    """
    image = library.read_bytes()
    start, count = _ELF_HEADER.unpack_from(image)
    sections = list(_ELF_SECTION.iter_unpack(image[start : start + count * _ELF_SECTION.size]))
    zeroed = {index for index, (kind, _, _) in enumerate(sections) if kind == _NO_BITS}
    tables = [image[offset : offset + size] for kind, offset, size in sections if kind == _SYMBOL_TABLE]
    return sum(size for table in tables for section, size in _ELF_SYMBOL.iter_unpack(table) if section in zeroed)
