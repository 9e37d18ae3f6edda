"""A program as one kernel for each stage, and the steps by which the orchestrator launches them.

Counters and shapes that need no data are the host's variables, and reach kernels as arguments. Every other variable
has a slot in `state`, an array on the device. A failed check writes its number to slot 0, after which no kernel acts.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cudaep._compiler.emit.contraction import contraction, gemm
from cudaep._compiler.emit.cuda.dialect import CudaDialect
from cudaep._compiler.emit.cuda.launch import Launch
from cudaep._compiler.emit.cuda.residence import host_variables, variables_in
from cudaep._compiler.emit.dialect import Barrier
from cudaep._compiler.emit.functions import Functions, Parameters
from cudaep._compiler.emit.nest import Lines, Nest, braced
from cudaep._compiler.emit.scalars import type_name
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import Buffer
from cudaep._compiler.lower.memory import Memory
from cudaep._compiler.trace.ir import Check, Op, sources

_MOST_ARGUMENTS = 400
"""Older drivers allow a kernel 4 KiB of parameters."""


class Staged(NamedTuple):
    """`steps` are launches, and statements for the host. A fault's details follow the variables in `state`."""

    source: str
    kernels: list[str]
    steps: s.Block
    on_host: set[Op]
    slots: dict[Op, int]
    state_size: int
    checks: list[Check]
    checked_on_device: set[Op]
    """The variables in the conditions of `checks`."""


def emit(lowered: s.Lowered, memory: Memory) -> Staged:
    return _Emitter(lowered).emit(memory)


@dataclass
class _Run:
    """Scalar statements for the device that follow each other, and so share one launch of one thread."""

    statements: list[s.Statement] = field(default_factory=list)
    reads: set[s.Resource] = field(default_factory=set)

    @property
    def has_checks(self) -> bool:
        return any(isinstance(statement, s.Guard) for statement in self.statements)


class _Emitter:
    def __init__(self, lowered: s.Lowered) -> None:
        self._lowered, self._dialect = lowered, CudaDialect("staged")
        self._functions = Functions(self._dialect)
        self._on_host = host_variables(lowered)
        self._slots = {op: k for k, op in enumerate((op for op in lowered.variables() if op not in self._on_host), 1)}
        self._kernels: dict[str, None] = {}
        self._checks: list[Check] = []

    def emit(self, memory: Memory) -> Staged:
        steps = self._block(self._lowered.block)
        source = "\n".join([*self._dialect.prelude(0, memory), *self._functions.lines])
        size = 1 + len(self._slots) + max((len(check.reported) for check in self._checks), default=0)
        checked = set(sources(check.condition for check in self._checks))
        return Staged(source, list(self._kernels), steps, self._on_host, self._slots, size, self._checks, checked)

    def _block(self, block: s.Block) -> s.Block:
        steps: s.Block = []
        run = _Run()
        for statement in (part for whole in block for part in self._divided(whole)):
            on_device = self._is_device_scalar(statement)
            if run.statements and (len(run.reads) > _MOST_ARGUMENTS if on_device else _ends_run(statement, run)):
                steps.append(self._scalars(run))
                run = _Run()
            if on_device:
                run.statements.append(statement)
                run.reads |= {x for x in statement.reads | statement.writes if x not in self._slots}
            elif not (isinstance(statement, s.Reserve) and statement.buffer.size is not None):
                steps.append(self._step(statement))
        return [*steps, self._scalars(run)] if run.statements else steps

    def _divided(self, statement: s.Statement) -> list[s.Statement]:
        """The device's part of an assignment goes first, as it may read what the host's part changes."""
        if not isinstance(statement, s.Assign):
            return [statement]
        pairs = list(zip(statement.targets, statement.values, strict=True))
        parts = [[pair for pair in pairs if (pair[0] in self._on_host) == on_host] for on_host in (False, True)]
        return [s.Assign(*zip(*part, strict=True), origins=statement.origins) for part in parts if part]

    def _is_device_scalar(self, statement: s.Statement) -> bool:
        if isinstance(statement, s.Assign):
            return statement.targets[0] not in self._on_host
        if isinstance(statement, s.Guard):
            return not variables_in(statement.expressions) <= self._on_host
        return isinstance(statement, s.Stage) and not statement.extents and statement.reduction is None

    def _step(self, statement: s.Statement) -> s.Statement:
        match statement:
            case s.Stage():
                return self._stage(statement)
            case s.Sort():
                used = Parameters(self._dialect)
                body = self._functions.sort(statement, used.writer, used.pointer)
                return Launch(*self._kernel(used, body), statement.rows, origins=statement.origins)
            case s.While():
                return replace(statement, body=self._block(statement.body))
            case s.If():
                return s.If(statement.condition, list(map(self._block, statement.arms)))
        return statement

    def _kernel(
        self, used: Parameters, body: Lines, result: Op | None = None, meets: bool = False
    ) -> tuple[str, list[Buffer | Op]]:
        parameters = ["long long *state", *(["long long *meeting"] if meets else []), *used.pointers]
        start = ["if (*state) return;"]
        for op, name in used.scalars.items():
            parameters.append(f"{type_name(op.dtype)} {name if op in self._on_host else f'*at_{name}'}")
            start += [] if op in self._on_host else [f"const {type_name(op.dtype)} {name} = *at_{name};"]
        parameters += [f"{type_name(result.dtype)} *result"] if result is not None else []
        name = self._functions.define(
            lambda name: braced(f"{self._dialect.kernel} {name}({', '.join(parameters)})", start + body), "kernel"
        )
        self._kernels[name] = None
        return name, [*used.buffers, *used.scalars, *([] if result is None else [result])]

    def _stage(self, stage: s.Stage) -> Launch:
        used = Parameters(self._dialect)
        nest = Nest(stage, used.writer)
        body, _, _, spread = self._dialect.stage(nest)
        assert spread is not None
        results = [x for x in stage.kills if isinstance(x, Op)]
        meets, found = spread.ends_with == Barrier.GRID, contraction(nest)
        name, arguments = self._kernel(used, body, results[0] if results else None, meets)
        threads = 1 if spread.solo else spread.threads
        return Launch(name, arguments, threads, results, meets=meets, gemm=found and gemm(found), origins=stage.origins)

    def _scalars(self, run: _Run) -> Launch:
        used = Parameters(self._dialect)
        writer = used.writer.with_variables(
            lambda op: (
                f"(*({type_name(op.dtype)} *)(state + {self._slots[op]}))" if op in self._slots else used.variable(op)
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
        return Launch(*kernel, 1, echoes=assignments, has_checks=run.has_checks, kind="scalars", origins=origins)


def _ends_run(statement: s.Statement, run: _Run) -> bool:
    """Whether the run must be launched before the host does `statement`."""
    if isinstance(statement, s.Assign):
        return not run.reads.isdisjoint(statement.targets)
    if isinstance(statement, s.Guard):
        return run.has_checks  # Faults are reported in their order.
    return not (isinstance(statement, s.Reserve) and statement.buffer.size is not None)
