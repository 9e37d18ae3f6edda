"""Random draws that follow `onnxruntime.set_seed`.

No API gives that seed, so it is read through what small models draw on the CPU provider.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import onnx.parser

from cudaep._devices.forking import cached_property
from cudaep._graph import Graph, Node
from cudaep._graph.schemas import find_schema
from cudaep._primitives.randomness import Draws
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


class Seeds:
    """The source of one onnxruntime session's draws. It is asked while the session opens."""

    def __init__(self) -> None:
        self._named: Counter[tuple[str, ...]] = Counter()

    @cached_property
    def _entropy(self) -> str:
        return _sample(_open(_SEEDED_AT_OPENING))

    def draws(self, graph: Graph, outputs: Iterable[str]) -> Draws:
        """The draws of a region or a kernel. The names of its `outputs` set it apart from the session's others."""
        unseeded = list(filter(_draws_without_a_seed, graph.walk()))
        if not unseeded:
            return Draws()
        self._named[names := tuple(outputs)] += 1  # Two bodies may use the same names.
        entropy = repr((self._entropy, names, self._named[names]))
        dropouts = {node.path for node in unseeded if node.op_type == "Dropout"}
        return _DrawsWithDropout(entropy, 0, dropouts, _open(_SEEDED_AT_EACH_RUN)) if dropouts else Draws(entropy)


class _DrawsWithDropout(Draws):
    """Draws in which Dropout follows the process's generator, which `set_seed` restarts, as onnxruntime's does."""

    def __init__(self, entropy: str, run: int, dropouts: Collection[str], probe: Any) -> None:
        super().__init__(entropy, run)
        self._dropouts, self._probe = dropouts, probe

    def later(self, runs: int) -> Draws:
        return _DrawsWithDropout(self._entropy, self._run + runs, self._dropouts, self._probe)

    @cached_property
    def _shared(self) -> str:
        return _sample(self._probe)

    def _origin(self, path: str, seed: float | None) -> object:
        return (self._shared, path) if path in self._dropouts else super()._origin(path, seed)


def _draws_without_a_seed(node: Node) -> bool:
    schema = find_schema(node.op_type, node.domain, node.opset)
    if schema is None or "seed" not in schema.attribute_types or "seed" in node.attributes:
        return False
    return node.op_type != "Dropout" or any(node.inputs[2:])


def _open(graph: str) -> Any:
    return open_on_cpu(onnx.parser.parse_model(_HEADER + graph))


def _sample(probe: Any) -> str:
    return "".join(drawn.tobytes().hex() for drawn in probe.run(None, {}))
