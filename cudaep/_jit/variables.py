"""The user's variables among the carried values of a model's loops."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from cudaep._devices import asnumpy
from cudaep._jit.trace import Shown

_RENAMINGS = (
    (r"'%[^']*' = ", ""),
    (r"\b(its|the) output '%[^']*'", "the result"),
    (r"\bthe (carried value|scan output) '%[^']*'", r"a \1"),
    (r"\breaches the (\w+) '(?:[^']*/)?([^/' ]+:\d+) [^']*'", r"reaches the \1 at \2"),
    (r"'(\w+)\.\d+'", r"'\1'"),
)
"""A value that stands for no variable has a name that starts with %."""


class ShownVariables:
    """The variables that a finished model's loops carry."""

    def __init__(self, shown: Sequence[Shown], graph: ir.Graph) -> None:
        carried = {x for inner in graph.subgraphs() for x in inner.inputs}
        self._by_value: dict[str | None, list[Shown]] = {}
        for each in shown:
            if carried.issuperset(each.parts):
                self._by_value.setdefault(each.parts[0].name, []).append(each)
        self.names = list(dict.fromkeys(x.name for own in self._by_value.values() for x in own))
        """In the order of the loops' ends."""
        self.assigned = sorted({x.name for x in shown})
        """All that can be watched."""
        bodies = ((x.name, x.attributes["body"].as_graph()) for x in graph.all_nodes() if x.op_type == "Loop")
        self._peeled = {name: self._peeled_before(body) for name, body in bodies}

    def _peeled_before(self, body: ir.Graph) -> int:
        """How many trips were made before the Loop that has this body."""
        return next((x.peeled for value in body.inputs for x in self._by_value.get(value.name, ())), 0)

    def trip(self, path: str, trip: int) -> tuple[str, int]:
        """A trip of the Loop at a path, as the line of its Python loop and the trip of that."""
        name = path.rpartition("/")[2]
        return name, trip + self._peeled.get(name, 0)

    def among(self, values: Mapping[str, Any]) -> Iterator[tuple[str, list[str]]]:
        """The variables that have a value in a step, with the names of their parts."""
        for each in (x for name in values for x in self._by_value.get(name, ())):
            if each.tag is None or not asnumpy(values.get(each.tag.name or "", 0)):
                yield each.name, [x.name or "" for x in each.parts]

    @staticmethod
    def renamed(message: str) -> str:
        """A message with the variable for each value that is named after one."""
        for pattern, replacement in _RENAMINGS:
            message = re.sub(pattern, replacement, message)
        return message
