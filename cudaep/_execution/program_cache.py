"""`ProgramCache`, which finds a loaded program for a graph or a loop and its inputs, and compiles one if it must."""

from __future__ import annotations

import functools
import math
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from cudaep._compiler import Program, Request, Spec, typical_numbers
from cudaep._devices import CudaDevice, Device, NoCompilerError, OutOfMemoryError, cancellation
from cudaep._devices.forking import cached_property
from cudaep._errors import DeviceError, Error, FeedError, StoppedError, UncompilableError
from cudaep._execution import measuring, tiering
from cudaep._execution.compiled import Executable, LaunchLimits, load, self_test
from cudaep._execution.compiled.loading import machine_of
from cudaep._execution.input_history import InputHistory
from cudaep._execution.partitioning import Partition
from cudaep._execution.patterns import Pattern
from cudaep._execution.program_files import ProgramFiles
from cudaep._execution.run import Run
from cudaep._execution.values import Raw, RawSequence, spec_of
from cudaep._execution.weights import Weights
from cudaep._graph import Fused, Graph, Map, Model, Node, Value

LAUNCHES = ("block", "grid", "staged")

Unit: TypeAlias = Graph | Node
"""A unit of compilation: the whole graph or, where that cannot be compiled, a `Partition` or one whole loop."""

Decision: TypeAlias = Program | str
"""A unit's program, or why it has none."""

_MOST_PROGRAMS = 12
"""For one unit, under "auto". Compiling more would cost more than it saves."""

_MOST_PROGRAMS_OF_PARTITION = 6

_MOST_REMEMBERED = 1024
_MOST_DISPROVED = 4
"""After so many nodes' assumptions have failed, none is made, which bounds the recompilations."""

_SLOWER = "cudaep runs eagerly, which is much slower"


@dataclass
class _Variants:
    """A unit's programs, and the inputs that each serves."""

    allowance: float
    """How many more may be compiled."""
    is_optional: bool = False
    """Whether the unit starts eagerly. Then no run that the eager tier could finish may fail for a program's sake."""
    by_inputs: dict[Hashable, Executable | str] = field(default_factory=dict)
    by_specs: dict[tuple[Spec, ...], Executable | str] = field(default_factory=dict)
    requests: dict[Executable, Request] = field(default_factory=dict)
    timed: dict[Executable, Executable] = field(default_factory=dict)
    unmeasured: set[Executable] = field(default_factory=set)
    """The programs that have rivals, and have yet to be run."""
    history: InputHistory = field(default_factory=InputHistory)
    disproved: frozenset[str] = frozenset()
    decision: Decision | None = None
    """That of the latest run that reached the unit."""
    unserved: Hashable = None
    """The latest inputs for which there was no program with run-time sizes."""
    latest: tuple[Pattern, Executable] | None = None
    """The program with run-time sizes that was last chosen, which new sizes most likely fit too."""

    def remember(self, key: Hashable, found: Executable | str) -> Executable | str:
        if len(self.by_inputs) >= _MOST_REMEMBERED:
            self.by_inputs.clear()
        self.by_inputs[key] = found
        return found

    def clear(self) -> None:
        self.allowance += len(self.by_specs)
        self.latest = None
        self.by_inputs, self.by_specs, self.requests, self.timed, self.unmeasured = {}, {}, {}, {}, set()

    def replace(self, old: Executable, new: Executable) -> None:
        self.by_inputs = {key: new if x is old else x for key, x in self.by_inputs.items()}
        self.by_specs = {key: new if x is old else x for key, x in self.by_specs.items()}
        self.latest = None
        del self.requests[old]


class ProgramCache:
    """A session's programs, in memory and on disk, under the best launch strategy that works on its device."""

    def __init__(self, model: Model, device: Device, weights: Weights, tier: str, launch: str) -> None:
        self._device, self._weights = device, weights
        self._files = ProgramFiles(model, weights)
        self._strategies = _strategies_of(device, launch)
        self._may_fall_back = tier == launch == "auto"
        self._most_programs = _MOST_PROGRAMS if tier == "auto" else math.inf
        self._starts_eagerly = tier == "auto" and not tiering.is_mostly_loops(model.graph)
        # The programs of a watched copy of the graph go with that copy.
        self._units: weakref.WeakKeyDictionary[Unit, _Variants] = weakref.WeakKeyDictionary()
        self._graph, self._of_graph = model.graph, self._variants(model.graph)
        self._verdicts: dict[str, str] = {}
        """The latest measured strategy of each loop, which a watched copy of the graph follows."""
        self._short_timeout = 0.0
        """Compiling has not fitted into a timeout of about this length."""
        self.chooses = launch == "auto"
        """Whether the strategies are left to prices and measurements."""
        self.limits = LaunchLimits()
        self.disabled = "the session was made with tier='eager'" if tier == "eager" else None
        """Why nothing is compiled, if that is so."""

    def is_due(self, unit: Unit) -> bool:
        """Whether a graph is past its eager first run, or needs none. For a loop: whether it has been offered here."""
        variants = self._of_graph if unit is self._graph else self._variants(unit)
        return variants.decision is not None or not (variants.is_optional or isinstance(unit, Node))

    def expect_changes(self, inputs: Sequence[Raw]) -> None:
        """Give the graph's first program a run-time size for each dimension that the model leaves open."""
        self._variants(self._graph).history.expect_changes(self._graph, inputs)

    def see(self, graph: Graph, inputs: Sequence[Raw]) -> bool:
        """Note a first run's inputs, so that what changes in the second is a variable from the start.

        The answer is whether the run is to be eager. A large model's need not be, if its program is in the code cache.
        """
        variants, is_large = self._variants(graph), self._files.is_large
        variants.decision = tiering.FIRST_RUN
        if is_large:
            variants.history.expect_changes(graph, inputs)
        try:
            specs, sizes = variants.history.generalised(list(map(spec_of, inputs)), graph, is_stepped=True)
        except UncompilableError:
            return True
        request = Request(specs, machine_of(self._device, self._strategies), tuple(sizes.items()))
        return not (is_large and self.disabled is None and self._files.has_program(graph, request))

    def find(self, unit: Unit, inputs: Sequence[Raw], is_run: bool = True) -> Executable | str:
        """The program for these inputs, or why there is none."""
        variants = self._of_graph if unit is self._graph else self._variants(unit)  # A weak lookup is slow.
        try:
            key = _keys(inputs)
            found = variants.by_inputs.get(key) or self._add(unit, variants, key, inputs, is_run)
        except UncompilableError as error:
            found = str(error)
        if is_run:
            if variants.unmeasured and isinstance(found, Executable) and found in variants.unmeasured:
                found = self._measured(unit, variants, found, inputs)
            variants.decision = found if isinstance(found, str) else found.program
        return found

    def decision(self, unit: Unit) -> Decision | None:
        """What a unit got in the latest run that reached it."""
        return variants.decision if (variants := self._units.get(unit)) else None

    def decisions(self) -> dict[Unit, Decision]:
        """What each unit of the model's own graph got in the latest run that reached it."""
        units: list[Unit] = [self._graph, *(node for node in self._graph.walk() if node.subgraphs)]
        return {unit: found for unit in units if (found := self.decision(unit)) is not None}

    def preview(self, graph: Graph, specs: Sequence[Spec], sizes: Mapping[str, int]) -> Decision:
        """What inputs of these types would get. `sizes` are typical of the dimensions that are only named."""
        # No run would use a program with such dimensions, so it is not kept.
        variants = _Variants(1) if sizes else self._variants(graph)
        found = self._variant(graph, variants, tuple(specs), sizes)
        return found if isinstance(found, str) else found.program

    def timed(self, unit: Unit, executable: Executable) -> Executable:
        """What runs in a program's place under a profiler. A staged one stays as it is, since the host times it."""
        variants = self._units[unit]
        if executable.program.strategy != "staged" and executable not in variants.timed:
            with _compiling(), self._device.failures():
                program = self._files.program(_as_graph(unit), variants.requests[executable]._replace(is_timed=True))
                variants.timed[executable] = self._load(unit, program)
        return variants.timed.get(executable, executable)

    def disprove(self, unit: Unit, path: str) -> None:
        """Drop a unit's programs, since an assumption of the node at `path` has failed."""
        self._units[unit].disproved |= {path}
        self._units[unit].clear()

    def decline(self, unit: Unit, inputs: Sequence[Raw], reason: str) -> bool:
        """Leave inputs of these types to the eager tier from now on, if the unit's programs are optional."""
        variants = self._units[unit]
        if variants.is_optional:
            variants.decision = reason
            variants.remember(_keys(inputs), reason)
        return variants.is_optional

    def give_up(self, unit: Unit, strategy: str, error: DeviceError) -> bool:
        """Drop a unit's programs, since a launch has failed, and say whether something else may work."""
        self._units[unit].clear()
        try:
            return self._abandon(strategy, error) or self._fall_back(error, everywhere=True)
        except DeviceError as last:
            if not self._fall_back(last, everywhere=True):
                raise
        return True

    def _variants(self, unit: Unit) -> _Variants:
        return self._units.get(unit) or self._units.setdefault(unit, self._new_variants(unit))

    def _new_variants(self, unit: Unit) -> _Variants:
        if isinstance(unit, Partition):
            return _Variants(_MOST_PROGRAMS_OF_PARTITION, is_optional=True)
        is_repeated = isinstance(unit, Node) or any(isinstance(node, Map) for node in unit.nodes)
        return _Variants(self._most_programs, is_optional=self._starts_eagerly and not is_repeated)

    def _add(
        self, unit: Unit, variants: _Variants, key: tuple[Hashable, ...], inputs: Sequence[Raw], is_run: bool
    ) -> Executable | str:
        if variants.latest is not None and variants.latest[0].matches(key):
            return variants.remember(key, variants.latest[1])
        exact = list(map(spec_of, inputs))
        specs, sizes = variants.history.generalised(exact, _as_graph(unit), is_stepped=variants.is_optional)
        numbers = (
            typical_numbers(_as_graph(unit), inputs) if self._device.is_gpu and specs not in variants.by_specs else {}
        )
        found = self._variant(unit, variants, specs, sizes | numbers)
        if variants.history.settle_guesses(have_compiled=not isinstance(found, str)):
            return self._add(unit, variants, key, inputs, is_run)
        if isinstance(found, Executable):
            variants.latest = (Pattern(specs), found) if sizes else None
            return variants.remember(key, found)
        if sizes and variants.is_optional and key != variants.unserved:
            # A program for these sizes alone is wasted unless they stay.
            variants.unserved = key if is_run else variants.unserved
            return found
        # Some graphs branch on a dimension in a way that only a constant can settle.
        return variants.remember(key, self._variant(unit, variants, tuple(exact), {}))

    def _variant(
        self, unit: Unit, variants: _Variants, specs: tuple[Spec, ...], sizes: Mapping[str, int]
    ) -> Executable | str:
        if specs not in variants.by_specs:
            if variants.allowance <= 0:
                return "its inputs keep changing in ways that each need a program of their own"
            with _compiling(), self._sparing_timeout(variants):
                variants.by_specs[specs] = self._attempt(unit, variants, specs, sizes)
            variants.allowance -= 1
        return variants.by_specs[specs]

    @contextmanager
    def _sparing_timeout(self, variants: _Variants) -> Iterator[None]:
        """A compilation that, if it is optional, leaves half of the run's time for the eager tier."""
        run = cancellation.current_run.get()
        if not (variants.is_optional and isinstance(run, Run) and run.timeout):
            yield
            return
        if run.timeout > self._short_timeout:
            try:
                with run.half_of_time():
                    yield
                return
            except StoppedError:
                run.poll(is_compiling=True)
                self._short_timeout = 2 * run.timeout
        raise UncompilableError(f"compiling it takes more than half of timeout={run.timeout:g} s")

    def _attempt(
        self, unit: Unit, variants: _Variants, specs: tuple[Spec, ...], sizes: Mapping[str, int]
    ) -> Executable | str:
        """A new program, or why there is none if the eager tier may take over."""
        try:
            return self._compile(unit, variants, specs, sizes)
        except UncompilableError as error:
            return str(error)
        except RecursionError:
            return "its expressions are nested too deeply"
        except DeviceError as error:
            is_too_large = variants.is_optional and isinstance(error, OutOfMemoryError)
            if not (is_too_large or self._fall_back(error, everywhere=isinstance(error, NoCompilerError))):
                raise
            return str(error)
        except Exception as error:
            if isinstance(error, Error | Warning) or not variants.is_optional:
                raise
            reason = f"the compiler failed with {error!r}"
            _warn_once(f"{_SLOWER}: {reason}")
            return reason

    def _compile(
        self, unit: Unit, variants: _Variants, specs: tuple[Spec, ...], sizes: Mapping[str, int]
    ) -> Executable:
        """A loaded program under the first strategy that works, or a `DeviceError`."""
        device = self._device
        disproved = variants.disproved if len(variants.disproved) < _MOST_DISPROVED else None
        while True:
            request = Request(specs, machine_of(device, self._strategies), tuple(sizes.items()), disproved)
            if not self._is_own(unit):
                request = request._replace(
                    measured=tuple(x for x in self._verdicts.items() if x[1] in self._strategies)
                )
            program = self._files.program(_as_graph(unit), request)
            is_open = self._is_own(unit) and measuring.has_rivals(program)
            if is_open and isinstance(device, CudaDevice) and (verdict := measuring.stored(device, program, request)):
                self._verdicts.update(verdict)
                request, is_open = request._replace(measured=verdict), False
                program = self._files.program(_as_graph(unit), request)
            suspect = program.strategy
            try:
                with device.failures():
                    # The program's main strategy comes last, and so is blamed if the program does not load.
                    for suspect in reversed(program.strategies):
                        self._require_pass(suspect)
                    executable = self._load(unit, program)
            except DeviceError as error:
                if not self._abandon(suspect, error):
                    raise
            else:
                variants.requests[executable] = request
                variants.unmeasured |= {executable} if is_open else set()
                return executable

    def _require_pass(self, strategy: str) -> None:
        if isinstance(self._device, CudaDevice):
            self_test.require_pass(self._device, strategy)

    def _is_own(self, unit: Unit) -> bool:
        """Whether a unit is the model's, and no copy with watches or checks."""
        return unit is self._graph or any(unit is node for node in self._graph.walk())

    def _measured(self, unit: Unit, variants: _Variants, priced: Executable, inputs: Sequence[Raw]) -> Executable:
        """The program for a priced one's first run and all later ones, so that equal inputs give equal bits."""
        request = variants.requests[priced]

        @functools.cache
        def load(verdict: measuring.Verdict) -> Executable:
            program = self._files.program(_as_graph(unit), request._replace(measured=verdict))
            with self._device.failures():
                for strategy in program.strategies:
                    self._require_pass(strategy)
                return self._load(unit, program)

        best = priced
        with _compiling(), suppress(DeviceError):
            if verdict := measuring.measure(priced, request, inputs, load):
                variants.replace(priced, best := load(verdict))
                variants.requests[best] = request._replace(measured=verdict)
                self._verdicts.update(verdict)
        variants.unmeasured.remove(priced)
        return best

    def _load(self, unit: Unit, program: Program) -> Executable:
        inside = self._readings(_as_graph(unit))
        read_elsewhere = {array for array, count in inside.items() if self._all_readings[array] > count}
        constants = [self._weights.laid_out(constant, read_elsewhere) for constant in program.constants]
        return load(program, self._device, constants, self.limits)

    @cached_property
    def _arrays(self) -> dict[Value, int]:
        return {value: id(array) for value, array in self._graph.all_constants().items()}

    @cached_property
    def _all_readings(self) -> Counter[int]:
        return self._readings(self._graph)

    def _readings(self, graph: Graph) -> Counter[int]:
        """How often the model's own nodes in a graph read each of its arrays, by the array's `id`."""
        values = (value for node in graph.walk() if type(node) in (Node, Fused) for value in node.inputs)
        return Counter(self._arrays[value] for value in values if value in self._arrays)

    def _abandon(self, strategy: str, error: DeviceError) -> bool:
        """Leave a strategy that has failed to the others, unless they would fare no better. The last one raises."""
        if isinstance(error, OutOfMemoryError | NoCompilerError) or strategy == "c":
            return False
        if self._strategies == (strategy,):
            raise DeviceError(f"launch strategy '{strategy}' cannot be used: {error}") from error
        if strategy in self._strategies:
            self._strategies = tuple(other for other in self._strategies if other != strategy)
            _warn_once(f"cudaep will not use the launch strategy '{strategy}', and tries the next: {error}")
        return True

    def _fall_back(self, error: DeviceError, everywhere: bool) -> bool:
        """Leave the work to the eager tier, unless the caller has asked for something else."""
        if not self._may_fall_back or isinstance(error, OutOfMemoryError):
            return False
        if everywhere:
            self.disabled = str(error)
        _warn_once(f"{_SLOWER}: {error}")
        return True


def _keys(inputs: Sequence[Raw]) -> tuple[Hashable, ...]:
    # A plain tuple equals a `TensorSpec`, and is made in a third of the time.
    return tuple([(x.dtype, x.shape) if type(x) is np.ndarray else _key(x) for x in inputs])


def _strategies_of(device: Device, launch: str) -> tuple[str, ...]:
    if not isinstance(device, CudaDevice):
        if launch != "auto":
            raise FeedError(f"launch={launch!r} chooses among CUDA's strategies, but the device is {device.name}")
        return ("c",)
    usable = tuple(x for x in LAUNCHES if x != "grid" or device.properties.supports_cooperative)
    if launch not in ("auto", *usable):
        raise DeviceError(f"launch='grid' needs cooperative launches, which {device.properties.model} lacks")
    return usable if launch == "auto" else (launch,)


def _key(raw: Raw) -> Hashable:
    if isinstance(raw, RawSequence):
        shapes = [x.shape for x in raw]
        return raw.dtype, len(raw), tuple(shapes[:1] if len(set(shapes)) == 1 else shapes)
    return spec_of(raw)


def _as_graph(unit: Unit) -> Graph:
    if isinstance(unit, Graph):
        return unit
    return Graph(tuple(unit.reads), tuple(value for value in unit.outputs if value is not None), (unit,))


@contextmanager
def _compiling() -> Iterator[None]:
    start = time.monotonic()
    try:
        yield
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("cudaep was compiling the model")
        raise
    if isinstance(run := cancellation.current_run.get(), Run):
        run.compiling_seconds += time.monotonic() - start


_warned: set[str] = set()


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)
