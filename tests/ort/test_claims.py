"""Which nodes the provider takes, and in what form."""

import logging

import numpy as np
import onnx
import onnxruntime
import pytest

import cudaep.ort
from cudaep._ops import registry
from cudaep.ort import _claims
from cudaep.ort._kernels import LoopHelper
from cudaep.ort._regions import FusedNode
from tests.ort import models
from tests.ort.models import FEEDS, loop_of, through_text
from tests.ort.support import PROVIDER, plugin, reference, session_options
from tests.session.support import assert_same, f32, parse, ramp


@pytest.fixture(autouse=True)
def log(caplog):
    caplog.set_level(logging.DEBUG, "cudaep.ort")


def agrees(model, device, loop="fused", feeds=FEEDS, **settings):
    session = plugin(model, device, loop, tier="eager", **settings)
    assert_same(session.run(None, feeds), reference(model).run(None, feeds))
    return session


def test_a_whole_model_is_one_region(device, made):
    _session = agrees(models.all_three(), device)
    assert len(made(FusedNode)) == 1


def test_what_is_not_supported_stays_with_other_providers_and_is_logged(device, made, caplog):
    model = parse(
        f"""(float[2] x) => (float[2] y) {{
          a = Neg(x)
          {through_text("a", "b")}
          side = Abs(x)
          c = Add(a, b)
          y = Mul(c, side)
        }}"""
    )
    _session = agrees(model, device, feeds={"x": f32(1, 2)}, alone=False)
    assert len(made(FusedNode)) == 2
    assert "Cast 'to_text' is left to other providers: 'text' has type tensor(string)" in caplog.text
    with pytest.raises(Exception, match="fallback to CPU EP has been explicitly disabled"):
        plugin(model, device)


def test_a_loop_inside_one_that_is_not_supported_is_still_fused(device, made, caplog):
    inner = """[inner] u = Loop(n, go, v) <body = h (int64 j, bool e, float[2] p) => (bool f, float[2] q) {
      f = Identity(e)
      q = Add(p, step)
    }>"""
    _session = agrees(loop_of(f"{inner} {through_text('u', 'w')}", step=f32(1, 5)), device, alone=False)
    assert "Loop 'outer' is left to other providers: it holds Cast 'to_text'" in caplog.text
    assert sum("Loop 'inner'" in region.explain() for region in made(FusedNode)) == 1


def test_only_a_loop_that_carries_a_sequence_is_fused_in_kernel_mode(device, made, caplog):
    _session = agrees(models.collecting(), device, "kernel")
    assert "Loop 'collect' is fused, because no kernel can give a sequence" in caplog.text
    assert [x for x in caplog.messages if "comes from" in x] == ["Loop 'plain' comes from CreateLoopKernel"]
    assert (len(made(FusedNode)), len(made(LoopHelper))) == (1, 1)


def test_nodes_between_those_that_share_a_sequence_are_fused_with_them(device, made):
    model = parse(
        """(float[2] x) => (float[2] y) {
          negative = Neg(x)
          pair = SequenceConstruct(x, negative)
          length = SequenceLength(pair)
          last = Sub(length, one)
          y = SequenceAt(pair, last)
        }""",
        one=1,
    )
    _session = agrees(model, device, "kernel", {"x": f32(1, 2)})
    assert len(made(FusedNode)) == 1


def test_a_region_in_a_body_is_put_back_when_its_loop_is_fused(device):
    body = """big = Greater(i, zero)
      w = If(big) <
        then_branch = yes () => (float[2] a) { pair = SequenceConstruct(v, step) a = SequenceAt(pair, i) },
        else_branch = no () => (float[2] b) { b = Add(v, step) }>"""
    model = models.collecting(body)
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (np.array(0), f32(3, 4)), ("zero", "step")))
    agrees(model, device, "kernel", {**FEEDS, "n": np.array(2)})


@pytest.mark.parametrize(
    ("signature", "rest"),
    [
        ("seq(float[2]) y", "y = SequenceInsert(pair, a)"),
        ("float[?] y", f"b = SequenceAt(pair, zero) {through_text('b', 'c')} more = SequenceInsert(pair, c) "
         "y = ConcatFromSequence <axis = 0> (more)"),
    ],
)  # fmt: skip
def test_a_sequence_that_would_leave_a_region_stays_with_other_providers(device, loop, signature, rest, caplog):
    model = parse(
        f"(float[2] x) => ({signature}) {{ a = Neg(x) [both] pair = SequenceConstruct(x, a) {rest} }}", zero=0
    )
    agrees(model, device, loop, {"x": f32(1, 2)}, alone=False)
    assert "SequenceConstruct 'both' is left to other providers: it shares a sequence" in caplog.text


ATTRIBUTES = """(float[3, 1, 2] x, float[1, 2, 2] w, float[1, 2, 2] r)
    => (float[?, ?, ?] a, float[?, ?] b, int32[?, ?] c) {
  "", h = RNN <hidden_size = 2, activations = ["LeakyRelu"], activation_alpha = [0.5], direction = "reverse"> (x, w, r)
  turned = Transpose <perm = [2, 0, 1]> (h)
  a = LeakyRelu <alpha = 0.25> (turned)
  b = Einsum <equation = "ijk->ki"> (x)
  size = Shape <start = -2> (b)
  c = ConstantOfShape <value = int32[1] {7}> (size)
}"""


def test_every_kind_of_attribute_arrives(device, loop):
    agrees(parse(ATTRIBUTES), device, loop, {"x": ramp(3, 1, 2) - 4, "w": ramp(1, 2, 2), "r": ramp(1, 2, 2) - 3})


@pytest.mark.parametrize("dtype", ["float16", "double", "int8", "uint64", "bool"])
def test_element_types_and_empty_tensors(device, loop, dtype):
    model = parse(f"({dtype}[N, 2] x) => ({dtype}[2, N] y) {{ y = Transpose(x) }}")
    session = plugin(model, device, loop)
    kind = onnx.helper.tensor_dtype_to_np_dtype(model.graph.input[0].type.tensor_type.elem_type)
    for x in (ramp(3, 2).astype(kind), np.zeros((0, 2), kind)):
        assert_same(session.run(None, {"x": x}), [x.T])


def test_an_initializer_may_be_overridden_or_lie_in_another_file(device, loop, tmp_path):
    model = parse(
        "(float[512] x, float[512] bias) => (float[512] y) { z = Mul(x, weights) y = Add(z, bias) }",
        weights=ramp(512),
        bias=np.ones(512, np.float32),
    )
    cudaep.ort.register()
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    providers = [(PROVIDER, {"device": device, "loop": loop})]
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", session_options(), providers)
    x = np.full(512, 2, np.float32)
    assert_same(session.run(None, {"x": x}), [2 * ramp(512) + 1])
    assert_same(session.run(None, {"x": x, "bias": x}), [2 * ramp(512) + 2])


def test_a_failure_while_claiming_is_no_silent_fallback(monkeypatch):
    monkeypatch.setattr(_claims.Claims, "of", lambda *_: 1 / 0)
    with pytest.raises(Exception, match="ZeroDivisionError"):
        plugin(models.doubling(), "cpu", alone=False)


def test_a_bad_index_is_an_error_that_names_the_node_and_the_session_goes_on(device, loop):
    session = plugin(loop_of("[pick] k = Gather(v, i) w = Add(v, k)"), device, loop)
    with pytest.raises(Exception, match=r"pick' \(Gather\)" + (", trip 2" if loop == "fused" else "")):
        session.run(None, FEEDS)
    assert_same(session.run(["y"], {**FEEDS, "n": np.array(2)}), [f32(5, 6)])


def test_regions_in_sibling_branches_are_kept_apart(device, loop):
    def branch(name, step):
        return f"{name} () => (float[2] {name}) {{ a = {step}(v, two) {through_text('a', 'b')} {name} = Neg(b) }}"

    body = (
        f"big = Greater(i, zero) w = If(big) <then_branch = {branch('p', 'Mul')}, else_branch = {branch('q', 'Add')}>"
    )
    agrees(loop_of(body, zero=0, two=f32(2, 2)), device, loop, alone=False)


def test_a_function_body_of_onnx_is_fused_in_either_mode(device, loop, made, monkeypatch):
    monkeypatch.delitem(registry._versions, ("", "DynamicQuantizeLinear"))
    session = plugin(parse("(float[2] x) => (uint8[2] y) { y, s, z = DynamicQuantizeLinear(x) }"), device, loop)
    assert session.run(None, {"x": f32(1, 5)})[0].tolist() == [51, 255]
    assert len(made(FusedNode)) == 1
