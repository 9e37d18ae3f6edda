"""The report that `explain` gives, as text and as HTML."""

from __future__ import annotations

import html
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cudaep._graph import printable
from cudaep._watch.tables import RULE, escaped, html_table, page, remark, text_table

_COLOURS = {
    "compiled": "46,160,67",
    "partly compiled": "150,160,40",
    "eager": "230,150,20",
    "refused": "230,60,60",
    "undecided": "128,128,128",
}


Row = tuple[str, str, str, str]
"""A loop's value: its name, its role, its type, and where it lives."""


@dataclass
class ReportEntry:
    """A loop or an If in the report. It reads "`subject`: `tier`, `why`"."""

    subject: str
    tier: str
    why: str = ""
    cost: str = ""
    values: list[Row] = field(default_factory=list)
    children: list[ReportEntry] = field(default_factory=list)
    facts: list[str] = field(default_factory=list)
    """More sentences, which follow the `cost`."""


class Report(NamedTuple):
    """The tree of loops, with notes. `sources` are IRs and generated code, by their headings."""

    title: str
    entries: list[ReportEntry]
    notes: list[str]
    sources: dict[str, str]


def as_text(report: Report) -> str:
    lines = [report.title, *(line for entry in report.entries for line in _lines(entry)), *report.notes]
    lines = list(map(printable, lines))
    for name, source in report.sources.items():
        lines += ["", printable(f"{name}:"), source.rstrip()]
    return "\n".join(lines)


def _lines(entry: ReportEntry) -> Iterator[str]:
    yield f"  {entry.subject}: {entry.tier}, {entry.why}"
    yield from (f"    {sentence}." for sentence in (entry.cost, *entry.facts) if sentence)
    yield from (f"    {line}" for line in text_table(entry.values))
    yield from (f"  {line}" for child in entry.children for line in _lines(child))


def as_html(report: Report) -> str:
    sources = (
        f'<details><summary style="cursor:pointer">{escaped(name)}</summary>'
        f'<pre style="max-height:30em;overflow:auto;padding:6px;border:{RULE}">{html.escape(source)}</pre></details>'
        for name, source in report.sources.items()
    )
    return page(f"<b>{escaped(report.title)}</b>", *map(_block, report.entries), *map(remark, report.notes), *sources)


def _block(entry: ReportEntry) -> str:
    colour = _COLOURS[entry.tier]
    badge = f'<span style="background:rgba({colour},.3);border-radius:4px;padding:1px 6px">{entry.tier}</span>'
    columns = 4 if any(row[3] for row in entry.values) else 3
    head = ("Value", "Role", "Type", "Where it lives")[:columns]
    parts = [
        f"<div><b>{escaped(entry.subject)}</b> {badge} {escaped(entry.why)}</div>",
        *(remark(f"{sentence}.") for sentence in (entry.cost, *entry.facts) if sentence),
        html_table(head, [row[:columns] for row in entry.values]) if entry.values else "",
        *map(_block, entry.children),
    ]
    return f'<div style="margin:8px 0;padding-left:10px;border-left:3px solid rgba({colour},.7)">{"".join(parts)}</div>'
