"""Constant folding: primitives on constants, computed while tracing by the eager rules.

A large weight is not folded into a wider type. The cast, and the arithmetic that dequantises it, stay in the program
as a *converted weight*, which lowering expands wherever it is read.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from cudaep._compiler.trace.builder import Builder
from cudaep._compiler.trace.ir import Op
from cudaep._devices import host_namespace
from cudaep._dtypes import NUMBERS, DType, HostArray
from cudaep._primitives import Shape, dims
from cudaep._primitives import eager_rules as rules
from cudaep._primitives.elementwise import CONVERSIONS

_LARGEST_GROWTH = 1 << 16
"""A result may have this many more elements than its operands. Beyond that, computing it at run time is cheaper."""

_MOST_BYTES, _ALWAYS_FOLDED = 1 << 30, 64
"""What is folded stays on the host. Past so many bytes in all, only results as short as shapes are."""

_SMALL_BYTES, _MOST_WIDENING = 1 << 16, 1 << 19
"""A weight that is small in the wider type is folded into it. So are others, until they have grown by so many bytes.

Such weights stay in a cache either way, and there a conversion would cost more than it saves.
"""

_LONGEST_CONVERSION, _LONGEST_ARRANGEMENT = 10, 100

_WIDENED_AT_ONCE = 1 << 16
"""The elements of a converted weight that are wide at a time, while a reduction of it is folded."""


def compact(value: HostArray) -> HostArray:
    """A broadcast array without its repetitions."""
    if all(value.strides):
        return value
    return value[tuple(slice(None) if stride else slice(0, 1) for stride in value.strides)]


def is_repetitive(value: HostArray) -> bool:
    """Whether a dense copy would be far larger than the memory under the array."""
    low, high = np.lib.array_utils.byte_bounds(value)
    return value.size > (high - low) // value.itemsize + _LARGEST_GROWTH


def narrow_weight(op: Op, most_steps: int = _LONGEST_CONVERSION) -> Op | None:
    """The constant that `op` is converted from, if it is a converted weight or a fixed view of one."""
    if op.dims or not most_steps or not op.shape:
        return None
    if op.kind == "view":
        return narrow_weight(op.args[0], most_steps - 1)
    return _converted_from(op.detail, op.args, op.dtype, most_steps) if op.kind == "map" else None


def is_converted(op: Op) -> bool:
    return narrow_weight(op) is not None


def _converted_from(how: str, args: Sequence[Op], dtype: DType, most_steps: int) -> Op | None:
    """The weight under an elementwise operation, if that is a step of a conversion to a wider type."""
    if how not in CONVERSIONS or dtype not in NUMBERS:
        return None
    computed = [arg for arg in args if arg.value is None]
    if not computed:
        is_large = how == "cast" and compact(args[0].detail).size * dtype.itemsize > _SMALL_BYTES
        weight = args[0] if is_large and args[0].dtype in NUMBERS else None
    else:
        weight = narrow_weight(computed[0], most_steps - 1) if len(computed) == 1 else None
    if weight is None or weight.dtype.itemsize >= dtype.itemsize:
        return None
    # The other operand is a scale or a zero point, and not a second weight.
    others = (compact(arg.detail) for arg in args if arg.value is not None and arg is not weight)
    return weight if all(8 * x.size <= compact(weight.detail).size for x in others) else None


class _Step(NamedTuple):
    """One elementwise step of a conversion, on arrays of the result's shape or on earlier steps."""

    how: str
    dtype: DType
    args: tuple[_Step | HostArray, ...]


def _steps(op: Op, views: Sequence[Op] = ()) -> _Step | HostArray:
    """A constant or a converted weight with all views taken first, so that a row of a large weight costs only a row."""
    if op.value is not None:
        return functools.reduce(_viewed, views, op.value)
    if op.kind == "view":
        return _steps(op.args[0], [op, *views])
    return _Step(op.detail, op.dtype, tuple(_steps(arg, views) for arg in op.args))


def _computed(step: _Step | HostArray, part: tuple[slice, ...] = ()) -> HostArray:
    if not isinstance(step, _Step):
        return step[part] if part else step
    return _mapped(step.how, step.dtype, [_computed(arg, part) for arg in step.args])


def evaluate(op: Op) -> HostArray:
    """The elements of a constant or of a converted weight."""
    return _computed(_steps(op))


def _mapped(how: str, dtype: DType, operands: Sequence[HostArray]) -> HostArray:
    xp, shape, values = host_namespace(), operands[0].shape, list(map(compact, operands))
    with np.errstate(all="ignore"):
        if how == "cast":
            return np.broadcast_to(rules.cast(xp, values[0], dtype), shape)
        return np.broadcast_to(rules.apply(xp, how, values, dtype), shape)


def _rearranged(
    steps: Sequence[_Step | HostArray], rule: Callable[[Sequence[HostArray]], HostArray | None]
) -> _Step | HostArray | None:
    """One conversion of what `rule` makes of the matching arrays of several, if they match and it agrees."""
    first, inner = steps[0], [x for x in steps if isinstance(x, _Step)]
    if any(x.dtype != first.dtype for x in steps):
        return None
    if not inner:
        return rule([x for x in steps if not isinstance(x, _Step)])
    if len(inner) < len(steps) or any(x.how != inner[0].how for x in inner):
        return None
    found = [_rearranged(args, rule) for args in zip(*(x.args for x in inner), strict=True)]
    args = tuple(x for x in found if x is not None)
    return inner[0]._replace(args=args) if len(args) == len(found) else None


def _reshaped(value: HostArray, shape: tuple[int, ...]) -> HostArray | None:
    """An array under another shape, unless that would spell out its repetitions."""
    if compact(value).size == value.size:
        return value.reshape(shape)
    # The axes are cut into runs that all repeat or all do not, and no new axis may straddle two runs.
    runs: list[list[int]] = []
    for length, stride in zip(value.shape, value.strides, strict=True):
        if length > 1 and runs and runs[-1][1] == bool(stride):
            runs[-1][0] *= length
        elif length > 1:
            runs.append([length, bool(stride)])
    kept = []
    for length in shape:
        if length > 1 and runs[0][0] % length:
            return None
        kept.append(length if length > 1 and runs[0][1] else 1)
        if length > 1:
            runs[0][0] //= length
            del runs[: runs[0][0] == 1]
    return np.broadcast_to(compact(value).reshape(kept), shape)


def _joined(values: Sequence[HostArray], axis: int, shape: tuple[int, ...]) -> HostArray:
    """A concatenation that goes on repeating along the other axes where all its parts do."""
    kept = np.broadcast_shapes(*((*x.shape[:axis], 1, *x.shape[axis + 1 :]) for x in map(compact, values)))
    parts = [np.broadcast_to(compact(x), (*kept[:axis], x.shape[axis], *kept[axis + 1 :])) for x in values]
    return np.broadcast_to(np.concatenate(parts, axis), shape)


def _is_arranging(op: Op) -> bool:
    """Whether it is one of the operations from which exporters build a grid of indices."""
    if op.kind == "map":
        return op.detail in ("cast", "add", "subtract", "multiply", "less", "where")
    return op.kind in ("iota", "view", "reshape", "concat")


def _arranged(op: Op, done: dict[Op, HostArray]) -> HostArray:
    """The elements of a tensor that such operations make of constants."""
    if op.value is not None:
        return op.value
    if op not in done:
        values, shape = [_arranged(arg, done) for arg in op.args], tuple(map(int, op.shape))
        match op.kind:
            case "iota":
                done[op] = np.arange(shape[0], dtype=op.dtype)
            case "view":
                done[op] = _viewed(values[0], op)
            case "reshape":
                done[op] = values[0].reshape(shape)
            case "concat":
                done[op] = np.concatenate(values, op.detail)
            case _:
                done[op] = _mapped(op.detail, op.dtype, values)
    return done[op]


def strided(array: HostArray, shape: Shape, mapping: Any) -> HostArray:
    """The elements that a `View` of constant shape, offsets and steps takes of an array."""
    corner: Any = (*(slice(offset, None) for offset in mapping.offsets), ...)
    strides = [array.strides[axis[0]] * axis[1] if axis else 0 for axis in mapping.axes]
    # `as_strided` cannot spell bfloat16.
    bits = as_strided(array[corner].view(f"u{array.itemsize}"), tuple(map(int, shape)), strides, writeable=False)
    return bits.view(array.dtype)


def _viewed(value: HostArray, view: Op) -> HostArray:
    return strided(value, view.shape, view.detail)


class Folder:
    """The constant folder of one trace. It remembers its results, and bounds the memory that they take."""

    def __init__(self, builder: Builder, memory_limit: int) -> None:
        self.room = min(memory_limit // 4, _MOST_BYTES)
        """The bytes that may yet be spent on saving time."""
        self._room_to_widen = _MOST_WIDENING
        self._builder = builder
        self._done: dict[Any, Op] = {}
        self._conversions: dict[Any, _Step | HostArray | None] = {}

    def fold(
        self, name: Any, args: Sequence[Op], shape: Shape, rule: Callable[..., Any], dtype: DType | None = None
    ) -> Op | None:
        """The result of `rule(xp, *arrays)`, if all the operands are known and it is worth keeping.

        `name` tells the rule from others with these operands. An elementwise rule gives its primitive, and a `dtype`.
        """
        if not dims.is_static(shape) or any(arg.value is None and not is_converted(arg) for arg in args):
            return None
        key = (name, tuple(args), shape, str(dtype))
        if key not in self._done:
            if dtype is not None and self._keeps_narrow(name, args, dtype):
                return None
            static: Any = shape
            size = math.prod(static)
            itemsize = max((x.dtype.itemsize for x in args), default=8) if dtype is None else dtype.itemsize
            if size > _ALWAYS_FOLDED and size * itemsize > self.room:
                return None
            values = list(map(evaluate, args))
            if size > sum(compact(x).size for x in values) + _LARGEST_GROWTH or any(map(is_repetitive, values)):
                return None
            with np.errstate(all="ignore"):
                result = np.asarray(rule(host_namespace(), *values))
            self.room -= result.nbytes
            self._done[key] = self._builder.constant(
                result if result.shape == shape else np.broadcast_to(result, static)
            )
        return self._done[key]

    def reshaped(self, x: Op, shape: Shape) -> Op | None:
        """A converted weight under another shape, as the conversion of its reshaped constants, if they allow that."""
        static: Any = shape
        return self._inside("reshape", [x], shape, lambda values: _reshaped(values[0], static))

    def joined(self, parts: Sequence[Op], axis: int, shape: Shape) -> Op | None:
        """Weights that are converted alike, as the conversion of their concatenated constants."""
        static: Any = shape
        return self._inside(("concat", axis), parts, shape, lambda values: _joined(values, axis, static))

    def _inside(
        self, name: Any, args: Sequence[Op], shape: Shape, rule: Callable[[Sequence[HostArray]], HostArray | None]
    ) -> Op | None:
        weights = [weight for weight in map(narrow_weight, args) if weight is not None]
        if len(weights) < len(args) or not dims.is_static(shape) or 0 in shape:
            return None

        def recorded(step: _Step | HostArray) -> Op:
            if not isinstance(step, _Step):
                return self._builder.constant(step)
            return self._builder.add("map", list(map(recorded, step.args)), step.how, step.dtype, shape)

        if (key := (name, tuple(args), shape)) not in self._conversions:
            size = math.prod(map(int, shape)) * weights[0].dtype.itemsize
            self._conversions[key] = step = _rearranged(list(map(_steps, args)), rule) if size <= self.room else None
            self.room -= 0 if step is None else size
        return None if (step := self._conversions[key]) is None else recorded(step)

    def reduced(self, op: str, x: Op, axes: tuple[int, ...], shape: Shape) -> Op | None:
        """The reduction of a constant, or of a converted weight, of which only a few lines are wide at a time."""
        kept = [axis for axis in range(x.rank) if axis not in axes]
        if not kept or (weight := narrow_weight(x)) is None:
            return self.fold((op, axes), [x], shape, lambda xp, a: rules.reduce(xp, op, a, axes))
        if (key := (op, axes, x)) not in self._done:
            size = math.prod(map(int, shape)) * x.dtype.itemsize
            if size > min(self.room, x.count // 2) or x.count > compact(weight.detail).size + _LARGEST_GROWTH:
                return None
            axis, steps, xp = max(kept, key=lambda k: int(x.shape[k])), _steps(x), host_namespace()
            length = int(x.shape[axis])
            count = max(_WIDENED_AT_ONCE * length // int(x.count), 1)
            parts = ((*[slice(None)] * axis, slice(start, start + count)) for start in range(0, length, count))
            with np.errstate(all="ignore"):
                results = [rules.reduce(xp, op, _computed(steps, part), axes) for part in parts]
            self.room -= size
            self._done[key] = self._builder.constant(np.concatenate(results, kept.index(axis)))
        return self._done[key]

    def values(self, ops: Sequence[Op]) -> list[HostArray] | None:
        """The elements of tensors that come from constants alone, even if they were too large to fold."""
        found: set[Op] = set()
        pending = list(ops)
        while pending:
            if (op := pending.pop()) not in found and op.value is None:
                if not _is_arranging(op) or op.dims or len(found) == _LONGEST_ARRANGEMENT:
                    return None
                found.add(op)
                pending += op.args
        if sum(op.count * op.dtype.itemsize for op in found if op.kind != "view") > self.room:
            return None
        done: dict[Op, HostArray] = {}
        return [_arranged(op, done) for op in ops]

    def _keeps_narrow(self, how: str, args: Sequence[Op], dtype: DType) -> bool:
        # Two steps are left for the views that broadcast an operand, and that the reader takes.
        if (weight := _converted_from(how, args, dtype, _LONGEST_CONVERSION - 2)) is None:
            return False
        # No product sums in less than four bytes, so a cast to two is only the first step.
        size, itemsize = compact(weight.detail).size, weight.dtype.itemsize
        if weight is not args[0] or size * (max(dtype.itemsize, 4) - itemsize) > self._room_to_widen:
            return True
        self._room_to_widen -= size * (dtype.itemsize - itemsize)
        return False
