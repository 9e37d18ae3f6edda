"""The table of which function implements an operator at an opset."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from cudaep._dtypes import DType
from cudaep._errors import OperandError, UnsupportedError
from cudaep._graph import Fused, Node
from cudaep._graph.names import plural
from cudaep._graph.serialization import PRIVATE_DOMAIN
from cudaep._ops.signatures import Attributes
from cudaep._primitives import Datum, HostValue, Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

MICROSOFT = "com.microsoft"


class Operator:
    """A function `(node, *inputs)` that gives one value, or a tuple or list with one for each output.

    It takes a `HostValue` only of the `host_types`. `UnsupportedError` hands the node to the fallback.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        tensors_only: bool,
        host_types: Collection[DType] = (),
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        self._function, self._tensors_only, self.host_types = function, tensors_only, host_types
        self.module = function.__module__
        parameters = list(inspect.signature(function).parameters.values())[1:]
        self._required = sum(p.kind != p.VAR_POSITIONAL and p.default is p.empty for p in parameters)
        self._most = math.inf if any(p.kind == p.VAR_POSITIONAL for p in parameters) else len(parameters)
        self._attributes = None if attributes is None else Attributes(attributes)

    def unsupported(self, node: Node) -> str | None:
        """The input or the attribute for which a node without a schema is left to the fallback."""
        if self._attributes is None:
            return None
        beyond = (f"input {k}" for k, value in enumerate(node.inputs) if value and k >= self._most)
        return next(beyond, None) or self._attributes.unsupported(node)

    def __call__(self, node: Node, inputs: Sequence[Datum]) -> Sequence[Datum]:
        if self._attributes is not None:
            if variant := self.unsupported(node):
                raise UnsupportedError(f"cudaep lacks it with {variant}")
            if len(inputs) < self._required:
                raise OperandError(f"expected at least {plural(self._required, 'input')}, found {len(inputs)}")
            node, inputs = self._attributes.completed(node), inputs[: int(min(self._most, len(inputs)))]
        for position, datum in enumerate(inputs):
            if isinstance(datum, HostValue):
                if datum.dtype not in self.host_types:
                    raise UnsupportedError(f"cudaep lacks it for {datum}")
            elif self._tensors_only and not isinstance(datum, Tensor):
                is_omitted = node.inputs[position] is None and position >= self._required
                if not is_omitted:
                    raise OperandError(f"expected a tensor as input {position}, found {datum}")
        result = self._function(node, *inputs)
        results = result if isinstance(result, (tuple, list)) else (result,)
        if len(results) == len(node.outputs):
            return results
        if any(node.outputs[len(results) :]):
            raise OperandError(f"it gives {len(results)} outputs, but the node has {len(node.outputs)}")
        return [*results, *[None] * (len(node.outputs) - len(results))]


@dataclass(frozen=True, eq=False, kw_only=True)
class Instrument(Node):
    """A node that cudaep has added to a model. It brings its operator along."""

    operator: Operator


_versions: dict[tuple[str, str], dict[int, Operator]] = {}


def operator(
    *op_types: str,
    since: int = 1,
    domain: str = "",
    tensors_only: bool = True,
    host_types: Collection[DType] = (),
    attributes: Mapping[str, Any] | None = None,
) -> Callable[[Function], Function]:
    """Register a function from opset `since` up to the next registration. An omitted input arrives as None.

    An operator that onnx has no schema for declares its `attributes`: see `Attributes`.
    """

    def register(function: Function) -> Function:
        for op_type in op_types:
            _versions.setdefault((domain, op_type), {})[since] = Operator(
                function, tensors_only, host_types, attributes
            )
        return function

    return register


def registered() -> dict[tuple[str, str], str]:
    """The module that holds each operator, by domain and name."""
    return {key: versions[max(versions)].module for key, versions in _versions.items() if key[0] != PRIVATE_DOMAIN}


def find(node: Node) -> Operator | None:
    if isinstance(node, Instrument):
        return node.operator
    if isinstance(node, Fused):
        return _versions[PRIVATE_DOMAIN, node.op_type][1]
    versions = {} if node.domain == PRIVATE_DOMAIN else _versions.get((node.domain, node.op_type), {})
    since = max((since for since in versions if since <= node.opset), default=None)
    return None if since is None else versions[since]
