import os

import pytest

from _cudaep_pytest import cudaep_benchmark  # noqa: F401 (a checkout has no entry point)
from bench.runners import Cudaep, assert_agree
from bench.tables import comparison
from cudaep._devices import open_device

_MEDIANS = pytest.StashKey[dict]()


@pytest.fixture(scope="session", autouse=True)
def code_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDAEP_CACHE_DIR", str(tmp_path_factory.mktemp("code-cache")))
        yield


@pytest.fixture(scope="session")
def device(request):
    name = open_device(os.environ.get("CUDAEP_BENCH_DEVICE", "auto")).name
    if name == "sim" and not request.config.getoption("benchmark_disable"):
        pytest.exit("the simulator's speed means nothing; add --benchmark-disable to check results only", 2)
    return name


@pytest.fixture
def measure(request, benchmark, cudaep_benchmark, device):  # noqa: F811
    """Check a runner's outputs, and only then time it. With a `column`, its time goes into its module's table.

    A runner that takes seconds can be timed `once`.
    """

    def measure(group, run, expected, column=None, to_host=list, once=False):
        assert_agree(to_host(run()), expected)
        benchmark.group = group
        if column:
            benchmark.extra_info["column"] = column
        if isinstance(run, Cudaep):
            cudaep_benchmark(run.session, run.feeds)
        elif once:
            benchmark.pedantic(run)
        else:
            benchmark(run)
        if column and benchmark.stats:
            table = request.config.stash.setdefault(_MEDIANS, {}).setdefault(request.module, {})
            table.setdefault(group, {}).setdefault(column, []).append(benchmark.stats["median"])

    return measure


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    for module, medians in config.stash.get(_MEDIANS, {}).items():
        terminalreporter.section(f"{module.__name__}: medians in milliseconds, as Markdown")
        terminalreporter.write_line(comparison(medians, module.OURS, module.RIVALS))
