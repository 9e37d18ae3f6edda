"""The names by which a loop's values can be watched: their own, or the user's, which an exporter has decorated."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterator, Sequence

from cudaep._errors import FeedError
from cudaep._graph import Fused, Graph, Node, Value
from cudaep._ops import bodies

_DECORATIONS = re.compile(r"^.*/|(_\d+)?_(while_loop_body|scan_combine)_graph_\d+(__subgraph_in)?$|([._:]\d+)+$")
"""A scope, dynamo's name for a body, and the numbers that make a name unique."""

_MOST_LISTED = 12


def carried(loop: Node) -> dict[str, Value]:
    """The next trip's carried values, under the names of the body's inputs."""
    model = bodies.outline(loop)
    return {first.name: last for first, last in zip(model.carried_inputs, model.carried_outputs, strict=True)}


def changing(graph: Graph) -> list[str]:
    """The names of the carried values of all loops, but for those that plainly never change."""
    models = map(bodies.outline, filter(bodies.is_loop, graph.walk()))
    pairs = ((model.carried_inputs, model.passed_through) for model in models)
    return list(dict.fromkeys(x.name for inputs, same in pairs for k, x in enumerate(inputs) if k not in same))


def values_of(graph: Graph, with_captures: bool) -> Iterator[Value]:
    """The values that a graph can name. An inner one comes after the outer one that it hides."""
    yield from graph.captures if with_captures else ()
    yield from (*graph.constants, *graph.inputs)
    yield from (value for node in graph.nodes for value in node.outputs if value is not None)


def resolve(graph: Graph, names: Collection[str]) -> dict[str, str]:
    """For each of the caller's names, the one that the model has for that value."""
    loops = list(filter(bodies.is_loop, graph.walk()))
    known = list(dict.fromkeys(x.name for loop in loops for x in _inside(loop.attributes["body"], True)))
    outside = {inner: outer for loop in loops for inner, outer in _outer_names(loop)}
    return {name: name if name in known else _only_match(name, known, outside) for name in names}


def _inside(graph: Graph, is_body: bool) -> Iterator[Value]:
    yield from values_of(graph, is_body)
    for node in graph.nodes:
        for step in node.converting_nodes() if isinstance(node, Fused) else ():
            yield from filter(None, step.outputs)
        for inner in () if bodies.is_loop(node) else node.subgraphs:
            yield from _inside(inner, False)


def _outer_names(loop: Node) -> Iterator[tuple[str, list[str]]]:
    """Each carried value's name, with those of the value that it starts as and of the one that it ends as."""
    starts, ends = loop.inputs[2 if loop.op_type == "Loop" else 0 :], loop.outputs
    for k, name in enumerate(carried(loop)):
        yield name, [x.name for x in (*starts[k : k + 1], *ends[k : k + 1]) if x is not None]


def _only_match(name: str, known: Sequence[str], outside: dict[str, list[str]]) -> str:
    """Carried values come first, since a variable is also the name of each value that is assigned to it on the way."""
    decorated = [x for x in known if _DECORATIONS.sub("", x) == name]
    by_outer = [x for x, outer in outside.items() if any(name in (y, _DECORATIONS.sub("", y)) for y in outer)]
    matches = [x for x in decorated if x in outside] or by_outer or decorated
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise FeedError(f"cannot watch {name!r}, since it may mean any of {_listed(matches)}; name one in full")
    problem = f"cannot watch {name!r}, since no loop's body has a value of that name"
    if not known:
        raise FeedError(f"{problem}; the model has no loop")
    others = [x for x in known if x not in outside]
    plain = {_DECORATIONS.sub("", x) or x: x for x in reversed(known)}
    near = [plain[x] for x in difflib.get_close_matches(name, plain)] + difflib.get_close_matches(name, known)
    groups = {
        "near matches are": list(dict.fromkeys(near)),
        "the loops carry": list(outside),
        "the bodies also have": [x for x in others if x not in near],
    }
    raise FeedError("; ".join([problem, *(f"{what} {_listed(x)}" for what, x in groups.items() if x)]))


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(map(repr, names[:_MOST_LISTED])) + f" and {more} more" * (more > 0)
