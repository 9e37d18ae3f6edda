"""DequantizePacked: GGUF's block formats, other than those that need a large codebook."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cudaep import _primitives as p
from cudaep._dtypes import FLOAT16, FLOAT32, INT32, INT64, UINT8, DType
from cudaep._errors import OperandError, UnsupportedError
from cudaep._graph import Node
from cudaep._ops.operands import exact_division, expect_floats, expect_sizes, type_attribute
from cudaep._ops.registry import operator
from cudaep._primitives import Tensor, dims

_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class _Blocks:
    """Readers of fields at byte offsets. Each gives a row for every block."""

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows

    def unsigned(self, start: int, count: int) -> Tensor:
        return p.cast(p.narrow(self._rows, 1, start, count), INT32)

    def signed(self, start: int, count: int) -> Tensor:
        return (self.unsigned(start, count) ^ 128) - 128

    def number(self, start: int, dtype: DType = FLOAT16) -> Tensor:
        places = p.apply("left_shift", self.unsigned(start, dtype.itemsize), p.cast(p.iota(dtype.itemsize), INT32) * 8)
        bits = p.cast(p.reduce("add", places, [1], keepdims=True), np.dtype(f"i{dtype.itemsize}"))
        return p.cast(p.bit_cast(bits, dtype), FLOAT32)

    def codes(self, start: int, count: int, bits: int, run: int) -> Tensor:
        """The fields of `bits` bits in `count` bytes.

        Of each `run` bytes, the lowest `bits` of all come first, then the next `bits` of all, and so on.
        """
        blocks, planes = self._rows.shape[0], 8 // bits
        runs = p.reshape(self.unsigned(start, count), [blocks, count // run, 1, run])
        shifted = p.apply("right_shift", runs, p.cast(p.positions([planes, 1], 0), INT32) * bits)
        return p.reshape(shifted & (2**bits - 1), [blocks, count * planes])


def _scaled(codes: Tensor, factor: Tensor, scales: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
    """The numbers that the codes stand for.

    A block has one `factor`, and equal parts that each have one of the `scales` and the `offsets`.
    """
    factors = factor if scales is None else factor * p.cast(scales, FLOAT32)
    parts = p.reshape(p.cast(codes, FLOAT32), [*factors.shape, codes.shape[1] // factors.shape[1]])
    values = parts * p.unsqueeze(factors, [2])
    return values if offsets is None else values + p.unsqueeze(offsets, [2])


def _looked_up(table: tuple[int, ...], codes: Tensor) -> Tensor:
    return p.gather(p.constant(table, FLOAT32), [p.cast(codes, INT64)])


def _five_bits(b: _Blocks, start: int) -> Tensor:
    return b.codes(start, 4, 1, 1) * 16 + b.codes(start + 4, 16, 4, 16)


def _q2_k(b: _Blocks) -> Tensor:
    offsets = -b.number(82) * p.cast(b.unsigned(0, 16) / 16, FLOAT32)
    return _scaled(b.codes(16, 64, 2, 32), b.number(80), b.unsigned(0, 16) & 15, offsets)


def _q3_k(b: _Blocks) -> Tensor:
    scales = b.codes(96, 8, 4, 8) + b.codes(104, 4, 2, 4) * 16 - 32
    return _scaled(b.codes(32, 64, 2, 32) + b.codes(0, 32, 1, 32) * 4 - 4, b.number(108), scales)


def _with_six_bit_scales(b: _Blocks, codes: Tensor) -> Tensor:
    """The numbers of a format whose blocks have eight scales and eight minima of six bits.

    The last four scales and minima borrow the two high bits of the bytes that hold the first four.
    """
    scales, minima = (
        p.concat([first & 63, first / 64 * 16 + low], 1)
        for first, low in ((b.unsigned(4, 4), b.unsigned(12, 4) & 15), (b.unsigned(8, 4), b.unsigned(12, 4) / 16))
    )
    return _scaled(codes, b.number(0), scales, -b.number(2) * p.cast(minima, FLOAT32))


def _q6_k(b: _Blocks) -> Tensor:
    return _scaled(b.codes(0, 128, 4, 64) + b.codes(128, 64, 2, 32) * 16 - 32, b.number(208), b.signed(192, 16))


def _iq4_xs(b: _Blocks) -> Tensor:
    scales = b.codes(4, 4, 4, 1) + b.codes(2, 2, 2, 1) * 16 - 32
    return _scaled(_looked_up(_NON_LINEAR, b.codes(8, 128, 4, 16)), b.number(0), scales)


def _mxfp4(b: _Blocks) -> Tensor:
    halves = p.constant(np.ldexp(1.0, np.arange(256) - 128), FLOAT32)
    return _scaled(_looked_up(_TWICE_E2M1, b.codes(1, 16, 4, 16)), p.gather(halves, [p.cast(b.unsigned(0, 1), INT64)]))


FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Tensor]]] = {
    "gguf:q4_0": (32, 18, lambda b: _scaled(b.codes(2, 16, 4, 16) - 8, b.number(0))),
    "gguf:q4_1": (32, 20, lambda b: _scaled(b.codes(4, 16, 4, 16), b.number(0), offsets=b.number(2))),
    "gguf:q5_0": (32, 22, lambda b: _scaled(_five_bits(b, 2) - 16, b.number(0))),
    "gguf:q5_1": (32, 24, lambda b: _scaled(_five_bits(b, 4), b.number(0), offsets=b.number(2))),
    "gguf:q8_0": (32, 34, lambda b: _scaled(b.signed(2, 32), b.number(0))),
    "gguf:q8_1": (32, 36, lambda b: _scaled(b.signed(4, 32), b.number(0))),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda b: _with_six_bit_scales(b, b.codes(16, 128, 4, 32))),
    "gguf:q5_k": (256, 176, lambda b: _with_six_bit_scales(b, b.codes(48, 128, 4, 32) + b.codes(16, 32, 1, 32) * 16)),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda b: _scaled(b.signed(4, 256), b.number(0, FLOAT32))),
    "gguf:iq4_nl": (32, 18, lambda b: _scaled(_looked_up(_NON_LINEAR, b.codes(2, 16, 4, 16)), b.number(0))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:mxfp4": (32, 17, _mxfp4),
}
"""The elements and the bytes in a block, and its decoder."""


@operator("DequantizePacked")
def dequantize_packed(node: Node, x: Tensor) -> Tensor:
    name, shape = node.attributes["format"], node.attributes["shape"]
    if name not in FORMATS:
        raise UnsupportedError(f"cudaep lacks the format {name!r}; it has {', '.join(FORMATS)}")
    if x.dtype != UINT8 or not shape:
        raise OperandError(f"expected bytes and a shape of rank 1 or more, found {x} and {list(shape)}")
    expect_sizes(shape, "dimension")
    elements, size, decode = FORMATS[name]
    blocks = dims.product(shape[:-1]) * exact_division(shape[-1], elements, "the last dimension")
    rows = p.reshape(p.conform(x, [blocks * size], "x"), [blocks, size])
    y = p.cast(p.reshape(decode(_Blocks(rows)), shape), type_attribute(node, "output_dtype"))
    expect_floats(y)
    return y
