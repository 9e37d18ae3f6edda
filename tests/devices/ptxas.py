"""Holds CUDA source against the real compiler, which needs no GPU."""

from unittest import mock

from cudaep._devices.cuda import nvrtc
from cudaep._devices.cuda.sources import kernel_names
from cudaep._errors import DeviceError

ARCHITECTURES = ("sm_80", "sm_90")

STACK_BYTES = 1024
"""What CUDA sets aside for each thread by default. A launch that needs more has the driver enlarge every stack."""

ON_STAND_IN = nvrtc.architecture_for.__module__ != nvrtc.__name__
"""Whether CuPy runs on a driver that computes on the CPU. That replaces this function, so as to be given PTX."""


def parses(source):
    """Whether NVRTC's front end accepts `source`. An NVRTC that cannot stop there accepts none."""
    try:
        with mock.patch.object(nvrtc, "_OPTIONS", (*nvrtc._OPTIONS, "--fdevice-syntax-only", "--minimal")):
            nvrtc.compile_image(source, "compute_80")
    except DeviceError:
        return False
    return True


def assert_fits(source, architectures=ARCHITECTURES, max_spill_bytes=None):
    """Every kernel in `source` compiles, and its local arrays and spills fit the default stack.

    ptxas itself keeps registers and shared memory within a block's limits.
    Returns `{architecture: {kernel: Resources}}`.
    """
    reports = {architecture: nvrtc.resources(source, architecture) for architecture in architectures}
    for architecture, kernels in reports.items():
        assert kernels, "the source defines no kernel"
        assert sorted(kernels) == sorted(kernel_names(source))
        for name, used in kernels.items():
            where = f"{name} on {architecture}: {used}"
            assert max_spill_bytes is None or used.spill_bytes <= max_spill_bytes, f"too many spills in {where}"
            assert used.stack_bytes <= STACK_BYTES, f"too large a stack in {where}"
    return reports
