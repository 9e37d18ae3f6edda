"""When the tier "auto" compiles, and that a program is never the reason why a run fails."""

import itertools
import pickle

import numpy as np
import pytest

import cudaep
from cudaep._devices import OutOfMemoryError, cancellation
from cudaep._execution import program_files
from cudaep._execution.compiled import memory
from cudaep._execution.input_history import InputHistory
from tests.compiler.support import assert_close, count_translations, noise
from tests.session.support import assert_fails, assert_same, f32, parse, ramp, run


def chain(count, first="x", last="y"):
    """`count` nodes that add 1 each."""
    names = [first, *(f"{last}_{k}" for k in range(1, count)), last]
    return "  ".join(f"{new} = Add({old}, one)" for old, new in itertools.pairwise(names))


def plain():
    return parse(f"(float[N] x) => (y) {{ {chain(8)} }}", one=np.float32(1))


def large_with_loop(body="w = Add(v, one)  d = Identity(c)"):
    text = f"""(int64 n, float[2] x) => (y) {{
      {chain(300, last="start")}
      [small] y = Loop(n, , start) <body = g (int64 i, bool c, v) => (d, w) {{ {body} }}>
    }}"""
    return parse(text, one=np.float32(1), most=np.int64(2999))


@pytest.fixture
def made(monkeypatch):
    return count_translations(monkeypatch)


def test_the_first_run_is_eager_and_the_second_compiles(device, made):
    session = cudaep.InferenceSession(plain(), device)
    assert "The next run is the first" in session.explain({"x": ramp(40)})
    assert_same(run(session, x=ramp(40)), [ramp(40) + 8])
    assert "No loops: eager, because a first run" in session.explain()
    assert "The next run compiles" in session.explain()
    assert (len(made), session.last_run.launches) == (0, 8 + 1)
    for _ in range(2):
        assert_same(run(session, x=ramp(40)), [ramp(40) + 8])
        assert len(made) == 1
        assert session.last_run.launches <= 2
    assert "No loops: compiled" in session.explain()


def test_a_stored_program_and_a_pickle_change_nothing(made):
    session = cudaep.InferenceSession(plain(), "cpu")
    for _ in range(2):
        run(session, x=ramp(40))
    run(copy := pickle.loads(pickle.dumps(session)), x=ramp(40))
    assert copy.last_run.launches > 1
    run(copy, x=ramp(40))
    assert (len(made), copy.last_run.launches) == (1, 1)


def test_an_if_is_no_reason_to_compile_at_once(made):
    text = """(bool c, float[2] x) => (y) {
      y = If(c) <then_branch = t () => (a) { a = Neg(x) }, else_branch = e () => (b) { b = Abs(x) }>
    }"""
    session = cudaep.InferenceSession(parse(text), "cpu")
    for count in (0, 1):
        assert_same(run(session, c=True, x=f32(1, 2)), [f32(-1, -2)])
        assert len(made) == count


def test_a_step_decoder_gets_one_program_for_all_lengths_and_prompts(made):
    text = """(float[new, 4] x, float[past, 4] keys, float[source, 4] memory, float[source, 4] cached) => (y, present) {
      present = Concat<axis = 0>(keys, x)
      everything = Concat<axis = 0>(present, memory, cached)
      turned = Transpose(everything)
      scores = MatMul(x, turned)
      y = MatMul(scores, everything)
    }"""
    session, eager = (cudaep.InferenceSession(parse(text), "cpu", tier) for tier in ("auto", "eager"))
    for prompt, source in ((5, 6), (3, 9), (1, 1)):
        feeds = {"x": noise(prompt, 4), "keys": noise(0, 4), "memory": noise(source, 4), "cached": noise(0, 4)}
        for _ in range(4):
            assert_close(found := run(session, **feeds), run(eager, **feeds))
            feeds |= {"x": noise(1, 4), "keys": found[1], "cached": feeds["memory"]}
    assert len(made) == 1


def test_new_lengths_find_their_program_quickly_and_other_inputs_do_not(made, monkeypatch):
    text = "(float[B, N] a, float[B, N] b, float[?, 2] c) => (y, z) { y = Concat<axis = 1>(a, b)  z = Neg(c) }"
    session, looks, generalised = cudaep.InferenceSession(parse(text), "cpu"), [], InputHistory.generalised
    monkeypatch.setattr(InputHistory, "generalised", lambda *x, **named: looks.append(1) or generalised(*x, **named))

    def counts(first, second, rows=1):
        a, b, c = ramp(1, first), ramp(1, second), ramp(rows, 2)
        assert_same(run(session, a=a, b=b, c=c), [np.concatenate([a, b], 1), -c])
        return len(looks), len(made)

    assert [counts(k, k) for k in range(2, 30)][-1] == (2, 1)
    assert (counts(3, 4), counts(50, 50), counts(5, 6, rows=2)) == ((3, 2), (3, 2), (4, 3))
    for wrong in (ramp(1, 3), ramp(2), ramp(1, 2).astype(np.float64)):
        assert_fails(lambda c=wrong: run(session, a=ramp(1, 2), b=ramp(1, 2), c=c), "input 'c'", "float32[?,2]")


def test_a_program_that_is_beyond_the_memory_limit_leaves_the_run_eager(monkeypatch):
    def refuse(*_):
        raise OutOfMemoryError("its arena is too large")

    monkeypatch.setattr(memory, "arena", refuse)
    session = cudaep.InferenceSession(plain(), "cpu")
    for _ in range(3):
        assert_same(run(session, x=ramp(40)), [ramp(40) + 8])
    assert "eager, because its program ran out of memory" in session.explain()


def test_sizes_that_only_a_constant_can_be_are_compiled_once_they_stay(made):
    session = cudaep.InferenceSession(parse("(float[N, 2] x) => (y) { y = Squeeze(x) }"), "cpu")
    for rows in (2, 3, 4, 5):
        assert_same(run(session, x=ramp(rows, 2)), [ramp(rows, 2)])
    assert len(made) == 1  # The attempt with a run-time size.
    run(session, x=ramp(5, 2))
    assert "No loops: compiled" in session.explain()


def test_a_large_graph_with_a_short_loop_starts_eagerly(made):
    session = cudaep.InferenceSession(large_with_loop(), "cpu")
    assert_same(run(session, n=20, x=f32(0, 1)), [f32(320, 321)])
    assert not made
    assert "'small': eager, because a first run" in session.explain()


def test_a_long_loop_in_it_gets_a_program_of_its_own(made):
    session = cudaep.InferenceSession(large_with_loop(), "cpu")
    assert_same(run(session, n=10**5, x=f32(0, 1)), [f32(100300, 100301)])
    assert (len(made), session.last_run.trips) == (1, 10**5)
    assert session.last_run.launches < 320
    assert "'small': compiled, in a program of its own" in session.explain()


def test_a_loop_that_turns_out_long_starts_over_with_the_same_draws_and_steps(made):
    body = "r = RandomUniformLike<seed = 3.0>(v)  w = Add(v, r)  d = Less(i, most)"
    model, feeds = large_with_loop(body), {"n": 10**9, "x": f32(0, 1)}
    session, eager = (cudaep.InferenceSession(model, "cpu", tier) for tier in ("auto", "eager"))
    assert_same(run(session, **feeds), run(eager, **feeds))
    assert (len(made), session.last_run.trips) == (1, 3000)
    assert [step.trip for step in session.steps(feeds, every=1000)] == [1000, 2000, 3000]
    assert len(made) == 2


def test_seeded_draws_do_not_depend_on_the_tier(device):
    model = parse("(float[50] x) => (y) { y = RandomUniformLike<seed = 7.0>(x) }")
    session, eager = (cudaep.InferenceSession(model, device, tier) for tier in ("auto", "eager"))
    for _ in range(3):
        assert_same(run(session, x=ramp(50)), run(eager, x=ramp(50)))
    assert "compiled" in session.explain()


def test_a_profile_a_map_and_the_source_are_those_of_later_runs():
    feeds = {"x": ramp(40)}
    assert {row.kind for row in cudaep.InferenceSession(plain(), "cpu").profile(feeds).rows} == {"stage"}
    session = cudaep.InferenceSession(plain(), "cpu")
    assert_same(session.map(None, {"x": ramp(30, 40)}, "x"), [ramp(30, 40) + 8])
    assert session.last_run.launches == 1
    assert "Generated source of the whole graph" in session.explain(feeds, source=True)


def test_bound_outputs_are_written_in_both_tiers():
    session, state = cudaep.InferenceSession(plain(), "cpu"), ramp(40)
    for _ in range(3):
        session.run(None, {"x": state}, out={"y": state})
    assert_same(state, ramp(40) + 24)


def test_a_compiler_that_fails_is_not_asked_again(monkeypatch):
    calls = []
    monkeypatch.setattr(program_files, "translate", lambda *_: calls.append(1) or {}["a bug"])
    session = cudaep.InferenceSession(plain(), "cpu")
    with pytest.warns(RuntimeWarning, match="runs eagerly.*a bug"):
        for _ in range(4):
            assert_same(run(session, x=ramp(40)), [ramp(40) + 8])
    assert len(calls) == 1


def test_a_timeout_that_is_too_short_for_compiling_leaves_the_run_eager(monkeypatch):
    calls = []

    def endless(*_):
        calls.append(1)
        while True:
            cancellation.poll()

    session = cudaep.InferenceSession(plain(), "cpu")
    with monkeypatch.context() as patch:
        patch.setattr(program_files, "translate", endless)
        run(session, x=ramp(40))
        for _ in range(3):
            assert_same(session.run(None, {"x": ramp(40)}, timeout=2), [ramp(40) + 8])
    assert len(calls) == 1
    assert "more than half of timeout=2 s" in session.explain()
    run(session, x=ramp(40))
    assert session.last_run.launches == 1


def test_a_large_model_starts_from_the_code_cache_at_any_length(made, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDAEP_CACHE_DIR", str(tmp_path))

    def first_run(seed, rows):
        table = np.random.default_rng(seed).random((2100, 1024), np.float32)
        model = parse("(int64[N] at) => (y) { rows = Gather(table, at)  y = Neg(rows) }", table=table)
        session = cudaep.InferenceSession(model, "cpu")
        assert_same(run(session, at=np.arange(rows)), [-table[:rows]])
        return session

    cold = first_run(0, 5)
    assert (len(made), "eager" in cold.explain()) == (0, True)
    run(cold, at=np.arange(5))
    warm = first_run(0, 9)
    assert (len(made), "eager" in warm.explain()) == (1, False)
    other_weights = first_run(1, 5)
    assert (len(made), "eager" in other_weights.explain()) == (1, True)
