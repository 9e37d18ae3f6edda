"""Models of one node, for tables of cases."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import cudaep

DEVICES = ["cpu", "sim"]


def floats(*shape, dtype=np.float32):
    """Normal samples that depend on the shape alone."""
    return np.asarray(np.random.default_rng([len(shape), *shape]).standard_normal(shape)).astype(dtype)


def f32(values):
    return np.array(values, np.float32)


def i32(values):
    return np.array(values, np.int32)


def i64(values):
    return np.array(values, np.int64)


class Case:
    """One node, and a value for each input: an array, a list of arrays, or None to omit it."""

    def __init__(self, op_type, opset, /, *inputs, outputs=1, domain="", **attributes):
        self.op_type, self.opset, self.domain = op_type, opset, domain
        names = ["" if value is None else f"in{k}" for k, value in enumerate(inputs)]
        self.feeds = {
            name: np.asarray(x) if isinstance(x, np.generic) else x
            for name, x in zip(names, inputs, strict=True)
            if name
        }
        results = [f"out{k}" for k in range(outputs)]
        self.node = helper.make_node(op_type, names, results, name="subject", domain=domain, **attributes)

    def __str__(self):
        return f"{self.op_type}-{self.opset}"

    @property
    def model(self):
        inputs = [helper.make_value_info(name, _type(value)) for name, value in self.feeds.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.node.output if name]
        opsets = [helper.make_opsetid(domain, v) for domain, v in {"": 17, self.domain: self.opset}.items()]
        graph = helper.make_graph([self.node], "one_node", inputs, outputs)
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def session(self, device):
        return cudaep.InferenceSession(self.model, device=device, tier="eager")

    def run(self, device):
        return self.session(device).run(None, self.feeds)

    def run_onnxruntime(self):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        model = self.model.SerializeToString()
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"]).run(None, self.feeds)


def _type(value):
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type(value[0]))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
