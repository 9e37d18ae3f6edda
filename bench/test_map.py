"""A parameter sweep by `session.map`, beside a Python loop of `run`."""

import numpy as np
import pytest

import cudaep
from bench.runners import onnxruntime_session
from bench.workloads import WORKLOADS

pytestmark = pytest.mark.benchmark(max_time=0.5, min_rounds=3)

OURS, RIVALS = "`map`", ("A loop of `run`",)

# The workload's arguments, the feed that is swept, and the instances.
SWEEPS = {
    "scalar_ode": ({"trips": 1000}, "angle", 2000),
    "heat_stencil": ({"trips": 50, "size": 16}, "start", 2000),
    "gru_cell": ({"trips": 50, "size": 32}, "h0", 2000),
}


def one_by_one(session, feeds, swept):
    instances = [cudaep.asnumpy(session.run(None, feeds | {swept: np.asarray(x)})) for x in feeds[swept]]
    return [np.stack(outputs) for outputs in zip(*instances, strict=True)]


@pytest.mark.parametrize("column", [OURS, *RIVALS], ids=["map", "run"])
@pytest.mark.parametrize("name", SWEEPS)
def test_sweep(measure, device, name, column):
    """Both ways start from NumPy's arrays and end with them."""
    arguments, swept, count = SWEEPS[name]
    workload = WORKLOADS[name](**arguments)
    shape = (count, *workload.feeds[swept].shape)
    feeds = workload.feeds | {swept: np.random.default_rng(0).uniform(0.5, 1.5, shape).astype(np.float32)}
    session = cudaep.InferenceSession(workload.model, device, "compiled")

    def run():
        return (
            cudaep.asnumpy(session.map(None, feeds, over=[swept]))
            if column == OURS
            else one_by_one(session, feeds, swept)
        )

    measure(f"{name} x {count:,}", run, one_by_one(onnxruntime_session(workload), feeds, swept), column)
