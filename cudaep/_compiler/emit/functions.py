"""Each stage as a function. Stages that differ only in their buffers, such as a model's layers, share one."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import NamedTuple

from cudaep._compiler.emit.dialect import Dialect, Parameters, StageCode, included
from cudaep._compiler.emit.nest import Lines, Nest, braced
from cudaep._compiler.emit.scalars import type_name
from cudaep._compiler.lower.expressions import Variable
from cudaep._compiler.lower.rows.statement import Rows
from cudaep._compiler.lower.statements import Parallel, Sort, Stage

_HASH_DIGITS = 16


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
        self.uses_threads = False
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
        elif isinstance(work, Rows):
            code = self._dialect.rows(work, used, lambda inner: self.stage(inner, is_shared=False)[:2])
        else:
            assert isinstance(work, Stage)
            code = self._dialect.stage(Nest(work, used.writer))
        self.headers |= {name: included(name) for name in code.headers}
        return code

    def stage(self, stage: Parallel, is_shared: bool = True) -> StageFunction:
        """A stage's function. It takes the buffers, the scalars and, if it runs on the host's threads, the frame.

        It may run on those only if it `is_shared`.
        """
        used = Parameters(self._dialect)
        used.writer.sizes = {} if self._dialect.computes_sizes_ahead and isinstance(stage, Stage) else None
        code = self.code(stage, used)
        sizes = [f"const long long {name} = {text};" for text, name in (used.writer.sizes or {}).items()]
        if code.parallel_if is not None and not is_shared:
            code = code._replace(body=["const int part = 0, parts = 1;", *code.body], parallel_if=None)
        parameters = [*used.pointers, *(f"{type_name(x.dtype)} {name}" for x, name in used.scalars.items())]
        body, result = sizes + code.body, next((x for x in stage.kills if isinstance(x, Variable)), None)
        if code.parallel_if is not None:
            body = sizes + self._parallel(
                parameters, [*used.buffers.values(), *used.scalars.values()], body, code.parallel_if
            )
        listed = ", ".join(parameters + (["const long long *frame"] if code.parallel_if else []))
        # A few scalar stores are not worth a call.
        linkage = "INLINE" if isinstance(stage, Stage) and not stage.extents else "OUTLINE"
        head = f"{linkage} {'void' if result is None else type_name(result.dtype)}"
        return StageFunction(
            self.define(lambda name: braced(f"{head} {name}({listed})", body), "stage"), used, code, result
        )

    def _parallel(self, parameters: list[str], names: list[str], body: Lines, condition: str) -> Lines:
        """The body of a function that hands `body`, in parts, to the host's threads."""
        self.uses_threads = True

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
