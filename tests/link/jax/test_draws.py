"""Random draws in JAX mode."""

import copy
import pickle

import jax
import numpy as np
import pytest
from scipy import stats

import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import JAX
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.dispatch import jax_funcify, jax_typify
from pytensor.link.jax.dispatch import random as upstream
from pytensor.scan.utils import until
from pytensor.tensor.random.op import RandomVariable
from tests.reference import REFERENCE, compile_function


pytestmark = [
    pytest.mark.filterwarnings("ignore:The RandomType SharedVariables"),
    pytest.mark.filterwarnings("ignore:RandomVariable Ops will stop hiding"),
    pytest.mark.usefixtures("quick_compilation"),
]

R = pt.random


def make_generator(seed=3):
    return np.random.default_rng(seed)


def make_shared_rng(seed=3):
    return pytensor.shared(make_generator(seed))


def lower_standalone(inputs, outputs):
    fgraph = FunctionGraph(inputs, outputs)
    JAX.optimizer.rewrite(fgraph)
    return jax_funcify(fgraph)


def normalize_rows(x):
    return x / x.sum(-1, keepdims=True)


def make_covariance(x):
    return x.T @ x + pt.eye(x.shape[1])


# Each takes a matrix of values in (0, 1), and a generator.
DRAWS = {
    "normal": lambda x, rng: R.normal(x[0], x[:, :1], size=x.shape, rng=rng),
    "uniform": lambda x, rng: R.uniform(-x, 1, rng=rng),
    "integers": lambda x, rng: R.integers(1000, size=x.shape, rng=rng),
    "bernoulli": lambda x, rng: R.bernoulli(x, rng=rng),
    "gamma": lambda x, rng: R.gamma(3 * x, scale=2, rng=rng),
    "poisson": lambda x, rng: R.poisson(40 * x, rng=rng),
    "binomial": lambda x, rng: R.binomial(60, x, rng=rng),
    "vonmises": lambda x, rng: R.vonmises(1, 9 * x, rng=rng),
    "multinomial": lambda x, rng: R.multinomial(300, normalize_rows(x), rng=rng),
    "dirichlet": lambda x, rng: R.dirichlet(x, rng=rng),
    "mvnormal": lambda x, rng: R.multivariate_normal(x, make_covariance(x), rng=rng),
    "categorical": lambda x, rng: R.categorical(
        normalize_rows(x), size=(4, x.shape[0]), rng=rng
    ),
    "permutation": lambda x, rng: R.permutation(x, rng=rng),
    "permutations": lambda x, rng: R.permutation(x[0], size=x.shape[:1], rng=rng),
    "choice": lambda x, rng: R.choice(x, size=(2,), replace=False, rng=rng),
    "weighted": lambda x, rng: R.choice(
        x, size=(2,), replace=False, p=normalize_rows(x[:, 0]), rng=rng
    ),
}


def sample_upstream(out, inputs, values):
    """Return what upstream's sampler draws for the node of `out`, at the true shape."""
    node = out.owner
    sampler = {
        "multinomial": upstream.jax_sample_fn_multinomial,
        "poisson": upstream.jax_sample_fn_generic,
        "bernoulli": upstream.jax_sample_fn_bernoulli,
        "vonmises": upstream.jax_sample_fn_vonmises,
    }.get(node.op.name, upstream.jax_sample_fn)(node.op, node=node)
    shape, *params = compile_function(
        inputs, [out.shape, *node.inputs[2:]], mode=REFERENCE
    )(*values)
    _, key = jax.random.split(jax_typify(make_generator())["jax_state"])
    size = tuple(shape[: node.op.batch_ndim(node)].tolist())
    return jax.jit(lambda: sampler(key, size, out.dtype, *params))()


@pytest.mark.parametrize("name", DRAWS)
def test_padded_draw_matches_upstream_at_true_shape(name):
    x, rows, columns = pt.matrix(), pt.lscalar(), pt.lscalar()
    out = DRAWS[name](x[:rows, :columns], make_shared_rng())
    f = compile_function([x, rows, columns], out)
    value = np.full((7, 7), np.nan)
    value[-1] = np.inf
    value[:3, :5] = make_generator().uniform(0.1, 0.9, (3, 5))
    result = f(value, 3, 5)
    assert result.dtype == out.dtype
    expected = sample_upstream(out, [x, rows, columns], [value, 3, 5])
    np.testing.assert_allclose(result, expected, rtol=1e-12)


@pytest.mark.parametrize("name", ["normal", "multinomial", "permutation", "weighted"])
def test_static_draw_matches_upstream(name):
    x, value = pt.matrix(), make_generator().uniform(0.1, 0.9, (3, 5))
    out = DRAWS[name](x, make_shared_rng())
    np.testing.assert_allclose(
        compile_function([x], out)(value),
        sample_upstream(out, [x], [value]),
        rtol=1e-12,
    )


@pytest.mark.parametrize("name", ["vonmises", "multinomial"])
def test_padded_batch_with_unpadded_core_matches_upstream(name):
    x, rows = pt.matrix(), pt.lscalar()
    out = DRAWS[name](x[:rows], make_shared_rng())
    f = compile_function([x, rows], out)
    value = make_generator().uniform(0.1, 0.9, (40, 5))
    np.testing.assert_allclose(f(value, 3), sample_upstream(out, [x, rows], [value, 3]))
    assert f(value, 0).shape == (0, 5)


def test_draw_supports_run_time_size_on_every_axis():
    size = pt.vector(shape=(2,), dtype=int)
    f = compile_function([size], R.normal(size=size, rng=make_shared_rng()))
    flat = compile_function([], R.normal(size=120, rng=make_shared_rng()))()
    for shape in (0, 3), (3, 0), (1, 1), (3, 5), (8, 8), (10, 12):
        np.testing.assert_array_equal(f(shape), flat[: np.prod(shape)].reshape(shape))


def test_padded_draw_matches_exact_with_legacy_bit_layout():
    n = pt.lscalar()
    with jax.threefry_partitionable(False):
        padded = compile_function([n], R.normal(size=n, rng=make_shared_rng()))(3)
        exact = compile_function([], R.normal(size=3, rng=make_shared_rng()))()
    np.testing.assert_array_equal(padded, exact)


def test_permutation_matches_jax_when_round_count_changes():
    n = pt.lscalar()
    f = compile_function([n], R.permutation(n, rng=make_shared_rng()))
    _, key = jax.random.split(jax_typify(make_generator())["jax_state"])
    for length in 0, 1, 1625, 1626:
        np.testing.assert_array_equal(f(length), jax.random.permutation(key, length))


def test_choice_with_run_time_population_and_size():
    n, k = pt.lscalars("n", "k")
    rng = make_shared_rng()
    f = compile_function(
        [n, k],
        [R.choice(n, size=(k, 2), replace=r, rng=rng) for r in (False, True)],
    )
    distinct, with_replacement = map(np.asarray, f(6, 3))
    assert sorted(distinct.ravel()) == list(range(6))
    assert with_replacement.shape == (3, 2) and set(with_replacement.ravel()) <= set(
        range(6)
    )
    assert [x.shape for x in f(0, 0)] == [(0, 2), (0, 2)]
    with pytest.raises(ValueError, match="larger sample"):
        f(5, 3)


def test_mvnormal_with_eigh_method_matches_upstream():
    x, n = pt.matrix(), pt.lscalar()
    out = R.multivariate_normal(
        x[0, :n], make_covariance(x[:, :n]), method="eigh", rng=make_shared_rng()
    )
    value = make_generator().normal(size=(4, 4))
    np.testing.assert_allclose(
        compile_function([x, n], out)(value, 3),
        sample_upstream(out, [x, n], [value, 3]),
    )


def test_third_party_sampler_receives_no_padding():
    class LengthRV(RandomVariable):
        name, signature, dtype = "length", "->()", "int64"

    @upstream.jax_sample_fn.register(LengthRV)
    def make_length_sampler(op, node):
        return lambda key, size, dtype: jax.numpy.full(size, size[0], dtype)

    n = pt.lscalar()
    f = compile_function([n], LengthRV()(size=(n,), rng=make_shared_rng()))
    assert [f(k).tolist() for k in (2, 3)] == [[2, 2], [3, 3, 3]]


class TestDistributions:
    def draw_samples(self, rv, *params, size=20_000):
        return np.asarray(
            compile_function([], rv(*params, size=size, rng=make_shared_rng()))()
        )

    def test_categorical_frequencies_match_probabilities(self):
        p = np.array([0.1, 0.2, 0.7])
        counts = np.bincount(self.draw_samples(R.categorical, p))
        assert stats.chisquare(counts, p * counts.sum()).pvalue > 1e-3

    def test_multinomial_with_remaining_mass_rounded_to_zero(self):
        p = np.array([0.3, 0.6, 0.1, 0.0])
        counts = self.draw_samples(R.multinomial, 20, p, size=2000)
        assert (counts.sum(1) == 20).all()
        np.testing.assert_allclose(counts.mean(0), 20 * p, atol=0.2)

    def test_von_mises_is_uniform_at_zero_concentration(self):
        uniform = stats.uniform(-np.pi, 2 * np.pi)
        assert (
            stats.kstest(self.draw_samples(R.vonmises, 1, 0), uniform.cdf).pvalue > 1e-3
        )

    def test_bernoulli_accepts_integer_probabilities(self):
        assert self.draw_samples(R.bernoulli, [0, 1, 1], size=None).tolist() == [
            0,
            1,
            1,
        ]

    def test_von_mises_draws_independently_for_each_mean(self):
        assert len(set(self.draw_samples(R.vonmises, np.zeros(4), 1.0, size=None))) == 4

    def test_poisson_moments_at_large_means(self):
        means = np.array([3e4, 1e6, 1e8, 1e13])
        z = (self.draw_samples(R.poisson, means, size=(20_000, 4)) - means) / means**0.5
        np.testing.assert_allclose(z.mean(0), 0, atol=0.03)
        np.testing.assert_allclose(z.std(0), 1, atol=0.02)


@pytest.mark.parametrize(
    "rv, valid, invalid",
    [
        (lambda x, rng: R.normal(0, x, rng=rng), 0, -1),
        (lambda x, rng: R.cauchy(0, x, rng=rng), 1, np.nan),
        (lambda x, rng: R.uniform(0, x, rng=rng), 0, -1),
        (lambda x, rng: R.uniform(0, x, rng=rng), 1, np.inf),
        (lambda x, rng: R.integers(0, x.astype(int), rng=rng), 1, 0),
        (lambda x, rng: R.poisson(x, rng=rng), 0, np.inf),
        (lambda x, rng: R.bernoulli(x, rng=rng), 1, 1.5),
        (lambda x, rng: R.multinomial(3, x[::-1], rng=rng), 0.3, 0.9),
        (lambda x, rng: R.choice(x, size=1, replace=False, p=x, rng=rng), 0.5, 0.4),
        (lambda x, rng: R.normal(x, size=2, rng=rng), 0, 0),
        (lambda x, rng: R.normal(size=2 - x.shape[0], rng=rng), 0, 0),
    ],
)
def test_invalid_parameter_raises_only_outside_padding(rv, valid, invalid):
    x, n = pt.vector(), pt.lscalar()
    out = rv(x[:n], make_shared_rng())
    value = np.array([valid, valid, invalid, invalid], x.dtype)
    f, reference = (
        compile_function([x, n], out),
        compile_function([x, n], out, mode=REFERENCE),
    )
    assert f(value, 2).shape == reference(value, 2).shape
    with pytest.raises((ValueError, OverflowError)) as expected:
        reference(value, 3)
    with pytest.raises(expected.type):
        f(value, 3)


def build_growing_sums(rng, trip_count, threshold=None):
    def draw_and_sum(k, rng):
        rng, x = R.normal(1, size=(k + 1, k), rng=rng, return_next_rng=True)
        outputs = [x.sum(), rng]
        return outputs if threshold is None else (outputs, until(x.sum() > threshold))

    sums, _ = pytensor.scan(
        draw_and_sum, [pt.arange(trip_count)], [None, rng], return_updates=False
    )
    return sums


def compute_expected_sums(trip_count):
    key, sums = jax_typify(make_generator())["jax_state"], []
    for k in range(trip_count):
        key, subkey = jax.random.split(key)
        sums.append(
            (1 + np.asarray(jax.random.normal(subkey, (20,))))[: k * (k + 1)].sum()
        )
    return np.array(sums)


class TestLoops:
    def test_scan_draws_growing_shapes(self):
        rng = R.rng("rng")
        sums = build_growing_sums(rng, 5)
        np.testing.assert_allclose(
            compile_function([rng], sums)(make_generator()), compute_expected_sums(5)
        )
        [result] = jax.jit(lower_standalone([rng], [sums]))(
            jax_typify(make_generator())
        )
        np.testing.assert_allclose(result, compute_expected_sums(5))

    def test_while_scan_stops_on_drawn_value(self):
        rng, expected = R.rng("rng"), compute_expected_sums(5)
        last = np.argmax(expected > 5)
        assert 0 < last < 4
        sums = build_growing_sums(rng, 50, threshold=5)
        np.testing.assert_allclose(
            compile_function([rng], sums)(make_generator()), expected[: last + 1]
        )
        [result] = jax.jit(lower_standalone([rng], [sums[-1]]))(
            jax_typify(make_generator())
        )
        np.testing.assert_allclose(result, expected[last])

    def test_pymc_truncated_draws_follow_distribution(self):
        import pymc as pm

        # With no inverse distribution function, PyMC rejects draws in a while-scan.
        dist = pm.Truncated.dist(pm.Poisson.dist(3), lower=2, upper=5, size=2000)
        counts = np.bincount(pm.draw(dist, random_seed=1, mode="JAX"))
        p = normalize_rows(stats.poisson(3).pmf([2, 3, 4, 5]))
        assert stats.chisquare(counts[2:], 2000 * p).pvalue > 1e-3


class TestStandaloneLowering:
    @pytest.mark.parametrize("name", ["normal", "mvnormal", "permutation"])
    def test_gradient_under_vmap_ignores_padding(self, name):
        x, n, rng = pt.matrix(), pt.lscalar(), R.rng("rng")
        f = lower_standalone([x, n, rng], [pt.sin(DRAWS[name](x[:n, :n], rng)).sum()])
        state = jax_typify(make_generator())
        value = np.full((4, 4), np.nan)
        value[:3, :3] = make_generator().uniform(0.5, 2, (3, 3))
        gradient = jax.grad(lambda x, n: f(x, n, state)[0])
        padded = jax.jit(jax.vmap(gradient, (None, 0)))(value, np.array([1, 3]))
        exact = jax.jit(lambda x: gradient(x, 3))(value[:3, :3])
        assert np.isfinite(padded).all()
        np.testing.assert_allclose(padded[1], np.pad(exact, (0, 1)), atol=1e-12)

    def test_draws_ignore_padding_without_64_bit_types(self):
        x, n, rng = pt.fmatrix(), pt.iscalar(), R.rng("rng")
        names = "integers", "poisson", "categorical", "weighted"
        f = lower_standalone(
            [x, n, rng], [DRAWS[k](x[:n, :n], rng).sum() for k in names]
        )
        value = make_generator().uniform(0.1, 0.9, (4, 4)).astype("float32")
        state = {"jax_state": np.array([1, 2], "uint32")}
        with jax.enable_x64(False):
            np.testing.assert_allclose(
                jax.jit(f)(value, 3, state),
                jax.jit(lambda x: f(x, 3, state))(value[:3, :3]),
                rtol=1e-6,
            )

    def test_generator_is_not_mutated_and_keeps_its_keys(self):
        rng = R.rng("rng")
        state = jax_typify(make_generator())
        key = state["jax_state"]
        next_state, _ = lower_standalone(
            [rng], list(R.normal(rng=rng, return_next_rng=True))
        )(state)
        assert state["jax_state"] is key and next_state.keys() == state.keys()
        np.testing.assert_array_equal(next_state["jax_state"], jax.random.split(key)[0])


class TestGenerators:
    def compile_stream(self, rng, mode="JAX"):
        next_rng, x = R.normal(size=2, rng=rng, return_next_rng=True)
        return compile_function([], x, updates={rng: next_rng}, mode=mode)

    def test_generator_used_twice_gives_same_noise(self):
        rng = make_shared_rng()
        a, b = compile_function([], [R.normal(0, rng=rng), R.normal(1, rng=rng)])()
        np.testing.assert_allclose(a + 1, b)

    def test_reseeding_restarts_stream(self):
        rng = make_shared_rng(1)
        f = self.compile_stream(rng)
        first, second = np.array(f()), np.array(f())
        rng.set_value(make_generator(1))
        assert (first != second).all()
        np.testing.assert_array_equal([f(), f()], [first, second])

    @pytest.mark.parametrize(
        "clone", [copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))]
    )
    def test_copy_continues_the_stream(self, clone):
        f = self.compile_stream(make_shared_rng())
        f()
        g = clone(f)
        np.testing.assert_array_equal([g(), g()], [f(), f()])

    def test_generator_shared_with_numba_advances(self):
        rng = make_shared_rng()
        f, g = self.compile_stream(rng), self.compile_stream(rng, "NUMBA")
        first = f()
        expected = rng.get_value().normal(size=2)
        np.testing.assert_allclose(g(), expected)
        assert len(np.unique([first, expected, f(), g(), f()])) == 10

    def test_generator_argument_is_returned_and_not_mutated(self):
        rng = R.rng("rng")
        f = compile_function(
            [rng], list(R.normal(size=2, rng=rng, return_next_rng=True))
        )
        start, stream = make_generator(), self.compile_stream(make_shared_rng())
        next_state, first = f(start)
        assert isinstance(next_state, np.random.Generator)
        assert start.bit_generator.state == make_generator().bit_generator.state
        np.testing.assert_array_equal([first, f(next_state)[1]], [stream(), stream()])
