"""The division of a graph into regions, each of which can become one node."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from cudaep._devices.forking import cached_property
from cudaep.ort._graphs import GraphView, NodeView, ValueView

Nodes = set[NodeView]


class Partition:
    """The division of one graph's nodes into regions that can each become a single node.

    A plugin's node can neither take nor give a sequence or an optional, so these must stay inside a region. The nodes
    that such values join form a cluster. A cluster is fused whole, or left alone.
    """

    def __init__(self, graph: GraphView) -> None:
        self._nodes, self._outputs = graph.nodes, {value.name for value in graph.outputs}
        makers = {value.name: node for node in graph.nodes for value in node.writes}
        self.producers = {node: {makers[x.name] for x in node.reads if x.name in makers} for node in graph.nodes}
        joined: dict[str, Nodes] = {}
        for node in graph.nodes:
            for value in (*node.reads, *node.writes):
                if not value.is_tensor:
                    joined.setdefault(value.name, set()).add(node)
        self._exposed = {
            node for name, nodes in joined.items() if name in self._outputs or name not in makers for node in nodes
        }
        self.clusters = _merged(self._with_nodes_between(cluster) for cluster in _merged(joined.values()))

    def _with_nodes_between(self, cluster: Nodes) -> Nodes:
        after, before = set(cluster), set(cluster)
        for node in self._nodes:
            if self.producers[node] & after:
                after.add(node)
        for node in reversed(self._nodes):
            if node in before:
                before |= self.producers[node]
        return after & before

    def regions(self, wanted: Nodes) -> list[list[NodeView]]:
        """As few regions as hold `wanted`, less the clusters that cannot be kept together."""
        wanted, clusters = set(wanted), list(self.clusters)
        broken = [cluster for cluster in clusters if cluster & self._exposed or not cluster <= wanted]
        while True:
            for cluster in broken:
                wanted -= cluster
                clusters.remove(cluster)
            stages, broken = self._stages(wanted, clusters)
            if not broken:
                break
        regions: dict[int, list[NodeView]] = {}
        for node in self._nodes:
            if node in wanted:
                regions.setdefault(stages[node], []).append(node)
        return list(regions.values())

    def connected_regions(self, wanted: Nodes) -> list[list[NodeView]]:
        """The `regions`, each split into the parts that no value joins."""
        parts: list[list[NodeView]] = []
        for region in self.regions(wanted):
            left, first_of = set(region), {}
            for first in region:
                pending = {first} & left
                while pending:
                    left -= pending
                    first_of.update(dict.fromkeys(pending, first))
                    pending = {x for node in pending for x in self._neighbours(node) if x in left}
            grouped: dict[NodeView, list[NodeView]] = {}
            for node in region:
                grouped.setdefault(first_of[node], []).append(node)
            parts += grouped.values()
        return parts

    def _neighbours(self, node: NodeView) -> Iterator[NodeView]:
        yield from self.producers[node]
        for value in node.writes:
            yield from self._readers.get(value.name, ())

    @cached_property
    def _readers(self) -> dict[str, Nodes]:
        readers: dict[str, Nodes] = {}
        for node in self._nodes:
            for value in node.reads:
                readers.setdefault(value.name, set()).add(node)
        return readers

    def _leaves(self, value: ValueView, inside: Nodes) -> bool:
        return value.name in self._outputs or not self._readers.get(value.name, set()) <= inside

    def with_producers(self, region: list[NodeView], spare: Nodes) -> list[NodeView]:
        """A region with those of the `spare` nodes that serve only it. Such a node closes no cycle."""
        inside = set(region)
        for node in reversed(self._nodes):
            is_read = node in spare and any(value.name in self._readers for value in node.writes)
            if is_read and not any(self._leaves(value, inside) for value in node.writes):
                inside.add(node)
        return [node for node in self._nodes if node in inside]

    def boundary(self, region: list[NodeView]) -> tuple[list[ValueView], list[ValueView]]:
        """The inputs and the outputs that a region would have as a node."""
        inside, made = set(region), {value.name: value for node in region for value in node.writes}
        read = {value.name: value for node in region for value in node.reads if value.name not in made}
        return [x for x in read.values() if not x.is_constant], [x for x in made.values() if self._leaves(x, inside)]

    def _stages(self, wanted: Nodes, clusters: Sequence[Nodes]) -> tuple[dict[NodeView, int], list[Nodes]]:
        """The earliest stage for each node, even for ours and odd for the others, and a cluster that stays split."""
        stages = dict.fromkeys(self._nodes, 0)
        for _ in range(len(clusters) + 1):
            for node in self._nodes:
                stage = max(stages[x] for x in (node, *self.producers[node]))
                stages[node] = stage + (stage % 2 == (node in wanted))
            split = [cluster for cluster in clusters if len({stages[node] for node in cluster}) > 1]
            if not split:
                break
            for cluster in split:
                stages.update(dict.fromkeys(cluster, max(stages[node] for node in cluster)))
        return stages, split[:1]


def _merged(groups: Iterable[Nodes]) -> list[Nodes]:
    """The groups, with those that share a node made one."""
    merged: list[Nodes] = []
    for group in groups:
        merged = [*(x for x in merged if not x & group), group.union(*(x for x in merged if x & group))]
    return merged
