"""Registering the plugin, and choosing it and its device."""

import numpy as np
import onnxruntime
import pytest

import cudaep.ort
from cudaep._devices import open_device
from cudaep.ort import _abi, _library
from cudaep.ort._provider import Provider
from cudaep.ort._regions import FusedNode
from tests.ort.models import DOUBLED, FEEDS, doubling
from tests.ort.support import PROVIDER, ep_device, plugin, session_options
from tests.session.support import assert_fails, assert_same

DOUBLING = doubling()


def test_a_device_by_name(device, loop):
    session = plugin(DOUBLING, device, loop)
    assert session.get_providers()[0] == PROVIDER
    assert_same(session.run(None, FEEDS), DOUBLED)


def test_a_device_from_the_list(device, made):
    options = session_options()
    options.add_provider_for_devices([ep_device(device)], {})
    session = onnxruntime.InferenceSession(DOUBLING.SerializeToString(), options)
    assert_same(session.run(None, FEEDS), DOUBLED)
    assert [x.target.name for x in made(Provider)] == [ep_device(device).ep_metadata["device"]]


@pytest.mark.parametrize("provider", [PROVIDER, (PROVIDER, {"device": "auto"})])
def test_the_default_is_never_the_simulator(provider, made):
    cudaep.ort.register()
    session = onnxruntime.InferenceSession(DOUBLING.SerializeToString(), providers=[provider])
    assert_same(session.run(None, FEEDS), DOUBLED)
    assert [x.target.name for x in made(Provider)] == [open_device("auto").name]


def test_the_tier_reaches_the_region(made):
    session = plugin(DOUBLING, "cpu", tier="eager")
    session.run(None, FEEDS)
    assert "tier='eager'" in made(FusedNode)[0].explain()


def test_the_memory_limit_reaches_the_region(device):
    session = plugin(doubling(1000), device, tier="eager", memory_limit=100_000)
    with pytest.raises(Exception, match="memory_limit=100000"):
        session.run(None, {"n": np.array(100), "x": np.zeros(1000, np.float32)})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"devise": "cpu"}, "no option 'devise'; its options are 'device', 'loop'"),
        ({"loop": "fast"}, "'loop' to be one of 'fused', 'kernel', found 'fast'"),
        ({"claim": "most"}, "'claim' to be one of 'faster', 'all', found 'most'"),
        ({"memory_limit": "1GB"}, "whole number, 1 or more, found '1GB'"),
        ({"device": "tpu"}, "unknown device 'tpu'"),
        ({"device": "cuda:99"}, "'cuda:99' cannot be used"),
    ],
)
def test_a_bad_option_is_an_error_even_where_onnxruntime_may_fall_back(options, words):
    cudaep.ort.register()
    with pytest.raises(Exception, match=words):
        onnxruntime.InferenceSession(DOUBLING.SerializeToString(), session_options(False), [(PROVIDER, options)])


def test_an_old_onnxruntime_is_refused(monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.9.0")
    assert_fails(cudaep.ort.register, "1.30 or later", "1.9.0")


def test_the_abi_is_checked_against_the_library(monkeypatch):
    cudaep.ort.register()
    _library.check_abi()
    monkeypatch.setattr(_abi.api, "MemoryDevice_GetVendorId", _abi.api.MemoryDevice_GetDeviceId)
    assert_fails(_library.check_abi, "does not follow", "memory check")
