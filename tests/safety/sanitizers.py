"""Generated C under ASan and UBSan.

    python -m tests.safety.sanitizers [FOLDER ...]

runs each case in the folders (`model.onnx` beside `test_data_set_*`), or with none the project's own models.
The first report ends the process.
"""

import ctypes
import math
import os
import subprocess
import sys
import weakref
from pathlib import Path

import onnx

import cudaep
from cudaep._compiler import pipeline
from cudaep._compiler.emit import persistent
from cudaep._compiler.emit.c.dialect import CDialect
from cudaep._compiler.lower import memory
from cudaep._devices import toolchain
from cudaep._devices.cpu import device as cpu
from cudaep._devices.cpu import services
from cudaep._execution import program_cache
from cudaep._execution.compiled import LaunchLimits
from cudaep._execution.compiled.memory import Heap
from cudaep._execution.compiled.persistent import PersistentInstance
from cudaep._execution.program_files import ProgramFiles
from tests.properties.cases import generate
from tests.session.support import ROOT, accumulator, lookup, parse, ramp

# Unoptimised code keeps every access, and is built in less than half the time.
FLAGS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O0")
_GAP = 1024

# A buffer that grows has spare capacity, which is forbidden until the program reserves it.
_FENCE = """
#include <sanitizer/asan_interface.h>
static void fence(const long long *slot, long long size) {
  if (size > slot[1]) __builtin_trap(); /* The compiler was wrong to be sure of room. */
  __asan_unpoison_memory_region((char *)slot[0], size);
  __asan_poison_memory_region((char *)slot[0] + size, slot[1] - size);
}
static bool fenced_grow(long long *frame, int slot, long long needed, bool keeps_contents) {
  fence(frame + slot, frame[slot + 1]);
  return grow(frame, slot, needed, keeps_contents);
}
#define grow fenced_grow
"""


def environment():
    """For a Python process that can load sanitized code, or None if the compiler lacks the runtime."""
    command = [*toolchain.find_compiler(toolchain.C), "-print-file-name=libasan.so"]
    runtime = Path(subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip())
    if not runtime.is_absolute():
        return None
    # ASan looks for C++'s `throw` as it starts, and onnx's checker throws.
    preload = f"{runtime} libstdc++.so.6"
    return {
        "LD_PRELOAD": preload,
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:quarantine_size_mb=32:symbolize=0",
    }


def switch_on():
    """Build with the sanitizers, and put forbidden bytes around every buffer, which they would not see in an arena."""
    del os.environ["LD_PRELOAD"]  # The compiler needs none.
    cpu.C_FLAGS += FLAGS
    services.GEMM_FLAGS += FLAGS
    cpu._ALIGNED_FROM_BYTES = math.inf  # No padding, so that ASan's own red zones touch each array.
    # An allocation for each buffer that grows.
    program_cache.LaunchLimits = lambda: LaunchLimits(first_heap_bytes=0, heap_growth=0)
    ProgramFiles._digest = None  # Stored programs have no fences.
    plans, link = weakref.WeakKeyDictionary(), pipeline.link
    memory.pack = _apart
    prelude, reserve, start = CDialect.prelude, persistent._Emitter._reserve, PersistentInstance.__init__
    CDialect.prelude = lambda *arguments: [*prelude(*arguments), _FENCE]

    def fenced_reserve(emitter, statement):
        lines = reserve(emitter, statement)
        if statement.buffer.size is None and isinstance(emitter._dialect, CDialect):
            slot = emitter._layout.moving[statement.buffer]
            size = emitter._size((statement.buffer.dtype.itemsize, *statement.shape))
            lines.append(f"fence(frame + {slot}, {size});")
        return lines

    def noting_link(strategy, code, lowered, plan, *rest):
        plans[program := link(strategy, code, lowered, plan, *rest)] = plan
        return program

    def fenced_start(instance, executable):
        start(instance, executable)
        if (program := executable.program).strategy == "c":
            address = instance._arena.ctypes.data
            _mark("poison", address, program.arena_size)
            for buffer, offset in plans[program].offsets.items():
                _mark("unpoison", address + offset, buffer.size)
            weakref.finalize(instance._arena, _mark, "unpoison", address, program.arena_size).atexit = False

    def add_chunk(heap, size):
        start, end = add(heap, size)
        # NumPy hands small blocks out again without ASan's knowing.
        weakref.finalize(heap._chunks[-1][1], _mark, "unpoison", start, size).atexit = False
        return start, end

    pipeline.link = noting_link
    add, Heap._add = Heap._add, add_chunk
    persistent._Emitter._reserve, PersistentInstance.__init__ = fenced_reserve, fenced_start


def _apart(buffers, conflicts):
    offsets, end = {}, _GAP
    for buffer in buffers:
        offsets[buffer], end = end, memory.aligned(end + buffer.size + _GAP)
    return offsets, end


def _mark(how, address, size):
    ctypes.CDLL(None)[f"__asan_{how}_memory_region"](ctypes.c_void_p(address), ctypes.c_size_t(size))


def _cases(folders):
    for path in sorted(path for folder in folders for path in Path(folder).glob("*/model.onnx")):
        sets = [map(onnx.load_tensor, each.glob("input_*.pb")) for each in sorted(path.parent.glob("test_data_set_*"))]
        yield path.parent.name, path, [{x.name: onnx.numpy_helper.to_array(x).copy() for x in each} for each in sets]
    if not folders:
        yield "lookup", lookup(), [{"n": 5, "table": ramp(4, 2), "at": [3, 0, -4, 1, -1]}]
        yield "accumulator", accumulator(), [{"n": n, "x": ramp(3)} for n in (0, 1, 50)]
        products = parse("(float[M, 259] x, w) => (y) { y = MatMul(x, w) }")
        yield "products", products, [{"x": ramp(rows, 259), "w": ramp(259, 261)} for rows in (67, 65)]
        yield "generated", (case := generate(1)).model, case.feeds[:1]


def main(folders):
    if "LD_PRELOAD" not in os.environ or "libasan" not in os.environ["LD_PRELOAD"]:
        if (variables := environment()) is None:
            sys.exit("the C compiler has no libasan.so")
        arguments = [sys.executable, "-m", __spec__.name, *map(os.path.abspath, folders)]
        os.chdir(ROOT)
        os.execve(sys.executable, arguments, os.environ | variables)
    switch_on()
    ran = 0
    for name, model, feeds in _cases(folders):
        print(name, end=": ", flush=True)
        try:
            session = cudaep.InferenceSession(model, "cpu", "compiled")
            for each in feeds * 2:  # The second round finds the sizes that have changed as variables.
                session.run(None, each)
        except cudaep.Error as error:
            if isinstance(error, cudaep._errors.DeviceError):
                raise
            print(f"refused: {error}"[:100])
        else:
            ran += 1
            print("clean")
    print(f"{ran} ran to their end without a report")
    sys.exit(not ran)


if __name__ == "__main__":
    main(sys.argv[1:])
