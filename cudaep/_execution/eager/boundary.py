"""Where the eager tier's values meet the session's and the compiled tier's."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cudaep import _compiler
from cudaep._compiler import Known
from cudaep._devices import Device
from cudaep._dtypes import FLOATS, DType
from cudaep._execution.eager.backend import EagerBackend, EagerTensor, tensors_of
from cudaep._execution.values import Growing, Raw, RawSequence, spec_of
from cudaep._graph import Graph, Node, Value, Watch
from cudaep._primitives import Datum, HostValue, ListSequence, TensorSequence

_LARGEST_COMPILED_IN = 64


class Constants:
    """A model's constants as the eager tier and the compiler take them, and what else is known not to change."""

    def __init__(self, graph: Graph, device: Device) -> None:
        self._constant, arrays = EagerBackend(device).constant, graph.all_constants()
        self.values: dict[Value, Datum] = {value: self._constant(array) for value, array in arrays.items()}
        self.known = {id(self.values[value]): Known(array) for value, array in arrays.items()}
        """By the `id` of the tensor."""
        self.defaults = {value: self.known[id(self.values[value])] for value in graph.inputs if value in arrays}
        """The overridable initializers."""
        self.tensors = {known: self.values[value] for value, known in self.defaults.items()}
        self.steady: dict[Value, Known | None] = {}
        """The small integers that loops have read, or None for one that has been seen to change."""
        self.infer_rows = functools.lru_cache(maxsize=256)(_compiler.infer_rows)
        self._of_functions: dict[Graph, dict[Value, Datum]] = {}

    def of_function(self, body: Graph) -> dict[Value, Datum]:
        """Those of a function body, which is built during a run."""
        if body not in self._of_functions:
            arrays = body.all_constants().items()
            self._of_functions[body] = {x: self._constant(array) for x, array in arrays if x not in self.values}
        return self._of_functions[body]


class Boundary:
    """One run's conversions between the eager tier's values and the arrays of the session and the compiled tier."""

    def __init__(self, backend: EagerBackend, constants: Constants) -> None:
        self._backend, self._device, self._constants, self._known = backend, backend.device, constants, constants.known

    def fed(self, raw: Raw) -> Datum:
        if isinstance(raw, HostValue):
            return raw
        if raw is None or isinstance(raw, Known):
            return None if raw is None else self._constants.tensors[raw]
        if isinstance(raw, RawSequence):
            return ListSequence(raw.dtype, map(self._fed_tensor, raw))
        return self._fed_tensor(raw)

    def _fed_tensor(self, array: Any) -> EagerTensor:
        if not self._device.is_gpu or not isinstance(array, np.ndarray):
            return self._backend.wrap(array)
        if array.size != 1:
            return EagerTensor(None, array)
        # M, the condition and their like, which the host goes on to read.
        pinned = self._device.pinned(array.shape, array.dtype)
        pinned[...] = array
        return EagerTensor(None, pinned, derived=array.dtype not in FLOATS)

    def computed(self, raw: Raw) -> Any:
        """A value in memory that nothing else refers to."""
        if raw is None or isinstance(raw, RawSequence):
            return None if raw is None else ListSequence(raw.dtype, map(self.computed, raw))
        tensor = self._backend.wrap(raw)
        tensor.is_fresh = True
        return tensor

    def own(self, state: Sequence[Datum]) -> list[Datum]:
        """A loop's final state in memory of its own: it may be a feed, a constant, or one value twice."""
        moved = [k for k, x in enumerate(state) if isinstance(x, EagerTensor) and x.array is not None]
        copies = dict(zip(moved, self._copy([state[k] for k in moved]), strict=True))
        result = list(state)
        for k, array in copies.items():
            old: Any = state[k]
            result[k] = new = self.computed(array)
            if new.host is None and old.derived:
                new.host, new.derived = old.host, True
        return result

    def _copy(self, tensors: Sequence[Any]) -> list[Any]:
        copies = [self._device.empty(x.shape, x.dtype) for x in tensors]
        self._device.helper.copy(list(map(self._backend.contiguous, tensors)), copies)
        return copies

    def outputs(self, results: Sequence[Datum]) -> list[Raw]:
        """Arrays that the caller may keep and change."""
        tensors: list[Any] = [x for datum in results for x in tensors_of(datum)]
        is_fresh = []
        for x in tensors:  # One that comes twice is copied the second time.
            is_fresh.append(x.is_fresh)
            x.is_fresh = False
        copies = iter(self._copy([x for x, fresh in zip(tensors, is_fresh, strict=True) if not fresh]))
        arrays = iter([x.array if fresh else next(copies) for x, fresh in zip(tensors, is_fresh, strict=True)])
        return [_raw(datum, [next(arrays) for _ in tensors_of(datum)]) for datum in results]

    def watched(self, watch: Watch, data: Sequence[Datum]) -> list[Raw | Growing]:
        """What a watch shows of values that the run goes on using."""
        growing = [
            self._growing(x) if name in watch.appended else None for name, x in zip(watch.names, data, strict=True)
        ]
        copies = iter(self._copies([datum for datum, x in zip(data, growing, strict=True) if x is None]))
        return [next(copies) if x is None else x for x in growing]

    def _growing(self, datum: Any) -> Growing | None:
        def items(start: int) -> Raw:
            return self._copies([ListSequence(datum.dtype, map(datum.at, range(start, datum.length)))])[0]

        def rows(start: int) -> Raw:
            return self._copy([self._backend.wrap(self._backend.on_device(datum)[start:])])[0]

        if isinstance(datum, ListSequence):
            return Growing(datum.length, items)
        return Growing(datum.shape[0], rows) if isinstance(datum, EagerTensor) and datum.rank and datum.size else None

    def _copies(self, data: Sequence[Datum]) -> list[Raw]:
        copies = iter(self._copy([x for datum in data for x in tensors_of(datum)]))
        return [_raw(datum, [next(copies) for _ in tensors_of(datum)]) for datum in data]

    def loop_inputs(self, node: Node, values: Mapping[Value, Datum]) -> list[Raw]:
        return [self._loop_input(value, values[value]) for value in node.reads]

    def _loop_input(self, value: Value, datum: Any) -> Raw:
        """A program's input. Small integers may be axes or shapes, so they are compiled in until they change."""
        if id(datum) in self._known:
            return self._known[id(datum)]
        if isinstance(datum, HostValue):
            return datum
        is_small = isinstance(datum, EagerTensor) and datum.dtype not in FLOATS and datum.size <= _LARGEST_COMPILED_IN
        if is_small and datum.derived:
            known = self._constants.steady.setdefault(value, Known(datum.host.copy()))
            if known and known.value.dtype == datum.dtype and np.array_equal(known.value, datum.host):
                return known
            self._constants.steady[value] = None
        return _raw(datum, list(map(self.operand, tensors_of(datum))))

    def operand(self, x: EagerTensor | None) -> Raw:
        """A tensor as a program takes it: on the device, unless it is one element on the host."""
        if x is None or x.array is not None:
            return None if x is None else x.array
        return x.host if x.size == 1 else self._backend.on_device(x)

    def is_constant(self, datum: Datum) -> bool:
        return id(datum) in self._known

    def infer_rows(self, node: Node, values: Mapping[Value, Datum]) -> list[tuple[DType, tuple[int, ...]]]:
        raws = self.loop_inputs(node, values)
        specs = tuple(None if isinstance(raw, HostValue) else spec_of(raw) for raw in raws)
        vaguer = (
            spec_of(spec.value) if isinstance(spec, Known) and id(values[value]) not in self._known else spec
            for value, spec in zip(node.reads, specs, strict=True)
        )
        return self._constants.infer_rows(node, specs, tuple(vaguer))


def _raw(like: Datum, arrays: list[Any]) -> Raw:
    if isinstance(like, HostValue):
        return copy.deepcopy(like.value)
    return RawSequence(like.dtype, arrays) if isinstance(like, TensorSequence) else arrays[0] if arrays else None
