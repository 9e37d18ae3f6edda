"""The programs of one graph. Inputs are compiled in as first seen, and what is seen to change becomes a variable."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from cudaep._compiler import Known, Machine, Program, SequenceSpec, Spec, TensorSpec, translate
from cudaep._errors import UncompilableError
from cudaep._execution.compiled.executable import Executable
from cudaep._execution.values import Raw, RawSequence
from cudaep._graph import Graph
from cudaep._primitives import HostValue, dims

_MOST_REMEMBERED = 1024
_MOST_DISTRUSTED = 4
"""After so many nodes' assumptions have failed, none is made, which bounds the recompilations."""


def spec_of(raw: Raw) -> Spec:
    if raw is None or type(raw) is Known:
        return raw
    if type(raw) is HostValue:
        raise UncompilableError(f"it reads a {raw}, which only the host can hold")
    if type(raw) is RawSequence:
        return SequenceSpec(raw.dtype, tuple(TensorSpec(x.dtype, x.shape) for x in raw))
    return TensorSpec(raw.dtype, raw.shape)


def _key(inputs: Sequence[Raw]) -> Hashable:
    """A plain tuple equals a `TensorSpec`, and is made in a third of the time."""
    return tuple([(x.dtype, x.shape) if type(x) is np.ndarray else spec_of(x) for x in inputs])


class Variants:
    def __init__(self, graph: Graph, load: Callable[[Callable[[Machine], Program]], Executable], most: float) -> None:
        """After `most` translations, inputs that need another are declined."""
        self._graph, self._load, self._allowance = graph, load, most
        self._by_inputs: dict[Hashable, Executable | str] = {}
        self._by_specs: dict[tuple[Spec, ...], Executable | str] = {}
        self._first_seen: dict[Hashable, int] = {}
        self._changing: set[Hashable] = set()
        self._distrusted: set[str] = set()
        self.has_assumed = False
        """Whether some program may break an assumption, and give way to one with other shapes."""

    def find(self, inputs: Sequence[Raw]) -> Executable:
        """Raises `UncompilableError`."""
        key = _key(inputs)
        found = self._by_inputs.get(key)
        if found is None:
            exact = tuple(map(spec_of, inputs))
            found = self._compile(*self._generalise(exact))
            if isinstance(found, str):
                # Some graphs branch on a dimension in a way that only a constant can settle.
                found = self._compile(exact, {})
            if len(self._by_inputs) == _MOST_REMEMBERED:
                self._by_inputs.clear()
            self._by_inputs[key] = found
        if isinstance(found, str):
            raise UncompilableError(found)
        return found

    def known(self, inputs: Sequence[Raw]) -> Executable | None:
        """As `find`, if that has nothing to work out."""
        try:
            found = self._by_inputs.get(_key(inputs))
        except UncompilableError:
            return None
        return None if isinstance(found, str) else found

    def distrust(self, path: str) -> None:
        self._distrusted.add(path)
        self.forget()

    def forget(self) -> None:
        self._allowance += len(self._by_specs)
        self._by_inputs.clear()
        self._by_specs.clear()

    def _may_assume(self, path: str) -> bool:
        self.has_assumed = True
        return path not in self._distrusted and len(self._distrusted) < _MOST_DISTRUSTED

    def _compile(self, specs: tuple[Spec, ...], sizes: Mapping[str, int]) -> Executable | str:
        if specs not in self._by_specs:
            if self._allowance <= 0:
                return "its inputs keep changing in ways that each need a program of their own"
            try:
                self._by_specs[specs] = self._load(
                    lambda machine: translate(self._graph, specs, sizes, machine, self._may_assume)
                )
            except UncompilableError as error:
                self._by_specs[specs] = str(error)
            except RecursionError:
                self._by_specs[specs] = "its expressions are nested too deeply"
            self._allowance -= 1
        return self._by_specs[specs]

    def _generalise(self, exact: Sequence[Spec]) -> tuple[tuple[Spec, ...], dict[str, int]]:
        """With names for the dimensions that have changed, and the larger size that each has had."""
        names: dict[Hashable, str] = {}
        sizes: dict[str, int] = {}

        def tensor(where: Hashable, spec: TensorSpec, declared: Sequence[Any] = ()) -> TensorSpec:
            shape = list(spec.shape)
            for axis, size in enumerate(map(int, spec.shape)):
                key = (where, len(shape), axis)
                if self._first_seen.setdefault(key, size) != size:
                    self._changing.add(key)
                if key in self._changing and size <= dims.MAX_EXTENT:
                    # Dimensions that the model gives one name are one variable, as long as they do agree.
                    is_named = len(declared) == len(shape) and isinstance(declared[axis], str)
                    name = shape[axis] = names.setdefault((declared[axis], size) if is_named else key, str(len(names)))
                    sizes[name] = max(size, self._first_seen[key])
            return TensorSpec(spec.dtype, tuple(shape))

        specs = []
        for position, (spec, value) in enumerate(zip(exact, self._graph.inputs, strict=True)):
            if isinstance(spec, SequenceSpec):
                spec = SequenceSpec(spec.dtype, tuple(tensor((position, k), x) for k, x in enumerate(spec.items)))
            elif isinstance(spec, TensorSpec):
                spec = tensor(position, spec, (value.type and value.type.shape) or ())
            specs.append(spec)
        return tuple(specs), sizes
