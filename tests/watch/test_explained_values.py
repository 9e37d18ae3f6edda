"""What `explain` says of a loop's values and of a trip's cost, and how it shows that."""

import html.parser
import pickle
import re

import numpy as np
import pytest

import cudaep
from cudaep._devices import sim
from tests.session.support import WAYS, accumulator, assert_fails, f32, menagerie, parse, ramp, rank_changer, run

FEEDS = {"n": 4, "x": ramp(40)}


def table(explanation):
    """Each value's type and place, by its name."""
    rows = [re.split(r"  +", line.strip()) for line in explanation.splitlines()]
    return {row[0]: tuple(row[2:]) for row in rows if len(row) > 2}


def opened(way):
    device, tier, launch = WAYS[way]
    return cudaep.InferenceSession(menagerie(), device, tier, launch=launch)


SWAPPED, IN_PLACE = ", swapped with a second one", ", updated in place"
READ_BACK, FRESH = "device memory, read through pinned host memory", "device memory, never updated in place"
PLACES = {
    "c": ["registers", "registers", "buffer" + IN_PLACE, "buffer" + SWAPPED, "growing buffer" + IN_PLACE],
    "block": ["registers", "registers", "shared memory" + IN_PLACE, "shared memory" + SWAPPED],
    "grid": ["registers", "registers", "shared memory" + IN_PLACE, "device buffer" + SWAPPED],
    "staged": [READ_BACK, "device memory", "device buffer" + IN_PLACE, "device buffer" + SWAPPED],
    "eager on sim": [READ_BACK, FRESH, FRESH, FRESH, FRESH],
}


@pytest.mark.parametrize("way", PLACES)
def test_where_each_value_lives(way):
    session = opened(way)
    run(session, **FEEDS)
    found = table(session.explain())
    places = [found[name][1] for name in ("more", "total", "scaled", "turned", "log")]
    assert places == [*PLACES[way], "growing device buffer" + IN_PLACE][:5]
    assert found["weights"] == ("float32[40]", "never changes")
    assert found["log"][0] == ("float32[0] to float32[160]" if "eager" in way else "float32[?]")
    assert found["i"][1] == ("host memory" if way in ("staged", "eager on sim") else "registers")


@pytest.mark.parametrize("way", WAYS)
def test_the_cost_of_a_trip_is_what_one_more_trip_costs(way):
    session, costs = opened(way), []
    for n in (5, 4, 5):  # The first run grows the buffers.
        run(session, **FEEDS | {"n": n})
        counted = re.search(r"\((\d+) and (\d+) in (\d+) trips", session.explain())
        told = np.array(counted.groups(), int) if counted else np.array([0, 0, n])
        costs.append((told, np.array([session.last_run.launches, session.last_run.host_syncs, session.last_run.trips])))
    _, (told_before, before), (told, after) = costs
    assert list(told - told_before) == list(after - before)
    each = re.search(r"Per trip: ([\d.]+) launch(?:es)? and ([\d.]+) synch", session.explain())
    # The last trip of an eager loop need not read its condition.
    assert [round(float(x)) for x in each.groups()] == list(after - before)[:2]
    assert (after - before)[0] > 0 or way in ("c", "block", "grid")


def test_values_that_trade_places_are_not_said_never_to_change():
    model = parse(
        "(float[3] x, float[3] y) => (p, q) { p, q = Loop(two, , x, y) <body = g (i, c, a, b) => (c, b, a) {}> }", two=2
    )
    session = cudaep.InferenceSession(model, "cpu", "eager")
    run(session, x=ramp(3), y=ramp(3))
    assert table(session.explain())["a"] == ("float32[3]", "host memory, never updated in place")


def test_unions_and_ragged_sequences_are_spelled_out():
    text = """(int64 n, float[2, 3] x) => (y, items) {
      none = SequenceEmpty()
      y, items = Loop(n, , zero, none) <body = g (int64 i, bool c, v, s) => (c, w, t) {
        w = Add(v, x)  t = SequenceInsert(s, v)
      }>
    }"""
    found = table(cudaep.InferenceSession(parse(text, zero=np.float32(0)), "cpu").explain())
    assert found["v"][0] == "float32[] or float32[2,3]"
    assert found["s"][0] == "a ragged sequence of float32[] and float32[2,3]"


def test_before_a_run_it_goes_by_the_declared_inputs_and_runs_nothing():
    session = opened("block")
    run(opened("block"), **FEEDS)  # The strategy's trial is a launch.
    with sim.record() as log:
        foreseen = session.explain()
    assert (log.launches, session.last_run.trips) == ([], 0)
    assert "Decided from the declared inputs" in foreseen
    with sim.record() as log:
        run(session, **FEEDS)
    counters = session.last_run
    assert [source for source in log.sources if "cudaep_program" in source] == []
    assert table(session.explain()) == table(foreseen)
    assert session.last_run is counters


SIZED = """(int64 n, float{} x) => (y) {{
  [halve] y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) {{ w = Tanh(v) }}>
}}"""


def test_named_dimensions_leave_the_places_open_and_feeds_settle_them():
    session = cudaep.InferenceSession(parse(SIZED.format("[batch, 2]")), "cpu")
    assert table(session.explain())["v"] == ("float32[?,2]",)
    assert "Per trip" not in session.explain()
    assert table(session.explain({"n": 10**15, "x": ramp(2, 2)}))["v"] == ("float32[2,2]", "registers")
    assert_fails(lambda: session.explain({"n": 1}), "no feed for the input 'x'")


def test_an_input_of_unknown_rank_leaves_it_undecided():
    explanation = cudaep.InferenceSession(parse(SIZED.format("[]")), "cpu").explain()
    assert "'halve': undecided, because the declaration of the input 'x'" in explanation


@pytest.mark.parametrize(("tier", "verdict"), [("auto", "eager"), ("compiled", "refused")])
def test_a_loop_that_will_not_compile_is_known_before_a_run(tier, verdict):
    explanation = cudaep.InferenceSession(rank_changer(), "cpu", tier).explain()
    assert re.search(f"'deepen': {verdict}, going by types and shapes alone, because .* rank", explanation)


def test_the_tree_has_the_ifs_between_loops():
    arm = "() => (o) {{ [{}] o = Loop(i, , v) <body = h (int64 j, bool d, a) => (d, b) {{ b = Neg(a) }}> }}".format
    model = parse(
        f"""(int64 n, bool flag, float[2] x) => (z) {{
          [outer] z = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) {{
            [open] u = If(flag) <then_branch = t {arm("p")}, else_branch = e () => (v) {{}}>
            [shut] w = If(yes) <then_branch = t () => (u) {{}}, else_branch = e {arm("q")}>
          }}>
        }}""",
        yes=True,
    )
    lines = [line for line in cudaep.InferenceSession(model, "cpu").explain().splitlines() if "': " in line]
    assert lines == [
        "  Loop 'outer': compiled, in one program with the whole graph",
        "    If 'outer/body/open': compiled, and the program chooses the branch",
        "      Loop 'outer/body/open/then_branch/p': compiled, in one program with the whole graph",
        "    If 'outer/body/shut': compiled, and settled while compiling",
        "      Loop 'outer/body/shut/else_branch/q': compiled, but left out, since the program can never reach it",
    ]


def test_the_source_is_the_one_that_runs_whatever_was_watched_since():
    session = opened("grid")
    with sim.record() as log:
        run(session, **FEEDS)
    (source,) = (x for x in log.sources if x.rstrip() in session.explain(source=True))
    assert "cudaep_program" in source
    assert "cudaep_program" not in session.explain() + session.explain()._repr_html_()
    assert source in Text(session.explain(source=True)._repr_html_()).text
    session = cudaep.InferenceSession(accumulator(), "cpu")
    before = session.explain(source=True)
    session.run(None, {"n": 1, "x": f32(0, 0, 0)}, check_finite=True)
    assert session.explain(source=True) == before


class Text(html.parser.HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_names_stay_text():
    name, model = "<img src=x>&amp;\x1b[2J\n\u202e", accumulator()
    loop = model.graph.node[0]
    body = loop.attribute[0].g
    loop.name = body.input[2].name = body.node[0].input[0] = body.node[0].name = name
    session = cudaep.InferenceSession(model, "cpu")
    for shown in (session.profile({"n": 2, "x": f32(0, 0, 0)}), session.explain(source=True)):
        page = Text(shown._repr_html_())
        assert "img" not in page.tags
        for text in (repr(shown), page.text):
            assert text.count(r"<img src=x>&amp;\x1b[2J\n\u202e") >= 2
            assert not {"\x1b", "\u202e"} & set(text)


def test_an_explanation_is_a_string_that_pickles():
    explanation = cudaep.InferenceSession(accumulator(), "cpu", "eager").explain()
    copy = pickle.loads(pickle.dumps(explanation))
    assert isinstance(copy, str)
    assert (copy, repr(copy), copy._repr_html_()) == (explanation, str(explanation), explanation._repr_html_())
