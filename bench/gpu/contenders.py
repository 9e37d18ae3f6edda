"""Each way to run a workload. Beside the simulator the peers run on the CPU, which checks their arithmetic."""

import dataclasses
import importlib.util
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import cudaep
from bench import cupy_peer
from bench.gpu.measurement import Unavailable
from bench.runners import Cudaep, from_jax, placed
from bench.workloads import ENSEMBLES, LARGE_BODIES

FORCED = ("block", "grid", "staged")
_JAX = ("jax", "jax_unrolled", "jax_graphs", "jax_associative")
_TORCH = ("torch_eager", "torch_graphs", "torch_compile", "cudnn")
PEERS = (*_JAX, *_TORCH, "handwritten", "onnxruntime")
NAMES = ("auto", *FORCED, "eager", *PEERS)

_ONLY_FOR = {
    "jax_associative": ("selective_scan", "wide_selective_scan"),
    "cudnn": ("gru_cell", "batched_gru", "wide_gru"),
    "handwritten": ENSEMBLES,
}
# A run of these would take from seconds to an hour.
_NOT_FOR = {"block": LARGE_BODIES, "eager": ("ode_map",), "onnxruntime": ("ode_map",)}

_STRATEGIES = {"one persistent block": "block", "cooperative grid": "grid", "stage by stage": "staged"}


class Contender(NamedTuple):
    run: Callable
    """Returns once the outputs are ready on the device."""
    to_host: Callable
    facts: Callable = dict


def of(name):
    """The contenders of a workload."""
    return tuple(who for who in NAMES if name in _ONLY_FOR.get(who, [name]) and name not in _NOT_FOR.get(who, []))


def prepare(who, name, workload, device):
    on_gpu = device != "sim"
    if who in _JAX:
        return _jax(who, name, workload, on_gpu)
    if who in _TORCH:
        return _torch(who, name, workload, on_gpu)
    if who == "handwritten":
        return _handwritten(workload, on_gpu)
    if who == "onnxruntime":
        return _onnxruntime(workload, on_gpu)
    run = Cudaep(workload, device, "eager") if who == "eager" else Cudaep(workload, device, "compiled", who)
    run.session.explain(run.feeds)  # This compiles, while the others prepare.

    def facts():
        explanation = run.session.explain()
        strategies = [strategy for words, strategy in _STRATEGIES.items() if words in explanation]
        return {"strategy": "+".join(strategies) or "eager", **dataclasses.asdict(run.session.last_run)}

    return Contender(run, cudaep.asnumpy, facts)


def _require(module):
    if importlib.util.find_spec(module) is None:
        raise Unavailable(f"{module} is not installed")
    return importlib.import_module(module)


def _require_gpu(on_gpu):
    if not on_gpu:
        raise Unavailable("it needs a GPU")


def _jax(who, name, workload, on_gpu):
    if who == "jax_graphs":
        _require_gpu(on_gpu)
        # By default XLA makes a CUDA graph of a loop's body, and not of the loop. It reads this when it starts.
        flags = os.environ.get("XLA_FLAGS", "").split()
        os.environ["XLA_FLAGS"] = " ".join(dict.fromkeys([*flags, "--xla_gpu_enable_command_buffer=+WHILE"]))
    if not on_gpu:
        os.environ["JAX_PLATFORMS"] = "cpu"
    if _require("jax").default_backend() != "gpu" and on_gpu:
        raise Unavailable("this JAX sees no GPU")
    from bench.jax_peers import UNROLL, compile_peer

    function, unroll = "associative_scan" if who == "jax_associative" else name, 1 if who == "jax" else UNROLL
    return Contender(compile_peer(function, workload, "gpu" if on_gpu else "cpu", unroll), from_jax)


def _torch(who, name, workload, on_gpu):
    if who == "torch_graphs":
        _require_gpu(on_gpu)
    torch = _require("torch")
    if on_gpu and not torch.cuda.is_available():
        raise Unavailable("this PyTorch sees no GPU")
    from bench.torch_peers import compile_peer

    function, device = "library_gru" if who == "cudnn" else name, "cuda" if on_gpu else "cpu"
    run = compile_peer(function, workload, device, who == "torch_compile", graphs=on_gpu and who != "torch_eager")
    return Contender(run, lambda outputs: [x.cpu().numpy() for x in outputs])


def _handwritten(workload, on_gpu):
    _require_gpu(on_gpu)
    return Contender(cupy_peer.compile_peer(workload), lambda outputs: [x.get() for x in outputs])


def _onnxruntime(workload, on_gpu):
    onnxruntime = _require("onnxruntime")
    where, provider = ("cuda", "CUDAExecutionProvider") if on_gpu else ("cpu", "CPUExecutionProvider")
    if provider not in onnxruntime.get_available_providers():
        raise Unavailable("this onnxruntime has no CUDA provider, which comes with onnxruntime-gpu")
    if on_gpu:
        onnxruntime.preload_dlls()  # It does not look in NVIDIA's wheels by itself.
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # TF32 would round a product's operands to fewer bits than the others use.
    providers = [(provider, {"use_tf32": "0"} if on_gpu else {})]
    session = onnxruntime.InferenceSession(workload.model.SerializeToString(), options, providers)
    if provider not in session.get_providers():
        raise Unavailable("onnxruntime could not start its CUDA provider")
    session.disable_fallback()
    binding = session.io_binding()
    feeds = placed(workload.feeds, lambda x: onnxruntime.OrtValue.ortvalue_from_numpy(x, where, 0))
    names = [output.name for output in session.get_outputs()]

    def run():
        # Binding may copy a feed, which belongs to the run, and an output that stays bound would be reused.
        for name, x in feeds.items():
            (binding.bind_cpu_input if isinstance(x, np.ndarray) else binding.bind_ortvalue_input)(name, x)
        for name in names:
            binding.bind_output(name, where)
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()

    return Contender(run, lambda _: binding.copy_outputs_to_cpu())
