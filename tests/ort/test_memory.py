"""What crosses between the host and the device, as the simulator's log sees it."""

import ctypes

import numpy as np
import onnxruntime
import pytest

from cudaep._devices import sim
from cudaep._devices.sim import SimRuntime
from cudaep.ort._abi import api
from cudaep.ort._library import library
from cudaep.ort._memory import Allocator
from cudaep.ort._targets import EpStream, Notification
from tests.ort import models
from tests.ort.models import DOUBLED, FEEDS
from tests.ort.support import ep_device, plugin
from tests.session.support import assert_same, f32, parse

WIDTH = 1000
STATE_BYTES = 4 * WIDTH


def target():
    ep_device("sim")
    return library().factory.targets.by_name["sim"]


def pointer(array):
    return target().runtime.export(array)


def value_in(kind, shape, dtype=np.float32):
    info = ep_device("sim").memory_info(getattr(onnxruntime.OrtDeviceMemoryType, kind))
    return onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, dtype, memory_info=info)


def bind(binding, direction, name, array):
    getattr(binding, f"bind_{direction}")(name, "cuda", target().ordinal, array.dtype, array.shape, pointer(array))


def sizes(log, direction):
    return [copy.nbytes for copy in log.copies if copy.direction == direction]


def traffic(session, trips):
    with sim.record() as log:
        outputs = session.run(None, {"n": np.array(trips), "x": np.ones(WIDTH, np.float32)})
    assert outputs[0].tolist() == [2.0**trips] * WIDTH
    return log


def test_carried_state_crosses_only_as_a_feed_and_as_an_output(loop):
    session = plugin(models.doubling(WIDTH), "sim", loop)
    traffic(session, 2)
    for trips in (5, 20):
        log = traffic(session, trips)
        assert [n for n in sizes(log, "to_device") if n > 8] == [STATE_BYTES]
        # onnxruntime's Loop reads the condition on each trip.
        conditions = [1] * trips if loop == "kernel" else []
        assert sorted(sizes(log, "to_host")) == [*conditions, STATE_BYTES, trips * STATE_BYTES]


def test_with_bound_device_memory_the_state_never_crosses(loop):
    session = plugin(models.doubling(WIDTH), "sim", loop)
    x, y, history = (sim.asarray(np.ones(shape, np.float32)) for shape in (WIDTH, WIDTH, (4, WIDTH)))
    binding = session.io_binding()
    binding.bind_cpu_input("n", np.array(4))
    with sim.record() as log:
        bind(binding, "input", "x", x)
        bind(binding, "output", "y", y)
        bind(binding, "output", "history", history)
        session.run_with_iobinding(binding)
    assert max((copy.nbytes for copy in log.copies), default=0) <= 8
    assert (set(x.get()), set(y.get()), history.get()[:, 7].tolist()) == ({1}, {16}, [2, 4, 8, 16])


STEPPING = """(int64 n, float[4] x) => (float[4] y) {
  y = Loop(n, go, x) <body = g (int64 i, bool c, float[4] v) => (bool d, float[4] w) {
    d = Identity(c)
    w = Add(v, v)
  }>
}"""


@pytest.mark.parametrize("in_place", [False, True])
def test_a_fused_loop_reads_and_writes_bound_memory_in_its_one_launch(in_place):
    session = plugin(parse(STEPPING, go=True), "sim")
    n, x = sim.asarray(np.array([2])[0]), sim.asarray(f32(1, 2, 3, 4))
    y = x if in_place else sim.asarray(f32(0, 0, 0, 0))
    binding = session.io_binding()
    for arguments in (("input", "n", n), ("input", "x", x), ("output", "y", y)):
        bind(binding, *arguments)
    session.run_with_iobinding(binding)
    with sim.record() as log:
        session.run_with_iobinding(binding)
    assert y.get().tolist() == [k * (16 if in_place else 4) for k in (1, 2, 3, 4)]
    assert (log.launches, log.copies, log.allocations) == (["cudaep_program"], [], [])


def test_an_output_whose_declared_shape_is_wrong_still_arrives(device):
    model = models.doubling()
    model.graph.output[1].type.tensor_type.shape.dim[0].dim_value = 3
    session = plugin(model, device)
    assert [len(session.run(None, {**FEEDS, "n": np.array(n)})[1]) for n in (3, 3, 5)] == [3, 3, 5]


def capsule_tensor(capsule):
    """The data pointer, the device's kind and its number."""
    read = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = read(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    return ctypes.c_uint64.from_address(address).value, *(ctypes.c_int32 * 2).from_address(address + 8)


def test_dlpack_is_copy_free_in_both_directions():
    session = plugin(parse(STEPPING, go=True), "sim")
    source = value_in("DEFAULT", [4])
    onnxruntime.copy_tensors([onnxruntime.OrtValue.ortvalue_from_numpy(f32(1, 2, 3, 4))], [source])
    binding = session.io_binding()
    binding.bind_cpu_input("n", np.array(3))
    binding.bind_output("y", "cuda", target().ordinal)
    with sim.record() as log:
        imported = onnxruntime.OrtValue.from_dlpack(source)
        binding.bind_ortvalue_input("x", imported)
        session.run_with_iobinding(binding)
        (y,) = binding.get_outputs()
        exported = capsule_tensor(capsule := y.__dlpack__())
    assert (imported.data_ptr(), exported) == (source.data_ptr(), (y.data_ptr(), 2, target().ordinal))
    assert (log.launches, log.copies) == (["cudaep_program"], [])
    del session, binding, y
    assert target().view(capsule_tensor(capsule)[0], (4,), np.dtype(np.float32)).get().tolist() == [8, 16, 24, 32]


def test_pinned_memory_is_the_hosts_to_use(loop):
    with sim.record() as log:
        x = value_in("HOST_ACCESSIBLE", [2])
    assert [allocation.pinned for allocation in log.allocations] == [True]
    (ctypes.c_float * 2).from_address(x.data_ptr())[:] = [1, 2]
    session = plugin(models.doubling(), "sim", loop)
    binding, y = session.io_binding(), value_in("HOST_ACCESSIBLE", [2])
    binding.bind_cpu_input("n", np.array(3))
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    session.run_with_iobinding(binding)
    assert (ctypes.c_float * 2).from_address(y.data_ptr())[:] == [8, 16]
    on_device, on_host = value_in("DEFAULT", [2]), onnxruntime.OrtValue.ortvalue_from_numpy(f32(0, 0))
    for source, destination in ((y, on_device), (on_device, x), (x, on_host)):
        onnxruntime.copy_tensors([source], [destination])
    assert on_host.numpy().tolist() == [8, 16]


def test_a_loops_trips_take_their_memory_from_the_pool(monkeypatch, made):
    fresh, real = [], Allocator._fresh
    monkeypatch.setattr(Allocator, "_fresh", lambda allocator, size: fresh.append(size) or real(allocator, size))
    session = plugin(models.endless(), "sim", "kernel")
    session.run(None, {**FEEDS, "n": np.array(5)})
    warm = len(fresh)
    session.run(None, {**FEEDS, "n": np.array(50)})
    assert len(fresh) == warm > 0


def test_a_failed_allocation_is_an_error(loop, monkeypatch):
    session = plugin(models.doubling(), "sim", loop)
    with monkeypatch.context() as patch:
        patch.setattr(Allocator, "allocate", lambda *_: 0)
        with pytest.raises(Exception, match="out of memory"):
            session.run(None, FEEDS)
    assert_same(session.run(None, FEEDS), DOUBLED)


@pytest.fixture
def waits(monkeypatch):
    """Each wait of a stream for an event, as the handles of the waiting stream and of the event's."""
    seen = []
    monkeypatch.setattr(
        SimRuntime, "wait_event", lambda runtime, x: seen.append((runtime.stream_handle, x._runtime.stream_handle))
    )
    return seen


def test_a_copy_on_the_applications_stream_keeps_its_place_there(waits):
    stream, value, ours = ep_device("sim").create_sync_stream(), value_in("DEFAULT", [2]), target().stream
    onnxruntime.copy_tensors([onnxruntime.OrtValue.ortvalue_from_numpy(f32(5, 6))], [value], stream)
    assert stream.get_handle() != ours
    assert waits == [(ours, stream.get_handle()), (stream.get_handle(), ours)]
    assert target().view(value.data_ptr(), (2,), np.dtype(np.float32)).get().tolist() == [5, 6]


def test_a_notification_makes_a_stream_or_the_host_wait(waits, made, monkeypatch):
    first, second = (ep_device("sim").create_sync_stream() for _ in range(2))
    notification = Notification(made(EpStream)[0])
    notification.activate()
    monkeypatch.setattr(api, "SyncStream_GetHandle", lambda stream: stream.get_handle())
    with sim.record() as log:
        notification.wait_on_device(second)
        assert (waits, log.synchronizations) == ([(second.get_handle(), first.get_handle())], 0)
        notification.wait_on_host()
    assert log.synchronizations == 1
    notification.release()
