import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import JAX, NUMBA
from pytensor.graph.basic import equal_computations
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc
from pytensor.tensor.dynamic_subtensor import SliceLength
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    DynamicIncSubtensor,
    DynamicSubtensor,
    Subtensor,
)
from tests.tensor.helpers import (
    JAX_REWRITES,
    compile_fgraph,
    find_nodes,
    rewrite_and_compare,
    rewrite_for_jax,
)


DYNAMIC = DynamicSubtensor | DynamicIncSubtensor
X, W = pt.dmatrices("X", "W")
a, b = pt.lscalars("a", "b")
VALUES = np.random.default_rng(0).normal(size=(2, 5, 5))
CALLS = [(*VALUES, *bounds) for bounds in ((1, 3), (-2, 9), (4, 2))]


def check_rewrite(*outputs):
    return rewrite_and_compare([X, W, a, b], list(outputs), *CALLS)


def test_run_time_slices_become_dynamic_in_jax_mode_only():
    outputs = [X[a:b], X[0, ::a], X[:, a:].set(1), X[:b].inc(W[:b])]
    fgraph = check_rewrite(*outputs)
    for old, new in zip(outputs, fgraph.outputs):
        assert isinstance(new.owner.op, DYNAMIC)
        assert old.tag.trace[0] in new.tag.trace
    assert not find_nodes(rewrite_for_jax([X, W, a, b], outputs, NUMBA), DYNAMIC)


def test_length_of_a_run_time_slice_is_a_run_time_bound():
    [node] = find_nodes(check_rewrite(W[: X[a:b].shape[0]]), DynamicSubtensor)
    assert node.inputs[1].owner.op == SliceLength()


def test_constant_bounds_restore_static_op():
    assert not find_nodes(check_rewrite(X[: a - a + 2]), DYNAMIC)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint64"])
def test_rewrites_accept_narrow_and_unsigned_bounds(dtype):
    n = pt.scalar("n", dtype=dtype)
    outputs = [pt.exp(X)[:n], X[n:].shape]
    rewrite_and_compare([X, n], outputs, (np.ones((300, 1)), np.array(100, dtype)))


def test_static_graph_is_rewritten_as_without_these_rewrites():
    states = pytensor.scan(
        lambda row, h, W: pt.tanh(h @ W + pt.exp(row))[: h.shape[0]],
        sequences=X[: X.shape[0] // 2],
        outputs_info=W[0],
        non_sequences=W,
        return_updates=False,
    )
    outputs = [states[-1], X[a], *pt.grad(states[-1].sum(), [X, W])]
    # Without the "jax" tag and its exclusions, only what is named here differs.
    query = RewriteDatabaseQuery(
        ["fast_run", "minimum_compile", "scan_save_mem_no_prealloc"],
        exclude=[
            "fusion",
            "cxx_only",
            "BlasOpt",
            "local_careduce_fusion",
            "scan_reduce_trace_prealloc",
            "scan_check_state_shapes",
            "inplace",
        ],
    )
    upstream_mode = type(JAX)("py", query).excluding("py_only")
    jax_mode = JAX_REWRITES.excluding("local_uint_constant_indices", "hide_last_shapes")
    actual, expected = (
        rewrite_for_jax([X, W, a], outputs, mode) for mode in (jax_mode, upstream_mode)
    )
    assert not find_nodes(actual, DYNAMIC | SliceLength)
    assert equal_computations(
        actual.outputs, expected.outputs, actual.inputs, expected.inputs
    )


def test_slices_in_inner_graphs_become_dynamic():
    op = pytensor.OpFromGraph([X, a], [X[a:] * 2])
    branches = pytensor.ifelse(a > 0, pt.exp(X[:a]).sum(), W[b:].sum())
    fgraph = check_rewrite(op(X, a), op(W, b).shape[0], branches)
    assert len(find_nodes(fgraph, DynamicSubtensor)) == 3
    assert len(find_nodes(fgraph, SliceLength)) == 1


def test_advanced_read_splits_off_dynamic_slice():
    rows, cube = [0, 3, 3], X[:, :, None] * W
    reads = [X[rows, a:b], cube[rows, a:b, rows], cube[X > 0, :b], cube[a:, 1, rows]]
    assert len(find_nodes(check_rewrite(*reads), DynamicSubtensor)) == len(reads)
    update = check_rewrite(X[rows, a:b].inc(1))
    assert find_nodes(update, AdvancedIncSubtensor)
    assert not find_nodes(update, DYNAMIC)


@pytest.mark.parametrize(
    "out",
    [
        (X @ W)[a:b],
        (X @ W)[a:, :b],
        pt.exp(X + W[0])[a:b, :b],
        pt.exp(X.T)[a:b],
        pt.exp(X).sum(axis=1)[a:b],
        pt.special.softmax(X, axis=1)[a:b],
    ],
)
def test_slice_is_lifted_to_the_inputs(out):
    fgraph = check_rewrite(out)
    slices = find_nodes(fgraph, DynamicSubtensor)
    assert slices
    for node in slices:
        assert node.inputs[0].owner is None or node.inputs[0].owner.op == Subtensor(
            (0,)
        )


def test_slice_of_full_is_a_smaller_full():
    fgraph = check_rewrite(pt.full_like(X, 2.0)[a:b])
    assert isinstance(fgraph.outputs[0].owner.op, Alloc)


@pytest.mark.parametrize(
    "out", [pt.zeros_like(X)[::a], pt.exp(X[:1].sum(0)[None])[::a], X[::a].shape]
)
def test_zero_step_still_raises(out):
    with pytest.raises(ValueError, match="step cannot be zero"):
        compile_fgraph(rewrite_for_jax([X, a], [out]))(VALUES[0], 0)


def test_gradients_of_slices_update_the_accumulator():
    cost = (X[a:b] ** 2).sum() + pt.sin(X[:, :a]).sum() + X[2, 1] ** 2
    fgraph = check_rewrite(W + pt.grad(cost, X), W + pt.zeros_like(X)[a:].set(2))
    assert not find_nodes(fgraph, Alloc)
    for out in fgraph.outputs:
        assert not isinstance(out.owner.op, Elemwise)


def test_sum_with_a_write_keeps_its_cast():
    counts = X.astype("int64")
    check_rewrite(counts + pt.zeros_like(counts)[a:].set(2.7), W + X[a:].set(2))


def test_slice_of_last_iteration_keeps_no_trace():
    states = pytensor.scan(
        lambda h: h * 2, outputs_info=X[:, :b], n_steps=abs(a), return_updates=False
    )
    [scan] = find_nodes(check_rewrite(states[-1, a:]), Scan)
    assert (scan.op.info.n_sit_sot, scan.op.info.n_untraced_sit_sot) == (0, 1)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", ["float64", "float32", "int64"])
def test_sum_of_slice_times_vector_becomes_dot(axis, dtype):
    table, v, stop = (
        pt.dmatrix("table"),
        pt.vector("v", dtype=dtype),
        pt.lscalar("stop"),
    )
    window = table[:stop] if axis else table[:stop].T
    out = (window * pt.expand_dims(v, 1 - axis)).sum(axis)
    calls = [
        (np.arange(12.0).reshape(4, 3), np.arange(3, dtype=dtype), k) for k in (0, 3)
    ]
    fgraph = rewrite_and_compare([table, v, stop], [out], *calls)
    assert bool(find_nodes(fgraph, Dot)) == (dtype == "float64")
