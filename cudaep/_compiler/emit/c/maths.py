"""The float functions that generated C brings along, so that loops over them vectorise."""

from __future__ import annotations

import re

from cudaep._compiler.emit.dialect import included
from cudaep._primitives.elementwise import TRANSCENDENTAL

FUNCTIONS = frozenset(width + op for width in ("", "wide_") for op in (*TRANSCENDENTAL, "power", "fmod"))

_WITH_VARIANTS = re.compile(r"\bvector_((wide_)?(sin|cos|tan|fmod))\(")


def prelude() -> str:
    """The inline functions, which cost the compiler next to nothing unless they are called."""
    generic = included("c_math_generic.h")
    return "\n".join([included("c_math.h"), "#define IS_WIDE 0", generic, "#define IS_WIDE 1", generic])


def definitions(source: str) -> dict[str, str]:
    """The functions that `source` calls and that have a variant for each width of vector, by name."""
    found = {}
    for name, is_wide, op in _WITH_VARIANTS.findall(source):
        dtype, lanes = ("double", "2, 4, 8") if is_wide else ("float", "4, 8, 16")
        found[name] = f"VARIANTS({name}, {dtype}, {'vv' if op == 'fmod' else 'v'}, {lanes})"
    return found
