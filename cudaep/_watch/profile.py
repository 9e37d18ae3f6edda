"""Where a run's time went: as rows, as a table and as a Chrome trace."""

from __future__ import annotations

import json
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cudaep._errors import FeedError
from cudaep._execution import Executor, Profiler, Raw, Run
from cudaep._graph import Graph, Node, plural, printable
from cudaep._ops import bodies
from cudaep._watch.tables import escaped, html_table, page, remark, text_table

_MOST_ROWS, _MOST_NAMES, _MOST_LINES = 40, 8, 4
"""What a table shows. `rows` and the trace have everything."""

_NAMELESS = {"copy": "(carrying a value over)", "stage": "(laying out a value)", "scalars": "(counters and conditions)"}


@dataclass(frozen=True)
class ProfileRow:
    """A "node" of the eager tier, or a compiled "stage", "copy" or run of "scalars", with the paths of its `nodes`.

    The kind is "onnxruntime" where that ran the node. `loop` is the path of the innermost loop that it runs in.
    `seconds` is None on `sim`. `source_lines` are where the nodes come from, if the exporter has recorded that.
    """

    kind: str
    loop: str | None
    nodes: tuple[str, ...]
    calls: int
    seconds: float | None
    source_lines: tuple[str, ...]


class Profile:
    """One run's `rows`, slowest first, and its whole `seconds` without compiling, which are None on `sim`."""

    def __init__(
        self, title: str, graph: Graph, rows: list[ProfileRow], seconds: float | None, notes: list[str]
    ) -> None:
        self.rows = sorted(rows, key=lambda row: -(row.calls if row.seconds is None else row.seconds))
        self.seconds = seconds
        self._title, self._in_order, self._notes = title, rows, notes
        self._operators = {node.path: node.op_type for node in graph.walk()}
        self._parents = dict(_parents(graph, None))

    def _name(self, row: ProfileRow, most: int | None = None) -> str:
        names = []
        for path in row.nodes[:most]:
            name, operator = path.removeprefix(f"{row.loop}/body/" if row.loop else ""), self._operators[path]
            names.append(operator if path == row.loop else name if operator in name else f"{name} ({operator})")
        more = len(row.nodes) - len(names)
        return ", ".join(names) + (f" and {more} more" if more else "") or _NAMELESS[row.kind]

    def _table(self) -> tuple[list[str], list[list[str]], list[float]]:
        """The head, the cells, and each row's share of the time."""
        shown, hidden = self.rows[:_MOST_ROWS], self.rows[_MOST_ROWS:]
        cells = [[f"{row.calls:,}", row.kind, row.loop or "", self._name(row, _MOST_NAMES)] for row in shown]
        cells += [[f"{sum(row.calls for row in hidden):,}", "", "", f"({len(hidden)} more rows)"]] if hidden else []
        head = ["Calls", "Kind", "Loop", "Nodes"]
        if self.seconds is None:
            return head, cells, []
        times = [*(row.seconds or 0 for row in shown), *([_sum(hidden)] if hidden else [])]
        times.append(max(self.seconds - _sum(self.rows), 0))
        cells.append(["", "", "", "(the rest: driving loops, waiting, inputs and outputs)"])
        shares = [seconds / self.seconds for seconds in times]
        each = [_duration((row.seconds or 0) / row.calls) for row in shown] + [""] * 2
        timed = [[_duration(times[k]), f"{shares[k]:.1%}", each[k], *line] for k, line in enumerate(cells)]
        return ["Time", "Share", "Each", *head], timed, shares

    def _sources(self) -> list[list[str]]:
        """The first source lines for each line of the table, and none for the two that may follow the rows."""
        shown = (row.source_lines for row in self.rows[:_MOST_ROWS])
        return [
            [*x[:_MOST_LINES], *[f"and {len(x) - _MOST_LINES} more"] * (len(x) > _MOST_LINES)] for x in (*shown, (), ())
        ]

    def __repr__(self) -> str:
        head, cells, _ = self._table()
        top, *rest = text_table([head, *cells], range(len(head) - 3))
        lines, indent = [printable(self._title), top], " " * (len(top) - len(head[-1]) + 2)
        for line, sources in zip(rest, self._sources(), strict=False):
            lines += [line, *(indent + printable(source) for source in sources)]
        return "\n".join([*lines, *self._notes])

    def _repr_html_(self) -> str:
        head, cells, shares = self._table()
        numbers = range(len(head) - 3)
        if any(sources := self._sources()):
            rows = [(*row, own) for row, own in zip(cells, sources, strict=False)]
            table = html_table([*head, "Source"], rows, numbers, shares)
        else:
            table = html_table(head, cells, numbers, shares)
        return page(f"<b>{escaped(self._title)}</b>", table, *map(remark, self._notes))

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, in which each row is one slice as long as all its calls, inside its loop's slice."""
        name = {"name": "process_name", "ph": "M", "args": {"name": printable(" ".join([self._title, *self._notes]))}}
        events = [name, *(self._slices() if self.seconds is not None else self._marks())]
        text = json.dumps({"traceEvents": [event | {"pid": 1, "tid": 1} for event in events]})
        try:
            Path(path).expanduser().write_text(text, encoding="utf-8")
        except (OSError, TypeError, ValueError) as error:
            raise FeedError(f"cannot write the trace to {path!r}: {error}") from None

    def _event(self, row: ProfileRow) -> dict[str, Any]:
        details = {"calls": row.calls, "loop": row.loop, "nodes": row.nodes, "source_lines": row.source_lines}
        return {"name": printable(self._name(row)), "cat": row.kind, "args": details}

    def _marks(self) -> list[dict[str, Any]]:
        return [self._event(row) | {"ph": "i", "ts": 0} for row in self._in_order]

    def _slices(self) -> list[dict[str, Any]]:
        inside: defaultdict[str | None, list[ProfileRow | str]] = defaultdict(list)
        for row in self._in_order:
            inside[loop := row.loop].append(row)
            while loop is not None and loop not in inside[self._parents[loop]]:
                inside[self._parents[loop]].append(loop)
                loop = self._parents[loop]
        slices: list[tuple[dict[str, Any], int, int]] = []

        def lay(loop: str | None, start: int) -> int:
            """In whole nanoseconds, so that rounding lets no slice out of its loop's."""
            for part in inside[loop]:
                if isinstance(part, ProfileRow):
                    event, end = self._event(part), start + round((part.seconds or 0) * 1e9)
                else:
                    event, end = {"name": printable(f"{self._operators[part]} {part}"), "cat": "loop"}, lay(part, start)
                slices.append((event, start, end))
                start = end
            return start

        end = max(lay(None, 0), round((self.seconds or 0) * 1e9))
        slices.append(({"name": "run", "cat": "run"}, 0, end))
        return [
            event | {"ph": "X", "ts": start / 1e3, "dur": (end - start) / 1e3} for event, start, end in slices[::-1]
        ]


def profile(executor: Executor, title: str, inputs: Sequence[Raw], run: Run) -> Profile:
    """The profile of one run, which is made in its turn."""
    device, graph, is_first = executor.device, executor.graph, not executor.has_run
    profiler, has_time = Profiler(device), device.name != "sim"
    start = time.perf_counter()
    run.profiler = profiler
    executor.outputs(run, inputs)
    profiler.settle()
    seconds = time.perf_counter() - start - profiler.compiling_seconds
    order = {node.path: k for k, node in enumerate(graph.walk())}
    parents, rows = dict(_parents(graph, None)), []
    for total, (kind, loop, origins) in profiler.totals.items():
        nodes = tuple(sorted(origins, key=order.__getitem__))
        if loop is not None and loop not in order:  # It lies in the function body of an operator.
            loop = parents[nodes[0]] if nodes else None
        if total.calls:
            own = [path for path in nodes if path != loop] or nodes  # A loop takes part in most of its stages.
            lines = tuple(dict.fromkeys(x.short() for x in map(executor.source_lines.of, own) if x))
            rows.append(ProfileRow(kind, loop, nodes, total.calls, total.seconds if has_time else None, lines))
    trips = plural(run.counters.trips, "trip")
    if not has_time:
        return Profile(f"{title}: {trips}", graph, rows, None, ["sim is no GPU, so this has counts and no times."])
    notes = ["This was the session's first run, so the times include warming up."] if is_first else []
    return Profile(f"{title}: {trips} in {_duration(seconds)}", graph, rows, seconds, notes)


def _parents(graph: Graph, loop: Node | None) -> Iterator[tuple[str, str | None]]:
    """Each node's path, with that of the innermost loop around it."""
    for node in graph.nodes:
        yield node.path, None if loop is None else loop.path
        for inner in node.subgraphs:
            yield from _parents(inner, node if bodies.is_loop(node) else loop)


def _sum(rows: Sequence[ProfileRow]) -> float:
    return math.fsum(row.seconds or 0 for row in rows)


def _duration(seconds: float) -> str:
    for unit, scale in (("ns", 1e9), ("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.2f} s"
