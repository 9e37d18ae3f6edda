"""Load, validate and normalise a model. A loaded model holds no protobuf message."""

from cudaep._errors import printable
from cudaep._graph.loader import load
from cudaep._graph.model import Graph, Model, Node, Value, ValueType, Watch
from cudaep._graph.names import plural
from cudaep._graph.signature import NodeArg, node_arg
from cudaep._graph.source import ModelLike
from cudaep._graph.stored import Bundle

__all__ = [
    "Bundle",
    "Graph",
    "Model",
    "ModelLike",
    "Node",
    "NodeArg",
    "Value",
    "ValueType",
    "Watch",
    "load",
    "node_arg",
    "plural",
    "printable",
]
