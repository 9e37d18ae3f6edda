"""onnxruntime's answer for a generated model.

It lacks kernels for most operators in the narrow and unsigned types. Generated values fit their types exactly, so it
runs a twin of the model in wider types, which has the same results.
"""

import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from tests.properties.graphs import BFLOAT16, FLOAT16, FLOAT32, INT32, INT64, INTEGERS, code

_WIDER = {BFLOAT16: FLOAT32, FLOAT16: FLOAT32} | {dtype: INT32 for dtype in INTEGERS if dtype != INT64}
_WIDER_CODES = {code(narrow): code(wide) for narrow, wide in _WIDER.items()}


def widened(array):
    return array.astype(_WIDER.get(array.dtype, array.dtype))


def _widen(graph):
    for value in (*graph.input, *graph.output):
        holder = value.type.sequence_type.elem_type if value.type.HasField("sequence_type") else value.type
        holder.tensor_type.elem_type = _WIDER_CODES.get(holder.tensor_type.elem_type, holder.tensor_type.elem_type)
    for tensor in graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(widened(numpy_helper.to_array(tensor)), tensor.name))
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name == "to" and not node.name.startswith("keep"):
                attribute.i = _WIDER_CODES.get(attribute.i, attribute.i)
            elif attribute.HasField("g"):
                _widen(attribute.g)
                _separate_outputs(attribute.g)


def _separate_outputs(body):
    """Give each output a node. onnxruntime mishandles a body that returns an input, an outer value or one twice."""
    for k, output in enumerate(body.output):
        body.node.append(helper.make_node("Identity", [output.name], [f"{body.name}_{k}"]))
        output.name = body.node[-1].output[0]


def expected_outputs(case):
    """The outputs of each run, in the wider types. None if a kernel is missing even so."""
    twin = onnx.ModelProto()
    twin.CopyFrom(case.model)
    _widen(twin.graph)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    # Its planner reuses a buffer wherever inferred shapes agree, which they do wrongly for a state that grows.
    options.enable_mem_reuse = False
    try:
        session = onnxruntime.InferenceSession(twin.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except NoKernel:
        return None
    return [session.run(None, {name: widened(x) for name, x in feeds.items()}) for feeds in case.feeds]
