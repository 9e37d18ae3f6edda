"""The eager tier's float32 products, which no setting of the caller's may round to TF32."""

import numpy as np
import pytest

import cudaep
from cudaep._devices import asnumpy, sim
from tests.devices.callers import GPUS
from tests.session.support import parse, ramp

LAYOUTS = {
    "plain": lambda xp, x: x,
    "transposed": lambda xp, x: xp.transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)),
    "every other": lambda xp, x: x[..., ::2, ::2],
    "reversed": lambda xp, x: x[::-1],
    "repeated": lambda xp, x: xp.broadcast_to(x[:1], x.shape),
}
PRODUCT = "(float[64, 64] a, float[64, 64] b) => (float[64, 64] y) { y = MatMul(a, b) }"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(4, 4), (2, 3, 4, 4), (3, 1, 1)])
def test_each_layout(cuda_like, layout, shape):
    xp, arrange = cuda_like.xp, LAYOUTS[layout]
    a, b = (arrange(xp, cuda_like.upload(ramp(*shape) - shift)) for shift in (0, 9))
    assert np.array_equal(asnumpy(xp.matmul(a, b)), asnumpy(a) @ asnumpy(b))


def test_it_is_one_launch_of_the_compiled_tiers_product():
    session = cudaep.InferenceSession(parse(PRODUCT), "sim", "eager")
    with sim.record() as log:
        session.run(None, {"a": ramp(64, 64), "b": ramp(64, 64)})
    assert log.launches == ["cublas.gemm", "cudaep_copy"]


@pytest.mark.parametrize("name", GPUS)
def test_the_callers_tf32_does_not_reach_it(monkeypatch, name):
    cupy = pytest.importorskip("cupy")
    cublas, handle, modes = cupy.cuda.cublas, cupy.cuda.Device().cublas_handle, []
    linalg, gemm, tf32_math = cupy._core._routines_linalg, cublas.sgemmStridedBatched, 3

    def watched(*arguments):
        modes.append(cublas.getMathMode(handle))
        gemm(*arguments)

    monkeypatch.setattr(cublas, "sgemmStridedBatched", watched)
    compute_type, math_mode = linalg.get_compute_type(np.float32), cublas.getMathMode(handle)
    a = np.full((64, 64), 1 + 2.0**-16, np.float32)  # TF32 makes it 1.
    try:
        linalg.set_compute_type(np.float32, linalg.COMPUTE_TYPE_TF32)  # As CUPY_TF32=1 does.
        cublas.setMathMode(handle, tf32_math)
        (y,) = cudaep.InferenceSession(parse(PRODUCT), name, "eager").run(None, {"a": a, "b": np.eye(64, dtype="f4")})
        assert (modes, cublas.getMathMode(handle)) == ([cublas.CUBLAS_DEFAULT_MATH], tf32_math)
    finally:
        linalg.set_compute_type(np.float32, compute_type)
        cublas.setMathMode(handle, math_mode)
    assert np.array_equal(y.get(), a)
