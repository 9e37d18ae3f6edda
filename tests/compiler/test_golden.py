"""A few whole programs, kept as text so that a change shows what it does to them, or that it does nothing.

After a change that is meant to alter them, run this with CUDAEP_UPDATE_GOLDEN=1 and read the diff.
"""

import os
import re

import numpy as np
import pytest

from bench import workloads
from cudaep._compiler import pipeline
from cudaep._compiler.emit.c.target import Target
from tests.compiler.support import translated
from tests.session.support import ROOT, parse

_DECAY = """(int64 n, float[64] x, float rate) => (float[64] y) {
  [decay] y = Loop(n, , x) <body = step (int64 trip, bool going, float[64] old) => (going, new) {
    squared = Mul(rate, rate)
    scaled = Mul(old, squared)
    new = Tanh(scaled)
  }>
}"""


def _decay():
    return parse(_DECAY), {"n": 3, "x": np.zeros(64, np.float32), "rate": np.float32(1)}


def _of(workload):
    return lambda: (workload().model, workload().feeds)


_MODELS = {
    "decay": _decay,
    "while_solver": _of(lambda: workloads.while_solver(20, 40)),
    "list_append": _of(lambda: workloads.list_append(70, 20)),
    "gru_cell": _of(lambda: workloads.gru_cell(5, 48)),
}
_PROGRAMS = ["decay.c", "decay.block", "while_solver.staged", "while_solver.grid", "list_append.c", "gru_cell.c"]
_FOLDER = ROOT / "tests" / "compiler" / "golden"


@pytest.mark.parametrize("name", _PROGRAMS)
def test_a_program_is_as_it_was(name, monkeypatch):
    monkeypatch.setattr(pipeline, "host_target", lambda: Target(vector_bytes=32, registers=16))
    model, strategy = name.split(".")
    program, path = translated(*_MODELS[model](), strategy), _FOLDER / f"{name}.txt"
    text = "\n".join([str(program), *program.kernels.values()])  # The prelude is the headers, which are files.
    if os.environ.get("CUDAEP_UPDATE_GOLDEN"):
        path.write_text(text)
    assert text == path.read_text()


def test_the_manual_quotes_the_real_program():
    page = (ROOT / "docs" / "architecture.md").read_text()
    section = page[page.index("## One loop through the compiler") :].partition("\n## ")[0]
    model, *quoted = re.findall(r"```\w*\n(.*?)```", section, re.DOTALL)
    real = {line.strip() for name in _PROGRAMS[:2] for line in (_FOLDER / f"{name}.txt").read_text().splitlines()}
    assert model.strip() == f"main {_DECAY}"
    assert len(quoted) == 4
    assert {line.strip() for block in quoted for line in block.splitlines()} - real <= {"..."}
