"""Compiled code on disk, shared between processes.

An entry is the code followed by its SHA-256. Loaders ignore the tail, and one rename publishes both, so racing
processes need no lock and a damaged entry is seen before it is mapped (a truncated library would raise SIGBUS).
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import re
import secrets
import stat
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx

from cudaep._errors import DeviceError

logger = logging.getLogger(__name__)

_DIGEST_BYTES = hashlib.sha256().digest_size

MOST_BYTES = 1 << 30
"""Beyond this, the entries that have been unused for longest go."""

_ABANDONED_SECONDS = 3600
_OURS = re.compile(r"[0-9a-f]{40}\.\w+(?P<partial>\.\w+\.partial)?")
"""The directory may be one that the user keeps other files in."""

_PACKAGE, _IMPORTED = Path(__file__).parents[1], time.time()

_written_since_sweep: dict[Path, int] = {}


@dataclass(frozen=True)
class Entry:
    """A file of the cache, and its contents without the digest."""

    path: Path
    content: bytes


def directory() -> Path:
    """Where entries are kept, if it can be written."""
    if chosen := os.environ.get("CUDAEP_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    return Path(os.path.abspath(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")), "cudaep")


@functools.cache
def build_id() -> str:
    """A digest of cudaep's own source and its libraries' versions, for the key of whatever they compute."""
    digest = hashlib.sha256(repr((sys.version, np.__version__, onnx.__version__, ml_dtypes.__version__)).encode())
    sources = sorted(path for path in _PACKAGE.rglob("*") if path.suffix in (".py", ".h"))
    for path in sources:
        digest.update(path.read_bytes())
    # After an upgrade or an edit under this process, the files no longer say what it runs.
    is_current = sources and all(max(x.st_mtime, x.st_ctime) < _IMPORTED for x in map(Path.stat, sources))
    return digest.hexdigest() if is_current else secrets.token_hex(32)


def find(key: Sequence[str], suffix: str) -> Entry | None:
    """The entry for `key`, if there is an intact one."""
    return _find(_path(key, suffix))


def _find(preferred: Path) -> Entry | None:
    spare = _spare_directory.cache_info().currsize
    return _read(preferred) or (_read(Path(_spare_directory().name, preferred.name)) if spare else None)


def _path(key: Sequence[str], suffix: str) -> Path:
    name = hashlib.sha256(repr(tuple(key)).encode()).hexdigest()[:40] + suffix
    if problem := exposure(folder := directory()):
        message = f"cudaep does not use the code cache {folder}, because {problem}"
        warnings.warn(f"{message}; mend that, or set CUDAEP_CACHE_DIR", RuntimeWarning, stacklevel=1)
        return Path(_spare_directory().name, name)
    return folder / name


def fetch(key: Sequence[str], suffix: str, build: Callable[[], bytes]) -> Entry:
    """The entry for `key`, which must hold everything that `build` depends on. It is built unless it is intact."""
    if entry := _find(preferred := _path(key, suffix)):
        return entry
    content = build()
    try:
        return _write(preferred, content)
    except OSError as error:
        logger.info("cannot write to the code cache (%s), so this process uses a temporary one", error)
    try:
        return _write(Path(_spare_directory().name, preferred.name), content)
    except OSError as error:
        raise DeviceError(
            f"cannot store compiled code in {preferred.parent} or in a temporary directory ({error}); "
            "set CUDAEP_CACHE_DIR to a writable directory"
        ) from error


def exposure(folder: Path) -> str | None:
    """How another user could plant code in `folder`, if one could."""
    try:
        return _exposure(folder.stat())
    except OSError:
        return None


def _exposure(status: os.stat_result) -> str | None:
    if os.name != "posix":
        return None
    if status.st_uid not in (os.geteuid(), 0):
        return "it belongs to another user"
    if status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)):
        return "other users can write to it (chmod go-w)"
    return None


def _is_own_group(number: int) -> bool:
    """Many systems give each user a group of the same name, and let that group write to every new directory."""
    import grp
    import pwd

    try:
        group, user = grp.getgrgid(number), pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return False
    return {group.gr_name, *group.gr_mem} == {user}


@functools.cache
def _spare_directory() -> tempfile.TemporaryDirectory[str]:
    # Private to the process: code under a predictable name in a shared directory could be planted by another user.
    return tempfile.TemporaryDirectory(prefix="cudaep-", ignore_cleanup_errors=True)


def _read(path: Path) -> Entry | None:
    try:
        if _exposure(path.stat()):
            return None
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    content, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    return Entry(path, content) if hashlib.sha256(content).digest() == digest else None


def _write(path: Path, content: bytes) -> Entry:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if problem := exposure(path.parent):  # Someone has made it in the meantime.
        raise PermissionError(problem)
    _make_room(path.parent, len(content) + _DIGEST_BYTES)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.", suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content + hashlib.sha256(content).digest())
        os.replace(partial, path)
    except BaseException:
        os.unlink(partial)
        raise
    return Entry(path, content)


def _make_room(folder: Path, size: int) -> None:
    """Listing the directory is slow, so a process does it at its first write, and leaves room for many more."""
    slack = MOST_BYTES // 16
    written = _written_since_sweep.get(folder, slack) + size
    _written_since_sweep[folder] = written if written <= slack else 0
    if written <= slack:
        return
    entries = []
    for path in folder.iterdir():
        # Another process may be sweeping too. One that has loaded an entry keeps it, with or without its name.
        with contextlib.suppress(OSError):
            if match := _OURS.fullmatch(path.name):
                status = path.stat()
                if not match["partial"]:
                    entries.append((status.st_mtime_ns, status.st_size, path))
                elif status.st_mtime < time.time() - _ABANDONED_SECONDS:
                    path.unlink()
    kept = slack + size
    for _, stored, path in sorted(entries, reverse=True):
        if (kept := kept + stored) > MOST_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
