"""Errors, `explain` and `profile` show the lines that exporters have recorded."""

import onnx.helper
import pytest

import cudaep
from tests.session.support import lookup, parse, ramp

BAD = {"n": 5, "table": ramp(4, 2), "at": [0, 1, 7, 3, 0]}
TORCH = "/env/lib/site-packages/torch"

SCRIPTED = """  File "/lab/model.py", line 9
        for _ in range(int(n)):
            row = table[k]
                  ~~~~~~~~ <--- HERE
            total = total + row
"""
TRACES = {
    "TorchScript": ("", SCRIPTED, "/lab/model.py, line 9: `row = table[k]`"),
    "on Windows": ("", SCRIPTED.replace("\n", "\r\n"), "/lab/model.py, line 9: `row = table[k]`"),
    "torch.jit.trace": ("", f"{TORCH}/nn/sparse.py(190): forward\n/lab/model.py(9): step\n", "/lab/model.py, line 9"),
    "dynamo": (
        "pkg.torch.onnx.stack_trace",
        'File "/lab/main.py", line 3, in forward\n    return step(k)\n  File "/lab/model.py", line 9, in step\n'
        f'    row = table(k)\n  File "{TORCH}/nn/sparse.py", line 190, in forward\n    return F.embedding(',
        "/lab/model.py, line 9: `row = table(k)`",
    ),
    "dynamo in a body": (
        "pkg.torch.onnx.stack_trace",
        'File "/lab/model.py", line 16, in forward\n    return scan(step, s, xs)\n'
        '  File "<eval_with_key>.7", line 8, in forward\n    row = table[child];  child = None',
        "`row = table[child]` in the body at /lab/model.py, line 16",
    ),
    "jax2onnx": (
        "pkg.jax2onnx.jax_traceback",
        "/env/lib/site-packages/jax/_src/core.py:705 (Primitive.bind)\n/lab/model.py:9 (step)\n/lab/main.py:3 (main)",
        "/lab/model.py, line 9",
    ),
    "jax2onnx in brief": ("pkg.jax2onnx.callsite", "step:9", "the function step, line 9"),
    "PyTorch's own script": ("", SCRIPTED.replace("/lab/model.py", "<string>"), None),
    "prose with a time": ("", "Exported by model.py at 12:30", None),
    "prose": ("", "Fetches a row, as in model.py", None),
}


def recorded(key="", trace=SCRIPTED):
    model = lookup()
    fetch = model.graph.node[0].attribute[0].g.node[1]
    if key:
        onnx.helper.set_metadata_props(fetch, {key: trace})
    else:
        fetch.doc_string = trace
    return model


def message(call):
    with pytest.raises(cudaep.Error) as caught:
        call()
    return str(caught.value)


@pytest.mark.parametrize("exporter", TRACES)
def test_each_exporter_s_trace_is_read(exporter):
    key, trace, line = TRACES[exporter]
    found = message(lambda: cudaep.InferenceSession(recorded(key, trace), "cpu", "eager").run(None, BAD))
    assert found.partition("[-4, 3]")[2] == (f"; the node comes from {line}" if line else "")


def test_every_kind_of_error_has_the_line(load):
    model, line = recorded(), "comes from /lab/model.py, line 9: `row = table[k]`"
    model.graph.node[0].doc_string = SCRIPTED.replace("line 9", "line 8")
    session = load(model)
    assert message(lambda: session.run(None, BAD)).endswith(line)
    assert message(lambda: list(session.steps(BAD))).endswith(line)
    assert "the loop comes from /lab/model.py, line 8" in message(lambda: session.run(None, BAD, max_trips=1))
    fetch = model.graph.node[0].attribute[0].g.node[1]
    fetch.op_type = "Fetch"
    assert message(lambda: load(model)).endswith(line)
    fetch.input[0] = "tabel"
    assert message(lambda: load(model)).endswith(line)


def test_a_function_s_nodes_have_the_line_of_its_call():
    model = parse("(float[2] x, int64 k) => (y) { y = local.Pick(x, k) }")
    model.functions.append(
        onnx.parser.parse_function('<domain: "local", opset_import: ["": 21]> Pick (a, b) => (c) { c = Gather(a, b) }')
    )
    model.graph.node[0].doc_string = SCRIPTED
    assert "line 9" in message(lambda: cudaep.InferenceSession(model, "cpu").run(None, {"x": [1, 2], "k": 2}))


def test_explain_and_profile_show_lines_as_text(load):
    model = recorded(trace=SCRIPTED.replace("table[k]", "<b>\x1b"))
    model.graph.node[0].doc_string = SCRIPTED.replace("line 9", "line 8")
    session = load(model)
    profile = session.profile(BAD | {"n": 2})
    assert any("model.py, line 9: `row = <b>\x1b`" in row.source_lines for row in profile.rows)
    assert r"model.py, line 9: `row = <b>\x1b`" in str(profile)
    assert r"model.py, line 9: `row = &lt;b&gt;\x1b`" in profile._repr_html_()
    assert "`; " not in profile._repr_html_()  # Each source line has a line of its own.
    assert "The Loop comes from /lab/model.py, line 8: `row = table[k]`." in session.explain()


def test_explain_has_the_line_of_the_node_that_cannot_be_compiled():
    cudaep.kernel("local", "Own")(lambda device, x: x)
    model = parse("""(int64 n, float x) => (y) {
      y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) { w = local.Own(v) }>
    }""")
    model.graph.node[0].attribute[0].g.node[0].doc_string = SCRIPTED
    assert "The Own comes from /lab/model.py, line 9" in cudaep.InferenceSession(model, "cpu").explain()
