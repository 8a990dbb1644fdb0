"""When did the Nile's flow drop? A change point, summed out in a Scan.

Data: annual flow at Aswan, 1871 to 1970, as shipped with statsmodels. First analysed
in G. W. Cobb (1978), "The Problem of the Nile: Conditional Solution to a Changepoint
Problem", Biometrika 65(2), 243-251.
"""

import numpy as np
import pymc as pm
from statsmodels.datasets import nile

import pytensor
import pytensor.tensor as pt


flows = nile.load_pandas().data


def compute_log_likelihood(change, flow, level, sigma):
    before = pm.logp(pm.Normal.dist(level[0], sigma), flow[:change])
    after = pm.logp(pm.Normal.dist(level[1], sigma), flow[change:])
    return before.sum() + after.sum()


def build_change_point_model():
    with pm.Model(coords={"year": flows.year.astype(int)[1:]}) as model:
        flow = pm.Data("flow", flows.volume.to_numpy())
        level = pm.Normal("level", 1000, 200, shape=2)
        sigma = pm.HalfNormal("sigma", 200)
        each = pytensor.scan(
            compute_log_likelihood,
            sequences=pt.arange(1, flow.shape[0]),
            non_sequences=[flow, level, sigma],
            return_updates=False,
        )
        pm.Potential("likelihood", pt.logsumexp(each) - np.log(len(flows) - 1))
        pm.Deterministic("change", pt.special.softmax(each, axis=0), dims="year")
    return model


if __name__ == "__main__":
    with build_change_point_model():
        trace = pm.sample(
            500,
            tune=500,
            chains=2,
            nuts_sampler="numpyro",
            random_seed=0,
            progressbar=False,
        )
    change = trace.posterior["change"].mean(["chain", "draw"])
    before, after = trace.posterior["level"].mean(["chain", "draw"]).values
    print(f"The mean flow fell from {before:.0f} to {after:.0f} (10^8 m^3 a year).")
    year, chance = int(change.idxmax()), float(change.max())
    print(f"First year at the new level: {year}, with probability {chance:.2f}.")
