from functools import partial

import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import NUMBA
from pytensor.scan import until
from pytensor.scan.op import Scan
from pytensor.scan.rewriting.ragged import is_ragged
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.subtensor import DynamicSubtensor
from pytensor.typed_list import TypedListType
from tests.tensor.helpers import (
    JAX_REWRITES,
    find_nodes,
    rewrite_and_compare,
    rewrite_for_jax,
)


scan = partial(pytensor.scan, return_updates=False)
y, A, steps = pt.dvector("y"), pt.dmatrix("A"), pt.lvector("steps")
RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    "body, ragged",
    [
        (lambda t: y[t - 3 : t].sum(), True),
        (lambda t: y[: t + 1].inc(1), True),
        (lambda t: pt.arange(t + 1).sum(), True),
        (lambda t: pt.ones(t + 1).cumsum()[-1], True),
        (lambda t: y[y > t + 1].prod(), True),
        (lambda t: scan(lambda k: y[k:].sum(), pt.arange(2) + t), True),
        (lambda t: y[t - 1] * 2, False),
        (lambda t: y[: y.shape[0] // 2].sum() * y[t - 1], False),
    ],
)
def test_push_out_skips_only_ragged_bodies(body, ragged):
    out = scan(body, steps)
    assert is_ragged(out.owner.op) == ragged
    fgraph = rewrite_and_compare([y, steps], [out], (np.arange(8.0), [3, 5, 4]))
    outer = next(node for node in fgraph.toposort() if isinstance(node.op, Scan))
    assert (outer.op.outer_seqs(outer.inputs) == [fgraph.inputs[1]]) == ragged


def test_other_modes_push_out_of_ragged_bodies():
    out = scan(lambda t: y[t - 3 : t].sum(), steps)
    [node] = find_nodes(rewrite_for_jax([y, steps], [out], NUMBA), Scan)
    assert node.op.info.n_seqs == 2


def test_gradient_preserves_slice_width():
    out = scan(lambda t: pt.sin(y[t - 3 : t]).prod(), steps)
    fgraph = rewrite_and_compare(
        [y, steps], [pt.grad(out.sum(), y)], (RNG.normal(size=8), [3, 8, 4])
    )
    node = find_nodes(fgraph, Scan)[-1]
    [window] = find_nodes(node.op.fgraph, DynamicSubtensor)
    _, start, stop = window.inputs
    assert stop in start.owner.inputs


def build_forward_substitution():
    def solve_row(i, x, total):
        row = (y[i] - A[i, :i] @ x[:i]) / A[i, i]
        return x[i].set(row), total * pt.cos(row)

    return scan(solve_row, pt.arange(y.shape[0]), [pt.zeros_like(y), y[0]])


SYSTEM = (RNG.normal(size=(4, 4)) + 4 * np.eye(4), RNG.normal(size=4))


def test_gradient_of_last_state_accesses_only_slices():
    xs, totals = build_forward_substitution()
    cost = pt.sin(xs[-1]).sum() + xs[-1, 1] * totals[-1]
    fgraph = rewrite_and_compare([A, y], pt.grad(cost, [A, y]), SYSTEM)
    backward = find_nodes(fgraph, Scan)[-1].op
    assert (backward.info.n_mit_mot, backward.info.n_sit_sot) == (0, 0)
    assert not find_nodes(backward.fgraph, Alloc)
    assert all(n.outputs[0].ndim < 2 for n in find_nodes(backward.fgraph, Elemwise))


def test_last_state_is_recognized_by_positive_index():
    states = scan(lambda k, x: x[k:].inc(pt.sin(x[:k]).sum()), pt.arange(3), y)
    trace = states.owner.inputs[0]
    for row, n_buffers in ((3, 0), (2, 1)):
        grad = pt.grad((trace[row] ** 2).sum(), y)
        fgraph = rewrite_and_compare([y], [grad], SYSTEM[1:])
        assert find_nodes(fgraph, Scan)[-1].op.info.n_mit_mot == n_buffers


def test_second_derivative_of_last_state():
    last = scan(lambda k, x: x[k:].inc(pt.sin(x[:k]).sum()), pt.arange(3), y)[-1]
    grad = pt.grad((last**2).sum(), y)
    rewrite_and_compare([y], [pt.grad(pt.sin(grad).sum(), y)], SYSTEM[1:])


@pytest.mark.parametrize("step", [0, 1, -2, slice(None), slice(-2, None)])
def test_gradient_of_earlier_states_keeps_its_buffer(step):
    xs, totals = build_forward_substitution()
    cost = pt.sin(xs[step]).sum() + xs[-1].sum() * totals[-1]
    fgraph = rewrite_and_compare([A, y], pt.grad(cost, [A, y]), SYSTEM)
    assert find_nodes(fgraph, Scan)[-1].op.info.n_mit_mot == 1


@pytest.mark.parametrize("stops_early", [False, True])
@pytest.mark.parametrize("truncate_gradient", [-1, 2])
def test_state_is_untraced_with_runtime_trip_count(stops_early, truncate_gradient):
    def update_suffix(k, x):
        new = x[k:].set(pt.tanh(x[k:] + x[: k + 1].sum()))
        return (new, until(k >= 2)) if stops_early else new

    n = pt.lscalar("n")
    last = scan(update_suffix, pt.arange(n), y, truncate_gradient=truncate_gradient)[-1]
    calls = [(SYSTEM[1], k) for k in (1, 4)]
    [node] = find_nodes(rewrite_and_compare([y, n], [last], *calls), Scan)
    assert (node.op.info.n_sit_sot, node.op.info.n_untraced_sit_sot) == (0, 1)
    rewrite_and_compare([y, n], [pt.grad((last**2).sum(), y)], *calls)


@pytest.mark.parametrize("mode", [JAX_REWRITES, NUMBA], ids=["jax", "numba"])
def test_state_that_changes_shape_over_a_typed_list(mode):
    matrices = TypedListType(pt.dmatrix)("matrices")
    edges = scan(lambda k, edge, items: edge @ items[k], steps, y, [matrices])
    # `rewrite` raises what the rewriter would only log.
    [node] = find_nodes(rewrite_for_jax([matrices, steps, y], [edges[-1]], mode), Scan)
    assert is_ragged(node.op)
    assert (node.op.info.n_sit_sot, node.op.info.n_untraced_sit_sot) == (0, 1)


@pytest.mark.parametrize("index", [1, -2, slice(-3, None), slice(2, 8)])
@pytest.mark.parametrize("recurrent", [False, True])
def test_trace_of_a_while_scan_that_stops_early(recurrent, index):
    stop = pt.lscalar("stop")
    trace = scan(
        lambda k, *total: (sum(total, y * k), until(k >= stop)),
        pt.arange(9),
        y if recurrent else None,
    )
    calls = [(SYSTEM[1], k) for k in (1, 4, 20)]
    rewrite_and_compare([y, stop], [trace[index]], *calls)
