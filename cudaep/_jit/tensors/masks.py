"""Assignments such as `x[m] = 2 * y[m]` as one select, which costs less than to find the chosen elements."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from cudaep._jit.tensors.tensor import Tensor
from cudaep._jit.trace import current

_CHOSEN = "chosen"
_ELEMENTWISE = frozenset(
    {"Add", "Sub", "Mul", "Div", "Neg", "Abs", "Max", "Min", "Floor", "Ceil", "Round", "Cast", "Where"}
    | {"Sqrt", "Exp", "Log", "Sin", "Cos", "Tan", "Tanh", "Sinh", "Cosh", "Asin", "Acos", "Atan"}
    | {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor", "Not"}
    | {"BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "Mod"}
)
"""None of these can fail on an element that is not chosen. An integer division is given a safe divisor."""
_DEEPEST = 64


def note(chosen: Tensor, x: Tensor, mask: Tensor) -> None:
    """Note that `chosen` is `x[mask]`, where the mask has all of the axes."""
    for part, whole in zip(chosen.parts, x.parts, strict=True):
        if part.producer() is not None:
            part.meta[_CHOSEN] = mask.value, whole


def unmasked(chosen: Tensor, mask: Tensor) -> Tensor | None:
    """A tensor that has `chosen` where the mask is true, if that is computed element by element from such choices."""
    if chosen.ndim != 1:
        return None
    done: dict[ir.Value, ir.Value | None] = {}

    def whole(value: ir.Value | None, depth: int) -> ir.Value | None:
        if value is None or (value.shape is not None and not len(value.shape)):
            return value
        if _CHOSEN in value.meta:
            return value.meta[_CHOSEN][1] if value.meta[_CHOSEN][0] is mask.value else None
        if (node := value.producer()) is None or node.domain or node.op_type not in _ELEMENTWISE or depth > _DEEPEST:
            return None
        if value not in done:
            inputs, attributes = [whole(x, depth + 1) for x in node.inputs], node.attributes.items()
            is_known = None not in inputs
            done[value] = (
                current().builder.op(node.op_type, *inputs, **{k: x.value for k, x in attributes}) if is_known else None
            )
        return done[value]

    parts = [part for part in (whole(x, 0) for x in chosen.parts) if part is not None]
    return replace(chosen, shape=mask.shape, parts=tuple(parts)) if len(parts) == len(chosen.parts) else None
