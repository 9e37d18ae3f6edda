import itertools

import numpy as np
import pytest

from cudaep._devices import asnumpy, sim
from cudaep._devices.cuda import device as cuda_device
from cudaep._devices.cuda import helper
from cudaep._dtypes import BFLOAT16, FLOAT32, INT32, INT64, UINT8
from cudaep._errors import DeviceError
from tests.devices.support import noise


@pytest.mark.parametrize(
    ("count", "shape", "dtype"),
    [
        (1, (), "f4"),
        (3, (5,), "u1"),
        (32, (3,), BFLOAT16),
        (33, (2, 4), "f4"),
        (5000, (), "i8"),
        (2, (70, 129), "f8"),
    ],
)
def test_concat_is_one_launch(active, count, shape, dtype):
    host = noise((count, *shape), dtype)
    parts = [active.upload(host[index, ...]) for index in range(count)]
    output = active.empty(host.shape, host.dtype)
    active.helper.concat_output(parts, output)
    assert asnumpy(output).tobytes() == host.tobytes()
    assert (active.counters.launches, active.counters.host_syncs) == (1, 0)


@pytest.mark.parametrize(("part_offset", "output_offset"), [(1, 0), (0, 2), (4, 8)])
def test_concat_of_unaligned_views(active, part_offset, output_offset):
    host = noise((128,), UINT8)
    whole, output = active.upload(host), active.empty((output_offset + 64,), UINT8)[output_offset:]
    active.helper.concat_output([whole[64:96], whole[part_offset : part_offset + 32]], output)
    assert asnumpy(output).tolist() == [*host[64:96], *host[part_offset : part_offset + 32]]


@pytest.mark.parametrize("size", [1, 15, 16, 47, helper.CHUNK_BYTES + 21])
def test_copy_at_every_alignment_leaves_its_neighbours_alone(active, size):
    offsets = list(itertools.product([0, 1, 2, 4, 8, 11], repeat=2))
    host = noise((size + 16,), UINT8)
    source = active.upload(host)
    targets = [active.upload(np.full(size + 32, 255, UINT8)) for _ in offsets]
    active.helper.copy(
        [source[start : start + size] for start, _ in offsets],
        [target[start : start + size] for target, (_, start) in zip(targets, offsets, strict=True)],
    )
    assert active.counters.launches == 1
    for target, (read, written) in zip(targets, offsets, strict=True):
        expected = np.full(size + 32, 255, UINT8)
        expected[written : written + size] = host[read : read + size]
        np.testing.assert_array_equal(asnumpy(target), expected)


def test_copy_of_unlike_buffers_uploads_nothing(active):
    hosts = [noise((), "f8"), noise((0, 3), "f4"), noise((300, 41), "i4"), noise((7,), BFLOAT16)]
    sources = [active.upload(host) for host in hosts]
    targets = [active.empty((host.nbytes,), UINT8) for host in hosts]
    uploaded = active.counters.bytes_to_device
    active.helper.copy(sources, targets)
    assert [asnumpy(target).tobytes() for target in targets] == [host.tobytes() for host in hosts]
    assert active.counters.bytes_to_device == uploaded


def test_kernels_stride_over_more_work_than_the_grid_holds(cuda_like, monkeypatch):
    monkeypatch.setattr(helper, "MAX_BLOCKS", 2)
    host = noise((3, 100, 70), FLOAT32)
    source = cuda_like.upload(host)
    copied, joined = cuda_like.empty(host.shape, FLOAT32), cuda_like.empty(host.shape, FLOAT32)
    cuda_like.helper.copy([source], [copied])
    cuda_like.helper.concat_output([source[0], source[1], source[2]], joined)
    assert asnumpy(copied).tobytes() == asnumpy(joined).tobytes() == host.tobytes()
    for permutation in [(0, 2, 1), (1, 0, 2)]:
        moved = cuda_like.empty(host.transpose(permutation).shape, FLOAT32)
        cuda_like.helper.transpose(source, permutation, moved)
        assert asnumpy(moved).tobytes() == host.transpose(permutation).tobytes()


HUGE = 2**32 + 1000


def test_copy_beyond_four_gib_on_the_simulator(simulated, monkeypatch):
    """Only block 0 of a grid of 4,096 runs. It takes one chunk in 4,096, so the memory stays nearly all untouched."""
    source = cuda_device.kernel_source("copy.cu")
    monkeypatch.setattr(helper, "MAX_BLOCKS", 1)
    monkeypatch.setattr(cuda_device, "kernel_source", lambda _: source.replace("gridDim.x", "4096"))
    read, written = np.zeros(HUGE, UINT8), np.zeros(HUGE, UINT8)
    marked = [slice(start, start + 1000) for start in (0, 2**31, 2**32)]
    for value, span in enumerate(marked, 1):
        read[span] = value
    simulated.helper.copy([sim.SimArray(read)], [sim.SimArray(written)])
    assert [set(written[span].tolist()) for span in marked] == [{1}, {2}, {3}]


def test_copy_beyond_four_gib_on_a_gpu(cuda_like):
    if cuda_like.name == "sim":
        pytest.skip("needs a GPU with 9 GiB free")
    source, target = cuda_like.xp.arange(HUGE // 8, dtype=INT64), cuda_like.xp.full((HUGE // 8,), -1, dtype=INT64)
    cuda_like.helper.copy([source], [target])
    assert asnumpy(cuda_like.xp.min(cuda_like.xp.equal(source, target)))


def assert_transposes(device, source, host, permutation):
    expected = host.transpose(permutation)
    output = device.empty(expected.shape, host.dtype)
    before = device.counters.launches
    device.helper.transpose(source, permutation, output)
    assert asnumpy(output).tobytes() == expected.tobytes(), permutation
    assert device.counters.launches == before + 1


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8", "c16", "V3", "V24"])
def test_transpose_of_any_element_size(active, dtype):
    if active.name.startswith("cuda") and dtype.startswith("V"):
        pytest.skip("CuPy has no such type")
    host = noise((2, 33, 65), dtype)
    for permutation in itertools.permutations(range(3)):
        assert_transposes(active, active.upload(host), host, permutation)


@pytest.mark.parametrize("shape", [(), (1, 1), (7,), (3, 17, 1, 20), (13, 12, 2, 2), (2, 3, 2, 3, 2)])
def test_transpose_by_every_permutation(active, shape):
    host = noise(shape, FLOAT32)
    for permutation in itertools.permutations(range(len(shape))):
        assert_transposes(active, active.upload(host), host, permutation)


def test_transpose_of_an_unaligned_view(active):
    host = noise((1 + 20 * 20 * 4,), FLOAT32)
    source = active.xp.reshape(active.upload(host)[1:], (20, 20, 4))
    assert_transposes(active, source, host[1:].reshape(20, 20, 4), (1, 0, 2))


@pytest.mark.parametrize(
    ("shape", "permutation", "kernel"),
    [
        ((64, 64), (1, 0), "tiled"),
        ((64, 64, 2), (1, 0, 2), "tiled"),
        ((8, 8, 64), (1, 0, 2), "direct"),
        ((500, 2, 3), (0, 2, 1), "direct"),
    ],
)
def test_transpose_uses_tiles_where_they_pay(simulated, shape, permutation, kernel):
    host = noise(shape, FLOAT32)
    with sim.record() as log:
        assert_transposes(simulated, simulated.upload(host), host, permutation)
    assert log.launches == [f"cudaep_transpose_{kernel}"]


def test_empty_work_launches_nothing(active):
    nothing = active.empty((0, 3), FLOAT32)
    active.helper.concat_output([], nothing)
    active.helper.concat_output([nothing, nothing], active.empty((2, 0, 3), FLOAT32))
    active.helper.copy([], [])
    active.helper.copy([nothing], [nothing])
    active.helper.transpose(nothing, (1, 0), active.empty((3, 0), FLOAT32))
    active.check_range(active.empty((0,), INT64), 0, 0, 1, active.pinned((2,), INT64))
    assert active.counters.launches == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda h, new: h.concat_output([new(2, 3), new(3, 2)], new(2, 2, 3)), r"part 1 is float32\[3,2\]"),
        (lambda h, new: h.concat_output([new(2, dtype=INT32)], new(1, 2)), "part 0 is int32"),
        (lambda h, new: h.concat_output([new(2), new(2)], new(3, 2)), "do not fill"),
        (lambda h, new: h.concat_output([], new(1)), "do not fill"),
        (lambda h, new: h.concat_output([new(4)[::2]], new(1, 2)), "C-contiguous"),
        (lambda h, new: h.copy([new(2)], []), "1 sources but 0 destinations"),
        (lambda h, new: h.copy([new(2)], [new(3)]), "has 8 bytes"),
        (lambda h, new: h.copy([new(2)], [new(4)[::2]]), "C-contiguous"),
        (lambda h, new: h.copy([new(4)[::2]], [new(2)]), "C-contiguous"),
        (lambda h, new: h.transpose(new(2, 3), (0, 0), new(2, 2)), "no permutation"),
        (lambda h, new: h.transpose(new(2, 3), (1, 0), new(2, 3)), r"not float32\[3,2\]"),
    ],
)
def test_operands_are_checked_before_the_launch(active, call, message):
    with pytest.raises(DeviceError, match=message):
        call(active.helper, lambda *shape, dtype=FLOAT32: active.empty(shape, dtype))
    assert active.counters.launches == 0


def test_many_long_tables_in_flight(active):
    source = active.upload(np.arange(200, dtype=INT32))
    outputs = [active.empty((40,), INT32) for _ in range(160)]
    for first, output in enumerate(outputs):
        active.helper.concat_output([source[i : i + 1] for i in range(first, first + 40)], output)
    assert active.counters.host_syncs == 0
    active.synchronize()
    assert [asnumpy(output)[-1] for output in outputs] == list(range(39, 199))
