"""Losses. ONNX's function bodies would sum the weights in half precision, which a long batch overflows."""

from __future__ import annotations

from cudaep import _primitives as p
from cudaep._dtypes import BOOL, INT64, INTEGERS
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._ops.activations import log_softmax
from cudaep._ops.indexing import coordinates
from cudaep._ops.operands import choice, expect_rank, on_floats
from cudaep._ops.registry import operator
from cudaep._primitives import Tensor


@operator("NegativeLogLikelihoodLoss")
@on_floats
def negative_log_likelihood(node: Node, x: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    expect_rank(x, 2, "the input", or_more=True)
    expect_rank(target, x.rank - 1, "the target")
    if target.dtype not in INTEGERS:
        raise OperandError(f"expected an integer target, found {target}")
    target = p.cast(p.conform(target, [x.shape[0], *x.shape[2:]], "the target"), INT64)
    ignore = node.attributes.get("ignore_index")
    ignored = p.full(target.shape, False, BOOL) if ignore is None else p.equal(target, ignore)
    classes = p.check_indices(p.where(ignored, 0, target), x.shape[1])
    losses = -p.squeeze(p.gather(x, coordinates(p.unsqueeze(classes, [1]), 1)), [1])
    shares = p.full(target.shape, 1, x.dtype)
    if weight is not None:
        shares = p.gather(p.conform(weight, [x.shape[1]], "the weights"), [classes])
    losses = p.where(ignored, 0, losses * shares)
    reduction = choice(node, "reduction", ("none", "sum", "mean"))
    if reduction == "none":
        return losses
    total = p.reduce("add", losses)
    return total if reduction == "sum" else total / p.reduce("add", p.where(ignored, 0, shares))


@operator("SoftmaxCrossEntropyLoss")
@on_floats
def softmax_cross_entropy(node: Node, scores: Tensor, labels: Tensor, weights: Tensor | None = None) -> list[Tensor]:
    expect_rank(scores, 2, "the scores", or_more=True)
    log_probabilities = log_softmax(scores, [1])
    return [negative_log_likelihood(node, log_probabilities, labels, weights), log_probabilities]
