"""Random draws under jit. NumPy's own samples are the reference for a distribution, and every seed is fixed."""

import numpy as np
import pytest

import cudaep
from cudaep._errors import RunError
from tests.jit.support import assert_same, check_exported

COUNT = 20_000
LIMIT = 4.5
"""A statistic may be so many of its standard errors off, which chance gives once in 100,000."""

MEAN, COVARIANCE = np.array([1.0, -2, 3]), np.array([[1.0, 2, 0], [2, 4, 0], [0, 0, 1e-20]])
WEIGHTS = np.arange(50) % 7 / (np.arange(50) % 7).sum()


def eager(function):
    return cudaep.jit(function, "cpu", "eager")


def generator(seed=0):
    return np.random.default_rng(seed)


def assert_same_distribution(found, wanted):
    """Each column passes Kolmogorov and Smirnov's test of two samples at the level 1e-5."""
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    for pair in zip(found.reshape(len(found), -1).T, wanted.reshape(len(found), -1).T, strict=True):
        ours, theirs = (np.searchsorted(np.sort(x), np.concatenate(pair), "right") for x in pair)
        assert abs(ours - theirs).max() < 2.47 * (2 * len(found)) ** 0.5


def assert_independent(a, b):
    for power in (1, 2):
        assert abs(np.corrcoef(a.ravel() ** power, b.ravel() ** power)[0, 1]) < LIMIT / a.size**0.5


DRAWS = {
    "random": lambda rng, n: (rng.random(n), rng.random((n, 2), np.float32), rng.uniform(-1, [2, 5], (n, 2))),
    "normal": lambda rng, n: (
        rng.standard_normal(n, np.float32),
        rng.normal([1, 2], 3, (n, 2)),
        rng.lognormal(1, 2, n),
    ),
    "exponential": lambda rng, n: (rng.exponential(3, n), rng.standard_exponential(n, np.float32), rng.rayleigh(2, n)),
    "located": lambda rng, n: (rng.laplace(1, 2, n), rng.gumbel(1, 2, n), rng.logistic(1, 2, n)),
    "tails": lambda rng, n: (rng.weibull(1.5, n), rng.pareto(3, n), rng.standard_cauchy(n)),
    "geometric": lambda rng, n: (rng.geometric([1, 0.3, 1e-17], (n, 3)),),
    "integers": lambda rng, n: (rng.integers(7, size=n), rng.integers([-3, 0], n, (n, 2)), rng.integers(0, 2, n, bool)),
    "narrow": lambda rng, n: (rng.integers(-128, 127, n, np.int8, True), rng.integers(2**32, size=n, dtype=np.uint32)),
    "wide": lambda rng, n: (rng.integers(-(2**63), 2**62, n), rng.integers(2**64, size=n, dtype=np.uint64)),
    "low bits": lambda rng, n: (rng.integers(3 * 2**61, size=n) % 3, rng.integers(2**63, size=n) % 2),
    "gamma": lambda rng, n: (rng.gamma([0, 0.1, 1, 4, 1e18], 2, (n, 5)), rng.standard_gamma(2, n, np.float32)),
    "beta": lambda rng, n: (rng.beta([0.5, 2, 0.05], [0.5, 5, 3], (n, 3)), rng.beta(1e-4, 2e-4, n) > 0.5),
    "squares": lambda rng, n: (rng.chisquare(3, n), rng.standard_t(2.5, n), rng.f(3, 7, n)),
    "dirichlet": lambda rng, n: (rng.dirichlet([0.5, 2, 0, 4], n), rng.dirichlet([1e-4, 2e-4], n) > 0.5),
    "poisson": lambda rng, n: (rng.poisson([0, 0.5, 9.9, 10, 45, 1e9], (n, 6)), rng.negative_binomial(3, 0.2, n)),
    "binomial": lambda rng, n: (rng.binomial([0, 5, 5, 19, 20, 200, 10**9], [1, 0, 1, 0.5, 0.5, 0.9, 1e-9], (n, 7)),),
    "bernoulli": lambda rng, n: (rng.binomial(1, 0.3, n),),
    "multinomial": lambda rng, n: (rng.multinomial([3, 200], [0.2, 0, 0.5, 0.3], (n, 2)),),
    "vectors": lambda rng, n: (rng.multivariate_normal(MEAN[:2], COVARIANCE[:2, :2] + np.eye(2), n) @ COVARIANCE[:2],),
    "cholesky": lambda rng, n: (rng.multivariate_normal(MEAN, COVARIANCE + np.eye(3), n, method="cholesky") @ MEAN,),
    "choice": lambda rng, n: (rng.choice(5, n), rng.choice(MEAN, n, p=[0.7, 0, 0.3]), rng.choice(50, n, p=WEIGHTS)),
    "rows": lambda rng, n: (rng.choice(COVARIANCE, n), rng.permuted(np.zeros((n, 1)) + MEAN, axis=1)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_has_numpys_distribution(name):
    for found, wanted in zip(eager(DRAWS[name])(generator(), COUNT), DRAWS[name](generator(1), COUNT), strict=True):
        assert_same_distribution(found, wanted)


def test_no_rejected_proposal_and_no_unused_case_stops_check_finite():
    def draws(rng, zero, n):
        return (
            (rng.gamma([zero, 1], 1, (n, 2)), rng.beta(1e-3, 1e-3, n), rng.dirichlet([zero, 0.5], n)),
            (rng.poisson([zero, 1, 10], (n, 3)), rng.binomial([zero, 3, 20], 0.5, (n, 3))),
            (rng.multinomial(30, [0.5, 0.5, zero, 0]), rng.geometric(1 - zero), rng.weibull(zero)),
            (rng.choice(3, 2, False, [0.5, zero, 0.5]), rng.multivariate_normal(MEAN, np.diag([1, zero, 2]))),
        )

    jitted = eager(draws)
    assert_same(jitted.check_finite(generator(), 0, 2000), jitted(generator(), 0, 2000))


def test_the_moments_of_normal_numbers():
    x = eager(lambda rng: rng.standard_normal(500_000))(generator())
    for power, mean, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96), (6, 15, 10170)]:
        assert abs((x**power).mean() - mean) < LIMIT * (variance / len(x)) ** 0.5


def test_a_singular_covariance_and_a_tiny_variance_are_kept():
    x = eager(lambda rng: rng.multivariate_normal(0 * MEAN, COVARIANCE, COUNT))(generator())
    np.testing.assert_allclose(x[:, 1], 2 * x[:, 0])
    assert_same_distribution(x / [1, 2, 1e-10], generator().standard_normal((COUNT, 3)))


def one_by_one(rng, n):
    drawn, deck = np.zeros((n, 10)), np.arange(4)
    for k in range(n):
        drawn[k, :3] = rng.normal(), rng.poisson(3), rng.choice(50, p=WEIGHTS)
        drawn[k, 3:5] = rng.choice(4, 2, replace=False, p=[0.1, 0.6, 0, 0.3])
        drawn[k, 5:7] = rng.choice(5, 2, replace=False)
        rng.shuffle(deck)
        drawn[k, 7:] = deck[0] * 4 + deck[1], rng.permutation(3)[2], rng.gamma(0.7)
    return drawn


def test_the_trips_of_a_compiled_loop_draw_independently():
    found = cudaep.jit(one_by_one, "cpu", "compiled")(generator(), 4000)
    assert_same_distribution(found, one_by_one(generator(1), 4000))
    for column in found.T:
        assert_independent(column[1:], column[:-1])


def test_elements_draws_and_nearby_seeds_are_independent():
    def two(seed):
        rng = np.random.default_rng(seed)
        return rng.random(COUNT), rng.random(COUNT), rng.spawn(2)[1].random(COUNT)

    jitted = eager(two)
    (a, b, c), (d, _, _), (e, _, _) = jitted(0), jitted(1), jitted([0, 1])
    assert jitted.session(0) is jitted.session(1)
    assert len(np.unique([a, b, c, d, e])) == 5 * COUNT
    for other in (np.roll(a, 1), np.roll(a, 2), b, c, d, e):
        assert_independent(a, other)
    assert_same(jitted(0), (a, b, c))


def test_scalars_have_numpys_types():
    def scalars(rng):
        sized = rng.random(()), rng.normal(size=0), rng.choice(3, ()), rng.choice(MEAN, 0), rng.integers(0, size=0)
        numbers = rng.random(), rng.random(dtype=np.float32), rng.poisson(), rng.binomial(3, 0.5), rng.choice(3)
        return *sized, *numbers, rng.integers(3), rng.choice(MEAN), np.random.randint(3), np.random.choice(3)

    for found, wanted in zip(eager(scalars)(generator()), scalars(generator()), strict=True):
        assert (type(found), np.shape(found)) == (type(wanted), np.shape(wanted))


def test_the_lengths_of_parameters_and_of_out_may_be_open():
    def shaped(rng, x):
        rng.random(out=x[0])
        rng.shuffle(x, axis=1)
        p = x[0] / x[0].sum()
        return (
            rng.normal(x[0], x[:, :1]),
            rng.poisson(x),
            rng.multinomial(4, p),
            rng.dirichlet(p),
            rng.choice(x[0], 3, p=p),
        )

    jitted = eager(shaped)
    for shape in [(2, 3), (4, 5), (1, 1)]:
        x = np.full(shape, 2.0)
        assert [y.shape for y in jitted(generator(), x)] == [y.shape for y in shaped(generator(), x.copy())]
        assert (x[0] < 1).all() and (x[1:] == 2).all()


@pytest.mark.parametrize("make", [generator, np.random.RandomState])
def test_the_callers_generator_advances_and_its_seed_repeats(make):
    jitted, rng = eager(lambda rng: rng.normal(size=3)), make(5)
    jitted.session(rng)
    first, second = jitted(rng), jitted(rng)
    assert not np.isin(first, second).any()
    assert_same(jitted(make(5)), first)


def test_a_captured_generator_is_shared_by_helpers_and_paths():
    rng = generator()
    uniform = rng.uniform

    def draws(n):
        drawn = []
        for k in range(n):
            alias = rng if k % 2 else np.random.default_rng(rng)
            drawn += [alias.random(), rng.random(), uniform()]
        return drawn

    jitted = eager(draws)
    assert len({*jitted(5), *jitted(5)}) == 30


def test_a_generator_without_a_seed_is_new_in_each_trip_and_each_call():
    jitted = eager(lambda n: [np.random.default_rng().random() for _ in range(n)])
    assert len({*jitted(4), *jitted(4)}) == 8


def test_the_functions_of_the_module_follow_numpys_seed():
    def legacy(n):
        floats = np.random.rand(n), np.random.randn(n, 2), np.random.normal(1, 2, n), np.random.uniform(3, 1, n)
        return *floats, np.random.randint(2, 9, n), np.random.choice(MEAN, n), np.random.random(n)

    def seeded(seed):
        np.random.seed(seed)
        return np.random.rand()

    jitted, state = eager(legacy), np.random.get_state()
    try:
        np.random.seed(0)
        first, second = jitted(COUNT), jitted(COUNT)
        for found, wanted in zip(first, legacy(COUNT), strict=True):
            assert_same_distribution(found, wanted)
        assert_independent(first[0], second[0])
        np.random.seed(0)
        assert_same(jitted(COUNT), first)
    finally:
        np.random.set_state(state)
    assert eager(seeded)(1) == eager(seeded)(1) != eager(seeded)(2)


def test_each_instance_of_a_sweep_has_its_own_stream():
    found = eager(lambda rng, scale: rng.normal(0, scale, 3)).map(generator(), [1.0] * 4, over="scale")
    assert len(np.unique(found)) == 12


@pytest.mark.parametrize(
    "function",
    [
        lambda rng, x: rng.normal(0, [1, -x]),
        lambda rng, x: rng.normal([x, x], 1, 3),
        lambda rng, x: rng.random(-x),
        lambda rng, x: rng.uniform(x, 0),
        lambda rng, x: rng.integers(x, x),
        lambda rng, x: rng.integers(200 * x, dtype=np.int8),
        lambda rng, x: rng.poisson(-x),
        lambda rng, x: rng.binomial(3, x),
        lambda rng, x: rng.beta(1, x - 2),
        lambda rng, x: rng.multinomial(3, [0.4 * x, 0.4, 0]),
        lambda rng, x: rng.choice(x, 3, replace=False),
        lambda rng, x: rng.choice(x, 2, replace=False, p=[1, 0]),
        lambda rng, x: rng.choice(x, p=[0.5, 0.6]),
        lambda rng, x: rng.choice(x - 2),
        lambda rng, x: rng.multivariate_normal([0, 0], [[1, x], [x, 1]], check_valid="raise"),
        lambda rng, x: np.random.default_rng(-x).random(),
    ],
)
def test_what_numpy_raises_is_an_error(function):
    with pytest.raises(ValueError):
        function(generator(), 2)
    with pytest.raises(RunError, match="ValueError"):
        eager(function)(generator(), 2)


def test_cupys_generator_is_refused(device):
    if not device.startswith("cuda"):
        pytest.skip("CuPy makes a generator only on a GPU")
    rng = pytest.importorskip("cupy").random.default_rng(0)
    with pytest.raises(cudaep.Error, match=r"use one of np\.random\.default_rng"):
        eager(lambda rng: rng.standard_normal(2))(rng)


def walk(seed, n):
    rng, x = np.random.default_rng(seed), np.zeros(5)
    for _ in range(n):
        x += rng.standard_normal(5) * rng.integers(1, n) + rng.poisson(12, 5)
    return x, rng.permutation(6)


def test_the_compiled_tier_draws_what_the_eager_one_does(device):
    assert_same(cudaep.jit(walk, device, "compiled")(3, 4), eager(walk)(3, 4))


def test_onnxruntime_draws_the_same():
    check_exported(eager(walk), 3, 4)
