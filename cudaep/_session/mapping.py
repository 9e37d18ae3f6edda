"""A model as `InferenceSession.map` runs it: inside a `Map`, with some of its feeds given for each instance."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cudaep._devices import Device
from cudaep._dtypes import describe
from cudaep._errors import FeedError
from cudaep._execution import Raw
from cudaep._graph import MAP, Graph, Map, Value, ValueType
from cudaep._session.feeds import Feeds, quoted

_SINGLE = ((), (1,))


class MappedModel:
    """The `graph` that maps a model's over some of its inputs, and the checks of its feeds."""

    def __init__(self, model: Graph, defaults: Mapping[Value, Raw], device: Device, over: frozenset[str]) -> None:
        names = [value.name for value in model.inputs]
        if unknown := sorted(over.difference(names)):
            raise FeedError(f"over: the model has no input {quoted(unknown)}; its inputs are {quoted(names) or 'none'}")
        self._device, self._inputs = device, model.inputs
        self._over = tuple(k for k, name in enumerate(names) if name in over)
        checked = [Value(x.name, _checked_type(x.type)) if x.name in over else x for x in model.inputs]
        # The instances of all mapped inputs have one name, and so are one variable. A stored program goes by names.
        inputs = tuple(
            Value(f"{x.name}[]", _with_instances(x.type)) if x.name in over else replace(x) for x in model.inputs
        )
        outputs = tuple(Value(f"{x.name} {part}") for x in model.outputs for part in ("elements", "shapes"))
        self.graph = Graph(
            inputs, outputs, (Map("Map", "", 0, MAP, inputs, outputs, {"body": model}, over=self._over),)
        )
        self._listed = {
            x.name: Feeds((x,), {}, device) for x in model.inputs if x.name in over and not _is_array(x.type)
        }
        self._arrays = [x for x in checked if x.name not in self._listed]
        self._feeds = Feeds(tuple(self._arrays), {x: y for x, y in defaults.items() if x.name not in over}, device)

    def bind(self, feeds: Mapping[str, Any]) -> list[Any]:
        """One value for each input. A mapped one that is no plain tensor becomes a list."""
        rest = {x: y for x, y in feeds.items() if x not in self._listed} if isinstance(feeds, Mapping) else feeds
        if isinstance(rest, dict):  # A run converts each of these numbers, as it does those of a list.
            rest |= {x: y.tolist() for x, y in rest.items() if self._needs_converting(x, y)}
        found: dict[str, Any] = dict(zip((x.name for x in self._arrays), self._feeds.bind(rest), strict=True))
        for name, each in self._listed.items():
            if isinstance(feed := feeds.get(name), str | bytes | Mapping) or not hasattr(feed, "__iter__"):
                raise FeedError(f"the input '{name}': expected a list with a value for each instance, found {feed!r}")
            found[name] = [each.bind({name: item})[0] for item in feed]  # type: ignore[union-attr]
        counts = {}
        for value in (self._inputs[k] for k in self._over):
            found[value.name], counts[value.name] = self._instances(value, found[value.name])
        if len(set(counts.values())) > 1 or 0 in counts.values():
            listed = ", ".join(f"{count} in '{name}'" for name, count in counts.items())
            raise FeedError(
                f"expected the feeds in over to have the same number of instances, 1 or more, found {listed}"
            )
        return [found[x.name] for x in self._inputs]

    def _needs_converting(self, name: str, feed: Any) -> bool:
        """Whether a feed is a NumPy vector of another type, with an instance of a scalar input in each element."""
        is_numbers = isinstance(feed, np.ndarray) and feed.ndim == 1 and feed.dtype.kind in "fiub"
        declared = next((self._inputs[k].type for k in self._over if self._inputs[k].name == name), None)
        return (
            is_numbers
            and declared is not None
            and declared.shape in _SINGLE
            and declared.dtype not in (None, feed.dtype)
        )

    def _instances(self, value: Value, feed: Any) -> tuple[Any, int]:
        """A mapped feed and its number of instances. As in a run, a scalar and a vector of one stand for each other."""
        if isinstance(feed, list):
            return feed, len(feed)
        shape = value.type.shape if value.type else None
        if shape in _SINGLE and feed.shape and feed.shape[1:] in _SINGLE:
            xp = np if isinstance(feed, np.ndarray) else self._device.xp
            feed = xp.reshape(feed, (feed.shape[0], *shape))
        elif not feed.shape or shape in _SINGLE:
            problem = "expected one more axis than a run takes, with the instances"
            raise FeedError(f"the input '{value.name}': {problem}, found {describe(feed.dtype, feed.shape)}")
        return feed, feed.shape[0]


def _is_array(declared: ValueType | None) -> bool:
    return declared is None or (declared.kind == "tensor" and not declared.optional and not declared.host)


def _with_instances(declared: ValueType | None) -> ValueType | None:
    if declared is None or declared.shape is None:
        return declared
    return replace(declared, shape=("instances", *declared.shape))


def _checked_type(declared: ValueType | None) -> ValueType | None:
    return replace(declared, shape=None) if declared and declared.shape in _SINGLE else _with_instances(declared)
