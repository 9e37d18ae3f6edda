"""What a caller does with streams and pools, spelled for the simulator and for CuPy."""

import os

import numpy as np
import pytest

from cudaep._devices import sim

WITH_STREAMS = [name for name in os.environ.get("CUDAEP_TEST_DEVICES", "cpu,sim").split(",") if name != "cpu"]
GPUS = [name for name in WITH_STREAMS if name != "sim"]


class OnSim:
    """A block that is reused too early is an error here, and a wrong value on a GPU."""

    device = "sim"
    stream, place = sim.Stream, staticmethod(sim.asarray)

    def under(self, stream):
        return stream.current()

    def read_later(self, array):
        contents = sim.queue_read(array)
        return lambda: contents

    def unused_bytes_of(self, session):
        pool = session._device.runtime.stream.pool
        return lambda: pool.unused_bytes


class OnCupy:
    def __init__(self, device):
        self.device, self.cupy = device, pytest.importorskip("cupy")

    def stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def place(self, host):
        return self.cupy.asarray(host, blocking=True)

    def under(self, stream):
        return stream

    def read_later(self, array):
        """Queue a copy on the current stream. The result waits for it."""
        stream, copy = self.cupy.cuda.get_current_stream(), array.copy()
        return lambda: copy.get(stream)

    def unused_bytes_of(self, session):
        pool = self.cupy.get_default_memory_pool()
        pool.free_all_blocks()
        before = pool.free_bytes()
        return lambda: pool.free_bytes() - before


def caller_on(device):
    return OnSim() if device == "sim" else OnCupy(device)


def filled(value, size=1000):
    return np.full(size, value, np.float32)
