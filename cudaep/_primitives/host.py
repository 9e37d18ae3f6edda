"""Values that no device holds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from cudaep._dtypes import OBJECT, DType


@dataclass(frozen=True, eq=False)
class HostValue:
    """Strings, maps, or numbers of a narrow type, in the form that onnxruntime gives them. Nothing writes to `value`.

    `type` is spelled like `seq(tensor(string))`. Only the eager tier has these.
    """

    value: Any
    type: str

    @property
    def dtype(self) -> DType:
        return getattr(self.value, "dtype", OBJECT)

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.value, np.ndarray)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of a tensor."""
        return tuple(self.value.shape)

    def __repr__(self) -> str:
        return self.type
