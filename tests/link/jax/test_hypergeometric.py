"""`hyp2f1` has SciPy's values, and derivatives for any of its operands."""

import jax
import numpy as np
import pytest
from scipy import special

import pytensor.tensor as pt
from tests.link.jax.helpers import compile_standalone


@pytest.fixture(scope="module")
def compiled_hyp2f1():
    operands = pt.dvectors(4)
    standalone = compile_standalone(operands, [pt.hyp2f1(*operands)])
    return jax.jit(lambda operands: standalone(*operands)[0])


def test_hyp2f1_matches_scipy_at_random_arguments(compiled_hyp2f1):
    rng = np.random.default_rng(0)
    near_one, far = 1 - 10 ** rng.uniform(-9, -1, 100), -(10 ** rng.uniform(0, 9, 100))
    x = np.r_[rng.uniform(-1, 1, 100), near_one, far]
    operands = [*rng.uniform(-5, 5, (3, 300)), x]
    np.testing.assert_allclose(
        compiled_hyp2f1(operands), special.hyp2f1(*operands), 2e-6
    )


def test_hyp2f1_terminates_for_extreme_parameters(compiled_hyp2f1):
    """A sampler's warm-up produces these. No element may affect the result of another."""
    s, x = (
        v.ravel() for v in np.meshgrid(np.logspace(0, 29, 30), np.logspace(0, -15, 10))
    )
    actual = np.asarray(compiled_hyp2f1([s + 2, s, s + 3, 1 - x]))
    is_moderate = (s == 1) & (x > 1e-12)
    np.testing.assert_allclose(
        actual[is_moderate], special.hyp2f1(3, 1, 4, 1 - x[is_moderate]), 1e-6
    )
    # The function is at least this, as all its terms are positive.
    overflows = -(s - 1) * np.log(x) - np.log(s) > 800
    assert overflows.any() and not np.isfinite(actual[overflows]).any()
    assert np.isposinf(actual[overflows & (s < 1e6)]).all()


@pytest.mark.slow
def test_hyp2f1_gradient_where_series_terminates(compiled_hyp2f1):
    points = np.array(
        [[0, 3, 2, -1.3], [1, -2, -0.5, 0.999], [0.5, -2, 3.5, -4.7], [2, 3, 1, 0.97]]
    ).T
    actual = jax.grad(lambda operands: compiled_hyp2f1(operands).sum())(points)
    for k, step in enumerate(1e-6 * np.eye(4)[:, :, None]):
        difference = special.hyp2f1(*(points + step)) - special.hyp2f1(*(points - step))
        np.testing.assert_allclose(actual[k], difference / 2e-6, 1e-4, 1e-6)


@pytest.mark.slow
def test_hyp2f1_hessian_under_vmap():
    point = pt.dvector("point")
    standalone = compile_standalone([point], [pt.hyp2f1(point[0], 1.25, 2.5, point[1])])
    gradient = jax.jit(jax.vmap(jax.grad(lambda point: standalone(point)[0])))
    points = np.array([[0.3, 0.5], [1.7, 0.99], [0.6, -20]])
    actual = jax.jit(jax.vmap(jax.hessian(lambda point: standalone(point)[0])))(points)
    for k, step in enumerate(1e-6 * np.eye(2)):
        expected = (gradient(points + step) - gradient(points - step)) / 2e-6
        np.testing.assert_allclose(actual[:, k], expected, 1e-5)
