"""`cudaep doctor`, on installations that are broken for the purpose."""

import re
import subprocess
import sys

import numpy as np
import pytest

from cudaep._cli import doctor, main
from cudaep._cli.doctor import Finding, Status, isolated
from cudaep._devices import toolchain
from cudaep._execution.compiled import self_test

LAUNCHES = ["launch=block", "launch=grid", "launch=staged"]


def statuses(output):
    return {x[2]: x[1] for x in re.finditer(r"^(ok|missing|not run|FAILED) +(C compiler|\S+)", output, re.MULTILINE)}


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def install(site, name):
    folder = site / f"{name.replace('-', '_')}-1.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")


def test_every_strategy_is_tried_on_the_simulator(capsys):
    status = main(["doctor", "--device", "sim"])
    output = capsys.readouterr().out
    found = statuses(output)
    assert status == 0, output
    assert list(found)[:8] == ["driver", "GPUs", "CuPy", "NVRTC", "cuBLAS", "C compiler", "onnxruntime", "cache"]
    assert [found[name] for name in ("C compiler", "cache", "device", *LAUNCHES)] == ["ok"] * 6
    assert output.count("agrees with NumPy on the simulator") == 3


@pytest.mark.parametrize(
    ("device", "absent", "failed"),
    [
        ("auto", "driver_version cupy compiler cublas onnxruntime", []),
        ("auto", "gpus cupy", []),
        ("auto", "cupy cublas c_compiler", ["CuPy"]),
        ("auto", "driver_version c_compiler", ["C compiler"]),
        ("cpu", "cupy compiler", []),
        ("cuda:1", "gpus", ["GPUs"]),
    ],
)
def test_what_is_absent_fails_only_if_the_device_needs_it(capsys, monkeypatch, device, absent, failed):
    def pretend(check, *_):
        return Finding(Status.MISSING if check.__name__ in absent.split() else Status.OK, "")

    monkeypatch.setattr(doctor, "isolated", pretend)
    assert main(["doctor", "--device", device]) == bool(failed)
    assert [name for name, status in statuses(capsys.readouterr().out).items() if status == "FAILED"] == failed


@pytest.mark.parametrize("device", ["gpu", "cuda:999"])
def test_an_unusable_device_fails_and_is_not_tried(capsys, monkeypatch, device):
    def only_the_device(check, *arguments):
        return check(*arguments) if check is doctor.open_named else Finding(Status.OK, "")

    monkeypatch.setattr(doctor, "isolated", only_the_device)
    assert main(["doctor", "--device", device]) == 1
    found = statuses(capsys.readouterr().out)
    assert [found[name] for name in ("device", *LAUNCHES)] == ["FAILED", "not run", "not run", "not run"]


def test_a_trial_ignores_an_earlier_verdict(monkeypatch):
    assert doctor.trial("sim", "block").status is Status.OK
    feeds, expected = self_test._problem()
    monkeypatch.setattr(self_test, "_problem", lambda: (feeds, list(map(np.negative, expected))))
    finding = doctor.trial("sim", "block")
    assert finding.status is Status.FAILED
    assert "differ from NumPy's" in finding.detail


@pytest.mark.parametrize(
    ("check", "names"),
    [(doctor.cupy, ["cupy-cuda12x", "cupy-cuda13x"]), (doctor.onnxruntime, ["onnxruntime", "onnxruntime-gpu"])],
)
def test_two_packages_for_one_module(site, check, names):
    for name in names:
        install(site, name)
    finding = check()
    assert finding.status is Status.FAILED
    assert finding.remedy.startswith(f'pip uninstall {" ".join(names)}, then pip install "cudaep[')


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("raise OSError('a library is gone')", "a library is gone"),
        ("", "__version__"),
        ("import os; os.kill(os.getpid(), 9)", "crashed with signal 9"),
        ("raise SystemExit", "crashed with status 0"),
    ],
)
def test_a_broken_package_is_a_finding(site, source, words):
    (site / "cupy.py").write_text(source)
    finding = isolated(doctor.cupy)
    assert finding.status is Status.FAILED
    assert words in finding.detail


def test_a_hang_is_a_finding(site, monkeypatch):
    (site / "cupy.py").write_text("import time; time.sleep(600)")
    monkeypatch.setattr(doctor, "_SECONDS", 0.5)
    assert isolated(doctor.cupy) == Finding(Status.FAILED, "the check did not finish in 0.5 s")


def test_the_compiler_is_run_every_time(tmp_path, monkeypatch):
    compiler = tmp_path / "compiler"
    compiler.write_text(f'#!/bin/sh\n[ -z "$BROKEN" ] && exec {toolchain.find_compiler(toolchain.C)[0]} "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    assert isolated(doctor.c_compiler).status is Status.OK
    monkeypatch.setenv("BROKEN", "1")
    assert isolated(doctor.c_compiler).status is Status.FAILED
    compiler.unlink()
    assert doctor.c_compiler().status is Status.MISSING


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUDAEP_CACHE_DIR", str(tmp_path / "file" / "cache"))
    finding = doctor.code_cache()
    assert finding.status is Status.FAILED
    assert "CUDAEP_CACHE_DIR" in finding.remedy


MOCK_DRIVER = """
#include <stdio.h>
#include <stdlib.h>
int cuInit(unsigned flags) { return atoi(getenv("MOCK_STATUS")); }
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *gpu, int index) { *gpu = index; return 0; }
int cuDeviceGetName(char *name, int room, int gpu) { snprintf(name, room, "Mock %d", gpu); return 0; }
int cuDeviceGetAttribute(int *value, int which, int gpu) { *value = which == 75 ? 8 : 6; return 0; }
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the mock is an ELF library")
def test_the_driver_is_asked_directly(tmp_path, monkeypatch):
    library = tmp_path / "libmock.so"
    command = [*toolchain.find_compiler(toolchain.C), "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=MOCK_DRIVER, text=True, check=True)
    monkeypatch.setattr(doctor.driver, "LIBRARY", str(library))
    monkeypatch.setenv("MOCK_STATUS", "0")
    assert doctor.driver_version().detail.startswith("for CUDA 12.4")
    assert doctor.gpus().detail.splitlines() == [f"cuda:{k} is Mock {k}, compute capability 8.6" for k in range(2)]
    monkeypatch.setenv("MOCK_STATUS", "100")
    assert (doctor.driver_version().status, doctor.gpus().status) == (Status.OK, Status.MISSING)
    monkeypatch.setenv("MOCK_STATUS", "803")
    assert doctor.driver_version().status is Status.FAILED
