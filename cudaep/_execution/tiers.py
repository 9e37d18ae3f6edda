"""Deciding which tier runs the whole graph and each loop, and remembering why."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from cudaep._compiler import Machine, Program, Spec, translate
from cudaep._devices import Device, NoCompilerError, OutOfMemoryError
from cudaep._errors import DeviceError, UncompilableError
from cudaep._execution.budget import Limits
from cudaep._execution.compiled.executable import BrokenAssumption, Executable
from cudaep._execution.compiled.strategies import Strategies
from cudaep._execution.compiled.variants import Variants
from cudaep._execution.values import Raw, Run, Trips, Work
from cudaep._execution.warning import warn_once
from cudaep._graph import Graph, Node
from cudaep._primitives.randomness import Draws

_MOST_PROGRAMS = 12
"""For one graph or loop, under "auto". Compiling more would cost more than it saves."""


Decision: TypeAlias = Program | str
"""A unit's program, or why it has none."""


class Tiers:
    """A unit of compilation is the whole graph or, where that cannot be compiled, one loop with all that is in it."""

    def __init__(self, device: Device, tier: str, launch: str) -> None:
        self._device, self._tier = device, tier
        self._strategies = Strategies(device, launch)
        self._may_fall_back = tier == launch == "auto"
        self.limits = Limits()
        self.latest_was_short = False
        self.decisions: dict[Graph | Node, Decision] = {}
        """Each unit's, in the latest run that reached it."""
        self.disabled = "the session was made with tier='eager'" if tier == "eager" else None
        """Why nothing is compiled, if that is so."""
        self._variants: dict[Graph | Node, Variants] = {}

    def _load(self, translate: Callable[[Machine], Program]) -> Executable:
        try:
            return self._strategies.load(translate, self.limits)
        except DeviceError as error:
            self._fall_back(error, everywhere=isinstance(error, NoCompilerError))
            raise UncompilableError(str(error)) from error

    def _fall_back(self, error: DeviceError, everywhere: bool) -> None:
        if not self._may_fall_back or isinstance(error, OutOfMemoryError):
            raise error
        if everywhere:
            self.disabled = str(error)
        warn_once(f"cudaep runs loops eagerly, which is much slower: {error}")

    def _variants_of(self, unit: Graph | Node) -> Variants:
        if unit not in self._variants:
            self._variants[unit] = Variants(
                _as_graph(unit), self._load, _MOST_PROGRAMS if self._tier == "auto" else math.inf
            )
        return self._variants[unit]

    def decide(self, graph: Graph, inputs: Sequence[Raw | Spec], sizes: Mapping[str, int]) -> Decision:
        """What a run with such inputs would get. `sizes` are typical of the dimensions that are only named."""
        try:
            if sizes:  # No run would use this program, so it is not kept.
                return self._load(lambda machine: translate(graph, inputs, sizes, machine, lambda _: True)).program
            return self._variants_of(graph).find(inputs).program
        except UncompilableError as error:
            return str(error)

    def foresee(self, graph: Graph, inputs: Sequence[Raw]) -> Sequence[Spec]:
        """The outputs that a run on these inputs is certain to have, or none. A run-time dimension is ""."""
        program = None if self.disabled else self.decide(graph, inputs, {})
        if not isinstance(program, Program) or self._variants_of(graph).has_assumed:
            return ()
        return program.deliveries[0].specs

    def dash(self, graph: Graph, inputs: Sequence[Raw], draws: Draws) -> list[Raw] | None:
        executable = self._variants[graph].known(inputs)
        if executable is None or not executable.may_dash:
            return None
        self.decisions[graph] = executable.program
        return executable.dash(inputs, draws)

    def run(
        self, unit: Graph | Node, inputs: Sequence[Raw], run: Run, around: Trips = (), bound: Any = None
    ) -> Work[list[Raw] | None]:
        """The unit's outputs from a compiled program, or None if it is to run eagerly."""
        variants, counters, profiler = self._variants_of(unit), run.budget.counters, run.profiler
        trips, sightings = counters.trips, run.budget.sightings
        # A run changes none of its inputs, so it can start again with another program.
        while self.disabled is None:
            try:
                executable = variants.find(inputs) if profiler is None else profiler.compiling(variants.find, inputs)
            except UncompilableError as error:
                self.decisions[unit] = str(error)
                if self._tier == "compiled" and isinstance(unit, Node):
                    raise UncompilableError(f"the loop '{unit.path}' cannot be compiled: {error}") from None
                break
            self.decisions[unit] = executable.program
            if profiler is not None:
                executable = profiler.compiling(self._strategies.profiled, executable, self.limits)
            try:
                with self._device.failures():
                    outputs = yield from executable.run(inputs, run, around, bound)
                self.latest_was_short = executable.may_dash
                return outputs
            except BrokenAssumption as broken:
                variants.distrust(broken.args[0])
            except OutOfMemoryError as error:
                executable.release()
                at = None if around else run.budget.position
                raise OutOfMemoryError(f"trip {at.trips} of '{at.path}': {error}" if at else str(error)) from None
            except DeviceError as error:
                executable.release()
                self._after_failed_launch(executable, variants, error)
                if executable.writes_to_input:
                    raise
            except BaseException:
                executable.release()
                raise
            counters.trips, run.budget.sightings = trips, sightings
        return None

    def _after_failed_launch(self, executable: Executable, variants: Variants, error: DeviceError) -> None:
        try:
            self._strategies.give_up(executable.program.strategy, error)
        except DeviceError as last:
            self._fall_back(last, everywhere=True)
        variants.forget()


def _as_graph(unit: Graph | Node) -> Graph:
    if isinstance(unit, Graph):
        return unit
    return Graph(tuple(unit.reads), tuple(value for value in unit.outputs if value is not None), (unit,))
