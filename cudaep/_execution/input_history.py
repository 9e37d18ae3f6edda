"""`InputHistory`, which chooses the sizes that a program takes at run time."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from cudaep._compiler import SequenceSpec, Spec, TensorSpec
from cudaep._dtypes import INT64
from cudaep._execution.values import Raw
from cudaep._graph import Graph, Value
from cudaep._primitives import dims
from cudaep._primitives.sequences import PartialShape, common_shapes, table_width

_MOST_LISTED_ITEMS = 8
"""A longer sequence has a run-time length from the start, since each item would be an input of its own."""


class InputHistory:
    """The sizes of a graph's inputs so far. Each is compiled in as first seen, and is a variable once it changes."""

    def __init__(self) -> None:
        self._first_seen: dict[Hashable, int] = {}
        self._changing: set[Hashable] = set()
        self._has_guessed = False
        """Whether some dimensions are only expected to change, and no program has been tried with them."""
        self._ragged: dict[int, tuple[PartialShape, ...]] = {}
        """The inputs that are sequences of several shapes, with what all their items have had in common."""

    def _has_changed(self, what: Hashable, size: int) -> bool:
        if self._first_seen.setdefault(what, size) != size:
            self._changing.add(what)
        return what in self._changing

    def generalised(
        self, exact: Sequence[Spec], graph: Graph, is_stepped: bool = False
    ) -> tuple[tuple[Spec, ...], dict[str, int]]:
        """The inputs' types with names for the sizes that have changed, and a typical value of each.

        With `is_stepped` a size of 1 is typical, as a step model that has had its prompt goes on token by token.
        """
        names: dict[Hashable, str] = {}
        sizes: dict[str, int] = {}

        def named(identity: Hashable, what: Hashable, size: int) -> str:
            name = names.setdefault(identity, str(len(names)))
            sizes[name] = 1 if size == 1 and is_stepped else max(size, self._first_seen[what])
            return name

        def tensor(where: Hashable, spec: TensorSpec, declared: Sequence[Any] = ()) -> TensorSpec:
            shape = list(spec.shape)
            for axis, size in enumerate(map(int, spec.shape)):
                if self._has_changed(what := (where, len(shape), axis), size) and size <= dims.MAX_EXTENT:
                    # Dimensions that the model gives one name are one variable, as long as they do agree.
                    is_named = len(declared) == len(shape) and isinstance(declared[axis], str)
                    identity = (declared[axis], self._first_seen[what], size) if is_named else what
                    shape[axis] = named(identity, what, size)
            return TensorSpec(spec.dtype, tuple(shape))

        def sequence(where: int, spec: SequenceSpec) -> SequenceSpec:
            length, shapes = len(spec.items), dict.fromkeys(x.shape for x in spec.items)
            is_listed = not self._has_changed(where, length) and length <= _MOST_LISTED_ITEMS
            if not is_listed and (len(shapes) > 1 or where in self._ragged):
                return ragged(where, spec, shapes)
            if not is_listed and shapes:
                shape = (named(where, where, length), *tensor((where, None), spec.items[0]).shape)
                return SequenceSpec(spec.dtype, (TensorSpec(spec.dtype, shape),), stacked=True)
            return SequenceSpec(spec.dtype, tuple(tensor((where, k), x) for k, x in enumerate(spec.items)))

        def ragged(where: int, spec: SequenceSpec, shapes: Iterable[Any]) -> SequenceSpec:
            # It stays ragged, so that this program also serves items that happen to agree.
            common = self._ragged[where] = common_shapes([*self._ragged.get(where, ()), *shapes])
            total = sum(math.prod(map(int, x.shape)) for x in spec.items)
            if max(total, *(dim for shape in shapes for dim in shape), 0) > dims.MAX_EXTENT:
                return spec
            self._first_seen.setdefault(what := (where, "elements"), total)
            elements = TensorSpec(spec.dtype, (named(what, what, total),))
            table = TensorSpec(INT64, (named(where, where, len(spec.items) + 1), table_width(common)))
            return SequenceSpec(spec.dtype, (elements, table), ragged=common)

        self._change_together(exact, graph)
        specs = []
        for position, (spec, value) in enumerate(zip(exact, graph.inputs, strict=True)):
            if isinstance(spec, SequenceSpec):
                spec = sequence(position, spec)
            elif isinstance(spec, TensorSpec):
                spec = tensor(position, spec, _declared(value))
            specs.append(spec)
        return tuple(specs), sizes

    def expect_changes(self, graph: Graph, inputs: Sequence[Raw]) -> None:
        """Take each dimension that the model leaves open for one that changes, unless it is 1, as a batch may stay."""
        for position, (raw, value) in enumerate(zip(inputs, graph.inputs, strict=True)):
            shape, declared = getattr(raw, "shape", ()), _declared(value)
            for axis, (size, dim) in enumerate(zip(shape, declared, strict=False)):
                if size != 1 and size != dim:
                    self._changing.add((position, len(shape), axis))
                    self._has_guessed = True

    def settle_guesses(self, have_compiled: bool) -> bool:
        """Keep the changes that were only expected, or take them back and say so."""
        is_wrong, self._has_guessed = self._has_guessed and not have_compiled, False
        if is_wrong:
            self._changing.clear()  # One of them may have to be a constant, such as the length of a shape.
        return is_wrong

    def _change_together(self, exact: Sequence[Spec], graph: Graph) -> None:
        """Once a dimension has changed, expect the same of all that bear its name."""
        named = [
            (name, (position, len(declared), axis), int(spec.shape[axis]))
            for position, (spec, value) in enumerate(zip(exact, graph.inputs, strict=True))
            if isinstance(spec, TensorSpec) and len(declared := _declared(value)) == len(spec.shape)
            for axis, name in enumerate(declared)
            if isinstance(name, str)
        ]
        changed = {name for name, what, size in named if self._has_changed(what, size)}
        self._changing.update(what for name, what, _ in named if name in changed)


def _declared(value: Value) -> Sequence[int | str | None]:
    return (value.type and value.type.shape) or ()
