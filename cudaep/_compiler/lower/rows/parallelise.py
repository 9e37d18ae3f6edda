"""The pass that finds the loops to run by rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cudaep._compiler.lower import memory
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.costs import Machine
from cudaep._compiler.lower.expressions import Buffer, Variable
from cudaep._compiler.lower.liveness import Liveness
from cudaep._compiler.lower.rows import dependence, plans, slices
from cudaep._compiler.lower.rows.statement import Rows
from cudaep._compiler.lower.rows.unrolling import unroll_and_jam
from cudaep._compiler.program import Check
from cudaep._primitives import Shape, dims


def parallelise(lowered: s.Lowered, machine: Machine, may_assume: Callable[[str], bool]) -> None:
    """Run by rows each outermost loop that allows it and gains by it, and in the others what stretches allow it."""
    if not any(isinstance(x, s.While) for x in s.every(lowered.block)):
        return
    # Only then is it plain which buffers are updated in place.
    program = memory.coalesced(lowered.block)
    liveness, local_bytes, in_shapes = Liveness(program), slices.LOCAL_BYTES, set[Variable]()

    def by_rows(loop: s.While, reserved: dict[Buffer, Shape]) -> s.Block | None:
        body = dependence.Body(loop, liveness, reserved)
        if any(isinstance(x, s.Deliver) for x in body.statements):
            return None
        if not dependence.is_map(body) or (plan := plans.for_trips(body, slices.own_buffers(body), machine)) is None:
            return _along_axes(body, machine, local_bytes, may_assume)
        # The loops inside a row cannot run by rows themselves.
        reserved = dict(reserved)
        for x in () if plan.is_scalar else loop.body:
            dependence.note_reservations(x, reserved, in_shapes)
            inner = dependence.Body(x, liveness, reserved) if isinstance(x, s.While) else None
            if inner and plans.is_wider(inner, body, plan, machine) and by_rows(inner.loop, reserved):
                return None
        return slices.of_trips(body, plan, machine, local_bytes)

    def visit(block: s.Block, reserved: dict[Buffer, Shape]) -> None:
        nonlocal local_bytes
        done: s.Block = []
        for statement in block:
            new = None
            dependence.note_reservations(statement, reserved, in_shapes)
            if isinstance(statement, s.While):
                new = by_rows(statement, reserved)
            for inner in statement.blocks if new is None else ():
                visit(inner, dict(reserved))
            done += new or [statement]
            if machine.is_gpu:  # The functions of a kernel each have shared memory of their own.
                local_bytes -= sum(x.local_bytes for x in s.every(new or []) if isinstance(x, Rows))
        block[:] = done

    visit(program, {})
    if any(isinstance(x, Rows) for x in s.every(program)):
        lowered.block = program
    unroll_and_jam(lowered.block, machine.is_gpu)


def _along_axes(
    body: dependence.Body, machine: Machine, local_bytes: int, may_assume: Callable[[str], bool]
) -> s.Block | None:
    """The statements that run a loop by the rows of its state, if it can be and gains by it."""
    # Rows that stop at different trips would disagree on the variables that all have.
    candidates = [] if body.loop.activity is not None and body.carried else dependence.row_axes(body)
    if not candidates or (found := plans.for_rows(body, candidates, machine)) is None:
        return None
    plan, axes = found
    # A finished row that went on could still fail a check, or break an assumption.
    if body.loop.activity is not None and any(axis.decides(x) for x in body.guards for axis in axes):
        return None
    has_rows, assumed = dims.all_of(*(axis.extent > 0 for axis in axes)), list[s.Statement]()
    if has_rows is not True and _has_common_work(body, axes):
        # An operator's own loop has no path.
        path = body.loop.path or min(s.origins_of(body.statements), default="")
        if not may_assume(path):
            return None
        assumed.append(s.Guard(s.Check(has_rows, [], Check(path, "Loop", (), None))))
    block = slices.of_rows(body, axes, plan, machine, local_bytes)
    return None if block is None else [*assumed, *block]


def _has_common_work(body: dependence.Body, axes: Sequence[dependence.RowAxis]) -> bool:
    """Whether the loop does something even without rows, which no group would then be there to do."""
    if body.carried or body.loop.going is not None or body.guards:
        return True
    return any(axis.strides.get(x, 0) == 0 for x in body.carried_buffers for axis in axes)
