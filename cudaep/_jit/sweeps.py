"""`map` for a jitted function: its arguments as instances, and the run of them all."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from cudaep._devices import asnumpy
from cudaep._errors import FeedError
from cudaep._jit.python.outside import is_device_array
from cudaep._jit.results import Outcome
from cudaep._jit.specialization import Specialization

Find = Callable[[tuple[Any, ...]], tuple[Specialization, list[Any]]]


def instances_of(name: str, argument: Any) -> Any:
    """An argument that is swept, as an array, or as a list of its instances."""
    if isinstance(argument, list | tuple | range) and all(type(x) in (int, float, bool, complex) for x in argument):
        argument = np.array(argument).tolist()  # In one type.
    elif isinstance(argument, np.ndarray) and argument.ndim and argument.dtype.kind not in "biufc":
        argument = list(argument)  # Strings and objects are no inputs, so each must pass the guards.
    is_array = isinstance(argument, np.ndarray) or is_device_array(argument)
    if not (argument.ndim if is_array else isinstance(argument, list | tuple)) or not len(argument):
        raise FeedError(f"over: expected `{name}` as an array or a list with 1 or more instances, found {argument!r}")
    return argument


def first(instances: Any) -> Any:
    return instances[0] if isinstance(instances, np.ndarray | list | tuple) else instances[0, ...]


def sweep(find: Find, root: tuple[Any, ...], swept: Mapping[int, Any], options: Mapping[str, Any]) -> Any:
    """The stacked results for a `root` of first instances, where `swept` has all of them by their positions there."""
    counts = {len(x) for x in swept.values()}
    if len(counts) > 1:
        raise FeedError(f"expected the arguments in over to have the same number of instances, found {sorted(counts)}")
    (count,), listed = counts, {k: x for k, x in swept.items() if isinstance(x, list | tuple)}
    roots = [
        tuple(listed[k][n] if k in listed else x for k, x in enumerate(root)) for n in range(count if listed else 1)
    ]
    found, each = _for_all(find, roots)
    objects, each = each[0], each if listed else each * count
    feeds, over, stacked = {}, [], list(objects)
    for name, x in found.inputs.items():
        if (position := x.position) in swept.keys() - listed.keys():
            feeds[name] = x.feed(swept[position])
            stacked[x.read] = swept[position]
        elif position in listed or x.is_drawn:
            instances = [x.feed(own[x.read]) for own in each]
            feeds[name] = instances if isinstance(x.value.type, ir.SequenceType) else _stacked(name, instances)
        else:
            feeds[name] = x.feed(objects[x.read])
            continue
        over.append(name)
    if any(stacked[read] is objects[read] for read in found.changed):
        raise FeedError("map cannot change an argument that is shared, or given as a list; change a copy of it")
    found.require_writable(stacked)
    with found.explaining():
        outputs = found.session.map(None, feeds, over, seed=found.next_seed(objects), **options)
    outcome = Outcome(found.for_caller(outputs), None, count)
    found.write_back(outcome, stacked)
    return found.decode(outcome)


def _for_all(find: Find, roots: Sequence[tuple[Any, ...]]) -> tuple[Specialization, list[Any]]:
    """A model that serves all the instances, and the objects that each of them reads."""
    found, served = find(roots[0])[0], 0
    while None in (each := [found.match(root) for root in roots]):
        if (index := each.index(None)) <= served:
            raise FeedError(
                f"instance {served} needs another model than instance 0, by a type, a shape, a string or a number that "
                "is used as a constant; call the function for each"
            )
        # An integer attribute is a constant until it has been seen to change.
        found, served = find(roots[index])[0], index
    return found, each


def _stacked(name: str, feeds: list[Any]) -> Any:
    if len({np.shape(x) if isinstance(x, list) else x.shape for x in feeds}) > 1:
        raise FeedError(f"expected the instances of `{name}` to have one shape; call the function for each")
    return np.stack([asnumpy(x) for x in feeds])
