"""`Executor`, which runs one model on one device: as a compiled program if there can be one, and eagerly if not."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, get_args

from cudaep._compiler import Program, Spec
from cudaep._devices import Array, Device, OutOfMemoryError
from cudaep._dtypes import describe
from cudaep._errors import DeviceError, FeedError, RunError, UnsupportedError
from cudaep._execution import instances, partitioning, tiering
from cudaep._execution.compiled import BrokenAssumption
from cudaep._execution.eager.interpreter import EagerModel, Interpreter
from cudaep._execution.orchestrator import Orchestrator
from cudaep._execution.partitioned import PartitionedGraphs
from cudaep._execution.program_cache import LAUNCHES, ProgramCache, Unit
from cudaep._execution.run import LoopRecord, Run, RunLock
from cudaep._execution.usage import recorders
from cudaep._execution.values import Raw, Trips, Work, finish
from cudaep._execution.weights import Weights
from cudaep._graph import Graph, Map, Model, Node, Value
from cudaep._primitives import Datum
from cudaep._primitives.randomness import Draws, Seeds

Tier: TypeAlias = Literal["auto", "compiled", "eager"]
TIERS: tuple[Tier, ...] = get_args(Tier)

Worker: TypeAlias = Callable[["Executor", Run, Sequence[Raw]], Work[list[Raw]]]
"""What starts a run on some inputs, as `Executor.work` does for a given graph."""


class Executor:
    """One model on one device, with what its runs share: the weights, the programs, and the lock.

    It is in no reference cycle, so all that goes as soon as it is dropped.
    """

    def __init__(
        self,
        model: Model,
        device: Device,
        tier: str = "auto",
        launch: str = "auto",
        fallback: bool = True,
        memory_limit: int | None = None,
        seeds: Seeds | None = None,
    ) -> None:
        assert tier in TIERS and launch in ("auto", *LAUNCHES)
        self.graph, self.device, self.tier = model.graph, device, tier
        self.source_lines = model.source_lines
        weights = Weights(device, model.graph.all_constants().values())
        self.programs = ProgramCache(model, device, weights, tier, launch)
        self._eager = EagerModel(model, device, weights, fallback)
        self.partitions = PartitionedGraphs(model.graph, self.programs, self._eager.constants.known, tier == "compiled")
        self._warned: set[str] = set()
        self._instances: dict[Any, Any] = {}
        self._seeds, self._numbered_runs = seeds or Seeds(model.graph), 0
        self.require_weights = model.stored.require_unchanged
        """The check of mapped files, for whatever goes on to read weights."""
        self.defaults = self._eager.constants.defaults
        self.records: Mapping[str, LoopRecord] | None = None
        """The loops' records from the latest run of the graph itself, with no watches or checks added."""
        self._seed_of_first_run: int | None = None
        """That of the graph's first run, if that was eager."""
        self.has_run = False
        self.lock = RunLock(device, memory_limit, self.source_lines)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # The device can give the memory back to the driver only after all that holds it has gone.
        # At exit there is no need, and CuPy may be gone first.
        if hasattr(self, "lock") and not is_finalizing():
            del self.programs, self.partitions, self._eager, self._instances
            self.device.trim()

    def outputs(
        self, run: Run, inputs: Sequence[Raw], bound: Mapping[int, Array] | None = None, work: Worker | None = None
    ) -> list[Raw]:
        """The model's outputs, from its graph or from other `work`. `bound` has the caller's arrays for some."""
        run.instances = self._instances
        results = finish(self.work(run, self.graph, inputs, bound) if work is None else work(self, run, inputs))
        if bound:
            try:
                _copy_to_bound(results, bound, self.graph.outputs, self.device)
            except FeedError:
                self._numbered_runs -= run.seed is None  # Not even the session's seeds have moved on.
                raise
        return results

    def work(
        self,
        run: Run,
        graph: Graph,
        inputs: Sequence[Raw],
        bound: Mapping[int, Array] | None = None,
        follows_model: bool = False,
    ) -> Work[list[Raw]]:
        """A run of a graph that may have watches. It must be advanced only while it holds the `lock`.

        One that `follows_model` has no eager first run of its own, once the model's graph has been compiled.
        """
        if not run.is_in_instance:
            self._start(run)
        run.earlier_trips = run.counters.trips
        if graph is self.graph:
            self.records = run.records
        elif (
            follows_model
            and isinstance(self.programs.decision(self.graph), Program)
            and not self._repeats_first_run(run)
        ):
            return self._compiled(run, graph, inputs, ())
        return self._whole(run, graph, inputs, bound)

    def again(self, run: Run, graph: Graph, inputs: Sequence[Raw], is_eager: bool = False) -> Work[list[Raw]]:
        """A run from its start once more, with the same draws, but of another copy. By default it keeps its tier."""
        run.counters.trips, run.snapshots = run.earlier_trips, 0
        run.draws.rewind({})
        return self._eagerly(run, graph, inputs) if is_eager or run.is_first else self._compiled(run, graph, inputs, ())

    def evaluate(self, run: Run, node: Node, operands: Mapping[Value, Raw], output: Value) -> Raw:
        """An output of one node, from the eager tier. An operand that is not given is the model's constant."""
        interpreter = Interpreter(self._eager, run, self._loop, Interpreter.nodes)
        return finish(interpreter.run(Graph(tuple(operands), (output,), (node,)), list(operands.values())))[0]

    def map(self, run: Run, graph: Graph, inputs: Sequence[Any], work: Worker | None = None) -> list[Any]:
        """The model's outputs for all the instances of a graph that is one `Map`: from one program, or one by one.

        Other `work` than the model's graph is always done one by one.
        """
        (node,), run.instances = graph.nodes, self._instances
        assert isinstance(node, Map)
        self._start(run)
        if work is not None:
            return finish(instances.one_by_one(run, node, inputs, self.device, functools.partial(work, self, run)))
        is_compilable = not any(type(x) is list for x in inputs)
        if is_compilable and (results := finish(self._compiled(run, graph, inputs, (), may_be_eager=False))):
            return instances.from_program(results, self.device)
        return finish(instances.one_by_one(run, node, inputs, self.device, lambda x: self._whole(run, self.graph, x)))

    def _start(self, run: Run) -> None:
        self.require_weights()
        self.has_run = True
        for usage in recorders:
            usage.runs.append((run.counters, self.partitions))
        if run.seed is not None or self._seeds.nodes:
            run.draws = self.next_draws() if run.seed is None else Draws(run.seed)
            run.counters.seed = run.draws.seed

    def next_draws(self) -> Draws:
        """The draws of the next run that has no seed of its own. One that has leaves this sequence as it is."""
        self._numbered_runs += 1
        return self._seeds.draws(self._numbered_runs)

    def _whole(
        self, run: Run, graph: Graph, inputs: Sequence[Raw], bound: Mapping[int, Array] | None = None
    ) -> Work[list[Raw]]:
        # A profile is wanted of what every later run does.
        may_wait = not self.programs.is_due(graph) and run.profiler is None and self.programs.see(graph, inputs)
        # The tiers differ in their last digits, so a seed must always lead to the same one.
        is_seeded = bool(self._seeds.nodes) and (run.seed is not None or self._seeds.is_given)
        run.is_first = self._repeats_first_run(run) or (may_wait and not is_seeded)
        if run.is_first and graph is self.graph:
            self._seed_of_first_run = run.counters.seed
        return self._eagerly(run, graph, inputs) if run.is_first else self._compiled(run, graph, inputs, (), bound)

    def _repeats_first_run(self, run: Run) -> bool:
        return bool(self._seeds.nodes) and run.seed is not None and run.seed == self._seed_of_first_run

    def _eagerly(self, run: Run, graph: Graph, inputs: Sequence[Raw]) -> Work[list[Raw]]:
        drive_graph = functools.partial(self.partitions.run, self._partition)
        return Interpreter(self._eager, run, self._loop, drive_graph).run(graph, inputs)

    def _partition(self, run: Run, partition: Graph, inputs: Sequence[Raw], around: Trips) -> Work[Any]:
        return self._compiled(run, partition, inputs, around, None, False)

    def _without_program(self, run: Run, graph: Graph, inputs: Sequence[Raw]) -> Work[list[Raw]]:
        """The outputs of a graph that was to be compiled."""
        reason = None if self.programs.disabled else self.programs.decision(graph)
        if not isinstance(reason, str):
            return (yield from self._eagerly(run, graph, inputs))
        self.partitions.refused(graph, reason)
        if self.tier != "compiled" or reason in self._warned:
            return (yield from self._eagerly(run, graph, inputs))
        # A loop that cannot be compiled on its own either is an error, which needs no warning before it.
        node = partitioning.culprit(graph.nodes, reason)
        if not (is_in_loop := node is not None and partitioning.holds_loop(node)):
            self._warn(reason)
        outputs = yield from self._eagerly(run, graph, inputs)
        if is_in_loop:
            self._warn(reason)
        return outputs

    def _warn(self, reason: str) -> None:
        self._warned.add(reason)
        message = f"tier='compiled' runs a part of the graph eagerly, since it cannot be one program: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def foresee(self, inputs: Sequence[Raw]) -> Sequence[Spec]:
        """The types of the outputs that a run on these inputs is certain to have, or none."""
        if self.programs.disabled or not self.programs.is_due(self.graph):
            return ()
        self.require_weights()
        found = self.programs.find(self.graph, inputs, is_run=False)
        return () if isinstance(found, str) or found.program.has_assumptions else found.program.deliveries[0].specs

    def _loop(
        self, interpreter: Interpreter, node: Node, values: dict[Value, Datum], around: Trips
    ) -> Work[Sequence[Datum]]:
        """A loop that the eager tier has reached. It gets a program of its own if it can, else the orchestrator."""
        if interpreter.current.is_first and not (self.programs.disabled or self.programs.is_due(node)):
            results = yield from self._while_cheaper(interpreter, node, values, around)
            if results is not None:
                return results
        if self.programs.disabled is None:
            # A program trusts its inputs' checks no more than its own, but the first failure is the one to report.
            interpreter.backend.settle()
            inputs = interpreter.boundary.loop_inputs(node, values)
            if (outputs := (yield from self._compiled(interpreter.current, node, inputs, around))) is not None:
                given = iter(outputs)
                return [None if value is None else interpreter.boundary.computed(next(given)) for value in node.outputs]
            self.partitions.uncompilable.add(node.path)
        results = yield from Orchestrator(interpreter, node, values, around).run()
        assert results is not None
        return results

    def _while_cheaper(
        self, interpreter: Interpreter, node: Node, values: dict[Value, Datum], around: Trips
    ) -> Work[Sequence[Datum] | None]:
        """A loop's results from the orchestrator, or None if it makes so many trips that a program is to start over."""
        run = interpreter.current
        before = run.counters.trips, run.snapshots, run.draws.checkpoint()
        made = record.trips if (record := run.records.get(node.path)) else 0

        def has_program() -> bool:
            if isinstance(found := self.programs.find(node, interpreter.boundary.loop_inputs(node, values)), str):
                self.partitions.uncompilable.add(node.path)
            return not isinstance(found, str)

        patience = max(tiering.trips_worth_compiling(node) - made, 0)
        results = yield from Orchestrator(interpreter, node, values, around).run(patience, has_program)
        if results is None:
            run.counters.trips, run.snapshots, draws = before
            run.draws.rewind(draws)
        return results

    def _compiled(
        self,
        run: Run,
        unit: Unit,
        inputs: Sequence[Raw],
        around: Trips,
        bound: Mapping[int, Array] | None = None,
        may_be_eager: bool = True,
    ) -> Work[Any]:
        """A unit's outputs from a compiled program. Failing that: None, or for a graph perhaps the eager tier's."""
        programs, trips, snapshots = self.programs, run.counters.trips, run.snapshots
        # A run changes none of its inputs, so it can start again with another program.
        while programs.disabled is None:
            found = programs.find(unit, inputs) if run.profiler is None else self._timed(run, unit, inputs)
            if isinstance(found, str):
                if self.tier == "compiled" and isinstance(unit, Node):
                    inner = partitioning.named_node([unit], found) or unit
                    message = f"the loop '{unit.path}' cannot be compiled: {found}"
                    raise UnsupportedError(message, node=inner.path, loop=unit.path)
                break
            # Only an instance whose run has succeeded goes back, so none is ever found in an unknown state.
            instance = run.instances.pop(found, None)
            try:
                try:
                    instance = instance or found.instantiate()
                    outputs = yield from instance.run(run, inputs, around, bound)
                except BaseException:
                    if instance is not None:
                        instance.release()
                    with self.device.failures():
                        raise
            except BrokenAssumption as broken:
                programs.disprove(unit, broken.path)
            except OutOfMemoryError as error:
                may_start_again = instance is None or not instance.writes_to_input
                if may_start_again and programs.decline(unit, inputs, f"its program ran out of memory: {error}"):
                    run.counters.trips, run.snapshots = trips, snapshots
                    break
                if around:  # The eager tier adds its node.
                    raise
                raise run.located(RunError(f"{run.position}: {error}" if run.position else str(error))) from None
            except DeviceError as error:
                may_retry = programs.give_up(unit, found.program.strategy, error)
                if not may_retry or (instance is not None and instance.writes_to_input):
                    raise
            else:
                run.instances[found] = instance
                return outputs
            run.instances.clear()
            run.counters.trips, run.snapshots = trips, snapshots
        if may_be_eager and isinstance(unit, Graph):
            return (yield from self._without_program(run, unit, inputs))
        return None

    def _timed(self, run: Run, unit: Unit, inputs: Sequence[Raw]) -> Any:
        assert run.profiler is not None
        with run.profiler.compiling():
            found = self.programs.find(unit, inputs)
            return found if isinstance(found, str) else self.programs.timed(unit, found)


def _copy_to_bound(results: list[Raw], bound: Mapping[int, Array], outputs: Sequence[Value], device: Device) -> None:
    """Copy what a tier has not written in place, all in one launch, or nothing if one array does not fit."""
    missing = [index for index, array in bound.items() if results[index] is not array]
    for index in missing:
        result: Any = results[index]
        array = bound[index]
        found = "an empty optional" if result is None else "a sequence" if isinstance(result, list | dict) else None
        if found or (result.dtype, result.shape) != (array.dtype, array.shape):
            wanted, given = found or describe(result.dtype, result.shape), describe(array.dtype, array.shape)
            raise FeedError(f"out[{outputs[index].name!r}]: the output is {wanted}, but the array is {given}")
    if missing:
        device.helper.copy([results[index] for index in missing], [bound[index] for index in missing])
    for index in missing:
        results[index] = bound[index]
