"""Denormals, NaN and bools of any byte give the same on every device and in both tiers."""

import ml_dtypes
import numpy as np
import pytest

from tests.session.support import parse, run

TINY = np.float32(1e-40)


def outputs(load, nodes, constants=None, **feeds):
    """The results of `nodes`, which maps names to the text of an operator's call."""
    text = "  ".join(f"{name} = {call}" for name, call in nodes.items())
    model = parse(f"({', '.join(feeds)}) => ({', '.join(nodes)}) {{ {text} }}", **(constants or {}))
    return dict(zip(nodes, run(load(model), **feeds), strict=True))


def assert_all_equal(load, cases, constants=None, **feeds):
    found = outputs(load, {name: call for name, (call, _) in cases.items()}, constants, **feeds)
    for name, (_, expected) in cases.items():
        np.testing.assert_array_equal(found[name], expected, err_msg=name, strict=True)


def test_arithmetic_keeps_denormals(load):
    x = np.float32([TINY, -TINY, 3 * TINY, 1.5e-38, 1e-20, 0] * 2)
    y = np.float32([TINY, 2 * TINY, 0, -1.4e-38, 1e-20, -TINY] * 2)
    with np.errstate(all="ignore"):
        cases = {
            "sum": ("Add(x, y)", x + y),
            "difference": ("Sub(x, y)", x - y),
            "product": ("Mul(x, y)", x * y),
            "ratio": ("Div(x, y)", x / y),
            "by_scalar": ("Add(x, tiny)", x + TINY),
            "root": ("Sqrt(x)", np.sqrt(x)),
            "negated": ("Neg(x)", -x),
            "size": ("Abs(x)", abs(x)),
            "ceiling": ("Ceil(x)", np.ceil(x)),
            "larger": ("Max(x, y)", np.maximum(x, y)),
            "less": ("Less(x, y)", x < y),
            "same": ("Equal(x, y)", x == y),
            "chosen": ("Where(less, x, tiny)", np.where(x < y, x, TINY)),
            "wide": ("Cast<to = 11>(x)", x.astype(np.float64)),
            "narrow": ("Cast<to = 1>(wide)", x),
            "truth": ("Cast<to = 9>(x)", x != 0),
            "brain": ("Cast<to = 16>(x)", x.astype(ml_dtypes.bfloat16)),
            "doubled": ("Add(brain, brain)", (2 * x.astype(ml_dtypes.bfloat16)).astype(ml_dtypes.bfloat16)),
            "tanh": ("Tanh(x)", x),
        }
    assert_all_equal(load, cases, {"tiny": TINY}, x=x, y=y)


def test_functions_give_and_take_denormals(load):
    x = np.float32([-90, -100, -87, 0] * 3)
    found = outputs(load, {"small": "Exp(x)", "back": "Log(small)"}, x=x)
    np.testing.assert_array_max_ulp(found["small"], np.exp(x), maxulp=4)
    np.testing.assert_allclose(found["back"], x, rtol=1e-3)


def test_functions_keep_the_sign_of_zero(load):
    model = parse("(x) => (a, b, c) { a = Expm1(x)  b = Log1p(x)  c = Tanh(x) }", opset=29)
    for y in run(load(model), x=np.float32([0, -0.0] * 5)):
        assert np.signbit(y).tolist() == [False, True] * 5


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_second_of_two_zeros_wins(load, dtype):
    x = dtype([0, -0.0] * 9)
    for found in outputs(load, {"most": "Max(x, y)", "least": "Min(x, y)"}, x=x, y=-x).values():
        assert np.signbit(found).tolist() == [True, False] * 9


def test_reductions_keep_denormals(load):
    x = TINY * (np.arange(600, dtype=np.float32).reshape(2, 300) % 7 - 2)
    at = np.arange(300) % 3
    scattered = np.zeros(3, np.float32)
    np.add.at(scattered, at, x[0])
    cases = {
        "total": ("ReduceSum<keepdims = 0>(x)", x.sum()),
        "rows": ("ReduceSum<keepdims = 0>(x, last)", x.sum(1)),
        "most": ("ReduceMax<keepdims = 0>(x, last)", x.max(1)),
        "least": ("ReduceMin<keepdims = 0>(x)", x.min()),
        "where": ("ArgMax<keepdims = 0, axis = 1>(x)", x.argmax(1)),
        "running": ("CumSum(x, one)", x.cumsum(1)),
        "inner": ("MatMul(row, ones)", x[0].sum()),
        "places": ("NonZero(row)", np.array(np.nonzero(x[0]))),
        "scattered": ('ScatterElements<reduction = "add">(zeros, at, row)', scattered),
        "highest": ('ScatterElements<reduction = "max">(zeros, at, row)', np.full(3, x.max())),
    }
    feeds = {"x": x, "row": x[0], "ones": np.ones(300, np.float32), "zeros": np.zeros(3, np.float32), "at": at}
    assert_all_equal(load, cases, {"last": [1], "one": 1}, **feeds)


@pytest.mark.filterwarnings("error")
def test_nan_and_infinity_from_constants_raise_no_warning(load):
    model = parse("() => (a, b) { a = Div(zero, zero)  b = Log(zero) }", zero=np.float32(0))
    np.testing.assert_array_equal(run(load(model)), [np.nan, -np.inf])


def test_any_byte_but_zero_is_true(load):
    x, y = np.uint8([0, 255, 2, 1, 128, 0] * 2), np.uint8([0, 1, 4, 2, 0, 254] * 2)
    a, b = x != 0, y != 0
    cases = {
        "both": ("And(x, y)", a & b),
        "either": ("Or(x, y)", a | b),
        "one": ("Xor(x, y)", a ^ b),
        "same": ("Equal(x, y)", a == b),
        "opposite": ("Not(x)", ~a),
        "against_weights": ("Xor(x, stored)", a ^ b),
        "counted": ("Cast<to = 6>(x)", a.astype(np.int32)),
        "halves": ("Cast<to = 10>(x)", a.astype(np.float16)),
        "chosen": ("Where(y, counted, seven)", np.where(b, a, np.int32(7))),
        "places": ("NonZero(x)", np.array(np.nonzero(a))),
        "all": ("ReduceMin<keepdims = 0>(x)", a.min()),
    }
    assert_all_equal(load, cases, {"stored": y.view(bool), "seven": np.int32(7)}, x=x.view(bool), y=y.view(bool))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_first_nan_wins_and_sorts_as_the_largest(load, dtype):
    x = np.zeros((40, 3), dtype)
    x[[1, 2, 30], 0], x[5:, 1], x[:, 2] = [-np.nan, np.nan, -np.nan], np.nan, np.resize([0.0, -0.0, 1, -np.inf], 40)
    x[0, :2] = np.inf, -np.inf
    order = np.argsort(x[:, 0], kind="stable")
    nodes = {
        "most": "ArgMax<axis = 0, keepdims = 0>(x)",
        "least": "ArgMin<axis = 0, keepdims = 0>(x)",
        "last": "ArgMax<axis = 0, keepdims = 0, select_last_index = 1>(x)",
        "of_vector": "ArgMin<keepdims = 0>(v)",
    }
    text = "  ".join(f"{name} = {call}" for name, call in nodes.items())
    model = parse(
        f"""(x, v) => (most, least, last, of_vector, top, bottom, columns) {{
          {text}  a, top = TopK(v, four)  b, bottom = TopK<largest = 0>(v, all)  c, columns = TopK<axis = 0>(x, four)
        }}""",
        four=[4],
        all=[40],
    )
    found = [y.tolist() for y in run(load(model), x=x, v=x[:, 0].copy())]
    columns = [[1, 5, 2], [2, 6, 6], [30, 7, 10], [0, 8, 14]]
    assert found == [[1, 5, 2], [1, 5, 3], [30, 39, 38], 1, [1, 2, 30, 0], order.tolist(), columns]
