"""Products, norms and linear systems under jit, held against NumPy."""

import numpy as np
import pytest
from numpy import linalg

import cudaep
from cudaep._errors import RunError, UnsupportedError
from tests.jit.support import assert_same, check, check_exported

LENGTHS = [dict(zip("bijk", x, strict=True)) for x in [(2, 3, 4, 5), (3, 7, 2, 4), (1, 2, 6, 1)]]
"""The first call's lengths are constants of its model. The second call opens them, and its model serves the third."""


def array(shape, dtype="d", seed=0):
    rng, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind in "biu":
        return rng.integers(2 if dtype.kind == "b" else 100, size=shape).astype(dtype)
    x = rng.standard_normal(shape)
    return np.array(x + 1j * rng.standard_normal(shape) if dtype.kind == "c" else x, dtype)


def operands(shapes, dtypes, lengths):
    """Arrays for shapes such as "bij 3j", with one of NumPy's type codes for each."""
    sizes = [[lengths[x] if x in lengths else int(x) for x in text] for text in shapes.split(" ")]
    return [array(shape, dtype, k) for k, (shape, dtype) in enumerate(zip(sizes, dtypes, strict=True))]


def products(a, b):
    return (
        a @ b,
        np.dot(a, b),
        a[0] @ b,
        a @ b[:, 0],
        a[0].dot(b[:, 0]),
        np.inner(a, b.T),
        np.vdot(a, a),
        np.outer(a, b),
    )


def batched_products(a, b):
    pairs = np.tensordot(a, b, ([0, 2], [0, 1])), np.tensordot(a, b[0], 1), np.tensordot(a[0], b[0, 0], 0)
    return a @ b, a[0, 0] @ b, np.dot(a, b), np.inner(a, a), np.vecdot(a, a[0]), np.vecdot(b, b, axis=1), *pairs


def scalar_products(a):
    return np.dot(a, 2.0), np.dot(2, 3), np.inner(a, 2), np.kron(2, a), np.tensordot(a, a)


def in_place(a, b):
    a @= b
    np.dot(b, b, out=b)


def traces(a):
    return np.trace(a), a.trace(1, 2, 1), np.trace(a, -2, dtype=complex), np.trace(a, 9), linalg.trace(a)


def crosses(a, b):
    return np.cross(a, b), np.cross(a.T, b, axisa=0, axisc=0), linalg.cross(a, a + b), np.kron(a, b), np.kron(a.T, a)


def chains(a, b):
    return linalg.multi_dot([a, b, b.T, a.T]), linalg.multi_dot((a[0], b, b[0])), linalg.multi_dot([a, b])


def einsums(a, b):
    return [
        np.einsum("bij,bjk->bik", a, b, optimize=True),
        np.einsum("...ij,...jk", a, b[:1]),
        np.einsum("aZ,Zc", a[0], b[0]),
        np.einsum("bij,bjk,bij->k", a, b, a),
        np.einsum("i,i", a[0, 0], b[0, :, 0]),
        np.einsum("ij,ij->j", a[0], a[0, :1]),
        np.einsum(",i", b[0, 0, 0], a[0, 0]),
        np.einsum(a, [0, ..., 30], b, [0, 30, 2], [2, ...]),
        np.einsum("bij->jb", a),
    ]


def einsum_diagonals(a):
    return np.einsum("ii", a[0]), np.einsum("iii->i", a), np.einsum("iji,j->i", a, a[0, 0]), np.einsum("ijj", a)


def einsum_view(a):
    np.einsum("ij->ji", a)[0] = 7


def vector_norms(a):
    orders = [linalg.norm(a, order, 1) for order in (None, 0, 1, 2, 3, 0.5, -1, np.inf, -np.inf)]
    return linalg.norm(a), linalg.norm(a, keepdims=True), linalg.vector_norm(a, axis=(0, 2), ord=1), orders


def matrix_norms(a):
    orders = [linalg.norm(a, order, (2, 0), True) for order in ("fro", 1, -1, np.inf, -np.inf)]
    return linalg.norm(a[0], 1), linalg.matrix_norm(a), orders


def systems(a, b):
    return linalg.solve(a, b), linalg.solve(a, b[:, 0]), linalg.inv(a), linalg.det(a), linalg.slogdet(a)


def factors(a, b):
    return linalg.qr(a), linalg.qr(b, "complete"), linalg.qr(b.T, "r")


def powers(a, n):
    return [linalg.matrix_power(a, k) for k in (0, 1, 2, 5, n)]


CASES = [
    *((products, "ij jk", types) for types in ("dd", "DD", "fD", "Fl", "??", "bB", "BB", "LL", "?f")),
    *((batched_products, "bij bjk", types) for types in ("dd", "Dd", "i?")),
    (scalar_products, "ij", "f"),
    (in_place, "ij jj", "dd"),
    *((traces, "ijk", types) for types in "d?bF"),
    *((crosses, "i3 3", types) for types in ("dd", "iD")),
    (chains, "ij jk", "dd"),
    *((einsums, "bij bjk", types) for types in ("dd", "fD", "FF", "??", "bb")),
    *((einsum_diagonals, "iii", types) for types in "dD?"),
    (einsum_view, "ij", "d"),
    *((function, "bij", types) for function in (vector_norms, matrix_norms) for types in "dFl"),
    *((systems, "ii ik", types) for types in ("dd", "ff", "lF")),
    *((systems, "bii ik", types) for types in ("dd", "Dd")),
    (lambda a, b: linalg.solve(a, b), "b1ii jik", "dd"),
    *((factors, "bij jk", types) for types in ("df", "Dl")),
]


@pytest.mark.parametrize(
    ("function", "shapes", "dtypes"), CASES, ids=[f"{x.__name__}-{shapes}-{types}" for x, shapes, types in CASES]
)
def test_a_function_gives_numpys_result_with_fixed_and_with_open_lengths(function, shapes, dtypes):
    jitted, calls = cudaep.jit(function, "cpu", "eager"), [operands(shapes, dtypes, x) for x in LENGTHS]
    for arguments in calls:
        check(jitted, *arguments)
    assert jitted.session(*calls[1]) is jitted.session(*calls[2])


@pytest.mark.parametrize("dtype", "dfD")
def test_cholesky_reads_one_triangle(dtype):
    jitted = cudaep.jit(lambda a: (linalg.cholesky(a), linalg.cholesky(a, upper=True)), "cpu", "eager")
    for shape in [(2, 4, 4), (3, 9, 9), (1, 1), (0, 0)]:
        check(jitted, array(shape, dtype) / 4 + 3 * np.eye(shape[-1], dtype=dtype))


@pytest.mark.parametrize(("dtype", "exponents"), [("d", (-3, 0, 6)), ("l", (0, 1, 7)), ("?", (3,))])
def test_the_power_of_a_matrix_may_vary(dtype, exponents):
    jitted = cudaep.jit(powers, "cpu", "eager")
    for n in exponents:
        check(jitted, array((2, 3, 3), dtype), n)


def test_the_order_of_a_vectors_norm_may_vary():
    jitted = cudaep.jit(lambda a, order: (linalg.norm(a, order, 1), linalg.norm(a[0], order)), "cpu", "eager")
    for order in (1.5, np.inf, -np.inf, 0.0):
        check(jitted, array((2, 3), "f"), order)


@pytest.mark.parametrize(("shape", "dtype"), [((70, 70), "d"), ((2, 65, 65), "D")])
def test_a_matrix_of_several_blocks(shape, dtype):
    def large(a):
        return linalg.inv(a), linalg.slogdet(a), linalg.cholesky(a + 30 * np.eye(a.shape[-1]))

    check(large, array(shape, dtype))


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (0, 8, 8)])
def test_empty_systems(shape):
    check(systems, array(shape), array((shape[-1], 2)))


def test_empty_products_and_norms():
    check(lambda a: (a @ a.T, a.T @ a, np.einsum("ij,ij->i", a, a), linalg.norm(a), linalg.qr(a)), array((3, 0)))


@pytest.mark.parametrize("n", [4, 12])
def test_pivots_keep_the_residual_of_an_ill_conditioned_system_small(n):
    hilbert = 1 / (np.arange(n)[:, None] + np.arange(n) + 1)
    hilbert[0, 0] = 1e-20
    right = hilbert.sum(1)
    x = cudaep.jit(lambda a, b: linalg.solve(a, b), "cpu", "eager")(hilbert, right)
    assert abs(hilbert @ x - right).max() <= n * np.finfo(float).eps * abs(x).max()


@pytest.mark.parametrize("n", [3, 8])
def test_determinants_and_factors_of_special_matrices(n):
    eye, huge = np.eye(n), np.diag([1e200] * 2 + [1e-200] * (n - 2))
    special = np.stack([eye[::-1], np.roll(eye, 1, 0), -eye, 0 * eye, np.ones((n, n)), huge])
    check(lambda a: (linalg.det(a), linalg.slogdet(a), linalg.qr(a[:4]), linalg.qr(a[5])), special)


def test_finite_results_pass_check_finite():
    def function(a, large, n):
        return linalg.qr(a), linalg.qr(0 * a), linalg.det(a), linalg.det(1j * a), linalg.matrix_power(large, n)

    arguments = np.diag([0.0, 1, 2]), np.eye(2) * 1e100, 3
    assert_same(cudaep.jit(function, "cpu", "eager").check_finite(*arguments), function(*arguments))


def singular(n):
    return np.stack([np.eye(n), np.ones((n, n))])


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        *((lambda a: linalg.inv(a), singular(n), "Singular") for n in (2, 8)),
        *((lambda a: linalg.cholesky(a), singular(n), "positive definite") for n in (2, 8)),
        (lambda a: linalg.det(a), array((2, 3)), "square"),
        (lambda a: linalg.inv(a), np.eye(2, dtype=np.float16), "float16"),
        (lambda a: linalg.solve(a, a[0, 1:]), np.eye(3), "ValueError"),
        (lambda a: a @ a, array((2, 3)), "ValueError"),
        (lambda a: np.tensordot(a, a, 1), array((2, 3)), "ValueError"),
        (lambda a: np.einsum("ij,jk", a, a), array((2, 3)), "ValueError"),
        (lambda a: np.einsum("...j->j", a), array((2, 3)), "ValueError"),
        (lambda a: np.einsum("ii", a), array((2, 3)), "ValueError"),
        (lambda a: linalg.norm(a, 3), array((2, 3)), "ValueError"),
        (lambda a: np.cross(a, a), array((4,)), "ValueError"),
    ],
)
def test_what_numpy_raises_is_an_error(function, argument, message):
    with pytest.raises((ValueError, TypeError)):
        function(argument)
    with pytest.raises(RunError, match=message):
        cudaep.jit(function, "cpu", "eager")(argument)


def test_a_norm_of_singular_values_is_refused():
    with pytest.raises(UnsupportedError, match="use 'fro'"):
        cudaep.jit(lambda a: linalg.norm(a, 2), "cpu", "eager")(array((2, 2)))


def every_method(small, large):
    def each(a):
        square = np.einsum("...ij,...kj", a, a)
        return linalg.solve(a, square), linalg.cholesky(square), linalg.det(a), linalg.norm(a), linalg.qr(a).R

    return each(small), each(large)


def test_the_compiled_tier(device):
    check(every_method, array((5, 3, 3)), array((70, 70)), device=device, tier="compiled")


def test_the_model_runs_on_onnxruntime():
    arguments = array((3, 3)), array((2, 8, 8))
    check_exported(check(every_method, *arguments), *arguments)


def test_a_determinant_does_not_overflow_midway_on_onnxruntime():
    huge = np.diag([1e200, 1e200, 1e-200])
    check_exported(check(lambda a: linalg.det(a), huge), huge)
