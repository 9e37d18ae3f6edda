"""The attributes of an operator that onnx has no schema for, such as those of onnxruntime's com.microsoft."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from cudaep._errors import OperandError
from cudaep._graph import Node

_KINDS = {int: "an integer", float: "a float", str: "a string", tuple: "a list"}


@dataclass(frozen=True)
class Only:
    """The default of an attribute whose other values are left to the fallback."""

    value: Any


class Attributes:
    """By name, each attribute's default, which also gives its type. That of a required attribute is the type itself."""

    def __init__(self, declared: Mapping[str, Any]) -> None:
        self._fixed = {name: x.value for name, x in declared.items() if isinstance(x, Only)}
        self._defaults = {name: x for name, x in declared.items() if not isinstance(x, type)} | self._fixed
        self._types = dict(declared) | {name: type(x) for name, x in self._defaults.items()}

    def unsupported(self, node: Node) -> str | None:
        """An attribute of the node that the operator lacks. onnxruntime adds them without a new opset."""
        for name, value in node.attributes.items():
            if name not in self._types:
                return f"the attribute '{name}'"
            if name in self._fixed and (type(value) is not self._types[name] or value != self._fixed[name]):
                return f"{name}={value!r}"
        return None

    def completed(self, node: Node) -> Node:
        """The node with its attributes checked, and with the defaults of those that it omits."""
        attributes = {**self._defaults, **node.attributes}
        for name, kind in self._types.items():
            if name not in attributes:
                raise OperandError(f"expected the attribute '{name}', but it is absent")
            value = attributes[name]
            if not isinstance(value, kind) or (
                kind is tuple and not all(isinstance(x, int | float | str) for x in value)
            ):
                raise OperandError(f"expected the attribute '{name}' to be {_KINDS[kind]}, found {value!r}")
        return replace(node, attributes=attributes)
