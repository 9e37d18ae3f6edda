"""A loaded model: names resolved, functions inlined, attributes decoded and nodes in a runnable order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from cudaep._dtypes import DType, HostArray
from cudaep._graph.external import Stored
from cudaep._graph.source_lines import SourceLines


@dataclass(frozen=True)
class ValueType:
    """A declared type. For a sequence, `dtype` and `shape` describe its elements.

    `host` spells a type that no device holds, such as `seq(map(int64,tensor(float)))`. A map has no `dtype`.
    """

    kind: Literal["tensor", "sequence", "map"] = "tensor"
    optional: bool = False
    dtype: DType | None = None
    shape: tuple[int | str | None, ...] | None = None
    host: str | None = None


@dataclass(frozen=True, eq=False)
class Value:
    """One definition of a name. Values compare by identity, so an inner name never collides with an outer one."""

    name: str
    type: ValueType | None = None


@dataclass(frozen=True, eq=False)
class Node:
    """One use of an operator.

    `path` is unique in the model and is what messages show, such as `decode/body/pick_row`. An omitted input or an
    unnamed output is None. Attributes are int, float, str, read-only arrays, `Graph`, `ValueType` or tuples of these.
    `encoded` and `opsets` are the attributes as the model wrote them and the opsets that it imports, which
    need not include the node's domain.
    """

    op_type: str
    domain: str
    opset: int
    path: str
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value | None, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    encoded: tuple[bytes, ...] = field(default=(), repr=False)
    opsets: Mapping[str, int] = field(default_factory=dict, repr=False)

    @property
    def subgraphs(self) -> list[Graph]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    @property
    def reads(self) -> list[Value]:
        """The inputs, and the outer values that the subgraphs use, each once."""
        captured = [value for graph in self.subgraphs for value in graph.captures]
        return list(dict.fromkeys(value for value in (*self.inputs, *captured) if value is not None))


@dataclass(frozen=True, eq=False, kw_only=True)
class Watch(Node):
    """A node that cudaep adds to a body, to hand its inputs to the host on each `every`th trip of the loop at `path`.

    The one that `ends_trip` comes last in the body. Any other lies in a branch, or is the compiler's: that shows once
    the values that never change, which then stand `among` these names on every trip.

    With an `every` of 0 it belongs to no loop, and shows its inputs whenever it is reached.
    """

    names: tuple[str, ...]
    every: int
    ends_trip: bool
    among: tuple[str, ...] = ()
    appended: Mapping[str, bool] = field(default_factory=dict)
    """The carried values that a trip only appends to, and whether each goes on so when the loop starts again."""


@dataclass(frozen=True)
class Conversion:
    """A DequantizeLinear or a Cast, and any Transpose of its result, that a `Fused` node does for itself.

    With a `packed_length`, that of the blocked axis, the weights and zero points lie as `block_dot` takes them.
    """

    node: Node
    transpose: Node | None = None
    packed_length: int | None = None
    has_transposed_scales: bool = False

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (self.node,) if self.transpose is None else (self.node, self.transpose)


@dataclass(frozen=True, eq=False, kw_only=True)
class Fused(Node):
    """A model's node that reads what some of its inputs were converted from. It keeps its path and its attributes.

    `conversions` has an entry for each original input. One with a conversion has become three inputs: the stored
    tensor, its scale and its zero point.
    """

    original: Node
    conversions: tuple[Conversion | None, ...]

    @staticmethod
    def of(node: Node, operands: Sequence[tuple[Conversion | None, Sequence[Value | None]]]) -> Fused:
        """The node with a conversion, or None, and the values that it is to read, in place of each input."""
        inputs, conversions = tuple(x for _, values in operands for x in values), tuple(x for x, _ in operands)
        fields = node.op_type, "", node.opset, node.path, inputs, node.outputs, node.attributes
        return Fused(*fields, original=node, conversions=conversions)

    def unfused(self) -> list[Node]:
        """The model's nodes that it stands for."""
        return [*(step for x in self.conversions if x for step in x.nodes), self.original]

    def converting_nodes(self) -> Iterator[Fused]:
        """For each value that it no longer reads, a node that computes a new value of that name."""
        position = 0
        for conversion in self.conversions:
            inputs = self.inputs[position : (position := position + (3 if conversion else 1))]
            for step in conversion.nodes if conversion else ():
                assert conversion is not None and step.outputs[0] is not None
                own = conversion if step is conversion.transpose else replace(conversion, transpose=None)
                node = Node("DequantizeLinear", "", step.opset, step.path, (), (replace(step.outputs[0]),))
                yield Fused.of(node, [(own, inputs)])


MAP = "session.map"
"""The path of a `Map`. Its passes are instances, and do not count as trips."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Map(Node):
    """A node that cudaep puts around a model's graph, its `body`, to run that once for each instance.

    The inputs at the positions `over` have the instances on one more axis. Each of the body's outputs becomes two. If
    its shape is the same for all instances, they are the stacked tensors and an empty optional. Otherwise they are all
    the elements in a row, and the stacked shapes.
    """

    over: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Graph:
    """The main graph, a body or a branch.

    `constants` holds initializers and the results of Constant nodes, read-only; those of a type that no device holds
    are nodes instead. `captures` lists the values of enclosing graphs that are used here at any depth, as an output
    too.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    constants: Mapping[Value, HostArray] = field(default_factory=dict)
    captures: tuple[Value, ...] = ()

    def with_captures(self) -> Graph:
        """A copy that captures all that it reads and does not define, as a subgraph must."""
        own = {*self.inputs, *self.constants, *(value for node in self.nodes for value in node.outputs)}
        used = dict.fromkeys([*(value for node in self.nodes for value in node.reads), *self.outputs])
        return replace(self, captures=tuple(value for value in used if value not in own))

    def all_constants(self) -> dict[Value, HostArray]:
        """The constants of this graph and of its subgraphs at every depth."""
        graphs = [self, *(inner for node in self.walk() for inner in node.subgraphs)]
        return {value: array for graph in graphs for value, array in graph.constants.items()}

    def walk(self) -> Iterator[Node]:
        """Every node at every depth, parents first."""
        for node in self.nodes:
            yield node
            for graph in node.subgraphs:
                yield from graph.walk()


@dataclass(frozen=True)
class ModelMetadata:
    """What a model says about itself, under onnxruntime's names."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str] = field(hash=False)


@dataclass(frozen=True, eq=False)
class Model:
    """A loaded model: its graph, and the form in which it is pickled.

    `source` names the model in messages. An input also in `graph.constants` is an overridable initializer.
    """

    source: str
    graph: Graph
    stored: Stored
    metadata: ModelMetadata
    source_lines: SourceLines
