"""A stage as a nest of loops, and the pieces of its body. Each dialect arranges these in its own way."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cudaep._compiler.emit.scalars import ExpressionWriter, literal, operation, type_name
from cudaep._compiler.lower import ranges
from cudaep._compiler.lower.expressions import ATOMS, Access, Expr, magnitude, positions_in, walk
from cudaep._compiler.lower.statements import Stage
from cudaep._dtypes import FLOAT32, FLOATS, HALVES
from cudaep._primitives import Dim, dims
from cudaep._primitives.reduction import identity

Lines = list[str]


class Axis(NamedTuple):
    """One loop of a nest."""

    number: int
    extent: Dim

    @property
    def name(self) -> str:
        return f"i{self.number}"

    @property
    def size(self) -> int:
        return magnitude(self.extent)


def braced(head: str, body: Iterable[str]) -> Lines:
    """A C block under `head`."""
    return [f"{head} {{".lstrip(), *(line if line.startswith("#") else f"  {line}" for line in body), "}"]


def counting(name: str, end: str, start: str = "0", step: object = 1) -> str:
    """The head of a C loop."""
    return f"for (long long {name} = {start}; {name} < {end}; {name} += {step})"


def assigned(writer: ExpressionWriter, target: str, value: Expr) -> Lines:
    """A C block that computes a value, and gives it to the variable `target`."""
    text = writer.value(value)
    return braced("", [*writer.lines, f"{target} = {text};"])


def break_unless(writer: ExpressionWriter, condition: Expr) -> Lines:
    """A C block that computes a loop's condition, and leaves the loop if it does not hold."""
    text = writer.value(condition)
    return braced("", [*writer.lines, f"if (!{text}) break;"])


class Nest:
    """A stage's loops.

    `kept` and `reduced` run from the outermost axis in memory to the innermost. Contiguous axes are one.
    """

    def __init__(self, stage: Stage, writer: ExpressionWriter) -> None:
        self.has_selects = ranges.has_selects(stage)
        stage = ranges.joined(stage) if self.has_selects else stage
        self.stage, self.writer = stage, writer
        self.accesses = [*stage.targets, *stage.loads]
        reduced = stage.reduction.axes if stage.reduction else ()
        self.axes = [Axis(*item) for item in stage.collapsed().items() if item[1] != 1 or not self.has_selects]
        self.kept = self._by_stride([axis for axis in self.axes if axis.number not in reduced])
        self.reduced = self._by_stride([axis for axis in self.axes if axis.number in reduced])

    def doing(self, stage: Stage) -> Nest:
        """The same loops around another stage's work."""
        other = copy.copy(self)
        other.stage = stage
        return other

    def _by_stride(self, axes: list[Axis]) -> list[Axis]:
        def key(axis: Axis) -> list[int]:
            strides = [magnitude(access.stride(axis.number)) for access in self.accesses]
            return [-step for step in strides if step]

        # Duplicates in a scatter take effect in order.
        return [a for a in axes if self.is_serial(a)] + sorted((a for a in axes if not self.is_serial(a)), key=key)

    def is_serial(self, axis: Axis) -> bool:
        return axis.number in self.stage.serial

    @staticmethod
    def is_scattered(access: Access, axis: Axis) -> bool:
        """Whether neighbours along `axis` are neither one element nor adjacent."""
        return access.stride(axis.number) not in (0, 1) or bool(access.indirect and _varies(access.indirect, axis))

    def extent(self, axis: Axis) -> str:
        return self.writer.dim(axis.extent)

    def within(self, axes: Sequence[Axis], body: Lines) -> Lines:
        for axis in reversed(axes):
            body = braced(counting(axis.name, self.extent(axis)), body)
        return body

    def at(self, positions: Mapping[int, str] | None = None) -> ExpressionWriter:
        return self.writer.at({axis.number: axis.name for axis in self.axes} | dict(positions or {}))

    def point(self, accumulate: str = "", factors: Sequence[Expr] = ()) -> Lines:
        """The work at one point. `accumulate` is a statement with `{}` for the reduction's value or each factor."""
        writer = self.at()
        values = [writer.value(store.value) for store in self.stage.stores]
        elements = [writer.element(store.access) for store in self.stage.stores]
        last = []
        if factors:
            last.append(accumulate.format(*map(writer.value, factors)))
        elif self.stage.reduction:
            last.append(accumulate.replace("{}", writer.value(self.stage.reduction.value)))
        for store, element, value in zip(self.stage.stores, elements, values, strict=True):
            combined = operation(store.combine, store.value.dtype, [element, value]) if store.combine else value
            last.append(f"{element} = {combined};")
        return writer.lines + last

    @property
    def total_type(self) -> str:
        assert self.stage.reduction is not None
        return type_name(self.stage.reduction.value.dtype)

    @property
    def identity(self) -> str:
        assert self.stage.reduction is not None
        dtype = self.stage.reduction.value.dtype
        return literal(identity(self.stage.reduction.op, dtype), dtype)

    @property
    def is_float_sum(self) -> bool:
        reduction = self.stage.reduction
        return reduction is not None and reduction.op == "add" and reduction.value.dtype in FLOATS

    def add_product(self, total: str, a: str, b: str, kind: str) -> str:
        """The statement that adds a term's two factors to a total of the type `kind`."""
        assert self.stage.reduction is not None
        is_fused = self.stage.reduction.is_product
        return f"{total} = fma_{kind}({a}, {b}, {total});" if is_fused else f"{total} += {a} * {b};"

    def add_term(self, total: str) -> Lines:
        """The work at one point, with its term taken into `total`."""
        assert self.stage.reduction is not None
        if self.stage.reduction.is_product and self.is_float_sum:
            return self.point(self.add_product(total, "{}", "{}", self.total_type), self.stage.reduction.value.args)
        return self.point(self.accumulate(total))

    def accumulate(self, total: str, value: str = "{}") -> str:
        assert self.stage.reduction is not None
        return f"{total} = {operation(self.stage.reduction.op, self.stage.reduction.value.dtype, [total, value])};"

    def deliver(self, total: str) -> str:
        """The statement that hands a finished reduction to its target."""
        assert self.stage.reduction is not None
        target = self.stage.reduction.target
        if not isinstance(target, Access):
            return f"return {total};"
        if target.buffer.dtype in HALVES and self.stage.reduction.value.dtype == FLOAT32:
            total = f"to_{target.buffer.dtype}({total})"
        return f"{self.at().element(target)} = {total};"


def _varies(value: Expr, axis: Axis) -> bool:
    return any(ATOMS[axis.number] in dims.symbols(x) for x in positions_in(walk([value])))
