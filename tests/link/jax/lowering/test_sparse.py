"""Sparse matrices as arguments, shared variables and results."""

import pickle

import jax
import numpy as np
import pytest
import scipy.sparse

import pytensor
import pytensor.sparse as ps
import pytensor.tensor as pt
from pytensor.conditional import ifelse
from tests.link.jax.helpers import (
    compile_standalone,
    count_allocated_bytes,
    get_program,
    record_compilations,
)
from tests.reference import (
    REFERENCE,
    assert_same,
    compare_with_reference,
    compile_function,
    scan,
)


def make_matrix(rows=95, format="csr", density=0.2):
    return scipy.sparse.random(rows, 20, density, format, rng=rows)


W = np.random.default_rng(0).normal(size=(20, 2))
w, (a, b) = pt.dmatrix("w"), pt.lscalars("a", "b")


def build_product_and_gradient(rows):
    product = ps.structured_dot(rows, w)
    return [product, pt.grad((product**2).sum(), w)]


@pytest.mark.parametrize("format", ["csr", "csc"])
def test_sparse_argument_needs_no_callback(format):
    x = ps.matrix(format, "x")
    outputs = [
        *build_product_and_gradient(x),
        ps.dot(w.T, x.T),
        ps.sp_sum(x, 0),
        x.toarray(),
    ]
    calls = [(make_matrix(n, format, d), W) for n, d in [(9, 0.3), (9, 0), (0, 0.2)]]
    fn = compare_with_reference([x, w], outputs, *calls)
    assert not get_program(fn, *calls[0]).trace_info.host_paths


def test_minibatches_share_a_few_programs():
    rows = pytensor.shared(data := make_matrix())[a * 10 : (a + 1) * 10]
    fn = compile_function([a, w], build_product_and_gradient(rows)[1])
    with record_compilations() as seen:
        for k in range(11):
            batch = data[k * 10 : (k + 1) * 10]
            assert_same(fn(k, W), 2 * batch.T @ (batch @ W))
    assert len(seen) <= 5


def test_row_slice_and_row_list_match_reference():
    x, row_indices = pytensor.shared(make_matrix()), pt.lvector("picks")
    outputs = build_product_and_gradient(x[a:b]) + build_product_and_gradient(
        ps.get_item_list(x, row_indices)
    )
    calls = [(-7, 200, [3, 3, -1], W), (50, 20, [0, 94, 7], W)]
    fn = compare_with_reference([a, b, row_indices, w], outputs, *calls)
    with pytest.raises(IndexError):
        fn(0, 1, [1, 2, 95], W)


def test_minibatch_neither_copies_nor_uploads_matrix():
    x = pytensor.shared(make_matrix(20_000))
    fn = compile_function([a, w], build_product_and_gradient(x[a : a + 16])[1])
    assert count_allocated_bytes(fn, 5, W) < 20_000
    fn._validate_inputs((5, W), {})
    first, second = (fn.vm.dry_run()[1].arguments[-1][0][0] for _ in range(2))
    assert isinstance(first, jax.Array) and first is second


def test_shared_matrix_reflects_every_mutation():
    x = pytensor.shared(make_matrix())
    fn = compile_function([], ps.sp_sum(x))
    total = float(fn())
    values = x.get_value(borrow=True).data
    assert_same(fn(), total)
    values *= 2
    assert_same(fn(), 2 * total)
    x.set_value(make_matrix(7))
    assert_same(fn(), make_matrix(7).sum())


@pytest.mark.parametrize("format", ["csr", pytest.param("csc", marks=pytest.mark.slow)])
def test_updates_and_results_are_scipy_matrices(format):
    data = make_matrix(20, format)
    x = pytensor.shared(data)
    fn = compile_function([a], x[a:], updates={x: x + x.T})
    for start in (3, 11):
        actual = fn(start)
        assert actual.format == format
        assert_same(actual.toarray(), data[start:].toarray())
        data = data + data.T
    for value in (x.get_value(), pickle.loads(pickle.dumps(x)).get_value()):
        assert_same(value.toarray(), data.toarray())
    assert_same(compile_function([], x.toarray(), mode=REFERENCE)(), data.toarray())


@pytest.mark.slow
def test_row_slice_in_loop_and_conditional():
    x = pytensor.shared(make_matrix())
    sums = scan(lambda k: ps.structured_dot(x[k : 2 * k], w).sum(), [pt.arange(a)])
    selected = ifelse(a > 20, x[:5], x[7:9]).toarray()
    compare_with_reference([a, w], [sums, selected], (4, W), (60, W))


def test_nan_in_padding_or_unread_rows_does_not_propagate():
    data = make_matrix().tolil()
    data[:, 0], data[12, 5] = 0, np.nan
    weights = np.where(np.arange(20)[:, None], W, np.inf)
    rows = pytensor.shared(data.tocsr())[a:b]
    compare_with_reference(
        [a, b, w], build_product_and_gradient(rows), (3, 12, weights), (13, 16, weights)
    )


def test_a_dense_product_raises_as_on_other_back_ends():
    with pytest.raises(ValueError, match="matmul"):
        compile_function([w], pytensor.shared(make_matrix()) @ w)(W)


def test_gradient_of_stored_values_passes_through_callback():
    data, values = make_matrix(6), pt.dvector("values")
    x = ps.CSR(values, data.indices, data.indptr, np.array(data.shape, "int32"))
    fn = compile_standalone([values], [ps.sp_sum(x * x)])
    assert_same(jax.jit(jax.grad(lambda v: fn(v)[0]))(data.data), 2 * data.data)


def test_standalone_lowering_accepts_sparse_matrices():
    data = make_matrix()
    rows = ps.as_sparse_variable(data)[a : a + 10]
    fn = compile_standalone([a, w], [(ps.structured_dot(rows, w) ** 2).sum()])
    gradient = jax.jit(jax.grad(lambda *args: fn(*args)[0], 1))
    for start in (4, 90):
        batch = data[start : start + 10]
        assert_same(gradient(start, W), 2 * batch.T @ (batch @ W))

    x = ps.csr_matrix("x")
    [actual] = compile_standalone([x], [x.T])(data)
    assert_same(actual.todense(), data.T.toarray())
