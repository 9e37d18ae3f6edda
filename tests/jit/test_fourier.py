"""`numpy.fft` under jit, held against NumPy."""

import numpy as np
import pytest
from numpy import fft

import cudaep
from cudaep._errors import RunError, UnsupportedError
from tests.jit.support import check, check_exported


def signal(shape, dtype="d"):
    real, imaginary = np.random.default_rng(0).uniform(0, 2, (2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def along_one_axis(x):
    return [
        (transform(x), transform(x, 5, 0, "ortho"), transform(x, n=12, norm="forward"), transform(x, 1))
        for transform in (fft.fft, fft.ifft, fft.irfft, fft.hfft)
    ]


def of_real_signals(x):
    return (
        fft.rfft(x),
        fft.rfft(x, 5, 0, "ortho"),
        fft.ihfft(x, 4),
        fft.rfft2(x),
        fft.rfftn(x, (2, 9), (1, 0), "forward"),
    )


def along_several_axes(x):
    return [
        (fft.fft2(x), fft.ifft2(x, norm="ortho"), fft.irfft2(x), fft.irfft2(x, (3, 5))),
        (
            fft.fftn(x),
            fft.ifftn(x, (4, -1), (2, 0)),
            fft.irfftn(x),
            fft.irfftn(x, (-1, 7), (1, 0)),
            fft.fftn(x, axes=[]),
        ),
    ]


@pytest.mark.parametrize("dtype", "dDfFl")
def test_transforms_along_one_axis(dtype):
    check(check(along_one_axis, signal((3, 8), dtype)), signal((4, 7), dtype))


@pytest.mark.parametrize("dtype", "df?")
def test_transforms_of_real_signals(dtype):
    check(check(of_real_signals, signal((3, 8), dtype)), signal((4, 7), dtype))


@pytest.mark.parametrize("dtype", "dF")
def test_transforms_along_several_axes(dtype):
    check(along_several_axes, signal((2, 3, 4), dtype))


def test_half_precision_has_numpys_types():
    check(lambda x: (fft.fft(x), fft.irfft(x)), np.float16([1, 2, 3]))


def test_a_given_length_and_the_other_axes_stay_open():
    jitted = cudaep.jit(lambda x: (fft.rfft(x, 6), fft.irfft(x, 6)), "cpu", "eager")
    calls = [signal(shape) for shape in [(2, 6), (3, 9), (0, 2), (1, 3)]]
    for x in calls:
        check(jitted, x)
    assert jitted.session(calls[1]) is jitted.session(calls[3])


def test_frequencies_and_shifts_take_any_length():
    def arranged(x, d):
        n = len(x)
        return fft.fftfreq(n), fft.fftfreq(n, d), fft.rfftfreq(n, d), fft.fftshift(x), fft.ifftshift(x, axes=0)

    jitted = cudaep.jit(arranged, "cpu", "eager")
    for shape in [(4, 3), (5, 2), (1, 1), (6, 0)]:
        check(jitted, signal(shape), 0.1)
    check(jitted, signal((5,), "F"), np.float32(0.3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: fft.fft(x, 0),
        lambda x: fft.irfft(x[:1]),
        lambda x: fft.rfft(x * 1j),
        lambda x: fft.fft(x, norm="unit"),
        lambda x: fft.fft2(x),
        lambda x: fft.fftn(x, (2, 2), (0,)),
    ],
)
def test_what_numpy_raises_is_an_error(function):
    with pytest.raises((ValueError, TypeError, IndexError)):
        function(signal((4,)))
    with pytest.raises(RunError):
        cudaep.jit(function, "cpu", "eager")(signal((4,)))


def test_a_length_that_depends_on_the_data_is_refused():
    with pytest.raises(UnsupportedError, match="the length of a Fourier transform"):
        cudaep.jit(lambda x: fft.fft(x[x > 1]), "cpu", "eager")(signal((4,)))


def split_steps(u, steps):
    damping = np.exp(-(fft.rfftfreq(len(u)) ** 2))
    for _ in range(steps):
        u = fft.irfft(fft.rfft(np.tanh(u)) * damping)
    return u, fft.ifft(fft.fft(u) * fft.fft(u)).real


def test_the_compiled_tier(device):
    check(split_steps, signal((12,)), 3, device=device, tier="compiled")


def test_the_model_runs_on_onnxruntime():
    check_exported(check(split_steps, signal((16,)), 3), signal((16,)), 3)
