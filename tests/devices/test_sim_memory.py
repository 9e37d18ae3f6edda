"""Bugs planted in host code, and the simulator's log."""

import gc
import weakref

import numpy as np
import pytest

from cudaep._devices import asnumpy, open_device, sim
from cudaep._dtypes import FLOATS, INT32, INT64, UINT8
from cudaep._errors import DeviceError
from tests.devices.support import load_program, open_sim, program

INCREMENT = program("if (t == 0) { frame[1] += 1; out[0] += 10; }")


def test_a_missing_synchronisation_after_a_download(simulated):
    flag = simulated.pinned((), INT64)
    simulated.download(simulated.upload(np.array(7)), flag)
    assert flag == 0
    simulated.synchronize()
    assert flag == 7


def test_a_missing_synchronisation_after_a_kernel(simulated):
    """Later work on the stream sees earlier writes, even through raw addresses. Only the host does not."""
    launch = load_program(simulated, INCREMENT)
    frame, other = simulated.pinned((2,), INT64), simulated.pinned((1,), INT32)
    frame[0] = other.ctypes.data
    simulated.download(simulated.upload(np.array([5], INT32)), other)
    launch(frame)
    launch(frame)
    assert (frame[1], other[0]) == (0, 0)
    simulated.synchronize()
    assert (frame[1], other[0]) == (2, 25)


def test_the_host_must_not_overwrite_what_a_queued_launch_reads(simulated):
    out, frame = simulated.upload(np.zeros(1, INT32)), simulated.pinned((2,), INT64)
    frame[0] = simulated.address(out)
    load_program(simulated, INCREMENT)(frame)
    frame[1] = 5
    with pytest.raises(DeviceError, match="the host wrote to pinned memory"):
        simulated.synchronize()
    simulated.synchronize()


def test_the_host_may_write_beside_a_queued_download(simulated):
    slots = simulated.pinned((2,), INT64)
    simulated.download(simulated.upload(np.array([7])), slots[1:])
    slots[0] = 1
    simulated.synchronize()
    assert slots.tolist() == [1, 7]


def test_pinned_memory_must_outlive_a_queued_copy(simulated):
    simulated.runtime.copy_to_device(simulated.runtime.allocate_pinned(8), simulated.empty((8,), UINT8))
    with pytest.raises(DeviceError, match="freed while queued work"):
        simulated.synchronize()


def watch_pinned_blocks(device):
    """Weak references to all blocks that the runtime hands out from now on."""
    blocks, allocate = [], device.runtime.allocate_pinned

    def watched(nbytes):
        block = allocate(nbytes)
        blocks.append(weakref.ref(block))
        return block

    device.runtime.allocate_pinned = watched
    return blocks


def test_the_device_keeps_dropped_pinned_memory_long_enough_and_no_longer(simulated):
    blocks = watch_pinned_blocks(simulated)
    for trip in range(1000):
        simulated.download(simulated.upload(np.array([trip])), simulated.pinned((1,), INT64))
    assert simulated.counters.host_syncs == 0
    assert 0 < sum(block() is not None for block in blocks) < 300
    simulated.synchronize()
    assert not any(block() is not None for block in blocks)


def test_a_dropped_device_waits_for_its_uploads():
    device = open_sim()
    runtime, blocks = device.runtime, watch_pinned_blocks(device)
    with device.activate():
        device.upload(np.arange(3))
    del device
    gc.collect()
    assert blocks[0]() is None
    runtime.synchronize()  # It would raise if the block had gone first.


def test_a_download_to_pageable_memory(simulated):
    with pytest.raises(DeviceError, match="not pinned"):
        simulated.download(simulated.empty((1,), INT64), np.zeros(1, INT64))


@pytest.mark.parametrize("dtype", sorted(FLOATS, key=str), ids=str)
def test_fresh_memory_is_poisoned(simulated, dtype):
    assert np.isnan(asnumpy(simulated.empty((5,), dtype)).astype("f4")).all()


@pytest.mark.parametrize(
    "misuse",
    [
        lambda xp, x: np.asarray(x),
        lambda xp, x: np.add(x, 1),
        lambda xp, x: np.ones(3) + x,
        lambda xp, x: bool(x[0]),
        lambda xp, x: int(x[0]),
        lambda xp, x: x == 0,
        lambda xp, x: x[np.array([0])],
        lambda xp, x: xp.add(x, np.ones(3)),
        lambda xp, x: xp.add(x, np.array(1.0)),
        lambda xp, x: xp.add(x, [1, 2, 3]),
        lambda xp, x: xp.where(np.True_, x, x),
        lambda xp, x: xp.sum(np.ones(3)),
        lambda xp, x: xp.concatenate([x, np.ones(3)]),
        lambda xp, x: xp.take(x, np.array([0]), axis=0),
        lambda xp, x: xp.add_at(xp.astype(x, UINT8), xp.arange(3, dtype=INT64), xp.astype(x, UINT8)),
    ],
)
def test_host_and_device_arrays_do_not_mix(simulated, misuse):
    with pytest.raises(TypeError):
        misuse(simulated.xp, simulated.upload(np.ones(3)))


def test_a_strided_view_must_stay_in_its_allocation(simulated):
    with pytest.raises(DeviceError, match="overruns"):
        simulated.xp.as_strided(simulated.upload(np.ones(4)), shape=(3, 3), strides=(8, 8))


def test_work_outside_activate_is_refused():
    device = open_device("sim")
    with pytest.raises(DeviceError, match="outside `activate`"):
        device.xp.negative(sim.asarray([1.0]))


def test_the_log_agrees_with_the_counters(simulated):
    with sim.record() as log:
        x = simulated.upload(np.array([0, 2, 3]))
        y = simulated.xp.add(x, x)
        simulated.helper.copy([y], [x])
        simulated.xp.nonzero(x)
        simulated.download(x[:1], simulated.pinned((1,), INT64))
        simulated.synchronize()
    simulated.xp.negative(x)
    counters = simulated.counters
    assert log.launches == ["cupy.add", "cudaep_copy", "cupy.nonzero"]
    assert log.copies == [
        sim.LoggedCopy("to_device", 24, True),
        sim.LoggedCopy("to_host", 4, False),
        sim.LoggedCopy("to_host", 8, True),
    ]
    assert (counters.launches, counters.bytes_to_device, counters.bytes_to_host) == (4, 24, 12)
    assert log.synchronizations == counters.host_syncs == 2
    assert ["cudaep_copy" in source for source in log.sources] == [True]


def test_an_exported_pointer_leads_back_to_its_memory_and_nowhere_else(simulated):
    runtime, array = simulated.runtime, sim.asarray(np.arange(6, dtype=np.int64))
    pointer = runtime.export(array)
    assert runtime.view(pointer + 16, (2, 2), array.dtype).get().tolist() == [[2, 3], [4, 5]]
    for bad, length in ((pointer, 7), (simulated.address(array), 1)):
        with pytest.raises(DeviceError, match="live device memory"):
            runtime.view(bad, (length,), array.dtype)
