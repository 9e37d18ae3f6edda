"""Runs on_fake_driver.py in a process of its own, since a driver cannot be unloaded."""

import subprocess
from pathlib import Path

import pytest

from cudaep._devices import toolchain
from tests.session.support import python

HERE = Path(__file__).parent


def test_the_calls_that_reach_the_driver(tmp_path):
    pytest.importorskip("cuda.bindings")
    pytest.importorskip("cupy")
    headers = pytest.importorskip("cuda.pathfinder").find_nvidia_header_directory("cudart")
    if headers is None:
        pytest.skip("needs cuda.h")
    library = tmp_path / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers}", "-o", library]
    subprocess.run([*toolchain.find_compiler(toolchain.C), HERE / "fake_driver.c", *flags], check=True)
    arguments = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'inner'}", HERE / "on_fake_driver.py"]
    # With -E, nothing on PYTHONPATH adapts CuPy to another driver than this one.
    result = python("-E", "-m", "pytest", *arguments, LD_PRELOAD=str(library))
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout
