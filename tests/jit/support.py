"""Holding a jitted function against the same function in NumPy."""

import copy

import numpy as np
import onnx
import pytest

import cudaep


def assert_same(found, wanted, tolerance=1e-9):
    """Equal structures, types and shapes. Integers are equal, and floats close, by their own precision at least."""
    if isinstance(wanted, dict):
        assert list(found) == list(wanted)
        found, wanted = list(found.values()), list(wanted.values())
    if isinstance(wanted, tuple | list):
        assert (type(found), len(found)) == (type(wanted), len(wanted))
        for ours, theirs in zip(found, wanted, strict=True):
            assert_same(ours, theirs, tolerance)
    elif wanted is None or isinstance(wanted, str):
        assert found == wanted
    else:
        found, wanted = cudaep.asnumpy(found), np.asarray(wanted)
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind in "fc":
            tolerance = max(tolerance, 16 * np.finfo(wanted.dtype).eps)
            np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(found, wanted)


def check(function, *arguments, device="cpu", tier="eager", tolerance=1e-9):
    """The jitted function, which has given NumPy's result and left the arguments as NumPy does."""
    jitted = function if isinstance(function, cudaep.JittedFunction) else cudaep.jit(function, device, tier)
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    with np.errstate(all="ignore"):
        wanted = jitted.__wrapped__(*theirs)
    assert_same(jitted(*ours), wanted, tolerance)
    assert_same(*([x for x in own if isinstance(x, np.ndarray)] for own in (ours, theirs)), tolerance)
    return jitted


def check_exported(jitted, *arguments, tolerance=1e-9):
    """The model for some numbers and real arrays passes the checker, and onnxruntime gives what the session does."""
    onnxruntime = pytest.importorskip("onnxruntime")
    model = jitted.onnx(*arguments)
    onnx.checker.check_model(model, full_check=True)
    assert {x.domain for x in model.opset_import} == {""}
    feeds = dict(zip(jitted.__wrapped__.__code__.co_varnames, map(np.asarray, arguments), strict=False))
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    found = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    assert_same(found, jitted.session(*arguments).run(None, feeds), tolerance)
