"""A model, a renderer's side of a frame, and checks for the interop tests."""

import contextlib
import ctypes
import gc
import mmap
import os

import numpy as np
import pytest

import cudaep
from tests.session.support import parse

LENGTH = 1024
NBYTES = 4 * LENGTH


def advancer():
    """Three times, rotate the frame by one and add 1. Done naively in place, a rotation reads what it has written."""
    return parse(
        f"""(int32[{LENGTH}] frame) => (int32[{LENGTH}] later) {{
          later = Loop(three, , frame) <body = g (int64 i, bool c, int32[{LENGTH}] v) => (c, w) {{
            head = Slice(v, zero, one)
            tail = Slice(v, one, end)
            turned = Concat <axis = 0> (tail, head)
            w = Add(turned, step)
          }}>
        }}""",
        three=3,
        zero=[0],
        one=[1],
        end=[LENGTH],
        step=np.int32(1),
    )


def advanced(frame):
    return np.roll(frame, -3) + 3


def advance(session, frame):
    return session.run(None, {"frame": frame}, out={"later": frame})[0]


def pages(nbytes=NBYTES):
    """Zeroed, page-aligned bytes."""
    return np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)


class Frames:
    """Vulkan writes `source` into `shared`, and reads `shared` into `result`."""

    def __init__(self, renderer, gpu, shared):
        self.gpu, self.timeline = gpu, gpu.timeline()
        self.handle = (gpu.device, self.timeline)
        upload, self.source = gpu.mapped_buffer((LENGTH,), np.int32)
        download, self.result = gpu.mapped_buffer((LENGTH,), np.int32)
        with gpu.recording(shared) as self._write:
            renderer.copy(self._write, upload, shared, NBYTES)
        with gpu.recording(shared) as self._read:
            renderer.copy(self._read, shared, download, NBYTES)

    def write(self, signal, after=None):
        self.gpu.submit(self._write, after or (self.timeline, signal - 1), (self.timeline, signal))

    def read(self, after):
        self.gpu.submit(self._read, (self.timeline, after), (self.timeline, after + 1))

    def result_at(self, value):
        self.gpu.wait(self.timeline, value)
        return self.result


def signal_from_host(renderer, gpu, semaphore, value):
    renderer.vk.vkSignalSemaphore(gpu.device, renderer.vk.VkSemaphoreSignalInfo(semaphore=semaphore, value=value))


def open_descriptors():
    gc.collect()
    return len(os.listdir("/proc/self/fd"))


@contextlib.contextmanager
def refused(field, *words, kind=cudaep.FeedError):
    """The error must begin with the field's name, and hold the words."""
    with pytest.raises(kind) as caught:
        yield
    message = str(caught.value)
    assert message.startswith(f"{field}: "), message
    assert all(word in message for word in words), message


class D3d12Queue:
    """An ID3D12CommandQueue and its device, with only the methods that interop may call, in d3d12.h's slots."""

    def __init__(self, luid, result=0):
        self.references, self.asked_for = 0, None

        def get_device(this, iid, out):
            self.asked_for = ctypes.string_at(iid, 16)
            self.references += not result
            ctypes.c_void_p.from_address(out).value = None if result else ctypes.addressof(self._device)
            return result

        def release(this):
            self.references -= 1
            return self.references

        def get_adapter_luid(this, out):
            return ctypes.memmove(out, luid, 8)

        self._kept = []
        self._device = self._object({2: release, 43: get_adapter_luid})
        self._queue = self._object({7: get_device})
        self.address = ctypes.addressof(self._queue)

    def _object(self, methods):
        table = (ctypes.c_void_p * 44)()
        for slot, method in methods.items():
            callback = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * method.__code__.co_argcount)(method)
            table[slot] = ctypes.cast(callback, ctypes.c_void_p)
            self._kept += [callback, table]
        return ctypes.c_void_p(ctypes.addressof(table))
