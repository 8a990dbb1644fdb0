from functools import partial

import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.scan import until
from pytensor.scan.op import Scan
from tests.tensor.helpers import find_nodes, rewrite_and_compare


pytestmark = pytest.mark.usefixtures("quick_compilation")


scan = partial(pytensor.scan, return_updates=False)
A, n = pt.dmatrix("A"), pt.lscalar("n")
MATRIX = np.random.default_rng(0).normal(size=(5, 5))


def compute_column(t, L):
    return pt.tanh(L[t:, :t] @ L[t, :t] + L[t:, t])


def set_column(t, L):
    return L[t:, t].set(compute_column(t, L))


def update_overlapping_rows(t, L):
    L = L[t:, t].inc(compute_column(t, L))
    return L[t, : t + 1].set(L[t, t] ** 2)[t - 1, -1].inc(L[t, 0])


def set_data_dependent_column(t, L):
    return L[t:, pt.argmax(L[t])].set(compute_column(t, L))


def increment_block(t, L):
    return L[t:, t:].inc(compute_column(t, L))


def has_trace(fgraph):
    """Return whether a Scan returns a stack of matrices that another reads."""
    return any(
        x.type.ndim == 3
        for node in find_nodes(fgraph, Scan)
        for x in node.op.outer_seqs(node.inputs)
    )


@pytest.mark.parametrize(
    "step",
    [set_column, update_overlapping_rows, set_data_dependent_column, increment_block],
)
def test_undo_log_replaces_trace_only_for_row_updates(step):
    cost = pt.sin(scan(step, pt.arange(n), A)[-1]).sum()
    fgraph = rewrite_and_compare(
        [A, n], [cost, pt.grad(cost, A)], (MATRIX, 5), (MATRIX, 2)
    )
    assert has_trace(fgraph) == (step is increment_block)


@pytest.mark.parametrize("truncate_gradient", [-1, 2])
@pytest.mark.parametrize("stops_early", [False, True])
def test_undo_log_with_other_outputs(stops_early, truncate_gradient):
    def update_row(t, row, h, L):
        L = L[t].set(pt.tanh(row * h))
        results = [pt.tanh(L[: t + 1].sum(0)), L, (L[:t] ** 2).sum()]
        return (results, until(t >= 2)) if stops_early else results

    hidden, _, sums = scan(
        update_row,
        [pt.arange(5), A],
        [A[0], A / 2, None],
        truncate_gradient=truncate_gradient,
    )
    fgraph = rewrite_and_compare(
        [A], [pt.grad(hidden.sum() + sums.sum(), A)], (MATRIX,)
    )
    assert not has_trace(fgraph)


def test_undo_log_with_returned_trace_and_second_derivative():
    trace = scan(update_overlapping_rows, pt.arange(5), A)
    gradient = pt.grad(pt.sin(trace).sum(), A)
    rewrite_and_compare(
        [A], [trace, gradient, pt.grad((gradient**2).sum(), A)], (MATRIX,)
    )
