"""`check_finite` stops at the NaN or the infinity that matters, and says who made it from what."""

import contextlib
import gc
import weakref

import numpy as np
import pytest

import cudaep
from cudaep._execution.program_files import ProgramFiles
from tests.session.fixtures import own_registry  # noqa: F401
from tests.session.support import assert_same, f32, parse

INF, NAN = np.inf, np.nan
CONSTANTS = {"zero": np.float32(0), "one": np.float32(1), "low": np.float32(-INF), "last": [-1], "first": [0]}


def looping(body, before="start = Identity(x)", dtype="float", **constants):
    """A loop on `v`, whose `body` gives the next one as `w`."""
    return parse(
        f"""(int64 n, {dtype}[A] x, {dtype}[B] p) => (y) {{
          {before}
          [solve] y = Loop(n, , start) <body = g (int64 i, bool c, v) => (c, w) {{ {body} }}>
        }}""",
        **CONSTANTS | constants,
    )


def eager(model):
    return cudaep.InferenceSession(model, "cpu", "eager")


def failure(session, x, p=(0,), n=9, **options):
    with pytest.raises(cudaep.RunError) as caught:
        session.run(None, {"n": n, "x": x, "p": p}, check_finite=True, **options)
    return caught.value


def assert_passes(session, x, p=(0,), n=3):
    feeds = {"n": n, "x": x, "p": p}
    expected, trips = cudaep.asnumpy(session.run(None, feeds)), session.last_run.trips
    assert_same(session.run(None, feeds, check_finite=True), expected)
    assert session.last_run.trips == trips


MASKED = """
  [harmless] logs = Log(p)  terms = Mul(p, logs)  is_positive = Greater(p, zero)  kept = Where(is_positive, terms, zero)
  less = Sub(v, one)  [root] "r{0}" = Sqrt(less)  nothing = Mul("r{0}", zero)  w = Sum(less, kept, nothing)
"""


def test_a_nan_that_a_where_discards_does_not_hide_the_one_that_matters(load):
    session = load(looping(MASKED))
    assert_passes(session, [9, 3.5, 9], [-1, 1, 0])
    error = failure(session, [9, 3.5, 9], [-1, 1, 0])
    assert (error.node, error.loop, error.trip) == ("solve/body/root", "solve", 3)
    assert str(error).endswith(
        "its output 'r{0}' holds NaN at [1], from 'less' = -0.5. It reaches the carried value 'v'"
    )


@pytest.mark.parametrize(("name", "dtype", "trip"), [("float", "f4", 6), ("float16", "f2", 3), ("double", "f8", 9)])
def test_an_overflow_is_named_with_its_operands(name, dtype, trip):
    x = np.where(np.arange(40) == 33, 2, 1).astype(dtype)
    error = failure(cudaep.InferenceSession(looping("[square] w = Mul(v, v)", dtype=name), "cpu"), x, n=20)
    last = str(np.dtype(dtype).type(2.0**2**trip))
    assert (error.node, error.trip) == ("solve/body/square", trip)
    assert f"holds an infinity (inf) at [33], from 'v' = {last} and 'v' = {last}" in str(error)


ORIGINS = {
    "the element that is kept": (
        "[log] a = Log(p)  b = Slice(a, last, far)  w = Add(v, b)",
        "'solve/body/log' (Log), trip 0 of 'solve': its output 'a' holds NaN at [3], from 'p' = -4.0",
    ),
    "the row that is kept": (
        "m = Reshape(p, square)  [log] a = Log(m)  s = ReduceSum(a, last)"
        " b = Where(second_row, s, zero)  w = Add(v, b)",
        "its output 'a' holds NaN at [1, 1], from 'm' = -4.0",
    ),
    "no elementwise node": (
        "masked = Add(p, low)  [share] a = Softmax(masked)  w = Add(v, a)",
        "'solve/body/share' (Softmax), trip 0 of 'solve': its output 'a' holds NaN at [0], from 'masked' = float32[4] "
        "between -inf and -inf",
    ),
    "an infinity that turns into NaN": (
        "[divide] a = Div(p, zero)  w = Mul(a, zero)",
        "'a' holds an infinity (-inf) at [0], from 'p' = -1.0 and 'zero' = 0.0. "
        "It reaches the carried value 'v' as NaN",
    ),
    "a choice": (
        "[log] a = Log(p)  k = ArgMax(a)  b = Cast<to = 1>(k)  w = Where(second_row, v, b)",
        "holds NaN at [0], from 'p' = -1.0. It reaches the ArgMax 'solve/body/ArgMax#1'",
    ),
    "a cast": (
        "[divide] a = Div(p, zero)  [round] k = Cast<to = 7>(a)  w = Cast<to = 1>(k)",
        "'zero' = 0.0. It reaches the Cast 'solve/body/round'",
    ),
    "a comparison": (
        "[log] a = Log(p)  [test] k = Less(a, one)  w = Cast<to = 1>(k)",
        "from 'p' = -1.0. It reaches the Less 'solve/body/test'",
    ),
    "a sequence": (
        "[log] a = Log(p)  [keep] s = SequenceConstruct(a)  w = Identity(v)",
        "from 'p' = -1.0. It reaches the SequenceConstruct 'solve/body/keep'",
    ),
}


@pytest.mark.parametrize("case", ORIGINS)
def test_the_origin(case):
    body, words = ORIGINS[case]
    model = looping(body, far=[9], square=[2, 2], second_row=[[False], [True]])
    assert words in str(failure(eager(model), [1], [-1, 2, 3, -4]))


def test_a_value_from_outside_the_loop_or_from_a_feed(load):
    session = load(looping("[add] w = Add(v, rates)", "[log] rates = Log(p)  start = Identity(x)"))
    error = failure(session, [1, 1], [1, 0])
    assert (error.node, error.loop, error.trip) == ("log", None, None)
    assert "(-inf) at [1], from 'p' = 0.0. It reaches the carried value 'v' in trip 0 of 'solve'" in str(error)
    assert "holds NaN at [0], because the input 'p' holds NaN at [0]" in str(failure(session, [1, 1], [NAN, 1]))
    assert "the input 'x' holds NaN at [1]. It reaches the output 'y'" in str(failure(session, [1, NAN], [1, 1]))


HARMLESS = {
    "a mask": "masked = Add(v, p)  w = Softmax(masked)",
    "infinities that move": "joined = Concat<axis = 0>(p, v)  w = Slice(joined, first, three)",
    "a made infinity under a mask": "a = Log(v)  k = Greater(v, zero)  b = Where(k, a, low)  w = Add(b, p)",
    "an overflow that is absorbed": "a = Exp(large)  b = Add(v, a)  w = Div(v, b)",
    "a test that only selects": "m = Neg(v)  a = Log(m)  k = Less(a, one)  w = Where(k, a, one)",
    "a test for NaN": "m = Neg(v)  a = Log(m)  k = IsNaN(a)  w = Cast<to = 1>(k)",
    "a test for finite numbers": "m = Neg(v)  a = Log(m)  k = Greater(a, low)  w = Cast<to = 1>(k)",
    "a value that nothing reads": "m = Neg(v)  unused = Sqrt(m)  w = Add(v, one)",
}


@pytest.mark.parametrize("case", HARMLESS)
def test_what_does_not_matter_passes(case):
    assert_passes(eager(looping(HARMLESS[case], three=[3], large=np.float32(1e3))), [2, 1, 3], [0, -INF, 0])


def test_an_overflow_is_found_beside_a_mask(load):
    session = load(looping("[double] a = Add(v, v)  w = Add(a, p)"))
    assert_passes(session, [0, 1e37], [-INF, 0])
    error = failure(session, [0, 1e37], [-INF, 0])
    assert (error.node, error.trip) == ("solve/body/double", 5)


def test_a_mask_in_the_state_does_not_stop_every_trip():
    session = cudaep.InferenceSession(looping(HARMLESS["a made infinity under a mask"]), "cpu")
    session.run(None, {"n": 200, "x": [0, 1e30], "p": [0, -INF]}, check_finite=True)
    assert session.last_run.launches < 50


def test_a_buffer_may_start_as_nan(load):
    body = "at = Unsqueeze(i, first)  w = ScatterElements(v, at, p)"
    session = load(looping(body, "size = Shape(x)  [fill] start = ConstantOfShape<value = float[1] {nan}>(size)"))
    assert_passes(session, [0, 0, 0], [5])
    assert "'fill' (ConstantOfShape): its output 'start' holds NaN at [2]" in str(failure(session, [0, 0, 0], [5], n=2))


def test_a_branch_inside_scans_is_followed(load):
    model = parse(
        """(int64 n, float[2, 3] x, float p) => (y) {
          [rows] y = Scan(zero, x) <num_scan_inputs = 1, body = g (total, row) => (later) {
            [cells] later = Scan(total, row) <num_scan_inputs = 1, scan_input_directions = [1],
              body = h (v, cell) => (w) {
              is_small = Less(cell, p)
              [either] a = If(is_small) <
                then_branch = t () => (u) { [log] logarithm = Log(cell)  u = Neg(logarithm) },
                else_branch = e () => (cell) { }
              >
              is_wanted = Greater(cell, low)  b = Where(is_wanted, a, zero)  w = Add(v, b)
            }>
          }>
        }""",
        zero=np.float32(0),
        low=np.float32(-5),
    )
    session, path = load(model), "rows/body/cells"
    error = failure(session, [[1, -7, 9], [0, 1, -6]], 2)
    assert (error.node, error.loop, error.trip) == (f"{path}/body/either/then_branch/log", path, 2)
    assert f"trip 1 of 'rows', trip 2 of '{path}': its output 'logarithm' holds an infinity (-inf), from" in str(error)
    session.run(None, {"n": 0, "x": [[1, -7, 9], [INF, 1, -6]], "p": 2}, check_finite=True)


def test_a_scanned_input_is_followed_to_its_row():
    model = parse(
        """(int64 n, float[2, 3] x, float p) => (y) {
          [log] logs = Log(x)
          y = Scan(p, logs) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            body = g (v, column) => (w) { cell = Gather(column, one)  w = Add(v, cell) }>
        }""",
        one=1,
    )
    assert "holds NaN at [1, 0], from 'x' = -4.0" in str(failure(eager(model), [[-1, -2, -3], [-4, 5, 6]], 0))


def test_steps_end_before_the_trip_that_fails(load):
    session, seen = load(looping(MASKED)), []
    with pytest.raises(cudaep.RunError, match=r"root' \(Sqrt\), trip 3"):
        seen += (x.trip for x in session.steps({"n": 9, "x": [3.5], "p": [-1]}, check_finite=True))
    assert seen == [1, 2, 3]


def test_a_run_that_starts_again_repeats_no_step_and_no_draw():
    body = "a = RandomUniformLike(v)  is_late = Greater(i, two)  b = Where(is_late, p, a)  w = Add(v, b)"
    session, feeds = cudaep.InferenceSession(looping(body, two=2), "cpu"), {"n": 5, "x": [0, 0], "p": [0, INF]}
    steps = session.steps(feeds, check_finite=True)
    assert [step.trip for step in steps] == [1, 2, 3, 4, 5]
    assert_same(steps.outputs, session.run(None, feeds, seed=session.last_run.seed))


def test_a_bound_state_survives_the_error():
    session, state = cudaep.InferenceSession(looping(MASKED), "cpu"), f32(3.5)
    assert failure(session, state, out={"y": state}).trip == 3
    assert state == 3.5


def test_the_seed_of_a_run_that_gave_nan_replays_it():
    session = eager(looping("a = RandomNormalLike(v)  [root] w = Sqrt(a)"))
    (y,) = session.run(None, {"n": 1, "x": np.zeros(64, "f"), "p": [0]})
    assert f"holds NaN at [{np.isnan(y).argmax()}]" in str(
        failure(session, np.zeros(64, "f"), seed=session.last_run.seed)
    )


def test_the_checks_keep_the_arithmetic_of_independent_rows():
    body = "a = Sin(v)  total = ReduceSum(a, last)  b = Add(v, total)  w = Mul(b, p)"
    session = cudaep.InferenceSession(looping(body, "start = Reshape(x, rows)", rows=[64, -1]), "cpu")
    assert_passes(session, np.random.default_rng(0).random(64 * 12, np.float32), [0.9], n=300)
    assert "rows are independent" in session.explain()


CHAOS = """
  is_masked = IsInf(v)  u = Where(is_masked, one, v)  a = Sin(u)  total = ReduceSum(a, last)  b = Add(u, total)
  c1 = Mul(b, rate)  {}
"""


def chaos(ending):
    """Independent rows, whose sums have another order in a loop that pauses."""
    start = "start = Reshape(x, rows)  q = Reshape(p, rows)"
    return cudaep.InferenceSession(looping(CHAOS.format(ending), start, rows=[64, 12], rate=np.float32(0.9)), "cpu")


def test_a_run_with_a_mask_gives_the_bits_of_an_ordinary_run():
    mask = np.where(np.arange(768) == 5, -INF, 0).astype("f")
    assert_passes(chaos("w = Add(c1, q)"), np.random.default_rng(0).random(768, np.float32), mask, n=30)


def test_the_first_nan_of_chaotic_rows_is_that_of_an_ordinary_run():
    session = chaos("room = Sub(q, c1)  [root] r = Sqrt(room)  nothing = Mul(r, zero)  w = Add(c1, nothing)")
    x, bound = np.random.default_rng(0).random(768, np.float32), np.full(768, 1e9, "f")

    def state(n):
        return session.run(None, {"n": n, "x": x, "p": bound})[0].ravel()

    # Each bound is just below a peak that comes long after the last digits have taken over.
    states = np.array([state(n) for n in range(1, 200)])
    (late,) = np.nonzero(states.argmax(0) > 100)
    bound[late] = np.nextafter(states.max(0)[late], np.float32(-INF))
    error, trip = failure(session, x, bound, n=199), states.argmax(0)[late].min()
    first = np.unravel_index(np.isnan(state(trip + 1)).argmax(), (64, 12))
    assert (error.node, error.trip) == ("solve/body/root", trip)
    assert f"holds NaN at {list(map(int, first))}" in str(error)


def test_a_late_trip_is_explained_with_its_own_draws(load):
    body = "a = RandomUniformLike(v)  b = Sub(a, p)  [root] r = Sqrt(b)  w = Add(v, r)"
    session, feeds = load(looping(body)), {"x": [0, 0], "p": [0.05]}
    trip = next(
        n for n in range(200) if np.isnan(cudaep.asnumpy(session.run(None, feeds | {"n": n + 1}, seed=3))).any()
    )
    error = failure(session, n=200, seed=3, **feeds)
    assert (error.node, error.trip) == ("solve/body/root", trip) and trip > 1


WRITES = {
    "a scatter": "w = ScatterElements(v, at, r)",
    "a selection": "is_here = Equal(places, i)  w = Where(is_here, r, v)",
    "a branch": "w = If(c) <then_branch = t () => (u) {u = ScatterElements(v, at, r)}, else_branch = e () => (v) {}>",
}


@pytest.mark.parametrize("case", WRITES)
def test_a_nan_that_is_written_over_a_buffers_nan_is_found(case):
    body = f"at = Unsqueeze(i, first)  q = Gather(p, at)  [root] r = Sqrt(q)  {WRITES[case]}"
    session = eager(looping(body, places=[0, 1, 2]))
    assert_passes(session, [NAN] * 3, [1, 4, 9])
    error = failure(session, [NAN] * 3, [1, -4, 9], n=3)
    assert (error.node, error.trip) == ("solve/body/root", 1)
    assert "the input 'p' holds NaN at [2]" in str(failure(session, [NAN] * 3, [1, 4, NAN], n=3))


def test_a_nan_that_a_later_scatter_overwrites_passes():
    body = "r = Sqrt(p)  u = ScatterElements(v, first, r)  k = Abs(p)  w = ScatterElements(u, first, k)"
    assert_passes(eager(looping(body)), [1, 2], [-1])


def test_a_window_of_a_length_known_only_at_run_time_may_start_as_nan(tier):
    body = "a = Slice(v, second, far)  w = Concat<axis = 0>(a, p)"
    model = looping(body, "size = Unsqueeze(n, first)  start = Tile(x, size)", second=[1], far=[9])
    assert_passes(cudaep.InferenceSession(model, "cpu", tier), [NAN], [1])


def test_a_selection_has_only_the_infinity_that_it_selects():
    def of_logs(nodes):
        return eager(parse(f"(int64 n, float[A] x, float[B] p) => (y) {{ [log] a = Log(x)  {nodes} }}", k=[3]))

    assert_passes(of_logs("b = Add(a, p)  y = ReduceMax(b)"), [0, 1], [0, INF])
    assert "'a' holds an infinity (-inf) at [1]" in str(failure(of_logs("y, at = TopK(a, k)"), [2, 0, 1]))
    assert "'a' holds NaN at [1]" in str(failure(of_logs("y = ReduceSum(a)"), [0, -1]))


def test_a_sequence_map_lets_a_given_infinity_pass(load):
    each = "[each] r = SequenceMap(s) <body = h (float[A] e) => (float[A] q) { [root] q = Sqrt(e) }>"
    session = load(looping(f"s = SequenceConstruct(x, x, p)  {each}  w = SequenceAt(r, i)"))
    assert_passes(session, [1], [INF], n=1)
    assert failure(session, [1], [-1], n=1).node == "solve/body/each/body/root"


@pytest.mark.parametrize(
    ("text", "x", "words"),
    [
        (
            "(seq(float[A]) x) => (y) { y = Identity(x) }",
            [f32(1), f32(1, NAN)],
            r"'y' holds NaN at \[1\] in its item 1",
        ),
        ("(seq(float[A]) x) => (y) { y = ConcatFromSequence<axis = 0>(x) }", [f32(NAN)], "from the sequence 'x'"),
        ("(float[2] x) => (y) { y = Cast<to = 17, saturate = 0>(x) }", [1, 1e9], r"'y' holds NaN at \[1\]"),
        ("(float x) => (y) { y = QuantizeLinear(one, x) }", NAN, "the input 'x' holds NaN"),
    ],
)
def test_no_kind_of_output_hides_a_nan(text, x, words):
    with pytest.raises(cudaep.RunError, match=words):
        eager(parse(text, **CONSTANTS)).run(None, {"x": x}, check_finite=True)


def test_masks_may_be_met_in_any_order():
    model = parse(
        """(int64 n, float[2] x, float[2] p) => (y, z) {
          y, z = Loop(n, , zero, zero) <body = g (int64 i, bool c, u, v) => (c, a, b) {
            a = Gather(x, i)  b = Gather(p, i)
          }>
        }""",
        **CONSTANTS,
    )
    session = cudaep.InferenceSession(model, "cpu")
    assert_passes(session, [INF, 0], [0, INF], n=2)
    assert_passes(session, [0, INF], [INF, 0], n=2)


def test_another_error_after_a_mask_keeps_its_trip(load):
    session = load(looping("a = Gather(p, i)  s = SequenceConstruct(a)  k = Add(i, i)  [pick] w = Gather(p, k)"))
    with pytest.raises(cudaep.RunError) as ordinary:
        session.run(None, {"n": 3, "x": [0], "p": [0, 0, INF]})
    assert str(failure(session, [0], [0, 0, INF], n=3)) == str(ordinary.value)


def test_a_nan_that_does_not_recur_is_still_an_error():
    results = iter([NAN, 0, 0])
    cudaep.kernel("local", "Flaky")(lambda device, x: x + np.float32(next(results)))
    error = failure(eager(looping("w = local.Flaky(v)")), [1], n=1)
    assert "NaN reaches the carried value 'v' in trip 0 of 'solve'. Its origin is unknown" in str(error)
    assert (error.node, error.loop, error.trip) == (None, "solve", 0)


def test_a_nan_is_reported_even_if_there_is_no_memory_to_explain_it():
    body = " ".join(f"a{k + 1} = Neg(a{k})" for k in range(20))
    model = looping(f"a0 = Sub(v, one)  {body}  w = Sqrt(a20)")
    session = cudaep.InferenceSession(model, "cpu", "eager", memory_limit=20_000_000)
    message = str(failure(session, np.full(500_000, 1.25, "f")))
    assert "NaN reaches the carried value 'v' in trip 1 of 'solve'" in message and "memory_limit" in message


def test_a_model_without_loops_is_explained_with_no_more_compiling(monkeypatch):
    model = parse("(int64 n, float[2] x, float[1] p) => (y) { [log] a = Log(x)  y = Add(a, p) }")
    session = cudaep.InferenceSession(model, "cpu")
    for _ in range(2):  # The first run is eager.
        assert_passes(session, [1, 2])
    monkeypatch.delattr(ProgramFiles, "program")
    assert failure(session, [1, -2]).node == "log"


def test_a_dropped_session_is_freed_at_once():
    session = cudaep.InferenceSession(looping(MASKED), "cpu")
    executor = weakref.ref(session._executor)
    gc.disable()
    try:
        with contextlib.suppress(cudaep.RunError):
            session.run(None, {"n": 9, "x": [9, 3.5, 9], "p": [-1, 1, 0]}, check_finite=True)
        del session
        assert executor() is None
    finally:
        gc.enable()


def test_a_sweep_is_replayed_to_the_instance_that_gave_nan(load):
    session = load(looping("a = RandomUniformLike(v)  b = Sub(a, p)  [root] r = Sqrt(b)  w = Add(v, r)"))
    feeds = {"n": 2, "x": [-INF, 0], "p": [[0], [0], [0.9], [0.9]]}
    (y,), seed = cudaep.asnumpy(session.map(None, feeds, "p", seed=1)), session.last_run.seed
    with pytest.raises(cudaep.RunError, match=r"^instance 2: node 'solve/body/root'"):
        session.map(None, feeds, "p", seed=seed, check_finite=True)
    assert_same(session.map(None, feeds | {"p": [[0], [0]]}, "p", seed=seed, check_finite=True), [y[:2]])
    assert (np.isnan(y[2]).any(), session.last_run.trips) == (True, 4)
