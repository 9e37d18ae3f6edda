"""A function's result as outputs of the model, and the way back from those to Python's objects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from cudaep._building import new_value
from cudaep._devices import asnumpy
from cudaep._jit.objects.arrays import Array, Buffer, OnHost
from cudaep._jit.objects.containers import Column, Columns, Dict, List, LongTuple, Record, Row, Vector
from cudaep._jit.objects.conversion import CONSTANTS, describe
from cudaep._jit.objects.dtypes import as_result
from cudaep._jit.objects.unions import UNUSED, Union, bound, tag_of
from cudaep._jit.python.guards import together
from cudaep._jit.python.outside import Outside
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.tensor import Number, Tensor, cast, part_type, tensor
from cudaep._jit.trace import Refusal


@dataclass(slots=True)
class Outcome:
    """A run's outputs. With `objects`, those that the call has read, a returned argument is the caller's own array.

    The outputs of a sweep have an axis for its `instances`.
    """

    outputs: Sequence[Any]
    objects: Sequence[Any] | None = None
    instances: int | None = None


Decode = Callable[[Outcome], Any]


def _from_pairs(pairs: Any) -> Any:
    """A complex array of one that has the two parts on its last axis."""
    if isinstance(pairs, list):
        return list(map(_from_pairs, pairs))
    return pairs.view(f"c{pairs.dtype.itemsize * 2}").reshape(pairs.shape[:-1])


def _instance(kind: Any, attributes: dict[str, Any]) -> Any:
    """An object with some attributes. Its `__init__` has run already, in the model."""
    made = kind.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made


def _for_each_instance(decode: Decode) -> Decode:
    """For a part of the result that is no array, and so cannot be stacked."""

    def each(outcome: Outcome) -> Any:
        if outcome.instances is None:
            return decode(outcome)
        rows = ([x[k] if isinstance(x, list) else x[k, ...] for x in outcome.outputs] for k in range(outcome.instances))
        return [decode(Outcome(row)) for row in rows]

    return each


class Results:
    """The outputs for a result, and for the arrays from outside that the function has changed."""

    def __init__(self, result: Any, outside: Outside) -> None:
        self._outside = outside
        self.outputs: list[tuple[ir.Value, ir.Value]] = []
        self._arrays: dict[Array, Decode] = {}
        self.decode = self._encode(result, "result")
        changed = ((x, origin) for x, origin in outside.arrays.items() if x.get() is not x.initial)
        self.changed = {origin.read: self._array(x, f"{origin.name}.changed") for x, origin in changed}
        """The new contents of each array that was changed, by the position of its read."""
        for items in outside.packed:
            # The caller would not see a change to an item, nor the model one to an array that an item overlaps.
            if any(x.type.shape for x in items.contents()) and self.changed:
                raise Refusal("jit cannot change an array that may be in a long list of arrays; change a copy")
        if not self.outputs:
            self._tensor(tensor(True), "done")  # A model needs an output.

    def _output(self, name: str, value: ir.Value, like: ir.Value) -> int:
        while name in self._outside.inputs or any(name == x.name for _, x in self.outputs):
            name += "'"
        like.name = name
        self.outputs.append((value, like))
        return len(self.outputs) - 1

    def _tensor(self, x: Tensor, name: str) -> Decode:
        if x.dtype.kind == "c":
            pairs = self._tensor(shapes.stack([x.real, x.imag], -1), name)
            return lambda outcome: _from_pairs(pairs(outcome))
        position = self._output(name, x.value, new_value(x.dtype, x.shape))
        return lambda outcome: outcome.outputs[position]

    def _scalar(self, x: Tensor, name: str) -> Decode:
        decode, is_python = self._tensor(cast(x, x.dtype), name), x.is_python

        def scalar(outcome: Outcome) -> Any:
            array = decode(outcome)
            if outcome.instances is not None:
                return array
            if type(array) is np.ndarray:
                return array.item() if is_python else array[()]
            return asnumpy(array).item() if is_python else array  # CuPy has 0-d arrays for scalars.

        return scalar

    def _array(self, array: Array, name: str) -> Decode:
        if array not in self._arrays:
            self._arrays[array] = self._tensor(as_result(array), name)
        return self._arrays[array]

    def _encode(self, value: Any, name: str) -> Decode:
        value = bound(value, name)
        if isinstance(value, Tensor | Number):
            return self._scalar(tensor(value), name)
        if isinstance(value, OnHost):
            base = self._encode(value.base, name)
            return lambda outcome: asnumpy(base(outcome))
        if isinstance(value, Array):
            array = self._array(value, name)
            if isinstance(value, Buffer) and (origin := self._outside.arrays.get(value)):
                read = origin.read  # The origin would keep this call's array alive.
                return lambda outcome: array(outcome) if outcome.objects is None else outcome.objects[read]
            return array
        if isinstance(value, Union):
            other = self._encode(None if value.other is UNUSED else value.other, name)
            tag, constants = self._scalar(value.tag, f"{name}.kind"), {tag_of(x): x for x in value.constants}
            return _for_each_instance(lambda outcome: constants[k] if (k := tag(outcome)) else other(outcome))
        if isinstance(value, CONSTANTS):
            return lambda _: value
        if isinstance(value, Record):
            attributes = self._encode(Dict(value.contents()), name)
            kind = value.python_class
            return lambda outcome: _instance(kind, attributes(outcome))
        contents = value.contents() if isinstance(value, List | Dict) else value
        if isinstance(contents, Columns):
            items = self._columns(contents.tree, name)
            return _for_each_instance((lambda x: tuple(items(x))) if isinstance(value, LongTuple) else items)
        if not isinstance(contents, tuple | dict):
            raise Refusal(
                f"jit cannot return {describe(value)}; return numbers, arrays, or tuples, lists and dicts of them"
            )
        entries = contents.items() if isinstance(contents, dict) else enumerate(contents)
        parts = [self._encode(item, f"{name}.{key}") for key, item in entries]
        if isinstance(contents, dict):
            keys = list(contents)
            return lambda outcome: {key: part(outcome) for key, part in zip(keys, parts, strict=True)}
        items, make = together(parts), list if isinstance(value, List) else getattr(type(value), "_make", None)
        return items if make is None else lambda outcome: make(items(outcome))

    def _columns(self, tree: Any, name: str) -> Decode:
        if not isinstance(tree, Column):
            parts, make = (
                [self._columns(x, f"{name}.{k}") for k, x in enumerate(tree[:1] if isinstance(tree, Vector) else tree)],
                tree.in_python if isinstance(tree, Row) else getattr(type(tree), "_make", tuple),
            )
            return lambda outcome: list(map(make, zip(*(part(outcome) for part in parts), strict=True)))
        kind = tree.type
        if not kind.shape:
            vector = self._tensor(tree.vector, name)
            return lambda outcome: (np.ndarray.tolist if kind.is_python else list)(asnumpy(vector(outcome)))
        own = [self._output(name, x, new_value(part_type(kind.dtype), kind.shape, True)) for x in tree.parts]
        if len(own) == 1:
            return lambda outcome: outcome.outputs[own[0]]
        return lambda outcome: [x + 1j * y for x, y in zip(*(outcome.outputs[k] for k in own), strict=True)]
