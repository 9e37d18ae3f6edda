"""Cholesky and a triangular solve as exporters unroll them: a Gather for each read, and a ScatterND for each result."""

import numpy as np

from tests.compiler.support import assert_close, noise, translated
from tests.session.support import parse, run


def _solver(n):
    """y = L^-1 b, where L L^T = a."""
    nodes, constants = [], {f"k{k}": k for k in range(n)}

    def node(op, *inputs):
        nodes.append(f"t{len(nodes)} = {op}({', '.join(inputs)})")
        return f"t{len(nodes) - 1}"

    def entry(matrix, i, j):
        return node("Gather", node("Gather", matrix, f"k{i}"), f"k{j}")

    lower, solved = "zeros", []
    for i in range(n):
        for j in range(i + 1):
            rest = entry("a", i, j)
            for k in range(j):
                rest = node("Sub", rest, node("Mul", entry(lower, i, k), entry(lower, j, k)))
            value = node("Sqrt", rest) if i == j else node("Div", rest, entry(lower, j, j))
            constants[f"at{i}_{j}"] = [[i, j]]
            lower = node("ScatterND", lower, f"at{i}_{j}", node("Unsqueeze", value, "front"))
    for i in range(n):
        rest = node("Gather", "b", f"k{i}")
        for k in range(i):
            rest = node("Sub", rest, node("Mul", entry(lower, i, k), solved[k]))
        solved.append(node("Div", rest, entry(lower, i, i)))
    y = node("Concat<axis = 0>", *(node("Unsqueeze", row, "front") for row in solved))
    text = f"(a, b) => ({lower}, {y}) {{ {'  '.join(nodes)} }}"
    return parse(text, zeros=np.zeros((n, n), np.float32), front=[0], **constants)


def _feeds(n):
    return {"a": noise(n, n) @ noise(n, n).T + n * np.eye(n, dtype=np.float32), "b": noise(n, 9)}


def test_the_factor_and_the_solution(compiled):
    feeds = _feeds(5)
    lower = np.linalg.cholesky(feeds["a"])
    assert_close(run(compiled(_solver(5)), **feeds), [lower, np.linalg.solve(lower, feeds["b"])], 1e-5)


def test_the_barriers_do_not_grow_with_the_factor():
    small, large = (translated(_solver(n), _feeds(n), "block").source.count("BARRIER;") for n in (5, 8))
    assert large <= small + 3


def test_an_element_that_is_stored_again_or_never_is_read_as_it_stands(compiled):
    text = """(float[5,5] x, float[1] u, float[1] v, int64[1,2] somewhere) => (second, untouched, summed, unknown) {
      a = ScatterND(x, here, u)  b = ScatterND(a, back, v)  c = ScatterND(b, there, u)
      second = GatherND(c, here)  untouched = GatherND(c, other)
      d = ScatterND<reduction = "add">(c, here, u)  summed = GatherND(d, here)
      e = ScatterND(c, somewhere, u)  unknown = GatherND(e, here)
    }"""
    model, x = parse(text, here=[[1, 2]], back=[[-4, -3]], there=[[2, 1]], other=[[1, 1]]), noise(5, 5)
    found = run(compiled(model), x=x, u=np.float32([3]), v=np.float32([4]), somewhere=np.array([[1, 2]]))
    assert np.concatenate(found).tolist() == [4, x[1, 1], 7, 3]
