"""Small helpers for the device tests."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from cudaep._devices import PROGRAM_ENTRY
from cudaep._devices.cuda.device import CudaDevice
from cudaep._devices.sim import SimRuntime
from cudaep._dtypes import INT64

ROOT = Path(__file__).resolve().parents[2]


def open_sim(order="ascending", **options):
    return CudaDevice("sim", SimRuntime(order, **options))


def program(body, preamble=""):
    """A CUDA program. In `body`, `t` is the thread and `out` is `frame[0]` as a pointer to int."""
    return f"""{preamble}
extern "C" __global__ void __launch_bounds__(256) cudaep_program(long long *frame) {{
  const int t = threadIdx.x;
  int *out = (int *)frame[0];
  {body}
}}"""


def load_program(device, source):
    """A function that launches a program on a pinned frame, as one block on CUDA."""
    if not device.is_gpu:
        return device.load_program(source)
    (kernel,) = device.load_kernels(source, [PROGRAM_ENTRY])
    return lambda frame: kernel(1, (np.uintp(frame.ctypes.data),))


def run(device, source, *words):
    """Run a program to its end on a frame of `words`, and return the frame."""
    frame = device.pinned((len(words),), INT64)
    frame[:] = words
    load_program(device, source)(frame)
    device.synchronize()
    return frame


def noise(shape, dtype):
    """Random bits, so that a misplaced byte shows. Compare them with `tobytes`: they include NaNs."""
    count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.random.default_rng(count).integers(0, 255, count, np.uint8).view(dtype).reshape(shape)


def python(code):
    """Start a fresh interpreter in the project's root."""
    return subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE, text=True)


def output_of(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return output.strip()
