"""From the words on a command line to a model's feeds.

Each file and array is matched to an input, and each value converted to that input's element type. Only their names tell
which arrays of an archive are a sequence's items.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from cudaep._cli import literals, tensor_files
from cudaep._dtypes import OBJECT, DType, HostArray
from cudaep._errors import FeedError, printable
from cudaep._graph import NodeArg
from cudaep._session import InferenceSession
from cudaep._session.feeds import quoted
from cudaep._session.numbers import WHOLE, converted, from_numbers, is_numeric

_NUMBERED = re.compile(r"(input|arr)_([0-9]{1,9})")
"""A position, as ONNX's test data and `numpy.savez` spell it."""

_SUFFIXES = (".npy", ".npz", ".pb")


class _Feed(NamedTuple):
    """A value for the input `name`, and the file or the key that it came from."""

    name: str
    value: Any
    origin: str


class GivenInputs:
    """The `feeds` that the words give, a later word replacing an earlier one, and the `files` that were read."""

    def __init__(self, session: InferenceSession, words: Sequence[str]) -> None:
        self._ordered = session.get_inputs()
        self._named = {x.name: x for x in (*self._ordered, *session.get_overridable_initializers())}
        self.feeds: dict[str, Any] = {}
        self.files: list[Path] = []
        stems = [Path(word).stem for word in words if self._assigned(word) is None and os.path.isfile(word)]
        for word in words:
            self._add(word, self._read(word, stems))

    def _add(self, word: str, feeds: Iterable[_Feed]) -> None:
        """Take one word's feeds. Inside a folder or an archive nothing is later, so two for an input must agree."""
        seen: dict[str, _Feed] = {}
        for feed in feeds:
            first = seen.setdefault(feed.name, feed)
            if first is not feed and not _same(first.value, feed.value):
                raise FeedError(
                    f"{word}: expected one value for the input '{feed.name}', "
                    f"found '{first.origin}' and '{feed.origin}'"
                )
            self.feeds[feed.name] = feed.value

    def _assigned(self, word: str) -> str | None:
        """The NAME of NAME=..., which may hold "=" itself."""
        return max((name for name in self._named if word.startswith(f"{name}=")), key=len, default=None)

    def _read(self, word: str, stems: Collection[str]) -> Iterator[_Feed]:
        if (name := self._assigned(word)) is not None:
            yield _Feed(name, self._value(self._named[name], word[len(name) + 1 :]), word)
        elif os.path.isdir(word):
            yield from self._folder(Path(word))
        elif "=" in word and not os.path.exists(word):
            raise self._unknown(word.partition("=")[0], word)
        else:
            yield from self._file(Path(word), stems)

    def _value(self, wanted: NodeArg, text: str) -> Any:
        # A shell leaves a tilde alone after some names.
        if not _is_file(expanded := os.path.expanduser(text), text):
            return _from_text(text, wanted)
        self.files.append(path := Path(expanded))
        if not tensor_files.is_numpy(path):
            return tensor_files.read_proto(path, wanted.type)
        if isinstance(stored := tensor_files.read_numpy(path), np.ndarray):
            return _from_stored(stored, wanted, path)
        if _is_sequence(wanted):
            keys = _given_items(wanted.name, stored, path)
            return [_from_stored(stored[key], wanted, path) for key in keys]
        if wanted.name in stored or len(stored) == 1:
            return _from_stored(stored.get(wanted.name, next(iter(stored.values()))), wanted, path)
        raise FeedError(f"{path}: expected one array, or one named '{wanted.name}', found {quoted(list(stored))}")

    def _folder(self, folder: Path) -> Iterator[_Feed]:
        files = sorted([*folder.glob("input_*.pb"), *folder.glob("[!.]*.npy")])
        if files:
            for path in files:
                yield from self._file(path, [file.stem for file in files if file.suffix == path.suffix])
        elif os.path.isdir(folder / "test_data_set_0"):
            yield from self._folder(folder / "test_data_set_0")
        elif self._ordered:
            raise FeedError(f"{folder}: expected input_0.pb or .npy files in the folder, found none")

    def _file(self, path: Path, stems: Collection[str]) -> Iterator[_Feed]:
        self.files.append(path)
        if not tensor_files.is_numpy(path):
            wanted = self._input_of_proto(path)
            # Test data states its types on purpose, so they are not converted.
            yield _Feed(wanted.name, tensor_files.read_proto(path, wanted.type), path.name)
        elif isinstance(stored := tensor_files.read_numpy(path), np.ndarray):
            wanted = self._match(path.stem, stems, path) or self._only(path)
            yield _Feed(wanted.name, _from_stored(stored, wanted, path), path.name)
        else:
            yield from self._archive(path, stored)

    def _archive(self, path: Path, arrays: dict[str, HostArray]) -> Iterator[_Feed]:
        for wanted in filter(_is_sequence, self._named.values()):
            if keys := _own_items(wanted.name, [key for key in arrays if key not in self._named], path):
                yield _Feed(wanted.name, [_from_stored(arrays.pop(key), wanted, path) for key in keys], keys[0])
        for key, array in arrays.items():
            if (match := self._match(key, arrays, path)) is None:
                raise self._unknown(key, path)
            yield _Feed(match.name, _from_stored(array, match, path), key)

    def _input_of_proto(self, path: Path) -> NodeArg:
        """The input of a .pb file: by the name inside it, or else by position, where `input_1.pb` is the second."""
        for name, kind in tensor_files.proto_names(path):
            if name in self._named and tensor_files.proto_kind(self._named[name].type) is kind:
                return self._named[name]
        if not (numbered := _NUMBERED.fullmatch(path.stem)):
            return self._named.get(path.stem) or self._only(path)
        if wanted := self._at(int(numbered[2])):
            return wanted
        if len(self._named) == 1:
            return self._only(path)
        raise self._beyond(path.stem, path)

    def _match(self, label: str, together: Collection[str], path: Path) -> NodeArg | None:
        """The input of a file's stem or an archive's key: by name, or else by position.

        Labels that come `together` and count from 0 are all positions unless all are names, since Keras calls its
        first input `input_1`. If they start later, names and positions may mix only where the two agree.
        """
        if not (numbered := _NUMBERED.fullmatch(label)):
            return self._named.get(label)
        prefix, position = numbered[1], int(numbered[2])
        alike = {x for x in together if (other := _NUMBERED.fullmatch(x)) and other[1] == prefix}
        if alike <= self._named.keys():
            return self._named.get(label) or self._at(position)
        if f"{prefix}_0" not in alike:
            for name in sorted(alike & self._named.keys()):
                if self._at(int(name.rpartition("_")[2])) is not self._named[name]:
                    listed = quoted(sorted(alike))
                    raise FeedError(f"{path}: are {listed} names or positions? Give each input as NAME=FILE")
            return self._at(position)
        if (wanted := self._at(position)) is None:
            raise self._beyond(label, path)
        return wanted

    def _at(self, position: int) -> NodeArg | None:
        return self._ordered[position] if position < len(self._ordered) else None

    def _only(self, path: Path) -> NodeArg:
        if len(self._ordered) != 1 or self._ordered[0].name in self.feeds:
            raise FeedError(f"{path}: which input is it? Write NAME={path}, with one of {quoted(list(self._named))}")
        return self._ordered[0]

    def _beyond(self, label: str, path: Path) -> FeedError:
        known = quoted([x.name for x in self._ordered]) or "none"
        return FeedError(f"{path}: '{label}' counts from 0, and so lies beyond the model's inputs, which are {known}")

    def _unknown(self, name: str, where: object) -> FeedError:
        known = quoted(list(self._named)) or "none"
        return FeedError(f"{where}: the model has no input '{name}'; its inputs are {known}")


def _same(one: Any, other: Any) -> bool:
    if not (isinstance(one, np.ndarray) and isinstance(other, np.ndarray)):
        return False
    return one.dtype == other.dtype and np.array_equal(one, other, equal_nan=one.dtype.kind == "f")


def _own_items(name: str, keys: Collection[str], path: Path) -> list[str]:
    """The keys `name/0`, `name/1` and so on, in order. There may be none."""
    return _numbered_keys(f"{name}/", keys, path)


def _given_items(name: str, keys: Collection[str], path: Path) -> list[str]:
    """The keys of an archive that was given for a sequence: its own, or else all if they differ only in a number."""
    if items := _own_items(name, keys, path):
        return items
    prefixes = {key.rstrip("0123456789") for key in keys}
    if len(prefixes) == 1:
        items = _numbered_keys(prefixes.pop(), keys, path)
    if len(items) != len(keys):
        raise FeedError(
            f"{path}: expected the items of the sequence '{name}' as '{name}/0', '{name}/1' and so on, "
            f"or nothing but the arrays of numpy.savez(file, *items), found {quoted(list(keys))}"
        )
    return items


def _numbered_keys(prefix: str, keys: Collection[str], path: Path) -> list[str]:
    pattern = re.compile(re.escape(prefix) + "([0-9]{1,100})")
    numbered = sorted((int(match[1]), key) for key in keys if (match := pattern.fullmatch(key)))
    for position, (number, key) in enumerate(numbered):
        if number > position:
            raise FeedError(f"{path}: expected items numbered from 0 on, found '{key}' but no '{prefix}{position}'")
        if number < position:
            raise FeedError(f"{path}: expected one item {number}, found '{numbered[number][1]}' and '{key}'")
    return [key for _, key in numbered]


def _is_sequence(wanted: NodeArg) -> bool:
    return "seq(" in wanted.type


def _from_text(text: str, wanted: NodeArg) -> HostArray | list[HostArray]:
    dtype = _element_type(wanted)
    if dtype is not None and dtype == OBJECT and not (text.startswith(("[", '"')) or text.endswith(_SUFFIXES)):
        value: Any = text  # The shell has taken its quotes.
    else:
        try:
            value = literals.parse(text, is_exact=dtype in WHOLE)
        except ValueError as error:
            raise FeedError(
                f"the input '{wanted.name}': expected a file, or a value such as 3, true or [1,2.5], "
                f"but {text!r} is neither{f': {error}' if error.args else ''}"
            ) from None
    if not _is_sequence(wanted):
        return _from_literal(value, wanted)
    if not isinstance(value, list):
        raise FeedError(f"the input '{wanted.name}': expected a list of items, such as [[1,2],[3]], found {text!r}")
    return [_from_literal(item, wanted) for item in value]


def _is_file(path: str, text: str) -> bool:
    """Whether NAME=TEXT means a file. A folder of results that is called `100` does not get in the number's way."""
    with contextlib.suppress(ValueError):
        literals.parse(text)
        with contextlib.suppress(FeedError):
            return os.path.isfile(path) and tensor_files.is_numpy(Path(path))
        return False
    return os.path.exists(path)


def _from_stored(array: HostArray, wanted: NodeArg, file: Path) -> HostArray:
    """A file's array, converted if it fits: NumPy saves float64 and int64 unless told otherwise."""
    where = f"{file}: the input '{wanted.name}'"
    result = _fitted(array, wanted, where)
    if is_numeric(array.dtype) and array.dtype.name != result.dtype.name:
        print(printable(f"cudaep: {where}: converted from {array.dtype.name} to {result.dtype}"), file=sys.stderr)
    return result


def _from_literal(value: Any, wanted: NodeArg) -> HostArray:
    where, dtype = f"the input '{wanted.name}'", _element_type(wanted)
    try:
        array = np.array(value, OBJECT) if dtype is not None and dtype == OBJECT else from_numbers(value, dtype)
    except ValueError as error:
        raise FeedError(f"{where}: {error}") from None
    return _fitted(array, wanted, where)


def _fitted(array: HostArray, wanted: NodeArg, where: str) -> HostArray:
    dtype = _element_type(wanted)
    if wanted.shape == [1] and not array.ndim:
        array = array.reshape(1)
    if dtype is None or array.dtype == dtype:
        return array
    if array.dtype.kind == "U" and dtype == OBJECT:
        return array.astype(OBJECT)
    if array.dtype == f"V{dtype.itemsize}" and dtype.kind == "V":  # As NumPy saves bfloat16.
        return array.view(dtype)
    if not (is_numeric(array.dtype) and is_numeric(dtype)):
        found = "strings" if array.dtype.kind == "U" else array.dtype.name
        raise FeedError(f"{where}: expected {'strings' if dtype == OBJECT else dtype}, found {found}")
    try:
        return converted(array, dtype)
    except ValueError as error:
        raise FeedError(f"{where}: {error}") from None


def _element_type(wanted: NodeArg) -> DType | None:
    match = re.search(r"tensor\((\w+)\)", wanted.type)
    code = onnx.TensorProto.DataType.Value(match[1].upper()) if match else 0
    return onnx.helper.tensor_dtype_to_np_dtype(code) if code else None
