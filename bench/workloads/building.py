"""What a workload is, and how one is made from ONNX's text."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnx.parser


@dataclass(frozen=True)
class Workload:
    model: onnx.ModelProto
    feeds: dict[str, np.ndarray]
    constants: dict[str, np.ndarray]
    """The model's initializers, for peers that do not read ONNX."""


def build(text, feeds, **constants):
    """Doubles among the feeds and the constants become float32."""
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]>' + text)
    constants = {name: _typed(value) for name, value in constants.items()}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
    return Workload(model, {name: _typed(value) for name, value in feeds.items()}, constants)


def _typed(value):
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def weights(rng, rows, columns):
    return rng.standard_normal((rows, columns)) / np.sqrt(rows)
