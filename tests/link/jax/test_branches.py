"""`jax.grad` agrees with `pytensor.grad` where a `switch` discards non-finite elements."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.conditional import ifelse
from tests.link.jax.helpers import assert_same, compile_standalone, scan


POINT = np.array([-2.0, 0.0, 0.25, 4.0])
MISSING_DATA = np.array([np.nan, 1.0, np.inf, 2.0])


def build_sqrt(x):
    return pt.switch(x > 0, pt.sqrt(x), 0)


def compute_safe_sqrt(x):
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)


def build_loop(x):
    def compute_step(k, total, x):
        return total / 2 + pt.switch(x > k, pt.sqrt(x), 0)

    return scan(compute_step, pt.arange(3), pt.zeros_like(x), x)[-1]


# Each graph, and a JAX reference that never computes the discarded elements.
BRANCHES = {
    "sqrt": (build_sqrt, compute_safe_sqrt),
    "false branch": (
        lambda x: pt.switch(x <= 0, x, x * pt.log(x)),
        lambda x: jnp.where(x <= 0, x, x * jnp.log(jnp.where(x <= 0, 1, x))),
    ),
    "power": (
        lambda x: pt.switch(x > 0, x ** x[2], 0),
        lambda x: jnp.where(x > 0, jnp.where(x > 0, x, 1) ** x[2], 0),
    ),
    "condition on the branch": (
        lambda x: pt.switch(pt.isfinite(pt.log(x)), pt.log(x), 1),
        lambda x: jnp.where(x > 0, jnp.log(jnp.where(x > 0, x, 1)), 1),
    ),
    "shared by two": (
        lambda x: build_sqrt(x) * pt.switch(x > 1, pt.sqrt(x), 2),
        lambda x: compute_safe_sqrt(x) * jnp.where(x > 1, compute_safe_sqrt(x), 2),
    ),
    "missing data": (
        lambda x: pt.switch(np.isfinite(MISSING_DATA), MISSING_DATA * x, 0),
        lambda x: np.nan_to_num(MISSING_DATA, posinf=0) * x,
    ),
    "through an index": (
        lambda x: pt.switch(x[[3, 0, 3]] > 0, pt.sqrt(x)[[3, 0, 3]], 0),
        lambda x: compute_safe_sqrt(x)[np.array([3, 0, 3])],
    ),
    "through a sum": (
        lambda x: pt.switch(x > 0, pt.sqrt(x[:, None] * [1, 4]).sum(1), 0),
        lambda x: 3 * compute_safe_sqrt(x),
    ),
    "through a product": (
        lambda x: pt.switch(x > 0, (pt.sqrt(x)[:, None] * [1, 2, 3]).prod(1), 0),
        lambda x: 6 * compute_safe_sqrt(x) ** 3,
    ),
    "slice of run-time length": (
        lambda x: build_sqrt(x[: (x < 1).sum()]),
        lambda x: compute_safe_sqrt(x[:3]),
    ),
    "ifelse": (
        lambda x: ifelse(x[0] > 0, pt.sqrt(x[0]), x[3] ** 2),
        lambda x: x[3] ** 2,
    ),
    "in a loop": (
        build_loop,
        lambda x: compute_safe_sqrt(x) * sum((x > k) / 2 ** (2 - k) for k in range(3)),
    ),
    "after a loop": (
        lambda x: pt.switch(
            x > 0, scan(lambda y: pt.sqrt(y), None, x, n_steps=2)[-1], 0
        ),
        lambda x: compute_safe_sqrt(compute_safe_sqrt(x)),
    ),
}


def compile_cost(build):
    x = pt.tensor("x", shape=(4,))
    graph = compile_standalone([x], [build(x).sum()])
    # The square root of 0.25 is 0.5, so one cotangent is 0 only by chance.
    return lambda x: (graph(x)[0] - 2.5) ** 2


def compute_derivatives(cost):
    def compute_all_orders(x):
        gradient = jax.grad(cost)
        return [
            cost(x),
            jax.vmap(gradient)(jnp.stack([x, 2 * x])),
            jax.jacfwd(gradient)(x),
            jax.jacrev(gradient)(x),
        ]

    return [np.asarray(x) for x in jax.jit(compute_all_orders)(POINT)]


FAST_CASES = "sqrt", "power", "missing data", "slice of run-time length", "in a loop"


@pytest.mark.parametrize(
    "build, reference",
    [
        pytest.param(
            *pair, id=name, marks=() if name in FAST_CASES else pytest.mark.slow
        )
        for name, pair in BRANCHES.items()
    ],
)
def test_derivatives_ignore_discarded_elements(build, reference):
    expected = compute_derivatives(lambda x: (reference(x).sum() - 2.5) ** 2)
    assert all(np.isfinite(x).all() for x in expected)
    assert_same(compute_derivatives(compile_cost(build)), expected)


def test_derivative_of_selected_element_stays_nonfinite():
    x = pt.dvector("x")
    graph = compile_standalone([x], [pt.switch(x < 1, pt.sqrt(x), 0).sum()])
    actual = jax.grad(lambda x: graph(x)[0])(POINT)
    np.testing.assert_array_equal(actual, [np.nan, np.inf, 1, 0])


def test_graph_without_switch_has_no_masked_product():
    x = pt.dvector("x")
    graph = compile_standalone([x], [(pt.sqrt(x) * pt.log(x)).sum()])
    jaxpr = jax.make_jaxpr(jax.grad(lambda x: graph(x)[0]))(POINT)
    assert "multiply_no_nan" not in str(jaxpr) and "select" not in str(jaxpr)


@pytest.mark.parametrize(
    "build",
    [
        abs,
        lambda x: pt.maximum(x, 0),
        lambda x: pt.minimum(0.25, x),
        lambda x: pt.maximum(x, x[1]),
        lambda x: pt.clip(x, 0, 4),
    ],
)
def test_subgradient_agrees_with_pytensor_grad(build):
    x = pt.dvector("x")
    cost = build(x) @ np.arange(1.0, 5)
    graph = compile_standalone([x], [cost])
    expected = pytensor.function([x], pt.grad(cost, x), mode="FAST_COMPILE")(POINT)
    assert_same([jax.jit(jax.grad(lambda x: graph(x)[0]))(POINT)], [expected])


def test_switch_in_loop_saves_no_extra_residuals():
    x = pt.tensor("x", shape=(50, 40))

    def measure_temp_bytes(select):
        states = scan(lambda row, h: select(h, pt.exp(row - h)), x, pt.zeros(40))
        graph = compile_standalone([x], [states[-1].sum()])
        gradient = jax.jit(jax.grad(lambda x: graph(x)[0])).lower(np.ones((50, 40)))
        return gradient.compile().memory_analysis().temp_size_in_bytes

    bytes_with_switch = measure_temp_bytes(lambda h, new: pt.switch(h[0] < 9, new, 0))
    assert bytes_with_switch < measure_temp_bytes(lambda h, new: new) + 50 * 40 * 8 / 2


def test_padding_of_vectorized_loop_gets_no_gradient():
    x, stops = pt.tensor("x", shape=(4,)), np.arange(40) % 3 + 1
    terms = scan(lambda k, x: pt.sqrt(x[:k] + k).sum(), pt.as_tensor(stops), None, x)
    graph = compile_standalone([x], [terms.sum()])
    # The square root of an element is NaN only in iterations whose slice excludes it.
    point = np.array([0.0, -1, -2, -9])
    expected = pytensor.function([x], pt.grad(terms.sum(), x), mode="FAST_COMPILE")(
        point
    )
    assert_same(jax.jit(jax.grad(lambda x: graph(x)[0]))(point), expected)
