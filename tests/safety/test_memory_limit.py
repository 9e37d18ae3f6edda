"""`memory_limit`, and the default that stands in for it."""

import tracemalloc

import numpy as np
import pytest

import cudaep
from cudaep._devices import Meter, OutOfMemoryError, host_memory
from tests.session.support import FOREVER, assert_fails, assert_same, f32, parse, run

LIMIT = 1 << 20
BEYOND = f"memory_limit={LIMIT}"


@pytest.fixture
def limited(device, tier):
    return lambda model, limit=LIMIT: cudaep.InferenceSession(model, device, tier, memory_limit=limit)


HUGE = {
    "ConstantOfShape": "[big] x = ConstantOfShape(n)",
    "Expand": "[big] x = Expand(one, n)",
    "Range": "[big] i = Range(zero, n, step) x = Cast <to = 1> (i)",
    "Tile": "[big] x = Tile(one, n)",
}


def everywhere(kinds):
    """Building for `sim` is slow, so its compiled tier gets the first kind only."""
    first, others = next(iter(kinds)), [("cpu", "eager"), ("cpu", "compiled"), ("sim", "eager")]
    rows = [(first, "sim", "compiled"), *((kind, *where) for kind in kinds for where in others)]
    return pytest.mark.parametrize(("kind", "device", "tier"), rows)


@everywhere(HUGE)
def test_one_huge_tensor(limited, kind):
    text = f"(int64[1] n) => (float[?] y) {{ {HUGE[kind]} y = Add(x, one) }}"
    session = limited(parse(text, one=f32(1), zero=[0], step=[1]))
    for n in (LIMIT, 2**40, FOREVER):
        assert_fails(lambda: run(session, n=[n]), f"node 'big' ({kind})", str(n), BEYOND)  # noqa: B023
    assert run(session, n=[1000])[0].shape == (1000,)


@pytest.mark.parametrize("shape", [[2**32, 2**32], [2**31 - 1] * 2, [2**62, 4]])
@pytest.mark.parametrize("is_fed", [False, True])
def test_a_tensor_that_is_never_stored_must_fit_too(tier, shape, is_fed):
    """Under the default limit. The sum would take years, or be 0 after the size had overflowed."""
    text = f"({'int64[2] n' * is_fed}) => (float y) {{ [big] x = ConstantOfShape(n) y = ReduceSum <keepdims=0> (x) }}"
    session = cudaep.InferenceSession(parse(text) if is_fed else parse(text, n=shape), "cpu", tier)
    assert_fails(lambda: session.run(None, {"n": shape} if is_fed else {}), "node 'big'", "memory_limit=")


@pytest.mark.parametrize("device", ["cpu"])
def test_a_huge_tensor_in_a_branch_that_is_not_taken(limited):
    text = """(bool c) => (y) {
      y = If(c) <then_branch = a () => (p) { [big] p = Expand(one, n) }, else_branch = b () => (q) { q = Neg(one) }>
    }"""
    session = limited(parse(text, one=f32(1), n=[2**40]))
    assert_same(run(session, c=False), [f32(-1)])
    assert_fails(lambda: run(session, c=True), "big", f"{4 * 2**40} bytes", BEYOND)


def test_constants_that_double_are_not_folded_beyond_the_limit(tier):
    steps = " ".join(f"[n{k}] x{k + 1} = Concat <axis = 0> (x{k}, x{k})" for k in range(28))
    session = cudaep.InferenceSession(parse(f"() => (x28) {{ {steps} }}", x0=f32(1)), "cpu", tier, memory_limit=LIMIT)
    tracemalloc.start()
    try:
        assert_fails(lambda: run(session), "(Concat)", BEYOND)
        assert tracemalloc.get_traced_memory()[1] < 4 * LIMIT
    finally:
        tracemalloc.stop()


GROWING = {
    "scan output": 'y = Loop(n, "") <body = g (int64 i, bool c) => (c, w) { w = Add(x, x) }>',
    "constant scan output": 'y = Loop(n, "") <body = g (int64 i, bool c) => (c, w) { w = Identity(x) }>',
    "sequence": """e = SequenceEmpty()
        s = Loop(n, , e) <body = g (int64 i, bool c, v) => (c, w) { w = SequenceInsert(v, x) }>
        y = ConcatFromSequence <axis = 0> (s)""",
    "state": "y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) { w = Concat <axis = 0> (v, v) }>",
}


@pytest.mark.parametrize("width", [3, 1024])
@everywhere(GROWING)
def test_growth_without_end(limited, kind, width):
    body = GROWING[kind].replace("y = Loop", "[grow] y = Loop").replace("s = Loop", "[grow] s = Loop")
    session, x = limited(parse(f"(int64 n, float[?] x) => (y) {{ {body} }}"), 1 << 17), np.ones(width, np.float32)
    assert_fails(lambda: run(session, n=FOREVER, x=x), "'grow'", " bytes", f"memory_limit={1 << 17}")
    assert run(session, n=2, x=x)[0].size == width * (4 if kind == "state" else 2)


@pytest.mark.parametrize("launch", ["grid", "staged"])
def test_growth_under_the_other_launches(launch):
    model = parse(f"(int64 n, float[1024] x) => (y) {{ [grow] {GROWING['scan output']} }}")
    session, x = cudaep.InferenceSession(model, "sim", launch=launch, memory_limit=1 << 16), np.ones(1024, np.float32)
    assert_fails(lambda: run(session, n=FOREVER, x=x), "'grow'", " bytes", "memory_limit=65536")
    assert run(session, n=2, x=x)[0].shape == (2, 1024)


def test_what_is_freed_or_handed_over_no_longer_counts(limited):
    text = "(float[8192] x) => (y) { y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) { w = Add(v, x) }> }"
    session, x = limited(parse(text, n=9), 1 << 17), np.ones(8192, np.float32)
    kept = [session.run(None, {"x": x}) for _ in range(5)]
    assert_same(kept, [[10 * x]] * 5)


def test_tensors_that_fit_one_by_one_but_not_together(limited):
    session = limited(parse("(float[100000] x) => (a, b, c) { a = Neg(x) b = Abs(x) c = Relu(x) }"))
    assert_fails(lambda: run(session, x=np.ones(100000, np.float32)), "float32[100000] needs 400000 bytes", BEYOND)


def test_a_view_keeps_its_memory_counted():
    meter, array = Meter(1000), np.zeros(600, np.uint8)
    meter.charge(array)
    view = array[:1]
    del array
    with pytest.raises(OutOfMemoryError, match="needs 500 bytes beside the 600"):
        meter.require(500, "it")
    del view
    assert meter.left == 1000


@pytest.mark.parametrize("limit", [0, -1, 1.5, "1GB", True])
def test_a_limit_that_is_no_size(limit):
    assert_fails(lambda: cudaep.InferenceSession(parse("(float x) => (x) {}"), memory_limit=limit), "memory_limit")


GROUPS = {
    "v1": ("4:cpu,memory:/a/b", "memory/a", "limit_in_bytes", "usage_in_bytes", "total_inactive_file"),
    "v2": ("0::/a/b", "a", "max", "current", "inactive_file"),
    "container": ("0::/", "", "max", "current", "active_file"),
}


@pytest.fixture(params=GROUPS)
def small_machine(request, tmp_path, monkeypatch):
    """A control group of 256 MiB, of which 160 are used, 32 of them by cached files."""
    line, folder, limit, usage, cached = GROUPS[request.param]
    files = {
        "self/cgroup": f"1:pids:/\n{line}\n",
        "meminfo": "MemTotal: 9000000 kB\nMemAvailable: 8000000 kB\n",
        f"./{folder}/memory.{limit}": f"{256 << 20}\n",
        f"./{folder}/memory.{usage}": f"{160 << 20}\n",
        f"./{folder}/memory.stat": f"{cached} {32 << 20}\n",
        f"./{folder}/b/memory.{limit}": "max\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_memory, "_PROC", tmp_path)
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    host_memory._groups.cache_clear()
    yield
    host_memory._groups.cache_clear()


def test_the_default_heeds_the_control_group(small_machine, tier):
    model = parse("(int64[1] n) => (y) { x = ConstantOfShape(n) y = Neg(x) }")
    session = cudaep.InferenceSession(model, "cpu", tier)
    assert_fails(lambda: run(session, n=[33 << 20]), f"memory_limit={128 << 20}")
    assert_fails(lambda: run(session, n=[10 << 20]), f"only {128 << 20} free", "memory_limit")
    assert run(session, n=[1 << 20])[0].size == 1 << 20
    assert run(cudaep.InferenceSession(model, "cpu", tier, memory_limit=1e9), n=[10 << 20])[0].size == 10 << 20


def test_the_models_weights_are_left_out(limited):
    text = """(int64 n, float[1, 1024] x) => (y) {
      y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) { w = MatMul(v, weights) }>
    }"""
    x = np.ones((1, 1024), np.float32)
    session = limited(parse(text, weights=2 * np.eye(1024, dtype=np.float32)))
    assert_same(run(session, n=2, x=x), [4 * x])


def test_the_items_of_a_sequence_output_count(device, tier):
    model = parse(
        """(int64 n, float x) => (q) {
          e = SequenceEmpty()  q = Loop(n, , e) <body = g (i, c, a) => (c, b) { b = SequenceInsert(a, x) }>
        }"""
    )
    session = cudaep.InferenceSession(model, device, tier, memory_limit=1 << 17)
    assert_fails(lambda: session.run(None, {"n": 1000, "x": 1}), "sequences", "memory_limit")
    assert len(session.run(None, {"n": 100, "x": 1})[0]) == 100
