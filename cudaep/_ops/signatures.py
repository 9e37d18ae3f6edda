"""The attributes of an operator that onnx has no schema for, such as those of onnxruntime's com.microsoft."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from cudaep._errors import OperandError
from cudaep._graph import Node

_KINDS = {int: "integer", float: "float", str: "string"}


@dataclass(frozen=True)
class Only:
    """The default of an attribute whose other values are left to the fallback."""

    value: Any


@dataclass(frozen=True)
class NoDefault:
    """The type of an attribute that a node may omit, and that then stays absent."""

    kind: type


class Attributes:
    """An operator's attributes by name.

    Each is declared by its default, by its type if it is required, by `[type]` if it is a list that is empty by
    default, or by `Only` or `NoDefault`.
    """

    def __init__(self, declared: Mapping[str, Any]) -> None:
        self._fixed = {name: x.value for name, x in declared.items() if isinstance(x, Only)}
        self._required = [name for name, x in declared.items() if isinstance(x, type)]
        self._lists = {name for name, x in declared.items() if isinstance(x, list)}
        self._defaults = {name: x for name, x in declared.items() if type(x) in _KINDS}
        self._defaults |= self._fixed | dict.fromkeys(self._lists, ())
        self._kinds = {name: _kind(x) for name, x in declared.items()}

    def unsupported(self, node: Node) -> str | None:
        """An attribute of the node that the operator lacks. onnxruntime adds them without a new opset."""
        for name, value in node.attributes.items():
            if name not in self._kinds:
                return f"the attribute '{name}'"
            if name in self._fixed and type(value) is self._kinds[name] and value != self._fixed[name]:
                return f"{name}={value!r}"
        return None

    def completed(self, node: Node) -> Node:
        """The node with its attributes checked, and with the defaults of those that it omits."""
        for name in self._required:
            if name not in node.attributes:
                raise OperandError(f"expected the attribute '{name}', but it is absent")
        for name, value in node.attributes.items():
            kind, is_list = self._kinds[name], name in self._lists
            items = value if isinstance(value, tuple) else (value,)
            if isinstance(value, tuple) != is_list or any(type(item) is not kind for item in items):
                wanted = f"a list of {_KINDS[kind]}s" if is_list else f"one {_KINDS[kind]}"
                raise OperandError(f"expected the attribute '{name}' to be {wanted}, found {value!r}")
        return replace(node, attributes={**self._defaults, **node.attributes})


def _kind(declared: Any) -> type:
    match declared:
        case Only(value):
            return type(value)
        case NoDefault(kind) | [kind]:
            return _kind(kind)
    return declared if isinstance(declared, type) else type(declared)
