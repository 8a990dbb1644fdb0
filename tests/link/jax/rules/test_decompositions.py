"""`svd`, `qr`, `eigh`, `pinv` and `lstsq` of a block whose shape is known only at run time."""

from functools import partial

import jax
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import pytensor.tensor as pt
from pytensor.tensor import linalg
from tests.link.jax.helpers import compile_standalone, record_compilations
from tests.link.jax.rules.common import jit_unoptimized
from tests.reference import assert_same, compare_with_reference, compile_function, scan


slow = partial(pytest.param, marks=pytest.mark.slow)

# Above order 25, LAPACK changes its algorithm.
CAPACITIES = [
    ("float64", (34, 30)),
    slow("float64", (7, 20)),
    slow("float32", (34, 30)),
    slow("complex128", (9, 7)),
    slow("complex64", (28, 40)),
]


def make_block(capacities, dtype="float64"):
    a, shape = pt.tensor("a", shape=capacities, dtype=dtype), pt.lvector("shape")
    return [a, shape], a[: shape[0], : shape[1]]


def compile_block_function(build_outputs, capacities, dtype="float64"):
    """Return one program for all shapes, as a function of a matrix that it pads with NaN."""
    inputs, block = make_block(capacities, dtype)
    function = jit_unoptimized(compile_standalone(inputs, build_outputs(block)))

    def call_padded(matrix):
        padded = np.full(capacities, np.nan, dtype)
        padded[: len(matrix), : matrix.shape[1]] = matrix
        results = iter(function(padded, np.array(matrix.shape)))
        return [
            np.asarray(data)[tuple(map(slice, np.asarray(next(results))))]
            for data in results
        ]

    return call_padded


def embed_outputs(outputs, size=40):
    """Return each of `outputs` in an array of static shape, followed by its shape."""
    results = []
    for x in outputs:
        region = tuple(slice(n) for n in x.shape)
        zeros = pt.zeros((size,) * x.ndim, x.dtype)
        results += [zeros[region].set(x) if x.ndim else x, x.shape]
    return results


def iter_matrices(capacities, dtype, is_square=False):
    """Yield empty, tall, wide and square matrices, of every kind of rank and scale."""
    rng, (rows, columns) = np.random.default_rng(0), capacities
    scale = 1e150 if np.finfo(dtype).bits == 64 else 1e15

    def draw_normal(*shape):
        real, imaginary = rng.normal(size=(2, *shape))
        return real + 1j * imaginary if dtype.startswith("complex") else real

    shapes = [(0, 3), (3, 0), (1, 1), (6, 3), (3, 6), (5, 5), (rows // 2, columns // 3)]
    for m, n in [*shapes, capacities, (rows - 1, columns - 3), (rows - 3, columns - 1)]:
        if is_square:
            m = n = min(m, n)
        for matrix in (
            draw_normal(m, n),
            draw_normal(m, n) / scale,
            draw_normal(m, 2) @ draw_normal(2, n) * scale,
            np.zeros((m, n)),
            -np.ones((m, n)),
            np.eye(m, n)[::-1] * (np.arange(n) % 2),
        ):
            yield matrix.astype(dtype)


def assert_close_in_norm(actual, expected, norm=None):
    norm = abs(expected).max(initial=0) if norm is None else norm
    assert actual.shape == expected.shape
    assert_allclose(actual, expected, 0, 300 * np.finfo(actual.dtype).eps * norm)


def assert_orthonormal(columns):
    assert_close_in_norm(columns.conj().T @ columns, np.eye(columns.shape[1]))


@pytest.mark.parametrize("full_matrices", [False, slow(True)])
@pytest.mark.parametrize(("dtype", "capacities"), CAPACITIES)
def test_svd_of_block_at_any_rank_and_scale(dtype, capacities, full_matrices):
    build_outputs = lambda a: embed_outputs(linalg.svd(a, full_matrices))
    function = compile_block_function(build_outputs, capacities, dtype)
    for a in iter_matrices(capacities, dtype):
        u, s, vh = actual = function(a)
        expected = np.linalg.svd(a, full_matrices)
        assert [x.shape for x in actual] == [x.shape for x in expected]
        assert_close_in_norm(s, expected.S)
        assert_close_in_norm(u[:, : len(s)] * s @ vh[: len(s)], a)
        assert_orthonormal(u)
        assert_orthonormal(vh.conj().T)


@pytest.mark.parametrize("compute_uv", [True, slow(False)])
def test_svd_keeps_singular_values_below_rounding_error(compute_uv):
    def build_outputs(a):
        result = linalg.svd(a, full_matrices=False, compute_uv=compute_uv)
        return embed_outputs(result if compute_uv else [result])

    function = compile_block_function(build_outputs, (32, 32))
    expected = [1, 1e-30, 1e-60, 0]
    assert_allclose(function(np.diag(expected))[compute_uv], expected)


@pytest.mark.parametrize(
    ("mode", "pivoting"),
    [("economic", False), slow("full", False), slow("r", False), slow("full", True)],
)
@pytest.mark.parametrize(("dtype", "capacities"), CAPACITIES)
def test_qr_of_block_at_any_rank_and_scale(dtype, capacities, mode, pivoting):
    def build_outputs(a):
        result = linalg.qr(a, mode=mode, pivoting=pivoting)
        return embed_outputs([result] if mode == "r" else result)

    function = compile_block_function(build_outputs, capacities, dtype)
    for a in iter_matrices(capacities, dtype):
        actual = function(a)
        expected = scipy.linalg.qr(a, mode=mode, pivoting=pivoting)
        assert [x.shape for x in actual] == [x.shape for x in expected]
        if mode != "r":
            q, r, *pivots = actual
            assert_orthonormal(q)
            assert_close_in_norm(q @ r, a[:, pivots[0]] if pivoting else a)
        if a.size and np.linalg.matrix_rank(a) == min(a.shape):
            for pair in zip(actual[:2], expected[:2], strict=True):
                assert_close_in_norm(*pair, 10 * abs(pair[1]).max())


@pytest.mark.parametrize("lower", [True, slow(False)])
@pytest.mark.parametrize(("dtype", "capacities"), CAPACITIES)
def test_eigh_of_block_at_any_rank_and_scale(dtype, capacities, lower):
    build_outputs = lambda a: embed_outputs(linalg.eigh(a, lower=lower))
    function = compile_block_function(build_outputs, capacities, dtype)
    for a in iter_matrices(capacities, dtype, is_square=True):
        a = a + a.conj().T
        w, v = function(np.tril(a) if lower else np.triu(a))
        assert_close_in_norm(w, np.linalg.eigvalsh(a))
        assert_close_in_norm(v * w @ v.conj().T, a)
        assert_orthonormal(v)


@pytest.mark.parametrize(("dtype", "capacities"), CAPACITIES)
def test_lstsq_of_block_at_any_rank_and_scale(dtype, capacities):
    b = np.sin(np.arange(80)).reshape(40, 2).astype(dtype)

    def build_outputs(a):
        return embed_outputs(linalg.lstsq(a, pt.constant(b)[: a.shape[0]], 1e-5))

    function = compile_block_function(build_outputs, capacities, dtype)
    for a in iter_matrices(capacities, dtype):
        x, residuals, rank, s = function(a)
        expected = np.linalg.lstsq(a, b[: len(a)], 1e-5)
        assert rank == expected[2]
        assert_close_in_norm(x, expected[0], 10 * abs(expected[0]).max(initial=0))
        assert_close_in_norm(residuals, expected[1], len(a))
        assert_close_in_norm(s, expected[3])


@pytest.mark.slow
@pytest.mark.parametrize("hermitian", [False, True])
@pytest.mark.parametrize("dtype", ["float64", "float32", "complex64"])
def test_pinv_of_block_at_any_rank_and_scale(dtype, hermitian):
    build_outputs = lambda a: embed_outputs([linalg.pinv(a, hermitian)])
    function = compile_block_function(build_outputs, (9, 7), dtype)
    for a in iter_matrices((9, 7), dtype, is_square=hermitian):
        a = a + a.conj().T if hermitian else a
        expected = np.linalg.pinv(a, 1e-5)
        assert_close_in_norm(*function(a), expected, 30 * abs(expected).max(initial=0))


def truncate_svd(a):
    u, s, vh = linalg.svd(a, full_matrices=False)
    return [u[:, :2] * s[:2] @ vh[:2], s]


def get_square(a):
    n = pt.minimum(*a.shape)
    return a[:n, :n]


def solve_generalized_eigh(a):
    a = get_square(a)
    w, v = linalg.eigh(a, a @ a.T + pt.eye(a.shape[0]), lower=False)
    return [w, v**2]


def solve_lstsq(a, rcond):
    x, residuals, _, s = linalg.lstsq(a, pt.cos(a).sum(axis=1), rcond)
    return [x, residuals, s]


DIFFERENTIABLE_CASES = {
    "svd": truncate_svd,
    "singular_values": lambda a: [linalg.svd(a, compute_uv=False)],
    "qr": partial(linalg.qr, mode="economic"),
    "qr_r": lambda a: [linalg.qr(a, mode="r")],
    "eigh": lambda a: [linalg.eigh(get_square(a))[1] ** 2],
    "eigvalsh": lambda a: [linalg.eigvalsh(get_square(a), lower=False)],
    "generalized_eigh": solve_generalized_eigh,
    "pinv": lambda a: [linalg.pinv(a)],
    "lstsq": partial(solve_lstsq, rcond=-1),
    "truncated_lstsq": partial(solve_lstsq, rcond=0.5),
    "batched_svd": lambda a: [linalg.svd(pt.stack([a, a**2]), False)[0] ** 2],
}
# Upstream has no pullback for these.
JAX_GRAD_CASES = {
    "full_svd": linalg.svd,
    "full_qr": linalg.qr,
    "pivoted_qr": lambda a: linalg.qr(a, mode="economic", pivoting=True)[:2],
}


@pytest.mark.parametrize(
    ("name", "route"),
    [
        pytest.param(name, route)
        if route == "jax.grad" and name in ("svd", "qr", "eigh", "truncated_lstsq")
        else slow(name, route)
        for name in DIFFERENTIABLE_CASES | JAX_GRAD_CASES
        for route in ("jax.grad", "pt.grad")
        if route == "jax.grad" or name in DIFFERENTIABLE_CASES
    ],
)
def test_gradient_matches_finite_difference(name, route):
    inputs, block = make_block((7, 6))
    outputs = (DIFFERENTIABLE_CASES | JAX_GRAD_CASES)[name](block)
    cost = sum(pt.sin(x + 1).sum() for x in outputs)
    if route == "pt.grad":
        function = compile_function(inputs, [cost, pt.grad(cost, inputs[0])])
    else:
        standalone = compile_standalone(inputs, [cost])
        function = jit_unoptimized(jax.value_and_grad(lambda *x: standalone(*x)[0]))
    a, direction = np.random.default_rng(0).normal(size=(2, 7, 6))
    for shape in np.array([(5, 3), (3, 5), (4, 4), (1, 1), (7, 6)]):
        high, low = (function(a + h * direction, shape)[0] for h in (1e-6, -1e-6))
        slope = (function(a, shape)[1] * direction).sum()
        assert_allclose(slope, (high - low) / 2e-6, 1e-5, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["svd", "qr", "eigh", "pinv", "lstsq"])
def test_second_derivative_matches_finite_difference(name):
    inputs, block = make_block((6, 5))
    cost = sum(pt.sin(x + 1).sum() for x in DIFFERENTIABLE_CASES[name](block))
    standalone = compile_standalone(inputs, [cost])
    gradient = jax.grad(lambda a, shape: standalone(a, shape)[0])
    a, direction = np.random.default_rng(0).normal(size=(2, 6, 5))
    slope = lambda a, shape: (gradient(a, shape) * direction).sum()
    function, shape = jit_unoptimized(jax.value_and_grad(slope)), np.array([4, 3])
    high, low = (function(a + h * direction, shape)[0] for h in (1e-6, -1e-6))
    curvature = (function(a, shape)[1] * direction).sum()
    assert_allclose(curvature, (high - low) / 2e-6, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["svd", "qr", "full_qr", "eigh", "pinv", "lstsq"])
def test_complex_gradient_matches_finite_difference(name):
    inputs, block = make_block((6, 5), "complex128")
    build_outputs = (DIFFERENTIABLE_CASES | JAX_GRAD_CASES)[name]
    outputs = build_outputs(block)
    cost = sum(pt.sin(abs(x if name == "eigh" else x + 1)).sum() for x in outputs)
    standalone = compile_standalone(inputs, [cost])
    function = jit_unoptimized(jax.value_and_grad(lambda *x: standalone(*x)[0]))
    a, direction = np.random.default_rng(0).normal(size=(2, 6, 5, 2)) @ [1, 1j]
    for shape in np.array([(5, 3), (3, 4)]):
        high, low = (function(a + h * direction, shape)[0] for h in (1e-6, -1e-6))
        slope = (function(a, shape)[1] * direction).sum().real
        assert_allclose(slope, (high - low) / 2e-6, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-150, 1, 1e150])
def test_svd_gradient_ignores_repeated_discarded_values(scale):
    inputs, block = make_block((8, 8))
    standalone = compile_standalone(inputs, [truncate_svd(block)[0].sum()])
    a = np.diag([3.0, 2, 0, 0, 0, 0, 0, 0]) * scale
    gradient = jax.grad(lambda *x: standalone(*x)[0])
    expected = np.zeros((8, 8))
    expected[:5, :2] = expected[:2, :4] = 1
    assert_allclose(
        jit_unoptimized(gradient)(a, np.array([5, 4])), expected, atol=1e-12
    )


@pytest.mark.slow
def test_decompositions_of_growing_block_in_loop_match_reference():
    def step(k, a):
        block = a[: k + 1, :k]
        outputs = [
            *truncate_svd(block),
            *linalg.qr(block),
            *solve_generalized_eigh(block),
            *solve_lstsq(block, -1),
            linalg.pinv(block),
        ]
        return pt.stack([pt.sin(x).sum() for x in outputs])

    a = pt.dmatrix("a")
    result = scan(step, [pt.arange(1, a.shape[1])], non_sequences=[a])
    compare_with_reference(
        [a], result, [np.random.default_rng(0).normal(size=(72, 68))]
    )


@pytest.mark.slow
def test_lstsq_and_generalized_eigh_raise_for_invalid_input():
    a, b = pt.dmatrix("a"), pt.dmatrix("b")
    solve = compile_function([a, b], linalg.lstsq(a, b, -1))
    with pytest.raises(np.linalg.LinAlgError, match="Incompatible dimensions"):
        solve(np.eye(3), np.eye(2))
    with pytest.raises(np.linalg.LinAlgError, match="did not converge"):
        solve(np.eye(2) * np.nan, np.eye(2))
    with pytest.raises(np.linalg.LinAlgError, match="not positive definite"):
        compile_function([a, b], linalg.eigh(a, b))(np.eye(2), -np.eye(2))


def test_truncated_svd_compiles_few_programs():
    a = pt.dmatrix("a", shape=(40, 40))
    u, s, _ = linalg.svd(a, full_matrices=False)
    rank = (s > 1e-8).sum()
    total = linalg.svd(u[:, :rank] * s[:rank], full_matrices=False)[1].sum()
    function = compile_function([a], total)
    with record_compilations() as compilations:
        for k in np.arange(1.0, 40):
            assert_same(function(np.diag(np.arange(40) < k).astype(float)), k)
    assert len(compilations) <= 3
