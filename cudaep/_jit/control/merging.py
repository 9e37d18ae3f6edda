"""`Merge`, the state in which two paths go on together: after an If, or at the start of a Loop's trip.

What differs between the paths becomes a phi: an If's output or a carried value. Nothing here knows which variables are
read later. What cannot be merged becomes `Unknown`, and a phi that nothing reads is removed with the dead code.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import onnx_ir as ir

from cudaep._building import Region, Shape, new_value
from cudaep._building.naming import WISH
from cudaep._dtypes import INT64, DType
from cudaep._jit.objects import containers
from cudaep._jit.objects.arrays import Array, Buffer, Indexed, Object, Unknown, buffer_of
from cudaep._jit.objects.containers import Column, Columns, Dict, List, Record
from cudaep._jit.objects.conversion import CONSTANTS, Opaque, Range, as_operand, describe
from cudaep._jit.objects.unions import UNUSED, FirstTrip, Union, is_alternative, tag_of
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.checks import is_exact
from cudaep._jit.tensors.indexing import Key
from cudaep._jit.tensors.tensor import Number, Tensor, cast, part_type, tensor
from cudaep._jit.tensors.variants import (
    Variant,
    alternatives,
    coarse_bounds,
    common_scalar,
    held_as,
    joined,
    type_tag,
    variant,
)
from cudaep._jit.trace import Cell, Path, Place, State, Unsettled, current


class Phi(NamedTuple):
    """A value of the model that is the `first` on one path, and the `second` on the other."""

    first: ir.Value
    second: ir.Value
    merged: ir.Value


class Variable(Cell):
    def __init__(self, name: str, initial: Any, born: int | None = None) -> None:
        super().__init__(initial, born)
        self.name = name


def _is_same_constant(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.parts == b.parts and a.is_python == b.is_python and not any(isinstance(x, Variant) for x in (a, b))
    # By their text, since 0.0 equals -0.0 and NaN does not equal itself.
    return type(a) is type(b) and isinstance(a, CONSTANTS) and (repr(a) == repr(b) if isinstance(a, Number) else a == b)


def _without_integers(items: tuple[Any, ...]) -> list[Any]:
    return [_without_integers((x.start, x.stop, x.step)) if isinstance(x, slice) else x is None for x in items]


class _Mismatch(Exception):
    """Two values have no common type."""


class Merge:
    """The merged `state` of two paths that parted at the tick `since` in the region `outer`.

    With a `loop`, the first path is that before its first trip. A variable whose type is another there takes the type
    that the trips give it, and is known to be of no use until one has run.
    """

    def __init__(
        self,
        paths: tuple[Path, Path],
        since: int,
        outer: Region,
        loop: Place | None = None,
        is_head: bool = False,
        is_strict: bool = False,
        causes: tuple[ir.Value, ...] = (),
    ) -> None:
        """`is_head` is for the start of a trip, and `causes` is the condition of an If.

        With `is_strict`, a number is not converted on the first path if the first trip could tell.
        """
        self._paths, self._since, self._outer, self._loop, self._is_strict = paths, since, outer, loop, is_strict
        self._is_head, self._causes = is_head, causes
        self._objects: dict[tuple[int, int], Object] = {}
        self._stand_for: tuple[dict[Object, list[tuple[Object, bool]]], ...] = ({}, {})
        """On each path, the merged objects that an object is (True) or overlaps (False)."""
        self.phis: list[Phi] = []
        self.form: list[Any] = []
        """All that was decided. Merges with one first path and equal forms have the same phis in the same order."""
        self.state = State(dict(paths[0].state.contents))
        self.changed: list[Cell] = []
        cells = {cell for path in paths for cell in path.state.contents if cell.born < since}
        for cell in sorted(cells, key=lambda x: x.serial):
            a, b = (path.state.contents.get(cell, cell.initial) for path in paths)
            if a is not b:
                self.form.append(cell)
                self.changed.append(cell)
                self._name = getattr(cell, "name", "")
                if self._name and isinstance(cell, Variable) and not is_head:
                    a, b = self._starts(a, b)
                self.state.contents[cell] = self._contents(cell, a, b) if isinstance(cell, Object) else self._join(a, b)
        self._merge_aliases()

    def _on(self, side: int) -> Any:
        return current().on(self._paths[side])

    def _decided(self, result: Any, *form: Any) -> Any:
        self.form.append(form)
        return result

    def _unknown(self, problem: str) -> Any:
        return self._decided(Unknown(problem, causes=self._causes), Unknown)

    def _starts(self, *values: Any) -> list[Any]:
        """A variable's two values. A constant is kept apart if the other is an array, as it may be added to one."""
        others = [x.other if isinstance(x, Union) else x for x in values]
        for side in range(2):
            number, other = values[side], others[1 - side]
            if isinstance(number, Number) and isinstance(other, Array) and not self._is_0d(1 - side, other):
                first = FirstTrip(self._difference(*others), self._loop, number=number, causes=self._causes)
                return [values[0], first] if side else [first, values[1]]
        return list(values)

    def _join(self, a: Any, b: Any) -> Any:
        if a is b or _is_same_constant(a, b):
            return self._decided(a)
        if any(isinstance(x, Union) or is_alternative(x) for x in (a, b)):
            return self._union(a, b)
        if unknown := [x for x in (a, b) if isinstance(x, Unknown)]:
            return self._decided(unknown[0], Unknown)
        if (UNUSED is a or UNUSED is b) and self._is_from_before(there := b if a is UNUSED else a):
            return self._decided(there, repr(there) if isinstance(there, CONSTANTS) else getattr(there, "parts", there))
        try:
            return self._alike(a, b)
        except _Mismatch:
            return self._unknown(self._difference(a, b))

    def _difference(self, a: Any, b: Any) -> str:
        found = []
        for side, value in enumerate((a, b)):
            with self._on(side):
                is_unknown = isinstance(value, Array) and isinstance(value.buffer.get(), Unknown)
                found.append("an array" if is_unknown else "nothing" if value is UNUSED else describe(value))
        paths = ("before", "after a trip of") if self._loop else ("on one path through", "on another through")
        what = f"`{self._name}`" if self._name else "the result"
        where = f"{found[0]} {paths[0]} line {current().place.line} and {found[1]} {paths[1]} it"
        if any(isinstance(x, Opaque) or callable(x) for x in (a, b)):
            return f"{what} is {where}; use each on its own path"
        return f"{what} is {where}; give it one type and rank, as with astype or np.zeros"

    def _is_from_before(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return all(map(self._outer.sees, value.parts))
        return value.born < self._since if isinstance(value, Object) else isinstance(value, CONSTANTS)

    def _union(self, a: Any, b: Any) -> Any:
        tags, others, constants = list[Any](), [], set[Any]()
        for x in (a, b):
            if isinstance(x, Union):
                constants |= x.constants
            elif is_alternative(x):
                constants.add(x)
            tags.append(x.tag if isinstance(x, Union) else tag_of(x) if is_alternative(x) else x if x is UNUSED else 0)
            others.append(x.other if isinstance(x, Union) else UNUSED if is_alternative(x) else x)
        self.form.append(frozenset(constants))
        tag, other = self._join(*tags), self._join(*others)
        if isinstance(other, Union):  # The first trip's value has another type.
            tag, constants = self._first_trip_tag(tags, other), constants | other.constants
            other = other.other
        if isinstance(other, Unknown):
            return other
        if isinstance(tag, int):
            return next((x for x in constants if tag_of(x) == tag), other)
        return Union(tag, frozenset(constants), other)

    def _first_trip_tag(self, tags: list[Any], inner: Union) -> Any:
        (first_trip,) = inner.constants
        with self._on(0):
            first = tensor(tags[0])
            first = replace(first + cast(first < 1, INT64) * tag_of(first_trip), is_python=True)
        return self._join(first, tags[1])

    def _alike(self, a: Any, b: Any) -> Any:
        """The merge of two values of one kind, or of one and UNUSED."""
        there = [x for x in (a, b) if x is not UNUSED]
        try:
            are_scalars = all(
                isinstance(x, Tensor | Number) or self._is_0d(side, x) or x is UNUSED for side, x in enumerate((a, b))
            )
            if all(isinstance(x, Array) for x in there):
                # Arrays without axes that differ in their types are promoted, as numbers are.
                with contextlib.suppress(*[_Mismatch] * are_scalars):
                    return self._view(a, b) or self._array(a, b)
            if are_scalars:
                return self._standing_for(self._scalar(a, b), a, b)
            if len(set(map(type, there))) > 1:
                raise _Mismatch
            if isinstance(there[0], Object):
                return self._object(a, b)
            if isinstance(there[0], tuple) and len(set(map(len, there))) == 1:
                return containers.rebuilt(there[0], self._items(a, b))
            if isinstance(there[0], slice | Range):
                bounds = (x if x is UNUSED else (x.start, x.stop, x.step) for x in (a, b))
                return type(there[0])(*self._items(*bounds))
            raise _Mismatch
        except _Mismatch:
            if self._loop is None or len(there) < 2:
                raise
        first = FirstTrip(self._difference(a, b), self._loop, self._is_head)
        if isinstance(later := self._join(UNUSED, b), Unknown):
            return later
        return Union(self._join(tag_of(first), 0), frozenset([first]), later)

    def _items(self, a: Any, b: Any) -> list[Any]:
        count = len(b if a is UNUSED else a)
        self.form.append(count)
        return list(map(self._join, *([x] * count if x is UNUSED else x for x in (a, b))))

    def _is_0d(self, side: int, value: Any) -> bool:
        with self._on(side):
            return isinstance(value, Array) and not isinstance(value.buffer.get(), Unknown) and not value.read().ndim

    def _scalar(self, *values: Any) -> Tensor:
        operands: list[Any] = []
        for side, value in enumerate(values):
            with self._on(side):
                operands.append(value if value is UNUSED or isinstance(value, Tensor) else tensor(as_operand(value)))
        there = [x for x in operands if x is not UNUSED]
        dtype, is_python = common_scalar(there[0], there[-1])
        if self._is_strict and len(there) > 1 and (first := there[0]).dtype != dtype:
            is_wide = dtype.kind in "fc" or dtype == INT64
            if not (first.is_python and first.constant is not None and is_wide and is_exact(first, dtype)):
                raise _Mismatch
        held = replace(self._phi(operands, dtype, ()), is_python=self._decided(is_python, is_python))
        sides = [{} if x is UNUSED else alternatives(x) for x in operands]
        if len(keys := sorted(sides[0].keys() | sides[1].keys())) == 1:
            return held
        merged = {key: self._alternative(held, [side.get(key, UNUSED) for side in sides]) for key in keys}
        return variant(held, self._join(*(x if x is UNUSED else type_tag(x) for x in operands)), merged)

    def _standing_for(self, number: Tensor, *values: Any) -> Tensor:
        """The merge of two scalars, which cannot be read once an array without axes that it may be has changed."""
        if not any(buffers := list(map(buffer_of, values))):
            return number
        stand_in = self._objects[id(number), 0] = current().stand_ins[number] = Buffer(number)
        stand_in.name = self._name
        for side, buffer in enumerate(buffers):
            if buffer is not None:
                self._stand_for[side].setdefault(buffer, []).append((stand_in, False))
                if isinstance(contents := self._paths[side].state.contents.get(buffer, buffer.initial), Unknown):
                    stand_in.initial = contents
        return self._decided(number, type(stand_in.initial) is Unknown)  # type: ignore[no-any-return]

    def _alternative(self, held: Tensor, values: list[Any]) -> Tensor:
        """A variant's value for one of its types."""
        there = [x for x in values if x is not UNUSED]
        x = joined(there, held, lambda: self._phi(values, there[0].dtype, ()))
        x = replace(x, bounds=coarse_bounds(x)) if self._is_head and x.constant is None else x
        return self._decided(x, type_tag(x), x.bounds, x.constant is not None and x.parts)  # type: ignore[no-any-return]

    def _phi(self, tensors: list[Any], dtype: DType, shape: Shape) -> Tensor:
        sides = []
        for side, x in enumerate(tensors):
            with self._on(side):
                sides.append(shapes.full([n or 0 for n in shape], 0, dtype) if x is UNUSED else held_as(x, dtype))
        return Tensor(dtype, shape, self._phis(sides[0].parts, sides[1].parts, dtype, shape))

    def _phis(
        self,
        first: tuple[ir.Value, ...],
        second: tuple[ir.Value, ...],
        dtype: DType,
        shape: Shape,
        is_sequence: bool = False,
    ) -> tuple[ir.Value, ...]:
        self.form.append((dtype, shape, is_sequence))
        merged = tuple(new_value(part_type(dtype), shape, is_sequence) for _ in first)
        for value in merged if self._name else ():
            value.meta[WISH] = self._name
        self.phis += map(Phi, first, second, merged)
        return merged

    def _tensors(self, a: Any, b: Any) -> Tensor | Unknown:
        """The merge of two arrays' contents."""
        there = [x for x in (a, b) if x is not UNUSED]
        if unknown := [x for x in there if isinstance(x, Unknown)]:
            return self._decided(unknown[0], Unknown)  # type: ignore[no-any-return]
        x, y = there[0], there[-1]
        if (x.dtype, x.ndim) != (y.dtype, y.ndim):
            raise _Mismatch
        if len(there) > 1 and x.parts == y.parts:
            return self._decided(x)  # type: ignore[no-any-return]
        return self._phi([a, b], x.dtype, containers.common_shape(x.shape, y.shape))

    def _view(self, *arrays: Any) -> Indexed | None:
        """The merge of two views of one array that differ only in their integers, such as two of its rows."""
        there = [x for x in arrays if x is not UNUSED]
        if not all(isinstance(x, Indexed) and x.base is there[0].base and self._is_from_before(x.base) for x in there):
            return None
        if _without_integers(there[0].key.items) != _without_integers(there[-1].key.items):
            return None
        self.form.append((there[0].base, _without_integers(there[0].key.items)))
        items = self._items(*(x if x is UNUSED else x.key.items for x in arrays))
        return Indexed(there[0].base, Key(tuple(items)))

    def _array(self, *arrays: Any) -> Object:
        if (key := (id(arrays[0]), id(arrays[1]))) in self._objects:
            return self._decided(self._objects[key], list(self._objects).index(key))  # type: ignore[no-any-return]
        contents = []
        for side, x in enumerate(arrays):
            with self._on(side):
                contents.append(
                    x if x is UNUSED else x.buffer.get() if isinstance(x.buffer.get(), Unknown) else x.read()
                )
        is_contiguous = all(x is UNUSED or x.is_contiguous for x in arrays)
        merged = self._objects[key] = Buffer(self._tensors(*contents), is_contiguous)
        merged.name = self._decided(self._name, is_contiguous)
        dtypes: list[dict[DType, Any]] = [{} if x is UNUSED else x.buffer.alternatives for x in arrays]
        for dtype in sorted(dtypes[0].keys() | dtypes[1].keys(), key=str):
            merged.alternatives[dtype] = self._decided(
                tensor(self._join(*(x.get(dtype, False) for x in dtypes))), dtype
            )
        for side, x in enumerate(arrays):
            if x is not UNUSED:
                self._stand_for[side].setdefault(x.buffer, []).append((merged, x is x.buffer))
        return merged

    def _object(self, *objects: Any) -> Object:
        """The merge of two lists, dicts or random generators."""
        if (key := (id(objects[0]), id(objects[1]))) in self._objects:
            return self._decided(self._objects[key], list(self._objects).index(key))  # type: ignore[no-any-return]
        merged: Object = type(next(x for x in objects if x is not UNUSED))(None)
        self._objects[key] = merged
        merged.name, contents = self._name, []
        for side, x in enumerate(objects):
            contents.append(x if x is UNUSED else self._paths[side].state.contents.get(x, x.initial))
            if x is not UNUSED:
                self._stand_for[side].setdefault(x, []).append((merged, True))
        merged.initial = self._contents(merged, *contents)
        return merged

    def _contents(self, owner: Object, a: Any, b: Any) -> Any:
        there = [x for x in (a, b) if x is not UNUSED]
        if isinstance(owner, Buffer) or any(isinstance(x, Unknown) for x in there):
            return self._tensors(a, b)
        if isinstance(owner, Dict | Record):
            if list(there[0]) != list(there[-1]):
                what = f"the {'keys of the dict' if isinstance(owner, Dict) else 'attributes of'} `{owner.name}`"
                return self._unknown(f"{what} depend on line {current().place.line}; add them all before it")
            values = (x if x is UNUSED else tuple(x.values()) for x in (a, b))
            return dict(zip(there[0], self._items(*values), strict=True))
        if not isinstance(owner, List):
            return self._join(a, b)
        if all(isinstance(x, tuple) for x in there) and len(there[0]) == len(there[-1]):
            return tuple(self._items(a, b))
        try:
            return self._columns(owner, *(() if x is UNUSED else x for x in (a, b)))
        except Unsettled as refusal:
            return self._unknown(refusal.problem)

    def _columns(self, owner: List, *lists: Any) -> Columns:
        types, sides = [], []
        for side, items in enumerate(lists):
            with self._on(side):
                types += [containers.type_of(items)] if isinstance(items, Columns) or items else []
        wanted = containers.common_type(types[0], types[-1])
        for side, items in enumerate(lists):
            with self._on(side):
                sides.append(containers.in_columns(items, wanted).tree)
                arrays = containers.arrays_in(items)
            for array in arrays:
                self._stand_for[side].setdefault(array.buffer, []).append((owner, False))

        def merged(a: Column, b: Column) -> Column:
            kind, count = a.type, a.count if a.count == b.count else None
            parts = self._phis(a.parts, b.parts, kind.dtype, kind.shape or (count,), bool(kind.shape))
            tags = None if a.tags is None else self._phi([a.tags, b.tags], INT64, (count,))
            return Column(kind, parts, count, tags)

        return self._decided(Columns(containers.mapped(merged, *sides)), wanted)  # type: ignore[no-any-return]

    def _merge_aliases(self) -> None:
        sides = [self._aliases(side) for side in range(2)]
        order = {x: k for k, x in enumerate(self._objects.values())}
        self._name = ""
        for pair in sorted(sides[0].keys() | sides[1].keys(), key=lambda x: (x[0].serial, x[1].serial)):
            a, b = (side.get(pair, False) for side in sides)
            if a is not b or any(x in order for x in pair):
                self.form.append((*(order.get(x, x) for x in pair), a is None or b is None))
                a = None if a is None or b is None else self._join(a, b)
            self.state.relate(*pair, a)

    def _aliases(self, side: int) -> dict[tuple[Object, Object], Any]:
        """Which of the objects that remain may be one, on one path."""
        aliases, stand_for = self._paths[side].state.aliases, self._stand_for[side]

        def remaining(x: Object) -> Iterator[tuple[Object, bool]]:
            yield from stand_for.get(x, ())
            yield from [(x, True)] * (x.born < self._since)

        found: dict[tuple[Object, Object], Any] = {}
        for x in aliases.keys() | stand_for.keys():
            for y, are_same in [(x, True), *aliases.get(x, {}).items()]:
                for (a, is_a), (b, is_b) in ((p, q) for p in remaining(x) for q in remaining(y)):
                    if a.serial < b.serial:
                        found[a, b] = are_same if is_a and is_b and found.get((a, b), True) is not None else None
        return found
