"""`device.xp`: everything that the eager tier may ask of an array library.

The same calls go to NumPy, CuPy and the simulator's library. A contract test holds these tables against CuPy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from cudaep._devices.base import Array, Device
from cudaep._dtypes import DType

UFUNCS = (
    *("negative", "absolute", "add", "subtract", "multiply", "divide", "floor_divide", "remainder", "fmod", "power"),
    *("sqrt", "floor", "ceil", "rint", "exp", "expm1", "log", "log1p"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh"),
    *("equal", "less", "less_equal", "minimum", "maximum"),
    *("invert", "bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"),
)

FUNCTIONS: dict[str, frozenset[str]] = {
    **dict.fromkeys([*UFUNCS, "where", "matmul"], frozenset()),
    **dict.fromkeys(["sum", "prod", "min", "max", "argmin", "argmax", "cumsum", "cumprod"], frozenset({"axis"})),
    **dict.fromkeys(["take", "concatenate"], frozenset({"axis"})),
    **dict.fromkeys(["full", "arange"], frozenset({"dtype"})),
    "argsort": frozenset({"axis", "kind"}),
    "copy": frozenset({"order"}),
}
"""The library's functions that are called as they are, each with the keywords that it may be given."""

SCATTERS = ("add", "minimum", "maximum")
"""The ufuncs whose `at` is offered, as `add_at` and so on."""


class Namespace:
    """A call that computes counts as one launch, however many kernels the library spends on it. A view is free."""

    def __init__(self, device: Device, library: Any, erf: Callable[[Array], Array], **instead: Any) -> None:
        """Wrap a library's functions, or those that `instead` has in their place."""
        self._device = device
        self._library = library
        for name, keywords in FUNCTIONS.items():
            setattr(self, name, self._counted(name, instead.get(name) or getattr(library, name), keywords))
        for name in SCATTERS:
            setattr(self, f"{name}_at", self._counted(f"{name}_at", getattr(library, name).at, frozenset()))
        self.erf = self._counted("erf", erf, frozenset())

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Array]: ...

    def _counted(self, name: str, function: Callable[..., Array], allowed: frozenset[str]) -> Callable[..., Array]:
        device = self._device

        def call(*arguments: Any, **keywords: Any) -> Array:
            if keywords and not allowed.issuperset(keywords):
                raise TypeError(f"xp.{name} has not been audited with the keywords {sorted(keywords.keys() - allowed)}")
            device.counters.launches += 1
            return function(*arguments, **keywords)

        return call

    def astype(self, x: Array, dtype: DType) -> Array:
        self._device.counters.launches += 1
        return x.astype(dtype)

    def assign(self, x: Array, index: Any, values: Array) -> None:
        """Store `values` at `x[index]`."""
        self._device.counters.launches += 1
        x[index] = values

    def assign_in_order(self, x: Array, index: Array, values: Array) -> None:
        """Store `values` at `x[index]`. Where an index is repeated, the last of its values stays."""
        self.assign(x, index, values)

    def nonzero(self, x: Array) -> tuple[Array, ...]:
        counters = self._device.counters
        counters.launches += 1
        if self._device.is_gpu and x.size:
            # CuPy reads the number of positions back before it can allocate them.
            counters.host_syncs += 1
            counters.bytes_to_host += 4
        return tuple(self._library.nonzero(x))

    def reshape(self, x: Array, shape: Sequence[int]) -> Array:
        """A view if the strides allow one, else a copy."""
        result = x.reshape(shape)
        if not x.flags.c_contiguous and self._device.address(result) != self._device.address(x):
            self._device.counters.launches += 1
        return result

    def transpose(self, x: Array, permutation: Sequence[int]) -> Array:
        return x.transpose(permutation)

    def broadcast_to(self, x: Array, shape: Sequence[int]) -> Array:
        return self._library.broadcast_to(x, shape)

    def as_strided(self, x: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
        return self._library.lib.stride_tricks.as_strided(x, shape=shape, strides=strides)
