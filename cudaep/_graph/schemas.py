"""Checks of a node: against its operator's schema in the installed onnx, and for control flow against its bodies."""

from __future__ import annotations

import difflib
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from onnx.defs import OpSchema

from cudaep._errors import ModelError
from cudaep._graph.external import ExternalData
from cudaep._graph.model import Node, Value
from cudaep._graph.names import plural
from cudaep._graph.tensors import decode_attribute

_UNBOUNDED = 2**31 - 1
_TYPE_CODES = {getattr(OpSchema.AttrType, name, None): code for name, code in onnx.AttributeProto.AttributeType.items()}


@dataclass(frozen=True)
class Schema:
    """What the checks need of an `OpSchema`, read once: each access to one copies out of C++."""

    title: str
    since: int
    has_body: bool
    input_names: tuple[str, ...]
    optional_inputs: frozenset[int]
    input_counts: range
    output_counts: range
    attribute_types: Mapping[str, int]
    required: tuple[str, ...]
    defaults: Mapping[str, Any]

    def check_operands(self, inputs: Sequence[Value | None], outputs: Sequence[Value | None], path: str) -> None:
        for noun, found, counts in (("input", inputs, self.input_counts), ("output", outputs, self.output_counts)):
            if len(found) not in counts:
                raise ModelError(f"{path}: expected {_spell(counts, noun)} for {self.title} but found {len(found)}")
        for index, value in enumerate(inputs):
            # The last formal input stands for all of a variadic list.
            if value is None and (formal := min(index, len(self.input_names) - 1)) not in self.optional_inputs:
                raise ModelError(
                    f"{path}: expected a value for input {index} ('{self.input_names[formal]}') of {self.title} "
                    "but it is omitted"
                )

    def check_attributes(self, types: Mapping[str, int], path: str) -> None:
        for name, found in types.items():
            expected = self.attribute_types.get(name)
            if expected is None:
                known = ", ".join(sorted(self.attribute_types)) or "no attributes"
                close = difflib.get_close_matches(name, self.attribute_types, n=1)
                advice = f"; is it '{close[0]}'?" if close else ""
                raise ModelError(f"{path}: {self.title} takes {known} but found attribute '{name}'{advice}")
            if found != expected:
                spell = onnx.AttributeProto.AttributeType.Name
                raise ModelError(
                    f"{path}: expected attribute '{name}' of {self.title} to be {spell(expected)} "
                    f"but found {spell(found)}"
                )
        for name in self.required:
            if name not in types:
                raise ModelError(f"{path}: expected attribute '{name}', which {self.title} requires, but it is absent")


def original(op_type: str, domain: str, opset: int) -> Any:
    """The `OpSchema`, whose type stubs lack what concerns function bodies."""
    return onnx.defs.get_schema(op_type, min(opset, _UNBOUNDED), domain)


@functools.lru_cache(maxsize=4096)
def find_schema(op_type: str, domain: str, opset: int) -> Schema | None:
    """The newest schema that is no newer than `opset`, or None for an operator that onnx does not know."""
    try:
        schema = original(op_type, domain, opset)
    except onnx.defs.SchemaError:
        return None
    attributes = schema.attributes
    optional = OpSchema.FormalParameterOption.Optional
    return Schema(
        title=f"{op_type} (opset {opset})",
        since=schema.since_version,
        has_body=schema.has_function or schema.has_context_dependent_function,
        input_names=tuple(formal.name for formal in schema.inputs),
        optional_inputs=frozenset(index for index, formal in enumerate(schema.inputs) if formal.option == optional),
        input_counts=range(schema.min_input, schema.max_input + 1),
        output_counts=range(schema.min_output, schema.max_output + 1),
        attribute_types={name: _TYPE_CODES[attribute.type] for name, attribute in attributes.items()},
        required=tuple(name for name, attribute in attributes.items() if attribute.required),
        defaults={
            name: decode_attribute(attribute.default_value, ExternalData(None), name)
            for name, attribute in attributes.items()
            if attribute.default_value.type
        },
    )


def has_function_body(op_type: str, domain: str, opset: int) -> bool:
    """Whether ONNX defines an operator by a body of other operators."""
    schema = find_schema(op_type, domain, opset)
    return schema is not None and schema.has_body


def first_schema(op_type: str, domain: str) -> Schema | None:
    """The oldest schema of an operator, or None.

    It serves a model that uses the operator before the opset that brought it, as onnxruntime's optimiser uses
    LayerNormalization.
    """
    if not onnx.defs.has(op_type, domain):
        return None
    return next(filter(None, (find_schema(op_type, domain, opset) for opset in itertools.count(1))))


@functools.lru_cache(maxsize=64)
def implied_opset(domain: str) -> int:
    """The opset of a domain that a model uses without importing it: as in onnxruntime, the newest."""
    return max((schema.since_version for schema in onnx.defs.get_all_schemas() if schema.domain == domain), default=1)


def _spell(counts: range, noun: str) -> str:
    if counts[-1] >= _UNBOUNDED:
        return f"at least {plural(counts[0], noun)}"
    return plural(counts[0], noun) if len(counts) == 1 else f"{counts[0]} to {counts[-1]} {noun}s"


def body_input_count(op_type: str, opset: int, node_inputs: int) -> int:
    """How many values a node passes to its body."""
    # If keeps its condition, and Scan 8 its sequence lengths. Loop trades the trip count for the trip number.
    return node_inputs - (op_type == "If" or (op_type == "Scan" and opset < 9))


def check_bodies(node: Node) -> None:
    """Check that a Loop, a Scan or an If agrees with its bodies, which its schema cannot express."""
    if node.domain == "" and node.op_type in _BODY_CHECKS:
        _BODY_CHECKS[node.op_type](node)


def _check_if(node: Node) -> None:
    for name in ("then_branch", "else_branch"):
        branch = node.attributes[name]
        _expect(node, f"{name} to take", 0, "input", len(branch.inputs), "a branch reads outer values by name")
        _expect(node, f"{name} to return", len(node.outputs), "output", len(branch.outputs), "as many as the If has")


def _check_loop(node: Node) -> None:
    carried = len(node.inputs) - 2
    _check_body(node, carried, f"the trip number, the condition and {plural(carried, 'carried value')}")
    why = f"the condition and the Loop's {plural(len(node.outputs), 'output')}"
    _expect(node, "the body to return", 1 + len(node.outputs), "output", len(node.attributes["body"].outputs), why)


def _check_scan(node: Node) -> None:
    operands = body_input_count("Scan", node.opset, len(node.inputs))
    scanned = node.attributes["num_scan_inputs"]
    if not 1 <= scanned <= operands:
        raise ModelError(f"{node.path}: expected num_scan_inputs from 1 to {operands} but found {scanned}")
    carried = operands - scanned
    _check_body(node, carried, f"{plural(carried, 'carried value')} and {plural(scanned, 'scan input')}")
    returned = len(node.attributes["body"].outputs)
    _expect(node, "the body to return", len(node.outputs), "output", returned, "as many as the Scan has")
    for name in (
        "directions",
        "scan_input_directions",
        "scan_input_axes",
        "scan_output_directions",
        "scan_output_axes",
    ):
        values = node.attributes.get(name)
        if values is None:
            continue
        count, each = (returned - carried, "output") if "output" in name else (scanned, "input")
        _expect(node, f"{name} to have", count, "element", len(values), f"one per scan {each}")
        if name.endswith("directions") and not set(values) <= {0, 1}:
            raise ModelError(f"{node.path}: expected {name} of 0 (forward) or 1 (reverse) but found {list(values)}")


def _check_body(node: Node, carried: int, inputs_are: str) -> None:
    passed = body_input_count(node.op_type, node.opset, len(node.inputs))
    _expect(node, "the body to take", passed, "input", len(node.attributes["body"].inputs), inputs_are)
    if len(node.outputs) < carried:
        raise ModelError(
            f"{node.path}: expected at least {plural(carried, 'output')} (one per carried value) "
            f"but found {len(node.outputs)}"
        )


def _expect(node: Node, what: str, expected: int, noun: str, found: int, why: str) -> None:
    if found != expected:
        raise ModelError(f"{node.path}: expected {what} {plural(expected, noun)} ({why}) but found {found}")


_BODY_CHECKS = {"If": _check_if, "Loop": _check_loop, "Scan": _check_scan}
