"""Which nodes of a graph the provider takes: fused in regions, or one by one as kernels."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import NamedTuple

from cudaep._errors import printable
from cudaep.ort._abi import api
from cudaep.ort._choice import Choices
from cudaep.ort._graphs import GraphView, NodeView, Rebuilder
from cudaep.ort._options import Options
from cudaep.ort._partition import Nodes, Partition
from cudaep.ort._shim import logger
from cudaep.ort._support import Support, is_function


class Claim(NamedTuple):
    """The nodes that the provider takes from one graph."""

    regions: list[list[NodeView]]
    kernels: list[NodeView]


class Claims:
    """One session's choice of nodes, which logs why it leaves any to other providers."""

    def __init__(self, options: Options, is_host: bool, rebuilder: Rebuilder) -> None:
        self._as_kernels, self._spares_calls = options.loop == "kernel", is_host and not options.needs_every_node
        self._support = Support(rebuilder.fused)
        self._choices = None if options.claims_all else Choices(is_host, self._support, rebuilder)
        self._logged: set[str] = set()

    def of(self, graph: GraphView, support_info: int) -> Claim:
        if graph.parent is not None and self._is_fused_whole(graph.parent, graph):
            return Claim([], [])
        # Inlining copies a body, and refuses one that holds a fused node. The copy is offered afterwards.
        if graph.parent is not None and is_function(graph.parent, graph.opsets):
            return Claim([], [])
        if self._choices is None:
            return self._all(graph, support_info)
        reasons: dict[NodeView, str] = {}
        regions = self._choices.regions(graph, reasons.__setitem__)
        if logger.isEnabledFor(logging.INFO):
            self._log_declined(graph, {node for region in regions for node in region}, reasons)
        return Claim(regions, [])

    def _log_declined(self, graph: GraphView, taken: Nodes, reasons: Mapping[NodeView, str]) -> None:
        left = [node for node in graph.nodes if not node.provider and node not in taken]
        for node in (node for node in left if node.bodies or node in reasons):
            reason = reasons.get(node) or self._support.problem(node, graph.opsets) or "it would be no faster here"
            self._log(f"{node} is left to other providers: {reason}")
        if left and graph.parent is None:
            self._log(f"{len(left)} of {len(graph.nodes)} nodes are left to other providers; see the option 'claim'")

    def _all(self, graph: GraphView, support_info: int) -> Claim:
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
        elif self._spares_calls and graph.parent is not None:
            regions = list(filter(self._repays_a_call, regions))
        return Claim(regions, kernels)

    def _is_fused_whole(self, parent: NodeView, body: GraphView) -> bool:
        """Whether a body will be fused with its node, which onnxruntime offers only after the body."""
        if self._as_kernels and self._support.suits_a_kernel(parent, body.opsets):
            return False
        is_wanted = self._choices is None or self._choices.takes_whole(parent, body.opsets)
        return is_wanted and self._support.problem(parent, body.opsets) is None

    def _repays_a_call(self, region: list[NodeView]) -> bool:
        """Whether a region in another provider's loop is worth fusing: its operators cost less than a Python call."""
        if any(node.bodies or node.domain for node in region):
            return True
        self._log(f"{region[0]} and its neighbours are left to other providers, like the node whose body they are in")
        return False

    def _log(self, message: str) -> None:
        if message not in self._logged:  # A graph is offered more than once.
            self._logged.add(message)
            logger.info("%s", printable(message))
