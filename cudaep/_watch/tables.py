"""Tables for a terminal and for a notebook. Whatever passes through here is shown, and never obeyed."""

from __future__ import annotations

import html
from collections.abc import Collection, Sequence

from cudaep._graph import printable

Cell = str | Sequence[str]
"""A text, or its lines."""

RULE = "1px solid rgba(128,128,128,.35)"
"""Colours are translucent and text inherits its own, so that any theme suits."""

_WIDEST_ALIGNED, _WIDEST_UNBROKEN = 48, 24

# A notebook typesets what stands between dollar signs, unless one of these classes says not to.
_OPEN = '<div class="tex2jax_ignore mathjax_ignore" style="text-align:left;line-height:1.45">'


def escaped(text: str) -> str:
    return html.escape(printable(text))


def page(*parts: str) -> str:
    return "".join([_OPEN, *parts, "</div>"])


def remark(text: str) -> str:
    return f'<div style="opacity:.75">{escaped(text)}</div>'


def text_table(rows: Sequence[Sequence[str]], numbers: Collection[int] = ()) -> list[str]:
    """A table as lines of text. `numbers` are the columns that align to the right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_ALIGNED) for column in zip(*cells, strict=True)]
    return [
        "  ".join(x.rjust(widths[k]) if k in numbers else x.ljust(widths[k]) for k, x in enumerate(row)).rstrip()
        for row in cells
    ]


def html_table(
    head: Sequence[str], rows: Sequence[Sequence[Cell]], numbers: Collection[int] = (), bars: Sequence[float] = ()
) -> str:
    """A table as HTML. `bars` are the fractions of each row that are shaded."""

    def cell(tag: str, text: Cell, side: str) -> str:
        lines = [text] if isinstance(text, str) else text
        wrap = "overflow-wrap:anywhere" if any(len(x) > _WIDEST_UNBROKEN for x in lines) else "white-space:nowrap"
        style = f"padding:2px 14px 2px 4px;border-bottom:{RULE};text-align:{side};{wrap}"
        return f'<{tag} style="{style}">{"<br>".join(map(escaped, lines))}</{tag}>'

    def line(tag: str, row: Sequence[Cell], bar: float) -> str:
        shade = f"linear-gradient(to right,rgba(66,135,245,.3) {bar:.1%},transparent 0)" if bar else "none"
        cells = (cell(tag, text, "right" if k in numbers else "left") for k, text in enumerate(row))
        return f'<tr style="background:{shade}">{"".join(cells)}</tr>'

    body = (line("td", row, bars[k] if bars else 0) for k, row in enumerate(rows))
    style = "border-collapse:collapse;margin:4px 0;color:inherit;table-layout:auto"
    return f'<table style="{style}">{line("th", head, 0)}{"".join(body)}</table>'
