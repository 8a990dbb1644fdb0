"""Cholesky, column by column, on blocks that change shape at every step."""

import numpy as np
import scipy.linalg

import pytensor
import pytensor.tensor as pt


def factor_column(j, L, A):
    column = A[j:, j] - L[j:, :j] @ L[j, :j]
    return L[j:, j].set(column / pt.sqrt(column[0]))


A = pt.dmatrix("A")
factors = pytensor.scan(
    factor_column,
    sequences=pt.arange(A.shape[0]),
    outputs_info=pt.zeros_like(A),
    non_sequences=A,
    return_updates=False,
)
cholesky = pytensor.function([A], factors[-1], mode="JAX")

root = np.random.default_rng(0).normal(size=(200, 200))
matrix = root @ root.T + np.eye(200)
np.testing.assert_allclose(
    cholesky(matrix), scipy.linalg.cholesky(matrix, lower=True), atol=1e-10
)
print("The 200 x 200 factor matches SciPy's.")
