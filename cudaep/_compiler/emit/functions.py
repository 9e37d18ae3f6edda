"""Each stage as a function. Stages that differ only in their buffers, such as a model's layers, share one."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import NamedTuple

from cudaep._compiler.emit.dialect import Dialect, StageCode, included
from cudaep._compiler.emit.nest import Lines, Nest, braced
from cudaep._compiler.emit.scalars import ExpressionWriter, stored_name, type_name
from cudaep._compiler.lower.expressions import Buffer, Variable
from cudaep._compiler.lower.statements import Parallel, Sort, Stage
from cudaep._compiler.program import Slot

_HASH_DIGITS = 16


class Parameters:
    """Names for what a function's body uses, in the order of first use, so that like bodies read alike."""

    def __init__(self, dialect: Dialect) -> None:
        self.buffers: dict[Buffer, str] = {}
        self.scalars: dict[Variable, str] = {}
        self._restrict = dialect.restrict
        self.writer = ExpressionWriter(self.variable, self.pointer, dialect.own_functions)

    def variable(self, scalar: Variable) -> str:
        return self.scalars.setdefault(scalar, f"s{len(self.scalars)}")

    def pointer(self, buffer: Buffer) -> str:
        return self.buffers.setdefault(buffer, f"p{len(self.buffers)}")

    @property
    def pointers(self) -> list[str]:
        return [f"{stored_name(x.dtype)} *{self._restrict}{name}" for x, name in self.buffers.items()]


class StageFunction(NamedTuple):
    """A stage's function, with what a call of it passes and the variable that takes its result."""

    name: str
    parameters: Parameters
    code: StageCode
    result: Variable | None = None


class Functions:
    """The functions of one program. Each is named by a hash of its text, so it has that name in every program."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self.sources: dict[str, str] = {}
        """By name, each after those that it calls."""
        self.services: set[Slot] = set()
        """The slots of the host's functions that they call."""
        self.headers: dict[str, str] = {}
        """The text of the files in include/ that they need, which the prelude must end with."""

    def define(self, make: Callable[[str], Lines], prefix: str) -> str:
        """The name of the function whose lines `make` gives for a name."""
        digest = hashlib.sha256("\n".join(make(prefix)).encode()).hexdigest()
        if (name := f"{prefix}_{digest[:_HASH_DIGITS]}") not in self.sources:
            self.sources[name] = "\n".join([*make(name), ""])
            self.headers |= self._dialect.definitions(self.sources[name])
        return name

    def code(self, work: Parallel, used: Parameters) -> StageCode:
        """The body of a statement's function or kernel. What it reads and writes is added to `used`."""
        if isinstance(work, Sort):
            code = self._dialect.sort(work, used.writer)
        else:
            assert isinstance(work, Stage)
            code = self._dialect.stage(Nest(work, used.writer))
        self.headers |= {name: included(name) for name in code.headers}
        return code

    def stage(self, stage: Parallel) -> StageFunction:
        """A stage's function. It takes the buffers, the scalars and, if it runs on the host's threads, the frame."""
        used = Parameters(self._dialect)
        code = self.code(stage, used)
        parameters = [*used.pointers, *(f"{type_name(x.dtype)} {name}" for x, name in used.scalars.items())]
        body, result = code.body, next((x for x in stage.kills if isinstance(x, Variable)), None)
        if code.parallel_if is not None:
            body = self._parallel(parameters, [*used.buffers.values(), *used.scalars.values()], body, code.parallel_if)
        listed = ", ".join(parameters + (["const long long *frame"] if code.parallel_if else []))
        # A few scalar stores are not worth a call.
        linkage = "INLINE" if isinstance(stage, Stage) and not stage.extents else "OUTLINE"
        head = f"{linkage} {'void' if result is None else type_name(result.dtype)}"
        return StageFunction(
            self.define(lambda name: braced(f"{head} {name}({listed})", body), "stage"), used, code, result
        )

    def _parallel(self, parameters: list[str], names: list[str], body: Lines, condition: str) -> Lines:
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
