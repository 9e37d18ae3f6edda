"""Importing memory: handles, ranges, and who lets go of what."""

import ctypes
import mmap
import os
import weakref

import ml_dtypes
import numpy as np
import pytest

import cudaep
from cudaep.interop import ExternalMemory, _driver
from tests.interop.support import LENGTH, NBYTES, advance, advanced, advancer, open_descriptors, pages, refused
from tests.session.support import parse

ON_HOST = pytest.mark.parametrize("device", ["cpu", "sim"])


@pytest.mark.parametrize("tier", ["eager", "compiled"])
def test_a_run_writes_its_range_and_nothing_else(device, tier):
    host = pages(3 * NBYTES).view(np.int32)
    host[:] = expected = np.arange(3 * LENGTH, dtype=np.int32)
    with ExternalMemory(device, "host_pointer", host, host.nbytes, offset=2) as memory:
        frame = memory.array(LENGTH, "int32", offset=10)  # Aligned for an element, but not for a vector.
        assert advance(cudaep.InferenceSession(advancer(), device, tier), frame) is frame
        cudaep.asnumpy(frame)
    expected[3 : 3 + LENGTH] = advanced(expected[3 : 3 + LENGTH])
    np.testing.assert_array_equal(host, expected)


@pytest.mark.parametrize("dtype", [np.bool_, np.float16, ml_dtypes.bfloat16, np.int64], ids=str)
@pytest.mark.parametrize("shape", [(), (2, 3), (0, 3), [np.int64(4)]], ids=str)
def test_arrays_of_any_shape_and_type(device, shape, dtype):
    host = pages()
    host[8:64] = 1
    found = cudaep.asnumpy(ExternalMemory(device, "host_pointer", host, 64).array(shape, dtype, 8))
    np.testing.assert_array_equal(found, np.ndarray(shape, dtype, host, 8), strict=True)


FORMS = {
    "integer": lambda host: host.ctypes.data,
    "NumPy integer": lambda host: np.uintp(host.ctypes.data),
    "c_void_p": lambda host: ctypes.c_void_p(host.ctypes.data),
    "ctypes pointer": lambda host: host.ctypes.data_as(ctypes.POINTER(ctypes.c_float)),
    "ctypes array": lambda host: (ctypes.c_char * NBYTES).from_buffer(host),
    "memoryview": memoryview,
    "matrix": lambda host: host.reshape(64, -1),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_host_pointer_in_any_form(device, form):
    host = pages()
    array = ExternalMemory(device, "host_pointer", FORMS[form](host), NBYTES).array(2, np.uint8, NBYTES - 2)
    host[-1] = 7
    assert cudaep.asnumpy(array).tolist() == [0, 7]


def test_a_host_pointer_from_cffi(device, renderer):
    host, ffi = pages(), renderer.vk.ffi
    host[0] = 7
    pointer = ffi.cast("void *", host.ctypes.data)
    for handle in (pointer, ffi.buffer(pointer, NBYTES)):
        assert cudaep.asnumpy(ExternalMemory(device, "host_pointer", handle, 1).array((), np.uint8)) == 7


@pytest.mark.parametrize(
    ("field", "value", "word"),
    [
        ("handle_type", "dma_buf", "vulkan_fd"),
        ("handle_type", 3, "vulkan_fd"),
        ("handle_type", "vulkan_timeline", "vulkan_fd"),
        ("handle_type", "d3d12_resource", "Windows"),
        ("handle_type", "vulkan_win32", "Windows"),
        ("handle", None, "null"),
        ("handle", -8, "at least 0"),
        ("handle", 8, "no writable memory"),
        ("handle", "0x1000", "buffer"),
        ("handle", bytes(64), "read-only"),
        ("handle", np.zeros((64, 2), np.uint8)[:, 0], "contiguous"),
        ("size", 0, "at least 1"),
        ("size", 64.0, "integer"),
        ("size", NBYTES + 1, str(NBYTES)),
        ("size", 2**64, "at most"),
        ("offset", -1, "at least 0"),
        ("offset", 64, "at most 63"),
        ("dedicated", "yes", "True or False"),
        ("dedicated", True, "never"),
    ],
    ids=lambda x: repr(x)[:20],
)
def test_an_invalid_import_names_the_field(device, field, value, word):
    with refused(field, word):
        ExternalMemory(device, **{"handle_type": "host_pointer", "handle": pages(), "size": 64, field: value})


def test_a_pointer_whose_range_runs_into_read_only_pages(device):
    host = pages(2 * mmap.PAGESIZE)
    second = ctypes.c_void_p(host.ctypes.data + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(second, ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ) == 0
    with refused("size", f"the {mmap.PAGESIZE} bytes"):
        ExternalMemory(device, "host_pointer", host.ctypes.data, mmap.PAGESIZE + 1)


@pytest.mark.parametrize(
    ("field", "shape", "dtype", "offset"),
    [
        ("shape", 15, "int32", 0),
        ("shape", 14, "int32", 4),
        ("shape", (2, -1), "int32", 0),
        ("shape", (2.0,), "int32", 0),
        ("shape", None, "int32", 0),
        ("shape", (2**32, 2**32), "int32", 0),
        ("shape", (0, 2**62), "int32", 0),
        ("shape", (1,) * 65, "int32", 0),
        ("dtype", 1, object, 0),
        ("dtype", 1, ">i4", 0),
        ("dtype", 1, "rgba", 0),
        ("dtype", 1, None, 0),
        ("offset", 1, "int32", 2),
        ("offset", 1, "int32", -4),
        ("offset", 0, "int32", 60),
    ],
    ids=lambda x: repr(x)[:20],
)
def test_an_invalid_range_names_the_field(device, field, shape, dtype, offset):
    memory = ExternalMemory(device, "host_pointer", pages(), 64, offset=8)
    assert memory.array(14, "int32").shape == (14,)
    with refused(field):
        memory.array(shape, dtype, offset)


def test_the_pointer_counts_towards_alignment(device):
    memory = ExternalMemory(device, "host_pointer", pages()[1:], 64)
    with refused("offset", "aligned to 4"):
        memory.array(1, np.float32)
    assert memory.array(1, np.float32, 3).shape == (1,)


def test_arrays_outlive_close_and_keep_the_buffer(device):
    host = pages()
    host[0], alive = 7, weakref.ref(host)
    with ExternalMemory(device, "host_pointer", host, 64) as memory:
        array = memory.array(1, np.uint8)
    del host
    memory.close()
    with refused("memory", "closed"):
        memory.array(1, np.uint8)
    assert cudaep.asnumpy(array).tolist() == [7]
    assert alive() is not None
    del array
    assert alive() is None


def test_sim_refuses_a_second_import_of_host_memory_as_cuda_does():
    host = pages()
    with (
        ExternalMemory("sim", "host_pointer", host, 64),
        refused("handle", "imported already", kind=cudaep.DeviceError),
    ):
        ExternalMemory("sim", "host_pointer", host[32:], 64)
    ExternalMemory("sim", "host_pointer", host[32:], 64)


@ON_HOST
def test_exported_handles_of_windows_need_a_gpu(device, monkeypatch):
    monkeypatch.setattr(_driver, "ON_WINDOWS", True)
    with refused("handle_type", "needs a GPU", "'host_pointer'"):
        ExternalMemory(device, "d3d12_heap", 0x2C4, 64)


@ON_HOST
def test_a_descriptor_stays_the_callers(device, lavapipe):
    buffer = lavapipe.exportable_buffer(NBYTES)
    before = open_descriptors()
    with open(lavapipe.export_memory(buffer), "rb") as file:
        with refused("size", "that the handle holds"):
            ExternalMemory(device, "vulkan_fd", file, 2 * NBYTES)
        arrays = [ExternalMemory(device, "vulkan_fd", x, NBYTES).array(LENGTH, np.int32) for x in (file, file.fileno())]
    expected = advanced(cudaep.asnumpy(arrays[1]))
    advance(cudaep.InferenceSession(advancer(), device, "eager"), arrays[0])
    np.testing.assert_array_equal(cudaep.asnumpy(arrays[1]), expected)
    del arrays
    assert open_descriptors() == before


@ON_HOST
def test_an_output_may_lie_on_its_feed_through_another_import(device, lavapipe):
    buffer, start = lavapipe.exportable_buffer(64 * 64 * 4), np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    with open(lavapipe.export_memory(buffer), "rb") as file:
        x, y = (ExternalMemory(device, "vulkan_fd", file, start.nbytes).array((64, 64), "f") for _ in range(2))
    session = cudaep.InferenceSession(parse("(float[64, 64] x) => (y) { y = Transpose(x) }"), device, "compiled")
    session.run(None, {"x": start}, out={"y": x})
    session.run(None, {"x": x}, out={"y": y})
    np.testing.assert_array_equal(cudaep.asnumpy(y), start)


@ON_HOST
def test_a_descriptor_of_something_else_is_refused(device, tmp_path):
    (tmp_path / "text").write_bytes(b"not a Vulkan allocation" * 400)
    (tmp_path / "empty").touch()
    wrong = [*os.pipe(), *(os.open(tmp_path / name, os.O_RDWR) for name in ("text", "empty"))]
    before = open_descriptors()
    for descriptor in wrong:
        with refused("handle", "lavapipe"):
            ExternalMemory(device, "vulkan_fd", descriptor, 64)
    assert open_descriptors() == before
    for descriptor in wrong:
        os.close(descriptor)
    for handle in (wrong[0], -1, 2**40, None, "3"):
        with refused("handle"):
            ExternalMemory(device, "vulkan_fd", handle, 64)
