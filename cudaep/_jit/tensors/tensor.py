"""`Tensor`, a value of the model with one of NumPy's types, and the application of a ufunc to tensors."""

from __future__ import annotations

import itertools
import math
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from cudaep._building import Shape
from cudaep._dtypes import BOOL, FLOAT64, INT64, UINT64, DType, HostArray
from cudaep._jit.trace import Place, Raised, Refusal, current

COMPLEX128 = np.dtype(np.complex128)
INT64_RANGE = (-(2**63), 2**63 - 1)
MOST_FOLDED = 4096
"""The most elements of a constant that is computed while tracing. A larger one is smaller as the nodes that make it."""

Number = bool | int | float | complex

UFUNCS: dict[np.ufunc, Callable[..., Any]] = {}
"""The rule of each ufunc. It takes tensors of the types of NumPy's loop, and gives a tensor or a tuple of them."""

SCIPY_UFUNCS: dict[str, Callable[..., Any]] = {}
"""The same for those of `scipy.special`, by their names, so that cudaep need not import it."""

_PYTHON_TYPES: dict[DType, type] = {BOOL: bool, INT64: int, FLOAT64: float, COMPLEX128: complex}
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)


def _operator(ufunc: np.ufunc, is_reflected: bool = False) -> Callable[..., Tensor]:
    return lambda *operands: apply(ufunc, *(operands[::-1] if is_reflected else operands))


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """A scalar, or the contents of an array. Its operators are NumPy's, but for `==`, which is `equal`.

    ONNX has no complex arithmetic, so a complex tensor has two `parts`, the real and the imaginary.
    """

    dtype: DType
    shape: Shape
    parts: tuple[ir.Value, ...]
    is_python: bool = False
    """Whether it is one of Python's own numbers, which take the type of an array that they meet."""
    constant: HostArray | None = None
    bounds: tuple[int, int] = INT64_RANGE
    """The least and the greatest that a Python int can be."""

    __array_ufunc__ = None
    __add__, __radd__ = _operator(np.add), _operator(np.add, True)
    __sub__, __rsub__ = _operator(np.subtract), _operator(np.subtract, True)
    __mul__, __rmul__ = _operator(np.multiply), _operator(np.multiply, True)
    __truediv__, __rtruediv__ = _operator(np.true_divide), _operator(np.true_divide, True)
    __floordiv__, __rfloordiv__ = _operator(np.floor_divide), _operator(np.floor_divide, True)
    __mod__, __rmod__ = _operator(np.remainder), _operator(np.remainder, True)
    __pow__, __rpow__ = _operator(np.power), _operator(np.power, True)
    __and__, __rand__ = _operator(np.bitwise_and), _operator(np.bitwise_and, True)
    __or__, __ror__ = _operator(np.bitwise_or), _operator(np.bitwise_or, True)
    __xor__, __rxor__ = _operator(np.bitwise_xor), _operator(np.bitwise_xor, True)
    __lshift__, __rshift__ = _operator(np.left_shift), _operator(np.right_shift)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __neg__, __abs__, __invert__ = _operator(np.negative), _operator(np.absolute), _operator(np.invert)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth until the model runs")

    def __repr__(self) -> str:
        if self.is_python:
            return _PYTHON_TYPES[self.dtype].__name__
        return (
            f"{self.dtype}[{', '.join('?' if x is None else str(x) for x in self.shape)}]"
            if self.shape
            else str(self.dtype)
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def value(self) -> ir.Value:
        """The one part of a tensor that is not complex."""
        if len(self.parts) > 1:
            raise Refusal("jit cannot do this with complex numbers; work on .real and .imag")
        return self.parts[0]

    @property
    def real(self) -> Tensor:
        return self._part(0, np.real) if len(self.parts) > 1 else self

    @property
    def imag(self) -> Tensor:
        """The imaginary part of a complex tensor."""
        return self._part(1, np.imag)

    def _part(self, index: int, take: Callable[[Any], Any]) -> Tensor:
        known = None if self.constant is None else take(self.constant)
        return Tensor(part_type(self.dtype), self.shape, (self.parts[index],), self.is_python, known)

    @property
    def number(self) -> Any:
        """The number that a constant scalar is, or None."""
        return None if self.constant is None or self.ndim else self.constant.item()

    @property
    def operand_type(self) -> Any:
        """Its type as NumPy's promotion sees it."""
        return _PYTHON_TYPES[self.dtype] if self.is_python and self.dtype != BOOL else self.dtype

    def for_cast(self, dtype: DType) -> Tensor:
        """What `cast` converts. A `Variant` overrides it."""
        return self


Operand = Tensor | Number


def part_type(dtype: DType) -> DType:
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def check_type(dtype: DType) -> DType:
    if dtype.kind not in "biufc" or part_type(dtype).itemsize > 8:
        raise Refusal(f"jit has no arrays of {dtype}; use bools, integers, floats of up to 64 bits or complex numbers")
    return dtype.newbyteorder("=")


def constant(array: Any, dtype: DType | None = None) -> Tensor:
    """A tensor of NumPy's array or scalar."""
    try:
        array = np.asarray(array, dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise Raised.like(error) from None
    array = array.astype(check_type(array.dtype))
    parts = (array.real, array.imag) if array.dtype.kind == "c" else (array,)
    return Tensor(array.dtype, array.shape, tuple(map(current().builder.constant, parts)), constant=array)


def tensor(operand: Operand) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    if isinstance(operand, np.generic):
        return constant(operand)
    if type(operand) is not int:
        return replace(constant(operand), is_python=True)
    if not INT64_RANGE[0] <= operand <= INT64_RANGE[1]:
        raise Refusal(f"the integer {operand} does not fit 64 bits; write it as a float, or as a numpy.uint64")
    return replace(constant(operand), is_python=True, bounds=(operand, operand))


def python_number(x: Tensor, bounds: tuple[int, int] = INT64_RANGE) -> Operand:
    """A scalar as Python's number of its kind."""
    if x.constant is not None:
        number: Number = x.constant.item()
        return number
    dtype = {"b": BOOL, "f": FLOAT64, "c": COMPLEX128}.get(x.dtype.kind, INT64)
    if x.dtype == np.uint64:
        require(x <= INT64_RANGE[1], "the integer does not fit 64 bits with a sign; keep it a numpy.uint64")
    return replace(cast(x, dtype), is_python=True, bounds=bounds)


def op(
    op_type: str,
    *inputs: Tensor | ir.Value | None,
    dtype: DType | None = None,
    shape: Shape | None = None,
    **attributes: Any,
) -> Tensor:
    """A node's output. By default it has the type of the last tensor among the inputs, and their broadcast shape."""
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    shape = broadcast_shapes(*(x.shape for x in tensors)) if shape is None else shape
    value = current().builder.op(op_type, *(x.value if isinstance(x, Tensor) else x for x in inputs), **attributes)
    return Tensor(tensors[-1].dtype if dtype is None else dtype, shape, (value,))


def by_parts(rule: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """A rule that is linear in some tensors of one type, applied to the real and the imaginary parts in turn."""
    real = rule(*(x.real for x in tensors))
    return complex_of(real, rule(*(x.imag for x in tensors))) if tensors[0].dtype.kind == "c" else real


def complex_of(real: Tensor, imag: Tensor) -> Tensor:
    """A complex tensor of two of the same type and shape."""
    return Tensor(np.dtype(f"c{real.dtype.itemsize * 2}"), real.shape, (real.value, imag.value))


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[int | None] = []
    for sizes in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        if len(known := set(sizes) - {1, None}) > 1:
            listed = " ".join(map(str, shapes))
            raise Raised(f"ValueError: operands could not be broadcast together with shapes {listed}")
        result.append(known.pop() if known else None if None in sizes else 1)
    return tuple(result[::-1])


def cast(operand: Operand, dtype: DType) -> Tensor:
    """As `astype`, but that a Python number must fit an integer type."""
    if not isinstance(operand, Tensor):
        with np.errstate(over="ignore"):
            return constant(operand, dtype)
    x = operand.for_cast(dtype)
    if x.is_python and x.dtype.kind in "if" and dtype.kind in "iu" and x.dtype != dtype:
        low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, INT64_RANGE[1])
        if x.dtype.kind == "f":
            require((x - low > -1) & (x < float(high + 1)), f"OverflowError: the number is NaN or does not fit {dtype}")
        elif x.bounds[0] < low or x.bounds[1] > high:
            require((x >= low) & (x <= high), f"OverflowError: the Python integer is out of bounds for {dtype}")
    if x.dtype == dtype:
        return replace(x, is_python=False, bounds=INT64_RANGE) if x.is_python else x
    if x.dtype.kind == "c" and dtype.kind != "c":
        return cast(x.real, dtype) | cast(x.imag, dtype) if dtype == BOOL else cast(x.real, dtype)
    if x.constant is not None:
        with np.errstate(all="ignore"):
            return constant(x.constant.astype(dtype))
    if dtype.kind == "c":
        real = cast(x.real, part_type(dtype))
        return complex_of(real, cast(x.imag, real.dtype) if x.dtype.kind == "c" else zeros_like(real))
    return op("Cast", x, dtype=dtype, to=ir.DataType.from_numpy(dtype))


def zeros_like(x: Tensor) -> Tensor:
    zero = cast(0, x.dtype)
    if not x.shape:
        return zero
    lengths = current().builder.op("Shape", x.parts[0])
    return by_parts(lambda part: op("Expand", part, lengths, shape=x.shape), zero)


def type_from(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> DType:
    """The type that one of NumPy's functions gives, found by a call with one element in place of each tensor."""

    def sample(x: Any) -> Any:
        return x if not isinstance(x, Tensor) else _PYTHON_TYPES[x.dtype](1) if x.is_python else np.ones(1, x.dtype)

    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return check_type(np.asarray(function(*map(sample, arguments), **keywords)).dtype)
    except (TypeError, ValueError) as error:
        raise Raised.like(error) from None


def result_type(*operands: Operand) -> DType:
    """The type that NumPy promotes operands to."""
    types = [x.operand_type if isinstance(x, Tensor) else type(x) for x in operands]
    return np.result_type(*(x() if isinstance(x, type) else x for x in types))


def apply(ufunc: np.ufunc, *operands: Operand, dtype: DType | None = None) -> Tensor:
    """A ufunc's one result, in the type that NumPy chooses. `dtype` is the ufunc's keyword."""
    return results_of(ufunc, *operands, dtype=dtype)[0]


def results_of(ufunc: np.ufunc, *operands: Operand, dtype: DType | None = None) -> tuple[Tensor, ...]:
    """As `apply`, for a ufunc with any number of results."""
    types: list[Any] = [_operand_type(x) for x in operands]
    sizes: Any = broadcast_shapes(*(x.shape for x in operands if isinstance(x, Tensor)))
    try:
        if ufunc in _COMPARISONS and any(x is int for x in types) and all(np.dtype(x).kind in "biu" for x in types):
            return (_compare_integers(ufunc, operands),)
        signature: Any = {} if dtype is None else {"signature": (None,) * ufunc.nin + (dtype,) * ufunc.nout}
        loop = ufunc.resolve_dtypes((*types, *[None] * ufunc.nout), **signature)
        tensors = [cast(x, check_type(wanted)) for x, wanted in zip(operands, loop, strict=False)]
        if all(x.constant is not None for x in tensors) and math.prod(sizes) <= MOST_FOLDED:
            with np.errstate(all="ignore"):
                folded = ufunc(*(x.constant for x in tensors))
            return tuple(map(constant, folded if ufunc.nout > 1 else [folded]))
    except (TypeError, ValueError) as error:
        raise Raised.like(error) from None
    if (rule := UFUNCS.get(ufunc) or SCIPY_UFUNCS.get(_name_in_scipy(ufunc))) is None:
        raise Refusal(f"jit does not know the ufunc {ufunc.__name__}; write it in those of docs/jit-functions.md")
    return tuple(rule(*tensors)) if ufunc.nout > 1 else (rule(*tensors),)


def _operand_type(x: Operand) -> Any:
    if isinstance(x, Tensor):
        return x.operand_type
    return np.dtype(type(x)) if isinstance(x, bool | np.generic) else type(x)


def _name_in_scipy(ufunc: np.ufunc) -> str:
    return ufunc.__name__ if getattr(sys.modules.get("scipy.special"), ufunc.__name__, None) is ufunc else ""


def _compare_integers(ufunc: np.ufunc, operands: tuple[Operand, ...]) -> Tensor:
    """A comparison with a Python int, which is exact even if that does not fit the other's type."""
    if not any(isinstance(x, Tensor) and x.dtype == np.uint64 for x in operands):
        return apply(ufunc, *(cast(tensor(x), INT64) for x in operands))
    signed = next(x for x in operands if not isinstance(x, Tensor) or x.is_python)
    if isinstance(signed, int) and signed >= 0:
        return apply(ufunc, *(cast(x, UINT64) for x in operands))
    as_bits = [cast(cast(x, INT64) if x is signed else x, UINT64) for x in operands]
    return where(tensor(signed) < 0, bool(ufunc(*(-(x is signed) for x in operands))), apply(ufunc, *as_bits))


def equal(a: Operand, b: Operand) -> Tensor:
    return apply(np.equal, a, b)


def is_nan(x: Tensor) -> Tensor:
    return ~equal(x, x)


def clamp(x: Operand, low: Operand, high: Operand) -> Tensor:
    return minimum(maximum(x, low), high)


def one_for_zero(x: Tensor) -> Tensor:
    """For a quotient or a logarithm that is not used where `x` is 0, and must not stop `check_finite` there."""
    return where(equal(x, 0), 1, x)


def minimum(a: Operand, b: Operand) -> Tensor:
    return apply(np.minimum, a, b)


def maximum(a: Operand, b: Operand) -> Tensor:
    return apply(np.maximum, a, b)


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    dtype, mask = result_type(a, b), cast(condition, BOOL)
    a, b = cast(a, dtype), cast(b, dtype)
    if mask.constant is not None and not (mask.shape or a.shape or b.shape):
        return a if mask.constant else b
    return by_parts(lambda x, y: op("Where", mask, x, y), a, b)


def check(is_wrong: Tensor, problem: str, place: Place | None = None) -> Tensor:
    """False, from a node that ends the run with an error if a scalar is true. It runs only if something reads it."""
    trace = current()
    node = trace.builder.fail_if((is_wrong if trace.is_checked is True else is_wrong & trace.is_checked).value)
    trace.checks.setdefault(node, (place or trace.place, problem))
    return Tensor(BOOL, (), tuple(node.outputs))


def require(condition: Tensor | bool, problem: str, place: Place | None = None) -> None:
    """End the run with an error unless a scalar is true."""
    if isinstance(condition, Tensor) and condition.constant is None:
        if current().is_checked is not False:
            current().builder.kept += check(~condition, problem, place).parts
    elif not (condition.constant if isinstance(condition, Tensor) else condition):
        raise Raised(problem)
