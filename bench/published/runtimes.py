"""The two runtimes behind one interface. Each is imported on demand, so that a process holds only one."""


class Session:
    """A model as a function from NumPy arrays by name to the same. Feeds that it has no input for are left out."""

    def __init__(self, session, to_host=list):
        self._session, self._to_host = session, to_host
        self._outputs = [output.name for output in session.get_outputs()]
        self.shapes = {value.name: value.shape for value in session.get_inputs()}

    def __call__(self, feeds):
        outputs = self._session.run(None, {name: feeds[name] for name in self.shapes})
        return dict(zip(self._outputs, self._to_host(outputs), strict=True))


def cudaep_on(device):
    """A function from a path to a `Session`. The fallback is off, or part of the time could be onnxruntime's."""
    import cudaep

    to_host = list if device == "cpu" else cudaep.asnumpy
    if device != "cpu":
        import cupy  # noqa: F401  An import, which would otherwise be timed.
    return lambda path: Session(cudaep.InferenceSession(path, device, fallback=False), to_host)


def onnxruntime_on(device):
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    provider, options = "CPUExecutionProvider", {}
    if device != "cpu":
        onnxruntime.preload_dlls()
        # cudaep's float32 products keep all their bits, and the results have to agree.
        provider, options = "CUDAExecutionProvider", {"device_id": device.partition(":")[2] or "0", "use_tf32": "0"}

    def load(path):
        session = onnxruntime.InferenceSession(path, providers=[(provider, options)])
        if provider not in session.get_providers():
            raise RuntimeError(f"onnxruntime cannot use {provider}; install cudaep's cuda13 extra")
        return Session(session)

    return load
