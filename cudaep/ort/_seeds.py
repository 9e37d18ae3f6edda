"""Random draws that follow the option `seed`, or else `onnxruntime.set_seed`.

No API gives onnxruntime's seed, so it is read through what small models draw on the CPU provider.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import onnx.parser

from cudaep._devices.forking import cached_property
from cudaep._graph import Graph
from cudaep._primitives.randomness import Draws, Seeds, is_random
from cudaep.ort._support import open_on_cpu

_HEADER = '<ir_version: 10, opset_import: ["": 21]>'

# onnxruntime's generators take the seeds -1 and 0 for 1. Each further node adds one, which tells them apart.
_SEEDED_AT_OPENING = """probe () => (double[2] a, double[2] b, double[2] c) {
  a = RandomUniform <shape = [2], dtype = 11> ()
  b = RandomUniform <shape = [2], dtype = 11> ()
  c = RandomUniform <shape = [2], dtype = 11> ()
}"""

_SEEDED_AT_EACH_RUN = """probe () => (float[64] a, float[64] b, float[64] c)
  <float ratio = {0.5}, bool training = {1}, int64[1] size = {64}> {
  ones = ConstantOfShape <value = float[1] {1}> (size)
  a = Dropout(ones, ratio, training)
  b = Dropout(ones, ratio, training)
  c = Dropout(ones, ratio, training)
}"""


class Seeding:
    """The source of one onnxruntime session's seeds, which is asked while the session opens.

    `seed` is the provider's option, which takes the place of onnxruntime's seed.
    """

    def __init__(self, seed: int | None) -> None:
        self._seed, self._named = seed, Counter[tuple[str, ...]]()

    @cached_property
    def _entropy(self) -> str:
        return _sample(_open(_SEEDED_AT_OPENING))

    def seeds(self, graph: Graph, outputs: Iterable[str]) -> Seeds:
        """The seeds of a region or a kernel. The names of its `outputs` set it apart from the session's others."""
        self._named[names := tuple(outputs)] += 1  # Two bodies may use the same names.
        place = repr((names, self._named[names]))
        unseeded = [node for node in graph.walk() if is_random(node) and "seed" not in node.attributes]
        if self._seed is not None or not unseeded:
            return Seeds(graph, self._seed, place)
        if dropouts := {node.path for node in unseeded if node.op_type == "Dropout"}:
            return _SeedsWithDropout(graph, self._entropy + place, dropouts)
        return Seeds(graph, None, self._entropy + place)


class _SeedsWithDropout(Seeds):
    """Seeds under which Dropout follows the process's generator, which `set_seed` restarts, as onnxruntime's does."""

    def __init__(self, graph: Graph, entropy: str, dropouts: Collection[str]) -> None:
        super().__init__(graph, None, entropy)
        self._dropouts, self._probe = dropouts, _open(_SEEDED_AT_EACH_RUN)

    def draws(self, run: int) -> Draws:
        return _DrawsWithDropout(super().draws(run).seed, self._dropouts, self._probe)


class _DrawsWithDropout(Draws):
    def __init__(self, seed: int, dropouts: Collection[str], probe: Any) -> None:
        super().__init__(seed)
        self._dropouts, self._probe = dropouts, probe

    @cached_property
    def _shared(self) -> str:
        return _sample(self._probe)

    def _origin(self, path: str, attribute: float | None) -> tuple[object, object]:
        return (self._shared, path) if path in self._dropouts else super()._origin(path, attribute)


def _open(graph: str) -> Any:
    return open_on_cpu(onnx.parser.parse_model(_HEADER + graph))


def _sample(probe: Any) -> str:
    return "".join(drawn.tobytes().hex() for drawn in probe.run(None, {}))
