"""The sessions of onnxruntime that `cudaep bench` compares with."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from cudaep._dtypes import HostArray
from cudaep._errors import Error
from cudaep._graph.loader import BINARY, format_of
from cudaep._session.compatibility import CPU, CUDA

_FATAL_ONLY = 4


class Peer:
    """A model in onnxruntime, on some providers and a number of threads. 0 threads are its default."""

    def __init__(self, onnxruntime: Any, model: Path, name: str, threads: int, providers: list[Any]) -> None:
        self.name = f"onnxruntime ({name})"
        self._onnxruntime, self._model, self._threads, self._providers = onnxruntime, model, threads, providers

    def open(self, constants: Mapping[str, HostArray] | None = None) -> Any:
        """A new session, in which some constants of the main graph may have other values."""
        onnxruntime, path = self._onnxruntime, self._model
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, self._threads
        values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in (constants or {}).items()}
        for name, value in values.items():
            options.add_initializer(name, value)
        # onnxruntime reads no text format.
        model = str(path) if format_of(path) == BINARY else onnx.load(path).SerializeToString()
        try:
            session = onnxruntime.InferenceSession(model, options, self._providers)
        except Exception as error:  # Its exceptions have no common base.
            raise self._refusal(error) from None
        session.kept_alive = values  # It borrows their memory.
        return session

    def is_as_named(self, session: Any) -> bool:
        """Without its CUDA libraries, onnxruntime moves to the CPU by itself."""
        return self._providers == [CPU] or CUDA in session.get_providers()

    def run(self, session: Any, feeds: Mapping[str, Any], timeout: float | None = None) -> dict[str, Any]:
        """The outputs by name."""
        options = self._onnxruntime.RunOptions()
        options.log_severity_level = _FATAL_ONLY
        timer = threading.Timer(timeout or 0, setattr, (options, "terminate", True))
        try:
            if timeout is not None:
                timer.start()
            outputs = session.run(None, feeds, options)
        except Exception as error:
            raise self._refusal(error) from None
        finally:
            timer.cancel()
        return dict(zip([x.name for x in session.get_outputs()], outputs, strict=True))

    def _refusal(self, error: Exception) -> Error:
        return Error(f"cudaep runs the model, but {self.name} does not: {error}")


def peers(onnxruntime: Any, model: Path, device: str) -> list[Peer]:
    """Those for a session on `device`. Small loops are often fastest on one thread, so that is always among them."""
    setups: list[tuple[str, int, list[Any]]] = [("CPU, 1 thread", 1, [CPU]), ("CPU, default threads", 0, [CPU])]
    kind, _, index = device.partition(":")
    if kind == "cuda" and CUDA in onnxruntime.get_available_providers():
        setups.append(("CUDA", 0, [(CUDA, {"device_id": index or "0", "use_tf32": "0"}), CPU]))
    return [Peer(onnxruntime, model, *setup) for setup in setups]
