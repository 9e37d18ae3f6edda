"""The configuration, and its life between init and deinit."""

import copy
import ctypes
import dataclasses
import pickle

import numpy as np
import pytest

import cudaep
from cudaep import interop
from cudaep.interop import ExternalMemory, GraphicsInteropConfig, SyncStream, _driver
from tests.interop.support import advancer, pages, refused
from tests.session.support import python

VULKAN = GraphicsInteropConfig("vulkan")


@pytest.fixture
def session(device):
    return cudaep.InferenceSession(advancer(), device)


def test_importing_loads_no_optional_package():
    code = "import sys, cudaep.interop; print({'cupy', 'cuda', 'onnxruntime', 'vulkan', 'cffi'} & set(sys.modules))"
    result = python("-c", code)
    assert result.stdout.strip() == "set()", result.stderr


def test_fields_are_taken_as_people_write_them():
    given = GraphicsInteropConfig(
        "D3D12", command_queue=ctypes.c_void_p(64), additional_options=[("later", "é")], version=np.uint32(26)
    )
    expected = {"graphics_api": "d3d12", "command_queue": 64, "additional_options": {"later": "é"}, "version": 26}
    assert dataclasses.asdict(given) == expected
    assert pickle.loads(pickle.dumps(given)) == copy.deepcopy(given) == given
    assert {GraphicsInteropConfig(2, command_queue=0, additional_options=None)} == {VULKAN}
    assert GraphicsInteropConfig(1).graphics_api == "d3d12"


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("version", x) for x in (0, -1, 24, VULKAN.version + 1, "26", 26.0, None)),
        *(("graphics_api", x) for x in (0, 42, True, "metal", None, np.array([1, 2]))),
        *(("command_queue", x) for x in (4096, -1, "queue", 2**64)),
        *(("additional_options", x) for x in ("ab", 3, ["abc"], {"a": 1}, {1: "a"}, {"": "a"}, {"a": "b\0c"})),
    ],
    ids=repr,
)
def test_an_invalid_field_is_named(field, value):
    with refused(field):
        GraphicsInteropConfig(**{"graphics_api": "vulkan", field: value})


@pytest.mark.parametrize(("key", "text"), [("device_uuid", "00" * 8), ("device_uuid", "zz" * 16), ("device_luid", "")])
def test_a_malformed_identity_is_named(key, text):
    with refused(f"additional_options['{key}']", "hexadecimal digits"):
        GraphicsInteropConfig("vulkan", additional_options={key: text})


def test_a_stream_carries_the_configuration_of_its_time(session, device):
    config = GraphicsInteropConfig("vulkan", additional_options={"unknown": "kept"})
    before = SyncStream(session)
    interop.init(device, config)
    config.additional_options["unknown"] = "changed afterwards"
    with SyncStream(session) as during:
        during.config.additional_options.clear()
        assert during.config == GraphicsInteropConfig("vulkan", additional_options={"unknown": "kept"})
        assert SyncStream(cudaep.InferenceSession(advancer(), "sim" if device == "cpu" else "cpu")).config is None
    interop.deinit(session)
    assert (before.config, SyncStream(session).config) == (None, None)


def test_init_and_deinit_alternate(session):
    with refused("device", "not initialised"):
        interop.deinit(session)
    interop.init(session, VULKAN)
    with refused("device", "already"):
        interop.init(session, GraphicsInteropConfig("vulkan", version=30))
    assert SyncStream(session).config == VULKAN
    interop.deinit(session)
    with refused("device", "not initialised"):
        interop.deinit(session)


def test_deinit_is_refused_while_in_use(session):
    interop.init(session, VULKAN)
    streams, memory = [SyncStream(session), SyncStream(session)], ExternalMemory(session, "host_pointer", pages(), 8)
    with refused("device", "in use", "1 ExternalMemory, 2 SyncStream"):
        interop.deinit(session)
    memory.close()
    streams[0].close()
    with refused("device", "close 1 SyncStream"):
        interop.deinit(session)
    streams.append(streams)  # Dropped, but only the garbage collector knows.
    del streams
    interop.deinit(session)


def test_d3d12_needs_windows(session, monkeypatch):
    monkeypatch.setattr(_driver, "ON_WINDOWS", False)
    with refused("graphics_api", "Windows"):
        interop.init(session, GraphicsInteropConfig("d3d12", command_queue=8))
    assert SyncStream(session).config is None


def test_wrong_arguments_are_named(session):
    with refused("config", "dict"):
        interop.init(session, {"graphics_api": "vulkan"})
    with refused("device"):
        interop.init(VULKAN, session)
    with pytest.raises(cudaep.Error, match="unknown device 'gpu'"):
        interop.init("gpu", VULKAN)
    with refused("session", "'cpu'"):
        SyncStream("cpu")


def test_sim_shares_with_the_software_device_only(lavapipe):
    for key, text in (("device_uuid", "GPU-01234567-89ab-cdef-0123-456789ABCDEF"), ("device_luid", "01" * 8)):
        with refused(f"additional_options['{key}']", "the graphics device is 01", "sim"):
            interop.init("sim", GraphicsInteropConfig("vulkan", additional_options={key: text}))
    interop.init("sim", GraphicsInteropConfig("vulkan", additional_options={"device_uuid": lavapipe.uuid.hex()}))
