"""Holding a model's outputs against onnxruntime's, with the further runs that tell draws and chaos from a fault."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from cudaep._cli import agreement, common, draws
from cudaep._cli.agreement import TRIALS, Output, Range, Tolerance
from cudaep._cli.peers import Peer
from cudaep._dtypes import FLOATS
from cudaep._errors import Error
from cudaep._ops import bodies
from cudaep._session.session import model_of

_OTHER_DISTRIBUTION = frozenset({"Bernoulli", "Dropout"})
"""onnxruntime's Bernoulli gives 1 with the probability 1 - p, and its Dropout's first draw is alike in every run."""

_MOST_ULPS, _MOST_PERTURBATION = 64, 1e-5
"""A long loop's rounding adds up to more than one ulp of its inputs. Half precision is still moved by only one."""


class Comparison:
    """cudaep's `outputs`, and the `reasons` for which some of them need not equal onnxruntime's."""

    def __init__(self, opened: common.OpenedModel, outputs: Mapping[str, Any], tolerance: Tolerance) -> None:
        self._opened, self._tolerance, self._graph = opened, tolerance, model_of(opened.session).graph
        self._ours = {name: Output(name, x) for name, x in outputs.items()}
        self._random = draws.random_outputs(self._graph, opened.feeds)
        self.reasons: dict[str, str] = {}

    def check(self, peer: Peer, session: Any) -> None:
        """Raise unless every output agrees with the peer's, or differs for a reason."""
        start = time.perf_counter()
        expected = {name: Output(name, x) for name, x in peer.run(session, self._opened.feeds).items()}
        # Other inputs may keep a loop from ending.
        timeout = 1 + 10 * (time.perf_counter() - start)
        for name, ours in self._ours.items():
            theirs = expected[name]
            found = agreement.difference(ours, theirs, self._tolerance)
            if found is not None and found.is_in_type:
                raise Error(f"nothing is timed, because {found.text}")
            if found is None or name in self.reasons:
                continue
            if name in self._random and self._is_drawn(name, theirs, peer, session):
                first, *others = sorted(self._random[name], key=lambda node: node.path)
                more = f" and {len(others)} more" * bool(others)
                self.reasons[name] = f"they depend on the random draws of '{first.path}' ({first.op_type}){more}"
                continue
            perturbed = (Output(name, x[name]) for x in self._perturbed_runs(peer, session, timeout))
            if not (ours.is_numeric and agreement.is_chaos(ours, theirs, perturbed, self._tolerance)):
                mend = "if that is only rounding, raise --rtol or --atol, or " * found.is_in_floats
                raise Error(f"nothing is timed, because {found.text}; {mend}pass --no-check to time it anyway")
            self.reasons[name] = (
                "the model amplifies rounding, as a chaotic one does: onnxruntime's own result moves as much when "
                "its floats start with other last digits"
            )

    def _is_drawn(self, name: str, first: Output, peer: Peer, session: Any) -> bool:
        """Whether draws explain a difference. Raises if onnxruntime's draws matter, and still do not explain it."""
        if not first.is_numeric:
            return True
        is_alike = not any(node.op_type in _OTHER_DISTRIBUTION for node in self._random[name])
        ours, theirs = Range(self._ours[name]), Range(first)
        for _ in range(TRIALS - 1):
            ours.add(Output(name, self._opened.run([name], seed=None)[name]))
            theirs.add(Output(name, peer.run(session, self._opened.feeds)[name]))
            if ours.meets(theirs, self._tolerance):
                return True
            if not is_alike and ours.first.layout == first.layout and (ours.has_varied or theirs.has_varied):
                return True
        if not theirs.has_varied:
            return False
        found = agreement.difference(ours.first, first, self._tolerance)
        raise Error(
            f"nothing is timed, because {found and found.text}; random draws do not explain that, since the two stay "
            f"apart in {TRIALS} runs of each; pass --no-check to time it anyway"
        )

    def _perturbed_runs(self, peer: Peer, session: Any, timeout: float) -> Iterator[dict[str, Any]]:
        """The peer's outputs with other last digits in the float inputs, and in the constants that loops start from."""
        graph, generator = self._graph, np.random.default_rng(0)
        floats = {x: array for x, array in graph.constants.items() if array.dtype in FLOATS}
        feeds = {x.name: floats[x] for x in graph.inputs if x in floats} | self._opened.feeds
        starts = {x for node in graph.nodes if bodies.is_loop(node) for x in node.inputs}.difference(graph.inputs)
        constants = {x.name: array for x, array in floats.items() if x in starts}
        for trial in range(TRIALS):
            ulps = min(2**trial, _MOST_ULPS)
            with contextlib.suppress(Error):  # Such a run is no evidence either way.
                other = peer.open(_perturbed(constants, ulps, generator)) if constants else session
                yield peer.run(other, _perturbed(feeds, ulps, generator), timeout)


def _perturbed(value: Any, ulps: int, generator: np.random.Generator) -> Any:
    """A copy with each float moved by up to so many units in the last place. Zeros and infinities stay."""
    if isinstance(value, dict):
        return {name: _perturbed(x, ulps, generator) for name, x in value.items()}
    if isinstance(value, list):
        return [_perturbed(x, ulps, generator) for x in value]
    if not (isinstance(value, np.ndarray) and value.dtype in FLOATS):
        return value
    most = max(1, min(ulps, int(_MOST_PERTURBATION / float(ml_dtypes.finfo(value.dtype).eps))))
    bits = value.view(f"i{value.dtype.itemsize}")
    moved = np.asarray(bits + generator.integers(-most, most + 1, value.shape, bits.dtype)).view(value.dtype)
    return np.where(np.isfinite(value) & np.isfinite(moved) & (value != 0), moved, value)
