"""The part of onnxruntime's C ABI that the plugin uses, and its key-value pairs and tensors as Python objects.

The ABI's tables only ever grow at the end. Every argument is an integer or a pointer, and goes as one 64-bit word. A
result through a pointer is read from a zeroed word, which is right for the narrower types on a little-endian machine.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
from collections.abc import Callable, Iterator, Mapping
from ctypes import byref
from typing import TYPE_CHECKING, Any

import numpy as np

from cudaep._devices import OutOfMemoryError
from cudaep._dtypes import DType, HostArray, describe
from cudaep._errors import DeviceError, Error
from cudaep._graph.declared import DTYPES

Word = ctypes.c_uint64

OLDEST = (1, 30)
VERSION = 27
"""The version of the API that is described here."""

ORT_FAIL = 1
NVIDIA = 0x10DE
CPU, GPU = 0, 1
"""Kinds of hardware, and of memory."""
DEVICE_MEMORY, HOST_ACCESSIBLE = 0, 5
DEVICE_ALLOCATOR, READ_ONLY_ALLOCATOR = 0, 2
CPU_INPUT, CPU_OUTPUT, DEFAULT_MEMORY = -2, -1, 0
TENSOR, SEQUENCE, OPTIONAL = 1, 2, 6

STRUCT_WORDS = 64
"""The length to which each struct is zero-filled, so that a later onnxruntime finds its new members null."""

STRUCTS: dict[str, dict[str, int]] = {
    "OrtEpFactory": {
        "GetName": 1,
        "GetVendor": 2,
        "GetSupportedDevices": 3,
        "CreateEp": 4,
        "ReleaseEp": 5,
        "GetVendorId": 6,
        "GetVersion": 7,
        "CreateAllocator": 9,
        "ReleaseAllocator": 10,
        "CreateDataTransfer": 11,
        "IsStreamAware": 12,
        "CreateSyncStreamForDevice": 13,
        "CreateExternalResourceImporterForDevice": 15,
        "InitGraphicsInterop": 18,
        "DeinitGraphicsInterop": 19,
    },
    "OrtEp": {
        "GetName": 1,
        "GetCapability": 2,
        "Compile": 3,
        "ReleaseNodeComputeInfos": 4,
        "OnRunStart": 8,
        "OnRunEnd": 9,
        "CreateAllocator": 10,
        "CreateSyncStreamForDevice": 11,
        "GetKernelRegistry": 13,
        "Sync": 15,
        "GetDefaultMemoryDevice": 23,
    },
    "OrtCustomOp": {
        "GetName": 2,
        "GetExecutionProviderType": 3,
        "GetInputType": 4,
        "GetInputTypeCount": 5,
        "GetOutputType": 6,
        "GetOutputTypeCount": 7,
        "KernelDestroy": 9,
        "GetInputCharacteristic": 10,
        "GetOutputCharacteristic": 11,
        "GetInputMemoryType": 12,
    },
    "OrtAllocator": {"Alloc": 1, "Free": 2, "Info": 3},
    "OrtDataTransferImpl": {"Release": 1, "CanCopy": 2, "CopyTensors": 3},
    "OrtSyncStreamImpl": {"Release": 1, "GetHandle": 2, "CreateNotification": 3, "Flush": 4, "OnSessionRunEnd": 5},
    "OrtSyncNotificationImpl": {"Release": 1, "Activate": 2, "WaitOnDevice": 3, "WaitOnHost": 4},
    "OrtNodeComputeInfo": {"CreateState": 1, "Compute": 2, "ReleaseState": 3},
    "OrtKernelImpl": {"Compute": 1, "Release": 2},
    "OrtLoopKernelHelper": {"Release": 1, "ConcatOutput": 2},
    "OrtScanKernelHelper": {"Release": 1, "Transpose": 2},
    "OrtExternalResourceImporterImpl": {
        "CanImportMemory": 1,
        "ImportMemory": 2,
        "ReleaseMemory": 3,
        "CreateTensorFromMemory": 4,
        "CanImportSemaphore": 5,
        "ImportSemaphore": 6,
        "ReleaseSemaphore": 7,
        "WaitSemaphore": 8,
        "SignalSemaphore": 9,
        "Release": 10,
    },
    "OrtExternalMemoryHandle": {"Release": 6},
    "OrtExternalSemaphoreHandle": {"Release": 4},
}
"""The structs that the plugin fills in: the word at which each function pointer lies. Word 0 holds the version."""

CODES = {dtype: code for code, dtype in DTYPES.items()}

_WRITABLE = 0x200
_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def _descriptor(kind: str, *others: str) -> Any:
    """A struct that an application fills in: its version, an enumeration, and then words."""
    fields = [("version", ctypes.c_uint32), (kind, ctypes.c_int32), *((name, Word) for name in others)]
    return type("Descriptor", (ctypes.Structure,), {"_fields_": fields})


InteropConfig = _descriptor("graphics_api", "command_queue", "additional_options")
MemoryDescriptor = _descriptor("handle_type", "native_handle", "size_bytes", "offset_bytes")
SemaphoreDescriptor = _descriptor("type", "native_handle")
TensorDescriptor = _descriptor("element_type", "shape", "rank", "offset_bytes")

_Table = dict[str, tuple[int, int, str]]
"""A function's slot, its number of parameters, and its result. Both "do" and "get" give a status, and "get" also a
result through its last parameter."""

_ORT_API: _Table = {
    "CreateStatus": (0, 2, "pointer"),
    "GetErrorMessage": (2, 1, "pointer"),
    "CreateCustomOpDomain": (26, 2, "get"),
    "CustomOpDomain_Add": (27, 2, "do"),
    "AddCustomOpDomain": (28, 2, "do"),
    "CreateTensorAsOrtValue": (48, 5, "get"),
    "CastTypeInfoToTensorInfo": (55, 2, "get"),
    "GetOnnxTypeFromTypeInfo": (56, 2, "get"),
    "GetTensorElementType": (60, 2, "get"),
    "GetDimensionsCount": (61, 2, "get"),
    "GetDimensions": (62, 3, "do"),
    "GetSymbolicDimensions": (63, 3, "do"),
    "AllocatorFree": (76, 2, "do"),
    "GetAllocatorWithDefaultOptions": (78, 1, "get"),
    "KernelInfoGetAttribute_float": (85, 3, "do"),
    "KernelInfoGetAttribute_int64": (86, 3, "do"),
    "KernelInfoGetAttribute_string": (87, 4, "do"),
    "KernelContext_GetInput": (90, 3, "get"),
    "KernelContext_GetOutput": (91, 5, "get"),
    "ReleaseStatus": (93, 1, "void"),
    "ReleaseMemoryInfo": (94, 1, "void"),
    "ReleaseValue": (96, 1, "void"),
    "ReleaseTypeInfo": (98, 1, "void"),
    "CastTypeInfoToSequenceTypeInfo": (104, 2, "get"),
    "GetSequenceElementType": (107, 2, "get"),
    "KernelInfoGetAttributeArray_float": (162, 4, "do"),
    "KernelInfoGetAttributeArray_int64": (163, 4, "do"),
    "KernelContext_GetGPUComputeStream": (193, 2, "get"),
    "KernelInfo_GetInputCount": (230, 2, "get"),
    "KernelInfo_GetOutputCount": (231, 2, "get"),
    "KernelInfo_GetInputName": (232, 4, "do"),
    "KernelInfo_GetOutputName": (233, 4, "do"),
    "KernelInfo_GetInputTypeInfo": (234, 3, "get"),
    "KernelInfoGetAttribute_tensor": (236, 4, "get"),
    "KernelInfo_GetNodeName": (244, 3, "do"),
    "KernelInfoGetConstantInput_tensor": (249, 4, "get"),
    "CastTypeInfoToOptionalTypeInfo": (250, 2, "get"),
    "GetOptionalContainedTypeInfo": (251, 2, "get"),
    "ReadOpAttr": (272, 5, "do"),
    "GetValueInfoName": (289, 2, "get"),
    "GetValueInfoTypeInfo": (290, 2, "get"),
    "CreateTensorWithDataAndDeleterAsOrtValue": (292, 7, "get"),
    "CreateKeyValuePairs": (295, 1, "void"),
    "AddKeyValuePair": (296, 3, "void"),
    "GetKeyValuePairs": (298, 4, "void"),
    "ReleaseKeyValuePairs": (300, 1, "void"),
    "HardwareDevice_Type": (307, 1, "int"),
    "GetEpApi": (317, 0, "pointer"),
    "GetTensorSizeInBytes": (318, 2, "get"),
    "CreateMemoryInfo_V2": (320, 8, "get"),
    "ValueInfo_GetInitializerValue": (326, 2, "get"),
    "ValueInfo_IsConstantInitializer": (331, 2, "get"),
    "Graph_GetNumOperatorSets": (336, 2, "get"),
    "Graph_GetOperatorSets": (337, 4, "do"),
    "Graph_GetNumInputs": (338, 2, "get"),
    "Graph_GetInputs": (339, 3, "do"),
    "Graph_GetNumOutputs": (340, 2, "get"),
    "Graph_GetOutputs": (341, 3, "do"),
    "Graph_GetNumInitializers": (342, 2, "get"),
    "Graph_GetInitializers": (343, 3, "do"),
    "Graph_GetNumNodes": (344, 2, "get"),
    "Graph_GetNodes": (345, 3, "do"),
    "Graph_GetParentNode": (346, 2, "get"),
    "Node_GetName": (349, 2, "get"),
    "Node_GetOperatorType": (350, 2, "get"),
    "Node_GetDomain": (351, 2, "get"),
    "Node_GetSinceVersion": (352, 2, "get"),
    "Node_GetNumInputs": (353, 2, "get"),
    "Node_GetInputs": (354, 3, "do"),
    "Node_GetNumOutputs": (355, 2, "get"),
    "Node_GetOutputs": (356, 3, "do"),
    "Node_GetNumImplicitInputs": (357, 2, "get"),
    "Node_GetImplicitInputs": (358, 3, "do"),
    "Node_GetNumAttributes": (359, 2, "get"),
    "Node_GetAttributes": (360, 3, "do"),
    "OpAttr_GetTensorAttributeAsOrtValue": (362, 2, "get"),
    "OpAttr_GetType": (363, 2, "get"),
    "OpAttr_GetName": (364, 2, "get"),
    "Node_GetNumSubgraphs": (365, 2, "get"),
    "Node_GetSubgraphs": (366, 4, "do"),
    "Node_GetEpName": (368, 2, "get"),
    "GetTensorData": (378, 2, "get"),
    "GetSessionOptionsConfigEntries": (379, 2, "get"),
    "SyncStream_GetHandle": (384, 1, "pointer"),
    "TensorTypeAndShape_HasShape": (390, 1, "bool"),
    "KernelInfo_GetOperatorType": (393, 3, "do"),
    "KernelInfo_GetOperatorSinceVersion": (394, 2, "get"),
    "GetInteropApi": (395, 0, "pointer"),
    "GetTensorElementTypeAndShapeDataReference": (414, 4, "do"),
    "KernelInfoGetAttributeArray_string": (417, 5, "do"),
}

_EP_API: _Table = {
    "CreateEpDevice": (0, 5, "get"),
    "EpGraphSupportInfo_AddNodesToFuse": (2, 4, "do"),
    "EpGraphSupportInfo_AddSingleNode": (3, 2, "do"),
    "EpDevice_AddAllocatorInfo": (5, 2, "do"),
    "MemoryInfo_GetMemoryDevice": (6, 1, "pointer"),
    "Value_GetMemoryDevice": (7, 1, "pointer"),
    "MemoryDevice_GetDeviceType": (9, 1, "int"),
    "MemoryDevice_GetMemoryType": (10, 1, "int"),
    "MemoryDevice_GetVendorId": (11, 1, "int"),
    "MemoryDevice_GetDeviceId": (12, 1, "int"),
    "CreateHardwareDevice": (16, 6, "get"),
    "CreateKernelRegistry": (18, 1, "get"),
    "KernelRegistry_AddKernel": (20, 4, "do"),
    "CreateKernelDefBuilder": (21, 1, "get"),
    "ReleaseKernelDefBuilder": (22, 1, "void"),
    "KernelDefBuilder_SetOperatorType": (23, 2, "do"),
    "KernelDefBuilder_SetDomain": (24, 2, "do"),
    "KernelDefBuilder_SetSinceVersion": (25, 3, "do"),
    "KernelDefBuilder_SetExecutionProvider": (26, 2, "do"),
    "KernelDefBuilder_SetInputMemType": (27, 3, "do"),
    "KernelDefBuilder_SetOutputMemType": (28, 3, "do"),
    "KernelDefBuilder_AddTypeConstraint": (29, 4, "do"),
    "KernelDefBuilder_Build": (32, 2, "get"),
    "ReleaseKernelDef": (33, 1, "void"),
    "KernelDef_GetOperatorType": (34, 1, "pointer"),
    "GetTensorDataType": (40, 2, "get"),
    "EpGraphSupportInfo_LookUpKernel": (41, 3, "get"),
    "KernelInfo_GetEp": (43, 2, "get"),
    "CreateIfKernel": (45, 2, "get"),
    "CreateLoopKernel": (46, 3, "get"),
    "CreateScanKernel": (47, 3, "get"),
    "ReleaseKernelImpl": (48, 1, "void"),
}

_INTEROP_API: _Table = {
    "InitGraphicsInteropForEpDevice": (11, 2, "do"),
    "DeinitGraphicsInteropForEpDevice": (12, 1, "do"),
}

_RESULTS = {"do": Word, "get": Word, "pointer": Word, "int": ctypes.c_uint32, "bool": ctypes.c_bool, "void": None}


class OrtError(Error):
    """A failed status from one of onnxruntime's functions."""


def words(address: int, count: int) -> list[int]:
    return (Word * count).from_address(address)[:] if count else []


def put(address: int, *values: int) -> None:
    """Give results through a pointer."""
    (Word * len(values)).from_address(address)[:] = [*values]


def array(values: Any) -> ctypes.Array[Word]:
    return (Word * len(values))(*values)


def text(address: int) -> str:
    return ctypes.string_at(address).decode(errors="backslashreplace") if address else ""


class Api:
    """The functions of the onnxruntime that loaded the plugin, as attributes. A failed status raises `OrtError`."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., int]: ...

    def load(self, base: int) -> int:
        """Bind the functions of an OrtApiBase. Gives the address of CreateStatus."""
        self.table = table = ctypes.CFUNCTYPE(Word, ctypes.c_uint32)(words(base, 1)[0])(VERSION)
        self.bind(table, _ORT_API)
        self.bind(self.GetEpApi(), _EP_API)
        self.bind(self.GetInteropApi(), _INTEROP_API)
        return words(table, 1)[0]

    def address(self, name: str) -> int:
        """Where a function of the OrtApi lies, for C to call it."""
        return words(self.table + 8 * _ORT_API[name][0], 1)[0]

    def bind(self, table: int, functions: _Table) -> None:
        for name, (slot, arity, result) in functions.items():
            if not (table and (address := words(table + 8 * slot, 1)[0])):
                raise DeviceError(f"this build of onnxruntime lacks {name} of version {VERSION} of the C API")
            function = ctypes.CFUNCTYPE(_RESULTS[result], *[ctypes.c_void_p] * arity)(address)
            setattr(self, name, {"do": self._doing, "get": self._getting}.get(result, lambda f: f)(function))

    def _doing(self, function: Callable[..., int]) -> Callable[..., None]:
        def do(*arguments: Any) -> None:
            if status := function(*arguments):
                raise self._error(status)

        return do

    def _getting(self, function: Callable[..., int]) -> Callable[..., int]:
        byref = ctypes.byref

        def get(*arguments: Any) -> int:
            if status := function(*arguments, byref(result := Word())):
                raise self._error(status)
            return result.value

        return get

    def _error(self, status: int) -> OrtError:
        message = text(self.GetErrorMessage(status))
        self.ReleaseStatus(status)
        return OrtError(message)


api = Api()


def read_pairs(pairs: int) -> dict[str, str]:
    """An OrtKeyValuePairs as a dict."""
    keys, values, count = Word(), Word(), Word()
    if pairs:
        api.GetKeyValuePairs(pairs, byref(keys), byref(values), byref(count))
    both = zip(words(keys.value, count.value), words(values.value, count.value), strict=True)
    return {text(key): text(value) for key, value in both}


@contextlib.contextmanager
def make_pairs(entries: Mapping[str, str]) -> Iterator[int]:
    """An OrtKeyValuePairs that lasts as long as the context."""
    api.CreateKeyValuePairs(byref(pairs := Word()))
    try:
        for key, value in entries.items():
            api.AddKeyValuePair(pairs.value, key.encode(), value.encode())
        yield pairs.value
    finally:
        api.ReleaseKeyValuePairs(pairs.value)


def tensor_type(value: int) -> tuple[DType, tuple[int, ...]]:
    """An OrtValue's element type and shape."""
    code, dims, rank = Word(), Word(), Word()
    api.GetTensorElementTypeAndShapeDataReference(value, byref(code), byref(dims), byref(rank))
    return DTYPES[code.value], tuple(words(dims.value, rank.value))


def require_memory(pointer: int, shape: tuple[int, ...], dtype: DType) -> int:
    """The pointer, which must not be null. onnxruntime passes a failed allocation on without an error."""
    if not pointer:
        raise OutOfMemoryError(f"out of memory: onnxruntime could not allocate {describe(dtype, shape)}")
    return pointer


def host_view(pointer: int, shape: tuple[int, ...], dtype: DType) -> HostArray:
    if nbytes := math.prod(shape) * dtype.itemsize:
        return np.ndarray(shape, dtype, _memory_at(require_memory(pointer, shape, dtype), nbytes, _WRITABLE))
    return np.empty(shape, dtype)


def host_array(value: int) -> HostArray:
    """An OrtValue in host memory as an array, which does not keep it alive."""
    dtype, shape = tensor_type(value)
    return host_view(api.GetTensorData(value), shape, dtype)
