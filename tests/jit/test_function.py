"""A jitted function's calls: what compiles again, what is never stale, and what happens to the arguments."""

import functools
import gc
import importlib
import pickle
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cudaep
from cudaep._devices import sim
from tests.compiler.support import count_translations
from tests.jit.programs import define
from tests.jit.support import assert_same, check, check_exported

X = np.array([1.0, -2.0, 3.0])


def decay(x, n, rate=0.5, *, floor=0.0):
    """Some docstring."""
    for _ in range(n):
        x = np.maximum(x * rate, floor)
    return x


@cudaep.jit(device="cpu", tier="eager")
def decorated(x):
    return decay(x, 2)


def scale(x, by):
    for k in range(len(x)):
        x[k] *= by
    return x


def on_device(array, device):
    if device == "cpu":
        return array.copy()
    return sim.asarray(array) if device == "sim" else importlib.import_module("cupy").asarray(array)


def test_new_numbers_compile_nothing(device, monkeypatch):
    made, jitted = count_translations(monkeypatch), cudaep.jit(decay, device)
    for arguments, keywords in [((X, 3), {}), ((-X, 70, 0.9), {}), ((), {"n": 0, "floor": 0.1, "x": X})]:
        assert_same(jitted(*arguments, **keywords), decay(*arguments, **keywords))
    assert len(made) == 1


def test_a_second_length_serves_all_later_ones(monkeypatch):
    made, jitted = count_translations(monkeypatch), cudaep.jit(scale, "cpu")
    for length in (3, 5, 9, 0, 3, 40):
        check(jitted, np.arange(length, dtype=float), 2.0)
    assert len(made) == 2
    assert jitted.session(np.ones(7), 2.0).get_inputs()[0].shape == ["x.shape[0]"]


def test_each_type_has_its_own_model():
    jitted = cudaep.jit(decay, "cpu", "eager")
    for x in (X, X.astype(np.float32), X.astype(">f8"), X[:, None], X[::-1], np.float32(2), np.array(2.0)):
        for rate in (0.5, 2, np.float64(0.5), np.float32(0.5)):
            check(jitted, x, 2, rate)


def test_the_session_and_the_model_have_the_parameters_names():
    jitted = cudaep.jit(decay, "cpu")
    jitted(X, 7)
    session = jitted.session(X, 1)
    assert session.last_run.trips == 7
    assert [x.name for x in session.get_inputs()] == ["x", "n"]
    assert [x.name for x in session.get_overridable_initializers()] == ["rate", "floor"]
    assert_same(session.run(None, {"x": X, "n": 2}), [decay(X, 2)])
    assert [x.op_type for x in jitted.onnx(X, 1).graph.node].count("Loop") == 1
    check_exported(jitted, X, 2)
    check_exported(jitted, X, 2, 3.0)


def test_a_number_that_decides_the_structure_becomes_a_constant():
    def summary(a, axis, with_count=False):
        return (a.sum(axis), a.shape[axis]) if with_count else a.sum(axis)

    jitted, a = cudaep.jit(summary, "cpu", "eager"), np.arange(6.0).reshape(2, 3)
    for arguments in [(0,), (1,), (1, True), (0, False)]:
        check(jitted, a, *arguments)
    with pytest.raises(cudaep.Error, match="out of range"):
        jitted.session(a, 0).run(None, {"a": a, "axis": 1})


def test_only_what_must_be_is_made_a_constant():
    def guarded(x, n, is_loud, is_doubled):
        if n > 0:
            x = decay(x, n) * (2 if is_doubled else 1)
            if is_loud:
                print(x)
        return x

    jitted = cudaep.jit(guarded, "cpu", "eager")
    for n in (1, 2, 3):
        check(jitted, X, n, False, n > 1)
    assert len(jitted._specializations) == 1


def test_a_length_that_decides_the_structure_stays_fixed():
    jitted = cudaep.jit(lambda x: (*x, 1), "cpu", "eager")
    for length in (2, 3, 4, 2):
        check(jitted, np.ones(length))


SOURCE = """
import math

RATE, STEPS, WEIGHTS, TABLE, MODE = 0.5, 2, np.ones(3), {"shift": [1.0, 2.0]}, "plain"

class Settings:
    gain = 1.0

settings = Settings()

def helper(x, by=1.0):
    return x * by

def f(x):
    for _ in range(STEPS):
        x = helper(x) * RATE + WEIGHTS * abs(TABLE["shift"][-1]) + settings.gain + Settings.gain
    return x if MODE == "plain" else -x
"""
CHANGES = [
    "RATE = 0.25",
    "RATE = 2",
    "STEPS = 3",
    "WEIGHTS[1] = 7",
    "WEIGHTS = np.float32([[1], [2]])",
    "TABLE['shift'][1] = -4.0",
    "TABLE['shift'].append(9)",
    "MODE = 'other'",
    "settings.gain = 5.0",
    "Settings.gain = -1.0",
    "helper.__defaults__ = (3.0,)",
    "helper = np.tanh",
    "abs = math.exp",
]


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_captured_is_stale(change):
    function = define(SOURCE)
    jitted, before = check(function, X), function(X)
    exec(change, function.__globals__)
    assert not np.array_equal(function(X), before)
    check(jitted, X)
    assert_same(jitted.session(X).run(None, {"x": X}), [function(X)])
    assert [x.name for x in jitted.onnx(X).graph.input] == ["x"]
    check_exported(jitted, X)


def test_captured_numbers_compile_once_more_at_most(monkeypatch):
    steps, rate = 1, 0.5
    made, jitted = count_translations(monkeypatch), cudaep.jit(lambda x: decay(x, steps, rate), "cpu")
    for rate in (0.5, 0.7, 0.9):  # noqa: B007
        check(jitted, X)
    assert len(made) == 1
    for steps in (2, 3, 4):  # noqa: B007
        check(jitted, X)
    assert len(made) == 2


def test_a_new_closure_of_the_same_code_compiles_nothing(monkeypatch):
    def integrate(slope, x):
        for _ in range(3):
            x = x + slope(x)
        return x

    made, jitted = count_translations(monkeypatch), cudaep.jit(integrate, "cpu")
    for k in (0.1, 0.2):
        check(jitted, lambda x: -k * x, X)  # noqa: B023
    assert len(made) == 1
    check(jitted, np.sin, X)
    check(jitted, decorated, X)


def test_classes_are_told():
    def kinds(*values):
        return [[isinstance(x, kind) for kind in (int, float, np.ndarray, list, np.random.Generator)] for x in values]

    check(kinds, 1, True, 1.0, np.float64(1), np.float32(1), X, [1.0], np.random.default_rng(0))


def test_a_deleted_global_is_an_error():
    function = define(SOURCE)
    jitted = check(function, X)
    del function.__globals__["RATE"]
    with pytest.raises(cudaep.Error, match="name 'RATE' is not defined"):
        jitted(X)


def test_changes_reach_the_callers_array(device):
    x = on_device(X, device)
    assert cudaep.jit(scale, device)(x, 2.0) is x
    assert_same(x, 2 * X)


def test_changes_reach_a_strided_argument_and_a_global():
    whole, log = np.ones((3, 2)), np.zeros(2)

    def record(x):
        log[0] += scale(x, 3.0).sum()

    assert cudaep.jit(record, "cpu", "eager")(whole[:, 1]) is None
    assert (whole.tolist(), log.tolist()) == ([[1, 3]] * 3, [9, 0])


def test_two_functions_share_a_global_that_one_changes():
    function = define("log = np.zeros(1)\ndef g():\n    log[0] += 1\ndef f():\n    g()\n    return log[0] * 2\n")
    jitted = cudaep.jit(function, "cpu", "eager")
    assert [jitted(), jitted(), function()] == [2, 4, 6]


def test_results_are_where_the_arguments_are(device):
    jitted = cudaep.jit(lambda x: (x * 2, x.sum(), len(x) + int(x[0])), device, "eager")
    assert list(map(type, jitted(X))) == [np.ndarray, np.float64, int]
    x = on_device(X, device)
    doubled, _, count = jitted(x)
    assert (type(doubled), count) == (type(x), 4)
    assert jitted.session(x).last_run.bytes_to_device <= 16


@pytest.mark.parametrize("tier", ["eager", "compiled"])
def test_copies_have_memory_of_their_own(tier):
    x, jitted = X.copy(), cudaep.jit(lambda x: (x.copy(), x.copy(), np.zeros(3), np.zeros(3)), "cpu", tier)
    for _ in range(2):
        for array in (found := jitted(x)):
            array += 1
        assert_same((x, *found), (X, X + 1, X + 1, np.ones(3), np.ones(3)))


def test_a_failed_call_changes_no_argument():
    def fill(x, n):
        for k in range(n):
            x[k] = 0

    with pytest.raises(cudaep.Error, match="index 3 is out of range"):
        cudaep.jit(fill, "cpu")(x := X.copy(), 4)
    assert_same(x, X)


def test_changed_arguments_must_be_writable_and_apart(device):
    def add(x, y):
        x += y

    jitted, x = cudaep.jit(add, device, "eager"), on_device(np.arange(6.0), device)
    with pytest.raises(cudaep.Error, match="changes `x`, which overlaps `y`"):
        jitted(x[:3], x[2:5])
    jitted(x[:3], x[3:])
    assert_same(x, np.array([3.0, 5, 7, 3, 4, 5]))
    with pytest.raises(cudaep.Error, match="changes `x`, which is read-only"):
        jitted(np.broadcast_to(1.0, 3), X)


def test_cupy_stands_for_numpy(device):
    cupy = pytest.importorskip("cupy")
    tanh, norm = cupy.tanh, cupy.linalg.norm

    def with_cupy(x):
        xp, h = cupy.get_array_module(x), cupy.zeros(3, cupy.float32)
        for _ in range(2):
            h = tanh(h + x.astype(h.dtype)) / cupy.linalg.norm(xp.ones_like(h))
        return h, norm(h)

    h = np.tanh(np.tanh(np.float32(X)) / np.float32(3**0.5) + np.float32(X)) / np.float32(3**0.5)
    found = cudaep.jit(with_cupy, device, "eager")(X)
    assert_same(found, (h, np.linalg.norm(h)))
    assert type(found[0]) is type(on_device(X, device))


def test_what_is_brought_to_the_host_is_numpys(device):
    cupy = pytest.importorskip("cupy")
    jitted = cudaep.jit(lambda x: (cupy.asnumpy(x), (x + 1).get(), cudaep.asnumpy(x * 2)), device, "eager")
    assert_same(found := jitted(on_device(X, device)), (X, X + 1, X * 2))
    assert set(map(type, found)) == {np.ndarray}


class Damper:
    def __init__(self, rate):
        self.rate = rate

    @cudaep.jit(device="cpu", tier="eager")
    def damp(self, x, n):
        return decay(x, n, self.rate)

    def __call__(self, x):
        return self.damp(x, 1) + 1


def test_methods_partials_and_callable_objects():
    damper = Damper(0.1)
    assert_same(damper.damp(X, 2), decay(X, 2, 0.1))
    assert_same(Damper(0.3).damp.run(X, n=2), decay(X, 2, 0.3))
    check(damper, X)
    check(damper.__call__, X)
    check(functools.partial(decay, n=2, floor=0.3), X)


def test_it_looks_like_the_function_and_pickles():
    jitted = cudaep.jit(decay, "cpu", "eager")
    assert (jitted.__name__, jitted.__doc__, jitted.__wrapped__) == ("decay", "Some docstring.", decay)
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    check(pickle.loads(pickle.dumps(jitted)), X, 2)
    assert_same(pickle.loads(pickle.dumps(jitted.session(X, 1))).run(None, {"x": X, "n": 3}), [decay(X, 3)])


def test_threads_share_a_function():
    jitted = cudaep.jit(decay, "cpu", "eager")
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda n: jitted(np.ones(n), n), range(12)))
    assert_same(found, [decay(np.ones(n), n) for n in range(12)])


def test_lambdas_on_one_line_are_told_apart():
    for function in (lambda x: x + 1, lambda x: (lambda y: y * 2)(x), (lambda by: lambda x: x - by)(3.0)):
        check(function, X)


def test_an_edited_file_is_not_taken_for_the_loaded_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (file := tmp_path / "edited_module.py").write_text("def f(x):\n    return x + 1\n")
    module = importlib.import_module("edited_module")
    monkeypatch.delitem(sys.modules, "edited_module")
    file.write_text("def f(x):\n    return x - 1  # edited\n")
    with pytest.raises(cudaep.Error, match="the source of f has changed since it was loaded"):
        cudaep.jit(module.f, "cpu")(X)
    monkeypatch.setitem(sys.modules, "edited_module", module)
    assert_same(cudaep.jit(importlib.reload(module).f, "cpu", "eager")(X), X - 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cudaep.jit(np.sin), "expected a function written in Python"),
        (lambda: cudaep.jit(decay, tier="fast"), "expected tier to be one of"),
        (lambda: cudaep.jit(decay, "tpu")(X, 1), "unknown device"),
        (lambda: cudaep.jit(decay)(X), r"decay\(\) missing 1 required positional argument: 'n'"),
        (lambda: cudaep.jit(decay)(X, 1.0), "expected an integer, found float"),
        (lambda: cudaep.jit(decay)(np.ma.array(X), 1), "`x` is a MaskedArray"),
        (lambda: cudaep.jit(decay)(np.array(["a"]), 1), "jit has no arrays of <U1"),
        (lambda: cudaep.jit(decay)(types.SimpleNamespace(), 1), "`x`, a SimpleNamespace"),
        (lambda: cudaep.jit(eval("lambda x: x"))(X), "define it in a file or a notebook's cell"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(cudaep.Error, match=message):
        call()


def test_no_object_of_the_first_call_is_kept_alive():
    class Owner:
        weights = None

    def changed(x, owner, rng):
        x[0] = rng.random()
        return x * owner.weights, x, owner.weights

    jitted, x, owner = cudaep.jit(changed, "cpu", "eager"), np.ones(3), Owner()
    owner.weights = np.ones(3)
    jitted(x, owner, np.random.default_rng(0))
    references = list(map(weakref.ref, (x, owner, owner.weights)))
    del x, owner
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
