"""The conversions that generated code brings along, and its reductions and products."""

import os

import ml_dtypes
import numpy as np
import onnx
import pytest

import cudaep
from tests.compiler.support import assert_close, noise, translated
from tests.session.support import parse, python, run


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_converts_exactly(compiled, half):
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(half))
    every = np.arange(2**16, dtype=np.uint16).view(half)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        ties = wide[:-1] / 2 + wide[1:] / 2
        x = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        expected = x.astype(half).astype(np.float32)
    model = parse(f"(h, float[N] x) => (wide, narrow) {{ wide = Cast<to = 1>(h)  narrow = Cast<to = {code}>(x) }}")
    found = run(compiled(model), h=every, x=x)
    np.testing.assert_array_equal(found[0], wide)
    np.testing.assert_array_equal(found[1].astype(np.float32), expected)


def test_float16_rounds_on_every_trip_and_accumulates_a_sum_in_float32(compiled):
    model = parse(
        """(int64 n, float16[3000] first, float16[3000] one) => (last, total) {
          last = Loop(n, , first) <body = g (int64 i, bool c, old) => (c, new) { a = Add(old, one)  new = Add(a, one) }>
          total = MatMul(one, one)
        }"""
    )
    last, total = run(compiled(model), n=9, first=np.full(3000, 2040, np.float16), one=np.ones(3000, np.float16))
    assert (set(last.tolist()), total) == ({2048}, 3000)


@pytest.mark.parametrize("shape", [(3, 5), (40, 8), (35, 100), (2, 5000)])
def test_reductions_keep_nan_and_infinity(compiled, shape):
    x = noise(*shape)
    x[0, -1], x[1, 0], x[-1, 2] = -np.nan, np.inf, np.nan
    x[2 % len(x), 3:] = -np.inf
    nodes = [
        f"r{k}{axis} = Reduce{op}<keepdims = 0>(x, axis{axis})"
        for k, op in enumerate(("Max", "Min", "Sum"))
        for axis in (0, 1)
    ]
    nodes += [f"a{axis} = ArgMax<keepdims = 0, axis = {axis}>(x)" for axis in (0, 1)]
    names = ", ".join(node.split()[0] for node in nodes)
    model = parse(f"(float[A,B] x) => ({names}) {{ {'  '.join(nodes)} }}", axis0=[0], axis1=[1])
    with np.errstate(all="ignore"):
        expected = [how(x, axis) for how in (np.max, np.min, np.sum, np.argmax) for axis in (0, 1)]
    assert_close(run(compiled(model), x=x), expected)


def test_a_long_sum_loses_no_terms(compiled):
    (total,) = run(compiled(parse("(float[N] x) => (y) { y = ReduceSum(x) }")), x=np.full(1_000_003, 0.1, np.float32))
    assert abs(total[0] - 100_000.3) < 10


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_products_of_every_layout(compiled, dtype):
    model = parse(
        """(a, b, v, batch) => (ab, gram, turned, av, va, batched) {
          ab = MatMul(a, b)  at = Transpose(a)  gram = MatMul(a, at)  turned = MatMul(at, a)
          av = MatMul(a, v)  va = MatMul(v, b)  across = Transpose<perm = [0, 2, 1]>(batch)
          batched = MatMul(batch, across)
        }"""
    )
    session = compiled(model)
    # The first sizes are constants of the program, and the later ones variables.
    for m, k, n in [(37, 21, 70), (70, 40, 33), (1, 3, 17), (5, 0, 2)]:
        a, b, v, batch = (noise(*shape, dtype=dtype) for shape in ((m, k), (k, n), (k,), (3, m, k)))
        expected = [a @ b, a @ a.T, a.T @ a, a @ v, v @ b, batch @ batch.transpose(0, 2, 1)]
        assert_close(run(session, a=a, b=b, v=v, batch=batch), expected)


_LARGE = "(a, b) => (y) { ab = MatMul(a, b)  y = Tanh(ab) }"


def test_a_large_product_on_the_cpu():
    feeds = {"a": noise(530, 700) / 30, "b": noise(700, 610)}
    assert translated(parse(_LARGE), feeds).code.libraries.keys() == {"gemm_float32", "share"}
    session = cudaep.InferenceSession(parse(_LARGE), "cpu", "compiled")
    assert_close(run(session, **feeds), [np.tanh(feeds["a"] @ feeds["b"])])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_helper_threads_serve_several_sessions_and_a_forked_child():
    code = """if True:
        import concurrent.futures, os, numpy as np, cudaep
        from tests.session.support import parse
        x = np.linspace(0, 1, 2_000_003, dtype=np.float32)
        def right(_=None):
            session = cudaep.InferenceSession(parse("(x) => (y) { y = Exp(x) }"), device="cpu", tier="compiled")
            return all(np.allclose(session.run(None, {"x": x})[0], np.exp(x)) for _ in range(10))
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            assert all(pool.map(right, range(3)))
        if (child := os.fork()) == 0:
            os._exit(not right())
        print(os.waitpid(child, 0)[1])"""
    assert python("-c", code).stdout.strip() == "0"
