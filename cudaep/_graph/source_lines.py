"""The lines of the user's program that a model's nodes come from, where its exporter has recorded them.

They are read from the model alone. No file that a model names is ever opened.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import onnx

from cudaep._errors import Error
from cudaep._graph.names import text

_KEYS = ("pkg.torch.onnx.stack_trace", "pkg.jax2onnx.jax_traceback", "pkg.jax2onnx.callsite")
"""The metadata that may hold a node's stack trace, the best first. TorchScript's is the doc string."""

_OUTERMOST_FIRST = re.compile(r'^ *File "(.{1,500})", line (\d{1,9}).*\n?((?:(?! *File ").*\n?)*)', re.MULTILINE)
"""A frame of Python's traceback, or of TorchScript's, with the lines that it quotes."""
_INNERMOST_FIRST = re.compile(
    r"^(.{1,500}?\.py|<.{1,500}?>|[\w.<>]{1,500})(?:\((\d{1,9})\): .*|:(\d{1,9})(?: \(.*\))?)$", re.MULTILINE
)
"""A frame as torch.jit.trace writes it, or jax2onnx."""
_MARKED = re.compile(r"^(.*)\n[ \t]*~+(?: <--- HERE)?$", re.MULTILINE)
_GENERATED = re.compile(r"<(eval_with_key|module|string)")
_IN_A_FRAMEWORK = re.compile(r"-packages[/\\](torch|jax|jax2onnx|flax|equinox)[/\\]")

_MOST_QUOTED = 100


class SourceLine(NamedTuple):
    """A line, with its text if that is known. In a body dynamo has only the loop's line, and its `rewritten` code."""

    file: str
    number: int
    text: str = ""
    rewritten: str = ""

    def __str__(self) -> str:
        if self.rewritten:
            return f"`{self.rewritten}` in the body at {self.file}, line {self.number}"
        return f"{self.file}, line {self.number}" + f": `{self.text}`" * bool(self.text)

    def short(self) -> str:
        return str(self._replace(file=re.split(r"[/\\]", self.file)[-1]))


class SourceLines:
    """The stack traces of one model's nodes, which are parsed only when a line is asked for."""

    def __init__(self) -> None:
        self._traces: dict[str, str] = {}

    def record(self, path: str, node: onnx.NodeProto, call: str | None) -> None:
        """Note a node. One of a function that has no trace of its own gets that of the node at `call`."""
        found = {entry.key: entry.value for entry in node.metadata_props}
        own = next((found[key] for key in _KEYS if found.get(key)), None)
        if own is None and ".py" not in (own := text(node.doc_string)) and 'File "' not in own:
            own = ""  # Most doc strings are prose.
        self._traces[path] = text(own) or self._traces.get(call or "", "")

    def of(self, path: str | None) -> SourceLine | None:
        # The nodes of an operator's function body have paths below the operator's own.
        while path and path not in self._traces:
            path = path.rpartition("/")[0]
        return _parsed(self._traces[path]) if path else None

    def add_to(self, error: Error) -> None:
        """End an error's message with the line of its node or, if it has none, of its loop."""
        for kind, path in (("node", error.node), ("loop", error.loop)):
            if (line := self.of(path)) is not None:
                error.args = (f"{error.args[0]}; the {kind} comes from {line}",)
                return


def _parsed(trace: str) -> SourceLine | None:
    frames = list(_frames(trace.replace("\r\n", "\n")))
    real = [x for x in frames if not _GENERATED.match(x.file)]
    if not real:
        return None
    own = next((x for x in real if not _IN_A_FRAMEWORK.search(x.file)), real[0])
    if frames[0] is not real[0] and "torch.ops.higher_order" not in frames[0].text:
        return own._replace(rewritten=frames[0].text.partition(";")[0])
    return own


def _frames(trace: str) -> Iterator[SourceLine]:
    """A stack trace's frames, the innermost first."""
    if frames := _OUTERMOST_FIRST.findall(trace):
        for file, number, quoted in reversed(frames):
            marked = _MARKED.search(quoted)
            line = (marked[1] if marked else quoted.partition("\n")[0]).strip()
            yield SourceLine(file, int(number), line if len(line) <= _MOST_QUOTED else f"{line[:_MOST_QUOTED]}...")
    else:
        for place, *numbers in _INNERMOST_FIRST.findall(trace):
            # Unless it is asked for whole traces, jax2onnx names the function in place of the file.
            is_file = place.startswith("<") or place.endswith(".py")
            yield SourceLine(place if is_file else f"the function {place}", int("".join(numbers)))
