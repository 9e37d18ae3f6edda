"""What `mypy --strict` makes of a user's program. Each line that it must reject says so, with the reason."""

import pytest

from tests.session.support import ROOT, python

PROGRAM = """
from typing import Any, assert_type

import numpy as np

import cudaep


def follow(session: cudaep.InferenceSession, tier: cudaep.Tier, report: list[cudaep.Progress]) -> cudaep.Step:
    assert_type(cudaep.__version__, str)
    assert_type(session.get_inputs(), list[cudaep.NodeArg])
    assert_type(session.get_modelmeta(), cudaep.ModelMetadata)
    assert_type(session.last_run, cudaep.Counters)
    assert_type(session.profile({}).rows, list[cudaep.ProfileRow])
    assert_type(session.explain(), cudaep.Explanation)
    assert_type(cudaep.asnumpy(session.run(None, {}, None, progress=report.append)), list[Any])
    assert_type(cudaep.jit(abs, tier=tier).steps(1), cudaep.FunctionSteps)
    cudaep.asnumpy(np.ones(1)).shaep  # type: ignore[attr-defined]
    cudaep.ort.register()
    try:
        steps: cudaep.Steps = session.steps({}, timeout=1, check_finite=True)
    except cudaep.RunError as error:
        assert_type(error.trip, int | None)
    return next(steps)


session = cudaep.InferenceSession("model.onnx", seed=1, providers=["CPUExecutionProvider"])
cudaep.InferenceSesion("model.onnx")  # type: ignore[attr-defined]
cudaep.InferenceSession("model.onnx", tier="fast")  # type: ignore[arg-type]
cudaep.InferenceSession("model.onnx", launch="warp")  # type: ignore[arg-type]
cudaep.InferenceSession("model.onnx", sed=1)  # type: ignore[call-arg]
cudaep.jit(abs, tier="fast")  # type: ignore[call-overload]
cudaep.ort.regster()  # type: ignore[attr-defined]
session.rum(None, {})  # type: ignore[attr-defined]
"""


def test_mypy_accepts_what_is_right_and_rejects_what_is_wrong(tmp_path, code_cache):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(PROGRAM)
    options = "--strict", "--follow-imports=silent", f"--cache-dir={code_cache.parent / 'mypy'}"
    result = python("-m", "mypy", *options, "user.py", cwd=tmp_path, MYPYPATH=str(ROOT))
    assert result.returncode == 0, result.stdout
