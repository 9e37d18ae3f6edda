"""Opening onnxruntime sessions on the plugin."""

import onnxruntime

import cudaep.ort
from cudaep.ort import _shim

PROVIDER = "CuPyExecutionProvider"


def session_options(alone=True):
    """`alone` forbids the CPU provider any node."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(alone)))
    return options


def plugin(model, device, loop="fused", alone=True, options=None, claim="all", **more):
    options = options or session_options(alone)
    cudaep.ort.register(options)
    providers = [(PROVIDER, {"device": device, "loop": loop, "claim": claim, **more})]
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=False)


def reference(model):
    return onnxruntime.InferenceSession(model.SerializeToString(), session_options(False), ["CPUExecutionProvider"])


def ep_device(name):
    cudaep.ort.register()
    name = "cuda:0" if name == "cuda" else name
    (found,) = [x for x in onnxruntime.get_ep_devices() if x.ep_name == PROVIDER and x.ep_metadata["device"] == name]
    return found


def alive(kind=object):
    """What onnxruntime holds of ours."""
    return [x for x in _shim.live.values() if isinstance(x, kind)]
