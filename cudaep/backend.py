"""ONNX's backend interface. Pass this module wherever an `onnx.backend.base.Backend` is wanted.

A device is "CPU", "CUDA" or "CUDA:N", as ONNX spells them, or any that `InferenceSession` takes. Outputs are NumPy
arrays on every device. The options `tier`, `launch`, `fallback`, `memory_limit` and `seed` go to the session. As the
interface asks, options meant for others, such as a test's tolerances, are ignored.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

from cudaep._devices import asnumpy, open_device
from cudaep._errors import DeviceError, FeedError
from cudaep._graph import ModelLike
from cudaep._session import InferenceSession
from cudaep._session.arguments import whole_number

__all__ = ["prepare", "run_model", "run_node", "supports_device"]

_SESSION_OPTIONS = ("tier", "launch", "fallback", "memory_limit", "seed")


class _Prepared(BackendRep):
    """A session behind ONNX's backend interface."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs = [x.name for x in session.get_inputs()]
        self._outputs = namedtupledict("Outputs", [x.name for x in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self._outputs(*asnumpy(self._session.run(None, _named(inputs, self._inputs))))


def prepare(model: ModelLike, device: str = "CPU", **options: Any) -> BackendRep:
    """The model, ready to `run` on a list of its inputs in order, a dict of them, or its only input.

    The outputs come as a tuple, which a name can index too.
    """
    chosen = {name: options[name] for name in _SESSION_OPTIONS if name in options}
    return _Prepared(InferenceSession(model, _device_name(device), **chosen))


def run_model(model: ModelLike, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    """The outputs of one run of a model that is prepared for it."""
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Sequence[Any] | None = None, **options: Any
) -> tuple[Any, ...]:
    """Run one node on a value for each input that it names, at the option `opset_version` or else the newest.

    A sequence is a list of arrays. `outputs_info` is not needed.
    """
    if not isinstance(node, onnx.NodeProto):
        raise FeedError(f"expected node to be an onnx.NodeProto, found {type(node).__name__}")
    names = [name for name in node.input if name]
    feeds = _named(inputs, names)
    if feeds.keys() != set(names):
        raise FeedError(f"expected a value for each of the inputs {names}, found {list(feeds)}")
    declared = [onnx.ValueInfoProto(name=name, type=_type_of(name, feed)) for name, feed in feeds.items()]
    graph = helper.make_graph([node], "node", declared, [onnx.ValueInfoProto(name=x) for x in node.output if x])
    opsets = {domain: newest for domain, (_, newest) in onnx.defs.C.schema_version_map().items()}
    domain = "" if node.domain == "ai.onnx" else node.domain
    version = options.get("opset_version")
    opsets[domain] = opsets.get(domain, 1) if version is None else whole_number("opset_version", version, 1)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()])
    return run_model(model, feeds, device, **options)


def supports_device(device: str) -> bool:
    """Whether the device can be used on this machine."""
    try:
        open_device(_device_name(device))
    except DeviceError:
        return False
    return True


def _device_name(device: str) -> str:
    return device.lower() if isinstance(device, str) else device


def _named(inputs: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    listed = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(listed) != len(names):
        raise FeedError(f"expected a value for each of the inputs {list(names)}, found {len(listed)}")
    return dict(zip(names, listed, strict=True))


def _type_of(name: str, feed: Any) -> onnx.TypeProto:
    if feed is None:
        return helper.make_optional_type_proto(onnx.TypeProto())
    if isinstance(feed, list) and all(hasattr(item, "dtype") for item in feed):
        return helper.make_sequence_type_proto(_type_of(name, feed[0]) if feed else onnx.TypeProto())
    try:
        dtype = feed.dtype if isinstance(getattr(feed, "dtype", None), np.dtype) else np.asarray(asnumpy(feed)).dtype
        code = (
            onnx.TensorProto.STRING if dtype.kind in "SU" else helper.np_dtype_to_tensor_dtype(dtype.newbyteorder("="))
        )
    except (TypeError, ValueError) as error:
        raise FeedError(f"the input '{name}' has no ONNX type: {error}") from None
    return helper.make_tensor_type_proto(code, None)
