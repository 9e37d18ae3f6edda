"""When the tier "auto" compiles. It goes by counts, and never by a clock."""

from __future__ import annotations

from cudaep._execution.partitioning import size
from cudaep._graph import Graph, Node
from cudaep._ops import bodies

FIRST_RUN = "a first run does not wait for the compiler"
"""Why a graph that may well compile has run eagerly."""

TRIPS_BEFORE_PARTITIONS = 32
"""A loop that cannot be compiled makes so many trips, in all its runs, before parts of its body are."""

_RECURRENT = frozenset({"RNN", "GRU", "LSTM"})

_MOST_NODES_AROUND_LOOPS = 256
"""So many take about a second to compile."""

_EVALUATIONS_PER_NODE, _EVALUATIONS_PER_PROGRAM = 256, 8192
"""What compiling costs, in eager evaluations of a small node."""


def is_mostly_loops(graph: Graph) -> bool:
    """Whether a graph's first run already repeats most of it, and is therefore compiled."""
    outside, inside = _count(graph)
    return inside > 0 and outside <= max(inside, _MOST_NODES_AROUND_LOOPS)


def _count(graph: Graph) -> tuple[int, int]:
    """The numbers of nodes that a run passes at most once, and of those that it repeats."""
    outside = inside = 0
    for node in graph.nodes:
        if bodies.is_branch(node):
            for once, repeated in map(_count, node.subgraphs):
                outside, inside = outside + once, inside + repeated
        elif node.subgraphs or node.op_type in _RECURRENT:
            inside += size(node)
        else:
            outside += 1
    return outside, inside


def trips_worth_compiling(loop: Node) -> int:
    """How many eager trips of a loop take about as long as compiling it."""
    return _EVALUATIONS_PER_NODE + _EVALUATIONS_PER_PROGRAM // size(loop)
