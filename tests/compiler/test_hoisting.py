"""Invariant work leaves its loop, but is done only if the place that it came from is reached."""

import numpy as np
import pytest

import cudaep
from cudaep._compiler.lower import statements
from tests.compiler.support import assert_agrees, assert_close, in_loops, noise, planned
from tests.compiler.turns import launches_in_turn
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


@launches_in_turn("place", PLACES)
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


def _stages_by_frequency(program):
    """How many stages in loops are under a flag that lets them run once, and how many are not."""
    rare = [x for x in in_loops(program, statements.If) if x.is_rare]
    once = {x for x in statements.every(rare) if statements.stage_of(x)}
    return len(once), len({*in_loops(program, statements.Stage), *in_loops(program, statements.Call)} - once)


@pytest.mark.parametrize("place", PLACES)
def test_invariant_work_is_done_once(place):
    feeds = {"n": 3, "m": 2, "go": True, "w": noise(40, 40), "x": np.float32(1)}
    assert_agrees(cudaep.InferenceSession(_fixed(place), device="cpu", tier="compiled"), _fixed(place), feeds)
    once, each_trip = _stages_by_frequency(planned(_fixed(place), feeds))
    assert (bool(once), each_trip) == (place.startswith("varying"), 0)


USES = {
    "read": "u = MatMul(square, a)",
    "updated": """at = Reshape(i, corner)  row = Slice(a, start, stop)
                  new = ScatterND(square, at, row)  u = Add(a, new)""",
    "appended to": "longer = Concat<axis = 0>(square, a)  top = ReduceMax(longer)  u = Mul(a, top)",
    "carried": "u = Identity(square)",
}


@launches_in_turn("use", USES)
def test_work_done_on_first_arrival_outlasts_other_trips_and_is_redone_for_the_next_entry(compiled, use):
    """`square` depends on the outer trip. The inner loop needs it on its trips 1 and 3, and does other work between."""
    model = parse(
        f"""(int64 n, float[N,N] w, float[N,N] x) => (y) <int64 two = {{2}}, int64 five = {{5}}> {{
          y, last = Loop(n, , x, w) <body = h (int64 j, bool d, p, v) => (d, q, turned) {{
            turned = Cos(v)
            q = Loop(five, , p) <body = g (int64 i, bool c, a) => (c, b) {{
              rest = Mod(i, two)  odd = Cast<to = 9>(rest)
              chosen = If(odd) <then_branch = t () => (u) {{ square = MatMul(v, v)  {USES[use]} }},
                                else_branch = e () => (o) {{ other = MatMul(a, a)  o = MatMul(other, v) }}>
              b = Tanh(chosen)
            }}>
          }}>
        }}""",
        corner=[1, 1],
        start=[0],
        stop=[1],
    )
    session = compiled(model)
    for n, size in ((2, 6), (3, 7), (0, 9), (2, 5)):
        feeds = {"n": n, "w": noise(size, size) / size, "x": noise(size, size).T / size}
        assert_agrees(session, model, feeds)
    assert _stages_by_frequency(planned(model, feeds))[0]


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


def test_a_long_product_of_constants_in_a_branch_is_folded():
    model = parse(
        f"(int64 n, bool go, float x) => (float y) {{ y = {_loop('invariant_branch', FIXED)} }}", w=noise(300, 300)
    )
    block = planned(model, {"n": 2, "go": True, "x": np.float32(1)}).lowered.block
    assert not any(stage.extents for stage in map(statements.stage_of, statements.every(block)) if stage)


@pytest.mark.parametrize("outer_trips", [None, 2])
def test_a_scan_output_of_no_trips_takes_no_size_from_work_that_was_not_done(compiled, outer_trips):
    def loop(name):
        return f"""{name}_end, {name} = Loop(n, , x) <body = g (int64 i, bool c, a) => (c, b, float[?] row) {{
          b = Cos(a)  total = ReduceSum(counts)  size = Sub(total, five)  row = Expand(a, size) }}>"""

    body = f"{loop('first')}  {loop('second')}  shape = Shape(second)"
    if outer_trips:
        body = f"""passes, shape = Loop(two, , n) <body = h (int64 j, bool d, k) => (d, next, int64[2] each) {{
          next = Add(k, two)  {loop("rows")}  each = Shape(rows) }}>"""
    model = parse(f"(int64 n, float x, int64[100] counts) => (shape) <int64 two = {{2}}> {{ {body} }}", five=[5])
    session = compiled(model)
    for n, expected in ((0, [0, 0]), (2, [2, 95])):
        (shape,) = run(session, n=n, x=1, counts=np.ones(100, np.int64))
        assert shape.reshape(-1, 2).tolist() == [expected] * (outer_trips or 1)


def test_a_branch_that_fits_the_arena_needs_no_memory_beside_it():
    chain = " ".join(f"a{k + 1} = MatMul(a{k}, a{max(k - 2, 1)})" for k in range(1, 9))
    model = parse(
        f"""(bool go, float[256,256] x) => (float y) {{
          a = MatMul(x, x)  b = MatMul(a, x)  c = MatMul(b, a)  d = MatMul(c, b)  e = MatMul(d, a)
          top = ReduceMax<keepdims = 0>(e)
          y = If(go) <then_branch = t () => (u) {{ a1 = Mul(x, top) {chain}  u = ReduceMax<keepdims = 0>(a9) }},
                      else_branch = f () => (v) {{ v = Neg(top) }}>
        }}"""
    )
    session = cudaep.InferenceSession(model, "cpu", "compiled", memory_limit=5 * 256 * 256 * 4)
    assert run(session, go=True, x=np.eye(256, dtype=np.float32)) == [1]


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
