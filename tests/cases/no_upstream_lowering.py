"""Graphs that the default back end runs, with an Op that upstream cannot lower to JAX."""

import numpy as np
import pymc as pm
import scipy.sparse

import pytensor
import pytensor.sparse as ps
import pytensor.tensor as pt
from pytensor.printing import Print
from pytensor.tensor.fft import rfft
from pytensor.tensor.optimize import root_scalar
from pytensor.tensor.signal import convolve2d
from tests.cases.common import (
    append_gradients,
    make_int_scalar,
    make_logp_case,
    make_rng,
    scan,
)


class _Cube(pytensor.graph.Op):
    __props__ = ()
    itypes, otypes = [pt.dvector], [pt.dvector]

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0] ** 3

    def pullback(self, inputs, outputs, cotangents):
        return [3 * inputs[0] ** 2 * cotangents[0]]


def build_black_box_likelihood():
    """A user's Op that has only a NumPy body and a symbolic gradient."""
    with pm.Model() as model:
        pm.Potential("fit", -(_Cube()(pm.Normal("z", shape=3) - 1) ** 2).sum())
    return make_logp_case(model)


def build_interpolated_prior():
    """A prior tabulated on a grid."""
    grid = np.linspace(-3, 3, 25)
    with pm.Model() as model:
        mu = pm.Interpolated("mu", grid, np.exp(-np.abs(grid - 0.3)))
        pm.Normal("y", mu, observed=make_rng().normal(size=5))
    return make_logp_case(model)


def build_printed_intermediate():
    """A debugging Print sits on a model's parameter."""
    with pm.Model() as model:
        pm.Normal("y", Print("m")(pm.Normal("m")), observed=[0.2, 0.5])
    return make_logp_case(model)


def build_sparse_matrix_argument():
    """A CSR matrix passed at call time multiplies a dense one."""
    A, w = ps.csr_matrix("A", dtype="float64"), pt.dmatrix("w")
    calls = [
        (scipy.sparse.random(n, n, 0.5, "csr", rng=n), make_rng(n).normal(size=(n, 2)))
        for n in (4, 6)
    ]
    return [A, w], append_gradients(ps.structured_dot(A, w), [w]), calls


def build_censored_student_t_unknown_dof():
    """A capped Student-t, whose gradient needs the incomplete beta's shape derivative."""
    with pm.Model() as model:
        base = pm.StudentT.dist(pm.Gamma("nu", 4, 1), pm.Normal("m"))
        pm.Censored(
            "y",
            base,
            None,
            1.0,
            observed=np.minimum(make_rng().normal(size=8) + 0.5, 1),
        )
    return make_logp_case(model)


def build_truncated_gamma_unknown_shape():
    """A truncated gamma, whose gradient needs the incomplete gamma's series."""
    with pm.Model() as model:
        base = pm.Gamma.dist(pm.LogNormal("a", 1, 0.3), 1.0)
        pm.Truncated("y", base, upper=5.0, observed=make_rng().uniform(1, 4, 6))
    return make_logp_case(model)


def build_periodic_hsgp():
    """A periodic basis-function GP, whose weights are scaled Bessel functions."""
    t = np.linspace(0, 3, 10)[:, None]
    with pm.Model() as model:
        kernel = pm.gp.cov.Periodic(1, period=1.0, ls=pm.LogNormal("ls", 0, 0.3))
        f = pm.gp.HSGPPeriodic(m=4, scale=1.0, cov_func=kernel).prior("f", X=t)
        pm.Normal("y", f, observed=np.sin(6 * t[:, 0]))
    return make_logp_case(model)


def build_beta_and_gamma_quantiles():
    """Inverse incomplete beta and gamma functions turn uniforms into draws."""
    u = pt.dvector("u")
    return (
        [u],
        [pt.betaincinv(2.0, 3.5, u), pt.gammaincinv(2.5, u)],
        [(make_rng().uniform(size=5),)],
    )


def build_image_filter_with_unknown_kernel():
    """A two-dimensional convolution whose kernel is inferred."""
    with pm.Model() as model:
        blurred = convolve2d(
            make_rng().normal(size=(6, 6)), pm.Normal("k", shape=(3, 3)), mode="valid"
        )
        pm.Normal("y", blurred, observed=make_rng(1).normal(size=(4, 4)))
    return make_logp_case(model)


def build_root_solved_inside_model():
    """A model's mean is the root of an equation in its parameter."""
    with pm.Model() as model:
        a, x = pm.LogNormal("a", 0, 0.3), pt.dscalar("x")
        p = pt.dscalar("p")
        root, _ = root_scalar(x**3 + x - p, x, method="newton")
        mean = pytensor.graph.graph_replace(
            root, {x: pt.constant(1.0, dtype="float64"), p: a}
        )
        pm.Normal("y", mean, observed=[0.5, 0.9])
    return make_logp_case(model)


def build_spectrum_of_a_window():
    """A real FFT of a window at a run-time start, with its gradient."""
    x, start = pt.dmatrix("x"), pt.lscalar("start")
    calls = [(make_rng().normal(size=(2, 20)), make_int_scalar(k)) for k in (0, 7, 14)]
    return [x, start], append_gradients(rfft(x[:, start : start + 8]), [x]), calls


def build_black_box_on_growing_prefixes():
    """A NumPy-only Op receives 100 shapes inside one loop."""
    x = pt.dvector("x")
    sums = scan(lambda k: _Cube()(x[:k]).sum(), [pt.arange(x.shape[0])])
    return [x], append_gradients(sums, [x]), [(make_rng().normal(size=100),)]
