"""Helpers for the case files."""

from typing import NamedTuple

import numpy as np

import pytensor.tensor as pt
from tests.reference import scan  # noqa: F401


def make_rng(seed=20):
    return np.random.default_rng(seed)


def make_int_vector(*values):
    return np.array(values, dtype="int64")


def make_int_scalar(value):
    return np.array(value, dtype="int64")


def append_gradients(out, wrt):
    """Return `out` and the gradients of ``sum(sin(out))``, or of `out` if it is a scalar."""
    cost = out if out.ndim == 0 else pt.sin(out).sum()
    return [out, *pt.grad(cost, wrt)]


def make_positive_definite(seed, n):
    a = make_rng(seed).normal(size=(n, n))
    return a @ a.T + n * np.eye(n)


class ModelCase(NamedTuple):
    """A case that is also run by the standalone lowering, as in PyMC's samplers."""

    inputs: list
    outputs: list
    calls: list


def make_logp_case(model, discrete_values=({}, {})):
    """Return the logp and gradient of `model`, with one call per dict in `discrete_values`."""
    inputs = model.value_vars
    point = model.initial_point(random_seed=0)
    calls = []
    for seed, discrete in enumerate(discrete_values):
        rng = make_rng(seed)
        calls.append(
            tuple(
                np.asarray(discrete[v.name], v.dtype)
                if v.name in discrete
                else np.asarray(
                    point[v.name] + 0.1 * rng.normal(size=point[v.name].shape)
                )
                for v in inputs
            )
        )
    return ModelCase(
        inputs, append_gradients(model.logp(), model.continuous_value_vars), calls
    )
