"""The README's picture, and the tables of docs/performance.md that it is drawn from."""

from xml.etree import ElementTree

import pytest

from bench import picture
from bench.test_jit import ARGUMENTS
from bench.workloads import WORKLOADS

PAGE = picture.PAGE.read_text(encoding="utf-8")


def test_the_picture_is_that_of_the_tables():
    is_current = picture.PICTURE.read_text(encoding="utf-8") == picture.draw(PAGE)
    assert is_current, "draw it again with `python -m bench.picture`"


def test_every_benchmarked_loop_is_shown():
    shown = [loop.name for loops in picture.read_sections(PAGE).values() for loop in loops]
    assert sorted(shown) == sorted([*WORKLOADS, *(function.__name__ for function in ARGUMENTS)])


@pytest.mark.parametrize("heading", picture.SECTIONS)
def test_a_ratio_is_that_of_its_times_and_is_bold_if_a_loss(heading):
    for row in picture.read_table(PAGE, heading):
        loop = picture.read_loop(row)
        # A ratio of two digits, such as 1.1, has been rounded by up to a twentieth.
        assert float(loop.ratio) == pytest.approx(min(loop.speeds.values()), rel=0.05), loop.name
        assert row["Ratio"].startswith("**") == (float(loop.ratio) < 1), loop.name


def test_each_time_is_a_marker_on_its_side_of_the_line():
    row = {"Loop": "a < b (`x`)", "cudaep": "2.0", "onnxruntime": "2,000", "JAX": "1.0", "Ratio": "**0.50**"}
    for cells in (row, row | {"Numba": ""}):
        drawn = ElementTree.fromstring(f"<g>{''.join(picture.draw_loop(picture.read_loop(cells), 0))}</g>")
        places = {x.get("class"): float(x.get("d")[1:].split()[0]) for x in drawn.iter("path")}
        assert places == {"onnxruntime": picture.RIGHT, "JAX": picture.position(0.5)}
        assert picture.LEFT < places["JAX"] < picture.position(1)
        assert [x.text for x in drawn.iter("text")] == ["a < b", "1,000\N{MULTIPLICATION SIGN}", "0.50"]
