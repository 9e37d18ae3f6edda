"""Looking up an attribute of any value."""

from __future__ import annotations

from typing import Any, NamedTuple

from cudaep._jit.library.language import records
from cudaep._jit.library.registry import ATTRIBUTES, METHODS, NUMERIC, Method, method
from cudaep._jit.objects.arrays import Array, Object
from cudaep._jit.objects.containers import Dict, Record
from cudaep._jit.objects.conversion import Opaque, as_value, describe
from cudaep._jit.objects.unions import definite
from cudaep._jit.tensors.tensor import Number, Tensor
from cudaep._jit.trace import Raised, Refusal, current


def get_attribute(value: Any, name: str) -> Any:
    if isinstance(value := definite(value), Opaque):
        return value.attribute(name)
    if isinstance(value, Record):
        return records.get_attribute(value, name)
    is_python = isinstance(value, Number) or (type(value) is Tensor and value.is_python)
    if is_python and not hasattr(kind := type(value.dtype.type().item() if isinstance(value, Tensor) else value), name):
        raise Raised(f"AttributeError: Python's {kind.__name__} has no attribute `{name}`")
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
        raise Refusal(
            f"jit does not know the attribute `{name}` of {describe(value)}; docs/jit-functions.md lists what it does"
        )
    try:
        found = getattr(value, name)
    except AttributeError as error:
        raise Raised.like(error) from None
    return current().outside.member(value, name, found)


method(NamedTuple, "_replace")(lambda fields, /, **changes: fields._replace(**changes))
method(NamedTuple, "_asdict")(lambda fields, /: Dict(fields._asdict()))
