"""Which nodes of a graph the provider takes: fused in regions, or one by one as kernels."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from cudaep._errors import printable
from cudaep.ort._abi import api
from cudaep.ort._graphs import GraphView, NodeView
from cudaep.ort._options import PROVIDER
from cudaep.ort._partition import Partition
from cudaep.ort._shim import logger
from cudaep.ort._support import Support, is_function


class Claim(NamedTuple):
    regions: list[list[NodeView]]
    kernels: list[NodeView]


class Claims:
    def __init__(self, loop: str, is_host: bool, fused: Container[str]) -> None:
        self._as_kernels, self._is_host = loop == "kernel", is_host
        self._support = Support(PROVIDER, fused)
        self._logged: set[str] = set()

    def of(self, graph: GraphView, support_info: int) -> Claim:
        if graph.parent is not None and self._is_fused_whole(graph.parent, graph):
            return Claim([], [])
        # Inlining copies a body, and refuses one that holds a fused node. The copy is offered afterwards.
        if graph.parent is not None and is_function(graph.parent, graph.opsets):
            return Claim([], [])
        offered = [node for node in graph.nodes if not node.provider]
        problems = {node: self._support.problem(node, graph.opsets) for node in offered}
        partition = Partition(graph)
        clustered: set[NodeView] = set().union(*partition.clusters)
        kernels = [
            node
            for node in offered
            if self._as_kernels
            and (node not in clustered)
            and self._support.suits_a_kernel(node, graph.opsets)
            and api.EpGraphSupportInfo_LookUpKernel(support_info, node.pointer)
        ]
        regions = partition.regions({node for node in offered if not problems[node]}.difference(kernels))
        for node in set(offered).difference(kernels, *regions):
            reason = problems[node] or "it shares a sequence or an optional with what lies outside the provider"
            self._log(f"{node} is left to other providers: {reason}")
        if self._as_kernels:
            for node in (node for region in regions for node in region if node.bodies):
                reason = "no kernel can give a sequence or an optional" if node in clustered else "it has no kernel"
                self._log(f"{node} is fused, because {reason}")
        elif self._is_host and graph.parent is not None:
            regions = list(filter(self._repays_a_call, regions))
        return Claim(regions, kernels)

    def _is_fused_whole(self, parent: NodeView, body: GraphView) -> bool:
        """onnxruntime offers a body before the node that holds it."""
        if self._as_kernels and self._support.suits_a_kernel(parent, body.opsets):
            return False
        return self._support.problem(parent, body.opsets) is None

    def _repays_a_call(self, region: list[NodeView]) -> bool:
        """In the body of another provider's loop, that provider's operators cost less than a call into Python."""
        if any(node.bodies or node.domain for node in region):
            return True
        self._log(f"{region[0]} and its neighbours are left to other providers, like the node whose body they are in")
        return False

    def _log(self, message: str) -> None:
        if message not in self._logged:  # A graph is offered more than once.
            self._logged.add(message)
            logger.info("%s", printable(message))
