"""Which variables of a staged program the host keeps: those that need no data, such as counters and shapes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from cudaep._compiler.emit.cuda.launch import Launch
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import Expr, walk
from cudaep._compiler.trace.ir import Op
from cudaep._dtypes import FLOATS


def variables_in(values: Iterable[Expr]) -> set[Op]:
    return {x for x in s.read_by(walk(values)) if isinstance(x, Op)}


def _needs_device(value: Expr) -> bool:
    """Whether it reads data, or has a fused multiply-add, which NumPy lacks.

    An integer feed of one element, such as M, is no data: the host has it, or fetches it once.
    """
    nodes = walk([value])
    if any(node.op == "fma" for node in nodes):
        return True
    buffers = (node.data[0] for node in nodes if node.op == "load")
    return any(x.kind != "input" or x.dtype in FLOATS or x.size != x.dtype.itemsize for x in buffers)


def host_variables(lowered: s.Lowered) -> set[Op]:
    needs: dict[Op, set[Op]] = defaultdict(set)
    readers: dict[Op, set[Op]] = defaultdict(set)
    from_data = set()
    for statement in s.every(lowered.block):
        if isinstance(statement, s.Assign):
            for target, value in zip(statement.targets, statement.values, strict=True):
                from_data |= {target} if _needs_device(value) else set()
                for source in variables_in([value]):
                    needs[target].add(source)
                    readers[source].add(target)
        else:
            from_data |= {x for x in statement.kills if isinstance(x, Op)}
    computable = set(lowered.variables()) - _reached(from_data, readers)
    # Float arithmetic belongs on the device, unless it is only an exporter's way to compare counters.
    return _reached({op for op in computable if op.dtype not in FLOATS}, needs)


def wanted_on_host(steps: s.Block) -> set[Op]:
    """What the host's own steps read, and what that is computed from."""
    needs: dict[Op, set[Op]] = defaultdict(set)
    for echo in (echo for step in s.every(steps) if isinstance(step, Launch) for echo in step.echoes):
        for target, value in zip(echo.targets, echo.values, strict=True):
            needs[target] |= variables_in([value])
    return _reached(variables_in(x for step in s.every(steps) for x in step.expressions), needs)


def _reached(start: Iterable[Op], edges: dict[Op, set[Op]]) -> set[Op]:
    found, pending = set(), list(start)
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += edges.get(op, ())
    return found
