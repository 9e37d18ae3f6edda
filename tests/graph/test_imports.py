"""Operators of a domain that the model does not import."""

import onnxruntime
import pytest

import cudaep
from tests.session.support import assert_fails, assert_same, f32, parse

pytestmark = pytest.mark.filterwarnings("ignore:cudaep runs")

FEEDS = {"x": f32(-1, 0, 2)}


def model_of(nodes):
    return parse(f"(float[3] x) => (float[3] y) {{ {nodes} }}", two=2, yes=True)


def on_onnxruntime(model):
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, FEEDS)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = com.microsoft.Gelu(x)",
        "y = ai.onnx.ml.Binarizer<threshold = 0.5>(x)",
        # These attributes came with the domain's second version.
        "y = ai.onnx.ml.LabelEncoder<keys_floats = [2.0], values_floats = [7.0]>(x)",
        """y = Loop(two, yes, x) <body = g (int64 i, bool c, float[3] v) => (bool d, float[3] w) {
          d = Identity(c)
          w = If(c) <then_branch = t () => (float[3] p) {
                       at = Constant<value = int64[3, 1] {2, 0, 1}>() p = com.microsoft.GatherND(v, at) },
                     else_branch = e () => (float[3] q) { q = Neg(v) }>
        }>""",
    ],
)
def test_the_domain_is_taken_at_its_newest_opset(device, nodes):
    model = model_of(nodes)
    assert_same(cudaep.InferenceSession(model, device).run(None, FEEDS), on_onnxruntime(model))


def test_so_is_the_default_domain():
    model = model_of("y = Clip(x, , top) top = Constant<value_float = 1.0>()")
    del model.opset_import[0]
    assert_same(cudaep.InferenceSession(model, "cpu").run(None, FEEDS), [f32(-1, 0, 1)])


def test_a_function_need_not_import_it_either():
    model = parse(
        """(float[3] x) => (float[3] y) { y = local.Smooth(x) }
        <domain: "local", opset_import: ["": 21]> Smooth (a) => (b) { b = com.microsoft.Gelu(a) }"""
    )
    expected = on_onnxruntime(model_of("y = com.microsoft.Gelu(x)"))
    assert_same(cudaep.InferenceSession(model, "cpu").run(None, FEEDS), expected)


def test_an_operator_that_nobody_has_is_refused_with_the_missing_import():
    model = model_of("[culprit] y = other.Thing(x)")
    assert_fails(lambda: cudaep.InferenceSession(model, "cpu"), "other.Thing", "opset import for 'other'", "'culprit'")
