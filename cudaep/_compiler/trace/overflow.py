"""The conditions under which arithmetic on sizes does not wrap.

An operator reasons on sizes as on integers, but compiled code computes them in int64. A check whose arithmetic has
wrapped could pass and let an access out of bounds, so that arithmetic is checked first.
"""

from __future__ import annotations

from collections.abc import Iterator

from cudaep._primitives import Dim, Sym, dims

MESSAGE = "its sizes are beyond the 64 bits that compiled code allows"


class Exactness:
    """The conditions of one trace. That of an abbreviation is worked out once, however many sizes are made of it."""

    def __init__(self) -> None:
        self._abbreviated: dict[dims.Atom, Dim] = {}

    def of(self, dim: Dim) -> Dim:
        """A condition under which no step in computing `dim` wraps. Nearly always the bounds show that none can."""
        # A chain of abbreviations is as long as the model is deep, which is too long for recursion.
        new, pending = {}, [dim]
        while pending:
            for atom in dims.symbols(pending.pop()):
                if atom.definition is not None and atom not in self._abbreviated and atom not in new:
                    new[atom] = atom.definition
                    pending.append(atom.definition)
        for atom in sorted(new, key=lambda atom: atom.key):
            self._abbreviated[atom] = self._condition(new[atom])
        return self._condition(dim)

    def _condition(self, dim: Dim) -> Dim:
        conditions: list[Dim] = []
        for step in _steps(dim, set()):
            conditions += _small_terms(step) if step.wraps else ()
            conditions += (self._abbreviated[atom] for atom in _factors(step) if atom.definition is not None)
        return dims.all_of(*conditions)


def _factors(polynomial: Sym) -> Iterator[dims.Atom]:
    return (atom for monomial in polynomial.terms for atom in monomial)


def _steps(dim: Dim, seen: set[Sym]) -> Iterator[Sym]:
    """The polynomials in `dim` that must not wrap."""
    if not isinstance(dim, Sym) or dim in seen:
        return
    seen.add(dim)
    yield dim
    for atom in _factors(dim):
        # The arm that is not selected may wrap, as a Slice's endless bound does. So may what a model hashes.
        if atom.op not in ("select", "modulo"):
            for arg in atom.args:
                yield from _steps(arg, seen)


def _small_terms(polynomial: Sym) -> Iterator[Dim]:
    """Conditions under which a polynomial cannot wrap.

    Each factor must fit in the room that those before it leave. Dividing cannot wrap, as multiplying would.
    """
    for monomial, coefficient in polynomial.terms.items():
        room: Dim = (dims.INT64_MAX - 1) // len(polynomial.terms) // abs(coefficient)
        if not monomial:
            yield room > 0
        for factor in map(dims.of_atom, monomial):
            size = factor if factor.low >= 0 else dims.maximum(factor, -dims.maximum(factor, -dims.INT64_MAX))
            yield size <= room
            room //= dims.maximum(size, 1)
