import pytest
from scipy import stats

import pytensor.tensor as pt
from tests.reference import draw_samples


@pytest.mark.parametrize(
    "variable, params, distribution",
    [
        (pt.random.weibull, [1.5], stats.weibull_min(1.5)),
        (pt.random.halfcauchy, [1.0, 2.0], stats.halfcauchy(1, 2)),
    ],
)
def test_derived_sampler_matches_distribution(variable, params, distribution):
    assert stats.kstest(draw_samples(variable, *params), distribution.cdf).pvalue > 0.01
