"""`Generator`, which runs a step decoder's whole loop as one program."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cudaep._devices import Counters, asnumpy, open_device
from cudaep._devices.forking import Lock
from cudaep._dtypes import INT64, HostArray
from cudaep._errors import Error, FeedError, UnsupportedError, reworded
from cudaep._generation import arguments
from cudaep._generation.decoding import Models, decode
from cudaep._generation.last_position import keep_last_position
from cudaep._generation.layout import ENCODER_MASK, HIDDEN, layout_of
from cudaep._generation.settings import setting
from cudaep._graph import ModelLike, Parts
from cudaep._graph.loader import load_parts
from cudaep._jit.python.outside import History
from cudaep._jit.specialization import Specialization
from cudaep._session import InferenceSession
from cudaep._session.arguments import whole_number
from cudaep._session.session import bind_feeds, expect_changes, model_of, steps_showing

_Call = tuple[list[int], tuple[Any, ...]]
"""Some rows of a batch, and `decode` with its arguments for them."""

_BUILDING = Lock()
"""Threads that begin together would otherwise each build a loop, with its own weights on the device."""

_PLACE = re.compile(r"\A.*?decoding\.py, line \d+, in `.*?`: |; called from .*\Z", re.DOTALL)
_OWN_PATH = re.compile(r"\A.*decoding\.py:\d+ [^/]*/?")
_TRIP = re.compile(r"trip (\d+) of '[^']*'")


class Generator:
    """A step decoder in a loop, which picks each token and keeps the KV cache on the device.

    `model` is a decoder as optimum or onnxruntime-genai exports it, in any form that `InferenceSession` takes, or a
    session. A merged encoder-decoder needs its `encoder` too. `device` is as for a session.
    """

    __module__ = "cudaep"

    def __init__(
        self,
        model: ModelLike | InferenceSession,
        encoder: ModelLike | InferenceSession | None = None,
        device: str = "auto",
    ) -> None:
        self._device, parts = open_device(device).name, _parts(model)
        keep_last_position(parts.proto, "logits")
        # These two sessions never run. They check the models, and the loop calls them.
        decoder = InferenceSession(parts, "cpu", "eager")
        first = None if encoder is None else InferenceSession(_parts(encoder), "cpu", "eager")
        layout = layout_of(model_of(decoder))
        if (HIDDEN in dict(layout.inputs)) != (first is not None):
            problem = f"has no input '{HIDDEN}', so it takes no" if first else f"has the input '{HIDDEN}'; pass its"
            raise UnsupportedError(f"{parts.source} {problem} encoder")
        outputs = [x.name for x in first.get_outputs()] if first else [""]
        hidden = next((x for x in outputs if x in ("last_hidden_state", HIDDEN)), outputs[0])
        self._models, self._source = Models(decoder, layout, first, hidden), parts.source
        self._eos = setting(parts.source, "eos_token_id")
        self._history = History()
        self._loops: dict[Specialization, tuple[Any, ...]] = {}
        """Each loop, and the call that it was built for."""
        self._latest: InferenceSession | None = None
        self._seed: int | None = None

    @property
    def device(self) -> str:
        """The device that was chosen, such as "cuda:0" or "cpu"."""
        return self._device

    @property
    def last_run(self) -> Counters:
        """What the latest run cost, as for a session, and if it has sampled, the `seed` that repeats it."""
        return Counters() if self._latest is None else dataclasses.replace(self._latest.last_run, seed=self._seed)

    def generate(
        self,
        input_ids: Any,
        max_new_tokens: int = 32,
        *,
        eos: Any = None,
        attention_mask: Any = None,
        encoder_feeds: Mapping[str, Any] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> HostArray:
        """The new tokens as a NumPy array of int64, with a row for each prompt.

        `input_ids` has a row for each prompt: lists of any lengths, or an array whose padding `attention_mask` marks.

        A row ends with a token in `eos`, which is one or several, and repeats that token until all rows have ended.
        By default it is what the settings beside the model say. `()` never ends a row.

        It takes the likeliest token, unless `temperature`, `top_k` or `top_p` is given. One `seed` gives one result.
        """
        options = temperature, top_k, top_p, seed
        count, calls = self._calls(input_ids, max_new_tokens, eos, attention_mask, encoder_feeds, options)
        found: dict[int, HostArray] = {}
        for rows, root in calls:
            loop, objects = self._loop(root)
            with self._explaining():
                found.update(zip(rows, asnumpy(loop.call(objects, {})).T, strict=True))
        result = np.empty((count, max(map(len, found.values()), default=0)), INT64)
        for row, tokens in found.items():
            result[row, : len(tokens)], result[row, len(tokens) :] = tokens, tokens[-1]
        return result

    def stream(
        self,
        input_ids: Any,
        max_new_tokens: int = 32,
        *,
        eos: Any = None,
        attention_mask: Any = None,
        encoder_feeds: Mapping[str, Any] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[HostArray]:
        """The columns of what `generate` gives, as they come. The model runs only inside `next`."""
        options = temperature, top_k, top_p, seed
        count, calls = self._calls(input_ids, max_new_tokens, eos, attention_mask, encoder_feeds, options)
        return _columns(count, [(rows, self._tokens(*self._loop(root))) for rows, root in calls])

    def _calls(
        self, input_ids: Any, count: Any, eos: Any, mask: Any, encoder_feeds: Any, options: tuple[Any, ...]
    ) -> tuple[int, list[_Call]]:
        """The number of prompts, and the calls for them: as few as the model's batches and padding allow."""
        prompts, count = arguments.prompts(input_ids, mask), whole_number("max_new_tokens", count, 0)
        ends = arguments.end_tokens(next(x for x in (eos, self._eos, ()) if x is not None))
        sampling, source = arguments.sampling(*options), self._encoder_feeds(encoder_feeds, len(prompts))
        self._seed = int(sampling.seed) if sampling.temperature else None
        layout, groups, calls = self._models.layout, dict[int, list[int]](), list[_Call]()
        for row, prompt in enumerate(prompts):
            groups.setdefault(row if layout.takes_one_row else 0 if layout.padding else len(prompt), []).append(row)
        for rows in groups.values() if count else ():
            lengths = np.array([len(prompts[row]) for row in rows], INT64)
            spare = lengths.max() - lengths
            pads = [(n, 0) if layout.padding == "left" else (0, n) for n in spare]
            ids = np.stack([np.pad(prompts[row], pad, "edge") for row, pad in zip(rows, pads, strict=True)])
            own = source if len(groups) == 1 else {name: asnumpy(x)[rows] for name, x in source.items()}
            seed = np.uint64((int(sampling.seed) + (rows[0] << 32)) % 2**64)
            calls.append((rows, (decode, self._models, ids, lengths, own, count, ends, sampling._replace(seed=seed))))
        return len(prompts), calls

    def _encoder_feeds(self, given: Any, batch: int) -> dict[str, Any]:
        if (encoder := self._models.encoder) is None or given is None:
            if encoder is not None:
                raise FeedError(f"expected encoder_feeds for {', '.join(repr(x.name) for x in encoder.get_inputs())}")
            if given is not None:
                raise FeedError("expected no encoder_feeds, since the generator has no encoder")
            return {}
        if not isinstance(given, Mapping):
            raise FeedError(
                f"expected encoder_feeds as a dict from input names to arrays, found {type(given).__name__}"
            )
        feeds: dict[str, Any] = {name: x if isinstance(x, list | tuple) else asnumpy(x) for name, x in given.items()}
        inputs = {x.name: x.type and x.type.dtype for x in model_of(encoder).graph.inputs}
        own = {}
        if "input_ids" in feeds and "input_ids" in inputs:
            ids, mask = arguments.texts(feeds["input_ids"], feeds.pop("attention_mask", None))
            feeds["input_ids"] = ids.astype(inputs["input_ids"] or INT64)
            if "attention_mask" in inputs:
                feeds["attention_mask"] = mask.astype(inputs["attention_mask"] or INT64)
            elif ENCODER_MASK in dict(self._models.layout.inputs):
                own["attention_mask"] = mask
            elif not mask.all():
                raise FeedError("expected encoder_feeds without padding, since neither model takes their mask")
        feeds = bind_feeds(encoder, feeds) | own
        for name, x in feeds.items():
            if x.shape[:1] != (batch,):
                raise FeedError(
                    f"expected '{name}' to have a row for each of {batch} prompts, found the shape {x.shape}"
                )
        return feeds

    def _loop(self, root: tuple[Any, ...]) -> tuple[Specialization, list[Any]]:
        """The model for a call, and the objects that it reads."""
        if (loop := self._matching(root)) is None:
            with _BUILDING, self._explaining():
                loop = self._matching(root) or self._new_loop(root)
        self._latest = loop.session
        return loop, loop.match(root) or []

    def _matching(self, root: tuple[Any, ...]) -> Specialization | None:
        return next((x for x in self._loops if x.match(root)), None)

    def _new_loop(self, root: tuple[Any, ...]) -> Specialization:
        """A model that leaves the lengths of texts open from the start, even if the first is 1."""
        _, _, ids, _, source, *_ = root
        texts = {"ids": ids} | {f"source[{name!r}]": x for name, x in source.items() if x.dtype.kind == "i"}
        for name, x in texts.items():
            self._history.shapes.setdefault((name, x.ndim), (len(x), *[None] * (x.ndim - 1)))
        loop = Specialization(root, {}, self._history, {"device": self._device})
        inputs = model_of(loop.session).graph.inputs
        types = {x.name: x.type for x in inputs if x.type and x.type.shape is not None}
        shapes = {name: [n if isinstance(n, int) else 2 for n in x.shape or ()] for name, x in types.items()}
        expect_changes(loop.session, {name: np.zeros(shapes[name], x.dtype) for name, x in types.items()})
        # Each loop has its own weights on the device, so one whose calls the new one serves is given up.
        self._loops = {x: call for x, call in self._loops.items() if not loop.match(call)} | {loop: root}
        return loop

    def _tokens(self, loop: Specialization, objects: list[Any]) -> Iterator[HostArray]:
        """The tokens of each step of one call."""
        nodes = model_of(loop.session).graph.nodes
        carried = {x.name: None for node in nodes if node.op_type == "Loop" for x in node.subgraphs[0].inputs}
        (name,) = dict(loop.variables.among(carried))["token"]
        with self._explaining(), loop.explaining():
            for step in steps_showing(loop.session, loop.feeds(objects), frozenset([name])):
                yield asnumpy(step.values[name])

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Make errors name the caller's model, in place of the lines of the loop, which are not the caller's."""
        try:
            yield
        except Error as error:
            if (place := _PLACE.match(text := Exception.__str__(error))) is None:
                raise
            encoder = self._models.encoder
            source = model_of(encoder).source if encoder and "encoder.run" in place[0] else self._source
            problem = _TRIP.sub(r"step \1", _PLACE.sub("", text)).replace("in the called model's node", "node")
            error.node, error.loop = (_OWN_PATH.sub("", x or "") or None for x in (error.node, error.loop))
            raise reworded(error, f"{source}: {problem}") from None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loops": {}, "_latest": None}

    def __repr__(self) -> str:
        return f"<cudaep.Generator of {self._source} on {self._device}>"


def _parts(model: ModelLike | InferenceSession) -> Parts:
    if isinstance(model, InferenceSession):
        return model_of(model).stored.parts(model_of(model).source)
    return load_parts(model)


def _columns(count: int, groups: list[tuple[list[int], Iterator[HostArray]]]) -> Iterator[HostArray]:
    column = np.zeros(count, INT64)
    while found := [(rows, tokens) for rows, steps in groups if (tokens := next(steps, None)) is not None]:
        for rows, tokens in found:
            column[rows] = tokens
        yield column.copy()
