"""`session.steps` shows the same values in every tier."""

import itertools
import weakref

import numpy as np
import pytest

import cudaep
from cudaep._execution import LAUNCHES
from cudaep._execution.compiled import memory
from tests.compiler.support import SMALL_WORKLOADS, STOP_EVERYWHERE, assert_close, count_translations
from tests.session.support import (
    FOREVER,
    accumulator,
    assert_fails,
    assert_same,
    f32,
    lookup,
    parse,
    ramp,
    rank_changer,
    run,
)

START = {"x": f32(0, 0, 0)}


def test_carried_values_stand_as_after_so_many_trips_and_stay_valid(load):
    session = load(accumulator())
    steps = session.steps({"n": 7, **START}, every=3, watch=["i", "step"])
    seen = list(steps)
    assert [(step.loop, step.trip, list(step.values)) for step in seen] == [
        ("add_up", trip, ["v", "i", "step"]) for trip in (3, 6)
    ]
    for step in seen:
        assert_same(list(step.values.values()), [f32(1, 2, 3) * step.trip, np.array(step.trip - 1), f32(1, 2, 3)])
    assert session.last_run.trips == 7
    assert_same(steps.outputs, run(session, n=7, **START))
    assert list(steps) == [] and len(steps.outputs) == 2


@pytest.mark.parametrize(
    ("name", "how"), [(name, how) for k, name in enumerate(SMALL_WORKLOADS) for how in ("c", LAUNCHES[k % 3])]
)
def test_compiled_steps_are_the_eager_tiers(name, how):
    workload = SMALL_WORKLOADS[name]()
    eager = cudaep.InferenceSession(workload.model, "cpu", "eager").steps(workload.feeds, every=2)
    options = {"device": "cpu"} if how == "c" else {"device": "sim", "launch": how}
    session = cudaep.InferenceSession(workload.model, tier="compiled", **options)
    session._executor.programs.limits = STOP_EVERYWHERE
    compiled = session.steps(workload.feeds, every=2)
    pairs = list(zip(list(compiled), list(eager), strict=True))
    assert pairs
    for ours, theirs in pairs:
        assert (ours.loop, ours.trip, list(ours.values)) == (theirs.loop, theirs.trip, list(theirs.values))
        for found, expected in zip(ours.values.values(), theirs.values.values(), strict=True):
            assert_close(*([x if isinstance(x, list) else [x] for x in (found, expected)]))
    assert_close(compiled.outputs, eager.outputs)


def test_inner_loops_and_branches_are_seen(load):
    model = parse(
        """(int64 n, float[2,3] rows) => (y) {
          [around] y = Loop(n, , zero) <body = g (int64 i, bool c, v) => (c, w) {
            [within] sum = Scan<num_scan_inputs = 1, body = h (u, row) => (u2) { u2 = Add(u, row) }>(v, rows)
            odd = Equal(i, one)
            w = If(odd) <then_branch = a () => (twice) { twice = Add(sum, sum) }, else_branch = b () => (sum) {}>
          }>
        }""",
        zero=f32(0, 0, 0),
        one=1,
    )
    seen = list(load(model).steps({"n": 3, "rows": np.ones((2, 3), np.float32)}, watch=["twice"]))
    found = [
        (step.loop.split("/")[-1], step.trip, {name: cudaep.asnumpy(x)[0] for name, x in step.values.items()})
        for step in seen
    ]
    assert found[:3] == [("within", 1, {"u": 1}), ("within", 2, {"u": 2}), ("around", 1, {"v": 2})]
    assert found[5::3] == [("around", 2, {"twice": 8, "v": 8}), ("around", 3, {"v": 10})]


def test_one_can_break_out_and_no_trip_runs_ahead(load):
    session = load(accumulator())
    steps = session.steps({"n": FOREVER, **START}, every=5)
    assert [step.trip for step in itertools.islice(steps, 2)] == [5, 10]
    assert session.last_run.trips == 10
    assert_fails(lambda: steps.outputs, "not reached its end")
    assert_same(run(session, n=1, **START)[0], f32(1, 2, 3))
    assert_same(next(steps).values["v"], f32(15, 30, 45))
    steps.close()
    assert list(steps) == []


def test_two_runs_can_be_followed_side_by_side(load):
    session = load(accumulator())
    a, b = (session.steps({"n": 3, "x": f32(first, 0, 0)}) for first in (0, 100))
    firsts = [[cudaep.asnumpy(step.values["v"])[0] for step in pair] for pair in zip(a, b, strict=True)]
    assert firsts == [[1, 101], [2, 102], [3, 103]]


def test_changing_a_steps_value_does_not_reach_the_run(tier):
    steps = cudaep.InferenceSession(accumulator(), "cpu", tier).steps({"n": 3, **START})
    for step in steps:
        step.values["v"][:] = np.nan
    assert_same(steps.outputs[0], f32(3, 6, 9))


def test_a_value_that_never_changes_is_copied_once_each_time_its_loop_starts(device):
    model = parse(
        """(int64 n, float[2000] x) => (y) {
          y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) {
            same, w = Loop(n, , v, v) <body = h (int64 j, bool d, table, u) => (d, table, u2) { u2 = Add(u, table) }>
          }>
        }"""
    )
    steps = cudaep.InferenceSession(model, device).steps({"n": 2, "x": ramp(2000)})
    tables = [step.values["table"] for step in steps if "table" in step.values]
    assert tables[0] is tables[1] and tables[2] is tables[3]
    assert_same(tables[::2], [ramp(2000), 3 * ramp(2000)])


def test_a_second_walk_compiles_nothing(monkeypatch):
    made, session = count_translations(monkeypatch), cudaep.InferenceSession(accumulator(), "cpu")
    for n in (2, 5):
        assert len(list(session.steps({"n": n, **START}))) == n
        session.steps({"n": n, **START})  # Dropped before its first step.
    assert len(made) == 1


def test_a_loop_that_cannot_be_compiled_is_followed_too(device):
    steps = cudaep.InferenceSession(rank_changer(), device).steps({"n": 2, "x": f32(1, 2)})
    assert [step.values["v"].shape for step in steps] == [(1, 2), (1, 1, 2)]


def test_a_program_that_starts_again_repeats_no_step(device, monkeypatch):
    """Broadcasting assumes that a run-time dimension is not 1, which fails on the third trip."""
    model = parse(
        """(int64[3] lengths, float[4] x) => (y) {
          y = Scan<num_scan_inputs = 1, body = g (v, length) => (w) {
            end = Unsqueeze(length, front)  part = Slice(x, front, end)  w = Add(v, part)
          }>(x, lengths)
        }""",
        front=[0],
    )
    made = count_translations(monkeypatch)
    steps = cudaep.InferenceSession(model, device).steps({"lengths": [4, 4, 1], "x": ramp(4)})
    assert [step.trip for step in steps] == [1, 2, 3]
    assert len(made) >= 2
    assert_same(steps.outputs, [ramp(4) * 3 + 1])


def test_a_fault_comes_after_the_steps_before_it(load):
    steps = load(lookup()).steps({"n": 5, "table": ramp(4, 2), "at": [0, 1, 9, 0, 0]})
    assert [next(steps).trip, next(steps).trip] == [1, 2]
    assert_fails(lambda: next(steps), "fetch", "trip 2")


def test_bad_arguments_are_named_at_once():
    session, feeds = cudaep.InferenceSession(accumulator(), "cpu"), {"n": 1, **START}
    assert_fails(lambda: session.steps(feeds, every=0), "every", "0")
    assert_fails(lambda: session.steps(feeds, watch="stpe"), "'stpe'", "'step'")
    assert_fails(lambda: session.steps(feeds, watch=[3]), "watch", "[3]")
    assert_fails(lambda: session.steps({"n": 1}), "'x'")


def test_a_small_watched_value_can_be_loaded_sixteen_bytes_at_a_time():
    text = """(int64 n, float[6] x, float[512, 4] z) => (a, y) {
      a, y = Loop(n, , x, z) <body = g (int64 i, bool c, p, v) => (c, q, w) {
        q = Neg(p)
        bent = Tanh(p)
        head = Slice(bent, start, end)
        w = Add(v, head)
      }>
    }"""
    session = cudaep.InferenceSession(parse(text, start=[0], end=[4]), "sim", "compiled", launch="staged")
    x = np.arange(6, dtype=np.float32)
    steps = session.steps({"n": 2, "x": x, "z": np.zeros((512, 4), np.float32)}, watch=["bent"])
    assert_close(cudaep.asnumpy([step.values["bent"] for step in steps]), [np.tanh(x), np.tanh(-x)])


def test_the_feeds_are_taken_as_they_are_at_the_call(load):
    model = parse(
        """(int64 n, float[3] x, seq(float[3]) q) => (y) {
          y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) { item = SequenceAt(q, i)  w = Add(v, item) }>
        }"""
    )
    session, n, item = load(model), np.array(1), f32(1, 1, 1)
    with session._device.activate():
        x, ten = map(session._device.upload, (f32(1, 2, 3), f32(10, 10, 10)))
    steps = session.steps({"n": n, "x": x, "q": [item]})
    n[...], item[:] = 0, 5
    with session._device.activate():
        session._device.helper.copy([ten], [x])
    assert_same([step.values["v"] for step in steps], [f32(2, 3, 4)])


def test_a_finished_or_closed_run_keeps_no_buffers(monkeypatch):
    arenas, allocate = [], memory.arena
    monkeypatch.setattr(memory, "arena", lambda *given: arenas.append(weakref.ref(x := allocate(*given))) or x)
    session = cudaep.InferenceSession(accumulator(), "cpu")
    finished, closed = (session.steps({"n": 2, **START}) for _ in range(2))
    next(finished), next(closed)
    assert [arena() is None for arena in arenas] == [False, False]
    list(finished), closed.close()
    assert [arena() is None for arena in arenas] == [True, True]


APPENDING = {
    "a list": ("e = SequenceEmpty()", "longer = SequenceInsert(log, w)", lambda n: n),
    "at its length": (
        "e = SequenceEmpty()",
        "end = SequenceLength(log)  longer = SequenceInsert(log, w, end)",
        lambda n: n,
    ),
    "at the trip": ("e = SequenceEmpty()", "longer = SequenceInsert(log, w, i)", lambda n: n),
    "rows": ("e = Identity(none)", "row = Unsqueeze(w, front)  longer = Concat<axis = 0>(log, row)", lambda n: n),
    "in a branch": (
        "e = SequenceEmpty()",
        """early = Less(i, two)
        longer = If(early) <then_branch = a () => (log) {},
          else_branch = b () => (l) { l = SequenceInsert(log, w) }>""",
        lambda n: max(n - 2, 0),
    ),
    "in an inner loop": (
        "e = SequenceEmpty()",
        "longer = Loop(two, , log) <body = h (j, d, l) => (d, l2) { l2 = SequenceInsert(l, w) }>",
        lambda n: 2 * n,
    ),
}


def _appending(start, append, times=2):
    """The loop `grow`, inside another that starts it afresh unless it is to run once."""
    grow = f"""{start}
      [grow] z, all = Loop(n, , u, e) <body = g (int64 i, bool c, v, log) => (c, w, longer) {{
        w = Add(v, one)  {append}
      }}>"""
    again = f"y = Loop(two, , x) <body = again (int64 k, bool going, u) => (going, z) {{ {grow} }}>"
    nodes = again if times == 2 else f"u = Identity(x)  {grow}  y = Identity(z)"
    constants = {"two": 2, "one": np.float32(1), "front": [0], "none": np.zeros((0, 3), np.float32)}
    return parse(f"(int64 n, float[3] x) => (y) {{ {nodes} }}", **constants)


def _logs(session, n, every=1):
    return [step for step in session.steps({"n": n, **START}, every, ["longer"]) if step.loop.endswith("grow")]


@pytest.mark.parametrize("how", APPENDING)
def test_a_value_that_grows_is_shown_whole_and_is_the_callers(load, how):
    start, append, length = APPENDING[how]
    steps = _logs(load(_appending(start, append)), 6, every=2)
    assert len(steps) == 6
    for number, step in reversed(list(enumerate(steps))):
        trips = np.array([trip for trip in range(1, step.trip + 1) for _ in range(length(trip) - length(trip - 1))])
        shown = np.reshape(cudaep.asnumpy(log := step.values["log"]), (-1, 3))
        assert (shown[:, 0] - 6 * (number // 3)).tolist() == trips.tolist()
        assert isinstance(log, list) == (how != "rows")
        assert dict(step.values)["log"] is log
        for row in log if isinstance(step.values["v"], np.ndarray) else ():
            row[...] = np.nan


@pytest.mark.parametrize("how", APPENDING)
def test_steps_copy_what_a_trip_has_appended_and_no_more(load, how, monkeypatch):
    session, copied = load(_appending(*APPENDING[how][:2], times=1)), []
    helper = type(session._device.helper)
    copy = helper.copy
    monkeypatch.setattr(helper, "copy", lambda self, a, b: copied.extend(x.nbytes for x in a) or copy(self, a, b))

    def cost(n):
        copied.clear()
        assert len(_logs(session, n)) == n
        return sum(copied)

    assert 0 < cost(80) < 5 * cost(20)


@pytest.mark.parametrize("kept", ["inner", "log"])
def test_an_inner_loops_list_goes_on_only_if_the_outer_loop_keeps_it(load, kept):
    model = parse(
        f"""(int64 n, float x) => (all) {{
          e = SequenceEmpty()
          y, all = Loop(n, , x, e) <body = g (int64 i, bool c, v, log) => (c, w, longer) {{
            w = Add(v, one)
            ten = Mul(w, factor)
            [within] inner = Loop(once, , log) <body = h (j, d, l) => (d, l2) {{ l2 = SequenceInsert(l, ten) }}>
            longer = SequenceInsert({kept}, w)
          }}>
        }}""",
        one=np.float32(1),
        factor=np.float32(10),
        once=1,
    )
    steps = [step for step in load(model).steps({"n": 3, "x": 0}) if step.loop.endswith("within")]
    expected = [[10], [10, 1, 20], [10, 1, 20, 2, 30]] if kept == "inner" else [[10], [1, 20], [1, 2, 30]]
    assert [np.array(cudaep.asnumpy(step.values["l"])).tolist() for step in steps] == expected


def test_an_insert_at_the_front_is_no_append(load):
    model = _appending("e = SequenceConstruct(u)", "longer = SequenceInsert(log, w, i)", times=1)
    logs = [np.array(cudaep.asnumpy(step.values["log"]))[:, 0].tolist() for step in _logs(load(model), 3)]
    assert logs == [[1, 0], [1, 2, 0], [1, 2, 3, 0]]


def test_a_grown_value_can_be_read_during_a_run_and_after_the_session(load):
    session = load(_appending(*APPENDING["a list"][:2], times=1))
    first, second = _logs(session, 2)
    assert_same(session._executor.lock.aside(first.values.get, "log"), [f32(1, 1, 1)])
    del session
    assert_same(second.values["log"], [f32(1, 1, 1), f32(2, 2, 2)])
