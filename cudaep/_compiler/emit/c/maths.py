"""The float functions that generated C brings along, so that loops over them vectorise."""

from __future__ import annotations

from cudaep._compiler.emit.dialect import included

FUNCTIONS = frozenset(
    {"exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "power", "wide_exp", "wide_log", "wide_tanh"}
)


def prelude() -> str:
    """What every program has."""
    return included("c_math.h")


def definitions(source: str) -> dict[str, str]:
    """What the functions that `source` calls need beyond the prelude, by name."""
    return {}
