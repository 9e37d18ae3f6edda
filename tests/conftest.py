import gc
import os
import uuid
from pathlib import Path

import pytest

from cudaep._devices.sim import SimRuntime
from cudaep._execution import program_files
from tests.devices import sampling
from tests.devices.ptxas import assert_fits, parses

DEVICES = os.environ.get("CUDAEP_TEST_DEVICES", "cpu,sim").split(",")
ARCHITECTURES = os.environ.get("CUDAEP_TEST_ARCHITECTURES", "sm_80").split(",")
"""For generated source. It is the same for every GPU, and later ones can do all that the oldest can."""

_HAS_DEPUTY = pytest.StashKey[str]()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported and collected stays to the end, so the garbage collector need not go through it again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Likewise what a file's tests have imported, cached and reported."""
    yield
    gc.collect()
    gc.freeze()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    for item, launch in sampling.with_deputies(items):
        item.stash[_HAS_DEPUTY] = launch


@pytest.fixture(scope="session", autouse=True)
def code_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache. pytest-xdist's workers share one, as racing processes would."""
    base = tmp_path_factory.getbasetemp()
    fresh = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "code-cache"
    folder = Path(os.environ.get("CUDAEP_TEST_CACHE_DIR", fresh)).resolve()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDAEP_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(autouse=True)
def own_programs():
    """A test finds no program that another has stored, since either may have changed the compiler on purpose."""
    fresh = uuid.uuid4().hex
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program_files, "build_id", lambda: fresh)
        yield


@pytest.fixture(autouse=True)
def generated_cuda_fits_a_gpu(monkeypatch, request):
    """The source that a test generates for the simulator must also pass the real compiler."""
    sources, load = {}, SimRuntime.load

    def recording(runtime, source, names):
        if "#define LAUNCH_" in source:
            sources[source] = None
        return load(runtime, source, names)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SimRuntime, "load", recording)
        yield
    monkeypatch.undo()  # The test may have broken the cache or the compilers on purpose.
    for source in sources:
        if sampling.needs_back_end(source, request.node.stash.get(_HAS_DEPUTY, None)) or not parses(source):
            assert_fits(source, ARCHITECTURES)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param
