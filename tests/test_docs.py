"""Runs the Python snippets of README.md and docs/*.md, and follows their links.

A page's ```python fences run in order as one script, in a fresh interpreter and an empty folder. A traceback's line
numbers are the page's. Two HTML comments, which readers do not see, steer this:

    <!-- needs: torch, gpu -->

on the line before a fence skips that snippet where one of them is absent. Each is a module's name, `gpu`,
`download` (present when CUDAEP_PRETRAINED is set) or `renderer` (the reader's own program, so never present). Later
snippets that build on it must say so too.

    <!-- setup
    make_model("model.onnx")
    -->

is code that runs at that place. It can import `tests`, and `needs` applies to it as well.
"""

import functools
import importlib.util
import os
import re
import textwrap
from collections import Counter
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import pytest

from cudaep._devices import open_device
from tests.session.support import ROOT, python

_SNIPPET = re.compile(
    r"^(?:[ ]*<!-- needs:(?P<needs>[^\n]*?)-->\s*\n)?"
    r"[ ]*(?:(?P<fence>```)(?:python|py)\b[^\n]*|<!-- setup)\n(?P<code>.*?)^[ ]*(?(fence)```|-->)",
    re.MULTILINE | re.DOTALL,
)
_FENCE = re.compile(r"^[ ]*```.*?^[ ]*```", re.MULTILINE | re.DOTALL)
_TARGET = re.compile(r"""(?:\]\(|^\[[^\]\n]+\]: |\b(?:href|src|srcset)=")([^\s")]+)""", re.MULTILINE)
_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_CONDITIONS = {
    "gpu": lambda: open_device("auto").name != "cpu",
    "renderer": lambda: False,
    "download": lambda: bool(os.environ.get("CUDAEP_PRETRAINED")),
}


class Snippet(NamedTuple):
    line: int
    code: str
    absent: list


@functools.cache
def is_present(need):
    return _CONDITIONS[need]() if need in _CONDITIONS else importlib.util.find_spec(need) is not None


def snippets(text):
    for match in _SNIPPET.finditer(text):
        absent = [need for need in re.findall(r"\w+", match["needs"] or "") if not is_present(need)]
        yield Snippet(text.count("\n", 0, match.start("code")) + 1, textwrap.dedent(match["code"]), absent)


def run_page(text, folder):
    script = ""
    for line, code, absent in snippets(text):
        if not absent:
            script += "\n" * (line - 1 - script.count("\n")) + code
    # A file, because TorchScript and AutoGraph read their functions' source.
    (folder / "page.py").write_text(script, encoding="utf-8")
    return python("page.py", cwd=folder, PYTHONPATH=str(ROOT), MPLBACKEND="agg", XLA_PYTHON_CLIENT_PREALLOCATE="false")


def pages():
    """Each page with something to run, and each snippet that it leaves out."""
    for page in _PAGES:
        found = list(snippets(page.read_text(encoding="utf-8")))
        if not all(snippet.absent for snippet in found):
            yield pytest.param(page, id=page.name)
        for line, _, absent in found:
            if absent:
                skip = pytest.mark.skip(reason=f"{page.name}:{line} needs {' and '.join(absent)}")
                yield pytest.param(page, id=f"{page.name}:{line}", marks=skip)


@pytest.mark.parametrize("page", list(pages()))
def test_the_snippets_run(page, tmp_path):
    result = run_page(page.read_text(encoding="utf-8"), tmp_path)
    assert result.returncode == 0, result.stderr


def test_a_wrong_snippet_fails_at_its_line(tmp_path):
    text = """<!-- setup
x = 1
-->
<!-- needs: sys, no_such_module -->
```python
x += 10
```
- In a list:
  <!-- needs: sys -->
  ```python
  x += 100
  ```
```sh
exit 0
```
```python
raise ValueError(x)
```
"""
    errors = run_page(text, tmp_path).stderr
    assert 'page.py", line 17,' in errors
    assert errors.endswith("ValueError: 101\n")


def prose(page):
    return _FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """Those that GitHub gives a page's headings. It numbers the repeats of one."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    texts = (re.sub(r"\]\(.*?\)", "", heading).strip().lower() for heading in headings)
    counts = Counter(re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in texts)
    return {f"{anchor}-{k}" if k else anchor for anchor, count in counts.items() for k in range(count)}


def broken_links(page):
    for target in _TARGET.findall(re.sub(r"`[^`]*`", "", prose(page))):
        url = urlsplit(target)
        file = page.parent / unquote(url.path) if url.path else page
        if not url.scheme and (not file.exists() or (url.fragment and unquote(url.fragment) not in anchors(file))):
            yield target


def test_the_links_resolve():
    assert [f"{page.name}: {x}" for page in [*_PAGES, ROOT / "CHANGELOG.md"] for x in broken_links(page)] == []


def test_broken_links_are_found(tmp_path):
    (tmp_path / "other.md").write_text("# The `jit`'s [limits](page.md)\n## Twice\n## Twice\n```sh\n# Comment\n```\n")
    (tmp_path / "page.md").write_text("""# Top
Whole: [a](other.md), [b](other.md#the-jits-limits), [c](other.md#twice-1), [d](#top), [e](.), [f](https://onnx.ai).
Code: `f[0](x)`
```python
g[0](y)
```
Broken: [a](gone.md), [`b`](other.md#top), [two
lines](other.md#twice-2), [d](other.md#comment), [e](#twice), ![f](gone.png), <img src="gone.svg">

[g]: gone.txt
""")
    assert list(broken_links(tmp_path / "page.md")) == [
        "gone.md",
        "other.md#top",
        "other.md#twice-2",
        "other.md#comment",
        "#twice",
        "gone.png",
        "gone.svg",
        "gone.txt",
    ]
