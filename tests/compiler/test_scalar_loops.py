"""Loops that index their arrays element by element or by slices, as `jit` writes them."""

import inspect

import numpy as np
import pytest

import cudaep
from cudaep._compiler import Machine, Request, TensorSpec, pipeline, translate, typical_numbers
from cudaep._compiler.emit.c import units
from cudaep._compiler.lower import costs
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.rows.statement import Rows
from cudaep._execution import LAUNCHES
from cudaep._graph import load
from tests.compiler.support import STOP_EVERYWHERE, count_translations, in_loops
from tests.jit.support import check

RANDOM = np.random.default_rng(0).random


def request(function, *arguments, strategies=("c",)):
    """The graph of a function, and a request for a program in which each length of an array is a variable."""
    jitted, sizes, specs = cudaep.jit(function, "cpu"), {}, []
    jitted.onnx(*(np.zeros([n + 1 for n in x.shape], x.dtype) if np.ndim(x) else x for x in arguments))
    graph = load(jitted.onnx(*arguments)).graph
    for name, x in zip(inspect.signature(function).parameters, map(np.asarray, arguments), strict=True):
        sizes |= (own := {f"{name}{axis}": n for axis, n in enumerate(x.shape)})
        specs.append(TensorSpec(x.dtype, tuple(own)))
    return graph, Request(tuple(specs), Machine(strategies, 132), tuple(sizes.items()))


def planned(function, *arguments, strategies=("c",)):
    return pipeline.planned(*request(function, *arguments, strategies=strategies))


def innermost(program):
    """The statements of the loops that have no other in them."""
    loops = [x for x in s.every(program.lowered.block) if isinstance(x, s.While)]
    bodies = (list(s.every(loop.body)) for loop in loops)
    return [x for body in bodies if not any(isinstance(y, s.While) for y in body) for x in body]


def relax(u, f):
    u = u.copy()
    for i in range(1, u.shape[0] - 1):
        for j in range(1, u.shape[1] - 1):
            u[i, j] = (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - f[i, j]) / 4
    return u


def coins(values, total):
    ways = np.ones(total + 1)
    for value in values:
        for amount in range(value, total + 1):
            ways[amount] += ways[amount - value]
    return ways


def periodic(x):
    x = x.copy()
    for i in range(len(x)):
        x[i] += x[(i + 1) % len(x)]
    return x


def guarded(x):
    x = x.copy()
    for i in range(len(x)):
        if i > 0:
            x[i] += x[i - 1]
    return x


def shifted(x, shift):
    x = x.copy()
    for i in range(len(x)):
        x[i] += x[i - shift]
    return x


def digits(n):
    count = 0
    while n != 0 and count < 70:
        n = n // 2 if n % 2 == 0 else (n - 1) // 3
        count += 1
    return n, count


SERIAL = {
    relax: (RANDOM((6, 7)), RANDOM((6, 7))),
    coins: (np.array([1, 2, 5]), 12),
    periodic: (RANDOM(9),),
    guarded: (RANDOM(9),),
}


@pytest.mark.parametrize("function", SERIAL)
def test_an_index_that_moves_with_the_trips_is_neither_checked_nor_wrapped(function):
    program = planned(function, *SERIAL[function])
    assert not any(isinstance(x, s.Guard) for x in innermost(program))
    assert "select(" not in program.listing.partition("Lowered")[2]


@pytest.mark.parametrize("function", [relax, coins])
def test_a_scalar_loop_stops_and_resumes_at_any_trip(function):
    arguments, trips = SERIAL[function], []
    for limits in (None, STOP_EVERYWHERE):
        session = (jitted := cudaep.jit(function, "cpu", "compiled")).session(*arguments)
        session._executor.programs.limits = limits or session._executor.programs.limits
        check(jitted, *arguments)
        trips.append(session.last_run.trips)
    assert trips == [check(function, *arguments).session(*arguments).last_run.trips] * 2


def test_short_inner_loops_are_in_the_function_and_count_their_trips():
    def windows(x):
        total = 0.0
        for i in range(len(x)):
            for k in range(3):
                total += x[i + k] if x[i] > 0 else 1
        return total

    x = np.append(np.ones(48), [0, 0])
    jitted = check(windows, x, tier="compiled")
    assert jitted.session(x).last_run.trips == 50 * 4
    assert "--*budget" in jitted.session(x).explain(source=True)
    for most in (101, 102, 199):
        with pytest.raises(cudaep.Error, match="max_trips"):
            jitted.session(x).run(None, {"x": x}, max_trips=most)
        assert jitted.session(x).last_run.trips == most
    with pytest.raises(cudaep.Error, match=r"trip 48 of .*trip 2 of .*index 50 is out of range"):
        jitted(np.ones(50))
    assert jitted.session(x).last_run.trips == 48 * 4 + 4


def test_a_scalar_loop_is_a_function_in_every_unit_that_calls_it(monkeypatch):
    monkeypatch.setattr(units, "_UNIT_LENGTH", 100)
    program = translate(*request(relax, *SERIAL[relax]))
    (name,) = (name for name in program.kernels if name.startswith("loop_"))
    assert f"INLINE int {name}(" in units.translation_units(program)[0]


@pytest.mark.parametrize("tier", ["eager", "compiled"])
def test_an_index_out_of_range_is_reported_on_its_own_trip(tier):
    jitted, arguments = cudaep.jit(relax, "cpu", tier), (RANDOM((6, 7)), RANDOM((4, 7)))
    with pytest.raises(cudaep.Error, match=r"trip 3 of .*trip 0 of .*index 4 is out of range"):
        jitted(*arguments)


def test_a_negative_index_counts_from_the_end_after_one_more_compilation(monkeypatch):
    made, jitted = count_translations(monkeypatch), cudaep.jit(shifted, "cpu", "compiled")
    for shift in (0, 2, 3, 0):
        check(jitted, RANDOM(60), shift)
    assert len(made) <= 2


def test_a_count_that_no_index_depends_on_may_be_any_size():
    def halve(x, steps):
        for _ in range(steps):
            x = x / 2 + 1
        return x

    assert not any(isinstance(x, s.Guard) for x in s.every(planned(halve, 1.0, 5).lowered.block))


def test_a_long_count_and_a_large_seed_compile_nothing(monkeypatch):
    def mix(n, seed):
        total = 0
        for i in range(n):
            total ^= (2 * i + 1) % 7 + (i + seed) % 11
        return total

    made, jitted = count_translations(monkeypatch), cudaep.jit(mix, "cpu", "compiled")
    for seed in (3, 2**60):
        check(jitted, 5, seed)
    with pytest.raises(cudaep.Error, match="max_trips"):
        jitted.run(2**40, 3, max_trips=10)
    assert len(made) <= 1


def test_a_short_last_block_compiles_nothing(monkeypatch):
    def by_blocks(x, size):
        x = x.copy()
        for i in range(0, len(x), size):
            x[i : i + size] -= x[i : i + size].max()
        return x

    made, jitted = count_translations(monkeypatch), cudaep.jit(by_blocks, "cpu", "compiled")
    for size in (3, 5, 20):
        check(jitted, RANDOM(12), size)
    assert len(made) <= 1


def test_arithmetic_on_an_outer_index_leaves_a_loop_that_has_a_check():
    def walk(n, x):
        for i in range(n):
            for _ in range(n):
                x = x * x - 3 * i / n
        return x

    assert not any(node.op == "divide" for x in innermost(planned(walk, 5, 0.5)) for node in x.nodes)


def test_floor_division_is_a_shift_and_cheap_arms_are_selected():
    source = translate(*request(digits, 5)).kernels
    (loop,) = (text for name, text in source.items() if name.startswith("loop_"))
    assert ">> 1" in loop
    assert "CHOSEN(" in loop
    jitted = cudaep.jit(digits, "cpu", "compiled")
    for n in (1000, -1001, 2**63 - 1, -(2**63)):  # The arm that is not taken would overflow for the last.
        check(jitted, n)


def test_an_overflow_in_a_selected_arm_is_an_error():
    def grow(n):
        for _ in range(100):
            n = n + 1 if n % 2 == 0 else 3 * n
        return n

    with pytest.raises(cudaep.Error, match=r"trip 39 .*beyond 64 bits"):
        cudaep.jit(grow, "cpu", "compiled")(1)


def smooth(u, steps):
    u, v = u.copy(), u.copy()
    for _ in range(steps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                v[i, j] = (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) / 4
        u, v = v, u
    return u


def by_columns(a):
    a = a.copy()
    for j in range(a.shape[1]):
        for i in range(1, a.shape[0]):
            a[i, j] += a[i - 1, j]
    return a


def by_levels(a):
    a = a.copy()
    for t in range(a.shape[0] - 1):
        for j in range(1, a.shape[1] - 1):
            a[t + 1, j] = a[t, j - 1] + a[t, j + 1]
    return a


def mirrored(a):
    a = a.copy()
    for i in range(len(a)):
        for j in range(len(a)):
            a[i, j] += a[j, i]
    return a


@pytest.mark.parametrize(
    ("function", "arguments", "rows"),
    [
        (smooth, (np.zeros((500, 400)), 2), 498 * 398),
        (by_columns, (np.zeros((500, 4000)),), 4000),
        (by_levels, (np.zeros((50, 4000)),), 3998),
        (relax, (np.zeros((500, 400)),) * 2, None),
        (mirrored, (np.zeros((500, 500)),), None),
    ],
)
def test_trips_that_never_meet_get_a_thread_each(function, arguments, rows):
    program = planned(function, *arguments, strategies=LAUNCHES)
    loops = [x for x in s.every(program.lowered.block) if isinstance(x, s.While) and x.by_rows]
    assert [costs.typical(x.limit) for x in loops] == ([rows] if rows else [])
    assert [x.worker for x in in_loops(program, Rows)] == ["thread"] * len(loops)


def test_millions_of_independent_trips_get_whole_blocks():
    program = planned(by_levels, np.broadcast_to(0.0, (2, 2_000_000)), strategies=LAUNCHES)
    assert [x.threads for x in in_loops(program, Rows)] == [256]


def test_a_collapsed_nest_waits_between_sweeps_and_counts_all_its_trips():
    arguments = RANDOM((32, 32)), 3
    session = check(smooth, *arguments, device="sim", tier="compiled").session(*arguments)
    assert session.last_run.trips == 3 * (1 + 30 * (1 + 30))
    assert session.explain().count("with a thread for each row") == 2


def test_a_number_that_is_read_before_a_row_is_stored_keeps_its_value():
    def normalise(a):
        a = a.copy()
        for i in range(a.shape[0]):
            first = a[i, 0]
            for j in range(a.shape[1]):
                a[i, j] /= first
        return a

    check(normalise, RANDOM((32, 32)) + 1, device="sim", tier="compiled")


def test_rows_that_each_follow_their_own_indices_get_no_vector_lanes():
    def sort_rows(a):
        a = a.copy()
        for row in range(len(a)):
            for i in range(1, a.shape[1]):
                for j in range(int(a[row, i] * i), 0, -1):
                    a[row, j], a[row, j - 1] = a[row, j - 1], a[row, j]
        return a

    assert "on a lane" not in planned(sort_rows, RANDOM((200, 50))).listing


def test_trips_that_turn_out_to_meet_run_in_order():
    def spread(x, width):
        out = np.zeros(len(x) * 48 + 64)
        for i in range(len(x)):
            for j in range(width):
                out[48 * i + j] += np.sin(x[i] + j)
        return out

    jitted = cudaep.jit(spread, "sim", "compiled")
    for width in (48, 60):
        check(jitted, RANDOM(40), width)


def test_trips_are_not_taken_to_be_apart_because_a_limit_wraps(monkeypatch):
    def spread(x, most):
        out = np.zeros(len(x) * 200 + 400)
        for i in range(len(x)):
            for j in range(most):
                out[200 * i + 2 * j] = out[200 * i + 2 * j] / 2 + np.sin(x[i] + j)
                if j > 100 * x[i]:
                    break
        return out

    monkeypatch.setenv("CUDAEP_SIM_ORDER", "descending")
    check(spread, RANDOM(40) + 1, 2**63 - 1, device="sim", tier="compiled")


def test_an_array_whose_size_is_an_argument_gets_the_whole_gpu():
    def cool(n, steps):
        u = np.ones((n, n))
        for _ in range(steps):
            u[1:] = (u[1:] + u[:-1]) / 2
        return u

    graph, small = request(cool, 2000, 500, strategies=LAUNCHES)
    sizes = typical_numbers(graph, [np.array(2000), np.array(500)])
    assert list(sizes.values()) == [2048]
    programs = (translate(graph, x) for x in (small, small._replace(sizes=tuple(sizes.items()))))
    assert [loop.trip.blocks > 100 for x in programs for loop in x.loops.values()] == [False, True]


def test_a_long_slice_of_one_row_needs_no_indices():
    u = np.zeros((3, 100_000))
    model = cudaep.jit(march, "cpu").onnx(u)
    program = pipeline.planned(load(model).graph, Request((TensorSpec(u.dtype, u.shape),), Machine(("c",))))
    assert [x.serial for x in in_loops(program, s.Stage)] == [()]


def eliminate(a):
    a = a.copy()
    for k in range(len(a) - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= a[k + 1 :, k, None] * a[k, k + 1 :]
    return a


def march(u):
    u = u.copy()
    for t in range(len(u) - 1):
        u[t + 1, 1:-1] = u[t, 2:] - u[t, :-2]
    return u


def diffuse(u, steps):
    u = u.copy()
    for _ in range(steps):
        u[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
    return u


def slide(x):
    x = x.copy()
    for k in range(len(x)):
        x[k + 1 :] += x[k:-1]
    return x


@pytest.mark.parametrize(
    ("function", "arguments", "stages"),
    [(eliminate, (RANDOM((9, 9)),), 2), (march, (RANDOM((9, 9)),), 1), (diffuse, (RANDOM((9, 9)), 2), 1)],
)
def test_a_slice_with_run_time_bounds_is_one_strided_store(function, arguments, stages):
    program = planned(function, *arguments)
    found = in_loops(program, s.Stage)
    assert len(found) == stages
    assert not any(x.serial or x.reduction or any(y.indirect for y in x.targets) for x in found)
    assert not in_loops(program, s.Copy)


@pytest.mark.parametrize("function", [eliminate, march, slide])
def test_slices_are_right_where_they_overlap_or_are_clamped(function):
    jitted = cudaep.jit(function, "cpu", "compiled")
    for n in (20, 19, 2, 1):
        check(jitted, RANDOM((n, n)) + np.eye(n))


def test_an_empty_slice_does_not_hide_a_row_out_of_range():
    def clear(a, row, start):
        a[row, start:] = 0

    with pytest.raises(cudaep.Error, match="IndexError"):
        cudaep.jit(clear, "cpu", "eager")(np.ones((2, 3)), 2, 3)


def test_an_assignment_under_a_mask_does_not_find_the_elements():
    def update(x, y, z, rate):
        low = x < 0.5
        x[low] = 2 * x[low] + rate * np.sqrt(y[low])
        x[~low] -= y[~low]
        z[low] = z[low] ** 2 + 1j
        return x

    def reorder(x, y):
        x[x < 0.5] = y[x < 0.5][::-1] + y[x[::-1] < 0.5]

    arguments = RANDOM((3, 4)), RANDOM((3, 4)), RANDOM((3, 4)) * 1j, 0.5
    model = check(update, *arguments).onnx(*arguments)
    assert "ScatterND" not in {node.op_type for node in model.graph.node}
    check(reorder, RANDOM(9), RANDOM(9))


def test_an_operand_may_change_the_array_or_the_mask_that_it_updates():
    def fill(x, value):
        x[:] = value
        return 1.0

    def update(x, y):
        low = x < 0.5
        x[low] += fill(x, 5)
        low = np.arange(len(y)) < 4
        y[low] += fill(low, low[::-1].copy())

    check(update, RANDOM(9), RANDOM(9))
