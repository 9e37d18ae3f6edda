"""The CUDA dialect: a stage is a loop strided over the threads of one block, or of the grid."""

from __future__ import annotations

import re
from collections.abc import Mapping

from cudaep._compiler.emit.cuda import barriers, maps, products, reductions, rows, scatters, sorting, tiles
from cudaep._compiler.emit.cuda.threads import ONE_BLOCK, WHOLE_GRID
from cudaep._compiler.emit.dialect import Barrier, Define, Dialect, Parameters, StageCode, ThreadMapping, headers
from cudaep._compiler.emit.nest import Lines, Nest, braced
from cudaep._compiler.emit.scalars import ExpressionWriter
from cudaep._compiler.lower import costs
from cudaep._compiler.lower.expressions import Access
from cudaep._compiler.lower.memory import Memory
from cudaep._compiler.lower.replication import Replicated
from cudaep._compiler.lower.residency import Fill
from cudaep._compiler.lower.rows.statement import Rows
from cudaep._compiler.lower.statements import Block, Sort, Statement
from cudaep._devices import BLOCK_THREADS, PROGRAM_ENTRY, STATIC_SHARED_BYTES
from cudaep._errors import UncompilableError

STATIC_BYTES = tiles.STAGING_BYTES + 256
"""The static shared memory of a kernel, besides its frame."""

MOST_BLOCKS = 2048
WORKSPACE_SLOTS = 1 + 2 * MOST_BLOCKS
"""The workspace in device memory: the grid barrier's counter, and two partial reductions from each block."""


class CudaDialect(Dialect):
    """The dialect of CUDA C++, for one launch strategy.

    No pointer is `const __restrict__`: a later stage writes what this one reads.
    """

    def __init__(self, strategy: str, threads: int = BLOCK_THREADS, multiprocessors: int = 1) -> None:
        self._strategy, self.threads, self.multiprocessors = strategy, threads, multiprocessors
        # Unless it is told how few blocks must fit on a multiprocessor, ptxas spills registers to fit more.
        resident = 1 if strategy == "block" else 2
        self.kernel = f'extern "C" __global__ void __launch_bounds__({threads}, {resident})'

    def prelude(self, frame_size: int) -> Lines:
        if 8 * frame_size + STATIC_BYTES > STATIC_SHARED_BYTES:
            raise UncompilableError("it has more constants and variables than one kernel can keep track of")
        sizes = {"THREADS": self.threads, "FRAME_SIZE": frame_size, "STAGING_BYTES": tiles.STAGING_BYTES}
        sizes |= {f"LAUNCH_{self._strategy.upper()}": 1}
        return [*(f"#define {name} {value}" for name, value in sizes.items()), headers("cuda.h")]

    def stage(self, nest: Nest) -> StageCode:
        stage = nest.stage
        if isinstance(stage, Fill):
            return products.fill(nest)
        is_alone = self._strategy == "block" or isinstance(stage, Replicated)
        small = is_alone or costs.suits_one_block(stage)
        group = ONE_BLOCK if small else WHOLE_GRID
        if stage.reduction is None:
            return (scatters.serial if stage.serial else maps.elementwise)(nest, group, small)
        if isinstance(stage.reduction.target, Access):
            return products.to_tensor(nest, group, small, self.threads, self.multiprocessors)
        if is_alone or self._strategy == "staged":
            return reductions.to_scalar(nest, group, small, self.threads, is_kernel=self._strategy == "staged")
        # Every block needs the result. Each computes a small one for itself, unless it would then store twice.
        return reductions.to_scalar(nest, WHOLE_GRID if stage.stores else group, False, self.threads)

    def sort(self, sort: Sort, writer: ExpressionWriter) -> StageCode:
        return sorting.sort(sort, writer, self._strategy)

    def rows(self, statement: Rows, used: Parameters, define: Define) -> StageCode:
        return rows.rows(statement, used, CudaDialect("block", self.threads), self.threads, self._strategy == "block")

    def entry(self, body: Lines, name: str = PROGRAM_ENTRY) -> Lines:
        return braced(f"{self.kernel} {name}(long long *pinned)", ["enter(pinned);", *body, "leave(pinned);"])

    def barriers(
        self, program: Block, memory: Memory, mappings: Mapping[Statement, ThreadMapping]
    ) -> Mapping[Statement, Barrier]:
        return barriers.place(program, memory, mappings, one_block=self._strategy == "block")


def apart(name: str, source: str) -> str:
    """A kernel's source with a prelude of its own, so that it can follow other kernels in one translation unit."""
    defined = re.findall(r"^#\s*define (\w+)", source, re.MULTILINE)
    macros = dict.fromkeys(["LAUNCH_BLOCK", "LAUNCH_GRID", "LAUNCH_STAGED", *defined])
    return "\n".join(
        [
            *(f'#pragma push_macro("{macro}")\n#undef {macro}' for macro in macros),
            f"namespace of_{name} {{",
            source,
            "}",
            *(f'#pragma pop_macro("{macro}")' for macro in macros),
            f"using of_{name}::{name};\n",
        ]
    )
