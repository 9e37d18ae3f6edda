"""Lowering a product with weights that are quantised in blocks. They stay packed, and are unpacked in registers."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower import host_gemm, libraries
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.places import Place, dense, domain, row_major, stage_axes
from cudaep._compiler.lower.values import Values
from cudaep._compiler.trace.ir import Op
from cudaep._dtypes import FLOAT32
from cudaep._primitives import Dim, Shape, Sym

_WORD = np.dtype(np.uint32)

_FEWEST_WEIGHTS = 1 << 12
"""A CPU's library takes no smaller matrix."""

_ROWS_WORTH_UNPACKING = 16
"""For so many rows a GPU unpacks the weights into a temporary, which cuBLAS or tiles can take."""


def block_dot(values: Values, op: Op) -> Place:
    """Emit the statements of a `block_dot`, and give the place of its result."""
    product, rows = _Product(values, op), op.shape[0]
    unpacks = values.is_gpu and rows >= _ROWS_WORTH_UNPACKING
    if isinstance(unpacks, Sym):
        # Ahead of the branch, one reservation serves all layers. In it, each would be a point at which to stop.
        values.either(unpacks, functools.partial(product.unpacked, product.temporary(unpacks)), product.packed)
    elif unpacks:
        product.unpacked(product.temporary(1))
    else:
        product.packed()
    return product.result


class _Product:
    """One `block_dot`. A column's weights are `blocks` by `words` words, each of which holds a few terms."""

    def __init__(self, values: Values, op: Op) -> None:
        self._values, self._bits, (a, weights, *parameters) = values, op.detail, op.args
        self._rows, self._columns, self._depth = *op.shape, a.shape[1]
        if weights.value is not None and weights.value.flags.c_contiguous and weights.value.ctypes.data % 4 == 0:
            words = weights.value.view(_WORD)
            weights = Op("constant", (), words, _WORD, words.shape)
        self._terms = 8 * weights.dtype.itemsize // self._bits
        _, self._blocks, self._words = weights.shape
        self._a, self._weights, self._scales, *self._zeros = (
            dense(values.whole(x, row_major(x.rank)), x.shape, row_major(x.rank)) for x in (a, weights, *parameters)
        )
        self.result = values.allocate(FLOAT32, op.shape, row_major(2))

    def _word(self, column: Dim, block: Dim, word: Dim) -> Iterator[tuple[Dim, e.Expr]]:
        """The position along the depth of each term of a word, and its weight less the zero point."""
        packed = e.load(self._weights.at([column, block, word]))
        zeros = (e.apply("cast", FLOAT32, e.load(x.at([column, block]))) for x in self._zeros)
        zero, dtype = next(zeros, e.literal(1 << self._bits - 1, FLOAT32)), packed.dtype
        for k in range(self._terms):
            shifted = e.apply("right_shift", dtype, packed, e.literal(k * self._bits, dtype))
            term = e.apply("bitwise_and", dtype, shifted, e.literal((1 << self._bits) - 1, dtype))
            position = (block * self._words + word) * self._terms + k
            yield position, e.apply("subtract", FLOAT32, e.apply("cast", FLOAT32, term), zero)

    def _sum(self, shape: Shape, index: Shape, a: e.Expr, b: e.Expr) -> s.Stage:
        axes, term = stage_axes(shape, range(2, len(shape))), e.apply("multiply", FLOAT32, a, b)
        reduction = s.Reduction("add", axes, term, self.result.at(index[:2]), is_product=True)
        return s.Stage(domain(shape)[0], reduction=reduction, origins=self._values.origins())

    def packed(self) -> None:
        """The product with a word of weights at each point."""
        shape = self._rows, self._columns, self._blocks, self._words
        row, column, block, word = index = domain(shape)[1]
        first, *rest = ((e.load(self._a.at([row, k])), weight) for k, weight in self._word(column, block, word))
        total = functools.reduce(
            lambda total, pair: e.apply("fma", FLOAT32, *pair, total), rest, e.apply("multiply", FLOAT32, *first)
        )
        stage = self._sum(shape, index, total, e.load(self._scales.at([column, block])))
        is_small = e.magnitude(self._columns * self._depth) < _FEWEST_WEIGHTS
        self._values.emit(stage if self._values.is_gpu or is_small else self._call(stage))

    def _call(self, stage: s.Stage) -> s.Call:
        block = self._words * self._terms
        rows, columns = (
            (self._rows, self._depth, 0, self._columns),
            (self._columns, 0, self._depth * self._bits // 8, 1),
        )
        sizes = host_gemm.sizes([[], [rows], [columns], [(self._depth, 1, 1, 0)]])
        places = self._a, self._weights, self._scales, *self._zeros, self.result
        operands = [s.LibraryOperand(x.buffer, 0, ()) for x in places]
        return s.Call("gemm_blocks", operands, (*sizes, self._bits, block), True, stage)

    def temporary(self, is_needed: Dim) -> Place:
        """Room for all the weights as floats, which takes no memory unless it `is_needed`."""
        return self._values.allocate_when_reached(FLOAT32, (is_needed * self._columns, self._depth), row_major(2))

    def unpacked(self, matrix: Place) -> None:
        """The product with a temporary into which the weights are unpacked."""
        values = self._values
        extents, (column, block, word) = domain((self._columns, self._blocks, self._words))
        scale = e.load(self._scales.at([column, block]))
        terms = self._word(column, block, word)
        values.emit(
            s.Stage(
                extents, [s.Store(matrix.at([column, k]), e.apply("multiply", FLOAT32, x, scale)) for k, x in terms]
            )
        )
        row, column, k = index = domain(shape := (self._rows, self._columns, self._depth))[1]
        stage = self._sum(shape, index, e.load(self._a.at([row, k])), e.load(matrix.at([column, k])))
        values.emit(libraries.gemm(stage) or stage)
