"""The provider's options."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from cudaep._errors import FeedError
from cudaep._execution import LAUNCHES, TIERS
from cudaep._session.arguments import as_seconds, as_seed, require_choice, whole_number
from cudaep._session.compatibility import CUPY
from cudaep._session.feeds import quoted
from cudaep.ort._abi import api, read_pairs

PROVIDER = CUPY

_PREFIX = f"ep.{PROVIDER.lower()}."
_NO_FALLBACK = "session.disable_cpu_ep_fallback"
_CHOICES = {
    "loop": ("fused", "kernel"),
    "claim": ("faster", "all"),
    "tier": TIERS,
    "launch": ("auto", *LAUNCHES),
}
_NUMBERS: dict[str, Callable[[str, Any], Any]] = {
    "memory_limit": functools.partial(whole_number, least=1),
    "seed": as_seed,
    "timeout": as_seconds,
}


class Options(NamedTuple):
    """The options of one session's provider, checked."""

    device: str
    loop: str = "fused"
    claim: str = "faster"
    tier: str = "auto"
    launch: str = "auto"
    memory_limit: int | None = None
    seed: int | None = None
    timeout: float | None = None
    check_finite: bool = False

    @property
    def needs_every_node(self) -> bool:
        """Whether an option would fail to act on a node that is left to another provider."""
        return self.seed is not None or self.timeout is not None or self.check_finite

    @property
    def claims_all(self) -> bool:
        """Whether speed is no concern. Kernels and tiers are asked for in order to see them run."""
        return self.claim == "all" or self.loop == "kernel" or self.tier != "auto" or self.needs_every_node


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
    options: dict[str, Any] = {"device": selected_device} | {key: x for key, x in given.items() if key != "device_id"}
    if unknown := [key for key in options if key not in Options._fields]:
        raise FeedError(f"{PROVIDER} has no option {quoted(unknown)}; its options are {quoted(list(Options._fields))}")
    for key in options.keys() & _CHOICES.keys():
        require_choice(f"the option '{key}'", options[key], _CHOICES[key])
    for key in options.keys() & _NUMBERS.keys():
        value = _literal(options[key])
        options[key] = None if value is None else _NUMBERS[key](f"the option '{key}'", value)
    if "check_finite" in options:
        require_choice("the option 'check_finite'", options["check_finite"].lower(), ("true", "false", "1", "0"))
        options["check_finite"] = options["check_finite"].lower() in ("true", "1")
    if options.get("check_finite") and options.get("loop") == "kernel":
        raise FeedError("the option 'check_finite' follows values through a whole region, so it needs 'loop': 'fused'")
    return Options(**options)


def _literal(text: str) -> Any:
    """An option's value again, of which onnxruntime has made a string."""
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError):
        return text
