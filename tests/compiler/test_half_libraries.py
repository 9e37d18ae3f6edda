"""Large half-precision weights on the CPU, which a library converts as it reads them."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import cudaep
from tests.compiler.support import noise, translated
from tests.session.support import parse

DEPTH, COLUMNS = 2051, 2053


@pytest.mark.parametrize(("dtype", "is_transposed"), [(np.float16, 0), (np.float16, 1), (ml_dtypes.bfloat16, 0)])
def test_few_rows_and_many_get_the_product_with_no_wide_copy(dtype, is_transposed):
    weights = noise(DEPTH, COLUMNS).astype(dtype)
    weights[0, :4] = [np.inf, -np.inf, np.nan, 0]
    weights[:, 4] = np.arange(DEPTH, dtype=np.uint16).view(dtype) if dtype == np.float16 else 0  # Denormals.
    text = f"(float[M, {DEPTH}] x) => (y) {{ wide = Cast<to = 1>(w)  y = Gemm<transB = {is_transposed}>(x, wide) }}"
    model = parse(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights.T.copy() if is_transposed else weights, "w"))
    program = translated(model, {"x": noise(20, DEPTH)})
    assert f"gemm_{weights.dtype}" in program.code.libraries
    assert program.arena_size + sum(x.value.nbytes for x in program.constants) < 1.1 * weights.nbytes

    session = cudaep.InferenceSession(model, "cpu", "compiled")
    for rows in (20, 1, 3):
        x = noise(rows, DEPTH)
        with np.errstate(invalid="ignore"):
            expected = x.astype(np.float64) @ weights.astype(np.float64)
        (y,) = session.run(None, {"x": x})
        np.testing.assert_allclose(y, expected, atol=2e-4)
        np.testing.assert_allclose(y[:, 4], expected[:, 4], atol=1e-8)
