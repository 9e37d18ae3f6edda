"""MatMul, Gemm, Conv and Gather with the DequantizeLinear or the Cast before them fused in.

Each works on the stored tensors where their types and scales allow that, and otherwise converts them first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from cudaep import _primitives as p
from cudaep._dtypes import FLOAT32, HALVES, INT8, NARROW, UINT8, DType, widened
from cudaep._errors import OperandError
from cudaep._graph import Conversion, Fused, Node
from cudaep._graph.serialization import PRIVATE_DOMAIN
from cudaep._ops.block_quantization import padded_rows, unpacked
from cudaep._ops.casts import cast, computable
from cudaep._ops.convolution import biased, conv
from cudaep._ops.linear_algebra import gemm
from cudaep._ops.operands import along, expect_floats, scaled, single, transposed, type_attribute, widen
from cudaep._ops.quantization import Gathered, Stored, conv_integer, dequantize, is_exact, matmul_integer
from cudaep._ops.registry import operator
from cudaep._primitives import Tensor, dims


@dataclass(frozen=True)
class _Converted:
    """An operand as it is stored, with the conversion that gives its values."""

    conversion: Conversion
    x: Stored
    scale: Stored | None
    zero: Stored | None

    @property
    def node(self) -> Node:
        node = self.conversion.node
        return replace(node, attributes={"axis": 1, **node.attributes}) if node.domain else node

    @property
    def dtype(self) -> DType:
        """The type of a DequantizeLinear's result."""
        assert self.scale is not None
        return type_attribute(self.node, "output_dtype", computable(self.scale).dtype)

    @contextmanager
    def named(self) -> Iterator[None]:
        """A context whose errors are the conversion's."""
        try:
            yield
        except OperandError as error:
            raise OperandError(f"in node '{self.node.path}' ({self.node.op_type}), which it reads: {error}") from None


_Operand = _Converted | Stored | None


def _fused(op_type: str) -> Callable[[Callable[..., Tensor]], None]:
    """Register a function that takes one argument for each of the original node's inputs."""

    def register(function: Callable[..., Tensor]) -> None:
        @operator(op_type, domain=PRIVATE_DOMAIN, host_types=NARROW)
        def run(node: Fused, *inputs: Stored) -> Tensor:
            rest = iter(inputs)
            operands = [
                _Converted(x, next(rest), next(rest), next(rest)) if x else next(rest) for x in node.conversions
            ]
            return function(node, *operands)

    return register


def _real(operand: _Operand) -> Tensor:
    """An operand's values."""
    if isinstance(operand, _Converted):
        with operand.named():
            if operand.conversion.packed_length is not None:
                y = _from_blocks(operand, *_blocks(operand))
            elif operand.scale is None:
                y = _real(cast(operand.node, operand.x))
            else:
                y = dequantize(operand.node, operand.x, operand.scale, operand.zero)
        return transposed(y, operand.conversion.transpose is not None)
    if not isinstance(operand, Tensor):
        raise OperandError(f"expected a tensor of a type that can be computed with, found {operand}")
    return operand


@dataclass(frozen=True)
class _Bytes:
    """An 8-bit factor. Its float32 `scale` and its `zero` are scalars, or vectors along `axis`."""

    x: Tensor
    scale: Tensor
    zero: Tensor | None
    axis: int | None
    dtype: DType

    def transposed(self, is_due: bool) -> _Bytes:
        if not is_due or self.x.rank < 2:
            return self
        last = self.x.rank - 1
        axis = {last: last - 1, last - 1: last}.get(self.axis, self.axis) if self.axis is not None else None
        return replace(self, x=transposed(self.x, True), axis=axis)


def _bytes(operand: _Operand) -> _Bytes | None:
    """An operand as bytes, if it is quantised to 8 bits as a whole or along an axis."""
    if not isinstance(operand, _Converted) or operand.node.attributes.get("block_size"):
        return None
    x, scale, zero = operand.x, operand.scale, operand.zero
    if not (isinstance(x, Tensor) and isinstance(scale, Tensor) and isinstance(zero, Tensor | None)):
        return None
    if x.dtype not in (INT8, UINT8) or (zero is not None and zero.dtype != x.dtype) or not x.rank:
        return None
    with operand.named():
        if not {scale.dtype, operand.dtype} <= {FLOAT32, *HALVES}:
            return None
    parameters, axis = [scale, *([] if zero is None else [zero])], None
    if all(y.size == 1 for y in parameters):
        parameters = [single(y, "a scale or a zero point") for y in parameters]
    else:
        axis = operand.node.attributes.get("axis", x.rank)
        if x.rank < 2 or not -x.rank <= axis < x.rank or any(y.rank != 1 for y in parameters):
            return None
        length = x.shape[axis := axis % x.rank]
        if not p.assume(dims.all_of(*(dims.equal(y.size, length) for y in parameters))):
            return None
        parameters = [p.conform(y, [length], "a scale or a zero point") for y in parameters]
    found = _Bytes(x, widen(parameters[0]), None if zero is None else parameters[1], axis, operand.dtype)
    return found.transposed(operand.conversion.transpose is not None)


def _product(node: Node, a: _Operand, b: _Operand, turns_a: bool, turns_b: bool) -> tuple[Tensor, DType] | None:
    """The float32 product of two factors as they are stored, and their type. None if they must be converted."""
    if isinstance(b, _Converted) and b.conversion.packed_length is not None:
        return _block_product(transposed(_real(a), turns_a), b)
    if (left := _bytes(a)) is None or (right := _bytes(b)) is None or left.dtype != right.dtype:
        return None
    left, right = left.transposed(turns_a), right.transposed(turns_b)
    # A scale can be taken out of the sums unless it changes along them.
    if left.axis not in (None, left.x.rank - 2) or right.axis not in (None, right.x.rank - 1):
        return None
    if (left.axis is not None and right.x.rank < 2) or not is_exact(right.x.shape[-2:][:1]):
        return None
    total = p.cast(matmul_integer(node, left.x, right.x, left.zero, right.zero), FLOAT32)
    if left.axis is None:
        return total * (left.scale * right.scale), left.dtype
    return total * p.unsqueeze(left.scale, [1]) * right.scale, left.dtype


def _blocks(operand: _Converted) -> tuple[Tensor, Tensor, Tensor | None]:
    """The weights, scales and zero points of a packed matrix, as `block_dot` takes them but for the scales' type."""
    assert operand.scale is not None
    packed, scales = _real(operand.x), computable(operand.scale)
    expect_floats(scales)
    is_turned = operand.node.attributes["axis"] in (0, -2)
    scales = p.transpose(scales, range(scales.rank)[::-1]) if operand.conversion.has_transposed_scales else scales
    shape = packed.shape[:2][:: -1 if is_turned else 1]
    scales = p.conform(scales, shape, "x_scale") if scales.rank else p.broadcast_to(scales, shape)
    return packed, transposed(scales, is_turned), None if operand.zero is None else _real(operand.zero)


def _bits(operand: _Converted) -> int:
    return 8 * int(operand.x.shape[-1]) // int(operand.node.attributes["block_size"])


def _from_blocks(operand: _Converted, packed: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """Rows of a packed matrix, dequantised, with the blocked axis where the model has it."""
    bits, working, length = _bits(operand), widened(operand.dtype), operand.conversion.packed_length
    assert length is not None
    y = p.cast(unpacked(packed, bits), working)
    expect_floats(y)
    y = y - (1 << bits - 1 if zeros is None else p.unsqueeze(p.cast(zeros, working), [-1]))
    y = p.cast(y * p.unsqueeze(p.cast(scales, working), [-1]), operand.dtype)
    y = p.narrow(p.reshape(y, [*y.shape[:-2], y.shape[-2] * y.shape[-1]]), y.rank - 2, 0, length)
    return p.move_axis(y, -1, 0) if operand.node.attributes["axis"] in (0, -2) else y


def _block_product(a: Tensor, b: _Converted) -> tuple[Tensor, DType] | None:
    depth = b.conversion.packed_length
    assert depth is not None
    with b.named():
        packed, scales, zeros = _blocks(b)
        if a.dtype != b.dtype or a.dtype not in (FLOAT32, *HALVES) or not a.rank:
            return None
    leading, columns = a.shape[:-1], packed.shape[0]
    p.require(dims.equal(a.shape[-1], depth), "cannot multiply {} by {}{}", a, a.dtype.name, (depth, columns))
    rows = padded_rows(a, depth, packed.shape[1] * b.node.attributes["block_size"])
    y = p.block_dot(rows, packed, p.cast(scales, FLOAT32), zeros, _bits(b))
    return p.reshape(y, [*leading, columns]), a.dtype


def _addend(operand: _Operand, dtype: DType) -> Tensor | None:
    """A bias in float32."""
    if operand is None:
        return None
    if (bias := _real(operand)).dtype != dtype:
        raise OperandError(f"expected a bias of {dtype}, found {bias}")
    return widen(bias)


@_fused("MatMul")
def _matmul(node: Node, a: _Operand, b: _Operand) -> Tensor:
    found = _product(node, a, b, False, False)
    return p.matmul(_real(a), _real(b)) if found is None else p.cast(*found)


@_fused("Gemm")
def _gemm(node: Node, a: _Operand, b: _Operand, c: _Operand = None) -> Tensor:
    alpha, beta, turns_a, turns_b = (node.attributes[name] for name in ("alpha", "beta", "transA", "transB"))
    rank_a, rank_b = map(_rank, (a, b))
    is_valid = rank_b == 2 and (rank_a == 2 or node.opset >= 29)
    if not is_valid or (found := _product(node, a, b, bool(turns_a), bool(turns_b))) is None:
        return gemm(node, _real(a), _real(b), None if c is None else _real(c))
    total, dtype = found
    total = scaled(total, alpha)
    if (bias := _addend(c, dtype)) is not None and beta != 0:
        total = total + p.broadcast_to(scaled(bias, beta), total.shape)
    return p.cast(total, dtype)


def _rank(operand: _Operand) -> int:
    if not isinstance(operand, _Converted):
        return _real(operand).rank
    return len(operand.x.shape) if operand.conversion.packed_length is None else 2


@_fused("Conv")
def _conv(node: Node, x: _Operand, w: _Operand, bias: _Operand = None) -> Tensor:
    image, filters = _bytes(x), _bytes(w)
    suits = image and filters and image.axis is None and not filters.axis and image.dtype == filters.dtype
    if not (suits and image and filters and is_exact(filters.x.shape[1:])):
        return conv(node, _real(x), _real(w), None if bias is None else _real(bias))
    total = p.cast(conv_integer(node, image.x, filters.x, image.zero, filters.zero), FLOAT32)
    total = total * along(image.scale * filters.scale, 1, total.rank)
    return p.cast(biased(total, _addend(bias, image.dtype)), image.dtype)


@_fused("Gather")
def _gather(node: Node, table: _Converted, given: _Operand) -> Tensor:
    """Gather. The rows are taken first, with their scales and zero points, and only they are converted."""
    x, indices = computable(table.x), _real(given)
    if table.conversion.packed_length is not None:
        with table.named():
            packed, scales, zeros = _blocks(table)
        at = [p.check_indices(indices, x.shape[0])]
        rows = p.gather(packed, at), p.gather(scales, at), None if zeros is None else p.gather(zeros, at)
        return _from_blocks(table, *rows)
    axis = p.normalize_axis(node.attributes["axis"], x.rank)
    indices = p.check_indices(indices, x.shape[axis])
    taken = p.gather(x, [indices], axis)
    with table.named():
        if table.scale is None:
            return _real(cast(table.node, taken))
        return dequantize(table.node, taken, table.scale, table.zero, Gathered(x.shape, axis, indices))


@_fused("DequantizeLinear")
def _converted(node: Node, x: _Converted) -> Tensor:
    """A conversion on its own, which a watch asks for."""
    return _real(x)
