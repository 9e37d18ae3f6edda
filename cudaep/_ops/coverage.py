"""The nodes that cudaep runs by itself: by an operator, by ONNX's function body, or as control flow."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from cudaep._dtypes import OBJECT
from cudaep._errors import UnsupportedError
from cudaep._graph import Graph, Node, Value, Watch
from cudaep._graph.declared import DTYPES, tensor_name
from cudaep._graph.schemas import has_function_body
from cudaep._ops import bodies
from cudaep._ops.registry import Operator, find


def _is_own(node: Node) -> bool:
    is_control = bodies.is_loop(node) or bodies.is_branch(node) or isinstance(node, Watch)
    return is_control or find(node) is not None or has_function_body(node.op_type, node.domain, node.opset)


def _lacking(node: Node, *inputs: Any) -> None:
    raise UnsupportedError(f"cudaep lacks {title(node)}")


_LACKING = Operator(_lacking, tensors_only=False)


def resolve(node: Node) -> Operator | None:
    """A node's operator.

    None for a node that the tier runs itself. By `UnsupportedError`, the operator asks for the fallback.
    """
    return find(node) or (None if _is_own(node) else _LACKING)


def title(node: Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def lacks(graph: Graph) -> list[tuple[Node, str]]:
    """The nodes that cudaep is known not to run, each with its name in a message.

    Strings that other nodes compute show only in a run.
    """
    return list(_lacks(graph, {x: x.type.host for x in graph.inputs if x.type and x.type.host and _is_object(x)}))


def _is_object(value: Value) -> bool:
    return value.type is not None and (value.type.dtype is None or value.type.dtype == OBJECT)


def _lacks(graph: Graph, objects: dict[Value, str]) -> Iterator[tuple[Node, str]]:
    for node in graph.nodes:
        read = [objects[value] for value in node.inputs if value in objects]
        if not _is_own(node):
            unimported = f"with no opset import for '{node.domain or 'ai.onnx'}'"
            yield node, f"{title(node)} {f'at opset {node.opset}' if node.domain in node.opsets else unimported}"
        elif (own := find(node)) and (variant := own.unsupported(node)):
            yield node, f"{title(node)} with {variant}"
        elif node.subgraphs:
            for body in node.subgraphs:
                yield from _lacks(body, objects)
        elif (node.domain, node.op_type) in (("", "Constant"), ("", "Identity")):
            if held := read or _written_strings(node):
                objects.update((value, held[0]) for value in node.outputs if value)
        elif (held := read or _written_strings(node)) and not (own and OBJECT in own.host_types):
            yield node, f"{title(node)} on {held[0]}"


def _written_strings(node: Node) -> list[str]:
    """The type of strings, if an attribute holds them in a tensor or names them as the result's type."""
    named = [DTYPES.get(node.attributes.get(name, 0)) for name in ("to", "dtype") if not node.domain]
    held = [value.dtype for value in node.attributes.values() if isinstance(value, np.ndarray)]
    return [tensor_name(OBJECT) for dtype in named + held if dtype is not None and dtype == OBJECT]
