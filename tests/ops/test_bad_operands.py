"""A bad operand is an error that names the node, and says what is wrong."""

import re

import numpy as np
import pytest

import cudaep
from tests.ops.one_node import DEVICES, Case, f32, floats, i32, i64

X, IMAGE = floats(2, 3), floats(1, 2, 4, 4)
CELL = floats(5, 1, 2), floats(1, 12, 2), floats(1, 12, 3)
# Too many for the host to keep a copy of what is computed from them.
MANY = np.arange(100) % 2

CASES = [
    (Case("Add", 14, X, floats(2)), "cannot broadcast the shapes [2,3] and [2]"),
    (Case("Add", 14, X, i64(1)), "expected operands of one type"),
    (Case("Add", 14, [X], X), "expected a tensor as input 0"),
    (Case("And", 14, i64(1), i64(1)), "expected a boolean tensor"),
    (Case("Div", 14, i64(MANY), i64(MANY)), "integer division by zero"),
    (Case("Sigmoid", 13, i64(1)), "expected a tensor of floats"),
    (Case("BitShift", 11, np.uint8([1]), np.uint8([1]), direction="UP"), "one of LEFT, RIGHT, found 'UP'"),
    (Case("Clip", 13, X, f32([0, 1])), "expected min to have one element"),
    (Case("Softmax", 13, X, axis=2), "axis 2 is out of range for rank 2"),
    (Case("ReduceSum", 13, X, i64([-3])), "axis -3 is out of range"),
    (Case("ArgMax", 13, floats(0)), "is empty"),
    (Case("Reshape", 14, X, i64([4, -1])), "cannot reshape [2,3] to [4,-1]"),
    (Case("Reshape", 14, X, i64([-1, -1])), "cannot reshape"),
    (Case("Reshape", 14, X, i64([-2, -3])), "cannot reshape"),
    (Case("Reshape", 14, X, i64([2, 3, 0])), "has no such axis"),
    (Case("Reshape", 14, X, f32([6])), "expected a tensor of integers"),
    (Case("Flatten", 13, X, axis=3), "axis 3 is out of range"),
    (Case("Squeeze", 13, X, i64([0])), "cannot squeeze axis 0"),
    (Case("Unsqueeze", 13, X, i64([0, 0])), "name an axis twice"),
    (Case("Expand", 13, X, i64([-1, 3])), "expected no negative dimension"),
    (Case("Transpose", 13, X, perm=[0, 0]), "no permutation"),
    (Case("Concat", 13, X, floats(3, 2), axis=0), "cannot concatenate"),
    (Case("Slice", 13, X, i64([0]), i64([1, 1])), "expected ends to have length 1, found 2"),
    (Case("Slice", 13, X, i64([0]), i64([1]), i64([0]), i64([0])), "step cannot be 0"),
    (Case("Split", 13, X, i64([3, -1]), outputs=2), "cannot split a length of 2 into [3,-1]"),
    (Case("Split", 13, X, axis=1, outputs=2), "to be a multiple of 2, found 3"),
    (Case("Tile", 13, X, i64([2])), "expected repeats to have length 2"),
    (Case("DepthToSpace", 13, IMAGE, blocksize=2), "to be a multiple of 4, found 2"),
    (Case("ReverseSequence", 10, X, i64([1, 2, 3])), "expected sequence lengths in [0, 2], found 3"),
    (Case("Pad", 13, X, i64([1, 1])), "expected pads to have length 4"),
    (Case("Pad", 13, X, i64([-2, 0, -1, 0])), "cannot pad a length of 2 by -2 and -1"),
    (Case("Pad", 13, floats(0), i64([1, 0]), mode="edge"), "cannot pad a length of 0"),
    (Case("ConstantOfShape", 13, i64([-1])), "expected no negative dimension"),
    (Case("Range", 11, i64(0), i64(1), i64(0)), "a delta other than 0"),
    (Case("Range", 11, f32(0), f32(np.nan), f32(1)), "expected finite bounds"),
    (Case("OneHot", 11, i64([0]), i64(2), f32([1])), "expected values to have shape [2]"),
    (Case("Gather", 13, X, i64([2])), "index 2 is out of range"),
    (Case("Gather", 13, floats(0), i64([0])), "the axis is empty"),
    (Case("GatherElements", 13, X, i64([[0, 0, 0, 0]])), "reach outside data"),
    (Case("GatherND", 13, X, i64([[0, 0, 0]])), "at most 2 indices"),
    (Case("ScatterND", 13, X, i64([[0, -4]]), floats(1)), "index -4 is out of range"),
    (Case("ScatterND", 13, X, i64([[0]]), floats(1, 2)), "expected the updates to have shape [1,3]"),
    (Case("TensorScatter", 24, floats(1, 4, 2), floats(1, 2, 2), i64([3])), "write index 3 is out of range"),
    (Case("Compress", 11, floats(1), np.array([False, True])), "index 1 is out of range"),
    (Case("TopK", 11, X, i64([4]), outputs=2), "cannot take the top 4 of 3"),
    (Case("NonMaxSuppression", 11, floats(1, 3, 4), floats(1, 1, 2)), "expected the boxes to have shape [1,2,4]"),
    (Case("NonMaxSuppression", 11, floats(1, 2, 4), floats(1, 1, 2), i64(1), f32(2)), "iou_threshold in [0, 1]"),
    (Case("MatMul", 13, X, X), "cannot multiply float32[2,3] by float32[2,3]"),
    (Case("Gemm", 13, X, X, floats(3), transB=1), "cannot broadcast the shape [3] to [2,2]"),
    (Case("Det", 11, X), "expected square matrices"),
    (Case("Einsum", 12, X, equation="ijk"), "does not fit an input of rank 2"),
    (Case("Einsum", 12, X, equation="ij->k"), "each letter of the output"),
    (Case("Einsum", 12, X, equation="ii"), "the axes labelled 'i'"),
    (Case("Einsum", 12, X, equation="i1"), "expected letters"),
    (Case("Conv", 11, IMAGE, floats(1, 3, 2, 2)), "expected 3 input channels, found 2"),
    (Case("Conv", 11, IMAGE, floats(1, 2, 5, 5)), "a window of 5 does not fit a length of 4"),
    (Case("Conv", 11, IMAGE, floats(1, 2, 2, 2), strides=[0, 1]), "expected strides of at least 1"),
    (Case("Conv", 11, IMAGE, floats(1, 2, 2, 2), group=0), "into 0 parts"),
    (Case("MaxPool", 12, IMAGE, kernel_shape=[2]), "expected kernel_shape to have length 2"),
    (Case("MaxUnpool", 11, floats(1, 1, 1), i64([[[2]]]), kernel_shape=[2]), "index 2 is out of range"),
    (Case("InstanceNormalization", 13, IMAGE, floats(3), floats(2)), "expected scale to have shape [2]"),
    (Case("LSTM", 14, *CELL, hidden_size=4), "expected W to have shape [1,16,2]"),
    (Case("LSTM", 14, *CELL, None, i32([6]), hidden_size=3), "expected sequence lengths in [0, 5], found 6"),
    (Case("LSTM", 14, *CELL, hidden_size=3, activations=["Tanh", "Tanh", "Cosh"]), "found 'Cosh'"),
    (Case("Resize", 13, X), "expected either scales or sizes, found neither"),
    (Case("Resize", 13, X, None, f32([1, np.nan])), "expected positive, finite scales"),
    (Case("Resize", 13, floats(0), None, None, i64([2])), "cannot resize an empty axis"),
    (Case("SequenceAt", 11, [X], i64(1)), "index 1 is out of range"),
    (Case("SequenceLength", 11, X), "expected a sequence"),
    (Case("SplitToSequence", 11, X, i64(0)), "expected a positive split"),
    (Case("RandomUniformLike", 13, i64([1])), "expected a float type"),
    (Case("Dropout", 13, X, f32(1), np.array(True)), "expected a ratio in [0, 1)"),
    (Case("Attention", 23, floats(1, 3, 2, 4), IMAGE, IMAGE), "query heads to be a multiple of 2"),
    (Case("BitCast", 26, X, to=7), "expected a type as wide as"),
    (Case("QuantizeLinear", 21, X, f32([1, 2])), "cannot broadcast the shape [2] to [3]"),
    (Case("QuantizeLinear", 21, X, f32([[1], [2]]), block_size=2), "expected y_scale to have shape [2,2]"),
    (Case("QuantizeLinear", 21, X, f32(1), i64(0)), "expected to quantise to"),
    (Case("MatMulInteger", 10, X, floats(3, 2)), "expected a tensor of int8 or uint8"),
    (Case("DFT", 20, X), "expected a last axis of 1 (real) or 2 (complex)"),
    (Case("DFT", 20, floats(3, 1), i64(0)), "expected a positive length"),
    (Case("STFT", 17, floats(1, 8, 1), i64(0)), "do not fit a signal of length 8"),
    (Case("GridSample", 20, IMAGE, floats(1, 2, 2, 3)), "expected the grid to have shape [1,2,2,2]"),
    (Case("RoiAlign", 16, IMAGE, f32([[0, 0, 1, 1]]), i64([1])), "index 1 is out of range"),
    (Case("RoiAlign", 16, IMAGE, f32([[0, 0, 1, np.inf]]), i64([0])), "expected regions of a finite size"),
    (Case("Col2Im", 18, floats(1, 4, 5), i64([3, 3]), i64([2, 2])), "expected the input to have shape [1,4,4]"),
    (Case("AffineGrid", 20, floats(1, 2, 3), i64([1, 1, 2])), "expected size to have length 4 or 5"),
    (Case("AffineGrid", 20, floats(1, 2, 3), i64([2, 1, 2, 2])), "expected theta to have shape [2,2,3]"),
    (Case("HannWindow", 17, i64(-1)), "expected no negative size"),
    (Case("NegativeLogLikelihoodLoss", 13, X, i64([0, 3])), "index 3 is out of range"),
    (Case("NegativeLogLikelihoodLoss", 13, X, i64([[0, 1]])), "rank"),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("case", "message"), CASES, ids=[str(case) for case, _ in CASES])
def test_bad_operand(case, message, device):
    with pytest.raises(cudaep.Error, match=f"subject.*{re.escape(message)}"):
        case.run(device)
