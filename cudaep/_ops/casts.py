"""Casts, and the way to and from the types that only the host holds."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from cudaep import _primitives as p
from cudaep._dtypes import (
    E8M0,
    FLOAT64,
    FLOATS,
    INT64,
    NARROW,
    NARROW_INTEGERS,
    OBJECT,
    UINT8,
    DType,
    HostArray,
    unpacked,
)
from cudaep._errors import UnsupportedError
from cudaep._graph import Node
from cudaep._graph.declared import tensor_name
from cudaep._ops.operands import choice, type_attribute
from cudaep._ops.registry import operator
from cudaep._primitives import HostValue, Tensor


@operator("Constant")
def host_constant(node: Node) -> HostValue:
    """A Constant of a type that no device holds. Every other constant is part of its graph."""
    array = node.attributes["value"]
    p.stay_eager(tensor_name(array.dtype))
    return HostValue(array, tensor_name(array.dtype))


def computable(x: Tensor | HostValue) -> Tensor:
    """A narrow tensor as the same numbers in a supported type."""
    return p.constant(x.value.astype(unpacked(x.dtype))) if isinstance(x, HostValue) else x


def convert(node: Node, x: Tensor, dtype: DType) -> Tensor | HostValue:
    """A cast under the node's `saturate` and `round_mode`. One to a narrow type is done on the host."""
    if dtype not in NARROW:
        return p.cast(x, dtype)
    p.stay_eager(tensor_name(dtype))
    wide = p.to_numpy(p.cast(x, INT64 if dtype in NARROW_INTEGERS and x.dtype not in FLOATS else FLOAT64))
    saturate = node.attributes.get("saturate", 1)
    if dtype == E8M0:
        array = _powers_of_two(wide, choice(node, "round_mode", ("up", "down", "nearest"), "up"), saturate)
    elif dtype in NARROW_INTEGERS or not saturate:
        array = wide.astype(dtype)
    else:
        largest = float(ml_dtypes.finfo(dtype).max)
        array = np.clip(wide, -largest, largest).astype(dtype)
    return HostValue(np.asarray(array), tensor_name(dtype))


def _powers_of_two(wide: HostArray, rounding: str, saturate: bool) -> HostArray:
    """The values as float8e8m0, which is an exponent with a bias of 127, and 255 for NaN."""
    inside = np.clip(np.abs(wide), 2.0**-127, 2.0**127)
    fraction, exponent = np.frexp(inside)
    upward = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}[rounding]
    is_nan = np.isnan(wide) if saturate else inside != np.abs(wide)
    return np.where(is_nan, 255, exponent + 126 + upward).astype(UINT8).view(E8M0)


@operator("Cast", since=6, host_types=NARROW)
def cast(node: Node, x: Tensor | HostValue) -> Tensor | HostValue:
    dtype = type_attribute(node, "to", others={*NARROW, OBJECT})
    if dtype == OBJECT:
        raise UnsupportedError("cudaep lacks it for tensor(string)")
    return convert(node, computable(x), dtype)


@operator("CastLike", host_types=NARROW)
def cast_like(node: Node, x: Tensor | HostValue, target: Tensor | HostValue) -> Tensor | HostValue:
    return convert(node, computable(x), target.dtype)


@operator("BitCast")
def bit_cast(node: Node, x: Tensor) -> Tensor:
    return p.bit_cast(x, type_attribute(node, "to"))
