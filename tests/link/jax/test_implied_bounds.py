"""Lengths that are bounded through floats, or by their use, need no `specify_range`."""

import jax
import numpy as np
import pytest

import pytensor.tensor as pt
from pytensor.conditional import ifelse
from pytensor.link.jax.core.padded import Padded
from tests.link.jax.helpers import (
    REFERENCE,
    assert_same,
    compile_function,
    compile_standalone,
    scan,
)


pytestmark = pytest.mark.usefixtures("quick_compilation")


Y = pt.constant(np.arange(1.0, 10) ** 2)
FLOATS = [-np.inf, -1e30, -3.5, -1e-320, 0, 0.3, 1, 2.5, 7, 1e30, np.inf, np.nan]

# Each size, and its maximum.
SIZES = {
    "clip": (lambda x: pt.clip(pt.ceil(3 * x), 1, 30), 30),
    "minimum": (lambda x: pt.minimum(pt.round(x), 12), 12),
    "switch": (lambda x: pt.switch(x > 5.5, 5.5, x), 5),
    "switch, reversed": (lambda x: pt.switch(pt.ge(5.5, x), x, 2), 5),
    "sigmoid": (lambda x: pt.floor(20 * pt.sigmoid(x)), 20),
    "quotient": (lambda x: 9 / (1 + x**2), 9),
    "power": (lambda x: 2 ** pt.clip(x, 0, 3), 8),
    "root": (lambda x: pt.sqrt(pt.minimum(x, 50)), 7),
    "remainder": (lambda x: x % 4.5, 4),
    "floor division": (lambda x: pt.clip(x, 0, 7) // 0.5, 14),
    "sine": (lambda x: 5 + 5 * pt.sin(x), 10),
    "narrowed": (lambda x: pt.clip(x, 0, 6).astype("float32") * 2, 12),
    "element": (lambda x: pt.tanh(x * Y)[3] * 6, 6),
    "softmax": (lambda x: pt.round(pt.special.softmax(x * Y)[3] * 6), 6),
    "sum": (lambda x: pt.sigmoid(x * Y).sum(), 9),
    "maximum": (lambda x: pt.minimum(x * Y, 11).max(), 11),
    "known table": (lambda x: Y[(x > 0) * 3] / 10, 8),
    "integers": (lambda x: pt.ceil((x < Y).sum() / 2), 5),
}


@pytest.mark.parametrize("size, maximum", SIZES.values(), ids=SIZES)
def test_bound_propagates_through_float_ops(size, maximum, monkeypatch):
    capacities = []
    x = pt.dscalar("x")
    n = size(x).astype(int)
    graph = compile_standalone([x], [n, (pt.arange(n) * 0.5).sum()])
    post_init = Padded.__post_init__

    def record_capacities(self):
        post_init(self)
        capacities.extend(self.capacities[axis] for axis in self.padded_axes)

    monkeypatch.setattr(Padded, "__post_init__", record_capacities)
    ns, sums = jax.jit(jax.vmap(graph))(np.array(FLOATS))
    assert max(capacities) == maximum
    assert sums.tolist() == [np.arange(n.clip(0)).sum() / 2 for n in np.asarray(ns)]


def test_float_arange_is_bounded():
    x = pt.dscalar("x")
    total = pt.arange(0.5, pt.clip(x, 0, 4), 0.25).sum()
    fn = jax.jit(compile_standalone([x], [total]))
    for value in (-1.0, 1.3, 9.0):
        assert fn(value)[0] == np.arange(0.5, np.clip(value, 0, 4), 0.25).sum()


def build_step_function(*sizes):
    return pt.concatenate([pt.full((n,), k + 1.0) for k, n in enumerate(sizes)])


def build_loop(k):
    return scan(
        lambda j, k: build_step_function(k - j, 9 - k + j) @ Y, pt.arange(3), None, k
    )


# Each graph, with its maximum valid `k` and its minimum invalid one. 3 is always valid.
USES = {
    "sizes that add up": (lambda k: build_step_function(k, 9 - k), 9, 10),
    "three sizes": (lambda k: build_step_function(k, k // 2, 9 - k - k // 2) @ Y, 6, 7),
    "with an operand": (lambda k: build_step_function(k, abs(9 - k)) * Y, 9, 10),
    "as long as a slice": (lambda k: Y[:k] @ 0.5 ** pt.arange(k), 9, 10),
    "written to a slice": (lambda k: Y[2 : 2 + k].set(pt.arange(k) / 2), 7, 8),
    "indices": (lambda k: Y[2 * pt.arange(k)].sum(), 5, 6),
    "lags": (lambda k: Y[4 - pt.arange(k)].sum(), 14, 15),
    "in a loop": (build_loop, 9, 10),
}


@pytest.mark.parametrize("build, maximum, too_large", USES.values(), ids=USES)
def test_use_of_length_implies_bound(build, maximum, too_large):
    k = pt.lscalar("k")
    out = build(k)
    fn, reference = (
        jax.jit(compile_standalone([k], [out])),
        compile_function([k], [out], REFERENCE),
    )
    for value in (3, maximum):
        assert_same(fn(value), reference(value))
    with pytest.raises((ValueError, IndexError, MemoryError)) as expected:
        reference(too_large)
    # Upstream's Scan reports a failed allocation as a `MemoryError`.
    name = expected.typename.replace("Memory", "Value")
    with pytest.raises(Exception, match=f"(?s){name}.*Raised by .*tests"):
        jax.block_until_ready(fn(too_large))


@pytest.mark.parametrize(
    "use",
    [
        lambda k, x: pt.switch(x < 9, Y[x.astype(int)], 0).sum(),
        lambda k, x: ifelse(k < 5, x @ Y[:k], x.max()),
    ],
    ids=["discarded", "in a branch"],
)
def test_conditional_use_implies_no_bound(use):
    k = pt.lscalar("k")
    with pytest.raises(NotImplementedError, match="Nothing bounds"):
        jax.jit(compile_standalone([k], [use(k, pt.arange(k) * 1.0)]))(3)
