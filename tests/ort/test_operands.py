"""A fused node's operands on the host: small ones pass through C, and large outputs are written in place."""

import numpy as np
import onnx
import pytest

from cudaep.ort import _abi
from cudaep.ort._regions import FusedNode
from tests.ort.models import DOUBLED, FEEDS, doubling
from tests.ort.support import plugin
from tests.session.support import assert_same, parse, ramp


def test_a_small_run_calls_the_c_api_only_from_c(monkeypatch):
    session = plugin(doubling(), "cpu")
    session.run(None, FEEDS)
    for name in ("KernelContext_GetInput", "KernelContext_GetOutput", "GetTensorData"):
        monkeypatch.setattr(_abi.api, name, None)
    assert_same(session.run(None, FEEDS), DOUBLED)


@pytest.mark.parametrize("dtype", ["float", "float16", "int8", "uint64", "bool"])
def test_scalars_views_and_sizes_that_change_from_run_to_run(dtype):
    model = parse(
        f"""({dtype} s, {dtype}[N, 2] x) => ({dtype} t, {dtype}[2, N] turned, {dtype}[N, 2] same) {{
          t = Identity(s)  turned = Transpose(x)  same = Identity(x)
        }}"""
    )
    session = plugin(model, "cpu", tier="eager")
    kind = onnx.helper.tensor_dtype_to_np_dtype(model.graph.input[0].type.tensor_type.elem_type)
    for rows in (3, 3, 0, 1, 200_000, 200_000, 2, 2):
        s, x = np.ones((), kind), (ramp(rows, 2) % 7).astype(kind)
        assert_same(session.run(None, {"s": s, "x": x}), [s, x.T, x])


def test_a_large_output_is_never_copied(made):
    session = plugin(parse("(float[200000] x) => (float[200000] y) { y = Neg(x) }"), "cpu", tier="compiled")
    (region,) = made(FusedNode)
    for _ in range(3):
        assert_same(session.run(None, {"x": ramp(200_000)}), [-ramp(200_000)])
        assert region._executor.lock.last_run.launches == 1
