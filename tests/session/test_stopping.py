"""Endless loops end when they are told to, and the session works afterwards."""

import contextlib
import datetime
import itertools
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import cudaep
from cudaep._devices import cancellation, forking
from cudaep._execution.program_cache import ProgramCache
from tests.session.support import FOREVER, WAYS, accumulator, assert_fails, assert_same, f32, parse, run


def nested():
    """`inner` additions on each of `outer` trips."""
    return parse(
        """(int64 outer, int64 inner, float[40] x) => (float[40] y) {
          [around] y = Loop(outer, , x) <body = g (int64 i, bool c, v) => (c, w) {
            [within] w = Loop(inner, , v) <body = h (int64 j, bool d, u) => (d, u2) { u2 = Add(u, one) }>
          }>
        }""",
        one=np.float32(1),
    )


def feeds(outer, inner):
    return {"outer": outer, "inner": inner, "x": np.zeros(40, np.float32)}


@pytest.fixture(autouse=True)
def hear_ctrl_c():
    """A process in the background starts with SIGINT ignored."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def assert_works(session):
    assert_same(run(session, **feeds(2, 3)), [np.full(40, 6, np.float32)])


@pytest.fixture(params=[(FOREVER, 1), (2, FOREVER)], ids=["outer", "inner"])
def endless(request):
    return feeds(*request.param)


@pytest.fixture(params=["cpu eager", "cpu compiled", "eager", "block", "grid", "staged"])
def session(request):
    if request.param.startswith("cpu"):
        made = cudaep.InferenceSession(nested(), *request.param.split())
    elif request.param == "eager":
        made = cudaep.InferenceSession(nested(), "sim", "eager")
    else:
        made = cudaep.InferenceSession(nested(), "sim", launch=request.param)
    assert_works(made)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return made


def test_a_timeout_ends_the_run(session, endless):
    assert_fails(lambda: session.run(None, endless, timeout=0.02), "timeout=0.02", "of 'around'")
    assert session.last_run.trips > 0
    assert_works(session)


def test_not_one_trip_is_made_beyond_max_trips(session, endless):
    assert_fails(lambda: session.run(None, endless, max_trips=101), "max_trips=101", "of 'around'")
    assert session.last_run.trips == 101
    assert_works(session)


def test_exactly_max_trips_are_allowed(session):
    assert_same(session.run(None, feeds(2, 3), max_trips=8), [np.full(40, 6, np.float32)])
    assert_fails(lambda: session.run(None, feeds(2, 3), max_trips=7.0), "max_trips=7", "trip 1 of 'around'")
    assert_same(session.run(None, feeds(0, 3), max_trips=0), [np.zeros(40, np.float32)])


def _once_running(session, action):
    """Do `action` from another thread, once the next run has made a trip."""
    earlier = session._device.counters

    def wait():
        while session._device.counters is earlier or not session._device.counters.trips:
            threading.Event().wait(0.002)
        action()

    thread = threading.Thread(target=wait, daemon=True)
    thread.start()
    return thread


def test_another_thread_cancels(session, endless):
    thread = _once_running(session, session.cancel)
    assert_fails(lambda: session.run(None, endless, timeout=60), "cancelled")
    thread.join()
    assert_works(session)


def test_a_cancel_before_the_first_launch_is_heard(monkeypatch):
    session = cudaep.InferenceSession(nested(), "cpu")
    assert_works(session)
    bind = session._feeds.bind
    monkeypatch.setattr(session._feeds, "bind", lambda given: session.cancel() or bind(given))
    assert_fails(lambda: session.run(None, feeds(10_000, 1)), "cancelled")


def test_ctrl_c_ends_the_run(session, endless):
    thread = _once_running(session, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        session.run(None, endless, timeout=60)
    thread.join()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_works(session)


def test_ctrl_c_is_not_lost_in_a_finalizer(monkeypatch):
    class Unlucky:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    session = cudaep.InferenceSession(nested(), "cpu", "eager")
    add = session._device.xp.add
    monkeypatch.setattr(session._device.xp, "add", lambda *operands, **k: Unlucky() and add(*operands, **k))
    with pytest.raises(KeyboardInterrupt):
        session.run(None, feeds(1, FOREVER), max_trips=9)
    assert session.last_run.trips == 2


def test_a_run_that_waits_for_its_turn_heeds_its_timeout():
    session, heard = cudaep.InferenceSession(nested(), "cpu"), []

    def wait_in_vain():
        try:
            session.run(None, feeds(1, 1), timeout=datetime.timedelta(milliseconds=10))
        except cudaep.Error as error:
            heard.append(str(error))
        session.cancel()

    thread = _once_running(session, wait_in_vain)
    assert_fails(lambda: session.run(None, feeds(FOREVER, 1), timeout=60), "cancelled")
    thread.join()
    assert heard == ["the run was stopped, because it took longer than timeout=0.01 s"]


def test_cheap_trips_do_not_earn_a_long_launch_for_dear_ones(monkeypatch):
    """After a million additions come products, of a size that only the run knows."""
    model = parse(
        """(int64[2] size) => (y, z) {
          y = Loop(million, , one) <body = g (int64 i, bool c, v) => (c, w) { w = Add(v, one) }>
          wide = Expand(y, size)
          z = Loop(thousand, , wide) <body = h (int64 j, bool d, u) => (d, u3) { u2 = MatMul(u, u)  u3 = Tanh(u2) }>
        }""",
        million=10**6,
        thousand=1000,
        one=np.float32(1),
    )
    session = cudaep.InferenceSession(model, "cpu")
    # With the clock standing still, each launch is granted the most that it can be.
    monkeypatch.setattr("cudaep._execution.compiled.persistent.time.perf_counter", lambda: 0.0)
    session._executor.programs.limits = type(session._executor.programs.limits)(first_trips=10**9, growth=1)
    launches = []
    for side in (8, 160):
        session.run(None, {"size": [side, side]})
        launches.append(session.last_run.launches)
    assert launches[0] <= 2 and launches[1] >= 20


def test_the_loop_inside_an_operator_is_no_trip(load):
    model = parse(
        """(int64 n, float[9,1,2] x) => (y) {
          y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) {
            all = RNN<hidden_size = 2>(v, weights, weights)  w = Squeeze(all, second)
          }>
        }""",
        weights=np.ones((1, 2, 2), np.float32),
        second=[1],
    )
    session = load(model)
    session._executor.programs.limits = type(session._executor.programs.limits)(first_cycles=0, growth=1)
    session.run(None, {"n": 2, "x": np.ones((9, 1, 2), np.float32)}, max_trips=2)
    assert session.last_run.trips == 2


@pytest.mark.parametrize(
    "option", [{"timeout": -1}, {"timeout": "3"}, {"timeout": float("nan")}, {"max_trips": 1.5}, {"max_trips": -1}]
)
def test_a_bad_limit_is_named(option):
    session = cudaep.InferenceSession(accumulator(), "cpu")
    assert_fails(lambda: session.run(None, {"n": 1, "x": f32(0, 0, 0)}, **option), *option, repr(*option.values()))


@pytest.mark.parametrize("way", ["c", "block", "staged"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_call_leaves_the_session_and_the_thread_as_they_were(way):
    """Python looks for signals as a function starts, and when a C function has returned."""
    device, tier, launch = WAYS[way]
    session, given = cudaep.InferenceSession(accumulator(), device, tier, launch=launch), {"n": 2, "x": f32(0, 0, 0)}
    expected = run(session, **given)
    for when in itertools.count():
        points = itertools.count()

        def interrupt(frame, event, _, when=when, points=points):
            # The simulator stands for hardware, which no signal stops half way.
            is_ours = "cudaep" in (path := frame.f_code.co_filename) and "sim" not in Path(path).parts
            if event in ("call", "c_return") and is_ours and next(points) == when:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            try:
                sys.setprofile(interrupt)
                session.run(None, given)
            finally:
                sys.setprofile(None)
        assert cancellation.current_run.get() is None
        assert not any(lock.rlock._is_owned() for lock in forking._locks)
        assert_same(run(session, **given), expected)
        if next(points) <= when:
            break
    assert when > 40


@pytest.fixture
def clock(monkeypatch):
    """A time that stands still, until the test adds to it."""
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def test_the_timeout_of_steps_leaves_out_the_pauses(clock):
    cudaep.kernel("local", "Slow")(lambda device, x: clock.__setitem__(0, clock[0] + 1) or x)
    model = parse("""(int64 n, float x) => (y) {
      y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) { w = local.Slow(v) }>
    }""")
    trips = []
    with pytest.raises(cudaep.StoppedError, match=r"timeout=3\.5 s"):
        for step in cudaep.InferenceSession(model, "cpu", "eager").steps({"n": 9, "x": 0}, timeout=3.5):
            trips.append(step.trip)
            clock[0] += 100
    assert trips == [1, 2, 3]


def test_a_timeout_says_how_much_went_into_compiling(clock, monkeypatch):
    session, real = cudaep.InferenceSession(accumulator(), "cpu"), ProgramCache._load
    monkeypatch.setattr(ProgramCache, "_load", lambda *arguments: (real(*arguments), clock.__setitem__(0, 5))[0])
    with pytest.raises(cudaep.StoppedError, match="timeout=1 s, of which compiling took 5 s; the next run"):
        session.run(None, {"n": 10**6, "x": [0, 0, 0]}, timeout=1)
    assert session.run(["total"], {"n": 10**6, "x": [0, 0, 0]}, timeout=1)[0][0] == 10**6
