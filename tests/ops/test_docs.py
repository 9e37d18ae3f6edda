"""The pages on operators say what the code does."""

import re
import runpy

import onnx
import pytest

from cudaep import _ops
from cudaep._ops import registry
from tests.ops import node_cases
from tests.ops.one_node import Case, floats
from tests.session.support import ROOT

PAGE = (ROOT / "docs" / "operators.md").read_text()
for_the_stated_onnx = pytest.mark.skipif(
    not onnx.__version__.startswith("1.24."), reason="the page speaks of onnx 1.24"
)


def test_the_table_is_current():
    with_table = runpy.run_path(str(ROOT / "docs" / "operators.py"))["with_table"]
    assert with_table(re.sub(r"\| `\w+\.py`.*\n", "", PAGE)) == PAGE, "run python docs/operators.py"


@for_the_stated_onnx
def test_the_figure_is_that_of_the_node_cases():
    cases = node_cases.parameters()
    assert f"**{sum(not case.marks for case in cases):,} of the {len(cases):,}**" in PAGE


@for_the_stated_onnx
def test_the_function_bodies_are_listed():
    unwritten = [x for x in onnx.defs.get_all_schemas() if (x.domain, x.name) not in _ops.registered()]
    names = sorted(x.name for x in unwritten if x.has_function or x.has_context_dependent_function)
    assert f"these are: {', '.join(names)}." in " ".join(PAGE.split())


def test_the_worked_example_runs(monkeypatch):
    monkeypatch.setattr(registry, "_versions", dict(registry._versions))
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "adding-an-operator.md").read_text(), re.DOTALL)[1], {})
    case = Case("CDist", 1, floats(2, 3), floats(4, 3), domain="com.microsoft", metric="euclidean")
    node_cases.assert_same(case.run("sim"), case.run_onnxruntime(), rtol=1e-5, atol=1e-6)
