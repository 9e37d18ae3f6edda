"""Independent rows: which loops run by them, what they cost on a GPU, and stopping and watching them."""

import re
import threading

import numpy as np
import pytest

import cudaep
from bench import workloads
from cudaep._compiler import translate
from cudaep._compiler.lower.rows import plans, slices
from cudaep._compiler.lower.statements import Stage
from cudaep._devices.cuda import nvrtc
from tests.compiler.support import (
    assert_agrees,
    assert_close,
    count_translations,
    in_loops,
    noise,
    planned,
    request,
    translated,
)
from tests.session.support import FOREVER, parse

ROWS = 600


def on_h100(model, feeds):
    return translate(*request(model, feeds))


def loop_of(body, width=2, condition="again = Identity(going)", rows=ROWS, **constants):
    """A loop that makes `y` from `x`, and some feeds."""
    kind = f"float[{rows}, {width}]"
    model = parse(
        f"""(int64 n, {kind} start) => ({kind} end) {{
          [walk] end = Loop(n, yes, start) <body = g (int64 i, bool going, {kind} x) => (again, y) {{
            {body}  {condition}
          }}>
        }}""",
        yes=True,
        last=[1],
        first=[0],
        **{name: np.float32(x) if isinstance(x, float) else x for name, x in constants.items()},
    )
    return model, {"n": 6, "start": noise(ROWS, width)}


ROTATION = """q, p = Split<axis = 1, num_outputs = 2>(x)  f = Sin(q)  p1 = Sub(p, f)  q1 = Add(q, p1)
    turned = Concat<axis = 1>(q1, p1)  y = Mul(turned, half)"""


@pytest.mark.parametrize(
    ("make", "threads"),
    [
        (workloads.ode_vmap, 10_000),
        (workloads.ode_map, 10_000),
        (lambda: workloads.selective_scan(size=1536), 1536 * 16),
        (lambda: workloads.gru_cell(50, batch=256), 256 * 64),
    ],
)
def test_a_trip_of_independent_rows_has_no_grid_barrier(make, threads):
    workload = make()
    program = on_h100(workload.model, workload.feeds)
    for loop in program.loops.values():
        assert loop.by_rows is not None
        assert (loop.trip.stages, loop.trip.grid_barriers) == (1, 0)
        assert loop.trip.threads >= threads
        assert loop.trip.blocks >= 128


@pytest.mark.parametrize("make", [workloads.half_product, lambda: workloads.gru_cell(50, 512, batch=256)])
def test_rows_share_large_weights_in_a_product_instead(make):
    workload = make()
    assert [loop.by_rows for loop in on_h100(workload.model, workload.feeds).loops.values()] == [None]


@pytest.mark.parametrize("make", [workloads.wide_gru, lambda: workloads.half_product(2, 1024)])
def test_weights_beyond_a_cpu_s_cache_are_not_read_by_each_group(make):
    workload = make()
    assert [loop.by_rows for loop in translated(workload.model, workload.feeds).loops.values()] == [None]


@pytest.mark.parametrize("strategy", ["c", "grid"])
def test_a_large_tensor_that_all_rows_share_is_not_computed_for_each_group(strategy):
    text = """(int64 n, float[16384,128] x) => (y) {
      y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, u) {
        time = Cast<to = 1>(i)  angles = Mul(w, time)  turned = Sin(angles)  u = MatMul(v, turned)
      }>
    }"""
    program = planned(parse(text, w=noise(128, 128)), {"n": 3, "x": noise(16384, 128)}, strategy)
    assert program.memory.arena_size <= 4 * noise(16384, 128).nbytes


@pytest.mark.parametrize("strategy", ["c", "grid"])
@pytest.mark.parametrize(("ensembles", "size", "is_outer"), [(8, 20_000, False), (2000, 300, True)])
def test_the_wider_of_two_nested_loops_runs_by_rows(ensembles, size, is_outer, strategy):
    text = f"""(float[{ensembles},{size}] x) => (y) {{
      [outer] y = Scan(x) <num_scan_inputs = 1, body = each (start) => (end) {{
        normed = Softmax(start)
        [inner] end = Loop(trips, , normed) <body = g (int64 i, bool c, v) => (c, u) {{ u = Sin(v) }}>
      }}>
    }}"""
    program = translated(parse(text, trips=50), {"x": noise(ensembles, size)}, strategy)
    assert (program.loops["outer"].by_rows is not None) == is_outer
    assert program.loops["outer/body/inner"].by_rows is not None


def test_a_slice_of_long_trips_has_one_for_each_core():
    text = """(float[20,4096] x) => (y) {
      y = Scan(x) <num_scan_inputs = 1, body = each (start) => (end) {
        end = Loop(trips, , start) <body = g (int64 i, bool c, v) => (c, u) { u = Softmax(v) }>
      }>
    }"""
    program = translated(parse(text, trips=3000), {"x": noise(20, 4096)})
    assert re.findall(r"= min\((\d+), 20 - ", program.listing) == ["8"]


@pytest.mark.parametrize(("strategy", "width", "is_jammed"), [("c", 4, True), ("c", 6, False), ("grid", 6, True)])
def test_stages_are_jammed_only_where_they_stay_vectorised(strategy, width, is_jammed):
    text = f"""(int64 n, float[600,{width}] x) => (y) {{
      y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, u) {{
        p = Softmax(v)  top = ReduceMax(p)  u = Div(p, top)
      }}>
    }}"""
    stages = in_loops(planned(parse(text), {"n": 3, "x": noise(600, width)}, strategy), Stage)
    assert (stages[0].extents == (600,) and len(stages) == 2) == is_jammed


def test_a_thread_keeps_its_row_in_registers():
    model, feeds = loop_of(f"{ROTATION.replace('half', 'rates')}", rates=noise(ROWS, 1))
    (rows,) = re.findall(r"^OUTLINE [^\n]*\n  for \(long long group.*?^}", on_h100(model, feeds).source, re.M | re.S)
    (loop,) = re.findall(r"^    for \(;;\) {.*?^    }", rows, re.M | re.S)
    assert "sinf" in loop
    assert "[" not in loop
    assert not any(x.spill_bytes for x in nvrtc.resources(on_h100(model, feeds).source, "sm_90").values())


def test_a_row_too_long_for_registers_is_not_written_out(monkeypatch):
    monkeypatch.setattr(plans, "_cheapest", lambda options, *_: options[0][1])
    short, long = (translated(*loop_of("y = Sin(x)", width)) for width in (70, 200))
    assert short.loops["walk"].by_rows.startswith("a vector lane")
    assert short.source.count("\n") == long.source.count("\n")


def test_a_condition_over_all_rows_keeps_one_stage_and_one_grid_barrier():
    model = parse(
        f"""(float[50000, 2] start) => (end) {{
          [walk] end = Loop(, yes, start) <body = g (int64 i, bool going, x) => (again, y) {{
            {ROTATION}  sizes = Abs(y)  largest = ReduceMax<keepdims = 0>(sizes)  again = Greater(largest, half)
          }}>
        }}""",
        yes=True,
        half=np.float32(0.5),
    )
    feeds = {"start": noise(50_000, 2)}
    loop = translate(*request(model, feeds, ["grid"])).loops["walk"]
    assert (loop.by_rows, loop.trip.stages, loop.trip.grid_barriers) == (None, 1, 1)
    assert_agrees(cudaep.InferenceSession(model, "cpu", "compiled"), model, feeds)


@pytest.mark.parametrize(
    "body",
    [
        "mean = ReduceMean(x, first)  y = Sub(x, mean)",
        "other = Gather(x, order)  y = Mul(other, half)",
        "sums = CumSum(x, down)  y = Mul(sums, small)",
        "flat = Reshape(x, turned)  back = Transpose(flat)  y = Mul(back, half)",
    ],
)
def test_loops_whose_rows_mix_are_right(body, device):
    constants = {"order": np.roll(np.arange(ROWS), 1), "down": 0, "turned": [2, ROWS], "half": 0.5, "small": 0.01}
    model, feeds = loop_of(body, **constants)
    session = cudaep.InferenceSession(model, device, "compiled")
    assert_agrees(session, model, feeds)


_ANY = "flags = Cast<to = 7>(on)  count = ReduceSum<keepdims = 0>(flags)  again = Greater(count, none)"
_ALL = "off = Not(on)  flags = Cast<to = 1>(off)  least = ReduceMin<keepdims = 0>(flags)  again = Less(least, one)"
_HALVED = "was = Greater(x, one)  less = Mul(x, half)  y = Where(was, less, x)"


@pytest.mark.parametrize(
    ("body", "condition", "stops_alone"),
    [
        (_HALVED, _ANY, True),
        (_HALVED, _ALL, True),
        (_HALVED, _ANY.replace("none", "few"), False),
        (_HALVED.replace("less, x)", "less, less)"), _ANY, False),
        (_HALVED.replace("Greater(x, one)", "Greater(x, half)"), _ANY, False),
        (
            "t = Cast<to = 1>(i)  bound = Div(one, t)  " + _HALVED.replace("x, one", "x, bound"),
            _ANY,
            False,
        ),
    ],
    ids=["any", "not all", "more than a few", "not frozen", "frozen by another mask", "woken by the trip"],
)
def test_rows_stop_alone_only_if_the_finished_ones_are_frozen(body, condition, stops_alone, device):
    model, feeds = loop_of(body, 1, f"on = Greater(y, one)  {condition}", one=1.0, half=0.5, none=0, few=40)
    feeds = {"n": 100, "start": np.exp(3 * feeds["start"])}
    session, eager = (cudaep.InferenceSession(model, device, tier) for tier in ("compiled", "eager"))
    assert_close(session.run(None, feeds), cudaep.asnumpy(eager.run(None, feeds)))
    assert session.last_run.trips == eager.last_run.trips
    assert ("independent" in session.explain()) == stops_alone


def test_a_finished_row_still_fails_its_checks(device):
    model = parse(
        f"""(int64[{ROWS}] start, float[10] table) => (end, sums) {{
          zeros = Cast<to = 1>(start)
          end, sums = Loop(, yes, start, zeros) <body = g (int64 i, bool going, at, sum) => (again, to, new) {{
            was = Less(at, ten)  term = Gather(table, at)  more = Add(sum, term)  new = Where(was, more, sum)
            next = Add(at, one)  to = Where(was, next, at)  on = Less(to, ten)  {_ANY}
          }}>
        }}""",
        yes=True,
        ten=10,
        one=1,
        none=0,
    )
    with pytest.raises(cudaep.Error, match=r"trip 1 of .*: index 10 is out of range"):
        cudaep.InferenceSession(model, device).run(None, {"start": np.arange(ROWS) % 10, "table": noise(10)})


@pytest.mark.parametrize("body", ["y = Sin(x)", ROTATION], ids=["in place", "copied"])
def test_one_program_runs_any_number_of_rows(body, device, monkeypatch):
    model, feeds = loop_of(body, half=0.5, rows="N")
    session, made = cudaep.InferenceSession(model, device), count_translations(monkeypatch)
    for rows in (2000, 1999, 65, 1, 0, 777):
        assert_agrees(session, model, feeds | {"n": 50, "start": noise(rows, 2) / 9})
        assert "independent" in session.explain()
    assert len(made) <= 2


@pytest.mark.parametrize("condition", ["Identity(going)", "Less(later, limit)"])
def test_a_loop_with_no_rows_still_makes_its_trips(condition, compiled):
    model = parse(
        f"""(int64 n, float[2000] all) => (end, time) {{
          keep = Greater(all, zero)  start = Compress(all, keep)
          end, time = Loop(n, yes, start, zero) <body = g (int64 i, bool going, x, t) => (again, y, later) {{
            later = Add(t, one)  z = Sin(x)  y = Sin(z)  again = {condition}
          }}>
        }}""",
        yes=True,
        zero=np.float32(0),
        one=np.float32(1),
        limit=np.float32(4),
    )
    session = compiled(model)
    assert_agrees(session, model, {"n": 9, "all": noise(2000)})
    assert "eager" not in session.explain()
    assert_agrees(session, model, {"n": 7, "all": -np.ones(2000, np.float32)})
    assert session.last_run.trips == (4 if "Less" in condition else 7)


def test_a_recurrent_operator_runs_by_rows(device):
    model = parse(
        "(float[T, B, 5] x, int32[B] lengths) => (y, h) { y, h = GRU<hidden_size = 6>(x, w, r, , lengths) }",
        w=noise(1, 18, 5) / 3,
        r=noise(1, 18, 6) / 3,
    )
    session, eager = cudaep.InferenceSession(model, device), cudaep.InferenceSession(model, "cpu", "eager")
    for rows in (100, 67, 0):
        feeds = {"x": noise(7, rows, 5), "lengths": np.arange(rows, dtype=np.int32) % 8}
        assert_close(session.run(None, feeds), eager.run(None, feeds))


def test_a_fault_names_its_row_and_is_the_earliest(compiled):
    body = "at = Add(offsets, i)  [fetch] rate = Gather(table, at)  z = Mul(x, rate)  " + ROTATION.replace("(x)", "(z)")
    offsets = np.zeros((ROWS, 1), np.int64)
    offsets[[20, 431, 555], 0] = 3, 6, 6
    model, feeds = loop_of(body, offsets=offsets, table=noise(10), half=0.5)
    session = compiled(model)
    with pytest.raises(cudaep.Error, match=r"trip 4 of 'walk': index 10 is out of range.* \(in row 431\)$"):
        session.run(None, feeds | {"n": 9})
    with pytest.raises(cudaep.Error, match="at trip 3 of 'walk', because it needs more than max_trips=3 "):
        session.run(None, feeds | {"n": 9}, max_trips=3)
    assert_agrees(session, model, feeds | {"n": 4})


def test_a_trip_that_updates_its_element_is_not_blamed_for_a_later_one(device):
    model = parse(
        f"""(int64 n, int64[{ROWS}] start, float[10] table) => (end, found) {{
          zeros = Cast<to = 1>(start)
          end, found = Loop(n, , start, zeros) <body = g (int64 i, bool going, x, y) => (going, x1, y1) {{
            at = Reshape(i, cell)  old = Gather(x, i)  new = Add(old, five)  one = Unsqueeze(new, first)
            x1 = ScatterND(x, at, one)  value = Gather(table, one)  sine = Sin(value)  y1 = ScatterND(y, at, sine)
          }}>
        }}""",
        cell=[1, 1],
        first=[0],
        five=5,
    )
    feeds = {"n": ROWS, "start": np.where(np.arange(ROWS) == 40, 7, 2), "table": noise(10)}
    with pytest.raises(cudaep.Error, match=r"trip 40 of .*: index 12 is out of range"):
        cudaep.InferenceSession(model, device).run(None, feeds)


def test_budgets_and_cancelling_stop_rows_that_never_end(compiled, monkeypatch):
    monkeypatch.setattr(slices, "_slice", lambda _: 20_000)
    model, feeds = loop_of(ROTATION, half=0.5)
    session, forever = compiled(model), feeds | {"n": FOREVER}
    session.run(None, feeds, max_trips=6)
    assert "independent" in session.explain()
    with pytest.raises(cudaep.Error, match="at trip 77 of 'walk', because it needs more than max_trips=77 "):
        session.run(None, forever, max_trips=77)
    assert session.last_run.trips == 77
    with pytest.raises(cudaep.Error, match="timeout"):
        session.run(None, forever, timeout=0.05)
    threading.Timer(0.1, session.cancel).start()
    with pytest.raises(cudaep.Error, match="cancelled"):
        session.run(None, forever, timeout=60)
    assert_agrees(session, model, feeds)


def test_steps_show_all_rows_at_one_trip(device):
    model, feeds = loop_of(ROTATION, half=0.5)
    session = cudaep.InferenceSession(model, device, "compiled")
    steps = list(session.steps(feeds, every=3))
    assert [step.trip for step in steps] == [3, 6]
    for step in steps:
        assert_close([step.values["x"]], cudaep.asnumpy(session.run(None, feeds | {"n": step.trip})))


def test_rows_draw_what_the_eager_tier_draws(compiled, monkeypatch):
    monkeypatch.setattr(slices, "_slice", lambda _: 5_000)
    model, feeds = loop_of("r = RandomUniformLike<seed = 2.0>(x)  y = Add(x, r)")
    session, eager = compiled(model), cudaep.InferenceSession(model, "cpu", "eager")
    assert_close(session.run(None, feeds), eager.run(None, feeds))
    assert "independent" in session.explain()


def test_an_output_may_be_bound_to_its_feed(device):
    model, feeds = loop_of(ROTATION, half=0.5)
    session = cudaep.InferenceSession(model, device, "compiled")
    expected = cudaep.asnumpy(session.run(None, feeds))
    (state,) = session.run(None, feeds | {"n": 0})
    assert_close(session.run(None, feeds | {"start": state}, out={"end": state}), expected)


def test_lanes_go_across_the_points_and_not_across_trips_that_each_read_a_row():
    text = """(float[64,16] points, float[1000,16] table) => (y) {
      y = Scan(table) <num_scan_inputs = 1, body = g (row) => (distances) {
        d = Sub(points, row)  distances = ReduceSumSquare<keepdims = 0>(d, across)
      }>
    }"""
    program = translated(parse(text, across=[1]), {"points": noise(64, 16), "table": noise(1000, 16)})
    assert re.findall(r"on a lane each, for the rows \w+ < (\d+)", program.listing) == ["64"]


def test_on_a_cpu_rows_go_to_lanes_or_to_cores():
    for workload, words in [(workloads.ode_map(), "a vector lane"), (workloads.gru_cell(50, 128, 64), "a core")]:
        assert all(x.by_rows.startswith(words) for x in translated(workload.model, workload.feeds).loops.values())
