"""The pass that puts hoisted work under an If, so that it is done only when the place that it came from is reached.

The builder hoists an operation out of loops and branches, and notes their conditions as its `predicate`. Here each
run of operations with one predicate moves into the first arm of a new If, and those operations become its results:

    w = dot(a, b)  if n > 0                w = if n > 0: dot(a, b) else: empty
    loop n: ... w ...              ->      loop n: ... w ...
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cudaep._compiler.trace.builder import Builder
from cudaep._compiler.trace.folding import is_converted
from cudaep._compiler.trace.ir import Branch, Carry, Merge, Op, Region, live_ops, sources
from cudaep._dtypes import BOOL
from cudaep._primitives import Dim, Sym, dims


def apply_predicates(builder: Builder, outputs: Sequence[Op]) -> None:
    """Rewrite the finished trace so that no live operation has a predicate."""
    live = live_ops(builder.root, outputs)
    free = _free_ops(live)
    for region in {op.region for op in live if op.predicate}:
        ops, region.ops = [op for op in region.ops if op in live], []
        group: _Group | None = None
        for op in ops:
            if group is not None and group.ends_before(op, op in free):
                group.close()
                group = None
            if op.predicate and op not in free:
                group = group or _Group(builder, region, op.predicate)
                group.add(op)
            elif group is not None and group.feeds(op):
                group.share(op)
            else:
                region.ops.append(op)
        if group is not None:
            group.close()
    for op in live:
        op.predicate = ()


def _free_ops(live: set[Op]) -> set[Op]:
    """The views, iotas and converted weights that lowering never stores. As an If's results they would be."""
    updated = {op.args[0].base for op in live if op.kind == "scatter"}
    addressed: set[Op] = set()
    for op in live:
        addressed.update(arg.base for arg in op.addressed)
        if isinstance(op.detail, Carry):
            addressed.update((op.detail.first, op.detail.next))
        elif isinstance(op.detail, Merge):
            addressed.update(op.detail.values.values())
    # A part of a tensor that is updated may be set aside beforehand.
    views = {op for op in live if op.kind == "view" and op.shape}
    views -= {op for op in views if op.base in updated and op.count < op.base.count}
    return views | {op for op in live if (op.kind == "iota" and op not in addressed) or is_converted(op)}


class _Group:
    """Consecutive operations under one predicate, and the If that they are moving into."""

    def __init__(self, builder: Builder, region: Region, predicate: tuple[Dim, ...]) -> None:
        self._builder, self._region, self._predicate = builder, region, predicate
        self._branch = Branch((Region(region), Region(region)), [])
        self._copies: dict[Op, Op] = {}
        self._after: list[Op] = []

    def feeds(self, op: Op) -> bool:
        return any(arg in self._copies for arg in op.args)

    def ends_before(self, op: Op, is_free: bool) -> bool:
        # A size names its variable, which has no value until the If is over.
        if op.kind in ("loop", "if") or any(source in self._copies for source in sources(op.dims)):
            return True
        return not is_free and (op.predicate != self._predicate if op.predicate else self.feeds(op))

    def add(self, op: Op) -> None:
        """Compute `op` in the If, and make it the If's result. Its readers need not change."""
        merge = Merge(op, {0: self._copy(op), 1: self._placeholder(op)})
        self._branch.merges.append(merge)
        op.kind, op.args, op.detail, op.invariant_in = "result", (), merge, None
        op.dims = [dim for dim in op.shape if isinstance(dim, Sym)]

    def share(self, view: Op) -> None:
        """Have a view both inside the If and after it."""
        self._copy(view)
        self._after.append(view)

    def close(self) -> None:
        holds = dims.all_of(*self._predicate)
        if isinstance(holds, Sym):
            condition = _put(Op("dim", (), holds, BOOL, (), [holds]), self._region)
        else:
            condition = self._builder.scalar(holds, BOOL)
        _put(Op("if", [condition], self._branch, BOOL, ()), self._region)
        self._region.ops += self._after

    def _copy(self, op: Op) -> Op:
        copy = Op(op.kind, [self._copies.get(arg, arg) for arg in op.args], op.detail, op.dtype, op.shape)
        copy.dims, copy.origin, copy.invariant_in = op.dims, op.origin, op.invariant_in
        self._copies[op] = _put(copy, self._branch.regions[0])
        return copy

    def _placeholder(self, op: Op) -> Op:
        """The value that nothing reads, in the arm that does no work. A size of 0 keeps it from taking memory."""
        if not op.shape:
            return self._builder.constant(np.zeros((), op.dtype))
        return _put(Op("empty", (), None, op.dtype, (0, *op.shape[1:])), self._branch.regions[1])


def _put(op: Op, region: Region) -> Op:
    region.ops.append(Builder.declare(op, region))
    return op
