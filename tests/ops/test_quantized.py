"""The operators that onnxruntime's quantisers emit, against onnxruntime. Integer results must be equal."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest

import cudaep
from cudaep._graph import load
from tests.compiler.support import by_onnxruntime
from tests.ops.microsoft import Samples, assert_matches, case, check, check_compiled
from tests.ops.node_cases import assert_same
from tests.ops.one_node import Case, f32, i32, i64

SAMPLES = Samples()
noise, codes = SAMPLES.noise, SAMPLES.codes


def scales(*shape):
    return np.asarray((np.abs(noise(*shape)) + 1) / 64)


def weights(*shape):
    """Signed weights of 7 bits. Without VNNI, onnxruntime's sums of pairs saturate on those of 8."""
    return codes(*shape, dtype=np.int8, bits=7)


def dynamic():
    x, b = noise(2, 3, 20), weights(20, 5)
    yield case("DynamicQuantizeMatMul", x, codes(20, 5), scales(), np.uint8(131))
    yield case("DynamicQuantizeMatMul", x[0, 0], b, scales(1))
    yield case("DynamicQuantizeMatMul", x, b, scales(5), weights(5), noise(5))
    yield case("MatMulIntegerToFloat", codes(2, 3, 20), weights(2, 20, 5), scales(1), scales(2, 1, 5))
    yield case("MatMulIntegerToFloat", codes(3, 20), b, scales(), scales(5), np.uint8(9), np.int8(-3), noise(5))
    for count, direction, columns in ((1, "reverse", ()), (2, "bidirectional", (12,))):
        operands = noise(4, 2, 5), weights(count, 5, 12), weights(count, 3, 12), noise(count, 24), None
        state = noise(count, 2, 3), noise(count, 2, 3), noise(count, 9)
        parameters = [x for _ in "wr" for x in (scales(count, *columns) / 2, np.zeros((count, *columns), np.int8))]
        yield case("DynamicQuantizeLSTM", *operands, *state, *parameters, hidden_size=3, direction=direction, outputs=3)


def static(dtype):
    def coded(*shape):
        return codes(*shape, dtype=dtype), scales(), codes(dtype=dtype)

    result = scales() * 3, dtype(100 if dtype == np.uint8 else -27)
    yield case("QLinearAdd", coded(40)[0], f32(0.5), dtype(0), coded(40)[0], f32(0.5), dtype(0), f32(1), dtype(3))
    yield case("QLinearAdd", *coded(2, 3, 8), *coded(3, 1), *result)
    yield case("QLinearMul", *coded(2, 3, 8), *coded(8), *result)
    yield case("QLinearSigmoid", *coded(3, 8), f32(1 / 256), None)
    yield case("QLinearLeakyRelu", *coded(3, 8), *result, alpha=0.3)
    for opset in (11, 13):
        yield case("QLinearSoftmax", *coded(2, 3, 4), f32(1 / 255.5), dtype(np.iinfo(dtype).min), axis=1, opset=opset)
    yield case("QLinearConcat", *result, *coded(2, 3), *coded(2, 5), axis=-1)
    yield case("QLinearWhere", noise(3, 1) > 0, *coded(3, 8), *coded(8), *result)
    for last in (0, 1):
        geometry = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]}
        image = coded(2, 4, 5, 4)
        yield case("QLinearAveragePool", *image, *result, channels_last=last, count_include_pad=last, **geometry)
        yield case("QLinearGlobalAveragePool", *image, *result, channels_last=last)
    yield case("NhwcMaxPool", image[0], ceil_mode=1, **geometry)
    filters = weights(3, 4, 3, 2), scales(3) / 9, np.zeros(3, np.int8)
    yield case("QLinearConv", *image, *filters, *result, i32([90, 0, -400]), channels_last=1, **geometry)
    yield case("QGemm", *coded(6, 3), weights(6, 4), scales(), np.int8(0), None, transA=1, alpha=0.5)
    operands = *coded(3, 6), weights(4, 6), scales(4) / 9, np.zeros(4, np.int8), i32([500, -9, 0, 77])
    yield case("QGemm", *operands, *result, transB=1)
    yield case("QuantizeLinear", noise(2, 3), scales(3), codes(3, dtype=dtype), axis=1)
    yield case("DequantizeLinear", *coded(2, 3))


def tables():
    yield case("QuantizeLinear", noise(2, 3), f32(1e-4), np.uint16(30000))
    ids, segments = i32([[3, 0, 4], [1, 1, 2]]), i32([[0, 1, 1], [0, 0, 1]])
    coded = codes(5, 8), codes(4, 8), codes(2, 8), codes(8), codes(8)
    parameters = [*(scales() for _ in coded), *(codes() for _ in coded)]
    yield case("QEmbedLayerNormalization", ids, segments, *coded, segments, *parameters, outputs=2)
    for bits in (2, 4, 8):
        operands, each = (codes(5, 6 * bits), i64([[4, -1], [0, 2]]), noise(5, 3)), 8 // bits
        yield case("GatherBlockQuantized", *operands, bits=bits, block_size=16)
        yield case("GatherBlockQuantized", *operands, codes(5, -(-3 // each)), bits=bits, block_size=16)
    yield case("GatherBlockQuantized", codes(5, 8), i32([1, 4, -5]), noise(5, 1, dtype=np.float16), block_size=16)


CASES = [*dynamic(), *static(np.int8), *static(np.uint8), *tables()]


@pytest.mark.parametrize("subject", CASES, ids=str)
def test_matches_onnxruntime(subject):
    check(subject)


def test_compiles(device):
    check_compiled(list({subject.op_type: subject for subject in CASES}.values()), device)


@pytest.mark.parametrize("tier", ["eager", "compiled"])
def test_dynamic_quantization_is_onnxruntime_s_bit_for_bit(device, tier):
    x = noise(999)
    model = Case("DynamicQuantizeLinear", 11, x, outputs=3).model
    session = cudaep.InferenceSession(model, device, tier)
    ties = np.resize(np.arange(-101, 410, dtype=np.float32) / 2, 999)
    for feed in (x, x * 1e-20, np.abs(x) + 1, -np.abs(x), x * 0, ties):
        assert_same(session.run(None, {"in0": feed}), by_onnxruntime(model, {"in0": feed}), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "shape", "gathered", "blocked", "has_zeros"),
    [
        (ml_dtypes.int4, (5, 32), 0, 1, False),
        (ml_dtypes.uint4, (5, 35), 0, 1, False),
        (ml_dtypes.uint4, (20, 3, 5), 2, 0, True),
        (ml_dtypes.int4, (3, 20, 3), 1, 1, True),
    ],
)
def test_a_table_of_4_bit_integers_stays_packed(device, dtype, shape, gathered, blocked, has_zeros):
    def nibbles(*shape):
        return codes(*shape, dtype=np.int8 if dtype == ml_dtypes.int4 else np.uint8, bits=4).astype(dtype)

    blocks = [-(-size // 16) if axis == blocked else size for axis, size in enumerate(shape)]
    operands = nibbles(*shape), i64([[4, -1], [0, 3]]), noise(*blocks), *([nibbles(*blocks)] if has_zeros else [])
    subject = case("GatherBlockQuantized", *operands, gather_axis=gathered, quantize_axis=blocked, block_size=16)
    model, feeds = subject.model, {"in1": subject.feeds.pop("in1")}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in subject.feeds.items())
    del model.graph.input[2:], model.graph.input[0]
    graph = load(model).graph
    assert graph.constants[graph.nodes[0].inputs[0]].nbytes == np.prod(shape[:-1]) * -(-shape[-1] // 2)
    for tier in ("eager", "compiled") if device == "cpu" else ("eager",):
        session = cudaep.InferenceSession(model, device, tier, fallback=False)
        assert_matches(session.run(None, feeds), by_onnxruntime(model, feeds))


@pytest.mark.parametrize("tier", ["eager", "compiled"])
def test_qlinear_add_rounds_only_the_results_of_its_two_multiply_adds(tier):
    a, b = (x.copy() for x in np.meshgrid(*[np.arange(256, dtype=np.uint8)] * 2))
    subject = case("QLinearAdd", a, f32(0.1), np.uint8(0), b, f32(0.3), np.uint8(0), f32(1), np.uint8(0))
    inner = np.float32(b * np.float64(np.float32(0.3)))
    expected = np.rint(np.float32(a * np.float64(np.float32(0.1)) + inner))
    assert (expected != np.rint(a * np.float32(0.1) + inner)).any()
    (found,) = cudaep.InferenceSession(subject.model, "cpu", tier).run(None, subject.feeds)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("subject", "message"),
    [
        (case("QLinearSigmoid", noise(2), f32(1), None, f32(1)), "expected a tensor of int8 or uint8"),
        (case("QLinearSigmoid", codes(2), f32(1), np.int8(0), f32(1)), "expected a zero point of uint8"),
        (case("QLinearAdd", codes(2), f32(1), None, codes(2), f32(1)), "expected a scale, but it is omitted"),
        (case("QLinearConcat", f32(1), codes(), codes(2), f32(1), axis=0), "a scale and a zero point for each part"),
        (case("DynamicQuantizeMatMul", noise(2, 3), codes(3, 4), scales(3)), "cannot broadcast the shape [3] to [2,4]"),
        (
            case("GatherBlockQuantized", codes(5, 16), i64([0]), noise(5, 1), block_size=16),
            "scales to have shape [5,2]",
        ),
        (case("GatherBlockQuantized", codes(5, 16), i64([0]), noise(5, 1), bits=3), "expected 2, 4 or 8 bits"),
    ],
    ids=str,
)
def test_bad_operand(subject, message):
    with pytest.raises(cudaep.Error, match=f"subject.*{re.escape(message)}"):
        subject.run("cpu")


def test_a_quantised_table_gives_zeros_for_an_index_out_of_range():
    """Its schema says so, but onnxruntime 1.30 refuses such an index."""
    table, block_scales = np.full((5, 8), 0x99, np.uint8), np.full((5, 1), 0.5, np.float32)
    expected = np.zeros((3, 16), np.float32)
    expected[0] = 0.5
    check(case("GatherBlockQuantized", table, i32([1, 5, -6]), block_scales, block_size=16), [expected])
