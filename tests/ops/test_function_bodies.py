"""Operators that run as ONNX's function bodies."""

import numpy as np
import onnx.parser
import pytest

import cudaep
from cudaep._graph import functions
from cudaep._ops import registry
from tests.ops.node_cases import assert_same
from tests.ops.one_node import f32, floats, i64
from tests.session.support import parse


@pytest.fixture(autouse=True)
def bodies_in_place_of_operators(monkeypatch):
    """These have bodies that nest, check indices and refer to attributes."""
    for op_type in ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss", "HannWindow"):
        monkeypatch.delitem(registry._versions, ("", op_type))


GROWING = parse(
    """(int64 n, float[1, 5] x, int64[1] label) => (float[T] losses) {
      rows, labels, losses = Loop(n, , x, label) <body = g (i, c, v, k) => (c, w, l, loss) {
        loss = SoftmaxCrossEntropyLoss(v, k)
        step = Cast<to = 1>(i)  row = Mul(x, step)  w = Concat<axis = 0>(v, row)  l = Concat<axis = 0>(k, label)
      }>
    }"""
)


@pytest.mark.parametrize("tier", ["eager", "compiled"])
def test_a_body_whose_operands_grow_and_have_no_declared_type_is_built_once(device, tier, monkeypatch):
    built, build = [], functions.Expander._build
    monkeypatch.setattr(functions.Expander, "_build", lambda self, body: built.append(body.name) or build(self, body))
    feeds = {"n": np.array(6), "x": floats(1, 5), "label": i64([3])}
    (losses,) = cudaep.InferenceSession(GROWING, device, tier).run(None, feeds)
    rows = feeds["x"] * f32([1, 0, 1, 2, 3, 4])[:, None]
    each = np.log(np.exp(rows).sum(1)) - rows[:, 3]
    assert_same(losses, each.cumsum() / f32(range(1, 7)), rtol=1e-5, atol=0)
    assert built == ["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"]


@pytest.mark.parametrize(("device", "tier"), [("sim", "eager"), ("cpu", "auto")])
def test_sequence_map_s_body_reads_outer_values_and_its_own_weights(device, tier):
    model = parse(
        """(seq(float[n]) items, float[1] input_sequence) => (seq(float[n]) y, seq(float[n]) z) {
          y, z = SequenceMap(items) <body = g (float[n] item) => (float[n] a, float[n] b) <float[1] two = {2}> {
            t = Mul(item, two)  a = Add(t, input_sequence)  b = Neg(item)
          }>
        }"""
    )
    session, shift = cudaep.InferenceSession(model, device, tier), f32([10])
    for items in ([floats(3), floats(3) + 1], [floats(2), floats(4), floats(1)], []):
        expected = [[item * 2 + shift for item in items], [-item for item in items]]
        assert_same(session.run(None, {"items": items, "input_sequence": shift}), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("device", "tier"), [("sim", "eager"), ("cpu", "compiled")])
def test_a_fault_in_a_body_names_the_model_s_node_and_the_trip(device, tier):
    with pytest.raises(cudaep.Error, match=r"'Loop#0/body/SoftmaxCrossEntropyLoss#0/.*trip 0 of 'Loop#0': index 7"):
        cudaep.InferenceSession(GROWING, device, tier).run(None, {"n": 2, "x": floats(1, 5), "label": [7]})


def test_a_model_s_function_passes_its_attributes_to_a_body():
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21, "local": 1]>
        main (int64 n) => (float[m] y) { y = local.window<whole = 0>(n) }
        <domain: "local", opset_import: ["": 21]>
        window <whole> (n) => (y) { y = HannWindow<periodic: int = @whole>(n) }"""
    )
    assert_same(cudaep.InferenceSession(model).run(None, {"n": 5}), [f32([0, 0.5, 1, 0.5, 0])], rtol=0, atol=1e-6)
