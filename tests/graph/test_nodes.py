"""Attributes, opsets, and nodes against their schemas and their bodies."""

import numpy as np
import onnx
import pytest

from cudaep._graph import ValueType, load
from tests.graph.models import assert_refused, loop, parse


def test_attributes_become_plain_python():
    model = parse('y = local.Novel <i = 1, f = 0.5, s = "a", ii = [1, 2], ff = [0.5], ss = ["a"], t = int32 {7}> (x)')
    declared = onnx.helper.make_sequence_type_proto(onnx.helper.make_tensor_type_proto(1, ["n", 2, None]))
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("type", declared))
    attributes = dict(load(model).graph.nodes[0].attributes)
    tensor = attributes.pop("t")
    assert (tensor.dtype, tensor.shape, tensor.item(), tensor.flags.writeable) == (np.int32, (), 7, False)
    assert attributes.pop("type") == ValueType("sequence", False, np.dtype(np.float32), ("n", 2, None))
    assert attributes == {"i": 1, "f": 0.5, "s": "a", "ii": (1, 2), "ff": (0.5,), "ss": ("a",)}


@pytest.mark.parametrize(("opset", "axis"), [(11, 1), (13, -1), (999, -1), (2**40, -1)])
def test_defaults_come_from_the_schema_of_the_opset(opset, axis):
    (node,) = load(parse("y = Softmax(x)", opset=opset)).graph.nodes
    assert (node.opset, node.attributes) == (opset, {"axis": axis})


def test_the_default_domain_has_two_spellings():
    model = parse("t = ai.onnx.Neg(x) y = Cast <to = 1> (t)")
    model.opset_import[0].domain = "ai.onnx"
    nodes = load(model).graph.nodes
    assert [(node.domain, node.opset) for node in nodes] == [("", 21)] * 2
    assert nodes[1].attributes["to"] == 1


def test_omitted_inputs_beyond_the_schema_are_dropped():
    model = parse("y = Neg(x)")
    model.graph.node[0].input.append("")
    graph = load(model).graph
    assert graph.nodes[0].inputs == graph.inputs


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ("y = Add(x)", "expected 2 inputs for Add (opset 21) but found 1"),
        ("y = Clip(x, x, x, x)", "expected 1 to 3 inputs"),
        ("y = Sum()", "expected at least 1 input "),
        ("y, z = Neg(x)", "expected 1 output for Neg (opset 21) but found 2"),
        ("y = Where(x, , x)", "input 1 ('X')"),
        ("y = Sum(x, , x)", "input 1"),
        ("y = Concat(x)", "'axis', which Concat (opset 21) requires"),
        ("y = Concat <axis = 0.5> (x)", "to be INT but found FLOAT"),
        ("y = Softmax <axes = 0> (x)", "attribute 'axes'; is it 'axis'"),
        ("y = Softmax <axis = 0, axis = 1> (x)", "second"),
        ("y = Constant()", "exactly one value attribute"),
        ("y = Constant <value_int = 1, value_float = 1.0> ()", "value_int, value_float"),
    ],
)
def test_bad_nodes(node, words):
    assert_refused(parse(f"[culprit] {node}"), "<ModelProto>: culprit: ", words)


def test_the_default_opset_must_be_imported_and_positive():
    assert_refused(parse("y = Neg(x)", opset=0), "opset of at least 1")
    model = parse("y = Neg(x)")
    del model.opset_import[:]
    assert_refused(model, "'ai.onnx'", "found none")


def scan(attributes="num_scan_inputs = 1", body="(s, e) => (s, e)", outputs="y, z", inputs="x, x", opset=21):
    return parse(f"[walk] {outputs} = Scan({inputs}) <{attributes}, body = g {body} {{}}>", opset=opset)


def branches(then, otherwise):
    return parse(f"[pick] y = If(x) <then_branch = t {then} {{}}, else_branch = e {otherwise} {{}}>")


def test_scan_8_becomes_a_scan_over_the_batch_around_one_over_time():
    (outer,) = load(scan(inputs='"", x, x', opset=8)).graph.nodes
    (inner,) = outer.attributes["body"].nodes
    assert [(len(node.inputs), node.attributes["num_scan_inputs"]) for node in (outer, inner)] == [(2, 2), (2, 1)]


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (loop("", "v"), "decode: expected the body to return 2 outputs"),
        (parse("y = Loop(x, x, x) <body = g (i, c) => (c, i) {}>"), "take 3 inputs"),
        (parse("y = Loop(x, x, x, x) <body = g (i, c, a, b) => (c, a) {}>"), "at least 2 outputs"),
        (branches("(a) => (x)", "() => (x)"), "pick: expected then_branch to take 0 inputs"),
        (branches("() => (x)", "() => (x, x)"), "pick: expected else_branch to return 1 output"),
        (scan(body="(s) => (s, s)"), "walk: expected the body to take 2 inputs"),
        (scan(body="(s, e) => (s)"), "return 2 outputs"),
        (scan(opset=8), "take 1 input "),
        (scan("num_scan_inputs = 3"), "from 1 to 2 but found 3"),
        (scan("num_scan_inputs = 0"), "from 1 to 2 but found 0"),
        (scan("num_scan_inputs = 1, scan_input_axes = [0, 0]"), "scan_input_axes to have 1 element"),
        (scan("num_scan_inputs = 2, scan_output_axes = [0]"), "scan_output_axes to have 2 elements"),
        (scan("num_scan_inputs = 1, scan_output_directions = [2]"), "0 (forward) or 1 (reverse)"),
        (scan("num_scan_inputs = 1, directions = [0, 1]", inputs="x, x, x", opset=8), "directions to have 1"),
    ],
)
def test_bodies_that_do_not_fit_their_node(model, words):
    assert_refused(model, words)
