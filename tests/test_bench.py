"""The benchmarks' workloads, small. What is measured has to be right."""

import numpy as np
import onnx
import pytest

from bench.gpu import contenders
from bench.runners import Cudaep, assert_agree, onnxruntime_on_cpu
from bench.workloads import ENSEMBLES, SMALL_BODIES, WORKLOADS, tiny

TRIPS = 12


@pytest.mark.parametrize("tier", ["eager", "compiled"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_agrees_with_onnxruntime(device, name, tier):
    workload = tiny(name, TRIPS)
    onnx.checker.check_model(workload.model)
    run = Cudaep(workload, device, tier)
    assert_agree(run(), onnxruntime_on_cpu(workload)())
    assert name in ENSEMBLES or run.session.last_run.trips == TRIPS


@pytest.mark.parametrize("name", (*SMALL_BODIES, "wide_gru", "large_stencil"))
@pytest.mark.parametrize(("peer", "module"), [("jax", "jax"), ("torch_eager", "torch"), ("onnxruntime", "onnxruntime")])
def test_a_peer_computes_the_same(name, peer, module, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # Or JAX would take most of a GPU's memory from the other tests.
    pytest.importorskip(module)
    workload = tiny(name, TRIPS)
    contender, expected = contenders.prepare(peer, name, workload, "sim"), Cudaep(workload, "cpu", "eager")()
    for _ in range(2):
        assert_agree(contender.to_host(contender.run()), expected)


@pytest.mark.parametrize("wrong", [[1.0, 2.01], [1.0, np.nan], [[1.0, 2.0]], np.float32([1, 2])])
def test_a_wrong_result_is_not_accepted(wrong):
    with pytest.raises(AssertionError):
        assert_agree([np.asarray(wrong)], [np.array([1.0, 2.0])])
