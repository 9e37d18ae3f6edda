"""The cost of a call through the onnxruntime plugin, beside a session's and that of onnxruntime's CPU provider."""

import pytest

import cudaep
from bench.runners import Cudaep, onnxruntime_on_cpu
from bench.workloads import WORKLOADS

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.benchmark(max_time=0.5, min_rounds=3)

OURS, RIVALS = "Plugin", ("onnxruntime",)


def through_plugin(workload, device):
    cudaep.ort.register()
    providers = [("CuPyExecutionProvider", {"device": device, "claim": "all"})]
    session = onnxruntime.InferenceSession(workload.model.SerializeToString(), providers=providers)
    return lambda: session.run(None, workload.feeds)


RUNNERS = {
    OURS: through_plugin,
    "Session": lambda workload, device: Cudaep(workload, device, "compiled"),
    "onnxruntime": lambda workload, device: onnxruntime_on_cpu(workload),
}


@pytest.mark.parametrize("column", RUNNERS)
@pytest.mark.parametrize("name", ["one_trip", "while_solver", "gru_cell"])
def test_call(measure, device, name, column):
    workload = WORKLOADS[name]()
    measure(name, RUNNERS[column](workload, device), onnxruntime_on_cpu(workload)(), column)
