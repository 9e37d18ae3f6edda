"""No scan, sort or scatter leaves a long loop to one thread of a GPU."""

import numpy as np
import pytest

from cudaep._compiler import Machine, Request, TensorSpec, translate
from cudaep._execution import LAUNCHES
from cudaep._graph import load
from tests.devices.ptxas import assert_fits
from tests.session.support import parse

TOP_P = """ranked, at = TopK(x, all)  chances = Softmax(ranked)  mass = CumSum(chances, axis)
    keep = Less(mass, half)  kept = Where(keep, ranked, half)  y = ScatterElements(x, at, kept)"""
ELITES = """cost = Mul(x, x)  ranked, at = TopK<largest = 0>(cost, all)  best = Slice(at, first, some)
    elites = Gather(x, best)  mean = ReduceMean(elites)  y = Sub(x, mean)"""
DEPOSIT = """inside = Less(x, half)  kept = Compress(x, inside)  cell = Cast<to = 7>(kept)
    charge = ScatterElements<reduction = "add">(mesh, cell, kept)  field = CumSum(charge, axis)
    own = Cast<to = 7>(x)  y = Gather(field, own)"""
HIGHEST = 'y = ScatterElements<reduction = "max">(x, places, x)'
NARROW = """bytes = Cast<to = 2>(x)  lowest = ScatterElements<reduction = "min">(bytes, places, bytes)
    y = Cast<to = 1>(lowest)"""


def program_of(body, length):
    state = f"float[{length}]"
    text = f"""(int64 n, {state} start, int64[{length}] places) => (end) {{
        [work] end = Loop(n, , start) <body = step (int64 i, bool go, {state} x) => (go, y) {{ {body} }}> }}"""
    mesh, half = np.zeros(128, np.float32), np.float32(0.5)
    model = parse(text, all=[length], first=[0], some=[length // 16], few=[50], axis=0, mesh=mesh, half=half)
    specs = [(np.int64, ()), (np.float32, (length,)), (np.int64, (length,))]
    request = Request(tuple(TensorSpec(np.dtype(dtype), shape) for dtype, shape in specs), Machine(LAUNCHES, 132))
    return translate(load(model).graph, request)


@pytest.mark.parametrize(
    ("body", "length", "most"),
    [
        pytest.param("y = CumSum(x, axis)", 200_000, 100, id="prefix sum"),
        pytest.param("top, at = TopK(x, few)  least = ReduceMin(top)  y = Sub(x, least)", 50_257, 300, id="top 50"),
        pytest.param(TOP_P, 50_257, 2_000, id="top-p"),
        pytest.param(ELITES, 4096, 1_500, id="elites"),
        pytest.param(DEPOSIT, 50_000, 300, id="deposit"),
        pytest.param(HIGHEST, 1_000_000, 30, id="scatter-max"),
        pytest.param(NARROW, 100_000, 30, id="narrow scatter-min"),
    ],
)
def test_the_busiest_thread_takes_few_steps(body, length, most):
    program = program_of(body, length)
    assert program.loops["work"].trip.steps < most


@pytest.mark.parametrize("body", [TOP_P, HIGHEST], ids=["top-p", "scatter-max"])
def test_nothing_spills(body):
    assert_fits(program_of(body, 200_000).source, ["sm_90"], max_spill_bytes=0)
