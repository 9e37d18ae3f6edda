"""The execution provider of one onnxruntime session."""

from __future__ import annotations

from cudaep._graph.serialization import as_model
from cudaep.ort._abi import STRUCTS, VERSION, api, array, put, words
from cudaep.ort._claims import Claim, Claims
from cudaep.ort._graphs import GraphView, NodeView, Rebuilder, listed
from cudaep.ort._kernels import kernel_registry
from cudaep.ort._memory import allocator_for, begin_run, end_run
from cudaep.ort._options import PROVIDER, Options
from cudaep.ort._regions import FusedNode
from cudaep.ort._seeds import Seeding
from cudaep.ort._shim import CallbackKind, Native, implements, release
from cudaep.ort._targets import EpStream, EpTarget, GpuTarget
from cudaep.ort._timeout import Timeout

_DROP_CONSTANTS = array([VERSION | 1 << 32])
"""An OrtNodeFusionOptions: a region keeps its own copy of its weights, so onnxruntime need not."""


class Provider(Native):
    """An OrtEp: the execution provider of one onnxruntime session.

    The device is the options' rather than the selected EP device's, because selection by name takes the first.

    onnxruntime answers a failure of CreateEp or GetCapability by running the model on the CPU. So such a `failure` is
    kept, one node is claimed, and Compile raises it.
    """

    layout = STRUCTS["OrtEp"]
    constants = {"GetName": PROVIDER.encode()}  # noqa: RUF012

    def __init__(self, target: EpTarget, memory: GpuTarget, options: Options, failure: Exception | None = None) -> None:
        """Serve `target`. `memory` is the same, unless that is the host: onnxruntime asks for an allocator even so."""
        self.target, self._memory, self._options, self._failure = target, memory, options, failure
        self.seeding, self.timeout = Seeding(options.seed), Timeout(options.timeout)
        self._rebuilder = Rebuilder()
        self._claims = Claims(options, target.is_host, self._rebuilder)
        self._is_in_body = False
        super().__init__()
        if target.is_host and options.timeout is None:
            self.omit("OnRunStart", "OnRunEnd", "Sync")

    @implements("GetDefaultMemoryDevice")
    def get_default_memory_device(self, result: int) -> None:
        put(result, api.MemoryInfo_GetMemoryDevice(self.target.memory_info))

    @implements("CreateAllocator")
    def create_allocator(self, memory_info: int, result: int) -> None:
        put(result, allocator_for(self._memory, memory_info).address)

    @implements("CreateSyncStreamForDevice")
    def create_stream(self, memory_device: int, result: int) -> None:
        put(result, EpStream(self._memory, own=False).address)

    @implements("GetKernelRegistry")
    def get_kernel_registry(self, result: int) -> None:
        put(result, kernel_registry(self._options.loop))

    @implements("GetCapability", CallbackKind.WORK)
    def get_capability(self, graph: int, support_info: int) -> None:
        claim = None if self._failure else self._claim(graph, support_info)
        if claim is None:
            nodes = listed(graph, api.Graph_GetNumNodes, api.Graph_GetNodes)
            if free := [node for node in nodes if not NodeView(node).provider]:
                api.EpGraphSupportInfo_AddNodesToFuse(support_info, array(free[:1]), 1, None)
            return
        for region in claim.regions:
            pointers = array([node.pointer for node in region])
            api.EpGraphSupportInfo_AddNodesToFuse(support_info, pointers, len(pointers), _DROP_CONSTANTS)
        for node in claim.kernels:
            api.EpGraphSupportInfo_AddSingleNode(support_info, node.pointer)

    def _claim(self, graph: int, support_info: int) -> Claim | None:
        try:
            view = GraphView(graph)
            self._is_in_body = view.parent is not None
            return self._claims.of(view, support_info)
        except Exception as error:
            self._failure = error
            return None

    @implements("Compile", CallbackKind.WORK)
    def compile(self, graphs: int, fused_nodes: int, count: int, results: int, context_nodes: int) -> None:
        if self._failure:
            raise self._failure
        for k, (graph, node) in enumerate(zip(words(graphs, count), words(fused_nodes, count), strict=True)):
            view, fused = GraphView(graph), NodeView(node)
            region = self._rebuilder.region(view.nodes, fused.reads, fused.writes)
            if self._is_in_body:
                self._rebuilder.fused[fused.op_type] = region
            put(
                results + 8 * k,
                FusedNode(
                    as_model(region, view.opsets), self.target, self._options, self.seeding, self.timeout
                ).address,
            )

    @implements("ReleaseNodeComputeInfos", CallbackKind.PLAIN)
    def release_regions(self, regions: int, count: int) -> None:
        for address in words(regions, count):
            release(address)

    @implements("OnRunStart")
    def on_run_start(self, run_options: int) -> None:
        begin_run()
        self.timeout.begin()

    @implements("OnRunEnd")
    def on_run_end(self, run_options: int, must_wait: int) -> None:
        """Wait if asked to. This is where a device's fault becomes the run's: onnxruntime only logs a failed flush."""
        end_run()
        self.timeout.end()
        if must_wait & 0xFF:
            self.synchronize()

    @implements("Sync")
    def synchronize(self) -> None:
        with self.target.working() as device:
            device.synchronize()
