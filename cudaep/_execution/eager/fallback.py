"""Running what cudaep lacks on onnxruntime's CPU provider, one node at a time."""

from __future__ import annotations

import functools
import importlib
import random
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from cudaep._devices import Device
from cudaep._devices.forking import cached_property
from cudaep._dtypes import BFLOAT16, NARROW, SUPPORTED, HostArray
from cudaep._errors import OperandError, UnsupportedError
from cudaep._execution.eager.backend import EagerBackend, EagerTensor, tensors_of
from cudaep._graph import Model, Node, Value, ValueType
from cudaep._graph.declared import parse_type, tensor_name, value_type
from cudaep._graph.schemas import find_schema
from cudaep._graph.serialization import as_model, as_proto
from cudaep._ops.bodies import is_loop
from cudaep._ops.coverage import lacks, title
from cudaep._primitives import Datum, HostValue, ListSequence, TensorSequence
from cudaep._primitives.randomness import Draws, is_random

_OLDEST_OPSET = 7
"""Of the default domain, in onnxruntime."""

_BITS_OF_A_FLOAT = 24

_FORBIDDEN = "fallback=False forbids running them on onnxruntime"
_ABSENT = "with onnxruntime installed, those that it has would run on its CPU provider"


class Fallback:
    """One session's nodes on onnxruntime. Making it refuses a model that neither of the two can run."""

    def __init__(self, model: Model, device: Device, allowed: bool) -> None:
        self._model, self._is_gpu, self._allowed = model, device.is_gpu, allowed
        self._sessions: dict[tuple[Node, tuple[object, ...]], Any] = {}
        self._names: dict[Node, dict[Value, str]] = {}
        self._announced: set[str] = set()
        lacking = lacks(model.graph)
        if not lacking:
            return
        obstacle = self._obstacle()
        if missing := [(node, name) for node, name in lacking if obstacle or not _onnxruntime_has(node)]:
            first = {name: node.path for node, name in reversed(missing)}
            listed = ", ".join(f"{name} (node '{path}')" for name, path in sorted(first.items()))
            advice = obstacle or "onnxruntime lacks them too"
            message = f"{model.source}: these operators are not supported: {listed}; {advice}"
            path = first[min(first)]
            around = [x.path for x in model.graph.walk() if is_loop(x) and path.startswith(f"{x.path}/")]
            error = UnsupportedError(message, node=path, loop=around[-1] if around else None)
            model.source_lines.add_to(error)
            raise error
        self._announce({title(node) for node, _ in lacking})

    def _obstacle(self) -> str | None:
        return _FORBIDDEN if not self._allowed else _ABSENT if _onnxruntime() is None else None

    def _announce(self, titles: Collection[str]) -> None:
        if new := sorted(set(titles) - self._announced):
            self._announced.update(new)
            copies = (
                "the values are on the host already, so nothing is copied between devices"
                if not self._is_gpu
                else "each such node waits for the device, copies its inputs to the host and its outputs back"
            )
            message = f"cudaep runs {', '.join(new)} on onnxruntime's CPU provider: {copies}, and a loop that holds one"
            warnings.warn(f"{message} is driven from Python. fallback=False forbids this", RuntimeWarning, stacklevel=7)

    @cached_property
    def _constants(self) -> Mapping[Value, HostArray]:
        """The model's constants. They go into onnxruntime's model, where each is copied and packed once."""
        graph = self._model.graph
        arrays = graph.all_constants()
        held = [node for node in graph.walk() if (node.domain, node.op_type) == ("", "Constant")]
        arrays.update((value, node.attributes["value"]) for node in held for value in node.outputs if value)
        return {value: array for value, array in arrays.items() if value not in graph.inputs}

    def run(
        self, backend: EagerBackend, node: Node, values: Mapping[Value, Datum], lack: UnsupportedError
    ) -> list[Datum]:
        """A node's results. `lack` is why cudaep did not run it."""
        if (names := self._names.get(node)) is None:
            names = self._names[node] = self._admit(node, lack)
        fed = {name: values[value] for value, name in names.items() if value not in self._constants}
        if self._is_gpu:
            backend.fetch([x for datum in fed.values() for x in tensors_of(datum)])
        key = node, tuple([x.dtype if type(x) is EagerTensor else _type_of(x) for x in fed.values()])
        # onnxruntime's exceptions have no base but Exception.
        if key not in self._sessions or is_random(node):
            types = {name: _type_of(datum) for name, datum in fed.items()}
            try:
                self._sessions[key] = _open(self._one_node_model(_seeded(node, backend.draws), names, types))
            except Exception as error:
                raise UnsupportedError(f"{lack}, and onnxruntime cannot run it: {error}") from None
        session, declared = self._sessions[key]
        try:
            results = session.run(None, {name: _export(datum) for name, datum in fed.items() if datum is not None})
        except Exception as error:
            raise OperandError(f"onnxruntime, which runs it, failed: {error}") from None
        given = map(self._import, results, declared)
        return [None if value is None else next(given) for value in node.outputs]

    def _admit(self, node: Node, lack: UnsupportedError) -> dict[Value, str]:
        """What onnxruntime is to call the values that a node reads, unless it may not or cannot run the node."""
        if obstacle := self._obstacle():
            raise UnsupportedError(f"{lack}; {obstacle.replace('them', 'it')}")
        if not _onnxruntime_has(node):
            raise lack
        self._announce([title(node)])
        # A subgraph reads outer values by their names.
        captured = {value for graph in node.subgraphs for value in graph.captures}
        return {value: value.name if value in captured else f"input {k}" for k, value in enumerate(node.reads)}

    def _one_node_model(
        self, node: Node, names: Mapping[Value, str], types: Mapping[str, str | None]
    ) -> onnx.ModelProto:
        omitted = {name for name, spelled in types.items() if spelled is None}
        proto = as_proto(
            node, ["" if value is None or names[value] in omitted else names[value] for value in node.inputs]
        )
        inputs = [helper.make_value_info(name, parse_type(spelled)) for name, spelled in types.items() if spelled]
        outputs = [onnx.ValueInfoProto(name=name) for name in proto.output if name]
        weights = [numpy_helper.from_array(self._constants[x], name) for x, name in names.items() if name not in types]
        newest = {domain: max(max(x) for x in known.values()) for domain, known in _operators().items()}
        wanted = {**node.opsets, node.domain: node.opset}
        opsets = {domain: min(opset, newest[domain]) for domain, opset in wanted.items() if domain in newest}
        return as_model(helper.make_graph([proto], "fallback", inputs, outputs, weights), opsets)

    def _import(self, result: Any, spelled: str) -> Datum:
        if result is None:
            return None
        declared = _output_type(spelled)
        if declared.dtype is None or declared.dtype not in SUPPORTED:
            return HostValue(result, spelled)
        if declared.kind == "sequence":
            return ListSequence(declared.dtype, map(self._tensor, result))
        return self._tensor(result)

    def _tensor(self, array: HostArray) -> EagerTensor:
        """A result, to be uploaded when a node on the device wants it, so that a chain of these copies nothing."""
        return EagerTensor(None, array) if self._is_gpu else EagerTensor(array, array, derived=True)


def _seeded(node: Node, draws: Draws) -> Node:
    """A random node with its next draw as its seed, since onnxruntime takes one only when a session opens."""
    if not is_random(node):
        return node
    seed = random.Random(draws.peek(node.path, node.attributes.get("seed"))).getrandbits(_BITS_OF_A_FLOAT)
    draws.advance(node.path, 1)
    attribute = helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed))
    others = [x for x in node.encoded if onnx.AttributeProto.FromString(x).name != "seed"]
    return replace(node, encoded=(*others, attribute.SerializeToString()))


@functools.cache
def _output_type(spelled: str) -> ValueType:
    declared = value_type(parse_type(spelled), "its output")
    assert declared is not None
    return declared


def _onnxruntime() -> Any:
    try:
        return importlib.import_module("onnxruntime")
    except ImportError:
        return None


@functools.cache
def _operators() -> dict[str, dict[str, list[int]]]:
    """By domain and name, the opsets at which onnxruntime knows each operator to have changed."""
    known: dict[str, dict[str, list[int]]] = {}
    for schema in _onnxruntime().capi.onnxruntime_pybind11_state.get_all_operator_schema():
        known.setdefault(schema.domain, {}).setdefault(schema.name, []).append(schema.since_version)
    return known


def _onnxruntime_has(node: Node) -> bool:
    versions = _operators().get(node.domain, {}).get(node.op_type, ())
    if not node.domain and node.opset < _OLDEST_OPSET:
        return False
    schema = find_schema(node.op_type, node.domain, node.opset)
    return any(version <= node.opset for version in versions) if schema is None else schema.since in versions


def _open(model: onnx.ModelProto) -> tuple[Any, list[str]]:
    runtime = _onnxruntime()
    options = runtime.SessionOptions()
    # There is a session for each node, and a pool of threads for each would swamp the machine.
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = runtime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    types = [x.type for x in session.get_outputs()]
    passed = {*types, *(x.type for x in session.get_inputs())}
    if unfit := [name for name in map(tensor_name, NARROW | {BFLOAT16}) if any(name in x for x in passed)]:
        raise TypeError(f"its Python interface does not pass {min(unfit)}")
    return session, types


def _type_of(datum: Datum) -> str | None:
    if datum is None or isinstance(datum, HostValue):
        return None if datum is None else datum.type
    return f"seq({tensor_name(datum.dtype)})" if isinstance(datum, TensorSequence) else tensor_name(datum.dtype)


def _export(datum: Datum) -> Any:
    if isinstance(datum, EagerTensor):
        return np.asarray(datum.host, order="C")
    if isinstance(datum, HostValue):
        return datum.value
    return list(map(_export, tensors_of(datum)))
