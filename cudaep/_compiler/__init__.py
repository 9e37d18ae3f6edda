"""The compiler: it traces a graph, lowers it to stages, plans their memory, emits source, and links a `Program`."""

from cudaep._compiler.emit.c.target import host_target
from cudaep._compiler.emit.c.units import translation_units
from cudaep._compiler.emit.cuda.dialect import MOST_BLOCKS, WORKSPACE_SLOTS
from cudaep._compiler.lower.costs import Machine
from cudaep._compiler.lower.values import MOST_REPACKED_BYTES
from cudaep._compiler.pipeline import Request, infer_outputs, infer_rows, translate
from cudaep._compiler.program import Known, Program, SequenceSpec, Spec, TensorSpec
from cudaep._compiler.typical import typical_numbers

__all__ = [
    "MOST_BLOCKS",
    "MOST_REPACKED_BYTES",
    "WORKSPACE_SLOTS",
    "Known",
    "Machine",
    "Program",
    "Request",
    "SequenceSpec",
    "Spec",
    "TensorSpec",
    "host_target",
    "infer_outputs",
    "infer_rows",
    "translate",
    "translation_units",
    "typical_numbers",
]
