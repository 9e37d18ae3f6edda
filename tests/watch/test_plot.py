"""What `plot` draws."""

import io
import sys

import numpy as np
import pytest

import cudaep
from cudaep._watch import steps
from tests.session.support import assert_fails, lookup, menagerie, parse, ramp

Figure = pytest.importorskip("matplotlib.figure").Figure
pytestmark = pytest.mark.filterwarnings("error")

POWERS = """(int64 n, double[K] x, double rate) => (y) {
  [grow] y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) { w = Mul(v, rate)  gap = Sub(w, w) }>
}"""


def plotted(model, feeds, watch, every=1, device="cpu"):
    ax = Figure().subplots()
    cudaep.InferenceSession(model, device, "eager").plot(feeds, watch, every, ax)
    return ax


def lines(ax):
    """The labelled lines' points."""
    return {x.get_label(): x.get_xydata().T.tolist() for x in ax.lines if not x.get_label().startswith("_child")}


def bands(ax):
    """The trips that each kind of NaN or infinity shades."""
    shading = (x for x in ax.collections if "first seen" in x.get_label())
    return {x.get_label(): [(y.vertices[0, 0], y.vertices[2, 0]) for y in x.get_paths()] for x in shading}


def render(ax):
    ax.figure.savefig(io.BytesIO(), format="svg")


def test_a_small_value_has_a_line_for_each_element(device):
    ax = plotted(parse(POWERS), {"n": 7, "x": [1, -3], "rate": 2}, "v", every=3, device=device)
    assert lines(ax) == {"v[0]": [[3, 6], [8, 64]], "v[1]": [[3, 6], [-24, -192]]}
    assert (ax.get_yscale(), ax.get_xlabel()) == ("linear", "trips of 'grow'")


def test_a_blow_up_is_logarithmic_and_shows_where_it_stops_being_finite():
    ax = plotted(parse(POWERS), {"n": 9, "x": [1], "rate": -1e50}, ["v", "gap"])
    found = lines(ax)
    assert ax.get_yscale() == "log"
    np.testing.assert_allclose(found["|v|"][1], [1e50, 1e100, 1e150, 1e200, 1e250, 1e300, *[np.nan] * 3])
    assert bands(ax) == {
        "v: -inf, first seen at 7": [(6.5, 7.5), (8.5, 9)],
        "v: +inf, first seen at 8": [(7.5, 8.5)],
        "gap: NaN, first seen at 7": [(6.5, 9)],
    }
    render(ax)
    assert ax.get_xlim()[1] >= 9
    assert ax.get_ylim()[1] >= 1e300


def test_a_large_value_with_a_mask_is_summed_up_over_its_finite_elements():
    ax = plotted(parse(POWERS), {"n": 3, "x": [-np.inf, -4, *[1] * 9], "rate": 1e4}, "v")
    found = lines(ax)
    np.testing.assert_allclose([found["largest |v|"][1], found["mean |v|"][1]], np.outer([4, 1.3], [1e4, 1e8, 1e12]))
    assert bands(ax) == {"-inf, first seen at 1": [(1, 3)]}


@pytest.mark.parametrize(("name", "every"), [("v", 1), ("gap", 1), ("gap", 3)])
def test_the_elements_that_outlast_a_blow_up_do_not_pass_for_a_recovery(name, every):
    ax = plotted(parse(POWERS), {"n": 9, "x": [1e200, *[1e-300] * 9], "rate": 1e50}, name, every)
    for trips, values in lines(ax).values():
        assert list(np.isnan(values)) == [trip >= 3 for trip in trips]
    render(ax)


def test_the_default_is_the_carried_values_that_change():
    axes = Figure().subplots(4)
    cudaep.InferenceSession(menagerie(), "cpu", "eager").plot({"n": 3, "x": ramp(40)}, ax=axes)
    assert [ax.get_ylabel() for ax in axes] == ["total", "scaled", "turned", "log"]


@pytest.mark.parametrize("x", [[np.nan], [0] * 9, [1.7e308, -1.7e308], [5e-324], []], ids=str)
def test_extremes_are_drawn_without_a_complaint(x):
    ax = plotted(parse(POWERS), {"n": 3, "x": x, "rate": 1}, "v")
    render(ax)
    assert ax.get_xlim()[0] <= 1 < 3 <= ax.get_xlim()[1]


def test_each_name_gets_axes_of_its_own_and_a_growing_value_tells_its_shapes():
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    session = cudaep.InferenceSession(menagerie(), "cpu")
    total, log = session.plot({"n": 3, "x": ramp(40)}, ["total", "log"])
    pyplot.close(log.figure)
    assert log.get_title("left") == "log: float32[40] to float32[120]"
    np.testing.assert_allclose(lines(log)["mean log"], [[1, 2, 3], [20.5] * 3])
    assert set(log.collections[0].get_paths()[0].vertices[:, 1]) == {1, 40}
    assert list(lines(total)) == ["total"]


def test_an_inner_loops_trips_lie_end_to_end_and_names_stay_text():
    model = parse(
        r"""(int64 n, float x) => (y) {
          ["$\\bad$"] y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) {
            [inner] w = Loop(n, , v) <body = h (int64 j, bool d, _a) => (d, b) { b = Add(_a, v) }>
          }>
        }"""
    )
    inner, outer = (plotted(model, {"n": 2, "x": 1}, name) for name in ("_a", "v"))
    assert lines(inner) == {"_a": [[1, 2, 3, 4], [2, 3, 6, 9]]}
    assert lines(outer) == {"v": [[1, 2], [3, 9]]}
    assert [text.get_text().strip() for text in inner.get_legend().get_texts()] == ["_a"]
    render(inner)


def test_a_run_that_fails_is_drawn_as_far_as_it_came():
    ax, session = Figure().subplots(), cudaep.InferenceSession(lookup(), "cpu", "eager")
    assert_fails(lambda: session.plot({"n": 5, "table": ramp(4, 2), "at": [0, 1, 9, 0, 0]}, "v", ax=ax), "trip 2")
    assert lines(ax)["v[0]"] == [[1, 2], [1, 4]]


def test_bad_arguments(monkeypatch):
    session, feeds = cudaep.InferenceSession(menagerie(), "cpu", "eager"), {"n": 0, "x": ramp(40)}
    assert_fails(lambda: session.plot(feeds, "totl"), "cannot watch 'totl'", "'total'")
    assert_fails(lambda: session.plot(feeds, []), "the name of a value")
    assert_fails(lambda: session.plot(feeds, ["total", "log"], ax=Figure().subplots(3)), "as many as the 2 names")
    assert_fails(lambda: session.plot(feeds, "total", ax=Figure()), "expected ax")
    assert "no watched trip" in session.plot(feeds, "total", ax=Figure().subplots()).texts[0].get_text()
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    assert_fails(lambda: session.plot(feeds, "total"), "needs matplotlib", "pip install matplotlib")


def test_a_value_that_grows_is_read_only_where_it_is_new(monkeypatch):
    model = parse("""(int64 n, float[2] x) => (y, s) {
      empty = SequenceEmpty()
      y, s = Loop(n, , x, empty) <body = g (int64 i, bool c, v, items) => (c, w, more) {
        w = Add(v, v)  more = SequenceInsert(items, w)
      }>
    }""")
    monkeypatch.delattr(steps._History, "prefix")
    ax = plotted(model, {"n": 3, "x": [1, 3]}, "items")
    np.testing.assert_allclose(lines(ax)["mean items"][1], [4, 6, 28 / 3])
    assert ax.get_title("left") == "items: a sequence of 1 to a sequence of 3"
