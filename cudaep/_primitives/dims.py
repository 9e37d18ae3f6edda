"""Dimensions: an `int`, or a `Sym`, which is a polynomial in int64 scalars that are known only at run time.

`==` asks whether two dimensions are known to be equal. `<`, `equal` and their kin give a condition: a `bool` where
the bounds decide it, else a `Sym` worth 0 or 1, which goes to `select`, `require` or `assume`, never to `if`.

A layer's size mentions the size before it several times, so formulas would grow exponentially with the layers.
Inside `abbreviating`, a long atom is replaced by a symbol with the same bounds. Arithmetic loses nothing by that,
since it never looks into an atom.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import Any, TypeAlias

from cudaep._errors import UncompilableError

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
MAX_EXTENT = 2**31 - 1
"""The bound on a run-time dimension. It lets exporters' casts of shapes to int32 be seen through."""

_HEAVIEST_SIZE, _HEAVIEST_CONDITION = 16, 128
"""The most atoms in a formula that is not abbreviated. A condition is seldom spelled more than once."""

_serials = itertools.count()
_abbreviate: ContextVar[Callable[[Sym], Sym] | None] = ContextVar("cudaep_abbreviate", default=None)


class Atom:
    """A factor that polynomial arithmetic cannot look into: a symbol, or one of `BUILDERS` on `args`.

    `weight` counts the atoms in its formula. A symbol that is an abbreviation has the `definition` that it stands for.
    """

    __slots__ = ("args", "definition", "hash", "high", "key", "low", "op", "source", "symbols", "unknowns", "weight")

    def __init__(self, op: str, args: tuple[Dim, ...], low: int, high: int, source: Any = None) -> None:
        self.op, self.args, self.low, self.high = op, args, low, high
        self.source = source
        self.key: tuple[Any, ...] = (op, tuple(map(_key, args)) if args else next(_serials))
        self.hash = hash((op, args)) if args else hash(self.key)
        self.definition: Sym | None = None
        self.symbols: frozenset[Atom] = frozenset().union(*map(symbols, args)) if args else frozenset([self])
        self.unknowns = self.symbols
        """Of a symbol: itself, or for an abbreviation the unknowns of its definition."""
        self.weight: int = 1 + sum(arg.weight for arg in args if isinstance(arg, Sym))

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Atom) and self.key == other.key)


Monomial: TypeAlias = tuple[Atom, ...]


class Sym:
    """A polynomial with at least one atom. Its arithmetic wraps as int64's does."""

    __slots__ = ("hash", "high", "key", "low", "symbols", "terms", "weight", "wraps")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        keyed = sorted((tuple(atom.key for atom in monomial), monomial) for monomial in terms)
        self.terms = {monomial: terms[monomial] for _, monomial in keyed}
        self.key = tuple((key, terms[monomial]) for key, monomial in keyed)
        self.hash = hash(frozenset(terms.items()))
        atoms = [atom for monomial in terms for atom in monomial]
        self.symbols: frozenset[Atom] = frozenset().union(*(atom.symbols for atom in atoms))
        self.weight: int = sum(atom.weight for atom in atoms)
        low, high = interval(terms)
        self.wraps = low < INT64_MIN or high > INT64_MAX
        self.low, self.high = (INT64_MIN, INT64_MAX) if self.wraps else (low, high)

    @property
    def atom(self) -> Atom | None:
        """The atom, if this is nothing more."""
        (monomial, factor), *rest = self.terms.items()
        return monomial[0] if not rest and factor == 1 and len(monomial) == 1 else None

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sym) and self.hash == other.hash and self.terms == other.terms

    def __bool__(self) -> bool:
        raise UncompilableError("it branches on a size that is known only at run time")

    def __index__(self) -> int:
        raise UncompilableError("it needs a constant where the size is known only at run time")

    def __repr__(self) -> str:
        return "?"

    def __add__(self, other: Dim) -> Dim:
        return from_terms(_combine(self, other, 1)) if isinstance(other, int | Sym) else NotImplemented

    __radd__ = __add__

    def __sub__(self, other: Dim) -> Dim:
        return from_terms(_combine(self, other, -1)) if isinstance(other, int | Sym) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return from_terms(_combine(other, self, -1))

    def __neg__(self) -> Dim:
        return self * -1

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Sym):
            return NotImplemented
        if other == 1:
            return self
        result: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in terms(other).items():
                monomial = tuple(sorted(left + right, key=lambda atom: atom.key)) if right else left
                result[monomial] = result.get(monomial, 0) + a * b
        return from_terms(result)

    __rmul__ = __mul__

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return _modulo(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return _modulo(other, self)

    def __lt__(self, other: Dim) -> Dim:
        return less(self, other)

    def __gt__(self, other: Dim) -> Dim:
        return less(other, self)

    def __le__(self, other: Dim) -> Dim:
        return negate(less(other, self))

    def __ge__(self, other: Dim) -> Dim:
        return negate(less(self, other))


Dim: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Dim, ...]


def of_atom(atom: Atom) -> Sym:
    return Sym({(atom,): 1})


def symbol(low: int, high: int, source: Any = None) -> Sym:
    """A fresh unknown in [low, high]. `source` is whatever computes it."""
    return of_atom(Atom("symbol", (), low, high, source))


def abbreviation(definition: Sym, source: Any, limits: tuple[int, int] | None = None) -> Sym:
    """A fresh symbol that stands for `definition`, which `source` computes. It may be known to have closer `limits`."""
    atom = Atom("symbol", (), *(limits or bounds(definition)), source)
    atom.definition, atom.unknowns = definition, unknowns(definition)
    return of_atom(atom)


@contextmanager
def abbreviating(abbreviate: Callable[[Sym], Sym]) -> Iterator[None]:
    """Pass each long atom that is made in this block to `abbreviate`, and use its answer instead."""
    token = _abbreviate.set(abbreviate)
    try:
        yield
    finally:
        _abbreviate.reset(token)


def terms(dim: Dim) -> Mapping[Monomial, int]:
    """The factor of each monomial. A constant is the factor of the empty one."""
    return dim.terms if isinstance(dim, Sym) else {(): int(dim)} if dim else {}


def from_terms(given: Mapping[Monomial, int]) -> Dim:
    kept = {monomial: factor for monomial, factor in given.items() if factor}
    return Sym(kept) if any(kept) else kept.get((), 0)


def symbols(dim: Dim) -> frozenset[Atom]:
    return dim.symbols if isinstance(dim, Sym) else frozenset()


def unknowns(dim: Dim) -> frozenset[Atom]:
    """The symbols that `dim` would have with every abbreviation written out."""
    return frozenset().union(*(atom.unknowns for atom in symbols(dim)))


def newest(dim: Dim) -> int:
    """The serial number of the last unknown in `dim` to have been made. It serves only to order."""
    return max((atom.key[1] for atom in unknowns(dim)), default=-1)


def bounds(dim: Dim) -> tuple[int, int]:
    """The least and the greatest value that a dimension can have."""
    return (dim.low, dim.high) if isinstance(dim, Sym) else (dim, dim)


def wrapped(value: int) -> int:
    """The value as int64 arithmetic would leave it."""
    return (value - INT64_MIN) % 2**64 + INT64_MIN


def is_static(shape: Iterable[Dim]) -> bool:
    return not any(isinstance(dim, Sym) for dim in shape)


def is_condition(dim: Dim) -> bool:
    return set(bounds(dim)) <= {0, 1}


def total(addends: Iterable[Dim]) -> Dim:
    """The sum. The built-in would make a polynomial of every partial sum."""
    result: dict[Monomial, int] = {}
    for monomial, factor in (term for dim in addends for term in terms(dim).items()):
        result[monomial] = result.get(monomial, 0) + factor
    return from_terms(result)


def product(shape: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in shape:
        result = result * dim
    return result


def less(a: Dim, b: Dim) -> Dim:
    if a == 0 and bounds(b) == (0, 1):
        return b
    low, high = _difference(a, b)
    return True if high < 0 else False if low >= 0 else _compound("less", (a, b), 0, 1)


def equal(a: Dim, b: Dim) -> Dim:
    if a == b:
        return True
    low, high = _difference(a, b)
    return False if low > 0 or high < 0 else _compound("equal", tuple(sorted((a, b), key=_key)), 0, 1)


def negate(condition: Dim) -> Dim:
    return 1 - condition if isinstance(condition, Sym) else not condition


def all_of(*conditions: Dim) -> Dim:
    return reduce(minimum, conditions) if conditions else True


def any_of(*conditions: Dim) -> Dim:
    return reduce(maximum, conditions) if conditions else False


def select(condition: Dim, a: Dim, b: Dim) -> Dim:
    if not isinstance(condition, Sym):
        return a if condition else b
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return a if a == b else _compound("select", (condition, a, b), min(a_low, b_low), max(a_high, b_high))


def minimum(a: Dim, b: Dim) -> Dim:
    low, high = _difference(a, b)
    return a if high <= 0 else b if low >= 0 else _compound("minimum", (a, b), *map(min, bounds(a), bounds(b)))


def maximum(a: Dim, b: Dim) -> Dim:
    low, high = _difference(a, b)
    return a if low >= 0 else b if high <= 0 else _compound("maximum", (a, b), *map(max, bounds(a), bounds(b)))


def as_extent(size: Dim) -> Dim:
    """A size that a check has shown to be valid, under bounds that tell the compiler so."""
    return minimum(maximum(size, 0), MAX_EXTENT)


def is_empty(shape: Iterable[Dim]) -> Dim:
    """The condition that a tensor of this shape has no elements."""
    condition = any_of(*(equal(dim, 0) for dim in shape))
    return condition if isinstance(condition, Sym) else bool(condition)


def ceil_divide(a: Dim, b: Dim) -> Dim:
    return -(-a // b)


def substitute(dim: Dim, values: Mapping[Atom, Dim]) -> Dim:
    """The dimension with some of its symbols replaced."""
    if not isinstance(dim, Sym) or dim.symbols.isdisjoint(values):
        return dim

    def replaced(atom: Atom) -> Dim:
        if atom.symbols.isdisjoint(values):
            return of_atom(atom)
        return BUILDERS[atom.op](*(substitute(arg, values) for arg in atom.args)) if atom.args else values[atom]

    return sum(product(map(replaced, monomial)) * factor for monomial, factor in dim.terms.items())


def coefficient(dim: Dim, atom: Atom) -> Dim:
    """The factor of `atom` in `dim`, which must be linear in it."""
    return from_terms({tuple(a for a in key if a != atom): c for key, c in terms(dim).items() if atom in key})


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """A single term whose product with `b` is `a`, if there is one."""
    if b == 0:
        return None
    if a == 0:
        return 0
    divisor, by = list(terms(b).items())[-1]
    for monomial, factor in terms(a).items():
        rest = list(monomial)
        for atom in divisor:
            if atom in rest:
                rest.remove(atom)
        quotient = from_terms({tuple(rest): factor // by})
        if quotient * b == a:
            return quotient
    return None


def format_dim(dim: Dim, name_of_atom: Callable[[Atom], str]) -> str:
    """The formula of `dim`, such as `2*n + 1 - min(n, 4)`. `name_of_atom` is asked for the name of each symbol."""
    if not isinstance(dim, Sym):
        return str(int(dim))

    def factor(atom: Atom) -> str:
        if not atom.args:
            return name_of_atom(atom)
        args = [format_dim(arg, name_of_atom) for arg in atom.args]
        if atom.op not in _INFIX:
            return f"{_CALLS[atom.op]}({', '.join(args)})"
        left, right = (
            f"({text})" if isinstance(arg, Sym) and arg.atom is None else text
            for arg, text in zip(atom.args, args, strict=True)
        )
        return f"({left} {_INFIX[atom.op]} {right})"

    text = ""
    for monomial, count in sorted(dim.terms.items(), key=lambda term: (term[1] < 0, not term[0])):
        counted = [] if monomial and abs(count) == 1 else [str(abs(count))]
        sign = (" - " if count < 0 else " + ") if text else "-" if count < 0 else ""
        text += sign + "*".join([*counted, *map(factor, monomial)])
    return text


_INFIX = {"less": "<", "equal": "==", "floor_divide": "//", "modulo": "%"}
_CALLS = {"select": "select", "minimum": "min", "maximum": "max"}


def _floor_divide(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b else 0
    if b == 1:
        return a
    wraps = isinstance(a, Sym) and a.wraps
    if isinstance(b, int) and b and not wraps:
        whole = from_terms({monomial: c // b for monomial, c in terms(a).items() if c % b == 0})
        rest = a - whole * b
        if not (isinstance(rest, Sym) and rest.wraps):
            low, high = sorted(bound // b for bound in bounds(rest))
            inner = rest.atom if isinstance(rest, Sym) else None
            if (
                inner
                and inner.op == "floor_divide"
                and isinstance(by := inner.args[1], int)
                and min(b, by) > 0
                and b * by < MAX_EXTENT
            ):
                rest, b = inner.args[0], b * by
            return whole + (low if low == high else _compound("floor_divide", (rest, b), low, high))
    low, high = bounds(a)
    if low >= 0 and bounds(b)[0] >= 0:
        return _compound("floor_divide", (a, b), 0, high)
    return _compound("floor_divide", (a, b), INT64_MIN, INT64_MAX)


def _modulo(a: Dim, b: Dim) -> Dim:
    plain = a - _floor_divide(a, b) * b
    if isinstance(plain, int) or plain == a:
        return plain
    low, high = bounds(b)
    return _compound("modulo", (a, b), min(low + 1, 0), max(high - 1, 0))


def _compound(op: str, args: tuple[Dim, ...], *limits: int) -> Sym:
    result = of_atom(Atom(op, tuple(arg if isinstance(arg, Sym) else int(arg) for arg in args), *limits))
    if result.weight <= (_HEAVIEST_CONDITION if result.low >= 0 and result.high <= 1 else _HEAVIEST_SIZE):
        return result
    abbreviate = _abbreviate.get()
    return abbreviate(result) if abbreviate else result


def _key(dim: Dim) -> tuple[Any, ...]:
    return dim.key if isinstance(dim, Sym) else (((), int(dim)),)


def _combine(a: Dim, b: Dim, sign: int) -> dict[Monomial, int]:
    result = dict(terms(a))
    for monomial, factor in terms(b).items():
        result[monomial] = result.get(monomial, 0) + sign * factor
    return result


def interval(given: Mapping[Monomial, int], limits: Mapping[Atom, tuple[int, int]] = {}) -> tuple[int, int]:
    """The bounds of a polynomial over the integers. `limits` are closer bounds of some atoms."""
    low = high = 0
    for monomial, factor in given.items():
        least = most = factor
        for atom in monomial:
            first, last = limits[atom] if limits and atom in limits else (atom.low, atom.high)
            corners = (least * first, least * last, most * first, most * last)
            least, most = min(corners), max(corners)
        low, high = low + least, high + most
    return low, high


def _difference(a: Dim, b: Dim) -> tuple[int, int]:
    """Bounds of a - b over the integers. Terms cancel only where neither side can have wrapped."""
    if isinstance(a, int) and isinstance(b, int):
        return a - b, a - b
    if any(isinstance(dim, Sym) and dim.wraps for dim in (a, b)):
        return (0, 0) if a == b else (bounds(a)[0] - bounds(b)[1], bounds(a)[1] - bounds(b)[0])
    return interval(_combine(a, b, -1))


BUILDERS: dict[str, Callable[..., Dim]] = {
    "less": less,
    "equal": equal,
    "select": select,
    "minimum": minimum,
    "maximum": maximum,
    "floor_divide": _floor_divide,
    "modulo": _modulo,
}
