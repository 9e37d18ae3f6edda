"""A large C program as several translation units, which the cores can compile side by side."""

from __future__ import annotations

import re
from collections.abc import Mapping

from cudaep._compiler.program import Program
from cudaep._devices import PROGRAM_ENTRY

_UNIT_LENGTH, _MOST_UNITS = 1 << 16, 16
"""Each unit reads the prelude again, which so many characters of functions repay."""

_CALLED = re.compile(r"\b(?:stage|part|loop)_[0-9a-f]{16}")
_STATIC, _LINKED = "OUTLINE ", "HIDDEN "


def translation_units(program: Program) -> list[str]:
    """The sources to compile and link. The first has the entry point, and declares the stages that it calls."""
    functions = program.kernels
    called = dict.fromkeys(_CALLED.findall(functions[PROGRAM_ENTRY]))
    moved = {name: _closure(name, functions) for name in called if functions[name].startswith(_STATIC)}
    lengths = {name: sum(len(functions[x]) for x in needed) for name, needed in moved.items()}
    count = min(sum(lengths.values()) // _UNIT_LENGTH + 1, _MOST_UNITS)
    if count == 1 and len(functions[PROGRAM_ENTRY]) < _UNIT_LENGTH:
        return [program.source]
    groups: list[list[str]] = [[] for _ in range(count)]
    for name in sorted(moved, key=lengths.__getitem__, reverse=True):
        min(groups, key=lambda group: sum(map(lengths.__getitem__, group))).append(name)

    def linked(name: str) -> str:
        return _LINKED + functions[name].removeprefix(_STATIC)

    def unit(own: list[str]) -> list[str]:
        needed = set().union(*map(moved.__getitem__, own))
        return [linked(name) if name in own else text for name, text in functions.items() if name in needed]

    first = [linked(name).partition(" {")[0] + ";" if name in moved else functions[name] for name in called]
    return ["\n".join([program.prelude, *texts]) for texts in ([*first, functions[PROGRAM_ENTRY]], *map(unit, groups))]


def _closure(name: str, functions: Mapping[str, str]) -> set[str]:
    """A function and those that it calls at any depth."""
    return {name}.union(*(_closure(x, functions) for x in set(_CALLED.findall(functions[name])) - {name}))
