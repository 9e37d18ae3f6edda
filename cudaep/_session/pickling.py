"""What a session's pickle holds. Every later release must open it, so it has only built-in types and ONNX.

Format 1 is a dict:

- `format`: 1.
- `source`: what messages call the model.
- `onnx`: the bytes of an ONNX file.
- `files`: the bytes of its external data files by location. Each weight has one, so protobuf's 2 GiB is no limit.
- `options`: the session's keyword arguments as they were given, but for the stream.
- `attributes`: the public attributes that the caller has set on the session.
"""

from __future__ import annotations

import copyreg
import inspect
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cudaep._errors import ModelError, UnsupportedError
from cudaep._graph import Bundle, Model

FORMAT = 1


def options_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The options among the constructor's `locals()`, so that a new one travels without being listed."""
    options = {name: x for name, x in arguments.items() if name not in ("self", "model", "stream")}
    return {name: x.item() if isinstance(x, np.generic) else x for name, x in options.items()}


def reduce(session: object, model: Model, options: Mapping[str, Any], protocol: int) -> tuple[Any, ...]:
    bundle = model.stored.bundle(model.source)
    # From protocol 5 on, the weights go to the file or the socket without a copy.
    wrap = pickle.PickleBuffer if protocol >= 5 else bytes
    state = {
        "format": FORMAT,
        "source": bundle.source,
        "onnx": bundle.main_file,
        "files": {location: wrap(data) for location, data in bundle.files.items()},
        "options": dict(options),
        "attributes": {name: x for name, x in vars(session).items() if not name.startswith("_")},
    }
    return copyreg.__newobj__, (type(session),), state  # type: ignore[attr-defined]


def restore(session: object, construct: Callable[..., None], state: Mapping[str, Any]) -> None:
    try:
        if state["format"] > FORMAT:
            raise UnsupportedError(
                f"the session was pickled in format {state['format']}, but this cudaep reads up to format {FORMAT}; "
                "upgrade cudaep"
            )
        bundle = Bundle(state["source"], bytes(state["onnx"]), dict(state["files"]))
        options, attributes = dict(state["options"]), dict(state["attributes"])
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(f"the session's pickle is damaged: {error!r}") from None
    if unknown := sorted(options.keys() - inspect.signature(construct).parameters.keys()):
        raise UnsupportedError(f"the pickled session has the options {unknown}, which this cudaep lacks; upgrade it")
    construct(session, bundle, **options)
    vars(session).update(attributes)
