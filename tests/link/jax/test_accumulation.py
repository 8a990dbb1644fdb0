"""An explicit `acc_dtype` is honored, and a float32 sum is as accurate as NumPy's."""

import jax
import numpy as np
import pytest
import scipy.sparse

import pytensor.tensor as pt
from pytensor import sparse
from pytensor.link.jax.cost_model import costs
from pytensor.typed_list import TypedListType
from tests.link.jax.helpers import (
    REFERENCE,
    assert_same,
    compile_function,
    compile_standalone,
    scan,
    trace_parts,
)
from tests.link.jax.lowerings import LOWERINGS, count_transformations


EPSILON = np.finfo("float32").eps
TENTH = np.float32(0.1)
#: Each row sums to 4096 in float64. In float32, any order of summation loses its ones.
CANCELING = np.tile(np.float32([1e8, 1, -1e8, 1]), (3, 2048))
WIDE = {"acc_dtype": "float64"}


@pytest.fixture(params=["function", "standalone_without_x64"])
def evaluate_graph(request):
    def evaluate_in_mode(inputs, output, *arguments):
        if request.param == "function":
            return compile_function(inputs, output)(*arguments)
        with jax.enable_x64(False):
            return jax.jit(compile_standalone(inputs, [output]))(*arguments)[0]

    return evaluate_in_mode


def sum_in_nest(x, **options):
    indices = pt.arange(x.shape[0])
    return scan(
        lambda i: scan(lambda j: (x[j] + 0 * x[i]).sum(**options), indices), indices
    )


EXPLICIT_GRAPHS = {
    "sum": lambda x, n: x.sum(**WIDE),
    "dtype": lambda x, n: x.sum(1, dtype="float64").astype("float32"),
    "mean": lambda x, n: x.mean(1, **WIDE),
    "padded": lambda x, n: x[:, 4:n].sum(1, dtype="float32", **WIDE),
    "window_product": lambda x, n: (x[:, :n] * pt.sign(x[0, :n] ** 2)).sum(1, **WIDE),
    "stack": lambda x, n: pt.stack([x[:, 0], x[:, 1], x[:, 2]]).sum(0, **WIDE),
    "chain": lambda x, n: x.T.sum(0, **WIDE).sum(),
    "scan": lambda x, n: scan(lambda row, s: (row * pt.sign(s)).sum(**WIDE), x, x[0, 1]),
    "prod": lambda x, n: (pt.sort(abs(x[0, :24])) ** 2 * np.float32(1e-8)).prod(**WIDE),
}  # fmt: skip


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=() if name in ("sum", "padded", "prod") else pytest.mark.slow
        )
        for name in EXPLICIT_GRAPHS
    ],
)
def test_explicit_accumulator_is_honored(name, evaluate_graph):
    x, n = pt.fmatrix("x"), pt.lscalar("n")
    output = EXPLICIT_GRAPHS[name](x, n)
    expected = compile_function([x, n], output, REFERENCE)(CANCELING, 8000)
    assert_same(evaluate_graph([x, n], output, CANCELING, 8000), expected, rtol=1e-6)


@pytest.mark.parametrize("options", [WIDE, {"dtype": "float64"}], ids=str)
def test_explicit_accumulator_in_reordered_nest(options, evaluate_graph, monkeypatch):
    monkeypatch.setattr(costs, "CPU", LOWERINGS["reordered"])
    x = pt.fmatrix("x")
    with count_transformations() as transformations:
        actual = evaluate_graph([x], sum_in_nest(x, **options), CANCELING)
    assert any(name.islower() for name in transformations), "the nest was not reordered"
    np.testing.assert_array_equal(actual, np.full((3, 3), 4096))


@pytest.mark.parametrize(
    "values, options",
    [
        (np.int8([100, 100, 100]), {"acc_dtype": "int8"}),
        (np.int32([2**24, 1, -(2**24), 1]), {"dtype": "float32"}),
        (np.float16([6e4, 1e-3, -6e4, 1e-3]), WIDE),
        (np.complex64([1e8j, 1j, -1e8j, 1j]), {"acc_dtype": "complex128"}),
    ],
    ids=["int8", "int32", "float16", "complex64"],
)
def test_accumulator_of_other_dtypes(values, options, evaluate_graph):
    x = pt.vector(dtype=values.dtype.name)
    output = x.sum(**options)
    assert evaluate_graph([x], output, values) == compile_function(
        [x], output, REFERENCE
    )(values)


@pytest.mark.parametrize("reduce", [pt.sum, pt.prod])
def test_explicit_accumulator_keeps_dtypes(reduce):
    x = pt.fvector("x")
    output = reduce(x, **WIDE)
    assert output.dtype == pt.grad(output, x).dtype == "float32"
    assert output.owner.op == reduce(x).owner.op


def test_large_default_sum_stays_in_float32():
    x = pt.fmatrix("x")
    [program] = trace_parts(compile_function([x], x.sum(1)), CANCELING)
    assert "f64" not in str(program.jaxpr)


@pytest.mark.parametrize("length", [30, 1000, 4000, 100_000])
def test_default_sum_is_as_accurate_as_numpy(length):
    x, values = pt.fvector("x"), np.full(length, TENTH)
    exact = values.sum(dtype="float64")
    assert abs(compile_function([x], x.sum())(values) - exact) <= abs(
        values.sum() - exact
    )


def sum_window_products(x, n):
    return (x[:, :n] * pt.sign(x[0, :n])).sum(1)


def sum_broadcast_products(x, n):
    return (x * pt.sign(x[0])).sum(1)


def sum_products_in_loop(x, n):
    return scan(lambda i: (x[i] * pt.sign(x[0])).sum(), pt.arange(x.shape[0]))


@pytest.mark.parametrize(
    "build_graph", [sum_window_products, sum_broadcast_products, sum_products_in_loop]
)
def test_long_sum_of_products_is_pairwise(build_graph, evaluate_graph, monkeypatch):
    monkeypatch.setattr(costs, "CPU", LOWERINGS["reordered"])
    x, n = pt.fmatrix("x"), pt.lscalar("n")
    actual = evaluate_graph(
        [x, n], build_graph(x, n), np.full((8, 60_000), TENTH), 60_000
    )
    np.testing.assert_allclose(actual, 60_000 * float(TENTH), 2 * EPSILON)


def test_bincount_adds_weights_in_float64(evaluate_graph):
    bins, weights = np.arange(50_000) % 2, pt.fvector("weights")
    totals = pt.bincount(pt.constant(bins), weights)
    values = np.full(len(bins), TENTH)
    expected = np.bincount(bins, values).astype("float32")
    assert_same(evaluate_graph([weights], totals, values), expected, rtol=0, atol=0)


def test_bincount_of_narrow_integers_does_not_overflow():
    x, values = pt.bvector("x"), np.ones(300, "int8")
    actual = compile_function([x], [pt.bincount(x), pt.bincount(x, x)])(values)
    assert_same(actual, [np.array([0, 300])] * 2)


def test_sum_of_list_is_accurate():
    items = TypedListType(pt.fvector)("items")
    actual = compile_function([items], items.sum())(
        [np.full(n, TENTH) for n in (100_000, 3)]
    )
    np.testing.assert_allclose(actual, 100_003 * float(TENTH), 2 * EPSILON)


SPARSE_LENGTH = 20_003
SPARSE_ROWS = scipy.sparse.csr_matrix(np.full((2, SPARSE_LENGTH), TENTH))
SPARSE_GRAPHS = {
    "row_sums": lambda x: sparse.sp_sum(x, 1),
    "column_sums": lambda x: sparse.sp_sum(x.T, 0),
    "vector": lambda x: sparse.dot(x, pt.ones(SPARSE_LENGTH, "float32")),
    "matrix": lambda x: sparse.structured_dot(
        x, pt.ones((SPARSE_LENGTH, 3), "float32")
    ),
    "dense_first": lambda x: sparse.dot(pt.ones((3, SPARSE_LENGTH), "float32"), x.T),
}


@pytest.mark.parametrize("name", SPARSE_GRAPHS)
def test_sparse_sum_is_accurate(name):
    x = sparse.csr_matrix("x", dtype="float32")
    output = SPARSE_GRAPHS[name](x)
    with jax.enable_x64(False):
        [standalone_result] = jax.jit(
            lambda: compile_standalone([x], [output])(SPARSE_ROWS)
        )()
    for actual in compile_function([x], output)(SPARSE_ROWS), standalone_result:
        assert actual.dtype == "float32"
        np.testing.assert_allclose(actual, SPARSE_LENGTH * float(TENTH), EPSILON)


@pytest.mark.parametrize("width", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_gradient_of_sparse_product_is_accurate(width):
    weights, values = pt.fmatrix("weights"), np.ones((2, width), "float32")
    design = sparse.as_sparse_variable(SPARSE_ROWS.T.tocsr())
    cost = sparse.structured_dot(design, weights).sum()
    standalone = jax.jit(
        lambda weights_value: compile_standalone([weights], [cost])(weights_value)[0]
    )
    with jax.enable_x64(False):
        jax_gradient = jax.grad(standalone)(values)
    for actual in (
        compile_function([weights], pt.grad(cost, weights))(values),
        jax_gradient,
    ):
        np.testing.assert_allclose(actual, SPARSE_LENGTH * float(TENTH), EPSILON)
