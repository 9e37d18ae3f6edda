"""The CPU's libraries of products on random layouts, for this processor and for others."""

import platform
import subprocess
from pathlib import Path

import pytest

from cudaep._devices import toolchain
from cudaep._devices.cpu import services

HERE = Path(__file__).parent
COUNT = 250

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")


def _assert_right(source, folder, *flags):
    (folder / "products.c").write_text(source + (HERE / "random_products.c").read_text())
    usual = [flag for flag in services.GEMM_FLAGS if flag != "-shared"]
    command = [*toolchain.find_compiler(toolchain.C), "products.c", "-o", "products", *usual, *flags, "-lm"]
    subprocess.run(command, cwd=folder, check=True)
    assert subprocess.check_output([folder / "products", "0", str(COUNT)], text=True) == f"{COUNT} right\n"


@pytest.mark.parametrize("library", ["gemm_float32", "gemm_float64", "gemm_int8", "gemm_blocks"])
def test_every_layout_is_right_and_has_the_same_bits_on_any_number_of_threads(library, tmp_path):
    _assert_right(services.gemm_source(library), tmp_path)


def test_bytes_without_any_intrinsics(tmp_path):
    _assert_right(services.gemm_source("gemm_uint8"), tmp_path, "-DVECTOR_BYTES=16", "-O1")


@on_x86
@pytest.mark.parametrize(("library", "vnni"), [("gemm_int8", "-D__AVX512VNNI__"), ("gemm_uint8", "-U__AVX512VNNI__")])
def test_bytes_with_the_intrinsics_of_avx_512_in_plain_c(library, vnni, tmp_path):
    # No register holds such a vector here, so the hint to keep it in one goes.
    source = services.gemm_source(library).replace('__asm__("" : "+v"(total));', "")
    source = source.replace("#include <immintrin.h>", (HERE / "wide_intrinsics.h").read_text())
    _assert_right(source, tmp_path, "-D__AVX2__", "-D__AVX512BW__", vnni, "-O0")
