"""Making a model fit for other runtimes: within ONNX's type constraints, and right on onnxruntime's CPU provider."""

from cudaep._jit.exporting.rewriting import portable

__all__ = ["portable"]
