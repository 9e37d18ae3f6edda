"""A kernel of one's own, in a session and in both of the plugin's modes."""

import numpy as np
import pytest

import cudaep
from cudaep._devices import sim
from tests.ort.models import FEEDS, loop_of
from tests.ort.support import plugin, session_options
from tests.session.fixtures import own_registry  # noqa: F401
from tests.session.support import assert_fails, assert_same, f32, parse

SCALE = """
extern "C" __global__ void scale(const float *x, float *y, float factor, long long count) {
  long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i < count) y[i] = factor * x[i];
}
"""


@pytest.fixture(params=["session", "fused", "kernel"])
def opener(request):
    via = request.param
    return lambda model, device: (
        cudaep.InferenceSession(model, device) if via == "session" else plugin(model, device, via)
    )


def scaling():
    return loop_of("[mine] w = local.Scale <factor = 3.0> (v)")


TRIPLED = [f32(27, 54), f32([3, 6], [9, 18], [27, 54])]


def test_a_function_of_the_array_library(opener, device):
    @cudaep.kernel("local", "Scale")
    def scale(device, x, *, factor):
        return device.xp.multiply(x, np.float32(factor))

    assert_same(opener(scaling(), device).run(None, FEEDS), TRIPLED)


def test_a_raw_cuda_kernel_that_fills_one_buffer_again_and_again(opener, device):
    buffers = []

    @cudaep.kernel("local", "Scale")
    def scale(device, x, *, factor):
        buffers.append(buffers[0] if buffers else device.empty(x.shape, x.dtype))
        device.launch(SCALE, "scale", x.size, x, buffers[0], np.float32(factor), np.int64(x.size))
        return buffers[0]

    session = opener(scaling(), device)
    if device == "cpu":
        with pytest.raises(Exception, match="'cpu' cannot launch the CUDA kernel scale"):
            session.run(None, FEEDS)
        return
    with sim.record() as log:
        assert_same(session.run(None, FEEDS), TRIPLED)
    assert log.launches.count("scale") == (3 if device == "sim" else 0)


def test_inputs_outputs_and_attributes_of_several_kinds(opener, device):
    seen = []

    @cudaep.kernel("local", "Best", outputs=[np.int64, None])
    def best(device, x, absent, shift, **attributes):
        seen.append((absent, shift.dtype, attributes))
        return device.xp.argmax(x, axis=0), x[::-1]

    model = parse(
        """(double[3] x, int32 k) => (int64 at, double[3] y) {
          at, z = local.Best <mode = "é", names = ["a", ""], sizes = [2, -3], gain = 0.5> (x, , k)
          y = Neg(z)
        }"""
    )
    outputs = opener(model, device).run(None, {"x": np.array([1.0, 5, 2]), "k": np.array(1, np.int32)})
    assert_same(outputs, [np.array(1), np.array([-2.0, -5, -1])])
    assert seen == [(None, np.int32, {"mode": "é", "names": ("a", ""), "sizes": (2, -3), "gain": 0.5})]


def test_an_exception_names_the_node(opener, device):
    @cudaep.kernel("local", "Scale")
    def scale(device, x, *, factor):
        raise KeyError("no luck")

    with pytest.raises(Exception, match=r"mine' \(Scale\).*the kernel scale raised KeyError: 'no luck'"):
        opener(scaling(), device).run(None, FEEDS)


def test_an_exception_names_the_trip_and_stays_the_cause(device):
    trips = iter(range(2))
    cudaep.kernel("local", "Scale")(lambda device, x, factor: [x][next(trips)])
    with pytest.raises(cudaep.Error, match="trip 1 of 'outer'") as caught:
        cudaep.InferenceSession(scaling(), device).run(None, FEEDS)
    assert type(caught.value.__cause__) is IndexError


@pytest.mark.parametrize(
    ("device", "function", "words"),
    [
        ("cpu", lambda x: None, "found builtins.NoneType"),
        ("cpu", lambda x: (x, x), "to return 1 arrays, as registered, found 2"),
        ("cpu", lambda x: x.astype(np.float64), "float32 on cpu as output 0, found float64[2]"),
        ("cpu", lambda x: x.fill(0), "read-only"),
        ("sim", lambda x: x.get(), "float32 on sim as output 0, found numpy.ndarray"),
    ],
)
def test_a_wrong_result_is_refused(device, function, words):
    cudaep.kernel("local", "Scale")(lambda device, x, factor: function(x))
    assert_fails(lambda: cudaep.InferenceSession(scaling(), device).run(None, FEEDS), "mine", "trip 0", words)


def test_the_compiler_declines_the_loop_and_says_why():
    cudaep.kernel("local", "Scale")(lambda device, x, factor: x)
    session = cudaep.InferenceSession(scaling(), "cpu")
    session.run(None, FEEDS)
    assert "local.Scale is a Python function" in session.explain()
    assert_fails(lambda: cudaep.InferenceSession(scaling(), "cpu", "compiled").run(None, FEEDS), "local.Scale")


@pytest.mark.parametrize(
    ("arguments", "outputs", "words"),
    [
        (("", "Add"), [None], "domain"),
        (("ai.onnx", "Add"), [None], "domain of your own"),
        (("local", None), [None], "operator's name"),
        (("local", "Op"), [], "outputs"),
        (("local", "Op"), [str], "outputs"),
        (("local", "Op"), 2, "outputs"),
    ],
)
def test_a_bad_registration(arguments, outputs, words):
    assert_fails(lambda: cudaep.kernel(*arguments, outputs=outputs), words)


def test_session_options_may_be_used_again_until_a_kernel_is_added():
    options = session_options()
    cudaep.kernel("local", "Scale")(lambda device, x, factor: x * np.float32(factor))
    for _ in range(2):
        assert_same(plugin(scaling(), "cpu", options=options).run(None, FEEDS), TRIPLED)
    cudaep.kernel("local", "Other")(lambda device, x: x)
    assert_fails(lambda: cudaep.ort.register(options), "make new ones")
    assert_fails(lambda: cudaep.ort.register({}), "SessionOptions", "dict")
