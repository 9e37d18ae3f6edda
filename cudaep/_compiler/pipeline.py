"""The compiler's phases in their order: from a graph and the types of its inputs to a `Program`."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from cudaep._compiler import strategies
from cudaep._compiler.emit import persistent
from cudaep._compiler.emit.c.dialect import CDialect
from cudaep._compiler.emit.c.target import host_target
from cudaep._compiler.emit.cuda import staged
from cudaep._compiler.emit.cuda.staged import StagedCode
from cudaep._compiler.emit.persistent import PersistentCode
from cudaep._compiler.link import link
from cudaep._compiler.lower import bounds_checks, costs, libraries, memory, splitting
from cudaep._compiler.lower.fusion import fuse
from cudaep._compiler.lower.lowering import lower
from cudaep._compiler.lower.printer import format_lowered
from cudaep._compiler.lower.rows.parallelise import parallelise
from cudaep._compiler.lower.statements import Call, Lowered, every
from cudaep._compiler.program import Inputs, Known, Program, SequenceSpec, Spec, TensorSpec, UnionSpec
from cudaep._compiler.trace import forms, loops, views
from cudaep._compiler.trace.graphs import GraphTracer
from cudaep._compiler.trace.ir import InputDim, Op, traced
from cudaep._compiler.trace.printer import format_trace
from cudaep._compiler.trace.tracer import Tracer
from cudaep._compiler.typical import number_name
from cudaep._devices.meter import GPU_LIMIT
from cudaep._dtypes import INT64, DType
from cudaep._errors import UncompilableError
from cudaep._graph import Graph, Node, ValueType
from cudaep._primitives import Datum, Dim, ListSequence, RaggedSequence, StackedSequence, dims
from cudaep._primitives.backend import using


class Request(NamedTuple):
    """All that a program depends on, besides its graph."""

    specs: tuple[Spec, ...]
    machine: costs.Machine
    sizes: tuple[tuple[str, int], ...] = ()
    """Typical values of the run-time dimensions and of some integer inputs, which guide only layouts and launches."""
    disproved: frozenset[str] | None = frozenset()
    """The paths of the nodes whose assumptions have failed, and may not be made again. None stands for all."""
    is_timed: bool = False
    """Whether a persistent program times its own sections."""
    measured: tuple[tuple[str, str], ...] = ()
    """The outermost loops, by path, whose strategies are not left to their prices."""


class Planned(NamedTuple):
    """A graph as far as it is independent of the dialect: traced, lowered, fused, and given memory."""

    lowered: Lowered
    schedule: strategies.Schedule
    inputs: Inputs
    listing: str

    @property
    def strategy(self) -> str:
        return self.schedule.strategy

    @property
    def memory(self) -> memory.Memory:
        return self.schedule.memory_in_loops


class _Inputs:
    """The traced values that stand for a graph's inputs."""

    def __init__(self, tracer: Tracer, sizes: Mapping[str, int]) -> None:
        self._builder, self._sizes = tracer.builder, sizes
        self.count = 0
        self.resized: set[int] = set()
        self.dimensions: dict[str, Op] = {}

    def make(self, spec: Spec) -> Datum:
        if isinstance(spec, Known):
            return self._builder.constant(spec.value)
        if isinstance(spec, SequenceSpec):
            items = list(map(self._tensor, spec.items))
            if spec.ragged:
                return RaggedSequence(items[0], items[1], spec.ragged)
            return StackedSequence(items[0]) if spec.stacked else ListSequence(spec.dtype, items)
        assert not isinstance(spec, UnionSpec)
        return None if spec is None else self._tensor(spec)

    def _tensor(self, spec: TensorSpec) -> Op:
        shape = tuple(self._dim(dim, axis) for axis, dim in enumerate(spec.shape))
        op = self._builder.append(Op("input", (), self.count, spec.dtype, shape))
        self.resized |= {self.count} if op.dims else set()
        self.count += 1
        if op.count == 0:
            return views.empty(self._builder, op.dtype, shape)
        # One element is loaded once, at the start: it may lie in pinned host memory, as M and the condition do.
        return views.pack(self._builder, views.elements(self._builder, op), shape) if op.count == 1 else op

    def _dim(self, dim: int | str, axis: int) -> Dim:
        if isinstance(dim, int):
            return dim
        if dim not in self.dimensions:
            op = Op("input_dim", (), InputDim(self.count, axis, self._sizes[dim]), INT64, ())
            self.dimensions[dim] = self._builder.declare(op, self._builder.root)
        return self.dimensions[dim].as_dim((0, dims.MAX_EXTENT))


@np.errstate(all="ignore")
def translate(graph: Graph, request: Request) -> Program:
    """A graph's program, or an `UncompilableError`. A fault that is certain is compiled, to be raised when reached."""
    lowered, schedule, inputs, listing = planned(graph, request)
    code: PersistentCode | StagedCode
    try:
        if schedule.strategy == "staged":
            code = staged.emit(lowered, request.machine.multiprocessors)
        else:
            code = persistent.emit(
                lowered, schedule.memory, schedule.kernels, inputs.count, schedule.price, request.is_timed
            )
        return link(schedule.strategy, code, lowered, schedule.memory, inputs, listing, schedule.chosen)
    finally:
        lowered.constants.clear()  # The emitters are in cycles, which must not keep the weights.


def planned(graph: Graph, request: Request) -> Planned:
    """The phases before `emit`."""
    specs, machine, sizes, disproved, _, measured = request

    def may_assume(path: str) -> bool:
        return disproved is not None and path not in disproved

    tracer = Tracer(may_assume, machine.memory_limit, machine.is_gpu)
    inputs = _Inputs(tracer, typical := dict(sizes))
    with _tracing(tracer):
        given = list(map(inputs.make, specs))
        results = GraphTracer(tracer).graph(graph, given) or []
        trace = format_trace(tracer.builder.root, forms.all_leaves(results))
        parameters = list(inputs.dimensions.values())
        numbers = {traced(x): typical[number_name(k)] for k, x in enumerate(given) if number_name(k) in typical}
        lowered = lower(tracer.builder.root, parameters, results, machine.is_gpu, numbers)
    bounds_checks.eliminate(lowered.block, may_assume)
    fuse(lowered.block)
    parallelise(lowered, machine, may_assume)
    if machine.is_gpu:
        splitting.split(lowered.block)
        libraries.round_in_calls(lowered.block)
        schedule = strategies.choose(lowered, machine, inputs.count, dict(measured))
    else:
        target = host_target()
        if any(isinstance(x, Call) for x in every(lowered.block)):
            target = target._replace(cycles_worth_threads=costs.CYCLES_WORTH_BUSY_THREADS)
        schedule = strategies.on_cpu(lowered, machine, CDialect(target))
    lowered.shareable = memory.shareable(lowered.block)
    packed = {k: x for k, x in enumerate(specs) if isinstance(x, SequenceSpec) and (x.stacked or x.ragged)}
    dimensions = tuple((op.detail.position, op.detail.axis) for op in parameters)
    taken = Inputs(inputs.count, packed, frozenset(inputs.resized), dimensions)
    used = ", then ".join(f"'{x}'" for x in [x.strategy for x in schedule.kernels] or ["staged"])
    listing = (
        f"Traced:\n{trace}\nLowered, for the strategy {used}:\n{format_lowered(lowered, schedule.memory_in_loops)}"
    )
    return Planned(lowered, schedule, taken, listing)


@contextmanager
def _tracing(tracer: Tracer) -> Iterator[None]:
    try:
        with using(tracer):
            yield
    finally:
        tracer.builder.release()


@np.errstate(all="ignore")
def infer_outputs(graph: Graph, specs: Sequence[Spec]) -> list[ValueType | None]:
    """The types of a graph's outputs for any inputs of these types, or None for one that is not sure to be a tensor."""
    tracer = Tracer(lambda _: False, GPU_LIMIT)
    inputs = _Inputs(tracer, collections.defaultdict(lambda: 1))
    with _tracing(tracer):
        try:
            results = GraphTracer(tracer).graph(graph, list(map(inputs.make, specs)))
        except (UncompilableError, RecursionError):
            results = None
        return [
            ValueType(dtype=x.dtype, shape=tuple(n if isinstance(n, int) else None for n in x.shape))
            if isinstance(x, Op)
            else None
            for x in results or [None] * len(graph.outputs)
        ]


def infer_rows(node: Node, specs: Sequence[Spec], *vaguer: Sequence[Spec]) -> list[tuple[DType, tuple[int, ...]]]:
    """The rows that a loop's first trip would give, without running it. `specs` are for `node.reads`.

    The `vaguer` ones are tried if that trip would fault, as on an index that is why the loop does not run.
    """
    tracer = Tracer(lambda _: True, GPU_LIMIT)
    inputs, graphs = _Inputs(tracer, {}), GraphTracer(tracer)
    with _tracing(tracer):
        graphs.values.update(zip(node.reads, map(inputs.make, specs), strict=True))
        model = graphs.iteration(node, [None if value is None else graphs.values[value] for value in node.inputs])
        try:
            number, body = traced(inputs.make(TensorSpec(INT64, ()))).as_dim((0, 2**48)), partial(graphs.trip, model)
            rows = loops.rows_of_first(tracer.builder, body(number, [*model.state]), body, model.state)
        except UncompilableError:
            rows = None
    if rows is None and vaguer:
        return infer_rows(node, *vaguer)
    known = [row if isinstance(row, Op) else None for row in rows or ()]
    return [model.row_after_no_trips(k, known[k] if known else None) for k in range(len(model.scan_outputs))]
