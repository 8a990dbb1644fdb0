"""States that change shape between iterations, in JAX mode."""

from functools import reduce
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytensor.tensor as pt
from pytensor.scan import until
from pytensor.scan.state_lengths import find_changing_axes
from pytensor.typed_list import TypedListType, make_list, shared_list
from tests.link.jax.helpers import compile_standalone, record_compilations
from tests.reference import assert_same, compile_function, scan


pytestmark = pytest.mark.usefixtures("quick_compilation")


VECTOR = np.array([0.3, -1.2, 0.8, 2.0, -0.4, 1.1])
STEPS = {
    "shrinks": lambda xp, v: xp.sin(v[1:]) * v[:-1],
    "grows": lambda xp, v: xp.concatenate([xp.tanh(v), v[:2] * v[-1]]),
    "is filtered": lambda xp, v: 1.5 * v[v > v.min()],
}


def compute_cost(xp, final_state):
    return xp.cos(final_state).mean()


@pytest.mark.parametrize("step", STEPS.values(), ids=list(STEPS))
def test_gradient_matches_unrolled_loop(step):
    x, n = pt.dvector(), pt.lscalar()
    total = compute_cost(pt, scan(lambda v: step(pt, v), None, x, n_steps=n)[-1])
    f = compile_function([x, n], [total, pt.grad(total, x)])
    unrolled = lambda v: compute_cost(jnp, step(jnp, step(jnp, step(jnp, v))))
    assert_same(f(VECTOR, 3), jax.value_and_grad(unrolled)(VECTOR))


@pytest.mark.slow
def test_gradient_of_while_loop_with_other_outputs():
    x, w = pt.dvector(), pt.dscalar()

    def shrink_state(v, w):
        return [w * v[1:], v.sum()], until(v.shape[0] < 5)

    states, sums = scan(shrink_state, None, [x, None], [w], n_steps=50)
    total = states[-1].mean() + sums.sum()

    def compute_unrolled_cost(v, w):
        return (w**3 * v[3:]).mean() + sum(w**k * v[k:].sum() for k in range(3))

    actual = compile_function([x, w], pt.grad(total, [x, w]))(VECTOR, 0.7)
    assert_same(actual, jax.grad(compute_unrolled_cost, (0, 1))(VECTOR, 0.7))


def test_shape_inference_distinguishes_final_from_initial_shape():
    x, W = pt.dvector(), pt.dmatrix()
    once = scan(lambda v, W: v.sum() * W[0], None, x, [W], n_steps=2)[-1]
    inner = lambda u: scan(lambda v: v[1:], None, u, n_steps=2)[-1]
    nested = scan(inner, [W])
    f = compile_function(
        [x, W], [once.shape[0], once.mean(), nested.shape, nested.mean()]
    )
    actual = f(VECTOR, np.ones((2, 5)))
    assert_same(actual, [np.int64(5), 5 * VECTOR.sum(), np.array([2, 3]), 1.0])


@pytest.mark.parametrize(
    "step",
    [
        lambda u, h, W: pt.tanh(h @ W + u),
        lambda u, h, W: pt.concatenate([u, h[:-3]]),
        lambda u, h, W: pt.concatenate([h[2:4], h[:2]]),
        lambda u, h, W: (h @ W)[3 * h.shape[0] :],
    ],
)
def test_find_changing_axes_ignores_fixed_shape_states(step):
    rows = scan(step, [pt.dmatrix()], pt.dvector(), [pt.dmatrix()])
    node = rows.owner.inputs[0].owner
    assert not find_changing_axes(node.op, node.inputs)


def build_chain_cost(first, matrices):
    step = lambda k, v, matrices: pt.tanh(v @ matrices[k])
    return compute_cost(
        pt, scan(step, pt.arange(matrices.length()), first, [matrices])[-1]
    )


def compute_unrolled_cost(first, matrices):
    return compute_cost(jnp, reduce(lambda v, m: jnp.tanh(v @ m), matrices, first))


def make_matrices(sizes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=(m, n)) / m**0.5 for m, n in pairwise(sizes)]


def test_chain_gradient_for_list_argument():
    first, matrices = pt.dvector(), TypedListType(pt.dmatrix)()
    f = compile_function(
        [first, matrices], pt.grad(build_chain_cost(first, matrices), [first, matrices])
    )
    values = VECTOR, make_matrices([6, 2, 20, 1, 8, 3])
    assert_same(f(*values), jax.jit(jax.grad(compute_unrolled_cost, (0, 1)))(*values))


@pytest.mark.slow
def test_chain_gradient_in_standalone_lowering():
    first, tensors = pt.dvector(), pt.dmatrices(3)
    total = build_chain_cost(first, make_list(tensors))
    f = compile_standalone([first, *tensors], [total, *pt.grad(total, tensors)])
    values = make_matrices([6, 2, 20, 3])
    expected = jax.jit(jax.grad(compute_unrolled_cost, 1))(VECTOR, values)
    differentiate = jax.grad(
        lambda values: ((out := f(VECTOR, *values))[0], out[1:]), has_aux=True
    )
    assert_same(jax.jit(differentiate)(values), [expected, expected])


@pytest.mark.slow
def test_shared_chain_training_compiles_once():
    values = make_matrices([6, 200, 200, 5] * 4)
    matrices, first = shared_list(values), pt.dvector()
    gradient = pt.grad(build_chain_cost(first, matrices), matrices)
    f = compile_function([first], [], updates={matrices: matrices - 0.5 * gradient})
    with record_compilations() as compilations:
        f(VECTOR), f(VECTOR), f(VECTOR)
    assert len(compilations) == 1
    compute_gradient = jax.jit(jax.grad(compute_unrolled_cost, 1))
    for _ in range(3):
        values = [
            m - 0.5 * np.asarray(g)
            for m, g in zip(values, compute_gradient(VECTOR, values))
        ]
    assert_same(matrices.get_value(), values)


@pytest.mark.slow
def test_gradient_inside_another_loop():
    X, step = pt.dmatrix(), STEPS["shrinks"]
    compute_row_cost = lambda row: compute_cost(
        pt, scan(lambda v: step(pt, v), None, row, n_steps=2)[-1]
    )
    actual = compile_function([X], pt.grad(scan(compute_row_cost, [X]).sum(), X))(
        value := VECTOR.reshape(2, 3)
    )
    compute_gradient = jax.grad(lambda v: compute_cost(jnp, step(jnp, step(jnp, v))))
    assert_same(actual, jax.jit(jax.vmap(compute_gradient))(value))
