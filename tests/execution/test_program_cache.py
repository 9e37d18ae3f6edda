"""Programs are stored whole, take a sequence of any length, and can be stopped while they compile."""

import io
import pickle
import shlex
import signal
import sys
import threading
import time
import uuid

import numpy as np
import pytest

import cudaep
from cudaep._compiler import pipeline
from cudaep._devices import cache, cancellation, sim
from cudaep._execution import program_files
from tests.compiler.support import SMALL_WORKLOADS, assert_close, count_translations, noise, translated
from tests.session.support import WAYS, accumulator, assert_fails, assert_same, f32, lookup, parse, ramp, run

COMPILED = [way for way in WAYS if "eager" not in way]


def _session(model, way, **options):
    device, tier, launch = WAYS[way]
    return cudaep.InferenceSession(model, device, tier, launch=launch, **options)


@pytest.mark.parametrize("way", COMPILED)
def test_a_warm_start_traces_nothing(way, monkeypatch):
    workload, made = SMALL_WORKLOADS["greedy_decoder"](), count_translations(monkeypatch)
    cold = _session(workload.model, way)
    expected, compilations = run(cold, **workload.feeds), len(made)
    monkeypatch.setattr(pipeline, "Tracer", None)
    warm = _session(workload.model, way)
    assert_same(run(warm, **workload.feeds), expected)
    assert len(made) == compilations > 0
    assert warm.explain(source=True) == cold.explain(source=True)


@pytest.mark.parametrize("way", ["c", "staged"])
def test_a_stored_program_words_its_faults(way):
    for _ in range(2):
        feeds = {"n": 3, "table": ramp(4, 2), "at": [0, 1, 9, 0, 0]}
        assert_fails(lambda feeds=feeds: run(_session(lookup(), way), **feeds), "fetch", "trip 2", "9")


def _scaling(weights, bias):
    text = """(int64 n, float[600] x) => (y) {
      y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, u) { folded = Neg(w)  p = Mul(v, folded)  u = Add(p, b) }>
    }"""
    return parse(text, w=weights, b=bias)


def test_a_model_that_differs_in_one_weight_has_a_program_of_its_own():
    weights, bias, x = noise(600), ramp(600), np.ones(600, np.float32)
    for _ in range(2):
        assert_close(run(_session(_scaling(weights, bias), "c"), n=1, x=x), [bias - weights])
        weights[-1] += 1


def test_a_stored_program_refers_to_the_weights_and_does_not_hold_them(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDAEP_CACHE_DIR", str(tmp_path / "cache"))
    run(_session(_scaling(weights := noise(600), bias := ramp(600) / 7), "c"), n=1, x=weights)
    (stored,) = (path.read_bytes() for path in (tmp_path / "cache").glob("*.program"))
    assert (-weights).tobytes() in stored
    assert bias.tobytes() not in stored


def test_a_damaged_or_stale_program_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDAEP_CACHE_DIR", str(tmp_path / "cache"))
    made = count_translations(monkeypatch)

    def count():
        assert_same(run(_session(accumulator(), "c"), n=1, x=f32(0, 0, 0))[0], f32(1, 2, 3))
        return len(made)

    assert (count(), count()) == (1, 1)
    (path,) = (tmp_path / "cache").glob("*.program")
    path.write_bytes(path.read_bytes()[:100])
    assert (count(), count()) == (2, 2)
    monkeypatch.setattr(program_files, "build_id", lambda: "another release")
    assert count() == 3


def test_a_program_that_has_folded_too_much_is_not_stored(monkeypatch):
    monkeypatch.setattr(program_files, "_MOST_FOLDED_BYTES", 100)
    made, weights = count_translations(monkeypatch), noise(600)
    for count in (1, 2):
        assert_close(run(_session(_scaling(weights, weights), "c"), n=1, x=np.full(600, 3, "f")), [-2 * weights])
        assert len(made) == count


@pytest.mark.parametrize("strategy", ["c", "grid", "staged"])
def test_a_program_is_plain_data(strategy):
    class Plain(pickle.Unpickler):
        def find_class(self, module, name):
            assert module == "cudaep._compiler.program" or module.split(".")[0] in ("numpy", "builtins")
            return super().find_class(module, name)

    workload = SMALL_WORKLOADS["greedy_decoder"]()
    program = translated(workload.model, workload.feeds, strategy)
    copy = Plain(io.BytesIO(pickle.dumps(program))).load()
    assert (str(copy), copy.source, copy.checks) == (str(program), program.source, program.checks)


SUMMING = """(seq(float[?]) q, float[?] x) => (y, longer) {
  n = SequenceLength(q)
  y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) { item = SequenceAt(q, i)  w = Add(v, item) }>
  longer = SequenceInsert(q, y)
}"""


@pytest.mark.parametrize("way", COMPILED)
def test_a_sequence_feeds_length_is_a_run_time_size(way, monkeypatch):
    session, made = _session(parse(SUMMING), way), count_translations(monkeypatch)
    for length in (2, *range(1, 30, 3), 3000 if way == "c" else 40):
        items = list(ramp(length, 4))
        # On a GPU, some items may lie there already.
        fed = [sim.asarray(x) if way != "c" and length % 2 and k else x for k, x in enumerate(items)]
        total = np.sum(items, axis=0, dtype=np.float64).astype(np.float32)
        y, longer = run(session, q=fed, x=np.zeros(4, np.float32))
        assert_close([y, np.stack(longer)], [total, np.stack([*items, total])])
    assert len(made) == 2


def test_a_long_sequence_is_not_compiled_item_by_item():
    session = _session(parse(SUMMING), "c")
    sizes = [len(session.explain({"q": [f32(1)] * n, "x": f32(0)}, source=True)) for n in (300, 3000)]
    assert sizes[0] == sizes[1]


def test_a_sequence_may_also_be_empty_or_ragged_or_change_its_items():
    session = cudaep.InferenceSession(parse(SUMMING), "cpu")
    for items in ([f32(1, 2)], [f32(1, 2)] * 2, [], [f32(1, 2), f32(3)], [f32(1, 2, 3)] * 3, [f32(1, 2)] * 5):
        total = sum(items, f32(0))
        assert_same(run(session, q=items, x=f32(0)), [total, [*items, total]])


@pytest.fixture
def stuck_compiler(tmp_path, monkeypatch):
    """A C compiler that starts a process which never ends. Gives a function that waits for that process's number."""
    path = tmp_path / "pid"
    script = f"sleep 600 & echo $! > {shlex.quote(str(path))}.new; mv {path}.new {path}; wait"
    monkeypatch.setenv("CC", shlex.join(["sh", "-c", script, uuid.uuid4().hex]))

    def started():
        while not path.exists():
            threading.Event().wait(0.005)
        return int(path.read_text())

    return started


def _has_ended(process):
    for _ in range(2000):
        try:
            with open(f"/proc/{process}/stat") as status:
                if status.read().rpartition(")")[2].split()[0] == "Z":
                    return True
        except (FileNotFoundError, ProcessLookupError):
            return True
        threading.Event().wait(0.005)
    return False


@pytest.mark.parametrize("how", ["cancel", "ctrl-c"])
def test_a_stuck_compiler_is_ended_and_the_session_works_afterwards(how, stuck_compiler, monkeypatch):
    session, feeds = cudaep.InferenceSession(accumulator(), "cpu"), {"n": 1, "x": f32(0, 0, 0)}
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    stop = session.cancel if how == "cancel" else lambda: signal.raise_signal(signal.SIGINT)
    thread = threading.Thread(target=lambda: stuck_compiler() and stop())
    thread.start()
    try:
        with pytest.raises(cudaep.Error if how == "cancel" else KeyboardInterrupt, match="compiling"):
            session.run(None, feeds)
    finally:
        thread.join()
        signal.signal(signal.SIGINT, earlier)
    assert _has_ended(stuck_compiler())
    monkeypatch.delenv("CC")
    assert_same(session.run(None, feeds)[0], f32(1, 2, 3))
    assert "': compiled" in session.explain()


def test_a_timeout_ends_a_stuck_compiler(stuck_compiler):
    session = cudaep.InferenceSession(accumulator(), "cpu")
    assert_fails(
        lambda: session.run(None, {"n": 1, "x": f32(0, 0, 0)}, timeout=0.3), "while compiling", "with more time"
    )


@pytest.mark.parametrize("way", COMPILED)
def test_every_phase_of_the_compiler_looks_often_whether_to_stop(way, monkeypatch):
    """No stretch between two looks, counted in calls, is a large part of the whole."""

    def longest_stretch(layers):
        body = "  ".join(f"t{k} = MatMul(v{k}, w)  v{k + 1} = Softmax(t{k})" for k in range(layers))
        text = (
            f"(int64 n, float[32] x) => (y) {{ y = Loop(n, , x) <body = g (i, c, v0) => (c, v{layers}) {{ {body} }}> }}"
        )
        model, stretches = parse(text, w=noise(32, 32)), [0]
        monkeypatch.setattr(cancellation, "poll", lambda: stretches.append(0))
        sys.setprofile(lambda *_: stretches.append(stretches.pop() + 1))
        try:
            translated(model, {"n": 1, "x": noise(32)}, way)
        finally:
            sys.setprofile(None)
        return max(stretches[1:]) / sum(stretches)

    assert longest_stretch(100) < 0.1


def test_a_library_call_that_cannot_be_interrupted_is_left_behind():
    class Stopped:
        def poll(self, is_compiling):
            raise cudaep.Error("stopped")

    release, token = threading.Event(), cancellation.current_run.set(Stopped())
    try:
        assert_fails(lambda: cancellation.in_thread(lambda _: release.wait()), "stopped")
    finally:
        cancellation.current_run.reset(token)
        release.set()
    with pytest.raises(ZeroDivisionError):
        cancellation.in_thread(lambda _: 1 / 0)


def test_source_that_has_changed_since_the_import_gives_a_key_that_no_other_process_has(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_PACKAGE", tmp_path)
    (tmp_path / "module.py").write_text("pass")
    for imported, keys in ((time.time() + 60, 1), (time.time() - 60, 2)):
        monkeypatch.setattr(cache, "_IMPORTED", imported)
        assert len({cache.build_id.__wrapped__() for _ in range(2)}) == keys


def test_weights_that_take_longer_to_hash_than_to_translate_are_not_hashed(monkeypatch):
    monkeypatch.setattr(program_files, "_ALWAYS_HASHED_BYTES", 0)
    made, weights = count_translations(monkeypatch), noise(600)
    for per_node, translations in ((100, 2), (10_000, 3)):
        monkeypatch.setattr(program_files, "_HASHED_BYTES_PER_NODE", per_node)
        for _ in range(2):
            _session(_scaling(weights, weights), "c").explain({"n": 1, "x": weights})
        assert len(made) == translations
