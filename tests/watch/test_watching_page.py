"""The snippets of docs/watching.md run as they stand, and print what the page shows."""

import re

import pytest

import cudaep
from tests.session.support import ROOT


def test_the_snippets_run(tmp_path, monkeypatch, capsys):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs" / "watching.md").read_text(), {}
    for snippet in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(snippet, names)
    pyplot.close("all")
    printed = capsys.readouterr().out
    assert "solve 300 " in printed
    assert " ".join(re.search(r"```text\n(node .*?)\n```", page, re.DOTALL)[1].split()) in printed
    assert {path.name for path in tmp_path.iterdir()} == {"trace.json", "solver.png"}
    on_cpu = cudaep.InferenceSession(names["model"], "cpu")
    on_cpu.run(None, names["feeds"])
    assert f"```text\n{on_cpu.explain()}\n```" in page
