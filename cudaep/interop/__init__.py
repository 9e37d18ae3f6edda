"""Graphics interop: run a model on Vulkan's or D3D12's memory, in an order that semaphores set."""

from cudaep.interop._config import GraphicsInteropConfig
from cudaep.interop._context import deinit, init
from cudaep.interop._resources import ExternalMemory, ExternalSemaphore, SyncStream

__all__ = ["ExternalMemory", "ExternalSemaphore", "GraphicsInteropConfig", "SyncStream", "deinit", "init"]
