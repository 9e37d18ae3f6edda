"""A model's weights are uploaded once, whichever tiers read them, and go when their session does."""

import contextlib
import gc
import weakref

import numpy as np
import pytest

import cudaep
from cudaep._devices import sim
from tests.compiler.support import SMALL_WORKLOADS, assert_close, noise
from tests.session.fixtures import own_registry  # noqa: F401
from tests.session.support import WAYS, parse


@pytest.fixture(autouse=True)
def kernel_that_keeps_a_graph_eager(own_registry):  # noqa: F811
    cudaep.kernel("local", "KeepsTheGraphEager")(lambda device, x: x)


def _both_tiers(weights, product, eager_first):
    """One product in a compiled loop, and the same in the eager graph around it."""
    loop = f"{{0}} = Loop(n, , {{1}}) <body = g (int64 i, bool c, v) => (c, u) {{{{ u = {product}(v, w) }}}}>"
    first, second = f"{{0}} = {product}({{1}}, w)", loop
    first, second = (first, second) if eager_first else (second, first)
    middle = "b = local.KeepsTheGraphEager(a)"
    text = f"(int64 n, x) => (y) {{ {first.format('a', 'x')}  {middle}  {second.format('y', 'b')} }}"
    return parse(text, w=weights)


@pytest.mark.parametrize("eager_first", [True, False])
@pytest.mark.parametrize("product", ["MatMul", "Gemm <transB = 1>"])
@pytest.mark.parametrize("side", [64, 100, 1500], ids=["packed", "padded", "as it lies"])
def test_a_weight_that_both_tiers_use_is_uploaded_once(side, product, eager_first):
    weights, x = noise(side, side) / side**0.5, noise(1, side)
    session = cudaep.InferenceSession(_both_tiers(weights, product, eager_first), "sim", launch="staged")
    matrix, fed = weights.T if "transB" in product else weights, sim.asarray(x)
    assert_close(session.run(None, {"n": 1, "x": fed}), [x @ matrix @ matrix], 1e-3)
    assert session.last_run.bytes_to_device == weights.nbytes
    assert "compiled, in a program of its own" in session.explain()


def test_programs_share_their_weights():
    workload = SMALL_WORKLOADS["gru_cell"]()
    session = cudaep.InferenceSession(workload.model, "sim")
    feeds = {name: sim.asarray(x) for name, x in workload.feeds.items()}
    session.run(None, feeds)
    assert session.last_run.bytes_to_device > 10_000
    assert len(list(session.steps(feeds, every=5))) == 1
    assert session.last_run.bytes_to_device == 0


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def _stopped(session, feeds):
    try:
        session.run(None, feeds, max_trips=1)
    except cudaep.Error:
        return
    raise AssertionError("it was not stopped")


USES = {
    "run": lambda session, feeds: session.run(None, feeds),
    "stopped": _stopped,
    "steps": lambda session, feeds: list(session.steps(feeds)),
    "one step": lambda session, feeds: next(session.steps(feeds)),
    "profile": lambda session, feeds: session.profile(feeds).rows,
    "explain": lambda session, feeds: session.explain(feeds),
}


@pytest.mark.parametrize("way", ["c", "eager on cpu", "eager on sim", "block", "staged"])
@pytest.mark.parametrize("use", USES)
def test_a_dropped_session_frees_its_weights_at_once(way, use, no_collector):
    workload, (device, tier, launch) = SMALL_WORKLOADS["greedy_decoder"](), WAYS[way]
    session = cudaep.InferenceSession(workload.model, device, tier, launch=launch)
    kept = USES[use](session, workload.feeds)
    weights = session._executor.programs._weights
    arrays = [*(x for x in weights.arrays if x.size > 16), *weights._uploaded.values(), *weights._layouts.values()]
    references = [weakref.ref(x if isinstance(x, np.ndarray) else x.base) for x in arrays]
    assert len(references) >= 8
    del session, weights, arrays
    assert [x() for x in references] == [None] * len(references)
    del kept


def test_a_graph_that_does_not_compile_leaves_nothing_that_holds_its_weights(no_collector):
    session = cudaep.InferenceSession(_both_tiers(noise(64, 64), "MatMul", eager_first=False), "cpu")
    session.run(None, {"n": 2, "x": noise(1, 64)})
    (weights,) = map(weakref.ref, session._executor.programs._weights.arrays)
    del session
    assert weights() is None


@pytest.mark.filterwarnings("ignore:cudaep runs eagerly")
@pytest.mark.parametrize("tier", ["auto", "compiled"])
@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_a_compiler_that_fails_leaves_nothing_that_holds_the_weights(compiler, tier, monkeypatch, no_collector):
    monkeypatch.setenv("CC", compiler)
    session = cudaep.InferenceSession(_both_tiers(noise(64, 64), "MatMul", eager_first=False), "cpu", tier)
    with pytest.raises(cudaep.Error, match="compiler") if tier == "compiled" else contextlib.nullcontext():
        session.run(None, {"n": 2, "x": noise(1, 64)})
    (weights,) = map(weakref.ref, session._executor.programs._weights.arrays)
    del session
    assert weights() is None
