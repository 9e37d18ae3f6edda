"""Interop on cuda:1, through the real cuda-bindings, down to fake_driver.c. test_cuda_calls.py runs it."""

import ctypes
import os
import uuid

import cupy
import ml_dtypes
import numpy as np
import pytest

import cudaep
from cudaep.interop import ExternalMemory, ExternalSemaphore, GraphicsInteropConfig, SyncStream, _driver, deinit, init
from tests.devices.test_cupy_runtime import gpu  # noqa: F401
from tests.interop.support import D3d12Queue, open_descriptors, pages, refused

LIBRARY = ctypes.CDLL("libcuda.so.1")
CALLS, FAILING = (ctypes.c_char * 65536).in_dll(LIBRARY, "calls"), (ctypes.c_char * 64).in_dll(LIBRARY, "failing")
HAS_TIMELINES, DEPTH = ctypes.c_int.in_dll(LIBRARY, "has_timelines"), ctypes.c_int.in_dll(LIBRARY, "depth")
UUID, LUID = "00112233445566778899aabbccddeeff", "7a00010000000000"
LARGE = 5 << 30
NT_HANDLE = 0x1_0000_02C4


def calls():
    lines, CALLS.value = CALLS.value.decode().splitlines(), b""
    return lines


@pytest.fixture
def cuda(gpu):  # noqa: F811
    gpu.stream._results["ptr"] = 0x57
    before = open_descriptors()
    CALLS.value, FAILING.value, HAS_TIMELINES.value = b"", b"", 1
    yield gpu.device
    assert (open_descriptors(), DEPTH.value) == (before, 0)


@pytest.fixture
def descriptor(cuda):
    number = os.memfd_create("exported")
    yield number
    os.close(number)  # It fails if the import has taken the caller's own.


@pytest.fixture
def handle_for(descriptor, monkeypatch):
    """A handle of a kind, on the system that has it, and how the driver should see it."""

    def choose(kind):
        monkeypatch.setattr(_driver, "ON_WINDOWS", not kind.endswith("_fd"))
        if kind.endswith("_fd"):
            return descriptor, f"inode={os.fstat(descriptor).st_ino}"
        return NT_HANDLE, f"win32={NT_HANDLE:#x} name=(nil)"

    return choose


@pytest.mark.parametrize(
    ("kind", "dedicated", "cuda_type", "flags"),
    [
        ("vulkan_fd", False, "OPAQUE_FD", 0),
        ("vulkan_fd", True, "OPAQUE_FD", 1),
        ("vulkan_win32", False, "OPAQUE_WIN32", 0),
        ("vulkan_win32", True, "OPAQUE_WIN32", 1),
        ("d3d12_heap", False, "D3D12_HEAP", 0),
        ("d3d12_resource", False, "D3D12_RESOURCE", 1),
    ],
)
def test_memory(cuda, handle_for, kind, dedicated, cuda_type, flags):
    handle, seen = handle_for(kind)
    memory = ExternalMemory(cuda, kind, handle, LARGE, offset=2**32, dedicated=dedicated)
    assert calls() == [
        f"cuImportExternalMemory {cuda_type} {seen} size={LARGE} flags={flags} reserved=0",
        f"cuExternalMemoryGetMappedBuffer 0xe0 offset=0 size={LARGE} flags=0 reserved=0",
    ]
    array = memory.array((3, 5), ml_dtypes.bfloat16, 6)
    assert (type(array), array.shape, array.dtype, array.strides) == (cupy.ndarray, (3, 5), ml_dtypes.bfloat16, (10, 2))
    assert (array.data.ptr, array.device.id) == (0x7000000000 + 2**32 + 6, 1)
    row = array[1]
    memory.close()
    del array
    assert calls() == []
    del row
    assert calls() == ["cuCtxSynchronize", "cuMemFree_v2 0x7000000000", "cuDestroyExternalMemory 0xe0"]


def test_host_memory(cuda):
    host = pages()
    start = f"{host.ctypes.data:#x}"
    with ExternalMemory(cuda, "host_pointer", host, 4000, offset=8) as memory:
        assert memory.array(2, np.int32, 4).data.ptr == 0x8000000000 + 12
    assert calls() == [
        f"cuMemHostRegister_v2 {start} size=4000 flags=DEVICEMAP",
        f"cuMemHostGetDevicePointer_v2 {start} flags=0",
        "cuCtxSynchronize",
        f"cuMemHostUnregister {start}",
    ]


@pytest.mark.parametrize(
    ("kind", "cuda_type"),
    [
        ("vulkan_timeline_fd", "TIMELINE_FD"),
        ("vulkan_timeline_win32", "TIMELINE_WIN32"),
        ("d3d12_fence", "D3D12_FENCE"),
    ],
)
def test_semaphores(cuda, gpu, handle_for, kind, cuda_type):  # noqa: F811
    handle, seen = handle_for(kind)
    with ExternalSemaphore(cuda, kind, handle) as semaphore, SyncStream(cuda) as stream:
        stream.wait(semaphore, 2**40)
        assert gpu.calls == []  # No other stream is held back.
        stream.signal(semaphore, 2**64 - 1)
        assert gpu.calls[2:4] == [("caller's", "record", gpu.event), ("ours", "wait_event", gpu.event)]
        assert calls() == [
            f"cuImportExternalSemaphore {cuda_type} {seen} flags=0 reserved=0",
            f"cuWaitExternalSemaphoresAsync 0x5e value={2**40} flags=0 reserved=0 count=1 stream=0x57",
            f"cuSignalExternalSemaphoresAsync 0x5e value={2**64 - 1} flags=0 reserved=0 count=1 stream=0x57",
        ]
        assert [call for call in gpu.calls if "synchronize" in call] == []
    semaphore.close()
    assert calls() == ["cuCtxSynchronize", "cuDestroyExternalSemaphore 0x5e"]


def test_a_handle_from_pywin32(cuda, handle_for):
    handle, seen = handle_for("d3d12_fence")
    ExternalSemaphore(cuda, "d3d12_fence", type("PyHANDLE", (), {"__int__": lambda self: handle})())
    assert seen in calls()[0]


def test_a_dropped_semaphore_is_destroyed(cuda, descriptor):
    ExternalSemaphore(cuda, "vulkan_timeline_fd", descriptor)
    assert calls()[1:] == ["cuCtxSynchronize", "cuDestroyExternalSemaphore 0x5e"]


def test_a_fence_may_fall_but_a_timeline_must_rise(cuda, handle_for):
    stream = SyncStream(cuda)
    fence, timeline = (ExternalSemaphore(cuda, x, handle_for(x)[0]) for x in ("d3d12_fence", "vulkan_timeline_win32"))
    for semaphore, value in ((fence, 5), (fence, 2), (timeline, 5)):
        stream.signal(semaphore, value)
    with refused("value", "more than 5"):
        stream.signal(timeline, 5)
    assert [call.split()[2] for call in calls() if "Signal" in call] == ["value=5", "value=2", "value=5"]


def test_a_refused_handle_is_named_and_stays_the_callers(cuda, descriptor):
    FAILING.value = b"cuImportExternalMemory"
    with refused("handle", "cuda:1", "CUDA_ERROR_INVALID_VALUE", "`size`", kind=cudaep.DeviceError):
        ExternalMemory(cuda, "vulkan_fd", descriptor, 64)
    FAILING.value = b"cuImportExternalSemaphore"
    with refused("handle", "binary", kind=cudaep.DeviceError):
        ExternalSemaphore(cuda, "vulkan_timeline_fd", descriptor)
    FAILING.value = b"cuMemHostRegister_v2"
    with refused("handle", "imported already", kind=cudaep.DeviceError):
        ExternalMemory(cuda, "host_pointer", pages(), 64)
    assert len(calls()) == 3


def test_an_import_that_cannot_be_mapped_is_undone(cuda, descriptor):
    FAILING.value = b"cuExternalMemoryGetMappedBuffer"
    with pytest.raises(cudaep.DeviceError, match="cuExternalMemoryGetMappedBuffer failed"):
        ExternalMemory(cuda, "vulkan_fd", descriptor, 64)
    assert calls()[2:] == ["cuCtxSynchronize", "cuDestroyExternalMemory 0xe0"]
    FAILING.value = b"cuMemHostGetDevicePointer_v2"
    with pytest.raises(cudaep.DeviceError, match="cuMemHostGetDevicePointer failed"):
        ExternalMemory(cuda, "host_pointer", host := pages(), 64)
    assert calls()[-1] == f"cuMemHostUnregister {host.ctypes.data:#x}"


def test_bad_handles_do_not_reach_the_driver(cuda, descriptor, monkeypatch):
    HAS_TIMELINES.value = 0
    with refused("handle_type", "imports no timeline", kind=cudaep.DeviceError):
        ExternalSemaphore(cuda, "vulkan_timeline_fd", descriptor)
    with refused("handle_type", "only Windows", kind=cudaep.DeviceError):
        ExternalMemory(cuda, "d3d12_heap", NT_HANDLE, 64)
    monkeypatch.setattr(_driver, "ON_WINDOWS", True)
    with refused("handle_type", "Windows has no", kind=cudaep.DeviceError):
        ExternalMemory(cuda, "vulkan_fd", descriptor, 64)
    for handle in (None, 0, -1, ctypes.c_void_p(-1), "0x2c4"):
        with refused("handle"):
            ExternalSemaphore(cuda, "d3d12_fence", handle)
    with refused("dedicated", "d3d12_heap"):
        ExternalMemory(cuda, "d3d12_heap", NT_HANDLE, 64, dedicated=True)
    assert calls() == []


@pytest.mark.parametrize(("key", "own"), [("device_uuid", UUID), ("device_luid", LUID)])
def test_the_graphics_device_must_be_the_gpu(cuda, key, own):
    other = own[:-1] + "1"
    with refused(f"additional_options['{key}']", other, f"cuda:1 is {own}"):
        init(cuda, GraphicsInteropConfig("vulkan", additional_options={key: other}))
    init("cuda:1", GraphicsInteropConfig("vulkan", additional_options={key: own}))
    with refused("device", "cuda:1", "already"):
        init("cuda", GraphicsInteropConfig("vulkan"))  # The current GPU is the same one.
    deinit(cuda)


def test_a_d3d12_queue_must_be_the_gpus(cuda, monkeypatch):
    monkeypatch.setattr(_driver, "ON_WINDOWS", True)
    own, other, broken = D3d12Queue(bytes.fromhex(LUID)), D3d12Queue(bytes(8)), D3d12Queue(bytes(8), 0x80004002)
    with refused("command_queue", "0000000000000000", LUID):
        init(cuda, GraphicsInteropConfig("d3d12", command_queue=other.address))
    with refused("command_queue", "0x80004002"):
        init(cuda, GraphicsInteropConfig("d3d12", command_queue=broken.address))
    init(cuda, GraphicsInteropConfig("d3d12", command_queue=own.address))
    assert SyncStream(cuda).config.command_queue == own.address
    assert str(uuid.UUID(bytes_le=own.asked_for)) == "189819f1-1db6-4b57-be54-1821339b85f7"
    assert (own.references, other.references, broken.references) == (0, 0, 0)


def test_the_configured_api_is_the_only_one(cuda, handle_for):
    earlier = ExternalSemaphore(cuda, "vulkan_timeline_win32", handle_for("vulkan_timeline_win32")[0])
    init(cuda, GraphicsInteropConfig("d3d12"))
    with refused("handle_type", "initialised for 'd3d12'"):
        ExternalMemory(cuda, "vulkan_win32", NT_HANDLE, 64)
    with refused("semaphore", "made for 'd3d12'"):
        SyncStream(cuda).wait(earlier, 1)
