"""Making a model fit for onnxruntime."""

import onnx_ir as ir


def portable(model: ir.Model) -> ir.Model:
    return model
