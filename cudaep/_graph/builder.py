"""The walk over a `ModelProto` that resolves names, inlines functions, checks each node and builds the `Graph`.

It reads the protobuf directly. Going through onnx-ir would build every graph twice, and that library refuses or drops
things that a model may hold, such as sparse tensors and graphs passed to functions.
"""

from __future__ import annotations

import contextlib
import difflib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx

from cudaep._dtypes import ON_HOST, HostArray, describe
from cudaep._errors import ModelError, UnsupportedError
from cudaep._graph import declared, serialization, tensors
from cudaep._graph.external import ExternalData
from cudaep._graph.fusion import Fusion
from cudaep._graph.model import Graph, Node, Value, ValueType
from cudaep._graph.names import domain_name, plural, text
from cudaep._graph.nibbles import NIBBLE_TYPES, Nibbles
from cudaep._graph.passes import NIBBLES, HostConstants, runnable_order, upgrade_scan
from cudaep._graph.schemas import body_input_count, check_bodies, find_schema, first_schema, implied_opset
from cudaep._graph.source_lines import SourceLines

FunctionKey = tuple[str, str, str]  # Domain, name and overload.

Operands = tuple[Value | None, ...]

# Bodies and calls are walked by recursion, here and in every later layer. Nodes in a row are not.
MAX_DEPTH = 100
"""The deepest nesting of bodies and function calls together."""

MAX_BODY_DEPTH = 32
"""The deepest nesting of bodies alone. Protobuf reads no file that nests them deeper, but function calls can."""

MAX_NODES = 1_000_000
"""The most nodes of a model, with every function call inlined."""

_OF_BLOCK_GATHERS = {"gather_axis", "quantize_axis", "block_size", "bits"}
"""With another attribute GatherBlockQuantized goes to the fallback, which needs its table as the model has it."""

Size = Counter[str | None]
"""A number of nodes under None, and under the name of each attribute how often a graph passed in it is copied."""


class BoundAttribute(NamedTuple):
    """An attribute and where it was written: a graph passed to a function still reads its caller's names."""

    proto: onnx.AttributeProto
    scope: Scope


@dataclass(eq=False)
class Scope:
    """The names of one graph or of one call of a function.

    `prefix` starts the paths of its nodes. `arguments` and `calls` are the attributes of the enclosing function and
    the functions being inlined. `defined` maps an omitted input of a function to None, and `upcoming` holds the
    results of the nodes that have not been reached yet.
    """

    prefix: str
    opsets: Mapping[str, int]
    arguments: Mapping[str, BoundAttribute] = field(default_factory=dict)
    calls: tuple[FunctionKey, ...] = ()
    outer: Scope | None = None
    defined: dict[str, Value | None] = field(default_factory=dict)
    upcoming: dict[str, Value] = field(default_factory=dict)

    def nested(self, prefix: str) -> Scope:
        return Scope(prefix, self.opsets, self.arguments, self.calls, self)

    def check_fresh(self, name: str, where: str) -> None:
        if not name:
            raise ModelError(f"{where}: expected a name but found none")
        if name in self.defined or name in self.upcoming:
            raise ModelError(f"{where}: expected one definition of '{name}' in its graph but found a second")

    def lookup(self, name: str, where: str) -> Value | None:
        # Definitions already passed come first, so `x = Neg(x)` in a body reads the outer x and only then hides it.
        for scope in self._chain():
            if name in scope.defined:
                return scope.defined[name]
        for scope in self._chain():
            if name in scope.upcoming:
                return scope.upcoming[name]
        close = difflib.get_close_matches(name, [known for scope in self._chain() for known in scope.defined], n=1)
        advice = f"; is it '{close[0]}'?" if close else ""
        raise ModelError(
            f"{where}: expected '{name}' to be an input, an initializer or a node's output, "
            f"but no graph in scope defines it{advice}"
        )

    def _chain(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.outer


@dataclass
class _Contents:
    """What a graph collects, from its own nodes and from the functions that they call."""

    nodes: list[Node] = field(default_factory=list)
    constants: dict[Value, HostArray] = field(default_factory=dict)


class GraphBuilder:
    """The builder of one model's graph, which knows its functions, opsets and node paths."""

    def __init__(
        self, model: onnx.ModelProto, external: ExternalData, built: Mapping[str, Graph] | None = None
    ) -> None:
        """Start on `model`. `built` has the graphs that nodes of `PRIVATE_DOMAIN` stand in for."""
        self._built = built or {}
        self._host_constants = HostConstants()
        self._fixed: dict[Value | None, HostArray | Nibbles] = {}
        self._fusion = Fusion(self._fixed, self._host_constants.unpack)
        self._model = model
        self._external = external
        self._opsets = _opsets(model.opset_import)
        self._depth = self._body_depth = 0
        self._paths: set[str] = set()
        self.source_lines = SourceLines()
        self._decoded: dict[int, tuple[object, Any]] = {}
        self._functions: dict[FunctionKey, onnx.FunctionProto] = {}
        for function in model.functions:
            key = (domain_name(function.domain), text(function.name), text(function.overload))
            if key in self._functions:
                raise ModelError(f"expected one definition of function {_title(key)} but found a second")
            self._functions[key] = function

    def main_graph(self) -> Graph:
        proto = self._model.graph
        _check_size(proto, self._functions)
        arrays = self._initializers(proto, "")
        # Before IR version 4 every initializer had to be listed as an input, so the listing means nothing.
        fixed = {name for name, array in arrays.items() if self._model.ir_version < 4 or array.dtype in ON_HOST}
        listed = [info for info in proto.input if text(info.name) not in fixed]
        inputs = [
            Value(text(info.name), declared.value_type(info.type, f"input '{text(info.name)}'")) for info in listed
        ]
        for value in inputs:
            if value.name in arrays:
                _check_default(value, arrays[value.name])
        types = _hints(proto.value_info)
        for info in proto.output:
            name = text(info.name)
            types[name] = declared.value_type(info.type, f"output '{name}'", any_element=True) or types.get(name)
        return self._graph(proto, Scope("", self._opsets), inputs, arrays, types)

    def _body(self, proto: onnx.GraphProto, scope: Scope, passed: int) -> Graph:
        arrays = self._initializers(proto, scope.prefix)
        inputs = [Value(text(info.name), declared.hint(info.type)) for info in proto.input]
        # An initializer listed as an input is, as in onnxruntime, an input only if the node passes a value for it.
        if len(inputs) == passed:
            for value in inputs:
                arrays.pop(value.name, None)
        else:
            inputs = [value for value in inputs if value.name not in arrays]
        self._body_depth += 1
        if self._body_depth > MAX_BODY_DEPTH:
            raise _too_deep(scope.prefix[:-1], "bodies", MAX_BODY_DEPTH)
        graph = self._graph(proto, scope, inputs, arrays, _hints([*proto.value_info, *proto.output]))
        self._body_depth -= 1
        return graph

    def _initializers(self, proto: onnx.GraphProto, prefix: str) -> dict[str, HostArray | Nibbles]:
        stored: list[tuple[str, Any, Any]] = [(text(x.name), x, tensors.as_stored) for x in proto.initializer]
        stored += [(text(item.values.name), item, tensors.sparse) for item in proto.sparse_initializer]
        arrays: dict[str, HostArray | Nibbles] = {}
        for name, item, decode in stored:
            where = _within(prefix, f"initializer '{name}'")
            if name in arrays:
                raise ModelError(f"{where}: expected one definition of '{name}' in its graph but found a second")
            arrays[name] = self._once(decode, item, where)
        return arrays

    def _once(self, decode: Any, proto: object, where: str) -> Any:
        """Decode a message once, so that all calls of a function share its weights."""
        if id(proto) not in self._decoded:
            # Protobuf returns the same wrapper for a message only for as long as something holds it.
            self._decoded[id(proto)] = (proto, decode(proto, self._external, where))
        return self._decoded[id(proto)][1]

    def _graph(
        self,
        proto: onnx.GraphProto,
        scope: Scope,
        inputs: Sequence[Value],
        arrays: Mapping[str, HostArray | Nibbles],
        types: Mapping[str, ValueType | None],
    ) -> Graph:
        contents = _Contents()
        for index, value in enumerate(inputs):
            scope.check_fresh(value.name, _within(scope.prefix, f"input {index}"))
            scope.defined[value.name] = value
        for name, array in arrays.items():
            constant = scope.defined.get(name) or Value(name, ValueType(dtype=array.dtype, shape=array.shape))
            scope.defined[name] = constant
            self._add_constant(constant, array, scope.prefix + name, contents)
        for value in inputs:
            self._fixed.pop(value, None)
        self._add_nodes(proto.node, scope, contents, types, {})
        outputs = tuple(_result(scope, text(info.name), index) for index, info in enumerate(proto.output))
        arranged = self._fusion.arranged(runnable_order(contents.nodes), outputs)
        nodes = tuple(self._host_constants.settled(arranged, outputs, contents.constants))
        graph = Graph(tuple(inputs), outputs, nodes, contents.constants)
        return graph if scope.outer is None else graph.with_captures()

    def _add_constant(self, value: Value, array: HostArray | Nibbles, path: str, contents: _Contents) -> None:
        if not isinstance(array, Nibbles) and array.dtype in NIBBLE_TYPES:
            array = Nibbles.of(array)
        self._fixed[value] = array
        if isinstance(array, Nibbles) or array.dtype in ON_HOST:
            contents.nodes.append(self._host_constants.node(value, array, self._path(path, 0)))
        else:
            contents.constants[value] = array

    def _add_nodes(
        self,
        protos: Iterable[onnx.NodeProto],
        scope: Scope,
        contents: _Contents,
        types: Mapping[str, ValueType | None],
        results: Mapping[str, Value],
    ) -> None:
        """Add a graph's or a function's nodes. `results` has the caller's values for what a function returns."""
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise _too_deep(scope.prefix[:-1], "bodies and function calls", MAX_DEPTH)
        # All results are declared before any input is resolved, since nodes may be out of order.
        entries = []
        for index, proto in enumerate(protos):
            path = self._path(scope.prefix + (text(proto.name) or f"{text(proto.op_type)}#{index}"), index)
            self.source_lines.record(path, proto, scope.prefix[:-1] if scope.calls else None)
            names = [text(name) for name in proto.output]
            for name in filter(None, names):
                scope.check_fresh(name, path)
                scope.upcoming[name] = results.get(name) or Value(name, types.get(name))
            entries.append((proto, path, names))
        for proto, path, names in entries:
            try:
                inputs = tuple(scope.lookup(text(name), path) if name else None for name in proto.input)
                self._add_node(proto, path, inputs, tuple(map(scope.upcoming.get, names)), scope, contents)
            except (ModelError, UnsupportedError) as error:
                if error.node is None:
                    error.node = path
                    self.source_lines.add_to(error)
                elif error.loop is None and proto.op_type in ("Loop", "Scan"):
                    error.loop = path
                raise
            for name in filter(None, names):
                scope.defined[name] = scope.upcoming.pop(name)
        self._depth -= 1

    def _path(self, path: str, index: int) -> str:
        while path in self._paths:
            path = f"{path}#{index}"
        self._paths.add(path)
        _check_node_count(len(self._paths))
        return path

    def _add_node(
        self, proto: onnx.NodeProto, path: str, inputs: Operands, outputs: Operands, scope: Scope, contents: _Contents
    ) -> None:
        op_type, domain = text(proto.op_type), domain_name(proto.domain)
        if not op_type:
            raise ModelError(f"{path}: expected an operator's name but found none")
        bound = _bind(proto.attribute, scope, path)
        key = (domain, op_type, text(proto.overload))
        if key in self._functions:
            self._inline(key, path, inputs, outputs, bound, scope, contents)
            return
        if domain == serialization.PRIVATE_DOMAIN and op_type in self._built:
            self._splice(self._built[op_type], path, inputs, outputs, contents)
            return
        if not scope.opsets:
            raise ModelError(
                f"{path}: expected an opset import for '{domain or 'ai.onnx'}', the domain of {op_type}, but found none"
            )
        opset = scope.opsets[domain] if domain in scope.opsets else implied_opset(domain)
        values: dict[str, Any] = {}
        if schema := find_schema(op_type, domain, opset) or first_schema(op_type, domain):
            inputs, outputs = _trim(inputs, schema.input_counts[-1]), _trim(outputs, schema.output_counts[-1])
            schema.check_operands(inputs, outputs, path)
            schema.check_attributes({name: attribute.proto.type for name, attribute in bound.items()}, path)
            values.update(schema.defaults)
        is_control = not domain and op_type in ("Loop", "Scan", "If")
        is_constant = (domain, op_type) == ("", "Constant")
        where = f"{path}: constant '{outputs[0].name}'" if is_constant and outputs[0] else path
        for name, (attribute, home) in bound.items():
            if attribute.type == onnx.AttributeProto.GRAPH:
                passed = body_input_count(op_type, opset, len(inputs))
                with contextlib.nullcontext() if is_control else self._fusion.apart():
                    values[name] = self._body(attribute.g, home.nested(f"{path}/{name}/"), passed)
            else:
                values[name] = self._once(tensors.decode_attribute, attribute, f"{where}: attribute '{name}'")
        if is_constant:
            array = tensors.constant_value(values, where)
            if outputs[0] is not None:
                self._add_constant(outputs[0], array, path, contents)
            return
        if (domain, op_type) == ("com.microsoft", "GatherBlockQuantized") and values.keys() <= _OF_BLOCK_GATHERS:
            packed = self._host_constants.pack(inputs[0], contents.constants) if inputs and inputs[0] else None
            if packed:
                inputs = (packed[0], *self._host_constants.unpack(inputs[1:], contents.constants))
                values[NIBBLES] = packed[1]
        # Loop, Scan and If are always cudaep's own, and their bodies may hold most of a model's weights.
        encoded = tuple(
            serialization.encode(name, attribute.proto, self._external, bool(schema and schema.has_body))
            for name, attribute in bound.items()
            if not is_control
        )
        node = Node(op_type, domain, opset, path, inputs, outputs, values, encoded, scope.opsets)
        check_bodies(node)
        contents.nodes.append(self._fusion.fused(upgrade_scan(node), contents.constants))

    def _splice(self, graph: Graph, path: str, inputs: Operands, outputs: Operands, contents: _Contents) -> None:
        """Put a graph that is built already in the place of the node that stands in for it."""
        if (len(inputs), len(outputs)) != (len(graph.inputs), len(graph.outputs)):
            raise ModelError(
                f"{path}: expected a graph of {plural(len(inputs), 'input')} but found {len(graph.inputs)}"
            )
        for index, (source, target) in enumerate(
            zip((*inputs, *graph.outputs), (*graph.inputs, *outputs), strict=True)
        ):
            contents.nodes.append(Node("Identity", "", 1, f"{path}#{index}", (source,), (target,)))
        contents.nodes += graph.nodes
        contents.constants.update(graph.constants)

    def _inline(
        self,
        key: FunctionKey,
        path: str,
        inputs: Operands,
        outputs: Operands,
        bound: Mapping[str, BoundAttribute],
        caller: Scope,
        contents: _Contents,
    ) -> None:
        function = self._functions[key]
        if key in caller.calls:
            chain = " calls ".join(map(_title, (*caller.calls[caller.calls.index(key) :], key)))
            raise ModelError(f"{path}: expected functions without recursion but found that {chain}")
        formals, returned = [text(name) for name in function.input], [text(name) for name in function.output]
        inputs, outputs = _trim(inputs, len(formals)), _trim(outputs, len(returned))
        for noun, found, most in (("input", len(inputs), len(formals)), ("output", len(outputs), len(returned))):
            if found > most:
                raise ModelError(
                    f"{path}: expected at most {plural(most, noun)} for function {_title(key)} but found {found}"
                )
        opsets, calls = {**self._opsets, **_opsets(function.opset_import)}, (*caller.calls, key)
        defaults = _bind(function.attribute_proto, Scope(f"{path}/", opsets, calls=calls), path)
        scope = Scope(f"{path}/", opsets, {**defaults, **bound}, calls)
        for index, name in enumerate(formals):
            scope.check_fresh(name, _within(scope.prefix, f"input {index}"))
            scope.defined[name] = inputs[index] if index < len(inputs) else None
        results = {name: value for name, value in zip(returned, outputs, strict=False) if value is not None}
        self._add_nodes(function.node, scope, contents, _hints(function.value_info), results)
        for index, (name, value) in enumerate(zip(returned, outputs, strict=False)):
            # No node made the caller's value if the function returns an input, or one name twice.
            if value is not None and (result := _result(scope, name, index)) is not value:
                copy = self._path(f"{path}/output#{index}", index)
                contents.nodes.append(Node("Identity", "", opsets.get("", 1), copy, (result,), (value,)))


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets: dict[str, int] = {}
    for entry in imports:
        domain = domain_name(entry.domain)
        if entry.version < 1 and not domain:
            raise ModelError(f"expected an opset of at least 1 for 'ai.onnx' but found {entry.version}")
        # The specification binds a node to the highest version of a domain that is imported twice.
        opsets[domain] = max(entry.version, opsets.get(domain, 0))
    return opsets


def _bind(protos: Iterable[onnx.AttributeProto], scope: Scope, path: str) -> dict[str, BoundAttribute]:
    """A node's attributes, with references to those of the enclosing function followed."""
    bound: dict[str, BoundAttribute] = {}
    for proto in protos:
        name = text(proto.name)
        if name in bound:
            raise ModelError(f"{path}: expected one attribute '{name}' but found a second")
        if name.startswith("__"):  # Reserved for tools' own notes.
            continue
        reference = text(proto.ref_attr_name)
        if not reference:
            bound[name] = BoundAttribute(proto, scope)
        elif not scope.calls:
            raise ModelError(
                f"{path}: expected a value for attribute '{name}' but found a reference to '{reference}' "
                "outside any function"
            )
        elif reference in scope.arguments:  # One that the call leaves out is left out here too.
            bound[name] = scope.arguments[reference]
    return bound


def _hints(infos: Iterable[onnx.ValueInfoProto]) -> dict[str, ValueType | None]:
    return {text(info.name): hint for info in infos if (hint := declared.hint(info.type))}


def _result(scope: Scope, name: str, index: int) -> Value:
    where = _within(scope.prefix, f"output {index}")
    value = scope.lookup(name, where)
    if value is None:
        raise ModelError(f"{where}: expected a value for '{name}' but it is an input that the function's call omits")
    return value


def _check_default(value: Value, array: HostArray | Nibbles) -> None:
    expected = value.type or ValueType()
    dtype = array.dtype if expected.dtype is None else expected.dtype
    shape = array.shape if expected.shape is None else expected.shape
    fits = len(shape) == array.ndim and all(
        want == size for want, size in zip(shape, array.shape, strict=True) if isinstance(want, int)
    )
    if expected.kind != "tensor" or dtype != array.dtype or not fits:
        spelled = describe(dtype, ("?" if size is None else size for size in shape))
        raise ModelError(
            f"initializer '{value.name}': expected a {expected.kind} of {spelled}, as the input of that name is "
            f"declared, but found {describe(array.dtype, array.shape)}"
        )


def _trim(operands: Operands, most: int) -> Operands:
    """Drop omitted operands beyond those that the operator has."""
    return operands if any(operands[most:]) else operands[:most]


def _within(prefix: str, what: str) -> str:
    return f"{prefix[:-1]}: {what}" if prefix else what


def _title(key: FunctionKey) -> str:
    domain, name, overload = key
    return (f"{domain}.{name}" if domain else name) + (f":{overload}" if overload else "")


def _too_deep(where: str, what: str, limit: int) -> UnsupportedError:
    shown = where if len(where) <= 120 else f"{where[:60]}...{where[-60:]}"
    return UnsupportedError(f"{shown}: {what} nest more than {limit} deep, which is the limit")


def _check_size(graph: onnx.GraphProto, functions: Mapping[FunctionKey, onnx.FunctionProto]) -> None:
    """Refuse a model that is too large or too deep once its functions are inlined.

    It counts without inlining: a few functions that each call the next twice would fill the memory.
    """
    sizes: dict[FunctionKey, Size] = {}

    def of_nodes(nodes: Iterable[onnx.NodeProto], depth: int) -> Size:
        total: Size = Counter()
        for node in nodes:
            if depth > MAX_DEPTH:
                raise _too_deep(text(node.name or node.op_type), "bodies and function calls", MAX_DEPTH)
            total[None] += 1
            key = (domain_name(node.domain), text(node.op_type), text(node.overload))
            copies, attributes = None, list(node.attribute)
            if key in functions:
                if key not in sizes:
                    sizes[key] = Counter()  # Recursion is the builder's to report.
                    sizes[key] = of_nodes(functions[key].node, depth + 1)
                copies = sizes[key]
                total[None] += copies[None]
                given = {attribute.name for attribute in attributes}
                attributes += [default for default in functions[key].attribute_proto if default.name not in given]
            for attribute in attributes:
                times = 1 if copies is None else copies[text(attribute.name)]
                if attribute.ref_attr_name:
                    total[text(attribute.ref_attr_name)] += times
                elif times and attribute.type == onnx.AttributeProto.GRAPH:
                    total.update({name: times * n for name, n in of_nodes(attribute.g.node, depth + 1).items()})
        return total

    _check_node_count(of_nodes(graph.node, 1)[None])


def _check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise UnsupportedError(f"with its functions inlined, the model has more than the limit of {MAX_NODES:,} nodes")
