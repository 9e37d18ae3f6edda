"""The helper's kernels, CuPy's way to do the same, and a plain copy of as many bytes."""

import math
from typing import NamedTuple

import numpy as np

import cudaep
from bench.gpu.measurement import Measurement

NAMES = ("helper", "cupy", "device_copy")

_REPEATS = 10
"""Back to back, so that the host queues one while the GPU runs another."""


class Case(NamedTuple):
    kernel: str
    shape: tuple[int, ...]
    permutation: tuple[int, ...] = (0, 1)
    has_target: bool = True
    """Not where the host's work for each part outweighs the move."""


# 256 MiB is far more than a GPU's L2 cache holds.
CASES = {
    "concat of 16 x 16 MiB": Case("concat", (16, 1 << 22)),
    "concat of 1,024 x 256 B": Case("concat", (1024, 64), has_target=False),
    "copy of 16 x 16 MiB": Case("copy", (16, 1 << 22)),
    "transpose of 8192 x 8192": Case("transpose", (8192, 8192), (1, 0)),
    "transpose of 256 x 256 rows of 4 KiB": Case("transpose", (256, 256, 1024), (1, 0, 2)),
}


def prepare(device, name, who, is_tiny):
    case = CASES[name]
    shape = tuple(min(length, 5 + axis) for axis, length in enumerate(case.shape)) if is_tiny else case.shape
    host = np.arange(1, math.prod(shape) + 1, dtype=np.int32).reshape(shape)
    expected = host if who == "device_copy" else host.transpose(case.permutation)
    with device.activate():
        source, output = device.upload(host), device.upload(np.zeros(expected.shape, host.dtype))
        parts, slots = ([x[k : k + 1] for k in range(len(host))] for x in (source, output))
        turned = device.xp.transpose(source, case.permutation)
    helper, library = device.helper, device.runtime.library
    # CuPy's moves take their outputs from its pool. The others fill `output`, and return None.
    moves = {
        ("concat", "helper"): lambda: helper.concat_output(parts, output),
        ("concat", "cupy"): lambda: library.concatenate(parts),
        ("copy", "helper"): lambda: helper.copy(parts, slots),
        ("copy", "cupy"): lambda: [library.copy(part) for part in parts],
        ("transpose", "helper"): lambda: helper.transpose(source, case.permutation, output),
        ("transpose", "cupy"): lambda: library.copy(turned, order="C"),
    }

    def device_copy():
        if device.name == "sim":
            return library.copy(source)
        return output.data.copy_from_device_async(source.data, source.nbytes)

    move = device_copy if who == "device_copy" else moves[case.kernel, who]

    def run():
        for _ in range(_REPEATS):
            move()

    def check():
        moved = move()
        if not np.array_equal(np.reshape(cudaep.asnumpy(output if moved is None else moved), expected.shape), expected):
            raise AssertionError("the output differs from NumPy's")

    return Measurement(run, check, lambda: {"bytes": host.nbytes}, _REPEATS, device.activate)
