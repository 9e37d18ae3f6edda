"""Machines that lack a C compiler or a GPU."""

import pytest

import cudaep
from cudaep._devices.cuda import driver
from tests.session.support import accumulator, assert_fails, f32, python, run

TWO_SESSIONS = """
import cudaep
from tests.session.support import accumulator
for _ in range(2):
    session = cudaep.InferenceSession(accumulator(), "cpu")
    for n in (1, 2):
        print(session.run(["total"], {"n": n, "x": [0, 0, 0]})[0])
print(session.explain())
"""


def test_without_a_compiler_auto_warns_once_and_runs_eagerly(tmp_path):
    # In a process of its own, because that is what "once" is counted over.
    result = python("-W", "always", "-c", TWO_SESSIONS, PATH=str(tmp_path), CC="")
    assert result.stdout.startswith("[1. 2. 3.]\n[2. 4. 6.]\n" * 2), result.stderr
    assert "'add_up': eager, because no C compiler" in result.stdout
    assert result.stderr.count("RuntimeWarning: cudaep runs eagerly") == 1


def test_without_a_compiler_compiled_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "absent-cc"))
    session = cudaep.InferenceSession(accumulator(), "cpu", "compiled")
    assert_fails(lambda: run(session, n=1, x=f32(0, 0, 0)), "no C compiler", "absent-cc")


@pytest.fixture
def no_gpu():
    try:
        driver.count_gpus()
    except cudaep.Error:
        return
    pytest.skip("this machine has a GPU")


@pytest.mark.parametrize("name", ["cuda", "cuda:0"])
def test_cuda_without_a_gpu_names_what_is_missing(no_gpu, name):
    assert_fails(lambda: cudaep.InferenceSession(accumulator(), name), f"'{name}'", "driver")


@pytest.mark.filterwarnings("error")
def test_auto_without_a_gpu_is_the_cpu(no_gpu):
    assert cudaep.InferenceSession(accumulator()).device == "cpu"
