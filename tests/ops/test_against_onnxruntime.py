"""Old opsets, and corners that ONNX's node cases miss."""

import itertools

import numpy as np
import pytest

from tests.ops.node_cases import assert_same
from tests.ops.one_node import DEVICES, Case, f32, floats, i32, i64

X, IMAGE, EMPTY = floats(2, 3, 4), floats(2, 4, 7, 6), floats(0)
SPECIAL = f32([-np.inf, -100, -1, 0, 0.5, 100, np.inf, np.nan])
END = 2**63 - 1


def elementwise():
    for op in ("Abs", "Neg", "Ceil", "Floor", "Relu", "Exp", "Tanh", "Sigmoid", "Softplus", "Elu", "Selu", "LeakyRelu"):
        yield Case(op, 7, SPECIAL)
    yield Case("Sign", 13, i32([-5, 0, 7]))
    yield Case("Sign", 13, np.uint8([0, 200]))
    yield Case("Div", 14, i64([7, -7, 7, -7]), i64([2, 2, -2, -2]))
    yield Case("Max", 13, SPECIAL, f32(0), f32([[1], [-1]]))
    yield Case("Mean", 8, X, floats(4), floats(3, 1))
    yield Case("Clip", 7, X, min=-0.5)
    yield Case("Clip", 13, X, None, f32(0.5))
    yield Case("Shrink", 9, i32([-3, -1, 0, 2]), lambd=1.5, bias=0.5)
    yield Case("Cast", 7, f32([-1.9, 0, 1.9]), to=6)
    yield Case("Cast", 13, SPECIAL, to=9)
    yield Case("Dropout", 7, X)
    for exponent in (2, 3, 1, -1, 0, 1.5):
        yield Case("Pow", 7, SPECIAL, f32(exponent))
    yield Case("Pow", 15, f32([2, 3]), f32([[2]]))
    yield Case("Pow", 15, i64([4, 10]), f32(0.5))
    for op in ("Softmax", "LogSoftmax", "Hardmax"):
        yield Case(op, 11, X)
        yield Case(op, 7, X, axis=0)


def reductions():
    for name in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"):
        yield Case(f"Reduce{name}", 7, np.abs(X), axes=[0, 2], keepdims=0)
        yield Case(f"Reduce{name}", 11, np.abs(X))
    for name in ("Sum", "Mean", "Max", "L1", "L2"):
        yield Case(f"Reduce{name}", 18, i32([[-7, 2], [3, 4]]), i64([-1]))
    yield Case("ArgMax", 7, X, axis=1, keepdims=0)
    yield Case("CumSum", 14, i64([[1, 2, 3]]), i32([-1]), exclusive=1, reverse=1)
    yield Case("CumSum", 14, floats(0, 2), i32(0), exclusive=1)
    yield Case("TopK", 7, X, k=2, axis=1, outputs=2)
    for k, largest in itertools.product((0, 1, 3), (0, 1)):
        yield Case("TopK", 11, i64([[2, 5, 5, 2]]), i64([k]), largest=largest, outputs=2)


def shapes():
    yield Case("Squeeze", 7, floats(1, 3, 1))
    yield Case("Squeeze", 11, floats(1, 3, 1), axes=[-1])
    yield Case("Unsqueeze", 11, X, axes=[-1, 0])
    yield Case("Flatten", 7, X, axis=3)
    yield Case("Reshape", 7, X, i64([0, -1]))
    yield Case("Reshape", 13, floats(1, 1), i64([]))
    yield Case("Expand", 8, floats(3, 1), i64([2, 1, 0]))
    yield Case("Slice", 7, X, starts=[1, -3], ends=[END, -1], axes=[0, 2])
    for start, end, step in [(-1, -END, -1), (9, 0, -2), (-9, -9, -1), (3, 1, 1), (1, END, END), (2, -END - 1, -9)]:
        yield Case("Slice", 13, X, i64([start]), i64([end]), i64([-1]), i64([step]))
    yield Case("Split", 7, X, split=[1, 0, 3], axis=2, outputs=3)
    yield Case("Split", 11, X, axis=-1, outputs=2)
    yield Case("Tile", 7, floats(2, 1, 3), i64([2, 3, 1]))
    yield Case("Tile", 13, X, i64([1, 0, 2]))
    yield Case("DepthToSpace", 7, IMAGE, blocksize=2)
    yield Case("Pad", 7, X, pads=[0, 1, -1, 0, 2, 1], value=1.5)
    for mode in ("constant", "edge", "reflect", "wrap"):
        yield Case("Pad", 19, X, i64([0, 1, -1, 0, 2, 2]), mode=mode)
    yield Case("Pad", 13, floats(0, 4), i64([0, 0, 3, 0]), f32(2))
    yield Case("ReverseSequence", 10, X, i64([0, 3]), batch_axis=0, time_axis=1)
    yield Case("Range", 11, i64(5), i64(5), i64(1))
    yield Case("Range", 11, i32(5), i32(-3), i32(-3))
    yield Case("Range", 11, f32(0), f32(1), f32(0.3))
    yield Case("OneHot", 11, i64([[0, -1], [3, 7]]), i64([4]), f32([-1, 2]), axis=0)


def indexing():
    yield Case("Gather", 7, X, i32(-1), axis=1)
    yield Case("Gather", 13, X, i64([[]]), axis=2)
    yield Case("GatherElements", 13, X, i64([[[3, -4]]]), axis=2)
    yield Case("GatherND", 11, X, i64([[1, -1], [0, 2]]))
    yield Case("GatherND", 13, X, i64([[[3], [0], [1]], [[2], [2], [-1]]]), batch_dims=2)
    yield Case("Scatter", 9, floats(3, 3), i64([[1, 0]]), floats(1, 2))
    for reduction in ("add", "mul", "max", "min"):
        yield Case("ScatterND", 18, X, i64([[1, -1], [0, 0], [1, 2]]), floats(3, 4), reduction=reduction)
    yield Case("NonZero", 9, X > 0)
    yield Case("NonZero", 13, floats(2, 0))
    yield Case("Compress", 9, X, np.array([False, True]), axis=2)
    yield Case("Compress", 11, X, np.array([False, False]))
    for ordered in (0, 1):
        yield Case("Unique", 11, i64([[2, 1], [0, 5], [2, 1], [2, 0]]), axis=0, sorted=ordered, outputs=4)
    for x in (X, floats(5)):
        yield Case("ArrayFeatureExtractor", 1, x, i64([[3, 0], [1, 1]]), domain="ai.onnx.ml")
    boxes, scores = floats(2, 90, 4), floats(2, 3, 90)
    yield Case("NonMaxSuppression", 10, boxes, scores)
    yield Case("NonMaxSuppression", 11, boxes, scores, i64([END]), f32([0.3]))
    yield Case("NonMaxSuppression", 11, np.abs(boxes), scores, i64(7), f32(0.1), f32(1.5), center_point_box=1)
    yield Case("NonMaxSuppression", 11, boxes, scores, i64(7), f32(0.1), f32(99))
    yield Case("SplitToSequence", 11, X, i64(3), axis=2)
    yield Case("SplitToSequence", 11, X, i64(1), axis=1, keepdims=0)
    yield Case("SplitToSequence", 11, X, axis=-2, keepdims=0)
    yield Case("ConcatFromSequence", 11, [X, X + 1], axis=-1, new_axis=1)
    yield Case("SequenceErase", 11, [X, X + 1, X + 2], i64(-2))
    yield Case("SequenceAt", 11, [X, X + 1], i32(-1))


def n_grams():
    tokens = np.abs(floats(3, 40) * 2).astype(np.int64)
    pool = {
        "pool_int64s": [0, 2, 9, 1, 0, 0, 0, 3, 1, 1, 0, 1, 2, 2, 0],
        "ngram_counts": [0, 3, 9],
        "ngram_indexes": [7, 0, 1, 3, 2, 4, 6, 5],
    }
    for mode, shortest, longest, skips in [("TF", 1, 3, 2), ("IDF", 2, 2, 0), ("TFIDF", 1, 2, 99), ("TFIDF", 3, 3, 1)]:
        lengths = {"min_gram_length": shortest, "max_gram_length": longest, "max_skip_count": skips}
        yield Case("TfIdfVectorizer", 9, tokens, mode=mode, weights=floats(8).tolist(), **pool, **lengths)
    yield Case("TfIdfVectorizer", 9, i32([]), mode="TF", **pool, **lengths)


def products():
    yield Case("Gemm", 7, floats(3, 2), floats(4, 3), floats(2, 1), transA=1, transB=1, alpha=0.5, beta=2.0)
    yield Case("MatMul", 13, floats(2, 0), floats(0, 3))
    yield Case("Det", 11, floats(3, 5, 5))
    yield Case("Det", 11, f32([[0, 1, 2], [0, 3, 4], [0, 5, 7]]))
    for equation, *operands in [
        ("ij,jk,kl", (2, 3), (3, 4), (4, 2)),
        ("bA,Ac", (2, 3), (3, 4)),
        ("...ij,...j->...i", (2, 1, 3, 4), (1, 5, 4)),
        ("iji,jk->ki", (3, 2, 3), (2, 4)),
        ("ab,cd->da", (2, 3), (4, 5)),
        ("bhqd,bhkd->bhqk", (2, 2, 3, 4), (2, 2, 5, 4)),
        (",i->i", (), (3,)),
    ]:
        yield Case("Einsum", 12, *(floats(*shape) for shape in operands), equation=equation)


def windows():
    yield Case("Conv", 7, IMAGE, floats(6, 2, 3, 2), floats(6), group=2, dilations=[2, 1], pads=[1, 0, 2, 1])
    yield Case("Conv", 11, X, floats(3, 1, 2), group=3)
    yield Case("Conv", 11, floats(1, 2, 3, 4, 5), floats(3, 2, 2, 1, 3), strides=[1, 2, 2])
    yield Case("ConvTranspose", 7, IMAGE, floats(4, 3, 2, 3), floats(6), group=2, strides=[3, 2], pads=[2, 0, 1, 1])
    yield Case("ConvTranspose", 11, X, floats(3, 2, 3), strides=[2], output_shape=[8])
    for strides, dilations in [([1, 3], [2, 2]), ([4, 2], [1, 3])]:
        yield Case(
            "ConvTranspose", 11, IMAGE, floats(4, 2, 2, 3), strides=strides, dilations=dilations, output_padding=[0, 1]
        )
    for auto_pad in ("SAME_UPPER", "SAME_LOWER", "VALID"):
        yield Case("Conv", 11, IMAGE, floats(3, 4, 2, 3), auto_pad=auto_pad, strides=[2, 2])
        yield Case("ConvTranspose", 11, IMAGE, floats(4, 2, 3, 3), auto_pad=auto_pad, strides=[2, 2])
        yield Case("AveragePool", 7, IMAGE, auto_pad=auto_pad, kernel_shape=[2, 3], strides=[2, 2])
    geometry = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 1, 0, 1]}
    yield Case("MaxPool", 7, IMAGE, **geometry)
    yield Case("LpPool", 7, IMAGE, p=3, **geometry)
    yield Case("GlobalLpPool", 7, IMAGE)
    for flag in (0, 1):
        yield Case("MaxPool", 12, IMAGE, ceil_mode=1, storage_order=flag, outputs=2, **geometry)
        yield Case("AveragePool", 19, IMAGE, ceil_mode=1, count_include_pad=flag, **geometry)


def normalizations():
    yield Case("BatchNormalization", 7, X, floats(3), floats(3) + 1, floats(3) * 2, np.abs(floats(3)))
    yield Case("BatchNormalization", 7, X, *[np.abs(floats(3, 4))] * 4, spatial=0)
    yield Case("InstanceNormalization", 7, X, floats(3), floats(3) + 1)
    yield Case("LayerNormalization", 17, X, floats(4), axis=1, outputs=3)
    yield Case("LRN", 7, IMAGE, size=3, alpha=0.5)
    yield Case("LpNormalization", 7, f32([[0, 0], [3, -4]]), p=1)


def recurrences():
    for (op, gates), direction in itertools.product(
        [("RNN", 1), ("GRU", 3), ("LSTM", 4)], ["forward", "reverse", "bidirectional"]
    ):
        count, states = 1 + (direction == "bidirectional"), 1 + (op == "LSTM")
        weights = floats(5, 3, 2), floats(count, gates * 4, 2), floats(count, gates * 4, 4) / 2
        rest = floats(count, gates * 8), i32([5, 2, 0]), *[floats(count, 3, 4)] * states
        common = {"hidden_size": 4, "direction": direction, "outputs": 1 + states}
        yield Case(op, 7, *weights, **common)
        yield Case(op, 14, *weights, *rest, clip=0.8, **common)
        if op == "GRU":
            yield Case(op, 14, *weights, *rest, linear_before_reset=1, **common)
        if op == "LSTM":
            yield Case(op, 14, *weights, *rest, floats(count, 12), input_forget=1, **common)
            names = ["HardSigmoid", "Softsign", "LeakyRelu"] * count
            given = {"activation_alpha": [0.3, 0.1] * count, "activation_beta": [0.4] * count}
            yield Case(op, 14, *weights, *rest, floats(count, 12), activations=names, **given, **common)


def resizes():
    for mode in ("nearest", "linear"):
        yield Case("Upsample", 7, IMAGE, scales=[1.0, 1.0, 2.0, 1.5], mode=mode)
        yield Case("Upsample", 9, IMAGE, f32([1, 1, 3, 2]), mode=mode)
        yield Case("Resize", 10, IMAGE, f32([1, 1, 0.6, 2.5]), mode=mode)
    yield Case("Resize", 13, floats(10), None, f32([0.7]))
    for transform in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"):
        common = {"coordinate_transformation_mode": transform}
        for rounding in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"):
            yield Case("Resize", 19, IMAGE, None, f32([1, 1, 2, 4]), nearest_mode=rounding, **common)
        for mode in ("linear", "cubic"):
            yield Case("Resize", 19, IMAGE, None, None, i64([2, 4, 1, 11]), mode=mode, **common)
    shifted = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    yield Case("Resize", 11, IMAGE, EMPTY, EMPTY, i64([2, 4, 14, 5]), **shifted)


def bytes_of(*shape):
    return np.asarray(floats(*shape) * 1000 // 1 % 256).astype(np.uint8)


def quantization():
    wide = f32([-1e9, -2.5, -1.5, 0.5, 1.5, 100, 1e9])
    yield Case("QuantizeLinear", 10, wide, f32(1), np.int8(-3))
    yield Case("QuantizeLinear", 21, wide, f32([0.5]), output_dtype=5)
    yield Case("QuantizeLinear", 13, X, f32([0.1, 0.2, 0.3, 0.4]), bytes_of(4), axis=-1)
    yield Case("QuantizeLinear", 21, X, floats(2, 2, 4) / 9, bytes_of(2, 2, 4), block_size=2)
    yield Case("DequantizeLinear", 10, i32([-7, 2**20]), f32(0.25))
    yield Case("DequantizeLinear", 21, bytes_of(2, 5), floats(2, 2), bytes_of(2, 2), block_size=3)
    yield Case("DynamicQuantizeLinear", 11, X, outputs=3)
    a, b = bytes_of(2, 3, 300), bytes_of(300, 5)
    yield Case("MatMulInteger", 10, a, b, np.uint8(7), bytes_of(5))
    scales = np.abs(floats(5)) / 9
    yield Case("QLinearMatMul", 10, a, f32(0.01), np.uint8(120), b, scales, bytes_of(5), f32(1), np.uint8(99))
    x, w, geometry = bytes_of(2, 4, 5, 6), bytes_of(6, 2, 3, 2), {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1]}
    yield Case("ConvInteger", 10, x, w, np.uint8(100), np.uint8(3), **geometry)
    filters = w, np.abs(floats(6)) / 9, np.full(6, 128, np.uint8)
    bias = i32([900, -900, 0, 1, 2, 3])
    yield Case("QLinearConv", 10, x, f32(0.1), np.uint8(100), *filters, f32(3), np.uint8(128), bias, **geometry)


def warps():
    for mode, padding, aligned in itertools.product(("linear", "nearest"), ("zeros", "border", "reflection"), (0, 1)):
        options = {"padding_mode": padding, "align_corners": aligned}
        yield Case("GridSample", 20, IMAGE, floats(2, 3, 5, 2) * 2, mode=mode, **options)
    yield Case("GridSample", 16, IMAGE, floats(2, 3, 5, 2) * 2, mode="bicubic", padding_mode="reflection")
    yield Case("GridSample", 16, IMAGE, floats(2, 3, 5, 2))
    rois = f32([[0, 0, 11, 13], [3, 2, 3.5, 9], [-6, -4, 5, 20], [4, 4, 4, 4]])
    for opset, mode, ratio in itertools.product((10, 16), ("avg", "max"), (0, 2)):
        options = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "sampling_ratio": ratio}
        yield Case("RoiAlign", opset, IMAGE, rois, i64([0, 1, 1, 0]), mode=mode, **options)
    yield Case("MaxRoiPool", 7, IMAGE, np.c_[f32([0, 1, 1, 0]), rois], pooled_shape=[2, 3], spatial_scale=0.5)
    geometry = {"group": 2, "offset_group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}
    yield Case(
        "DeformConv", 19, IMAGE, floats(6, 2, 3, 2), floats(2, 24, 3, 5), floats(6), floats(2, 12, 3, 5), **geometry
    )
    yield Case(
        "Col2Im", 18, floats(2, 12, 15), i64([7, 6]), i64([3, 2]), strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1]
    )
    yield Case("AffineGrid", 20, floats(2, 2, 3), i64([2, 1, 3, 4]))
    yield Case("AffineGrid", 20, floats(1, 3, 4), i64([1, 1, 2, 3, 4]), align_corners=1)


def signals():
    yield Case("STFT", 17, floats(2, 40, 1), i64(7), floats(12))
    yield Case("STFT", 17, floats(2, 40), i64(7), None, i64(8), onesided=0)
    yield Case("MelWeightMatrix", 17, i64(20), i64(64), i64(16000), f32(60), f32(7000))


FAMILIES = (elementwise, reductions, shapes, indexing, products, windows, normalizations, recurrences, resizes)
FAMILIES += (quantization, warps, signals, n_grams)
CASES = [case for family in FAMILIES for case in family()]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_onnxruntime(case, device):
    assert_same(case.run(device), case.run_onnxruntime(), rtol=1e-4, atol=1e-5)
