"""Operators take the work and the memory that their job needs. The simulator's allocations measure both."""

import numpy as np
import pytest

import cudaep
from cudaep._devices import sim
from tests.ops.microsoft import assert_matches, check, check_compiled
from tests.ops.one_node import Case, f32, floats


def allocations(case):
    """The size of each temporary of an eager run. Their sum follows the work."""
    session = case.session("sim")
    with sim.record() as log:
        session.run(None, case.feeds)
    return [entry.nbytes for entry in log.allocations if not entry.pinned]


def aligned(side, image=64, **attributes):
    rois = f32([[0, 1, side, side - 1], [5, 5, 5, 5]] + [[1, 1, 3, 3]] * 100)
    pooled = {"output_height": 2, "output_width": 2}
    return Case("RoiAlign", 16, floats(2, 4, image, image), rois, np.arange(102) % 2, **pooled, **attributes)


def test_one_large_region_does_not_multiply_the_work_on_the_others():
    # The large one has 10 times the samples of all the others.
    assert sum(allocations(aligned(63))) < 15 * sum(allocations(aligned(3)))


def test_roi_align_copies_the_images_once():
    case = aligned(63, image=128)
    assert sum(size >= case.feeds["in0"].nbytes for size in allocations(case)) <= 2


def roi_pooled(image, *more):
    rois = f32([[0, 1, 2, 6, 8], [1, 20, 3, 40, 9], [1, -9, -9, -3, -3], [0, 7, 7, 2, 2], *more])
    return Case("MaxRoiPool", 17, floats(2, 4, image, image), rois, pooled_shape=[3, 2])


def test_max_roi_pool_reads_only_its_regions():
    case = roi_pooled(200)
    assert sum(allocations(case)) < 1.2 * case.feeds["in0"].nbytes


def test_max_roi_pool_checks_the_image_before_it_reads_it(device):
    with pytest.raises(cudaep.Error, match="index 2 is out of range"):
        roi_pooled(9, [2, 0, 0, 1, 1]).run(device)


def with_indices(x, **attributes):
    return Case("MaxPool", 17, x, outputs=2, **attributes)


@pytest.mark.parametrize(
    "case",
    [
        with_indices(floats(1, 1, 40_000), kernel_shape=[200]),
        with_indices(floats(1, 1, 200, 200), kernel_shape=[15, 15]),
        Case("MaxPool", 17, floats(1, 1, 40_000, dtype=np.float16), kernel_shape=[200]),
    ],
    ids=str,
)
def test_a_pool_does_not_copy_its_windows(case):
    assert max(allocations(case)) <= 2**21


def test_multinomial_does_not_compare_each_sample_with_each_class():
    assert max(allocations(Case("Multinomial", 7, floats(1, 2000), sample_size=2000))) <= 8 * 2000


@pytest.mark.parametrize("classes", [5, 16, 37])
def test_multinomial_s_search_finds_what_comparing_does(device, classes):
    logits = floats(1, classes)
    logits[0, ::3] = -np.inf
    many, few = (Case("Multinomial", 7, logits, sample_size=count, seed=1.0).run(device)[0] for count in (4000, 4))
    many, few = cudaep.asnumpy([many, few])
    np.testing.assert_array_equal(many[:, :4], few)
    assert set(many.flat) == set(np.flatnonzero(logits > -np.inf))
    chances = np.exp(logits[0]) / np.exp(logits).sum()
    np.testing.assert_allclose(np.bincount(many[0], minlength=classes) / 4000, chances, atol=0.03)


@pytest.mark.parametrize("tier", ["eager", "compiled"])
@pytest.mark.parametrize("equation", ["ij,kl,jk->il", "ab,cd,ef,gh,bc,de,fg->ah", "ij,kl,m,jk,lm->i"])
def test_einsum_makes_no_needless_outer_product(equation, tier):
    random = np.random.default_rng(0)
    operands = [f32(random.standard_normal([40] * len(term)) / 6) for term in equation.split("->")[0].split(",")]
    case = Case("Einsum", 12, *operands, equation=equation)
    session = cudaep.InferenceSession(case.model, "cpu", tier, memory_limit=200_000)
    assert_matches(session.run(None, case.feeds), [np.einsum(equation, *operands, optimize=True)])


IN_PARTS = [
    aligned(40),
    aligned(70, mode="max"),
    roi_pooled(30),
    # The values repeat, so that the lowest position must win across the parts of a window.
    with_indices(np.rint(floats(1, 2, 70, 70)), kernel_shape=[11, 7], pads=[3, 2, 1, 0], storage_order=1),
]


@pytest.mark.parametrize("case", IN_PARTS, ids=str)
def test_work_in_parts_matches_onnxruntime(case):
    check(case)


def test_work_in_parts_compiles(device):
    drawn = Case("Multinomial", 7, floats(2, 9), sample_size=20, seed=1.0)
    check_compiled(IN_PARTS[1:], device)
    assert_matches(cudaep.InferenceSession(drawn.model, device, "compiled").run(None, drawn.feeds), drawn.run("cpu"))
