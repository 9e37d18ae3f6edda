"""The lowered IR: its listing, its calls of libraries, and the names of its kernels."""

import gc
import re

import numpy as np
import pytest

import cudaep
from cudaep._compiler import program as linked
from cudaep._compiler.lower import statements
from cudaep._compiler.lower.printer import format_lowered
from cudaep._compiler.trace.ir import Op
from cudaep._devices import sim
from cudaep._devices.cuda import nvrtc
from tests.compiler.support import SMALL_WORKLOADS, assert_agrees, in_loops, noise, planned, translated, without_rows
from tests.session.support import lookup, parse, ramp

LOOKUP = """\
b0: int64, 8 bytes, input 0
b1: int64, 40 bytes, input 2
b2: float32, 32 bytes, input 1
b3: float32, 8 bytes, output 0
v0: int64
v1: int64
v2: bool
v3: float32
v4: float32
v5: int64
v6: float32
v7: float32
v8: float32
v9: float32
v10: int64
v11: float32
v12: float32
v0 = b0[0]
v1, v2 = 0, True
v3, v4 = 0.0, 0.0
assume min((-2251799813685248 < v0), (v0 < 2251799813685248))  # walk
assume max(1 - ((5 - v0) < 0), ((v0 - 1) < 0))  # walk
while bitwise_and(v2, less(v1, v0)):  # walk
  v5 = b1[v1]
  check min(1 - (v5 < -4), 1 - (3 < v5)) else 'index {} is out of range: expected one in [-4, 3]'  # walk/body/fetch
  v6 = b2[2*select((v5 < 0), v5 + 4, v5)]
  v7 = b2[2*select((v5 < 0), v5 + 4, v5) + 1]
  v8 = add(v3, v6)
  v9 = add(v4, v7)
  v1, v2, v3, v4 = v1 + 1, True, v8, v9
v10, v11, v12 = v1, v3, v4
reserve b3 for [2]
once:  # walk
  b3[0] = v11
  b3[1] = v12
return b3
"""


def _listing(model, feeds, strategy="c"):
    plan = planned(model, feeds, strategy)
    return format_lowered(plan.lowered, plan.memory)


def _loop(body, shape, **constants):
    text = f"""(int64 n, float{list(shape)} x) => (y) {{
      y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) {{ {body} }}>
    }}"""
    return parse(text, **constants), {"n": 1, "x": noise(*shape)}


def test_the_listing_of_a_small_loop():
    feeds = {"n": 5, "table": ramp(4, 2), "at": [3, 0, -4, 1, -1]}
    assert _listing(lookup(), feeds) == LOOKUP
    assert str(translated(lookup(), feeds)).endswith(LOOKUP)


@pytest.mark.parametrize("name", SMALL_WORKLOADS)
def test_a_listing_declares_its_buffers_and_has_the_variables_of_the_source(name):
    workload = SMALL_WORKLOADS[name]()
    program = translated(workload.model, workload.feeds, "block")
    listing = _listing(workload.model, workload.feeds, "block")
    assert program.listing.endswith(listing)
    assert set(re.findall(r"\b[bv]\d+\b", listing)) == set(re.findall(r"^([bv]\d+):", listing, re.MULTILINE))
    assert re.findall(r"^(v\d+):", listing, re.MULTILINE) == re.findall(r" (v\d+) = 0;$", program.source, re.MULTILINE)


def test_a_listing_writes_a_shared_expression_once():
    steps = " ".join(f"a{k + 1} = Mul(a{k}, a{k})" for k in range(30))
    listing = _listing(*_loop(f"a0 = Sin(v)  {steps}  w = Cos(a30)", [40]))
    assert listing.count("multiply") == 30


def test_a_listing_escapes_the_names_of_a_model():
    model, feeds = _loop("w = Sin(v)", [40])
    model.graph.node[0].name = "red\x1b[31m\nline"
    listing = _listing(model, feeds)
    assert r"red\x1b[31m\nline" in listing and "\x1b" not in listing


def test_nothing_of_the_trace_outlives_lowering():
    def traced():
        gc.collect()
        return sum(isinstance(x, Op) for x in gc.get_objects())

    before, workload = traced(), SMALL_WORKLOADS["greedy_decoder"]()
    plan = planned(workload.model, workload.feeds)
    assert in_loops(plan, statements.Stage) and traced() <= before


@pytest.mark.parametrize(("strategy", "calls"), [("staged", 1), ("block", 0), ("grid", 0)])
@without_rows()
def test_a_large_product_is_a_call_where_a_library_can_be_called(strategy, calls):
    plan = planned(*_loop("w = MatMul(v, m)", [2, 40, 128], m=noise(128, 128)), strategy)
    assert [(x.library, x.sizes) for x in in_loops(plan, statements.Call)] == [("gemm", (1, 80, 128, 128))] * calls
    assert len(in_loops(plan, statements.Stage)) == 1 - calls


@without_rows()
def test_a_large_product_on_the_cpu_is_a_call_with_each_axis_and_its_strides():
    plan = planned(*_loop("w = MatMul(v, m)", [2, 40, 512], m=noise(512, 512)))
    (call,), rows, columns, depth = in_loops(plan, statements.Call), (80, 512, 0, 512), (512, 0, 1, 1), (512, 1, 512, 0)
    assert (call.library, call.sizes) == ("gemm_float32", (0, 1, 1, 1, *rows, *columns, *depth))
    assert in_loops(plan, statements.Stage) == []


def test_a_small_product_is_a_stage():
    model, feeds = _loop("w = MatMul(v, m)", [8, 64], m=noise(64, 64))
    assert in_loops(planned(model, feeds, "staged"), statements.Call) == []


@pytest.mark.parametrize(
    ("body", "shape", "weights"),
    [
        ("w = MatMul(v, m)", [70, 700], (700, 700)),
        ("w = MatMul(m, v)", [700, 100], (700, 700)),
        ("w = MatMul(v, m)", [2, 70, 700], (2, 700, 700)),
        ("w = Gemm<transB = 1>(v, m)", [5, 1500], (1500, 1500)),
    ],
)
def test_a_call_gives_the_product_on_both_devices(body, shape, weights):
    model, feeds = _loop(body, shape, m=noise(*weights) / np.float32(32))
    assert "gemm_float32" in translated(model, feeds).code.libraries
    assert_agrees(cudaep.InferenceSession(model, "cpu", "compiled"), model, feeds)
    session = cudaep.InferenceSession(model, "sim", "compiled", launch="staged")
    session.run(None, feeds | {"n": 0})  # The first run may include the strategy's trial.
    with sim.record() as log:
        assert_agrees(session, model, feeds)
    assert log.launches.count("cublas.gemm") == 1


def _kernels_in_the_loop(program):
    (loop,) = (step for step in program.code.steps if isinstance(step, linked.While))
    return [step.kernel for step in loop.body if isinstance(step, linked.Launch)]


@without_rows()
def test_equal_stages_have_one_name_in_every_program():
    weights = {"a": noise(64, 32), "b": noise(32, 64), "m": noise(64, 64)}
    alone = _loop("u = MatMul(v, m)  w = Softmax(u)", [8, 64], **weights)
    later = _loop("s = MatMul(v, a)  t = MatMul(s, b)  u = MatMul(t, m)  w = Softmax(u)", [8, 64], **weights)
    first, second = translated(*alone, "staged"), translated(*later, "staged")
    names = _kernels_in_the_loop(first)
    assert len(names) > 1 and _kernels_in_the_loop(second)[2:] == names
    assert first.prelude == second.prelude and all(first.kernels[x] == second.kernels[x] for x in names)
    functions = [set(re.findall(r"\bstage_\w+", translated(*x).source)) for x in (alone, later)]
    assert functions[0] < functions[1]


def test_a_kernel_compiles_with_the_prelude_alone():
    body = "a, b = TopK(v, some)  d, e = TopK(v, more)  f = Concat<axis = 1>(a, d)  w = Sin(f)"
    program = translated(*_loop(body, [4, 200], some=[90], more=[110]), "staged")
    assert len(program.kernels) > 2
    for source in (*(f"{program.prelude}\n{kernel}" for kernel in program.kernels.values()), program.source):
        assert b".entry kernel_" in nvrtc.compile_image(source, "compute_80")
