"""A large C program is built from several translation units."""

import ctypes
import os
import re
import threading

import numpy as np
import pytest

import cudaep
from cudaep._compiler import translation_units
from cudaep._compiler.emit.c import units
from cudaep._devices import toolchain
from cudaep._errors import DeviceError
from tests.compiler.support import assert_close, noise, translated
from tests.session.support import parse

FLAGS = ("-shared", "-fPIC")


def test_units_that_need_the_same_maths_link_and_give_the_same_bits(monkeypatch):
    model = parse("(a, b) => (x, y) { x = Sin(a)  s = Sin(b)  c = Cos(b)  y = Add(s, c) }")
    a, b = noise(999) * 1e6, noise(300_001)  # Far arguments take another path, and threads share a long stage.
    feeds, program = {"a": a, "b": b}, translated(model, {"a": a, "b": b})
    assert translation_units(program) == [program.source]
    whole = cudaep.InferenceSession(model, "cpu", "compiled").run(None, feeds)
    assert_close(whole, [np.sin(a), np.sin(b) + np.cos(b)])
    monkeypatch.setattr(units, "_UNIT_LENGTH", len(program.source.removeprefix(program.prelude)) // 4)
    _, *others = translation_units(program)
    assert sum(bool(re.search(r"_sin\(", x.removeprefix(program.prelude))) for x in others) == 2
    assert_close(cudaep.InferenceSession(model, "cpu", "compiled").run(None, feeds), whole, tolerance=0)


def test_a_change_in_any_unit_makes_another_library():
    for number in (3, 4):
        sources = ["int given(void); int twice(void) { return 2 * given(); }", f"int given() {{ return {number}; }}"]
        assert ctypes.CFUNCTYPE(ctypes.c_int)(toolchain.load_library(toolchain.C, sources, FLAGS).twice)() == 2 * number


def test_the_unit_that_fails_is_the_one_reported():
    with pytest.raises(DeviceError, match=r"(?s)failed:\nsource1\.c.*wrong on purpose"):
        toolchain.load_library(toolchain.C, ["int a;", "#error wrong on purpose", "int b;"], FLAGS)


@pytest.mark.skipif(os.name != "posix", reason="needs a shell")
def test_stopping_ends_the_compilers_and_starts_no_more(monkeypatch):
    stop, started, start = threading.Event(), [], toolchain.subprocess.Popen

    def starting(*arguments, **options):
        started.append(start(*arguments, **options))
        if len(started) == 2:
            stop.set()
        return started[-1]

    monkeypatch.setattr(toolchain, "usable_cores", lambda: 2)
    monkeypatch.setattr(toolchain.subprocess, "Popen", starting)
    with pytest.raises(DeviceError):
        toolchain._build(toolchain.C, ["sh", "-c", "sleep 600"], ["int a;"] * 6, FLAGS, stop)
    assert [process.poll() for process in started] == [-9, -9]
