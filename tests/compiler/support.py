"""Looking into compiled programs, and the answers that they must give."""

from unittest import mock

import numpy as np
import onnxruntime

import cudaep
from bench import workloads
from cudaep._compiler import Machine, Request, TensorSpec, pipeline, translate
from cudaep._compiler.lower import statements
from cudaep._execution import LAUNCHES, program_files
from cudaep._execution.compiled import LaunchLimits
from cudaep._graph import load

H100 = Machine(LAUNCHES, 132)
STOP_EVERYWHERE = LaunchLimits(first_trips=1, first_cycles=0, growth=1, first_heap_bytes=0, heap_growth=0)

SMALL_WORKLOADS = {
    "scalar_ode": lambda: workloads.scalar_ode(12),
    "gru_cell": lambda: workloads.gru_cell(5, 48),
    "selective_scan": lambda: workloads.selective_scan(5, 40),
    "heat_stencil": lambda: workloads.heat_stencil(5, 40),
    "while_solver": lambda: workloads.while_solver(20, 40),
    "greedy_decoder": lambda: workloads.greedy_decoder(20, 32, 2, 50),
    "list_append": lambda: workloads.list_append(70, 20),
    "scatter_into_buffer": lambda: workloads.scatter_into_buffer(9, 20),
}


def noise(*shape, dtype=np.float32):
    return np.random.default_rng([len(shape), *shape]).standard_normal(shape).astype(dtype)


def request(model, feeds, strategies=LAUNCHES, multiprocessors=H100.multiprocessors, **machine):
    """The compiler's arguments for a model and its feeds, by default on an H100."""
    graph = load(model).graph
    arrays = [np.asarray(feeds[value.name]) for value in graph.inputs]
    specs = tuple(TensorSpec(x.dtype, x.shape) for x in arrays)
    return graph, Request(specs, Machine(tuple(strategies), multiprocessors, **machine))


def translated(model, feeds, strategy="c"):
    return translate(*request(model, feeds, (strategy,), 100))


def planned(model, feeds, *strategies, multiprocessors=100):
    """The lowered IR and its memory."""
    return pipeline.planned(*request(model, feeds, strategies or ("c",), multiprocessors))


def without_rows():
    """A context in which loops keep their stages, though their rows be independent. Sessions would cache that."""
    return mock.patch.object(pipeline, "parallelise", lambda *_: None)


def in_loops(program, kind):
    """The statements of one class, and not of its subclasses, that run on every trip of some loop."""
    loops = [x for x in statements.every(program.lowered.block) if isinstance(x, statements.While)]
    return list(dict.fromkeys(x for loop in loops for x in statements.every(loop.body) if type(x) is kind))


def count_translations(monkeypatch):
    made = []
    monkeypatch.setattr(program_files, "translate", lambda *arguments: made.append(1) or translate(*arguments))
    return made


def onnxruntime_session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def by_onnxruntime(model, feeds):
    return onnxruntime_session(model).run(None, {name: np.asarray(x) for name, x in feeds.items()})


def assert_close(found, expected, tolerance=1e-4):
    for ours, theirs in zip(cudaep.asnumpy(found), expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(ours, theirs)


def assert_agrees(session, model, feeds):
    assert_close(session.run(None, feeds), by_onnxruntime(model, feeds))
