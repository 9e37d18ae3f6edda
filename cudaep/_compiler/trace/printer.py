"""The traced program as text.

    %0: int64[] = input 0
    %1: float32[3] = input 1
    %2: float32[3] = loop 'walk' (trip %3 < %0, %4: float32[3] = %1) {
      %5: float32[3] = exp(%4)
      yield %5
    }
    return %2

Scalar constants and arithmetic on sizes stand where they are used, since they cost no variable.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from cudaep._compiler.trace.ir import Branch, Carry, Check, Loop, Merge, Op, Region, View, flatten, live_ops
from cudaep._devices import cancellation
from cudaep._dtypes import describe
from cudaep._errors import printable
from cudaep._primitives import Dim, dims

_MOST_VALUES_SHOWN = 8


def format_trace(root: Region, outputs: Sequence[Op]) -> str:
    """The operations that `outputs` and the program's effects need, one to a line."""
    printer = _Printer(live_ops(root, outputs))
    printer.declare(root, outputs)
    printer.region(root, "")
    printer.lines.append(f"return {printer.operands(outputs)}".rstrip())
    return "\n".join(printer.lines) + "\n"


class _Printer:
    """The lines so far, and the names, which are given out in the order of first mention."""

    def __init__(self, live: set[Op]) -> None:
        self._live = live
        self._names: dict[Op, str] = {}
        self.lines: list[str] = []

    def declare(self, root: Region, outputs: Sequence[Op]) -> None:
        """The values that no region computes: the inputs' run-time dimensions, and the constants."""
        for op in sorted((op for op in self._live if op.kind == "input_dim"), key=lambda op: op.detail):
            self.lines.append(f"{self._typed(op)} = dimension {op.detail.axis} of input {op.detail.position}")
        read = [x for op in flatten(root) if op in self._live for x in self._read_by(op)]
        for op in dict.fromkeys([*read, *outputs]):
            if op.kind == "constant" and op.shape:
                values = " ".join(map(str, op.detail.flat)) if op.count <= _MOST_VALUES_SHOWN else ""
                self.lines.append(f"{self._typed(op)} = constant" + (f" [{values}]" if values else ""))

    def _read_by(self, op: Op) -> Sequence[Op]:
        if op.kind == "loop":
            return [x for carry in self._carries(op.detail) for x in (carry.first, carry.next)]
        if op.kind == "if":
            return [x for merge in self._merges(op.detail) for x in merge.values.values()]
        return op.args

    def _carries(self, loop: Loop) -> list[Carry]:
        return [carry for carry in loop.carries if carry.inner in self._live]

    def _merges(self, branch: Branch) -> list[Merge]:
        return [merge for merge in branch.merges if merge.result in self._live]

    def region(self, region: Region, indent: str) -> None:
        for op in region.ops:
            cancellation.poll()
            if op not in self._live or op.kind == "dim":
                continue
            if op.kind == "loop":
                self._loop(op.detail, indent)
            elif op.kind == "if":
                self._branch(op, indent)
            elif op.kind == "check":
                self.lines.append(indent + self._check(op.detail))
            elif op.kind == "report":
                watch, _, trips = op.detail
                names = ", ".join(map(_quoted, watch.names))
                self.lines.append(f"{indent}report {names} = ({self.operands(op.args)}) after {self._dim(trips)} trips")
            else:
                self.lines.append(f"{indent}{self._typed(op)} = {self._value(op)}")

    def _loop(self, loop: Loop, indent: str) -> None:
        carries = self._carries(loop)
        results = [self._typed(carry.result) for carry in carries]
        results += [f"trips {self._name(loop.trips)}"] if loop.trips in self._live else []
        header = [f"trip {self._name(loop.trip)}" + ("" if loop.limit is None else f" < {self._dim(loop.limit)}")]
        header += (f"{self._typed(carry.inner)} = {self._name(carry.first)}" for carry in carries)
        path = "" if loop.path is None else f" {_quoted(loop.path)}"
        self.lines.append(f"{indent}{_assigned(results)}loop{path} ({', '.join(header)}){self._if(loop.enter)} {{")
        self.region(loop.body, indent + "  ")
        following = f"yield {self.operands(carry.next for carry in carries)}".rstrip()
        self.lines += [f"{indent}  {following}{self._if(loop.proceed, ', continue')}", f"{indent}}}"]

    def _if(self, condition: Op, verb: str = "") -> str:
        return "" if condition.value is not None and condition.value else f"{verb} if {self._name(condition)}"

    def _branch(self, op: Op, indent: str) -> None:
        merges = self._merges(op.detail)
        results = [self._typed(merge.result) for merge in merges]
        for side, region in enumerate(op.regions):
            opening = "} else" if side else f"{_assigned(results)}if {self._name(op.args[0])}"
            self.lines.append(f"{indent}{opening} {{")
            self.region(region, indent + "  ")
            if values := [merge.values[side] for merge in merges if side in merge.values]:
                self.lines.append(f"{indent}  yield {self.operands(values)}")
        self.lines.append(f"{indent}}}")

    def _check(self, check: Check) -> str:
        condition = self._dim(check.condition) if isinstance(check.condition, dims.Sym) else bool(check.condition)
        if check.message is None:
            return f"assume {condition} in {_quoted(check.path)}"
        # A fault that was met while tracing has its whole message as the one detail.
        message = str(check.details[0]) if check.message == "{}" else check.message
        return f"check {condition} in {_quoted(check.path)} else {_quoted(message)}"

    def _value(self, op: Op) -> str:
        operands = self.operands(op.args)
        match op.kind:
            case "input":
                return f"input {op.detail}"
            case "draw":
                return "draw" if op.detail[1] is None else f"draw(seed={op.detail[1]})"
            case "map":
                return f"{op.detail}({operands})"
            case "view":
                return f"{operands}[{self._indices(op.detail)}]"
            case "concat" | "gather":
                operands += f", axis={op.detail}"
            case "scatter" if op.detail:
                operands += f", {op.detail}"
            case "reduce":
                operands += f", {op.detail[0]}, axes={list(op.detail[1])}"
            case "cumulative":
                operands += f", {op.detail[0]}, axis={op.detail[1]}"
            case "dot":
                operands += f", batch={op.detail[0]}, contracted={op.detail[1]}"
            case "block_dot":
                operands += f", bits={op.detail}"
        return f"{op.kind}({operands})" if operands else op.kind

    def _indices(self, view: View) -> str:
        """The source's element that the view has at (i0, i1, ...)."""
        axes = [dims.symbol(0, dims.MAX_EXTENT) for _ in view.axes]
        names = {axis.atom: f"i{k}" for k, axis in enumerate(axes)}
        return ", ".join(
            dims.format_dim(index, lambda atom: names.get(atom) or self._name(atom.source))
            for index in view.source_index(axes)
        )

    def operands(self, ops: Iterable[Op]) -> str:
        return ", ".join(map(self._name, ops))

    def _name(self, op: Op) -> str:
        if op.kind == "dim":
            return self._dim(op.detail)
        if op.kind == "constant" and not op.shape:
            return str(op.detail[()])
        return self._names.setdefault(op, f"%{len(self._names)}")

    def _typed(self, op: Op) -> str:
        return f"{self._name(op)}: {describe(op.dtype, map(self._dim, op.shape))}"

    def _dim(self, dim: Dim) -> str:
        return dims.format_dim(dim, lambda atom: self._name(atom.source))


def _assigned(results: Sequence[str]) -> str:
    return f"{', '.join(results)} = " if results else ""


def _quoted(text: str) -> str:
    return f"'{printable(text)}'"
