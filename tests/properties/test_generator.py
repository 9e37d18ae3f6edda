"""The generator itself: what it draws, how a failure shrinks, and the script that a failure prints."""

import collections

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import cudaep
from tests.properties.cases import Case, generate, try_seed
from tests.properties.checks import check
from tests.properties.graphs import DTYPES, nodes
from tests.properties.oracle import expected_outputs


def _operators(case):
    return [(node.op_type, depth) for node, depth in nodes(case.model.graph)]


def _constants(graph):
    inner = [x.g for node, _ in nodes(graph) for x in node.attribute if x.HasField("g")]
    return [numpy_helper.to_array(x) for each in (graph, *inner) for x in each.initializer]


def _contents(case):
    arrays = _constants(case.model.graph) + [x for feeds in case.feeds for x in feeds.values()]
    text = onnx.printer.to_text(case.model)
    return text, case.tolerances, [(x.dtype, x.shape, x.astype(np.float64).tolist()) for x in arrays]


@pytest.fixture(scope="module")
def survey():
    return [generate(seed) for seed in range(100)]


def test_most_seeds_reach_onnxruntime(survey):
    assert sum(expected_outputs(case) is not None for case in survey) >= 0.9 * len(survey)


def test_the_models_are_rich(survey):
    """Hypothesis favours trivial examples, and a seed must not give one."""
    found = collections.Counter(pair for case in survey for pair in _operators(case))
    assert found.total() >= 100 * len(survey)
    assert len({op for op, _ in found}) >= 58
    assert found["Loop", 0] >= 0.7 * len(survey)
    assert min(found[op, 1] for op in ("Loop", "Scan", "If", "SequenceInsert", "Compress")) >= 4
    assert min(found["Scan", 0], found["If", 2], found["Loop", 2]) >= 4
    assert {x.dtype for case in survey for x in case.feeds[0].values()} == set(DTYPES)
    assert sum(len(case.feeds) == 4 for case in survey) >= 0.85 * len(survey)


def test_a_seed_always_gives_the_same_case(survey):
    assert all(_contents(generate(seed)) == _contents(survey[seed]) for seed in range(5))


def test_a_case_can_be_read_back_from_its_text(survey):
    for case in survey[:20]:
        assert _contents(eval(case.as_python(), {"Case": Case, "np": np, "onnx": onnx})) == _contents(case)


def test_a_planted_fault_shrinks_to_the_least_model(survey):
    def planted(case):
        if ("CumSum", 1) in _operators(case):
            raise ValueError(case)

    # Not a fixed seed, as another version of hypothesis may draw other cases.
    seed = next(k for k, case in enumerate(survey) if ("CumSum", 1) in _operators(case) and len(_operators(case)) > 80)
    with pytest.raises(ValueError, match="Case") as raised:
        try_seed(seed, planted)
    (case,) = raised.value.args
    assert _operators(case) == [("Loop", 0), ("CumSum", 1)]
    assert len(case.model.graph.node[0].input) == 3  # The trip count, the condition and one carried value.
    ((trips, x),) = (feeds.values() for feeds in case.feeds)
    assert (trips, x.dtype, x.shape) == (1, np.float32, (1,))


def test_a_failure_prints_a_script_that_repeats_it(survey, monkeypatch):
    run = cudaep.InferenceSession.run
    monkeypatch.setattr(cudaep.InferenceSession, "run", lambda *arguments: [*run(*arguments)[:-1], np.zeros(1234)])
    case = next(case for case in survey if expected_outputs(case))
    with pytest.raises(AssertionError, match="eager against onnxruntime") as first:
        check(case, "cpu", stops_everywhere=True, sim_order="descending")
    (script,) = first.value.__notes__
    assert onnx.printer.to_text(case.model) in script
    with pytest.raises(AssertionError) as again:
        exec(script, {})
    assert (str(again.value), again.value.__notes__) == (str(first.value), [script])
