"""The GPU's clocks, read through NVML, which changes nothing. It needs nvidia-ml-py."""

import functools
import importlib.util

_SLOWING = 0x4 | 0x8 | 0x20 | 0x40 | 0x80
"""The reasons for a lower clock that come from power or heat, as opposed to idleness or a setting."""


def read(device):
    """The clocks now, or under "no_clocks" why they are unknown."""
    if device.name == "sim":
        return {}
    if importlib.util.find_spec("pynvml") is None:
        return {"no_clocks": "nvidia-ml-py is not installed"}
    import pynvml

    try:
        gpu = _handle()
        return {
            "core_mhz": pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_SM),
            "memory_mhz": pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_MEM),
            "is_throttled": bool(pynvml.nvmlDeviceGetCurrentClocksEventReasons(gpu) & _SLOWING),
        }
    except pynvml.NVMLError as error:
        return {"no_clocks": f"NVML: {error}"}


@functools.cache
def _handle():
    import cupy
    import pynvml

    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByPciBusId(cupy.cuda.Device().pci_bus_id)  # NVML numbers the GPUs its own way.
