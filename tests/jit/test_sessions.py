"""Sessions that a jitted function calls."""

import pickle

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper

import cudaep
from cudaep._session import output_types
from cudaep._session.session import model_of
from tests.jit.support import assert_same, check_exported

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


def model(text, opset=18, more="", **weights):
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{more}]> main {text}')
    proto.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return proto


def session(text, opset=18, more="", **weights):
    return cudaep.InferenceSession(model(text, opset, more, **weights), "cpu", "eager")


def cell(width=4, seed=0):
    weights = np.random.default_rng(seed).normal(0, width**-0.5, (width, width)).astype(np.float32)
    return session(
        f"""(float[{width}] x, float[{width}] h) => (float y, float[{width}] new) {{
            [mix] mixed = MatMul(h, w)  sum = Add(mixed, x)  new = Tanh(sum)  y = ReduceSum<keepdims = 0>(new) }}""",
        w=weights,
    )


def recur(step, xs):
    h, ys = np.zeros(xs.shape[1], np.float32), []
    for x in xs:
        y, h = step.run(None, {"x": x, "h": h})
        ys.append(y.item())
    return np.array(ys), h


def check(function, *arguments, device="cpu", tier="eager"):
    jitted = cudaep.jit(function, device, tier)
    assert_same(jitted(*arguments), function(*arguments), 1e-5)
    return jitted


def refusal(function, *arguments):
    with pytest.raises(cudaep.Error) as caught:
        cudaep.jit(function, "cpu", "eager")(*arguments)
    assert "test_sessions.py, line" in str(caught.value)
    return str(caught.value)


def test_a_loop_around_a_session_is_one_program(device):
    step, xs = cell(), np.tile(X, (10, 1))
    jitted = check(recur, step, xs, device=device, tier="compiled")
    last_run = jitted.session(step, xs).last_run
    assert last_run.trips == 30 and last_run.launches < 5


def test_another_session_is_never_mistaken_for_the_first():
    class Holder:
        def __call__(self, xs):
            return recur(self.step, xs)

    jitted = cudaep.jit(holder := Holder(), "cpu", "eager")
    for seed in range(3):
        holder.step = cell(seed=seed)
        assert_same(jitted(X), holder(X), 1e-5)


def test_names_and_keywords():
    step = cell()

    def named(x):
        feeds = {each.name: x[: each.shape[0]] for each in step.get_inputs() if each.type == "tensor(float)"}
        names = [each.name for each in step.get_outputs()]
        (new,) = step.run(input_feed=feeds, output_names=names[1:])
        return dict(zip(names, step.run(names, feeds))), cudaep.asnumpy(new)  # noqa: B905

    check(named, X.ravel())


def test_numbers_and_lists_take_the_type_of_their_input():
    step = session("(float[1] a, int32[2] b, int8 c) => (a2, b2, c2) { a2 = Neg(a)  b2 = Neg(b)  c2 = Neg(c) }")

    def negated(a, n):
        return step.run(None, {"a": a, "b": [n, 2], "c": 3.0})

    check(negated, 0.1, 5)
    assert "does not fit" in refusal(negated, 0.1, 2**40)
    assert "fit int8" in refusal(lambda: step.run(None, {"a": 1, "b": [1, 2], "c": 300}))


def test_an_initializer_may_be_overridden():
    step = session("(float[4] x, float[4] k) => (y) { y = Mul(x, k) }", k=X[0])

    def both(x):
        return step.run(None, {"x": x})[0], step.run(None, {"x": x, "k": x})[0]

    check_exported(check(both, X[1]), X[1])


@pytest.mark.parametrize(
    ("names", "feeds", "problem"),
    [
        (None, {"x": X[0].astype(float), "h": X[0]}, "expected float32[4], found float64[4]; convert it with"),
        (None, {"x": X[0, :3], "h": X[0]}, "the input 'x': expected float32[4], found float32[3]"),
        (None, {"x": X, "h": X[0]}, "the input 'x': expected float32[4], found float32[3, 4]"),
        (None, {"x": X[0]}, "no feed for the input 'h'"),
        (None, {"x": X[0], "h": X[0], "z": X[0]}, "the model has no input 'z'"),
        (["z"], {"x": X[0], "h": X[0]}, "the model has no output 'z'"),
    ],
)
def test_bad_calls_are_refused(names, feeds, problem):
    assert problem in refusal(lambda step, names, feeds: step.run(names, feeds), cell(), names, feeds)


def test_a_length_that_shows_at_run_time_is_checked():
    assert "another length on axis 0" in refusal(lambda step, x: step.run(None, {"x": x[x > 0], "h": x}), cell(), X[1])


@pytest.mark.parametrize("declared", ["y", "float[1, 4] y", "float[7] y"])
def test_declared_shapes_are_only_hints(declared):
    step = session(f"(float[N, 4] x) => ({declared}) {{ y = Concat<axis = 0>(x, x) }}")

    def doubled(x, n):
        for _ in range(n):
            (x,) = step.run(None, {"x": x})
        return x / len(x), x.shape

    check_exported(check(doubled, X, 2), X, 2)


def test_the_declared_rank_of_a_large_model_is_checked(monkeypatch):
    monkeypatch.setattr(output_types, "_MOST_TRACED_NODES", 0)

    def length(step, x):
        return len(step.run(None, {"x": x})[0])

    check(length, session("(float[N, 4] x) => (float[1, 4] y) { y = Neg(x) }"), X)
    assert "has not the rank" in refusal(length, session("(float[N, 4] x) => (float[4] y) { y = Neg(x) }"), X)


def test_a_model_of_many_fused_operators_is_not_traced_for_its_types(monkeypatch):
    monkeypatch.setattr(output_types, "infer_outputs", None)
    body = " ".join(f"x{k + 1} = com.microsoft.Gelu(x{k})" for k in range(70))
    step = session(f"(float[3, 4] x0) => (float[3, 4] x70) {{ {body} }}", 17, ', "com.microsoft": 1')
    check(lambda x: step.run(None, {"x0": x}), X)


def test_models_keep_their_opsets_functions_and_subgraphs():
    def with_function(opset, body):
        text = f"""(float[2, 3, 2] x) => (float[2, 3, 2] y) {{
            total = ReduceSum<keepdims = 0>(x)  zero = Constant<value = float {{0}}>()  is_up = Greater(total, zero)
            y = If(is_up) <then_branch = a () => (u) {{ u = local.F(x) }}, else_branch = b () => (v) {{ v = Neg(x) }}>
        }} <domain: "local", opset_import: ["": {opset}]> F (p) => (q) {{ q = {body} }}"""
        return session(text, opset, ', "local": 1')

    # Before opset 13, Softmax takes all the axes from its own on.
    old, new = with_function(11, "Softmax<axis = 1>(p)"), with_function(23, "Softmax<axis = 1>(p)")

    def chained(x):
        return [y.run(None, {"x": z})[0] for y in (old, new) for z in (x, -x)]

    x = X.reshape(2, 3, 2) + 0.5
    check_exported(check(chained, x), x, tolerance=1e-5)


def test_an_operator_of_another_domain_is_exported_with_its_import():
    onnxruntime = pytest.importorskip("onnxruntime")
    step = session("(float[3, 4] x) => (y) { y = com.microsoft.Gelu(x) }", 17, ', "com.microsoft": 1')
    exported = check(lambda x: step.run(None, {"x": x})[0] + 1, X).onnx(X)
    onnx.checker.check_model(exported, full_check=True)
    found = onnxruntime.InferenceSession(exported.SerializeToString()).run(None, {"x": X})
    assert_same(found[0], step.run(None, {"x": X})[0] + 1, 1e-5)


def test_weights_are_shared_and_held_once():
    step, xs = cell(64), np.ones((3, 64), np.float32)

    def twice(xs):
        return recur(step, xs), recur(step, -xs)

    jitted = check(twice, xs)
    (weights,) = model_of(step).graph.constants.values()
    ours = [x for x in model_of(jitted.session(xs)).graph.all_constants().values() if x.shape == weights.shape]
    assert len(ours) == 1 and np.shares_memory(ours[0], weights)
    assert jitted.onnx(xs).ByteSize() < 2 * weights.nbytes
    check_exported(jitted, xs, tolerance=1e-5)
    assert_same(pickle.loads(pickle.dumps(jitted.session(xs))).run(None, {"xs": xs})[1], twice(xs)[0][1], 1e-5)


def test_external_data(tmp_path):
    proto = model("(float[4] x) => (y) { y = MatMul(w, x) }", w=np.tile(X, (9, 1)))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    step = cudaep.InferenceSession(tmp_path / "m.onnx", "cpu")
    check_exported(check(lambda x: step.run(None, {"x": x}), X[0]), X[0], tolerance=1e-5)


def test_an_error_names_the_line_and_the_node():
    step = session("(int64 k) => (y) { [lookup] y = Gather(table, k) }", table=X)
    problem = refusal(lambda k: step.run(None, {"k": k}), 7)
    assert "the called model's node 'lookup'" in problem and "7" in problem


def test_a_profile_names_the_line_and_the_node():
    assert "run/mix" in str(cudaep.jit(recur, "cpu", "eager").profile(cell(), X))


def test_each_call_draws_its_own_numbers():
    step = session("() => (float[8] y) { y = RandomUniform<shape = [8]>() }")
    first, second = cudaep.jit(lambda: (step.run(None, {})[0], step.run(None, {})[0]), "cpu", "eager")()
    assert not np.array_equal(first, second)


def test_a_session_of_onnxruntime():
    onnxruntime = pytest.importorskip("onnxruntime")
    step = onnxruntime.InferenceSession(model("(float[3, 4] x) => (float[3, 4] y) { y = Exp(x) }").SerializeToString())
    check(lambda x: step.run(None, {step.get_inputs()[0].name: x}), X)


def test_a_run_of_a_subclass_is_not_skipped():
    class Scaled(cudaep.InferenceSession):
        def run(self, names, feeds):
            return [2 * x for x in super().run(names, feeds)]

    step = Scaled(model("(float[3, 4] x) => (y) { y = Exp(x) }"), "cpu")
    assert "a `run` of its own" in refusal(lambda x: step.run(None, {"x": x}), X)


def test_a_large_array_of_an_ir_model_may_change_afterwards():
    weights = np.ones((512, 512), np.float32)
    given = ir.from_proto(model("(float[512] x) => (y) { y = MatMul(w, x) }", w=weights))
    given.graph.initializers["w"].const_value = tensor = ir.Tensor(weights, name="own")
    step = cudaep.InferenceSession(given, "cpu", "eager")
    weights *= 2
    assert given.graph.initializers["w"].const_value is tensor and tensor.name == "own"
    assert_same(step.run(None, {"x": weights[0]}), [512 * weights[0]])
