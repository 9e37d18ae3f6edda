"""A trial translation, which tells before any run whether a region will compile."""

from __future__ import annotations

import onnx

from cudaep._compiler import Machine, Request, TensorSpec
from cudaep._devices import open_device
from cudaep._errors import Error, UncompilableError
from cudaep._execution.program_files import ProgramFiles
from cudaep._execution.weights import Weights
from cudaep._graph import Graph, load
from cudaep._ops import bodies

_EXTENT = 16
"""What is taken for a dimension that is known only at run time."""

_MACHINE = Machine(("c",))
"""What compiles for one device compiles for all, and C is the quickest to emit."""


def obstacle(proto: onnx.ModelProto) -> str | None:
    """Why a model would not compile for its declared inputs, or None if it would. The code cache keeps the answer."""
    try:
        _translate(proto)
    except Error as error:
        return str(error).removeprefix("<ModelProto>: ")
    except RecursionError:
        return "its expressions are nested too deeply"
    return None


def _translate(proto: onnx.ModelProto) -> None:
    model = load(proto)
    graph, specs = model.graph, _declared(model.graph)
    files = ProgramFiles(model, Weights(open_device("cpu"), graph.all_constants().values()))
    sizes = dict.fromkeys((dim for spec in specs for dim in spec.shape if isinstance(dim, str)), _EXTENT)
    try:
        # With no assumptions: a region that compiles only under one would run eagerly once it had failed.
        files.program(graph, Request(specs, _MACHINE, tuple(sizes.items()), disproved=None))
    except UncompilableError:
        if not sizes:
            raise
        # A run has sizes, which may be all that was missing. Wrong ones may end the program early, with a fault.
        exact = (TensorSpec(x.dtype, tuple(_EXTENT if dim in sizes else dim for dim in x.shape)) for x in specs)
        program = files.program(graph, Request(tuple(exact), _MACHINE, disproved=None))
        if any(bodies.is_loop(node) and node.path not in program.loops for node in graph.nodes):
            raise


def _declared(graph: Graph) -> tuple[TensorSpec, ...]:
    specs = []
    for position, value in enumerate(graph.inputs):
        if value.type is None or value.type.dtype is None or value.type.shape is None:
            raise UncompilableError(f"onnxruntime does not know the rank of '{value.name}'")
        shape = (f"{position} {axis}" if dim is None else dim for axis, dim in enumerate(value.type.shape))
        specs.append(TensorSpec(value.type.dtype, tuple(shape)))
    return tuple(specs)
