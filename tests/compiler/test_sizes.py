"""A run-time size that passes through many layers costs the same in each of them."""

import numpy as np
import pytest

import cudaep
from cudaep._compiler import Machine, Request, TensorSpec, translate
from cudaep._dtypes import FLOAT32, INT64
from cudaep._graph import load
from cudaep._primitives import dims
from tests.compiler.support import assert_agrees, noise
from tests.compiler.turns import launches_in_turn
from tests.session.support import assert_fails, assert_same, parse, run

LAYERS = {
    "ceil_pool": "{y} = MaxPool<kernel_shape = [3], strides = [2], ceil_mode = 1>({x})",
    "same_conv": '{y} = Conv<auto_pad = "SAME_UPPER", strides = [2]>({x}, w)',
    "crop": "{y} = Slice({x}, one, last, two)",
    "difference": "{y}a = Slice({x}, one, end, two)  {y}b = Slice({x}, zero, last, two)  {y} = Sub({y}a, {y}b)",
    "padded_by_data": "{y}a = Pad({x}, pads, , two)  {y} = MaxPool<kernel_shape = [3], strides = [2]>({y}a)",
}
CONSTANTS = {"w": noise(4, 4, 3) / 3, "zero": [0], "one": [1], "two": [2], "last": [-1], "end": [2**63 - 1]}
PADS = np.array([1, 2])


def _chain(kind, depth):
    return " ".join(LAYERS[kind].format(x=f"t{k}", y=f"t{k + 1}") for k in range(depth))


def _before_a_loop(kind, depth):
    return parse(
        f"""(int64 n, float[1,4,N] t0, int64[2] pads) => (float[1,4,M] y) {{
          {_chain(kind, depth)}
          y = Loop(n, , t{depth}) <body = g (int64 i, bool c, old) => (c, new) {{ new = Cos(old) }}>
        }}""",
        **CONSTANTS,
    )


def _on_a_growing_value(kind, depth):
    return parse(
        f"""(int64 n, float[1,4,N] first, int64[2] pads) => (float[1,4,M] y) {{
          y = Loop(n, , first) <body = g (int64 i, bool c, t0) => (c, new) {{
            {_chain(kind, depth)}
            top = ReduceMax(t{depth}, two)  more = Cos(top)  new = Concat<axis = 2>(t0, more)
          }}>
        }}""",
        **CONSTANTS,
    )


def _source(model, strategy):
    specs = [TensorSpec(INT64, ()), TensorSpec(FLOAT32, (1, 4, "N")), TensorSpec(INT64, (2,))]
    return translate(load(model).graph, Request(tuple(specs), Machine((strategy,), 100), (("N", 5000),))).source


@pytest.mark.parametrize(
    ("kind", "build", "strategy"),
    [
        (kind, [_before_a_loop, _on_a_growing_value][(j + k) % 2], strategy)  # Every pair of the three.
        for j, kind in enumerate(LAYERS)
        for k, strategy in enumerate(["c", "block", "grid", "staged"])
    ],
)
def test_the_source_is_linear_in_the_layers(kind, build, strategy):
    few, twice_as_many = (len(_source(build(kind, depth), strategy)) for depth in (5, 10))
    assert twice_as_many < 2.2 * few


DEPTHS = {"ceil_pool": 6, "same_conv": 8, "difference": 8, "padded_by_data": 5, "crop": 6}


@launches_in_turn("kind", DEPTHS)
def test_deep_sizes_are_right_at_every_length(compiled, kind):
    model = (_on_a_growing_value if kind == "crop" else _before_a_loop)(kind, DEPTHS[kind])
    session, name = compiled(model), model.graph.input[1].name
    for length in (300, 511, 514):
        assert_agrees(session, model, {"n": 2, name: noise(1, 4, length), "pads": PADS})


def test_a_check_deep_in_the_layers_reports_its_own_sizes(compiled):
    session = compiled(_before_a_loop("ceil_pool", 6))
    session.run(None, {"n": 1, "t0": noise(1, 4, 300), "pads": PADS})
    eager = cudaep.InferenceSession(_before_a_loop("ceil_pool", 6), device="cpu", tier="eager")
    feeds = {"n": 1, "t0": noise(1, 4, 20), "pads": PADS}
    with pytest.raises(cudaep.Error, match="does not fit") as expected:
        eager.run(None, feeds)
    with pytest.raises(cudaep.Error) as found:
        session.run(None, feeds)
    assert str(found.value) == str(expected.value)


def test_sizes_that_wrap_under_an_abbreviation_are_an_error(compiled):
    session = compiled(_before_a_loop("padded_by_data", 5))
    with pytest.raises(cudaep.Error, match=r"64 bits|memory"):
        session.run(None, {"n": 1, "t0": noise(1, 4, 300), "pads": np.array([2**63 - 1, 2**63 - 1])})


def test_a_product_of_three_sizes_can_be_reversed(compiled):
    text = "(float[A,B,C] x) => (y) { flat = Reshape(x, back)  y = Slice(flat, back, lowest, front, back) }"
    session = compiled(parse(text, back=[-1], front=[0], lowest=[-(2**63)]))
    for x in (noise(2, 3, 4), noise(3, 4, 5)):
        assert_same(run(session, x=x), [x.ravel()[::-1]])


def test_no_elements_can_be_divided_by_zero(compiled):
    session = compiled(parse("(int64 n, int64 by) => (y) { x = Range(zero, n, one)  y = Mod(x, by) }", zero=0, one=1))
    assert_same(run(session, n=0, by=0), [np.arange(0)])
    assert_fails(lambda: run(session, n=1, by=0), "integer division by zero")


def test_an_abbreviation_has_the_bounds_and_the_unknowns_of_its_formula():
    n = dims.symbol(0, 1000)
    plain = short = n
    for _ in range(5):
        plain = dims.minimum(plain, dims.maximum(plain // 2, plain - 7))
        with dims.abbreviating(lambda formula: dims.abbreviation(formula, None)):
            short = dims.minimum(short, dims.maximum(short // 2, short - 7))
    assert short.weight <= 16 < plain.weight
    assert (dims.bounds(short), dims.unknowns(short)) == (dims.bounds(plain), n.symbols)


def test_a_size_prints_as_a_formula_only_when_asked():
    n = dims.symbol(0, 1000)
    size = 2 * n - dims.minimum(n, 4) + (n + 1) // 2
    assert dims.format_dim(size, lambda _: "n") == "((n + 1) // 2) + 2*n - min(n, 4)"
    assert str(size) == "?"
