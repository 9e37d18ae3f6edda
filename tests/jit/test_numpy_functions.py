"""NumPy's functions and methods in jitted functions, with fixed lengths and with run-time ones."""

import numpy as np
import pytest

import cudaep
from tests.jit.support import check
from tests.jit.tables import hold, hold_with_any_lengths, raises, sample

TABLES = {
    "creation": """
        np.zeros((k, 2), np.int8), np.ones(k), np.full([2, k], s), np.full_like(i, s), np.zeros_like(m, shape=k)
        np.array(v, np.float32, ndmin=2), np.asarray([k, s]), np.copy(m), m.astype(int), np.ascontiguousarray(m.T)
        np.arange(k), np.arange(5, k, -1), np.arange(s, 3, 0.1), np.arange(k, dtype=np.float32), np.arange(k, 0)
        np.linspace(0, s, k), np.linspace(s, 1, k + 4, False, True), np.linspace(-9, 9, k + 3, dtype=int)
        np.linspace(v, w, k + 1, axis=1), np.linspace(0, 1j, k - 1), np.logspace(0, k, 5), np.logspace(s, 2, k, base=2)
        np.eye(k), np.eye(3, k, -1, int), np.identity(k), np.tri(k, 4, 1), np.tril(m, k - 2), np.triu(t, 1), np.triu(b)
        np.diag(v), np.diag(i, -k), np.diag(m), np.diag(m, k), np.diag(z, 1)
        np.meshgrid(v, i[1:]), np.meshgrid(v, w[:2], [k], indexing="ij"), np.meshgrid(v, w, sparse=True)
        np.indices((k, 2)), np.indices(m.shape, float, True), np.triu_indices(k + 1, 1), np.tril_indices(3, 0, k)
        m[np.ix_([0, 2], [1, -k])], np.ix_(b, i), np.diag_indices(k), [a + c for a, c in np.ndindex(k, 2)]
        np.r_[s, v, 1], np.r_[:k, i], np.r_[0:s:3j], np.c_[v, i], np.mgrid[:k, 0:1:3j], np.ogrid[:k, 1:4], np.mgrid[:k]
        np.shape(m), np.ndim(k), np.size(t), np.size(m, 1), m.nbytes, np.iscomplexobj(z), np.isrealobj(v)
        np.ones(1, np.result_type(i, s, np.float32)), np.finfo(v.dtype).eps, np.iinfo(i.dtype).max, np.finfo(s).max
    """,
    "views": """
        t.transpose(1, 0, 2), np.transpose(t), t.swapaxes(0, -1), np.moveaxis(t, (0, 1), (-1, 0)), t.mT
        m.reshape(-1, 1), t.reshape(len(t), -1, order="F"), m.ravel("F"), m.T.flatten(), t.flatten("F")
        np.flip(t), np.flip(t, (0, 2)), np.fliplr(m), np.flipud(z), np.rot90(m), np.rot90(t, -1, (2, 0))
        np.expand_dims(m, (0, -1)), m[:1].squeeze(0), np.atleast_1d(s), np.atleast_2d(v, m), np.atleast_3d(v, m, s)
        np.split(v, [1, k + 1]), np.array_split(m, 3, 1), np.hsplit(m, [k]), np.vsplit(m, 1)
        np.broadcast_to(v, (k, len(v))), m.diagonal(k - 2), np.diagonal(t, 1, 2, 0), m.diagonal(9)
        np.lib.stride_tricks.sliding_window_view(v, k), np.lib.stride_tricks.sliding_window_view(m, (2, k))
        y = m.copy(); np.flip(y, 1)[0] += 1; np.swapaxes(y, 0, 1)[0] = 7; np.rot90(y)[0, 1] = 3; y
        y = v.copy(); np.atleast_2d(y)[0, 1] = 9; np.squeeze(y[None], 0)[0] = 4; np.split(y, [2])[1][:] *= 2; y
        y = m.copy(); views = y.diagonal(), np.diag(y), np.broadcast_to(y, (2, *y.shape)); y += 1; views
        y = np.ones((2, 2)); views = np.diag(y), np.flip(y), np.real(y), y.conj(), np.diff(y, 0); y[0] = 5; views
        y = z.copy(); np.real(y)[0] = 1; np.imag(y)[1] = 2; np.ascontiguousarray(y)[2] = 3; np.cdouble(y)[3] = 4; y
        y = v.copy(); copies = np.roll(y, 0), np.pad(y, 0), np.tile(y, 1), np.conj(y), y.clip(-9); y += 1; copies
    """,
    "copies": """
        np.stack([v, i], 1), np.stack(m, 1), np.concatenate([m, m], None), np.concatenate([i, b], dtype=float)
        np.hstack([v, s]), np.hstack([m, m]), np.vstack([v, w]), np.dstack([m, m]), np.column_stack([v, np.c_[w, i]])
        rows = [v * n for n in range(k)]; np.vstack(rows), np.hstack(rows), np.column_stack(rows), np.dstack(rows)
        rows = [s * n for n in range(k)]; np.vstack(rows), np.hstack(rows), np.column_stack(rows), np.stack(rows)
        rows = [m * n for n in range(k)]; np.vstack(rows), np.hstack(rows), np.dstack(rows), np.stack(rows, 1)
        rows = [[s * j for j in range(n)] for n in range(1, k + 2)]; np.concatenate(rows), np.hstack(rows)
        rows = [[s, n] for n in range(k)]; np.concatenate(rows), np.vstack(rows), np.concatenate(t, -1)
        np.concatenate([v.astype(np.float32), s], None), np.append(i.astype(np.int8), k), np.stack([v], np.int8(1))
        np.append(v, k), np.append(m, m[:1], 0), np.delete(v, k), np.delete(m, [0, -1], 1), np.delete(v, b)
        np.delete(m, slice(k)), np.insert(v, k, 9), np.insert(i, [3, -1, 0, 3], [5, 6, 7, 8]), np.insert(v, -1, [s, 2])
        np.insert(m, k, m[:, 0], 1), np.insert(m, [k], m[:, :2], 1), np.insert(v, i, s)
        np.tile(v, k), np.tile(m, (2, 1, k)), np.repeat(m, k), z.repeat(2), np.repeat(v, i), np.repeat(m, [k], 1)
        np.roll(v, 1), np.roll(z, -1), np.roll(v, -k), np.roll(v, 25), np.roll(m, k), np.roll(v[:0], k)
        np.roll(m, (1, -k), (0, 1)), np.roll(t, 2, (0, -1)), np.roll(m, [1, 2], 1)
        np.pad(v, k), np.pad(m, ((1, k), (0, 2)), constant_values=((s, 1), (2, 3))), np.pad(b, (1, 0)), np.pad(z, 1)
        [(np.pad(m, 1, mode), np.pad(v, (k, 14), mode)) for mode in ("edge", "wrap", "reflect", "symmetric")]
        np.pad(v, 3, "reflect"), np.pad(v[:1], 2, "reflect"), np.pad(v, (2, 3), "wrap"), np.pad(v, 2, "symmetric")
        v.take(i), np.take(m, [k, -1]), np.take(m, 9, 1, mode="wrap"), np.take(v, i * 9 - 9, mode="clip")
        np.take_along_axis(m, m.argsort(0), 0), np.take_along_axis(t, t[:1].argmax(2, keepdims=True), 2)
        v.tolist(), b.tolist(), v[0].tolist()
    """,
    "changes": """
        y = m.copy(); y[0].fill(k); y[:, 1].sort(); np.fill_diagonal(y, s); y
        y = m.copy(); np.fill_diagonal(y, [1, k]); np.put_along_axis(y, y.argmax(1)[:, None], -1, 1); y
        y = np.zeros((3, 3)); np.fill_diagonal(y, 1); np.copyto(y[0], 2); y[1].sort(); y
        y = v.copy(); np.copyto(y, w, where=b); np.clip(y, 0, 1, y); np.cumsum(y, out=y); y
        y = v / b; np.nan_to_num(y, False, posinf=1); y
        y = v.copy(); np.add.at(y, i, w); np.subtract.at(y, [0, 0], 1); np.maximum.at(y, i, v); y
        y = i.copy(); np.multiply.at(y, i, 2); np.add.at(y, b, 1); y
        y = m.copy(); np.add.at(y, (i % 3, i % 2), v); np.minimum.at(y, (slice(None), [0, 0]), s); y
        np.divide(v, i, out=np.zeros_like(v), where=i > 0), np.power(i, i - 1, out=i * 0, where=i > 0)
    """,
    "pointwise": """
        np.where(b, v, 0), np.where(m > 0), np.select([v > 0, b], [w, 1], k), v.clip(-s, s), np.clip(i, None, s)
        np.clip(i.astype(np.uint8), -k, 300), np.clip(v, min=0), np.round(v, 2), (i * 15).round(-1), z.round(1)
        np.around(v), np.fix(v), np.sinc(v * i), np.nan_to_num(v * i / i), np.isposinf(v / i), np.isneginf(v / i)
        np.angle(z), np.angle(v, True), z.conj(), np.real(s), np.imag(z), np.imag(v), complex(s, 1).conjugate()
        np.isclose(v, v + i * 1e-5), np.isclose(v / i, v / i), np.allclose(v, w, atol=9), np.isclose(s, 0.3)
        np.array_equal(v, v), np.array_equal(v, v[1:]), np.array_equal(i / i, i / i, True), np.array_equal(m, v)
    """,
    "reductions": """
        m.sum(), t.sum((0, 2), keepdims=True), b.sum(), z.sum(), np.sum(v, where=b, initial=k), np.sum(v[:0])
        m.prod(0), np.prod(m.shape), z.prod(), t.max(1), np.min(m), np.max(v[:0], initial=s), b.max(), np.ptp(m, 1)
        np.min(v, where=b, initial=9), b.any(), np.all(m > -1, 0), b[:0].all(), np.count_nonzero(i)
        m.cumsum(), b.cumsum(), z.cumsum(), m.cumprod(1), v[:0].cumprod(), m.argmax(), t.argmin(1), b.argmax()
        np.add.reduce(m), np.subtract.reduce(v), np.bitwise_xor.reduce(i), np.logaddexp.reduce(t, (0, 1))
        np.maximum.accumulate(m, 1), np.logical_or.accumulate(b), np.subtract.outer(v, m), np.less.outer(i, k)
        m.mean(), i.mean(), z.mean(), t.mean((0, 1), keepdims=True), np.mean(v, where=b), v[:0].mean()
        v.var(), m.std(0, ddof=1), z.var(), np.std(i, ddof=k), np.average(m, 0), np.average(v, None, i + 1, True)
        np.average(m, 1, m[0] ** 2), np.cov(v, w), np.cov(v, bias=True), np.corrcoef(v, w)
        np.median(v), np.median(i), np.median(t, (0, 2), keepdims=True), np.percentile(m, [5, 50, 100], 1)
        np.quantile(v, s), np.quantile(m, [[s], [0]], keepdims=True), np.quantile(i, s, method="nearest")
        np.quantile(np.r_[v, np.inf], 1), np.quantile(np.r_[v[:2], np.inf], 0.5), np.quantile(i + 2**60, [0, 1])
        np.quantile(v, s, method="midpoint"), np.quantile(v, [s], method="lower")
        y = np.where(m > 0, m, np.nan); np.nansum(y), np.nanmean(y, 0), np.nanmax(y, 0), np.nanmin(y), np.nanprod(y)
        y = np.where(m > 0, m, np.nan); np.nanstd(y, 1, ddof=1), np.nanargmax(y), np.nanargmin(y), np.nancumsum(y)
        y = np.where(m > 0, m, np.nan); np.nanmedian(y, 0), np.nanpercentile(y, 30), np.median(y, 0), np.quantile(y, s)
        y = np.where(b, np.nan, v); np.sort(y), y.argmax(), y.max(), np.unique(y), np.searchsorted(np.sort(y), y)
    """,
    "order": """
        np.sort(m, 0), np.sort(b), np.sort(t, None), i.argsort(kind="stable"), np.lexsort((v, i)), np.sort(v[:0])
        np.partition(v, k)[k], np.argpartition(v, k)[k]
        np.sort(v).searchsorted(m), np.searchsorted(np.sort(i), k, "right"), np.searchsorted(v, 0, sorter=v.argsort())
        sorted(v), sorted([s, 0.5, 0.1], reverse=True), sorted(range(len(i)), key=lambda n: i[n], reverse=True)
        y = [(i[n], v[n]) for n in range(len(i))]; y.sort(); y
        (m > 0).nonzero(), np.flatnonzero(m > 0), np.argwhere(t > 1), np.unravel_index(t.argmax(), t.shape)
        np.ravel_multi_index((i, k), (4, 5)), np.unique(i, True, True, True), np.unique(m > 0, axis=1)
        np.unique(m.round() + 0, return_inverse=True), np.isin(i, [1, k]), np.isin(m, m[0], invert=True)
        np.isin(i + 2**53, [np.uint64(2**53 + 1)]), np.isin((i - 1).astype(np.uint64), [-1, 1])
        np.bincount(i), np.bincount(i, v, 3 * k), np.bincount(i[:0]), np.digitize(v, [-1, 0, s])
        np.histogram(m), np.histogram(v, k, (-1, 1), True), np.histogram(i, [0, 1, 3], weights=w)
        np.histogram(i * 0, 3), np.histogram(v[:0], 2), np.digitize(i, [3, 1], True), np.histogram(v, 2, (0, 0))
    """,
    "calculus": """
        np.diff(v), np.diff(m, 2, 0), np.diff(b), np.diff(i, prepend=s, append=[1, 2]), np.diff(m, prepend=0)
        np.gradient(v), np.gradient(m, s), np.gradient(i, w.cumsum(), edge_order=2), np.gradient(m, 2, s, edge_order=2)
        np.trapezoid(v), np.trapezoid(m, dx=s, axis=0), np.trapezoid(z, w.cumsum()), np.trapezoid(m, m * m)
        [(np.convolve(v, [1, s], mode), np.convolve(z[:2], i, mode)) for mode in ("full", "same", "valid")]
        [(np.correlate(v, z[:2], mode), np.correlate(i[:2], z, mode)) for mode in ("full", "same", "valid")]
        np.convolve(v.repeat(5), w.repeat(4), "same"), np.correlate(v, w), np.convolve(v, [np.inf, 1])
        np.convolve(v.repeat(5), np.r_[np.inf, w.repeat(4)]), np.convolve(i.repeat(5), i.repeat(4), "valid")
        np.interp(m * 3, w.cumsum(), v), np.interp(v, [0, s], [1j, 2], -1, k), np.interp(i, [0, 1, 1, 3], v[:4])
        np.unwrap(v * 9), np.unwrap(m, axis=0, period=s)
        np.polyval(v, m), np.polyval([1, k, 3], i), np.polyval(z, s)
    """,
    "in_loops": """
        [np.roll(v, n)[0] + np.pad(v, n).size + np.linspace(0, 1, n + 2)[1] + np.diag(m, n).sum() for n in range(k)]
        [np.sort(v[: n + 1])[-1] + np.median(v[n:]) + np.unique(i[n:]).size + v[n:].cumprod()[-1] for n in range(k)]
        np.squeeze(m[:1], 0) if k > 1 else np.flip(m[0]), np.diag(m) if s > 0.5 else v
    """,
    "math": """
        math.sqrt(s), math.log(s, 2), math.log2(k), math.atan2(s, -k), math.pow(s, k), math.ceil(s), math.fmod(k, s)
        math.erf(s), math.erfc(s * 9), math.hypot(s, k, 1), math.dist((s, 1), (0, k)), math.ldexp(s, k), math.modf(-s)
        math.isclose(s, 0.3), math.isclose(s, 0.5, abs_tol=0.1), math.isclose(s, math.inf), math.isfinite(s)
        math.gcd(6 * k, -8), math.lcm(k, 4, 6), math.isqrt(k * 2**60 - 1), math.factorial(k + 9), math.prod(m.shape)
        cmath.exp(z[0]), cmath.sqrt(-s), cmath.log(z[1], 3), cmath.polar(z[2]), cmath.rect(s, k), cmath.isnan(z[0])
    """,
}


@pytest.mark.parametrize("name", TABLES)
def test_functions_give_numpys_results(name):
    hold_with_any_lengths(TABLES[name])


COMPILED = """
    np.roll(m, 1, 0) + np.roll(m, -k, 1) + np.pad(m, 1, "wrap")[2:, :-2] + np.tril(m) / m.std()
    np.interp(v, np.linspace(-1, 1, len(w)), w) + np.gradient(v) + np.convolve(v, [1, 2, 1], "same") + np.median(v)
"""


def test_functions_compile(device):
    hold(COMPILED, sample(1), device=device, tier="compiled")


def test_a_rank_that_depends_on_the_lengths_gets_a_model_for_each_shape():
    hold(["np.squeeze(m[:k]), m.tolist(), np.cov(m)"], sample(0), sample(1), sample(2))


@pytest.mark.parametrize("dtype", ["?", "u1", "i4", "f2", "f4", "c8"])
def test_functions_give_numpys_types(dtype):
    table = """
        x.sum(), x.prod(), x.cumsum(), x.mean(), x.var(), x.max(), x.round(), np.average(x, weights=x), x.clip(0, 1)
        np.diff(x), np.trapezoid(x), np.convolve(x, x), np.polyval(x, x), np.pad(x, 1), np.sinc(x), np.nanmean(x)
        np.isclose(x, 1), np.linspace(x[0], 2, 3), np.r_[x, 1], np.median(x.real), np.histogram(x.real + 0, 2)
        np.percentile(x.real + 0, 30), np.percentile(x.real + 0, [30]), np.gradient(x + 0, 0.5), np.angle(x)
    """
    hold(table, {"x": np.array([3, 0, 2, 1]).astype(dtype)})


def test_numpys_errors_are_errors():
    table = """
        np.zeros(-k)  # negative
        np.arange(0, 1, k - 2)  # ZeroDivisionError
        np.linspace(0, 1, -k)  # negative
        np.array([s], copy=False)  # needs a copy
        v[:0].argmax()  # empty
        v[k:k].min()  # empty
        m.sum((0, 0))  # repeated
        m.mean(2)  # AxisError
        np.subtract.reduce(m, None)  # reorderable
        np.squeeze(v[:k], 0)  # length 1
        np.split(v, 4)  # not be equal
        np.stack([s for _ in range(k - 2)])  # at least one
        np.delete(v, 9 * k)  # out of bounds
        np.pad(v, -k)  # negative
        np.repeat(v, -i)  # negative
        np.bincount(-i)  # negative
        np.histogram(v / 0)  # finite
        np.digitize(v, w)  # increase or decrease
        np.percentile(v, 60 * k)  # percentile
        np.average(v, weights=0 * w)  # sum to zero
        np.nanargmax(v * np.nan)  # all NaN
        np.unravel_index(6 * k, m.shape)  # out of bounds
        np.interp(s, v, w[k:])  # differ in length
        np.diag(m)[0] = 1; m  # read-only
        np.broadcast_to(1.0, 3)[0] = 2; m  # read-only
        np.copyto(i, v)  # same_kind
        np.sum(v, out=w)  # cannot write
        np.sum(m, 0, out=m[:1].copy())  # cannot write
        np.partition(v, 3 * k)  # kth
        np.stack([v], 1.5)  # expected an integer
        np.fft.fftn(m, 3)  # cannot take these arguments
        np.tensordot(m, m, None)  # cannot take these arguments
        i ** -k  # negative integer powers
        math.gamma(-k)  # domain
        math.log(k - 2)  # domain
        math.exp(k * 999)  # range
        cmath.sin(k * 999j)  # range
        math.pow(k - 2, -1)  # domain
        (s * 1e200) ** 2  # OverflowError
        2.0 ** (k * 999)  # OverflowError
        complex(s * 1e200, 1) ** 2  # OverflowError
        abs(complex(1.7e308, 8e307 * k))  # OverflowError
        complex(k - 2) ** -1  # ZeroDivisionError
        y = i.copy(); y[0] = v[0] * np.inf; y  # does not fit int64
        y = i.astype(np.int8); y.fill(i[0] + 300); y  # out of bounds for int8
        np.array([v[0] * np.nan], int)  # NaN
        np.float64(complex(s, 1))  # take its .real
        v[np.uint64(k - 2) - np.uint64(1)]  # out of range
    """
    raises(table, sample(0), is_numpys=True)


def test_an_index_is_checked_though_nothing_uses_its_result():
    table = """
        y = v[9 * k]; k  # out of range
        np.zeros_like(m[9 * k])  # out of range
        v[9 * i].shape  # out of range
        y = m.copy(); y[0][-9 * k] = 1; k  # out of range
        y = [s] * 20; y[10 * k]; k  # out of range
        len([(v[9 * n], n)[1] for n in range(k)])  # trip 1 .* out of range
    """
    raises(table, sample(0), is_numpys=True)


def test_an_index_that_is_used_gets_no_second_check():
    def function(m, i, j):
        m[i][j] += m[j][i]
        return m

    model = cudaep.jit(function, "cpu", "eager").onnx(np.ones((2, 2)), 0, 1)
    assert "Less" not in {x.op_type for x in model.graph.node}


def test_calls_that_numpy_rejects_are_rejected():
    table = """
        np.sum(m, [0, 1])  # TypeError
        m.argmax(True)  # TypeError
        np.stack(row for row in m)  # sequence
        np.add(v, w, out=v, where=i)  # TypeError
        np.interp(v, w, v, left=w)  # TypeError
        np.sort(v, kind="best")  # kind
        np.clip(v, 0, 1, min=0)  # twice
        np.add.accumulate(m, None)  # one axis
        np.zeros(k, order='K')  # order
        np.pad(v, 1, "edge", constant_values=1)  # no constant_values
        np.ravel_multi_index((i, i), (0, 4), "wrap")  # positive
        np.searchsorted(v, 0, sorter=i[:3])  # sorter
        np.searchsorted(v, 0, sorter=-i)  # sorter
        np.max(v, initial=v)  # one number
        np.var(v, ddof=v)  # one number
        np.put_along_axis(m, m > 0, 1, 1)  # integers
        max(k, 1, default=0)  # no default
    """
    raises(table, sample(0), is_numpys=True)
    raises(["s.sum()  # AttributeError"], sample(0), is_numpys=False)


def test_lists_may_stand_for_long_arrays():
    hold(["np.average(v, weights=[1, 2, 3, 4, 5, 6]), np.polyfit(np.arange(4), [1, 3, 5, 7], 1)"], sample(0))


def test_results_that_are_arrays_without_axes_change_in_place():
    table = """
        y = np.where(s > 0, v[0], v[1]); same = y; y += 1; same
        y = np.tensordot(v, v, 1); y[...] = 2; y, isinstance(np.select([s > 0], [s]), np.ndarray)
        y = np.where(s > 0, s, 1) if s > 0 else np.where(s > 0, k, 1); y + 1
    """
    hold(table, sample(0))


def test_infinite_operands_give_numpys_results():
    table = """
        [np.gradient(np.r_[v[:n], np.inf, v], edge_order=2) for n in (0, 1, 2)]
        [np.gradient(np.r_[v[:2], np.inf, v], np.arange(9.0) ** n, edge_order=2) for n in (1, 2)]
        np.sqrt(z).real, np.sqrt(z).imag, np.tanh(z[2:]), np.exp(z[3]), np.sign(z[:3])
    """
    z = [complex(*parts) for parts in [(1, np.inf), (0, -np.inf), (np.inf, 1), (-np.inf, np.inf)]]
    hold(table, {"v": sample(0)["v"], "z": np.array(z)})


def test_refusals_say_what_to_write():
    table = """
        np.pad(v, 1, "mean")  # use 'constant' or 'edge'
        np.histogram(v, "auto")  # give a number
        np.percentile(v, 5, method="hazen")  # use 'linear'
        np.median(v[:0])  # test its size first
        np.arcsin(z)  # work on .real and .imag
        np.unique(v, equal_nan=False)  # jit takes
        np.matrix([[1, 2]]) * 2  # call it outside
        np.power.at(v, i, 2)  # use a loop
        sorted(v * np.nan)  # use np.sort
        y = np.vstack([m.T, m.T]); y.ravel()[0] = 3; y  # take a .copy
        np.cumprod(i + 9999, out=v)  # convert the operands
        math.fsum(v)  # use sum
        y = i.astype(np.int8); np.maximum.at(y, 0, i[0] + 999); y  # convert them
        np.fill_diagonal(m, m[:, 0])  # pass a .copy
    """
    raises(table, sample(0), is_numpys=False)


def test_a_range_of_unsigned_ends_wraps_around():
    check(lambda a, b: (np.arange(a, b), np.arange(b, a), np.arange(b, a, 2)), np.uint8(2), np.uint8(5))


def test_cupys_get_gives_a_copy():
    def function(x):
        y = x.get()
        x += 1
        return y

    np.testing.assert_array_equal(cudaep.jit(function, "cpu", "eager")(np.zeros(2)), [0, 0])
