"""Large weights stay in the type that the model stores them in, and are converted where they are read."""

import ml_dtypes
import numpy as np
import pytest

import cudaep
from cudaep._compiler.lower import values
from cudaep._primitives import eager_rules
from tests.compiler.support import assert_close, noise, translated
from tests.session.support import parse

DEPTH, WIDTH = 531, 549
TYPE_NAMES = {"float32": "float", "float64": "double"}


def _bytes(*shape, dtype=np.int8):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def _halves(dtype):
    return (noise(DEPTH, WIDTH) / 16).astype(dtype)


def _scales(count, dtype=np.float32):
    return ((2 + noise(count) / 4) / 2048).astype(dtype)


def _dequantized(weights, scales, zeros=0):
    return ((weights.astype(np.float32) - zeros) * scales.astype(np.float32)).astype(scales.dtype)


def _cases():
    """The body that makes `y` of `v`, the type of `v`, the constants, and the weights that they stand for."""
    signed, unsigned, zeros = _bytes(DEPTH, WIDTH), _bytes(DEPTH, WIDTH, dtype=np.uint8), _bytes(WIDTH, dtype=np.uint8)
    half, brain, nibbles = _halves(np.float16), _halves(ml_dtypes.bfloat16), (signed // 16).astype(ml_dtypes.int4)
    scales, transposed = _scales(WIDTH), "t = Transpose(w)  y = MatMulInteger(v, t, , z)"
    dequantize = "u = DequantizeLinear(w, s)  y = MatMul(v, u)"
    yield "float16", "y = MatMul(v, w)", np.float16, {"w": half}, half
    yield "float16 transposed", "y = Gemm<transB = 1>(v, w)", np.float16, {"w": half.T.copy()}, half
    yield "bfloat16", "u = Cast<to = 1>(w)  y = MatMul(v, u)", np.float32, {"w": brain}, brain
    yield "to double", "u = Cast<to = 11>(w)  y = MatMul(v, u)", np.float64, {"w": half}, half
    yield "int4", dequantize, np.float32, {"w": nibbles, "s": scales}, _dequantized(nibbles, scales)
    rough = _scales(WIDTH, np.float16)
    yield "int8 to float16", dequantize, np.float16, {"w": signed, "s": rough}, _dequantized(signed, rough)
    constants = {"w": unsigned.T.copy(), "s": scales, "z": zeros}
    body = "u = DequantizeLinear<axis = 0>(w, s, z)  y = Gemm<transB = 1>(v, u)"
    yield "uint8 transposed", body, np.float32, constants, _dequantized(unsigned, scales, zeros)
    yield "integer", "y = MatMulInteger(v, w)", np.uint8, {"w": signed}, signed
    yield "integer transposed", transposed, np.int8, {"w": unsigned.T.copy(), "z": zeros}, unsigned - zeros.astype(int)


CASES = {name: rest for name, *rest in _cases()}


def _model(body, dtype, shape, constants):
    name = np.dtype(dtype).name
    return parse(
        f"""(int64 n, {TYPE_NAMES.get(name, name)}[{",".join(map(str, shape))}] x) => (last, rows) {{
          last, rows = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, next, y) {{ {body}  next = Add(v, v) }}>
        }}""",
        **constants,
    )


def _assert_multiplies(session, rows, dtype, weights):
    is_integer = np.dtype(dtype).kind in "iu"
    x = _bytes(rows, DEPTH, dtype=dtype) if is_integer else noise(rows, DEPTH, dtype=dtype)
    expected = (x.astype(np.float64) @ weights.astype(np.float64)).astype(np.int32 if is_integer else dtype)
    # A float16 result is rounded once, so it is within one step.
    assert_close(session.run(None, {"n": 1, "x": x})[1:], [expected[None]], 1e-3 if dtype == np.float16 else 1e-4)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("strategy", ["c", "staged"])
def test_a_program_holds_them_at_their_own_size(name, strategy):
    body, dtype, constants, _ = CASES[name]
    program = translated(
        _model(body, dtype, [2, DEPTH], constants), {"n": 1, "x": np.zeros((2, DEPTH), dtype)}, strategy
    )
    stored = sum(x.nbytes for x in constants.values())
    assert stored <= sum(x.value.nbytes for x in program.constants) + program.arena_size < 1.2 * stored


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("may_repack", [True, False])
def test_products_are_right_for_any_number_of_rows(name, may_repack, monkeypatch):
    if not may_repack:
        monkeypatch.setattr(values, "MOST_REPACKED_BYTES", 0)
    body, dtype, constants, weights = CASES[name]
    session = cudaep.InferenceSession(_model(body, dtype, ["rows", DEPTH], constants), "cpu", "compiled")
    for rows in (1, 7, 70, 2):
        _assert_multiplies(session, rows, dtype, weights)


@pytest.mark.parametrize(
    ("name", "rows", "launch"),
    [
        ("float16", 1, "block"),
        ("uint8 transposed", 17, "grid"),
        ("int8 to float16", 17, "staged"),
        ("integer transposed", 17, "staged"),
        ("integer", 1, "grid"),
    ],
)
def test_cuda_converts_on_load_too(name, rows, launch):
    body, dtype, constants, weights = CASES[name]
    session = cudaep.InferenceSession(_model(body, dtype, [rows, DEPTH], constants), "sim", "compiled", launch=launch)
    _assert_multiplies(session, rows, dtype, weights)


@pytest.mark.parametrize(("name", "calls"), [("float16", 1), ("integer", 0)])
def test_many_rows_go_to_cublas_unless_they_are_bytes(name, calls):
    body, dtype, constants, weights = CASES[name]
    session = cudaep.InferenceSession(_model(body, dtype, [64, DEPTH], constants), "sim", "compiled", launch="staged")
    with cudaep._devices.sim.record() as log:
        _assert_multiplies(session, 64, dtype, weights)
    assert log.launches.count("cublas.gemm") == calls


@pytest.mark.parametrize(
    ("body", "stays_narrow"),
    [
        ("at = Cast<to = 7>(v)  y = Gather(u, at)", True),
        ("row = Gather(u, i)  y = Add(row, row)", True),
        ("top = ReduceMax(v)  y = Mul(u, top)", True),
        ("sums = ReduceSum(u, first)  top = ReduceMax(v)  y = Mul(sums, top)", True),
        ("flat = Reshape(u, rest)  at = Cast<to = 7>(v)  y = Gather(flat, at)", True),
        ("bent = Tanh(u)  top = ReduceMax(v)  y = Mul(bent, top)", False),
    ],
)
def test_other_readers_agree_with_the_eager_tier(body, stays_narrow):
    weights, x = _bytes(DEPTH, WIDTH), np.arange(20, dtype=np.float32)
    constants = {"w": weights, "s": _scales(WIDTH), "first": [0], "rest": [-1]}
    model, feeds = _model(f"u = DequantizeLinear(w, s)  {body}", np.float32, [20], constants), {"n": 2, "x": x}
    found, expected = (cudaep.InferenceSession(model, "cpu", tier).run(None, feeds) for tier in ("compiled", "eager"))
    assert_close(found, expected)
    assert (sum(x.value.nbytes for x in translated(model, feeds).constants) < 1.1 * weights.nbytes) == stays_narrow


@pytest.mark.parametrize(
    "body",
    [
        "u = Cast<to = 1>(h)  t = Transpose(u)  r = Reshape(t, shape)  y = MatMul(x, r)",
        "u = DequantizeLinear<axis = 0>(cube, s)  r = Reshape(u, shape)  y = MatMul(x, r)",
        "u = DequantizeLinear(w, one)  v = DequantizeLinear(w, two)  r = Concat<axis = 1>(u, v)  y = MatMul(x, r)",
        "u = Cast<to = 1>(h)  t = Transpose(u)  r = Concat<axis = 0>(t, t)  y = Gemm<transB = 1>(x, r)",
        "u = Cast<to = 1>(h)  at = ArgMax<axis = 1>(x)  rows = Gather(u, at)  t = Transpose(u)  y = MatMul(rows, t)",
    ],
)
def test_they_stay_narrow_through_reshapes_and_concatenations(body):
    constants = {"h": _halves(np.float16), "w": _bytes(DEPTH, WIDTH), "cube": _bytes(DEPTH, 9, WIDTH // 9)}
    constants |= {"s": _scales(DEPTH), "one": np.float32(1e-3), "two": np.float32(2e-3), "shape": [DEPTH, WIDTH]}
    model, feeds = parse(f"(float[1,{DEPTH}] x) => (y) {{ {body} }}", **constants), {"x": noise(1, DEPTH)}
    program = translated(model, feeds)
    assert {x.value.dtype.itemsize for x in program.constants if x.value.size > 2 * WIDTH} in ({1}, {2})
    assert program.arena_size < DEPTH * WIDTH // 8
    found, expected = (cudaep.InferenceSession(model, "cpu", tier).run(None, feeds) for tier in ("compiled", "eager"))
    assert_close(found, expected)


def test_a_sum_of_columns_is_folded_a_few_at_a_time(monkeypatch):
    weights, scales = _bytes(DEPTH, WIDTH), _scales(WIDTH)
    body = "u = DequantizeLinear(w, s)  sums = ReduceSum(u, first)  y = Add(sums, x)"
    model, feeds = parse(f"(float[{WIDTH}] x) => (y) {{ {body} }}", w=weights, s=scales, first=[0]), {"x": noise(WIDTH)}
    sizes, cast = [], eager_rules.cast
    monkeypatch.setattr(eager_rules, "cast", lambda xp, x, dtype: sizes.append(x.size) or cast(xp, x, dtype))
    (sums,) = translated(model, feeds).constants
    assert max(sizes) < weights.size // 4
    assert_close([sums.value.reshape(-1)], [_dequantized(weights, scales).sum(0)])


@pytest.mark.parametrize("tier", ["compiled", "eager"])
def test_a_sum_beyond_int32_wraps_in_matmul_integer_and_not_in_qlinear_matmul(tier):
    depth = 40_000
    model = parse(
        f"""(uint8[2,{depth}] x) => (wrapped, scaled) {{
          wrapped = MatMulInteger(x, w)  scaled = QLinearMatMul(x, one, zero, w, one, zero, step, zero)
        }}""",
        w=np.full((depth, 20), 255, np.uint8),
        one=np.float32(1),
        zero=np.uint8(0),
        step=np.float32(2**24),
    )
    wrapped, scaled = cudaep.InferenceSession(model, "cpu", tier).run(None, {"x": np.full((2, depth), 255, np.uint8)})
    assert (wrapped == depth * 255**2 - 2**32).all()
    assert (scaled == round(depth * 255**2 / 2**24)).all()


def test_weights_are_rounded_to_bfloat16_as_numpy_rounds_them():
    weights, scales = _bytes(DEPTH, WIDTH), _scales(WIDTH, ml_dtypes.bfloat16)
    scales[5] = np.nan
    x = np.eye(2, DEPTH, dtype=ml_dtypes.bfloat16)
    model = _model("u = DequantizeLinear(w, s)  y = MatMul(v, u)", x.dtype, x.shape, {"w": weights, "s": scales})
    _, (found,) = cudaep.InferenceSession(model, "cpu", "compiled").run(None, {"n": 1, "x": x})
    np.testing.assert_array_equal(found.astype(np.float32), _dequantized(weights, scales)[:2].astype(np.float32))


@pytest.mark.parametrize("picks", [7, [7, 2, 90]])
def test_constant_rows_of_a_weight_are_read_without_converting_the_rest(picks, monkeypatch):
    constants = {"w": _bytes(DEPTH, WIDTH), "s": _scales(WIDTH), "picks": picks}
    body = "u = DequantizeLinear(w, s)  rows = Gather(u, picks)  bent = Tanh(rows)  y = Add(bent, v)"
    model, feeds = _model(body, np.float32, [WIDTH], constants), {"n": 1, "x": noise(WIDTH)}
    sizes, cast = [0], eager_rules.cast
    monkeypatch.setattr(eager_rules, "cast", lambda xp, x, dtype: sizes.append(x.size) or cast(xp, x, dtype))
    translated(model, feeds)
    assert max(sizes) == np.size(picks) * WIDTH
    (_, (found,)) = cudaep.InferenceSession(model, "cpu", "compiled").run(None, feeds)
    assert_close([found], [np.tanh(_dequantized(constants["w"], constants["s"])[picks]) + feeds["x"]])


def test_the_windows_of_an_integer_image_are_not_copied_though_its_first_sizes_are_small():
    weights = _bytes(128, 1, 3, 3)
    model = parse("(uint8[1,128,H,W] x) => (y) { y = ConvInteger<pads = [1, 1, 1, 1], group = 128>(x, w) }", w=weights)
    session = cudaep.InferenceSession(model, "cpu", "compiled")
    for side in (1, 3):
        session.run(None, feeds := {"x": _bytes(1, 128, side, side, dtype=np.uint8)})
    lines = str(session.explain(feeds, source=True)).splitlines()
    ranks = [line.count(",") + 1 for line in lines if line.startswith("reserve ")]
    assert max(ranks) == 5  # The result has five axes, and the windows have seven.
