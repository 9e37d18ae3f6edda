"""DequantizeLinear before a product or a Gather: the results, and the wide copies that are not made."""

import pickle

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import cudaep
from cudaep import _graph
from cudaep._devices import sim
from cudaep._graph.inference import output_types
from cudaep._primitives import eager_rules
from tests.compiler.support import assert_close, by_onnxruntime, translated
from tests.ops.microsoft import Samples
from tests.ops.symbolic import SymbolicSession
from tests.session.support import assert_fails, parse

SAMPLES = Samples()
noise = SAMPLES.noise
INT4, UINT4 = ml_dtypes.int4, ml_dtypes.uint4


def codes(*shape, dtype=np.int8):
    if dtype in (INT4, UINT4):
        return SAMPLES.codes(*shape, dtype=np.int8 if dtype == INT4 else np.uint8, bits=4).astype(dtype)
    return SAMPLES.codes(*shape, dtype=dtype)


def scales(*shape):
    """Powers of two, under which every float sum here is exact."""
    return np.asarray(2.0 ** (codes(*shape) % 3 - 7), np.float32)


def quantized(name, shape, parameters=(), dtype=np.int8, has_zero=True):
    found = {name: codes(*shape, dtype=dtype), f"{name}s": scales(*parameters)}
    return found | ({f"{name}z": codes(*parameters, dtype=dtype)} if has_zero else {})


def model_of(body, feeds, constants, outputs="y"):
    model = parse(f"() => ({outputs}) {{ {body} }}", **constants)
    for name, x in feeds.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, x.shape))
    return model


def unfused(model, feeds):
    """What onnxruntime gives node by node. Its own fusions may saturate, or round the activations."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def dq(name, attributes="", has_zero=True):
    return f"[{name}_dq] {name}f = DequantizeLinear{attributes}({name}, {name}s{f', {name}z' * has_zero})\n"


def _cases():
    """The body, the operands, those that are fed, and the primitive that multiplies."""
    product, axis0 = "y = MatMul(af, bf)", "<axis = 0>"
    a, b = quantized("a", (2, 5, 20), dtype=np.uint8), quantized("b", (20, 7), [7])
    yield "per column", dq("a") + dq("b") + product, a | b, ["a"], "bytes"
    yield "fed scales", dq("a") + dq("b") + product, a | b, [*a, *b], "bytes"
    operands = quantized("a", (2, 5, 20), [5]) | quantized("b", (2, 20, 3), has_zero=False)
    yield "per row", dq("a") + dq("b", has_zero=False) + product, operands, ["a", "b"], "bytes"
    yield "vector", dq("a") + dq("b") + product, a | quantized("b", [20], dtype=np.uint8), ["a"], "bytes"
    yield "4 bits", dq("a") + dq("b") + product, a | quantized("b", (20, 7), [7], INT4), ["a"], "bytes"
    rows = quantized("b", (7, 20), [7])
    turned = "t = Transpose(bf)  y = MatMul(af, t)"
    yield "transposed", dq("a") + dq("b", axis0) + turned, a | rows, ["a"], "bytes"
    yield "along the sum", dq("a") + dq("b", axis0) + product, a | quantized("b", (20, 7), [20]), ["a"], "floats"
    yield "16 bits", dq("a") + dq("b") + product, quantized("a", (5, 20), dtype=np.int16) | b, ["a"], "floats"
    bias = {"c": codes(7).astype(np.int32) * 9, "cs": scales(7) / 64}
    head = dq("a") + dq("b", axis0) + dq("c", axis0, has_zero=False)
    gemm = "y = Gemm<transA = 1, transB = 1, alpha = 2.0, beta = 0.5>(af, bf, cf)"
    yield "gemm", head + gemm, quantized("a", (20, 5)) | rows | bias, ["a"], "bytes"
    image = quantized("a", (1, 7, 6, 5))
    conv = "t = Conv<pads = [1, 0, 1, 2], strides = [2, 1]>(af, bf, cf)  r = Relu(t)  y = QuantizeLinear(r, as, az)"
    yield "conv", head + conv, image | quantized("b", (7, 7, 3, 3), [7]) | bias, ["a"], "bytes"
    operands = image | quantized("b", (7, 7, 1, 2), [7]) | bias
    yield "fed filters", head + "y = Conv<pads = [0, 1, 0, 1]>(af, bf, cf)", operands, operands, "bytes"
    depthwise = "y = Conv<pads = [1, 1, 1, 1], group = 7>(af, bf, cf)"
    yield "depthwise", head + depthwise, image | quantized("b", (7, 1, 3, 3), [7]) | bias, ["a"], "floats"
    conv, filters = dq("a") + dq("b") + "y = Conv(af, bf)", quantized("b", (2, 7, 1, 1), [7])
    yield "per input channel", conv, image | filters, ["a"], "floats"

    x, down, across = {"af": noise(3, 40)}, "<axis = 0, block_size = 16>", "<axis = 1, block_size = 16>"
    for dtype in (INT4, UINT4, np.int8, np.uint8):
        for has_zero in (False, True):
            weights = quantized("b", (40, 7), (3, 7), dtype, has_zero)
            yield f"blocks of {np.dtype(dtype)} {has_zero}", dq("b", down, has_zero) + product, x | weights, x, "blocks"
    yield "fed blocks' scales", dq("b", down) + product, x | weights, ["af", "bs"], "blocks"
    yield "fed blocks", dq("b", down) + product, x | weights, ["af", "b"], "floats"
    x, weights = {"af": noise(3, 33)}, quantized("b", (7, 33), (7, 3), INT4)
    yield "blocks in gemm", dq("b", across) + "y = Gemm<transB = 1>(af, bf)", x | weights, x, "blocks"
    yield "blocks transposed", dq("b", across) + turned, x | weights, x, "blocks"
    yield "blocks across the sum", dq("b", across) + product, {"af": noise(3, 7)} | weights, ["af"], "floats"
    weights = quantized("b", (33, 7), (3, 7), UINT4)
    yield "odd blocks", dq("b", "<axis = 0, block_size = 11>") + product, x | weights, x, "floats"

    at = {"at": np.array([[4, -1], [0, -17]])}
    tables = [("", ()), (axis0, [20]), ("", [35]), (down, (2, 35)), (across, (20, 3))]
    for k, (attributes, parameters) in enumerate(tables):
        for axis in (0, 1):
            body, table = f"y = Gather<axis = {axis}>(bf, at)", quantized("b", (20, 35), parameters, INT4)
            yield f"table {k} axis {axis}", dq("b", attributes) + body, at | table, at, None


CASES = {name: rest for name, *rest in _cases()}


def _case(name):
    body, operands, fed, _ = CASES[name]
    feeds = {name: operands[name] for name in fed}
    return model_of(body, feeds, {name: x for name, x in operands.items() if name not in fed}), feeds


@pytest.fixture
def products(monkeypatch):
    """What each eager product multiplies."""
    seen, dot, block_dot = set(), eager_rules.dot, eager_rules.block_dot

    def watched_dot(xp, a, b, *rest, **named):
        seen.add("bytes" if a.dtype.itemsize == b.dtype.itemsize == 1 else "floats")
        return dot(xp, a, b, *rest, **named)

    monkeypatch.setattr(eager_rules, "dot", watched_dot)
    monkeypatch.setattr(eager_rules, "block_dot", lambda *xs, **named: seen.add("blocks") or block_dot(*xs, **named))
    return seen


@pytest.mark.parametrize("name", CASES)
def test_eagerly(name, device, products):
    model, feeds = _case(name)
    found = cudaep.InferenceSession(model, device, "eager", fallback=False).run(None, feeds)
    assert_close(found, unfused(model, feeds), 1e-5)
    assert products == {CASES[name][-1]} - {None}


@pytest.mark.parametrize("name", ["fed scales", "fed filters"])
@pytest.mark.parametrize("assumptions", [True, False])
def test_with_sizes_known_only_at_run_time(name, assumptions):
    model, feeds = _case(name)
    assert_close(SymbolicSession(model, assumptions).run(feeds), unfused(model, feeds), 1e-5)


def test_compiled(device):
    names = ["fed scales", "per row", "gemm", "conv", "depthwise", "blocks of uint4 True", "blocks transposed"]
    whole, feeds = parse("() => () {}"), {}
    for k, (model, own) in enumerate(map(_case, [*names, "odd blocks", "table 1 axis 0", "table 4 axis 0"])):
        whole.graph.MergeFrom(onnx.compose.add_prefix_graph(model.graph, f"case{k}_"))
        feeds |= {f"case{k}_{name}": x for name, x in own.items()}
    found = cudaep.InferenceSession(whole, device, "compiled", fallback=False).run(None, feeds)
    assert_close(found, unfused(whole, feeds), 1e-5)


SIDE = 512


def _large():
    """Models whose weights are all that is large, and the bytes that those take."""
    at, x, square = {"at": np.array([5, 300])}, {"af": noise(2, SIDE)}, (SIDE, SIDE)
    tied = "rows = Gather(bf, at)  t = Transpose(bf)"
    constants = quantized("a", (2, SIDE)) | quantized("b", square, [SIDE])
    a = {"a": constants.pop("a")}
    yield "static", dq("a") + dq("b") + "y = MatMul(af, bf)", a, constants, SIDE**2
    body = f"{dq('b', '<axis = 0>')} {tied}  a = QuantizeLinear(rows, as, az) {dq('a')} y = MatMul(af, t)"
    yield "tied bytes", body, at, constants, SIDE**2
    body = dq("b", "<axis = 0, block_size = 128>") + "y = MatMul(af, bf)"
    yield "blocks", body, x, quantized("b", square, (4, SIDE), INT4), SIDE**2 // 2
    body = dq("b", "<axis = 1, block_size = 128>") + tied + " y = MatMul(rows, t)"
    yield "tied blocks", body, at, quantized("b", square, (SIDE, 4), INT4), SIDE**2 // 2
    yield "halves", "bf = Cast<to = 1>(b)  y = Gather(bf, at)", at, {"b": noise(*square, dtype=np.float16)}, 2 * SIDE**2


LARGE = {name: (model_of(body, feeds, constants), feeds, size) for name, body, feeds, constants, size in _large()}


@pytest.mark.parametrize("name", LARGE)
def test_both_tiers_hold_a_weight_once_and_at_its_own_size(name, monkeypatch):
    model, feeds, size = LARGE[name]
    for strategy in ("c", "staged"):
        program = translated(model, feeds, strategy)
        held = {x.value.ctypes.data: x.value.nbytes for x in program.constants}
        assert size <= sum(held.values()) + program.arena_size < 1.2 * size
    monkeypatch.setattr(eager_rules, "_WIDENED_AT_ONCE", SIDE**2 // 16)
    session = cudaep.InferenceSession(model, "sim", "eager")
    with sim.record() as log:
        assert_close(session.run(None, feeds), unfused(model, feeds))
    assert max(x.nbytes for x in log.allocations) == size
    assert size <= session.last_run.bytes_to_device < 1.2 * size


def test_4_bit_weights_are_stored_and_pickled_two_to_a_byte():
    model, feeds, size = LARGE["blocks"]
    assert size < sum(x.nbytes for x in _graph.load(model).stored.arrays.values()) < 1.1 * size
    session = cudaep.InferenceSession(model, "cpu", "eager")
    pickled = pickle.dumps(session)
    assert len(pickled) < 1.1 * size
    assert_close(pickle.loads(pickled).run(None, feeds), session.run(None, feeds), 0)


def test_the_eager_tier_holds_one_dequantised_weight_at_a_time():
    constants = quantized("b", (64, 64)) | quantized("c", (64, 64))
    model = model_of(
        dq("b") + dq("c") + "[one] t = MatMul(x, bf)  [two] y = MatMul(t, cf)", {"x": noise(64)}, constants
    )
    assert [node.path for node in _graph.load(model).graph.nodes] == ["b_dq", "one", "c_dq", "two"]


@pytest.mark.parametrize("name", ["per column", "blocks of int4 True"])
def test_other_readers_and_outputs_keep_their_values(name):
    body, operands, (fed,), _ = CASES[name]
    feeds = {fed: operands[fed]}
    model = model_of(body + " n = Neg(af)", feeds, {x: operands[x] for x in operands if x != fed}, "y, bf, n")
    assert_close(cudaep.InferenceSession(model, "cpu", "eager").run(None, feeds), unfused(model, feeds), 1e-5)


@pytest.mark.parametrize(("name", "scale"), [("per column", "bs"), ("blocks of int4 True", "bs"), ("gemm", "as")])
def test_a_feed_overrides_a_scale(name, scale):
    model, feeds = _case(name)
    default = CASES[name][1][scale]
    model.graph.input.append(onnx.helper.make_tensor_value_info(scale, onnx.TensorProto.FLOAT, default.shape))
    session = cudaep.InferenceSession(model, "cpu", "eager")
    for given in (feeds, feeds | {scale: np.asarray(default * 4)}):
        assert_close(session.run(None, given), unfused(model, given), 1e-5)


@pytest.mark.parametrize("tier", ["eager", "compiled"])
def test_sums_beyond_int32_do_not_wrap(tier):
    depth, top = 34_000, np.iinfo(np.int32).max
    feeds = {"a": np.full((1, depth), 255, np.uint8), "x": np.full((1, 2, 1), 255, np.uint8)}
    constants = {"b": np.full((depth, 2), 255, np.uint8), "w": np.full((1, 2, 1), 255, np.uint8), "c": np.int32([top])}
    constants |= {"as": np.float32(1), "bs": np.float32(1), "zero": np.uint8(0), "step": np.float32(2**24)}
    conv = "z = QLinearConv(x, as, zero, w, as, zero, step, zero, c)"
    body = dq("a", has_zero=False) + dq("b", has_zero=False) + "y = MatMul(af, bf) " + conv
    y, z = cudaep.InferenceSession(model_of(body, feeds, constants, "y, z"), "cpu", tier).run(None, feeds)
    np.testing.assert_allclose(y, depth * 255**2, rtol=1e-5)
    assert z.item() == round((top + 2 * 255**2) / 2**24)


def _loop():
    body = f"""{dq("b")} y, rows = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, next, next) {{
      a = QuantizeLinear(v, as, az) {dq("a")} [product] next = MatMul(af, bf)
    }}>"""
    feeds, constants = {"n": np.array(2), "x": noise(3, 8)}, quantized("a", []) | quantized("b", (8, 8), [8])
    del constants["a"]
    return model_of(body, feeds, constants, "y, rows"), feeds, constants


@pytest.mark.parametrize("tier", ["eager", "compiled"])
def test_a_body_takes_in_an_outer_conversion_and_can_still_watch_it(tier):
    model, feeds, c = _loop()
    assert [node.op_type for node in _graph.load(model).graph.walk()] == ["Loop", "QuantizeLinear", "MatMul"]
    first, last = cudaep.InferenceSession(model, "cpu", tier).steps(feeds, watch=["a", "af", "bf"])
    values = first.values
    assert_close([values["af"]], [(values["a"] - np.float32(c["az"])) * c["as"]], 0)
    assert_close([values["bf"]], [(c["b"] - np.float32(c["bz"])) * c["bs"]], 0)
    assert_close([values["v"]], [values["af"] @ values["bf"]], 0)
    assert_close([last.values["v"]], [last.values["af"] @ values["bf"]], 0)


def test_the_rows_of_a_loop_without_trips_are_inferred_through_a_fused_node():
    model, feeds, _ = _loop()
    graph = _graph.load(model).graph
    body = graph.nodes[0].attributes["body"]
    given = {body.inputs[2]: _graph.ValueType(dtype=feeds["x"].dtype, shape=(3, 8))}
    assert output_types(body, given, graph.constants)[2] == given[body.inputs[2]]


@pytest.mark.parametrize(
    ("name", "changed", "words"),
    [
        ("per column", {"bs": scales(6)}, ["MatMul#2' (MatMul)", "'b_dq' (DequantizeLinear)", "[6]"]),
        ("per column", {"a": codes(5, 19, dtype=np.uint8)}, ["MatMul#2' (MatMul)", "cannot multiply"]),
        ("blocks of int4 True", {"bs": scales(2, 7)}, ["'b_dq' (DequantizeLinear)", "x_scale to have shape [3,7]"]),
        ("blocks of int4 True", {"bz": codes(2, 7, dtype=INT4)}, ["b_dq", "x_zero_point to have shape [3,7]"]),
        ("blocks of int4 True", {"af": noise(3, 41)}, ["MatMul#1' (MatMul)", "float32[3,41] by float32[40,7]"]),
        ("table 4 axis 0", {"at": np.array([20])}, ["Gather#1' (Gather)", "20"]),
    ],
)
@pytest.mark.parametrize("tier", ["eager", "compiled"])
def test_errors_name_the_model_s_nodes(name, changed, words, tier):
    body, operands, (fed,), _ = CASES[name]
    constants = operands | changed
    feeds = {fed: constants.pop(fed)}
    session = cudaep.InferenceSession(model_of(body, feeds, constants), "cpu", tier)
    assert_fails(lambda: session.run(None, feeds), *words)


def test_a_chain_of_quantisations_is_exact_and_makes_no_bytes_in_between(device):
    x = np.concatenate([noise(200) * 40, np.float32([np.nan, np.inf, -np.inf, -0.0, -0.01, 0.25, 0.75, 3e9])])
    body = """a = QuantizeLinear(x, s, z)  b = DequantizeLinear(a, s, z)  c = Mul(b, b)
      d = QuantizeLinear(c, t)  e = DequantizeLinear(d, t)  f = QuantizeLinear(x, s, none)  g = DequantizeLinear(f, s)
      y = Sub(g, e)"""
    constants = {"s": np.float32(0.5), "z": np.int8(-7), "t": np.float32(3), "none": np.int8(0)}
    model = model_of(body, feeds := {"x": x}, constants, "y, g")
    found, expected = (cudaep.InferenceSession(model, device, tier).run(None, feeds) for tier in ("compiled", "eager"))
    assert [y.tobytes() for y in cudaep.asnumpy(found)] == [y.tobytes() for y in cudaep.asnumpy(expected)]
    assert "= (signed char)" not in translated(model, feeds).source


def test_qlinear_conv_does_not_saturate_pairs_of_products():
    """Without VNNI, onnxruntime's kernel for uint8 by int8 does. Its kernel for two uint8 is exact."""

    def model(w, zero):
        constants = {"s": np.float32(1), "z": np.uint8(0), "w": w, "wz": zero, "step": np.float32(2048)}
        return model_of("y = QLinearConv(x, s, z, w, s, wz, step, z)", feeds, constants)

    feeds, w = {"x": np.full((1, 8, 3, 3), 255, np.uint8)}, np.full((4, 8, 1, 1), 127, np.int8)
    found = cudaep.InferenceSession(model(w, np.int8(0)), "cpu", "eager").run(None, feeds)
    assert (found[0] == round(8 * 255 * 127 / 2048)).all()
    assert_close(found, by_onnxruntime(model(w.view(np.uint8) + 128, np.uint8(128)), feeds))
