"""Checking feeds against the model's inputs. Whatever form an array comes in, it leaves as NumPy's or the device's."""

from __future__ import annotations

import difflib
import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from cudaep._devices import Array, Device, asnumpy
from cudaep._devices.host import plain
from cudaep._dtypes import FLOAT32, MAX_RANK, OBJECT, SUPPORTED, DType, HostArray, describe
from cudaep._errors import Error, FeedError
from cudaep._execution import Raw, RawSequence
from cudaep._graph import Value, ValueType
from cudaep._primitives import HostValue
from cudaep._session.numbers import NUMBER_FEEDS, from_numbers


class Feeds:
    """The inputs of a model, as feeds are checked against them."""

    def __init__(self, inputs: tuple[Value, ...], defaults: Mapping[Value, Raw], device: Device) -> None:
        self._inputs = [_Input(value, device) for value in inputs]
        self._defaults = {value.name: default for value, default in defaults.items()}
        self._names = {value.name for value in inputs}

    def bind(self, feeds: Mapping[str, Any]) -> list[Raw]:
        """One value for each of the graph's inputs."""
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise FeedError(f"expected the feeds as a dict from input names to arrays, found {type(feeds).__name__}")
        if not self._names.issuperset(feeds):
            unknown, known = [name for name in feeds if name not in self._names], [x.name for x in self._inputs]
            close = difflib.get_close_matches(str(unknown[0]), [name for name in known if name not in feeds], 1)
            mend = f"; did you mean {quoted(close)}?" if close else ""
            raise FeedError(f"the model has no input {quoted(unknown)}; its inputs are {quoted(known) or 'none'}{mend}")
        bound = []
        for x in self._inputs:
            if x.name not in feeds:
                bound.append(self._absent(x, feeds))
            else:
                is_as_before = type(feed := feeds[x.name]) is np.ndarray and (feed.dtype, feed.shape) == x.accepted
                bound.append(feed if is_as_before else x.bind(feed))
        return bound

    def _absent(self, wanted: _Input, feeds: Mapping[str, Any]) -> Raw:
        if wanted.name in self._defaults or wanted.type.optional:
            return self._defaults.get(wanted.name)
        needed = [x.name for x in self._inputs if not (x.name in feeds or x.name in self._defaults or x.type.optional)]
        raise FeedError(f"no feed for the input {quoted(needed)}")


def quoted(names: list[Any]) -> str:
    return ", ".join(f"'{name}'" if isinstance(name, str) else repr(name) for name in names)


class _Input:
    """One input, and the type of the array that it last accepted, which needs no second check."""

    def __init__(self, value: Value, device: Device) -> None:
        self.name, self.type, self._device = value.name, value.type or ValueType(), device
        self.accepted: tuple[DType, tuple[int, ...]] | None = None
        self._rank, self._fixed = -1, list[tuple[int, int]]()
        if self.type.kind == "tensor" and not self.type.host and self.type.dtype in SUPPORTED:
            shape = self.type.shape
            self._rank = -1 if shape is None or len(shape) > MAX_RANK else len(shape)
            self._fixed = [(axis, size) for axis, size in enumerate(shape or ()) if isinstance(size, int) and size >= 0]

    def bind(self, feed: Any) -> Raw:
        # A step model has dozens of inputs whose lengths change in every call.
        if type(feed) is np.ndarray and len(shape := feed.shape) == self._rank and feed.dtype == self.type.dtype:
            for axis, size in self._fixed:
                if shape[axis] != size:
                    break
            else:
                self.accepted = feed.dtype, shape
                return feed
        if feed is None and self.type.optional:
            return None
        if self.type.host:
            return self._on_host(feed)
        if self.type.kind == "tensor":
            array = self._tensor(feed)
            self.accepted = array.dtype, array.shape
            return array
        if not isinstance(feed, list | tuple):
            raise FeedError(f"the input '{self.name}': expected a list of arrays, found {type(feed).__name__}")
        items = [self._tensor(item, k) for k, item in enumerate(feed)]
        dtype = items[0].dtype if items else FLOAT32 if self.type.dtype is None else self.type.dtype
        if any(item.dtype != dtype for item in items):
            raise FeedError(f"the input '{self.name}': expected items of one type, found {dtype} and others")
        return RawSequence(dtype, items)

    def _on_host(self, feed: Any) -> Raw:
        expected = f"the input '{self.name}': expected {self.type.host}"
        try:
            bound = _host_feed(feed, self.type)
        except (TypeError, ValueError) as error:
            raise FeedError(f"{expected}, {error}") from None
        shape = self.type.shape if self.type.kind == "tensor" else None
        if shape is not None and not _fits(bound.value.shape, shape):
            raise FeedError(f"{expected} of shape {list(shape)}, found {list(bound.value.shape)}")
        return bound

    def _tensor(self, feed: Any, item: int | None = None) -> Array:
        """The feed, or an `item` of it, as an array of the declared type."""
        dtype, shape = self.type.dtype, self.type.shape if self.type.kind == "tensor" else None

        def refusal(found: str) -> FeedError:
            wanted = describe("a tensor" if dtype is None else dtype, ("?" if d is None else d for d in shape or ()))
            what = f"{'' if item is None else f'item {item} of '}the input '{self.name}'"
            return FeedError(f"{what}: expected {wanted if shape is not None else wanted[:-2]}, found {found}")

        try:
            array = self._array(feed)
        except (Error, TypeError, ValueError, OverflowError, BufferError, RuntimeError) as error:
            raise refusal(f"a {type(feed).__name__} that cannot be used: {error}") from None
        if array.dtype not in SUPPORTED or (dtype is not None and array.dtype != dtype):
            mend = "" if dtype is None else f"; convert it with {_conversion(feed, dtype)}"
        elif array.ndim > MAX_RANK:
            mend = f"; the limit is {MAX_RANK} axes"
        elif shape in ((), (1,)) and array.shape in ((), (1,)) and array.shape != shape:
            return self._device.xp.reshape(array, shape) if not isinstance(array, np.ndarray) else array.reshape(shape)
        elif shape is not None and not _fits(array.shape, shape):
            mend = f"; {_reshaping(array.shape, shape)}"
        else:
            return array
        raise refusal(describe(array.dtype, array.shape) + mend)

    def _array(self, feed: Any) -> Array:
        if isinstance(feed, NUMBER_FEEDS):
            return from_numbers(feed, self.type.dtype, may_overflow=True)
        if not isinstance(feed, np.ndarray):
            if hasattr(type(feed), "toarray") or "sparse" in str(getattr(feed, "layout", "")):
                raise TypeError(
                    f"it is sparse; convert it with .{'toarray' if hasattr(feed, 'toarray') else 'to_dense'}()"
                )
            if (adopted := self._device.adopt(feed := plain(feed))) is not None:
                return adopted
            if feed is None or isinstance(feed, str | bytes | Mapping) or _is_boxed(feed := asnumpy(feed)):
                raise TypeError("it is not an array")
        if (masked := sys.modules.get("numpy.ma")) and masked.is_masked(feed):
            raise ValueError("some elements are masked; give them a value with .filled(value)")
        array = np.asarray(feed)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _is_boxed(array: HostArray) -> bool:
    """Whether NumPy, not knowing what it was given, has made that the one element of an array."""
    return array.dtype.hasobject and not array.ndim


def _conversion(feed: Any, dtype: DType) -> str:
    if (torch := sys.modules.get("torch")) and isinstance(feed, torch.Tensor):
        return f".to(torch.{dtype})"
    return f".astype('{dtype}')" if hasattr(feed, "astype") else f"numpy.asarray(feed, '{dtype}')"


def _reshaping(shape: tuple[int, ...], declared: tuple[int | str | None, ...]) -> str:
    """The likeliest mend."""
    if _fits((1, *shape), declared):
        return "add a leading axis with [None]"
    if shape[:1] == (1,) and _fits(shape[1:], declared):
        return "drop the leading axis with [0]"
    if _fits(shape[::-1], declared):
        return "transpose it, or reshape it"
    wanted = [d if isinstance(d, int) and d >= 0 else -1 for d in declared]
    size, fixed = math.prod(shape), abs(math.prod(wanted))
    if wanted.count(-1) <= 1 and fixed and (size % fixed == 0 if -1 in wanted else size == fixed):
        return f"reshape it with .reshape({tuple(wanted)})"
    if len(shape) != len(declared):
        return f"give it {len(declared)} axes"
    return "the model has fixed that size; pad or cut the feed, or export the model with a dynamic axis"


def _fits(shape: tuple[int, ...], declared: tuple[int | str | None, ...]) -> bool:
    pairs = zip(shape, declared, strict=False)
    return len(shape) == len(declared) and all(not isinstance(d, int) or d < 0 or d == size for size, d in pairs)


def _host_feed(feed: Any, declared: ValueType) -> HostValue:
    """A feed of strings, maps or a narrow type, which stays on the host. TypeError or ValueError says what is wrong."""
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
