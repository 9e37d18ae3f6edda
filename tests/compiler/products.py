"""Products with weights, several to a model, so that one run of the compiler serves them all."""

import numpy as np
from onnx import helper, numpy_helper

from tests.compiler.support import by_onnxruntime


class Products:
    """A model that grows by one node at a time, each with operands of its own, and the feeds for it."""

    def __init__(self):
        self.random, self.feeds = np.random.default_rng(0), {}
        self._nodes, self._inputs, self._constants = [], [], []

    def noise(self, *shape, dtype=np.float32):
        return self.random.standard_normal(shape).astype(dtype)

    def codes(self, *shape, dtype=np.uint8):
        """Bytes of which half are extremes, whose pairs of products overflow 16 bits."""
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return self.random.integers(low - 128, high + 129, shape).clip(low, high).astype(dtype)

    def add(self, op_type, *operands, fed=(0,), **attributes):
        """One more node and output. The operands at the positions `fed` are inputs, and the others weights."""
        number = len(self._nodes)
        names = ["" if x is None else f"x{number}_{k}" for k, x in enumerate(operands)]
        for k, (name, x) in enumerate(zip(names, operands, strict=True)):
            if name and k in fed:
                self.feeds[name] = x
                kind = helper.np_dtype_to_tensor_dtype(x.dtype)
                self._inputs.append(helper.make_tensor_value_info(name, kind, [None] * x.ndim))
            elif name:
                self._constants.append(numpy_helper.from_array(x, name))
        self._nodes.append(helper.make_node(op_type, names, [f"y{number}"], **attributes))

    def add_blocks(self, a, columns, bits=4, block=32, zeros=None, has_bias=False, fed=(0,)):
        """A MatMulNBits with "packed" or "float" `zeros`, or none. The result is what it should give."""
        depth, each = a.shape[-1], 8 // bits
        blocks = -(-depth // block)
        codes = self.random.integers(0, 1 << bits, (columns, blocks, block), np.uint8)
        scales = (self.noise(columns, blocks) / (1 << bits) / max(depth, 1) ** 0.5).astype(a.dtype)
        points = self.random.integers(0, 1 << bits, (columns, -(-blocks // each) * each), np.uint8)
        given, points = _packed(points, bits), points[:, :blocks]
        if zeros == "float":
            given = points = (points + self.noise(columns, blocks)).astype(a.dtype)
        elif zeros is None:
            given, points = None, np.full_like(points, 1 << bits - 1)
        bias = self.noise(columns, dtype=a.dtype) if has_bias else None
        sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
        operands = a, _packed(codes, bits), scales, given, None, bias
        self.add("MatMulNBits", *operands, fed=fed, domain="com.microsoft", **sizes)
        weights = (codes - points[..., None].astype(np.float64)) * scales[..., None]
        y = a @ weights.reshape(columns, blocks * block)[:, :depth].T
        return (y + bias if has_bias else y).astype(a.dtype)

    @property
    def model(self):
        outputs = [helper.make_empty_tensor_value_info(node.output[0]) for node in self._nodes]
        graph = helper.make_graph(self._nodes, "products", self._inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def add_integer_product(self, a, b, a_zero=None, b_zero=None, fed=(0,)):
        """A MatMulInteger, and its exact result. onnxruntime's saturates on some processors."""
        self.add("MatMulInteger", a, b, a_zero, b_zero, fed=fed)
        per_row = a_zero[:, None] if a_zero is not None and a_zero.ndim == 1 else a_zero
        return np.asarray(_centred(a, per_row) @ _centred(b, b_zero)).astype(np.int32)

    def add_integer_convolution(self, x, w, x_zero=None, w_zero=None, fed=(0,), **attributes):
        """A ConvInteger, and its exact result, for sums that float32 holds."""
        self.add("ConvInteger", x, w, x_zero, w_zero, fed=fed, **attributes)
        per_filter = None if w_zero is None else w_zero.reshape(-1, *[1] * (w.ndim - 1))
        x, w, total = _centred(x, x_zero), _centred(w, per_filter), 0
        for weight, part in ((16, w // 16), (1, w % 16)):
            plain = Products()
            plain.add("Conv", x.astype(np.float32), part.astype(np.float32), **attributes)
            total += weight * by_onnxruntime(plain.model, plain.feeds)[0].astype(np.int32)
        return total


def _centred(x, zero):
    return x.astype(np.int64) - (0 if zero is None else zero)


def _packed(codes, bits):
    each = 8 // bits
    return sum(codes[..., place::each] << place * bits for place in range(each)).astype(np.uint8)
