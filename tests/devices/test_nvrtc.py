import re

import pytest

from cudaep._devices import BLOCK_THREADS
from cudaep._devices.cuda import helper, nvrtc
from cudaep._devices.cuda.sources import kernel_directory, kernel_names, kernel_source
from cudaep._errors import DeviceError
from tests.devices.ptxas import ON_STAND_IN, assert_fits
from tests.devices.support import program

FILES = sorted(path.name for path in kernel_directory().glob("*.cu"))


@pytest.mark.parametrize("file", FILES)
def test_hand_written_kernels_fit_their_launch_without_spilling(file):
    source = kernel_source(file)
    assert_fits(source, max_spill_bytes=0)
    assert source.count("__launch_bounds__(BLOCK_THREADS)") == len(kernel_names(source))


def test_host_and_kernels_agree_on_their_constants():
    defined = dict(re.findall(r"#define (\w+) (\d+)\n", "".join(map(kernel_source, FILES))))
    names = ("INLINE_ROWS", "CHUNK_BYTES", "MAX_AXES", "TILE")
    expected = {"BLOCK_THREADS": BLOCK_THREADS} | {name: getattr(helper, name) for name in names}
    assert {name: int(value) for name, value in defined.items()} == expected


@pytest.mark.parametrize("file", ["concat.cu", "copy.cu", "transpose.cu"])
def test_kernels_use_sixteen_byte_accesses(file):
    ptx = nvrtc.compile_image(kernel_source(file), "compute_80").decode()
    assert re.search(r"\bld[.\w]*\.(v4\.[ub]32|v2\.[ub]64)", ptx)
    assert re.search(r"\bst[.\w]*\.(v4\.[ub]32|v2\.[ub]64)", ptx)


def test_denormals_are_kept():
    ptx = nvrtc.compile_image(program("((float *)out)[t] *= 0.3f;"), "compute_80").decode()
    assert "mul.rn.f32" in ptx
    assert ".ftz" not in ptx


def test_a_real_architecture_gives_a_cubin():
    assert nvrtc.compile_image(program("out[t] = t;"), "sm_90").startswith(b"\x7fELF")


def test_shared_memory_and_spills_are_reported():
    source = program("""
      __shared__ int tile[300];
      int live[300];
      #pragma unroll
      for (int i = 0; i < 300; ++i) live[i] = ((volatile int *)out)[i * 256 + t];
      tile[t] = t;
      __syncthreads();
      #pragma unroll
      for (int i = 0; i < 300; ++i) ((volatile int *)out)[i * 256 + t] = live[i] + tile[255 - t];""")
    used = nvrtc.resources(source, "sm_80")["cudaep_program"]
    assert used.shared_bytes == 1200
    assert used.spill_bytes > 0
    with pytest.raises(AssertionError, match="too many spills"):
        assert_fits(source, ["sm_80"], max_spill_bytes=0)


def test_a_large_local_array_does_not_fit():
    source = program("volatile int table[300]; table[out[t]] = t; out[t] = table[t];")
    with pytest.raises(AssertionError, match=r"too large a stack.*stack_bytes=1200"):
        assert_fits(source)


def test_too_much_shared_memory_does_not_fit():
    source = program("__shared__ int tile[12 * 1024 + 1]; tile[out[t]] = t; __syncthreads(); out[t] = tile[t];")
    with pytest.raises(DeviceError, match="too much shared data"):
        assert_fits(source)


def test_a_compile_error_quotes_the_compiler():
    with pytest.raises(DeviceError, match=r"(?s)sm_80.*no_such_name"):
        assert_fits(program("out[t] = no_such_name;"))


@pytest.mark.skipif(ON_STAND_IN, reason="the function has been replaced")
def test_architecture_follows_the_gpu():
    assert nvrtc.architecture_for(90) == "sm_90"
    assert nvrtc.architecture_for(990).startswith("compute_")
    with pytest.raises(DeviceError, match=r"compute capability 3\.0"):
        nvrtc.architecture_for(30)
