"""PyMC's distributions and black-box models, in JAX mode and under its samplers."""

import jax
import numpy as np
import pymc as pm
import pytest
import scipy.stats
from pymc.sampling.jax import get_jaxified_graph

import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.tensor.optimize import root
from tests.link.jax.helpers import get_program
from tests.link.jax.lowering.test_host_callback import cube
from tests.reference import assert_same


PYTHON_MODE = Mode(linker="py", optimizer="fast_compile")
GRID = np.linspace(-2, 2, 9)
slow = pytest.mark.slow

# Each takes one positive parameter. Its draws stay on the device if it is marked True.
DISTRIBUTIONS = {
    "TruncatedNormal": (
        lambda s: pm.TruncatedNormal.dist(0, s, lower=-1, upper=2),
        True,
    ),
    "TailOfNormal": (lambda s: pm.TruncatedNormal.dist(0, s, lower=40), True),
    "Wald": (lambda s: pm.Wald.dist(s, 1, alpha=0.5), True),
    "DiscreteUniform": (lambda s: pm.DiscreteUniform.dist(2, 9), True),
    "Weibull": (lambda s: pm.Weibull.dist(s, 2), True),
    "Interpolated": (lambda s: pm.Interpolated.dist(GRID, np.exp(-(GRID**2))), False),
    "HyperGeometric": (lambda s: pm.HyperGeometric.dist(N=20, k=7, n=9), False),
    "Rice": (lambda s: pm.Rice.dist(nu=s, sigma=1), False),
    "SkewStudentT": (lambda s: pm.SkewStudentT.dist(s + 1, 3), False),
    "CensoredGamma": (lambda s: pm.Censored.dist(pm.Gamma.dist(s, 1), 0.2, 2), True),
    "CensoredStudentT": (
        lambda s: pm.Censored.dist(pm.StudentT.dist(s + 2), -1, 1),
        True,
    ),
}
s = pt.dscalar("s")


@pytest.fixture(autouse=True)
def disable_c_compiler():
    with pytensor.config.change_flags(cxx=""):
        yield


def compile_outputs(outputs, mode):
    return pm.pytensorf.compile(
        [s], outputs, mode=mode, random_seed=1, on_unused_input="ignore"
    )


def compile_sampler(name, size, mode):
    variable = DISTRIBUTIONS[name][0](s)
    return compile_outputs(
        pm.distributions.shape_utils.change_dist_size(variable, size), mode
    )


@pytest.mark.filterwarnings("ignore:The RandomType")
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[slow] * (k > 5)) for k, n in enumerate(DISTRIBUTIONS)],
)
def test_draws_match_python_backend(name):
    fn, expected = (
        compile_sampler(name, 2000, "JAX"),
        compile_sampler(name, 2000, PYTHON_MODE)(1.3),
    )
    actual = np.asarray(fn(1.3))
    assert actual.dtype == expected.dtype
    assert scipy.stats.ks_2samp(actual, expected).pvalue > 1e-4
    assert (not get_program(fn, 1.3).trace_info.host_paths) == DISTRIBUTIONS[name][1]


@slow
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_logp_and_gradient_match_python_backend(name):
    values = compile_sampler(name, 20, PYTHON_MODE)(1.3)
    logp = pm.logp(DISTRIBUTIONS[name][0](s), values).sum()
    outputs = [logp, pt.grad(logp, s, disconnected_inputs="ignore")]
    expected = compile_outputs(outputs, PYTHON_MODE)(1.3)
    assert_same(compile_outputs(outputs, "JAX")(1.3), expected, rtol=1e-5)
    fn = get_jaxified_graph([s], [logp])
    assert_same(
        jax.jit(jax.value_and_grad(lambda s: fn(s)[0]))(1.3), expected, rtol=1e-5
    )


def build_black_box_mean(mu):
    return cube(mu[None])[0] / 8


def build_ode_mean(mu):
    decay = pm.ode.DifferentialEquation(
        lambda y, t, p: p[0] - y[0], times=[10.0, 20.0], n_states=1, n_theta=1
    )
    return decay(y0=[0.0], theta=[mu])[-1, 0] / 2


def build_root_mean(mu):
    y = pt.dvector("y")
    solution, _ = root(y**3 + y - mu, y)
    return pytensor.graph.graph_replace(solution, {y: pt.ones(1, "float64")})[0]


@slow
@pytest.mark.parametrize(
    "build_mean, chain_method",
    [
        (build_black_box_mean, "vectorized"),
        (build_ode_mean, "parallel"),
        (build_root_mean, "parallel"),
    ],
)
def test_numpyro_samples_through_the_host(build_mean, chain_method):
    """Each mean is 1 at ``mu = 2``, and the prior is weak, so the posterior is near 2."""
    with pm.Model():
        grid = np.linspace(0.5, 4, 30)
        mu = pm.Interpolated("mu", grid, np.exp(-grid / 9))
        pm.Normal("y", build_mean(mu), 0.02, observed=1.0)
        trace = pm.sample(
            100,
            tune=100,
            chains=2,
            nuts_sampler="numpyro",
            nuts=dict(chain_method=chain_method),
            random_seed=0,
            progressbar=False,
            compute_convergence_checks=False,
        )
    assert abs(trace.posterior["mu"].mean() - 2) < 0.05
