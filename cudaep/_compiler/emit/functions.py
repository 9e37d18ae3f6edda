"""Each stage as a function. Stages that differ only in their buffers, such as a model's layers, share one."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from cudaep._compiler.emit.dialect import Dialect, StageCode
from cudaep._compiler.emit.nest import Lines, Nest, braced
from cudaep._compiler.emit.scalars import ExpressionWriter, stored_name, type_name
from cudaep._compiler.lower.expressions import Buffer
from cudaep._compiler.lower.statements import Sort, Stage
from cudaep._compiler.program import Slot
from cudaep._compiler.trace.ir import Op


class Parameters:
    """Names for what a function's body uses, in the order of first use, so that like bodies read alike."""

    def __init__(self, dialect: Dialect) -> None:
        self.buffers: dict[Buffer, str] = {}
        self.scalars: dict[Op, str] = {}
        self._restrict = dialect.restrict
        self.writer = ExpressionWriter(self.variable, self.pointer, dialect.own_functions)

    def variable(self, op: Op) -> str:
        return self.scalars.setdefault(op, f"s{len(self.scalars)}")

    def pointer(self, buffer: Buffer) -> str:
        return self.buffers.setdefault(buffer, f"p{len(self.buffers)}")

    @property
    def pointers(self) -> list[str]:
        return [f"{stored_name(x.dtype)} *{self._restrict}{name}" for x, name in self.buffers.items()]


class Call(NamedTuple):
    name: str
    parameters: Parameters
    code: StageCode
    result: Op | None = None


class Functions:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._names: dict[tuple[str, ...], str] = {}
        self.lines: Lines = []
        self.services: set[Slot] = set()

    def define(self, make: Callable[[str], Lines], prefix: str) -> str:
        key = tuple(make(prefix))
        if key not in self._names:
            name = self._names[key] = f"{prefix}{len(self._names)}"
            self.lines += [*make(name), ""]
        return self._names[key]

    def stage(self, stage: Stage) -> Call:
        """The function takes the buffers, the scalars and, if it calls on the host's services, the frame."""
        used = Parameters(self._dialect)
        code = self._dialect.stage(Nest(stage, used.writer))
        parameters = [*used.pointers, *(f"{type_name(x.dtype)} {name}" for x, name in used.scalars.items())]
        body, result = code.body, next((x for x in stage.kills if isinstance(x, Op)), None)
        if code.shared_if is not None:
            body = self._shared(parameters, [*used.buffers.values(), *used.scalars.values()], body, code.shared_if)
        if code.shortcut is not None:
            slot, condition, statement = code.shortcut
            self.services.add(slot)
            body = [*braced(f"if ({condition})", [statement, "return;"]), *body]
        listed = ", ".join(parameters + (["const long long *frame"] if code.shared_if or code.shortcut else []))
        # A few scalar stores are not worth a call.
        linkage = "OUTLINE" if stage.extents else "INLINE"
        head = f"{linkage} {'void' if result is None else type_name(result.dtype)}"
        return Call(self.define(lambda name: braced(f"{head} {name}({listed})", body), "stage"), used, code, result)

    def sort(self, sort: Sort, writer: ExpressionWriter, pointer: Callable[[Buffer], str]) -> Lines:
        name = self.define(lambda name: [f"DEFINE_SORT({name}, {type_name(sort.source.dtype)})"], "sort")
        length, count = writer.dim(sort.length), writer.dim(sort.count)
        rows = f"{pointer(sort.buffer)} + row * {count}, {pointer(sort.source)} + row * {length}"
        return braced(self._dialect.each("row", writer.dim(sort.rows)), [f"{name}({rows}, {length}, {count});"])

    def _shared(self, parameters: list[str], names: list[str], body: Lines, condition: str) -> Lines:
        """The body of a function that hands `body`, in parts, to the host's threads."""
        self.services.add(Slot.SHARE)

        def make(name: str) -> Lines:
            unpacked = ", ".join(f"all->{field}" for field in names)
            task = [f"const struct {name} *all = given;", f"{name}({unpacked}, part, parts);"]
            return [
                f"struct {name} {{ {'; '.join(parameters)}; }};",
                *braced(f"OUTLINE void {name}({', '.join(parameters)}, int part, int parts)", body),
                *braced(f"OUTLINE void {name}_task(const void *given, int part, int parts)", task),
            ]

        name, listed = self.define(make, "part"), ", ".join(names)
        return [
            f"if ({condition}) ((Share *)frame[SHARE])({name}_task, &(struct {name}){{{listed}}});",
            f"else {name}({listed}, 0, 1);",
        ]
