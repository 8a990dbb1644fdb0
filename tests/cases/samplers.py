"""Models that PyMC's JAX samplers must differentiate as the default back end does."""

import numpy as np
import pymc as pm

import pytensor.tensor as pt
from tests.cases.common import make_logp_case, make_rng, scan


def build_root_guarded_by_switch():
    """A square root is used only where its argument is positive."""
    with pm.Model() as model:
        gap = np.linspace(-2, 2, 6) - pm.Normal("onset")
        mean = pt.switch(gap > 0, pt.sqrt(gap), 0.0)
        pm.Normal("y", mean, observed=make_rng().normal(size=6))
    return make_logp_case(model)


def build_ordered_counts_with_vanishing_category():
    """One ordered category has no counts, and a probability that rounds to zero."""
    with pm.Model() as model:
        eta, cuts = pm.Normal("eta") + np.array([0.0, -45.0]), np.array([-1.0, 1.0])
        counts = np.array([[3, 4, 3], [10, 0, 0]])
        pm.OrderedMultinomial("y", eta=eta, cutpoints=cuts, n=10, observed=counts)
    return make_logp_case(model)


# Only rewrites keep these gradients finite.
build_root_guarded_by_switch.reference = "NUMBA"
build_ordered_counts_with_vanishing_category.reference = "NUMBA"


def build_length_clipped_before_its_cast():
    with pm.Model() as model:
        scale = pm.Gamma("scale", 4, 1)
        lags = pt.arange(pt.clip(pt.ceil(3 * scale), 1, 30).astype(int))
        pm.Normal("y", pt.exp(-lags / scale).sum(), observed=2.0)
    return make_logp_case(model)


def build_steps_computed_from_fixed_data():
    """Each interval between doses takes as many Euler steps as its duration needs."""

    def take_euler_step(level, rate, h):
        return level - h * rate * level / (1 + level)

    def integrate_interval(duration, level, rate):
        n = pt.ceil(duration / 0.1).astype(int)
        return scan(take_euler_step, None, [level], [rate, duration / n], n_steps=n)[-1]

    with pm.Model() as model:
        durations = pm.Data("durations", np.array([0.5, 1.2, 0.8, 2.0]))
        first = pt.constant(5.0, dtype="float64")
        levels = scan(integrate_interval, [durations], [first], [pm.HalfNormal("rate")])
        pm.Normal("y", levels, observed=[4.0, 3, 2, 1])
    return make_logp_case(model)
