"""NumPy's reductions and their running forms, and the methods of ufuncs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cudaep._dtypes import BOOL, INT32, INT64
from cudaep._jit.control.flow import repeat
from cudaep._jit.control.writes import store
from cudaep._jit.library.operands import along, as_axes, as_target, count_from, index_items, kept
from cudaep._jit.library.registry import call_ufunc, implements, method
from cudaep._jit.objects.conversion import as_constant, as_dtype, as_operand, as_tensor
from cudaep._jit.objects.dtypes import alternatives_of
from cudaep._jit.tensors import indexing, shapes
from cudaep._jit.tensors.indexing import at, take
from cudaep._jit.tensors.shapes import Length
from cudaep._jit.tensors.tensor import (
    Operand,
    Tensor,
    apply,
    by_parts,
    cast,
    constant,
    op,
    require,
    result_type,
    tensor,
    type_from,
)
from cudaep._jit.tensors.tensor import where as choose
from cudaep._jit.trace import Raised, Refusal

_REDUCTIONS: dict[np.ufunc, str] = {
    np.add: "ReduceSum",
    np.multiply: "ReduceProd",
    np.maximum: "ReduceMax",
    np.minimum: "ReduceMin",
}
_SCATTERS: dict[np.ufunc, str] = {np.add: "add", np.multiply: "mul", np.maximum: "max", np.minimum: "min"}
_EMPTY = "ValueError: an empty array has no minimum and no maximum, nor any reduction without an identity"
_MOST_UNROLLED = 8


def axes_of(x: Tensor, axis: Any) -> list[int]:
    return [] if not x.ndim and as_constant(axis, "the axis") in (0, -1) else sorted(as_axes(axis, x.ndim))


def _by_operator(op_type: str, x: Tensor, axes: list[int], keepdims: Any = False) -> Tensor:
    """The result of one of ONNX's reductions."""
    if not axes:
        return x
    keeps = bool(as_constant(keepdims, "keepdims"))
    shape = tuple(1 if k in axes else n for k, n in enumerate(x.shape) if keeps or k not in axes)
    return op(op_type, x, shapes.integers(axes), shape=shape, keepdims=int(keeps))


def with_axes_last(x: Tensor, axes: list[int]) -> Tensor:
    """With some axes merged into one, after the others."""
    sizes, others = shapes.lengths(x), [k for k in range(x.ndim) if k not in axes]
    x = shapes.transpose(x, [*others, *axes])
    return x if len(axes) == 1 else shapes.reshape(x, [*(sizes[k] for k in others), count_of(sizes, axes)])


def count_of(sizes: Sequence[Length], axes: list[int]) -> Length:
    return shapes.product([sizes[k] for k in axes])


def stepped(count: Length, step: Callable[[Length, Tensor], Tensor], x: Tensor) -> Tensor:
    """A tensor after `count` trips of `x = step(index, x)`. A few are written out."""
    if isinstance(count, int) and count <= _MOST_UNROLLED:
        return functools.reduce(lambda state, k: step(k, state), range(count), x)
    return repeat(count, lambda k, state: (replace(step(k, state), shape=x.shape),), x)[0]


@method(np.ufunc, "reduce")
def reduced(
    function: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    *,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    x = as_tensor(array)
    axes, x = axes_of(x, axis), cast(x, type_from(function.reduce, x, dtype=as_dtype(dtype)))
    first = None if initial is None else as_tensor(initial, x.dtype)
    require(first is None or not first.ndim, "ValueError: `initial` must be one number")
    identity = None if function.identity is None else cast(constant(function.identity), x.dtype)
    if where is not True:
        neutral = first if function in (np.maximum, np.minimum, np.fmax, np.fmin) else identity
        if neutral is None:
            raise Refusal("this reduction has no identity, so `where` needs a minimum or a maximum with `initial`")
        x = choose(mask_for(where, x), x, neutral)
    if first is None and identity is None:
        require(tensor(count_of(shapes.lengths(x), axes)) > 0, _EMPTY)
    if (result := _at_once(function, x, axes, keepdims)) is not None:
        return result if first is None else apply(function, first, result)
    if len(axes) > 1:
        type_from(lambda: function.reduce(np.ones((1, 1), x.dtype), None))  # Some take only one axis.
    rows = shapes.move_axis(with_axes_last(x, axes), -1, 0)
    if (first := identity if first is None else first) is None:
        first, rows = take(rows, 0, 0), at(rows, slice(1, None))
    first = shapes.broadcast_to(first, shapes.lengths(rows)[1:])
    result = stepped(shapes.length(rows, 0), lambda k, total: apply(function, total, take(rows, k, 0)), first)
    return kept(result, axes, keepdims)


def mask_for(chosen: Any, x: Tensor) -> Tensor:
    """A reduction's `where`, in the shape of its operand."""
    if (mask := as_tensor(chosen)).dtype != BOOL:
        raise Raised(f"TypeError: expected bools for `where`, found {mask}")
    return shapes.broadcast_to(mask, shapes.lengths(x))


def _at_once(function: np.ufunc, x: Tensor, axes: list[int], keepdims: Any) -> Tensor | None:
    """A ufunc's reduction, if ONNX has an operator for it."""
    if x.dtype == BOOL and function in (np.logical_or, np.bitwise_or, np.add, np.maximum):
        return _by_operator("ReduceMax", cast(x, INT32), axes, keepdims) > 0
    if x.dtype == BOOL and function in (np.logical_and, np.bitwise_and, np.multiply, np.minimum):
        return _by_operator("ReduceMin", cast(x, INT32), axes, keepdims) > 0
    if function is np.add or (function in _REDUCTIONS and x.dtype.kind != "c"):
        return by_parts(lambda part: _by_operator(_REDUCTIONS[function], part, axes, keepdims), x)
    return None


def _total(
    function: np.ufunc,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    return reduced(function, a, axis, dtype, keepdims=keepdims, initial=initial, where=where)


def _extreme(
    function: np.ufunc, a: Any, axis: Any = None, *, keepdims: Any = False, initial: Any = None, where: Any = True
) -> Tensor:
    return reduced(function, a, axis, keepdims=keepdims, initial=initial, where=where)


def _test(function: np.ufunc, a: Any, axis: Any = None, *, keepdims: Any = False, where: Any = True) -> Tensor:
    return reduced(function, a, axis, keepdims=keepdims, where=where)


sum_ = implements(np.sum, method="sum")(functools.partial(_total, np.add))
prod = implements(np.prod, method="prod")(functools.partial(_total, np.multiply))
max_ = implements(np.max, np.amax, method="max")(functools.partial(_extreme, np.maximum))
min_ = implements(np.min, np.amin, method="min")(functools.partial(_extreme, np.minimum))
any_ = implements(np.any, method="any")(functools.partial(_test, np.logical_or))
all_ = implements(np.all, method="all")(functools.partial(_test, np.logical_and))


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Tensor:
    return max_(a, axis, keepdims=keepdims) - min_(a, axis, keepdims=keepdims)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Operand:
    count = sum_(as_tensor(a, BOOL), axis, keepdims=keepdims)
    # Before NumPy 2.3, the count of a whole array was one of Python's numbers.
    is_python = axis is None and not as_constant(keepdims, "keepdims") and np.lib.NumpyVersion(np.__version__) < "2.3.0"
    return shapes.as_length(count) if is_python else count


@method(np.ufunc, "accumulate")
def accumulate(function: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None) -> Tensor:
    rank = as_tensor(array).ndim
    require(rank == 1 or (rank > 1 and axis is not None), "ValueError: accumulate takes one axis of an array")
    return _running(function, array, axis, dtype)


def _running(function: np.ufunc, a: Any, axis: Any = None, dtype: Any = None) -> Tensor:
    x, k = along(a, axis)
    x = cast(x, type_from(function.accumulate, x, dtype=as_dtype(dtype)))
    if function is np.add and x.dtype != BOOL:
        return shapes.moved("CumSum", x, tensor(k).value, shape=x.shape)

    def step(index: Length, rows: Tensor) -> Tensor:
        later = shapes.as_length(index + 1)
        return indexing.assigned(rows, [later], apply(function, take(rows, index, 0), take(rows, later, 0)))

    count = count_from(shapes.length(x, k) - 1)
    return shapes.move_axis(stepped(count, step, shapes.move_axis(x, k, 0)), 0, k)


cumsum = implements(np.cumsum, method="cumsum")(functools.partial(_running, np.add))
cumprod = implements(np.cumprod, method="cumprod")(functools.partial(_running, np.multiply))


@method(np.ufunc, "outer")
def outer(function: np.ufunc, a: Any, b: Any, /, *, dtype: Any = None) -> Any:
    x, y = as_tensor(a), as_tensor(b)
    return call_ufunc(function, [shapes.unsqueeze(x, range(x.ndim, x.ndim + y.ndim)), y], {"dtype": dtype})


@method(np.ufunc, "at")
def update_at(function: np.ufunc, a: Any, indices: Any, b: Any = None, /) -> None:
    x = (array := as_target(a)).read()
    if b is None or (scatter := _SCATTERS.get(np.add if function is np.subtract else function)) is None:
        raise Refusal("jit has `at` for add, subtract, multiply, maximum and minimum; use a loop over the indices")
    update = tensor(as_operand(b))
    # A sum wraps around alike before and after a conversion, but an extreme does not.
    casting: Any = "safe" if x.dtype.kind in "iu" and scatter in ("max", "min") else "same_kind"
    fits = np.can_cast(result_type(x, update), x.dtype, casting)
    if x.dtype == BOOL or (x.dtype.kind == "c" and scatter != "add") or not fits:
        raise Refusal(f"jit has no {function.__name__}.at of {update} into {x}; convert them to one real type")
    update = cast(update, x.dtype)
    for dtype, condition in alternatives_of(array).items():
        is_alike = dtype == INT64 and np.can_cast(tensor(as_operand(b)).dtype, dtype)
        require(is_alike or ~condition, f"jit holds this {dtype} array as {x.dtype}; give all paths one type")
    key = indexing.parse(index_items(indices), x)
    store(array, indexing.put(x, key, -update if function is np.subtract else update, scatter))
