"""Under `jax.grad`, an increment in a loop costs the size of its slice."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytensor.tensor as pt
from tests.fuzz.imperative.counts import count_execution
from tests.link.jax.helpers import compile_standalone
from tests.reference import assert_same, scan


SIZE = 96
INDICES = {
    "element": lambda i: (i, -1),
    "row": lambda i: i,
    "column": lambda i: (slice(None), i),
    "prefix": lambda i: (i, slice(i)),
    "suffix": lambda i: (slice(i, None), i),
}


@pytest.mark.parametrize("make_index", INDICES.values(), ids=list(INDICES))
def test_increment_gradient_does_not_touch_whole_state(make_index, quick_compilation):
    def update_state(i, s, X):
        return pt.tanh(s + i / SIZE), X[make_index(i)].inc(s)

    X, start = pt.dmatrix(), pt.dscalar()
    last = scan(update_state, pt.arange(SIZE), [start, X])[1][-1]
    function = compile_standalone([start, X], [(last**2).sum()])
    gradient = jax.grad(lambda *point: function(*point)[0], (0, 1))
    point = 0.3, np.random.default_rng(0).normal(size=(SIZE, SIZE))

    states, derivatives, s, derivative = point[1].copy(), np.zeros((SIZE, SIZE)), 0.3, 1
    for i in range(SIZE):
        states[make_index(i)] += s
        derivatives[make_index(i)] += derivative
        s = np.tanh(s + i / SIZE)
        derivative *= 1 - s**2
    assert_same(gradient(*point), (2 * (states * derivatives).sum(), 2 * states))
    assert count_execution(gradient, [*map(jnp.asarray, point)]).work < SIZE**3 / 2
