"""Many threads, and many runs."""

import gc
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cudaep
from cudaep._devices.sim.memory import Allocation
from tests.session.support import accumulator, assert_same, f32, lookup, parse, ramp, run

THREADS = 8
LEAK_RUNS = int(os.environ.get("CUDAEP_LEAK_RUNS") or 0)


def together(work):
    """`work(k)` on each thread, from one moment on, with a switch between threads at every chance."""
    barrier, interval = threading.Barrier(THREADS), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(lambda k: (barrier.wait(), work(k))[1], range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


def test_threads_share_a_session(load):
    session, step = load(accumulator()), f32(1, 2, 3)

    def work(k):
        for _ in range(10):
            with pytest.raises(cudaep.Error, match="max_trips"):
                session.run(None, {"n": 9, "x": step}, max_trips=1)
            yield session.run(None, {"n": k + 1, "x": 100 * k * step})

    for k, results in enumerate(together(lambda k: list(work(k)))):
        history = (100 * k + ramp(k + 1, 1)) * step
        assert_same(results, [[history[-1], history]] * 10)


def test_threads_compile_at_once(device, tmp_path, monkeypatch):
    """Two programs, so that threads race for the same entry as well as for different ones."""
    if device == "cpu":
        monkeypatch.setenv("CUDAEP_CACHE_DIR", str(tmp_path))

    def work(k):
        text = "(int64 n, float[5] x) => (y) { y = Loop(n, , x) <body = g (i, c, v) => (c, w) { w = Add(v, step) }> }"
        return run(cudaep.InferenceSession(parse(text, step=f32(k % 2 + 1)), device, "compiled"), n=k, x=ramp(5))

    assert_same(together(work), [[ramp(5) + k * (k % 2 + 1)] for k in range(THREADS)])


def holdings(session):
    """Python's memory blocks, and the simulator's allocations. Every array takes at least one block."""
    session._device.synchronize()  # Pinned memory is given back in batches.
    # Python's cache of attributes keeps thousands of names alive, and fills at a rate that depends on addresses.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    gc.collect()
    return np.array([sys.getallocatedblocks(), sum(type(x) is Allocation for x in gc.get_objects())])


def leaked(session, call, runs):
    """The least growth in a quarter of the runs. Python's and NumPy's own caches fill up and stop; a leak goes on."""
    seen = [holdings(session)]
    for _ in range(4):
        for k in range(runs // 4):
            call(k)
        seen.append(holdings(session))
    return np.diff(seen, axis=0).min(axis=0)


def mixed_runs(session):
    feeds = {"n": np.array(1), "table": ramp(4, 2), "at": np.array([3, 9, 0, 0, 0])}

    def call(k):
        """Of four runs, one meets a bad index, and one is stopped."""
        try:
            session.run(None, feeds | {"n": np.array(1 + (k % 4 == 1))}, max_trips=0 if k % 4 == 2 else None)
        except cudaep.Error:
            assert k % 4 in (1, 2)
        else:
            assert k % 4 in (0, 3)

    return call


def test_runs_leak_nothing(load, runs):
    session = load(lookup())
    blocks, allocations = leaked(session, mixed_runs(session), runs)
    assert allocations <= 0
    assert blocks < 25


def test_runs_that_grow_leak_nothing(load):
    session, x = load(accumulator()), f32(0, 0, 0)
    blocks, allocations = leaked(session, lambda k: session.run(None, {"n": k % 2 + 1, "x": x}), LEAK_RUNS or 400)
    assert allocations <= 0
    assert blocks < 25


@pytest.fixture
def runs(device, tier):
    return LEAK_RUNS or (10_000 if (device, tier) == ("cpu", "compiled") else 600)


def test_a_leak_would_show():
    session, kept = cudaep.InferenceSession(accumulator(), "sim", "eager"), []
    blocks, allocations = leaked(session, lambda k: kept.append(session.run(None, {"n": 1, "x": f32(0, 0, 0)})), 100)
    assert allocations >= 50
    assert blocks >= 50


def test_a_dropped_session_gives_its_memory_back(load):
    session = load(accumulator())
    run(session, n=3, x=f32(0, 0, 0))
    device = weakref.ref(session._device)
    del session
    gc.collect()
    assert device() is None
