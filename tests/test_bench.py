"""The benchmarks' workloads, small. What is measured has to be right."""

import functools

import numpy as np
import onnx
import pytest

import cudaep
from bench import cupy_peer
from bench.gpu import contenders
from bench.runners import Cudaep, assert_agree, onnxruntime_on_cpu
from bench.workloads import ENSEMBLES, TIMED_ON_A_GPU, WIDE, WORKLOADS, tiny
from cudaep._compiler import Machine, Request, TensorSpec, translate
from cudaep._devices import open_device
from cudaep._graph import load
from tests.devices.ptxas import assert_fits

TRIPS = 12
RESIZED = ("wide_selective_scan", "batched_gru", "wide_decoder", "large_stencil", "huge_stencil")
"""These differ from another workload only in their sizes."""


@functools.cache
def expected(name):
    return onnxruntime_on_cpu(tiny(name, TRIPS))()


@pytest.mark.parametrize("tier", ["eager", "compiled"])
@pytest.mark.parametrize("name", [name for name in WORKLOADS if name not in RESIZED])
def test_workload_agrees_with_onnxruntime(device, name, tier):
    workload = tiny(name, TRIPS)
    onnx.checker.check_model(workload.model)
    run = Cudaep(workload, device, tier)
    assert_agree(run(), expected(name))
    assert name in ENSEMBLES or run.session.last_run.trips == TRIPS


def test_the_two_forms_of_the_ensemble_agree_and_its_rows_stop_at_different_trips():
    assert_agree(expected("ode_map"), expected("ode_vmap"))
    run = Cudaep(tiny("ode_vmap", TRIPS), "cpu", "eager")
    _, mean_steps = run()
    assert 1 < mean_steps < run.session.last_run.trips - 1


PEERS = ("jax", "jax_unrolled", "jax_associative", "torch_eager", "cudnn", "onnxruntime")
"""Those that need no GPU, but for `torch.compile`, which takes seconds over each. A rehearsal on `sim` checks that."""


@pytest.mark.parametrize(
    ("name", "peer"),
    [(name, peer) for name in TIMED_ON_A_GPU for peer in contenders.of(name) if peer in PEERS and name not in RESIZED],
)
def test_a_peer_computes_the_same(name, peer, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # Or JAX would take most of a GPU's memory from the other tests.
    pytest.importorskip("torch" if peer == "cudnn" else peer.partition("_")[0])
    contender = contenders.prepare(peer, name, tiny(name, TRIPS), "sim")
    for _ in range(2):
        assert_agree(contender.to_host(contender.run()), expected(name))


@pytest.mark.parametrize("library", ["jax", "torch"])
def test_every_timed_workload_has_its_peer(library):
    pytest.importorskip(library)
    assert set(TIMED_ON_A_GPU) <= set(vars(pytest.importorskip(f"bench.{library}_peers")))


def test_the_handwritten_kernel_computes_the_same():
    assert_fits(cupy_peer.SOURCE, ["sm_90"], max_spill_bytes=0)
    workload, device = WORKLOADS["ode_vmap"](size=300), open_device("sim")
    starts, mus = workload.feeds.values()
    with device.activate():
        arrays = [device.upload(x) for x in (starts, mus, 0 * starts, 0 * mus)]
        (kernel,) = device.load_kernels(cupy_peer.SOURCE, ["solve"])
        kernel(2, (*(np.uintp(device.address(x)) for x in arrays), *cupy_peer.scalars(workload)))
        ends, counts = cudaep.asnumpy(arrays[2:])
    assert_agree([ends, np.asarray(counts.mean())], onnxruntime_on_cpu(workload)())


@pytest.mark.parametrize("name", WIDE)
def test_the_kernels_of_a_wide_workload_spill_nothing(name):
    """With the state at the size that is timed, under each strategy that is timed, and for an H100."""
    workload = WORKLOADS[name]()
    graph, specs = load(workload.model).graph, tuple(TensorSpec(x.dtype, x.shape) for x in workload.feeds.values())
    forced = [(launch,) for launch in contenders.of(name) if launch in contenders.FORCED]
    for strategies in (*forced, contenders.FORCED):
        assert_fits(translate(graph, Request(specs, Machine(strategies, 132))).source, ["sm_90"], max_spill_bytes=0)


@pytest.mark.parametrize("wrong", [[1.0, 2.01], [1.0, np.nan], [[1.0, 2.0]], np.float32([1, 2])])
def test_a_wrong_result_is_not_accepted(wrong):
    with pytest.raises(AssertionError):
        assert_agree([np.asarray(wrong)], [np.array([1.0, 2.0])])


def test_halves_may_differ_by_their_rounding_and_no_more():
    assert_agree([np.float16([1, 0.502])], [np.float16([1, 0.5])])
    with pytest.raises(AssertionError):
        assert_agree([np.float16([1, 0.51])], [np.float16([1, 0.5])])
