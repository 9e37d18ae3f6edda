"""The code cache and the C toolchain."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest

from cudaep._devices import NoCompilerError, cache, open_device, toolchain
from cudaep._devices.cpu.device import C_FLAGS
from cudaep._devices.cuda import nvrtc
from cudaep._errors import DeviceError
from tests.devices.support import output_of, program, python, run

SOURCE = """
#ifndef ANSWER
#define ANSWER 42
#endif
void cudaep_program(long long *frame) { frame[0] = ANSWER; }"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDAEP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiler():
    return shlex.join(toolchain.find_compiler(toolchain.C))


def answer():
    return run(open_device("cpu"), SOURCE, 0)[0]


def use_script(monkeypatch, path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    monkeypatch.setenv("CC", str(path))


def test_directory(monkeypatch, folder, tmp_path):
    assert cache.directory() == folder
    monkeypatch.delenv("CUDAEP_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.directory() == tmp_path / "xdg" / "cudaep"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.directory() == tmp_path / ".cache" / "cudaep"


def test_a_warm_hit_starts_no_process(monkeypatch):
    answer()
    monkeypatch.setattr(subprocess, "Popen", None)
    assert answer() == 42


def test_a_warm_hit_does_not_run_nvrtc(monkeypatch):
    source = program("out[t] = 1;")
    cubins = [nvrtc.compile_image(source, architecture) for architecture in ("sm_80", "sm_90")]
    monkeypatch.setattr(nvrtc, "_compile", None)
    assert nvrtc.compile_image(source, "sm_80") == cubins[0] != cubins[1]


def test_the_key_holds_the_compiler_and_its_arguments(monkeypatch, compiler, tmp_path):
    assert answer() == 42
    monkeypatch.setenv("CC", f"{compiler} -DANSWER=1")
    assert answer() == 1
    for value in (2, 33):  # An upgrade in place.
        use_script(monkeypatch, tmp_path / "cc", f'exec {compiler} -DANSWER={value} "$@"')
        assert answer() == value


def test_the_key_holds_the_flags_and_the_processor(monkeypatch, folder):
    answer()
    monkeypatch.setattr("cudaep._devices.cpu.device.C_FLAGS", (*C_FLAGS, "-DANSWER=5"))
    assert answer() == 5
    monkeypatch.setattr(toolchain, "_processor", lambda: "another")
    answer()
    assert len(list(folder.iterdir())) == 3


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:99] + b"\xaa" * 9 + data[108:]],
    ids=["empty", "truncated", "overwritten"],
)
def test_a_damaged_entry_is_rebuilt(monkeypatch, folder, tmp_path, damage):
    answer()
    (entry,) = folder.iterdir()
    # In a second directory, because this process has the first file mapped.
    damaged = shutil.copytree(folder, tmp_path / "damaged") / entry.name
    damaged.write_bytes(damage(entry.read_bytes()))
    monkeypatch.setenv("CUDAEP_CACHE_DIR", str(damaged.parent))
    assert answer() == 42
    assert damaged.read_bytes() != damage(entry.read_bytes())


def test_racing_processes_leave_one_whole_entry(folder):
    code = f"""if True:
        import numpy as np, cudaep._devices as devices
        frame = np.zeros(1, np.int64)
        devices.open_device("cpu").load_program({SOURCE!r})(frame)
        print(frame[0])"""
    assert [output_of(process) for process in [python(code) for _ in range(3)]] == ["42"] * 3
    assert [path.suffix for path in folder.iterdir()] == [".so"]


def test_a_writer_that_is_overtaken_still_succeeds(folder):
    def slow_build():
        assert cache.fetch(["key"], ".bin", lambda: b"quick").content == b"quick"
        return b"slow"

    assert cache.fetch(["key"], ".bin", slow_build).content == b"slow"
    assert cache.fetch(["key"], ".bin", None).content == b"slow"


def test_an_unwritable_directory_falls_back_to_a_temporary_one(monkeypatch, folder):
    folder.write_text("a file, which stops even root")
    assert answer() == 42
    monkeypatch.setattr(subprocess, "Popen", None)
    assert answer() == 42


def test_no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "cudaep-absent-cc -O2")
    with pytest.raises(NoCompilerError, match="CC names 'cudaep-absent-cc'"):
        answer()
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(NoCompilerError, match="none of cc, gcc, clang"):
        answer()


def test_a_failing_compiler_is_not_a_missing_one_and_caches_nothing(monkeypatch, folder, tmp_path):
    use_script(monkeypatch, tmp_path / "cc", "echo out of order >&2; exit 3")
    with pytest.raises(DeviceError, match="out of order") as caught:
        answer()
    assert not isinstance(caught.value, NoCompilerError)
    assert not folder.exists()


def test_the_compiler_does_not_hear_the_terminals_ctrl_c(monkeypatch, compiler, tmp_path):
    """That goes to the foreground process group, and may be meant for another thread's run."""
    note = shlex.join(
        [sys.executable, "-c", f"import os; print(os.getpgrp(), file=open({str(tmp_path / 'group')!r}, 'w'))"]
    )
    use_script(monkeypatch, tmp_path / "cc", f'{note}\nexec {compiler} "$@"')
    assert answer() == 42
    assert int((tmp_path / "group").read_text()) != os.getpgrp()
