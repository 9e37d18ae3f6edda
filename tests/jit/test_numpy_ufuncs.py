"""Every ufunc that jit has, for each type and for the numbers at the edges of its range."""

import math

import numpy as np
import pytest

import cudaep
from cudaep._jit.tensors.tensor import UFUNCS
from tests.jit.tables import function_of, hold, in_numpy

NAMES = sorted({ufunc.__name__ for ufunc in UFUNCS})
ONLY_REAL = {"arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh"}
# Which of two zeros NumPy gives differs from one processor to another.
UNSIGNED_ZEROS = {"maximum", "minimum", "fmax", "fmin"}


def edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        numbers = [0, 1, -1, 2, 3, -3, 7, -12, 18, limits.bits - 1, limits.bits, limits.min, limits.max]
        return np.array([x for x in numbers if x >= limits.min], dtype)
    if dtype.kind == "c":
        parts = np.array([0, -0.0, 1, -1, 0.3, -2.5, 1e-5])
        return np.stack(np.meshgrid(parts, parts), -1).view(complex).astype(dtype).ravel()
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, limits.eps / 3, 1e-3, 0.3, 0.5, 1, 1.5, 2, 3, 8, 50.5]
    sizes = np.array([*sizes, limits.max, np.inf], dtype)
    return np.concatenate([sizes, -sizes, [dtype.type(np.nan)]])


def assert_within_rounding(found, wanted, has_signed_zeros=True, ulps=4):
    """No absolute tolerance, which would hide the loss of a small result's digits."""
    for ours, theirs in zip(found, wanted, strict=True) if isinstance(wanted, tuple) else [(found, wanted)]:
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs)
            continue
        limits = np.finfo(theirs.dtype)
        if theirs.dtype.kind == "c":
            np.testing.assert_array_equal(is_finite := np.isfinite(ours), np.isfinite(theirs))
            ours, theirs = ours[is_finite], theirs[is_finite]
        elif has_signed_zeros:
            np.testing.assert_array_equal(np.signbit(ours[theirs == 0]), np.signbit(theirs[theirs == 0]))
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(ours, theirs, rtol=ulps * limits.eps, atol=limits.smallest_subnormal)


def calls_for(variables, names):
    """The calls of those of some ufuncs that take the variables' type."""
    kind = variables["a"].dtype.kind
    special = {"power": "a, b" if kind in "fc" else "a, np.maximum(b, 0)", "ldexp": "a, np.int32([-1100, -3, 0, 140])"}
    special |= {} if kind in "fc" else {"reciprocal": "a | True"}  # That of an integer 0 is not defined.
    for name in names:
        line = f"np.{name}({special.get(name, 'a, b' if getattr(np, name).nin == 2 else 'a')})"
        try:
            in_numpy(function_of([line], variables), variables)
        except TypeError:
            continue
        if kind != "c" or name not in ONLY_REAL:
            yield line


def hold_ufuncs(dtype, names, **options):
    numbers = edges(np.dtype(dtype))
    variables = {"a": numbers[:, None], "b": numbers}
    # The error of a power grows with its logarithm, and a sum of logarithms cancels.
    loose = {"logaddexp", "logaddexp2"} | ({"power", "float_power"} if numbers.dtype.kind == "c" else set())
    for group, settings in ((set(names) - UNSIGNED_ZEROS - loose, ()), (UNSIGNED_ZEROS, (False,)), (loose, (True, 64))):
        if lines := list(calls_for(variables, sorted(group & set(names)))):
            hold(lines, variables, compare=lambda x, y, own=settings: assert_within_rounding(x, y, *own), **options)


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"])
def test_ufuncs_give_numpys_results(dtype):
    hold_ufuncs(dtype, NAMES)


@pytest.mark.parametrize(
    ("dtype", "names"),
    [("f8", "arctan2 copysign hypot expm1 log1p cbrt divmod"), ("i8", "left_shift right_shift divmod")],
)
def test_ufuncs_compile(device, dtype, names):
    hold_ufuncs(dtype, names.split(), device=device, tier="compiled")


@pytest.mark.parametrize("tier", ["eager", "compiled"])
def test_whole_logarithms_and_roots_are_exact(tier):
    def function(twos, tens, n):
        return np.log2(twos), np.log10(tens), np.cbrt(n**3), np.hypot(5 * n, 12 * n), np.exp2(n)

    n = np.arange(-300.0, 300)
    found = cudaep.jit(function, "cpu", tier)(2**n, np.array([float(f"1e{k:.0f}") for k in n]), n)
    np.testing.assert_array_equal(found, [n, n, n, 13 * abs(n), 2**n])


def test_signed_and_unsigned_integers_compare_exactly():
    variables = {"a": edges(np.dtype("i8"))[:, None], "b": edges(np.dtype("u8"))}
    hold(["a == b, a < b, b <= a, a > b, b > -1, a[0] != 2**63 - 1"], variables)


def test_powers_with_a_constant_exponent():
    table = [f"x ** {n}" for n in (0, 1, 2, 3, 4, 7, 0.5, -1, -2, 1.5)]
    for x in (np.array([0.3, -2, 5, 0]), np.array([0.3 + 1j, -2, 5j])):
        hold(table, {"x": x})


def test_no_discarded_case_makes_a_nan_or_an_infinity():
    table = [
        "np.expm1(x), np.log1p(abs(x)), np.cbrt(x), np.hypot(x, y), np.arctan2(x, y), np.copysign(y, x), np.sinc(x)",
        "np.logaddexp(x, y), np.log2(abs(x) + 1), np.isclose(x, y), np.interp(x, [0, 1, 1], y[:3]), math.erfc(x[0, 0])",
        "z = x + 1j * y; np.sqrt(z), z**2.5, np.angle(z), np.sign(z), np.tanh(z), z / (z + 9), np.log(z + 9)",
        "np.divide(1, y, out=y * 0, where=y != 0), np.nanmax(y), np.linspace(0, y[2], 1), np.median(y)",
    ]
    numbers = np.array([0, -0.0, 1, -1, 1e-300, 50])
    cudaep.jit(function_of(table, "xy"), "cpu", "eager").check_finite(numbers[:, None], numbers)


def test_erfc_keeps_its_digits_in_the_tail():
    x = np.linspace(-3, 26, 300)
    found = cudaep.jit(function_of(["np.array([math.erfc(y) for y in x])"], "x"), "cpu", "compiled")(x)[0]
    np.testing.assert_allclose(found, list(map(math.erfc, x)), rtol=1e-14)


def test_gamma_functions():
    x = np.r_[np.linspace(-20.01, 30, 200), 1e-300, 1:24, 170.5]
    table = ["np.array([(math.gamma(y), math.lgamma(y)) for y in x]).T"]
    gamma, logarithm = cudaep.jit(function_of(table, "x"), "cpu", "compiled")(x)[0]
    np.testing.assert_array_equal(gamma[-24:-1], list(map(math.gamma, range(1, 24))))
    np.testing.assert_allclose(gamma, list(map(math.gamma, x)), rtol=2e-13)
    np.testing.assert_allclose(logarithm, list(map(math.lgamma, x)), rtol=1e-14, atol=1e-14)


def test_scipys_special_functions():
    special = pytest.importorskip("scipy.special")
    table = """
        special.erf(x), special.erfc(x), special.ndtr(x), special.expit(x), special.log_expit(x), special.logit(x)
        special.xlogy(x, x), special.logsumexp(x), special.logsumexp(x[:, None] * [1, 2], 1, keepdims=True)
        special.softmax(x), special.log_softmax(x[1:], 0), special.logsumexp(x[:1]), special.gammaln(x[1:])
    """
    hold(table, {"x": np.array([-np.inf, -800, -3, 0, 0.2, 0.5, 1, 9, 800])}, special=special)
