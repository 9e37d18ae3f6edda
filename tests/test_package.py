"""What the package promises: what it imports, and what its wheel holds."""

import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.session.support import ROOT, accumulator, python


def test_importing_loads_no_large_library():
    result = python(
        "-c", "import sys, cudaep; print({'cudaep', 'cupy', 'cuda', 'onnxruntime', 'onnx_ir'} & set(sys.modules))"
    )
    assert result.stdout.strip() == "{'cudaep'}", result.stderr


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"])
    folder = tmp_path_factory.mktemp("site")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


def test_the_wheel_holds_every_file_that_is_read_at_run_time(unpacked):
    sources = [
        path.relative_to(ROOT) for suffix in ("c", "cpp", "h", "typed") for path in ROOT.glob(f"cudaep/**/*.{suffix}")
    ]
    wanted = [*map(str, sources), *(f"cudaep/_kernels/{path.name}" for path in ROOT.glob("kernels/*"))]
    assert {"cudaep/py.typed", "cudaep/_kernels/concat.cu", "cudaep/_devices/sim/engine.cpp"} <= set(wanted)
    assert [name for name in wanted if not (unpacked / name).is_file()] == []
    (metadata,) = unpacked.glob("*.dist-info")
    assert {path.name for path in unpacked.iterdir()} == {"cudaep", "_cudaep_pytest.py", metadata.name}
    entry_points = (metadata / "entry_points.txt").read_text()
    assert "cudaep = cudaep._cli:main" in entry_points
    assert "[pytest11]\ncudaep = _cudaep_pytest" in entry_points


OUTSIDE = """
import sys, cudaep, cudaep._cli
print(cudaep.__file__)
for tier in ("eager", "compiled"):
    session = cudaep.InferenceSession(sys.argv[1], "sim", tier)
    print(cudaep.asnumpy(session.run(None, {"n": 2, "x": [0, 0, 0]})[1]).tolist())
cudaep._cli.main(["--version"])
"""


def test_the_wheel_works_away_from_the_checkout(unpacked, tmp_path):
    (tmp_path / "model.onnx").write_bytes(accumulator().SerializeToString())
    result = python("-c", OUTSIDE, "model.onnx", cwd=tmp_path, PYTHONPATH=str(unpacked))
    (metadata,) = unpacked.glob("*.dist-info")
    history = "[[1.0, 2.0, 3.0], [2.0, 4.0, 6.0]]"
    expected = [str(unpacked / "cudaep" / "__init__.py"), history, history, metadata.stem.replace("-", " ")]
    assert result.stdout.splitlines() == expected, result.stderr
