"""Weights that do not fit in a cache are streamed as they lie, and are held once."""

import tracemalloc

import numpy as np
import pytest

import cudaep
from tests.compiler.support import assert_close, noise, translated
from tests.session.support import parse

WIDTH, WIDER = 1027, 1101


def two_layers(rows, wider=WIDER):
    """The second layer's weights are stored transposed, as PyTorch's are."""
    up, down = noise(WIDTH, wider) / 32, noise(WIDTH, wider)[::-1].copy() / 32
    model = parse(
        f"""(int64 n, float[{rows},{WIDTH}] x) => (y) {{
          y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) {{
            wide = MatMul(v, up)  bent = Tanh(wide)  w = Gemm<transB = 1>(bent, down)
          }}>
        }}""",
        up=up,
        down=down,
    )
    return model, lambda x: np.tanh(x.astype(np.float64) @ up) @ down.T


@pytest.mark.parametrize("counts", [[1], [5], [20], [1, 2, 7, 70, 0]], ids=str)
def test_products_are_right_for_any_number_of_rows(counts):
    model, layers = two_layers("rows")
    session = cudaep.InferenceSession(model, "cpu", "compiled")
    for rows in counts:
        x = noise(rows, WIDTH)
        assert_close(session.run(None, {"n": 2, "x": x}), [layers(layers(x)).astype(np.float32)])


@pytest.mark.parametrize("launch", ["block", "grid", "staged"])
def test_cuda_uses_them_as_they_lie_too(launch):
    (model, layers), x = two_layers(1), noise(1, WIDTH)
    session = cudaep.InferenceSession(model, "sim", launch=launch)
    assert_close(session.run(None, {"n": 1, "x": x}), [layers(x).astype(np.float32)])


def test_compiling_and_running_copies_no_weights():
    # Python's table of interned strings may grow at any time, by some MiB, so the weights are far larger than that.
    wider = 5 * WIDER
    (model, _), feeds = two_layers(1, wider), {"n": 1, "x": noise(1, WIDTH)}
    session = cudaep.InferenceSession(model, "cpu", "compiled")
    tracemalloc.start()
    try:
        session.run(None, feeds)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * WIDTH * wider / 2
    assert len(translated(model, feeds).source) < 100_000
