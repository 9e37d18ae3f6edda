"""The plugin as it is installed, and as its page shows it."""

import re
import shutil
import zipfile

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

from tests.session.support import ROOT, python

SNIPPETS = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "plugin.md").read_text(), re.DOTALL)
NO_COMPILER = "no-such-compiler"
REGISTER = "import cudaep; cudaep.ort.register(); print(cudaep.ort._shim.shim().path)"


def installed(project, folder):
    (wheel,) = WheelBuilder(str(project)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return wheel, folder / "site"


def test_a_wheel_from_the_sdist_needs_no_compiler(tmp_path):
    (sdist,) = SdistBuilder(str(ROOT)).build(directory=str(tmp_path))
    shutil.unpack_archive(sdist, tmp_path / "source")
    wheel, site = installed(next((tmp_path / "source").iterdir()), tmp_path)
    result = python("-c", REGISTER, cwd=tmp_path, PYTHONPATH=str(site), CC=NO_COMPILER)
    assert result.stdout.strip() == str(site / "cudaep" / "ort" / "libshim.so"), result.stderr
    assert not wheel.endswith("-any.whl")


def test_a_wheel_is_built_without_a_compiler_and_compiles_on_first_use(tmp_path, code_cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", NO_COMPILER)
        wheel, site = installed(ROOT, tmp_path)
    assert wheel.endswith("-py3-none-any.whl")
    result = python("-c", REGISTER, cwd=tmp_path, PYTHONPATH=str(site))
    assert result.stdout.startswith(str(code_cache)), result.stderr
    result = python("-c", REGISTER, cwd=tmp_path, PYTHONPATH=str(site), CC=NO_COMPILER)
    assert "DeviceError: the plugin's C library was not built" in result.stderr
    assert NO_COMPILER in result.stderr


def test_the_pages_snippets_run_and_its_cuda_kernel_runs_on_the_simulator():
    first, second = SNIPPETS
    on_sim = second.replace('{"device": "cpu"}', '{"device": "sim"}')
    assert on_sim != second
    result = python("-c", "\n".join([first, second, on_sim]))
    assert result.returncode == 0, result.stderr
