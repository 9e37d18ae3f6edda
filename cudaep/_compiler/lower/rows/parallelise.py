"""The pass that finds the loops to run by rows."""

from __future__ import annotations

from cudaep._compiler.lower import memory
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.costs import Machine
from cudaep._compiler.lower.liveness import Liveness
from cudaep._compiler.lower.rows import dependence, plans, slices
from cudaep._compiler.lower.rows.statement import Rows
from cudaep._compiler.lower.rows.unrolling import unroll_and_jam


def parallelise(lowered: s.Lowered, machine: Machine) -> None:
    """Run by rows each outermost loop that allows it and gains by it, and in the others what stretches allow it."""
    if not any(isinstance(x, s.While) for x in s.every(lowered.block)):
        return
    # Only then is it plain which buffers are updated in place.
    program = memory.coalesced(lowered.block)
    liveness, local_bytes = Liveness(program), slices.LOCAL_BYTES

    def visit(block: s.Block) -> None:
        nonlocal local_bytes
        done: s.Block = []
        for statement in block:
            new = None
            if isinstance(statement, s.While):
                new = _by_rows(dependence.Body(statement, liveness), machine, local_bytes)
            for inner in statement.blocks if new is None else ():
                visit(inner)
            done += new or [statement]
            if machine.is_gpu:  # The functions of a kernel each have shared memory of their own.
                local_bytes -= sum(x.local_bytes for x in s.every(new or []) if isinstance(x, Rows))
        block[:] = done

    visit(program)
    if any(isinstance(x, Rows) for x in s.every(program)):
        lowered.block = program
    unroll_and_jam(lowered.block)


def _by_rows(body: dependence.Body, machine: Machine, local_bytes: int) -> s.Block | None:
    if any(isinstance(x, s.Deliver) for x in body.statements):
        return None
    if dependence.is_map(body) and (plan := plans.for_trips(body, slices.own_buffers(body), machine)) is not None:
        return slices.of_trips(body, plan, machine, local_bytes)
    # Rows that stop at different trips would disagree on the variables that all have.
    axes = [] if body.loop.activity is not None and body.carried else dependence.row_axes(body)
    if not axes or (found := plans.for_rows(body, axes, machine)) is None:
        return None
    return slices.of_rows(body, found[1], found[0], machine, local_bytes)
