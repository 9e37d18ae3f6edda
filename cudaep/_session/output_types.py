"""The types of a model's outputs for some types of its inputs, found without running it."""

from __future__ import annotations

from collections.abc import Sequence

from cudaep._compiler import Known, Spec, TensorSpec, infer_outputs
from cudaep._dtypes import HostArray
from cudaep._graph import Graph, Value, ValueType, inference

Given = ValueType | HostArray | None
"""An input's type, or its constant value, or None if it is not fed."""

_MOST_TRACED_NODES = 600
"""Tracing so many takes about a fifth of a second."""

_NODES_IN_A_FUSED_ONE = 10
"""An operator of another domain, such as a whole attention, takes about as long to trace as so many of ONNX's own."""


def output_types(graph: Graph, given: Sequence[Given]) -> list[ValueType]:
    """Each output's type as far as it can be told, with None for a length that is not certain.

    Exporters declare the lengths of one example, so those are never taken. A declared rank is, where tracing cannot
    tell it or the model is large. The caller checks that when the model runs.
    """
    declared = [_without_lengths(x.type) for x in graph.outputs]
    size = sum(_NODES_IN_A_FUSED_ONE if node.domain else 1 for node in graph.walk())
    if all(map(_is_complete, declared)) and size > _MOST_TRACED_NODES:
        return declared
    found = [traced or x for traced, x in zip(traced_types(graph, given), declared, strict=True)]
    if all(map(_is_complete, found)):
        return found
    types = {value: x for value, x in zip(graph.inputs, given, strict=True) if isinstance(x, ValueType)}
    inferred = map(_without_lengths, inference.output_types(graph, types, {}))
    return [x if _is_complete(x) or not _is_complete(y) else y for x, y in zip(found, inferred, strict=True)]


def traced_types(graph: Graph, given: Sequence[Given]) -> list[ValueType | None]:
    """Each output's type as tracing finds it, however long that takes, or None."""
    return infer_outputs(graph, [_spec(graph, value, x) for value, x in zip(graph.inputs, given, strict=True)])


def _is_complete(found: ValueType) -> bool:
    return found.dtype is not None and found.shape is not None


def _without_lengths(found: ValueType | None) -> ValueType:
    if found is None or found.kind != "tensor" or found.optional or found.host:
        return ValueType()
    return ValueType(dtype=found.dtype, shape=None if found.shape is None else (None,) * len(found.shape))


def _spec(graph: Graph, value: Value, given: Given) -> Spec:
    if not isinstance(given, ValueType):
        constant = graph.constants.get(value) if given is None else given
        return None if constant is None else Known(constant)
    assert given.dtype is not None and given.shape is not None
    return TensorSpec(given.dtype, tuple(f"{value.name} {k}" if n is None else n for k, n in enumerate(given.shape)))
