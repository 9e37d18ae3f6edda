"""The three launch strategies, counted on the simulator and compiled by NVRTC."""

import dataclasses
import uuid

import ml_dtypes
import numpy as np
import pytest

import cudaep
from bench import workloads
from cudaep._compiler.emit.cuda import barriers
from cudaep._devices import CudaDevice, Kernel, sim
from cudaep._devices.cuda import nvrtc
from cudaep._errors import DeviceError
from cudaep._execution import LAUNCHES, program_cache
from cudaep._execution.compiled import self_test, staged
from tests.compiler.support import assert_agrees, assert_close, noise, planned, translated, without_rows
from tests.devices.ptxas import assert_fits
from tests.session.support import FOREVER, assert_fails, assert_same, parse, run


def _session(model, launch, tier="compiled"):
    return cudaep.InferenceSession(model, device="sim", tier=tier, launch=launch)


def _while_loop(size):
    return parse(
        f"""(float[{size}] first, float limit) => (float[{size}] last, float[T] tops) <bool yes = {{1}}> {{
          last, tops = Loop(forever, yes, first) <body = g (int64 i, bool c, old) => (go, new, top) {{
            new = Add(old, one)  top = ReduceMax<keepdims = 0>(new)  go = Less(top, limit)
          }}>
        }}""",
        forever=FOREVER,
        one=np.float32(1),
    )


def _unary_loop(size, op="Sin"):
    return parse(
        f"""(int64 n, float[{size}] first) => (float[{size}] last) {{
          last = Loop(n, , first) <body = g (int64 i, bool c, old) => (c, new) {{ new = {op}(old) }}>
        }}"""
    )


def _run_while(session, size, trips):
    last, tops = run(session, first=np.zeros(size, np.float32), limit=float(trips))
    assert_same([last, tops], [np.full(size, trips, np.float32), np.arange(1, trips + 1, dtype=np.float32)])


@pytest.mark.parametrize("launch", ["block", "grid"])
def test_a_thousand_trips_of_a_while_loop_need_the_host_once(launch):
    session = _session(_while_loop(2000), launch)
    _run_while(session, 2000, 1000)
    assert session.last_run.trips == 1000
    assert session.last_run.launches <= 3
    assert session.last_run.host_syncs == 1


def test_a_staged_trip_allocates_nothing_and_waits_once_for_its_condition():
    session, costs = _session(_while_loop(2000), "staged"), []
    for trips in (200, 100, 200):
        with sim.record() as log:
            _run_while(session, 2000, trips)
        costs.append((len(log.allocations), session.last_run.host_syncs - trips, session.last_run.launches))
    assert costs[1][:2] == costs[2][:2]
    assert costs[2][1] <= 1
    assert costs[2][2] - costs[1][2] <= 3 * 100


def test_a_staged_counted_loop_never_waits_on_a_trip():
    workload, waits = workloads.greedy_decoder(24, 32, 2, 50), []
    counted = workloads.gru_cell(40, 16)
    session = _session(counted.model, "staged")
    assert_agrees(session, counted.model, counted.feeds)
    assert session.last_run.host_syncs <= 1
    for tier in ("eager", "compiled"):
        session = _session(workload.model, "staged", tier)
        session.run(None, workload.feeds)
        waits.append(session.last_run.host_syncs)
    assert waits[1] <= waits[0] + 1


@pytest.mark.parametrize("has_blas", [True, False])
def test_a_large_staged_product_goes_to_cublas_if_it_is_there(has_blas, monkeypatch):
    model = parse(
        """(int64 n, float[70,130] first, float[130,130] w) => (float[70,130] last) {
          last = Loop(n, , first) <body = g (int64 i, bool c, old) => (c, new) { p = MatMul(old, w)  new = Tanh(p) }>
        }"""
    )
    monkeypatch.setattr(CudaDevice, "has_blas", has_blas)
    session, feeds = _session(model, "staged"), {"n": 3, "first": noise(70, 130), "w": noise(130, 130) / 10}
    assert_agrees(session, model, feeds)
    with sim.record() as log:
        session.run(None, feeds)
    assert sum("gemm" in name.lower() for name in log.launches) == 3 * has_blas


def _trip_of(source):
    start = source.rindex("for (;;)")
    return source[start : source.index("\n  }\n", start)]


def test_threads_that_keep_to_their_own_elements_never_wait():
    for launch in ("block", "grid"):
        program = translated(_unary_loop(5000), {"n": 3, "first": noise(5000)}, launch)
        assert "BARRIER" not in _trip_of(program.source)
    stencil = workloads.heat_stencil(3, 200)
    assert "FULL_BARRIER" in _trip_of(translated(stencil.model, stencil.feeds, "grid").source)


@pytest.mark.parametrize("launch", ["block", "grid"])
def test_the_trial_notices_missing_barriers(launch, untried, monkeypatch):
    monkeypatch.setattr(barriers, "place", lambda *_, **__: {})
    with pytest.raises(cudaep.Error, match=f"launch strategy '{launch}'.*trial loop"):
        run(_session(_unary_loop(9), launch), n=1, first=noise(9))


def test_one_block_keeps_small_state_and_weights_in_shared_memory():
    workload = workloads.greedy_decoder(8, 16, 2, 30)
    memory = planned(workload.model, workload.feeds, "block").memory
    assert {buffer.kind for buffer in memory.shared} >= {"temporary", "constant"}


def test_the_strategy_follows_the_sizes():
    def chosen(workload):
        return planned(workload.model, workload.feeds, *LAUNCHES, multiprocessors=132).strategy

    product = parse(
        """(int64 n, float[1024,1024] first) => (last) {
          last = Loop(n, , first) <body = g (int64 i, bool c, old) => (c, new) { new = MatMul(old, old) }>
        }"""
    )
    large = workloads.Workload(product, {"n": np.array(9), "first": noise(1024, 1024)}, {})
    assert list(map(chosen, [workloads.gru_cell(9, 64), workloads.heat_stencil(9, 1024), large])) == list(LAUNCHES)


def test_a_heavy_body_gets_fewer_trips_in_its_first_launch():
    def trips_until_heard(size, op):
        session = cudaep.InferenceSession(_unary_loop(size, op), device="cpu", tier="compiled")
        run(session, n=0, first=np.zeros(size, np.float32))
        with pytest.raises(cudaep.Error, match="timeout"):
            session.run(None, {"n": FOREVER, "first": np.zeros(size, np.float32)}, timeout=0)
        return session.last_run.trips

    assert trips_until_heard(1_000_000, "Softmax") < 100 < 4096 == trips_until_heard(100, "Softmax")
    # Independent rows finish their time slice.
    assert trips_until_heard(1_000_000, "Sin") < 100 < trips_until_heard(100, "Sin") < 1_000_000


@pytest.mark.parametrize("launch", LAUNCHES)
@pytest.mark.parametrize("name", workloads.SMALL_BODIES + workloads.OVERHEADS)
def test_benchmark_kernels_spill_nothing_and_bypass_no_cache(name, launch):
    workload = workloads.WORKLOADS[name]()
    source = translated(workload.model, workload.feeds, launch).source
    assert_fits(source, max_spill_bytes=0)
    assert b"ld.global.nc" not in nvrtc.compile_image(source, "compute_80")


@without_rows()
def test_a_long_elementwise_stage_moves_sixteen_bytes_at_a_time():
    program = translated(_unary_loop(1 << 20), {"n": 3, "first": noise(1 << 20)}, "staged")
    ptx = nvrtc.compile_image(program.source, "compute_80")
    assert b"ld.global.v4" in ptx and b"st.global.v4" in ptx


@pytest.fixture
def untried(monkeypatch):
    """A GPU that no strategy has been tried on."""
    describe, identity = sim.SimRuntime.describe, uuid.uuid4().hex
    monkeypatch.setattr(
        sim.SimRuntime, "describe", lambda runtime: dataclasses.replace(describe(runtime), identity=identity)
    )
    monkeypatch.setattr(program_cache, "_warned", set())


def test_a_verdict_outlives_the_process(untried, monkeypatch):
    def launches():
        with sim.record() as log:
            run(session := _session(_unary_loop(9), "block"), n=1, first=noise(9))
        assert session.last_run.launches == 1
        return log.launches.count("cudaep_program")

    assert launches() > 1
    monkeypatch.setattr(self_test, "_passed", set())
    assert launches() == 1


def _wrong_answers(monkeypatch):
    monkeypatch.setattr(
        barriers, "place", lambda *_, one_block, place=barriers.place: {} if one_block else place(*_, one_block)
    )


def _refused_source(monkeypatch):
    load_source = sim.SimRuntime.load
    broken = lambda source: source.replace("#define LAUNCH_BLOCK 1", "#error refused")  # noqa: E731
    monkeypatch.setattr(
        sim.SimRuntime, "load", lambda runtime, source, names: load_source(runtime, broken(source), names)
    )


def _failed_launch(monkeypatch):
    run(_session(_unary_loop(9), "block"), n=1, first=noise(9))
    launch = Kernel.__call__

    def failing(kernel, blocks, arguments, cooperative=False):
        if kernel.name == "cudaep_program" and not cooperative:
            raise DeviceError("sim: the launch failed")
        launch(kernel, blocks, arguments, cooperative)

    monkeypatch.setattr(Kernel, "__call__", failing)


@pytest.mark.parametrize("break_block", [_wrong_answers, _refused_source, _failed_launch])
def test_auto_warns_and_takes_the_next_strategy(untried, break_block, monkeypatch):
    break_block(monkeypatch)
    session, first = _session(_unary_loop(9), "auto", "auto"), noise(9)
    with pytest.warns(RuntimeWarning, match="will not use the launch strategy 'block'"):
        assert_close(run(session, n=2, first=first), [np.sin(np.sin(first))])
    assert "cooperative grid" in session.explain()
    assert session.last_run.trips == 2
    with pytest.raises(cudaep.Error, match="launch strategy 'block' cannot be used"):
        run(_session(_unary_loop(9), "block", "auto"), n=2, first=first)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_failed_launch_is_not_repeated_if_it_may_have_changed_a_feed(untried, monkeypatch, in_place):
    _failed_launch(monkeypatch)
    session, first = _session(_unary_loop(9), "auto", "auto"), sim.asarray(noise(9))
    last = first if in_place else sim.asarray(noise(9))
    with pytest.warns(RuntimeWarning, match="will not use the launch strategy 'block'"):
        if in_place:
            assert_fails(lambda: session.run(None, {"n": 1, "first": first}, out={"last": last}), "launch failed")
        session.run(None, {"n": 1, "first": first}, out={"last": last})
    assert_close([last], [np.sin(noise(9))])


def test_a_strategy_that_the_device_lacks_is_refused(monkeypatch):
    with pytest.raises(cudaep.Error, match=r"launch='grid'.*cpu"):
        cudaep.InferenceSession(_unary_loop(9), device="cpu", launch="grid")
    with pytest.raises(cudaep.Error, match=r"launch.*'staged'.*'graph'"):
        _session(_unary_loop(9), "graph")
    describe = sim.SimRuntime.describe
    monkeypatch.setattr(
        sim.SimRuntime, "describe", lambda r: dataclasses.replace(describe(r), supports_cooperative=False)
    )
    with pytest.raises(cudaep.Error, match="cooperative"):
        _session(_unary_loop(9), "grid")


@pytest.mark.parametrize(("launch", "tier"), [*((launch, "auto") for launch in LAUNCHES), ("auto", "eager")])
def test_running_out_of_memory_leaves_the_session_usable(launch, tier, monkeypatch):
    runtime = sim.SimRuntime
    monkeypatch.setattr(sim, "SimRuntime", lambda **options: runtime(memory_limit=6 << 20, **options))
    model = parse(
        """(int64 n, float[1,20000] row) => (float[T,20000] all) {
          all = Loop(n, , row) <body = g (int64 i, bool c, old) => (c, new) { new = Concat<axis = 0>(old, row) }>
        }"""
    )
    session, row = _session(model, launch, tier), noise(1, 20000)
    with pytest.raises(cudaep.Error, match=r"cannot allocate|out of memory"):
        run(session, n=1000, row=row)
    assert_same(run(session, n=2, row=row), [np.tile(row, (3, 1))])


def test_a_fault_ends_a_staged_loop_that_never_waits(monkeypatch):
    monkeypatch.setattr(staged, "_TRIPS_PER_LOOK", 16)
    text = """(int64 n, float[4] table, float x) => (y) {
      y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) {
        k = Cast <to = 7> (v)
        [fetch] step = Gather(table, k)
        w = Add(v, step)
      }>
    }"""
    session = cudaep.InferenceSession(parse(text), "sim", "compiled", launch="staged")
    feeds = {"n": FOREVER, "table": [1.0] * 4, "x": 0.0}
    assert_fails(lambda: session.run(None, feeds, max_trips=100), "fetch' (Gather)", "trip 4")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_half_precision_counter_on_the_host_reaches_staged_kernels(dtype):
    text = """(x) => (count, y) {
      count, y = Loop("", yes, zero, x) <body = g (int64 i, bool c, h, v) => (more, h1, w) {
        h1 = Add(h, one)
        more = Less(h1, three)
        w = Add(v, h)
      }>
    }"""
    zero, one, three = (np.array(k, dtype) for k in (0, 1, 3))
    model = parse(text, yes=True, zero=zero, one=one, three=three)
    session = cudaep.InferenceSession(model, "sim", "compiled", launch="staged")
    assert_same(run(session, x=np.ones(3, dtype)), [three, np.full(3, 4, dtype)])
