"""A value is watched by the name that it has in the user's program."""

import pytest

import cudaep
from tests.session.support import parse


def exported(state, result="next", start="x", other="t"):
    return parse(f"""(int64 n, float "{start}") => (y, z) {{
      y, z = Loop(n, , "{start}", one) <body = g (int64 i, bool c, "{state}", "{other}") => (c, "{result}", later) {{
        "rate.3" = Neg("{state}")  "{result}" = Sub("{state}", "rate.3")  later = Add("{other}", one)
      }}>
    }}""", one=1.0)  # fmt: skip


def first_step(model, watch):
    session = cudaep.InferenceSession(model, "cpu", "eager")
    return next(session.steps({"n": 1, model.graph.input[1].name: 3}, watch=watch)).values


@pytest.mark.parametrize(
    "names",
    [
        ("s.19", "s.23"),
        ("s_0", "s_8"),
        ("s_while_loop_body_graph_0__subgraph_in",),
        ("s_1_scan_combine_graph_2__subgraph_in",),
        ("while/s:0",),
        ("in_3", "next", "s"),
        ("14", "next", "s.1"),
    ],
    ids=str,
)
def test_a_decorated_name_is_found(names):
    values = first_step(exported(*names), ["s", "rate"])
    assert (values["s"], values[names[0]], values["rate"]) == (6, 6, -3)


def test_an_exact_name_wins_and_a_doubtful_one_is_refused():
    assert first_step(exported("s.19", other="s"), "s")["s"] == 2
    with pytest.raises(cudaep.FeedError, match=r"cannot watch 's', since it may mean any of 's\.19', 's\.20'"):
        first_step(exported("s.19", other="s.20"), "s")


def test_an_unknown_name_lists_near_matches_and_carried_values_first():
    model = exported("state.19")
    model.graph.node[0].attribute[0].g.node.extend(
        parse("(i) => (a) {" + "".join(f"a{k} = Neg(i) " for k in range(20)) + "}").graph.node
    )
    with pytest.raises(cudaep.FeedError) as caught:
        first_step(model, "stat")
    assert "; near matches are 'state.19'" in str(caught.value)
    assert "; the loops carry 'state.19', 't'; the bodies also have 'one', " in str(caught.value)
    assert str(caught.value).endswith(" and 14 more")


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (("s_while_loop_body_graph_0__subgraph_in",), ["s", "t"]),
        (("in_3", "next", "s", "14"), ["s", "z"]),
        (("s.19", "next", "x", "s.20"), ["x", "z"]),
    ],
    ids=str,
)
def test_a_plot_of_the_carried_values_has_their_plainest_names(names, labels):
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots(2)
    model = exported(*names)
    cudaep.InferenceSession(model, "cpu", "eager").plot({"n": 1, model.graph.input[1].name: 3}, ax=axes)
    assert [ax.get_ylabel() for ax in axes] == labels


def test_a_list_is_found_by_the_name_of_its_stack():
    model = parse("""(int64 n, float x) => (traj) {
      empty = SequenceEmpty()
      "9" = Loop(n, , empty) <body = g (int64 i, bool c, "10") => (c, more) { more = SequenceInsert("10", x) }>
      traj = ConcatFromSequence<axis = 0, new_axis = 1>("9")
    }""")
    assert first_step(model, "traj")["traj"] == [3]
