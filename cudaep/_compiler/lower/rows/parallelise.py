"""The pass that finds the loops to run by rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cudaep._compiler.lower import memory
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.costs import Machine
from cudaep._compiler.lower.expressions import Buffer, Variable, index
from cudaep._compiler.lower.liveness import Liveness
from cudaep._compiler.lower.rows import collapsing, dependence, overlap, plans, slices
from cudaep._compiler.lower.rows.statement import Rows
from cudaep._compiler.lower.rows.unrolling import unroll_and_jam
from cudaep._primitives import Dim, Shape, Sym, dims
from cudaep._primitives.elementwise import TRANSCENDENTAL


def parallelise(lowered: s.Lowered, machine: Machine, may_assume: Callable[[str], bool]) -> None:
    """Run by rows each outermost loop that allows it and gains by it, and in the others what stretches allow it."""
    if not s.has_loops(lowered.block):
        return
    # Only then is it plain which buffers are updated in place.
    program = memory.coalesced(lowered.block)
    liveness, local_bytes, in_shapes = Liveness(program), slices.LOCAL_BYTES, set[Variable]()

    def by_rows(loop: s.While, reserved: dict[Buffer, Shape]) -> s.Block | None:
        body = dependence.Body(loop, liveness, reserved)
        if any(isinstance(x, s.Deliver) for x in body.statements):
            return None
        if (holds := _independence(body, may_assume)) is None:
            return _along_axes(body, machine, local_bytes, may_assume)
        if not (machine.is_gpu or dependence.is_map(body)) and _is_vectorised_anyway(body):
            return None
        if machine.is_gpu and (block := as_one(body, holds, reserved)) is not None:
            return block
        if (plan := plans.for_trips(body, slices.own_buffers(body), machine)) is None:
            return _along_axes(body, machine, local_bytes, may_assume)
        # The loops inside a row cannot run by rows themselves.
        reserved = dict(reserved)
        for x in () if plan.is_scalar else loop.body:
            dependence.note_reservations(x, reserved, in_shapes)
            inner = dependence.Body(x, liveness, reserved) if isinstance(x, s.While) else None
            if inner and plans.is_wider(inner, body, plan, machine) and by_rows(inner.loop, reserved):
                return None
        return [*_assumed(holds, loop), *slices.of_trips(body, plan, machine, local_bytes)]

    def as_one(body: dependence.Body, holds: Dim, reserved: dict[Buffer, Shape]) -> s.Block | None:
        """The statements that run the independent trips of a loop and of the one in it together."""
        if (inner := collapsing.inner_loop(body)) is None or not may_assume(_assumption_path(body.loop)):
            return None
        within = dependence.Body(inner, liveness, reserved)
        if (also := _independence(within, may_assume)) is None or within.steps or not body.is_invariant([also]):
            return None
        loop, fits, after = collapsing.collapse(body.loop, inner, liveness)
        both = dependence.Body(loop, liveness, reserved)
        if (plan := plans.for_trips(both, slices.own_buffers(both), machine)) is None:
            return None
        start = [*_assumed(dims.all_of(holds, also, fits), body.loop), s.Assign([loop.trip], [index(0)])]
        return [*start, *slices.of_trips(both, plan, machine, local_bytes), *after]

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


def _independence(body: dependence.Body, may_assume: Callable[[str], bool]) -> Dim | None:
    """The condition under which a loop's trips are independent, unless they cannot be taken to be."""
    if dependence.is_map(body):
        return True
    if not dependence.carries_only_memory(body) or (holds := overlap.apart(body)) is None:
        return None
    return holds if not isinstance(holds, Sym) or may_assume(_assumption_path(body.loop)) else None


def _is_vectorised_anyway(body: dependence.Body) -> bool:
    """Whether a body is straight-line arithmetic, for which a C compiler needs no help."""
    is_straight = all(s.is_scalar(x) and not isinstance(x, s.If | s.Guard) for x in body.statements)
    return is_straight and not any(node.op in TRANSCENDENTAL for x in body.statements for node in x.nodes)


def _assumption_path(loop: s.While) -> str:
    return f"{loop.path} (trips)"


def _assumed(condition: Dim, loop: s.While) -> s.Block:
    """The assumption that a condition holds if the loop makes any trip."""
    if not isinstance(condition, Sym) and condition:
        return []
    holds = dims.any_of(condition, loop.limit is not None and loop.limit <= 0)
    return [s.assumption(holds, _assumption_path(loop))]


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
        assumed.append(s.assumption(has_rows, path))
    block = slices.of_rows(body, axes, plan, machine, local_bytes)
    return None if block is None else [*assumed, *block]


def _has_common_work(body: dependence.Body, axes: Sequence[dependence.RowAxis]) -> bool:
    """Whether the loop does something even without rows, which no group would then be there to do."""
    if body.carried or body.loop.going is not None or body.guards:
        return True
    return any(axis.strides.get(x, 0) == 0 for x in body.carried_buffers for axis in axes)
