"""The manual names every function of NumPy, `math` and SciPy that jit has."""

import re
from pathlib import Path

import cudaep._jit.converting  # noqa: F401
from cudaep._jit.library import registry
from cudaep._jit.tensors.tensor import SCIPY_UFUNCS, UFUNCS

PAGES = sorted((Path(__file__).parents[2] / "docs").glob("jit*.md"))


def test_the_manual_names_every_function():
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", "".join(x.read_text() for x in PAGES)))))
    functions = [x for x in registry.FUNCTIONS if re.match("numpy|c?math", registry.title(x))]
    wanted = {x.__name__ for x in (*functions, *UFUNCS)} | {*SCIPY_UFUNCS, *registry.SCIPY_FUNCTIONS}
    wanted |= {name for _, name in registry.METHODS if name[0] != "_"}
    wanted |= {name for owner, name in registry.ATTRIBUTES if owner == registry.NUMERIC}
    assert wanted - named == set()
