"""A staged program's scalar expressions, computed on the host. Each becomes a function of the list of values."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cudaep._compiler import Buffer, Expr, Op
from cudaep._devices import open_device
from cudaep._primitives import Dim, Sym, dims, eager_rules

Values = list[Any]
Formula = Callable[[Values], Any]


class Formulas:
    """`positions` says where in the list a variable is, and where the one element of an input."""

    def __init__(self, positions: Mapping[Op, int], elements: Callable[[Buffer], int]) -> None:
        self._positions, self._elements = positions, elements
        self._xp = open_device("cpu").xp

    def dim(self, dim: Dim) -> Formula:
        """It gives an `int`."""
        if not isinstance(dim, Sym):
            return functools.partial(_same, int(dim))
        if dim.atom is not None:
            return self._atom(dim.atom)
        terms = [(factor, list(map(self._atom, monomial))) for monomial, factor in dim.terms.items()]
        return lambda v: dims.wrapped(sum(factor * math.prod(atom(v) for atom in atoms) for factor, atoms in terms))

    def _atom(self, atom: dims.Atom) -> Formula:
        if not atom.args:
            position = self._positions[atom.source]
            return lambda v: dims.wrapped(int(v[position]))
        build, args = dims.BUILDERS[atom.op], list(map(self.dim, atom.args))
        return lambda v: dims.wrapped(int(build(*(arg(v) for arg in args))))

    def value(self, node: Expr) -> Formula:
        """It gives a NumPy scalar of the expression's type."""
        dtype, xp = node.dtype, self._xp
        if node.op == "literal":
            return functools.partial(_same, np.frombuffer(node.data, dtype)[0])
        if node.op == "index":
            formula = self.dim(node.data)
            return lambda v: np.int64(formula(v))
        if node.op in ("variable", "load"):
            position = self._positions[node.data] if node.op == "variable" else self._elements(node.data[0])
            return lambda v: v[position]
        args, op = list(map(self.value, node.args)), node.op
        if op == "cast":
            return lambda v: np.asarray(args[0](v)).astype(dtype)[()]
        return lambda v: np.asarray(eager_rules.apply(xp, op, [np.asarray(arg(v)) for arg in args], dtype))[()]


def _same(value: Any, _: Values) -> Any:
    return value
