"""Building ONNX models on onnx-ir."""

from cudaep._building.builder import OPSET, Builder, Region, Shape, new_value

__all__ = ["OPSET", "Builder", "Region", "Shape", "new_value"]
