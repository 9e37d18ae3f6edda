"""The regions of a graph that the provider runs faster than onnxruntime's CPU provider, or that only it can run."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import ClassVar

from cudaep._devices import NoCompilerError, toolchain
from cudaep._graph.serialization import as_model
from cudaep.ort import _prices, _trial
from cudaep.ort._graphs import GraphView, NodeView, Rebuilder
from cudaep.ort._partition import Nodes, Partition
from cudaep.ort._prices import is_loop
from cudaep.ort._support import Support

Region = list[NodeView]


class Choices:
    """One session's choice of regions."""

    def __init__(self, is_host: bool, support: Support, rebuilder: Rebuilder) -> None:
        self._choice = _HostChoice if is_host else _GpuChoice
        self._support, self._rebuilder = support, rebuilder

    def takes_whole(self, node: NodeView, opsets: Mapping[str, int]) -> bool:
        """Whether a node with bodies is worth a region by itself. If not, its bodies get regions of their own."""
        if self._support.is_required(node, opsets):
            return is_loop(node)
        return self._choice.is_candidate(node) and self._choice.prices.saving(node) >= self._choice.prices.call

    def regions(self, graph: GraphView, decline: Callable[[NodeView, str], None]) -> list[Region]:
        """The regions to fuse. `decline` is told of the nodes that looked worth taking, and why they are not."""
        return self._choice(graph, self._support, self._rebuilder, decline).regions()


class _Choice(ABC):
    """The choice in one graph, as far as all devices make it alike."""

    prices: ClassVar[_prices.Prices]

    def __init__(
        self, graph: GraphView, support: Support, rebuilder: Rebuilder, decline: Callable[[NodeView, str], None]
    ) -> None:
        self._graph, self._support, self._rebuilder, self._decline = graph, support, rebuilder, decline
        self._partition = Partition(graph)
        self._offered = [node for node in graph.nodes if not node.provider]
        # An If is not required for what it holds, which has been fused in its branch.
        self._required = {x for x in self._offered if x.op_type != "If" and support.is_required(x, graph.opsets)}

    @staticmethod
    @abstractmethod
    def is_candidate(node: NodeView) -> bool:
        """Whether a node is no slower here, once the call is paid for."""

    @abstractmethod
    def regions(self) -> list[Region]:
        """The regions to fuse."""

    def _with_clusters(self, nodes: Nodes) -> Nodes:
        return nodes.union(*(x for x in self._partition.clusters if x & nodes)).intersection(self._offered)

    def _supported(self, nodes: Iterable[NodeView]) -> Nodes:
        problems = {node: self._support.problem(node, self._graph.opsets) for node in nodes}
        for node, problem in problems.items():
            if problem:
                self._decline(node, problem)
        return {node for node, problem in problems.items() if not problem}

    def _cost(self, region: Region) -> float:
        inputs, outputs = self._partition.boundary(region)
        return self.prices.cost(inputs + outputs)

    def _compiles(self, region: Region) -> bool:
        try:
            self._require_compiler()
            graph = self._rebuilder.region(region, *self._partition.boundary(region))
            obstacle = _trial.obstacle(as_model(graph, self._graph.opsets))
        except NoCompilerError as error:
            obstacle = str(error)
        if obstacle:
            self._decline(next(filter(_holds_a_loop, region), region[0]), f"it may not compile: {obstacle}")
        return not obstacle

    def _require_compiler(self) -> None:  # noqa: B027
        """Raise if nothing can be compiled for the device. A GPU that has opened has NVRTC."""


class _HostChoice(_Choice):
    """The choice on the host: loops with their cheap neighbours, and graphs that are mostly one run of cheap nodes."""

    prices = _prices.HOST

    @staticmethod
    def is_candidate(node: NodeView) -> bool:
        if is_loop(node) or node.provider:
            return _prices.HOST.saving(node) >= 0
        if node.bodies:
            return all(_HostChoice.is_candidate(inner) for body in node.bodies.values() for inner in body.nodes)
        return _prices.fuses(node) or _prices.is_small(node)

    def regions(self) -> list[Region]:
        partition, required = self._partition, self._required
        wanted = self._with_clusters(required | self._candidates())
        # The test of support is dear, so only the nodes of promising regions take it.
        promising = [
            x for x in partition.connected_regions(wanted) if required & {*x} or self._saves(x, self.prices.call)
        ]
        spare = wanted.difference(*partition.clusters, *promising)
        chosen = []
        for region in partition.connected_regions(self._supported(node for x in promising for node in x)):
            # A required node may keep its region from compiling, and its neighbours would then run eagerly.
            if not required & {*region}:
                producers = self._supported(spare.intersection(partition.with_producers(region, spare)))
                if self._is_faster(grown := partition.with_producers(region, producers)):
                    chosen.append(grown)
                    continue
            core = self._with_clusters({node for node in region if node in required or _holds_a_loop(node)})
            chosen += [
                part for part in partition.connected_regions(core) if required & {*part} or self._is_faster(part)
            ]
        return chosen

    def _candidates(self) -> Nodes:
        """The candidates, less the nodes that onnxruntime may fuse into a product that stays with it."""
        found: Nodes = set()
        for node in filter(self.is_candidate, self._offered):
            products = filter(_prices.is_product, self._partition.producers[node])
            if node.bodies or found.issuperset(products):
                found.add(node)
        return found

    def _saves(self, region: Region, cost: float) -> bool:
        """Whether a region saves more than `cost`.

        Nodes outside loops count only if they are most of the graph. Otherwise its time goes elsewhere, and they may
        be what onnxruntime's own fusions match.
        """
        is_most = 2 * len(region) >= len(self._graph.nodes)
        if not (is_most or any(node.bodies for node in region)):
            return False
        saved = 0.0
        for node in region:
            # Without a loop, only the calls of kernels are certain to be saved.
            most = math.inf if _holds_a_loop(node) else _prices.executions(node) if is_most else 0
            saved += min(self.prices.saving(node), most)
        return saved >= cost

    def _is_faster(self, region: Region) -> bool:
        return self._saves(region, self._cost(region)) and self._compiles(region)

    def _require_compiler(self) -> None:
        toolchain.find_compiler(toolchain.C)


class _GpuChoice(_Choice):
    """The choice on a GPU: all but light loops that would run eagerly, and regions that do not repay their copies."""

    prices = _prices.GPU

    @staticmethod
    def is_candidate(node: NodeView) -> bool:
        return True

    def regions(self) -> list[Region]:
        wanted = self._supported(self._offered)
        for region in self._partition.regions(wanted):
            light = {node for node in region if self._needs_compiling(node)}
            parts = self._partition.connected_regions(self._with_clusters(light)) if light else []
            # A loop gets a program of its own, unless it needs to know how the nodes around it have made its inputs.
            failures = [part for part in parts if not (self._required & {*part} or self._compiles(part))]
            if failures and (failures == [region] or not self._compiles(region)):
                wanted = wanted.difference(*(light & {*part} for part in failures))
        return list(filter(self._repays, self._partition.regions(wanted)))

    def _needs_compiling(self, node: NodeView) -> bool:
        return _holds_a_loop(node) and self.prices.saving(node) < _prices.EAGER_NODE * _prices.executions(node)

    def _repays(self, region: Region) -> bool:
        # A whole model may have its inputs and outputs bound on the GPU, and then it is the CPU provider that copies.
        if self._required & {*region} or (self._graph.parent is None and len(region) == len(self._graph.nodes)):
            return True
        return sum(map(self.prices.saving, region)) >= self._cost(region)


def _holds_a_loop(node: NodeView) -> bool:
    """Whether it is or holds a loop, or a region that has been fused in a body."""
    return any(is_loop(inner) or inner.provider for inner in node.walk())
