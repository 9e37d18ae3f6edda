"""Independent rows on CUDA: a thread for each row, or a block for each few. No block waits for another."""

from __future__ import annotations

from cudaep._compiler.emit.cuda import barriers
from cudaep._compiler.emit.cuda.threads import ONE_BLOCK, WHOLE_GRID
from cudaep._compiler.emit.dialect import Dialect, Parameters, StageCode, ThreadMapping
from cudaep._compiler.emit.nest import Lines, Nest, braced, counting
from cudaep._compiler.emit.rows import GroupEmitter
from cudaep._compiler.emit.scalars import stored_name, type_name
from cudaep._compiler.lower import costs
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.costs import GPU
from cudaep._compiler.lower.expressions import Buffer
from cudaep._compiler.lower.memory import Memory
from cudaep._compiler.lower.rows import workers
from cudaep._compiler.lower.rows.statement import Rows
from cudaep._compiler.program import Counts
from cudaep._primitives import Dim


def rows(statement: Rows, used: Parameters, one_block: Dialect, threads: int, single_block: bool) -> StageCode:
    """The function of a `Rows` in blocks of so many threads. `one_block` gives the code of a block's stages."""
    is_block = statement.worker == "block"
    emitter = (_BlockEmitter if is_block else _CudaEmitter)(statement, used, one_block)
    start, step = (WHOLE_GRID.block, WHOLE_GRID.blocks) if is_block else (WHOLE_GRID.thread, WHOLE_GRID.threads)
    body = braced(counting("group", emitter.outer(statement.groups), start, step), emitter.group())
    loops = {x.path: x.body for x in s.every(statement.body) if isinstance(x, s.While)} | {None: statement.body}
    mapping = ThreadMapping(
        statement.groups * (threads if is_block else 1),
        single_block,
        block=next((x.block for x in emitter.mappings.values() if x.block not in (None, threads)), threads),
        steps=statement.expected // (2 * GPU.step) + 1,
        preferred=statement.threads,
        trips={path: emitter.counts(block, threads)._replace(stages=1) for path, block in loops.items()},
    )
    return StageCode(body, mapping=mapping, headers=tuple(emitter.headers))


class _CudaEmitter(GroupEmitter):
    """The code of a thread's row."""

    def __init__(self, rows: Rows, used: Parameters, one_block: Dialect) -> None:
        super().__init__(rows, used)
        stages = (x for x in s.every(rows.body) if isinstance(x, s.Stage) and not self.plan.is_scalar)
        self._codes: dict[s.Statement, StageCode] = {x: one_block.stage(Nest(x, self.writer())) for x in stages}
        self.mappings = {x: code.mapping for x, code in self._codes.items() if code.mapping}
        self.headers = dict.fromkeys(name for code in self._codes.values() for name in code.headers)

    def counts(self, block: s.Block, threads: int) -> Counts:
        """The steps, the block barriers and the cycles of a group's pass through a block."""
        steps, waits = int(self.plan.is_scalar), sum(bool(self.barriers.get(x)) for x in block)
        for x in block:
            for inner in (self.counts(inner, threads) for inner in x.blocks if isinstance(x, s.While) or self.mappings):
                passes = costs.passes(x) if isinstance(x, s.While) else 1
                steps, waits = steps + passes * inner.steps, waits + passes * inner.block_barriers
            if (mapping := self.mappings.get(x)) is not None:
                rounds = -(-costs.typical(mapping.threads) // threads)
                steps += rounds * costs.typical(1 if mapping.steps is None else mapping.steps)
                waits += costs.typical(mapping.barriers[0]) if mapping.barriers else bool(mapping.ends_with)
        return Counts(steps=steps, block_barriers=waits, cycles=costs.typical(workers.total(block, self.plan.price)))

    def parallel(self, statement: s.Parallel) -> Lines:
        # Inline, the compiler knows which pointers are to shared memory.
        body = self._codes[statement].body
        for result in statement.kills:
            return [*braced(f"{self.names[result]} = [&]() -> {type_name(result.dtype)}", body)[:-1], "}();"]  # type: ignore[index]
        return braced("", body)

    def local_array(self, name: str, buffer: Buffer, length: Dim) -> str:
        return f"alignas(16) __shared__ {stored_name(buffer.dtype)} {name}[{length}];"

    def copy(self, to: str, source: str, length: Dim) -> Lines:
        return [f"{counting('k', str(length), ONE_BLOCK.thread, ONE_BLOCK.threads)} {to}[k] = {source}[k];"]


class _BlockEmitter(_CudaEmitter):
    """The code of a block's rows."""

    is_leader = "IS_LEADER"
    barrier = ("BARRIER;",)

    def __init__(self, rows: Rows, used: Parameters, one_block: Dialect) -> None:
        super().__init__(rows, used, one_block)
        self.barriers = barriers.place(rows.body, Memory(), self.mappings, one_block=True)
