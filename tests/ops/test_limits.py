"""Right values at the types' limits and at sizes where half precision gives out, in both tiers."""

import itertools

import numpy as np
import onnx.compose
import pytest
from onnx import helper

import cudaep
from tests.ops.node_cases import assert_same
from tests.ops.one_node import Case, f32, floats, i32, i64
from tests.ops.symbolic import SymbolicSession

INF = np.inf
LARGEST = np.finfo(np.float32).max
HIGHEST, LOWEST = 2**63 - 1, -(2**63)


def f16(values):
    return np.array(values, np.float16)


def integers():
    yield Case("Pow", 15, f32([-1, -1, -1, 2]), i64([2**24 + 1, 2**53 + 1, 2**53, 3])), f32([-1, -1, 1, 8])
    yield Case("Pow", 15, i64([2**53 + 1, 2**31 + 1, 10]), f32([1, 2, 0.5])), i64([2**53 + 1, (2**31 + 1) ** 2, 3])
    yield (
        Case("Shrink", 9, i64([2**60 + 1, LOWEST, 5, 1]), bias=1.5, lambd=1.5),
        i64([2**60 - 1, LOWEST + 2, 3, 0]),
    )
    yield Case("ReduceL2", 18, i64([[HIGHEST, 0], [3, 4]]), i64([1])), i64([[HIGHEST], [5]])
    yield Case("ReduceLogSumExp", 18, i32([2**31 - 1] * 3)), i32([2**31 - 1])
    yield Case("Resize", 19, i64([HIGHEST] * 2), None, None, i64([4]), mode="linear"), i64([HIGHEST] * 4)
    grid = f32([[[-1], [1], [3]]])
    pixels = i64([[[2**53 + 1, HIGHEST]]])
    yield Case("GridSample", 20, pixels, grid, mode="nearest", align_corners=1), i64([[[2**53 + 1, HIGHEST, 0]]])
    # A cubic overshoots beside an edge.
    edge, beside = np.uint8([[[0, 0, 0, 255, 255, 255]]]), f32([[[-0.4], [0.4]]])
    yield Case("GridSample", 20, edge, beside, mode="cubic", align_corners=1), np.uint8([[[0, 255]]])


def extremes():
    yield Case("Clip", 13, f32([-INF, INF]), f32(0)), f32([0, LARGEST])
    yield Case("Clip", 13, f16([-INF, INF]), None, f16(0)), f16([-65504, 0])
    diagonals = [[2.0**100, 2.0**100, 2.0**-100, 2.0**-100], [2.0**-100, 2.0**-100, 2.0**100, 2.0**100]]
    yield Case("Det", 11, f32([np.diag(d) for d in [*diagonals, [1e30, 1e30, 0, 1]]])), f32([1, 1, 0])
    yield Case("Multinomial", 7, f32([[0, INF, 0], [-INF, 0, -INF]]), sample_size=9), i32([[1] * 9] * 2)
    yield Case("QuantizeLinear", 21, f16([320.25, 68.0625]), f16(0.01), np.int16(0)), np.int16([32018, 6805])


def equal_elements():
    rows = np.repeat(f32([[12.345], [123456.7], [1e20], [-LARGEST]]), 768, 1)
    yield Case("LayerNormalization", 17, rows, np.ones(768, np.float32)), np.zeros_like(rows)
    yield Case("InstanceNormalization", 17, rows[:, None], f32([1]), f32([0])), np.zeros_like(rows[:, None])
    doubles = np.full((1, 768), 1e15 + 0.375)
    yield Case("LayerNormalization", 17, doubles, np.ones(768)), np.zeros_like(doubles)


def long_batches():
    scores, labels = np.full((100_000, 2), -2, np.float16), np.arange(100_000) % 10 // 9
    yield Case("NegativeLogLikelihoodLoss", 13, scores, labels, f16([1, 3])), f16(2)
    yield Case("SoftmaxCrossEntropyLoss", 13, scores, labels, ignore_index=1), f16(np.log(2))


def short_kernels():
    # SAME never pads by a negative amount, so the first window starts at the first element.
    ramp, same = f32([[range(1, 11)]]), {"kernel_shape": [1], "strides": [5], "auto_pad": "SAME_UPPER"}
    for op_type in ("AveragePool", "MaxPool", "LpPool"):
        yield Case(op_type, 19, ramp, **same), f32([[[1, 6]]])
    yield Case("Conv", 19, ramp, f32([[[1]]]), **same), f32([[[1, 6]]])


CASES = [*integers(), *extremes(), *equal_elements(), *long_batches(), *short_kernels()]


def run_together(cases, device, tier):
    """The cases as one model of opset 21, so that they share a compilation."""
    graphs = [onnx.compose.add_prefix_graph(case.model.graph, f"{k}/") for k, case in enumerate(cases)]
    nodes, inputs, outputs = ([x for g in graphs for x in getattr(g, part)] for part in ("node", "input", "output"))
    graph = helper.make_graph(nodes, "together", inputs, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    feeds = {f"{k}/{name}": value for k, case in enumerate(cases) for name, value in case.feeds.items()}
    return cudaep.InferenceSession(model, device, tier).run(None, feeds)


@pytest.mark.parametrize(("case", "expected"), CASES, ids=[str(case) for case, _ in CASES])
def test_the_eager_value_is_exact(case, expected, device):
    assert_same(case.run(device), [expected], rtol=0, atol=0)


def test_the_compiled_values_are_exact(device):
    cases, expected = zip(*CASES, strict=True)
    assert_same(run_together(cases, device, "compiled"), list(expected), rtol=0, atol=0)


def transposed_convolution(size, stride, dilation):
    x = floats(1, 2, 3, 3)
    x[0, 0, 1, 1] = INF
    return Case("ConvTranspose", 21, x, floats(2, 2, size, 3), strides=[stride, 2], dilations=[dilation, 1])


@pytest.mark.parametrize("tier", ["eager", "compiled"])
def test_an_infinity_reaches_only_its_own_outputs_of_a_transposed_convolution(device, tier):
    geometries = itertools.product((1, 2, 5), (1, 3, 4), (1, 2)) if tier == "eager" else [(2, 2, 3)]
    cases = [transposed_convolution(*geometry) for geometry in geometries]
    assert_same(run_together(cases, device, tier), [case.run_onnxruntime()[0] for case in cases], 1e-5, 1e-6)


@pytest.mark.parametrize("geometry", [(1, 3, 1), (2, 4, 3), (5, 3, 2)])
def test_so_it_does_where_the_kernel_s_size_is_known_only_at_run_time(geometry):
    case = transposed_convolution(*geometry)
    assert_same(SymbolicSession(case.model, assumptions=False).run(case.feeds), case.run_onnxruntime(), 1e-5, 1e-6)


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_an_affine_grid_of_one_wide_image(device, dtype, aligned):
    width = 70_001
    case = Case("AffineGrid", 20, np.eye(2, 3, dtype=dtype)[None], i64([1, 1, 2, width]), align_corners=aligned)
    x, y = (np.linspace(-1, 1, n) * (1 if aligned else 1 - 1 / n) for n in (width, 2))
    expected = np.stack(np.meshgrid(x, y), -1)[None].astype(dtype)
    assert_same(case.run(device), [expected], rtol=0, atol=2 * np.finfo(dtype).eps)


def test_windows_have_the_precision_of_their_type(device):
    turn = np.cos(np.linspace(0, 2 * np.pi, 400))
    windows = {"Hann": np.hanning(400), "Hamming": (25 - 21 * turn) / 46, "Blackman": np.blackman(400)}
    for name, expected in windows.items():
        wide, narrow = (Case(f"{name}Window", 17, i64(400), periodic=0, output_datatype=to) for to in (11, 1))
        assert_same(wide.run(device), [expected], rtol=0, atol=2e-15)
        assert_same(narrow.run(device), [f32(expected)], rtol=2e-7, atol=2e-15)
