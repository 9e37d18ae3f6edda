"""Sharing a machine with the caller: their streams, their threads, and too little memory."""

import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from cudaep._devices import OutOfMemoryError, asnumpy, open_device, sim
from cudaep._devices.cuda import driver
from cudaep._dtypes import INT32, INT64, UINT8
from cudaep._errors import DeviceError
from tests.devices.support import open_sim, program, run


@pytest.mark.parametrize(
    ("stream", "handle"),
    [
        (4096, 4096),
        (np.uintp(4096), 4096),
        (0, 1),
        (SimpleNamespace(cuda_stream=4096), 4096),
        (SimpleNamespace(__cuda_stream__=lambda: (0, 4096)), 4096),
        (SimpleNamespace(__cuda_stream__=(0, 4096)), 4096),
    ],
)
def test_each_kind_of_stream(stream, handle):
    given = open_device("sim", stream).runtime.given_stream
    assert given.handle == handle
    assert given.owner is stream


@pytest.mark.parametrize(
    ("name", "stream", "message"),
    [
        ("cpu", 0, "'cpu' has no streams"),
        ("sim", "default", "is no CUDA stream"),
        ("sim", True, "is no CUDA stream"),
        ("sim", -1, "is no CUDA stream"),
        ("cuda", 1.5, "is no CUDA stream"),
        ("sim", 2, "per-thread default stream"),
        ("sim", SimpleNamespace(__cuda_stream__=lambda: (1, 4096)), "expected the version 0"),
    ],
)
def test_what_is_no_usable_stream(name, stream, message):
    with pytest.raises(DeviceError, match=message):
        open_device(name, stream)


def test_auto_with_a_stream_never_falls_back_to_the_cpu(monkeypatch):
    monkeypatch.setattr(driver, "LIBRARY", "libabsent.so")
    with pytest.raises(DeviceError, match="no NVIDIA driver"):
        open_device("auto", 4096)


def test_the_driver_is_asked_for_a_streams_gpu(monkeypatch):
    cuda = pytest.importorskip("cuda.bindings.driver")
    success, invalid, contexts = cuda.CUresult.CUDA_SUCCESS, cuda.CUresult.CUDA_ERROR_INVALID_HANDLE, []
    monkeypatch.setattr(cuda, "cuStreamGetCtx", lambda stream: (success, stream) if stream >> 40 else (invalid, None))
    monkeypatch.setattr(cuda, "cuCtxPushCurrent", lambda context: contexts.append(context) or (success,))
    monkeypatch.setattr(cuda, "cuCtxGetDevice", lambda: (success, cuda.CUdevice(contexts[-1] >> 40)))
    monkeypatch.setattr(cuda, "cuCtxPopCurrent", lambda: (success, contexts.pop()))
    assert driver.gpu_of_stream(3 << 40) == 3
    assert not contexts
    with pytest.raises(DeviceError, match=r"does not know the stream 0x1000 \(CUDA error 400"):
        driver.gpu_of_stream(4096)


def test_a_new_thread_can_use_the_device(cuda_like):
    source = program("out[t] = t;")
    (kernel,) = cuda_like.load_kernels(source, ["cudaep_program"])

    def work():
        assert kernel.resident_blocks
        with cuda_like.activate():
            out = cuda_like.empty((256,), INT32)
            run(cuda_like, source, cuda_like.address(out))
        return asnumpy(out).tolist()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == list(range(256))


@pytest.mark.parametrize("shape", [(2**55,), (2**40, 2**40)])
def test_a_device_outlives_a_failed_allocation(active, shape):
    with pytest.raises(OutOfMemoryError):
        active.empty(shape, INT64)
    with pytest.raises(OutOfMemoryError):
        active.pinned(shape, INT64)
    assert asnumpy(active.xp.negative(active.upload(np.arange(3)))).tolist() == [0, -1, -2]


def test_the_simulators_limit_counts_live_memory():
    device = open_sim(memory_limit=1000)
    with device.activate():
        view = device.empty((600,), UINT8)[:1]
        with pytest.raises(OutOfMemoryError, match="401 bytes are wanted, and 400 of 1000 are left"):
            device.empty((401,), UINT8)
        x = device.empty((400,), UINT8)
    with pytest.raises(OutOfMemoryError, match="400 bytes are wanted"), device.activate():
        device.xp.add(x, x)
    del view
    with device.activate():
        assert device.xp.add(x, x).shape == (400,)


def test_allocations_are_logged_and_views_are_none(simulated):
    with sim.record() as log:
        x = simulated.empty((4,), INT32)
        simulated.xp.negative(x[:2])
        simulated.pinned((3,), INT64)
    assert log.allocations == [
        sim.LoggedAllocation(16, False),
        sim.LoggedAllocation(8, False),
        sim.LoggedAllocation(24, True),
    ]


def test_timing_finishes_the_work_and_the_simulator_gives_no_figure(cuda_like):
    x, arrived = cuda_like.upload(np.arange(3)), cuda_like.pinned((3,), INT64)
    seconds = cuda_like.timed(lambda: cuda_like.download(x, arrived))
    assert arrived.tolist() == [0, 1, 2]
    assert math.isnan(seconds) == (cuda_like.name == "sim")
