"""A fused node: a model that cudaep's orchestrator runs on onnxruntime's memory and stream."""

from __future__ import annotations

import logging
from typing import Any

import onnx

from cudaep._devices import Array, open_device
from cudaep._execution import Orchestrator
from cudaep._execution.turns import Turns
from cudaep._graph import load
from cudaep._watch.explain import explain
from cudaep.ort._abi import STRUCTS, api
from cudaep.ort._options import Options
from cudaep.ort._seeds import Seeds
from cudaep.ort._shim import CallbackKind, Native, implements, logger
from cudaep.ort._targets import EpTarget


class Region(Native):
    layout = STRUCTS["OrtNodeComputeInfo"]
    constants = {"CreateState": 0, "ReleaseState": 0}  # noqa: RUF012

    def __init__(self, model: onnx.ModelProto, target: EpTarget, options: Options, seeds: Seeds) -> None:
        self._target, self._device = target, open_device(target.name, target.stream)
        loaded = load(model)
        draws = seeds.draws(loaded.graph, (value.name for value in loaded.graph.outputs))
        self._orchestrator = Orchestrator(
            loaded, self._device, options.tier, options.launch, fallback=False, draws=draws
        )
        self._turns = Turns(self._device, options.memory_limit)
        self._is_explained = False
        super().__init__()

    def explain(self) -> str:
        title = f"A fused region on {self._device.name}"
        return self._turns.take(self._turns.budget(), lambda: explain(self._orchestrator, title, None, False), False)

    @implements("Compute", CallbackKind.WORK)
    def compute(self, state: int, context: int) -> None:
        target, orchestrator, budget = self._target, self._orchestrator, self._turns.budget()
        graph = orchestrator.graph

        def run() -> None:
            inputs = [target.array(api.KernelContext_GetInput(context, k)) for k in range(len(graph.inputs))]
            bound = self._bind(context, inputs)
            results = orchestrator.run(inputs, budget, {graph.outputs[k].name: x for k, x in bound.items()} or None)
            rest = {k: x for k, x in enumerate(results) if k not in bound}
            outputs = [target.output(context, k, x.shape, x.dtype) for k, x in rest.items()]
            self._device.helper.copy(list(rest.values()), outputs)

        with target.between(target.stream_of(context)):
            self._turns.take(budget, run)
        if not self._is_explained and logger.isEnabledFor(logging.INFO):
            self._is_explained = True
            logger.info("%s", self.explain())

    def _bind(self, context: int, inputs: list[Array]) -> dict[int, Array]:
        """The outputs that the program can write in place. onnxruntime gives each its shape only once."""
        orchestrator = self._orchestrator
        specs: Any = orchestrator.tiers.foresee(orchestrator.graph, inputs) if orchestrator.compiles_graph else ()
        output = self._target.output
        return {k: output(context, k, shape, dtype) for k, (dtype, shape) in enumerate(specs) if "" not in shape}
