"""A fused node: a model that cudaep's executor runs on onnxruntime's memory and stream."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

import onnx

from cudaep._devices import open_device
from cudaep._execution import Executor, Run
from cudaep._graph import load
from cudaep._watch.explain import explain
from cudaep._watch.finite import CheckedGraph
from cudaep.ort._abi import STRUCTS, api
from cudaep.ort._operands import host_operands
from cudaep.ort._options import Options
from cudaep.ort._seeds import Seeding
from cudaep.ort._shim import CallbackKind, Native, implements, logger
from cudaep.ort._targets import EpTarget
from cudaep.ort._timeout import Timeout

_MOST_COPIED_BYTES = 1 << 18
"""On the host, copying an output of this size takes about as long as binding it."""


class FusedNode(Native):
    """A part of onnxruntime's graph that it has handed over whole, and the executor that runs it."""

    layout = STRUCTS["OrtNodeComputeInfo"]
    constants = {"CreateState": 0, "ReleaseState": 0}  # noqa: RUF012

    def __init__(
        self, model: onnx.ModelProto, target: EpTarget, options: Options, seeding: Seeding, timeout: Timeout
    ) -> None:
        self._timeout = timeout
        self._target, self._device = target, open_device(target.name, target.stream)
        loaded = load(model)
        seeds = seeding.seeds(loaded.graph, (value.name for value in loaded.graph.outputs))
        self._executor = Executor(
            loaded, self._device, options.tier, options.launch, False, options.memory_limit, seeds
        )
        self._work = CheckedGraph(loaded.graph).work if options.check_finite else None
        self._is_explained, self._operands = False, host_operands()
        self._has_large_outputs = True
        """Whether the latest run had any. The first may."""
        super().__init__()

    def explain(self) -> str:
        title = f"A fused region on {self._device.name}"
        return self._executor.lock.aside(explain, self._executor, title, None, False)

    @implements("Compute", CallbackKind.WORK)
    def compute(self, state: int, context: int) -> None:
        lock = self._executor.lock
        run = self._timeout.run(lock)
        if self._target.is_host:
            lock.hold(run, self._run_on_host, run, context)
        else:
            with self._target.between(self._target.stream_of(context)):
                lock.hold(run, self._run_in_place, run, context)
        if not self._is_explained and logger.isEnabledFor(logging.INFO):
            self._is_explained = True
            logger.info("%s", self.explain())

    def _run_on_host(self, run: Run, context: int) -> None:
        """Copy small outputs, which is quicker than finding out where they will lie."""
        graph = self._executor.graph
        inputs = self._operands.view_inputs(context, len(graph.inputs)) or self._inputs(context)
        if self._has_large_outputs:
            results = self._run_in_place(run, context, inputs)
        else:
            results = self._executor.outputs(run, inputs, None, self._work)
            done = self._operands.copy_outputs(context, results, len(results), _MOST_COPIED_BYTES)
            if done == len(results):
                return
            self._copy(context, dict(enumerate(results[done:], done)))
        self._has_large_outputs = any(x.nbytes > _MOST_COPIED_BYTES for x in results)

    def _run_in_place(self, run: Run, context: int, inputs: list[Any] | None = None) -> list[Any]:
        """Let the program write the outputs whose shapes are foreseen. onnxruntime gives each its shape only once."""
        inputs = inputs or self._inputs(context)
        foreseen: Any = () if self._work else self._executor.foresee(inputs)
        bound = {k: self._target.output(context, k, x.shape, x.dtype) for k, x in enumerate(foreseen) if x.is_static}
        results = self._executor.outputs(run, inputs, bound, self._work)
        self._copy(context, {k: x for k, x in enumerate(results) if k not in bound})
        return results

    def _inputs(self, context: int) -> list[Any]:
        count = len(self._executor.graph.inputs)
        return [self._target.array(api.KernelContext_GetInput(context, k)) for k in range(count)]

    def _copy(self, context: int, results: Mapping[int, Any]) -> None:
        outputs = [self._target.output(context, k, x.shape, x.dtype) for k, x in results.items()]
        self._device.helper.copy(list(results.values()), outputs)
