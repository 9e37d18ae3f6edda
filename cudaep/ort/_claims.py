"""Which nodes of a graph the provider takes: fused in regions, or one by one as kernels."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx

from cudaep import _ops
from cudaep._errors import Error, printable
from cudaep._graph import load
from cudaep._graph.declared import value_type
from cudaep._graph.schemas import find_schema
from cudaep.ort._abi import api
from cudaep.ort._graphs import GraphView, NodeView, ValueView, lone_node
from cudaep.ort._kernels import OPSETS
from cudaep.ort._options import PROVIDER
from cudaep.ort._shim import logger

Nodes = set[NodeView]


class Claim(NamedTuple):
    """The nodes that the provider takes from one graph."""

    regions: list[list[NodeView]]
    kernels: list[NodeView]


class Claims:
    """One session's choice of nodes, which logs why it leaves any to other providers."""

    def __init__(self, loop: str, is_host: bool, fused: Container[str]) -> None:
        self._as_kernels, self._is_host = loop == "kernel", is_host
        self._support = Support(fused)
        self._logged: set[str] = set()

    def of(self, graph: GraphView, support_info: int) -> Claim:
        if graph.parent is not None and self._is_fused_whole(graph.parent, graph):
            return Claim([], [])
        # Inlining copies a body, and refuses one that holds a fused node. The copy is offered afterwards.
        if graph.parent is not None and _is_function(graph.parent, graph.opsets):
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
        """Whether a body will be fused with its node, which onnxruntime offers only after the body."""
        if self._as_kernels and self._support.suits_a_kernel(parent, body.opsets):
            return False
        return self._support.problem(parent, body.opsets) is None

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


class _Verdict(NamedTuple):
    problem: str | None
    is_one_operator: bool = False


class Support:
    """The test of whether cudaep can run a node, which remembers its verdicts."""

    def __init__(self, fused: Container[str]) -> None:
        self._fused = fused
        self._verdicts: dict[bytes, _Verdict] = {}

    def problem(self, node: NodeView, opsets: Mapping[str, int]) -> str | None:
        """Why the node, with all that is in it, cannot be run, or None if it can."""
        if node.provider not in ("", PROVIDER):
            return f"{node.provider} has taken it"
        if node.op_type in self._fused:
            return None
        if problem := _type_problem((*node.reads, *node.writes)):
            return problem
        if not node.bodies:
            return self._verdict(node, opsets).problem
        if (node.domain or node.op_type not in OPSETS) and not _is_function(node, opsets):
            return "its bodies are not supported"
        for body in node.bodies.values():
            if problem := _type_problem((*body.inputs, *body.outputs, *body.initializers)):
                return problem
            for inner in body.nodes:
                if problem := self.problem(inner, opsets):
                    return f"it holds {inner}: {problem}"
        return None

    def suits_a_kernel(self, node: NodeView, opsets: Mapping[str, int]) -> bool:
        """Whether it is one standard operator on tensors. What its bodies hold does not matter."""
        operands = (*node.reads, *node.writes)
        if node.domain or _type_problem(operands) or not all(value.is_tensor for value in operands):
            return False
        if node.op_type in OPSETS:
            return api.Node_GetSinceVersion(node.pointer) >= OPSETS[node.op_type][0]
        return self._verdict(node, opsets).is_one_operator

    def _verdict(self, node: NodeView, opsets: Mapping[str, int]) -> _Verdict:
        try:
            proto = node.proto()
        except Error as error:
            return _Verdict(f"an attribute cannot be read: {error}")
        proto.name = ""
        imports = {domain: opsets[domain] for domain in ("", node.domain) if domain in opsets}
        model = lone_node(proto, [value.type for value in node.inputs if value], imports)
        key = model.SerializeToString()
        if key not in self._verdicts:
            self._verdicts[key] = _judge(model)
        return self._verdicts[key]


def _is_function(node: NodeView, opsets: Mapping[str, int]) -> bool:
    """Whether ONNX defines the operator by a body, which onnxruntime inlines if no provider takes the node."""
    schema = find_schema(node.op_type, node.domain, opsets.get(node.domain, 1))
    return schema is not None and schema.has_body


def _type_problem(values: Iterable[ValueView]) -> str | None:
    try:
        for value in values:
            declared = value_type(value.type, f"'{value.name}'")
            if declared and declared.host:
                return f"'{value.name}' has type {declared.host}, which no device holds"
    except Error as error:
        return str(error)
    return None


def _judge(model: onnx.ModelProto) -> _Verdict:
    try:
        graph = load(model).graph
    except Error as error:
        return _Verdict(str(error).removeprefix("<ModelProto>: "))
    if _ops.lacks(graph):
        return _Verdict("the operator is not supported")
    return _Verdict(None, [node.op_type for node in graph.walk() if _ops.find(node)] == [model.graph.node[0].op_type])


class Partition:
    """The division of one graph's nodes into regions that can each become a single node.

    A plugin's node can neither take nor give a sequence or an optional, so these must stay inside a region. The nodes
    that such values join form a cluster. A cluster is fused whole, or left alone.
    """

    def __init__(self, graph: GraphView) -> None:
        self._nodes = graph.nodes
        makers = {value.name: node for node in graph.nodes for value in node.writes}
        self._producers = {node: {makers[x.name] for x in node.reads if x.name in makers} for node in graph.nodes}
        joined: dict[str, Nodes] = {}
        for node in graph.nodes:
            for value in (*node.reads, *node.writes):
                if not value.is_tensor:
                    joined.setdefault(value.name, set()).add(node)
        outputs = {value.name for value in graph.outputs}
        self._exposed = {
            node for name, nodes in joined.items() if name in outputs or name not in makers for node in nodes
        }
        self.clusters = _merged(self._with_nodes_between(cluster) for cluster in _merged(joined.values()))

    def _with_nodes_between(self, cluster: Nodes) -> Nodes:
        after, before = set(cluster), set(cluster)
        for node in self._nodes:
            if self._producers[node] & after:
                after.add(node)
        for node in reversed(self._nodes):
            if node in before:
                before |= self._producers[node]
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

    def _stages(self, wanted: Nodes, clusters: Sequence[Nodes]) -> tuple[dict[NodeView, int], list[Nodes]]:
        """The earliest stage for each node, even for ours and odd for the others, and a cluster that stays split."""
        stages = dict.fromkeys(self._nodes, 0)
        for _ in range(len(clusters) + 1):
            for node in self._nodes:
                stage = max(stages[x] for x in (node, *self._producers[node]))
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
