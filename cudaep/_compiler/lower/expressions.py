"""Scalar expressions, which read buffers at addresses that are linear in a stage's axes."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from cudaep._dtypes import INT64, DType, extremes
from cudaep._primitives import Dim, Sym, dims

AXES = [dims.symbol(0, 2**48) for _ in range(128)]
"""The positions along a stage's axes. Every stage uses the same ones, so equal addresses compare equal."""

ATOMS = [next(iter(axis.symbols)) for axis in AXES]

_ORIGIN: dict[dims.Atom, Dim] = dict.fromkeys(ATOMS, 0)

ALIGNMENT = 64
"""A cache line, and the widest vector."""

_TYPICAL_EXTENT = 48


@dataclass(eq=False)
class Variable:
    """A scalar that statements assign. An integer one has a `symbol`, by which sizes and addresses refer to it."""

    dtype: DType
    typical: int | None = None
    """A value that it is expected to have."""
    symbol: Sym | None = None

    def as_dim(self) -> Sym:
        if self.symbol is None:
            self.symbol = dims.symbol(*extremes(self.dtype), source=self)
        return self.symbol

    def as_atom(self) -> dims.Atom:
        return next(iter(self.as_dim().symbols))


def variables_of(given: Iterable[Dim]) -> list[Variable]:
    """The variables that some dimensions are made of."""
    return [atom.source for dim in given for atom in dims.symbols(dim) if atom.source is not None]


def estimate(dim: Dim) -> int:
    """A guess at a dimension's size, for choosing layouts and loop orders."""
    return sum(factor * math.prod(map(_typical, monomial)) for monomial, factor in dims.terms(dim).items())


def _typical(atom: dims.Atom) -> int:
    if atom.op in ("minimum", "maximum"):
        return (min if atom.op == "minimum" else max)(map(estimate, atom.args))
    if atom.op == "modulo":
        return estimate(atom.args[0]) % max(estimate(atom.args[1]), 1)
    if atom.op == "floor_divide":
        return estimate(atom.args[0]) // max(estimate(atom.args[1]), 1)
    source: Variable | None = atom.source
    return min(_TYPICAL_EXTENT, atom.high) if source is None or source.typical is None else source.typical


def magnitude(dim: Dim) -> int:
    """A dimension's size without its sign, or a guess at it."""
    return abs(dim) if isinstance(dim, int) else max(abs(estimate(dim)), 1)


@dataclass(eq=False)
class Buffer:
    """Memory for one tensor. A `size` of None, in bytes, is known only at run time; such a buffer grows."""

    kind: Literal["temporary", "constant", "input", "output"]
    dtype: DType
    size: int | None
    position: int = 0
    may_move: bool = True
    """Whether a constant is worth a second copy on the host, to start on a cache line."""

    @property
    def is_writable(self) -> bool:
        return self.kind in ("temporary", "output")


class Access(NamedTuple):
    """The element at `offset`, plus `indirect` if the address depends on data."""

    buffer: Buffer
    offset: Dim
    indirect: Expr | None = None

    def stride(self, axis: int) -> Dim:
        return stride(self.offset, axis)

    @property
    def start(self) -> Dim:
        """The offset at a stage's first point."""
        return dims.substitute(self.offset, _ORIGIN)


@functools.lru_cache(maxsize=4096)
def stride(offset: Dim, axis: int) -> Dim:
    """How far an offset moves with one step along a stage's axis."""
    return dims.coefficient(offset, ATOMS[axis])


class Expr:
    """A node of a scalar expression.

    Built only by `expr`, so that equal expressions are one object.

    `op` is an elementwise primitive, or: "literal" (`data` is its bytes), "index" (a `Dim`), "variable" (a `Variable`)
    "load" (a buffer and an offset; the indirect part is the argument) or "if_less" (see `if_less`).
    """

    __slots__ = ("__weakref__", "args", "data", "dtype", "op")

    def __init__(self, op: str, dtype: DType, args: tuple[Expr, ...], data: Any) -> None:
        self.op, self.dtype, self.args, self.data = op, dtype, args, data

    @property
    def access(self) -> Access:
        return Access(*self.data, *self.args)

    @property
    def number(self) -> Any:
        """A literal's value, as a NumPy scalar."""
        return np.frombuffer(self.data, self.dtype)[0]


_interned: weakref.WeakValueDictionary[Any, Expr] = weakref.WeakValueDictionary()


def expr(op: str, dtype: DType, args: Sequence[Expr] = (), data: Any = None) -> Expr:
    """The one `Expr` with these parts."""
    key = (op, dtype, tuple(args), data)
    found = _interned.get(key)
    if found is None:
        found = _interned[key] = Expr(*key)
    return found


def index(dim: Dim) -> Expr:
    return expr("index", INT64, (), dim if isinstance(dim, Sym) else int(dim))


def literal(value: Any, dtype: DType) -> Expr:
    return index(int(value)) if dtype == INT64 else expr("literal", dtype, (), np.asarray(value, dtype).tobytes())


def variable(x: Variable) -> Expr:
    return index(x.as_dim()) if x.dtype == INT64 else expr("variable", x.dtype, (), x)


def load(access: Access) -> Expr:
    return expr("load", access.buffer.dtype, [access.indirect] if access.indirect else (), access[:2])


def apply(op: str, dtype: DType, *args: Expr) -> Expr:
    """An elementwise primitive on expressions.

    Index arithmetic stays linear where it can, so that a computed index may become a stride.
    """
    if op in ("add", "subtract", "multiply") and all(arg.op == "index" for arg in args):
        a, b = (arg.data for arg in args)
        if op != "multiply":
            return index(a + b if op == "add" else a - b)
        if isinstance(a, int) or isinstance(b, int):
            return index(a * b)
    return args[0] if op == "cast" and args[0].dtype == dtype else expr(op, dtype, args)


def moved(positions: Mapping[dims.Atom, Dim], node: Expr) -> Expr:
    """One node with other positions along some axes, for `rewrite` to apply to all."""
    if node.op == "load":
        return load(node.access._replace(offset=dims.substitute(node.access.offset, positions)))
    return index(dims.substitute(node.data, positions)) if node.op == "index" else node


def if_less(position: Dim, bound: Dim, below: Expr, otherwise: Expr) -> Expr:
    """A select on the index: `below` where `position < bound`, and else `otherwise`.

    Only the arm that is chosen may be evaluated, since the other's loads may be out of bounds.
    """
    holds = dims.less(position, bound)
    if below is otherwise or not isinstance(holds, Sym):
        return below if below is otherwise or holds else otherwise
    return expr("if_less", below.dtype, (index(position), index(bound), below, otherwise))


def walk(roots: Iterable[Expr], into_arms: bool = True) -> list[Expr]:
    """The expressions under `roots`, each once and after its arguments. The arms are those of an `if_less`."""
    seen: dict[Expr, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            seen[node] = None
        elif node not in seen:
            stack.append((node, True))
            args = node.args if into_arms or node.op != "if_less" else node.args[:2]
            stack.extend((arg, False) for arg in reversed(args))
    return list(seen)


def positions_in(nodes: Iterable[Expr]) -> list[Dim]:
    """The offsets of the loads among some nodes, and the values of the indices."""
    return [x.data[1] if x.op == "load" else x.data for x in nodes if x.op in ("load", "index")]


def rewrite(roots: Sequence[Expr], change: Callable[[Expr], Expr]) -> dict[Expr, Expr]:
    """What each expression becomes when `change` is applied from the leaves up. A select that is decided goes."""
    done: dict[Expr, Expr] = {}
    for node in walk(roots):
        args = tuple(done[arg] for arg in node.args)
        if args == node.args:
            done[node] = change(node)
        elif node.op == "if_less":
            chosen = if_less(args[0].data, args[1].data, *args[2:])
            done[node] = chosen if chosen in args[2:] else change(chosen)
        else:
            done[node] = change(expr(node.op, node.dtype, args, node.data))
    return done
