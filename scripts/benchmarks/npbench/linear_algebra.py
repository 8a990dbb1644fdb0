"""Factorizations, triangular solvers and matrix products."""

import numpy as np

import pytensor.tensor as pt
from benchmarks.harness import Tensor, run_loop, scan


def build_cholesky(A: Tensor) -> Tensor:
    def factor_row(i: Tensor, L: Tensor) -> Tensor:
        L = run_loop(
            pt.arange(i),
            lambda j, L: L[i, j].set((L[i, j] - L[i, :j] @ L[j, :j]) / L[j, j]),
            L,
        )
        return L[i, i].set(pt.sqrt(L[i, i] - L[i, :i] @ L[i, :i]))

    return run_loop(pt.arange(A.shape[0]), factor_row, A)


def build_lu(A: Tensor) -> Tensor:
    n = A.shape[0]

    def factor_row(i: Tensor, M: Tensor) -> Tensor:
        M = run_loop(
            pt.arange(i),
            lambda j, M: M[i, j].set((M[i, j] - M[i, :j] @ M[:j, j]) / M[j, j]),
            M,
        )
        return run_loop(
            pt.arange(i, n), lambda j, M: M[i, j].inc(-(M[i, :i] @ M[:i, j])), M
        )

    return run_loop(pt.arange(n), factor_row, A)


def build_ludcmp(A: Tensor, b: Tensor) -> list[Tensor]:
    n = A.shape[0]

    def factor_row(i: Tensor, M: Tensor) -> Tensor:
        M = run_loop(
            pt.arange(i),
            lambda j, M: M[i, j].set((M[i, j] - M[i, :j] @ M[:j, j]) / M[j, j]),
            M,
        )
        return run_loop(
            pt.arange(i, n), lambda j, M: M[i, j].inc(-(M[i, :i] @ M[:i, j])), M
        )

    LU = run_loop(pt.arange(n), factor_row, A)
    forward = run_loop(
        pt.arange(n), lambda i, z: z[i].set(b[i] - LU[i, :i] @ z[:i]), pt.zeros_like(b)
    )

    def substitute_backward(i: Tensor, z: Tensor) -> Tensor:
        return z[i].set((forward[i] - LU[i, i + 1 :] @ z[i + 1 :]) / LU[i, i])

    return [
        run_loop(pt.arange(n - 1, -1, -1), substitute_backward, pt.zeros_like(b)),
        forward,
        LU,
    ]


def build_trisolv(L: Tensor, x: Tensor, b: Tensor) -> Tensor:
    return run_loop(
        pt.arange(x.shape[0]),
        lambda i, x: x[i].set((b[i] - L[i, :i] @ x[:i]) / L[i, i]),
        x,
    )


def build_durbin(r: Tensor) -> Tensor:
    def increase_order(
        k: Tensor, y: Tensor, reflection: Tensor, error: Tensor
    ) -> tuple[Tensor, ...]:
        error = error * (1 - reflection**2)
        reflection = -(r[k] + r[:k][::-1] @ y[:k]) / error
        return y[:k].inc(reflection * y[:k][::-1])[k].set(reflection), reflection, error

    return run_loop(
        pt.arange(1, r.shape[0]),
        increase_order,
        pt.zeros_like(r)[0].set(-r[0]),
        -r[0],
        pt.ones(()),
    )[0]


def build_gramschmidt(A: Tensor) -> list[Tensor]:
    n = A.shape[1]

    def normalize_column(
        k: Tensor, V: Tensor, Q: Tensor, R: Tensor
    ) -> tuple[Tensor, ...]:
        norm = pt.sqrt(V[:, k] @ V[:, k])
        q = V[:, k] / norm

        def subtract_projection(j: Tensor, V: Tensor, R: Tensor) -> tuple[Tensor, ...]:
            coefficient = q @ V[:, j]
            return V[:, j].inc(-coefficient * q), R[k, j].set(coefficient)

        V, R = run_loop(pt.arange(k + 1, n), subtract_projection, V, R[k, k].set(norm))
        return V, Q[:, k].set(q), R

    return run_loop(
        pt.arange(n), normalize_column, A, pt.zeros_like(A), pt.zeros((n, n))
    )[1:]


def build_trmm(alpha: float, A: Tensor, B: Tensor) -> Tensor:
    def multiply_row(i: Tensor, B: Tensor) -> Tensor:
        return run_loop(
            pt.arange(B.shape[1]),
            lambda j, B: B[i, j].inc(A[i + 1 :, i] @ B[i + 1 :, j]),
            B,
        )

    return alpha * run_loop(pt.arange(B.shape[0]), multiply_row, B)


def build_symm(alpha: float, beta: float, C: Tensor, A: Tensor, B: Tensor) -> Tensor:
    def update_row(i: Tensor, C: Tensor) -> Tensor:
        def update_element(j: Tensor, C: Tensor) -> Tensor:
            C = C[:i, j].inc(alpha * B[i, j] * A[i, :i])
            return C[i, j].inc(alpha * (B[: i + 1, j] @ A[i, : i + 1]))

        return run_loop(pt.arange(C.shape[1]), update_element, C)

    return run_loop(pt.arange(C.shape[0]), update_row, beta * C)


def build_syrk(alpha: float, beta: float, C: Tensor, A: Tensor) -> Tensor:
    def update_row(i: Tensor, C: Tensor) -> Tensor:
        C = C[i, : i + 1].set(beta * C[i, : i + 1])
        return run_loop(
            pt.arange(A.shape[1]),
            lambda k, C: C[i, : i + 1].inc(alpha * A[i, k] * A[: i + 1, k]),
            C,
        )

    return run_loop(pt.arange(A.shape[0]), update_row, C)


def build_syr2k(alpha: float, beta: float, C: Tensor, A: Tensor, B: Tensor) -> Tensor:
    def update_row(i: Tensor, C: Tensor) -> Tensor:
        compute_term = lambda k: (
            alpha * (B[i, k] * A[: i + 1, k] + A[i, k] * B[: i + 1, k])
        )
        C = C[i, : i + 1].set(beta * C[i, : i + 1])
        return run_loop(
            pt.arange(A.shape[1]), lambda k, C: C[i, : i + 1].inc(compute_term(k)), C
        )

    return run_loop(pt.arange(A.shape[0]), update_row, C)


def build_covariance(M: int, float_n: float, data: Tensor) -> Tensor:
    X = data - data.mean(axis=0)

    def fill_row(i: Tensor, S: Tensor) -> Tensor:
        tail = X[:, i] @ X[:, i:] / (float_n - 1)
        return S[i:, i].set(tail)[i, i:].set(tail)

    return run_loop(pt.arange(M), fill_row, pt.zeros((M, M)))


def build_correlation(M: int, float_n: float, data: Tensor) -> Tensor:
    deviation = data.std(axis=0)
    deviation = deviation[deviation <= 0.1].set(1.0)
    X = (data - data.mean(axis=0)) / (np.sqrt(float_n) * deviation)

    def fill_row(i: Tensor, C: Tensor) -> Tensor:
        products = X[:, i] @ X[:, i + 1 :]
        return C[i, i + 1 :].set(products)[i + 1 :, i].set(products)

    return run_loop(pt.arange(M - 1), fill_row, pt.eye(M, dtype=data.dtype))


def build_spmv(A_row: Tensor, A_col: Tensor, A_val: Tensor, x: Tensor) -> Tensor:
    multiply_row = lambda a, b: A_val[a:b] @ x[A_col[a:b]]
    return scan(multiply_row, [A_row[:-1], A_row[1:]])
