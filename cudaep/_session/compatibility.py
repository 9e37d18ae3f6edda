"""What a session does with the arguments and methods of onnxruntime's: it follows them, or points to the plugin."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeAlias

from cudaep._devices import open_device
from cudaep._errors import DeviceError, FeedError, UnsupportedError

CUPY, CUDA, CPU = "CuPyExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]

_P = ParamSpec("_P")

_DEVICES = {CUPY: "auto", CUDA: "cuda", CPU: "cpu"}
_ARGUMENTS = frozenset(
    "path_or_bytes sess_options provider_options disabled_optimizers enable_fallback read_config_from_model".split()  # noqa: SIM905
)
_METHODS = frozenset(
    """io_binding run_with_iobinding run_with_ort_values run_with_ortvaluevector run_async get_provider_options
    get_session_options set_providers disable_fallback enable_fallback end_profiling get_profiling_start_time_ns
    get_tuning_results set_tuning_results set_ep_dynamic_options get_input_memory_infos get_output_memory_infos
    get_input_epdevices get_provider_graph_assignment_info create_ortvalue_from_shape_and_type release_captured_graph
    _model_path""".split()  # noqa: SIM905
)


class NoSuchMethodError(UnsupportedError, AttributeError):
    """The error for a method that only onnxruntime's session has. `hasattr` still answers."""


def refusal(what: str, kind: type[UnsupportedError] = UnsupportedError) -> UnsupportedError:
    return kind(
        f"{what} is onnxruntime's, and cudaep.InferenceSession lacks it. The plugin runs cudaep inside a real session: "
        f"call cudaep.ort.register(), then onnxruntime.InferenceSession(model, providers=['{CUPY}'])"
    )


def missing_attribute(session: object, name: str) -> Any:
    """A session's `__getattr__`."""
    if name in _METHODS:
        raise refusal(name, NoSuchMethodError)
    return object.__getattribute__(session, name)


def taking_onnxruntime_arguments(construct: Callable[_P, None]) -> Callable[_P, None]:
    """A session's constructor, which also understands a call that was written for onnxruntime's.

    That has `sess_options`, `providers` and `provider_options` after the model. None asks for nothing.
    """

    @functools.wraps(construct)
    def translated(*arguments: Any, **keywords: Any) -> None:
        if len(arguments) > 2 and (arguments[2] is None or type(arguments[2]).__name__ == "SessionOptions"):
            keywords = (
                dict(zip(("sess_options", "providers", "provider_options"), arguments[2:], strict=False)) | keywords
            )
            arguments = arguments[:2]
        for name in _ARGUMENTS.intersection(keywords):
            if keywords.pop(name) is not None:
                raise refusal(f"the argument {name}")
        construct(*arguments, **keywords)

    return translated


def listed(providers: Any) -> list[tuple[str, dict[str, str]]]:
    """Each provider with its options, in built-in types."""
    entries = providers if isinstance(providers, Iterable) and not isinstance(providers, str) else [providers]
    pairs = []
    for entry in () if providers is None else entries:
        match (entry, {}) if isinstance(entry, str) else entry:
            case (str(name), Mapping() as options) if name.casefold().endswith("executionprovider"):
                name = next((x for x in _DEVICES if x.casefold() == name.casefold()), str(name))
                pairs.append((name, {str(key): str(value) for key, value in options.items()}))
            case _:
                raise FeedError(f"expected providers as a list of names such as '{CUDA}', found {entry!r} in it")
    return pairs


def choose(providers: Providers) -> tuple[str, str]:
    """The first provider whose device can be used, and that device."""
    failure: DeviceError | None = None
    for name, options in (pairs := listed(providers)):
        if name not in _DEVICES:
            continue
        if others := sorted(options.keys() - {"device_id", *["device"] * (name == CUPY)}):
            if name == CUPY and others[0] in ("tier", "launch", "memory_limit", "seed"):
                raise FeedError(f"expected {others[0]} as a keyword of the session, found it in the options of {name}")
            raise refusal(f"the option {others[0]!r} of {name}")
        device = f"cuda:{options['device_id']}" if "device_id" in options and name != CPU else _DEVICES[name]
        try:
            return name, open_device(options.get("device", device)).name
        except DeviceError as error:
            if "device" in options:
                raise
            failure = failure or error
    raise failure or refusal(pairs[0][0])


def in_use(device: str, chosen: str) -> list[str]:
    """The providers that stand for a device. As in onnxruntime, the CPU's comes last."""
    first = chosen or {"cpu": CPU, "sim": CUPY}.get(device, CUDA)
    return list(dict.fromkeys([first, CPU]))
