"""What a session takes from the pools, and gives back."""

import gc
import weakref

import numpy as np
import pytest

import cudaep
from cudaep._devices import asnumpy, open_device, sim
from cudaep._devices.cuda import device as cuda_device
from cudaep._devices.cuda import pinned
from tests.devices.callers import GPUS, WITH_STREAMS, caller_on, filled
from tests.session.support import parse

SIZE = 1 << 19
SCALE = "(float[N] x) => (float[N] y) { s = Add(x, x) y = Mul(s, weight) }"


def scaling(device, tier="eager", **options):
    return cudaep.InferenceSession(parse(SCALE, weight=filled(3, SIZE)), device, tier, **options)


@pytest.fixture(params=GPUS)
def on_gpu(request):
    gc.collect()
    return caller_on(request.param)


@pytest.mark.parametrize("tier", ["eager", "compiled"])
@pytest.mark.parametrize("name", WITH_STREAMS)
def test_a_dropped_session_leaves_nothing_in_the_pool(name, tier):
    gc.collect()
    session = scaling(name, tier)
    unused_bytes = caller_on(name).unused_bytes_of(session)
    (kept,) = session.run(None, {"x": filled(1, SIZE)})
    session.run(None, {"x": filled(2, SIZE)})
    assert unused_bytes() >= 4 * SIZE
    del session
    gc.collect()
    assert unused_bytes() == 0
    assert (kept.get() == 6).all()
    del kept
    assert unused_bytes() == 0


@pytest.mark.parametrize("is_default", [True, False])
def test_the_callers_blocks_are_spared(on_gpu, is_default):
    cupy = on_gpu.cupy
    pool = cupy.get_default_memory_pool() if is_default else cupy.cuda.MemoryPool()
    pinned_pool = cupy.get_default_pinned_memory_pool()
    with cupy.cuda.using_allocator(pool.malloc):
        cupy.empty(12345)
        cupy.cuda.alloc_pinned_memory(12345)
        before = pool.total_bytes(), pool.free_bytes(), pinned_pool.n_free_blocks()
        session = scaling(on_gpu.device)
        session.run(None, {"x": filled(1, SIZE)})
        assert pool.total_bytes() >= before[0] + 12 * SIZE
        ours = weakref.ref(session._device.runtime._pool.pinned)
        del session
        gc.collect()
        assert (pool.total_bytes(), pool.free_bytes(), pinned_pool.n_free_blocks()) == before
        assert ours() is None
        assert cupy.cuda.get_allocator() == pool.malloc
    pool.free_all_blocks()


def test_a_given_streams_blocks_stay_the_callers(on_gpu):
    cupy, stream = on_gpu.cupy, on_gpu.stream()
    pool = cupy.get_default_memory_pool()
    scaling(on_gpu.device, stream=stream).run(None, {"x": filled(1, SIZE)})
    gc.collect()
    total = pool.total_bytes()
    with stream:
        arrays = [cupy.empty(SIZE, np.float32) for _ in range(3)]
    assert (pool.total_bytes(), len(arrays)) == (total, 3)


def test_dropped_outputs_are_not_what_an_allocation_fails_for(on_gpu):
    session, x = scaling(on_gpu.device), on_gpu.place(filled(1, SIZE))
    pool = on_gpu.cupy.cuda.MemoryPool()
    with on_gpu.cupy.cuda.using_allocator(pool.malloc):
        assert (session.run(None, {"x": x})[0].get() == 6).all()
        pool.set_limit(pool.total_bytes())
        assert [session.run(None, {"x": x})[0].get().max() for _ in range(3)] == [6] * 3


@pytest.mark.parametrize("shape", [(1000,), (3, 700), (2, 50, 9)])
@pytest.mark.parametrize("name", WITH_STREAMS)
def test_an_upload_goes_in_pieces(monkeypatch, name, shape):
    monkeypatch.setattr(cuda_device, "_PIECE_BYTES", 1024)
    device, sizes = open_device(name), []
    allocate = device.runtime.allocate_pinned
    device.runtime.allocate_pinned = lambda nbytes: sizes.append(nbytes) or allocate(nbytes)
    host = np.arange(np.prod(shape)).reshape(shape[::-1]).T
    with device.activate():
        array = device.upload(host)
    assert np.array_equal(asnumpy(array), host)
    assert max(sizes) <= 1024
    assert sum(sizes) == device.counters.bytes_to_device == host.nbytes


def test_a_long_upload_pins_little(monkeypatch):
    monkeypatch.setattr(cuda_device, "_PIECE_BYTES", 1024)
    monkeypatch.setattr(pinned, "_BATCH_BYTES", 4096)
    device, live, counts = open_device("sim"), weakref.WeakValueDictionary(), []
    allocate = device.runtime.allocate_pinned

    def counted(nbytes):
        counts.append(len(live))
        live[len(counts)] = block = allocate(nbytes)
        return block

    device.runtime.allocate_pinned = counted
    with sim.record() as log, device.activate():
        device.upload(np.zeros(100 * 1024, np.uint8))
    assert (len(counts), log.synchronizations) == (100, 0)
    assert max(counts) <= 12
