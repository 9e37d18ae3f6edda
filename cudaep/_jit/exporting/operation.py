"""`Operation`, a node in terms of tensors, and the table of the rules that replace one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from cudaep._building import Region, new_value
from cudaep._dtypes import DType
from cudaep._jit.tensors.shapes import Length, known, product
from cudaep._jit.tensors.tensor import Tensor
from cudaep._jit.trace import current

Outputs = Callable[[], tuple[Tensor, ...]]


@dataclass(frozen=True)
class Operation:
    """What a `node` computes, perhaps in wider types. Its `outputs` give only the types and the shapes.

    Without `has_ranks`, some of its tensors have one open length in place of a shape that is not known.
    """

    node: ir.Node
    inputs: tuple[Any, ...]
    attributes: Mapping[str, Any]
    outputs: tuple[Tensor, ...]
    has_ranks: bool

    @property
    def op_type(self) -> str:
        return self.node.op_type

    @property
    def dtype(self) -> DType:
        """The type that chooses its kernel."""
        chosen: Tensor = self.inputs[self.op_type == "Where"]
        return chosen.dtype

    def emit(self, *inputs: Tensor | ir.Value | None, **attributes: Any) -> tuple[Tensor, ...]:
        """The outputs of the same operator, with other first inputs and some other attributes."""
        values = [x.value if isinstance(x, Tensor) else x for x in (*inputs, *self.inputs[len(inputs) :])]
        node = current().builder.node(self.op_type, values, len(self.outputs), **{**self.attributes, **attributes})
        return tuple(Tensor(x.dtype, x.shape, (value,)) for x, value in zip(self.outputs, node.outputs, strict=True))

    def unless_empty(self, lengths: Sequence[Length], usual: Outputs, empty: Outputs) -> tuple[Tensor, ...]:
        """The outputs from `empty` if one of some lengths is 0, and otherwise from `usual`."""
        if isinstance(size := product(lengths), int) or 0 in map(known, lengths):
            return usual() if known(size) else empty()
        builder, sides = current().builder, []
        condition, regions = (size > 0).value, [Region(builder.region) for _ in range(2)]
        for region, outputs in zip(regions, (usual, empty), strict=True):
            with builder.inside(region):
                sides.append([x.value for x in outputs()])
        merged = tuple(Tensor(x.dtype, x.shape, (new_value(x.dtype, x.shape),)) for x in self.outputs)
        builder.branch(condition, regions, list(zip(*sides, (x.value for x in merged), strict=True)))
        return merged


Rule = Callable[..., Tensor | tuple[Tensor, ...] | None]
"""It takes an operation and its inputs, and gives the outputs, or None if the node is right as it is."""

RULES: dict[tuple[str, DType], Rule] = {}


def types(codes: str) -> frozenset[DType]:
    return frozenset(map(np.dtype, codes.split()))


def replaces(op_types: str, codes: str) -> Callable[[Rule], Rule]:
    """Make a function the rule of some operators, for the types with these codes of NumPy's."""

    def register(rule: Rule) -> Rule:
        RULES.update({(op_type, dtype): rule for op_type in op_types.split() for dtype in types(codes)})
        return rule

    return register
