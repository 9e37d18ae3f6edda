"""Calls from onnxruntime into Python, by way of the thunks in `_shim.c`.

A `Native` object is a C struct of such thunks. No Python exception can unwind onnxruntime's C++, so an error becomes a
status, and Ctrl-C is raised once onnxruntime has returned.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import logging
import sys
import threading
from collections.abc import Callable, Mapping
from enum import Enum, auto
from pathlib import Path
from types import FrameType
from typing import Any, ClassVar, TypeVar

from cudaep._devices import toolchain
from cudaep._errors import DeviceError, Error
from cudaep.ort._abi import ORT_FAIL, STRUCT_WORDS, VERSION, Word, api

logger = logging.getLogger("cudaep.ort")

EXPORTS = ("CreateEpFactories", "ReleaseEpFactory", "RegisterCustomOps")
"""The first thunks, which onnxruntime finds by name."""

_THUNKS = 128
_PYTHON = (
    *("Py_IsInitialized", "PyGILState_Ensure", "PyGILState_Release", "PyObject_CallFunction"),
    *("PyLong_AsUnsignedLongLongMask", "PyErr_Fetch", "PyErr_Restore", "PyErr_NormalizeException"),
    *("PyException_SetTraceback", "Py_DecRef"),
)

Method = TypeVar("Method", bound=Callable[..., Any])

live: dict[int, Any] = {}
"""The objects that onnxruntime has not released, by their struct's address."""


class CallbackKind(Enum):
    """The kinds of callback, by what becomes of an exception in one."""

    WORK = auto()
    """Work that can be given up: an exception gives a failed status, and so does Ctrl-C."""
    STATUS = auto()
    """A callback that gives a status. After Ctrl-C it starts again, as onnxruntime may not expect a failure."""
    PLAIN = auto()
    """A callback without a status: an exception is logged, and the result is 0. After Ctrl-C it starts again."""


def leak(value: object) -> None:
    """Keep `value` even through the interpreter's shutdown, during which onnxruntime may still read it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _load() -> ctypes.CDLL:
    source = Path(__file__).with_name("_shim.c")
    if (built := source.with_name("libshim.so")).exists():
        try:
            return ctypes.CDLL(str(built))
        except OSError as error:
            logger.info("compiling the plugin's library again, because the installed one does not load: %s", error)
    try:
        return toolchain.load_library(toolchain.C, source.read_text(encoding="utf-8"), ("-O2", "-shared", "-fPIC"))
    except DeviceError as error:
        raise DeviceError(
            f"the plugin's C library was not built when cudaep was installed, nor can it be now: {error}"
        ) from error


class Shim:
    """The loaded C library, and its table of thunks."""

    def __init__(self) -> None:
        self.library = library = _load()
        self.path: str = library._name
        self.identity = function_address(library.cudaep_identity)
        self._thunks = (Word * 4 * _THUNKS).in_dll(library, "cudaep_thunks")
        self._entries = (Word * _THUNKS).in_dll(library, "cudaep_entries")
        self._host = (Word * (len(_PYTHON) + 2)).in_dll(library, "cudaep_host")
        self._recover = self._recover_from
        self._host[:-1] = [*(function_address(ctypes.pythonapi[name]) for name in _PYTHON), id(self._recover)]
        self._callbacks: dict[int, tuple[Callable[..., int], int, CallbackKind]] = {}
        self._free = list(range(len(EXPORTS), _THUNKS))
        self._lock = threading.Lock()
        leak(self)
        leak(live)

    def use_status_function(self, address: int) -> None:
        self._host[-1] = address

    def thunk(self, function: Callable[..., int], arity: int, kind: CallbackKind, export: str = "") -> int:
        """A C function, for good. Its arguments arrive as 64-bit words, so a narrower one must be masked."""
        number = EXPORTS.index(export) if export else self._take()
        self._callbacks[number] = function, arity, kind
        self._thunks[number][:] = [id(function), arity, kind is not CallbackKind.PLAIN, 0]
        return int(self._entries[number])

    def constant(self, value: int | bytes) -> int:
        """A C function that gives a number or a string."""
        leak(value)
        number = self._take()
        self._thunks[number][3] = function_address(value) if isinstance(value, bytes) else value
        return int(self._entries[number])

    def _take(self) -> int:
        with self._lock:
            if not self._free:
                raise DeviceError(f"the plugin's C library has room for only {_THUNKS} callbacks")
            return self._free.pop()

    def _recover_from(self, number: int, error: BaseException, *arguments: int) -> int:
        """The result of a callback that raised. Whatever this raises comes back here."""
        function, arity, kind = self._callbacks[number]
        if not isinstance(error, Exception):
            _postpone(error, sys._getframe().f_back)
            if kind is not CallbackKind.WORK:
                return function(*arguments[:arity])
        if kind is CallbackKind.PLAIN:
            logger.error("a callback from onnxruntime failed: %s", error, exc_info=error)
            return 0
        logger.debug("a callback from onnxruntime failed", exc_info=error)
        message = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        # Never ORT_EP_FAIL, which onnxruntime's Python class answers by running the model again on the CPU.
        return api.CreateStatus(ORT_FAIL, f"cudaep: {message}".encode(errors="backslashreplace"))


shim = functools.cache(Shim)


class _PostponedInterrupt:
    """A profile function that raises an interrupt in a given frame, in place of another exception.

    Python has no other way to do that. Signalling again would not do, because onnxruntime's own error would reach the
    caller's `except` first.
    """

    def __init__(self, error: BaseException, caller: FrameType) -> None:
        self.error, self._caller = error, caller

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        if frame is self._caller:
            sys.setprofile(None)
            raise self.error


def _postpone(error: BaseException, caller: FrameType | None) -> None:
    """Raise `error` when onnxruntime returns to `caller`. Its own threads have none."""
    if caller is not None:
        sys.setprofile(_PostponedInterrupt(error, caller))


def check_interrupt() -> None:
    """Refuse new work in a thread that has been interrupted."""
    if type(postponed := sys.getprofile()) is _PostponedInterrupt:
        raise postponed.error


def implements(member: str, kind: CallbackKind = CallbackKind.STATUS) -> Callable[[Method], Method]:
    """Make a method the struct's `member`. It gets the C arguments after `this`, and gives a word or None."""

    def mark(method: Method) -> Method:
        method.implements = member, kind  # type: ignore[attr-defined]
        return method

    return mark


class Native:
    """A Python object that onnxruntime holds as a C struct of function pointers.

    It lives until `release`. A subclass calls `__init__` last, so that a failed construction leaks nothing.
    """

    layout: ClassVar[Mapping[str, int]]
    """The word of each member, as in `STRUCTS`."""
    constants: ClassVar[Mapping[str, int | bytes]] = {}
    """The members that give one value for every object of the class, without entering Python."""
    identity_member: ClassVar[str] = ""
    """A member that gives the object's `identity`, likewise."""

    def __init__(self, identity: int = 0) -> None:
        self._words = (Word * (1 + STRUCT_WORDS)).from_buffer_copy(_template(type(self)))  # type: ignore[arg-type]
        self._words[0] = identity
        self.address = ctypes.addressof(self._words) + ctypes.sizeof(Word)
        live[self.address] = self

    def omit(self, *members: str) -> None:
        """Tell onnxruntime that this object lacks some optional members."""
        for member in members:
            self._words[1 + self.layout[member]] = 0

    def release(self) -> None:
        release(self.address)


class Releasable(Native):
    """A `Native` whose struct has the member Release."""

    @implements("Release", CallbackKind.PLAIN)
    def release(self) -> None:
        super().release()


def release(address: int) -> None:
    live.pop(address, None)


@functools.cache
def _template(cls: type[Native]) -> bytes:
    members = {member: _constant(value) for member, value in cls.constants.items()}
    if cls.identity_member:
        members[cls.identity_member] = shim().identity
    for name, method in inspect.getmembers(cls, lambda x: hasattr(x, "implements")):
        member, kind = method.implements
        members[member] = _method_thunk(name, len(inspect.signature(method).parameters), kind)
    template = (Word * (1 + STRUCT_WORDS))(0, VERSION)
    for member, address in members.items():
        template[1 + cls.layout[member]] = address
    return bytes(template)


@functools.cache
def _constant(value: int | bytes) -> int:
    return shim().constant(value)


@functools.cache
def _method_thunk(name: str, arity: int, kind: CallbackKind) -> int:
    is_work = kind is CallbackKind.WORK

    def call(this: int, *arguments: int) -> int:
        if is_work:
            check_interrupt()
        return getattr(live[this], name)(*arguments) or 0

    return shim().thunk(call, arity, kind)
