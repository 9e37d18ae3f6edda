"""The `cudaep_benchmark` fixture, in a suite that is not ours."""

import json

import pytest

import cudaep
from cudaep._generation import generator
from tests.generation import decoders
from tests.session.support import ROOT, accumulator, assert_fails, assert_same, f32, python

SUITE = ROOT / "tests" / "cli" / "benchmark_suite.py"
FEEDS = {"n": 1, "x": [0, 0, 0]}

UNRELATED = """
import sys

def test_nothing_is_imported():
    assert "_cudaep_pytest" in sys.modules
    assert not {"cudaep", "numpy", "onnx"} & set(sys.modules)

def test_timed(cudaep_benchmark):
    raise AssertionError
"""


@pytest.fixture
def untimed(request):
    """The fixture as --benchmark-disable leaves it."""
    pytest.importorskip("pytest_benchmark")
    from cudaep._cli.fixture import CudaepBenchmark

    benchmark = request.getfixturevalue("benchmark")
    benchmark.disabled = True
    return CudaepBenchmark(benchmark)


def run_suite(folder, source, *options):
    (folder / "test_theirs.py").write_text(source)
    command = ["-m", "pytest", "-p", "_cudaep_pytest", "-rs", *options]
    return python(*command, cwd=folder, PYTHONPATH=str(ROOT), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


def test_one_table_has_every_kind_of_target_and_none_on_the_simulator(tmp_path):
    pytest.importorskip("pytest_benchmark")
    pytest.importorskip("onnxruntime")
    options = ["--benchmark-only", "--benchmark-max-time=0.001", "--benchmark-json=times.json", "-W", "error"]
    result = run_suite(tmp_path, SUITE.read_text(), "-p", "pytest_benchmark.plugin", *options)
    assert result.returncode == 0, result.stdout + result.stderr
    saved = {x["name"]: x for x in json.loads((tmp_path / "times.json").read_text())["benchmarks"]}
    assert "benchmark 'loop': 12 tests" in result.stdout
    assert not [name for name in saved if "sim" in name]
    assert "sim" not in result.stdout.partition("benchmark '")[2]
    counts = saved["test_call[session-cpu]"]["extra_info"]
    assert counts.pop("launches") > 0
    assert counts == {"mine": 1, "device": "cpu", "trips": 5, "host_syncs": 0, "bytes_to_device": 0, "bytes_to_host": 0}
    assert saved["test_call[onnxruntime-cpu]"]["extra_info"] == {"mine": 1, "providers": ["CPUExecutionProvider"]}


def test_it_imports_nothing_and_skips_without_pytest_benchmark(tmp_path):
    result = run_suite(tmp_path, UNRELATED)
    assert "1 passed, 1 skipped" in result.stdout, result.stdout + result.stderr
    assert "needs pytest-benchmark" in result.stdout


def test_the_timed_call_waits_for_the_device_without_counting_that(monkeypatch, untimed):
    session, feeds = cudaep.InferenceSession(accumulator(), "sim"), {"n": 5, "x": [0, 0, 0]}
    session.run(None, feeds)
    runtime, waits = session._device.runtime, []
    synchronize = runtime.synchronize
    monkeypatch.setattr(runtime, "synchronize", lambda: waits.append(synchronize()))
    untimed(lambda: session.run(None, feeds))
    assert len(waits) == session.last_run.host_syncs + 1


def test_a_plain_function_is_followed_by_a_wait_for_the_whole_gpu(monkeypatch, untimed):
    calls = []
    monkeypatch.setattr("cudaep._cli.fixture._context_synchronizer", lambda: lambda: calls.append("wait") or 700)
    assert_fails(lambda: untimed(calls.append, "call"), "CUDA error 700")
    assert calls == ["call", "wait"]


def test_a_disabled_benchmark_is_one_call(untimed):
    calls = []
    untimed(calls.append, 1)
    assert (calls, untimed.stats, untimed.extra_info) == ([1], None, {})


def test_a_generator_is_timed_through_generate(monkeypatch, untimed):
    new = generator.Specialization
    monkeypatch.setattr(generator, "Specialization", lambda *x: new(*x[:-1], x[-1] | {"tier": "eager"}))
    decoder = cudaep.Generator(decoders.optimum(), device="cpu")
    assert_fails(lambda: untimed(decoder, [[3, 1]]), "pass its method generate")
    tokens = untimed(decoder.generate, [[3, 1]], max_new_tokens=3)
    assert tokens.tolist() == [list(decoders.python_loop(decoders.optimum(), [3, 1], 3)[0])]
    assert untimed.extra_info["trips"] == decoder.last_run.trips > 0


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((FEEDS,), {"output_names": ["history"]}),
        ((["history"], FEEDS), {}),
        ((["history"],), {"input_feed": FEEDS}),
        ((), {"output_names": ["history"], "input_feed": FEEDS, "max_trips": 1}),
    ],
)
def test_output_names_go_to_run(untimed, args, kwargs):
    session = cudaep.InferenceSession(accumulator(), "cpu", "eager")
    assert_same(untimed(session, *args, **kwargs), [f32([1, 2, 3])])


def test_on_the_host_the_timed_call_is_the_session_s_own_run():
    pytest.importorskip("pytest_benchmark")
    from cudaep._cli.fixture import _Target

    session = cudaep.InferenceSession(accumulator(), "cpu", "eager")
    call = _Target(session, is_timed=True).unobserved([FEEDS], {})
    assert (call.func, call.args) == (session.run, (None, FEEDS))
