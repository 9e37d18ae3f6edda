"""Sessions inside a jitted function. `session.run` becomes a call of the session's model."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from cudaep._building import inlining, new_value
from cudaep._devices import asnumpy
from cudaep._dtypes import INT64, describe
from cudaep._errors import Error
from cudaep._graph import Model, NodeArg, Value, ValueType, load, node_arg
from cudaep._jit.control.iteration import unpacked
from cudaep._jit.library.registry import Implementation, Method, implements
from cudaep._jit.objects.arrays import Array, Buffer, OnHost
from cudaep._jit.objects.containers import Dict, List
from cudaep._jit.objects.conversion import Opaque, as_array, as_constant, as_tensor, as_value
from cudaep._jit.objects.unions import definite
from cudaep._jit.python.outside import READERS, Origin, Outside
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.tensor import Tensor, cast, check_type, constant, equal, op, require
from cudaep._jit.trace import Raised, Refusal, current
from cudaep._session import InferenceSession
from cudaep._session.feeds import quoted
from cudaep._session.numbers import from_numbers
from cudaep._session.output_types import Given, output_types
from cudaep._session.session import model_of

_MOST_SHOWN_ELEMENTS = 16
"""A constant feed of up to so many elements may settle a branch or a shape, so inference is shown its value."""

_MOST_REMEMBERED = 64


class _CalledModel:
    """What all traces share of one session's model."""

    def __init__(self, model: Model) -> None:
        self.graph, self.parts = model.graph, model.stored.parts(model.source)
        self._types: dict[Any, list[ValueType]] = {}

    def output_types(self, given: Sequence[Given]) -> list[ValueType]:
        key = tuple((x.dtype, x.shape, x.tobytes()) if isinstance(x, np.ndarray) else x for x in given)
        if key not in self._types:
            self._types = {} if len(self._types) == _MOST_REMEMBERED else self._types
            self._types[key] = output_types(self.graph, given)
        return self._types[key]


_MODELS: weakref.WeakKeyDictionary[Any, _CalledModel] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class _Described(Opaque):
    """An item of `get_inputs()` or `get_outputs()`."""

    described: NodeArg
    description = "a model's input or output"

    def attribute(self, name: str) -> Any:
        return as_value(getattr(self.described, name)) if name in vars(self.described) else super().attribute(name)


@dataclass(frozen=True)
class _Session(Opaque):
    model: _CalledModel
    description = "a session"

    def attribute(self, name: str) -> Any:
        graph = self.model.graph
        listed = {
            "get_inputs": [x for x in graph.inputs if x not in graph.constants],
            "get_overridable_initializers": [x for x in graph.inputs if x in graph.constants],
            "get_outputs": graph.outputs,
        }
        if name in listed:
            return Method(name, Implementation(_described, None), listed[name])
        if name == "run":
            return Method(name, Implementation(_run, None), self.model)
        raise Refusal(f"jit knows a session's run, {', '.join(listed)}; use `{name}` outside the function")


def _described(values: Sequence[Value], /) -> List:
    return List(tuple(_Described(node_arg(x)) for x in values))


def _run(model: _CalledModel, /, output_names: Any, input_feed: Any, run_options: Any = None) -> List:
    graph = model.graph
    if run_options is not None:
        raise Refusal("jit takes no run options; give limits to the jitted function's own `run`")
    chosen, feeds = _chosen(graph.outputs, definite(output_names)), _feeds(model, definite(input_feed))
    types = model.output_types([_given(feeds.get(x.name)) for x in graph.inputs])
    outputs, results = [ir.Value() for _ in types], dict[int, Tensor]()
    for k in dict.fromkeys(chosen):
        if (dtype := types[k].dtype) is None or (shape := types[k].shape) is None:
            raise Refusal(
                f"jit cannot tell that the output '{graph.outputs[k].name}' is a tensor of one type and rank; "
                "declare them in the model, or leave it out of the output names"
            )
        outputs[k] = new_value(check_type(dtype), shape)
        results[k] = Tensor(dtype, tuple(n if isinstance(n, int) else None for n in shape), (outputs[k],))
    inlining.call(current().builder, model.parts, {name: x.value for name, x in feeds.items()}, outputs)
    _require_ranks(model, results)
    arrays = {k: Buffer(x) for k, x in results.items()}
    return List(tuple(arrays[k] for k in chosen))


def _chosen(outputs: Sequence[Value], names: Any) -> list[int]:
    """The positions of the outputs that a call asks for."""
    known = [x.name for x in outputs]
    if isinstance(names, Dict):
        raise Raised("expected output names or None, found a dict; call run(None, feeds)")
    listed = [] if names is None else [names] if isinstance(names, str) else unpacked(names)
    listed = [as_constant(x, "the name of an output") for x in listed]
    if unknown := [name for name in listed if name not in known]:
        raise Raised(f"the model has no output {quoted(unknown)}; its outputs are {quoted(known)}")
    return list(map(known.index, listed) if listed else range(len(known)))


def _feeds(model: _CalledModel, given: Any) -> dict[str, Tensor]:
    if not isinstance(given, Dict):
        raise Raised("expected the feeds as a dict from input names to arrays")
    graph, feeds = model.graph, given.contents()
    known = {x.name: x for x in graph.inputs}
    if unknown := [name for name in feeds if name not in known]:
        raise Raised(f"the model has no input {quoted(unknown)}; its inputs are {quoted(list(known)) or 'none'}")
    if missing := [name for name, x in known.items() if name not in feeds and x not in graph.constants]:
        raise Raised(f"no feed for the input {quoted(missing)}")
    return {name: _feed(known[name], definite(x)) for name, x in feeds.items()}


def _feed(wanted: Value, given: Any) -> Tensor:
    """A feed as the session would take it."""
    declared = wanted.type or ValueType()
    if declared.kind != "tensor" or declared.optional or declared.host:
        raise Refusal(f"jit feeds only arrays of numbers, and the input '{wanted.name}' is {node_arg(wanted).type}")
    dtype, shape = declared.dtype, declared.shape
    spelled = describe("a tensor" if dtype is None else dtype, ("?" if n is None else n for n in shape or ()))
    expected = f"the input '{wanted.name}': expected {spelled if shape is not None else spelled[:-2]}"
    x = given.read() if isinstance(given, Array) else _from_numbers(given, declared, expected)
    if dtype is not None and x.dtype != dtype:
        raise Raised(f"{expected}, found {x}; convert it with .astype('{dtype}')")
    if shape in ((), (1,)) and x.ndim == 1 - len(shape):
        return shapes.unsqueeze(x, [0]) if shape else shapes.scalar(x, f"{expected}, found another length")
    if shape is not None and len(shape) != x.ndim:
        raise Raised(f"{expected}, found {x}")
    for axis, size in enumerate(shape or ()):
        if isinstance(size, int) and x.shape[axis] != size:
            found = f"another length on axis {axis}" if x.shape[axis] is None else x
            shapes.require_equal(shapes.length(x, axis), size, f"{expected}, found {found}")
    return x


def _from_numbers(given: Any, declared: ValueType, expected: str) -> Tensor:
    """Numbers and lists take their input's type, if they fit it."""
    x = as_tensor(given)
    if (dtype := declared.dtype) is None or x.dtype == dtype or x.dtype.kind == "c":
        return cast(x, x.dtype)
    if x.constant is not None:
        try:
            return constant(from_numbers(x.constant.tolist(), check_type(dtype), may_overflow=True))
        except ValueError as error:
            raise Raised(f"{expected}; {error}") from None
    converted = cast(cast(x, x.dtype), check_type(dtype))
    if dtype.kind != "f":
        misfits = shapes.flatten(cast(~equal(converted, cast(x, x.dtype)), INT64))
        require(op("ReduceSum", misfits, shape=(), keepdims=0) < 1, f"{expected}, found a number that does not fit")
    return converted


def _given(x: Tensor | None) -> Given:
    if x is None:
        return None
    is_shown = x.constant is not None and x.constant.size <= _MOST_SHOWN_ELEMENTS
    return np.asarray(x.constant) if is_shown else ValueType(dtype=x.dtype, shape=x.shape)


def _require_ranks(model: _CalledModel, results: dict[int, Tensor]) -> None:
    """Check the ranks, which may be only what the model declares. Compiled code knows them, and pays nothing."""
    if not results:
        return
    builder = current().builder
    ranks = builder.op("Concat", *(builder.op("Shape", builder.op("Shape", x.value)) for x in results.values()), axis=0)
    wrong = ~equal(Tensor(INT64, (len(results),), (ranks,)), constant([x.ndim for x in results.values()], INT64))
    problem = f"an output of {model.parts.source} has not the rank that the model declares; mend the declaration"
    require(op("ReduceSum", cast(wrong, INT64), shape=(), keepdims=0) < 1, problem)


def _read(outside: Outside, origin: Origin, model: Callable[[Any], Model]) -> _Session:
    session = origin.object
    if getattr(session.run, "__module__", "").partition(".")[0] not in ("cudaep", "onnxruntime"):
        raise Refusal(f"`{origin.name}` has a `run` of its own; pass a plain session, and do the rest in the function")
    if session not in _MODELS:
        try:
            _MODELS[session] = _CalledModel(model(session))
        except Error as error:
            raise Refusal(f"jit cannot take the model of `{origin.name}`: {error}") from None
    reference = weakref.ref(session)
    outside.guard(origin, lambda other: other is reference())
    return _Session(_MODELS[session])


def _of_onnxruntime(session: Any) -> Model:
    """onnxruntime cannot hand out its graph, so the model is read again."""
    return load(getattr(session, "_model_path", None) or getattr(session, "_model_bytes", None) or b"")


READERS[InferenceSession] = lambda outside, origin: _read(outside, origin, model_of)
READERS["onnxruntime.capi.onnxruntime_inference_collection.InferenceSession"] = lambda outside, origin: _read(
    outside, origin, _of_onnxruntime
)
implements(asnumpy, folds=False)(lambda x: x if isinstance(x, List | tuple) else OnHost(as_array(x)))
