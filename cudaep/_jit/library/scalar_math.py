"""The `math` module, which takes and gives Python's numbers, and raises outside a function's domain."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from cudaep._dtypes import FLOAT64
from cudaep._jit.library.builtin_functions import int_, real_number
from cudaep._jit.library.registry import implements
from cudaep._jit.tensors.tensor import Operand, Tensor, apply, cast, python_number, require

_UFUNCS = {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2", "pow": "power"}
_UFUNCS |= {"asinh": "arcsinh", "acosh": "arccosh", "atanh": "arctanh"}
_UFUNCS |= {
    x: x
    for x in [
        "sqrt",
        "exp",
        "exp2",
        "expm1",
        "log2",
        "log10",
        "log1p",
        "sin",
        "cos",
        "tan",
        "sinh",
        "cosh",
        "tanh",
        "fabs",
        "hypot",
        "cbrt",
    ]
}
_UFUNCS |= {x: x for x in ["copysign", "fmod", "degrees", "radians", "isnan", "isinf", "isfinite"]}

_OUTSIDE = {
    "sqrt": lambda x: x < 0,
    "log": lambda x: x <= 0,
    "log2": lambda x: x <= 0,
    "log10": lambda x: x <= 0,
    "log1p": lambda x: x <= -1,
    "arcsin": lambda x: abs(x) > 1,
    "arccos": lambda x: abs(x) > 1,
    "arccosh": lambda x: x < 1,
    "arctanh": lambda x: abs(x) >= 1,
    "power": lambda x, y: (x < 0) & (apply(np.floor, y) < y),
}


def _float(value: Any) -> Tensor:
    return cast(real_number(value), FLOAT64)


def _through(name: str, *values: Any) -> Operand:
    numbers = list(map(_float, values))
    result = apply(getattr(np, name), *numbers)
    if name in _OUTSIDE:
        require(~_OUTSIDE[name](*numbers), "ValueError: math domain error")  # type: ignore[operator]
    return python_number(result)


def _whole(ufunc: np.ufunc, value: Any) -> Operand:
    x = real_number(value)
    return int_(python_number(apply(ufunc, x)) if x.dtype == FLOAT64 else x)


for _theirs, _ours in _UFUNCS.items():
    implements(getattr(math, _theirs))(functools.partial(_through, _ours))
for _name in ("floor", "ceil", "trunc"):
    implements(getattr(math, _name))(functools.partial(_whole, getattr(np, _name)))


@implements(math.log)
def log(x: Any, base: Any = None, /) -> Operand:
    return _through("log", x) if base is None else python_number(_float(log(x)) / _float(log(base)))
