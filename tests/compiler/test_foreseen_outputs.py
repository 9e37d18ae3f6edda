"""Outputs whose run-time shapes follow from the inputs' are written in place, and are the caller's all the same."""

import numpy as np
import pytest

import cudaep
from cudaep._devices import sim
from cudaep._execution.compiled.foreseen import Foreseen
from cudaep._execution.compiled.persistent import PersistentInstance
from tests.session.support import assert_fails, assert_same, parse, ramp, run

CACHE = """(float[P, 3] past, float[T, 3] new) => (present, twice, same, fixed) {
  present = Concat<axis = 0>(past, new)  twice = Add(new, new)  same = Neg(new)  fixed = ReduceSum(past, front)
}"""

LENGTHS = [(2, 3), (5, 1), (5, 1), (0, 0), (400, 0), (0, 700), (1, 2)]


def _step(past, new):
    feeds = {"past": ramp(past, 3), "new": ramp(new, 3) + past}
    return feeds, [np.concatenate([*feeds.values()]), 2 * feeds["new"], -feeds["new"], feeds["past"].sum(0)[None]]


def _general(device, **options):
    """A session of `CACHE` that has its program for all lengths."""
    session = cudaep.InferenceSession(parse(CACHE, front=[0]), device, "compiled", **options)
    for lengths in LENGTHS[:2]:
        session.run(None, _step(*lengths)[0])
    return session


def test_a_later_run_leaves_earlier_outputs_alone(compiled):
    session = compiled(parse(CACHE, front=[0]))
    found = [session.run(None, _step(*lengths)[0]) for lengths in LENGTHS]
    for outputs, lengths in zip(found, LENGTHS, strict=True):
        assert_same(outputs, _step(*lengths)[1])


def test_nothing_is_copied_out(monkeypatch):
    session, (feeds, expected) = _general("sim", launch="block"), _step(9, 4)
    monkeypatch.delattr(PersistentInstance, "_bytes")
    with sim.record() as log:
        assert_same(run(session, **feeds), expected)
    assert log.launches == ["cudaep_program"]


def test_bound_arrays_get_them_even_over_an_input():
    session, (feeds, expected) = _general("cpu"), _step(4, 6)
    out = {"present": np.empty((10, 3), np.float32), "twice": feeds["new"]}
    found = session.run(None, feeds, out=out)
    assert found[0] is out["present"] and found[1] is out["twice"]
    assert_same(found, expected)
    assert_fails(lambda: session.run(None, _step(4, 5)[0], out=out), "the output is float32[9,3]")


def test_they_count_towards_the_memory_limit():
    session = _general("cpu", memory_limit=1 << 22)
    assert_fails(lambda: session.run(None, _step(0, 150_000)[0]), "memory_limit")
    feeds, expected = _step(0, 30_000)
    assert_same(run(session, **feeds), expected)


def test_equal_outputs_and_an_input_share_no_memory():
    model = parse("(float[N] x) => (y, z, w) { y = Neg(x)  z = Neg(x)  w = Identity(x) }")
    session = cudaep.InferenceSession(model, "cpu", "compiled")
    for x in map(ramp, (2, 3, 4)):
        y, z, w = found = session.run(None, {"x": x})
        assert_same(found, [-x, -x, x])
        assert not any(np.shares_memory(*pair) for pair in ((y, z), (y, w), (w, x)))


def test_an_output_that_has_outgrown_its_memory_is_fetched_from_the_heap(monkeypatch):
    session, (feeds, expected), lend, lent = _general("cpu"), _step(9, 4), Foreseen.lend, []

    def too_little(foreseen, arguments, frame, outputs):
        lent.extend(lend(foreseen, arguments, frame, outputs))
        frame[lent[0][1] + 1] -= 1
        return lent

    monkeypatch.setattr(Foreseen, "lend", too_little)
    assert_same(run(session, **feeds), expected)
    assert len(lent) == 3


@pytest.mark.parametrize("seed", ["", "<seed = 3.0>"])
def test_random_outputs_move_on_from_run_to_run(seed):
    model = parse(f"(float[N] x) => (y) {{ y = RandomUniformLike{seed}(x) }}")
    session = cudaep.InferenceSession(model, "cpu", "compiled")
    assert len({run(session, x=ramp(size))[0][:4].tobytes() for size in (4, 5, 5, 5)}) == 4
