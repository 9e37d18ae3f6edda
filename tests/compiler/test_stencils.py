"""Pads, concatenations and rolls are read where they lie, so that a stencil is one pass."""

import itertools
import re

import numpy as np
import pytest

import cudaep
from cudaep._compiler import Machine, Request, TensorSpec, pipeline
from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower import fusion, statements
from cudaep._graph import load
from cudaep._primitives import dims
from tests.compiler import stencils
from tests.compiler.support import assert_agrees, assert_close, by_onnxruntime, in_loops, noise, planned, translated
from tests.session.support import assert_fails, parse

STEPS = {
    "constant": stencils.padded("constant"),
    "edge": stencils.padded("edge", 2),
    "reflect": stencils.padded("reflect", 2),
    "wrap": stencils.padded_box("wrap"),
    "rolls": stencils.rolls,
    "gathers": stencils.gathers,
    "computed gathers": stencils.computed_gathers,
    "moving roll": stencils.moving_roll,
    "leapfrog": stencils.leapfrog,
    "two fields": stencils.two_fields,
    "life": stencils.life,
    "borders by concat": stencils.borders_by_concat,
    "interior by scatter": stencils.interior_by_scatter,
    "borders by scatter": stencils.borders_by_scatter,
    "with a residual": stencils.with_residual,
}
OF_FIXED_SIZE = ("gathers", "interior by scatter", "borders by scatter")


def _loop(name, shape, **options):
    return stencils.loop(STEPS[name], shape, np.int8 if name == "life" else np.float32, **options)


def _passes(program):
    return [*in_loops(program, statements.Stage), *in_loops(program, statements.Copy)]


@pytest.mark.parametrize("shape", [(70,), (20, 36), (16, 17, 20)], ids=str)
@pytest.mark.parametrize("name", STEPS)
def test_a_stencil_is_one_stage(name, shape):
    assert len(_passes(planned(*_loop(name, shape)))) == 1


@pytest.mark.parametrize("name", [name for name in STEPS if name not in OF_FIXED_SIZE])
def test_a_stencil_is_one_stage_at_run_time_sizes(name):
    model, feeds = _loop(name, (20, 36), named=True)
    specs = tuple(TensorSpec(x.dtype, ("n0", "n1")[: x.ndim]) for x in feeds.values())
    request = Request(specs, Machine(("c",)), (("n0", 20), ("n1", 36)))
    assert len(_passes(pipeline.planned(load(model).graph, request))) == 1


def _offsets(node, point):
    """The buffers and the offsets that an expression loads at a point."""
    if node.op == "if_less":
        position, bound = (dims.substitute(x.data, point) for x in node.args[:2])
        return _offsets(node.args[2 if position < bound else 3], point)
    own = [(node.access.buffer, dims.substitute(node.access.offset, point))] if node.op == "load" else []
    return own + [found for arg in node.args for found in _offsets(arg, point)]


@pytest.mark.parametrize("name", [name for name in STEPS if name not in ("moving roll", "computed gathers")])
def test_no_load_leaves_its_buffer(name):
    (stage,) = _passes(planned(*_loop(name, (16, 18))))
    for point in itertools.product(*([0, 1, 2, n - 3, n - 2, n - 1] for n in stage.extents)):
        for buffer, offset in (
            x for value in stage.values for x in _offsets(value, dict(zip(e.ATOMS, point, strict=False)))
        ):
            assert 0 <= offset < buffer.size // buffer.dtype.itemsize


@pytest.mark.parametrize("name", STEPS)
def test_stencils_are_right(device, name, monkeypatch):
    monkeypatch.setenv("CUDAEP_SIM_ORDER", "descending" if len(name) % 2 else "ascending")
    model, feeds = _loop(name, (20, 52))
    assert_agrees(
        cudaep.InferenceSession(model, device, "compiled", launch="auto" if device == "cpu" else "grid"), model, feeds
    )


@pytest.mark.parametrize(("name", "shape"), [("reflect", (70,)), ("rolls", (9, 10, 48)), ("with a residual", (33, 35))])
def test_other_ranks_and_odd_widths_are_right(device, name, shape):
    model, feeds = _loop(name, shape)
    assert_agrees(cudaep.InferenceSession(model, device, "compiled"), model, feeds)


@pytest.mark.parametrize("name", ["constant", "computed gathers", "with a residual"])
def test_run_time_sizes_are_right_down_to_one(device, name):
    session = cudaep.InferenceSession(_loop(name, (9, 40), named=True)[0], device, "compiled")
    for shape in [(9, 40), (12, 37), (3, 18), (2, 5), (7, 2), (1, 1)]:
        model, feeds = _loop(name, shape, named=True)
        assert_close(session.run(None, feeds), by_onnxruntime(model, feeds))


def test_the_interior_has_no_selects_and_the_source_does_not_grow_with_the_borders():
    sources = [translated(*_loop("rolls", (40,) * rank)).source for rank in (2, 3)]
    for source in sources:
        interior = source[source.index("if (1 <= i0 && i0 < 39") :].partition("else {")[0]
        assert "omp simd" in interior
        assert not re.search(r"if \(t\d+ <|\?", interior)
    assert sources[0].count("omp simd") == sources[1].count("omp simd")


@pytest.mark.parametrize("name", ["constant", "leapfrog"])
def test_a_trip_on_a_grid_has_one_barrier_and_loads_whole_words(name):
    program = translated(*_loop(name, (512, 512)), "grid")
    (loop,) = program.loops.values()
    assert (loop.trip.stages, loop.trip.grid_barriers) == (1, 1)
    assert len(set(re.findall(r"in\d+ = \*\(Four<float> \*\)", program.source))) >= 3


def test_a_long_map_loads_a_batch_before_it_stores(device):
    model, feeds = _loop("rolls", (50, 100))
    assert "out0[turn] = " in translated(model, feeds, "block").source
    assert_agrees(
        cudaep.InferenceSession(model, device, "compiled", launch="auto" if device == "cpu" else "block"), model, feeds
    )


def _assigned_box(corner):
    """`u[corner : corner + 300] = -u[:300, :300]`, with indices that are built as JAX's are, and too many to fold."""
    text = """(int64 n, float[302,302] x) => (y) {
      y = Loop(n, , x) <body = g (int64 i, bool c, u) => (c, w) {
        down = Expand(column, box)  across = Expand(row, box)  a = Reshape(down, tall)  b = Reshape(across, tall)
        offsets = Concat<axis = 1>(a, b)  points = Add(offsets, corner)
        part = Slice(u, origin, box)  negated = Neg(part)  updates = Reshape(negated, flat)
        w = ScatterND(u, points, updates)
      }>
    }"""
    row = np.arange(300)
    sizes = {"box": [300, 300], "tall": [-1, 1], "flat": [-1], "origin": [0, 0]}
    return parse(text, row=row, column=row[:, None], corner=corner, **sizes), {"n": 2, "x": noise(302, 302)}


@pytest.mark.parametrize("corner", [[1, 2], [-302, 1], [-1, 0]], ids=str)
def test_a_large_assignment_to_a_slice_is_right(corner):
    model, feeds = _assigned_box(corner)
    assert_agrees(cudaep.InferenceSession(model, "cpu", "compiled"), model, feeds)


def test_a_large_assignment_to_a_slice_needs_no_indices():
    (stage,) = _passes(planned(*_assigned_box([1, 2])))
    assert not any(access.indirect for access in [*stage.loads, *stage.targets])


@pytest.mark.parametrize("corner", [[3, 0], [0, -303]], ids=str)
def test_a_large_assignment_beyond_the_tensor_is_an_error(corner):
    model, feeds = _assigned_box(corner)
    assert_fails(
        lambda: cudaep.InferenceSession(model, "cpu", "compiled").run(None, feeds), "out of range", "ScatterND"
    )


def test_a_reduction_has_no_selects_in_any_long_part():
    model = parse("(float[N] x) => (y) { s = Neg(x)  joined = Concat<axis = 0>(x, s, x)  y = ReduceSum(joined) }")
    (stage,) = re.findall(r"OUTLINE float stage_.*?\n}\n", translated(model, {"x": noise(512)}).source, re.DOTALL)
    assert " ? " not in stage
    session = cudaep.InferenceSession(model, "cpu", "compiled")
    for length in (512, 100, 1, 0):
        assert_agrees(session, model, {"x": noise(length)})


def test_leapfrog_overwrites_its_oldest_value(device):
    model, feeds = _loop("leapfrog", (128, 260))
    (stage,) = _passes(planned(model, feeds))
    assert len({access.buffer for access in (*stage.loads, *stage.targets)}) == 2
    assert_agrees(cudaep.InferenceSession(model, device, "compiled"), model, feeds)


def test_stacked_fields_are_one_stage(device):
    model, feeds = stencils.loop(stencils.stacked_fields, (2, 20, 36))
    assert len(_passes(planned(model, feeds))) == 1
    assert_agrees(cudaep.InferenceSession(model, device, "compiled"), model, feeds)


def test_stores_are_apart_only_if_no_two_points_meet():
    buffer, found = e.Buffer("temporary", np.dtype("float32"), None), 0
    for steps, distance in itertools.product(itertools.product([0, 1, 2, 5, 6, 12], repeat=2), range(20)):
        access = e.Access(buffer, steps[0] * e.AXES[0] + steps[1] * e.AXES[1])
        offsets = {steps[0] * i + steps[1] * j for i in range(2) for j in range(3)}
        if fusion._are_apart(access, access._replace(offset=access.offset + distance), (2, 3)):
            assert offsets.isdisjoint(x + distance for x in offsets)
            found += 1
    assert found > 100
