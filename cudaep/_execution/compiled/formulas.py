"""A program's expressions as Python functions, for the host to compute."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cudaep._compiler import program as p
from cudaep._devices import host_namespace
from cudaep._primitives import dims, eager_rules

Formula = Callable[[list[Any]], Any]
"""An expression, as a function of the list of values."""

_OPERATORS = {"less": operator.lt, "bitwise_and": operator.and_}
"""What a loop's condition is made of. On NumPy's scalars these are many times quicker than the eager rules."""


def formulas_of(expressions: Sequence[p.Expression]) -> list[Formula]:
    formulas: list[Formula] = []
    for expression in expressions:
        formulas.append(_formula(expression, formulas))
    return formulas


def _formula(expression: p.Expression, earlier: Sequence[Formula]) -> Formula:
    op, dtype, _, data = expression
    args = [earlier[k] for k in expression.args]
    match op:
        case "constant":
            return lambda _: data
        case "value":
            return operator.itemgetter(data) if dtype is not None else lambda v: dims.wrapped(int(v[data]))
        case "polynomial":
            terms = [(factor, [earlier[k] for k in atoms]) for factor, atoms in data]
            return lambda v: dims.wrapped(sum(factor * math.prod(x(v) for x in atoms) for factor, atoms in terms))
        case "bytes":
            return lambda v: data * math.prod(arg(v) for arg in args)
        case "index":
            return lambda v: np.int64(args[0](v))
        case "cast":
            return lambda v: np.asarray(args[0](v)).astype(dtype)[()]
    if dtype is None:
        return lambda v: dims.wrapped(int(dims.BUILDERS[op](*(arg(v) for arg in args))))
    if op in _OPERATORS:
        function, (a, b) = _OPERATORS[op], args
        return lambda v: function(a(v), b(v))
    xp = host_namespace()
    return lambda v: np.asarray(eager_rules.apply(xp, op, [np.asarray(arg(v)) for arg in args], dtype))[()]
