"""The provider's options."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from cudaep._errors import FeedError
from cudaep._execution import LAUNCHES
from cudaep._session.feeds import quoted
from cudaep.ort._abi import api, read_pairs

PROVIDER = "CuPyExecutionProvider"

_PREFIX = f"ep.{PROVIDER.lower()}."
_NO_FALLBACK = "session.disable_cpu_ep_fallback"
_CHOICES = {
    "loop": ("fused", "kernel"),
    "claim": ("faster", "all"),
    "tier": ("auto", "compiled", "eager"),
    "launch": ("auto", *LAUNCHES),
}


class Options(NamedTuple):
    """The options of one session's provider, checked."""

    device: str
    loop: str = "fused"
    claim: str = "faster"
    tier: str = "auto"
    launch: str = "auto"
    memory_limit: int | None = None

    @property
    def claims_all(self) -> bool:
        """Whether speed is no concern. Kernels and tiers are asked for in order to see them run."""
        return self.claim == "all" or self.loop == "kernel" or self.tier != "auto"


def given_options(session_options: int) -> dict[str, str]:
    """The provider's entries in an OrtSessionOptions, without their prefix, and what the session's own imply."""
    pairs = api.GetSessionOptionsConfigEntries(session_options)
    try:
        entries = read_pairs(pairs)
    finally:
        api.ReleaseKeyValuePairs(pairs)
    given = {key.removeprefix(_PREFIX): x for key, x in entries.items() if key.startswith(_PREFIX)}
    if entries.get(_NO_FALLBACK) == "1" and given.get("claim", "faster") == "faster":
        given["claim"] = "all"
    return given


def parse_options(given: Mapping[str, str], selected_device: str) -> Options:
    # onnxruntime has already selected the device by `device_id`.
    options = {"device": selected_device} | {key: value for key, value in given.items() if key != "device_id"}
    if unknown := [key for key in options if key not in Options._fields]:
        raise FeedError(f"{PROVIDER} has no option {quoted(unknown)}; its options are {quoted(list(Options._fields))}")
    for key, choices in _CHOICES.items():
        if key in options and options[key] not in choices:
            raise FeedError(f"expected the option '{key}' to be one of {quoted(list(choices))}, found {options[key]!r}")
    limit = options.pop("memory_limit", None)
    if limit is not None and not re.fullmatch(r"[1-9][0-9]{0,17}", limit):
        raise FeedError(f"expected the option 'memory_limit' to be a whole number of bytes, found {limit!r}")
    return Options(**options, memory_limit=int(limit) if limit else None)
