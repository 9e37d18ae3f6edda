"""The attributes of any value, and those of arrays and scalars."""

from __future__ import annotations

from typing import Any, NamedTuple

from cudaep._jit.library.arrays.movement import Derived
from cudaep._jit.library.language import records
from cudaep._jit.library.registry import ATTRIBUTES, METHODS, NUMERIC, Method, attribute, method
from cudaep._jit.objects.arrays import Array, Object, Part
from cudaep._jit.objects.containers import Dict, Record
from cudaep._jit.objects.conversion import Opaque, as_operand, as_tensor, as_value, describe
from cudaep._jit.objects.unions import definite
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.tensor import Number, Tensor, python_number, tensor, zeros_like
from cudaep._jit.trace import Raised, Refusal, current


def get_attribute(value: Any, name: str) -> Any:
    if isinstance(value := definite(value), Opaque):
        return value.attribute(name)
    if isinstance(value, Record):
        return records.get_attribute(value, name)
    owner = NUMERIC if isinstance(value, Array | Tensor | Number) else type(value)
    if (owner, name) in ATTRIBUTES:
        return as_value(ATTRIBUTES[owner, name](value))
    if (owner, name) in METHODS:
        return Method(name, METHODS[owner, name], value)
    if isinstance(value, tuple) and name in getattr(value, "_fields", ()):
        return getattr(value, name)
    if hasattr(value, "_fields") and (NamedTuple, name) in METHODS:
        return Method(name, METHODS[NamedTuple, name], value)
    if hasattr(value, "_fields") and (own := current().outside.of_class(value, type(value), name)):
        return own[0]
    if isinstance(value, Array | Tensor | Object | tuple):
        raise Refusal(f"jit does not know the attribute `{name}` of {describe(value)}; docs/jit.md lists what it does")
    try:
        found = getattr(value, name)
    except AttributeError as error:
        raise Raised.like(error) from None
    return current().outside.member(value, name, found)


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


method(NamedTuple, "_replace")(lambda fields, /, **changes: fields._replace(**changes))
method(NamedTuple, "_asdict")(lambda fields, /: Dict(fields._asdict()))
