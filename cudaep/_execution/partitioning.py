"""Cutting a graph into partitions that can be compiled, around the nodes that cannot."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cudaep import _ops
from cudaep._graph import Graph, Node, Value, Watch, printable
from cudaep._ops import bodies, custom
from cudaep._ops.coverage import title
from cudaep._primitives.randomness import is_random

_FEWEST_NODES = 4
"""Calling a program takes about as long as running three small nodes eagerly."""


@dataclass(frozen=True, eq=False)
class Partition(Graph):
    """Some nodes of a graph that are one program. The model's constants that they read are no inputs of it."""


class Cut(NamedTuple):
    """Nodes that run together, as a program or eagerly, and what they take from others and leave for them."""

    is_compiled: bool
    nodes: tuple[Node, ...]
    reads: tuple[Value, ...]
    outputs: tuple[Value, ...]


def _with_inner(node: Node) -> Iterator[Node]:
    """A node, and those in its subgraphs at every depth."""
    yield node
    for graph in node.subgraphs:
        yield from graph.walk()


def size(node: Node) -> int:
    """The number of nodes in one, itself included."""
    return sum(1 for _ in _with_inner(node))


def holds_loop(node: Node) -> bool:
    return any(inner.subgraphs and not bodies.is_branch(inner) for inner in _with_inner(node))


def named_node(nodes: Iterable[Node], reason: str) -> Node | None:
    """The node, at any depth, that the compiler's reason for declining names."""
    paths = [(f"node '{printable(inner.path)}", inner) for node in nodes for inner in _with_inner(node)]
    # The nodes of an operator's function body have paths below the operator's own.
    named = [(len(start), node) for start, node in paths if reason.startswith((f"{start}' (", f"{start}/"))]
    return max(named, key=lambda pair: pair[0])[1] if named else None


def culprit(nodes: Sequence[Node], reason: str) -> Node | None:
    """The one of these nodes that is, or holds, the `named_node`."""
    named = named_node(nodes, reason)
    return next((node for node in nodes if any(named is x for x in _with_inner(node))), None)


def evident_obstacles(graph: Graph) -> dict[str, str]:
    """By path, why some of a graph's nodes are known to be uncompilable without tracing them."""
    lacking = {node: f"cudaep lacks {name}" for node, name in _ops.lacks(graph)}
    found: dict[str, str] = {}
    for node in graph.nodes:
        for inner in _with_inner(node):
            is_custom = (inner.domain, inner.op_type) in custom.registered
            if why := f"{title(inner)} is a Python function" if is_custom else lacking.get(inner):
                found.setdefault(node.path, f"node '{inner.path}' ({inner.op_type}): {why}")
    return found


def cut(
    nodes: Sequence[Node],
    outputs: Collection[Value],
    constants: Collection[Value],
    obstacles: Collection[str],
    unfit: Collection[Value],
) -> list[Cut]:
    """The nodes in a runnable order, in as few partitions as their dataflow allows.

    `obstacles` are the paths of nodes that must run eagerly, and `unfit` the values that no program may take.
    What depends on constants alone is repeated wherever it is read, so that each program folds it.
    """
    eager = {node for node in nodes if node.path in obstacles or isinstance(node, Watch) or holds_loop(node)}
    foldable: dict[Value, Node] = {}
    for node in nodes:
        is_pure = node not in eager and not node.subgraphs and not is_random(node)
        if is_pure and all(value in constants or value in foldable for value in node.reads):
            foldable.update((value, node) for value in node.outputs if value is not None)
    folded, order = set(foldable.values()), {node: k for k, node in enumerate(nodes)}

    def with_folded(group: Iterable[Node]) -> list[Node]:
        found = set(pending := list(group))
        while pending:
            new = {foldable[value] for value in pending.pop().reads if value in foldable} - found
            found |= new
            pending += new
        return sorted(found, key=order.__getitem__)

    groups: list[tuple[bool, list[Node]]] = []

    def add(is_compiled: bool, group: list[Node]) -> None:
        if groups and not (is_compiled or groups[-1][0]):
            group = groups.pop()[1] + group
        groups.append((is_compiled, with_folded(group)))

    levels = _levels([node for node in nodes if node not in folded], eager, set(unfit).difference(foldable))
    for level, group in sorted(levels.items()):
        add(level % 2 == 1 and sum(map(size, with_folded(group))) >= _FEWEST_NODES, group)
    unread = folded.difference(*(group for _, group in groups))
    if last := [*unread, *(foldable[value] for value in outputs if value in foldable)]:
        add(False, last)
    return _connected(groups, outputs)


def _levels(nodes: Sequence[Node], eager: Collection[Node], unfit: Collection[Value]) -> dict[int, list[Node]]:
    """Each node at the first level at which its operands are ready. Even levels run eagerly, and odd ones compiled."""
    levels: defaultdict[int, list[Node]] = defaultdict(list)
    ready: defaultdict[Value, int] = defaultdict(int)
    read, unread = {value for node in nodes for value in node.reads}, []
    for node in nodes:
        reads = node.reads
        level = max((ready[value] for value in reads), default=0)
        if any(isinstance(inner, Watch) for inner in _with_inner(node)):
            level = max([level, *levels])  # Steps come in the model's order, and after the checks before them.
        # A program would have to copy the operand of an Identity, which may be a carried weight.
        is_alias = (node.domain, node.op_type) == ("", "Identity") and level % 2 == 0
        takes_unfit = any(value in unfit and ready[value] != level | 1 for value in reads)
        level = level + level % 2 if node in eager or is_alias or takes_unfit else level | 1
        if is_alias and read.isdisjoint(node.outputs):
            unread.append((level, node))
            continue
        levels[level].append(node)
        ready.update((value, level) for value in node.outputs if value is not None)
    # An Identity that only hands on a body's condition, say, is not worth a cut of its own.
    last = max((level for level in levels if level % 2 == 0), default=0)
    for level, node in unread:
        levels[max(level, last)].append(node)
    return levels


def _connected(groups: Sequence[tuple[bool, list[Node]]], outputs: Collection[Value]) -> list[Cut]:
    wanted, cuts = set(outputs), []
    for is_compiled, nodes in reversed(groups):
        made = dict.fromkeys(value for node in nodes for value in node.outputs if value is not None)
        reads = dict.fromkeys(value for node in nodes for value in node.reads if value not in made)
        cuts.append(Cut(is_compiled, tuple(nodes), tuple(reads), tuple(value for value in made if value in wanted)))
        wanted = wanted.difference(made).union(reads)
    return cuts[::-1]
