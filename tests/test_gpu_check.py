"""bench/gpu_check.py: its whole flow on the simulator, and what it makes of crashes, hangs and deadlines."""

import json
import re
import sys
import time
from types import SimpleNamespace

import pytest

from bench.gpu import contenders, measurements, movers, processes, suite, worker
from bench.gpu.report import Report
from cudaep._devices.cuda.helper import CudaHelper
from tests.devices.ptxas import ON_STAND_IN
from tests.session.support import ROOT, python

SCRIPT = str(ROOT / "bench" / "gpu_check.py")
PATIENCE = 300


def read(folder):
    return json.loads((folder / "gpu_check.json").read_text()), (folder / "gpu_check.md").read_text()


def test_the_whole_flow_on_the_simulator(tmp_path):
    test = tmp_path / "test_one.py"
    test.write_text(
        "from os import environ\n"
        "def test(): assert (environ['CUDAEP_TEST_DEVICES'], environ['XLA_PYTHON_CLIENT_PREALLOCATE']) == "
        "('sim', 'false')"
    )
    options = ["--device", "sim", "--out", "out", "--tests", test.name, "--workloads", "large_stencil"]
    result = python(SCRIPT, *options, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    data, text = read(tmp_path / "out")
    assert data["simulation"] and data["finished"]
    assert [x["passed"] for x in data["tests"].values()] == [1]
    loop = data["measurements"]["large_stencil"]
    assert [loop[who]["strategy"] for who in ("eager", "block", "grid", "staged", "auto")] == (
        ["eager", "block", "grid", "staged", "block"]
    )
    assert {data["measurements"][case][who]["status"] for case in movers.CASES for who in movers.NAMES} == {"ok"}
    assert "This is a simulation" in text
    assert data["targets"] == []
    assert not re.search(r"seconds|NaN|\d ms|\d%", json.dumps(data) + text + result.stdout)


@pytest.mark.skipif(ON_STAND_IN, reason="this driver does not heed CUDA_VISIBLE_DEVICES")
def test_a_device_that_does_not_open(tmp_path):
    result = python(SCRIPT, "--device", "cuda:999", "--out", str(tmp_path))
    assert result.returncode == 1
    assert "nothing was run" in result.stderr
    data, _ = read(tmp_path)
    assert {x["status"] for x in data["tests"].values()} == {"not run"}


def run_tests(tmp_path, **sources):
    results = {}
    for name, source in sources.items():
        (tmp_path / f"test_{name}.py").write_text(f"import os, pathlib, pytest, time\n{source}")
    files = {str(tmp_path / f"test_{name}.py"): name for name in sources}
    suite.run(files, "sim", 2, tmp_path, time.monotonic() + PATIENCE, lambda file, x: results.update({files[file]: x}))
    return results


def test_only_a_file_that_ran_to_its_end_passes(tmp_path):
    results = run_tests(
        tmp_path,
        crash="def test_a(): pass\ndef test_b(): os._exit(0)",
        teardown="@pytest.fixture\ndef f():\n yield\n 1 / 0\ndef test(f): pass",
        needy="import some_absent_package",
        skipped="def test(): pytest.skip()",
    )
    assert {name: (x["status"], x["passed"], x["not_run"]) for name, x in results.items()} == {
        "crash": ("failed", 1, 1),
        "teardown": ("failed", 0, 0),
        "needy": ("unavailable", 0, 0),
        "skipped": ("unavailable", 0, 0),
    }


def test_what_the_deadline_cuts_off_is_not_run(tmp_path, monkeypatch):
    flag = tmp_path / "hanging"
    clock = SimpleNamespace(sleep=time.sleep, monotonic=lambda: time.monotonic() + PATIENCE * flag.exists())
    monkeypatch.setattr(suite, "time", clock)
    source = f"def test_a(): pass\ndef test_b(): pathlib.Path({str(flag)!r}).touch(); time.sleep(600)"
    (result,) = run_tests(tmp_path, hang=source).values()
    assert (result["status"], result["passed"], result["not_run"]) == ("not run", 1, 1)


def test_the_absence_of_pytest_is_said(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pytest", None)
    (result,) = run_tests(tmp_path, one="def test(): pass").values()
    assert result["status"] == "unavailable"
    assert "pytest is not installed" in result["detail"]


FICKLE_WORKER = """
import json, os, pathlib, sys, time
from bench.gpu.processes import send
for subject, who in json.loads(sys.argv[3]):
    if who == "crash":
        os._exit(7)
    if who == "hang":
        pathlib.Path(sys.argv[2], "hanging").touch()
        time.sleep(600)
    send(status="ok")
"""


def test_a_crash_or_a_hang_loses_only_itself(tmp_path, monkeypatch):
    flag, results = tmp_path / "hanging", {}

    def sleep(_):
        # Time passes only in the hang.
        time.sleep(processes.POLL_SECONDS)
        now[0] += 10 * (flag.exists() and ("x", "hang") not in results)

    now = [0]
    monkeypatch.setattr(measurements, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: now[0]))
    monkeypatch.setattr(measurements, "_WORKER", ["-c", FICKLE_WORKER])
    batch = [("x", who) for who in ("first", "crash", "second", "hang", "third")]
    measurements.run([batch], "sim", tmp_path, PATIENCE, results.__setitem__)
    assert [results[key]["status"] for key in batch] == ["ok", "failed", "ok", "failed", "ok"]
    assert "status 7" in results["x", "crash"]["detail"]
    assert "hung" in results["x", "hang"]["detail"]


@pytest.mark.parametrize(("subject", "who"), [("scalar_ode", "eager"), ("copy of 16 x 16 MiB", "helper")])
def test_a_wrong_result_is_never_timed(tmp_path, monkeypatch, subject, who):
    timed = []
    monkeypatch.setattr(worker, "timings", lambda *_, **__: timed.append(True) or {})
    monkeypatch.setattr(worker, "expected_outputs", lambda *_: [worker.np.float32(9)] * 2)
    monkeypatch.setattr(CudaHelper, "copy", lambda *_: None)
    result = worker.measure("sim", subject, who, tmp_path)
    assert (result["status"], timed) == ("failed", [])
    assert result["detail"].startswith("AssertionError")


def test_a_time_is_the_median_for_one_call_after_a_warm_up(monkeypatch):
    monkeypatch.setattr(worker, "_SECONDS", 0)
    readings = iter([1000.0, 30.0, 10.0, 80.0])
    device = SimpleNamespace(name="cuda", timed=lambda _: next(readings))
    assert worker.timings(device, None, repeats=10) == {"seconds": 3, "least_seconds": 1, "runs": 3}


def test_ratios_come_from_what_was_measured(tmp_path):
    invented = {
        "scalar_ode": {"auto": 1, "jax": 8, "torch_graphs": 6, "onnxruntime": 10},
        "gru_cell": {"auto": 1, "jax": 9},
        "wide_gru": {"auto": 2, "jax": 1},
        "copy of 16 x 16 MiB": {"helper": 5, "device_copy": 4},
    }
    report = Report(tmp_path, "cuda", [], measurements.plan(["scalar_ode", "gru_cell", "wide_gru"]))
    for subject, row in invented.items():
        for who, seconds in row.items():
            report.set_measurement((subject, who), {"status": "ok", "seconds": seconds})
    data, text = read(tmp_path)
    assert [(x["subject"], x["ratio"], x["target"], x["met"]) for x in data["targets"] if x["ratio"]] == [
        ("scalar_ode", 6, 5, True),
        ("scalar_ode", 10, 20, False),
        ("gru_cell", 9, 5, None),
        ("wide_gru", 0.5, 1, False),
        ("copy of 16 x 16 MiB", 0.8, 0.9, False),
    ]
    assert "(80%)" in text
    assert "did not reach its end" in text
    assert report.exit_status() == 3
    report.set_measurement(("gru_cell", contenders.NAMES[-1]), {"status": "failed", "detail": "wrong"})
    assert report.exit_status() == 1
