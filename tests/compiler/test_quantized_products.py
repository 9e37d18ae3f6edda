"""Products with 8-bit factors, and with weights that are quantised in blocks."""

import itertools

import numpy as np
import pytest
from onnx import helper

import cudaep
from cudaep._compiler.lower import statements
from tests.compiler.products import Products
from tests.compiler.support import assert_close, by_onnxruntime, noise, planned, translated
from tests.session.support import assert_fails, assert_same, parse, run

SIGNS = list(itertools.product([np.uint8, np.int8], repeat=2))

BLOCKS = [
    # The shape of A, the columns, the bits, the block's length, the zero points, a bias, and the operands that are fed.
    ((1, 300), 37, 4, 32, "packed", True, [0]),
    ((2, 1, 144), 40, 8, 16, None, False, range(6)),
    ((17, 130), 33, 2, 64, "float", False, [0]),
    ((200,), 3, 4, 128, None, False, [0]),
]


def _blocks(cases=BLOCKS, dtype=np.float32):
    products = Products()
    return products, [products.add_blocks(products.noise(*shape, dtype=dtype), *rest) for shape, *rest in cases]


def _libraries(products):
    block = planned(products.model, products.feeds).lowered.block
    return [x.library for x in statements.every(block) if isinstance(x, statements.Call)]


def test_blocks_in_compiled_code(compiled, monkeypatch):
    monkeypatch.setenv("CUDAEP_SIM_ORDER", "descending")
    products, expected = _blocks()
    assert _libraries(products) == ["gemm_blocks"] * 3
    assert_close(compiled(products.model).run(None, products.feeds), expected)


@pytest.mark.parametrize("fed", [[0], range(6)], ids=["weights", "fed"])
@pytest.mark.parametrize(("bits", "block"), [(4, 32), (2, 16), (8, 128)])
def test_a_warp_reads_neighbouring_words_of_one_column(bits, block, fed):
    products, _ = _blocks([((1, 2048), 512, bits, block, None, False, fed)])
    assert "term = threadIdx.x % 32;" in translated(products.model, products.feeds, "staged").source


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float16, 4e-3)])
def test_blocks_of_every_form_are_onnxruntimes(device, dtype, tolerance):
    forms = [*itertools.product([2, 4, 8], [16, 32, 64, 128, 256], [None, "packed"]), (4, 32, "float")]
    products, expected = _blocks([((3, 300), 5, *form, k % 3 == 0) for k, form in enumerate(forms)], dtype)
    assert_close(by_onnxruntime(products.model, products.feeds), expected, tolerance)
    assert_close(
        cudaep.InferenceSession(products.model, device, "eager").run(None, products.feeds), expected, tolerance
    )


def test_blocks_in_a_loop_with_any_number_of_rows_and_under_map(device):
    products = Products()
    weights = products.add_blocks(np.eye(96, dtype=np.float32), 96, zeros="packed")
    model = parse("(int64 n, float[M, 96] x) => (y) { y = Loop(n, , x) <body = g (i, c, x0_0) => (c, y0) {}> }")
    model.graph.node[0].attribute[0].g.node.extend(products.model.graph.node)
    model.graph.initializer.extend(products.model.graph.initializer)
    model.opset_import.add(domain="com.microsoft", version=1)
    session = cudaep.InferenceSession(model, device, "compiled")
    for x in (noise(rows, 96) for rows in (2, 1, 20, 0)):
        assert_close(session.run(None, {"n": 2, "x": x}), [x @ weights @ weights])
    x = noise(3, 2, 96)
    assert_close(session.map(None, {"n": 2, "x": x}, over="x"), [x @ weights @ weights])


@pytest.mark.filterwarnings("ignore:tier='compiled' runs a part of the graph eagerly")
@pytest.mark.parametrize("tier", ["eager", "compiled"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"K": 63}, "expected A"),
        ({"N": 4}, "expected B to have the elements of"),
        ({"N": -3}, "no negative size"),
        ({"block_size": 24}, "power of two"),
        ({"block_size": 16}, "expected scales to have the elements of"),
        ({"bits": 3}, "bits=3"),
    ],
    ids=str,
)
def test_blocks_that_do_not_fit_their_attributes_are_refused(tier, change, words):
    products, _ = _blocks([((2, 64), 3)])
    model, ((name, value),) = products.model, change.items()
    next(x for x in model.graph.node[0].attribute if x.name == name).CopyFrom(helper.make_attribute(name, value))
    assert_fails(
        lambda: cudaep.InferenceSession(model, "cpu", tier, fallback=False).run(None, products.feeds),
        "MatMulNBits",
        words,
    )


def _integers(shapes):
    """A product for each mix of signs, each with other zero points, and a convolution."""
    products, expected = Products(), []
    for k, ((of_a, of_b), (rows, depth, columns)) in enumerate(zip(SIGNS, shapes, strict=True)):
        a, b = products.codes(rows, depth, dtype=of_a), products.codes(depth, columns, dtype=of_b)
        a_zero, b_zero = np.array(products.codes(dtype=of_a)), products.codes(columns, dtype=of_b)
        expected.append(products.add_integer_product(a, b, *[(a_zero, b_zero), (), (None, b_zero), (a_zero,)][k]))
    x, w, zero = products.codes(1, 7, 9, 8), products.codes(18, 7, 3, 3, dtype=np.int8), np.array(3, np.uint8)
    return products, [*expected, products.add_integer_convolution(x, w, zero, pads=[1, 1, 1, 0])]


INTEGER_SHAPES = [(1, 260, 72), (70, 131, 37), (3, 128, 48), (2, 259, 40)]


def test_bytes_of_either_sign_are_exact(compiled):
    products, expected = _integers(INTEGER_SHAPES)
    assert_same(run(compiled(products.model), **products.feeds), expected)


def test_they_are_exact_in_the_eager_tier_beyond_what_a_float_holds(device):
    products, expected = _integers([(2, 5000, 3)] * 4)
    a, b = np.full((1, 3001), 255, np.uint8), np.full((3001, 2), 127, np.int8)
    expected.append(products.add_integer_product(a, b))
    assert_same(run(cudaep.InferenceSession(products.model, device, "eager"), **products.feeds), expected)


def test_they_are_multiplied_as_bytes():
    assert set(_libraries(_integers(INTEGER_SHAPES)[0])) == {"gemm_int8", "gemm_uint8"}
    for rows in (1, 70):
        products = Products()
        products.add_integer_product(products.codes(rows, 256), products.codes(256, 128, dtype=np.int8))
        assert "= dot_of_four(" in translated(products.model, products.feeds, "staged").source


@pytest.mark.parametrize("tier", ["eager", "compiled"])
def test_requantised_products_round_the_exact_sums(tier):
    products, expected, scales = Products(), [], np.float32([[1 / 8], [1 / 16], [32]])
    for of_a, of_b in SIGNS:
        a, b = products.codes(5, 70, dtype=of_a), products.codes(70, 50, dtype=of_b)
        zeros = [np.array(products.codes(dtype=dtype)) for dtype in (of_a, of_b, of_a)]
        (a_scale, b_scale, y_scale), (a_zero, b_zero, y_zero) = (x.reshape(()) for x in scales), zeros
        rest = b_scale, b_zero, y_scale, y_zero
        products.add("QLinearMatMul", a, a_scale, a_zero, b, *rest)
        products.add("QLinearConv", a.T[None].copy(), a_scale, a_zero, b.T[..., None].copy(), *rest)
        y = np.rint((a.astype(int) - a_zero) @ (b.astype(int) - b_zero) / 4096) + y_zero
        y = y.clip(np.iinfo(of_a).min, np.iinfo(of_a).max).astype(of_a)
        expected += [y, y.T[None]]
    assert_same(run(cudaep.InferenceSession(products.model, "cpu", tier), **products.feeds), expected)
