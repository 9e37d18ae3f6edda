"""Looking inside a jitted function, and sweeping it."""

import types

import numpy as np
import pytest

import cudaep
from tests.jit.support import assert_same

U = np.array([0.0, 1.0, 4.0, 2.0, 0.0])


def heat(u, rate, n):
    u, sizes = u.copy(), []
    for k in range(n):
        change = rate * (u[2:] - 2 * u[1:-1] + u[:-2])
        u[1:-1] += change
        sizes.append(np.abs(change).max())
        half = k / 2  # noqa: F841
    return u, np.array(sizes)


LOOP = f"test_watching.py:{heat.__code__.co_firstlineno + 2} for k"


@pytest.mark.parametrize("tier", ["eager", "compiled"])
def test_steps_show_variables(device, tier):
    steps = cudaep.jit(heat, device, tier).steps(U, 0.2, 5, every=2, watch=["half", "k"])
    for step, trip in zip(steps, (2, 4), strict=True):
        u, sizes = heat(U, 0.2, trip)
        assert (step.loop, step.trip) == (LOOP, trip)
        wanted = {"half": (trip - 1) / 2, "k": trip - 1, "sizes": sizes, "u": u}
        assert_same(dict(sorted(step.values.items())), wanted)
    assert_same(steps.result, heat(U, 0.2, 5))


def test_steps_count_peeled_trips_and_skip_unbound_variables():
    def grow(x, n):
        total = 0.0
        for k in range(n):
            total = total + x
            if k > 1:
                z = total[1] * 1j  # noqa: F841
        return total

    steps = list(cudaep.jit(grow, "cpu", "eager").steps(U, 3, watch="z"))
    assert [(x.trip, sorted(x.values)) for x in steps] == [(2, ["total"]), (3, ["total", "z"])]
    assert steps[-1].values["z"] == 3j


def test_an_unknown_variable_has_a_hint():
    with pytest.raises(cudaep.Error, match=r"cannot watch `chang`.* the loops assign change$"):
        cudaep.jit(heat, "cpu", "eager").steps(U, 0.2, 1, watch="chang")


def test_check_finite_names_the_variable_and_the_line(device):
    jitted = cudaep.jit(heat, device)
    assert_same(jitted.check_finite(U, 0.2, 3), heat(U, 0.2, 3))
    with pytest.raises(cudaep.Error, match=f"in `change = rate .*`: trip 1 of '{LOOP}': .*'change' holds an infinity"):
        jitted.check_finite(U, 1e200, 3)


def test_profile_and_explain_have_lines():
    jitted = cudaep.jit(heat, "cpu")
    rows = [row for row in jitted.profile(U, 0.2, 7).rows if row.loop == LOOP]
    lines = {node.rpartition("/")[2].split()[0] for row in rows for node in row.nodes}
    assert lines >= {f"test_watching.py:{heat.__code__.co_firstlineno + k}" for k in (3, 4, 5)}
    assert {row.calls for row in rows} == {7}
    assert f"<heat> on cpu\n  Loop '{LOOP}': compiled" in jitted.explain(U, 0.2, 7)


def test_plot_draws_variables():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    jitted = cudaep.jit(heat, "cpu", "eager")
    assert [x.get_ylabel() for x in jitted.plot(U, 0.2, 3, ax=figure.subplots(2))] == ["u", "sizes"]
    (line,) = jitted.plot(U, 0.2, 3, watch="half", ax=figure.subplots()).lines
    assert list(line.get_ydata()) == [0, 0.5, 1]


def test_run_has_limits():
    with pytest.raises(cudaep.Error, match=f"'{LOOP}'.*max_trips=2"):
        cudaep.jit(heat, "cpu", "eager").run(U, 0.2, 3, max_trips=2)


@pytest.mark.parametrize("rates", [np.array([0.1, 0.2, 0.3]), [0, 0.2, 0.3]], ids=["array", "list"])
def test_map_is_a_loop_of_calls(device, rates):
    jitted = cudaep.jit(heat, device)
    wanted = tuple(map(np.stack, zip(*(heat(U, rate, 4) for rate in rates), strict=True)))
    assert_same(jitted.map(U, rates, 4, over="rate"), wanted)


def test_map_gives_lists_for_what_cannot_be_stacked():
    def count(x, n):
        return [k for k in range(n)], x[:n], "long" if n > 1 else None, n * 1j  # noqa: C416

    found = cudaep.jit(count, "cpu", "eager").map(n=range(1, 3), x=U, over=["n"])
    assert_same(found, ([[0], [0, 1]], [U[:1], U[:2]], [None, "long"], np.array([1j, 2j])))


def test_map_changes_only_arguments_that_it_sweeps():
    def scale(x, by):
        x *= by

    jitted, rows = cudaep.jit(scale, "cpu", "eager"), np.ones((2, 3))
    jitted.map(rows, [2.0, 3.0], over=["x", "by"])
    assert rows.tolist() == [[2] * 3, [3] * 3]
    with pytest.raises(cudaep.Error, match="map cannot change an argument that is shared"):
        jitted.map(rows, [2.0, 3.0], over="by")


def test_instances_draw_their_own_numbers():
    jitted = cudaep.jit(lambda rng, scale: scale * rng.random(), "cpu", "eager")
    rng = np.random.default_rng(1)
    wanted = np.array([jitted(rng, 1.0) for _ in range(3)])
    assert len(set(wanted)) == 3
    assert_same(jitted.map(np.random.default_rng(1), [1.0] * 3, over="scale"), wanted)


@pytest.mark.parametrize(
    ("arguments", "over", "message"),
    [
        ((U, [0.1], 1), "speed", "some of the parameters u, rate, n"),
        ((U, 0.1, 1), "rate", "expected `rate` as an array or a list"),
        ((U, [], 1), "rate", "1 or more instances"),
        ((U, [0.1], [1, 2]), ["rate", "n"], "the same number of instances"),
        (([U, U.astype("f")], 0.1, 1), "u", "instance 1 needs another model"),
    ],
)
def test_bad_sweeps(arguments, over, message):
    with pytest.raises(cudaep.Error, match=message):
        cudaep.jit(heat, "cpu", "eager").map(*arguments, over=over)


def test_map_over_objects_whose_integers_differ():
    def total(settings):
        return sum(range(settings.count))

    instances = [types.SimpleNamespace(count=k) for k in (2, 2, 5, 4)]
    assert cudaep.jit(total, "cpu", "eager").map(instances, over="settings").tolist() == [1, 1, 10, 6]


def test_map_does_not_take_the_first_string_for_all():
    jitted = cudaep.jit(lambda x, sign: x if sign == "+" else -x, "cpu", "eager")
    with pytest.raises(cudaep.Error, match="instance 1 needs another model"):
        jitted.map([1.0, 2.0], np.array(["+", "-"]), over=["x", "sign"])


def test_check_finite_passes_what_numpy_code_means_and_names_the_rest():
    def drain(s, p, n):
        best = np.inf
        for t in range(n):
            s = np.sqrt(s - 1) + np.where(p > 0, p * np.log(p), 0).sum()
            if t > 0:
                best = min(best, np.max(s[:0], initial=0))
        return s, best

    jitted, p = cudaep.jit(drain, "cpu", "eager"), np.array([-1.0, 0, 1])
    assert jitted.check_finite(np.array([5.0, 9]), p, 1)[1] == np.inf
    words = r"in `s = np.sqrt.*: trip 3 of .*: the result holds NaN at \[0\], from -1\.0\. It reaches .* 's'$"
    for call in (jitted.check_finite, lambda *x: list(jitted.steps(*x, check_finite=True, timeout=60))):
        with pytest.raises(cudaep.RunError, match=words) as caught:
            call(np.array([5.0, 9]), p, 9)
        assert caught.value.trip == 3


def test_an_error_has_the_loop_and_the_trip_of_the_steps_though_a_trip_was_peeled():
    def total(rows, n):
        v = 0.0
        for i in range(n):
            v = v + rows[i]
        return v

    jitted, steps = cudaep.jit(total, "cpu", "eager"), []
    with pytest.raises(cudaep.RunError, match=r"trip 4 of '[^/']* for i': index 4") as caught:
        steps.extend(jitted.steps(np.ones((4, 2)), 9))
    assert (caught.value.loop, caught.value.trip) == (steps[-1].loop, steps[-1].trip)
    with pytest.raises(cudaep.StoppedError, match=r"stopped at trip 1 of '[^/']* for i'"):
        jitted.plot(np.ones((4, 2)), 4, ax=pytest.importorskip("matplotlib.figure").Figure().subplots(), max_trips=0)
