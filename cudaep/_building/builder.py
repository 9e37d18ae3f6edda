"""`Builder`, which adds nodes to a model's graph and to its bodies and branches."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from cudaep._building.dead_code import remove_dead_code
from cudaep._building.naming import WISH, assign_names
from cudaep._dtypes import BOOL, INT64, DType, HostArray

OPSET = 21
_IR_VERSION = 10

Shape = tuple[int | None, ...]
"""A None is a length that shows only at run time."""


def new_value(dtype: DType, shape: Sequence[int | str | None], is_sequence: bool = False) -> ir.Value:
    """A value that nothing defines yet: an input, or the output of a node to come."""
    element = ir.TensorType(ir.DataType.from_numpy(dtype))
    return ir.Value(type=ir.SequenceType(element) if is_sequence else element, shape=ir.Shape(shape))


class Region:
    """A graph that is being built, and the nodes that it or an enclosing graph has already."""

    def __init__(self, parent: Region | None = None) -> None:
        self.parent = parent
        self.graph = ir.Graph((), (), nodes=())
        self.known: ChainMap[Hashable, ir.Node] = parent.known.new_child() if parent else ChainMap()

    def sees(self, value: ir.Value) -> bool:
        """Whether its nodes may read a value."""
        return value.graph is self.graph or (self.parent is not None and self.parent.sees(value))


class Builder:
    """One model under construction. Nodes go to `region`, and their names start with `label`."""

    def __init__(self) -> None:
        self.main = self.region = Region()
        self.main.graph.opset_imports[""] = OPSET
        self.label = ""
        self.functions: dict[Any, ir.Function] = {}
        self.kept: list[ir.Value] = []
        """The values that are to be computed though no output needs them."""
        self._constants: dict[Hashable, ir.Value] = {}

    @contextlib.contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        outer, self.region = self.region, region
        try:
            yield
        finally:
            self.region = outer

    def input(self, name: str, dtype: DType, shape: Sequence[int | str | None]) -> ir.Value:
        value = new_value(dtype, shape)
        value.name = name
        self.main.graph.inputs.append(value)
        return value

    def constant(self, array: HostArray) -> ir.Value:
        """An initializer of the main graph, which every region sees."""
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._constants:
            value = self._constants[key] = new_value(array.dtype, array.shape)
            value.name, value.const_value = f"constant {len(self._constants)}", ir.Tensor(np.array(array, order="C"))
            self.main.graph.register_initializer(value)
        return self._constants[key]

    def integers(self, numbers: int | Iterable[int]) -> ir.Value:
        return self.constant(np.array(numbers if isinstance(numbers, int) else list(numbers), INT64))

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """The output of a node of ONNX's own domain."""
        return self.node(op_type, inputs, 1, **attributes).outputs[0]

    def node(self, op_type: str, inputs: Sequence[ir.Value | None], outputs: int, **attributes: Any) -> ir.Node:
        """A node whose outputs depend on its inputs alone. An equal one that is in reach is used again."""
        if (key := (op_type, *inputs, outputs, repr(attributes))) not in self.region.known:
            converted = ir.convenience.convert_attributes(attributes)
            self.region.known[key] = self.add(ir.Node("", op_type, inputs, converted, num_outputs=outputs))
        return self.region.known[key]

    def add(self, node: ir.Node) -> ir.Node:
        node.name = f"{self.label} {node.name or node.op_type}".strip()
        self.region.graph.append(node)
        return node

    def fail_if(self, condition: ir.Value) -> ir.Node:
        """A node that ends the run if a scalar is true, and otherwise gives false.

        ONNX has no assertion, so it is an index out of range.
        """
        index = self.op("Cast", condition, to=ir.DataType.INT64)
        return self.node("Gather", [self.constant(np.zeros(1, BOOL)), index], 1)

    def branch(
        self, condition: ir.Value, regions: Sequence[Region], merged: Sequence[tuple[ir.Value, ir.Value, ir.Value]]
    ) -> ir.Node:
        """An If of two regions. Each of `merged` is a value of the first, one of the second, and the If's output."""
        # An If needs an output, even if it holds nothing but a check.
        merged = [*merged, (condition, condition, new_value(BOOL, ()))]
        outputs = [x[2] for x in merged]
        for side, region in enumerate(regions):
            self._yield(region, [x[side] for x in merged], outputs)
        attributes = [ir.AttrGraph(f"{x}_branch", y.graph) for x, y in zip(("then", "else"), regions, strict=True)]
        return self.add(ir.Node("", "If", [condition], attributes, outputs=outputs))

    def loop(
        self,
        count: ir.Value | None,
        conditions: tuple[ir.Value, ir.Value | None],
        body: Region,
        carried: Sequence[tuple[ir.Value, ir.Value, ir.Value]],
    ) -> ir.Node:
        """A Loop. Each of `carried` is the first value, that at the end of a trip, and the Loop's output.

        `conditions` are those before the first trip and after each, which is None if only `count` ends the loop.
        """
        first, later = conditions
        going = body.graph.inputs[1]
        body.graph.inputs.append(spare := new_value(BOOL, ()))  # A Loop needs an output too.
        carried = [*carried, (first, spare, new_value(BOOL, ()))]
        outputs = [x[2] for x in carried]
        self._yield(body, [later or going, *(x[1] for x in carried)], [going, *outputs])
        body.graph.inputs[0].meta.setdefault(WISH, "%trip")
        going.meta[WISH] = body.graph.outputs[0].meta[WISH] = "%going"
        inputs = [count, first, *(x[0] for x in carried)]
        return self.add(ir.Node("", "Loop", inputs, [ir.AttrGraph("body", body.graph)], outputs=outputs))

    def body(self, carried: Sequence[ir.Value]) -> Region:
        """A region for a Loop's body. Its first input is the trip number."""
        region = Region(self.region)
        region.graph.inputs.extend([new_value(INT64, ()), new_value(BOOL, ()), *carried])
        return region

    def _yield(self, region: Region, values: Sequence[ir.Value], like: Sequence[ir.Value]) -> None:
        with self.inside(region):
            for value, declared in zip(values, like, strict=True):
                # A graph's output must be its own, and listed once.
                output = ir.Value(type=declared.type, shape=declared.shape)
                self.add(ir.Node("", "Identity", [value], outputs=[output]))
                region.graph.outputs.append(output)

    def model(self, name: str, outputs: Sequence[tuple[ir.Value, ir.Value]]) -> ir.Model:
        """The finished model. Each of `outputs` is a value, and a new one with the output's name and type."""
        graph = self.main.graph
        graph.name = name
        for value, output in outputs:
            wanted = output.name
            self.add(ir.Node("", "Identity", [value], outputs=[output]))
            output.name = wanted
            graph.outputs.append(output)
        remove_dead_code(graph, self.kept)
        assign_names(graph)
        return ir.Model(graph, ir_version=_IR_VERSION, producer_name="cudaep", functions=list(self.functions.values()))
