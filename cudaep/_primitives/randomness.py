"""The seed of each run, and where that starts each random node's draws. The tiers share it, so they draw alike."""

from __future__ import annotations

import hashlib
import secrets

from cudaep._devices.forking import after_fork
from cudaep._graph import Graph, Node
from cudaep._graph.schemas import find_schema

INSTANCE_DISTANCE, LAST_START = 0x278DDE6E5FD29F05, 2**62 - 1
"""How far apart the series of a map's instances start, modulo the starts. The golden ratio spreads them evenly."""

_WORD, _NUMBERED = 2**32, 0x9E3779B9
"""A seed whose lowest word is this mark has a run's number in the next. Nobody picks such a seed by chance."""

_process = ""
"""What sets a forked child's draws apart from those of its parent and its siblings."""


@after_fork
def _renew_process() -> None:
    global _process
    _process = secrets.token_hex(16)


def is_random(node: Node) -> bool:
    """Whether a node may draw. Dropout does only in training."""
    schema = find_schema(node.op_type, node.domain, node.opset)
    has_seed = schema is not None and "seed" in schema.attribute_types
    return has_seed and (node.op_type != "Dropout" or any(node.inputs[2:]))


class Seeds:
    """The seeds of a session's runs. They follow `seed` if it is given, and else differ in every session and process.

    Without one, a node with a `seed` attribute must still repeat from session to session, as in onnxruntime, and go by
    the run's number alone. The seeds for a graph with such a node therefore hold that number.
    """

    def __init__(self, graph: Graph, seed: int | None = None, entropy: str = "") -> None:
        """`entropy` stands in for the system's."""
        self.nodes = list(filter(is_random, graph.walk()))
        self.is_given = seed is not None
        has_attribute = ["seed" in node.attributes for node in self.nodes]
        self._is_numbered, self._is_fixed = (seed is None and test(has_attribute) for test in (any, all))
        self._entropy, self._secret = entropy if seed is None else f"{seed:x} {entropy}", secrets.token_hex(16)

    def draws(self, run: int) -> Draws:
        """Those of the session's run of this number, counted from 1."""
        seed = _hashed(self._entropy or self._secret + _process, run)
        if self._is_numbered:
            seed = ((0 if self._is_fixed else seed) * _WORD + run % _WORD) * _WORD + _NUMBERED
        return Draws(seed)


class Draws:
    """A run's draws, which all follow from its `seed`."""

    def __init__(self, seed: int = 0, instance: int = 0) -> None:
        self.seed, self._instance = seed, instance
        self._counts: dict[str, int] = {}

    def of_instance(self, instance: int) -> Draws:
        """Those of one instance of this run, if it is a map."""
        return Draws(self.seed, instance)

    def peek(self, path: str, attribute: float | None) -> int:
        """The next draw of the node at `path`, with this `seed` attribute. It is below 2**63, and goes up by one."""
        start = _hashed(*self._origin(path, attribute)) + self._instance * INSTANCE_DISTANCE
        return (start & LAST_START) + self._counts.get(path, 0)

    def _origin(self, path: str, attribute: float | None) -> tuple[object, object]:
        """All that the node's first draw depends on."""
        if attribute is None:
            return self.seed, path
        # Nodes with one seed draw alike, as in onnxruntime. But 0 is what exporters write where the user gave none.
        return float(attribute) or path, self.seed % _WORD**2 if self.seed % _WORD == _NUMBERED else self.seed

    def checkpoint(self) -> dict[str, int]:
        """How far each node has drawn, for `rewind`."""
        return dict(self._counts)

    def rewind(self, checkpoint: dict[str, int]) -> None:
        self._counts = checkpoint

    def advance(self, path: str, count: int) -> None:
        self._counts[path] = self._counts.get(path, 0) + count


def _hashed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 2
