"""An array may be dropped while work on another stream still uses it."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import cudaep
import cudaep.interop
from cudaep._devices import open_device, sim
from cudaep._devices.cuda import background
from cudaep._devices.cuda.quarantine import BATCH_BLOCKS, BATCH_BYTES, Quarantine
from cudaep._dtypes import FLOAT32
from cudaep._errors import DeviceError
from tests.devices.callers import GPUS, WITH_STREAMS, caller_on, filled
from tests.ort.support import ep_device, plugin
from tests.session.support import parse

DOUBLE = "(float[1000] x) => (float[1000] y) { y = Add(x, x) }"
LISTED = """(float[1000] x) => (seq(float[1000]) items) {
  y = Add(x, x)
  items = SequenceConstruct(x, y)
}"""
LOOP = """(float[1000] x) => (float[1000] y) {
  v = Loop(one, , x) <body = g (int64 i, bool c, float[1000] u) => (c, w) { w = Add(u, u) }>
  y = Max(v, x)
}"""


def last_of_steps(session, x):
    steps = session.steps({"x": x})
    list(steps)
    return steps.outputs[0]


DOUBLINGS = {
    "run": (DOUBLE, lambda session, x: session.run(None, {"x": x})[0]),
    "item": (LISTED, lambda session, x: session.run(["items"], {"x": x})[0][1]),
    "step": (LOOP, lambda session, x: next(session.steps({"x": x})).values["u"]),
    "end of steps": (LOOP, last_of_steps),
}


@pytest.fixture(params=WITH_STREAMS)
def caller(request):
    return caller_on(request.param)


@pytest.fixture(params=["eager", "compiled"])
def load(request, caller):
    return lambda text: cudaep.InferenceSession(parse(text, one=np.int64(1)), caller.device, request.param)


@pytest.mark.parametrize("switches", [False, True], ids=["under the run's stream", "under a later stream"])
@pytest.mark.parametrize("kind", DOUBLINGS)
def test_an_output_that_is_dropped_while_it_is_read(caller, load, kind, switches):
    text, double = DOUBLINGS[kind]
    session, ones, fives = load(text), caller.place(filled(1)), caller.place(filled(5))
    first, second, third = (caller.stream() for _ in range(3))
    with caller.under(first):
        output = double(session, ones)
    first.synchronize()
    with caller.under(third if switches else first):
        result = caller.read_later(output)
    del output
    with caller.under(second):
        later = [double(session, fives) for _ in range(3)]
        assert [set(x.get()) for x in later] == [{10}] * 3
    assert set(result()) == {2}


def test_threads_with_a_stream_each(caller, load):
    session = load(DOUBLE)

    def request(value):
        with caller.under(caller.stream()):
            return caller.read_later(session.run(None, {"x": filled(value)})[0])

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(request, range(12)))
    assert [set(result()) for result in reversed(results)] == [{2 * value} for value in reversed(range(12))]


@pytest.mark.parametrize("role", ["feed", "view", "out", "steps"])
def test_the_callers_array_that_is_dropped_while_the_run_uses_it(caller, load, role):
    """It goes back to the pool of the stream that made it, which is not the one that waits for the run."""
    session, ones = load(LOOP if role == "steps" else DOUBLE), caller.place(filled(1))
    maker, runner = caller.stream(), caller.stream()
    with caller.under(maker):
        array = caller.place(filled(1, 2000))[1000:] if role == "view" else caller.place(filled(1))
    with caller.under(runner):
        if role == "out":
            output = session.run(None, {"x": ones}, out={"y": array})[0]
            assert output is array
            output = ones
        else:
            output = DOUBLINGS["end of steps" if role == "steps" else "run"][1](session, array)
    del array
    with caller.under(maker):
        successors = [caller.place(filled(7, size)) for size in (2000, 1000)]
    with caller.under(runner):
        assert set(output.get()) == {1 if role == "out" else 2}
        assert [set(x.get()) for x in successors] == [{7}, {7}]


def test_a_feed_is_not_kept_once_the_run_is_over(caller, load):
    session, feed = load(DOUBLE), caller.place(filled(1))
    (output,) = session.run(None, {"x": feed})
    cudaep.interop.SyncStream(session).synchronize()
    dropped = weakref.ref(feed.base if caller.device == "sim" else feed)
    del feed
    assert (dropped(), session._device.runtime.quarantine.nbytes, set(output.get())) == (None, 0, {2})


def test_small_outputs_cost_no_wait_and_do_not_pile_up(caller):
    session, x = cudaep.InferenceSession(parse(DOUBLE), caller.device), caller.place(filled(1))
    quarantine = session._device.runtime.quarantine
    for _ in range(BATCH_BLOCKS - 1):
        session.run(None, {"x": x})
    assert (session.last_run.host_syncs, quarantine.nbytes) == (0, (BATCH_BLOCKS - 1) * x.nbytes)
    session.run(None, {"x": x})
    background._wait_for_all()
    assert quarantine.nbytes == 0


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("consumer", ["from_dlpack", "interface", "as_strided", "destroyed stream", "dropped session"])
def test_other_ways_to_read_an_output(device, consumer):
    gc.collect()  # Freeing an earlier session's memory would wait for the reader.
    caller = caller_on(device)
    cupy, reader, given = caller.cupy, caller.stream(), caller.stream()
    session = cudaep.InferenceSession(parse(DOUBLE), device, stream=given)
    with reader:
        (output,) = session.run(None, {"x": filled(1)})
        if consumer == "dropped session":
            session = cudaep.InferenceSession(parse(DOUBLE), device, stream=given)
            gc.collect()
        elif consumer == "from_dlpack":
            output = cupy.from_dlpack(output)
        elif consumer == "interface":
            described = {"__cuda_array_interface__": output.__cuda_array_interface__, "owner": output}
            output = cupy.asarray(type("Foreign", (), {"__slots__": (), **described})())
            del described
        elif consumer == "as_strided":
            output = cupy.lib.stride_tricks.as_strided(output, (1000,), (4,))
        copy = output.copy()
    if consumer == "destroyed stream":
        reader = None
    del output
    gc.collect()
    with caller.stream():
        later = [session.run(None, {"x": filled(5)})[0] for _ in range(3)]
        assert [set(x.get()) for x in later] == [{10}] * 3
    cupy.cuda.Device().synchronize()
    assert set(copy.get()) == {2}


@pytest.mark.parametrize("loop", ["fused", "kernel"])
def test_the_plugin_does_not_reuse_an_output_that_may_be_read(caller, loop):
    session = plugin(parse(LOOP, one=np.int64(1)), caller.device, loop)
    ordinal = ep_device(caller.device).memory_info(onnxruntime.OrtDeviceMemoryType.DEFAULT).device_id
    addresses = []
    for value in (1, 5, 7):
        binding = session.io_binding()
        binding.bind_cpu_input("x", filled(value))
        binding.bind_output("y", "cuda", ordinal)
        session.run_with_iobinding(binding)
        addresses.append(binding.get_outputs()[0].data_ptr())
        assert set(binding.copy_outputs_to_cpu()[0]) == {2 * value}
        del binding
    assert len(set(addresses)) == 3


def test_the_simulator_sees_a_block_that_is_reused_too_early():
    device, reader = open_device("sim"), sim.Stream()
    for is_waited_for in (True, False):
        with device.activate():
            array = device.empty((4,), FLOAT32)
        with reader.current():
            sim.queue_read(array)
        del array
        if is_waited_for:
            with reader.current(), device.activate():
                device.empty((4,), FLOAT32)
    with pytest.raises(DeviceError, match="16 bytes is reused while another stream may read it"), device.activate():
        device.empty((4,), FLOAT32)


class StalledPool:
    """A GPU that finishes only when it is told to."""

    capacity, aside = 32 * 2 * BATCH_BYTES, staticmethod(background.start)

    def __init__(self):
        self.waits, self.is_waiting, self.may_finish = 0, threading.Event(), threading.Event()

    def wait_for_all_streams(self):
        self.waits += 1
        self.is_waiting.set()
        assert self.may_finish.wait(60)


class Block:
    pass


def test_a_drop_does_not_block_and_a_wait_covers_only_earlier_drops():
    quarantine = Quarantine(pool := StalledPool())

    def drop(nbytes):
        reference = weakref.ref(block := Block())
        quarantine.add(block, nbytes)
        del block
        quarantine.attend()
        return reference

    earlier = drop(BATCH_BYTES)
    assert pool.is_waiting.wait(60)
    later = drop(8)
    assert earlier() is not None
    pool.may_finish.set()
    background._wait_for_all()
    assert (earlier(), later() is None, pool.waits) == (None, False, 1)
    assert (drop(2 * BATCH_BYTES)(), later(), quarantine.nbytes) == (None, None, 0)  # So much is waited for.
