"""The names by which a loop's values can be watched: their own, or the user's, which an exporter has decorated."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from cudaep._errors import FeedError
from cudaep._graph import Fused, Graph, Node, Value
from cudaep._ops import bodies

_DECORATIONS = re.compile(r"^.*/|(_\d+)?_(while_loop_body|scan_combine)_graph_\d+(__subgraph_in)?$|([._:]\d+)+$")
"""A scope, dynamo's name for a body, and the numbers that make a name unique."""

_NAMELESS = re.compile(r"\d*|in|clone|loop_\w+_in|while_placeholder")
"""What is left of the names that exporters make up for carried values."""

_MOST_LISTED = 12


def carried(loop: Node) -> dict[str, Value]:
    """The next trip's carried values, under the names of the body's inputs."""
    model = bodies.outline(loop)
    return {first.name: last for first, last in zip(model.carried_inputs, model.carried_outputs, strict=True)}


def changing(graph: Graph) -> list[str]:
    """The plainest names of the carried values of all loops, but for those that never change."""
    models = map(bodies.outline, filter(bodies.is_loop, graph.walk()))
    pairs = ((model.carried_inputs, model.passed_through) for model in models)
    names = dict.fromkeys(x.name for inputs, same in pairs for k, x in enumerate(inputs) if k not in same)
    return list(map(_Names(graph).plainest, names))


def values_of(graph: Graph, with_captures: bool) -> Iterator[Value]:
    """The values that a graph can name. An inner one comes after the outer one that it hides."""
    yield from graph.captures if with_captures else ()
    yield from (*graph.constants, *graph.inputs)
    yield from (value for node in graph.nodes for value in node.outputs if value is not None)


def resolve(graph: Graph, names: Collection[str]) -> dict[str, str]:
    """For each of the caller's names, the one that the model has for that value."""
    return dict(zip(names, map(_Names(graph).only_match, names), strict=True)) if names else {}


class _Names:
    """The names of the values in the bodies of a graph's loops."""

    def __init__(self, graph: Graph) -> None:
        loops = list(filter(bodies.is_loop, graph.walk()))
        self._plain = {x.name: _plain(x.name) for loop in loops for x in _inside(loop.attributes["body"], True)}
        self._interface = {_plain(x.name) for x in (*graph.inputs, *graph.outputs)}
        stacked = {x.inputs[0]: x.outputs[0] for x in graph.walk() if x.op_type == "ConcatFromSequence"}
        self._outside = {inner: outer for loop in loops for inner, outer in _outer_names(loop, stacked)}

    def _matches(self, name: str) -> list[str]:
        """Carried values come first, since a variable also names each value that is assigned to it on the way."""
        if name in self._plain:
            return [name]
        decorated = [x for x, plain in self._plain.items() if plain == name]
        by_outer = [x for x, outer in self._outside.items() if any(name in (y, _plain(y)) for y in outer)]
        return [x for x in decorated if x in self._outside] or by_outer or decorated

    def plainest(self, name: str) -> str:
        """What the user has called a carried value, if that finds it alone, and else its own name."""
        tried = [_plain(name), *(x for x in map(_plain, self._outside[name]) if x in self._interface)]
        return next((x for x in tried if not _NAMELESS.fullmatch(x) and self._matches(x) == [name]), name)

    def only_match(self, name: str) -> str:
        if len(matches := self._matches(name)) == 1:
            return matches[0]
        if matches:
            raise FeedError(f"cannot watch {name!r}, since it may mean any of {_listed(matches)}; name one in full")
        problem = f"cannot watch {name!r}, since no loop's body has a value of that name"
        if not self._plain:
            raise FeedError(f"{problem}; the model has no loop")
        short = {plain or x: x for x, plain in reversed(self._plain.items())}
        short |= {self.plainest(x): x for x in self._outside}
        near = [short[x] for x in difflib.get_close_matches(name, short)] + difflib.get_close_matches(name, self._plain)
        groups = {
            "near matches are": list(dict.fromkeys(near)),
            "the loops carry": list(self._outside),
            "the bodies also have": [x for x in self._plain if x not in self._outside and x not in near],
        }
        raise FeedError("; ".join([problem, *(f"{what} {_listed(x)}" for what, x in groups.items() if x)]))


def _plain(name: str) -> str:
    return _DECORATIONS.sub("", name)


def _inside(graph: Graph, is_body: bool) -> Iterator[Value]:
    yield from values_of(graph, is_body)
    for node in graph.nodes:
        for step in node.converting_nodes() if isinstance(node, Fused) else ():
            yield from filter(None, step.outputs)
        for inner in () if bodies.is_loop(node) else node.subgraphs:
            yield from _inside(inner, False)


def _outer_names(loop: Node, stacked: Mapping[Value | None, Value | None]) -> Iterator[tuple[str, list[str]]]:
    """Each carried value's name, with those of the values that it starts as, ends as, and is then `stacked` as."""
    starts, ends = loop.inputs[2 if loop.op_type == "Loop" else 0 :], loop.outputs
    for k, name in enumerate(carried(loop)):
        outer = *starts[k : k + 1], *ends[k : k + 1], *map(stacked.get, ends[k : k + 1])
        yield name, [x.name for x in outer if x is not None]


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(map(repr, names[:_MOST_LISTED])) + f" and {more} more" * (more > 0)
