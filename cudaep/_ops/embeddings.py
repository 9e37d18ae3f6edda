"""com.microsoft's embeddings. A quantised table stays as it is, and only the rows that are read are dequantised."""

from __future__ import annotations

from collections.abc import Sequence

from cudaep import _primitives as p
from cudaep._dtypes import FLOAT32, INT32, INTEGERS, UINT8, widened
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._graph.passes import NIBBLES
from cudaep._ops.fused_normalization import normalized
from cudaep._ops.operands import along, as_integers, expect_floats, expect_rank, replaced, single, widen
from cudaep._ops.registry import MICROSOFT, operator
from cudaep._primitives import Tensor, dims


def _rows(table: Tensor, ids: Tensor, what: str) -> Tensor:
    expect_rank(table, 2, what)
    ids = as_integers(ids, f"the indices into {what}")
    p.require(table.shape[0] > 0, "expected {} to have rows", what)
    p.check_range(ids, 0, table.shape[0] - 1, f"row {{0}} is outside {what}: expected one in [{{1}}, {{2}}]")
    return p.gather(table, [ids])


def _embedded(
    ids: Tensor, segment_ids: Tensor | None, position_ids: Tensor | None, tables: Sequence[Tensor | None]
) -> list[Tensor]:
    """The rows of the words', the positions' and, if there is one, the segments' table."""
    expect_rank(ids, 2, "input_ids")
    if (segment_ids is None) != (tables[2] is None):
        raise OperandError("expected segment_ids and segment_embedding together, or neither")
    indices = ids, p.iota(ids.shape[1]) if position_ids is None else position_ids, segment_ids
    names = "word_embedding", "position_embedding", "segment_embedding"
    found = [
        _rows(table, p.conform(index, [*index.shape[:-1], ids.shape[1]], f"the indices into {name}"), name)
        for table, index, name in zip(tables, indices, names, strict=True)
        if table is not None and index is not None
    ]
    return [p.broadcast_to(rows, found[0].shape) for rows in found]


def _word_counts(ids: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return p.full(ids.shape[:1], 0, INT32)
    return p.reduce("add", p.cast(p.equal(p.conform(mask, ids.shape, "the mask"), 1), INT32), [1])


@operator("EmbedLayerNormalization", domain=MICROSOFT, attributes={"epsilon": 1e-12, "mask_index_type": 1})
def embed_layer_normalization(
    node: Node,
    ids: Tensor,
    segment_ids: Tensor | None = None,
    words: Tensor | None = None,
    positions: Tensor | None = None,
    segments: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
) -> list[Tensor]:
    if words is None or positions is None or gamma is None:
        raise OperandError("expected word_embedding, position_embedding and gamma")
    expect_floats(words)
    first, *others = map(widen, _embedded(ids, segment_ids, position_ids, [words, positions, segments]))
    total = sum(others, first)
    y = normalized(node, total, gamma, beta)[0]
    return [p.cast(y, words.dtype), _word_counts(ids, mask), p.cast(total, words.dtype)]


@operator("QEmbedLayerNormalization", domain=MICROSOFT, attributes={"epsilon": 1e-12})
def quantized_embed_layer_normalization(node: Node, ids: Tensor, *operands: Tensor | None) -> list[Tensor]:
    """After the mask come the scales of the three tables, gamma and beta, and then their five zero points."""
    if len(operands) != 17:
        raise OperandError(f"expected 18 inputs, found {len(operands) + 1}")
    segment_ids, words, positions, segments, gamma, beta, mask = operands[:7]

    def real(k: int, x: Tensor | None) -> Tensor:
        scale, zero = operands[7 + k], operands[12 + k]
        if x is None or scale is None or zero is None:
            raise OperandError(
                f"expected the inputs {2 + k}, {8 + k} and {13 + k}: a tensor, its scale and its zero point"
            )
        centred = p.cast(x, FLOAT32) - p.cast(single(zero, "a zero point"), FLOAT32)
        return centred * p.cast(single(scale, "a scale"), FLOAT32)

    if words is None or positions is None:
        raise OperandError("expected word_embedding and position_embedding")
    first, *others = (
        real(*pair) for pair in enumerate(_embedded(ids, segment_ids, None, [words, positions, segments]))
    )
    return [normalized(node, sum(others, first), real(3, gamma), real(4, beta))[0], _word_counts(ids, mask)]


def _fields(table: Tensor, at: Sequence[Tensor], bits: int) -> Tensor:
    """Elements of a table whose last axis has several to a byte, the first in the low bits. int8 holds signed ones."""
    if bits == 8:
        return p.cast(p.gather(table, at), INT32)
    each = 8 // bits
    holders = p.cast(p.gather(table, [*at[:-1], at[-1] / each]), INT32)
    fields: Tensor = p.apply("right_shift", holders, p.cast(at[-1] & (each - 1), INT32) * bits) & (2**bits - 1)
    sign = 1 << bits - 1
    return fields if table.dtype == UINT8 else (fields ^ sign) - sign


@operator(
    "GatherBlockQuantized",
    domain=MICROSOFT,
    attributes={"gather_axis": 0, "quantize_axis": 1, "block_size": 128, "bits": 4, NIBBLES: -1},
)
def gather_block_quantized(
    node: Node, data: Tensor, indices: Tensor, scales: Tensor, zeros: Tensor | None = None
) -> Tensor:
    """Gather from a table that has a scale for each block. As in onnxruntime, an index out of range gives zeros."""
    bits, block, nibbles = (node.attributes[name] for name in ("bits", "block_size", NIBBLES))
    expect_floats(scales)
    expect_rank(data, 1, "data", or_more=True)
    if data.dtype not in INTEGERS or data.dtype.itemsize != 1 or (nibbles < 0 and data.dtype != UINT8):
        raise OperandError(f"expected data of uint8, int4 or uint4, found {data}")
    p.require(
        bits in (2, 4, 8) and block > 0,
        "expected 2, 4 or 8 bits and a positive block_size, found {} and {}",
        bits,
        block,
    )
    # A table of int4 or uint4 was packed at load, and its zero points were given a byte each.
    bits, zero_bits, default_zero = (bits, bits, 2 ** (bits - 1)) if nibbles < 0 else (4, 8, 0)
    shape = [*data.shape[:-1], data.shape[-1] * (8 // bits) if nibbles < 0 else nibbles]
    data = p.conform(data, [*shape[:-1], dims.ceil_divide(shape[-1], 8 // bits)], "data")
    gathered, blocked = (
        p.normalize_axis(node.attributes[name], data.rank) for name in ("gather_axis", "quantize_axis")
    )
    blocks = replaced(shape, blocked, dims.ceil_divide(shape[blocked], block))
    scales = p.conform(scales, blocks, "scales")

    length, rank, indices = shape[gathered], data.rank + indices.rank - 1, as_integers(indices, "indices")
    p.require(length > 0, "expected data to have rows, found {}", data)
    is_inside = (indices >= -length) & (indices < length)
    rows = p.where(is_inside, p.from_front(indices, length), 0)
    at = [
        along(rows if axis == gathered else p.iota(size), axis + (indices.rank - 1) * (axis > gathered), rank)
        for axis, size in enumerate(shape)
    ]
    in_blocks = [*at[:blocked], at[blocked] / block, *at[blocked + 1 :]]
    codes = _fields(data, at, bits)
    if zeros is None:
        centred = codes - default_zero
    else:
        zeros = p.conform(zeros, [*blocks[:-1], dims.ceil_divide(blocks[-1], 8 // zero_bits)], "zero_points")
        centred = codes - _fields(zeros, in_blocks, zero_bits)
    y = p.cast(centred, widened(scales.dtype)) * widen(p.gather(scales, in_blocks))
    return p.cast(p.where(along(is_inside, gathered, rank), y, 0), scales.dtype)
