"""Strategies whose prices are close are timed on the device. The simulator's clock is the tests' own."""

import dataclasses
import math
import uuid

import numpy as np
import pytest

import cudaep
from cudaep._compiler.emit.cuda import prices
from cudaep._devices import sim
from cudaep._errors import DeviceError
from cudaep._execution.compiled.persistent import PersistentInstance
from tests.compiler.support import noise
from tests.session.support import FOREVER, assert_fails, assert_same, parse, run

_MODEL = parse(
    """(int64 n, float[4400] x, int64[4400] at) => (float[4400] y) {
      [walk] y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) {
        r = RandomUniformLike<seed = 1.0>(one)  [pick] u = Gather(v, at)  t = Add(u, r)  w = Neg(t)
      }>
    }""",
    one=np.float32(1),
)
_FEEDS = {"n": 6, "x": noise(4400), "at": np.roll(np.arange(4400), 1)}


class _Gpu:
    """A GPU that nothing has been timed on, where a trip takes the `seconds` of its strategy."""

    def __init__(self):
        self.now, self.seconds, self.runs, self.on_run = 0.0, {"block": 2e-4, "grid": 1e-4}, [], lambda strategy: None


@pytest.fixture
def gpu(monkeypatch):
    gpu, runtime, describe, real = _Gpu(), sim.SimRuntime, sim.SimRuntime.describe, PersistentInstance.run
    gpu.identity = uuid.uuid4().hex

    def timed(instance, current, *arguments):
        if "walk" not in instance._program.loops:
            return (yield from real(instance, current, *arguments))
        gpu.runs.append(strategy := instance._program.loops["walk"].strategy)
        gpu.on_run(strategy)
        try:
            return (yield from real(instance, current, *arguments))
        finally:
            gpu.now += current.counters.trips * gpu.seconds[strategy]

    monkeypatch.setattr(prices, "GPU", prices.GPU._replace(grid_barrier=600))
    monkeypatch.setattr("cudaep._execution.compiled.self_test.require_pass", lambda *_: None)
    monkeypatch.setattr(runtime, "describe", lambda x: dataclasses.replace(describe(x), identity=gpu.identity))
    monkeypatch.setattr(sim, "SimRuntime", lambda **options: runtime(clock=lambda: gpu.now, **options))
    monkeypatch.setattr(PersistentInstance, "run", timed)
    return gpu


def _session(launch="auto"):
    return cudaep.InferenceSession(_MODEL, "sim", "compiled", launch=launch)


def _verdict(session, feeds=None):
    (line,) = (x for x in session.explain(feeds).splitlines() if "The strategy" in x)
    return line.strip().removeprefix("The strategy ")


_PRICED = "'block' was priced, with 'grid' close behind but not measured."


def test_the_quicker_strategy_wins_and_nothing_else_changes(gpu):
    session, pinned = _session(), _session("grid")
    assert _verdict(session, _FEEDS) == _PRICED
    for _ in range(2):
        state, expected = sim.asarray(_FEEDS["x"]), sim.asarray(_FEEDS["x"])
        session.run(None, _FEEDS | {"x": state}, out={"y": state})
        pinned.run(None, _FEEDS | {"x": expected}, out={"y": expected})
        assert_same(cudaep.asnumpy([state]), cudaep.asnumpy([expected]))
        assert session.last_run == pinned.last_run
    assert _verdict(session) == "'grid' was measured against 'block'."
    assert _verdict(pinned) == "'grid' was asked for."
    assert "In a trip: 1 stage, up to 5 blocks at work, 2 block barriers and 1 grid barrier." in session.explain()


def test_a_verdict_is_kept_for_its_kind_of_gpu(gpu):
    run(_session(), **_FEEDS)
    gpu.runs.clear()
    run(again := _session(), **_FEEDS)
    assert (gpu.runs, _verdict(again)) == (["grid"], "'grid' was measured against 'block'.")
    gpu.identity += " with another driver"
    gpu.seconds["grid"] = 1.9e-4  # Too small a gain to be sure of.
    run(other := _session(), **_FEEDS)
    assert _verdict(other) == "'block' was measured against 'grid'."


def test_of_an_endless_loop_only_a_slice_is_timed(gpu):
    gpu.seconds = {"block": 1e-3, "grid": 5e-4}
    session = _session()
    assert_fails(lambda: session.run(None, _FEEDS | {"n": FOREVER}, max_trips=2), "max_trips=2")
    assert (_verdict(session), session.last_run.trips) == ("'grid' was measured against 'block'.", 2)
    assert gpu.now < 0.04


@pytest.mark.parametrize("seconds", [math.nan, 0, 1e-6, 1], ids=["no clock", "stuck clock", "short run", "long trips"])
def test_prices_decide_where_timing_cannot_or_would_not_pay(gpu, seconds):
    gpu.now, gpu.seconds = seconds, {"block": seconds, "grid": 0}
    run(session := _session(), **_FEEDS)
    assert set(gpu.runs) == {"block"}
    # A later run must give the same bits as the first, so it is not timed either.
    gpu.now, gpu.seconds, gpu.runs = 0, {"block": 2e-4, "grid": 1e-4}, []
    run(session, **_FEEDS)
    assert (gpu.runs, _verdict(session)) == (["block"], _PRICED)


def test_a_fault_is_the_runs_to_report(gpu):
    assert_fails(lambda: run(_session(), **_FEEDS | {"at": _FEEDS["at"] + 5}), "pick' (Gather)")


def test_a_rival_that_fails_has_lost(gpu):
    def fail(strategy):
        if strategy == "grid":
            raise DeviceError("sim: the launch failed")

    gpu.on_run = fail
    run(session := _session(), **_FEEDS)
    assert _verdict(session).startswith("'block' was measured")


def test_a_cancelled_measurement_is_made_again(gpu):
    session = _session()
    gpu.on_run = lambda strategy: strategy == "grid" and session.cancel()
    assert_fails(lambda: run(session, **_FEEDS), "cancelled")
    gpu.on_run = lambda strategy: None
    run(session, **_FEEDS)
    assert _verdict(session) == "'grid' was measured against 'block'."
