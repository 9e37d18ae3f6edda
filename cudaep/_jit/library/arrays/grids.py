"""NumPy's grids of indices and coordinates, and the objects that build arrays from subscripts."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cudaep._dtypes import BOOL, INT64
from cudaep._jit.library.arrays.creation import arange, linspace, tri
from cudaep._jit.library.arrays.joining import column_stack
from cudaep._jit.library.arrays.movement import at_least
from cudaep._jit.library.operands import as_indices, as_vector, one_of
from cudaep._jit.library.registry import Implementation, Method, attribute, call, implements
from cudaep._jit.objects.arrays import Array, Buffer, overlapping
from cudaep._jit.objects.conversion import Opaque, Range, as_constant, as_index, as_lengths, as_operand, as_tensor
from cudaep._jit.tensors import indexing, shapes
from cudaep._jit.tensors.tensor import Tensor, cast, result_type
from cudaep._jit.trace import Raised, Refusal


def _grid(vectors: Sequence[Tensor], is_sparse: Any) -> list[Tensor]:
    """Each vector along an axis of its own."""
    grid = [shapes.on_axis(x, k, len(vectors)) for k, x in enumerate(vectors)]
    sizes = [shapes.length(x, 0) for x in vectors]
    return grid if as_constant(is_sparse, "sparse") else [shapes.broadcast_to(x, sizes) for x in grid]


@implements(np.meshgrid)
def meshgrid(*xi: Any, sparse: Any = False, indexing: Any = "xy") -> tuple[Tensor, ...]:
    order = list(range(len(xi)))
    if one_of(indexing, "the indexing", "xy", "ij") == "xy":
        order[:2] = order[:2][::-1]
    grid = _grid([shapes.flatten(as_tensor(xi[k])) for k in order], sparse)
    return tuple(grid[k] for k in order)


@implements(np.indices, folds=False)
def indices(dimensions: Any, dtype: Any = int, sparse: Any = False) -> Any:
    grid = _grid([arange(size, dtype=dtype) for size in shapes.checked(as_lengths(dimensions))], sparse)
    return tuple(grid) if as_constant(sparse, "sparse") else shapes.stack(grid)


@implements(np.ix_, folds=False)
def ix_(*args: Any) -> tuple[Any, ...]:
    vectors = [as_vector(x) for x in args]
    grid = _grid(
        [indexing.nonzero(x)[0] if x.dtype == BOOL else as_indices(x) if x.shape == (0,) else x for x in vectors], True
    )
    return tuple(overlapping(y, x.buffer) if isinstance(x, Array) else y for x, y in zip(args, grid, strict=True))


implements(np.tril_indices)(lambda n, k=0, m=None: indexing.nonzero(tri(n, m, k, bool)))
implements(np.triu_indices)(lambda n, k=0, m=None: indexing.nonzero(~tri(n, m, as_index(k) - 1, bool)))
implements(np.diag_indices, folds=False)(lambda n, ndim=2: (Buffer(arange(n)),) * as_constant(ndim, "ndim"))


@implements(np.ndindex, folds=False)
def ndindex(*shape: Any) -> Any:
    sizes = shapes.checked(as_lengths(shape[0] if len(shape) == 1 else shape))
    return call(itertools.product, [Range(0, size, 1) for size in sizes], {})


def _spanned(item: slice) -> Tensor:
    """The numbers that a slice stands for. An imaginary step is their count."""
    start = 0 if item.start is None else item.start
    if item.step is not None and (step := as_tensor(item.step)).dtype.kind == "c":
        return as_tensor(linspace(start, item.stop, cast(abs(step), INT64)))
    return arange(start, item.stop, item.step)


def _joined(is_by_columns: bool, items: tuple[Any, ...]) -> Tensor:
    parts = [_spanned(x) if isinstance(x, slice) else as_operand(x) for x in items]
    tensors = [at_least(1, cast(x, result_type(*parts))).read() for x in parts]
    if is_by_columns and any(x.ndim > 2 for x in tensors):
        raise Refusal("jit takes one or two axes in np.c_; use np.concatenate")
    return column_stack(tuple(tensors)) if is_by_columns else shapes.concatenate(tensors, 0)


def _mesh(is_sparse: bool, items: tuple[Any, ...]) -> Any:
    if not all(isinstance(x, slice) for x in items):
        raise Raised("TypeError: a grid takes slices")
    vectors = list(map(_spanned, items))
    grid = _grid([cast(x, result_type(*vectors)) for x in vectors], is_sparse)
    return tuple(grid) if is_sparse else shapes.stack(grid)


@dataclass(frozen=True)
class _Subscripted(Opaque):
    """One of `np.r_` and its like, which `builds` an array from the items of its subscript."""

    builds: Callable[[tuple[Any, ...]], Any]
    is_grid: bool
    description = "an object that takes a subscript"

    def attribute(self, name: str) -> Any:
        return (
            Method(name, Implementation(self._build, None), self) if name == "__getitem__" else super().attribute(name)
        )

    def _build(self, _: Any, index: Any) -> Any:
        if self.is_grid and isinstance(index, slice):
            return _spanned(index)
        return self.builds(index if isinstance(index, tuple) else (index,))


_SUBSCRIPTED = {
    "r_": _Subscripted(functools.partial(_joined, False), False),
    "c_": _Subscripted(functools.partial(_joined, True), False),
    "mgrid": _Subscripted(functools.partial(_mesh, False), True),
    "ogrid": _Subscripted(functools.partial(_mesh, True), True),
}
for _name, _object in _SUBSCRIPTED.items():
    attribute(types.ModuleType, _name)(functools.partial(lambda found, _: found, _object))
