"""bench/gpu_check.py: its whole flow on the simulator, and what it makes of crashes, hangs and deadlines."""

import json
import re
import sys
import time
from types import SimpleNamespace

import pytest

from bench import gpu_check
from bench.gpu import clocks, contenders, plan, probes, processes, rounds, suite, worker
from bench.gpu.report import Report
from bench.workloads import TIMED_ON_A_GPU
from cudaep._compiler.lower import costs
from cudaep._devices import Kernel
from cudaep._devices.cuda import nvrtc
from cudaep._devices.cuda.helper import CudaHelper
from tests.devices.ptxas import ON_STAND_IN
from tests.session.support import ROOT, python

SCRIPT = str(ROOT / "bench" / "gpu_check.py")
PATIENCE = 300


def read(folder):
    return json.loads((folder / "gpu_check.json").read_text()), (folder / "gpu_check.md").read_text()


def test_the_whole_flow_on_the_simulator_in_two_parts(tmp_path):
    test = tmp_path / "test_one.py"
    test.write_text(
        "from os import environ\n"
        "def test(): assert (environ['CUDAEP_TEST_DEVICES'], environ['XLA_PYTHON_CLIENT_PREALLOCATE']) == "
        "('sim', 'false')"
    )
    options = ["--device", "sim", "--tests", test.name, "--workloads", "heat_stencil", "--contenders", "auto", "staged"]
    first = python(SCRIPT, *options, "--out", "first", "--parts", "loops", cwd=tmp_path)
    assert first.returncode == 0, first.stdout + first.stderr
    options += ["--out", "out", "--resume", "first/gpu_check.json", "--parts", "loops", "tests"]
    result = python(SCRIPT, *options, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert ["heat_stencil, auto" in x.stdout for x in (first, result)] == [True, False]
    data, text = read(tmp_path / "out")
    assert data["simulation"] and data["finished"]
    assert [x["passed"] for x in data["tests"].values()] == [1]
    loop = data["measurements"]["heat_stencil"]
    assert {who: x["strategy"] for who, x in loop.items()} == {"auto": "block", "staged": "staged"}
    assert "This is a simulation" in text
    assert not data["targets"] and not data["constants"]
    assert not re.search(r"seconds|NaN|\d [mµn]s|\d%", json.dumps(data) + text + first.stdout + result.stdout)


@pytest.mark.parametrize(
    "text", ["[]", "{", '{"device": "cuda", "tiny": false, "machine": {}, "tests": {}, "measurements": {}}']
)
def test_only_a_report_of_the_same_kind_is_resumed(tmp_path, text, monkeypatch, capsys):
    (tmp_path / "earlier.json").write_text(text)
    monkeypatch.setattr(sys, "argv", ["", "--device", "sim", "--resume", str(tmp_path / "earlier.json")])
    with pytest.raises(SystemExit):
        gpu_check.parse()
    assert "cannot use --resume" in capsys.readouterr().err


def test_resuming_redoes_a_subject_that_was_cut_off_and_mixes_no_machines(tmp_path):
    machine, subjects = {"status": "ok", "identity": "one", "build": "b"}, plan.subjects(["sweep"], [])
    done, cut, *rest = subjects
    report = Report(tmp_path, "cuda", False, [], subjects)
    assert report.set_machine(machine) is None
    for key in [*((done, who) for who in subjects[done]), (cut, "auto")]:
        report.set_measurement(key, timed(1))
    report = Report(tmp_path, "cuda", False, [], subjects, read(tmp_path)[0])
    assert list(report.plan) == [cut, *rest]
    assert "another GPU" in report.set_machine(machine | {"identity": "other"})
    assert "another build" in report.set_machine(machine | {"build": "other"})
    data, _ = read(tmp_path)
    assert data["machine"] == machine
    assert [data["measurements"][subject]["auto"]["status"] for subject in (done, cut)] == ["ok", "not run"]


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
scratch, who = pathlib.Path(sys.argv[3]), sys.argv[4]
for line in sys.stdin:
    verb, subject = json.loads(line)
    with open(scratch / "orders", "a") as log:
        print(verb, who, file=log)
    if (who, verb) == ("crash", "check"):
        os._exit(7)
    if (who, verb) == ("hang", "time"):
        (scratch / "hanging").touch()
        time.sleep(600)
    if (who, verb) == ("late", "finish"):
        send(status="failed", detail="wrong")
    elif verb == "time":
        send(status="ok", times=[1, 2, 6], spent=99 * (who == "slow"), clocks={"core_mhz": 1980})
    else:
        send(status="ok")
"""


def measure_fickle(tmp_path, monkeypatch, subjects, deadline=PATIENCE):
    flag, results, now = tmp_path / "hanging", {}, [0]

    def sleep(_):
        # Time passes only in a hang.
        time.sleep(processes.POLL_SECONDS)
        if flag.exists():
            now[0] += rounds.MOST_SECONDS + 1
            flag.unlink()

    monkeypatch.setattr(rounds, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: now[0]))
    monkeypatch.setattr(rounds, "_WORKER", ["-c", FICKLE_WORKER])
    with rounds.Workers("cuda", False, tmp_path, deadline) as workers:
        rounds.run(subjects, workers, results.__setitem__)
    return results, (tmp_path / "orders").read_text().splitlines()


def test_a_crash_a_hang_or_a_wrong_replay_loses_only_itself(tmp_path, monkeypatch):
    field = ("first", "crash", "hang", "late", "last")
    results, orders = measure_fickle(tmp_path, monkeypatch, {"x": field, "y": field})
    for subject in "xy":
        assert [who for who in field if "seconds" in results[subject, who]] == ["first", "last"]
        for who, words in {"crash": "status 7", "hang": "hung", "late": "wrong"}.items():
            assert results[subject, who]["status"] == "failed"
            assert words in results[subject, who]["detail"]
    assert "time crash" not in orders


def test_rivals_take_turns_after_all_are_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "ROUNDS", 3)
    results, orders = measure_fickle(tmp_path, monkeypatch, {"x": ("a", "slow", "b")})
    turns = [f"time {who}" for who in ("a", "slow", "b", "b", "a", "a", "b")]
    assert orders[3:-3] == ["check a", "check slow", "check b", *turns]
    result = results["x", "a"]
    assert (result["seconds"], result["quartiles"], result["runs"]) == (2, [1, 6], 9)
    assert result["rounds"] == [{"seconds": 2, "core_mhz": 1980}] * 3


def test_a_subject_that_the_deadline_cuts_off_gets_no_times(tmp_path, monkeypatch):
    results, _ = measure_fickle(tmp_path, monkeypatch, {"x": ("a",), "y": ("a", "hang"), "z": ("a",)}, deadline=1)
    assert list(results) == [("x", "a")]


def obey(subject, who, scratch, *verbs):
    one = worker.Worker("sim", True, scratch, who)
    assert (prepared := one.obey("prepare", subject))["status"] == "ok", prepared
    return [one.obey(verb) for verb in verbs]


@pytest.mark.parametrize(
    ("subject", "who"),
    [(subject, who) for subject, field in plan.subjects(["constants", "helper"], []).items() for who in field],
)
def test_a_probe_or_a_move_passes_its_check(tmp_path, subject, who):
    if "blocks a multiprocessor" in subject:  # The simulator's hold one each.
        assert worker.Worker("sim", True, tmp_path, who).obey("prepare", subject)["status"] == "unavailable"
        return
    *_, turn, facts = results = obey(subject, who, tmp_path, "check", "time", "finish")
    assert [x["status"] for x in results] == ["ok"] * 3, results
    assert turn["times"] == []
    if counter := {"a launch": "launches", "a wait": "host_syncs"}.get(subject):
        assert facts[counter] >= facts["trips"] > 1


def test_the_probes_keep_their_loops_and_four_blocks_fit_a_multiprocessor():
    source = probes.source(132)
    used = {name: x for name, x in nvrtc.resources(source, "sm_90").items() if name.startswith("probe_")}
    assert set(used) == {probe.kernel for probe in probes.KERNELS.values()}
    assert all(x.registers <= 64 and x.shared_bytes < 48 * 1024 and not x.spill_bytes for x in used.values())
    ptx = nvrtc.compile_image(source, "compute_90").decode()
    loops = {"cycles": "%clock64", "steps": "ld.volatile.shared", "loads": "ld.volatile", "block_barriers": "bar.sync"}
    for name, instruction in loops.items():
        kernel = ptx.partition(f".entry probe_{name}(")[2].partition(".entry")[0]
        assert re.search(rf"(\$L\w+):.*{instruction}.*bra(.uni)?\s+\1;", kernel, re.DOTALL), kernel


@pytest.mark.parametrize(
    ("subject", "who"), [("scalar_ode", "eager"), ("copy of 16 x 16 MiB", "helper"), ("a block barrier", "probe")]
)
def test_a_wrong_result_fails_the_check(tmp_path, monkeypatch, subject, who):
    monkeypatch.setattr(worker.Worker, "_expected", lambda *_: [worker.np.float32(9)] * 2)
    monkeypatch.setattr(CudaHelper, "copy", lambda *_: None)
    monkeypatch.setattr(Kernel, "__call__", lambda *_, **__: None)
    (result,) = obey(subject, who, tmp_path, "check")
    assert result["status"] == "failed"
    assert result["detail"].startswith("AssertionError")


@pytest.mark.parametrize(("runs", "kept"), [(1, [100]), (2, [3]), (6, [1, 8, 5, 5])])
def test_a_turn_drops_its_warm_up(monkeypatch, runs, kept):
    monkeypatch.setattr(worker, "_TURN_SECONDS", PATIENCE)
    monkeypatch.setattr(worker, "_MOST_RUNS", runs)
    readings = iter([1000.0, 30.0, 10.0, 80.0, 50.0, 50.0])
    device = SimpleNamespace(name="cuda", timed=lambda _: next(readings))
    assert worker.timings(device, None, repeats=10) == kept


def timed(seconds, spread=0, **more):
    quartiles = [seconds * (1 - spread), seconds * (1 + spread)]
    return {"status": "ok", "seconds": seconds, "quartiles": quartiles, "runs": 9, **more}


def report_of(tmp_path, invented):
    report = Report(tmp_path, "cuda", False, [], plan.subjects(plan.PARTS, TIMED_ON_A_GPU))
    for subject, row in invented.items():
        for who, result in row.items():
            report.set_measurement((subject, who), result)
    return report, *read(tmp_path)


def test_verdicts_come_from_what_was_measured(tmp_path):
    def field(name, **given):
        return {who: given.get(who, timed(100)) for who in contenders.of(name)}

    invented = {
        "scalar_ode": field(
            "scalar_ode", auto=timed(1), torch_compile=timed(6), onnxruntime=timed(10), grid=timed(0.5)
        ),
        "gru_cell": {"auto": timed(1), "jax": timed(9)},
        "selective_scan": {"auto": timed(1), "jax": timed(4)},
        "ode_map": field("ode_map", auto=timed(1), jax_unrolled=timed(25), handwritten=timed(0.5), grid=timed(1)),
        "wide_gru": field("wide_gru", auto=timed(2, 0.1), cudnn=timed(2.1, 0.1)),
        "copy of 16 x 16 MiB": {"helper": timed(5), "device_copy": timed(4)},
    }
    report, data, text = report_of(tmp_path, invented)
    found = {(x["subject"], x["against"]): (x["rival"], x["ratio"], x["target"], x["verdict"]) for x in data["targets"]}
    expected = {
        ("scalar_ode", "the fastest peer"): ("torch_compile", 6, 5, "met"),
        ("scalar_ode", "onnxruntime"): ("onnxruntime", 10, 20, "missed"),
        ("scalar_ode", "the best strategy"): ("grid", 0.5, 0.9, "missed"),
        ("gru_cell", "the fastest peer"): ("jax", 9, 5, "unknown"),
        ("selective_scan", "the fastest peer"): ("jax", 4, 5, "missed"),
        ("ode_map", "JAX"): ("jax_unrolled", 25, 20, "met"),
        ("ode_map", "the fastest peer"): ("handwritten", 0.5, None, "no target"),
        ("ode_map", "the best strategy"): ("grid", 1, 0.9, "met"),
        ("wide_gru", "the fastest peer"): ("cudnn", 1.05, 1, "within the spread"),
        ("top_p", "the fastest peer"): (None, None, 1, "unknown"),
        ("copy of 16 x 16 MiB", "a device copy"): ("device_copy", 0.8, 0.9, "missed"),
    }
    assert {key: found[key] for key in expected} == expected
    assert "2000 ms ±10%" in text and "1.05x (0.86 to 1.28)" in text
    assert "did not reach its end" in text
    assert report.exit_status() == 3
    report.set_measurement(("gru_cell", "eager"), {"status": "failed", "detail": "wrong"})
    assert report.exit_status() == 1


def test_every_constant_of_the_cost_model_is_recovered_from_its_times(tmp_path):
    def cycles(count, who="probe", **more):
        return {who: timed(count * 5e-10, **more)}

    grids = [subject for subject in probes.KERNELS if "grid" in subject]
    invented = {
        "a cycle": cycles(1),
        "a cycle of queued kernels": cycles(1.04),
        "a step": cycles(30),
        "a load": cycles(270),
        "an operation": cycles(1 / 128, multiprocessors=132),
        "a block barrier": cycles(25),
        **{x: cycles(1500 + 3 * blocks, blocks=blocks) for x, blocks in zip(grids, (1, 132, 264, 528), strict=True)},
        "a launch": cycles(1000 * 9000, "staged", launches=1000),
        "a wait": cycles(600 * 9000 + 300 * 20_000, "staged", launches=600, host_syncs=300),
        "a product": cycles(8 * 1024 * 4096 * 4096 / (132 * 96), "staged"),
    }
    _, data, text = report_of(tmp_path, invented)
    measured = {name: x["measured"] for name, x in data["constants"].items()}
    expected = {"step": 30, "operations_per_cycle": 128, "block_barrier": 25, "launch": 9000, "wait": 20_000}
    expected |= {"grid_barrier": 1500, "grid_barrier_per_block": 3, "blas_gain": 3, "kernel_gap": 2400, "load": 270}
    assert measured == pytest.approx(expected)
    assert f"| `launch` | {costs.GPU.launch:,} | 9,000.0 |" in text


def test_the_clocks_are_reported_or_said_to_be_unknown(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("no permission")

    nvml = SimpleNamespace(__spec__=True, NVMLError=OSError, NVML_CLOCK_SM=1755, NVML_CLOCK_MEM=2619)
    nvml.nvmlDeviceGetClockInfo, nvml.nvmlDeviceGetCurrentClocksEventReasons = (lambda _, kind: kind), (lambda _: 4)
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    row = {}
    for who, handle in (("auto", object), ("jax", refuse)):
        monkeypatch.setattr(clocks, "_handle", handle)
        row[who] = timed(1, rounds=[clocks.read(SimpleNamespace(name="cuda"))])
    *_, text = report_of(tmp_path, {"top_p": row})
    assert "cores ran at 1755 to 1755 MHz" in text and "Slowed by power or heat: top_p (auto)." in text
    assert "could not be read: NVML: no permission" in text
