import re
import sys

import pytest

from cudaep._cli import demo, main
from tests.session.support import python

TIMED = re.compile(r"^  (.+?) +[0-9.]+ ms", re.MULTILINE)


def test_the_demo_runs_both_tiers_and_times_them(capsys):
    pytest.importorskip("onnxruntime")
    assert main(["demo"]) == 0
    output, errors = capsys.readouterr()
    assert "'conjugate_gradients': compiled" in output
    assert "'conjugate_gradients': eager" in output
    assert output.count("Correct") == output.count("last_run: trips=") == 2
    assert TIMED.findall(output) == ["cudaep, compiled", "cudaep, eager", "onnxruntime (CPU)"]
    assert errors == ""


def test_the_demo_times_nothing_on_the_simulator(capsys):
    assert main(["demo", "--device", "sim"]) == 0
    output = capsys.readouterr().out
    assert output.count("Correct") == 2
    assert "simulator" in output
    assert TIMED.findall(output) == []


def test_the_demo_needs_neither_a_compiler_nor_onnxruntime(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "absent-cc"))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert main(["demo", "--device", "cpu"]) == 0
    output = capsys.readouterr().out
    assert "no C compiler" in output
    assert output.count("Correct") == 1
    assert TIMED.findall(output) == ["cudaep, eager"]


@pytest.mark.parametrize("offset", [1e-3, float("nan")])
def test_the_demo_fails_on_a_wrong_result(capsys, monkeypatch, offset):
    solve = demo.solve_directly
    monkeypatch.setattr(demo, "solve_directly", lambda source: solve(source) + offset)
    assert main(["demo"]) == 1
    output, errors = capsys.readouterr()
    assert "Correct" not in output
    assert errors.startswith("cudaep: error: the compiled tier is wrong")


def test_a_failing_compiler_is_one_line(capsys, monkeypatch):
    monkeypatch.setenv("CC", "false")
    assert main(["demo", "--device", "cpu"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("cudaep: error: the C compiler")


def test_an_error_is_one_line_and_a_status():
    result = python("-m", "cudaep", "demo", "--device", "gpu")
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("cudaep: error: unknown device 'gpu'")


@pytest.mark.parametrize(
    ("arguments", "status", "word"), [(["--version"], 0, "cudaep "), (["--help"], 0, "demo"), ([], 2, "required")]
)
def test_usage(capsys, arguments, status, word):
    with pytest.raises(SystemExit) as caught:
        main(arguments)
    assert caught.value.code == status
    assert word in "".join(capsys.readouterr())
