"""Invariant work leaves its loop, but is done only if the place that it came from is reached."""

import numpy as np
import pytest

import cudaep
from cudaep._compiler.lower import statements
from tests.compiler.support import assert_agrees, assert_close, in_loops, noise, planned
from tests.session.support import assert_fails, parse, run

# Each gives the scalar `work`, by way of a tensor with the square of `column`'s elements.
OUTER_PRODUCT = """row = Transpose(column)  square = MatMul(column, row)  sums = CumSum(square, zero)
                   work = ReduceMax<keepdims = 0>(sums)"""
STORED_RANGE = """side = Size(column)  count = Mul(side, side)  all = Range(zero, count, unit)
                  some = Gather(all, picks)  real = Cast<to = 1>(some)  work = ReduceMax<keepdims = 0>(real)"""

BRANCH = """b = If(%s) <then_branch = t () => (u) { WORK  u = Add(a, work) },
                       else_branch = e () => (v) { v = Cos(a) }>"""
INNER = "b = Loop(%s, , a) <body = h (int64 j, bool d, p) => (d, q) { WORK  q = Add(p, work) }>"
PLACES = {
    "invariant_branch": ("n, ", BRANCH % "go"),
    "varying_branch": ("n, ", "early = Less(i, m) " + BRANCH % "early"),
    "no_trips": ("m, ", "WORK  b = Add(a, work)"),
    "false_condition": ("n, go", "WORK  b = Add(a, work)"),
    "invariant_inner_loop": ("n, ", INNER % "m"),
    "varying_inner_loop": ("n, ", "left = Sub(m, i) " + INNER % "left"),
    "outer_loop": ("m, ", INNER % "n"),
}


def _loop(place, work):
    control, body = PLACES[place]
    return f"Loop({control}, x) <body = g (int64 i, bool c, a) => (c, b) {{ {body.replace('WORK', work)} }}>"


def _model(place, work):
    return parse(
        f"""(int64 n, int64 m, bool go, float[N,1] column, float x) => (float y)
            <int64 zero = {{0}}, int64 unit = {{1}}> {{ y = {_loop(place, work)} }}""",
        picks=[0, 5, 3],
    )


def _feeds(is_reached, size):
    return {"n": 3, "m": 2 * is_reached, "go": is_reached, "column": noise(size, 1), "x": np.float32(0.5)}


@pytest.mark.parametrize("place", PLACES)
def test_work_that_is_not_reached_needs_no_memory(compiled, place):
    model = _model(place, OUTER_PRODUCT)
    session = compiled(model)
    for is_reached, size in ((True, 9), (True, 30), (False, 2**18), (True, 5)):
        assert_agrees(session, model, _feeds(is_reached, size))


@pytest.mark.parametrize("place", ["invariant_branch", "no_trips"])
def test_a_range_that_is_not_reached_needs_no_memory(compiled, place):
    model = _model(place, STORED_RANGE)
    session = compiled(model)
    for is_reached, size in ((True, 9), (True, 30), (False, 2**18)):
        assert_agrees(session, model, _feeds(is_reached, size))


FIXED = "square = MatMul(w, w)  work = ReduceMax<keepdims = 0>(square)"


def _fixed(place):
    return parse(
        f"""(int64 n, int64 m, bool go, float[40,40] w, float x) => (float y) {{
          y = {_loop(place, FIXED)}
        }}"""
    )


@pytest.mark.parametrize("place", PLACES)
def test_invariant_work_is_done_once_where_its_conditions_are_invariant_too(place):
    feeds = {"n": 3, "m": 2, "go": True, "w": noise(40, 40), "x": np.float32(1)}
    assert_agrees(cudaep.InferenceSession(_fixed(place), device="cpu", tier="compiled"), _fixed(place), feeds)
    assert bool(in_loops(planned(_fixed(place), feeds), statements.Stage)) == place.startswith("varying")


def test_work_is_not_shared_with_a_loop_that_made_no_trips(compiled):
    model = parse(
        f"""(int64 m, float[40,40] w, float x) => (float y, float[40,40] after) {{
          y = {_loop("no_trips", FIXED)}
          after = MatMul(w, w)
        }}"""
    )
    session = compiled(model)
    for m in (0, 2):
        assert_agrees(session, model, {"m": m, "w": noise(40, 40) + m, "x": np.float32(1)})


def test_a_size_that_hoisted_work_computes_is_there_for_the_work_after_it(compiled):
    work = """mask = Greater(w, x)  at = NonZero(mask)  real = Cast<to = 1>(at)  turned = Transpose(real)
              gram = MatMul(turned, real)  work = ReduceSum<keepdims = 0>(gram)"""
    model = parse(
        f"""(int64 m, float[6,7] w, float x) => (float y) {{
          y = {_loop("no_trips", work)}
        }}"""
    )
    session = compiled(model)
    for m in (0, 2, 0, 1):
        assert_agrees(session, model, {"m": m, "w": noise(6, 7) + m / 4, "x": np.float32(0.5)})


def test_a_part_of_a_hoisted_tensor_that_is_updated_is_not_read_without_trips(compiled):
    work = """whole = CumSum(big, zero)  part = Slice(whole, start, stop)
              at = Unsqueeze(i, start)  new = Unsqueeze(a, start)  changed = ScatterElements(whole, at, new)
              total = ReduceSum<keepdims = 0>(changed)  scaled = Mul(part, total)
              work = ReduceMax<keepdims = 0>(scaled)"""
    model = parse(
        f"""(int64 m, float[N] big, float x) => (float y) <int64 zero = {{0}}> {{
          y = {_loop("no_trips", work)}
        }}""",
        start=[0],
        stop=[20],
    )
    session = compiled(model)
    for m, length in ((2, 50), (0, 60), (2, 70)):
        assert_agrees(session, model, {"m": m, "big": noise(length), "x": np.float32(0.01)})


def test_a_long_product_of_constants_in_a_branch_is_left_until_it_is_taken():
    def products(length):
        model = parse(
            f"""(int64 n, bool go, float x) => (float y) {{
              y = {_loop("invariant_branch", FIXED)}
            }}""",
            w=noise(length, length),
        )
        feeds = {"n": 2, "go": True, "x": np.float32(1)}
        assert_agrees(cudaep.InferenceSession(model, device="cpu", tier="compiled"), model, feeds)
        block = planned(model, feeds).lowered.block
        return sum(len(x.extents) == 3 for x in map(statements.stage_of, statements.every(block)) if x)

    assert (products(40), products(300)) == (0, 1)


@pytest.mark.parametrize("condition", ["rare", "late"], ids=["hoisted", "in place"])
def test_a_branch_that_is_not_taken_needs_no_memory_even_of_a_constant_size(device, condition):
    model = parse(
        f"""(int64 n, bool rare, float[600, 8] points, float x) => (float y) {{
          y = Loop(n, , x) <body = g (int64 i, bool c, float a) => (c, b) {{
            never = Less(a, a)  late = Or(never, rare)
            b = If({condition}) <then_branch = t () => (u) {{
              turned = Transpose(points)  gram = MatMul(points, turned)  square = MatMul(gram, gram)
              scaled = Mul(square, a)  top = ReduceMax<keepdims = 0>(scaled)  u = Add(a, top)
            }}, else_branch = e () => (v) {{ v = Neg(a) }}>
          }}>
        }}"""
    )
    feeds = {"n": 3, "points": np.full((600, 8), 0.01, np.float32), "x": 1}
    tight = cudaep.InferenceSession(model, device, "compiled", memory_limit=2 << 20)
    assert run(tight, rare=False, **feeds) == [-1]
    assert_fails(lambda: run(tight, rare=True, **feeds), "memory_limit")
    if device == "cpu":  # The simulator would take minutes.
        roomy = cudaep.InferenceSession(model, device, "compiled", memory_limit=10 << 20)
        assert_close(run(roomy, rare=True, **feeds), [np.array((1 + 600 * 8e-4**2) ** 3, np.float32)])
