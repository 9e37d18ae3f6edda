"""Values whose rank, or whether they are an empty optional, shows only at run time."""

import numpy as np
import pytest

import cudaep
from cudaep._compiler.lower import statements
from tests.compiler.support import STOP_EVERYWHERE, in_loops, noise, planned
from tests.compiler.untidy import assert_alike, assert_compiles, assert_same_steps, branch, loop, model_of
from tests.session.support import assert_fails

OPTIONAL, SEQ = "optional(float[])", "seq(float[])"
X = noise(3, 10)
RUNS = [{"n": n, "x": X} for n in (3, 0, 1, 2, 9)]
NONE = "none = Optional<type = float[]>()  "


def _session(model):
    return cudaep.InferenceSession(model, "cpu", "compiled")


def _carrying(first, body, declared="float[]", before=""):
    carried = loop(first, f"{declared} v", f"{declared} w", body)
    return model_of(f"(int64 n, float[3,10] x) => ({declared} y) {{ {before} y = {carried} }}")


def _first_or(then, otherwise):
    return "is_first = Equal(i, k0)  w = " + branch("is_first", then, otherwise)


MODELS = {
    "gains its rank": _carrying("zero", "scaled = Mul(v, two)  w = Add(scaled, x)"),
    "alternates": _carrying(
        "x",
        "odd = Mod(i, k2)  even = Equal(odd, k0)  w = "
        + branch("even", "yea = ReduceSum<keepdims = 0>(v)", "nay = Add(v, x)"),
    ),
    "in an inner loop": _carrying(
        "zero",
        """w = Loop(i, yes, v) <body = h (int64 j, bool c2, float[] a) => (bool d2, float[] b) {
          d2 = Identity(c2)  b = Add(a, x) }>""",
    ),
    "skips a placeholder": _carrying("nothing", "w = Concat<axis = 0>(v, x)"),
    "replaces a placeholder": _carrying("zero", _first_or("yea = Neg(x)", "nay = Concat<axis = 0>(v, x)")),
    "unsqueezed once": _carrying("x", _first_or("yea = Unsqueeze(v, front)", "nay = Mul(v, two)")),
    "tests its rank": _carrying(
        "two",
        "shape = Shape(v)  rank = Size(shape)  flat = Equal(rank, k0)  u = "
        + branch("flat", "yea = Unsqueeze(v, front)", "nay = Identity(v)")
        + "  w = Concat<axis = 0>(u, u)",
    ),
    "fills an optional": _carrying(
        "none",
        "has = OptionalHasElement(v)  u = "
        + branch("has", "old = OptionalGetElement(v)  yea = Concat<axis = 0>(old, x)", "nay = Neg(x)")
        + "  w = Optional(u)",
        OPTIONAL,
        NONE,
    ),
    "fills and clears it": _carrying(
        "none",
        "has = OptionalHasElement(v)  w = "
        + branch("has", "yea = Optional<type = float[]>()", "nay = Optional(x)", OPTIONAL),
        OPTIONAL,
        NONE,
    ),
    "fills it with a sequence": _carrying(
        "none",
        "has = OptionalHasElement(v)  q = "
        + branch("has", "yea = OptionalGetElement(v)", "nay = SequenceConstruct(two)", SEQ)
        + "  r = SequenceInsert(q, x)  w = Optional(r)",
        f"optional({SEQ})",
        f"none = Optional<type = {SEQ}>()",
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_carried_value_changes_its_form(name):
    assert_compiles(_session(MODELS[name]), MODELS[name], RUNS)


@pytest.mark.parametrize("name", ["fills an optional", "unsqueezed once"])
def test_such_a_loop_can_stop_anywhere(compiled, name):
    session = compiled(MODELS[name])
    session._executor.programs.limits = STOP_EVERYWHERE
    assert_compiles(session, MODELS[name], RUNS[:3])


@pytest.mark.parametrize("name", ["alternates", "fills and clears it", "skips a placeholder", "unsqueezed once"])
def test_each_trip_is_watched_and_counted(name):
    session = _session(MODELS[name])
    assert_same_steps(session, MODELS[name], {"n": 4, "x": X})
    session.run(None, {"n": 1, "x": X}, max_trips=1)
    assert_fails(lambda: session.run(None, {"n": 2, "x": X}, max_trips=1), "max_trips")


@pytest.mark.parametrize("name", ["skips a placeholder", "replaces a placeholder", "fills an optional"])
def test_later_trips_append_in_place(name):
    program = planned(MODELS[name], RUNS[0])
    assert in_loops(program, statements.Swap) == []
    assert {copy.shape for copy in in_loops(program, statements.Copy)} <= {X.shape}


def test_a_flag_tells_the_first_trip():
    grown = "row = Unsqueeze(x, front)  nay = Concat<axis = 0>(v, row)"
    body = f"cleared = Not(yes)  w = {branch('flag', 'yea = Unsqueeze(v, front)', grown)}"
    carried = loop("x, yes", "float[] v, bool flag", "float[] w, bool cleared", body)
    model = model_of(f"(int64 n, float[3,10] x) => (float[] y, bool z) {{ y, z = {carried} }}")
    assert_compiles(_session(model), model, RUNS)


@pytest.mark.parametrize(
    ("first", "body"),
    [
        ("zero", "w = Add(v, x)  row = Neg(w)"),
        ("zero", "w = Add(v, x)  row = Neg(v)"),
        ("zero", _first_or("yea = Identity(x)", "nay = Mul(v, two)") + "  row = Neg(w)"),
        ("x", _first_or("yea = Unsqueeze(v, front)", "nay = Mul(v, two)") + "  row = Neg(w)"),
    ],
    ids=["the new value", "the old value, which is an error", "either rank, for all the tracer knows", "peeled"],
)
def test_scan_outputs(first, body):
    carried = loop(first, "float[] v", "float[] w, float[] row", body)
    model = model_of(f"(int64 n, float[3,10] x) => (float[] y, float[] rows) {{ y, rows = {carried} }}")
    session = _session(model)
    assert_compiles(session, model, (feeds for feeds in RUNS if feeds["n"]))
    assert_compiles(session, model, [{"n": 0, "x": X}], as_onnxruntime=False)  # It infers no shape for no rows.


def test_an_optional_that_is_still_empty_is_an_error_to_read():
    carried = loop("none", f"{OPTIONAL} v", f"{OPTIONAL} w", "w = Optional(x)")
    model = model_of(f"(int64 n, float[3,10] x) => (float[] y) {{ {NONE} o = {carried}  y = OptionalGetElement(o) }}")
    session = _session(model)
    assert_compiles(session, model, RUNS)
    assert_fails(lambda: session.run(None, {"n": 0, "x": X}), "OptionalGetElement", "found an empty one")


def test_what_follows_an_if_takes_either_rank():
    either = branch("many", "yea = Unsqueeze(x, front)", "nay = ReduceMax<keepdims = 0>(x)")
    model = model_of(
        f"""(int64 n, float[3,10] x) => (float[] y, int64[] shape) {{
          many = Greater(n, k1)  u = {either}  bent = Tanh(u)  shape = Shape(bent)  y = Expand(two, shape)
        }}"""
    )
    session = _session(model)
    assert_compiles(session, model, RUNS)
    assert_alike(session.run(None, RUNS[0], check_finite=True), session.run(None, RUNS[0]))
    assert_alike(session.map(["y"], {"n": [0, 2], "x": X}, over=["n"]), [[np.float32(2), np.full((1, 3, 10), 2, "f")]])


def test_squeeze_without_axes_drops_whichever_are_one():
    model = model_of("(float[A,B] x) => (float[] y) { y = Squeeze(x) }")
    shapes = (2, 3), (3, 4), (1, 4), (4, 1), (1, 1), (0, 1)
    assert_compiles(_session(model), model, ({"x": noise(*shape)} for shape in shapes))


def test_a_shape_may_have_a_fed_length():
    model = model_of(
        """(float[2,3,2] x, int64[1] keep, int64[1] rest) => (float[] y) {
          shape = Shape(x)  head = Slice(shape, front, keep)  to = Concat<axis = 0>(head, rest)  y = Reshape(x, to)
        }"""
    )
    runs = ({"x": noise(2, 3, 2), "keep": np.array([k]), "rest": np.array([-1])} for k in range(4))
    assert_compiles(_session(model), model, runs)
