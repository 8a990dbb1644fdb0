"""The gradient of `lstsq`, at the rank that `rcond` selects."""

from collections.abc import Sequence

from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph.basic import Variable
from pytensor.tensor.basic import arange, switch, zeros_like
from pytensor.tensor.linalg.decomposition.svd import svd
from pytensor.tensor.math import neq
from pytensor.tensor.variable import TensorVariable


def _invert_where(mask: TensorVariable, x: TensorVariable) -> TensorVariable:
    return switch(mask, 1 / switch(mask, x, 1), 0)


def compute_lstsq_pullback(
    inputs: Sequence[TensorVariable],
    outputs: Sequence[TensorVariable],
    cotangents: Sequence[TensorVariable],
) -> list[Variable]:
    """Return the cotangents of the matrix, the right-hand side and `rcond`.

    The solution is ``V f(S) U' b``, where `f` inverts the first `rank` singular values. Its
    derivative uses divided differences of `f`, which are finite at repeated singular values.
    """
    (a, b, rcond), (x, _, rank, _) = inputs, outputs
    if x.type.dtype.startswith("complex"):
        op = x.owner.op
        return [grad_not_implemented(op, k, v) for k, v in enumerate(inputs)]
    g_x, g_residuals, _, g_s = (
        zeros_like(output) if isinstance(g.type, DisconnectedType) else g
        for output, g in zip(outputs, cotangents, strict=True)
    )
    if is_vector := b.type.ndim == 1:
        b, x, g_x = b[:, None], x[:, None], g_x[:, None]

    u, s, vt = svd(a.astype(x.type.dtype), full_matrices=False)
    is_kept = arange(s.shape[0]) < rank
    inverse = _invert_where(is_kept, s)
    row, column = inverse[None], inverse[:, None]
    is_mixed = neq(is_kept[None], is_kept[:, None])
    gaps = _invert_where(is_mixed, s[None] - s[:, None])
    sums = _invert_where(is_mixed, s[None] + s[:, None])

    b_u, g_v = u.T @ b, vt @ g_x
    outer = g_v @ b_u.T
    g_core = (outer + outer.T) / 2 * gaps * (row - column)
    g_core -= (outer - outer.T) / 2 * sums * (row + column)
    g_core -= column * outer * row
    g_a = (u @ g_core + u * g_s + (b - u @ b_u) @ (column * g_v).T * row) @ vt
    g_a += (u * row) @ (column * b_u) @ (g_x - vt.T @ g_v).T
    g_b = u @ (column * g_v)

    # The residuals are empty unless the system is overdetermined and has full rank.
    weights = zeros_like(b.sum(axis=0), dtype=x.type.dtype)
    g_errors = 2 * (b - a @ x) * weights[: g_residuals.shape[0]].set(g_residuals)
    g_a, g_b = g_a - g_errors @ x.T, g_b + g_errors
    return [g_a, g_b[:, 0] if is_vector else g_b, zeros_like(rcond, dtype=x.type.dtype)]
