import numpy as np
import pytest

import pytensor.tensor as pt
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor
from tests.tensor.helpers import (
    compile_fgraph,
    find_nodes,
    rewrite_and_compare,
    rewrite_for_jax,
)


ADVANCED = AdvancedSubtensor | AdvancedIncSubtensor


@pytest.mark.parametrize("dtype", ["float32", "int8", "bool"])
@pytest.mark.parametrize("axis, rank", [(0, 1), (1, 1), (2, 1), (0, 2), (1, 2), (0, 3)])
def test_mask_becomes_switch_for_any_rank_and_axis(axis, rank, dtype):
    x = pt.tensor3("x", dtype=dtype)
    mask = pt.tensor("mask", shape=(None,) * rank, dtype="bool")
    selected = x[(slice(None),) * axis + (mask,)]
    outputs = [
        selected.sum(),
        selected.sum(axis=axis),
        selected.sum(axis=(0, *range(max(axis, 1), selected.ndim))),
        selected.set(np.float64(2.5)),
        selected.inc(np.ones((), dtype)),
    ]
    rng = np.random.default_rng(0)
    value = rng.integers(0, 120, (3, 3, 3)).astype(dtype)
    call = (value, rng.permutation(3**rank).reshape((3,) * rank) % 2 == 0)
    assert not find_nodes(rewrite_and_compare([x, mask], outputs, call), ADVANCED)


def test_other_uses_of_a_mask_are_kept():
    x, mask = pt.dmatrix("x"), pt.vector("mask", dtype="bool")
    outputs = [x[mask].sum(axis=1), x[mask, 1:].sum(), x[mask].set(x[:2])]
    call = (np.arange(9.0).reshape(3, 3), [True, False, True])
    assert len(find_nodes(rewrite_and_compare([x, mask], outputs, call), ADVANCED)) == 3


def test_masked_sum_ignores_unselected_nan():
    x = pt.dmatrix("x")
    total = x[~pt.isnan(x[:, 0])].sum()
    fgraph = rewrite_for_jax([x], [total])
    [out] = fgraph.outputs
    fgraph.add_output(pt.grad(out, fgraph.inputs[0]), import_missing=True)
    value, grad = compile_fgraph(fgraph)([[np.nan, np.inf], [1, 2]])
    assert value == 3
    assert grad.tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize("static_length", [None, 1])
@pytest.mark.parametrize("use", ["sum", "set", "inc"])
def test_mask_of_the_wrong_length_raises(use, static_length):
    x, mask = pt.dmatrix("x"), pt.vector("mask", shape=(static_length,), dtype="bool")
    out = x[mask].sum() if use == "sum" else getattr(x[mask], use)(1)
    with pytest.raises(IndexError, match="boolean index"):
        compile_fgraph(rewrite_for_jax([x, mask], [out]))(np.ones((3, 1)), [True])
