"""PyMC models with groups, windows, events or subjects of unequal size.

Each is written as a modeler would, inside a model's context.
"""

import numpy as np
import pymc as pm

import pytensor.tensor as pt
from benchmarks.harness import Tensor, index_builders, scan


def draw_group_offsets(
    rng: np.random.Generator, group_count: int, mean_size: int
) -> np.ndarray:
    """Return the boundaries of groups whose sizes range from 2 to several times `mean_size`."""
    return np.r_[0, (1 + rng.geometric(1 / mean_size, group_count)).cumsum()]


def build_subject_mixture(rng: np.random.Generator, scale: float) -> None:
    """Each subject, whose rows are scattered, follows one of two regressions."""
    subjects = int(100 * scale)
    labels = pm.Data("labels", rng.integers(subjects, size=30 * subjects))
    X = pm.Data("X", rng.normal(size=(30 * subjects, 5)))
    y = pm.Data("y", rng.normal(size=30 * subjects))

    def compute_subject_logp(k: Tensor, beta: Tensor) -> Tensor:
        rows = pt.eq(labels, k)
        return pt.logsumexp(-((y[rows, None] - X[rows] @ beta) ** 2).sum(0) / 2)

    beta = pm.Normal("beta", shape=(5, 2))
    pm.Potential(
        "fit", scan(compute_subject_logp, pt.arange(subjects), None, beta).sum()
    )


def build_aftershocks(rng: np.random.Generator, scale: float) -> None:
    """Each event is excited by all earlier ones, by a power law."""
    n = int(800 * scale)
    t = pm.Data("t", rng.exponential(size=n).cumsum())

    def compute_event_logp(i: Tensor, base: Tensor, power: Tensor) -> Tensor:
        return pt.log(base + ((t[i] - t[:i] + 1) ** -power).sum())

    parameters = [pm.HalfNormal("base"), pm.HalfNormal("power")]
    pm.Potential("fit", scan(compute_event_logp, pt.arange(n), None, parameters).sum())


def build_proportional_hazards(rng: np.random.Generator, scale: float) -> None:
    """Cox's partial likelihood: each death against those still at risk."""
    n = int(1000 * scale)
    time = pm.Data("time", rng.exponential(size=n))
    deaths = pm.Data("deaths", np.flatnonzero(rng.random(n) < 0.6))
    risk = rng.normal(size=(n, 6)) @ pm.Normal("beta", shape=6)

    def compute_death_logp(i: Tensor, risk: Tensor) -> Tensor:
        return risk[i] - pt.logsumexp(risk[time >= time[i]])

    pm.Potential("fit", scan(compute_death_logp, deaths, None, risk).sum())


def build_choice_sets(rng: np.random.Generator, scale: float) -> None:
    """A conditional logit, in which each shopper sees another number of goods."""
    offsets = draw_group_offsets(rng, int(2000 * scale), 8)
    X = pm.Data("X", rng.normal(size=(offsets[-1], 8)))
    chosen, offsets = rng.integers(np.diff(offsets)), pm.Data("edges", offsets)

    def compute_choice_logp(
        a: Tensor, b: Tensor, choice: Tensor, beta: Tensor
    ) -> Tensor:
        return pt.special.log_softmax(X[a:b] @ beta)[choice]

    sequences = [offsets[:-1], offsets[1:], pm.Data("chosen", chosen)]
    pm.Potential(
        "fit", scan(compute_choice_logp, sequences, None, pm.Normal("b", shape=8)).sum()
    )


def build_rankings(rng: np.random.Generator, scale: float) -> None:
    """Plackett and Luce's model of contests with unequal numbers of competitors."""
    offsets = draw_group_offsets(rng, int(1000 * scale), 10)
    finishers = pm.Data("finishers", rng.integers(200, size=offsets[-1]))

    def compute_ranking_logp(a: Tensor, b: Tensor, skill: Tensor) -> Tensor:
        field = skill[finishers[a:b]]
        return (field - pt.log(pt.exp(field)[::-1].cumsum()[::-1])).sum()

    offsets, skill = pm.Data("edges", offsets), pm.Normal("skill", shape=200)
    pm.Potential(
        "fit",
        scan(compute_ranking_logp, [offsets[:-1], offsets[1:]], None, skill).sum(),
    )


def build_learning_curves(rng: np.random.Generator, scale: float) -> None:
    """Each subject updates a belief, over a different number of trials."""
    subjects = int(100 * scale)
    offsets = draw_group_offsets(rng, subjects, 40)
    rewards = pm.Data("rewards", rng.normal(size=offsets[-1]))

    def compute_subject_logp(a: Tensor, b: Tensor, rate: Tensor) -> Tensor:
        def update_belief(reward: Tensor, belief: Tensor, rate: Tensor) -> Tensor:
            return belief + rate * pt.tanh(reward - belief)

        beliefs = scan(update_belief, rewards[a:b], pt.zeros(()), rate)
        return -((rewards[a + 1 : b] - beliefs[:-1]) ** 2).sum()

    offsets, rates = pm.Data("edges", offsets), pm.Beta("rates", 2, 2, shape=subjects)
    pm.Potential(
        "fit", scan(compute_subject_logp, [offsets[:-1], offsets[1:], rates]).sum()
    )


def build_recaptures(rng: np.random.Generator, scale: float) -> None:
    """Each animal is known to be alive from its first capture to its last."""
    animals, years = int(2000 * scale), 30
    first, last = np.sort(rng.integers(years, size=(2, animals)), axis=0)
    seen = pm.Data("seen", rng.random((animals, years)) < 0.4)

    def compute_animal_logp(
        first: Tensor, last: Tensor, seen: Tensor, survival: Tensor, capture: Tensor
    ) -> Tensor:
        p = capture[first + 1 : last + 1]
        sightings = pt.switch(seen[first + 1 : last + 1], pt.log(p), pt.log1p(-p))
        return pt.log(survival[first:last]).sum() + sightings.sum()

    rates = [pm.Beta(name, 2, 2, shape=years) for name in ("survival", "capture")]
    sequences = [pm.Data("first", first), pm.Data("last", last), seen]
    pm.Potential("fit", scan(compute_animal_logp, sequences, None, rates).sum())


def build_carry_over(rng: np.random.Generator, scale: float) -> None:
    """Sales follow the campaigns of the last thirty days, which come at any time."""
    days = int(1000 * scale)
    starts = pm.Data("starts", np.sort(rng.uniform(0, days, days)))
    spend = pm.Data("spend", rng.gamma(2, size=days))

    def compute_sales(day: Tensor, decay: Tensor, saturation: Tensor) -> Tensor:
        recent = (starts <= day) & (starts > day - 30)
        return pt.tanh(saturation * (spend[recent] @ decay ** (day - starts[recent])))

    parameters = [pm.Beta("decay", 2, 2), pm.Beta("saturation", 1, 20)]
    mean = scan(compute_sales, pt.arange(days), None, parameters)
    pm.Normal("sales", mean, observed=rng.normal(size=days))


def build_doses(rng: np.random.Generator, scale: float) -> None:
    """A blood sample holds what is left of that patient's earlier doses."""
    patients = int(50 * scale)
    dosed = pm.Data("dosed", rng.integers(patients, size=20 * patients))
    dose_times = pm.Data("given", rng.uniform(0, 10, 20 * patients))
    sampled = pm.Data("sampled", rng.integers(patients, size=12 * patients))
    sample_times = pm.Data("drawn", rng.uniform(0, 10, 12 * patients))

    def compute_concentration(
        patient: Tensor, time: Tensor, clearance: Tensor, uptake: Tensor
    ) -> Tensor:
        ages = time - dose_times[pt.eq(dosed, patient) & (dose_times < time)]
        return (pt.exp(-clearance[patient] * ages) - pt.exp(-uptake * ages)).sum()

    rates = [pm.LogNormal("clearance", -1, shape=patients), pm.LogNormal("uptake")]
    levels = scan(compute_concentration, [sampled, sample_times], None, rates)
    pm.Normal("levels", levels, observed=rng.normal(size=12 * patients))


def build_growth_between_visits(rng: np.random.Generator, scale: float) -> None:
    """Each gap between two visits takes as many Euler steps as its length needs."""
    visits = int(200 * scale)

    def integrate_interval(duration: Tensor, size: Tensor, rate: Tensor) -> Tensor:
        def take_euler_step(size: Tensor, rate: Tensor, h: Tensor) -> Tensor:
            return size + h * rate * size * (1 - size / 50)

        n = pt.ceil(duration / 0.05).astype(int)
        return scan(take_euler_step, None, size, [rate, duration / n], n_steps=n)[-1]

    durations = pm.Data("durations", rng.uniform(0.1, 2, visits))
    sizes = scan(integrate_interval, durations, pt.ones(()), pm.Beta("rate", 1, 30))
    pm.Normal("sizes", sizes, 10, observed=rng.uniform(1, 50, visits))


MODELS = index_builders(
    build_subject_mixture,
    build_aftershocks,
    build_proportional_hazards,
    build_choice_sets,
    build_rankings,
    build_learning_curves,
    build_recaptures,
    build_carry_over,
    build_doses,
    build_growth_between_visits,
)
