"""Interop through the real OrtInteropApi."""

import ctypes
import os
import threading

import numpy as np
import onnx
import onnxruntime
import pytest

import cudaep
from cudaep import interop
from cudaep._devices import sim
from cudaep.interop import GraphicsInteropConfig, SyncStream, _fields
from cudaep.ort._abi import api, array, make_pairs, words
from cudaep.ort._library import library
from tests.interop.ort_client import HOST_POINTER, VULKAN_FD, VULKAN_TIMELINE, Client, descriptor
from tests.interop.support import (
    LENGTH,
    NBYTES,
    Frames,
    advanced,
    advancer,
    open_descriptors,
    pages,
    refused,
    signal_from_host,
)
from tests.ort.support import PROVIDER, alive, ep_device, plugin

CONFIG = GraphicsInteropConfig("vulkan", additional_options={"unknown": "képt"}, version=30)
ON_SIM = pytest.mark.parametrize("device", ["sim"])


def open_client(name):
    wanted = ep_device(name).ep_metadata
    listed = [(x.ep_name, x.ep_metadata) for x in onnxruntime.get_ep_devices()]
    return Client(listed.index((PROVIDER, wanted)))


@pytest.fixture
def client(device):
    made, earlier = open_client(device), alive()
    yield made
    made.close()
    assert [x for x in alive() if x not in earlier and type(x).__module__.endswith("_importer")] == []


def failing(field, *words):
    """As `refused`, for a status."""
    return refused(f"cudaep: {field}", *words, kind=cudaep.Error)


@ON_SIM
def test_a_stream_carries_the_stored_configuration(device, monkeypatch):
    target, passed = ep_device(device), []
    for name in ("InitGraphicsInteropForEpDevice", "DeinitGraphicsInteropForEpDevice"):
        real = getattr(api, name)
        monkeypatch.setattr(api, name, lambda *given, name=name, real=real: (passed.append(name), real(*given)))
    before = target.create_sync_stream()
    interop.init(target, CONFIG)
    during = target.create_sync_stream()
    assert (SyncStream(before).config, SyncStream(during).config) == (None, CONFIG)
    assert SyncStream(cudaep.InferenceSession(advancer(), device)).config == CONFIG
    with refused("device", "in use", "1 SyncStream"):
        interop.deinit(target)
    del during
    interop.deinit(target)
    assert SyncStream(target.create_sync_stream()).config is None
    assert [name[:4] for name in passed] == ["Init", "Dein", "Dein"]


def test_either_way_in_reaches_the_same_configuration(device):
    target = ep_device(device)
    interop.init(device, CONFIG)
    with refused("device", "already"):
        interop.init(target, CONFIG)
    session = plugin(advancer(), device)
    session.run(None, {"frame": np.zeros(LENGTH, np.int32)})
    interop.deinit(target)  # A session's own streams do not stand in the way.
    with refused("device", "not initialised"):
        interop.deinit(target)


def test_objects_of_other_providers_and_of_cpu_are_refused():
    on_cpu = ep_device("cpu")
    other = next(x for x in onnxruntime.get_ep_devices() if x.ep_name != PROVIDER)
    with refused("device", other.ep_name):
        interop.init(other, CONFIG)
    with refused("session", "no stream on cpu"):
        SyncStream(on_cpu)
    with refused("session", "OrtEpDevice"):
        SyncStream(plugin(advancer(), "cpu"))


@pytest.mark.parametrize(
    ("field", "version", "graphics_api", "queue"),
    [
        ("version", 0, 2, 0),
        ("version", GraphicsInteropConfig.version + 1, 2, 0),
        ("graphics_api", 30, 0, 0),
        ("graphics_api", 30, 42, 0),
        ("graphics_api", 30, 1, 0),
        ("command_queue", 30, 2, 4096),
    ],
)
def test_an_invalid_native_configuration_names_the_field(client, field, version, graphics_api, queue):
    with failing(field):
        client.InitGraphicsInteropForEpDevice(client.ep_device, descriptor(graphics_api, queue, 0, version=version))
    with failing("device", "not initialised"):
        client.DeinitGraphicsInteropForEpDevice(client.ep_device)


@ON_SIM
def test_a_native_application_must_name_the_right_device(client):
    with make_pairs({"device_luid": "01" * 8}) as options, failing("additional_options['device_luid']", "sim"):
        client.InitGraphicsInteropForEpDevice(client.ep_device, descriptor(2, 0, options))


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_what_can_be_imported(client, device):
    importer = client.importer()
    assert [code for code in range(6) if client.CanImportMemory(importer, code)] == [VULKAN_FD, HOST_POINTER]
    semaphores = [code for code in (0, 1, 2, 3, VULKAN_TIMELINE) if client.CanImportSemaphore(importer, code)]
    assert semaphores == ([VULKAN_TIMELINE] if device == "sim" else [])


def test_invalid_descriptors_name_the_field(client):
    importer, host = client.importer(), pages()
    good = {"kind": HOST_POINTER, "handle": host.ctypes.data, "size": 64, "offset": 8}
    for field, change in {
        "version": {"version": 0},
        "handle_type": {"kind": 42},
        "native_handle": {"handle": 0},
        "size_bytes": {"size": 0},
        "offset_bytes": {"offset": 64},
    }.items():
        with failing(field):
            client.memory(importer, **good | change)
    memory = client.memory(importer, **good)
    assert words(memory + 8, 5) == [client.ep_device, HOST_POINTER << 32 | 30, host.ctypes.data, 64, 8]
    for field, change in [
        ("version", {"version": 999}),
        ("element_type", {"element": onnx.TensorProto.STRING}),
        ("shape", {"shape": [15]}),
        ("shape", {"shape": [-1]}),
        ("rank", {"shape": [1] * 65}),
        ("offset_bytes", {"offset": 2}),
        ("offset_bytes", {"offset": 2**64 - 4}),
    ]:
        with failing(field):
            client.tensor(importer, memory, **{"shape": [1]} | change)
    with failing("shape", "null"):
        client.CreateTensorFromMemory(importer, memory, descriptor(onnx.TensorProto.INT32, 0, 1, 0))
    for shape in ([], [0, 3], [14]):
        client.tensor(importer, memory, shape)
    for field, kind, version in (("type", 42, 30), ("type", 0, 30), ("version", VULKAN_TIMELINE, 0)):
        with failing(field):
            client.semaphore(importer, kind, 0, version)


def test_a_tensor_outlives_its_handle_and_its_importer(client):
    host = pages(2 * NBYTES).view(np.int32)
    host[:] = expected = np.arange(2 * LENGTH, dtype=np.int32)
    importer = client.importer()
    memory = client.memory(importer, HOST_POINTER, host.ctypes.data, host.nbytes, offset=16)
    tensor = client.tensor(importer, memory, [LENGTH], offset=32)
    client.release(importer, memory)
    client.runner(advancer())(tensor)
    expected[12 : 12 + LENGTH] = advanced(expected[12 : 12 + LENGTH])
    np.testing.assert_array_equal(host, expected)


@ON_SIM
@pytest.mark.parametrize("loop", ["fused", "kernel"])
def test_a_native_application_orders_frames_on_its_stream(renderer, lavapipe, client, loop):
    shared = lavapipe.exportable_buffer(NBYTES)
    frames, gate, before = Frames(renderer, lavapipe, shared), lavapipe.timeline(), open_descriptors()
    client.InitGraphicsInteropForEpDevice(client.ep_device, descriptor(2, 0, 0))
    importer, stream, exported = client.importer(), client.stream(), lavapipe.export_memory(shared)
    memory = client.memory(importer, VULKAN_FD, exported, shared.allocated)
    os.close(exported)
    pair = array([_fields.pointer("handle", x) for x in frames.handle])
    semaphore = client.semaphore(importer, VULKAN_TIMELINE, ctypes.addressof(pair))
    tensor, run = client.tensor(importer, memory, [LENGTH]), client.runner(advancer(), stream, loop)
    run(tensor)
    with sim.record() as log:
        for written in range(1, 30, 3):
            frames.source[:] = np.arange(LENGTH) * written
            frames.write(signal=written, after=(gate, written))
            frames.read(after=written + 1)
            client.WaitSemaphore(importer, semaphore, stream, written)
            threading.Timer(0.02, signal_from_host, (renderer, lavapipe, gate, written)).start()
            run(tensor)
            client.SignalSemaphore(importer, semaphore, stream, written + 1)
            np.testing.assert_array_equal(frames.result_at(written + 2), advanced(frames.source))
    assert [copy for copy in log.copies if copy.nbytes > 8] == []
    with failing("value"):
        client.SignalSemaphore(importer, semaphore, stream, 1)
    with failing("semaphore_handle"):
        client.WaitSemaphore(importer, memory, stream, 1)
    with failing("device", "1 ExternalMemory, 1 ExternalSemaphore, 1 ResourceImporter, 1 SyncStream"):
        client.DeinitGraphicsInteropForEpDevice(client.ep_device)
    client.release(tensor, memory, semaphore, stream, importer)
    client.DeinitGraphicsInteropForEpDevice(client.ep_device)
    assert open_descriptors() == before


@ON_SIM
def test_a_python_application_orders_frames_on_the_ep_device(renderer, lavapipe, device):
    lavapipe.host = host = pages()
    frames, gate = Frames(renderer, lavapipe, lavapipe.buffer_at(host.ctypes.data, NBYTES)), lavapipe.timeline()
    target, session = ep_device(device), plugin(advancer(), device)
    frame = interop.ExternalMemory(target, "host_pointer", host, NBYTES).array(LENGTH, np.int32)
    ours, binding = library().factory.targets.by_name[device], session.io_binding()
    where = ("cuda", ours.ordinal, np.int32, frame.shape, ours.runtime.export(frame))
    binding.bind_input("frame", *where)
    binding.bind_output("later", *where)
    session.run_with_iobinding(binding)
    with interop.ExternalSemaphore(target, "vulkan_timeline", frames.handle) as semaphore, SyncStream(target) as stream:
        frames.source[:] = np.arange(LENGTH)
        frames.write(signal=1, after=(gate, 1))
        frames.read(after=2)
        stream.wait(semaphore, 1)
        threading.Timer(0.1, signal_from_host, (renderer, lavapipe, gate, 1)).start()
        session.run_with_iobinding(binding)
        stream.signal(semaphore, 2)
    np.testing.assert_array_equal(frames.result_at(3), advanced(frames.source))
