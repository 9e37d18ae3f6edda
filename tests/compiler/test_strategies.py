"""A strategy for each loop: the choice, the counts behind it, and programs that are several kernels."""

import re

import numpy as np
import pytest

import cudaep
from bench import workloads
from cudaep._compiler import strategies, translate
from cudaep._compiler.emit.cuda import prices
from cudaep._compiler.lower import costs
from cudaep._devices import sim
from cudaep._execution import LAUNCHES
from tests.compiler.support import STOP_EVERYWHERE, assert_agrees, by_onnxruntime, noise, request
from tests.session.support import assert_fails, assert_same, parse, run


def _of(workload, *offered, **machine):
    program = translate(*request(workload.model, workload.feeds, offered or LAUNCHES, **machine))
    (loop,) = program.loops.values()
    return program, loop


def test_the_work_before_a_loop_does_not_decide_its_strategy():
    program, loop = _of(workloads.gru_cell(500, 96))
    assert [x.strategy for x in program.code.entries] == ["grid", "block"]
    assert (loop.strategy, loop.trip.grid_barriers, loop.trip.blocks) == ("block", 0, 1)


def test_a_tiny_model_is_one_launch():
    program, _ = _of(workloads.gru_cell(20, 16))
    assert [(x.strategy, x.blocks) for x in program.code.entries] == [("block", 1)]


@pytest.mark.parametrize(("shared_bytes", "fit"), [(227 * 1024, True), (99 * 1024, False)])
def test_weights_lie_in_as_much_shared_memory_as_the_device_has(shared_bytes, fit):
    program, _ = _of(workloads.gru_cell(500, 128), "block", shared_bytes=shared_bytes)
    used = max(x.shape.shared_bytes for x in program.code.entries)
    assert used < shared_bytes
    assert (used > 3 * 128 * 128 * 4) == fit


@pytest.mark.parametrize("strategy", ["block", "grid"])
@pytest.mark.parametrize("name", ["gru_cell", "heat_stencil", "selective_scan", "greedy_decoder"])
def test_the_barriers_that_are_priced_are_those_in_the_source(name, strategy):
    program, loop = _of(workloads.WORKLOADS[name](), strategy)
    (source,) = (x for x in program.kernels.values() if "for (;;)" in x[x.rindex("__global__") :])
    start = source.rindex("for (;;)")
    trip = source[start : source.index("\n  }\n", start)]
    grid_sums = [x for x in re.findall(r"OUTLINE \w+ (stage_\w+)(.*?)\n}", source, re.DOTALL) if "grid_total(" in x[1]]
    placed = trip.count("FULL_BARRIER") + sum(trip.count(name) for name, _ in grid_sums)
    assert loop.trip.grid_barriers == (placed if strategy == "grid" else 0)
    assert loop.trip.block_barriers >= len(re.findall(r"\bBARRIER", trip))
    assert loop.trip.cycles >= loop.trip.grid_barriers * costs.GPU.grid_barrier + loop.trip.steps


def _serial(size):
    """A scatter that multiplies has no atomic, and takes its updates one after another."""
    text = f"""(int64 n, float[8] x, int64[{size}] at, float[{size}] by) => (y) {{
      y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) {{
        u = ScatterElements<reduction = "mul">(v, at, by)  m = ReduceMax(u)  w = Div(u, m)
      }}>
    }}"""
    return parse(text), {"n": 9, "x": noise(8), "at": np.zeros(size, np.int64), "by": noise(size)}


@pytest.mark.parametrize("strategy", ["c", "block", "grid"])
def test_what_stays_serial_is_charged_by_its_length(strategy):
    program = translate(*request(*_serial(1_000_000), [strategy]))
    assert max(map(int, re.findall(r"cycles -= (\d+);", program.source))) >= 1_000_000
    assert strategy == "c" or program.loops["Loop#0"].trip.steps >= 1_000_000


def _chain():
    """Wide work before, between and after a small loop and a wide one, with a growing value that crosses them all."""
    text = """(int64 n, float[64,96] x, float[96,96] m, int64 at, int64[0] none) => (y, log2) {
      a = MatMul(x, m)  first = ReduceMean<keepdims = 0>(a, zero)
      [small] s, log1 = Loop(n, , first, none) <body = g (int64 i, bool c, v, t) => (c, w, t2) {
        k = Add(i, at)  [pick] r = Gather(turn, k)  u = Gather(v, turn)  w = Sin(u)
        item = Unsqueeze(r, zero)  t2 = Concat<axis = 0>(t, item)
      }>
      b = Add(a, s)
      [wide] e, log2 = Loop(n, , b, log1) <body = h (int64 j, bool d, p, t3) => (d, q, t4) {
        top = ReduceMax(p)  o = Sub(p, top)  z = Gather<axis = 1>(o, turn)  q = Cos(z)
        next = Unsqueeze(j, zero)  t4 = Concat<axis = 0>(t3, next)
      }>
      tall = Tile(e, many)  bent = Tanh(tall)  y = ReduceSum(bent, zero)
    }"""
    model = parse(text, zero=[0], turn=np.roll(np.arange(96), 1), many=[3, 1])
    return model, {"n": 3, "x": noise(64, 96), "m": noise(96, 96) / 9, "at": 0, "none": np.zeros(0, np.int64)}


@pytest.fixture
def cheap_launches(monkeypatch):
    """Prices at which even a model that the simulator runs quickly is several kernels."""
    monkeypatch.setattr(strategies, "GPU", costs.GPU._replace(launch=1))
    monkeypatch.setattr(prices, "GPU", costs.GPU._replace(grid_barrier=300))


def test_kernels_hand_over_to_each_other_with_one_wait(cheap_launches, monkeypatch):
    model, feeds = _chain()
    session = cudaep.InferenceSession(model, "sim", "compiled")
    assert_agrees(session, model, feeds)
    with sim.record() as log:
        straight = run(session, **feeds)
    (program,) = session._executor.programs.decisions().values()
    assert {path: x.strategy for path, x in program.loops.items()} == {"small": "block", "wide": "grid"}
    assert [x for x in log.launches if "program" in x] == [x.name for x in program.code.entries]
    assert (len(program.code.entries) >= 3, session.last_run.host_syncs, session.last_run.trips) == (True, 1, 6)
    assert_fails(lambda: run(session, **feeds | {"at": 94}), "pick' (Gather)", "trip 2")
    assert_fails(lambda: session.run(None, feeds, max_trips=4), "trip 1 of 'wide'", "max_trips=4")
    monkeypatch.setenv("CUDAEP_SIM_ORDER", "descending")
    halting = cudaep.InferenceSession(model, "sim", "compiled")
    halting._executor.programs.limits = STOP_EVERYWHERE
    assert_same(run(halting, **feeds), straight)


@pytest.mark.parametrize("has_blas", [True, False])
def test_a_large_product_before_a_persistent_loop_goes_to_cublas(has_blas, monkeypatch):
    runtime = sim.SimRuntime
    monkeypatch.setattr(sim, "SimRuntime", lambda **options: runtime(has_blas=has_blas, **options))
    model = parse(
        """(int64 n, float[192,192] x) => (y) {
          a = MatMul(x, x)  first = Gather(a, at)
          y = Loop(n, , first) <body = g (int64 i, bool c, v) => (c, w) { u = Softmax(v)  w = Add(u, v) }>
        }""",
        at=np.arange(3),
    )
    feeds = {"n": 5, "x": noise(192, 192) / 9}
    session = cudaep.InferenceSession(model, "sim", "compiled")
    session.run(None, feeds)
    with sim.record() as log:
        found = run(session, **feeds)
    np.testing.assert_allclose(found[0], by_onnxruntime(model, feeds)[0], atol=1e-5)
    assert log.launches.count("cublas.gemm") == has_blas
    assert not any(name.startswith("kernel_") for name in log.launches)


def _normalised(size):
    """Two wide products, with a LayerNorm, a Softmax and a swap of small values between them."""
    text = f"""(int64 n, float[{size}] x, float[{size}] y) => (p, q, tops) {{
      p, q, tops = Loop(n, , x, y) <body = g (int64 i, bool c, u, v) => (c, w, u, top) {{
        normal = LayerNormalization(u, scale)  wide = MatMul(normal, up)  likely = Softmax(wide)
        narrow = MatMul(likely, down)  w = Add(narrow, v)  top = ReduceMax(w)
      }}>
    }}"""
    model = parse(text, scale=noise(size), up=noise(size, 3 * size) / 9, down=noise(3 * size, size))
    return model, {"n": 3, "x": noise(size), "y": noise(size)[::-1].copy()}


def test_every_block_normalises_for_itself(monkeypatch):
    (loop,) = translate(*request(*_normalised(384), ["grid"])).loops.values()
    assert (loop.trip.grid_barriers, loop.trip.blocks) == (2, 132)
    model, feeds = _normalised(80)
    straight = cudaep.InferenceSession(model, "sim", "compiled", launch="grid")
    assert_agrees(straight, model, feeds)
    assert "2 grid barriers" in straight.explain()
    monkeypatch.setenv("CUDAEP_SIM_ORDER", "descending")
    halting = cudaep.InferenceSession(model, "sim", "compiled", launch="grid")
    halting._executor.programs.limits = STOP_EVERYWHERE
    assert_same(run(halting, **feeds), run(straight, **feeds))


def test_a_block_has_as_many_threads_as_its_loop_can_use():
    text = """(int64 n, float[128,128] k, float[128] x) => (y) {
      y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) {
        d = Sub(k, v)  e = Exp(d)  t = ReduceSum<keepdims = 0>(e, across)  w = Log(t)
      }>
    }"""
    model, feeds = parse(text, across=[1]), {"n": 2, "k": noise(128, 128), "x": noise(128)}
    session = cudaep.InferenceSession(model, "sim", "compiled", launch="block")
    assert_agrees(session, model, feeds)
    (program,) = session._executor.programs.decisions().values()
    assert [(x.threads, x.shared_bytes > feeds["k"].nbytes) for x in program.code.entries] == [(1024, True)]


@pytest.mark.parametrize("order", ["ascending", "descending"])
def test_a_loop_fills_shared_memory_only_once_the_one_before_has_left_it(order, monkeypatch):
    monkeypatch.setenv("CUDAEP_SIM_ORDER", order)
    body = "<body = g (int64 i, bool c, v) => (c, w) {{ k = Mod(i, size)  u = Gather({}, k)  w = Add(u, v) }}>"
    text = f"""(int64 n) => (a, b) {{
        a = Loop(n, , zero) {body.format("first")}  b = Loop(n, , a) {body.format("second")} }}"""
    first = np.arange(40, dtype=np.float32)
    model = parse(text, zero=first[0], first=first, second=-3 * first, size=40)
    found = run(cudaep.InferenceSession(model, "sim", "compiled", launch="block"), n=40)
    assert_same(found, [np.float32(780), np.float32(-1560)])
