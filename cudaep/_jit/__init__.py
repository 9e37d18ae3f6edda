"""`jit`, the front end that turns a function of NumPy or CuPy into an ONNX model."""

from cudaep._jit.function import JittedFunction, jit
from cudaep._jit.watching import FunctionSteps

__all__ = ["FunctionSteps", "JittedFunction", "jit"]
