"""Hold a node to the schema that the installed onnx has for its operator."""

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
from cudaep._graph.attributes import decode
from cudaep._graph.external import ExternalData
from cudaep._graph.model import Value
from cudaep._graph.names import plural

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
            name: decode(attribute.default_value, ExternalData(None), name)
            for name, attribute in attributes.items()
            if attribute.default_value.type
        },
    )


def first_schema(op_type: str, domain: str) -> Schema | None:
    """For an operator used before the opset that brought it, as onnxruntime's optimiser uses LayerNormalization."""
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
