"""By default the provider takes only what it runs faster than the CPU provider, and what that cannot run."""

import logging

import numpy as np
import onnxruntime
import pytest

import cudaep
from cudaep._devices import sim
from cudaep.ort import _graphs
from cudaep.ort._regions import FusedNode
from tests.ort import models
from tests.ort.models import DOUBLED, FEEDS, loop_of, through_text
from tests.ort.support import PROVIDER, plugin, reference
from tests.ort.test_memory import bind
from tests.session.fixtures import own_registry  # noqa: F401
from tests.session.support import assert_same, f32, parse, ramp

NEGATION = parse("(float[2] x) => (float[2] y) { y = Neg(x) }")
WEIGHTS = np.eye(1024, dtype=np.float32)
INNER = """[inner] u = Loop(n, go, {start}) <body = h (int64 j, bool e, float[2] p) => (bool f, float[2] q) {{
  f = Identity(e)
  q = Add(p, step)
}}>"""
UNCOMPILABLE = loop_of(
    """odd = Mod(i, two)  length = Add(odd, two)  f = DFT(table, length)
    total = ReduceSum <keepdims = 0> (f, axes)  w = Add(v, total)""",
    two=2,
    axes=[0, 1],
    table=ramp(1, 3, 1),
)
"""The length of its Fourier transform changes from trip to trip."""


@pytest.fixture
def claimed(made, caplog):
    """A function that opens a model by default, and gives each region's operators. It checks a run on any `feeds`."""
    caplog.set_level(logging.INFO, "cudaep.ort")

    def claimed(model, device="cpu", feeds=None, alone=False, **options):
        session = plugin(model, device, alone=alone, claim="faster", **options)
        if feeds:
            assert_same(session.run(None, feeds), reference(model).run(None, feeds))
        return sorted(sorted(node.op_type for node in x._executor.graph.nodes) for x in made(FusedNode))

    return claimed


def chain(count, first="x0"):
    return "\n".join(f"x{k + 1} = Neg({f'x{k}' if k else first})" for k in range(count))


def counted(trips):
    return parse(f"(float[2] x) => (float[2] u) {{ {INNER.format(start='x')} }}", n=trips, go=True, step=f32(1, 5))


def scanning(length):
    return parse(
        f"""(float[2] x, float[2, {length}] columns) => (float[2] y) {{
          y = Scan(x, columns) <num_scan_inputs = 1, scan_input_axes = [1],
            body = s (float[2] total, float[2] column) => (float[2] more) {{ more = Add(total, column) }}>
        }}"""
    )


def test_the_default_leaves_a_small_graph_to_the_cpu_provider(made):
    cudaep.ort.register()
    session = onnxruntime.InferenceSession(NEGATION.SerializeToString(), providers=[(PROVIDER, {"device": "cpu"})])
    assert_same(session.run(None, {"x": f32(1, 2)}), [f32(-1, -2)])
    assert made(FusedNode) == []


@pytest.mark.parametrize("asking", [{"alone": True}, {"tier": "eager"}, {"tier": "compiled"}], ids=str)
def test_all_is_claimed_without_the_cpu_provider_or_for_a_tier(claimed, asking):
    assert claimed(NEGATION, **asking) == [["Neg"]]


@pytest.mark.parametrize(
    ("model", "regions"),
    [
        (models.doubling(), [["Loop"]]),
        (counted(3), []),
        (counted(1000), [["Loop"]]),
        (scanning(3), []),
        (scanning(1000), [["Scan"]]),
        (scanning("T"), [["Scan"]]),
        (loop_of("w = MatMul(v, weights)", 64, weights=WEIGHTS[:64, :64]), [["Loop"]]),
        (loop_of("w = MatMul(v, weights)", 1024, weights=WEIGHTS), []),
        (models.collecting(), [["ConcatFromSequence", "Loop", "Loop", "SequenceEmpty"]]),
    ],
)
def test_a_loop_is_claimed_if_its_trips_are_many_and_light(claimed, model, regions):
    assert claimed(model) == regions


@pytest.mark.parametrize(("count", "size", "regions"), [(20, 3, 0), (200, 3, 1), (200, "N", 1), (20, 10**6, 0)])
def test_a_graph_without_loops_is_claimed_if_it_has_many_cheap_nodes(claimed, count, size, regions):
    assert len(claimed(parse(f"(float[{size}] x0) => (float[{size}] x{count}) {{ {chain(count)} }}"))) == regions


def test_an_if_alone_is_not_claimed(claimed):
    model = parse(
        """(bool c, float[2] x) => (float[2] y) {
          y = If(c) <then_branch = t () => (float[2] a) { a = Neg(x) },
                     else_branch = e () => (float[2] b) { b = Abs(x) }>
        }"""
    )
    assert claimed(model) == []


def test_chains_between_products_are_left_and_no_weight_is_read(claimed, monkeypatch):
    monkeypatch.setattr(_graphs.ValueView, "initializer", None)
    layers = (f"{chain(150).replace('x', f'v{k}_')}  v{k + 1}_0 = MatMul(v{k}_150, weights)" for k in range(3))
    assert claimed(parse(f"(float[1024] v0_0) => (float[1024] v3_0) {{ {' '.join(layers)} }}", weights=WEIGHTS)) == []


def test_a_loop_takes_its_cheap_neighbours_and_leaves_a_product_its_epilogue(claimed):
    model = parse(
        f"""(int64 m, float[1024] x) => (float[2] y, float[1024] apart) {{
          n = Abs(m)
          apart = Sign(x)
          product = MatMul(x, weights)
          active = Relu(product)
          start = Gather(active, picks)
          {INNER.format(start="start")}
          y = Neg(u)
        }}""",
        weights=WEIGHTS,
        picks=[3, 4],
        go=True,
        step=f32(1, 5),
    )
    assert claimed(model, feeds={"m": np.array(3), "x": ramp(1024)}) == [["Abs", "Gather", "Loop", "Neg"]]


def test_a_light_loop_in_a_heavy_one_is_claimed(claimed, caplog):
    inner = INNER.format(start="start").replace("Loop(n,", "Loop(trips,")
    body = f"""rows = Mul(v, ones)  sums = MatMul(rows, weights)  top = ReduceMax <keepdims = 0> (sums)
      start = Gather(v, picks)  {inner}  low = ReduceMin(u)  w = Sum(v, top, low)"""
    ones = np.ones((32, 1), np.float32)
    model = loop_of(body, 1024, weights=WEIGHTS, ones=ones, picks=[3, 4], step=f32(1, 5), trips=30)
    (region,) = claimed(model, feeds={"n": np.array(2), "x": ramp(1024)})
    assert "Loop" in region and "MatMul" not in region
    assert "Loop 'outer' is left to other providers: it would be no faster here" in caplog.text


def test_a_loop_in_one_that_is_not_supported_is_claimed(claimed, device):
    model = loop_of(f"{INNER.format(start='v')} {through_text('u', 'w')}", step=f32(1, 5))
    (region,) = claimed(model, device, FEEDS if device == "cpu" else None)
    assert "Loop" in region


def test_a_loop_that_would_not_compile_is_left(claimed, device, caplog):
    assert claimed(UNCOMPILABLE, device, FEEDS) == []
    assert "Loop 'outer' is left to other providers: it may not compile" in caplog.text


def test_nothing_is_faster_without_a_c_compiler(claimed, monkeypatch, caplog):
    cudaep.ort.register()
    monkeypatch.setenv("CC", "no-such-compiler")
    assert claimed(models.doubling(), feeds=FEEDS) == []
    assert "no C compiler" in caplog.text


def test_a_node_without_a_cpu_kernel_is_claimed(device):
    model = parse("(int16[2] x) => (int16[2] y) { y = Relu(x) }")
    with pytest.raises(Exception, match="NOT_IMPLEMENTED"):
        reference(model)
    session = plugin(model, device, alone=False, claim="faster")
    assert_same(session.run(None, {"x": np.int16([-1, 2])}), [np.int16([0, 2])])


@pytest.mark.parametrize(
    ("model", "expected", "regions"),
    [
        (parse("(int64 n, float[2] x) => (float[2] y) { a = Neg(x)  y = local.Twice(a) }"), [f32(-2, -4)], ["Twice"]),
        (loop_of("w = local.Twice(v)"), DOUBLED, ["Loop"]),
        (
            parse(
                """(int64 n, float[2] x) => (float[2] y) {
                  c = Cast <to = 9> (n)
                  y = If(c) <then_branch = t () => (float[2] a) { a = local.Twice(x) },
                             else_branch = e () => (float[2] b) { b = Abs(x) }>
                }"""
            ),
            [f32(2, 4)],
            ["Twice"],
        ),
    ],
)
def test_a_kernel_of_one_s_own_is_claimed(made, device, model, expected, regions):
    cudaep.kernel("local", "Twice")(lambda device, x: device.xp.add(x, x))
    session = plugin(model, device, alone=False, claim="faster")
    assert_same(session.run(None, FEEDS), expected)
    if device == "cpu":
        assert [node.op_type for x in made(FusedNode) for node in x._executor.graph.nodes] == regions


def test_a_gpu_takes_a_whole_model_however_small(claimed):
    assert claimed(NEGATION, "sim") == [["Neg"]]


def test_a_gpu_takes_a_part_of_a_model_only_if_it_repays_the_copies(claimed):
    model = parse(
        f"""(float[16, 1024] x) => (float[16, 1024] y) {{
          a = Neg(x)  {through_text("a", "b")}  c = MatMul(b, weights)  y = Abs(c)
        }}""",
        weights=WEIGHTS,
    )
    assert claimed(model, "sim") == [["Abs", "MatMul"]]


@pytest.mark.parametrize("model", [UNCOMPILABLE, models.doubling()], ids=["declined", "claimed"])
def test_device_memory_can_be_bound_whoever_runs_the_model(model):
    session = plugin(model, "sim", alone=False, claim="faster")
    x, y, history = (sim.asarray(x) for x in (FEEDS["x"], f32(0, 0), np.zeros((3, 2), np.float32)))
    binding = session.io_binding()
    binding.bind_cpu_input("n", FEEDS["n"])
    bind(binding, "input", "x", x)
    bind(binding, "output", "y", y)
    bind(binding, "output", "history", history)
    session.run_with_iobinding(binding)
    assert_same([y.get(), history.get()], reference(model).run(None, FEEDS))
