"""Recording a formula: as one operation, or as scalars if it has one point and few results."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cudaep._compiler.trace import views
from cudaep._compiler.trace.builder import Builder
from cudaep._compiler.trace.ir import PACK_LIMIT, Op
from cudaep._dtypes import DType
from cudaep._primitives import Shape, dims
from cudaep._primitives.formulas import Formula, Instruction


def pointwise(builder: Builder, formula: Formula, operands: Sequence[Op], dtype: DType, shape: Shape) -> Op:
    """See `cudaep._primitives.pointwise`."""
    if 0 in shape:
        return views.empty(builder, dtype, shape)
    points = [dim for axis, dim in enumerate(shape) if axis not in formula.axes]
    if dims.product(points) != 1 or len(formula.results) > PACK_LIMIT:
        return builder.add("pointwise", operands, formula, dtype, shape)

    def scalar(instruction: Instruction, args: list[Op]) -> Op:
        if instruction.op == "literal":
            return builder.constant(np.frombuffer(instruction.data, instruction.dtype).reshape(()))
        if instruction.op == "operand":
            position, index = instruction.data
            return views.view(builder, operands[position], (), (), (*index, *[0] * len(points)))
        return builder.add("map", args, instruction.op, instruction.dtype, ())

    return views.pack(builder, list(formula.evaluate(scalar).values()), shape)
