"""The branches whose arms are both run, so that a select takes the place of a jump or of a mask."""

from __future__ import annotations

from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower import statements as s
from cudaep._dtypes import BOOL
from cudaep._primitives.elementwise import DIVISIONS, TRANSCENDENTAL

_MOST_OPERATIONS = 6
"""So many simple operations cost less than a branch that is often mispredicted."""
_SLOW = frozenset({"load", "sqrt", "power", *DIVISIONS, *TRANSCENDENTAL})


def is_cheap(branch: s.If) -> bool:
    """Whether its arms only check and compute a few scalars, and end by assigning the same ones."""
    ends = [arm[-1] for arm in branch.arms if arm]
    if len(ends) < 2 or not all(isinstance(x, s.Assign) and x.kills == ends[0].kills for x in ends):
        return False
    inside = [x for arm in branch.arms for x in s.every(arm)]
    if not all(is_cheap(x) if isinstance(x, s.If) else isinstance(x, s.Assign | s.Guard) for x in inside):
        return False
    nodes = [node for x in inside if not isinstance(x, s.Guard) for node in x.nodes]
    return not any(x.op in _SLOW for x in nodes) and sum(bool(x.args) for x in nodes) <= _MOST_OPERATIONS


def flattened(statement: s.Statement) -> s.Block:
    """A cheap branch that has no checks as assignments, and any other statement as it is."""
    if not isinstance(statement, s.If) or not is_cheap(statement):
        return [statement]
    if any(isinstance(x, s.Guard) for x in s.every([statement])):
        return [statement]
    (*first, then), (*second, otherwise) = statement.arms
    assert isinstance(then, s.Assign) and isinstance(otherwise, s.Assign)
    holds, others = e.apply("cast", BOOL, statement.condition), dict(otherwise.pairs)
    values = [_select(holds, a, others[x]) for x, a in then.pairs]
    return [
        *(y for x in (*first, *second) for y in flattened(x)),
        s.Assign(then.targets, values, origins=statement.origins),
    ]


def _select(holds: e.Expr, a: e.Expr, b: e.Expr) -> e.Expr:
    if a.dtype != BOOL:
        return e.apply("where", a.dtype, holds, a, b)
    # GCC vectorises no select between booleans.
    arms = e.apply("bitwise_and", BOOL, holds, a), e.apply("bitwise_and", BOOL, e.apply("invert", BOOL, holds), b)
    return e.apply("bitwise_or", BOOL, *arms)
