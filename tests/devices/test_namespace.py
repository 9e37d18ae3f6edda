"""`device.xp` on every device, and where the simulator follows CuPy instead of NumPy."""

import math

import numpy as np
import pytest

from cudaep._devices import asnumpy, open_device
from cudaep._devices.namespace import UFUNCS, Namespace
from cudaep._dtypes import FLOAT32, FLOAT64, INT32, INT64
from cudaep._primitives import eager_rules
from tests.conftest import DEVICES
from tests.devices.support import open_sim


@pytest.mark.parametrize("name", UFUNCS)
def test_ufuncs_agree_with_numpy(active, name):
    reference = getattr(np, name)
    on_floats = "f" * reference.nin in {types.partition("-")[0] for types in reference.types}
    host = np.array([[0.25, -0.5, 2], [1.5, 3, -0.75]], FLOAT32) if on_floats else np.array([[9, -4], [1, 2]], INT32)
    operands = [host[0], host[1]][: reference.nin]
    result = asnumpy(getattr(active.xp, name)(*map(active.upload, operands)))
    np.testing.assert_allclose(result, reference(*operands), rtol=1e-6, strict=True)
    assert active.counters.launches == 1


def test_views_are_free_and_copies_count(active):
    xp, host = active.xp, np.arange(6.0)
    matrix = xp.reshape(active.upload(host), (2, 3))
    turned = xp.transpose(matrix, (1, 0))
    xp.broadcast_to(xp.reshape(turned, (3, 1, 2)), (3, 4, 2))
    xp.as_strided(matrix, shape=(4, 3), strides=(8, 8))
    assert active.counters.launches == 0
    assert asnumpy(xp.reshape(turned, (6,))).tolist() == [0, 3, 1, 4, 2, 5]
    assert active.counters.launches == 1


def test_scatters(active):
    xp, index, values = active.xp, active.upload(np.array([2, 0, 2])), active.upload(np.array([5, -1, 7]))
    targets = [xp.full((3,), 1, dtype=INT64) for _ in range(4)]
    xp.add_at(targets[0], index, values)
    xp.maximum_at(targets[1], index, values)
    xp.minimum_at(targets[2], index, values)
    xp.assign(targets[3], index[:2], values[:2])
    assert [target.tolist() for target in asnumpy(targets)] == [[0, 1, 13], [1, 1, 7], [-1, 1, 1], [-1, 1, 5]]


def test_what_is_not_audited_is_refused(active):
    assert not hasattr(active.xp, "unique")
    with pytest.raises(TypeError, match="initial"):
        active.xp.sum(active.upload(np.ones(2)), initial=0)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_cpu_erf_is_accurate_to_the_last_places(dtype):
    x = np.concatenate([np.linspace(-7, 7, 20001), np.geomspace(1e-37, 1, 200), [np.inf, -np.inf]]).astype(dtype)
    xp = open_device("cpu").xp
    np.testing.assert_array_max_ulp(xp.erf(x), np.array([math.erf(value) for value in x], dtype), maxulp=3)
    assert np.isnan(xp.erf(np.array(np.nan, dtype)))
    assert np.signbit(xp.erf(np.array(-0.0, dtype)))


def test_where_cupy_differs_from_numpy(cuda_like):
    xp = Namespace(cuda_like, cuda_like.runtime.library, cuda_like.runtime.erf)

    def new(values, dtype=None):
        return cuda_like.upload(np.array(values, dtype))

    assert asnumpy(xp.take(new([10, 20, 30]), new([4, -5]), axis=0)).tolist() == [20, 20]
    assert asnumpy(xp.astype(new([np.inf, -1e30, -2.9]), INT32)).tolist() == [2**31 - 1, -(2**31), -2]
    assert asnumpy(xp.astype(new([-1.0]), np.dtype("u4"))).tolist() == [0]
    assert asnumpy(xp.power(new([2, -1, 1, 3]), new([-1, -3, -2, 2]))).tolist() == [0, -1, 1, 9]
    assert asnumpy(xp.remainder(new([2.0**40], "f4"), new([3], "f4")))[0] != 1
    assert asnumpy(xp.fmod(new([2**60 + 1]), new([2]))).tolist() == [0]
    assert xp.erf(new([1], "f2")).dtype == np.float64
    assert type(xp.sum(new([1, 2]))) is type(new([1]))
    target = new([1], "f4")
    xp.maximum_at(target, new([0]), new([np.nan], "f4"))
    assert asnumpy(target).tolist() == [1]
    xp.maximum_at(target := new([0.0]), new([0]), new([0.1]))
    assert asnumpy(target).tolist() == [float(np.float32(0.1))]
    tiny = new([1e-40] * 2, "f4")
    flushed = [xp.add(tiny, tiny), xp.sum(tiny), xp.astype(tiny, FLOAT64), xp.cumsum(tiny, axis=0)[1:]]
    assert not any(x.any() for x in asnumpy(flushed))
    assert asnumpy(xp.bitwise_xor(cuda_like.upload(np.uint8([2]).view(bool)), new([True]))).tolist() == [True]
    nans = np.zeros((40, 2), "f4")
    nans[5:] = np.nan
    assert 5 not in asnumpy(xp.argmax(new(nans), axis=0))


@pytest.mark.parametrize(("order", "winner"), [("ascending", 2), ("descending", 1)])
def test_the_winner_among_duplicate_indices_follows_the_thread_order(order, winner):
    device = open_sim(order)
    with device.activate():
        target = device.xp.full((1,), 0, dtype=INT64)
        device.xp.assign(target, device.upload(np.array([0, 0])), device.upload(np.array([1, 2])))
    assert asnumpy(target)[0] == winner


def test_eager_integer_division_is_exact_beyond_doubles(active):
    big = 2**60 + 1
    operands = [active.upload(np.array([big, -big, big, -big, -4])), active.upload(np.array([2, 2, -2, -2, 2]))]
    assert asnumpy(eager_rules.apply(active.xp, "fmod", operands, INT64)).tolist() == [1, -1, 1, -1, 0]
    quotients = asnumpy(eager_rules.apply(active.xp, "divide", operands, INT64))
    assert quotients.tolist() == [2**59, -(2**59), -(2**59), 2**59, -2]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("reduction", ["minimum", "maximum"])
def test_an_eager_scatter_is_exact_and_passes_nan_on(active, reduction, dtype):
    x = np.array([1, np.nan, 3.1, np.inf, -0.7, np.nan], dtype)
    at, updates = np.array([0, 0, 1, 2, 3, 3, 4]), np.array([7, np.nan, 2, 4.1, -np.inf, np.inf, -0.3], dtype)
    result = eager_rules.scatter(active.xp, active.upload(x), [active.upload(at)], active.upload(updates), reduction)
    getattr(np, reduction).at(expected := x.copy(), at, updates)
    np.testing.assert_array_equal(asnumpy(result), expected)


@pytest.fixture(params=[name for name in DEVICES if name.startswith("cuda")])
def through_cub(request):
    """CuPy's reduction kernels use CUB's block reduction by default, but the environment can turn that off."""
    from cupy import _core

    before = _core.get_reduction_accelerators()
    _core.set_reduction_accelerators(["cub"])
    device = open_device(request.param)
    with device.activate():
        yield device
    _core.set_reduction_accelerators(before)


@pytest.mark.parametrize(
    ("name", "dtype", "axis"),
    [("sum", "f4", (0, 1)), ("sum", "f8", (1,)), ("max", "f4", (1,)), ("min", "f8", (0, 1)), ("argmax", "f4", 1)],
)
def test_reductions_through_cub(through_cub, name, dtype, axis):
    x = (np.arange(-3000, 0).reshape(3, 1000) % -7 - 1).astype(dtype) * np.finfo(dtype).smallest_subnormal
    x[1, [300, 800]] = np.nan if axis != (0, 1) else 0
    found = getattr(through_cub.xp, name)(through_cub.upload(x), axis=axis)
    np.testing.assert_array_equal(asnumpy(found), getattr(np, name)(x, axis=axis), strict=True)
