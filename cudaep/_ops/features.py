"""Feature extraction on numbers."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import numpy as np

from cudaep import _primitives as p
from cudaep._dtypes import FLOAT32, FLOAT64, FLOATS, INT64, INTEGERS, HostArray
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._ops.operands import choice, expect_count, flattened
from cudaep._ops.registry import operator
from cudaep._primitives import Tensor, dims


@operator("ArrayFeatureExtractor", domain="ai.onnx.ml")
def array_feature_extractor(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    result = p.take(x, flattened(indices), -1)
    # onnxruntime makes a row of a vector, and converters rely on it.
    return p.unsqueeze(result, [0]) if x.rank == 1 else result


@operator("Binarizer", domain="ai.onnx.ml")
def binarizer(node: Node, x: Tensor) -> Tensor:
    return p.cast((x if x.dtype in FLOATS else p.cast(x, FLOAT64)) > node.attributes["threshold"], x.dtype)


class _Level(NamedTuple):
    """The pool's prefixes of one length, sorted by their keys. `columns` has -1 for one that is no n-gram itself."""

    keys: HostArray
    columns: HostArray


@functools.lru_cache(maxsize=16)
def _trie(pool: tuple[int, ...], starts: tuple[int, ...], columns: tuple[int, ...]) -> tuple[HostArray, list[_Level]]:
    """The sorted tokens, and the levels. A prefix's key joins its parent's position and its last token's."""
    vocabulary, tokens = np.unique(np.array(pool, INT64), return_inverse=True)
    spans = list(itertools.pairwise((*starts, len(pool))))
    fits = all(0 <= start <= end and (end - start) % n == 0 for n, (start, end) in enumerate(spans, 1))
    grams = [tuple(gram) for n, span in enumerate(spans, 1) if fits for gram in tokens[slice(*span)].reshape(-1, n)]
    if not grams or len(grams) != len(columns) or min(columns) < 0:
        raise OperandError("expected ngram_counts to cut the pool into n-grams, each with one of the ngram_indexes")
    column_of, levels = dict(zip(grams, columns, strict=True)), []
    parents: dict[tuple[int, ...], int] = {(): 0}
    for n in range(1, max(map(len, grams)) + 1):
        prefixes = sorted({gram[:n] for gram in grams if len(gram) >= n})
        keys = [parents[prefix[:-1]] * vocabulary.size + prefix[-1] for prefix in prefixes]
        levels.append(
            _Level(np.array(keys, INT64), np.array([column_of.get(prefix, -1) for prefix in prefixes], INT64))
        )
        parents = {prefix: position for position, prefix in enumerate(prefixes)}
    return vocabulary, levels


def _position_in(table: HostArray, x: Tensor) -> Tensor:
    """Each element's position in a sorted table, by bisection, or -1 if the table lacks it."""
    entries, low = p.constant(table), p.full(x.shape, 0, INT64)
    for bit in reversed(range((table.size - 1).bit_length())):
        probe = p.minimum(low + 2**bit, table.size - 1)
        low = p.where(p.gather(entries, [probe]) <= x, probe, low)
    return p.where(p.equal(p.gather(entries, [low]), x), low, -1)


@operator("TfIdfVectorizer")
def tf_idf_vectorizer(node: Node, x: Tensor) -> Tensor:
    given, mode = node.attributes, choice(node, "mode", ("TF", "IDF", "TFIDF"))
    if x.dtype not in INTEGERS or x.rank not in (1, 2):
        raise OperandError(f"expected integers or strings of rank 1 or 2, found {x}")
    vocabulary, levels = _trie(given.get("pool_int64s", ()), given["ngram_counts"], given["ngram_indexes"])
    tokens = _position_in(vocabulary, p.cast(x if x.rank == 2 else p.unsqueeze(x, [0]), INT64))
    (rows, length), width = tokens.shape, max(given["ngram_indexes"]) + 1
    # Each n-gram is sought from every position with every step, and what is not found goes to a spare column.
    shape = [rows, length, dims.minimum(max(given["max_skip_count"], 0), length) + 1]
    row, start, skip = (p.positions(shape, axis) for axis in range(3))
    counts, prefix = p.full([rows, width + 1], 0, FLOAT32), p.full(shape, 0, INT64)
    for n, level in enumerate(levels[: max(given["max_gram_length"], 0)], 1):
        at = start + (skip + 1) * (n - 1)
        token = p.gather(tokens, [row, p.minimum(at, length - 1)])
        goes_on = (prefix >= 0) & (token >= 0) & (at < length)
        prefix = _position_in(level.keys, p.where(goes_on, prefix * vocabulary.size + token, -1))
        if n >= given["min_gram_length"]:
            column = p.gather(p.constant(level.columns), [prefix])
            is_new = (prefix >= 0) & (column >= 0) & (skip < (1 if n == 1 else shape[2]))
            counts = p.scatter(counts, [row, p.where(is_new, column, width)], p.full(shape, 1, FLOAT32), "add")
    y = p.narrow(p.minimum(counts, 1) if mode == "IDF" else counts, 1, 0, width)
    if mode != "TF" and given.get("weights"):
        expect_count(given["weights"], len(given["ngram_indexes"]), "weights")
        weights = np.ones(width, FLOAT32)
        weights[list(given["ngram_indexes"])] = given["weights"]
        y = y * p.constant(weights)
    return y if x.rank == 2 else p.squeeze(y, [0])
