"""What a profile counts and names. No test here holds a time to more than being there."""

import json
from collections import Counter

import pytest

import cudaep
from cudaep._devices import sim
from cudaep._execution import profiler
from cudaep._ops import registry
from tests.compiler.support import STOP_EVERYWHERE
from tests.session.support import WAYS, accumulator, assert_fails, assert_same, f32, lookup, menagerie, parse, ramp, run

FEEDS = {"n": 6, "x": ramp(40)}
BODY = {f"all/body/{name}" for name in ("scale", "bend", "turn", "append", "sum", "count", "test")}


def opened(way, model=None):
    device, tier, launch = WAYS[way]
    return cudaep.InferenceSession(model or menagerie(), device, tier, launch=launch)


def calls(profile):
    """How often each node ran, going by the rows that name it."""
    found = {}
    for row in profile.rows:
        for node in row.nodes:
            found.setdefault(node, set()).add(row.calls)
    return found


@pytest.mark.parametrize("way", WAYS)
def test_every_node_is_named_and_counted(way):
    session = opened(way)
    session._executor.programs.limits = STOP_EVERYWHERE
    expected, source = run(session, **FEEDS), session.explain(source=True).partition("Generated source")[2]
    with sim.record() as log:
        profile = session.profile(FEEDS)
    counted = {node: count for node, count in calls(profile).items() if node != "all"}
    assert counted == {node: {6} for node in BODY} | {"join": {1}, "weigh": {1}}
    assert {row.loop for row in profile.rows if BODY & set(row.nodes)} == {"all"}
    assert session.last_run.trips == 6
    if "eager" not in way:
        (fused,) = (row for row in profile.rows if "all/body/scale" in row.nodes)
        assert (fused.kind, fused.nodes[:2]) == ("stage", ("all/body/scale", "all/body/bend"))
    if session.device == "sim":
        assert {profile.seconds, *(row.seconds for row in profile.rows)} == {None}
        assert "Time" not in repr(profile) + profile._repr_html_()
        assert "no GPU" in repr(profile)
        assert set(log.ranges[1::2]) == {None}
        ranges = Counter(log.ranges[::2])
        if way in ("block", "grid"):
            assert ranges == {"cudaep_program": log.launches.count("cudaep_program")}
        else:
            assert ranges.total() == sum(row.calls for row in profile.rows)
            assert sum(count for label, count in ranges.items() if "all/body/bend" in label) == 6
    else:
        assert all(row.seconds > 0 for row in profile.rows)
        assert sum(row.seconds for row in profile.rows) < profile.seconds
    with sim.record() as log:
        assert_same(run(session, **FEEDS), expected)
    assert (log.ranges, log.sources) == ([], [])
    assert session.explain(source=True).partition("Generated source")[2] == source
    assert "start_section" not in source


def test_a_kernel_charges_each_reading_of_the_clock_to_one_section(monkeypatch):
    tallies, settle = [], profiler.Profiler.settle
    monkeypatch.setattr(profiler.Profiler, "settle", lambda self: (tallies.extend(self._timers.values()), settle(self)))
    opened("grid").profile(FEEDS)
    ((_, totals),) = tallies
    # On sim the clock counts its own readings.
    ticks, counts = cudaep.asnumpy(totals)[4:].reshape(-1, 2).T
    assert list(ticks) == list(counts)
    assert counts.max() == 6


NESTED = """(int64 n, float[40] x) => (deep, total) {
  [outer] deep, total = Loop(n, , x, x) <body = g (int64 i, bool c, v, sum) => (c, w, more) {
    [deepen] w = Unsqueeze(v, front)
    [inner] more = Loop(three, , sum) <body = h (int64 j, bool d, a) => (d, b) {
      is_first = Equal(j, zero)
      [choose] b = If(is_first) <
        then_branch = t () => (p) { [rare] p = Tanh(a) }, else_branch = e () => (q) { [often] q = Sigmoid(a) }
      >
    }>
  }>
}"""


def test_a_compiled_loop_in_an_eager_one_and_its_trace(tmp_path):
    session = cudaep.InferenceSession(parse(NESTED, front=[0], three=3, zero=0), "cpu")
    traces = []
    for n in (2, 20):
        profile = session.profile(FEEDS | {"n": n})
        counted = {node.rpartition("/")[2]: count for node, count in calls(profile).items()}
        assert (counted["deepen"], counted["rare"], counted["often"]) == ({n}, {n}, {2 * n})
        profile.save_trace(tmp_path / "trace.json")
        traces.append(json.loads((tmp_path / "trace.json").read_text())["traceEvents"])
    assert len(traces[0]) == len(traces[1])
    spans = {x["name"]: (x["ts"], x["ts"] + x["dur"]) for x in traces[1] if x["ph"] == "X"}
    chain = ["run", "Loop outer", "Loop outer/body/inner", "choose/else_branch/often (Sigmoid)"]
    starts, ends = zip(*(spans[name] for name in chain), strict=True)
    assert list(starts) == sorted(starts)
    assert [round(end, 3) for end in ends] == sorted((round(end, 3) for end in ends), reverse=True)
    assert_fails(lambda: profile.save_trace(tmp_path / "absent" / "trace.json"), "cannot write the trace", "absent")


def test_a_trace_from_sim_has_no_durations(tmp_path):
    opened("eager on sim").profile(FEEDS).save_trace(str(tmp_path / "trace.json"))
    title, *events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert "no GPU" in title["args"]["name"]
    assert {(x["ts"], x.get("dur"), x["args"]["calls"]) for x in events} == {(0, None, 6), (0, None, 1)}


@pytest.mark.parametrize("way", ["c", "eager on cpu"])
def test_a_function_body_counts_as_its_node(way, monkeypatch):
    monkeypatch.delitem(registry._versions, ("", "DynamicQuantizeLinear"))
    model = parse("(float[2, 20] x) => (y) { [pack] y, scale, zero = DynamicQuantizeLinear(x) }")
    profile = opened(way, model).profile({"x": ramp(2, 20)})
    assert calls(profile) == {"pack": {1}}
    assert "pack (DynamicQuantizeLinear)" in repr(profile)


def test_a_node_that_onnxruntime_runs_has_its_row():
    model = parse("(float[2, 2] x) => (y) { [bend] y = com.microsoft.Trilu(x) }")
    model.opset_import.add(domain="com.microsoft", version=1)
    with pytest.warns(RuntimeWarning, match="onnxruntime"):
        session = opened("eager on cpu", model)
    rows = session.profile({"x": ramp(2, 2)}).rows
    assert [(row.nodes, row.calls) for row in rows if row.kind == "onnxruntime"] == [(("bend",), 1)]


def test_a_failure_is_reported_as_in_a_run_and_leaves_no_range_open():
    feeds = {"n": 5, "table": ramp(4, 2), "at": [0, 1, 2, 3, 0]}
    session = opened("eager on sim", lookup())
    with sim.record() as log:
        assert_fails(lambda: session.profile(feeds | {"n": 6}), "walk/body/position", "trip 5")
    assert log.ranges.count(None) * 2 == len(log.ranges) > 0
    assert_same(run(session, **feeds), [f32(17, 22)])


def test_a_run_after_steps_is_not_called_the_first():
    session, feeds = cudaep.InferenceSession(accumulator(), "cpu", "eager"), {"n": 1, "x": [0, 0, 0]}
    list(session.steps(feeds))
    assert "first run" not in str(session.profile(feeds))
    assert "first run" in str(cudaep.InferenceSession(accumulator(), "cpu", "eager").profile(feeds))
