"""`jit`, the front end that turns a function of NumPy or CuPy into an ONNX model."""

from cudaep._jit.function import JittedFunction, jit

__all__ = ["JittedFunction", "jit"]
