"""Executes the notebooks of examples/. Each asserts its own results."""

import importlib.util
import json
import os
import re

import pytest

from tests.session.support import ROOT

each_notebook = pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.ipynb")), ids=lambda path: path.stem)


def code_cells(path):
    return [cell for cell in json.loads(path.read_text(encoding="utf-8"))["cells"] if cell["cell_type"] == "code"]


@each_notebook
def test_it_runs(path, tmp_path, monkeypatch):
    source = "\n".join("".join(cell["source"]) for cell in code_cells(path))
    for module in ("nbclient", "ipykernel", *re.findall(r"^import (torch|matplotlib|onnxruntime)\b", source, re.M)):
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"{path.name} needs {module}")
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.delenv("MPLBACKEND", raising=False)
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):  # The user's own may name another interpreter.
        monkeypatch.setenv(name, str(tmp_path / name))
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == source.count("plt.show()")
    assert [output.text for output in outputs if output.get("name") == "stderr" and "Warning" in output.text] == []


@each_notebook
def test_it_stores_no_outputs(path):
    """They would show one machine's device as if it were the reader's."""
    assert [cell["outputs"] for cell in code_cells(path) if cell["outputs"]] == []
