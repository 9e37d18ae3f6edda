"""Products that go to the CPU's libraries, and the one program that a heavy model gets for all lengths."""

import numpy as np
import pytest

import cudaep
from cudaep._compiler.lower import statements, values
from cudaep._execution import program_files
from tests.compiler.products import Products
from tests.compiler.support import assert_agrees, assert_close, count_translations, noise, planned
from tests.session.support import parse


@pytest.fixture(autouse=True)
def every_model_is_heavy(monkeypatch):
    monkeypatch.setattr(values, "MOST_REPACKED_BYTES", 0)
    monkeypatch.setattr(values, "_NEGLIGIBLE_BYTES", 0)
    monkeypatch.setattr(program_files, "MOST_REPACKED_BYTES", 0)


CASES = [
    ("MatMul", (1, 300), (300, 70), {}),
    ("MatMul", (2, 1, 9, 40), (3, 40, 33), {}),
    ("Gemm", (130, 3), (50, 130), {"transA": 1, "transB": 1}),
    ("Einsum", (5, 30, 3), (3, 37, 30), {"equation": "mkj,jnk->mn"}),
    ("Conv", (1, 5, 301), (9, 5, 7), {"dilations": [3], "pads": [9, 2]}),
    ("Conv", (2, 8, 13, 11), (17, 8, 3, 2), {"strides": [2, 1], "pads": [1, 0, 1, 1]}),
    ("Conv", (1, 12, 9, 9), (18, 4, 3, 3), {"group": 3}),
    ("Conv", (1, 4, 5, 6, 7), (10, 4, 2, 2, 3), {"strides": [1, 1, 2]}),
    ("ConvTranspose", (1, 16, 50), (16, 9, 4), {"strides": [2]}),
]


def test_products_and_convolutions_of_every_kind_are_calls():
    products = Products()
    for op_type, a, b, attributes in CASES:
        products.add(op_type, products.noise(*a), products.noise(*b) / 8, **attributes)
    block = planned(products.model, products.feeds).lowered.block
    assert [x.library for x in statements.every(block) if isinstance(x, statements.Call)] == ["gemm_float32"] * 9
    assert_agrees(cudaep.InferenceSession(products.model, "cpu", "compiled"), products.model, products.feeds)


def test_sizes_that_are_known_only_at_run_time_may_be_anything():
    model = parse("(float[M, K] a, float[K, N] b) => (y) { y = MatMul(a, b) }")
    session = cudaep.InferenceSession(model, "cpu", "compiled")
    # The last is too deep for the library's sums.
    sizes = [(70, 290, 280), (71, 291, 281), (1, 1, 1), (0, 5, 3), (4, 0, 3), (4, 5, 0), (3, 257, 17), (2, 70_000, 2)]
    for m, k, n in sizes:
        a, b = noise(m, k), noise(k, n) / max(k, 1) ** 0.5
        assert_close(session.run(None, {"a": a, "b": b}), [a @ b])
    assert "gemm_float32" in session._executor.programs.decision(session._model.graph).code.libraries


def test_a_heavy_model_gets_one_program_for_all_lengths(monkeypatch):
    translations, w = count_translations(monkeypatch), noise(64, 96)
    session = cudaep.InferenceSession(parse("(float[B, T, 64] x) => (y) { y = MatMul(x, w) }", w=w), "cpu")
    for length in (7, 7, 7, 30, 1, 0, 12):
        x = noise(1, length, 64)
        assert_close(session.run(None, {"x": x}), [x @ w])
    assert len(translations) == 1
    assert_close(session.run(None, {"x": noise(3, 2, 64)}), [noise(3, 2, 64) @ w])


def test_a_length_that_the_compiler_must_know_stays_a_constant():
    model = parse("(float[T, 64] x, int64[R] to) => (y) { t = MatMul(x, w)  y = Reshape(t, to) }", w=noise(64, 96))
    session = cudaep.InferenceSession(model, "cpu")
    for length in (7, 7, 30):
        assert_agrees(session, model, {"x": noise(length, 64), "to": np.array([-1, 8, 12])})
    assert "compiled, in one program" in session.explain()


def test_huge_activations_do_not_overflow_before_the_blocks_are_scaled():
    attributes = "K = 128, N = 64, bits = 4, block_size = 32"
    text = f"(float[1, 128] x) => (y) {{ y = com.microsoft.MatMulNBits<{attributes}>(x, w, scales) }}"
    model = parse(text, w=np.full((64, 4, 16), 0xFF, np.uint8), scales=np.full((64, 4), 2.0**-20, np.float32))
    (y,) = cudaep.InferenceSession(model, "cpu", "compiled").run(None, {"x": np.full((1, 128), 2.0**124, np.float32)})
    np.testing.assert_array_equal(y, np.full((1, 64), 128 * 7 * 2.0**104, np.float32))
