"""Operators that ONNX defines by a function body. A tier runs the body as it would a branch."""

from __future__ import annotations

from collections.abc import Sequence

from cudaep._errors import UnsupportedError
from cudaep._graph import Graph, Node, ValueType
from cudaep._graph.declared import parse_type, value_type
from cudaep._graph.functions import Expander
from cudaep._primitives import Datum, HostValue, Tensor


class Expansions:
    """The bodies that one tier has met. A node's is built once for all the trips of a loop."""

    def __init__(self) -> None:
        self._expanders: dict[Node, Expander] = {}

    def body(self, node: Node, inputs: Sequence[Datum]) -> Graph:
        # The fallback cannot take a node with graphs, whose own nodes go to it one by one.
        if not node.subgraphs and (held := [x for x in inputs if isinstance(x, HostValue)]):
            raise UnsupportedError(f"cudaep lacks it for {held[0]}")
        if node not in self._expanders:
            self._expanders[node] = Expander(node)
        return self._expanders[node].expand(tuple(map(type_of, inputs)))


def spread(node: Node, results: Sequence[Datum]) -> list[Datum]:
    """A function body's results, with None for each output that the node omits."""
    given = iter(results)
    return [None if value is None else next(given) for value in node.outputs]


def type_of(datum: Datum) -> ValueType | None:
    """A value's type, as ONNX's function builders and its inference take it."""
    if isinstance(datum, HostValue):
        if datum.is_tensor:
            return ValueType(dtype=datum.dtype, shape=datum.shape)
        return value_type(parse_type(datum.type), "its input")
    if isinstance(datum, Tensor):
        return ValueType(dtype=datum.dtype, shape=tuple(dim if isinstance(dim, int) else None for dim in datum.shape))
    return None if datum is None else ValueType("sequence", dtype=datum.dtype)
