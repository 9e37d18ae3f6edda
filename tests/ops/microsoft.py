"""Cases of onnxruntime's own operators, and the ways to hold them against it."""

import numpy as np
import onnx
from onnx import helper

import cudaep
from tests.ops.node_cases import assert_same
from tests.ops.one_node import DEVICES, Case
from tests.ops.symbolic import SymbolicSession


def case(op_type, *inputs, **attributes):
    return Case(op_type, 1, *inputs, domain="com.microsoft", **attributes)


class Samples:
    """Operands that differ from call to call, so that none can stand in for another. Each module has its own."""

    def __init__(self):
        self._random = np.random.default_rng(0)

    def noise(self, *shape, dtype=np.float32):
        return np.asarray(self._random.standard_normal(shape)).astype(dtype)

    def codes(self, *shape, dtype=np.uint8, bits=8):
        low = 0 if np.iinfo(dtype).min == 0 else -(2 ** (bits - 1))
        return np.asarray(self._random.integers(low, low + 2**bits, shape)).astype(dtype)


def assert_matches(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        tolerance = 4e-3 if theirs.dtype == np.float16 else 2e-5
        assert_same(ours, theirs, rtol=tolerance, atol=tolerance)


def check(subject, expected=None):
    """Hold a case against onnxruntime: eagerly on each device, and with every size known only at run time."""
    expected = subject.run_onnxruntime() if expected is None else expected
    for device in DEVICES:
        assert_matches(subject.run(device), expected)
    for assumptions in (True, False):
        assert_matches(SymbolicSession(subject.model, assumptions).run(subject.feeds), expected)


def check_compiled(cases, device, expected=None):
    """Hold cases against onnxruntime as one compiled program, which costs one run of the compiler."""
    graph, feeds = onnx.GraphProto(name="all"), {}
    for k, subject in enumerate(cases):
        part = onnx.compose.add_prefix_graph(subject.model.graph, f"case{k}_")
        for field in ("node", "input", "output"):
            getattr(graph, field).extend(getattr(part, field))
        feeds |= {f"case{k}_{name}": value for name, value in subject.feeds.items()}
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    session = cudaep.InferenceSession(
        helper.make_model(graph, opset_imports=opsets), device, "compiled", fallback=False
    )
    expected = [y for subject in cases for y in subject.run_onnxruntime()] if expected is None else expected
    assert_matches(session.run(None, feeds), expected)
