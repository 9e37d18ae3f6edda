"""Feeds of the types that stay on the host: strings, maps and the narrow number types."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from cudaep._dtypes import OBJECT, HostArray, describe
from cudaep._graph import ValueType
from cudaep._primitives import HostValue


def host_feed(feed: Any, declared: ValueType) -> HostValue:
    """Raises TypeError or ValueError with what is wrong."""
    assert declared.host is not None
    if declared.kind != "sequence":
        return HostValue(_item(feed, declared), declared.host)
    if not isinstance(feed, list | tuple):
        raise TypeError(f"found a {type(feed).__name__}, which is no list")
    return HostValue([_item(item, declared) for item in feed], declared.host)


def _item(feed: Any, declared: ValueType) -> HostArray | dict[Any, Any]:
    if declared.dtype is None:
        if not isinstance(feed, Mapping):
            raise TypeError(f"found a {type(feed).__name__}, which is no dict")
        return {_python(key): _python(value) for key, value in feed.items()}
    if declared.dtype == OBJECT:
        items = np.array(feed, OBJECT)
        return np.array(list(map(_string, items.ravel())), OBJECT).reshape(items.shape)
    array = np.asarray(feed)
    if array.dtype != declared.dtype:
        raise TypeError(
            f"found {describe(array.dtype, array.shape)}; convert it with .astype(ml_dtypes.{declared.dtype})"
        )
    return array


def _python(item: object) -> object:
    return item.item() if isinstance(item, np.generic) else item


def _string(item: object) -> str:
    if not isinstance(item, str | bytes):
        raise TypeError(f"found an element of type {type(item).__name__}")
    return item.decode() if isinstance(item, bytes) else str(item)
