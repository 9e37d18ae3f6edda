"""The source of the kernels that are not generated, which are in kernels/."""

from __future__ import annotations

import functools
import re
from pathlib import Path

from cudaep._errors import DeviceError

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_KERNEL = re.compile(r'extern\s+"C"\s+__global__\s+void\s+(?:__launch_bounds__\s*\([^)]*\)\s*)?(\w+)\s*\(')


def kernel_directory() -> Path:
    """The folder of the kernels: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[2]
    installed = package / "_kernels"
    return installed if installed.is_dir() else package.parent / "kernels"


@functools.cache
def kernel_source(file: str) -> str:
    """A file with its headers pasted in, so that the text alone is a complete cache key."""
    try:
        text = (kernel_directory() / file).read_text(encoding="utf-8")
    except OSError as error:
        raise DeviceError(f"cudaep's installation lacks the kernel file {file}: {error}") from error

    def paste(include: re.Match[str]) -> str:
        following = text.count("\n", 0, include.start()) + 2
        return f"{kernel_source(include[1])}#line {following}"

    return _INCLUDE.sub(paste, text)


def kernel_names(source: str) -> list[str]:
    """The `extern "C"` kernels that `source` defines."""
    return list(dict.fromkeys(_KERNEL.findall(_COMMENT.sub("", source))))
