"""Converting a function to a model: one trace, or several if some of its inputs turn out to have to be constants."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import onnx_ir as ir

import cudaep._jit.library
import cudaep._jit.python.generators
import cudaep._jit.python.sessions  # noqa: F401
from cudaep._building.dead_code import subgraphs
from cudaep._errors import RunError, UnsupportedError
from cudaep._jit.python import syntax
from cudaep._jit.python.guards import item
from cudaep._jit.python.outside import History, Outside
from cudaep._jit.results import Results
from cudaep._jit.tensors import subscript_checks
from cudaep._jit.trace import Place, Raised, Refusal, Trace, Unsettled


class Converted(NamedTuple):
    trace: Trace
    outside: Outside
    results: Results


def convert(root: tuple[Any, ...], history: History) -> Converted:
    """Trace a function, which `root` holds with a value for each of its parameters."""
    added: list[str] = []
    while not isinstance(result := _attempt(root, history, added), Converted):
        refusal, trace = result
        remedies = (x.difference(history.fixed, added) for x in _remedies(refusal, trace))
        if not (needed := next(filter(None, remedies), None)):
            kind = RunError if isinstance(refusal, Raised) else UnsupportedError
            raise kind(_message(refusal, trace))
        added += sorted(needed)
    # Each constant costs a compilation for each of its values, and some were only guesses.
    for name in added if len(added) > 1 else ():
        if isinstance(without := _attempt(root, history, fewer := [x for x in added if x != name]), Converted):
            result, added = without, fewer
    history.fixed.update(added)
    return result


def _message(refusal: Refusal, trace: Trace) -> str:
    message = refusal.place.message(refusal.problem)
    if refusal.problem.startswith("UnboundLocalError") and trace.avoided:
        # The arm that has the error may be the one that was to assign the variable.
        return f"{message}. An earlier branch fails: {trace.avoided[-1].place.message(trace.avoided[-1].problem)}"
    return message


def _attempt(root: tuple[Any, ...], history: History, also_fixed: list[str]) -> Converted | tuple[Refusal, Trace]:
    code = root[0].__code__
    trace = Trace(Place(code.co_filename, code.co_firstlineno, f"def {code.co_name}"))
    trace.outside = outside = Outside(root, dataclasses.replace(history, fixed=history.fixed.union(also_fixed)))
    trace.unrolled = outside.history.fixed
    try:
        with trace.active():
            function = outside.read(outside.root, 0, item(0), code.co_name)
            names = enumerate(syntax.parameters(function.node), 1)
            values = {name: outside.read(outside.root, k, item(k), name, True) for k, name in names}
            results = Results(function.run(values, None), outside)
            subscript_checks.check_unused(value for value, _ in results.outputs)
            return Converted(trace, outside, results)
    except RecursionError:
        raise UnsupportedError(trace.place.message("the calls or the statements nest too deeply for jit")) from None
    except Refusal as refusal:
        return refusal, trace
    except (TypeError, ValueError, ArithmeticError, ImportError) as error:
        # Python's own objects have refused some constants, as `items[::0]` does.
        raise UnsupportedError(trace.place.message(f"{type(error).__name__}: {error}")) from error


def _remedies(refusal: Refusal, trace: Trace) -> Iterable[set[str]]:
    """What might avoid a refusal if it were constant: inputs' values, arrays' shapes, or the indices of loops."""
    inputs = {x.value: x for x in trace.outside.inputs.values() if not x.is_drawn}
    yield {x.name for value, x in inputs.items() if value.shape is not None and value.shape.is_dynamic()}
    for cause in refusal.causes:
        sources = _sources(cause)
        if all(x in inputs and x.shape == () and not x.dtype.is_floating_point() for x in sources):  # type: ignore[union-attr]
            yield {inputs[x].name for x in sources}
    yield set(trace.outside.packed.values())
    yield {x.name for value, x in inputs.items() if value.shape == () and value.dtype == ir.DataType.BOOL}
    if isinstance(refusal, Unsettled) or refusal.causes:
        yield trace.unrollable


def _sources(value: ir.Value) -> set[ir.Value]:
    """The inputs of the model and of its bodies that a value is computed from. Of a shape, only the scalars count."""
    found, seen, waiting = set(), set(), [(value, False)]
    while waiting:
        if (item := waiting.pop()) not in seen:
            seen.add(item)
            value, is_shape = item
            if (node := value.producer()) is not None:
                inner = [x for graph in subgraphs(node) for x in graph.outputs]
                waiting += [(x, is_shape or node.op_type == "Shape") for x in (*node.inputs, *inner) if x is not None]
            elif not value.is_initializer() and (
                not is_shape or (value.dtype == ir.DataType.INT64 and value.shape == ())
            ):
                found.add(value)
    return found
