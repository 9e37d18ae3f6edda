"""What exporters leave in a body is gone from the compiled loop, and what may fault stays where it was."""

import numpy as np
import pytest

import cudaep
from cudaep._compiler.lower import statements
from tests.compiler.support import SMALL_WORKLOADS, assert_agrees, in_loops, noise, planned, translated, without_rows
from tests.session.support import assert_same, parse, python, run


def _loop(body, inputs="", **constants):
    return parse(
        f"""(int64 n, float[6,40] first {inputs}) => (float[6,40] last) {{
          last = Loop(n, , first) <body = g (int64 i, bool c, old) => (c, new) {{ {body} }}>
        }}""",
        **constants,
    )


def _stages(model, **feeds):
    feeds = {"n": 3, "first": noise(6, 40), **feeds}
    assert_agrees(cudaep.InferenceSession(model, device="cpu", tier="compiled"), model, feeds)
    with without_rows():
        return in_loops(planned(model, feeds), statements.Stage)


def _count(stages, op):
    return sum(node.op == op for stage in stages for node in stage.nodes)


def test_shape_arithmetic_leaves_nothing_behind():
    model = _loop(
        """shape = Shape(old)  rows = Gather(shape, zero)  narrow = Cast<to = 6>(rows)  wide = Cast<to = 7>(narrow)
           flat_shape = Concat<axis = 0>(rest, wide)  flat = Reshape(old, flat_shape)  back = Reshape(flat, shape)
           new = Sin(back)""",
        zero=[0],
        rest=[-1],
    )
    assert len(_stages(model)) == 1
    assert in_loops(planned(model, {"n": 3, "first": noise(6, 40)}), statements.Guard) == []


def test_a_chain_is_one_stage_with_one_store_and_its_twins_merged():
    stages = _stages(_loop("a = Sin(old)  b = Sin(old)  d = Mul(a, b)  e = Add(d, a)  unused = Cos(e)  new = Neg(e)"))
    assert [len(stage.stores) for stage in stages] == [1]
    assert (_count(stages, "sin"), _count(stages, "cos")) == (1, 0)


def test_work_on_carried_weights_is_hoisted():
    model = parse(
        """(int64 n, float[6,40] first, float[6,40] w) => (float[6,40] last) {
          last, same = Loop(n, , first, w) <body = g (int64 i, bool c, old, weights) => (c, new, again) {
            again = Cast<to = 1>(weights)  scale = Cos(weights)  new = Mul(old, scale)
          }>
        }"""
    )
    stages = _stages(model, w=noise(6, 40) * 2)
    assert (len(stages), _count(stages, "cos")) == (1, 0)


def test_outputs_that_nothing_reads_are_dropped():
    model = parse(
        """(int64 n, float[6,40] first) => (float[6,40] last) {
          last, idle, rows = Loop(n, , first, first) <body = g (int64 i, bool c, old, other) => (c, new, other2, row) {
            new = Neg(old)  other2 = Cos(other)  row = Sin(old)
          }>
        }"""
    )
    stages = _stages(model)
    assert (len(stages), _count(stages, "cos"), _count(stages, "sin")) == (1, 0, 0)


def test_a_scatter_with_constant_indices_is_a_strided_store():
    grid = np.stack(np.meshgrid(np.arange(1, 5), np.arange(2, 38, 3), indexing="ij"), -1).reshape(-1, 2)
    model = _loop(
        "scale = ReduceMax<keepdims = 0>(old)  u = Mul(x, scale)  new = ScatterND(old, grid, u)",
        ", float[48] x",
        grid=grid,
    )
    stores = [store for stage in _stages(model, x=noise(48)) for store in stage.stores]
    assert stores and not any(store.access.indirect for store in stores)


def test_products_of_a_scanned_input_are_lifted_into_one():
    model = _loop(
        "row = Gather(x, i)  mixed = MatMul(row, w)  new = Add(old, mixed)", ", float[9,6,30] x", w=noise(30, 40)
    )
    assert [stage.reduction for stage in _stages(model, x=noise(9, 6, 30))] == [None]


@pytest.mark.parametrize("bad", ["Gather(table, far)", "Reshape(table, far)", "Div(far, nothing)"])
def test_a_constant_fault_is_raised_only_if_it_is_reached(compiled, bad):
    model = parse(
        f"""(int64 n) => (int64 last) <int64 start = {{0}}, int64 two = {{2}}> {{
          [walk] last = Loop(n, , start) <body = g (int64 i, bool c, old) => (c, new) {{
            late = Equal(i, two)
            new = If(late) <else_branch = fine () => (a) {{ a = Add(old, two) }}, then_branch = trap () => (b) {{
              [broken] found = {bad}  b = ReduceSum<keepdims = 0>(found)
            }}>
          }}>
        }}""",
        table=[1, 2, 3],
        far=[7],
        nothing=[0],
    )
    session = compiled(model)
    assert_same(run(session, n=2), [np.array(4)])
    with pytest.raises(cudaep.Error, match=r"broken.*trip 2 of 'walk'"):
        run(session, n=5)
    assert_same(run(session, n=1), [np.array(2)])


def test_an_invariant_gather_is_not_hoisted_over_its_check(compiled):
    model = _loop("rows = Gather(table, at)  new = Add(old, rows)", ", int64[6] at", table=noise(3, 40))
    session, first, far = compiled(model), noise(6, 40), np.array([0, 1, 2**40, 0, 1, 2])
    assert_same(run(session, n=0, first=first, at=far), [first])
    with pytest.raises(cudaep.Error, match=rf"trip 0 .*index {2**40} "):
        run(session, n=1, first=first, at=far)


def test_a_size_from_data_that_no_memory_holds_is_an_error(compiled):
    model = parse(
        """(int64 n, int64[3] shape, float x) => (float[A,B,C] last) {
          first = Expand(x, shape)
          last = Loop(n, , first) <body = g (int64 i, bool c, old) => (c, new) { new = Neg(old) }>
        }"""
    )
    session = compiled(model)
    with pytest.raises(cudaep.Error, match=r"allocate|memory"):
        run(session, n=1, shape=[2**32, 2**32, 1], x=1.0)
    assert_same(run(session, n=1, shape=[2, 1, 3], x=1.0), [np.full((2, 1, 3), -1, np.float32)])


@pytest.mark.parametrize("strategy", ["c", "block", "grid", "staged"])
def test_names_never_reach_the_source(strategy):
    workload = SMALL_WORKLOADS["greedy_decoder"]()
    plain = translated(workload.model, workload.feeds, strategy).source
    body = next(a.g for node in workload.model.graph.node for a in node.attribute if a.name == "body")
    for node in (*workload.model.graph.node, *body.node):
        node.name, node.doc_string = '*/ #error "name"\n', "#error doc"
    assert translated(workload.model, workload.feeds, strategy).source == plain


def test_source_is_the_same_in_every_process():
    code = """if True:
        import hashlib
        from tests.compiler.support import SMALL_WORKLOADS, translated
        made = [build() for build in SMALL_WORKLOADS.values()]
        sources = [translated(w.model, w.feeds, s).source for w in made for s in ("c", "block", "grid", "staged")]
        print(hashlib.sha256("".join(sources).encode()).hexdigest())"""
    digests = {python("-c", code, PYTHONHASHSEED=str(seed)).stdout.strip() for seed in range(2)}
    assert list(map(len, digests)) == [64]
