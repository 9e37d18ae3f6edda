"""Long scans, sorts and scatters give NumPy's answers, on a GPU whatever the order of its threads."""

import numpy as np
import pytest

import cudaep
from cudaep._compiler.lower.statements import Sort, every
from tests.compiler.conftest import TARGETS
from tests.compiler.support import noise, planned
from tests.session.support import parse

ORDERED = [(*target, order) for target in TARGETS for order in ("ascending", "descending")[: 1 + (target[0] == "sim")]]


@pytest.fixture(params=ORDERED, ids="-".join)
def runner(request, monkeypatch):
    """Make a function that runs a model, on each device, under each strategy and in each order of threads."""
    device, launch, order = request.param
    monkeypatch.setenv("CUDAEP_SIM_ORDER", order)

    def make(model):
        session = cudaep.InferenceSession(model, device=device, tier="compiled", launch=launch)
        return lambda **feeds: cudaep.asnumpy(session.run(None, feeds))

    return make


def whole_numbers(*shape, most=9, dtype=np.float32):
    return np.random.default_rng(shape).integers(-most, most + 1, shape).astype(dtype)


def assert_all_equal(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def largest_first(x, count):
    """A stable order in which NaN is the largest."""
    return np.lexsort((-np.nan_to_num(x), ~np.isnan(x)))[..., :count]


def test_scans_and_sorts_of_run_time_sizes(runner):
    text = """(float[A, B] x, int64[1] k) => (sums, at) { sums = CumSum(x, second)  top, at = TopK(x, k) }"""
    run = runner(parse(text, second=1))
    for rows, length, count in [
        (2, 3, 2),
        (1, 2100, 2100),
        (2, 1025, 20),
        (9, 33, 33),
        (150, 2, 1),
        (2, 257, 0),
        (2, 0, 0),
    ]:
        x = whole_numbers(rows, length)
        expected = [x.cumsum(1), largest_first(x, count)]
        assert_all_equal(run(x=x, k=np.array([count])), expected)


def test_scans_and_sorts_of_fixed_sizes(runner):
    text = """(double[2, 4200] x, float[11, 40] short, int64[2400] wide)
        => (sums, products, each, set, few, many, rows) {
        sums = CumSum<reverse = 1, exclusive = 1>(x, second)
        signs = Sign(x)  products = CumProd(signs, second)
        each = CumSum(short, second)  positive = Greater(x, zero)  set = NonZero(positive)
        a, few = TopK(x, twelve)  b, many = TopK<largest = 0>(wide, all)  c, rows = TopK(short, twelve) }"""
    x, short = whole_numbers(2, 4200, dtype=np.float64) + 0.5, whole_numbers(11, 40)
    x[1, [5, 3000]], short[3, [7, 20]], short[4] = np.nan, np.nan, -np.inf
    wide = whole_numbers(2400, dtype=np.int64) << 59
    wide[[0, 2399]], wide[[1, 300]] = 2**63 - 1, -(2**63)
    found = runner(parse(text, 26, twelve=[12], all=[2400], zero=0.0, second=1))(x=x, short=short, wide=wide)
    sums = np.pad(x[:, :0:-1].cumsum(1)[:, ::-1], [(0, 0), (0, 1)])
    sorts = [largest_first(x, 12), wide.argsort(kind="stable"), largest_first(short, 12)]
    assert_all_equal(found, [sums, np.sign(x).cumprod(1), short.cumsum(1), np.nonzero(x > 0), *sorts])


def test_a_scan_of_nothing_reads_nothing(compiled):
    text = "(float[600] x) => (sums) { positive = Greater(x, zero)  kept = Compress(x, positive)"
    session = compiled(parse(text + "  sums = CumSum(kept, first) }", zero=np.float32(0), first=0))
    for x in (np.zeros(600, np.float32), whole_numbers(600)):
        assert_all_equal(cudaep.asnumpy(session.run(None, {"x": x})), [x[x > 0].cumsum()])


def test_a_running_product_survives_a_part_that_overflows(device):
    x = np.full((3, 60), -1e30)
    x[0, 0], x[1, :10], x[1, 20:], x[2, [0, 50]] = 0, 1e-30, 1, [0, np.inf]
    x[1, 20] = 1e30
    model = parse("(double[3, 60] x) => (y) { y = CumProd(x, second) }", 26, second=1)
    (found,) = cudaep.asnumpy(cudaep.InferenceSession(model, device=device, tier="compiled").run(None, {"x": x}))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(found, x.cumprod(1), rtol=1e-11)


def test_scattered_extremes_keep_nan_in_every_width(runner):
    kinds = {"float": np.float32, "double": np.float64, "int64": np.int64, "uint32": np.uint32, "int8": np.int8}
    inputs = ", ".join(f"{kind}[7] x_{kind}, {kind}[1100] new_{kind}" for kind in kinds)
    nodes = {
        f"{how}_{kind}": f'ScatterElements<reduction = "{how}">(x_{kind}, at, new_{kind})'
        for kind in kinds
        for how in ("max", "min")
    }
    body = "  ".join(f"{name} = {node}" for name, node in nodes.items())
    feeds, expected = {"at": np.arange(1100) % 6}, []
    for kind, dtype in kinds.items():
        x, new = whole_numbers(7, dtype=int).astype(dtype), whole_numbers(1100, most=100, dtype=int).astype(dtype)
        if x.dtype.kind == "f":
            x[:2], new[[302, 303]] = [np.nan, -np.nan], [np.nan, -np.nan]
            x[4], new[4::6] = -50, -1 - abs(new[4::6])
        feeds |= {f"x_{kind}": x, f"new_{kind}": new}
        for extreme in (np.maximum, np.minimum):
            expected.append(x.copy())
            with np.errstate(invalid="ignore"):
                extreme.at(expected[-1], feeds["at"], new)
    assert_all_equal(
        runner(parse(f"(int64[1100] at, {inputs}) => ({', '.join(nodes)}) {{ {body} }}"))(**feeds), expected
    )


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("uint64", np.uint64), ("uint8", np.uint8)])
def test_each_way_of_sorting_in_c_is_stable(kind, dtype):
    model = parse(f"({kind}[A, B] x, int64[1] k) => (at) {{ top, at = TopK<largest = 0>(x, k) }}")
    session = cudaep.InferenceSession(model, device="cpu", tier="compiled")
    for length in (2, 17, 96, 97, 3000):
        spread = whole_numbers(length, most=2**62, dtype=np.int64)
        x = np.stack([spread, spread >> 60, spread % 256, np.sort(abs(spread) >> 56), spread * 0]).astype(dtype)
        for count in {1, length // 128, length // 3, length - 1, length}:
            (found,) = session.run(None, {"x": x, "k": np.array([count])})
            np.testing.assert_array_equal(found, x.argsort(kind="stable")[:, :count])


@pytest.mark.parametrize(
    ("start", "end", "outputs", "count"),
    [(0, 20, "", 20), (10, 30, "", 30), (280, 300, "", 20), (0, 20, ", top", 300), (0, 20, ", total", 300)],
)
def test_a_sort_finds_only_the_end_that_is_read(device, start, end, outputs, count):
    text = f"""(float[3, 300] x) => (values, positions{outputs}) {{
        top, at = TopK<largest = 0>(x, all)  narrow = Cast<to = 6>(at)  total = ReduceSum(at)
        values = Slice(top, start, end, last)  positions = Slice(narrow, start, end, last) }}"""
    model, x = parse(text, all=[300], start=[start], end=[end], last=[1]), noise(3, 300).round(1)
    assert [x.count for x in every(planned(model, {"x": x}).lowered.block) if isinstance(x, Sort)] == [count]
    found = cudaep.asnumpy(cudaep.InferenceSession(model, device=device, tier="compiled").run(None, {"x": x}))
    assert_all_equal(found[:2], [np.sort(x)[:, start:end], x.argsort(kind="stable")[:, start:end]])
