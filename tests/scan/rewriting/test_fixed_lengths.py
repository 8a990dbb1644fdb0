"""Masks and counts that depend only on constant sequences are precomputed."""

import jax
import numpy as np
import pytest

import pytensor.tensor as pt
from pytensor.scan.rewriting import fixed_lengths
from tests.link.jax.helpers import compile_standalone, get_program
from tests.reference import assert_same, compare_with_reference, compile_function, scan


pytestmark = pytest.mark.usefixtures("quick_compilation")


rng = np.random.default_rng(0)
LABELS = rng.permutation(np.repeat([0, 1, 3, 4], [5, 200, 2, 93]))
TIMES = np.arange(300) ** 1.1
N = len(LABELS)


def build_scattered_groups(x):
    step = lambda k: pt.log1p(pt.exp(x[pt.eq(LABELS, k)]).sum())
    return scan(step, pt.arange(5)), 200


def build_sorted_groups(x):
    rows = lambda k: pt.eq(np.sort(LABELS), k).nonzero()[0]
    return scan(lambda k: x[rows(k)].cumsum().sum(), pt.arange(2, 5)), 93


def build_windows(x):
    def multiply_recent(now):
        recent = (now > TIMES) & (now - 5 < TIMES)
        return pt.outer(x, x[:2]).T[:, recent].prod()

    return scan(multiply_recent, pt.as_tensor(TIMES)), 4


def build_updates(x):
    step = lambda k, y: y[pt.eq(LABELS, k)].set(y[pt.eq(LABELS, k)].cumsum())
    return scan(step, pt.arange(2, 5), x)[-1], 93


def build_rounded_trip_count(x):
    def integrate_interval(duration, level):
        n = pt.ceil(duration / 0.1).astype(int)
        return scan(lambda c: c - x[0] * pt.tanh(c) / n, None, level, n_steps=n).mean()

    return scan(integrate_interval, pt.as_tensor([0.5, 1.25, 0.8]), x[1]), 1 + 13


@pytest.mark.parametrize(
    "build",
    [
        build_scattered_groups,
        build_sorted_groups,
        build_windows,
        build_updates,
        build_rounded_trip_count,
    ],
)
def test_capacity_equals_maximum_length(build):
    x, data = pt.dvector("x"), rng.normal(size=N)
    out, max_length = build(x)
    cost = pt.sin(out).sum()
    fn = compare_with_reference([x], [out], [data])
    requests = get_program(fn, data).trace_info.requests
    assert max(request.choice.capacity for request in requests) == max_length

    expected = compare_with_reference([x], pt.grad(cost, x), [data])(data)
    standalone = compile_standalone([x], [cost])
    assert_same(jax.jit(jax.grad(lambda x: standalone(x)[0]))(data), expected)


@pytest.mark.parametrize("build", [build_scattered_groups, build_windows])
def test_mask_of_wrong_length_raises(build):
    x = pt.dvector("x")
    with pytest.raises(IndexError, match="boolean index did not match"):
        compile_function([x], build(x)[0])(np.ones(N + 1))


def test_failing_iteration_raises_only_if_reached():
    x, n = pt.dvector("x"), pt.lscalar("n")
    step = lambda k: x[pt.as_tensor(TIMES)[k] > TIMES].cumsum().sum()
    out = scan(step, pt.as_tensor([3, 7, N]), n_steps=n)
    fn = compare_with_reference([x, n], out, [np.ones(N), 2])
    with pytest.raises(IndexError):
        fn(np.ones(N), 3)


@pytest.mark.parametrize("limit", ["MAX_WORK", "MAX_INDICES"])
def test_mask_is_kept_when_limit_is_exceeded(limit, monkeypatch):
    monkeypatch.setattr(fixed_lengths, limit, 100)
    x = pt.dvector("x")
    fn = compare_with_reference([x], build_scattered_groups(x)[0], [np.ones(N)])
    [op] = [node.op for node in fn.maker.fgraph.toposort() if hasattr(node.op, "info")]
    assert op.info.n_seqs == 1
