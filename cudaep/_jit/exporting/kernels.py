"""The types that onnxruntime has kernels for, and running an operation of another type in a wider one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx

from cudaep._building import OPSET
from cudaep._dtypes import FLOAT32, INT32, INT64, UINT64, DType
from cudaep._jit.exporting.operation import RULES, Operation, types
from cudaep._jit.tensors.tensor import INT64_RANGE, Tensor, cast

_OPERATORS = {
    "f4": "Acos Acosh Asin Asinh Atan Atanh Conv Cosh Erf Sinh Tan",
    "f4 f8": "Ceil Cos DFT Exp Floor Log Reciprocal Round Sigmoid Sin Sqrt Sum Tanh",
    "i4 i8 f4 f8": "CumSum Einsum MatMul Pow Range ReduceProd ReduceSum",
    "? i4 i8 f4 f8": "Trilu",
    "u1 i4 i8 f4 f8": "Where",
    "i1 u1 i4 i8 f4 f8": "ArgMax ArgMin ReduceMax ReduceMin TopK",
    "i1 u1 i4 u4 i8 u8 f4 f8": "Max Min",
    "? i1 u1 i4 u4 i8 u8 f4 f8": "Pad",
    "i1 i2 i4 i8 f4 f8": "Neg",
    "i1 u1 i2 u2 i4 u4 i8 u8 f4 f8": "Abs Add Div Greater GreaterOrEqual Less LessOrEqual Mod Mul Sign Sub",
    "? i1 u1 i2 u2 i4 u4 i8 u8 f4 f8": "Equal Size Tile",
    "? u1 i4 i8 f4": "NonZero",
    "i1 i8 f4 f8": "Unique",
    "u1 u4 u8": "BitShift",
}
KERNELS = {op_type: types(codes) for codes, op_types in _OPERATORS.items() for op_type in op_types.split()}
"""For each operator that lacks some, the types that ONNX allows and onnxruntime 1.30 has on the CPU.

None has float16. onnxruntime would take float32 by itself, but then it does not round between one node and the next.
"""

_SCATTERED = types("i1 u1 i2 u2 i4 u4 i8 u8 f4 f8")
"""The types of a scatter with a reduction. The kernel claims all, and fails when it runs."""

_WIDER = {"b": [INT32, INT64], "i": [INT32, INT64], "u": [INT32, np.dtype(np.uint32), INT64], "f": [FLOAT32]}

_ORDERING = frozenset({"ArgMax", "ArgMin", "ReduceMax", "ReduceMin", "TopK", "Unique"})


def lowered(operation: Operation) -> tuple[Tensor, ...] | None:
    """The outputs from nodes that onnxruntime gets right, or None if it gets this one right."""
    op_type, dtype = operation.op_type, operation.dtype
    if rule := RULES.get((op_type, dtype)):
        found = rule(operation, *operation.inputs)
        return (found,) if isinstance(found, Tensor) else found
    kernels = _SCATTERED if operation.attributes.get("reduction", "none") != "none" else KERNELS.get(op_type)
    if kernels is None or dtype in kernels:
        return None
    holding = (x for x in _WIDER.get(dtype.kind, ()) if np.can_cast(dtype, x) or (dtype, x) == (UINT64, INT64))
    wider = next((x for x in holding if x in kernels), None)
    return None if wider is None else widened(operation, wider)


def widened(operation: Operation, wider: DType) -> tuple[Tensor, ...]:
    """The outputs by way of another type. Integers wrap to the same bits in any type that is as wide."""
    schema, dtype = onnx.defs.get_schema(operation.op_type, OPSET), operation.dtype
    parameter = schema.inputs[operation.op_type == "Where"].type_str
    # With the top bit flipped, int64 has the order of uint64.
    flips = (dtype, wider) == (UINT64, INT64) and operation.op_type in _ORDERING

    def flipped(x: Tensor) -> Tensor:
        return x ^ INT64_RANGE[0] if flips else x

    def has_type(formal: Sequence[onnx.defs.OpSchema.FormalParameter], position: int) -> bool:
        return operation.op_type == "Pow" or formal[min(position, len(formal) - 1)].type_str == parameter

    inputs = (
        flipped(cast(x, wider)) if x is not None and has_type(schema.inputs, k) else x
        for k, x in enumerate(operation.inputs)
    )
    outputs = (replace(x, dtype=wider) if has_type(schema.outputs, k) else x for k, x in enumerate(operation.outputs))
    wide = replace(operation, inputs=tuple(inputs), outputs=tuple(outputs))
    found = enumerate(lowered(wide) or wide.emit())
    return tuple(cast(flipped(x), dtype) if has_type(schema.outputs, k) else x for k, x in found)
