"""MatMulNBits, the product with weights of a few bits that have a scale for each block."""

from __future__ import annotations

from cudaep import _primitives as p
from cudaep._dtypes import FLOAT32, HALVES, UINT8
from cudaep._errors import OperandError, UnsupportedError
from cudaep._graph import Node
from cudaep._ops.operands import expect_rank
from cudaep._ops.registry import MICROSOFT, operator
from cudaep._ops.sliding import pad_last
from cudaep._primitives import Shape, Tensor, dims


@operator(
    "MatMulNBits", domain=MICROSOFT, attributes={"K": int, "N": int, "bits": 4, "block_size": int, "accuracy_level": 0}
)
def matmul_nbits(
    node: Node,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """MatMulNBits. `accuracy_level` only allows A to be rounded, and it is not."""
    depth, columns, bits, block = (node.attributes[name] for name in ("K", "N", "bits", "block_size"))
    if g_idx is not None or bits not in (2, 4, 8):
        raise UnsupportedError(f"cudaep lacks it with {f'bits={bits}' if g_idx is None else 'g_idx'}")
    if a.dtype not in (FLOAT32, *HALVES) or b.dtype != UINT8:
        raise OperandError(f"expected A of float32 or half precision and B of uint8, found {a} and {b}")
    if block < 16 or block & block - 1 or min(depth, columns) < 0:
        found = f"block_size={block}, K={depth} and N={columns}"
        raise OperandError(f"expected a block_size of 16 or a higher power of two, and no negative size, found {found}")
    expect_rank(a, 1, "A", or_more=True)
    leading, blocks = a.shape[:-1], -(-depth // block)
    rows = padded_rows(a, depth, blocks * block)
    packed = _laid_out(b, (columns, blocks, block * bits // 8), "B")
    scales = p.cast(_laid_out(scales, (columns, blocks), "scales"), FLOAT32)
    if zero_points is None:
        y = p.block_dot(rows, packed, scales, None, bits)
    elif zero_points.dtype == UINT8:
        y = p.block_dot(rows, packed, scales, _zero_points(zero_points, columns, blocks, bits), bits)
    else:
        # A zero point between the integers shifts its block's weights alike.
        shifts = ((1 << bits - 1) - p.cast(_laid_out(zero_points, scales.shape, "zero_points"), FLOAT32)) * scales
        sums = p.reduce("add", p.reshape(rows, [rows.shape[0], blocks, block]), [2])
        y = p.block_dot(rows, packed, scales, None, bits) + p.matmul(sums, p.transpose(shifts, [1, 0]))
    if bias is not None:
        y = y + p.cast(p.conform(bias, [columns], "bias"), FLOAT32)
    return p.cast(p.reshape(y, [*leading, columns]), a.dtype)


def padded_rows(a: Tensor, depth: int, width: p.Dim) -> Tensor:
    """The first factor of `block_dot`: a float32 matrix, whose rows of `depth` are filled up to whole blocks."""
    leading = a.shape[:-1]
    rows = p.reshape(p.conform(p.cast(a, FLOAT32), [*leading, depth], "A"), [dims.product(leading), depth])
    return pad_last(rows, [(0, width - depth)])


def _laid_out(x: Tensor, shape: Shape, what: str) -> Tensor:
    """An operand under its full shape. Older quantisers flatten it."""
    p.require(
        dims.equal(x.size, dims.product(shape)), "expected {} to have the elements of {}, found {}", what, shape, x
    )
    return p.reshape(x, shape)


def _zero_points(zero_points: Tensor, columns: int, blocks: int, bits: int) -> Tensor:
    """A byte for each zero point. Each column's start on a byte."""
    each = 8 // bits
    packed = _laid_out(zero_points, (columns, -(-blocks // each)), "zero_points")
    return p.narrow(unpacked(packed, bits), 1, 0, blocks)


def unpacked(packed: Tensor, bits: int) -> Tensor:
    """A byte for each field of so many bits along the last axis. The lowest bits come first."""
    places = [p.apply("right_shift", packed, shift) & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return p.reshape(p.stack(places, packed.rank), [*packed.shape[:-1], packed.shape[-1] * len(places)])
