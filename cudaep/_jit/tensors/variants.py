"""`Variant`, a number whose type depends on the path that led to it, and the operations that tell its types apart.

After `best = inf` and `best = 3` the model holds one float. A tag says which type the number has in Python, and each
type has a value of its own. An operation reads those only if the float might give another result, so they are mostly
dead code.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cudaep._dtypes import BOOL, INT64, DType
from cudaep._jit.tensors.checks import exact_range, is_exact, promoted, unless_lost
from cudaep._jit.tensors.tensor import (
    INT64_RANGE,
    Operand,
    Tensor,
    cast,
    equal,
    python_number,
    require,
    result_type,
    tensor,
    where,
)
from cudaep._jit.trace import Refusal, current

_KINDS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
_STEP, _FAR = 2**10, 2**40


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Variant(Tensor):
    """A scalar in the type that its `alternatives` promote to. In Python it is the one whose key equals `tag`."""

    tag: Tensor
    alternatives: dict[int, Tensor]

    def for_cast(self, dtype: DType) -> Tensor:
        if dtype != self.dtype and not all(is_exact(x, self.dtype) for x in self.alternatives.values()):
            return tensor(dispatch(lambda x: cast(x, dtype), self))
        return functools.reduce(lambda held, case: unless_lost(held, *case), _cases(self), _plain(self))


class Case(NamedTuple):
    """A value, and the condition under which it is the one."""

    value: Tensor
    condition: Tensor | bool


def tag_for(dtype: DType, is_python: bool) -> int:
    return ord(dtype.kind) * 100 + 2 * dtype.itemsize + is_python


def type_tag(x: Tensor) -> Operand:
    """A number for the type that a scalar has in Python."""
    return x.tag if isinstance(x, Variant) else tag_for(x.dtype, x.is_python)


def alternatives(x: Tensor) -> dict[Any, Tensor]:
    return x.alternatives if isinstance(x, Variant) else {type_tag(x): x}


def _cases(x: Tensor) -> list[Case]:
    return [Case(y, not isinstance(x, Variant) or equal(x.tag, key)) for key, y in alternatives(x).items()]


def _plain(x: Tensor) -> Tensor:
    return Tensor(x.dtype, x.shape, x.parts, x.is_python) if isinstance(x, Variant) else x


def variant(held: Tensor, tag: Operand, values: dict[int, Tensor]) -> Tensor:
    """A `Variant`, unless there is only one type."""
    if len(values) == 1:
        return next(iter(values.values()))
    return Variant(held.dtype, (), held.parts, held.is_python, tag=tensor(tag), alternatives=values)


def common_scalar(a: Operand, b: Operand) -> tuple[DType, bool]:
    """The type of a scalar that is one of two, and whether it is Python's."""
    dtype, (x, y) = result_type(a, b), map(tensor, (a, b))
    if dtype.kind in "iu" and any(n.is_python and n.constant is not None and not is_exact(n, dtype) for n in (x, y)):
        dtype = INT64
    return dtype, x.is_python and y.is_python


def held_as(x: Tensor, dtype: DType) -> Tensor:
    """A scalar in the type of a variant that it becomes part of. What that loses is an error only when it is read."""
    held = cast(cast(_plain(x), x.dtype), dtype)
    for value, condition in _cases(x) if dtype != x.dtype else ():
        held = held if is_exact(value, x.dtype) else where(condition, held_as(value, dtype), held)
    return held


def joined(values: Sequence[Tensor], held: Tensor, merge: Callable[[], Tensor]) -> Tensor:
    """The one alternative for some values of one type. `held` is the variant's own, and `merge` makes another."""
    first = values[0]
    if first.constant is not None and all(x.parts == first.parts for x in values):
        return first
    bounds = min(x.bounds[0] for x in values), max(x.bounds[1] for x in values)
    return replace(held if first.dtype == held.dtype else merge(), is_python=first.is_python, bounds=bounds)


def coarse_bounds(x: Tensor) -> tuple[int, int]:
    """Bounds for an alternative that soon stay the same from one trip to the next.

    A counter keeps those of `_FAR`. In steps of `_STEP` it would need 2**42 trips to outgrow a float64.
    """
    most = max(map(abs, x.bounds))
    return (-_STEP, _STEP) if most <= _STEP else (-_FAR, _FAR) if most <= _FAR + _STEP else INT64_RANGE


def _chosen(cases: Sequence[Case]) -> Tensor:
    """The value of the case that holds. They have one dtype."""
    found = last = cases[-1].value
    for value, condition in cases[:-1]:
        found = found if value.parts == last.parts else where(condition, cast(value, value.dtype), found)
    return found


def _of_cases(held: Tensor, cases: Sequence[Case]) -> Tensor:
    groups: dict[Any, list[Case]] = {}
    for case in cases:
        groups.setdefault(type_tag(case.value), []).append(case)
    values = {
        key: joined([x.value for x in own], held, functools.partial(_chosen, own))
        for key, own in sorted(groups.items())
    }
    # The type with the most cases comes last, where it needs no condition.
    ordered = [case for own in sorted(groups.values(), key=len) for case in own]
    return variant(held, _chosen([Case(tensor(type_tag(x)), condition) for x, condition in ordered]), values)


def either(condition: Tensor, a: Operand, b: Operand) -> Operand:
    """One of two scalars, in its own type."""
    (dtype, is_python), x, y = common_scalar(a, b), tensor(a), tensor(b)
    held = replace(where(condition, held_as(x, dtype), held_as(y, dtype)), is_python=is_python)
    sides = (x, condition), (y, ~condition)
    return _number(_of_cases(held, [Case(value, side & own) for z, side in sides for value, own in _cases(z)]))


def _number(x: Tensor) -> Operand:
    return python_number(x) if x.is_python and x.constant is not None else x


def dispatch(rule: Callable[..., Operand], *operands: Operand, is_ufunc: bool = False) -> Operand:
    """What a rule without effects gives for the types that its operands have in Python.

    The result is held in the type that the rule gives for the promoted ones. All the cases are computed, without a
    branch, and a case's checks count only if it is the one.
    """
    variants = list(dict.fromkeys(x for x in operands if isinstance(x, Variant)))
    if not variants or (is_ufunc and all(_is_converted_alike(x, operands) for x in variants)):
        return rule(*(_plain(x) if isinstance(x, Variant) else x for x in operands))

    def replaced(values: Iterable[Tensor]) -> list[Operand]:
        given = dict(zip(variants, map(_number, values), strict=True))
        return [given[x] if isinstance(x, Variant) else x for x in operands]

    plain = _unchecked(rule, replaced(map(_plain, variants)))
    cases, differing, refusals = list[Case](), list[Case](), list[Refusal]()
    for combination in itertools.product(*map(_cases, variants)):
        values, conditions = zip(*combination, strict=True)
        condition = functools.reduce(operator.and_, conditions)
        try:
            with current().checking_if(condition):
                cases.append(Case(found := tensor(rule(*replaced(values))), condition))
        except Refusal as refusal:
            require(~condition, refusal.problem)
            refusals.append(refusal)
            continue
        pairs = list(zip(values, variants, strict=True))
        # An operand loses nothing in a variant of the floats that the rule converts it to.
        are_kept = all(is_exact(x, y.dtype) or (y.dtype == found.dtype and y.dtype.kind == "f") for x, y in pairs)
        if plain is None or plain.constant is not None or not are_kept:
            agrees = plain is not None and found.parts == plain.parts
        elif found.constant is not None and all(x.constant is not None for x in values):
            folded = _unchecked(rule, replaced(replace(held_as(x, y.dtype), is_python=y.is_python) for x, y in pairs))
            agrees = folded is not None and folded.parts == held_as(found, plain.dtype).parts
        elif found.dtype == plain.dtype == BOOL:
            agrees = all(_compares_alike(x, y.dtype) for x, y in pairs)
        else:
            agrees = _computes_alike(found, plain, list(map(tensor, replaced(values))))
        differing += [] if agrees else cases[-1:]
    if not cases:
        raise refusals[0]
    return _combined(plain, cases, differing)


def _unchecked(rule: Callable[..., Operand], operands: Sequence[Operand]) -> Tensor | None:
    try:
        with current().checking_if(False):
            return tensor(rule(*operands))
    except Refusal:
        return None


def _is_converted_alike(x: Variant, operands: Sequence[Operand]) -> bool:
    """Whether one of NumPy's operands makes a ufunc convert each alternative to what the variant holds."""
    others = [y for y in operands if isinstance(y, Tensor) and not isinstance(y, Variant) and not y.is_python]
    dtype = result_type(x, *others)
    is_rounded_alike = dtype == x.dtype and dtype.kind in "fc"
    return bool(others) and all(
        result_type(y, *others) == dtype and (is_rounded_alike or is_exact(y, x.dtype)) for y in x.alternatives.values()
    )


def _compares_alike(x: Tensor, dtype: DType) -> bool:
    """An integer that is compared with a float is rounded, and may then equal a large one."""
    is_large = x.constant is not None and x.dtype.kind in "iu" and abs(x.number) > exact_range(dtype)[1]
    return x.dtype == dtype or not (is_large or x.dtype == BOOL)


def _computes_alike(found: Tensor, plain: Tensor, operands: Sequence[Tensor]) -> bool:
    """Whether some operands, once promoted without a loss, are sure to give what they did, up to rounding."""
    if found.operand_type is not int or plain.dtype.kind != "f":
        return found.parts == plain.parts or (found.dtype.kind == plain.dtype.kind and found.dtype.kind in "fc")
    # Other operations on floats may give -0.0 for 0.
    lowest = sorted(x.bounds[0] for x in operands)
    alike = ("Add", "Sub", "Mul") if lowest[0] >= 0 or lowest[-1] > 0 else ("Add", "Sub")
    return is_exact(found, plain.dtype) and getattr(plain.value.producer(), "op_type", "") in alike


def _combined(plain: Tensor | None, cases: list[Case], differing: list[Case]) -> Operand:
    """The result of some cases, which is `plain` but for those that are `differing`."""
    is_uniform = len({type_tag(x.value) for x in cases}) == 1
    dtype, is_python = (like := cases[0].value if plain is None or is_uniform else plain).dtype, like.is_python
    for value, _ in cases:
        dtype = np.result_type(dtype, value.dtype) if _KINDS[value.dtype.kind] > _KINDS[dtype.kind] else dtype
    differing = differing if plain is not None and dtype == plain.dtype else cases
    own = [Case(promoted(x, dtype, on) if x.ndim else held_as(x, dtype), on) for x, on in differing]
    held = _chosen(own if plain is None or len(own) == len(cases) else [*own, Case(plain, True)])
    return held if held.ndim else _number(_of_cases(replace(held, is_python=is_python), cases))
