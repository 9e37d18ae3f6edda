"""The attributes of arrays and scalars."""

from __future__ import annotations

from typing import Any

from cudaep._jit.library.arrays.movement import Derived
from cudaep._jit.library.registry import NUMERIC, attribute, method
from cudaep._jit.objects.arrays import Array, Part
from cudaep._jit.objects.conversion import as_operand, as_tensor
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.tensor import python_number, tensor, zeros_like

attribute(NUMERIC, "shape")(lambda x: shapes.lengths(as_tensor(x)))
attribute(NUMERIC, "ndim")(lambda x: as_tensor(x).ndim)
attribute(NUMERIC, "size")(lambda x: shapes.size(as_tensor(x)))
attribute(NUMERIC, "dtype")(lambda x: as_tensor(x).dtype)
attribute(NUMERIC, "itemsize")(lambda x: as_tensor(x).dtype.itemsize)


@attribute(NUMERIC, "real")
def real(value: Any) -> Any:
    if (x := tensor(as_operand(value))).dtype.kind != "c":
        return value
    return Part(value, is_real=True) if isinstance(value, Array) else x.real


@attribute(NUMERIC, "imag")
def imag(value: Any) -> Any:
    if (x := tensor(as_operand(value))).dtype.kind != "c":
        if isinstance(value, Array):
            return Derived(value, zeros_like)
        return python_number(zeros_like(x)) if x.is_python else zeros_like(x)
    return Part(value, is_real=False) if isinstance(value, Array) else x.imag


@method(NUMERIC, "item")
def item(value: Any) -> Any:
    return python_number(shapes.scalar(as_tensor(value), "ValueError: only an array of size 1 has an item"))
