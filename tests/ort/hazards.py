"""What could crash or hang the process. Each scenario runs in an interpreter of its own, and prints `ok` at its end."""

import _thread
import atexit
import contextlib
import ctypes
import faulthandler
import gc
import importlib.util
import itertools
import logging
import os
import queue
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import cudaep.ort
from cudaep._devices import CudaDevice, selection
from cudaep._devices.cuda import driver
from cudaep._devices.sim import SimRuntime
from cudaep.ort import _shim
from cudaep.ort._library import library
from cudaep.ort._memory import Allocator
from cudaep.ort._provider import Provider
from tests.ort import models
from tests.ort.models import DOUBLED, FEEDS
from tests.ort.support import PROVIDER, alive, ep_device, plugin, reference, session_options
from tests.session.support import FOREVER, assert_same, f32

CONFIGURATIONS = list(itertools.product(["cpu", "sim"], ["fused", "kernel"]))
kept = []


def callbacks(cls=_shim.Native):
    for subclass in cls.__subclasses__():
        yield from ((subclass, name) for name, x in vars(subclass).items() if hasattr(x, "implements"))
        yield from callbacks(subclass)


class Workout:
    """Reaches every callback of a session's life."""

    def __init__(self):
        self.fused = models.loop_of(f"u = Add(v, v) {models.through_text('u', 'w')}")
        self.kernels = models.all_three()
        self.expected = [reference(model).run(None, FEEDS) for model in (self.fused, self.kernels)]

    def __call__(self):
        for model, loop, expected in zip((self.fused, self.kernels), ("fused", "kernel"), self.expected, strict=True):
            session = plugin(model, "sim", loop, alone=False, tier="eager")
            assert_same(session.run(None, FEEDS), expected)
        session.io_binding().synchronize_outputs()
        ep_device("sim").create_sync_stream()


def fail_each_callback_once(error):
    """Yields each callback that the workout reaches, and what the workout then raised."""
    logging.disable(logging.CRITICAL)
    onnxruntime.set_default_logger_severity(4)
    workout = Workout()
    workout()
    gc.collect()
    gc.freeze()
    before = len(alive())
    for cls, name in list(callbacks()):
        original, calls, caught = getattr(cls, name), [], None

        def once(*arguments, original=original, calls=calls):
            calls.append(None)
            if len(calls) == 1:
                raise error("injected")
            return original(*arguments)

        print(cls.__name__, name, file=sys.stderr, flush=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cls, name, once)
            try:
                workout()
                gc.collect()  # An interrupt in the release of the workout's locals is raised by the next call.
            except AssertionError:
                raise
            except BaseException as raised:
                caught = type(raised), str(raised)
        gc.collect()
        if calls:
            yield original.implements[0], caught, len(alive()) - before
        before = len(alive())
    workout()


def exceptions():
    outcomes = list(fail_each_callback_once(ZeroDivisionError))
    reported = {member for member, caught, _ in outcomes if caught and "ZeroDivisionError: injected" in caught[1]}
    assert {"CreateEp", "Compile", "Compute", "CopyTensors", "ConcatOutput", "Transpose", "OnRunEnd"} <= reported
    assert {member for member, *_ in outcomes} >= {"Alloc", "Free", "Flush", "Activate", "Release", "CanCopy"}
    assert [member for member, _, leaked in outcomes if leaked and not member.startswith("Release")] == []


def interrupts_in_callbacks():
    outcomes = list(fail_each_callback_once(KeyboardInterrupt))
    assert len(outcomes) > 20
    assert {x[1:] for x in outcomes} == {((KeyboardInterrupt, "injected"), 0)}, outcomes


def control_c():
    """Real signals, which land wherever they happen to."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Python drops a KeyboardInterrupt that lands in a finalizer, and a person would press the keys again.
    sys.unraisablehook = lambda _: threading.Timer(0.01, _thread.interrupt_main).start()
    for device, loop in CONFIGURATIONS:
        session = plugin(models.endless(), device, loop, tier="eager" if device == "sim" else "auto")
        expected = session.run(None, FEEDS)
        for attempt in range(2 if (device, loop) == ("cpu", "fused") else 10):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.01 + attempt / 997, os.kill, (os.getpid(), signal.SIGINT)).start()
                session.run(None, {**FEEDS, "n": np.array(FOREVER)})
            assert_same(session.run(None, FEEDS), expected)
    assert sys.getprofile() is None


def threads():
    sys.setswitchinterval(1e-4)
    for device, loop in CONFIGURATIONS:
        session = plugin(models.doubling(), device, loop)

        def work(k, session=session):
            assert_same(session.run(None, {**FEEDS, "x": f32(k, 2 * k)}), [k * x for x in DOUBLED])

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(60)))
    options, results = session_options(), queue.Queue()
    options.intra_op_num_threads = 2  # The callbacks then come on a thread of onnxruntime's own.
    session = plugin(models.doubling(), "sim", options=options)
    session.run_async(None, FEEDS, lambda outputs, _, error: results.put(error or outputs), results)
    assert_same(results.get(), DOUBLED)


def resident_bytes():
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/statm") as numbers:
        return int(numbers.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def many_sessions():
    model = models.doubling()

    def churn(count):
        for k in range(count):
            session = plugin(model, *CONFIGURATIONS[k % 4], tier="eager")
            if k % 25 == 0:
                assert_same(session.run(None, FEEDS), DOUBLED)
        del session
        gc.collect()
        return len(alive()), len(gc.get_objects()), resident_bytes()

    (held, objects, resident), later = churn(100), churn(900)
    print(held, objects, resident, later, file=sys.stderr)
    assert later[0] == held
    assert later[1] - objects < 200
    # onnxruntime's own memory swings by about 2 MB, without a trend. One session holds about 200 kB.
    assert later[2] - resident < 4 << 20
    assert [x for x in alive(Allocator) if x._held] == []


def alive_at_exit():
    class Late:
        """Runs a session after the interpreter has begun to shut down."""

        def __del__(self, write=os.write, feeds=FEEDS):
            try:
                self.session.run(None, feeds)
            except Exception as error:
                write(2, str(error).encode())

    sessions = [plugin(models.doubling(), device, loop, tier="eager") for device, loop in CONFIGURATIONS]
    for session in sessions:
        binding = session.io_binding()
        for name, value in FEEDS.items():
            binding.bind_cpu_input(name, value)
        binding.bind_output("y", "cuda", library().factory.targets.by_name["sim"].ordinal)
        if session is sessions[-1]:
            session.run_with_iobinding(binding)
            kept.append(binding.get_outputs())
        kept.append(binding)
    kept.extend([*sessions, ep_device("sim").create_sync_stream(), late := Late()])
    late.session = sessions[0]
    atexit.register(lambda: print(sessions[-1].run(None, FEEDS)[0]))


def registering_again():
    cudaep.ort.register()
    count = len(onnxruntime.get_ep_devices())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: cudaep.ort.register(), range(4)))
    assert len(onnxruntime.get_ep_devices()) == count
    earlier = plugin(models.doubling(), "sim", "kernel")
    onnxruntime.unregister_execution_provider_library(PROVIDER)
    assert PROVIDER not in [x.ep_name for x in onnxruntime.get_ep_devices()]
    for session in (plugin(models.doubling(), "sim", "kernel"), earlier):
        assert_same(session.run(None, FEEDS), DOUBLED)
    assert len(onnxruntime.get_ep_devices()) == count


def two_gpus():
    """The factory's view of a machine with GPUs, each of them played by the simulator. The second is current."""

    def open_gpu(name, index, stream=None):
        runtime = SimRuntime(given_stream=stream)
        runtime.gpu_index = 1 if index is None else index
        return CudaDevice(name, runtime)

    driver.count_gpus, selection._open_gpu, importlib.util.find_spec = lambda: 2, open_gpu, lambda name: True
    cudaep.ort.register()
    listed = [x for x in onnxruntime.get_ep_devices() if x.ep_name == PROVIDER]
    assert [(x.ep_metadata["device"], x.device.type.name) for x in listed] == [
        ("cuda:0", "GPU"),
        ("cuda:1", "GPU"),
        ("cpu", "CPU"),
        ("sim", "CPU"),
    ]
    chosen = {"cuda:0": {}, "cuda:1": {"device_id": 1}, "cpu": {"device": "cpu"}, "sim": {"device": "sim"}}
    for name, options in [*chosen.items(), *(("cuda:1", {"device": x}) for x in ("auto", "cuda", "cuda:1"))]:
        providers = [(PROVIDER, {"loop": "kernel", **options})]
        session = onnxruntime.InferenceSession(models.doubling().SerializeToString(), session_options(), providers)
        assert alive(Provider)[-1].target.name == name
        assert_same(session.run(None, FEEDS), DOUBLED)


def reading_device_memory():
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type([4], np.float32, memory_info=sim_memory())
    print("reading", flush=True)
    ctypes.string_at(value.data_ptr(), 4)


def sim_memory():
    return ep_device("sim").memory_info(onnxruntime.OrtDeviceMemoryType.DEFAULT)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(300, exit=True)
    globals()[sys.argv[1]]()
    print("ok")
