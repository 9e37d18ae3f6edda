"""NumPy's functions that work element by element, but are not ufuncs."""

from __future__ import annotations

import builtins
import functools
import math
import operator
from dataclasses import replace
from typing import Any

import numpy as np

from cudaep._dtypes import BOOL, INT64
from cudaep._jit.control.flow import branch
from cudaep._jit.control.iteration import unpacked
from cudaep._jit.library.arrays import attributes
from cudaep._jit.library.arrays.reductions import all_
from cudaep._jit.library.operands import as_real
from cudaep._jit.library.registry import NUMERIC, call, implements, into, method
from cudaep._jit.objects.arrays import Array
from cudaep._jit.objects.containers import List
from cudaep._jit.objects.conversion import as_array, as_constant, as_index, as_new_array, as_operand, as_tensor, truth
from cudaep._jit.objects.unions import definite
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.tensor import (
    INT64_RANGE,
    Operand,
    Tensor,
    apply,
    by_parts,
    cast,
    equal,
    is_nan,
    one_for_zero,
    python_number,
    require,
    result_type,
    tensor,
    type_from,
    where,
)
from cudaep._jit.trace import Raised


def _numeric(value: Any) -> Any:
    return as_array(value) if isinstance(value := definite(value), tuple | List) else value


implements(np.real, folds=False)(lambda val: attributes.real(_numeric(val)))
implements(np.imag, folds=False)(lambda val: attributes.imag(_numeric(val)))


@method(NUMERIC, "conj", "conjugate")
def conjugate(a: Any) -> Any:
    if (x := tensor(as_operand(a))).dtype.kind != "c":
        return a
    return python_number(apply(np.conjugate, x)) if x.is_python else apply(np.conjugate, x)


@implements(np.angle)
def angle(z: Any, deg: Any = False) -> Tensor:
    x = as_tensor(z)
    radians = apply(np.arctan2, x.imag if x.dtype.kind == "c" else 0, x.real)
    return radians * (180 / math.pi) if as_constant(deg, "deg") else radians


@implements(np.where)
def where_(condition: Any, /, *choices: Any) -> Any:
    if not choices:
        return call(np.nonzero, [condition], {})
    require(len(choices) == 2, "ValueError: where takes two choices, or none")
    return as_new_array(where(as_operand(condition), *map(as_operand, choices)))


@implements(np.select)
def select_(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    conditions, choices = [as_tensor(x) for x in unpacked(condlist)], [as_operand(x) for x in unpacked(choicelist)]
    if not conditions or len(conditions) != len(choices) or any(x.dtype != BOOL for x in conditions):
        raise Raised("ValueError: expected some arrays of bools, and as many choices")
    result = cast(as_operand(default), result_type(*choices, as_operand(default)))
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        result = where(condition, cast(choice, result.dtype), result)
    return as_new_array(result)


@implements(np.clip, method="clip")
def clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    are_doubled = (a_min is not None or a_max is not None) and (min is not None or max is not None)
    require(not are_doubled or (a_max is None and min is None), "ValueError: the bounds are given twice")
    x, given = as_tensor(a), {np.maximum: min if a_min is None else a_min, np.minimum: max if a_max is None else a_max}
    bounds = {key: tensor(as_operand(bound)) for key, bound in given.items() if bound is not None}
    x = cast(x, result_type(x, *bounds.values()))
    for key, bound in bounds.items():
        if bound.is_python and x.dtype.kind in "iu" and x.dtype != INT64:
            # A Python int beyond the type's range is no bound.
            last = np.iinfo(x.dtype).min if key is np.maximum else builtins.min(np.iinfo(x.dtype).max, INT64_RANGE[1])
            bound = tensor(python_number(apply(key, bound, last)))
        x = apply(key, x, bound)
    return x if out is None else into(out, x)


@implements(np.round, np.around, method="round")
def round_(a: Any, decimals: Any = 0) -> Tensor:
    x, digits = as_tensor(a), as_constant(as_index(decimals), "the number of decimals")
    dtype = type_from(np.round, x, digits)
    if x.dtype.kind in "iu" and digits >= 0:
        return x
    if not digits:
        return apply(np.rint, x)
    up, down = (np.multiply, np.true_divide) if digits > 0 else (np.true_divide, np.multiply)
    scale = math.prod([10.0] * builtins.min(abs(digits), 400))
    return cast(by_parts(lambda part: apply(down, apply(np.rint, apply(up, part, scale)), scale), x), dtype)


implements(np.fix)(lambda x: apply(np.trunc, as_tensor(x)))


@implements(np.sinc)
def sinc(x: Any) -> Tensor:
    turned = math.pi * as_tensor(x)
    safe = one_for_zero(turned)
    return where(equal(turned, 0), 1, apply(np.sin, safe) / safe)


@implements(np.nan_to_num, folds=False)
def nan_to_num(x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    def finite(part: Tensor) -> Tensor:
        if part.dtype.kind != "f":
            return part
        most, result = float(np.finfo(part.dtype).max), part
        for is_found, given, default in (
            (is_nan(part), nan, 0.0),
            (equal(part, math.inf), posinf, most),
            (equal(part, -math.inf), neginf, -most),
        ):
            result = where(is_found, as_tensor(default if given is None else given, part.dtype), result)
        return result

    result = by_parts(finite, as_tensor(x))
    return into(x, result) if isinstance(x := definite(x), Array) and not as_constant(copy, "copy") else result


implements(np.isposinf)(lambda x: equal(as_real(x), math.inf))
implements(np.isneginf)(lambda x: equal(as_real(x), -math.inf))


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Tensor:
    x, y = tensor(as_operand(a)), tensor(as_operand(b))
    y = replace(cast(y, result_type(y, 1.0)), is_python=y.is_python)
    is_finite = apply(np.isfinite, y)
    finite = replace(where(is_finite, y, 0), is_python=y.is_python)
    is_close = (abs(x - finite) <= as_operand(atol) + as_operand(rtol) * abs(finite)) & is_finite
    return is_close | equal(x, y) | (is_nan(x) & is_nan(y) & truth(equal_nan))


@implements(np.allclose)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Operand:
    return python_number(all_(isclose(a, b, rtol, atol, equal_nan)))


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: Any = False) -> Any:
    x, y = as_tensor(a1), as_tensor(a2)
    if x.ndim != y.ndim:
        return False
    pairs = zip(shapes.lengths(x), shapes.lengths(y), strict=True)
    are_alike = functools.reduce(operator.and_, (equal(m, n) for m, n in pairs), tensor(True))
    return branch(
        are_alike, lambda: truth(all_(equal(x, y) | (is_nan(x) & is_nan(y) & truth(equal_nan)))), lambda: False
    )
