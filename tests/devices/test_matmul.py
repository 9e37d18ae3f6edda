"""Products through cuBLAS, and the simulator's checks on its arguments."""

import itertools

import numpy as np
import pytest

from cudaep._devices import Matrix, asnumpy, sim
from cudaep._devices.cuda.gemm import Gemm, Operand
from cudaep._dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from cudaep._errors import DeviceError
from tests.devices.support import open_sim


@pytest.fixture
def device(cuda_like):
    if not cuda_like.has_blas:
        pytest.skip("needs cuBLAS")
    return cuda_like


def matrix(device, view):
    return Matrix(device.address(view), view.dtype, *view.shape, *(s // view.dtype.itemsize for s in view.strides))


def operand(device, values, layout):
    """`values` on the device, with NaN in any padding."""
    if layout == "broadcast":
        values[1:] = values[0]
        return device.xp.broadcast_to(device.upload(values[:1]), values.shape)
    stored = values.swapaxes(1, 2) if layout == "columns" else values
    view = device.upload(np.pad(stored, [(0, 0), (0, 1), (1, 2)], constant_values=np.nan))[:, :-1, 1:-2]
    return view.transpose((0, 2, 1)) if layout == "columns" else view


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("sizes", [(3, 4, 5, 6), (1, 1, 5, 6), (2, 4, 1, 6), (2, 4, 5, 1), (1, 1, 1, 1), (2, 3, 0, 5)])
def test_every_layout(device, sizes, dtype):
    batch, rows, depth, columns = sizes
    random = np.random.default_rng(0)
    for layouts in itertools.product(["rows", "columns", "broadcast"], repeat=2):
        # Exact in float32, but not in TF32's 11 bits.
        a = random.integers(4097, 8000, (batch, rows, depth)).astype(dtype)
        b = random.integers(-9, 9, (batch, depth, columns)).astype(dtype)
        views = [operand(device, values, layout) for values, layout in zip((a, b), layouts, strict=True)]
        expected = np.full((batch, rows + 1, columns + 1), np.nan, dtype)
        padded, before = device.upload(expected), device.counters.launches
        device.matmul(*(matrix(device, view) for view in (*views, padded[:, 1:, 1:])))
        assert device.counters.launches == before + 1
        expected[:, 1:, 1:] = a @ b
        np.testing.assert_array_equal(asnumpy(padded), expected)


@pytest.mark.parametrize("half", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("is_widened", [False, True])
def test_halves_are_summed_in_float32(device, half, is_widened):
    # A total of half precision would stop growing at 2,048.
    a, b = np.ones((1, 3, 4001), half), np.ones((1, 4001, 5), half)
    out = device.empty((1, 3, 5), FLOAT32 if is_widened else half)
    views = device.upload(a), device.upload(b), out
    device.matmul(*(matrix(device, view) for view in views))
    assert (asnumpy(out) == np.float32(4001).astype(out.dtype)).all()


def test_the_strides_of_single_rows_columns_and_batches_are_ignored(device):
    values, out = device.upload(np.arange(6.0)), device.empty((2,), FLOAT64)
    row, columns = matrix(device, values[None, None, 1::2]), matrix(device, values.reshape((2, 3, 1)))
    device.matmul(
        row._replace(batch_stride=99, row_stride=0),
        columns._replace(column_stride=0),
        Matrix(device.address(out), FLOAT64, 2, 1, 1, 1, 0, 0),
    )
    assert asnumpy(out).tolist() == [13, 40]


@pytest.fixture
def square(simulated):
    arrays = [simulated.upload(np.ones((2, 4, 4), FLOAT32)) for _ in range(3)]
    yield [matrix(simulated, array) for array in arrays]


def test_a_product_is_one_launch_and_an_empty_one_none(simulated, square):
    a, b, out = square
    with sim.record() as log:
        simulated.matmul(a, b, out)
        simulated.matmul(a._replace(rows=0), b, out._replace(rows=0))
    assert log.entries == [sim.LoggedLaunch("cublas.gemm")]
    assert simulated.counters.launches == 1


@pytest.mark.parametrize(
    ("which", "change", "message"),
    [
        (0, {"dtype": FLOAT64}, "all must be floats of one type"),
        (2, {"dtype": FLOAT16}, "all must be floats of one type"),
        (0, {"columns": 3}, r"\[2, 4, 3\] times \[2, 4, 4\] does not give"),
        (1, {"batch": 3}, "does not give"),
        (0, {"row_stride": 3}, "one stride must be 1"),
        (1, {"column_stride": 2}, "one stride must be 1"),
        (1, {"row_stride": 2**31}, r"below 2\*\*31"),
        (2, {"row_stride": 1, "column_stride": 4}, "column stride is 4"),
        (0, {"row_stride": 5}, "B is out of bounds: it spans 140 bytes, and 128"),
        (1, {"batch_stride": 17}, "A is out of bounds"),
        (1, {"batch_stride": -16}, "negative batch stride"),
        (2, {"address": 4096}, "C is out of bounds"),
        (2, {"address": 4098}, "C is misaligned"),
        (2, {"batch_stride": 15}, "overlap each other"),
    ],
)
def test_a_bad_operand(simulated, square, which, change, message):
    square[which] = square[which]._replace(**change)
    with pytest.raises(DeviceError, match=message):
        simulated.matmul(*square)


def test_an_output_may_lie_between_an_operands_rows_but_not_on_them(simulated):
    x = simulated.upload(np.ones((1, 2, 4)))
    left, right = matrix(simulated, x[:, :, :2]), matrix(simulated, x[:, :, 2:])
    simulated.matmul(left, left, right)
    assert asnumpy(x).tolist() == [[[1, 1, 2, 2]] * 2]
    with pytest.raises(DeviceError, match="C overlaps A or B"):
        simulated.matmul(left, right, right)


def test_the_simulator_refuses_a_short_leading_dimension(simulated, square):
    a, b, c = (Operand(x.address, 3, 0) for x in square)
    simulated.runtime.gemm(Gemm(FLOAT32, False, True, 3, 3, 4, a, b, c, 1))
    with pytest.raises(DeviceError, match="A has 4 rows, but the leading dimension 3"):
        simulated.runtime.gemm(Gemm(FLOAT32, True, True, 3, 3, 4, a, b, c, 1))


def test_without_cublas(square):
    device = open_sim(has_blas=False)
    assert not device.has_blas
    with pytest.raises(DeviceError, match="cuBLAS cannot be used"), device.activate():
        device.matmul(*square)
