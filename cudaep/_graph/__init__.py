"""Loading, validating and normalising a model. A loaded model holds no protobuf message."""

from cudaep._errors import printable
from cudaep._graph.declared import NodeArg, node_arg
from cudaep._graph.external import Bundle, Parts
from cudaep._graph.loader import ModelLike, load
from cudaep._graph.model import MAP, Conversion, Fused, Graph, Map, Model, ModelMetadata, Node, Value, ValueType, Watch
from cudaep._graph.names import plural
from cudaep._graph.source_lines import SourceLines

__all__ = [
    "MAP",
    "Bundle",
    "Conversion",
    "Fused",
    "Graph",
    "Map",
    "Model",
    "ModelLike",
    "ModelMetadata",
    "Node",
    "NodeArg",
    "Parts",
    "SourceLines",
    "Value",
    "ValueType",
    "Watch",
    "load",
    "node_arg",
    "plural",
    "printable",
]
