"""Lowering a formula: one stage over its points, with a store for each of its results."""

from __future__ import annotations

import numpy as np

from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower.places import Place, domain, row_major
from cudaep._compiler.lower.statements import Stage, Store
from cudaep._compiler.lower.values import Values
from cudaep._compiler.trace.ir import Op
from cudaep._primitives.formulas import Formula, Instruction


def pointwise(values: Values, op: Op) -> Place:
    """Emit the stage of a formula, and give the place of its result."""
    formula: Formula = op.detail
    extents, point = domain(tuple(dim for axis, dim in enumerate(op.shape) if axis not in formula.axes))

    def expression(instruction: Instruction, args: list[e.Expr]) -> e.Expr:
        if instruction.op == "literal":
            return e.literal(np.frombuffer(instruction.data, instruction.dtype)[0], instruction.dtype)
        if instruction.op == "operand":
            position, index = instruction.data
            return values.read(op.args[position], (*index, *point))
        return e.apply(instruction.op, instruction.dtype, *args)

    results = formula.evaluate(expression)
    place, stores = values.allocate(op.dtype, op.shape, row_major(op.rank)), []
    for index, value in results.items():
        whole = list(point)
        for axis, position in zip(formula.axes, index, strict=True):
            whole.insert(axis, position)
        stores.append(Store(place.at(whole), value))
    values.emit(Stage(extents, stores))
    return place
