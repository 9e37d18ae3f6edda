"""A number whose type depends on the path gives the values that it gives in Python."""

import sys

import numpy as np
import pytest

import cudaep
from tests.jit.support import check, check_exported
from tests.jit.tables import function_of, in_numpy, lines_of, raises


def variables(c):
    numbers = {"u": np.uint8([200, 100, 3]), "f": np.float32([0.5, 1.5]), "i": np.array([1, 2]), "k": 3, "s": 0.25}
    return {"c": c, "big": 2**53 + 1, **numbers}


SAME = """
    y = 2**31 + k if c else 0.5; y * y % 10, y // 2, -y
    y = big if c else 0.5; y % 10, int(y), y > 2**53, y == i[0] + 2**53
    y = 2**53 + 1 if c else s; y % 10, y - 2**53
    y = 10**18 if c else s; y == i[0] + 10**18
    y = k if c else 0.5; u * y, np.multiply(u[0], y), isinstance(y, int)
    y = u[0] if c else 0.5; y + u[1]
    y = u[0] if c else i[0]; y + u[1]
    y = 100 * k if c else u[0]; (y + 100) / 1, y > 250
    y = 0 if c else u[0]; y - 1 < 0
    y = i[0] > 0 if c else 2; y + (i[0] > 0), ~y
    y = True if c else i[0] > 0; y + y, ~y
    y = 1e300 if c else f[0]; float(y), y * (i[0] / 2)
    y = 1e-300 if c else f[0]; y > 0, bool(y), np.log2(y) < -900
    y = 0.1 if c else f[0]; float(y), y * i[1]
    y = -4.0 if c else 1j; np.isnan(np.sqrt(y))
    y = 0 if c else 0.5; 1 / np.float64(-y)
    y = min(max(-s, 0), 1) if c else s; 1 / np.float64(y * -2), 1 - y
    max(u[0], 201) + 100 > 300, min(max(s * c, 0), 1) * 2, 3 ** -(-12 * k) % 10, 10 ** -(k - 3)
    y = [np.inf] * (20 * k); y[k] = 2**31 + k; y[k] * y[k] % 10, u[y[k] % 3], y[0] + 1
    y = [0]; y.extend(i[:k] + 1); u * y[-1], u * y[0]
    y = [0.5]; y.extend(range(k)); y.insert(0, s); y.pop(k); [isinstance(x, int) for x in sorted(y + y)[1:]]
    big == float(big), big > 2.0**53, -big < -float(big), big * 1023 < 2.0**63, -k < s, k < s * np.inf
"""


def test_operations_go_by_the_type_that_a_number_has_in_python():
    jitted = cudaep.jit(function_of(lines := lines_of(SAME), variables(True)), "cpu", "eager")
    for given in map(variables, (True, False)):
        for line, ours, theirs in zip(lines, jitted(**given), in_numpy(jitted.__wrapped__, given), strict=True):
            np.testing.assert_equal(ours, theirs, line)


IN_ARRAYS = """
    y = 2**31 + k if c else 0.5; a = np.full(2, y); a[0] * a[1] % 10, [x * x % 10 for x in a], np.max(a) ** 2 % 10
    y = k if c else 0.5; a = 2 * np.full(3, y); a[0] = 2.5; a[1] += s; a[2:].fill(-1.5); a, a // 0, u[int(a[0])]
    y = k if c else 0.5; a = np.array([y, 1]); b = np.array([y, s]); a[1] = b[1] = 1.5; a, b
    y = k if c else 0.5; a = np.asarray(np.full(2, y), float); b = np.zeros_like(i * y); a[0] = b[0] = s; a, b
    y = k if c else 0.5; a = np.full(2, y) if s > 0 else np.ones(2); a[0] = 2.5; a
    y = k if c else 0.5; [isinstance(x, int) for x in np.where(i > 1, y, 0).tolist()]
    y = u[0] if c else 0.5; a = np.full(2, y); a += u[1]; a, a + a * u[0], np.clip(y, u[2], u[0]) + u[1]
    y = k if c else 0.5; a = np.full(2, y); np.pad(a, 1, constant_values=1.5), np.full_like(a, s)
    y = None if s < 0 else k if c else 0.5; a = np.full(2, y); a[0] = 2.5; a
    y = k - 3 if c else 0.5; 1 / -np.full(2, y)
    y = True if c else 2; a = np.full(2, y); a + a, ~a
    y = -4.0 if c else 1j; np.isnan(np.sqrt(np.full(2, y)))
    y = [k if c else s for _ in range(k)]; a = np.array(y); a[0] = 1.5; a
    y = [[2**31 + n if n else s for n in range(m)] for m in range(k + 1)]; y[k][1] * y[k][1] % 10, y[k][0], y[1]
"""


def test_so_do_the_arrays_and_the_lists_that_are_made_of_it():
    jitted = cudaep.jit(function_of(lines := lines_of(IN_ARRAYS), variables(True)), "cpu", "eager")
    for given in map(variables, (True, False)):
        for line, ours, theirs in zip(lines, jitted(**given), in_numpy(jitted.__wrapped__, given), strict=True):
            np.testing.assert_equal(ours, theirs, line)


def test_a_number_that_may_be_an_array_without_axes_is_not_read_after_a_change():
    table = """
        a = np.array(s); y = a if s > 0 else 0.0; a += 1; y  # may share
        a = np.array(s); y = max(a if s > 0 else 0.0, s / 2); a[...] = 1; y  # may share
        a = np.array(s); y = a if s > 0 else 0.0; y += 1; a  # may share
        y = np.array(s) if s > 0 else 0.0; y += 1; z = y; y += 1; z  # without axes
    """
    raises(table, variables(True), is_numpys=False)

    def clipped_sum(x):
        total, limit = 0.0, np.array(1.0)
        for each in x:
            total += each
            cap = limit if each > 0 else 5.0
            total = np.where(total > cap, cap, total)
            limit += 1
        return total + 0

    check(clipped_sum, np.array([3.0, -1, 4]))


def test_pythons_errors_go_by_it_too():
    table = """
        y = s if c else i[0] / 2; y / (k - 3)  # ZeroDivisionError
        y = s if c else k; u[y]  # expected an integer
        y = np.inf if c else i[0]; i[1] = y; i  # OverflowError
    """
    raises(table, variables(True), is_numpys=True)


def test_a_number_that_its_common_type_would_change_is_an_error():
    table = """
        2**53 + 1 if c else 0.5  # held as float64
        big if c else 0.5  # held as float64
        2**24 + k if c else f[0]  # held as float32
        1e300 if c else f[0]  # held as float32
        s * 1e300 if c else f[0]  # held as float32
        max(u[0], 201) + 100  # held as uint8
        y = 2**62 if c else i[0]; y * 4  # 64 bits
        y = big if c else 0.5; i + y  # held as float64
        y = 2**31 + k if c else 0.5; np.full(2, y) ** 2 % 10  # held as float64
        y = 2**52 + k if c else 0.5; np.full(2, y) * 3  # held as float64
        y = u[0] if c else 0.5; [np.full(2, y) for _ in range(k)]  # use astype
        sorted([2**53 + 1, s])  # held as float64
        y = [0.5]; y.extend(i[:k] + big); y  # held as float64
        type(k if s > 0 else s)(1)  # use isinstance
    """
    raises(table, variables(True), is_numpys=False)


def cheapest(costs, names):
    best = np.inf
    for cost in costs:
        if cost < best:
            best = cost
    return names[best % 3], int(best * 3 % 1000)


def test_the_least_of_some_integers_is_an_integer(device):
    arguments = np.array([2**60 + 2, 2**60 + 1, 2**61]), np.arange(3.0)
    check(cheapest, *arguments, device=device, tier="compiled")


def test_such_a_model_runs_on_onnxruntime():
    check_exported(cudaep.jit(cheapest, "cpu", "eager"), np.array([2**60 + 2, 2**60 + 1, 2**61]), np.arange(3.0))


def test_a_first_value_that_a_float_would_round_may_stay_for_some_trips():
    def least_positive(x):
        best = sys.maxsize
        for each in x:
            if 0 < each < best:
                best = each
        return best

    jitted = check(least_positive, np.array([-1.0, -2, -3, -4, -5, 2.5, 3]))
    with pytest.raises(cudaep.Error, match=r"`return best`: .* held as float64"):
        jitted(-np.ones(7))


def test_a_loop_carries_no_tag_that_cannot_change_a_result():
    def hinge(x):
        total, peak = 0, 0.0
        for each in x:
            total += max(0, each) ** 2 + min(max(each, 0), 1) * 2
            peak = max(peak, total)
        return 2 * total, peak

    model = check(hinge, x := np.array([0.5, -1, 2])).onnx(x)
    (loop,) = (node for node in model.graph.node if node.op_type == "Loop")
    assert len(loop.output) == 2


def test_nor_does_it_keep_tags_for_the_extreme_of_a_list():
    def rectified(x):
        kept = [max(0, each) for each in x]
        return np.max(kept), np.sum(kept), np.array(kept)

    model = check(rectified, x := np.linspace(-1, 1, 40)).onnx(x)
    (loop,) = (node for node in model.graph.node if node.op_type == "Loop")
    assert len(loop.output) == 1
