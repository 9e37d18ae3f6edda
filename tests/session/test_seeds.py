"""A seed repeats a run, or a session's sequence of runs, whatever runs it."""

import pickle

import numpy as np
import pytest

import cudaep
from tests.session.support import accumulator, assert_same, parse

FEEDS = {"n": 3, "x": np.zeros(4, np.float32)}
UNSEEDED, SEEDED = "RandomNormalLike(v)", "RandomNormalLike<seed = 3.0>(v)"


def walk(first=UNSEEDED, second=UNSEEDED):
    return parse(f"""(int64 n, float[4] x) => (float[4] y, float[T, 4] a, float[T, 4] b) {{
      [walk] y, a, b = Loop(n, , x) <body = g (int64 i, bool c, float[4] v) => (c, w, p, q) {{
        p = {first}  q = {second}  w = Sum(v, p, q)
      }}>
    }}""")


def drawn(session, **options):
    """What each of the two nodes has drawn."""
    return tuple(x.tobytes() for x in cudaep.asnumpy(session.run(["a", "b"], FEEDS, **options)))


def eager(model, **options):
    return cudaep.InferenceSession(model, "cpu", "eager", **options)


@pytest.mark.parametrize("node", [UNSEEDED, SEEDED])
def test_a_session_s_seed_repeats_its_sequence(node):
    first, again, other = ([drawn(x)[0] for _ in range(3)] for x in [eager(walk(node), seed=k) for k in (0, 0, 1)])
    assert first == again
    assert len({*first, *other}) == 6


@pytest.mark.parametrize("node", [UNSEEDED, SEEDED])
def test_a_run_s_seed_repeats_it_in_any_session(node):
    session, seeds = eager(walk(node)), (0, 1, 2**32, 2**64 - 1, 2**64, 2**100, 2**100 + 1)
    runs = [drawn(session, seed=seed)[0] for seed in seeds]
    assert len(set(runs)) == len(seeds)
    assert [drawn(eager(walk(node), seed=9), seed=seed)[0] for seed in seeds] == runs
    assert drawn(session, seed=np.uint8(1))[0] == runs[1]
    assert session.last_run.seed == 1


def test_a_run_with_a_seed_leaves_the_session_s_sequence():
    one, other = eager(walk(), seed=4), eager(walk(), seed=4)
    drawn(one, seed=1)
    assert drawn(one) == drawn(other)


@pytest.mark.parametrize("nodes", [(UNSEEDED, UNSEEDED), (SEEDED, UNSEEDED), (SEEDED, SEEDED)])
@pytest.mark.parametrize("seed", [None, 5])
def test_last_run_has_the_seed_that_replays_it(nodes, seed):
    session = eager(walk(*nodes), seed=seed)
    runs = [(drawn(session), session.last_run.seed) for _ in range(3)]
    assert [drawn(eager(walk(*nodes)), seed=seed) for _, seed in runs] == [found for found, _ in runs]


def test_without_a_seed_only_the_attribute_repeats():
    one, other = (drawn(eager(walk(SEEDED))) for _ in range(2))
    assert (one[0] == other[0], one[1] == other[1]) == (True, False)


def test_the_seed_of_a_model_whose_nodes_all_have_the_attribute_fits_int64():
    session = eager(walk(SEEDED, SEEDED))
    assert drawn(session) != drawn(session, seed=1)
    drawn(session)
    assert 0 <= session.last_run.seed < 2**63


def test_every_way_to_run_draws_alike(device):
    expected = eager(walk("RandomUniformLike(v)", "RandomUniformLike(v)")).run(None, FEEDS, seed=7)
    for tier in ("eager", "compiled"):
        session = cudaep.InferenceSession(walk("RandomUniformLike(v)", "RandomUniformLike(v)"), device, tier)
        assert_same(session.run(None, FEEDS, seed=7), expected)
        assert_same(session.run(None, FEEDS, seed=7, check_finite=True), expected)
        steps = session.steps(FEEDS, seed=7)
        assert len(list(steps)) == 3
        assert_same(steps.outputs, expected)
        sweeps = [session.map(["y"], FEEDS | {"n": [3, 3]}, "n", seed=7)[0] for _ in range(2)]
        first, second = cudaep.asnumpy(sweeps[0])
        assert_same([first, sweeps[1]], [expected[0], np.stack([first, second])])
        assert not (first == second).any()


def test_a_failed_run_has_its_seed():
    session = eager(walk())
    with pytest.raises(cudaep.StoppedError):
        session.run(None, FEEDS, max_trips=1)
    assert isinstance(session.last_run.seed, int)


def test_a_model_that_draws_nothing_has_no_seed():
    session = eager(accumulator())
    session.run(None, {"n": 1, "x": [0, 0, 0]})
    assert session.last_run.seed is None


def test_a_copy_starts_the_sequence_again():
    session = eager(walk(), seed=np.int64(2))
    assert drawn(session) == drawn(pickle.loads(pickle.dumps(session)))


@pytest.mark.parametrize("seed", [-1, 0.5, "1", True, float("nan"), np.random.default_rng(0)])
def test_a_bad_seed(seed):
    for call in (lambda: eager(walk(), seed=seed), lambda: eager(walk()).run(None, FEEDS, seed=seed)):
        with pytest.raises(cudaep.FeedError, match="expected seed to be a whole number, 0 or more"):
            call()


def test_a_jitted_function_follows_the_seed_of_the_session_that_it_calls():
    def calls(seed):
        session = eager(walk(), seed=seed)
        jitted = cudaep.jit(lambda x: session.run(["y"], {"n": 3, "x": x})[0], "cpu", "eager")
        return [jitted(FEEDS["x"]).tobytes() for _ in range(2)]

    assert calls(1) == calls(1)
    assert len({*calls(1), *calls(2), *calls(None), *calls(None)}) == 8


def test_two_nodes_with_one_seed_draw_alike_unless_it_is_the_exporters_zero():
    seeded, zero = (drawn(eager(walk(node, node))) for node in (SEEDED, SEEDED.replace("3.0", "0.0")))
    assert (seeded[0] == seeded[1], zero[0] == zero[1]) == (True, False)


def test_a_seed_gives_the_same_bits_although_a_first_run_may_be_eager():
    model = parse("() => (y) { x = RandomNormal<shape = [256]>()  y = Tanh(x) }")
    seeded, unseeded = (cudaep.InferenceSession(model, "cpu") for _ in range(2))
    assert_same(seeded.run(None, {}, seed=1), seeded.run(None, {}, seed=1))
    runs = [(unseeded.run(None, {}), unseeded.last_run.seed) for _ in range(2)]
    for found, seed in runs:
        assert_same(unseeded.run(None, {}, seed=seed), found)
        assert_same(unseeded.run(None, {}, seed=seed, check_finite=True), found)
    assert_same(
        cudaep.InferenceSession(model, "cpu", seed=1).run(None, {}),
        cudaep.InferenceSession(model, "cpu", "compiled", seed=1).run(None, {}),
    )


def test_a_node_that_falls_back_to_onnxruntime_follows_the_seed():
    pytest.importorskip("onnxruntime")
    with pytest.warns(RuntimeWarning, match="on onnxruntime's CPU provider"):
        session = eager(parse("(string[2] x) => (y) { y = RandomUniformLike<dtype = 1, seed = 3.0>(x) }"))
    one, again, other = (session.run(None, {"x": np.array(["a", "b"])}, seed=k)[0].tolist() for k in (1, 1, 2))
    assert one == again != other
