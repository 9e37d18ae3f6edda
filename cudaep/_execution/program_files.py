"""Whole programs in the code cache, so that a warm start traces nothing.

An entry is a pickled `Program`, or the reason why there is none. It refers to the model's weights by position, and
holds only what was folded from them. Its key has all that a translation depends on, cudaep's own source included.
"""

from __future__ import annotations

import hashlib
import io
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np

from cudaep._compiler import MOST_REPACKED_BYTES, Known, Program, Request, host_target, translate
from cudaep._devices import cache, cancellation
from cudaep._devices.cache import build_id
from cudaep._devices.forking import cached_property
from cudaep._dtypes import UINT8
from cudaep._errors import UncompilableError
from cudaep._execution.weights import Weights
from cudaep._graph import Graph, Model, Node, Watch
from cudaep._ops import custom

_MOST_FOLDED_BYTES = 1 << 26
"""A program that holds more is not stored. Folding again is about as quick as reading it back."""

_ALWAYS_HASHED_BYTES, _HASHED_BYTES_PER_NODE = 1 << 26, 1 << 20
"""Translating a node takes about as long as hashing so many bytes. A heavier model is quicker to translate again."""

_BYTES_PER_POLL = 1 << 24


class ProgramFiles:
    """The stored programs of one model."""

    def __init__(self, model: Model, weights: Weights) -> None:
        self._model, self._weights = model, weights
        self.is_large = sum(x.nbytes for x in weights.arrays) > MOST_REPACKED_BYTES
        """Whether the time goes into products that take any size, so that one program serves every length."""

    def has_program(self, graph: Graph, request: Request) -> bool:
        """Whether a large model's program is stored. Its weights are hashed only if some model like it has one."""
        if cache.find(self._mark(), ".mark") is None or self._digest is None:
            return False
        entry = cache.find(list(self._key(graph, request)), ".program")
        return entry is not None and bool(entry.content) and isinstance(self._loads(entry.content), Program)

    def _mark(self) -> list[str]:
        return [build_id(), hashlib.sha256(next(self._model.stored.fingerprint())).hexdigest()]

    def program(self, graph: Graph, request: Request) -> Program:
        """What `translate` gives or raises. `graph` is the model's, or a loop of it, perhaps with nodes added."""
        if self._digest is None:
            return translate(graph, request)
        made: list[Program | str] = []

        def build() -> bytes:
            try:
                made.append(translate(graph, request))
            except UncompilableError as error:
                made.append(str(error))
            return self._dumps(made[0])

        stored = cache.fetch(list(self._key(graph, request)), ".program", build).content
        if self.is_large:
            cache.fetch(self._mark(), ".mark", bytes)
        found = made[0] if made else self._loads(stored) if stored else translate(graph, request)
        if isinstance(found, str):
            raise UncompilableError(found)
        return found

    @cached_property
    def _digest(self) -> str | None:
        """The digest of the model with its weights, or None if its programs are not to be stored."""
        nodes, parts = sum(1 for _ in self._model.graph.walk()), list(self._model.stored.fingerprint())
        # The first part is empty if the model is too large for protobuf to write.
        if not parts[0] or sum(map(len, parts)) > _ALWAYS_HASHED_BYTES + nodes * _HASHED_BYTES_PER_NODE:
            return None
        digest = hashlib.sha256()
        for data in parts:
            for start in range(0, len(data), _BYTES_PER_POLL):
                cancellation.poll()
                digest.update(data[start : start + _BYTES_PER_POLL])
        return digest.hexdigest()

    def _key(self, graph: Graph, request: Request) -> Iterator[str]:
        specs, machine, sizes, disproved, is_timed, measured = request
        # On a CPU the libraries do a large model's work at any size, so the first typical sizes serve all others.
        sizes = () if self.is_large and not machine.is_gpu else sizes
        yield from (build_id(), str(self._digest), repr(host_target()), repr(sorted(custom.registered)))
        yield repr((machine, sizes, disproved if disproved is None else sorted(disproved), is_timed, measured))
        for spec in specs:
            if not isinstance(spec, Known):
                yield repr(spec)
            else:
                yield repr((spec.value.dtype, spec.value.shape, self._reference(spec.value) or spec.value.tobytes()))
        yield repr([value.name for value in (*graph.inputs, *graph.outputs)])
        for node in graph.walk():
            yield node.path if type(node) is Node else f"{type(node).__name__} {node.path}"
            if isinstance(node, Watch):
                yield repr((node.names, node.every, node.ends_trip))

    def _reference(self, value: Any) -> tuple[Any, ...] | None:
        """How to find an array again that lies in one of the model's."""
        found = self._weights.locate(value) if isinstance(value, np.ndarray) else None
        return found and (*found, value.shape, value.dtype, value.strides)

    def _dereference(self, reference: tuple[Any, ...]) -> Any:
        index, offset, shape, dtype, strides = reference
        return np.ndarray(shape, dtype, self._weights.arrays[index].reshape(-1).view(UINT8), offset, strides)

    def _dumps(self, found: Program | str) -> bytes:
        constants = found.constants if isinstance(found, Program) else ()
        if sum(x.value.nbytes for x in constants if self._reference(x.value) is None) > _MOST_FOLDED_BYTES:
            return b""
        _Pickler(file := io.BytesIO(), self._reference).dump(found)
        return file.getvalue()

    def _loads(self, stored: bytes) -> Program | str:
        return _Unpickler(io.BytesIO(stored), self._dereference).load()  # type: ignore[no-any-return]


class _Pickler(pickle.Pickler):
    """A pickler that writes a reference in place of each of the model's arrays."""

    def __init__(self, file: io.BytesIO, reference: Any) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._reference = reference

    def persistent_id(self, value: Any) -> Any:
        return self._reference(value)


class _Unpickler(pickle.Unpickler):
    """An unpickler that follows those references."""

    def __init__(self, file: io.BytesIO, dereference: Any) -> None:
        super().__init__(file)
        self._dereference = dereference

    def persistent_load(self, reference: Any) -> Any:
        return self._dereference(reference)
