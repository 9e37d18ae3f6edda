"""The modules `math` and `cmath`, which take and give Python's numbers, and raise outside a function's range."""

from __future__ import annotations

import cmath
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cudaep._dtypes import FLOAT64, INT64
from cudaep._jit.control.iteration import MOST_LISTED, for_each, items_of, unpacked
from cudaep._jit.control.merging import Variable
from cudaep._jit.library.arrays.elementwise import is_infinite
from cudaep._jit.library.arrays.special import erfc, gamma, is_pole, log_gamma
from cudaep._jit.library.language.builtin_functions import int_, number, real_number
from cudaep._jit.library.language.operators import in_range, operate
from cudaep._jit.library.registry import implements
from cudaep._jit.objects.conversion import as_index
from cudaep._jit.objects.unions import definite
from cudaep._jit.tensors.indexing import take
from cudaep._jit.tensors.tensor import (
    COMPLEX128,
    INT64_RANGE,
    Operand,
    Tensor,
    apply,
    cast,
    complex_of,
    constant,
    equal,
    is_nan,
    maximum,
    op,
    python_number,
    require,
    results_of,
    tensor,
    where,
)
from cudaep._jit.trace import Refusal

_DOMAIN, _RANGE = "ValueError: math domain error", "OverflowError: math range error"

_GROWING = (np.exp, np.exp2, np.expm1, np.sinh, np.cosh, np.power, np.ldexp)
_SHARED = (np.sqrt, np.exp, np.log10, np.sin, np.cos, np.tan, np.sinh, np.cosh, np.tanh)
_TESTS = (np.isnan, np.isinf, np.isfinite)
_REAL = (np.exp2, np.expm1, np.log2, np.log1p, np.cbrt, np.fabs, np.copysign, np.fmod, np.degrees, np.radians, np.power)
_INVERSES = (np.arcsin, np.arccos, np.arctan, np.arctan2, np.arcsinh, np.arccosh, np.arctanh)


def _has_no_power(x: Tensor, y: Tensor) -> Tensor:
    return ~is_infinite(x) & ~is_infinite(y) & (((x < 0) & (apply(np.floor, y) < y)) | (equal(x, 0) & (y < 0)))


_OUTSIDE: dict[np.ufunc, Callable[..., Tensor]] = {
    np.sqrt: lambda x: x < 0,
    **dict.fromkeys((np.log, np.log2, np.log10), lambda x: x <= 0),
    np.log1p: lambda x: x <= -1,
    **dict.fromkeys((np.sin, np.cos, np.tan), is_infinite),
    **dict.fromkeys((np.arcsin, np.arccos), lambda x: abs(x) > 1),
    np.arccosh: lambda x: x < 1,
    np.arctanh: lambda x: abs(x) >= 1,
    np.fmod: lambda x, y: (equal(y, 0) | is_infinite(x)) & ~is_nan(x) & ~is_nan(y),
    np.power: _has_no_power,
}


def _float(value: Any) -> Tensor:
    return cast(real_number(value), FLOAT64)


def _complex(value: Any) -> Tensor:
    return cast(number(value), COMPLEX128)


def _in_range(function: np.ufunc, *numbers: Tensor) -> Operand:
    is_growing = function in _GROWING or (numbers[0].dtype.kind == "c" and function in (np.sin, np.cos))
    return in_range(function, *numbers) if is_growing else python_number(apply(function, *numbers))


def _of_floats(function: np.ufunc, *values: Any) -> Operand:
    require(len(values) == function.nin, f"TypeError: expected {function.nin} numbers, found {len(values)}")
    numbers = list(map(_float, values))
    if function in _OUTSIDE:
        require(~_OUTSIDE[function](*numbers), _DOMAIN)
    return _in_range(function, *numbers)


def _of_complex(function: np.ufunc, z: Any, /) -> Operand:
    if function in (np.log, np.log10):
        require(~equal(_complex(z), 0), _DOMAIN)
    return _in_range(function, _complex(z))


def _whole(function: np.ufunc, value: Any, /) -> Operand:
    x = real_number(value)
    return int_(python_number(apply(function, x)) if x.dtype == FLOAT64 else x)


def _log(of_one: Callable[..., Operand], x: Any, base: Any = None, /) -> Any:
    return of_one(np.log, x) if base is None else operate(operator.truediv, of_one(np.log, x), of_one(np.log, base))


for _function in (*_SHARED, *_TESTS, *_REAL, *_INVERSES):
    _name = _function.__name__.replace("arc", "a").replace("power", "pow")
    implements(getattr(math, _name))(functools.partial(_of_floats, _function))
for _function in (*_SHARED, *_TESTS):
    implements(getattr(cmath, _function.__name__))(functools.partial(_of_complex, _function))
for _name in ("floor", "ceil", "trunc"):
    implements(getattr(math, _name))(functools.partial(_whole, getattr(np, _name)))
implements(math.log)(functools.partial(_log, _of_floats))
implements(cmath.log)(functools.partial(_log, _of_complex))
implements(math.erf)(lambda x, /: python_number(op("Erf", _float(x))))
implements(math.erfc)(lambda x, /: python_number(erfc(_float(x))))
implements(math.ldexp)(lambda x, i, /: _in_range(np.ldexp, _float(x), cast(as_index(i), INT64)))
implements(math.modf)(lambda x, /: tuple(map(python_number, results_of(np.modf, _float(x)))))


def _of_gamma(rule: Callable[[Tensor], Tensor], value: Any, /) -> Operand:
    x = _float(value)
    require(~is_pole(x) | (equal(x, -math.inf) & (rule is log_gamma)), _DOMAIN)
    require(~is_infinite(result := rule(x)) | is_infinite(x), _RANGE)
    return python_number(result)


implements(math.gamma)(functools.partial(_of_gamma, gamma))
implements(math.lgamma)(functools.partial(_of_gamma, log_gamma))


@implements(cmath.rect)
def rect(r: Any, phi: Any, /) -> Operand:
    return python_number(complex_of(_float(r) * apply(np.cos, _float(phi)), _float(r) * apply(np.sin, _float(phi))))


@implements(cmath.phase)
def phase(z: Any, /) -> Operand:
    return python_number(apply(np.arctan2, _complex(z).imag, _complex(z).real))


implements(cmath.polar)(lambda z, /: (python_number(abs(_complex(z))), phase(z)))


@implements(math.hypot)
def hypot(*coordinates: Any) -> Operand:
    first, *others = [abs(_float(x)) for x in coordinates or [0.0]]
    return python_number(functools.reduce(functools.partial(apply, np.hypot), others, first))


@implements(math.dist)
def dist(p: Any, q: Any, /) -> Operand:
    ends = unpacked(p)
    return hypot(*(_float(a) - _float(b) for a, b in zip(ends, unpacked(q, len(ends)), strict=True)))


def _is_close(convert: Callable[[Any], Tensor], a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Operand:
    x, y, relative, absolute = convert(a), convert(b), _float(rel_tol), _float(abs_tol)
    require(~((relative < 0) | (absolute < 0)), "ValueError: the tolerances must not be negative")
    are_finite = ~is_infinite(x) & ~is_infinite(y)
    u, v = where(are_finite, x, 0), where(are_finite, y, 0)
    return python_number(
        equal(x, y) | (are_finite & (abs(u - v) <= maximum(relative * maximum(abs(u), abs(v)), absolute)))
    )


implements(math.isclose)(functools.partial(_is_close, _float))
implements(cmath.isclose)(functools.partial(_is_close, _complex))


@implements(math.gcd)
def gcd(*integers: Any) -> Any:
    first, *others = [cast(as_index(x), INT64) for x in integers or [0]]
    return operate(operator.abs, python_number(functools.reduce(functools.partial(apply, np.gcd), others, first)))


@implements(math.lcm)
def lcm(*integers: Any) -> Any:
    result: Any = 1
    for x in map(as_index, integers):
        factor = python_number(tensor(x) // gcd(result, x))
        result = operate(operator.abs, operate(operator.mul, result, factor))
    return result


@implements(math.isqrt)
def isqrt(n: Any, /) -> Operand:
    x = cast(as_index(n), INT64)
    require(x >= 0, "ValueError: isqrt() takes no negative number")
    root = cast(apply(np.sqrt, x), INT64)
    return python_number(root - (root * root > x), (0, math.isqrt(INT64_RANGE[1])))  # The float may be rounded up.


@implements(math.prod)
def prod(iterable: Any, /, *, start: Any = 1) -> Any:
    total = Variable("", start)

    def multiply(item: Any) -> bool:
        total.set(operate(operator.mul, total.get(), item))
        return True

    for_each(items_of(iterable), multiply, "prod", MOST_LISTED)
    return definite(total.get())


@implements(math.factorial)
def factorial(n: Any, /) -> Operand:
    index, table = tensor(as_index(n)), [math.factorial(k) for k in range(21)]
    require(index >= 0, "ValueError: factorial() takes no negative number")
    require(index < len(table), "the factorial grows beyond 64 bits; multiply floats in a loop")
    return python_number(take(constant(table), index, 0), (1, table[-1]))


@implements(math.fsum)
def fsum(iterable: Any, /) -> Any:
    raise Refusal("jit cannot sum exactly; use sum() or np.sum(), which round")
