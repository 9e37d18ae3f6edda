"""The lowered program as text.

    b0: float32, 12 bytes, input 1
    b1: float32, 12 bytes, arena at 0
    v0: int64
    ...
    copy [3] from b0 to b1
    while less(v1, v0):  # walk
      for i0 < 3:  # walk/body/grow
        b1[i0] = exp(b1[i0])
      v1 = v1 + 1

Variables have the names that a persistent program's source gives them. An expression that is used twice is `t0`.
A comment has the paths of the model's nodes. A call's operand is `buffer[offset; strides]`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import ATOMS, Access, Buffer, Expr, Variable, walk
from cudaep._compiler.lower.memory import Memory
from cudaep._compiler.lower.rows.statement import Rows
from cudaep._devices import cancellation
from cudaep._errors import printable
from cudaep._primitives import Dim, dims

_AXES = {atom: f"i{axis}" for axis, atom in enumerate(ATOMS)}


def format_lowered(lowered: s.Lowered, memory: Memory) -> str:
    """The buffers with their places, the variables, and then the statements."""
    printer = _Printer(lowered.variable_names())
    printer.block(lowered.block, "")
    places = {x: "each group's own" if x in printer.private else _place(x, memory) for x in printer.buffers}
    buffers = [f"{name}: {x.dtype}, {_size(x)}, {places[x]}" for x, name in printer.buffers.items()]
    given = set(lowered.parameters)
    variables = [f"{name}: {x.dtype}{', parameter' * (x in given)}" for x, name in printer.variables.items()]
    return "\n".join([*buffers, *variables, *printer.lines, ""])


def _size(buffer: Buffer) -> str:
    # An input with a run-time dimension has a size of 0.
    is_known = buffer.size or (buffer.size == 0 and buffer.kind != "input")
    return f"{buffer.size} bytes" if is_known else "run-time size"


def _place(buffer: Buffer, memory: Memory) -> str:
    if buffer in memory.slots:
        return f"growing slot {memory.slots[buffer]}"
    if buffer.kind in ("input", "output"):
        return f"{buffer.kind} {buffer.position}"
    if buffer not in memory.offsets:
        return buffer.kind
    where = f"{'shared memory' if buffer in memory.shared else 'arena'} at {memory.offsets[buffer]}"
    return f"constant, copied to {where}" if buffer.kind == "constant" else where


class _Printer:
    """The lines so far, and the buffers' names, which are given out in the order of first mention."""

    def __init__(self, variables: dict[Variable, str]) -> None:
        self.variables = variables
        self.buffers: dict[Buffer, str] = {}
        self.private: set[Buffer] = set()
        self.lines: list[str] = []

    def block(self, block: s.Block, indent: str) -> None:
        for statement in block:
            cancellation.poll()
            self._statement(statement, indent)

    def _statement(self, statement: s.Statement, indent: str) -> None:
        inner = indent + "  "
        match statement:
            case s.Stage():
                self._stage(statement, indent, statement.origins)
            case s.Call():
                operands = (
                    f"{self._buffer(x.buffer)}[{self._dim(x.offset)}; {self._dims(x.strides)}]"
                    for x in statement.operands
                )
                call = f"{statement.library}({self._dims(statement.sizes)}; {', '.join(operands)})"
                valid = "" if statement.is_valid == 1 else f" if {self._dim(statement.is_valid)}"
                self.lines.append(f"{indent}call {call}{valid}, or else:{_comment(statement.origins)}")
                self._stage(statement.fallback, inner, ())
            case Rows():
                self._rows(statement, indent)
            case s.While():
                (condition,) = self._values([statement.condition], indent)
                self.lines.append(f"{indent}while {condition}:{_comment([statement.path] if statement.path else [])}")
                self.block(statement.body, inner)
            case s.If():
                (condition,), (then, otherwise) = self._values([statement.condition], indent), statement.arms
                self.lines.append(f"{indent}if {condition}:{_comment(statement.origins)}")
                self.block(then, inner)
                self.lines += [f"{indent}else:"] if otherwise else []
                self.block(otherwise, inner)
            case _:
                line = self._simple(statement, indent)
                self.lines.append(indent + line)

    def _rows(self, rows: Rows, indent: str) -> None:
        for scalar in rows.own_variables:
            self.variables.setdefault(scalar, f"v{len(self.variables)}")
        pairs = zip(rows.positions, rows.extents, strict=True)
        head = ", ".join(f"{self.variables[x]} < {self._dim(extent)}" for x, extent in pairs)
        head += "" if rows.start == 0 else f" from {self._dim(rows.start)}"
        head += f", {rows.tile} at a time" * (rows.tile > 1)
        head += f", for {self._dim(rows.suspension.cycles)} cycles" if rows.suspension else ""
        head += f", recording in {self._buffer(rows.records.buffer)}" if rows.records else ""
        self.lines.append(f"{indent}on a {rows.worker} each, for the rows {head}:")
        self.private.update(rows.private)
        self.block(rows.body, indent + "  ")

    def _simple(self, statement: s.Statement, indent: str) -> str:
        match statement:
            case s.Assign():
                targets = ", ".join(self.variables[x] for x in statement.targets)
                return f"{targets} = {', '.join(self._values(statement.values, indent))}"
            case s.Reserve():
                verb = "reserve" if statement.fresh else "extend"
                return f"{verb} {self._buffer(statement.buffer)} for [{self._dims(statement.shape)}]"
            case s.Swap():
                return f"swap {self._buffer(statement.buffer)}, {self._buffer(statement.source)}"
            case s.Copy():
                ends = f"{self._buffer(statement.source)} to {self._buffer(statement.buffer)}"
                return f"copy [{self._dims(statement.shape)}] from {ends}"
            case s.Sort():
                keys = f"{self._buffer(statement.source)} as [{self._dims([statement.rows, statement.length])}]"
                return f"{self._buffer(statement.buffer)} = positions of the top {self._dim(statement.count)} of {keys}"
            case s.Spend():
                return f"spend {self._dim(statement.trips)} trips"
            case s.Guard(check):
                problem, condition = check.description.problem, self._dim(check.condition)
                if problem is None:
                    return f"assume {condition}{_comment([check.description.path])}"
                message = "".join(part if isinstance(part, str) else "{}" for part in problem)
                return f"check {condition} else '{printable(message)}'{_comment([check.description.path])}"
            case s.Deliver():
                delivered = [*map(self._buffer, statement.buffers), *self._values(statement.numbers, indent)]
                if statement.watch is None:
                    return f"return {', '.join(delivered)}".rstrip()
                return f"report {', '.join(delivered)}{_comment([statement.watch.path])}"
        raise AssertionError(statement)

    def _stage(self, stage: s.Stage, indent: str, origins: Iterable[str]) -> None:
        axes = [f"i{k} < {self._dim(x)}{' in order' * (k in stage.serial)}" for k, x in enumerate(stage.extents)]
        head = f"for {', '.join(axes)}" if axes else "once"
        self.lines.append(f"{indent}{head}:{_comment(origins)}")
        indent += "  "
        texts = dict(zip(stage.values, self._values(stage.values, indent), strict=True))

        def element(access: Access) -> str:
            return self._element(access, [texts[access.indirect]] if access.indirect else [])

        for access, value, combine in stage.stores:
            self.lines.append(f"{indent}{element(access)} {combine or ''}= {texts[value]}")
        if (reduction := stage.reduction) is not None:
            target = reduction.target
            result = element(target) if isinstance(target, Access) else self.variables[target]
            over = ", ".join(f"i{axis}" for axis in reduction.axes)
            self.lines.append(f"{indent}{result} = reduce {reduction.op} over ({over}) of {texts[reduction.value]}")

    def _values(self, roots: Sequence[Expr], indent: str) -> list[str]:
        """The text of each expression, after a line for each part that they use more than once."""
        nodes = walk(roots)
        uses = Counter([*roots, *(arg for node in nodes for arg in node.args)])
        texts: dict[Expr, str] = {}
        first = len(self.lines)
        for node in nodes:
            texts[node] = self._node(node, [texts[arg] for arg in node.args])
            if uses[node] > 1 and (node.args or node.op == "load"):
                name = f"t{len(self.lines) - first}"
                self.lines.append(f"{indent}{name} = {texts[node]}")
                texts[node] = name
        return [texts[root] for root in roots]

    def _node(self, node: Expr, args: list[str]) -> str:
        match node.op:
            case "literal":
                return str(node.number)
            case "index":
                return self._dim(node.data)
            case "variable":
                return self.variables[node.data]
            case "load":
                return self._element(node.access, args)
            case "cast":
                return f"{node.dtype}({args[0]})"
            case "bit_cast":
                return f"bit_cast({args[0]}, {node.dtype})"
        return f"{node.op}({', '.join(args)})"

    def _element(self, access: Access, indirect: list[str]) -> str:
        direct = [] if indirect and access.offset == 0 else [self._dim(access.offset)]
        return f"{self._buffer(access.buffer)}[{' + '.join(direct + indirect)}]"

    def _buffer(self, buffer: Buffer) -> str:
        return self.buffers.setdefault(buffer, f"b{len(self.buffers)}")

    def _dim(self, dim: Dim) -> str:
        return dims.format_dim(dim, lambda atom: _AXES.get(atom) or self.variables[atom.source])

    def _dims(self, given: Iterable[Dim]) -> str:
        return ", ".join(map(self._dim, given))


def _comment(paths: Iterable[str]) -> str:
    listed = ", ".join(map(printable, sorted(paths)))
    return f"  # {listed}" if listed else ""
