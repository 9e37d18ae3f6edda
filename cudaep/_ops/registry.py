"""The table of which function implements an operator at an opset."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from cudaep._dtypes import DType
from cudaep._errors import OperandError, UnsupportedError
from cudaep._graph import Node
from cudaep._primitives import Datum, HostValue, Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


class Operator:
    """A function `(node, *inputs)` that gives one value, or a tuple or list with one for each output.

    It takes a `HostValue` only of the `host_types`. `UnsupportedError` hands the node to the fallback.
    """

    def __init__(self, function: Callable[..., Any], tensors_only: bool, host_types: Collection[DType] = ()) -> None:
        self._function, self._tensors_only, self.host_types = function, tensors_only, host_types
        self.module = function.__module__
        parameters = list(inspect.signature(function).parameters.values())[1:]
        self._required = sum(p.kind != p.VAR_POSITIONAL and p.default is p.empty for p in parameters)

    def __call__(self, node: Node, inputs: Sequence[Datum]) -> Sequence[Datum]:
        for position, datum in enumerate(inputs):
            if isinstance(datum, HostValue):
                if datum.dtype not in self.host_types:
                    raise UnsupportedError(f"cudaep lacks it for {datum}")
            elif self._tensors_only and not isinstance(datum, Tensor):
                is_omitted = node.inputs[position] is None and position >= self._required
                if not is_omitted:
                    raise OperandError(f"expected a tensor as input {position}, found {datum}")
        result = self._function(node, *inputs)
        results = result if isinstance(result, tuple | list) else (result,)
        if len(results) < len(node.outputs):
            raise OperandError(f"it gives {len(results)} outputs, but the node has {len(node.outputs)}")
        return results


@dataclass(frozen=True, eq=False, kw_only=True)
class Instrument(Node):
    """A node that cudaep has added to a model. It brings its operator along."""

    operator: Operator


_versions: dict[tuple[str, str], dict[int, Operator]] = {}


def operator(
    *op_types: str, since: int = 1, domain: str = "", tensors_only: bool = True, host_types: Collection[DType] = ()
) -> Callable[[Function], Function]:
    """Register a function from opset `since` up to the next registration. An omitted input arrives as None."""

    def register(function: Function) -> Function:
        for op_type in op_types:
            _versions.setdefault((domain, op_type), {})[since] = Operator(function, tensors_only, host_types)
        return function

    return register


def registered() -> dict[tuple[str, str], str]:
    """The module that holds each operator, by domain and name."""
    return {key: versions[max(versions)].module for key, versions in _versions.items()}


def find(node: Node) -> Operator | None:
    if isinstance(node, Instrument):
        return node.operator
    versions = _versions.get((node.domain, node.op_type), {})
    since = max((since for since in versions if since <= node.opset), default=None)
    return None if since is None else versions[since]
