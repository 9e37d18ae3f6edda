"""M and the condition are read from pinned memory."""

import numpy as np
import pytest

import cudaep
from cudaep._devices import Kernel, sim
from cudaep._devices.cuda.device import CudaDevice
from cudaep._execution.eager.backend import EagerBackend
from tests.session.support import assert_same, f32, parse, run

M = 37
MODEL = parse("""(int64 n, bool go, float[2] x) => (y) {
  y = Loop(n, go, x) <body = g (int64 i, bool c, v) => (c, w) { w = Add(v, x) }>
}""")


@pytest.fixture
def pinned(monkeypatch):
    """Every pinned array that a device hands out."""
    arrays, allocate = [], CudaDevice.pinned

    def spy(*arguments):
        arrays.append(allocate(*arguments))
        return arrays[-1]

    monkeypatch.setattr(CudaDevice, "pinned", spy)
    return arrays


@pytest.mark.parametrize("place", [np.asarray, sim.asarray], ids=["from the host", "from the device"])
def test_the_eager_tier_reads_them_there(monkeypatch, pinned, place):
    read, to_numpy = [], EagerBackend.to_numpy

    def spy(*arguments):
        read.append(to_numpy(*arguments))
        return read[-1]

    monkeypatch.setattr(EagerBackend, "to_numpy", spy)
    session = cudaep.InferenceSession(MODEL, "sim", "eager")
    assert_same(run(session, n=place(np.array(M)), go=place(np.array(True)), x=f32(1, 2)), [f32(38, 76)])
    in_pinned = [x for x in read if any(np.shares_memory(x, block) for block in pinned)]
    assert sorted((x.dtype.name, x.item()) for x in in_pinned) == [("bool", True), ("int64", M)]


def test_from_the_device_they_come_with_one_wait_for_both():
    feeds = {"n": sim.asarray(np.array(M)), "go": sim.asarray(np.array(True)), "x": sim.asarray(f32(1, 2))}
    with sim.record() as log:
        cudaep.InferenceSession(MODEL, "sim", "eager").run(None, feeds)
    assert log.copies == [sim.LoggedCopy("to_host", 8, pinned=True), sim.LoggedCopy("to_host", 1, pinned=True)]
    assert log.synchronizations == 1


@pytest.mark.parametrize(("fed", "planted", "trips"), [(M, 5, 5), (True, False, 0)], ids=["M", "condition"])
def test_a_compiled_kernel_reads_them_there(monkeypatch, pinned, fed, planted, trips):
    """The pinned value is replaced just before the launch, and the loop has to follow it."""
    launch = Kernel.__call__

    def launch_after_a_swap(kernel, blocks, arguments, cooperative=False):
        for block in pinned:
            if block.ctypes.data != arguments[0]:
                block[block == fed] = planted
        launch(kernel, blocks, arguments, cooperative)

    monkeypatch.setattr(Kernel, "__call__", launch_after_a_swap)
    session = cudaep.InferenceSession(MODEL, "sim", "compiled")
    assert_same(run(session, n=M, go=True, x=f32(1, 2)), [f32(1, 2) * (trips + 1)])
