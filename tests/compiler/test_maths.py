"""The float functions and the integer divisions of generated C: their accuracy, and that they vectorise."""

import itertools
import math
import shlex
import subprocess

import numpy as np
import pytest

import cudaep
from cudaep._devices import toolchain
from cudaep._devices.cpu.device import C_FLAGS
from tests.compiler.support import translated
from tests.session.support import parse, run

_UNARY = {name: getattr(np, name.lower()) for name in ("Exp", "Expm1", "Log", "Log1p")}
for _name in map("".join, itertools.product(("sin", "cos", "tan"), ("", "h"))):
    _UNARY |= {_name.title(): getattr(np, _name), f"A{_name}": getattr(np, f"arc{_name}")}
_UNARY["Erf"] = lambda x: np.vectorize(math.erf)(x.astype(np.float64))
_BINARY = {"Pow": np.power, "Mod<fmod = 1>": np.fmod}
_DIVISIONS = ("Div", "Mod", "Mod<fmod = 1>")


def _model(calls, inputs="x, y", **constants):
    nodes = "  ".join(f"r{k} = {call}" for k, call in enumerate(calls))
    return parse(f"({inputs}) => ({', '.join(f'r{k}' for k in range(len(calls)))}) {{ {nodes} }}", 29, **constants)


def _on_cpu(model, **feeds):
    return run(cudaep.InferenceSession(model, device="cpu", tier="compiled"), **feeds)


def _arguments(dtype, count=6001):
    """Every pair of the edges, then random ones. The odd count leaves some for the narrower vectors."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    overflow, underflow = np.log(info.max), np.log(info.smallest_subnormal)
    edges = [0, 0.5, 0.999, 1, 2, 3, 7, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal, 2**17, 2**40]
    edges += [2**info.nmant + 1, *(x + step for x in (overflow, -underflow) for step in (-0.01, 0.01, 0.68, 0.71))]
    edges = np.array(edges, dtype)
    edges = np.concatenate([edges, -edges])
    bases = rng.uniform(0.6, 1.5, count)
    parts = [rng.integers(0, 256, count * info.bits // 8, np.uint8).view(dtype), np.exp(rng.uniform(-30, 40, count))]
    parts += [rng.uniform(-end, end, count) for end in (1.1, 8, 750)]
    parts.append(rng.integers(0, 2**18, count) * (np.pi / 2))
    x = np.concatenate([np.repeat(edges, len(edges)), *parts, bases], dtype=dtype)
    # The last powers reach over the whole range, which magnifies the error of the logarithm.
    exponents = rng.uniform(underflow, overflow, count) / np.log(bases)
    return x, np.concatenate([np.tile(edges, len(edges)), rng.permutation(np.hstack(parts)), exponents], dtype=dtype)


def _units_in_the_last_place(found, exact):
    rounded = exact.astype(found.dtype)
    special = ~np.isfinite(rounded) | (exact == 0)
    np.testing.assert_array_equal(found[special], rounded[special])
    np.testing.assert_array_equal(np.signbit(found[exact == 0]), np.signbit(exact[exact == 0]))
    spacing = np.spacing(np.minimum(abs(rounded), np.finfo(found.dtype).max * 0.9))
    return (abs(found - exact) / spacing)[~special].max()


@pytest.mark.parametrize("flags", [[], ["-mno-avx"]] if toolchain.IS_X86 else [[]], ids=" ".join)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_functions_are_within_four_units_in_the_last_place(dtype, flags, monkeypatch):
    monkeypatch.setenv("CC", shlex.join([*toolchain.find_compiler(toolchain.C), *flags]))
    x, y = _arguments(dtype)
    calls = {f"{op}(x)": how(x.astype(np.longdouble)) for op, how in _UNARY.items()}
    calls |= {f"{op}(x, y)": how(x.astype(np.longdouble), y.astype(np.longdouble)) for op, how in _BINARY.items()}
    calls["Mod<fmod = 1>(x, four)"] = np.fmod(x, dtype(4))
    found = dict(zip(calls, _on_cpu(_model(calls, four=dtype(4)), x=x, y=y), strict=True))
    errors = {call: _units_in_the_last_place(found[call], exact) for call, exact in calls.items()}
    assert {call: error for call, error in errors.items() if not error <= 4} == {}
    assert errors["Mod<fmod = 1>(x, y)"] == errors["Mod<fmod = 1>(x, four)"] == 0
    assert np.nanmax(np.abs([found[f"{op}(x)"] for op in ("Sin", "Cos", "Tanh", "Erf")])) == 1


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_integer_divisions_are_exact(compiled, dtype):
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    edges = np.array([info.min, info.min + 1, info.max - 1, info.max, -2, -1, 0, 1, 2, 3, 7]).astype(dtype)
    values = np.concatenate([edges, (rng.integers(0, 2**32, 30) >> rng.integers(0, 31, 30)).astype(dtype)])
    x, y = (grid.ravel() for grid in np.meshgrid(values, values[values != 0]))
    divisors = {"seven": dtype(7), "lowest": edges[0] or dtype(16), "minus_one": edges[5]}
    calls = [f"{op}(x, {divisor})" for divisor in ("y", *divisors) for op in _DIVISIONS]
    expected, a = [], x.astype(np.int64)
    for b in map(np.int64, (y, *divisors.values())):
        expected += [(a - np.fmod(a, b)) // b, a % b, np.fmod(a, b)]
    found = run(compiled(_model(calls, **divisors)), x=x, y=y)
    np.testing.assert_array_equal(found, np.array(expected).astype(dtype), strict=True)


def _is_gcc_for_x86():
    version = subprocess.run([*toolchain.find_compiler(toolchain.C), "-v"], capture_output=True, text=True, check=True)
    return toolchain.IS_X86 and "gcc version" in version.stderr


@pytest.mark.skipif(not _is_gcc_for_x86(), reason="reads the assembly that GCC writes for x86")
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_every_function_vectorises(dtype, tmp_path):
    forms = [f"{op}({{0}}, {y})" for op in _DIVISIONS for y in ("{0}", "seven")]
    if dtype != np.int32:
        forms = [*(f"{op}({{0}})" for op in _UNARY), *(f"{op}({{0}}, {{0}})" for op in _BINARY)]
    # Operands of unlike lengths keep the stages apart.
    feeds = {f"x{k}": np.ones(256 + 32 * k, dtype) for k in range(len(forms))}
    model = _model(list(map(str.format, forms, feeds)), ", ".join(feeds), seven=dtype(7))
    (tmp_path / "program.c").write_text(translated(model, feeds).source)
    flags = [*C_FLAGS, "-march=haswell", "-S"]
    subprocess.run([*toolchain.find_compiler(toolchain.C), "program.c", *flags], cwd=tmp_path, check=True)
    functions = [part.partition(".size")[0] for part in (tmp_path / "program.s").read_text().split("\nstage_")[1:]]
    assert len(functions) >= len(forms)
    assert [text for text in functions if "%ymm" not in text] == []
