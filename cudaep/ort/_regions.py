"""A fused node: a model that cudaep's executor runs on onnxruntime's memory and stream."""

from __future__ import annotations

import logging
from typing import Any

import onnx

from cudaep._devices import open_device
from cudaep._execution import Executor, Run
from cudaep._graph import load
from cudaep._watch.explain import explain
from cudaep.ort._abi import STRUCTS, api
from cudaep.ort._options import Options
from cudaep.ort._seeds import Seeds
from cudaep.ort._shim import CallbackKind, Native, implements, logger
from cudaep.ort._targets import EpTarget


class FusedNode(Native):
    """A part of onnxruntime's graph that it has handed over whole, and the executor that runs it."""

    layout = STRUCTS["OrtNodeComputeInfo"]
    constants = {"CreateState": 0, "ReleaseState": 0}  # noqa: RUF012

    def __init__(self, model: onnx.ModelProto, target: EpTarget, options: Options, seeds: Seeds) -> None:
        self._target, self._device = target, open_device(target.name, target.stream)
        loaded = load(model)
        draws = seeds.draws(loaded.graph, (value.name for value in loaded.graph.outputs))
        self._executor = Executor(
            loaded, self._device, options.tier, options.launch, False, options.memory_limit, draws
        )
        self._is_explained = False
        super().__init__()

    def explain(self) -> str:
        title = f"A fused region on {self._device.name}"
        return self._executor.lock.aside(explain, self._executor, title, None, False)

    @implements("Compute", CallbackKind.WORK)
    def compute(self, state: int, context: int) -> None:
        run = Run(self._executor.lock)
        with self._target.between(self._target.stream_of(context)):
            self._executor.lock.hold(run, self._run, run, context)
        if not self._is_explained and logger.isEnabledFor(logging.INFO):
            self._is_explained = True
            logger.info("%s", self.explain())

    def _run(self, run: Run, context: int) -> None:
        target, graph = self._target, self._executor.graph
        inputs = [target.array(api.KernelContext_GetInput(context, k)) for k in range(len(graph.inputs))]
        # The program can write these outputs in place. onnxruntime gives each its shape only once.
        foreseen: Any = self._executor.foresee(inputs)
        bound = {k: target.output(context, k, x.shape, x.dtype) for k, x in enumerate(foreseen) if x.is_static}
        results: list[Any] = self._executor.outputs(run, graph, inputs, bound)
        rest = {k: x for k, x in enumerate(results) if k not in bound}
        self._device.helper.copy(
            list(rest.values()), [target.output(context, k, x.shape, x.dtype) for k, x in rest.items()]
        )
