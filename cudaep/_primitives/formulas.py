"""Formulas: straight-line code on scalars, such as a butterfly or a small inverse, that is applied at many points.

In elementwise primitives each of its results would be a tensor, and the steps that they share would go through memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cudaep._dtypes import BOOL, DType, HostArray
from cudaep._primitives.backend import Tensor, current
from cudaep._primitives.dims import Dim
from cudaep._primitives.elementwise import COMPARISONS
from cudaep._primitives.guards import require_rank

Value = TypeVar("Value")
Index = tuple[int, ...]


class Instruction(NamedTuple):
    """A step of a formula, whose `args` are the positions of earlier ones.

    `op` is an elementwise primitive, "cast" or "fma". Or it is "literal", and `data` holds the bytes, or "operand", and
    `data` is the operand's position and an index into its leading axes.
    """

    op: str
    dtype: DType
    args: Index = ()
    data: Any = None


class Formula(NamedTuple):
    """Instructions, and which of them gives each element at a point. Those elements lie along the result's `axes`."""

    instructions: tuple[Instruction, ...]
    results: tuple[tuple[Index, int], ...]
    axes: Index

    def evaluate(self, compute: Callable[[Instruction, list[Value]], Value]) -> dict[Index, Value]:
        """The elements at a point, given the value of an instruction on the values of its arguments."""
        values: list[Value] = []
        for instruction in self.instructions:
            values.append(compute(instruction, [values[k] for k in instruction.args]))
        return {index: values[position] for index, position in self.results}


class Term:
    """A scalar of a formula that is being recorded. A number takes its type."""

    def __init__(self, recorded: list[Instruction], instruction: Instruction) -> None:
        self.dtype, self.position, self._recorded = instruction.dtype, len(recorded), recorded
        recorded.append(instruction)

    def _record(self, op: str, dtype: DType, *args: Term | float) -> Term:
        positions = tuple((x if isinstance(x, Term) else self.literal(x)).position for x in args)
        return Term(self._recorded, Instruction(op, dtype, positions))

    def literal(self, value: float) -> Term:
        """A number of this one's type."""
        return Term(self._recorded, Instruction("literal", self.dtype, (), np.array(value, self.dtype).tobytes()))

    def apply(self, op: str, *others: Term | float) -> Term:
        """An elementwise primitive or "fma", with this as the first operand."""
        return self._record(op, BOOL if op in COMPARISONS else self.dtype, self, *others)

    def cast(self, dtype: DType) -> Term:
        """The value as another of float32 and float64."""
        return self if dtype == self.dtype else self._record("cast", dtype, self)

    def unless(self, condition: Term, other: Term | float) -> Term:
        """This, or `other` where the condition holds."""
        return self._record("where", self.dtype, condition, other, self)

    def __add__(self, other: Term | float) -> Term:
        return self.apply("add", other)

    def __sub__(self, other: Term | float) -> Term:
        return self.apply("subtract", other)

    def __mul__(self, other: Term | float) -> Term:
        return self.apply("multiply", other)

    def __neg__(self) -> Term:
        return self.apply("negative")


def takes_formulas() -> bool:
    """Whether the tier has `pointwise`. The eager tier has not, since it would launch a kernel for each instruction."""
    return current().takes_formulas


def pointwise(
    function: Callable[..., Any], operands: Sequence[Tensor], points: Sequence[Dim], axes: Sequence[int] | None = None
) -> Tensor:
    """The results of `function` at each of some points, as one stage.

    An operand's shape is a few constant lengths followed by `points`. For each operand, `function` gets an array of
    terms in the shape of those lengths, and it gives such an array or nested lists. The axes of that become the
    ascending `axes` of the result, by default the first. The result is laid out row-major.
    """
    recorded: list[Instruction] = []
    arrays: list[HostArray] = []
    for position, x in enumerate(operands):
        arrays.append(terms := np.empty([int(dim) for dim in x.shape[: x.rank - len(points)]], object))
        for index in np.ndindex(terms.shape):
            terms[index] = Term(recorded, Instruction("operand", x.dtype, (), (position, index)))
    results = np.array(function(*arrays), object)
    axes, shape = tuple(range(results.ndim) if axes is None else axes), list(points)
    for axis, length in zip(axes, results.shape, strict=True):
        shape.insert(axis, length)
    require_rank(len(shape))
    formula = Formula(tuple(recorded), tuple((index, x.position) for index, x in np.ndenumerate(results)), axes)
    return current().pointwise(formula, operands, results.flat[0].dtype, tuple(shape))
