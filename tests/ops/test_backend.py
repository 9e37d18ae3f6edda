"""`cudaep.backend`."""

import unittest

import numpy as np
import onnx.backend.test
import pytest
from onnx import helper

import cudaep
from cudaep import backend
from tests.ops import node_cases
from tests.ops.one_node import Case, f32, floats


def test_onnx_s_own_runner_takes_the_module(monkeypatch):
    chosen = [
        case
        for name, case in node_cases.cases().items()
        if name in ("test_loop11", "test_sequence_map_add_2_sequences")
    ]
    load = onnx.backend.test.runner.load_model_tests
    monkeypatch.setattr(
        onnx.backend.test.runner,
        "load_model_tests",
        lambda kind: {"node": chosen, "simple": load(kind="simple")}.get(kind, []),
    )
    runner = onnx.backend.test.BackendTest(backend, test_kwargs={"test_loop11": {"rtol": 1e-6}})
    runner.include(r"(loop11|sequence|sign_model).*_cpu")

    result = runner.test_suite.run(unittest.TestResult())
    assert (result.errors, result.failures) == ([], [])
    assert result.testsRun - len(result.skipped) == 11


def test_inputs_by_order_by_name_or_alone_and_outputs_on_the_host(device):
    prepared, x = (
        backend.prepare(Case("Split", 18, floats(4), outputs=2, num_outputs=2).model, device.upper()),
        floats(4),
    )
    for inputs in ([x], (x,), {"in0": x}, x):
        outputs = prepared.run(inputs)
        assert [type(y) for y in outputs] == [np.ndarray] * 2
        np.testing.assert_array_equal([outputs[0], outputs["out1"]], x.reshape(2, 2))
    with pytest.raises(cudaep.FeedError, match=r"each of the inputs \['in0'\], found 2"):
        prepared.run([x, x])


def test_run_model_passes_the_session_s_options_on():
    with pytest.raises(cudaep.UnsupportedError, match="fallback=False"):
        backend.run_model(Case("Trilu", 1, f32([[1]]), domain="com.microsoft").model, [f32([[1]])], fallback=False)


def test_a_seed_repeats_the_draws():
    node = helper.make_node("RandomUniform", [], ["y"], shape=[4])
    first, again, other = (backend.run_node(node, [], seed=seed).y.tolist() for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"node": "Neg"}, "onnx.NodeProto, found str"),
        ({"inputs": {"z": f32(1)}}, r"inputs \['x'\], found \['z'\]"),
        ({"inputs": {"x": f32(1), 0: f32(1)}}, r"found \['x', 0\]"),
        ({"opset_version": "13"}, "opset_version to be a whole number"),
    ],
)
def test_run_node_names_a_bad_argument(changed, words):
    with pytest.raises(cudaep.FeedError, match=words):
        backend.run_node(**{"node": helper.make_node("Neg", ["x"], ["y"]), "inputs": [f32(1)], **changed})


def test_run_node_follows_the_opset():
    node, x = helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 4), np.float32)
    assert backend.run_node(node, [x]).y[0, 0, 0] == 1 / 4
    assert backend.run_node(node, [x], opset_version=11).y[0, 0, 0] == 1 / 8


def test_run_node_takes_omitted_and_repeated_inputs_and_sequences(device):
    def run(op_type, names, inputs):
        return backend.run_node(helper.make_node(op_type, names, ["y"]), inputs, device)[0].tolist()

    assert run("Clip", ["x", "", "high"], [f32([1, 5]), np.float32(2)]) == [1, 2]
    assert run("Mul", ["x", "x"], [f32([3]), f32([3])]) == [9]
    assert run("SequenceAt", ["s", "k"], [[f32([1]), f32([2, 3])], 1]) == [2, 3]
    assert run("OptionalHasElement", ["o"], [None]) is False


def test_supports_device():
    has_gpu = cudaep.InferenceSession(Case("Neg", 13, f32(1)).model).device != "cpu"
    found = [backend.supports_device(name) for name in ("CPU", "CUDA", "CUDA:99", "TPU")]
    assert found == [True, has_gpu, False, False]
