"""The choice of sources for NVRTC's back end lets no kind of fault through."""

import collections

import pytest

from tests.devices import sampling
from tests.devices.ptxas import parses
from tests.devices.support import program


def _source(body, launch="BLOCK"):
    return program(body, f"#define LAUNCH_{launch} 1")


@pytest.fixture(autouse=True)
def nothing_checked(monkeypatch):
    monkeypatch.setattr(sampling, "_checked_words", collections.defaultdict(set))


def test_the_front_end_refuses_what_only_a_host_compiles():
    assert not parses(_source("out[t] = host();").replace("extern", "__host__ int host() { return 1; } extern"))


def test_a_word_is_checked_once_under_each_strategy():
    cases = [("sinf", "BLOCK"), ("sinf", "BLOCK"), ("sinf", "GRID"), ("cosf", "BLOCK")]
    found = [sampling.needs_back_end(_source(f"out[t] = {name}(t);", launch), "block") for name, launch in cases]
    assert found == [True, False, True, True]


@pytest.mark.parametrize(
    "body",
    ["int a[300];", "int a[2], b[20][20];", "int a[THREADS];", "Four<int> a[99];", "out[t] += t;" * 2000],
    ids=["long", "second", "named", "template", "no array"],
)
def test_what_might_strain_the_stack_is_checked_unless_a_deputy_is(body):
    found = [sampling.needs_back_end(_source(body), excused) for excused in (None, None, "grid", "block")]
    assert found == [True, True, True, False]
