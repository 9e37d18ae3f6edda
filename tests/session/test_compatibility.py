"""Calls that were written for onnxruntime's session work, or point to the plugin."""

import inspect
import pickle

import onnx
import onnxruntime
import pytest

import cudaep
from cudaep._devices.cuda import driver
from tests.session.support import accumulator, assert_same, f32

CPU, CUDA, CUPY = "CPUExecutionProvider", "CUDAExecutionProvider", "CuPyExecutionProvider"
FEEDS = {"n": 2, "x": [0, 0, 0]}


@pytest.fixture
def no_gpu(monkeypatch):
    def refuse():
        raise cudaep.DeviceError("there is no driver")

    monkeypatch.setattr(driver, "count_gpus", refuse)


@pytest.mark.parametrize(
    ("providers", "device", "in_use"),
    [
        ([CPU], "cpu", [CPU]),
        (CPU, "cpu", [CPU]),
        ([], "cpu", [CPU]),
        (["TensorrtExecutionProvider", (CUDA, {"device_id": 1}), CPU], "cpu", [CPU]),
        (onnxruntime.get_available_providers(), "cpu", [CPU]),
        (["CupyExecutionProvider"], "cpu", [CUPY, CPU]),
        ([(CUPY, {"device": "sim"}), CPU], "sim", [CUPY, CPU]),
    ],
)
def test_providers_choose_the_device(no_gpu, providers, device, in_use):
    session = cudaep.InferenceSession(accumulator(), providers=providers)
    for each in (session, pickle.loads(pickle.dumps(session)), cudaep.InferenceSession(accumulator(), None, providers)):
        assert (each.device, each.get_providers()) == (device, in_use)


def test_the_cuda_provider_names_its_gpu(monkeypatch):
    monkeypatch.setattr(driver, "count_gpus", lambda: 2)
    with pytest.raises(cudaep.DeviceError, match="device 'cuda:2' cannot be used"):
        cudaep.InferenceSession(accumulator(), providers=[(CUDA, {"device_id": 2})])


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"providers": [CUDA]}, cudaep.DeviceError, "there is no driver"),
        ({"providers": [(CUPY, {"seed": 1})]}, cudaep.FeedError, "expected seed as a keyword of the session"),
        ({"providers": [(CUPY, {"device": "gpu"}), CPU]}, cudaep.DeviceError, "unknown device 'gpu'"),
        ({"providers": ["cuda"]}, cudaep.FeedError, "found 'cuda'"),
        ({"providers": 0}, cudaep.FeedError, "found 0"),
        ({"providers": [CPU], "device": "sim"}, cudaep.FeedError, "either device or providers"),
        ({"providers": ["CoreMLExecutionProvider"]}, cudaep.UnsupportedError, "CoreML.*cudaep.ort.register"),
        ({"providers": [(CUDA, {"use_tf32": 1})]}, cudaep.UnsupportedError, "use_tf32.*cudaep.ort.register"),
        ({"provider_options": [{}]}, cudaep.UnsupportedError, "provider_options.*cudaep.ort.register"),
        ({"sess_options": onnxruntime.SessionOptions()}, cudaep.UnsupportedError, "sess_options.*cudaep.ort.register"),
    ],
)
def test_what_cannot_be_followed(no_gpu, options, kind, words):
    with pytest.raises(kind, match=words):
        cudaep.InferenceSession(accumulator(), **options)


def test_other_arguments_point_to_the_plugin():
    session = cudaep.InferenceSession(accumulator(), sess_options=None, providers=[CPU], tier="eager")
    assert_same(session.run(["total"], FEEDS, None), [f32(2, 4, 6)])
    for call in (
        lambda: cudaep.InferenceSession(path_or_bytes="model.onnx"),
        lambda: cudaep.InferenceSession(accumulator(), onnxruntime.SessionOptions()),
        lambda: session.run(None, FEEDS, onnxruntime.RunOptions()),
        lambda: session.run(None, FEEDS, run_options=onnxruntime.RunOptions()),
    ):
        with pytest.raises(cudaep.UnsupportedError, match=r"cudaep\.ort\.register"):
            call()


def test_other_methods_point_to_the_plugin():
    session = cudaep.InferenceSession(accumulator(), "cpu")
    methods = {name for name, _ in inspect.getmembers(onnxruntime.InferenceSession) if not name.startswith("_")}
    lacking = methods.difference(dir(session))
    assert "io_binding" in lacking
    for name in lacking:
        assert not hasattr(session, name)
        with pytest.raises(cudaep.UnsupportedError, match=rf"{name} is onnxruntime's.*cudaep\.ort\.register") as caught:
            getattr(session, name)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(AttributeError, match="has no attribute 'rum'"):
        session.rum()


def test_the_metadata_is_onnxruntime_s():
    model = accumulator()
    model.producer_name, model.domain, model.model_version = "lab", "org.example", 3
    model.doc_string, model.graph.doc_string = "adds", "in a loop"
    onnx.helper.set_model_props(model, {"dt": "0.01"})
    session = cudaep.InferenceSession(model, "cpu")
    expected = onnxruntime.InferenceSession(model.SerializeToString(), providers=[CPU]).get_modelmeta()
    session.get_modelmeta().custom_metadata_map.clear()
    assert vars(session.get_modelmeta()) == {x: getattr(expected, x) for x in dir(expected) if not x.startswith("_")}
