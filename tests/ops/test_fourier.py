"""DFT and STFT against NumPy, at lengths that take each kind of pass."""

import numpy as np
import pytest

import cudaep
from cudaep._compiler.lower import statements
from tests.compiler.support import in_loops, noise, planned
from tests.session.support import WAYS, parse, run


def _opened(way, model):
    device, tier, launch = WAYS[way]
    return cudaep.InferenceSession(model, device=device, tier=tier, launch=launch)


def _complex(x):
    return x.astype(np.float64) @ [1, 1j][: x.shape[-1]]


def _parts(z):
    return np.stack([z.real, z.imag], -1)


def _assert_transforms(way, shapes):
    """One model transforms each shape along its second axis, forwards and backwards in turn."""
    feeds = {f"x{k}": noise(*shape, dtype=np.float64) for k, shape in enumerate(shapes)}
    nodes = "  ".join(f"y{k} = DFT<inverse = {k % 2}>(x{k}, , axis)" for k in range(len(shapes)))
    model = parse(f"({', '.join(feeds)}) => ({', '.join(feeds).replace('x', 'y')}) {{ {nodes} }}", axis=1)
    for k, (x, found) in enumerate(zip(feeds.values(), run(_opened(way, model), **feeds), strict=True)):
        expected = _parts((np.fft.ifft if k % 2 else np.fft.fft)(_complex(x), axis=1))
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-14 * abs(expected).max(), err_msg=str(x.shape))


@pytest.mark.parametrize("way", ["c", "eager on cpu"])
def test_every_butterfly(way):
    _assert_transforms(way, [(2, n, 1 + (n % 3 > 0)) for n in (*range(1, 9), 11, 13)])


@pytest.mark.parametrize("way", WAYS)
def test_several_passes_a_large_prime_factor_and_an_inner_axis(way):
    _assert_transforms(way, [(1, 360, 1), (2, 3 * 17, 2), (2, 67, 1), (2, 20, 3, 2), (1, 4, 2)])


@pytest.mark.parametrize("way", ["c", "eager on cpu", "block"])
@pytest.mark.parametrize(("dtype", "n"), [(np.float32, 128), (np.float16, 21)])
def test_one_sided_transforms_are_rounded_once(way, dtype, n):
    text = """(x) => (spectrum, back) {
      spectrum = DFT<onesided = 1>(x, n)  back = DFT<onesided = 1, inverse = 1>(spectrum, n)
    }"""
    session = _opened(way, parse(text, n=n))
    # The later batch sizes are variables of the program.
    for batch in (16, 3, 0) if way == "c" else [16]:
        x = noise(batch, 22, 1, dtype=dtype)
        spectrum, back = run(session, x=x)
        expected = _parts(np.fft.rfft(x[..., 0].astype(np.float64), n)), np.fft.irfft(_complex(spectrum), n)[..., None]
        for found, exact in zip((spectrum, back), expected, strict=True):
            assert (found.dtype, found.shape) == (dtype, exact.shape)
            assert (abs(found - exact) <= np.spacing(abs(found)).astype(np.float64) / 2 + 1e-14).all()


def test_a_one_sided_inverse_of_an_inner_axis_ignores_what_no_real_signal_has():
    x = noise(2, 67, 9, 2, dtype=np.float64)
    text = "(x) => (y, z) { y = DFT<onesided = 1, inverse = 1>(x, , axis)  z = DFT<onesided = 1>(y, , axis) }"
    signal, spectrum = run(_opened("c", parse(text, axis=1)), x=x)
    np.testing.assert_allclose(signal[..., 0], np.fft.irfft(_complex(x), axis=1), rtol=0, atol=1e-15)
    x[:, [0, -1], :, 1] = 0
    np.testing.assert_allclose(spectrum, x, rtol=0, atol=1e-14)


@pytest.mark.parametrize("strategy", ["c", "block"])
@pytest.mark.parametrize(("n", "passes"), [(8, 1), (77, 2), (280, 3)])
def test_a_pass_is_one_stage(strategy, n, passes):
    model = parse("(int64 n, x) => (y) { y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) { w = DFT(v) }> }")
    assert len(in_loops(planned(model, {"n": 3, "x": noise(4, n, 2)}, strategy), statements.Stage)) == passes
