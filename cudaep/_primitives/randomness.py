"""Where each random node's series of draws starts. The tiers share it, so they draw the same numbers."""

from __future__ import annotations

import hashlib
import secrets

from cudaep._devices.forking import after_fork

INSTANCE_DISTANCE, LAST_START = 0x278DDE6E5FD29F05, 2**62 - 1
"""How far apart the series of a map's instances start, modulo the starts. The golden ratio spreads them evenly."""

_process = ""
"""What sets a forked child's draws apart from those of its parent and its siblings."""


@after_fork
def _renew_process() -> None:
    global _process
    _process = secrets.token_hex(16)


class Draws:
    """A run's draws. As in onnxruntime, a seeded node repeats from session to session, not from run to run.

    The other nodes follow `entropy` if it is given, and otherwise differ in every session and every process.
    """

    def __init__(self, entropy: str = "", run: int = 0, session: str = "", instance: int = 0) -> None:
        self._entropy, self._run, self._session = entropy, run, session or entropy or secrets.token_hex(16)
        self._instance = instance
        self._counts: dict[str, int] = {}
        self._process = _process  # A run that is under way keeps to its series.

    def later(self, runs: int) -> Draws:
        """Those of the same session so many runs on."""
        return Draws(self._entropy, self._run + runs, self._session)

    def of_instance(self, instance: int) -> Draws:
        """Those of one instance of this run, if it is a map."""
        return Draws(self._entropy, self._run, self._session, instance)

    def peek(self, path: str, seed: float | None) -> int:
        """The next draw of the node at `path`, below 2**63. The one after it is one more."""
        digest = hashlib.blake2b(repr(self._origin(path, seed)).encode(), digest_size=8).digest()
        start = (int.from_bytes(digest) >> 2) + self._instance * INSTANCE_DISTANCE
        return (start & LAST_START) + self._counts.get(path, 0)

    def _origin(self, path: str, seed: float | None) -> object:
        """All that the node's first draw in this run depends on."""
        return (self._entropy or self._session + self._process, path) if seed is None else float(seed), self._run

    def checkpoint(self) -> dict[str, int]:
        """How far each node has drawn, for `rewind`."""
        return dict(self._counts)

    def rewind(self, checkpoint: dict[str, int]) -> None:
        self._counts = checkpoint

    def advance(self, path: str, count: int) -> None:
        self._counts[path] = self._counts.get(path, 0) + count
