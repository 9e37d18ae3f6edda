"""Bugs planted in kernels and launches, each of which the simulator must catch and survive."""

import numpy as np
import pytest

from cudaep._devices import asnumpy, open_device, sim
from cudaep._devices.sim import engine
from cudaep._dtypes import FLOAT32, INT32, INT64
from cudaep._errors import DeviceError
from tests.devices.support import load_program, open_sim, program, run


def outputs(source, order="ascending", count=256):
    device = open_sim(order)
    with device.activate():
        out = device.upload(np.zeros(count, INT32))
        run(device, source, device.address(out), 0)
        return asnumpy(out).tolist()


def neighbour(barrier, offset):
    return program(f"__shared__ int s[256]; s[t] = t; {barrier} out[t] = s[max(0, min(255, t + {offset}))];")


@pytest.mark.parametrize(
    ("offset", "hides", "shows"), [(-1, "ascending", "descending"), (1, "descending", "ascending")]
)
def test_a_missing_barrier_shows_in_one_order(offset, hides, shows):
    expected = np.clip(np.arange(256) + offset, 0, 255).tolist()
    assert outputs(neighbour("__syncthreads();", offset), hides) == expected
    assert outputs(neighbour("__syncthreads();", offset), shows) == expected
    assert outputs(neighbour("", offset), hides) == expected
    assert outputs(neighbour("", offset), shows) != expected


def test_a_shuffle_is_no_barrier_between_warps():
    assert outputs(neighbour("__shfl_xor_sync(0xffffffffu, t, 1);", 32))[0] != 32


def test_the_environment_chooses_the_order(monkeypatch):
    monkeypatch.setenv("CUDAEP_SIM_ORDER", "descending")
    device = open_device("sim")
    with device.activate():
        assert run(device, program("frame[1] = t;"), 0, -1)[1] == 0
    monkeypatch.setenv("CUDAEP_SIM_ORDER", "sideways")
    with pytest.raises(DeviceError, match="sideways"):
        open_device("sim")


def test_shared_memory_is_poisoned_before_each_launch():
    source = program("__shared__ int s[256]; out[t] = s[t]; s[t] = 1;")
    assert outputs(source) == outputs(source) == [-1] * 256


FAULTS = {
    "skipped barrier": ("if (t != 70) __syncthreads();", "divergent barrier.*the end of the kernel"),
    "barrier skipped by whole warps": ("if (t < 64) __syncthreads();", "divergent barrier"),
    "two barriers": ("if (t & 1) __syncthreads(); else __syncthreads();", "divergent barrier.*line 5"),
    "uneven loop": ("for (int i = t; i < 300; i += 256) __syncthreads();", "divergent barrier"),
    "skipped shuffle": ("if (t & 1) out[t] = __shfl_xor_sync(0xffffffffu, t, 1);", "shuffle at line"),
    "write overrun": ("out[t + 1] = 1;", "thread 255: out-of-bounds write of 4 bytes.*byte 1024 of .* 1024"),
    "read overrun": ("out[t] = ((char *)out)[1024];", "out-of-bounds read of 1 bytes"),
    "underrun": ("out[t - 1] = 1;", "thread 0: out-of-bounds write"),
    "frame overrun": ("frame[2] = 1;", "byte 16 of an allocation of 16"),
    "null": ("out[t] = *(int *)frame[1];", "neither live device memory nor pinned"),
    "shared overrun": ("__shared__ int a[255], b[9]; a[t] = b[0] = t; out[t] = a[0];", "index 255 is out of bounds"),
    "misaligned scalar": ("*(long long *)(out + 1) = 1;", "misaligned write of 8 bytes"),
    "misaligned vector": ("float4 v = *(float4 *)(out + 2); out[t] = v.x;", "misaligned access of 16 bytes"),
    "runaway stack": ("volatile char big[660 << 10]; big[frame[1]] = 1;", "stack overflow"),
}


@pytest.mark.parametrize("order", ["ascending", "descending"])
@pytest.mark.parametrize("fault", FAULTS)
def test_faults_are_errors(fault, order):
    body, message = FAULTS[fault]
    with pytest.raises(DeviceError, match=f"sim: cudaep_program, block 0, .*{message}"):
        outputs(program(body), order)
    assert outputs(program("out[t] = t;"), order) == list(range(256))


@pytest.mark.skipif(not engine.toolchain.IS_X86, reason="only x86 traps")
def test_integer_division_by_zero_is_an_error():
    with pytest.raises(DeviceError, match="division by zero"):
        outputs(program("out[t] = t / frame[1];"))


def test_kernels_cannot_reach_pageable_or_freed_memory(simulated):
    source, pageable = program("out[t] = t;"), np.zeros(256, INT32)
    freed = simulated.address(simulated.empty((1 << 20,), INT32)) + (1 << 21)
    for address in (pageable.ctypes.data, freed):
        with pytest.raises(DeviceError, match="out-of-bounds write"):
            run(simulated, source, address)
    assert not pageable.any()


TYPED = """
struct Pair { int first, second; };
extern "C" __global__ void typed(float *out, float scale, int count, long long bias, Pair pair) {
  if (threadIdx.x < count) out[threadIdx.x] = scale * threadIdx.x + bias + pair.second;
}"""


def typed_arguments(device):
    return [device.empty((3,), FLOAT32), np.float32(2), np.int32(3), 10, np.array([(0, 100)], "i4,i4")]


def test_well_typed_arguments_arrive(simulated):
    (kernel,) = simulated.load_kernels(TYPED, ["typed"])
    arguments = typed_arguments(simulated)
    kernel(1, tuple(arguments))
    assert asnumpy(arguments[0]).tolist() == [110, 112, 114]


@pytest.mark.parametrize(
    ("index", "wrong", "message"),
    [
        (0, np.zeros(1, FLOAT32), "not a host array"),
        (0, sim.asarray(np.zeros(3)), r"of float32.*not a device array float64\[3\]"),
        (0, sim.asarray(np.zeros(6, FLOAT32))[::2], "not a strided device array"),
        (0, 4096, "not a Python int"),
        (1, 2.0, "must be float32, not a Python float"),
        (1, np.int32(2), "must be float32, not int32"),
        (2, 3, "must be int32, not a Python int"),
        (3, sim.asarray(np.zeros(1, INT64)), "must be int64, not a device array"),
        (4, np.zeros(1, "i8,i8"), "a struct of 8 bytes"),
    ],
)
def test_a_wrongly_typed_argument(simulated, index, wrong, message):
    (kernel,) = simulated.load_kernels(TYPED, ["typed"])
    arguments = typed_arguments(simulated)
    arguments[index] = wrong
    with pytest.raises(DeviceError, match=f"argument {index} of typed .*{message}"):
        kernel(1, tuple(arguments))


def test_a_missing_argument_an_empty_grid_and_a_missing_kernel(simulated):
    (kernel,) = simulated.load_kernels(TYPED, ["typed"])
    with pytest.raises(DeviceError, match="takes 5 arguments, but was given 4"):
        kernel(1, tuple(typed_arguments(simulated)[:4]))
    with pytest.raises(DeviceError, match="0 blocks"):
        kernel(0, tuple(typed_arguments(simulated)))
    with pytest.raises(DeviceError, match="named cudaep_program"):
        load_program(simulated, TYPED)


def test_the_portable_fibers(monkeypatch):
    monkeypatch.setattr(engine, "ENGINE_FLAGS", (*engine.ENGINE_FLAGS, "-DSIM_PORTABLE_FIBERS"))
    portable = engine.Engine()
    monkeypatch.setattr(engine, "_create_engine", lambda: portable)
    with pytest.raises(DeviceError, match="divergent barrier"):
        outputs(program(FAULTS["skipped barrier"][0]))
    assert outputs(neighbour("__syncthreads();", 1)) == [*range(1, 256), 255]
