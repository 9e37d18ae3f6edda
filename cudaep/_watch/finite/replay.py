"""A copy of a graph that explains only one trip of an outermost loop, and ends there.

Showing values can change the order of a sum, and in a chaotic loop all that follows. So the earlier trips are made by
the loop that has failed, which is also quicker.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cudaep import _primitives as p
from cudaep._dtypes import INT64
from cudaep._graph import Graph, Node, Value
from cudaep._ops import bodies
from cudaep._primitives import HostValue, Tensor
from cudaep._watch.finite import operators


def replay(failed: Graph, explained: Graph, path: str) -> Graph:
    """The `explained` graph as far as the loop at `path`, with one more input: the trip that is to be explained."""
    nodes = list(itertools.takewhile(lambda node: node.path != path, explained.nodes))
    earlier, last = next(node for node in failed.nodes if node.path == path), explained.nodes[len(nodes)]
    trip, numbers = Value("check_finite replayed trip"), itertools.count()
    state = tuple(Value(x.name) for x in bodies.outline(earlier).carried_inputs)

    def add(to: list[Node], function: Callable[..., Any], *inputs: Value | None, **attributes: Any) -> Value:
        return operators.add(to, f"check_finite replay#{next(numbers)}", function, inputs, **attributes)

    one, body = add(nodes, _one), last.attributes["body"]
    if earlier.op_type == "Loop":
        to_earlier, to_last = (trip, *earlier.inputs[1:]), (one, None, *state)
        number, counting = replace(body.inputs[0]), list[Node]()
        add(counting, _sum, number, trip)
        counter = replace(counting[0], outputs=body.inputs[:1])
        body = replace(body, inputs=(number, *body.inputs[1:]), nodes=(counter, *body.nodes)).with_captures()
    else:
        scanned = earlier.inputs[len(state) :]
        before, row = (
            [add(nodes, _rows, x, start, count, order=bodies.input_order(earlier, k)) for k, x in enumerate(scanned)]
            for start, count in ((add(nodes, operators.zero), trip), (trip, one))
        )
        # The first state of an explained Scan is its trip number.
        to_earlier, to_last = (*earlier.inputs[: len(state)], *before), (trip, *state, *row)
    nodes.append(replace(earlier, inputs=to_earlier, outputs=(*state, *[None] * len(earlier.outputs[len(state) :]))))
    nodes.append(replace(last, inputs=to_last, attributes={**last.attributes, "body": body}))
    return replace(explained, inputs=(*explained.inputs, trip), outputs=(), nodes=tuple(nodes))


def _one(node: Node) -> Tensor:
    return p.scalar(1, INT64)


def _sum(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return a + b


def _rows(node: Node, x: Any, start: Tensor, count: Tensor) -> Any:
    """The part of a scan input that some trips take."""
    (axis, is_reversed), (first,), (length,) = node.attributes["order"], p.to_dims(start), p.to_dims(count)
    first = x.shape[axis] - first - length if is_reversed else first
    if isinstance(x, HostValue):
        return HostValue(x.value.take(range(int(first), int(first + length)), axis), x.type)
    return p.slice_axis(x, axis, first, first + length, 1)
