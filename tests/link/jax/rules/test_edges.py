"""Values at which JAX's functions and `perform` differ, with and without padding."""

import jax
import numpy as np
import pytest
import scipy.sparse

import pytensor.tensor as pt
from pytensor import sparse
from pytensor.tensor import linalg
from pytensor.tensor.extra_ops import bartlett, fill_diagonal_offset
from pytensor.tensor.signal.conv import convolve1d
from tests.link.jax.rules.common import (
    assert_same,
    compile_jax,
    compile_reference,
    jit_unoptimized,
    lower_standalone,
)
from tests.link.jax.rules.table import CASES, make_arguments, make_operands


pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

nan, inf = np.nan, np.inf
ASYMMETRIC = np.array([[4.0, 1, 0.5], [-2, 5, 1], [0.25, 3, 6]])
INTEGER_MATRIX = np.array([[7, 2, 1], [2, 5, 1], [1, 1, 3]], "int32")
SINGULAR = np.diag([0.0, 1, 2])
LARGE_INTEGERS = np.array([2**24 + 1, 2**53 + 1, 3])
VECTOR = np.array([1.0, 2, 3])
UNSORTED = np.array([nan, 2, inf, -inf, nan, 2])
HYP2F1_ARGUMENTS = np.array(
    [
        (*parameters, x)
        for parameters in [
            (0.3, 1.25, 2.5),
            (0.3, 3, 2.5),
            (1, 1, 2),
            (2, 3, 2),
            (-2, 1.5, 3),
            (-2, 1.5, -4),
            (0.5, 2, -2),
            (-1, 0.5, -1),
            (3, 2, 4),
            (20, 0.5, 30.25),
        ]
        for x in [-1e12, -300, -9, 0, 0.89, 0.95, 1 - 1e-9, 1, 3, nan]
    ]
)
#: The terms of the series cancel here.
HYP2F1_ILL_CONDITIONED = (-150.5, 160.25, 1.5)


def convolve_all_modes(a, b):
    return [convolve1d(a, b, mode) for mode in ("full", "valid", "same")]


PADDED_CASES = {
    "sort": (lambda x: [pt.sort(x), pt.argsort(x, kind="stable")], UNSORTED),
    "sort_integers": (
        lambda x: [pt.sort(x), pt.argsort(x, kind="stable")],
        np.array([127, -128, 127], "int8"),
    ),
    "mergesort": (lambda x: pt.argsort(x, kind="mergesort"), np.arange(50) % 3),
    "searchsorted": (
        lambda x: pt.searchsorted(x, x, "right", pt.argsort(x)),
        UNSORTED,
    ),
    "searchsorted_promotes": (
        pt.searchsorted,
        2**24 + np.arange(2),
        np.float32([2**24]),
    ),
    "unique": (lambda x: pt.unique(x, True, True, True), UNSORTED),
    "unique_rows": (
        lambda x: pt.unique(x, False, False, True, axis=0),
        np.array([[1, nan], [0, 1], [1, nan], [0, 1]]),
    ),
    "convolve_infinity": (convolve_all_modes, VECTOR, np.array([1, inf, 2, 3])),
    "convolve_integers": (convolve_all_modes, LARGE_INTEGERS, np.array([1, 2])),
    "cholesky_indefinite": (linalg.cholesky, np.diag([1.0, -1, 1])),
    "solve_reads_one_triangle": (
        lambda a, b: [
            linalg.solve(a, b, assume_a="sym", lower=True),
            linalg.solve(a + 1, b, assume_a="her", lower=False),
        ],
        ASYMMETRIC,
        VECTOR,
    ),
    "positive_solve_reads_one_triangle": (
        lambda a, b: [
            linalg.solve(a, b, assume_a="pos", lower=False),
            linalg.solve(a + 1, b, assume_a="pos", lower=True),
        ],
        ASYMMETRIC,
        VECTOR,
    ),
    "triangle_singular": (linalg.solve_triangular, SINGULAR, VECTOR),
    "lu_factor_singular": (linalg.lu_factor, SINGULAR),
}

UNPADDED_CASES = {
    "unravel_order": (lambda i: pt.unravel_index(i, (2, 3), order="F"), np.arange(6)),
    "ravel_traced": (lambda i: pt.ravel_multi_index((i, i), (3, 4)), np.arange(3)),
    "fill_diagonal_3d": (lambda x: pt.fill_diagonal(x, 7), np.zeros((2, 2, 2))),
    "fill_offset": (lambda x: fill_diagonal_offset(x, 7, -1), ASYMMETRIC[:, :2]),
    "repeat_one_count": (pt.repeat, VECTOR, np.array([2])),
    "bartlett_negative": (bartlett, np.array(-2)),
    "pad_integers": (lambda x: pt.pad(x, 2, "mean"), np.array([1, 2])),
    "pad_end_values": (
        lambda x, end: pt.pad(x, 2, "linear_ramp", end_values=end),
        VECTOR,
        np.array(5.0),
    ),
    "mixed_dtypes": (
        lambda a, b: [
            pt.einsum("ij,ij->i", a, b),
            linalg.block_diag(a, b),
        ],
        LARGE_INTEGERS[None],
        np.ones((1, 3), "float32"),
    ),
    "integer_matrices": (
        lambda a: [
            linalg.cholesky(a),
            linalg.solve(a, a[0] + 1),
            linalg.inv(a),
            linalg.det(a),
            linalg.eigvalsh(a),
            linalg.svd(a, compute_uv=False),
            linalg.pinv(a),
        ],
        INTEGER_MATRIX,
    ),
    "eigh_reads_one_triangle": (
        lambda a: [linalg.eigh(a)[0], linalg.eigvalsh(a, lower=False)],
        ASYMMETRIC,
    ),
    "pinv_cutoff": (linalg.pinv, np.diag([1, 2e-15])),
    "qr_pivoting": (lambda a: linalg.qr(a, pivoting=True), ASYMMETRIC),
    "empty_matrices": (
        lambda a: [linalg.cholesky(a), linalg.inv(a), linalg.det(a)],
        np.zeros((0, 0)),
    ),
    "integer_power": (pt.pow, np.array([2, 3, -1, 0, 5]), np.array([70, 64, 65, 0, 3])),
    "polygamma": (pt.polygamma, np.array([0, 1, 3]), VECTOR),
    "incomplete_gamma": (
        lambda a, x: [pt.gammainc(a, x), pt.gammaincc(a, x)],
        np.array([0.0, 0, 0, 2]),
        np.array([0.5, 3, 0, 1]),
    ),
    "hyp2f1": (lambda x: pt.hyp2f1(0.3, 1.25, 2.5, x), np.array([-4, -1, -0.3, 0.5])),
    "hyp2f1_wide_range": (pt.hyp2f1, *HYP2F1_ARGUMENTS.T),
    "polygamma_negative": (
        pt.polygamma,
        *np.meshgrid(np.arange(4), [-inf, -20.25, -2, -1.5, -1e-20, -0.0, 0, inf, nan]),
    ),
    "gammaln": (pt.gammaln, np.array([-inf, -1, 0, 2.5, inf, nan])),
    "owens_t": (pt.owens_t, *np.meshgrid([0.0, 1], [-inf, 2, inf])),
    "complex_power": (pt.pow, *np.meshgrid([0j, 2j], [0, 2, 1j, 1 + 1j, -1 + 1j])),
    "expm_large": (linalg.expm, 1e6 * np.array([[-1.0, 1], [2, -2]])),
    "ndtri_exp": (
        pt.ndtri_exp,
        np.array([-inf, -1e300, -800, -640, -600, -1, -0.1, -1e-20, 0, 1e-20]),
    ),
}


def build_outputs(build, operands):
    outputs = build(*operands)
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def make_variables(values):
    return [pt.tensor(dtype=v.dtype, shape=(None,) * v.ndim) for v in values]


@pytest.mark.parametrize("name", PADDED_CASES | UNPADDED_CASES)
def test_edge_values_match_perform_without_padding(name):
    build, *values = (PADDED_CASES | UNPADDED_CASES)[name]
    inputs = make_variables(values)
    outputs = build_outputs(build, inputs)
    expected = compile_reference(inputs, outputs)(*values)
    assert_same(compile_jax(inputs, outputs)(*values), expected)


@pytest.mark.parametrize("name", PADDED_CASES)
def test_edge_values_match_perform_with_padding(name):
    build, *values = PADDED_CASES[name]
    inputs, padding_size = make_variables(values), pt.lscalar("padding_size")
    outputs = build_outputs(
        build, [x[(slice(-padding_size),) * x.ndim] for x in inputs]
    )
    expected = compile_reference([*inputs, padding_size], outputs)
    values = [np.pad(value, (0, 2), constant_values=1) for value in values]

    # Only a traced length guarantees padding, and no result's shape may depend on it.
    expected_values = expected(*values, 2)
    outputs = [
        pt.specify_shape(a, b.shape)
        for a, b in zip(outputs, expected_values, strict=True)
    ]
    assert_same(
        jit_unoptimized(lower_standalone([*inputs, padding_size], outputs))(*values, 2),
        expected_values,
    )


ERROR_CASES = {
    "sorter_size": (lambda x, s: pt.searchsorted(x, 1, sorter=s), VECTOR, np.arange(2)),
    "sorter_range": (
        lambda x, s: pt.searchsorted(x, 1, sorter=s),
        VECTOR,
        LARGE_INTEGERS,
    ),
    "negative_repeats": (pt.repeat, VECTOR, np.array([1, -1, 2])),
    "too_few_repeats": (pt.repeat, VECTOR, np.array([1, 2])),
    "negative_eye": (pt.eye, np.array(-1)),
    "unravel_outside": (lambda i: pt.unravel_index(i, (2, 3))[0], np.array([6])),
    "unravel_negative": (lambda i: pt.unravel_index(i, (2, 3))[0], np.array([-1])),
    "ravel_outside": (lambda i: pt.ravel_multi_index((i, i), (2, 3)), np.array([2])),
    "fill_diagonal_3d": (lambda x: pt.fill_diagonal(x, 7), np.zeros((2, 2, 3))),
    "convolve_empty": (convolve1d, VECTOR, np.zeros(0)),
    "cholesky_not_square": (linalg.cholesky, ASYMMETRIC[:2]),
    "solve_mismatch": (linalg.solve, ASYMMETRIC, VECTOR[:2]),
    "inverse_singular": (linalg.inv, SINGULAR),
    "eigvalsh_nan": (linalg.eigvalsh, np.array([[1, nan], [0, 1]])),
    "sparse_dot_mismatch": (
        lambda x: sparse.dot(sparse.as_sparse(scipy.sparse.csr_matrix(ASYMMETRIC)), x),
        ASYMMETRIC[:2],
    ),
}


@pytest.mark.parametrize("name", ERROR_CASES)
def test_invalid_input_raises_same_error_as_perform(name):
    build, *values = ERROR_CASES[name]
    inputs = make_variables(values)
    outputs = build_outputs(build, inputs)
    with pytest.raises(ValueError) as expected:
        compile_reference(inputs, outputs)(*values)
    with pytest.raises(expected.type):
        compile_jax(inputs, outputs)(*values)


def test_imprecise_hyp2f1_raises_outside_the_padding():
    x, n = pt.dvector("x"), pt.lscalar("n")
    outputs = [(2 * pt.hyp2f1(*HYP2F1_ILL_CONDITIONED, x[:n])).sum()]
    function, values = compile_jax([x, n], outputs), np.array([0, 1e-6, 1e-5, 0.5])
    assert_same(function(values, 3), compile_reference([x, n], outputs)(values, 3))
    with pytest.raises(FloatingPointError, match="hyp2f1"):
        function(values, 4)
    assert np.isnan(jit_unoptimized(lower_standalone([x, n], outputs))(values, 4)[0])


@pytest.mark.slow
def test_hyp2f1_gradient_matches_finite_differences():
    point = pt.dvector("point")
    outputs = [pt.hyp2f1(*(point[i] for i in range(4)))]
    function, expected = (
        lower_standalone([point], outputs),
        compile_reference([point], outputs),
    )
    gradient = jit_unoptimized(jax.grad(lambda point: function(point)[0]))
    for values in np.array([[0.3, 1.25, 2.5, -50], [-2, 1.5, 3, 0.5], [1, 1, 2, 0]]):
        differences = [
            (expected(values + step)[0] - expected(values - step)[0]) / 2e-5
            for step in 1e-5 * np.eye(4)
        ]
        np.testing.assert_allclose(gradient(values), differences, 1e-6, 1e-9)


def test_imprecise_expm_raises():
    a = pt.dmatrix("a")
    with pytest.raises(FloatingPointError, match="expm"):
        compile_jax([a], linalg.expm(a))(np.diag([-1e20, -1]))


def test_kron_promotes_as_declared():
    values = LARGE_INTEGERS[None], np.ones((1, 2), "float32")
    inputs = make_variables(values)
    actual = compile_jax(inputs, linalg.kron(*inputs))(*values)
    np.testing.assert_array_equal(actual, np.kron(*values), strict=True)


def test_singular_solve_is_all_nan():
    a, b = pt.dmatrix("a"), pt.dvector("b")
    assert np.isnan(compile_jax([a, b], linalg.solve(a, b))(SINGULAR, VECTOR)).all()


@pytest.mark.parametrize(
    "name",
    ["searchsorted", "unique", "repeat", "block_diag", "convolve_flag", "lu_solve"],
)
def test_rule_runs_without_64_bit_types(name):
    inputs, operands = make_operands()
    outputs = build_outputs(CASES[name].build, [operands])
    total = [pt.add(*(output.sum() for output in outputs)).astype("float64")]
    function = lower_standalone(inputs, total)
    with jax.enable_x64(False):
        (actual,) = jit_unoptimized(function)(*make_arguments(3))
    assert actual.dtype == "float32"
    np.testing.assert_allclose(
        actual, compile_reference(inputs, total)(*make_arguments(3))[0], 1e-5
    )
