"""What is compiled around a node that cannot be, in bodies, branches and top-level graphs."""

import pickle
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import cudaep
from cudaep._cli.benchmark import warm_up
from cudaep._execution import partitioning, program_files
from cudaep._execution.program_cache import ProgramCache
from cudaep._execution.tiering import TRIPS_BEFORE_PARTITIONS
from cudaep._graph import load
from tests.compiler.support import assert_close, count_translations, noise
from tests.session.support import assert_fails, assert_same, parse, run

TRIPS = TRIPS_BEFORE_PARTITIONS + 8
X = noise(4, 4)

CUSTOM = "[odd] m = local.Half(a)"
OBSTACLES = {
    "kernel": CUSTOM,
    "fallback": '[odd] m = com.microsoft.CDist<metric = "sqeuclidean">(a, x)',
    "length": """k = Mod(i, two)  length = Add(k, two)  signal = Unsqueeze(a, last)  [odd] f = DFT(signal, length)
        mean = ReduceMean<keepdims = 0>(f)  m = Mul(a, mean)""",
}


@pytest.fixture(autouse=True)
def kernel_calls(own_registry):
    calls = []
    cudaep.kernel("local", "Half")(lambda device, x: calls.append(1) or device.xp.multiply(x, np.float32(0.5)))
    return calls


@pytest.fixture
def made(monkeypatch):
    """The graphs that have been compiled, without those that the compiler has declined."""
    programs, translate = [], program_files.translate

    def recording(graph, request):
        programs.append((program := translate(graph, request), graph, request))
        return program

    monkeypatch.setattr(program_files, "translate", recording)
    return programs


def chain(first, last):
    """Six nodes."""
    a, b, c, d, e = (f"{last}_{k}" for k in range(5))
    return (
        f"{a} = Sin({first})  {b} = Mul({a}, h)  {c} = Add({b}, h)  {d} = Cos({c})  {e} = Neg({d})  {last} = Tanh({e})"
    )


def model_of(text, **constants):
    model = parse(text, h=np.float32(0.7), two=np.int64(2), front=[0], last=[-1], **constants)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def looping(middle=CUSTOM, **constants):
    text = f"""(int64 n, float[4, 4] x) => (y, rows) {{
      [spin] y, rows = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w, a) {{
        {chain("v", "a")}  {middle}  {chain("m", "w")}
      }}>
    }}"""
    return model_of(text, **constants)


def both(model, device="cpu", **options):
    return [cudaep.InferenceSession(model, device, tier, **options) for tier in ("auto", "eager")]


@pytest.mark.filterwarnings("ignore:cudaep runs com.microsoft.CDist")
@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_a_body_is_compiled_around_its_obstacle(obstacle, device, made):
    session, eager = both(looping(OBSTACLES[obstacle]), device)
    for _ in range(2):
        assert_close(run(session, n=TRIPS, x=X), run(eager, n=TRIPS, x=X))
    assert len(made) == 2
    assert session.last_run.trips == TRIPS
    assert session.last_run.launches < eager.last_run.launches - 8 * TRIPS
    # One wait for each program, and one for what the odd node reads on the host.
    assert session.last_run.host_syncs <= (2 + (obstacle != "kernel")) * TRIPS + 1
    text = session.explain(source=True)
    assert "'spin': partly compiled, because node 'spin/body/odd'" in text
    assert "nodes run in 2 programs" in text
    assert "Generated source of partition 1 of 'spin'" in text


def test_a_few_trips_compile_nothing_until_runs_add_up(made, kernel_calls):
    session, eager = both(looping())
    expected = run(eager, n=5, x=X)
    assert_close(run(session, n=5, x=X), expected)
    assert not made
    assert f"after {TRIPS_BEFORE_PARTITIONS} trips" in session.explain()
    assert_close(warm_up(session, lambda: run(session, n=5, x=X)), expected)
    kernel_calls.clear()
    run(session, n=5, x=X)
    assert (len(made), len(kernel_calls)) == (2, 5)


def test_independent_obstacles_share_a_cut():
    text = f"""(float[4, 4] x) => (y) {{
      {chain("x", "a")}  m = local.Half(a)  {chain("m", "b")}
      {chain("x", "c")}  n = local.Half(c)  {chain("n", "d")}
      y = Add(b, d)
    }}"""
    graph = load(model_of(text)).graph
    cuts = partitioning.cut(graph.nodes, graph.outputs, graph.constants, partitioning.evident_obstacles(graph), ())
    assert [(cut.is_compiled, len(cut.nodes)) for cut in cuts] == [(True, 12), (False, 2), (True, 13)]


def test_weights_stay_constants_when_carried_or_folded(made):
    text = f"""(int64 n, float[4, 4] x) => (y) {{
      y, same = Loop(n, , x, carried) <body = g (int64 i, bool c, v, kept) => (c, w, again) {{
        again = Identity(kept)  turned = Transpose(captured)
        {chain("v", "a")}  m = local.Half(a)
        p = MatMul(m, again)  q = MatMul(p, turned)  {chain("q", "w")}
      }}>
    }}"""
    session, eager = both(model_of(text, carried=noise(4, 40), captured=noise(4, 40)))
    assert_close(run(session, n=TRIPS, x=X), run(eager, n=TRIPS, x=X))
    assert [(program.inputs.count, len(graph.outputs)) for program, graph, _ in made] == [(1, 1), (1, 1)]


def test_a_growing_value_is_compiled_once_and_a_sequence_stays_outside(device, made):
    text = f"""(int64 n, float[4, 4] x) => (y, all) {{
      none = SequenceEmpty()
      y, all = Loop(n, , x, none) <body = g (int64 i, bool c, v, s) => (c, w, t) {{
        longer = Concat<axis = 0>(v, x)  {chain("longer", "a")}  m = local.Half(a)  {chain("m", "w")}
        t = SequenceInsert(s, w)
      }}>
    }}"""
    session, eager = both(model_of(text), device)
    for _ in range(2):
        (y, items), (wanted, wanted_items) = (run(x, n=TRIPS, x=X) for x in (session, eager))
        assert_close([y, *items], [wanted, *wanted_items])
    assert [program.inputs.count for program, *_ in made] == [2, 1]


def test_values_whose_rank_never_settles_stay_eager(made):
    text = f"""(int64 n, float[4, 4] x) => (y, z) {{
      y, z = Loop(n, , x, x) <body = g (int64 i, bool c, v, u) => (c, w, flipped) {{
        {chain("v", "w")}
        odd = Mod(i, two)  is_odd = Cast<to = 9>(odd)  {chain("u", "b")}
        flipped = If(is_odd) <
          then_branch = t () => (flat) {{ flat = Squeeze(b, front) }},
          else_branch = e () => (deep) {{ half = local.Half(b)  deep = Unsqueeze(half, front) }}
        >
      }}>
    }}"""
    session, eager = both(model_of(text))
    assert_close(run(session, n=TRIPS, x=X), run(eager, n=TRIPS, x=X))
    assert [len(graph.nodes) for _, graph, _ in made] == [8]


def test_a_shape_is_compiled_in_until_it_changes(made):
    text = f"""(int64 n, float[4, 4] x, int64[2] shape) => (y) {{
      y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) {{
        m = local.Half(v)  folded = Reshape(m, shape)  soft = Softmax(folded)  a = Reshape(soft, square)
        {chain("a", "w")}
      }}>
    }}"""
    session, eager = both(model_of(text, square=[4, 4]))
    for shape, count in (([2, 8], 1), ([2, 8], 1), ([8, 2], 2), ([1, 16], 2)):
        assert_close(run(session, n=TRIPS, x=X, shape=shape), run(eager, n=TRIPS, x=X, shape=shape))
        assert len(made) == count


def test_errors_name_the_node_and_the_trip_and_limits_hold(device):
    model = looping("b = local.Half(a)  [fetch] k = Gather(table, i)  m = Mul(b, k)", table=noise(TRIPS))
    session = cudaep.InferenceSession(model, device, memory_limit=1 << 23)
    assert_fails(lambda: run(session, n=TRIPS + 1, x=X), "'spin/body/fetch'", f"trip {TRIPS} of 'spin'")
    assert_fails(lambda: session.run(None, {"n": 9, "x": X}, max_trips=7), "trip 7 of 'spin'", "max_trips=7")
    run(session, n=3, x=X)
    assert "partly compiled" in session.explain()


def test_a_cancellation_and_the_memory_limit_end_a_partitioned_loop(kernel_calls):
    text = f"""(int64 n, float[?, 4] x) => (y, rows) {{
      y, rows = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w, w) {{ m = local.Half(v)  {chain("m", "w")} }}>
    }}"""
    session = cudaep.InferenceSession(model_of(text), "cpu", memory_limit=1 << 21)
    assert_fails(lambda: run(session, n=10**6, x=noise(1024, 4)), "memory_limit", "trip 12")
    assert len(kernel_calls) > TRIPS
    cudaep.kernel("local", "Half")(lambda _, x: kernel_calls.append(1) or (len(kernel_calls) < TRIPS or stop(), x)[1])
    session = cudaep.InferenceSession(model_of(text), "cpu")
    stop = session.cancel
    kernel_calls.clear()
    assert_fails(lambda: run(session, n=10**6, x=X), "cancelled", f"trip {TRIPS - 1}")


def test_draws_steps_and_checks_are_those_of_the_eager_tier():
    session, eager = both(looping("b = local.Half(a)  r = RandomUniformLike<seed = 1.0>(h)  m = Add(b, r)"))
    feeds = {"n": TRIPS, "x": X}
    assert_close(run(session, **feeds), run(eager, **feeds))
    for ours, theirs in zip(*(list(x.steps(feeds, 3, ["a_2"])) for x in (session, eager)), strict=True):
        assert (ours.trip, list(ours.values)) == (theirs.trip, ["v", "a_2"])
        assert_close(list(ours.values.values()), list(theirs.values.values()))
    kinds = {row.kind for row in session.profile(feeds).rows if row.loop == "spin" and row.calls == TRIPS}
    assert {"node", "stage"} <= kinds
    assert "stage" in {row.kind for row in pickle.loads(pickle.dumps(session)).profile(feeds).rows}

    late = "b = local.Half(a)  at = Cast<to = 1>(i)  left = Sub(end, at)  [root] r = Sqrt(left)  m = Add(b, r)"
    session = cudaep.InferenceSession(looping(late, end=np.float32(TRIPS - 2)), "cpu")
    assert_fails(lambda: session.run(None, feeds, check_finite=True), "'spin/body/root'", f"trip {TRIPS - 1}", "NaN")


def branching():
    text = f"""(bool c, float[N, 4] x) => (y) {{
      {chain("x", "before")}
      [choose] y = If(c) <
        then_branch = t () => (w) {{ {chain("before", "a")}  {CUSTOM}  {chain("m", "w")} }},
        else_branch = e () => (u) {{ u = Neg(before) }}
      >
    }}"""
    return model_of(text)


def test_a_top_level_graph_and_its_branch_are_cut_in_the_second_run(made):
    session, eager = both(branching())
    for rows, count in ((5, 0), (6, 3), (7, 3)):
        assert_close(run(session, c=True, x=noise(rows, 4)), run(eager, c=True, x=noise(rows, 4)))
        assert len(made) == count
    assert "12 of 13 nodes in the then_branch of 'choose' run in 2 programs" in session.explain()


def test_obstacles_that_only_tracing_finds_are_all_found_in_one_run(made):
    layers = [
        f"{chain(f'x{k}', f'a{k}')}  f{k} = DFT(a{k}, length)  s{k} = ReduceMean(f{k})  x{k + 1} = Add(a{k}, s{k})"
        for k in range(3)
    ]
    model = model_of(f"(float[4, 2] x0, int64 length) => (y) {{ {'  '.join(layers)}  {chain('x3', 'y')} }}")
    session, eager = both(model)
    for length, count in ((4, 0), (2, 4), (4, 4)):
        feeds = {"x0": noise(4, 2), "length": length}
        assert_close(run(session, **feeds), run(eager, **feeds))
        assert len(made) == count
    assert session.explain().count("(DFT): it ") == 3


def test_the_partitions_together_leave_half_of_a_timeout_to_the_run(monkeypatch):
    layers = [f"m{k} = local.Half(x{k})  {chain(f'm{k}', f'x{k + 1}')}" for k in range(4)]
    session, eager = both(model_of(f"(float[4, 4] x0) => (x4) {{ {'  '.join(layers)} }}"))
    clock, translate = SimpleNamespace(now=0), program_files.translate

    def slow(graph, request):
        if isinstance(graph, partitioning.Partition):
            clock.now += 20
        return translate(graph, request)

    monkeypatch.setattr(program_files, "translate", slow)
    monkeypatch.setattr("cudaep._execution.run.time", SimpleNamespace(monotonic=lambda: clock.now))
    for _ in range(3):
        assert_close(session.run(None, {"x0": X}, timeout=70), run(eager, x0=X))
    assert "run in 1 program" in session.explain()


def test_steady_trips_look_no_program_up_and_other_shapes_and_faults_do(monkeypatch):
    text = f"""(int64 n, float[?, 4] x) => (y) {{
      y = Loop(n, , x) <body = g (int64 i, bool c, v) => (d, w) {{
        d = Identity(c)  {chain("v", "a")}  m = local.Half(a)  [fetch] k = Gather(table, i)  b = Mul(m, k)
        {chain("b", "w")}
      }}>
    }}"""
    session, eager = both(model_of(text, table=noise(TRIPS)))
    looks, find = [], ProgramCache.find
    monkeypatch.setattr(ProgramCache, "find", lambda *x, **named: looks.append(x[1]) or find(*x, **named))
    run(session, n=TRIPS, x=X)
    assert_fails(lambda: run(session, n=TRIPS + 1, x=X), "/fetch'", f"trip {TRIPS}")
    for x, count in ((X, 2), (-X, 0), (X[:3], 2 * TRIPS + 2)):
        looks.clear()
        assert_close(run(session, n=TRIPS, x=x), run(eager, n=TRIPS, x=x))
        assert sum(isinstance(unit, partitioning.Partition) for unit in looks) == count


def test_a_reason_leads_to_the_node_that_holds_it():
    graph = load(branching()).graph
    for path in ("choose", "choose/then_branch/odd", "choose/then_branch/odd/Add#3"):
        assert partitioning.culprit(graph.nodes, f"node '{path}' (Add): no") is graph.nodes[-1]
    assert partitioning.culprit(graph.nodes, "node 'chooser' (Add): no") is None


def test_the_compiled_tier_warns_once_of_what_it_runs_eagerly(monkeypatch):
    session, translations = cudaep.InferenceSession(branching(), "cpu", "compiled"), count_translations(monkeypatch)
    with pytest.warns(RuntimeWarning, match="tier='compiled'.*'choose/then_branch/odd'.*Python function") as caught:
        first, second = run(session, c=True, x=X), run(session, c=True, x=X)
    assert_same(first, second)
    assert (len(caught), len(translations)) == (1, 1 + 3)


def test_the_compiled_tier_still_refuses_a_loop(recwarn):
    session = cudaep.InferenceSession(looping(), "cpu", "compiled")
    assert_fails(lambda: run(session, n=TRIPS, x=X), "'spin' cannot be compiled", "'spin/body/odd'")
    assert not recwarn
