"""Slices with run-time bounds, outside loops."""

import numpy as np
import pymc as pm

import pytensor
import pytensor.tensor as pt
from tests.cases.common import (
    append_gradients,
    make_int_scalar,
    make_logp_case,
    make_rng,
)


def build_minibatch_from_shared_data():
    """Rows i*b:(i+1)*b of a shared table; the last batch is short."""
    table = pytensor.shared(make_rng().normal(size=(14, 3)), name="table")
    i = pt.lscalar("i")
    return (
        [i],
        [table[i * 4 : (i + 1) * 4]],
        [(make_int_scalar(k),) for k in (0, 2, 1, 3)],
    )


def build_fixed_window_at_runtime_start():
    """x[i:i+4] and a gradient through it, including clipped and negative starts."""
    x, i = pt.dvector("x"), pt.lscalar("i")
    window = x[i : i + 4]
    v = make_rng().normal(size=10)
    outputs = [window, pt.grad((window**2).sum(), x)]
    return [x, i], outputs, [(v, make_int_scalar(k)) for k in (0, 5, 8, -6, -2)]


def build_sum_of_first_k():
    """Sum of a prefix whose length is given at call time."""
    x, k = pt.dvector("x"), pt.lscalar("k")
    v = make_rng().normal(size=6)
    return [x, k], [x[:k].sum()], [(v, make_int_scalar(n)) for n in (2, 0, 9, -1)]


def _make_sgd_case(row_count, batch_size):
    rng = make_rng(0)
    data = pytensor.shared(rng.normal(size=(row_count, 4)), name="data")
    labels = pytensor.shared(
        rng.integers(0, 3, row_count).astype("float64"), name="labels"
    )
    i, W, b = pt.lscalar("i"), pt.matrix("W"), pt.vector("b")
    x = data[i * batch_size : (i + 1) * batch_size]
    y = pt.cast(labels, "int32")[i * batch_size : (i + 1) * batch_size]
    p = pt.special.softmax(x @ W + b, axis=-1)
    cost = -pt.mean(pt.log(p)[pt.arange(y.shape[0]), y])
    errors = pt.mean(pt.neq(pt.argmax(p, axis=1), y))
    calls = [
        (k, rng.normal(size=(4, 3)), rng.normal(size=3))
        for k in range(-(-row_count // batch_size))
    ]
    return [i, W, b], [*append_gradients(cost, [W, b]), errors], calls


def build_sgd_even_batches():
    """Theano-tutorial logistic regression on data[i*b:(i+1)*b], all batches full."""
    return _make_sgd_case(15, 5)


def build_sgd_short_last_batch():
    """The same with 13 rows in batches of 5: the last mean divides by 3."""
    return _make_sgd_case(13, 5)


def build_sgd_shuffled_predict():
    """data[perm[i*b:(i+1)*b]] with per-row predictions as a run-time-length output."""
    rng = make_rng(2)
    X, perm = (
        pytensor.shared(rng.normal(size=(13, 4))),
        pytensor.shared(rng.permutation(13)),
    )
    i, w = pt.lscalar("i"), pt.vector("w")
    out = pt.sigmoid(X[perm[i * 5 : (i + 1) * 5]] @ w)
    return [i, w], append_gradients(out, [w]), [(k, rng.normal(size=4)) for k in (0, 2)]


def build_fetch_range():
    """Fetch data[lo:hi] of a 4-d shared array, the value of an update."""
    data = pytensor.shared(make_rng(3).normal(size=(9, 1, 2, 2)))
    lo, hi = pt.iscalar("lo"), pt.iscalar("hi")
    return [lo, hi], [data[lo:hi]], [(0, 4), (4, 8), (8, 12), (3, 3)]


def build_shape_only_half():
    """x[:x.shape[0]//2]: the bound depends on shapes only."""
    x = pt.vector("x")
    return (
        [x],
        append_gradients(x[: x.shape[0] // 2], [x]),
        [(make_rng(n).normal(size=n),) for n in (6, 9)],
    )


def build_shape_only_like():
    """x[:y.shape[0]] * y: the bound is another input's shape."""
    x, y = pt.vectors("x", "y")
    return (
        [x, y],
        append_gradients(x[: y.shape[0]] * y, [x]),
        [(make_rng(n).normal(size=9), make_rng(0).normal(size=n)) for n in (6, 9)],
    )


def build_shape_only_arange():
    """arange(x.shape[0] - 1): arithmetic on a shape."""
    x = pt.vector("x")
    return (
        [x],
        append_gradients(pt.arange(x.shape[0] - 1) * x[1:], [x]),
        [(make_rng(n).normal(size=n),) for n in (6, 9)],
    )


def build_shape_only_concat_grad():
    """Gradient of concatenate of two vectors of unknown static length."""
    x, y = pt.vectors("x", "y")
    return (
        [x, y],
        append_gradients(pt.concatenate([x, y]).cumsum(), [x, y]),
        [(make_rng(n).normal(size=n), make_rng(0).normal(size=2)) for n in (6, 3)],
    )


def build_gradient_of_unsized_concatenate():
    """Gradient through a join of unsized vectors, which needs a run-time Split."""
    a, b = pt.dvectors("a", "b")
    cost = (pt.concatenate([a, b]).cumsum() ** 2).sum()
    calls = [(make_rng().normal(size=n), np.ones(2)) for n in (1, 3, 4)]
    return [a, b], pt.grad(cost, [a, b]), calls


def build_attention_over_cache_prefix():
    """Softmax attention over the first n rows of a fixed-size cache."""
    cache, query, n = pt.dmatrix("cache"), pt.dvector("query"), pt.lscalar("n")
    prefix = cache[:n]
    rng = make_rng()
    c, q = rng.normal(size=(7, 3)), rng.normal(size=3)
    out = pt.special.softmax(prefix @ query, axis=0) @ prefix
    return [cache, query, n], [out], [(c, q, make_int_scalar(k)) for k in (1, 4, 7)]


def build_pm_changepoint_slices():
    """Poisson change point, one Potential on y[:tau] and one on y[tau:]."""
    y = pt.as_tensor(make_rng(0).poisson(3, 12))
    with pm.Model() as m:
        tau = pm.DiscreteUniform("tau", 0, 12)
        lam = pm.Exponential("lam", 1, shape=2)
        pm.Potential("early", pm.logp(pm.Poisson.dist(lam[0]), y[:tau]).sum())
        pm.Potential("late", pm.logp(pm.Poisson.dist(lam[1]), y[tau:]).sum())
    return make_logp_case(m, [{"tau": k} for k in (4, 0, 12)])


def build_pm_changepoint_set():
    """Change point as mu[tau:] = level + slope * t[tau:]."""
    with pm.Model() as m:
        tau = pm.DiscreteUniform("tau", 0, 12)
        a = pm.Normal("a", shape=3)
        mu = pt.full((12,), a[0])[tau:].set(a[1] + a[2] * pt.arange(12)[tau:])
        pm.Normal("y", mu, 1, observed=make_rng(0).normal(size=12))
    return make_logp_case(m, [{"tau": k} for k in (4, 0, 12)])
