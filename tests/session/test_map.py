"""`InferenceSession.map`: each instance gives what a run would."""

import pickle

import numpy as np
import pytest

import cudaep
from bench import workloads
from cudaep._compiler import translate
from cudaep._execution import program_files
from cudaep._graph import MAP
from tests.session.support import FOREVER, accumulator, assert_fails, assert_same, f32, lookup, parse, ramp

TIERS = ["auto", "eager"]


def assert_as_runs(session, feeds, over):
    found = cudaep.asnumpy(session.map(None, feeds, over))
    trips, count = session.last_run.trips, len(feeds[over[0]])
    for k in range(count):
        own = {name: feed[k] if name in over else feed for name, feed in feeds.items()}
        for output, expected in zip(found, cudaep.asnumpy(session.run(None, own)), strict=True):
            assert len(output) == count
            np.testing.assert_allclose(output[k], expected, rtol=1e-5, atol=1e-6, strict=True)
        trips -= session.last_run.trips
    assert trips == 0
    return found


@pytest.mark.parametrize("tier", TIERS)
def test_outputs_of_one_shape_are_stacked(device, tier):
    session = cudaep.InferenceSession(accumulator(), device, tier)
    total, history = assert_as_runs(session, {"n": 4, "x": ramp(40, 3)}, ["x"])
    assert (total.shape, history.shape) == ((40, 3), (40, 4, 3))


@pytest.mark.parametrize("tier", TIERS)
def test_an_output_whose_shape_differs_is_a_list(device, tier):
    session = cudaep.InferenceSession(accumulator(), device, tier)
    total, history = assert_as_runs(session, {"n": [2, 0, 5], "x": f32(1, 1, 1), "step": ramp(3, 3)}, ["n", "step"])
    assert total.shape == (3, 3)
    assert [x.shape for x in history] == [(2, 3), (0, 3), (5, 3)]
    assert session.map(["history"], {"n": [2, 2, 2], "x": f32(1, 1, 1)}, "n")[0].shape == (3, 2, 3)


def test_a_sweep_of_a_scalar_loop_is_a_few_launches(device):
    pendulum = workloads.scalar_ode(50)
    session, angles = cudaep.InferenceSession(pendulum.model, device), np.linspace(0, 2, 2000, dtype=np.float32)
    last, _ = cudaep.asnumpy(session.map(None, pendulum.feeds | {"angle": angles}, ["angle"]))
    assert session.last_run.trips == 2000 * 50
    assert session.last_run.launches <= 4
    for k in (0, 777, 1999):
        expected = cudaep.asnumpy(session.run(None, pendulum.feeds | {"angle": angles[k]}))[0]
        np.testing.assert_allclose(last[k], expected, rtol=1e-5)


def test_the_number_of_instances_may_change(device):
    session = cudaep.InferenceSession(accumulator(), device)
    for count in (20, 1, 33):
        assert_as_runs(session, {"n": 3, "x": ramp(count, 3), "step": -ramp(count, 3)}, ["x", "step"])


def test_instances_stay_side_by_side_when_sizes_are_known_only_at_run_time(device, monkeypatch):
    made = []
    monkeypatch.setattr(program_files, "translate", lambda *given: made.append(translate(*given)) or made[-1])
    model = parse(
        """(int64 n, float x) => (y, history) {
          y, history = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w, w) { u = Cos(v)  w = Sin(u) }>
        }"""
    )
    session = cudaep.InferenceSession(model, device)
    for trips, count in [(9, 500), (5, 333), (0, 70)]:
        starts = ramp(count)
        y, history = cudaep.asnumpy(session.map(None, {"n": trips, "x": starts}, "x"))
        assert history.shape == (count, trips)
        for trip in range(trips):
            starts = np.sin(np.cos(starts))
            np.testing.assert_allclose(history[:, trip], starts, atol=1e-5)
        np.testing.assert_allclose(y, starts, atol=1e-5)
    assert [program.loops[MAP].by_rows is not None for program in made] == [True, True]


def test_programs_over_other_inputs_of_one_shape_are_kept_apart(device):
    model = parse("(a, b) => (y) { y = Sub(a, b) }")
    feeds = {"a": ramp(3, 3), "b": ramp(3, 3) ** 2}
    for over in ("a", "b"):
        assert_as_runs(cudaep.InferenceSession(model, device), feeds, [over])


def test_instances_draw_their_own_numbers_and_the_tiers_agree(device):
    model = parse(
        """(int64 n, float x) => (float y) {
          y = Loop(n, , x) <body = g (int64 i, bool c, float v) => (c, w) {
            r = RandomNormalLike<seed = 1.0>(v)
            w = Add(v, r)
          }>
        }"""
    )
    feeds, sessions = (
        {"n": 4, "x": np.zeros(400, np.float32)},
        [cudaep.InferenceSession(model, device, x) for x in TIERS],
    )
    compiled, eager = (cudaep.asnumpy(session.map(None, feeds, ["x"]))[0] for session in sessions)
    np.testing.assert_allclose(compiled, eager, rtol=1e-4, atol=1e-5)
    assert len(set(compiled.tolist())) == 400
    assert 1.7 < compiled.std() < 2.3
    assert not np.isin(cudaep.asnumpy(sessions[0].map(None, feeds, ["x"]))[0], compiled).any()


def test_sequences_go_in_and_come_out_as_lists(device):
    model = parse("(seq(float[?]) items, float[2] x) => (seq(float[?]) more) { more = SequenceInsert(items, x) }")
    session = cudaep.InferenceSession(model, device)
    (more,) = cudaep.asnumpy(session.map(None, {"items": [[f32(1)], []], "x": ramp(2, 2)}, ["items", "x"]))
    assert [[x.tolist() for x in items] for items in more] == [[[1], [1, 2]], [[3, 4]]]
    (more,) = cudaep.asnumpy(session.map(None, {"items": [], "x": ramp(2, 2)}, ["x"]))
    assert [[x.tolist() for x in items] for items in more] == [[[1, 2]], [[3, 4]]]


@pytest.mark.parametrize("tier", TIERS)
def test_a_fault_names_the_first_instance_that_has_one(device, tier):
    at = np.zeros((50, 5), np.int64)
    at[41, 0], at[23, 3] = 8, 9
    session = cudaep.InferenceSession(lookup(), device, tier)
    with pytest.raises(
        cudaep.Error, match=r"^instance 23: node 'walk/body/fetch' \(Gather\), trip 3 of 'walk': index 9"
    ):
        session.map(None, {"n": 5, "table": ramp(4, 2), "at": at}, ["at"])
    assert_as_runs(session, {"n": 3, "table": ramp(4, 2), "at": at[:30]}, ["at"])


@pytest.mark.parametrize("tier", TIERS)
def test_an_instance_that_never_ends_can_be_stopped(device, tier):
    pendulum = workloads.scalar_ode()
    session, feeds = cudaep.InferenceSession(pendulum.model, device, tier), dict(pendulum.feeds)
    feeds["trips"] = np.where(np.arange(40) == 7, FOREVER, 2)
    with pytest.raises(cudaep.Error, match=r"stopped at instance \d, because it needs more than max_trips=200 "):
        session.map(None, feeds, ["trips"], max_trips=200)
    assert session.last_run.trips == 200
    with pytest.raises(cudaep.Error, match="timeout"):
        session.map(None, feeds, ["trips"], timeout=0.1)
    session.map(None, feeds | {"trips": np.full(40, 5)}, ["trips"], max_trips=200)


def test_a_budget_that_all_instances_exceed_together_blames_none(device):
    pendulum = workloads.scalar_ode(30)
    session, feeds = cudaep.InferenceSession(pendulum.model, device), pendulum.feeds | {"angle": ramp(300)}
    with pytest.raises(cudaep.Error, match="the run was stopped, because it needs more than max_trips=100 "):
        session.map(None, feeds, "angle", max_trips=100)


@pytest.mark.parametrize(
    ("feeds", "over", "message"),
    [
        ({"n": 1, "x": ramp(2, 3)}, [], "at least one input"),
        ({"n": 1, "x": ramp(2, 3)}, ["y"], "over: the model has no input 'y'; its inputs are 'n', 'x', 'step'"),
        ({"n": 1, "x": ramp(2, 3)}, [3], "expected over as a list of names"),
        ({"n": 1, "x": ramp(3)}, ["x"], r"the input 'x': expected float32\[instances,3\], found float32\[3\]"),
        ({"n": 1, "x": ramp(3)}, ["n"], r"the input 'n': expected one more axis .* found int64\[\]"),
        ({"n": 1, "x": ramp(3)}, ["step"], "no feed for the input 'step'"),
        ({"n": [1, 2, 3], "x": ramp(2, 3)}, ["n", "x"], "same number of instances.*3 in 'n', 2 in 'x'"),
        ({"n": 1, "x": ramp(1, 3)[:0]}, ["x"], "1 or more, found 0 in 'x'"),
    ],
)
def test_bad_arguments_are_named(feeds, over, message):
    with pytest.raises(cudaep.Error, match=message):
        cudaep.InferenceSession(accumulator(), "cpu").map(None, feeds, over)


def test_a_session_that_has_mapped_can_be_pickled():
    session, feeds = cudaep.InferenceSession(accumulator(), "cpu"), {"n": 2, "x": ramp(2, 3)}
    (expected,) = session.map(["total"], feeds, ["x"])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(session)).map(["total"], feeds, ["x"])[0], expected)


def test_a_vector_of_scalars_is_converted_as_each_of_them_would_be():
    session = cudaep.InferenceSession(parse("(float x, int32 k) => (y, j) { y = Neg(x)  j = Neg(k) }"), "cpu", "eager")
    found = session.map(None, {"x": np.linspace(0, 1, 3), "k": np.arange(3)}, ["x", "k"])
    assert_same(found, [np.float32([0, -0.5, -1]), np.int32([0, -1, -2])])
    assert_fails(lambda: session.map(None, {"x": 0, "k": np.array([2**40])}, "k"), "'k'", "int32")
