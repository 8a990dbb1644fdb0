"""A masked update or sum of a function of the selected elements is a select."""

import jax
import numpy as np
import pytest

import pytensor.tensor as pt
from tests.link.jax.helpers import (
    REFERENCE,
    assert_same,
    compare_with_reference,
    compile_function,
    compile_standalone,
    get_program,
    scan,
)


x, y, v, a = pt.dmatrix("x"), pt.dmatrix("y"), pt.dvector("v"), pt.dscalar("a")
X, Y = np.random.default_rng(0).normal(size=(2, 6, 3))
V = np.array([2.0, -1.0, 0.0, 0.5, -3.0, 4.0])
mask, rows, columns = x > 0, v > 0, x[0] > 0
indices = mask.nonzero()

# Most functions are undefined at the elements that are not selected.
SELECTS = {
    "set": x[mask].set(pt.sqrt(x[mask]) * a + y[mask]),
    "inc": y[mask].inc(a * pt.log(x[mask])),
    "mask spelled twice": x[x > 0].set(x[pt.lt(0, x)] ** -1.5),
    "nonzero": y[indices].set(pt.log(x[indices]) / a),
    "rows": x[rows].set(y[rows] / pt.sqrt(v[rows])[:, None] + a),
    "reduced rows": x[rows].set(x[rows] / (y[rows] ** 2).sum(1, keepdims=True)),
    "constant row": x[rows].set(a * y[0]),
    "columns": y[:, columns].inc(pt.log(x[0][columns]) * y[:, columns]),
    "one column": x[rows, 1].set(pt.log(v[rows]) * y[rows, 2]),
    "sum": (a * pt.log(x[mask]) * y[mask]).sum(),
}


def count_compactions(fn, *args):
    return len(get_program(fn, *args).trace_info.requests)


@pytest.mark.parametrize("name", SELECTS)
def test_select_matches_reference_with_gradients(name):
    inputs, args, result = [x, y, v, a], (X, Y, V, 1.5), SELECTS[name]
    cost = pt.sin(result).sum()
    gradients = pt.grad(cost, inputs, disconnected_inputs="ignore")
    fn = compare_with_reference(inputs, [result, *gradients], args)
    assert count_compactions(compile_function(inputs, result), *args) == 0

    standalone = compile_standalone(inputs, [cost])
    differentiate = jax.jit(jax.grad(lambda args: standalone(*args)[0]))
    assert_same(differentiate(args), fn(*args)[1:])


def test_gradient_of_masked_update_needs_no_compaction():
    gradient = pt.grad(SELECTS["set"].sum(), [x, y, a])
    assert count_compactions(compile_function([x, y, a], gradient), X, Y, 1.5) == 0


def test_select_ignores_padding():
    n = pt.lscalar("n")
    selected = pt.isnan(v[:n]) | (v[:n] >= 0)
    result = v[:n][selected].set(pt.sqrt(v[:n][selected]) + v[::-1][:n][selected])
    compare_with_reference([v, n], [result], (V, 4), (V, 0), (V, 6))


@pytest.mark.parametrize(
    "result",
    [
        v[rows].set(v[rows].cumsum()),
        v[rows].set(v[rows][::-1]),
        v[rows].set(v[rows] - v[rows].mean()),
        v[rows].set(v[v <= 0] + 1),
        v[rows].set(2 ** v.astype("int64")[rows]),
    ],
    ids=["cumsum", "reversed", "mean", "other mask", "integer power"],
)
def test_update_that_is_not_elementwise_or_total_matches_reference(result):
    compare_with_reference([v], [result], (V,))


def test_boolean_index_of_other_shape_raises():
    fn = compile_function([x, y], x[mask].set(y[mask] + 1))
    with pytest.raises(IndexError, match="boolean index did not match"):
        fn(X, Y[:5])


def test_nonzero_indices_need_only_be_in_bounds():
    w = pt.dvector("w")
    [index] = rows.nonzero()
    result = w[index].inc(v[index] * w[index])
    calls = (V, np.arange(9.0)), (-V, np.arange(5.0))
    fn = compare_with_reference([v, w], [result], *calls)
    with pytest.raises(IndexError, match="out of bounds"):
        fn(V, np.arange(5.0))


def test_invalid_index_raises_at_unselected_element():
    index = pt.lvector("index")
    result = v[rows].set(pt.exp(v[index][rows]))
    for mode in (REFERENCE, "JAX"):
        with pytest.raises(IndexError):
            compile_function([v, index], result, mode)(V, [0, 9, 0, 0, 0, 0])


def test_loop_of_masked_increments_is_vectorized():
    add_below = lambda limit, total: total[v < limit].inc(pt.sin(v[v < limit] * limit))
    result = scan(add_below, pt.linspace(-3, 3, 40), pt.zeros_like(v))[-1]
    fn = compare_with_reference([v], [result], (V,))
    [loop] = get_program(fn, V).trace_info.loops
    assert "vectorized" in str(loop.plan)


def test_rows_of_one_label_are_compacted():
    is_member = pt.eq(v, a)
    update = x[is_member].set(pt.tanh(x[is_member]))
    fn = compare_with_reference([x, v, a], [update], (X, V, 0.5))
    assert count_compactions(fn, X, V, 0.5) > 0


@pytest.mark.parametrize("is_index", [True, False])
def test_masked_argmin_is_not_compacted(is_index):
    keys = pt.dvector("keys")
    items = rows.nonzero()[0] if is_index else (2 * v)[rows]
    result = items[keys[items if is_index else rows].argmin()]
    inf, nan = np.inf, np.nan
    key_values = (
        [3, -9, -9, 1, -9, 1],
        [inf, 0, 0, inf, 0, inf],
        [-inf, nan, 0, nan, 0, nan],
        [2, nan, 0, 3, 0, 1],
    )
    calls = [(sign * V, np.array(k, float)) for k in key_values for sign in (1, -1)]
    fn = compare_with_reference([v, keys], [result], *calls)
    assert count_compactions(fn, V, V) == 0
    with pytest.raises(ValueError, match="empty sequence"):
        fn(0 * V, V)
