"""A tensor, and the primitives that a tier must supply. The shape rules have run before any of them is called."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, TypeAlias

from cudaep._devices import Array, Device
from cudaep._dtypes import DType, HostArray, describe
from cudaep._errors import UncompilableError
from cudaep._primitives.dims import Dim, Shape, product


class Tensor:
    """An array on a device, or a traced value. Arithmetic operators broadcast, and a number takes the tensor's type."""

    __slots__ = ("dtype", "shape")
    __array_ufunc__ = None

    dtype: DType
    shape: Shape
    elementwise: ClassVar[staticmethod[..., Tensor]]
    """The primitive behind the operators. It is written in tensors, so `elementwise.py` defines it and sets it."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def __repr__(self) -> str:
        return describe(self.dtype, self.shape)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value")

    def __add__(self, other: Operand) -> Tensor:
        return self.elementwise("add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return self.elementwise("add", other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return self.elementwise("subtract", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return self.elementwise("subtract", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return self.elementwise("multiply", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return self.elementwise("multiply", other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return self.elementwise("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self.elementwise("divide", other, self)

    def __neg__(self) -> Tensor:
        return self.elementwise("negative", self)

    def __invert__(self) -> Tensor:
        return self.elementwise("invert", self)

    def __and__(self, other: Operand) -> Tensor:
        return self.elementwise("bitwise_and", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return self.elementwise("bitwise_or", self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return self.elementwise("bitwise_xor", self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return self.elementwise("less", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return self.elementwise("less_equal", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return self.elementwise("less", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return self.elementwise("less_equal", other, self)


Operand: TypeAlias = Tensor | Dim | float
Step: TypeAlias = Callable[[Dim, list[Tensor]], list[Tensor]]
Until: TypeAlias = Callable[[list[Tensor]], Tensor]
Foreign: TypeAlias = Callable[[Device, list[Array | None]], Sequence[Array]]


class Backend(ABC):
    """The primitives. Each is documented at the function of the same name in this package."""

    takes_formulas = False
    is_tracing = False

    def are_distinct(self, indices: Sequence[Any], lengths: Shape) -> bool:
        """Whether the host sees that no two of a scatter's indices are the same, where that saves launches."""
        return False

    @abstractmethod
    def constant(self, value: HostArray) -> Tensor: ...
    @abstractmethod
    def from_dims(self, dims: Sequence[Dim]) -> Tensor: ...
    @abstractmethod
    def read_dims(self, tensors: Sequence[Any]) -> list[list[Dim]]: ...
    @abstractmethod
    def known(self, x: Any) -> HostArray | None: ...
    @abstractmethod
    def to_numpy(self, x: Any) -> HostArray: ...
    @abstractmethod
    def iota(self, count: Dim) -> Tensor: ...
    @abstractmethod
    def draw(self, seed: float | None) -> Tensor: ...

    @abstractmethod
    def require(self, condition: Dim, message: str, details: Sequence[Any]) -> None: ...
    @abstractmethod
    def assume(self, condition: Dim) -> bool: ...
    @abstractmethod
    def check_range(self, x: Any, low: Dim, high: Dim, message: str) -> None: ...

    @abstractmethod
    def apply(self, op: str, operands: Sequence[Any], dtype: DType, shape: Shape) -> Tensor: ...
    @abstractmethod
    def cast(self, x: Any, dtype: DType) -> Tensor: ...
    @abstractmethod
    def bit_cast(self, x: Any, dtype: DType) -> Tensor: ...

    @abstractmethod
    def reshape(self, x: Any, shape: Shape) -> Tensor: ...
    @abstractmethod
    def transpose(self, x: Any, permutation: tuple[int, ...]) -> Tensor: ...
    @abstractmethod
    def broadcast_to(self, x: Any, shape: Shape) -> Tensor: ...
    @abstractmethod
    def narrow(self, x: Any, axis: int, start: Dim, count: Dim, step: Dim) -> Tensor: ...
    @abstractmethod
    def windows(self, x: Any, shape: Shape, strides: Sequence[int], dilations: Sequence[int]) -> Tensor: ...
    @abstractmethod
    def concat(self, parts: Sequence[Any], axis: int, shape: Shape) -> Tensor: ...

    @abstractmethod
    def gather(self, x: Any, indices: Sequence[Any], axis: int, shape: Shape) -> Tensor: ...
    @abstractmethod
    def scatter(self, x: Any, indices: Sequence[Any], updates: Any, reduction: str | None) -> Tensor: ...
    @abstractmethod
    def nonzero(self, x: Any) -> Tensor: ...

    @abstractmethod
    def reduce(self, op: str, x: Any, axes: tuple[int, ...], shape: Shape) -> Tensor: ...
    @abstractmethod
    def argreduce(self, op: str, x: Any, axis: int, shape: Shape) -> Tensor: ...
    @abstractmethod
    def cumulative(self, op: str, x: Any, axis: int) -> Tensor: ...
    @abstractmethod
    def argsort(self, x: Any, count: Dim, descending: bool) -> Tensor: ...
    @abstractmethod
    def dot(self, a: Any, b: Any, batch: int, contracted: int, dtype: DType, shape: Shape) -> Tensor: ...
    @abstractmethod
    def block_dot(self, operands: Sequence[Any], bits: int, shape: Shape) -> Tensor: ...

    @abstractmethod
    def repeat(self, count: Dim, step: Step, state: list[Any], keep: int, until: Until | None) -> list[Tensor]: ...

    def pointwise(self, formula: Any, operands: Sequence[Any], dtype: DType, shape: Shape) -> Tensor:
        raise NotImplementedError("this tier takes no formulas")

    def decide(self, condition: Dim) -> bool:
        raise UncompilableError("it branches on a size that is known only at run time")

    def is_fixed_in_loop(self, dim: Dim) -> bool:
        """Whether a loop is being traced, and this size is the same on all its trips."""
        return False

    def read_extents(self, x: Any) -> list[Dim]:
        """The elements of a small int64 tensor, which are known to lie in [0, `dims.MAX_EXTENT`]."""
        return self.read_dims([x])[0]

    def uniform(self, x: Any) -> int | None:
        return None

    def expect_items(self, count: int) -> None:  # noqa: B027
        """Fail if a Python list of so many tensors is too long for this tier. By default none is."""

    def cached(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """The tensor that `make` gives, or that of an earlier call with this key if it may be used here."""
        return make()

    def foreign(self, reason: str, function: Foreign, inputs: Sequence[Any]) -> list[Tensor]:
        raise UncompilableError(reason)


_current: ContextVar[Backend] = ContextVar("cudaep_backend")
current = _current.get


@contextmanager
def using(backend: Backend) -> Iterator[None]:
    token = _current.set(backend)
    try:
        yield
    finally:
        _current.reset(token)
