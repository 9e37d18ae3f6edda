"""The `cudaep_benchmark` fixture, in a suite that is not ours."""

import json

import onnx
import pytest

import cudaep
from cudaep._cli.benchmark import run_and_wait
from tests.session.support import ROOT, accumulator, python

SUITE = """
import pytest, cudaep

@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_loop(cudaep_benchmark, benchmark, device):
    session = cudaep.InferenceSession("model.onnx", device)
    total, _ = cudaep_benchmark(session, {"n": 5, "x": [0, 0, 0]}, max_trips=5)
    assert cudaep.asnumpy(total).tolist() == [5, 10, 15]
    assert benchmark.extra_info["launches"] == session.last_run.launches
"""

UNRELATED = """
import sys

def test_nothing_is_imported():
    assert "_cudaep_pytest" in sys.modules
    assert not {"cudaep", "numpy", "onnx"} & set(sys.modules)

def test_timed(cudaep_benchmark):
    raise AssertionError
"""


def run_suite(folder, source, *options):
    (folder / "test_theirs.py").write_text(source)
    command = ["-m", "pytest", "-p", "_cudaep_pytest", "-rs", *options]
    return python(*command, cwd=folder, PYTHONPATH=str(ROOT), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


def test_it_times_a_session_and_records_its_counts_but_never_times_the_simulator(tmp_path):
    pytest.importorskip("pytest_benchmark")
    onnx.save(accumulator(), tmp_path / "model.onnx")
    options = ["--benchmark-only", "--benchmark-max-time=0.01", "--benchmark-json=times.json"]
    result = run_suite(tmp_path, SUITE, "-p", "pytest_benchmark.plugin", *options)
    assert "2 passed" in result.stdout, result.stdout + result.stderr
    (timed,) = json.loads((tmp_path / "times.json").read_text())["benchmarks"]
    assert timed["extra_info"].pop("launches") > 0
    expected = {"device": "cpu", "trips": 5, "host_syncs": 0, "bytes_to_device": 0, "bytes_to_host": 0}
    assert timed["extra_info"] == expected


def test_it_imports_nothing_and_skips_without_pytest_benchmark(tmp_path):
    result = run_suite(tmp_path, UNRELATED)
    assert "1 passed, 1 skipped" in result.stdout, result.stdout + result.stderr
    assert "needs pytest-benchmark" in result.stdout


def test_the_timed_call_waits_for_the_device_without_counting_that(monkeypatch):
    session, feeds = cudaep.InferenceSession(accumulator(), "sim"), {"n": 5, "x": [0, 0, 0]}
    session.run(None, feeds)
    runtime, waits = session._device.runtime, []
    synchronize = runtime.synchronize
    monkeypatch.setattr(runtime, "synchronize", lambda: waits.append(synchronize()))
    run_and_wait(session, feeds)
    assert len(waits) == session.last_run.host_syncs + 1
