"""The README's picture of cudaep's speed beside its peers': `python -m bench.picture` writes docs/speed.svg.

Its names and times are those in the tables of docs/performance.md. The SVG is written as text, so that the same tables
always give the same bytes.
"""

import itertools
import math
from html import escape
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"
PICTURE = PAGE.with_name("speed.svg")

SECTIONS = ("Jitted functions", "ONNX loops with small bodies", "ONNX loops with large bodies")
HARDWARE = "Measured on two cores of a CPU (AMD EPYC). No GPU has run cudaep."
NOTES = (
    "The axis is logarithmic. A red number is a loss, against the fastest of the three. No marker means no timing.",
    "Numba does not run ONNX. For a jitted function, onnxruntime runs the model that cudaep exports.",
)

MARKERS = {
    "onnxruntime": "m-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0",
    "JAX": "m0-5.5l5.5 9.5h-11z",
    "Numba": "m-4-4h8v8h-8z",
}
"""Each peer's outline around its centre, as an SVG path."""

# The axis ends at FASTEST, because one that held every gain would squeeze the losses against the line at 1.
SLOWEST, FASTEST = 0.33, 450
TICKS = (0.5, 1, 2, 5, 10, 20, 50, 100, 200)
WIDTH, LEFT, RIGHT, TOP, ROW = 860, 252, 780, 112, 20

# The background is opaque, since a page's theme need not be the one that the browser reports.
STYLE = """
text{font:13px Helvetica,Arial,sans-serif;fill:#1f2328}
.title{font-size:18px}.title,.bold,.loss{font-weight:bold}.note{fill:#59636e}.loss{fill:#b3202c}
.page{fill:#fff}.stripe{fill:#818b98;opacity:.1}.slower{fill:#e5484d;opacity:.14}
.grid{stroke:#818b98;opacity:.35}.even{stroke:#1f2328;stroke-width:1.3}
.onnxruntime{fill:#0072b2}.JAX{fill:#d98200}.Numba{fill:#009e73}
@media(prefers-color-scheme:dark){
text{fill:#e6edf3}.note{fill:#9198a1}.loss{fill:#ff8b85}.page{fill:#0d1117}.even{stroke:#e6edf3}
.onnxruntime{fill:#56b4e9}.JAX{fill:#f0a830}.Numba{fill:#2fc798}
}
"""


class Loop(NamedTuple):
    label: str
    name: str
    speeds: dict[str, float]
    """cudaep's speed over that of each peer that has a time."""
    ratio: str
    """The table's own ratio to the fastest peer, which was computed before the times were rounded."""


def read_table(page, heading):
    """The rows of the first table under a heading, each as `{column: cell}`."""
    section = page.split(f"# {heading}\n")[1].split("\n#")[0]
    table = next(block for block in section.split("\n\n") if block.lstrip().startswith("|"))
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.strip().splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def read_loop(row):
    label, name = row["Loop"].removesuffix("`)").split(" (`")
    times = {key: float(row[key].replace(",", "")) for key in ("cudaep", *MARKERS) if row.get(key)}
    ours = times.pop("cudaep")
    return Loop(label, name, {peer: time / ours for peer, time in times.items()}, row["Ratio"].strip("*"))


def read_sections(page):
    return {heading: list(map(read_loop, read_table(page, heading))) for heading in SECTIONS}


def position(speed):
    if speed < SLOWEST:
        raise ValueError(f"a speed of {speed:.2f} is off the axis; lower SLOWEST")
    return round(LEFT + (RIGHT - LEFT) * math.log(min(speed, FASTEST) / SLOWEST, FASTEST / SLOWEST), 1)


def text(x, y, words, style="", anchor="start"):
    """Text whose middle is at the height `y`."""
    return f'<text x="{x:g}" y="{y + 4.5:g}" class="{style}" text-anchor="{anchor}">{escape(words)}</text>'


def box(left, top, right, bottom, style):
    return f'<path class="{style}" d="M{left:g} {top:g}H{right:g}V{bottom:g}H{left:g}z"/>'


def marker(x, y, peer):
    return f'<path class="{peer}" d="M{x:g} {y:g}{MARKERS[peer]}"/>'


def draw_heading():
    yield text(16, 24, "The speed of cudaep, as a multiple of the speed of onnxruntime, JAX and Numba", "title")
    yield text(16, 47, HARDWARE)
    for x, peer in zip((22, 180, 292), MARKERS, strict=True):
        yield marker(x, 72, peer)
        yield text(x + 11, 72, f"against {peer}")


def draw_axis(bottom):
    yield box(LEFT, TOP, position(1), bottom, "slower")
    for tick in TICKS:
        yield f'<path class="{"even" if tick == 1 else "grid"}" d="M{position(tick):g} {TOP}V{bottom}"/>'
        for y in (TOP - 10, bottom + 11):
            yield text(position(tick), y, f"{tick}\N{MULTIPLICATION SIGN}", "note", "middle")
    yield text(RIGHT - 6, TOP - 10, "off the scale", "note")
    yield text(position(1) - 8, TOP + 24, "\N{LEFTWARDS ARROW} slower", "loss", "end")
    yield text(position(1) + 8, TOP + 24, "cudaep is faster \N{RIGHTWARDS ARROW}", "bold")


def draw_loop(loop, y):
    yield text(LEFT - 8, y, loop.label, anchor="end")
    for peer, speed in loop.speeds.items():
        x = position(speed)
        # Markers that would hide each other move apart, within their row.
        near = [other for other, its in loop.speeds.items() if abs(position(its) - x) < 7]
        yield marker(x, y + 7 * (near.index(peer) - (len(near) - 1) / 2), peer)
        if speed > FASTEST:
            rounded = float(f"{speed:.2g}")
            yield text(x + 10, y, f"{rounded:,.0f}\N{MULTIPLICATION SIGN}", peer)
    if (slowest := min(loop.speeds.values(), default=1)) < 1:
        yield text(position(slowest) - 8, y, loop.ratio, "loss", "end")


def draw(page):
    stripes, rows, heights = [], [], itertools.count(TOP + ROW // 2, ROW)
    for heading, loops in read_sections(page).items():
        next(heights)
        rows.append(text(16, next(heights) - 6, heading, "bold"))
        for index, (loop, y) in enumerate(zip(loops, heights, strict=False)):
            rows += draw_loop(loop, y)
            if index % 2 == 0:
                stripes.append(box(12, y - ROW / 2, WIDTH - 12, y + ROW / 2, "stripe"))
    bottom = next(heights) - ROW // 2
    height = bottom + 74
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}">',
        f"<style>{STYLE}</style>",
        box(0, 0, WIDTH, height, "page"),
        *draw_heading(),
        *stripes,
        *draw_axis(bottom),
        *rows,
        *(text(16, bottom + 38 + 18 * index, note, "note") for index, note in enumerate(NOTES)),
        "</svg>",
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PICTURE.write_text(draw(PAGE.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")
