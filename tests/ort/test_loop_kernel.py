"""The contract of CreateLoopKernel, CreateIfKernel and CreateScanKernel."""

import ctypes

import numpy as np
import onnxruntime
import pytest

import cudaep.ort
from cudaep._devices import sim
from cudaep.ort import _kernels
from cudaep.ort._abi import api, array
from cudaep.ort._kernels import LoopHelper, ScanHelper
from cudaep.ort._library import library
from cudaep.ort._regions import FusedNode
from tests.ort import models
from tests.ort.models import DOUBLED, FEEDS
from tests.ort.support import plugin, reference
from tests.session.support import assert_fails, assert_same, f32, parse


@pytest.fixture
def calls(monkeypatch):
    """`calls(name)` starts to record the calls of one of onnxruntime's functions."""
    cudaep.ort.register()

    def watch(name):
        seen, real = [], getattr(api, name)
        monkeypatch.setattr(api, name, lambda *arguments: seen.append(arguments) or real(*arguments))
        return seen

    return watch


@pytest.fixture
def releases(monkeypatch, made):
    seen, real = [], LoopHelper.release
    monkeypatch.setattr(LoopHelper, "release", lambda helper: seen.append(helper.address) or real(helper))
    return seen


def test_the_loops_definition(calls):
    names = ("SetOperatorType", "SetSinceVersion", "SetInputMemType", "SetOutputMemType", "AddTypeConstraint")
    events = []
    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            real = getattr(api, f"KernelDefBuilder_{name}")

            def record(builder, *arguments, name=name, real=real):
                events.append((name, *arguments[: 1 if name == "AddTypeConstraint" else 2]))
                real(builder, *arguments)

            patch.setattr(api, f"KernelDefBuilder_{name}", record)
        _kernels.kernel_registry.__wrapped__("kernel")
    start = events.index(("SetSinceVersion", 21, 22)) - 1
    assert events[start : start + 10] == [
        *[("SetOperatorType", b"Loop"), ("SetSinceVersion", 21, 22)],
        *[
            ("SetInputMemType", 0, -2),
            ("SetInputMemType", 1, -2),
            ("SetInputMemType", 2, 0),
            ("SetOutputMemType", 0, 0),
        ],
        *[("AddTypeConstraint", b"I"), ("AddTypeConstraint", b"B"), ("AddTypeConstraint", b"V")],
        ("SetOperatorType", b"Loop"),
    ]


@pytest.mark.parametrize("opset", [9, 12, 13, 18, 20, 21, 22, 23, 24, 25])
def test_every_opsets_loop_comes_from_create_loop_kernel(opset, calls, made):
    created = calls("CreateLoopKernel")
    session = plugin(models.doubling(opset=opset), "sim", "kernel")
    assert_same(session.run(None, FEEDS), DOUBLED)
    assert ([helper for _, helper in created], made(FusedNode)) == ([made(LoopHelper)[0].address], [])


def test_an_unsupported_opset_fails(monkeypatch, calls):
    _kernels.kernel_registry("kernel")
    created = calls("CreateLoopKernel")
    monkeypatch.setitem(_kernels.OPSETS, "Loop", (1, 11, 13, 16, 19))
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.Fail, match="Loop of opset 21 has no kernel"):
        plugin(models.doubling(), "sim", "kernel")
    assert created == []


def test_loop_if_and_scan_use_our_raw_kernels(calls, made):
    created = [calls(f"Create{name}Kernel") for name in ("Loop", "If", "Scan")]
    model = models.all_three()
    session = plugin(model, "sim", "kernel")
    with sim.record() as log:
        outputs = session.run(None, FEEDS)
    assert_same(outputs, reference(model).run(None, FEEDS))
    assert (list(map(len, created)), len(made(ScanHelper)), made(FusedNode)) == ([1, 1, 1], 1, [])
    assert (log.launches.count("cudaep_concat"), log.launches.count("cudaep_transpose_direct")) == (1, 4)


def test_zero_trips(device):
    outputs = plugin(models.doubling(), device, "kernel").run(None, {**FEEDS, "n": np.array(0)})
    assert_same(outputs, [f32(1, 2), np.zeros((0, 2), np.float32)])


def test_a_scan_output_that_grows_is_refused_before_anything_is_written(device):
    model = parse(
        """(int64 n, float[?] x) => (float[?] y, float[?, ?] history) {
          [grow] y, history = Loop(n, go, x) <body = g (int64 i, bool c, float[?] v)
              => (bool d, float[?] w, float[?] row) {
            d = Identity(c)
            w = Concat <axis = 0> (v, v)
            row = Neg(v)
          }>
        }""",
        go=True,
    )
    session = plugin(model, device, "kernel")
    message = r"'grow' \(Loop\), trip 1: a scan output was float32\[2\] on earlier trips but is float32\[4\]"
    with sim.record() as log, pytest.raises(Exception, match=message):
        session.run(None, FEEDS)
    assert "cudaep_concat" not in log.launches


def test_a_buffer_of_the_wrong_size_is_refused():
    cudaep.ort.register()
    helper = LoopHelper(library().factory.targets.named("cpu"), "short")
    value = api.CreateTensorAsOrtValue(api.GetAllocatorWithDefaultOptions(), array([3]), 1, 1)
    values, output = array([value, value]), np.zeros(5, np.float32)
    assert_fails(
        lambda: helper.concat_output(0, ctypes.addressof(values), 2, output.ctypes.data, output.nbytes),
        "need 24 bytes",
        "has 20",
    )
    api.ReleaseValue(value)
    helper.release()


def test_onnxruntime_releases_the_helper_once(releases, calls, made):
    freed = calls("ReleaseKernelImpl")
    session = plugin(models.doubling(), "sim", "kernel")
    address = made(LoopHelper)[0].address
    session.run(None, FEEDS)
    assert releases == []
    del session
    assert (releases, freed, made()) == ([address], [], [])


def test_a_kernel_that_was_never_handed_over_is_freed(releases, calls, monkeypatch, made):
    freed, put = calls("ReleaseKernelImpl"), _kernels.put

    def failing(address, kernel):
        put(address, kernel)
        if kernel and made(LoopHelper):
            raise MemoryError("injected")

    monkeypatch.setattr(_kernels, "put", failing)
    with pytest.raises(Exception, match="MemoryError: injected"):
        plugin(models.doubling(), "sim", "kernel")
    assert (len(freed), len(releases), made(LoopHelper)) == (1, 1, [])


def test_a_helper_whose_kernel_was_not_made_is_released(releases, monkeypatch, made):
    cudaep.ort.register()
    real = api.CreateLoopKernel
    monkeypatch.setattr(api, "CreateLoopKernel", lambda info, helper: real(None, helper))
    with pytest.raises(Exception, match="OrtKernelInfo"):
        plugin(models.doubling(), "sim", "kernel")
    assert (len(releases), made(LoopHelper)) == (1, [])
