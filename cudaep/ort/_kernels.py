"""The kernels that onnxruntime may look up, and their registry.

Single operators run in the eager tier. Loop, If and Scan are onnxruntime's own kernels, which move device memory
through cudaep's helper.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from ctypes import byref
from typing import Any

import numpy as np
import onnx

from cudaep import _ops
from cudaep._dtypes import BOOL, INT64, SUPPORTED, DType, describe
from cudaep._errors import DeviceError, OperandError, RunError, UnsupportedError
from cudaep._execution import RunLock
from cudaep._execution.eager.backend import EagerBackend, EagerTensor
from cudaep._graph import load
from cudaep._primitives.backend import using
from cudaep._primitives.guards import Location
from cudaep.ort._abi import (
    CODES,
    CPU_INPUT,
    CPU_OUTPUT,
    DEFAULT_MEMORY,
    STRUCTS,
    Word,
    api,
    array,
    put,
    tensor_type,
    words,
)
from cudaep.ort._graphs import kernel_model, kernel_name, kernel_operator
from cudaep.ort._memory import copy_values
from cudaep.ort._options import PROVIDER
from cudaep.ort._shim import CallbackKind, Releasable, check_interrupt, implements, live, logger, shim
from cudaep.ort._targets import EpTarget, GpuTarget

_LARGEST_KNOWN = 64
"""The most elements of a constant input that a kernel keeps on the host."""

OPSETS = {
    "Loop": (1, 11, 13, 16, 19, 21, 23, 24, 25),
    "If": (1, 11, 13, 16, 19, 21, 23, 24, 25),
    "Scan": (9, 11, 16, 19, 21, 23, 24, 25),
}
"""The versions that onnxruntime's control-flow kernels are known to implement."""

# A range that ended at INT_MAX would match only its start.
_LAST_OPSET = 999

Create = Callable[[EpTarget, int], int]
"""A function that makes an OrtKernelImpl from a target and an OrtKernelInfo."""


class OperatorKernel(Releasable):
    """One of cudaep's operators, in the eager tier."""

    layout = STRUCTS["OrtKernelImpl"]

    def __init__(self, target: EpTarget, info: int) -> None:
        graph = load(kernel_model(info)).graph
        (self._node,) = graph.nodes
        provider = live[api.KernelInfo_GetEp(info)]
        self._poll: Callable[[], object] = bool
        if provider.timeout.seconds is not None:
            self._poll = functools.partial(provider.timeout.run, RunLock(target.device))
        self._target, self._backend = target, EagerBackend(target.device, poll=self._poll)
        self._backend.place = Location(self._node.path, self._node.op_type)
        self._seeds, self._runs = provider.seeding.seeds(graph, [self._node.path]), 0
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

    @implements("Compute", CallbackKind.WORK)
    def compute(self, context: int) -> None:
        target, backend, node, known = self._target, self._backend, self._node, self._known
        with target.working(target.stream_of(context)), using(backend), np.errstate(all="ignore"):
            backend.forget_checks()
            self._poll()
            if self._seeds.nodes:
                self._runs += 1
                backend.draws = self._seeds.draws(self._runs)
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
                raise backend.place.error(str(error)) from error
            backend.settle()


class MemcpyKernel(Releasable):
    """A MemcpyFromHost or MemcpyToHost node."""

    layout = STRUCTS["OrtKernelImpl"]

    def __init__(self, target: GpuTarget) -> None:
        self._target = target
        super().__init__()

    @implements("Compute", CallbackKind.WORK)
    def compute(self, context: int) -> None:
        source = api.KernelContext_GetInput(context, 0)
        _, shape = tensor_type(source)
        destination = api.KernelContext_GetOutput(context, 0, array(shape), len(shape))
        copy_values(self._target, [(source, destination)], self._target.stream_of(context))


def _create_operator(target: EpTarget, info: int) -> int:
    return OperatorKernel(target, info).address


def _create_memcpy(target: EpTarget, info: int) -> int:
    if not isinstance(target, GpuTarget):
        raise DeviceError("the model holds a Memcpy node, but the device is the host")
    return MemcpyKernel(target).address


class _KernelHelper(Releasable):
    """The plugin's part of one of onnxruntime's control-flow kernels."""

    def __init__(self, target: EpTarget, name: str) -> None:
        self._target, self._name = target, name
        super().__init__()


class LoopHelper(_KernelHelper):
    """An OrtLoopKernelHelper, which stacks a scan output's values on the device."""

    layout = STRUCTS["OrtLoopKernelHelper"]

    @implements("ConcatOutput", CallbackKind.WORK)
    def concat_output(self, stream: int, values: int, count: int, output: int, nbytes: int) -> None:
        """Stack the trips' values. onnxruntime sizes the buffer by the first, and checks none of the others."""
        pointers = words(values, count)
        dtype, shape = first = tensor_type(pointers[0])
        for trip, found in enumerate(map(tensor_type, pointers)):
            if found != first:
                raise RunError(
                    f"node '{self._name}' (Loop), trip {trip}: a scan output was {describe(*first)} on earlier trips "
                    f"but is {describe(*found)}; it must keep its shape"
                )
        if (needed := count * math.prod(shape) * dtype.itemsize) != nbytes:
            raise RunError(
                f"node '{self._name}' (Loop): {count} values of {describe(*first)} need {needed} bytes, "
                f"but onnxruntime's buffer has {nbytes}"
            )
        target = self._target
        with target.working(stream) as device:
            parts = [target.resident(pointer) for pointer in pointers]
            device.helper.concat_output(parts, target.view(output, (count, *shape), dtype))


class ScanHelper(_KernelHelper):
    """An OrtScanKernelHelper, which transposes on the device."""

    layout = STRUCTS["OrtScanKernelHelper"]

    @implements("Transpose", CallbackKind.WORK)
    def transpose(self, permutation: int, rank: int, source: int, stream: int, output: int) -> None:
        target = self._target
        with target.working(stream and api.SyncStream_GetHandle(stream)) as device:
            device.helper.transpose(target.resident(source), words(permutation, rank), target.array(output))


def _create_control_flow(target: EpTarget, info: int) -> int:
    op_type, opset = kernel_operator(info)
    name = kernel_name(info)
    if opset not in OPSETS[op_type]:  # onnxruntime would make its kernel for any.
        raise UnsupportedError(
            f"node '{name}': {op_type} of opset {opset} has no kernel; the last that has is {OPSETS[op_type][-1]}"
        )
    logger.debug("%s '%s' comes from Create%sKernel", op_type, name, op_type)
    if op_type == "If":
        return api.CreateIfKernel(info)
    helper = (LoopHelper if op_type == "Loop" else ScanHelper)(target, name)
    try:
        return (api.CreateLoopKernel if op_type == "Loop" else api.CreateScanKernel)(info, helper.address)
    except Exception:  # Only a kernel that was made releases its helper.
        helper.release()
        raise


@functools.cache
def kernel_registry(loop: str) -> int:
    """The OrtKernelRegistry for a value of the option `loop`. onnxruntime copies it for each session."""
    registry = api.CreateKernelRegistry()
    add = functools.partial(_add_kernel, registry)
    # Without these, what a CPU node makes would reach a fused node as a host pointer.
    add("MemcpyFromHost", _create_memcpy, inputs=[CPU_INPUT])
    add("MemcpyToHost", _create_memcpy, outputs=[CPU_OUTPUT])
    if loop == "fused":
        return registry
    for op_type in {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain} - {*OPSETS}:
        add(op_type, _create_operator)
    create = _create_control_flow
    for opsets in _ranges("Loop"):
        types = {"I": [INT64], "B": [BOOL], "V": SUPPORTED}
        add("Loop", create, opsets, [CPU_INPUT, CPU_INPUT, DEFAULT_MEMORY], [DEFAULT_MEMORY], types)
    for opsets in _ranges("If"):
        add("If", create, opsets, [CPU_INPUT], [DEFAULT_MEMORY], {"B": [BOOL], "V": SUPPORTED})
    for opsets in _ranges("Scan"):
        add("Scan", create, opsets, types={"V": SUPPORTED})
    return registry


def _ranges(op_type: str) -> list[tuple[int, int]]:
    """The opsets of each version of an operator. The last takes in those to come, for its creation to refuse."""
    starts = OPSETS[op_type]
    return list(zip(starts, [*(start - 1 for start in starts[1:]), _LAST_OPSET], strict=True))


def _add_kernel(
    registry: int,
    op_type: str,
    create: Create,
    opsets: tuple[int, int] = (1, _LAST_OPSET),
    inputs: Iterable[int] = (),
    outputs: Iterable[int] = (),
    types: Mapping[str, Iterable[DType]] | None = None,
) -> None:
    builder = api.CreateKernelDefBuilder()
    api.KernelDefBuilder_SetOperatorType(builder, op_type.encode())
    api.KernelDefBuilder_SetDomain(builder, b"")
    api.KernelDefBuilder_SetSinceVersion(builder, *opsets)
    api.KernelDefBuilder_SetExecutionProvider(builder, PROVIDER.encode())
    for index, memory in enumerate(inputs):
        api.KernelDefBuilder_SetInputMemType(builder, index, memory)
    for index, memory in enumerate(outputs):
        api.KernelDefBuilder_SetOutputMemType(builder, index, memory)
    for name, dtypes in (types or {}).items():
        allowed = array([api.GetTensorDataType(CODES[dtype]) for dtype in dtypes])
        api.KernelDefBuilder_AddTypeConstraint(builder, name.encode(), allowed, len(allowed))
    definition = api.KernelDefBuilder_Build(builder)
    api.KernelRegistry_AddKernel(registry, definition, _create_thunk(create), None)
    api.ReleaseKernelDef(definition)
    api.ReleaseKernelDefBuilder(builder)


@functools.cache
def _create_thunk(create: Create) -> int:
    def call(state: int, info: int, result: int) -> int:
        check_interrupt()
        kernel = create(live[api.KernelInfo_GetEp(info)].target, info)
        try:
            put(result, kernel)
        except BaseException:  # Such as Ctrl-C. onnxruntime must not find a kernel beside a failure.
            put(result, 0)
            api.ReleaseKernelImpl(kernel)
            raise
        return 0

    return shim().thunk(call, 3, CallbackKind.WORK)
