"""A workload on each runtime, as a function that returns once the outputs are ready."""

import numpy as np

import cudaep
from cudaep._cli.benchmark import run_and_wait
from cudaep._devices import sim


def placed(feeds, to_device):
    """The trip count stays on the host, where onnxruntime wants it. JAX and PyTorch have it built in."""
    return {name: x if name == "trips" else to_device(x) for name, x in feeds.items()}


class Cudaep:
    """The feeds are on the device beforehand and the outputs stay there, as they do for the peers."""

    def __init__(self, workload, device, tier, launch="auto"):
        self.session = cudaep.InferenceSession(workload.model, device=device, tier=tier, launch=launch)
        self.feeds = workload.feeds
        if self.session.device == "sim":
            self.feeds = placed(workload.feeds, sim.asarray)
        elif self.session.device.startswith("cuda"):
            import cupy

            index = self.session.device.partition(":")[2]
            with cupy.cuda.Device(int(index) if index else None):
                self.feeds = placed(workload.feeds, cupy.asarray)

    def __call__(self):
        return run_and_wait(self.session, self.feeds)


def onnxruntime_session(workload):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(workload.model.SerializeToString(), options, ["CPUExecutionProvider"])


def onnxruntime_on_cpu(workload):
    session = onnxruntime_session(workload)
    return lambda: session.run(None, workload.feeds)


def from_jax(outputs):
    """JAX's outputs in NumPy, with the types of the others'. Its integers have 32 bits."""
    return [np.asarray(x, np.int64 if x.dtype == np.int32 else None) for x in outputs]


def assert_agree(outputs, expected):
    """Integers exactly, and floats to what thousands of trips of float32 rounding allow."""
    for found, wanted in zip(map(cudaep.asnumpy, outputs), expected, strict=True):
        if wanted.dtype.kind == "f":
            # One step of float16 is already 1e-3, and runtimes round to it at different places.
            share = 4e-3 if wanted.dtype == np.float16 else 1e-4
            np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=share * np.abs(wanted).max(), strict=True)
        else:
            np.testing.assert_array_equal(found, wanted, strict=True)
