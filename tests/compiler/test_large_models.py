"""What a GPU gets for a model without loops whose lengths are known only at run time."""

import re

import numpy as np
import pytest
from onnx import numpy_helper

import cudaep
from cudaep._compiler import Request, TensorSpec, strategies, translate
from cudaep._devices import sim
from cudaep._execution.compiled import staged
from cudaep._graph import load
from tests.compiler.products import Products
from tests.compiler.support import H100, assert_close, noise
from tests.session.support import assert_fails, parse, run


def _on_h100(model, feeds, rows, strategies=H100.strategies):
    """The program for feeds whose first axis has a run-time length, which is typically `rows`."""
    specs = tuple(TensorSpec(x.dtype, ("rows", *x.shape[1:])) for x in feeds.values())
    return translate(load(model).graph, Request(specs, H100._replace(strategies=strategies), (("rows", rows),)))


def _layers(widths):
    products = Products()
    for width in widths:
        products.add("MatMul", noise(1, 512), noise(512, width))
    return products.model, products.feeds


@pytest.mark.parametrize(("typical", "tiled"), [(1, 1), (40, 0)])
def test_a_product_of_a_steps_rows_has_tiles_too(typical, tiled):
    program = _on_h100(*_layers([512]), typical, ("grid",))
    stages = program.source.removeprefix(program.prelude)
    assert (stages.count("scatter_totals<"), stages.count("long long top = (line")) == (1, tiled)
    assert [(x.strategy, x.blocks >= 128) for x in program.code.entries] == [("grid", True)]


@pytest.mark.parametrize("strategy", ["grid", "staged"])
def test_a_matrix_vector_product_has_a_tile_for_every_multiprocessor(strategy):
    source = _on_h100(*_layers([4096]), 1, (strategy,)).source
    assert re.findall(r"tile < (\d+);", source) == ["132"]


def test_a_steps_program_is_right_for_a_prompt():
    products = Products()
    x, codes = noise(37, 64), products.codes(37, 64)
    products.add("MatMul", x, weights := noise(64, 40))
    expected = [x @ weights, products.add_integer_product(codes, products.codes(64, 40, dtype=np.int8))]
    expected.append(products.add_blocks(x, 40))
    session = cudaep.InferenceSession(products.model, "sim", launch="grid")
    with sim.record() as log:
        for rows in (2, 1, 37, 31, 32, 0):
            feeds = {name: feed[:rows] for name, feed in products.feeds.items()}
            assert_close(session.run(None, feeds), [y[:rows] for y in expected])
    assert log.sources[-1].count("long long top = (line") == 3


def test_layers_of_quantised_blocks_add_no_points_at_which_to_stop():
    def stops(layers):
        products = Products()
        for _ in range(layers):
            products.add_blocks(noise(1, 256), 256)
        return _on_h100(products.model, products.feeds, 1).source.count("!grow(") - layers  # Each output has one.

    assert stops(4) == stops(1) == 1


def test_wide_layers_are_not_emitted_for_one_block(monkeypatch):
    emitted, dialect = [], strategies.CudaDialect
    monkeypatch.setattr(strategies, "CudaDialect", lambda *given: emitted.append(given[0]) or dialect(*given))
    _on_h100(*_layers([2048] * 3), 1)
    assert set(emitted) == {"grid"}


def test_too_many_different_stages_for_one_kernel_are_staged(monkeypatch):
    monkeypatch.setattr(strategies, "_LONGEST_SOURCE", 20_000)
    assert _on_h100(*_layers([1024] * 4), 4).strategy == "grid"
    assert _on_h100(*_layers([1024, 1056, 1088, 1120]), 4).strategy == "staged"


def test_a_long_staged_program_is_loaded_from_several_sources(monkeypatch):
    monkeypatch.setattr(staged, "_UNIT_LENGTH", 1)
    model, a, b = parse("(a, b) => (x, y) { x = Neg(a)  y = Abs(b) }"), noise(99), noise(50)
    with sim.record() as log:
        assert_close(run(cudaep.InferenceSession(model, "sim", "compiled", launch="staged"), a=a, b=b), [-a, abs(b)])
    launched = [name for name in log.launches if name.startswith("kernel_")][-2:]
    assert [sum(name in source for name in launched) for source in log.sources[-2:]] == [1, 1]


def test_a_large_product_waits_for_the_checks_before_it_and_reaches_cublas(monkeypatch):
    monkeypatch.setattr(staged, "_TERMS_WORTH_A_WAIT", 1 << 21)
    model = parse("(float[M, 128] x, int64[M] at) => (y) { [pick] rows = Gather(x, at)  y = MatMul(rows, w) }")
    model.graph.initializer.append(numpy_helper.from_array(w := noise(128, 128), "w"))
    session = cudaep.InferenceSession(model, "sim", launch="staged")
    for rows, calls in ((100, None), (130, 1), (100, 0)):
        x, at = noise(rows, 128), np.arange(rows)[::-1]
        with sim.record() as log:
            assert_close(run(session, x=x, at=at), [x[at] @ w])
        assert calls in (None, log.launches.count("cublas.gemm"))
    assert_fails(lambda: run(session, x=noise(130, 128), at=np.arange(130) + 1), "pick' (Gather)")
