"""A contender's process: `python -m bench.gpu.worker DEVICE tiny|full SCRATCH CONTENDER`.

It reads orders from its standard input, each a method of `Worker` and a subject, and answers each with one record.
"""

import functools
import gc
import importlib.metadata
import importlib.util
import json
import platform
import re
import sys
import time
import traceback
from pathlib import Path

import numpy as np

from bench.gpu import clocks, contenders, movers, plan, probes
from bench.gpu.measurement import Measurement, Unavailable
from bench.gpu.processes import send
from bench.runners import Cudaep, assert_agree, onnxruntime_on_cpu
from bench.workloads import WORKLOADS, tiny
from cudaep._devices import cache, open_device

_TURN_SECONDS, _MOST_RUNS = 0.08, 200
_PACKAGES = r"cupy.*|cuda.bindings|numpy|onnx|onnx.ir|onnxruntime(.gpu)?|torch|triton|jax|jaxlib|pytest"


def timings(device, call, repeats=1):
    """The seconds of the calls in one turn, by CUDA events. The simulator goes through the motions, and gives none."""
    end = time.monotonic() + _TURN_SECONDS
    times = [device.timed(call) / repeats]
    if device.name == "sim":
        return []
    while time.monotonic() < end and len(times) < _MOST_RUNS:
        times.append(device.timed(call) / repeats)
    # The first ones find the caches and the GPU as another process left them. A call that fills a turn hardly minds.
    return times[(len(times) + 2) // 4 :]


class Worker:
    """One contender, on one subject at a time."""

    def __init__(self, device_name, is_tiny, scratch, who):
        self._device_name, self._is_tiny, self._scratch, self._who = device_name, is_tiny, scratch, who
        self._measurement = None

    @functools.cached_property
    def _device(self):
        """CuPy's pool keeps memory for each stream, so a device for each subject would pile it up."""
        return open_device(self._device_name)

    def obey(self, verb, subject=""):
        try:
            return {"status": "ok", **(getattr(self, verb)(*[subject] * bool(subject)) or {})}
        except Unavailable as error:
            return {"status": "unavailable", "detail": str(error)}
        except Exception as error:
            detail = f"{type(error).__name__}: {str(error).strip()[:1500]}"
            return {"status": "failed", "detail": detail, "traceback": traceback.format_exc()[-4000:]}

    def describe(self):
        found = {x.name: x.version for x in importlib.metadata.distributions() if re.fullmatch(_PACKAGES, x.name or "")}
        properties = self._device.properties
        return {
            "model": properties.model,
            "identity": properties.identity,
            "build": cache.build_id(),
            "versions": {"python": platform.python_version(), **dict(sorted(found.items()))},
        }

    def prepare(self, subject):
        device = self._device
        if subject in movers.CASES:
            self._measurement = movers.prepare(device, subject, self._who, self._is_tiny)
        elif subject in probes.KERNELS:
            self._measurement = probes.prepare(device, subject, self._is_tiny)
        else:
            self._measurement = self._loop(subject, *plan.LOOPS[subject])

    def check(self):
        with self._measurement.context():
            self._measurement.check()

    def time(self):
        """A loop's events lie on a stream that no contender uses, and each waits for its own, so all are alike."""
        measurement, start = self._measurement, time.monotonic()
        with measurement.context():
            times = timings(self._device, measurement.run, measurement.repeats)
        return {"times": times, "spent": time.monotonic() - start, "clocks": clocks.read(self._device)}

    def finish(self):
        self.check()
        facts, self._measurement = self._measurement.facts(), None
        gc.collect()  # Now, and not while the next subject is timed.
        return facts

    def _workload(self, name, arguments):
        return tiny(name) if self._is_tiny else WORKLOADS[name](**arguments)

    def _loop(self, subject, name, arguments):
        workload = self._workload(name, arguments)
        contender = contenders.prepare(self._who, name, workload, self._device.name)

        @functools.cache
        def expected():
            # onnxruntime would take minutes over the map, whose outputs are those of its twin.
            return self._expected(subject, self._workload("ode_vmap", arguments) if name == "ode_map" else workload)

        def check():
            assert_agree(contender.to_host(contender.run()), expected())

        return Measurement(contender.run, check, contender.facts)

    def _expected(self, subject, workload):
        """From the CPU, once for all the workers."""
        path = self._scratch / f"{subject}.npz"
        if not path.exists():
            has_oracle = importlib.util.find_spec("onnxruntime") is not None
            run = onnxruntime_on_cpu(workload) if has_oracle else Cudaep(workload, "cpu", "eager")
            partial = path.with_suffix(".partial.npz")
            np.savez(partial, *run())
            partial.replace(path)
        with np.load(path) as stored:
            return list(stored.values())


def main(device_name, sizes, scratch, who):
    worker = Worker(device_name, sizes == "tiny", Path(scratch), who)
    for line in sys.stdin:
        send(**worker.obey(*json.loads(line)))


if __name__ == "__main__":
    main(*sys.argv[1:])
