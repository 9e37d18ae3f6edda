"""A parameter sweep over Dask workers, each of which runs its share in one program, on a GPU of its own.

    python examples/dask_sweep.py --gpus 0 1     # a worker for each of these GPUs
    python examples/dask_sweep.py --workers 2    # two workers on the CPU

The model iterates the logistic map, x -> r x (1 - x), and gives its Lyapunov exponent: positive where it is chaotic.
`sweep` works with a client of any cluster whose workers each see one GPU and have cudaep installed.
"""

import argparse
import logging
import pickle

import numpy as np
import onnx.parser
from distributed import Client, Nanny, Scheduler, SpecCluster, WorkerPlugin, get_worker

import cudaep

MODEL = """
<ir_version: 10, opset_import: ["": 21]>
lyapunov (double r, double[N] start, int64 trips) => (double exponent) <double one = {1}, double two = {2}> {
  zeros = Sub(start, start)
  [iterate] last, sums = Loop(trips, "", start, zeros) <
    body = step (int64 i, bool go, double[N] x, double[N] sum) => (bool go, double[N] next_x, double[N] next_sum) {
      rest = Sub(one, x)
      rx = Mul(r, x)
      next_x = Mul(rx, rest)
      twice = Mul(two, rx)
      slope = Sub(r, twice)
      size = Abs(slope)
      growth = Log(size)
      next_sum = Add(sum, growth)
    }>
  mean = ReduceMean<keepdims = 0>(sums)
  count = Cast<to = 11>(trips)
  exponent = Div(mean, count)
}"""


class SessionPlugin(WorkerPlugin):
    """Opens the session once on each worker, also on one that joins or restarts later."""

    name = "cudaep-session"

    def __init__(self, session):
        # As bytes, because unpickling opens a device, and the scheduler unpickles plugins too.
        self.pickled = pickle.dumps(session)

    def setup(self, worker):
        self.session = pickle.loads(self.pickled)


def map_on_worker(feeds, over):
    worker = get_worker()
    session = worker.plugins[SessionPlugin.name].session
    return cudaep.asnumpy(session.map(None, feeds, over=[over])), f"{worker.name} ({session.device})"


def sweep(client, session, feeds, over):
    """Share the values of the feed `over` among the workers. For each share: its values, outputs and worker."""
    client.register_plugin(SessionPlugin(session))
    workers = list(client.nthreads())
    shares = np.array_split(feeds[over], min(len(workers), len(feeds[over])))
    # Not pure: Dask would take these feeds for another session's, and give its results.
    futures = [
        client.submit(map_on_worker, feeds | {over: share}, over, workers=worker, allow_other_workers=True, pure=False)
        for worker, share in zip(workers, shares, strict=False)
    ]
    return [(share, *result) for share, result in zip(shares, client.gather(futures), strict=True)]


def local_cluster(gpus):
    """A worker process for each name in `gpus`, which sees only that GPU, or none for "". It listens on loopback."""
    local = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    workers = {
        f"worker-{k}": {
            "cls": Nanny,
            "options": {**local, "nthreads": 1, "silence_logs": logging.WARNING, "env": {"CUDA_VISIBLE_DEVICES": gpu}},
        }
        for k, gpu in enumerate(gpus)
    }
    return SpecCluster(workers, {"cls": Scheduler, "options": {**local, "port": 0}}, silence_logs=logging.WARNING)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", nargs="+", help="indices or UUIDs, as CUDA_VISIBLE_DEVICES takes them")
    parser.add_argument("--workers", type=int, default=2, help="how many workers, without --gpus (default: 2)")
    arguments = parser.parse_args()
    if arguments.workers < 1:
        parser.error("expected at least one worker")

    # On a worker "cuda" is the one GPU that it sees.
    session = cudaep.InferenceSession(onnx.parser.parse_model(MODEL), "cuda" if arguments.gpus else "cpu")
    rates = np.linspace(2.5, 4, 16)
    start = np.random.default_rng(0).uniform(0.1, 0.9, 256)
    with local_cluster(arguments.gpus or [""] * arguments.workers) as cluster, Client(cluster) as client:
        client.wait_for_workers(len(cluster.workers))
        results = sweep(client, session, {"r": rates, "start": start, "trips": 20_000}, over="r")
    for share, (exponents,), worker in results:
        for r, exponent in zip(share, exponents, strict=True):
            print(f"r = {r:.1f}  exponent = {exponent:+.4f}  on {worker}")


if __name__ == "__main__":
    main()
