"""The threads that do a stage on CUDA, and loops that are strided over them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cudaep._compiler.emit.nest import Axis, Lines, Nest, braced, counting
from cudaep._primitives import Dim, dims


class ThreadGroup(NamedTuple):
    """The threads that do a stage, as expressions: one block, or the grid."""

    thread: str
    threads: str
    block: str
    blocks: str


ONE_BLOCK = ThreadGroup("threadIdx.x", "THREADS", "0", "1")
WHOLE_GRID = ThreadGroup("GRID_THREAD", "GRID_THREADS", "blockIdx.x", "gridDim.x")


def count(axes: Sequence[Axis]) -> Dim:
    """The number of points on some axes."""
    return dims.product(axis.extent for axis in axes)


def positions(nest: Nest, flat: str, axes: Sequence[Axis]) -> Lines:
    """The position along each of `axes` of the point that is `flat` in row-major order."""
    # A GPU has no 64-bit division.
    narrow = "(unsigned)" if dims.bounds(count(axes))[1] < 2**32 else ""
    lines = []
    for k, axis in enumerate(axes):
        rest = count(axes[k + 1 :])
        if narrow or (rest == 1 and not k):
            inner = f" / {narrow}{nest.writer.dim(rest)}" if rest != 1 else ""
            text = f"{narrow}{flat}{inner}" + (f" % {narrow}{nest.extent(axis)}" if k else "")
        else:
            text = f"quotient({flat}, {nest.writer.dim(rest)})" if rest != 1 else flat
            text = f"{text} - quotient({text}, {nest.extent(axis)}) * {nest.extent(axis)}" if k else text
        lines.append(f"const long long {axis.name} = {text};")
    return lines


def strided(nest: Nest, name: str, axes: Sequence[Axis], start: str, step: object, body: Lines) -> Lines:
    """A loop over the flattened `axes`."""
    return braced(counting(name, nest.writer.dim(count(axes)), start, step), positions(nest, name, axes) + body)


def unrolled(name: str, end: int, body: Lines, step: int = 1) -> Lines:
    """A loop that the compiler writes out, so that the arrays which it indexes stay in registers."""
    return ["#pragma unroll", *braced(f"for (int {name} = 0; {name} < {end}; {name} += {step})", body)]


def turns_of_batch(batch: int, group: ThreadGroup, body: Lines) -> Lines:
    """A written-out loop over a thread's next `batch` points, from `first` on. It sets `turn` and `point`."""
    point = f"const long long point = first + (long long)turn * {group.threads};"
    return ["#pragma unroll", *braced(f"for (int turn = 0; turn < {batch}; turn++)", [point, *body])]
