"""A run is safe from other runs: those that start inside it, and those of a forked process or a copied session."""

import os
import pickle
import signal
import threading

import numpy as np
import pytest

import cudaep
from tests.session.support import FOREVER, WAYS, accumulator, assert_fails, assert_same, f32, parse, run

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")

START = {"x": f32(0, 0, 0)}

NOISY = """(int64 n, float[3] x) => (y) {
  y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) { w = RandomNormalLike %s (v) }>
}"""


@pytest.fixture(params=WAYS)
def make(request):
    device, tier, launch = WAYS[request.param]
    return lambda model: cudaep.InferenceSession(model, device, tier, launch=launch)


def in_child(function):
    """What `function` gives in a forked process, which is killed if it hangs."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os.write(writer, pickle.dumps(function()))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as answer:
        pickled = answer.read()
    assert os.waitpid(child, 0)[1] == 0
    return pickle.loads(pickled)


def _on_progress(monkeypatch, action):
    """Call `action` wherever a run comes back to the host with trips made, as a signal handler might be."""
    monkeypatch.setattr("cudaep._execution.run.Run.reach", lambda run, path, trips, limit: trips and action())


def test_a_run_inside_a_run_is_refused_and_the_outer_one_goes_on(make, monkeypatch):
    session, refusals = make(accumulator()), []
    steps = session.steps({"n": 2, **START})

    def enter_again():
        for call in (lambda: run(session, n=1, **START), lambda: next(steps), lambda: session.profile(START)):
            assert_fails(call, "middle of a run", "second session")
        refusals.append(1)

    with monkeypatch.context() as patch:
        _on_progress(patch, enter_again)
        total, history = run(session, n=5, **START)
    assert refusals
    assert_same([total, history[:, 0]], [f32(5, 10, 15), f32(1, 2, 3, 4, 5)])
    assert session.last_run.trips == 5
    assert [step.trip for step in steps] == [1, 2]


def test_a_second_session_can_run_inside_a_run(make, monkeypatch):
    outer, inner, results, depth = make(accumulator()), make(accumulator()), [], []

    def run_inner():
        if not depth:
            depth.append(1)
            results.append(run(inner, n=2, x=f32(1, 1, 1))[0])
            depth.pop()

    _on_progress(monkeypatch, run_inner)
    assert_same([run(outer, n=3, **START)[0], results[0]], [f32(3, 6, 9), f32(3, 5, 7)])
    assert (outer.last_run.trips, inner.last_run.trips) == (3, 2)


def test_a_child_can_run_although_another_thread_was_running_at_the_fork(make):
    session = make(parse(NOISY.replace("RandomNormalLike %s", "Neg")))
    run(session, n=1, x=f32(1, 2, 3))
    earlier = session._device.counters
    thread = threading.Thread(target=assert_fails, args=(lambda: run(session, n=FOREVER, **START), "cancelled"))
    thread.start()
    try:
        while session._device.counters is earlier or not session._device.counters.trips:
            threading.Event().wait(0.002)
        assert_same(in_child(lambda: run(session, n=3, x=f32(1, 2, 3))), [f32(-1, -2, -3)])
    finally:
        session.cancel()
        thread.join()


def test_workers_draw_their_own_numbers_unless_there_is_a_seed(make):
    for seed, distinct in (("", 5), ("<seed = 7.0>", 2)):
        session = make(parse(NOISY % seed))

        def draw(worker=session):
            return run(worker, n=1, **START)[0].tobytes()

        draw()
        copies = [pickle.loads(pickle.dumps(session)) for _ in range(2)]
        assert len({in_child(draw), in_child(draw), draw(), *map(draw, copies)}) == distinct


@pytest.mark.parametrize("length", [3, "T"])
def test_a_run_that_is_refused_for_its_out_has_changed_nothing(make, length):
    model = parse(
        f"""(int64 n, float[3] x) => (float[3] y, z) {{
          y, rows = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w, w) {{
            noise = RandomNormalLike <seed = 1.0> (v)  w = Add(v, noise)
          }}>
          z = Neg({"y" if length == 3 else "rows"})
        }}"""
    )
    session = make(model)
    with session._device.activate():
        state, other, wrong = (session._device.upload(np.ones(size, np.float32)) for size in (3, 3, 4))
    for y in (state, other):
        assert_fails(lambda y=y: session.run(None, {"n": 2, "x": state}, out={"y": y, "z": wrong}), "out['z']")
    assert_same([state, other], [f32(1, 1, 1)] * 2)
    assert_same(run(session, n=2, x=state), run(make(model), n=2, x=f32(1, 1, 1)))
