"""Single operators as onnxruntime's kernels."""

from __future__ import annotations

from ctypes import byref
from typing import Any

import numpy as np

from cudaep import _ops
from cudaep._errors import DeviceError, OperandError, RunError, UnsupportedError
from cudaep._execution.eager.backend import EagerBackend, EagerTensor
from cudaep._graph import load
from cudaep._primitives.backend import using
from cudaep._primitives.location import Location
from cudaep.ort import _kernel_info, _tensors
from cudaep.ort._abi import STRUCTS, Word, api, array
from cudaep.ort._objects import Releasable, implements, live
from cudaep.ort._shim import Kind
from cudaep.ort._targets import GpuTarget, Target
from cudaep.ort._transfer import copy_values

_LARGEST_KNOWN = 64


class OperatorKernel(Releasable):
    """One of cudaep's operators, in the eager tier."""

    layout = STRUCTS["OrtKernelImpl"]

    def __init__(self, target: Target, info: int) -> None:
        graph = load(_kernel_info.model_of(info)).graph
        (self._node,) = graph.nodes
        self._target, self._backend = target, EagerBackend(target.device)
        self._backend.place = Location(self._node.path, self._node.op_type)
        self._backend.draws = live[api.KernelInfo_GetEp(info)].seeds.draws(graph, [self._node.path])
        self._known = self._small_constants(info)
        super().__init__()

    def _small_constants(self, info: int) -> dict[int, EagerTensor]:
        """Axes, shapes and their like, which the host would otherwise wait for in every run."""
        known = {}
        with self._target.working():
            for position in (k for k, value in enumerate(self._node.inputs) if value is not None):
                value = api.KernelInfoGetConstantInput_tensor(info, position, byref(is_constant := Word()))
                if is_constant and (tensor := self._tensor(value)).size <= _LARGEST_KNOWN:
                    known[position] = self._backend.constant(self._backend.to_numpy(tensor).copy())
        return known

    def _tensor(self, value: int) -> Any:
        x = self._target.array(value)
        return self._backend.constant(x) if isinstance(x, np.ndarray) else self._backend.wrap(x)

    @implements("Compute", Kind.WORK)
    def compute(self, context: int) -> None:
        target, backend, node, known = self._target, self._backend, self._node, self._known
        with target.working(target.stream_of(context)), using(backend):
            backend.forget_checks()
            backend.draws = backend.draws.next_run()
            inputs = [
                known[k] if k in known else value and self._tensor(api.KernelContext_GetInput(context, k))
                for k, value in enumerate(node.inputs)
            ]
            operator: Any = _ops.find(node)
            try:
                results = operator(node, inputs)
                for k, (value, result) in enumerate(zip(node.outputs, results, strict=False)):
                    if value is not None and (output := target.output(context, k, result.shape, result.dtype)).size:
                        backend.device.xp.assign(output, ..., backend.on_device(result))
            except (OperandError, UnsupportedError) as error:
                raise RunError(backend.place.explain(str(error))) from error
            backend.settle()


class MemcpyKernel(Releasable):
    layout = STRUCTS["OrtKernelImpl"]

    def __init__(self, target: GpuTarget) -> None:
        self._target = target
        super().__init__()

    @implements("Compute", Kind.WORK)
    def compute(self, context: int) -> None:
        source = api.KernelContext_GetInput(context, 0)
        _, shape = _tensors.type_of(source)
        destination = api.KernelContext_GetOutput(context, 0, array(shape), len(shape))
        copy_values(self._target, [(source, destination)], self._target.stream_of(context))


def create_operator(target: Target, info: int) -> int:
    return OperatorKernel(target, info).address


def create_memcpy(target: Target, info: int) -> int:
    if not isinstance(target, GpuTarget):
        raise DeviceError("the model holds a Memcpy node, but the device is the host")
    return MemcpyKernel(target).address
