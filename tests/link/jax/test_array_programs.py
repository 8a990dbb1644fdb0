"""Plans for the loops of stencils, convolutional layers and tables."""

import jax
import numpy as np
import pytest

import pytensor.tensor as pt
from pytensor.link.jax.cost_model import costs
from tests.link.jax.helpers import compile_standalone, trace_parts
from tests.link.jax.lowerings import count_transformations
from tests.reference import assert_same, compare_with_reference, compile_function, scan


def draw_normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def run_loop(counter, body, state):
    return scan(body, counter, state)[-1]


def test_stencil_is_written_by_select(monkeypatch):
    monkeypatch.setattr(costs, "get_device_costs", lambda: costs.CPU)

    def diffuse_heat(t, u):
        u = u[1:-1, 1:].set(pt.sin(u[:-2, 1:] + u[2:, :-1]))
        return u[:, :-1].inc(u[:, 1:] * u[::-1, 1:] / 9)

    u, value = pt.dmatrix("u"), draw_normal(30, 50)
    output = run_loop(pt.arange(3), diffuse_heat, u)
    [part] = trace_parts(compare_with_reference([u], output, [value]), value)
    assert "dynamic_update_slice" not in str(part.jaxpr)

    loss = compile_standalone([u], [output.sum()])
    expected = compile_function([u], pt.grad(output.sum(), u))(value)
    assert_same(jax.grad(lambda x: loss(x)[0])(value), np.asarray(expected))


@pytest.mark.parametrize("width, dtype", [(1, "float64"), (3, "float32")])
def test_layer_with_unit_kernel_or_mixed_dtypes_is_contracted(width, dtype):
    signal, weights = pt.dtensor3("signal"), pt.tensor3("weights", dtype=dtype)
    values = draw_normal(8, 100, 16), draw_normal(width, 16, 32).astype(dtype)
    count = 101 - width

    def fill_position(t, y):
        return y[:, t].set((signal[:, t : t + width, :, None] * weights).sum((1, 2)))

    output = run_loop(pt.arange(count), fill_position, pt.zeros((8, count, 32)))
    with count_transformations() as applied:
        actual = compile_function([signal, weights], output)(*values)
    assert applied["contraction"]
    terms = (values[0][:, k : k + count] @ values[1][k] for k in range(width))
    assert_same(actual, sum(terms))


def test_table_of_zeros_with_symbolic_trip_count_is_reordered():
    x, value = pt.dmatrix("x"), draw_normal(150, 150)

    def fill_row(i, table):
        fill_cell = lambda j, table: table[i, j].set(table[i - 1, j] + x[i] @ x[j])
        return run_loop(pt.arange(x.shape[0]), fill_cell, table)

    output = run_loop(pt.arange(1, x.shape[0]), fill_row, pt.zeros_like(x))
    with count_transformations() as applied:
        fn = compile_function([x], output)
        actual = fn(value)
    assert applied["vectorization"]
    [loop] = [
        node.op for node in fn.maker.fgraph.apply_nodes if hasattr(node.op, "info")
    ]
    assert loop.info.n_untraced_sit_sot == 1
    assert_same(actual[1:], (value @ value.T)[1:].cumsum(0))
    assert_same(fn(value[:1, :1]), np.zeros((1, 1)))
