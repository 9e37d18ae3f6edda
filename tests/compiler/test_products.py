"""Products on CUDA: their results in every layout, and how they are divided among blocks."""

import re

import ml_dtypes
import numpy as np
import pytest

import cudaep
from bench import workloads
from cudaep._compiler import pipeline
from cudaep._compiler.lower import matrix_vector
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.residency import Resident
from cudaep._compiler.trace import products
from cudaep._devices import sim
from tests.compiler.support import (
    H100,
    STOP_EVERYWHERE,
    assert_agrees,
    assert_close,
    by_onnxruntime,
    in_loops,
    noise,
    request,
)
from tests.devices.ptxas import assert_fits
from tests.session.support import parse

TYPE_NAMES = {"float32": "float", "float64": "double"}


def _trip(program):
    (loop,) = program.loops.values()
    return loop.trip


def _sessions(monkeypatch, model, launch, multiprocessors=5):
    """A session for each order of the simulator's threads."""
    runtime = sim.SimRuntime
    for order in ("ascending", "descending"):
        monkeypatch.setattr(sim, "SimRuntime", lambda order=order, **given: runtime(order, multiprocessors, **given))
        yield cudaep.InferenceSession(model, "sim", "compiled", launch=launch)


def _declared(x, name):
    return f"{TYPE_NAMES.get(x.dtype.name, x.dtype.name)}[{','.join(map(str, x.shape))}] {name}"


def _layer(x, w, body="u = MatMul(v, w)", **constants):
    """A loop that applies `body` to its state `v`, and its feeds."""
    text = f"""(int64 n, {_declared(x, "x")}) => (y) {{
      y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, u) {{ {body} }}>
    }}"""
    return parse(text, w=w, **constants), {"n": np.array(2), "x": x}


def _whole_numbers(*shape, dtype):
    """Factors whose sums are exact in any order."""
    most = 2**30 if dtype == np.int32 else 3
    return np.random.default_rng(shape).integers(-most, most, shape).astype(dtype)


SHAPES = [
    # The batch, the rows, the depth, the columns, the type, and whether the matrix is transposed and is a feed.
    ((), 1, 96, 200, np.float32, False, False),
    ((), 7, 67, 131, np.float32, False, True),
    ((), 13, 72, 45, np.float16, True, False),
    ((3,), 2, 40, 24, np.float64, False, False),
    ((), 3, 50, 44, np.int32, True, True),
    ((), 2, 2100, 8, np.float32, False, False),
    ((), 70, 300, 37, np.float32, True, True),
]


@pytest.mark.parametrize("launch", ["block", "grid"])
def test_every_layout_is_exact_in_both_orders(launch, monkeypatch):
    inputs, lines, constants, feeds, expected = [], [], {}, {"n": 2}, []
    for k, (batch, rows, depth, columns, dtype, is_transposed, is_fed) in enumerate(SHAPES):
        x, w = _whole_numbers(*batch, rows, depth, dtype=dtype), _whole_numbers(*batch, depth, columns, dtype=dtype)
        product = (x.astype(np.int64) @ w.astype(np.int64)).astype(dtype)
        expected.append(np.stack([product, -product]))
        feeds[f"x{k}"], (feeds if is_fed else constants)[f"w{k}"] = x, w.T.copy() if is_transposed else w
        inputs += [_declared(feeds[name], name) for name in (f"x{k}", f"w{k}") if name in feeds]
        matrix = f"m{k} = {'Transpose' if is_transposed else 'Identity'}(w{k})"
        lines.append(f"{matrix}  y{k} = MatMul(v{k}, m{k})  u{k} = Neg(v{k})")
    xs, vs, us, ys, ends, rows = (", ".join(f"{x}{k}" for k in range(len(SHAPES))) for x in "xvuyer")
    model = parse(
        f"""(int64 n, {", ".join(inputs)}) => ({rows}) {{
          {ends}, {rows} = Loop(n, , {xs}) <body = g (int64 i, bool c, {vs}) => (c, {us}, {ys}) {{ {" ".join(lines)} }}>
        }}""",
        **constants,
    )
    for session in _sessions(monkeypatch, model, launch):
        assert_close(session.run(None, feeds), expected, 0)


def test_sizes_that_are_known_only_at_run_time():
    model = parse("(float[R,K] x, float[K,N] w) => (y) { y = MatMul(x, w) }")
    session = cudaep.InferenceSession(model, "sim", "compiled", launch="grid")
    for rows, depth, columns in [(2, 40, 90), (3, 50, 100), (20, 700, 7), (1, 1, 1), (2, 0, 5), (0, 9, 300)]:
        x, w = (_whole_numbers(*shape, dtype=np.float32) for shape in ((rows, depth), (depth, columns)))
        assert_close(session.run(None, {"x": x, "w": w}), [x @ w], 0)


def test_an_infinity_reaches_only_its_own_outputs():
    x, w = noise(3, 67), noise(67, 67)
    x[2, 66] = w[66, 66] = w[0, 3] = np.inf
    model, feeds = _layer(x, w)
    session = cudaep.InferenceSession(model, "sim", "compiled", launch="grid")
    with np.errstate(invalid="ignore"):
        assert_close(session.run(None, feeds | {"n": 1}), [x @ w])


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 20001, 8), (16, 1000, 16)])
def test_a_deep_product_is_split_and_does_not_depend_on_the_order_of_threads(rows, depth, columns, monkeypatch):
    x, w = noise(rows, depth), noise(depth, columns) / 32
    model, feeds = parse(f"({_declared(x, 'x')}) => (y) {{ y = MatMul(x, w) }}", w=w), {"x": x}
    sessions = list(_sessions(monkeypatch, model, "grid", multiprocessors=12))
    first, second = (cudaep.asnumpy(session.run(None, feeds)) for session in sessions)
    assert_close(first, [x @ w])
    assert_close(first, second, 0)
    lowered = pipeline.planned(*request(model, feeds, ["grid"])).lowered
    parts = [x for x in s.every(lowered.block) if isinstance(x, s.Stage) and x.reduction and x.reduction.is_product]
    assert max(x.extents[x.reduction.axes[0]] for x in parts) <= depth // 4


def test_every_weight_of_a_wide_decoder_is_spread_over_all_multiprocessors():
    workload = workloads.greedy_decoder(8, 768, 12, 1024)
    planned = pipeline.planned(*request(workload.model, workload.feeds))
    mappings = {stage: x for chosen in planned.schedule.chosen for stage, x in chosen.stretch.mappings.items()}
    found = {stage: matrix_vector.find(stage, H100.multiprocessors) for stage in mappings if isinstance(stage, s.Stage)}
    of_weights = [mappings[stage] for stage, x in found.items() if x and x.matrix.buffer.kind == "constant"]
    assert [x.threads // x.block for x in of_weights] == [H100.multiprocessors] * 5
    program = pipeline.translate(*request(workload.model, workload.feeds))
    assert _trip(program).steps < 200


@pytest.mark.parametrize("rows", [1, 15])
def test_a_large_matrix_fills_the_grid_and_is_read_once_in_words(rows):
    text = f"""(int64 n, float[{rows},4096] x) => (y) {{
      y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, u) {{ p = MatMul(v, w)  u = Tanh(p) }}>
    }}"""
    model = parse(text, w=np.resize(noise(4097), (4096, 4096)))
    program = pipeline.translate(*request(model, {"n": 2, "x": noise(rows, 4096)}, ["grid"]))
    assert _trip(program).blocks >= H100.multiprocessors
    assert _trip(program).steps <= 300
    assert re.search(r"Word<float, 4> in1\[\d\]", program.source)
    assert not re.search(r"atomic_add\(&", program.source)


@pytest.mark.parametrize(("size", "batch"), [(512, 1), (768, 16)])
def test_a_recurrent_cell_reads_no_constant_from_global_memory_in_its_loop(size, batch):
    workload = workloads.gru_cell(500, size, batch)
    program = pipeline.translate(*request(workload.model, workload.feeds))
    (kernel,) = (text for text in program.kernels.values() if "for (;;)" in text)
    loop = kernel[kernel.rindex("for (;;)") :]
    assert program.strategy == "grid"
    assert program.code.constant_slots
    assert not [slot for slot in program.code.constant_slots if f"frame[{slot}]" in loop]
    assert _trip(program).blocks == H100.multiprocessors
    assert_fits(program.source, ["sm_90"], max_spill_bytes=0)


def test_resident_weights_are_filled_again_on_every_launch(monkeypatch):
    """The weights are computed just before the loop, and used twice in it. The loop stops after every trip."""
    model = parse(
        """(int64 n, float[3,72] x, float[72,72] given) => (y) {
          w = Sin(given)
          y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, u) {
            a = Gemm(v, w, bias)  b = Tanh(a)  d = MatMul(b, w)  u = Softmax<axis = 0>(d)
          }>
        }""",
        bias=noise(72),
    )
    feeds = {"n": np.array(3), "x": noise(3, 72), "given": noise(72, 72) / 8}
    planned = pipeline.planned(*request(model, feeds, ["grid"]))
    assert len(in_loops(planned, Resident)) == 2
    assert sum(len(x.stretch.fills) for x in planned.schedule.chosen) == 1
    for session in _sessions(monkeypatch, model, "grid"):
        session._executor.programs.limits = STOP_EVERYWHERE
        assert_agrees(session, model, feeds)
        assert session.last_run.launches >= 3


def test_a_matrix_that_the_loop_changes_is_not_resident():
    model = parse(
        """(int64 n, float[1,80] x, float[80,80] m) => (y, last) {
          y, last = Loop(n, , x, m) <body = g (int64 i, bool c, v, w) => (c, u, next) {
            p = MatMul(v, w)  u = Tanh(p)  next = Sin(w)
          }>
        }"""
    )
    feeds = {"n": np.array(3), "x": noise(1, 80), "m": noise(80, 80) / 8}
    assert not in_loops(pipeline.planned(*request(model, feeds, ["grid"])), Resident)
    assert_agrees(cudaep.InferenceSession(model, "sim", "compiled", launch="grid"), model, feeds)


@pytest.mark.parametrize(
    ("dtype", "body"),
    [(np.float16, "u = Gemm<transA = 1, transB = 1>(v, w, bias)"), (ml_dtypes.bfloat16, "u = Gemm<transA = 1>(v, w)")],
)
def test_cublas_takes_halves_as_they_lie(dtype, body):
    x, w, bias = (_whole_numbers(*shape, dtype=dtype) for shape in ((112, 112), (112, 112), (112,)))
    model, feeds = _layer(x, w, body, bias=bias)  # The state is transposed, so its rows are not independent.
    planned = pipeline.planned(*request(model, feeds, ["staged"]))
    (call,) = in_loops(planned, s.Call)
    # Without a bias, cuBLAS rounds the result itself, and nothing else is left to do.
    result_type = np.float32 if "bias" in body else dtype
    assert [x.buffer.dtype for x in call.operands] == [dtype, dtype, result_type]
    assert call.operands[1].buffer.kind == "constant"
    assert len(in_loops(planned, s.Stage)) == ("bias" in body)
    wide = x.T.astype(np.float32) @ (w.T if "bias" in body else w).astype(np.float32)
    expected = (wide + bias.astype(np.float32) * ("bias" in body)).astype(dtype)
    for launch, calls in [("staged", 1), ("block", 0)]:
        session = cudaep.InferenceSession(model, "sim", "compiled", launch=launch)
        session.run(None, feeds | {"n": 0})
        with sim.record() as log:
            (found,) = cudaep.asnumpy(session.run(None, feeds | {"n": 1}))
        assert log.launches.count("cublas.gemm") == calls
        assert found.tobytes() == expected.tobytes()


def test_a_large_half_product_has_no_float32_tensor():
    workload = workloads.half_product()
    planned = pipeline.planned(*request(workload.model, workload.feeds))
    buffers = {x for statement in s.every(planned.lowered.block) for x in statement.reads | statement.writes}
    assert planned.schedule.strategy == "staged"
    assert len(in_loops(planned, s.Call)) == 1
    assert not [x for x in buffers if x.dtype == np.float32]


def test_a_large_convolution_is_one_call_of_cublas_and_has_no_padded_copy():
    workload = workloads.convolution()
    planned = pipeline.planned(*request(workload.model, workload.feeds))
    image = workload.feeds["start"].nbytes
    assert _trip(pipeline.translate(*request(workload.model, workload.feeds))).library_calls == 1
    assert sorted(x.buffer.size for stage in in_loops(planned, s.Stage) for x in stage.targets) == [image, 9 * image]


@pytest.mark.parametrize(
    ("dtype", "kernel", "attributes"),
    [
        (np.float32, (3, 3), "pads = [1, 2, 0, 1], strides = [2, 1], dilations = [1, 2]"),
        (np.float32, (1, 1), "strides = [1, 1]"),
        (np.float16, (3, 3), "pads = [1, 1, 1, 1], group = 2"),
    ],
)
def test_gathered_convolutions_are_right(dtype, kernel, attributes, monkeypatch):
    monkeypatch.setattr(products, "_FEWEST_GATHERED_TERMS", 1)
    groups = 1 + ("group" in attributes)
    x, w = _whole_numbers(3, 32, 14, 15, dtype=dtype), _whole_numbers(64, 32 // groups, *kernel, dtype=dtype)
    bias, text = _whole_numbers(64, dtype=dtype), f"=> (y) {{ y = Conv<{attributes}>(x, w, bias) }}"
    wide = parse(f"(float[3,32,14,15] x) {text}", w=w.astype(np.float32), bias=bias.astype(np.float32))
    (expected,) = by_onnxruntime(wide, {"x": x.astype(np.float32)})
    model = parse(f"({_declared(x, 'x')}) {text}", w=w, bias=bias)
    session = cudaep.InferenceSession(model, "sim", "compiled", launch="staged")
    session.run(None, {"x": x})
    with sim.record() as log:
        assert_close(session.run(None, {"x": x}), [expected.astype(dtype)], 0)
    assert log.launches.count("cublas.gemm") == 1


@pytest.mark.parametrize(("batch", "is_lifted"), [(1, True), (16, False)])
def test_a_cpu_lifts_only_the_products_that_gain_by_it(batch, is_lifted):
    workload = workloads.gru_cell(20, 32, batch)
    session = cudaep.InferenceSession(workload.model, "cpu", "compiled")
    traced = str(session.explain(workload.feeds, source=True)).partition("Lowered")[0]
    assert (traced.index(" dot(") < traced.index(" loop '")) == is_lifted


def test_the_host_of_a_staged_loop_leaves_fused_multiply_adds_to_the_device():
    """A tiny product is scalars, and here the loop's condition is computed from it."""
    workload = workloads.while_solver(12, 8)
    session = cudaep.InferenceSession(workload.model, "sim", "compiled", launch="staged")
    assert "fma(" in str(session.explain(workload.feeds, source=True))
    assert_agrees(session, workload.model, workload.feeds)
