"""Tensors of int4 and uint4, held as a model stores them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from cudaep._dtypes import INT8, UINT8, DType, HostArray

INT4: DType = np.dtype(ml_dtypes.int4)
NIBBLE_TYPES = frozenset({INT4, np.dtype(ml_dtypes.uint4)})


def paired(fields: HostArray) -> HostArray:
    """Bytes below 16, two to a byte along the last axis. The first of a pair is in the low bits."""
    pairs = fields[..., ::2].copy(order="K")
    pairs[..., : fields.shape[-1] // 2] |= fields[..., 1::2] * np.uint8(16)
    return pairs


@dataclass(frozen=True, eq=False)
class Nibbles:
    """A tensor of int4 or uint4. `data` has its elements in row-major order, two to a byte."""

    data: HostArray
    dtype: DType
    shape: tuple[int, ...]

    @staticmethod
    def of(array: HostArray) -> Nibbles:
        return Nibbles(paired(array.reshape(-1).view(UINT8) & 15), array.dtype, array.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def fields(self) -> HostArray:
        """The four bits of each element, in a byte."""
        spread = self.data.astype("<u2")
        spread |= spread << 4
        spread &= 0x0F0F
        return spread.view(UINT8)[: math.prod(self.shape)].reshape(self.shape)

    def numbers(self) -> HostArray:
        """The elements as int8."""
        fields = self.fields().view(INT8)
        if self.dtype == INT4:
            fields ^= 8
            fields -= 8
        return fields

    def rows(self) -> HostArray:
        """The elements with each row starting on a byte. That needs no copy unless the rows' length is odd."""
        if self.shape[-1] % 2:
            return paired(self.fields())
        return self.data.reshape(*self.shape[:-1], self.shape[-1] // 2)

    def array(self) -> HostArray:
        return self.fields().view(self.dtype)
