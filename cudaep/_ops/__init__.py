"""ONNX's operators, one file per family, written in primitives. Importing a family registers it."""

from cudaep._ops import (  # noqa: F401
    activations,
    attention,
    block_quantization,
    casts,
    convolution,
    creation,
    dequantized,
    dynamic_quantization,
    einsum,
    elementwise,
    embeddings,
    features,
    fused,
    fused_attention,
    fused_normalization,
    gguf,
    grouped_attention,
    indexing,
    linear_algebra,
    losses,
    movement,
    normalization,
    optimizers,
    padding,
    pooling,
    qlinear,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    shapes,
    signal,
    suppression,
    warping,
)
from cudaep._ops.coverage import lacks, resolve
from cudaep._ops.functions import Expansions, spread
from cudaep._ops.registry import Operator, find, registered

__all__ = ["Expansions", "Operator", "find", "lacks", "registered", "resolve", "spread"]
