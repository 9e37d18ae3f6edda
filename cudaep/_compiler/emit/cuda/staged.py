"""A program as one kernel for each stage, and the steps by which the host launches them.

Counters and shapes that need no data are the host's variables, and reach kernels as arguments. Every other variable
has a slot in `state`, an array on the device. A failed check writes its number to slot 0, after which no kernel acts.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cudaep._compiler.emit.cuda.dialect import CudaDialect
from cudaep._compiler.emit.dialect import Barrier, Parameters
from cudaep._compiler.emit.functions import Functions
from cudaep._compiler.emit.nest import Lines, Nest, braced
from cudaep._compiler.emit.scalars import type_name
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import Buffer, Expr, Variable, variables_of, walk
from cudaep._devices import cancellation
from cudaep._dtypes import FLOATS
from cudaep._primitives import Dim

_MOST_ARGUMENTS = 400
"""Older drivers allow a kernel 4 KiB of parameters."""

_NOT_IN_NUMPY = frozenset({"fma", "bit_cast", "order_key", "if_less"})
"""The operations of expressions that are no elementwise primitive, and so have no eager rule."""


@dataclass(eq=False)
class Launch(s.Statement):
    """The step of a staged program that runs a kernel.

    The kernel takes `state`, the workspace if it `uses_workspace`, and then the `arguments`. A variable that is the
    device's is passed as the address of its slot. The host may repeat the kernel's `assignments`, to learn their
    results without waiting.
    """

    kernel: str
    arguments: Sequence[Buffer | Variable]
    threads: Dim
    results: Sequence[Variable] = ()
    assignments: Sequence[s.Assign] = ()
    uses_workspace: bool = False
    has_checks: bool = False
    kind: str = "stage"


@dataclass(eq=False)
class LibraryCall(s.Statement):
    """A call that the host makes, with the launch of its fallback."""

    call: s.Call
    fallback: Launch


class StagedCode(NamedTuple):
    """A staged program as it is emitted, before linking.

    `steps` are launches, and statements for the host. A fault's details follow the variables in `state`.
    """

    prelude: str
    kernels: dict[str, str]
    steps: s.Block
    on_host: set[Variable]
    slots: dict[Variable, int]
    state_size: int
    checks: list[s.Check]
    checked_on_device: set[Variable]
    """The variables in the conditions of `checks`."""


def emit(lowered: s.Lowered, multiprocessors: int) -> StagedCode:
    """The kernels and the steps of a lowered program."""
    return _Emitter(lowered, multiprocessors).emit()


@dataclass
class _ScalarRun:
    """Scalar statements for the device that follow each other, and so share one launch of one thread."""

    statements: list[s.Statement] = field(default_factory=list)
    reads: set[s.Resource] = field(default_factory=set)
    has_checks: bool = False


class _Emitter:
    """One walk over a lowered program, which gathers its kernels."""

    def __init__(self, lowered: s.Lowered, multiprocessors: int) -> None:
        self._lowered, self._dialect = lowered, CudaDialect("staged", multiprocessors=multiprocessors)
        self._functions = Functions(self._dialect)
        self._on_host = host_variables(lowered)
        self._slots = {
            scalar: k
            for k, scalar in enumerate((scalar for scalar in lowered.variables() if scalar not in self._on_host), 1)
        }
        self._kernels: dict[str, str] = {}
        self._checks: list[s.Check] = []

    def emit(self) -> StagedCode:
        steps = self._block(self._lowered.block)
        prelude = "\n".join([*self._dialect.prelude(0), *self._functions.headers.values()])
        size = 1 + len(self._slots) + max((len(check.reported) for check in self._checks), default=0)
        checked = set(variables_of(check.condition for check in self._checks))
        return StagedCode(prelude, self._kernels, steps, self._on_host, self._slots, size, self._checks, checked)

    def _block(self, block: s.Block) -> s.Block:
        steps: s.Block = []
        run = _ScalarRun()
        for statement in (part for whole in block for part in self._divided(whole)):
            cancellation.poll()
            on_device = self._is_device_scalar(statement)
            if run.statements and (len(run.reads) > _MOST_ARGUMENTS if on_device else _ends_run(statement, run)):
                steps.append(self._scalars(run))
                run = _ScalarRun()
            if on_device:
                run.statements.append(statement)
                run.has_checks |= isinstance(statement, s.Guard)
                run.reads |= {x for x in statement.reads | statement.writes if x not in self._slots}
            elif not (isinstance(statement, s.Reserve) and statement.buffer.size is not None):
                steps.append(self._step(statement))
        return [*steps, self._scalars(run)] if run.statements else steps

    def _divided(self, statement: s.Statement) -> list[s.Statement]:
        """A statement, or an assignment's parts.

        The device's part of an assignment goes first, as it may read what the host's part changes.
        """
        if not isinstance(statement, s.Assign):
            return [statement]
        parts = [
            [pair for pair in statement.pairs if (pair[0] in self._on_host) == on_host] for on_host in (False, True)
        ]
        return [s.Assign(*zip(*part, strict=True), origins=statement.origins) for part in parts if part]

    def _is_device_scalar(self, statement: s.Statement) -> bool:
        if isinstance(statement, s.Assign):
            return statement.targets[0] not in self._on_host
        if isinstance(statement, s.Guard):
            return not variables_in(statement.expressions) <= self._on_host
        return isinstance(statement, s.Stage) and s.is_scalar(statement)

    def _step(self, statement: s.Statement) -> s.Statement:
        match statement:
            case s.Parallel():
                return self._stage(statement)
            case s.Call():
                return LibraryCall(statement, self._stage(statement.fallback))
            case s.While():
                return replace(statement, body=self._block(statement.body))
            case s.If():
                return s.If(statement.condition, list(map(self._block, statement.arms)))
        return statement

    def _kernel(
        self,
        used: Parameters,
        body: Lines,
        result: Variable | None = None,
        uses_workspace: bool = False,
    ) -> tuple[str, list[Buffer | Variable]]:
        """The name of the kernel around `body`, and its arguments."""
        parameters = ["long long *state", *(["long long *workspace"] if uses_workspace else []), *used.pointers]
        start, sources = ["if (*state) return;"], self._functions.sources
        for scalar, name in used.scalars.items():
            parameters.append(f"{type_name(scalar.dtype)} {name if scalar in self._on_host else f'*at_{name}'}")
            start += [] if scalar in self._on_host else [f"const {type_name(scalar.dtype)} {name} = *at_{name};"]
        parameters += [f"{type_name(result.dtype)} *result"] if result is not None else []
        name = self._functions.define(
            lambda name: braced(f"{self._dialect.kernel} {name}({', '.join(parameters)})", start + body), "kernel"
        )
        self._kernels[name] = sources[name]
        return name, [*used.buffers, *used.scalars, *([] if result is None else [result])]

    def _stage(self, stage: s.Parallel) -> Launch:
        used = Parameters(self._dialect)
        code = self._functions.code(stage, used)
        body, mapping = code.body, code.mapping
        assert mapping is not None
        results = [x for x in stage.kills if isinstance(x, Variable)]
        uses_workspace = mapping.ends_with == Barrier.GRID
        name, arguments = self._kernel(used, body, results[0] if results else None, uses_workspace)
        threads = 1 if mapping.single_block else mapping.threads
        return Launch(name, arguments, threads, results, uses_workspace=uses_workspace, origins=stage.origins)

    def _scalars(self, run: _ScalarRun) -> Launch:
        used = Parameters(self._dialect)
        writer = used.writer.with_variables(
            lambda scalar: (
                f"(*({type_name(scalar.dtype)} *)(state + {self._slots[scalar]}))"
                if scalar in self._slots
                else used.variable(scalar)
            )
        )
        body = ["if (!IS_LEADER) return;"]
        for statement in run.statements:
            if isinstance(statement, s.Assign):
                body.append(writer.at({}).assignment(statement.targets, statement.values))
            elif isinstance(statement, s.Stage):
                body += braced("", Nest(statement, writer).point())
            elif isinstance(statement, s.Guard):
                self._checks.append(check := statement.check)
                details = enumerate(check.reported, 1 + len(self._slots))
                report = [f"state[{slot}] = {writer.dim(dim)};" for slot, dim in details]
                body += braced(
                    f"if (!{writer.dim(check.condition)})", [*report, f"*state = {len(self._checks)};", "return;"]
                )
        assignments = [statement for statement in run.statements if isinstance(statement, s.Assign)]
        kernel, origins = self._kernel(used, body), s.origins_of(run.statements)
        return Launch(*kernel, 1, assignments=assignments, has_checks=run.has_checks, kind="scalars", origins=origins)


def _ends_run(statement: s.Statement, run: _ScalarRun) -> bool:
    """Whether the run must be launched before the host does `statement`."""
    if isinstance(statement, s.Assign):
        return not run.reads.isdisjoint(statement.targets)
    if isinstance(statement, s.Guard):
        return run.has_checks  # Faults are reported in their order.
    return not (isinstance(statement, s.Reserve) and statement.buffer.size is not None)


def variables_in(values: Iterable[Expr]) -> set[Variable]:
    """The variables that some expressions read."""
    return {x for x in s.read_by(walk(values)) if isinstance(x, Variable)}


def may_repeat(value: Expr) -> bool:
    """Whether the host can compute a kernel's value for itself, once it knows the variables in it."""
    return all(node.op != "load" and node.op not in _NOT_IN_NUMPY for node in walk([value]))


def _needs_device(value: Expr) -> bool:
    """Whether it reads data, or has an operation that the host lacks.

    An integer feed of one element, such as M, is no data: the host has it, or fetches it once.
    """
    nodes = walk([value])
    if any(node.op in _NOT_IN_NUMPY for node in nodes):
        return True
    buffers = (node.data[0] for node in nodes if node.op == "load")
    return any(x.kind != "input" or x.dtype in FLOATS or x.size != x.dtype.itemsize for x in buffers)


def host_variables(lowered: s.Lowered) -> set[Variable]:
    """The variables that the host keeps: those that need no data, such as counters and shapes."""
    needs: dict[Variable, set[Variable]] = defaultdict(set)
    readers: dict[Variable, set[Variable]] = defaultdict(set)
    from_data = set()
    for statement in s.every(lowered.block):
        if isinstance(statement, s.Assign):
            for target, value in statement.pairs:
                from_data |= {target} if _needs_device(value) else set()
                for source in variables_in([value]):
                    needs[target].add(source)
                    readers[source].add(target)
        else:
            from_data |= {x for x in statement.kills if isinstance(x, Variable)}
    computable = set(lowered.variables()) - _reached(from_data, readers)
    # Float arithmetic belongs on the device, unless it is only an exporter's way to compare counters.
    return _reached({scalar for scalar in computable if scalar.dtype not in FLOATS}, needs)


def wanted_on_host(steps: s.Block) -> set[Variable]:
    """What the host's own steps read, and what that is computed from."""
    needs: dict[Variable, set[Variable]] = defaultdict(set)
    for assignment in (
        assignment for step in s.every(steps) if isinstance(step, Launch) for assignment in step.assignments
    ):
        for target, value in assignment.pairs:
            needs[target] |= variables_in([value])
    return _reached(variables_in(x for step in s.every(steps) for x in step.expressions), needs)


def _reached(start: Iterable[Variable], edges: dict[Variable, set[Variable]]) -> set[Variable]:
    found, pending = set(), list(start)
    while pending:
        if (scalar := pending.pop()) not in found:
            found.add(scalar)
            pending += edges.get(scalar, ())
    return found
